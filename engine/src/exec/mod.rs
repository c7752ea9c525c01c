//! The executor: it moves the data of every operation of every group over the links and the region of one rank.
//!
//! It keeps no deadlines, and does not know why a peer is late or gone. When something goes wrong it stops
//! the group concerned and reports an [`ExecEvent`]. Its owner reads its state through [`GroupView`] and [`Executor::links`].
//!
//! Invariants:
//!
//! - Every operation ends in exactly one outcome, which gives its memory back. From then on nothing here
//!   refers to that memory, and no adapter reads it.
//! - An operation succeeds only once the links have copied all that it sent, or have had it acknowledged.
//! - A group that has stopped stays stopped. It leaves the links fit for the other groups.
//! - Nothing is allocated for an operation that is like an earlier one.

mod arena;
mod collectives;
mod completions;
mod event;
mod executor;
mod fan_in_buffers;
mod flow_control;
mod group;
mod group_ids;
mod groups;
mod inbox;
mod links;
mod members;
mod messages;
mod region;
mod resources;
mod view;

pub use event::{Error, ExecEvent, Mismatch, Subject};
pub use executor::Executor;
pub use groups::Found;
pub use messages::MessageWait;
pub use view::{GroupView, Wait};
