//! The control plane: dialling, handshakes, the failure detector, relays and the topology.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.

pub mod acceptor;
pub mod dial;
pub mod exam;
pub mod handshake;
pub mod plane;
pub mod port;
pub mod rails;
pub mod reactor;
pub mod roster;
pub mod status;
pub mod topology;
pub mod upgrade;

pub use roster::Roster;
