//! One stream of bytes over several TCP connections.
//!
//! The stream is cut into records. Each travels on one rail, and its header names the rail of the next record. So
//! the reader polls one socket at a time, bytes that arrive early wait in the kernel, and the link sees one ordered
//! stream. The writer alone decides the cuts, from its measurements, and no result depends on them.

mod balance;
mod striped;
#[cfg(test)]
mod tests;

pub use balance::{Estimate, MAX_RAILS};
#[cfg(fuzzing)]
pub use striped::Rail;
pub use striped::Striped;
