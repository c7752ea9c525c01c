//! What to move, and in what order: schedules, reduction kernels and the engine that runs them.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.

pub mod kernel;
pub mod schedule;
