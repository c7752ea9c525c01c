//! A connection over InfiniBand or RoCE queue pairs.
//!
//! ```text
//! abi, library, linked         libibverbs, loaded at run time or linked through rdma-sys
//! device, queue_pair           its objects, each released on drop
//! port, sysfs, survey, filter  the ports that this host has, and those that the user allows
//! route, choice, verdicts      the ways between two ranks, which of them to try, and which have worked
//! adapter, shared_queue        what the streams on one adapter share
//! credits, stream              a stream of bytes over one queue pair, written into the peer's ring against credits
//! adapters, budget             all of one rank's adapters, its registered buffers, and the memory that it may lock
//! connect, proof               setting streams up over a TCP socket, and testing them
//! connection                   one stream on each rail, as one connection
//! ```

mod abi;
mod adapter;
mod adapters;
mod budget;
mod choice;
mod connect;
mod connection;
mod credits;
mod device;
mod filter;
#[cfg(fuzzing)]
pub mod fuzz;
mod library;
#[cfg(feature = "rdma-sys")]
mod linked;
mod port;
mod proof;
mod queue_pair;
mod route;
mod shared_queue;
mod stream;
mod survey;
mod sysfs;
#[cfg(test)]
mod tests;
mod verdicts;

pub use adapters::{Adapters, Registration};
pub use budget::{Share, lock_limit};
pub use connect::{Routes, connect, retest};
pub use filter::Filter;
pub use port::{Gid, Layer, Partition, Port};
pub use route::Route;
pub use survey::{Unavailable, survey};
