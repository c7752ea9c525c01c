//! One stream of bytes over several TCP connections.
//!
//! The stream is cut into records, each on one rail, and a record's header names the rail of the next. So
//! the reader watches one socket at a time, bytes that come early wait in the kernel, and the engine sees one
//! ordered wire. The writer alone decides the cuts, by what it measures, and no result depends on them.

mod balance;
mod striped;
#[cfg(test)]
mod tests;

pub use balance::MAX_RAILS;
pub use striped::Striped;
