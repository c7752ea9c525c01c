//! Who is in the job: settings from the environment, launchers, stores, and the rendezvous through which ranks
//! first learn of each other.
//!
//! Each launcher has a file in `launch/`, and each store one in `store/`. `rendezvous/` is one protocol that runs
//! over any of the stores, and among ranks that hold each other's handles. `newcomers/` is how a process asks to join
//! a group that runs.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.

#![forbid(unsafe_code)]

mod address;
mod advertisement;
mod deadline;
mod duration;
mod handle;
mod home;
mod host;
mod kept_file;
mod launch;
mod limits;
mod location;
mod memberships;
mod nccl_conf;
pub mod newcomers;
mod pmi;
mod private_folder;
mod rendezvous;
pub mod status_key;
mod store;
mod variables;

pub use address::RendezvousAddress;
pub use deadline::FOREVER;
pub use duration::{DURATION_FORMS, parse_duration};
pub use handle::Handle;
pub use host::parse_host;
pub use launch::host_list::expand as expand_hosts;
pub use launch::{Explicit, Fallbacks, Home, Launch, Placement, detect, launchers_rank};
pub use limits::{MAX_OFFER_BYTES, MAX_RESULT_BYTES};
pub use location::Location;
pub use rendezvous::{Interrupt, Outcome, OwnPort, Rendezvous, RendezvousOptions};
pub use store::tcp::keep_port;
pub use store::{MemoryStore, Store};
pub use variables::Variables;

/// What the targets in `fuzz/` need. The parsers return the errors that a user would see.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::advertisement::fuzz_advertisement as advertisement;
    pub use crate::pmi::fuzz_reply as pmi_reply;
    pub use crate::rendezvous::fuzz::message as rendezvous_message;
    pub use crate::store::agent::fuzz_replies as agent_replies;
    pub use crate::store::folder::sum_in as folder_counter;
    pub use crate::store::tcp::{fuzz_requests as tcp_requests, fuzz_responses as tcp_responses};
}
