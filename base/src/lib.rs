//! What every crate needs: faults, logging, the codec, the clock and facts about the process.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.

#[cfg(not(all(target_os = "linux", target_endian = "little", target_pointer_width = "64")))]
compile_error!("ringway supports 64-bit little-endian Linux only");

pub mod clock;
pub mod codec;
pub mod copy;
pub mod fault;
pub mod log;
pub mod os;
mod rank_set;
pub mod text;
pub mod timer;

pub use codec::digest;
pub use fault::{Fault, FaultKind};
pub use log::Log;
pub use rank_set::RankSet;

/// The largest number of ranks in a job.
pub const MAX_WORLD: u32 = 16_384;
