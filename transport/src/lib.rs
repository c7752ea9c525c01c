//! Bytes between two ranks: sockets, handshakes, links and the control plane.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.

#[cfg(not(all(target_os = "linux", target_endian = "little", target_pointer_width = "64")))]
compile_error!("ringway supports 64-bit little-endian Linux only");

pub mod codec;
pub mod fault;
pub mod gate;
pub mod handshake;
pub mod log;
pub mod reactor;
pub mod socket;
pub mod sys;
pub mod text;

pub use fault::{Fault, FaultKind};
pub use log::Log;

/// The largest number of ranks in a job.
pub const MAX_WORLD: u32 = 16_384;
