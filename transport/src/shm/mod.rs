//! A connection through shared memory, between two ranks of one host.
//!
//! The memory is a sealed `memfd` that one rank passes to the other over a Unix socket. It has no name, so no other
//! user can open it, the size of `/dev/shm` does not matter, and the kernel frees it however the ranks end. The
//! socket stays open: a byte on it wakes a sleeping rank, and its closing means that the peer has gone.

mod connect;
mod connection;
#[cfg(fuzzing)]
pub mod fuzz;
mod queue;
#[cfg(test)]
mod tests;

pub use connect::connect;
