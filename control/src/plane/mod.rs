//! The control plane: it makes links, detects failures, and carries the engines' notices.
//!
//! It runs on the reactor, whatever the caller is doing. Each rank has control connections to O(log n) neighbours, and
//! no rank has a special role. [`FailureDetector`] is the protocol, as a state machine with no I/O. The service around
//! it owns the sockets.

mod attempt;
mod claims;
mod connections;
mod death;
mod detector;
mod handle;
mod healing;
mod links;
mod neighbour;
mod pairing;
mod path_probes;
mod relay;
mod relay_search;
mod service;
mod task;

pub use detector::message::{MAX_MESSAGE_BYTES, MAX_QUEUED, Message};
pub use detector::{FailureDetector, Output};
pub use handle::{Admission, Control, Requests};
#[cfg(fuzzing)]
pub use relay::{fuzz_replies, fuzz_route};

pub use crate::event::{Event, Request};
pub use crate::topology::neighbours;
