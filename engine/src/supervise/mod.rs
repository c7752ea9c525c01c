//! The supervisor: it watches the executor, and decides when a group must fail and whom to blame.
//!
//! It moves no data. It keeps the deadlines, hears from the control plane who has died or left, and
//! exchanges notices with the other ranks' supervisors. It reads the executor through `GroupView`, and
//! acts on it by stopping groups, giving failed operations their results, and opening and closing links.
//!
//! Invariants:
//!
//! - A group's first failure is its last, and every rank of the group hears of it.
//! - An operation fails at its deadline, which only a rank's declared work moves. Its outcome may then wait up to
//!   2 s more, if an adapter is still reading a cancelled frame.
//! - A rank that leaves because of a failure passes that failure on, and is not blamed for it.

mod busy;
mod context;
mod departures;
mod exit_cause;
mod group;
mod groups;
mod lateness;
mod links;
mod mismatch;
mod notice;
mod peers;
mod poll;
mod progress;
mod shrink;
mod silence;
mod supervisor;
mod survey;
mod timers;
mod watchdog;

pub use busy::BusyKey;
pub use group::Health;
pub use supervisor::Supervisor;
