//! Shared memory between two ranks of one host, as a wire.
//!
//! The memory is a sealed `memfd` that one rank hands the other over a Unix socket. It has no name, so no other
//! user can open it, the size of `/dev/shm` does not matter, and it goes when both ranks do, however they end.
//! The socket stays open: a byte on it wakes a rank that sleeps, and its end says that the peer has gone.

mod connect;
mod connection;
mod queue;
#[cfg(test)]
mod tests;

pub use connect::connect;
