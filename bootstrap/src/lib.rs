//! Who is in the job: settings from the environment, launchers, stores, and the meeting at which
//! ranks first hear of each other.
//!
//! A launcher is a file in `launch/`, and a store a file in `store/`. The meeting is one protocol
//! over all of them.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.

#![forbid(unsafe_code)]

mod clock;
mod duration;
mod launch;
mod meeting;
mod pmi;
mod rendezvous;
mod store;
mod variables;

pub use duration::{DURATION_FORMS, parse_duration};
pub use launch::{Explicit, Launch, detect};
pub use meeting::{MAX_OFFER_BYTES, MAX_RESULT_BYTES, Rendezvous, RendezvousOptions};
pub use rendezvous::RendezvousAddress;
pub use store::tcp::keep_port;
pub use store::{MemoryStore, Store};
pub use variables::Variables;

/// What the targets in `fuzz/` need. The parsers return the errors that a user would see.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::meeting::fuzz::message as meeting_message;
    pub use crate::pmi::{fuzz_notice as pmi_notice, fuzz_reply as pmi_reply};
    pub use crate::store::agent::fuzz_replies as agent_replies;
    pub use crate::store::folder::sum_in as folder_link;
    pub use crate::store::tcp::{fuzz_requests as tcp_requests, fuzz_responses as tcp_responses};
}
