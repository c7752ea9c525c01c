//! Shared memory: a connection between two ranks of one host, and the [region] that all its ranks share.
//!
//! The memory is a sealed `memfd` that one rank passes to another over a Unix socket. It has no name, so no other
//! user can open it, the size of `/dev/shm` does not matter, and the kernel frees it however the ranks end. A
//! connection's socket stays open: a byte on it wakes a sleeping rank, and its closing means that the peer has gone.

mod connect;
mod connection;
mod file;
#[cfg(fuzzing)]
pub mod fuzz;
mod queue;
pub mod region;
#[cfg(test)]
mod tests;

pub use connect::connect;
pub use file::Secret;
