//! Staging of device buffers through pinned memory.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.
//!
//! ```text
//! caller's thread   checks the buffer, and records an event on its stream     span, gate
//! a gate thread     sleeps until that event has happened                      gate
//! engine's thread   says which bytes it wants next, and which it is done with  staging, pool
//! two copiers       copy to the host and back, and sleep until that is done   copier
//! ```
//!
//! The engine's thread never calls the driver, so a busy or paused GPU holds up only the calls on it.
//! Nothing is queued on a GPU but copies that can start at once.

#![allow(unsafe_code)]

mod copier;
mod driver;
mod gate;
mod gpus;
mod pool;
mod span;
mod staging;
mod traffic;
mod worker;

pub use cudarc;
pub use gpus::{Gpu, gpus};
pub use span::Span;
pub use staging::Staging;
pub use traffic::Fence;
