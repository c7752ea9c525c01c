//! Staging of device buffers through pinned memory.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.
//!
//! ```text
//! caller's thread   checks the buffer, and records an event on its stream       span, stream_wait
//! a waiter thread   sleeps until that event is complete                         stream_wait
//! engine's thread   says which bytes it wants next, and which it is done with   staging, pool
//! two copiers       copy to the host and back, and sleep until that is done     copier
//! ```
//!
//! The engine's thread never calls the driver, so a busy or paused GPU delays only the calls that use it. The only
//! work that is queued on a GPU is copies that can start at once.

#![allow(unsafe_code)]

mod api;
mod copier;
mod device_buffer;
mod driver;
mod gpus;
mod pool;
mod shared;
mod span;
mod staging;
mod stream_wait;
mod worker;

pub use cudarc;
pub use device_buffer::DeviceBuffer;
pub use gpus::{Gpu, gpus};
pub use shared::Fence;
pub use span::Span;
pub use staging::Staging;
