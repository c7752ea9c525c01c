//! The control plane: dialling, handshakes, the failure detector, relays and the topology.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.

pub mod acceptor;
pub mod claim;
pub mod dial;
pub mod encryption;
mod event;
pub mod handshake;
pub mod hello;
pub mod key;
pub mod layout;
pub mod path;
pub mod plane;
pub mod port;
pub mod probe;
mod purpose;
pub mod rails;
pub mod reactor;
pub mod roster;
pub mod router;
mod sets;
pub mod speeds;
pub mod status;
pub mod topology;
mod upgrade;

pub use roster::Roster;
