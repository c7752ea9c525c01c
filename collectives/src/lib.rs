//! What to move, and in what order: schedules, reduction kernels and the engine that runs them.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.

#![deny(unsafe_code)]

mod byte_format;
pub mod choice;
pub mod engine;
mod extent;
pub mod kernel;
mod layout;
mod memory;
mod plan;
pub mod schedule;
mod signature;

pub use byte_format::ByteFormat;
pub use extent::{Extent, Touch};
pub use layout::Edges;
pub use memory::{Memory, Stage};
pub use signature::{Content, Signature};
