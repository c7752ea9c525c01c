//! One stream of bytes over several TCP connections.
//!
//! The stream is cut into records, each on one rail, and a record's header names the rail of the next. So
//! the reader watches one socket at a time, bytes that come early wait in the kernel, and the engine sees one
//! ordered wire. The writer alone decides the cuts, by what it measures, and no result depends on them.

mod balance;
mod connect;
#[cfg(test)]
mod tests;
mod wire;

pub use connect::Junction;
pub(crate) use connect::connect;

/// The most rails of a link.
pub const MAX_RAILS: usize = 16;
