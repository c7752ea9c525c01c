//! The supervisor: it watches the executor, and decides when a group must fail and whom to blame.
//!
//! It moves no data. It keeps the deadlines, hears from the control plane who has died or left, and
//! exchanges notices with the other ranks' supervisors. It reads the executor through `GroupView`, and
//! acts on it by stopping groups and by opening and closing links.
//!
//! Invariants:
//!
//! - A group's first failure is its last, and every rank of the group hears of it.
//! - No operation outlasts its deadline. Only a rank's declared work moves a deadline.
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
mod supervisor;
mod survey;
mod timers;
mod watchdog;

pub use busy::BusyKey;
pub use group::Health;
pub use supervisor::Supervisor;
