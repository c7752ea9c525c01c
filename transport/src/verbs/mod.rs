//! A connection over an InfiniBand or RoCE queue pair.
//!
//! ```text
//! abi, library, linked     libibverbs, loaded at run time or linked through rdma-sys
//! device, queue_pair       its objects, each released on drop
//! port, survey, filter     the ports that this host has, and those that the user allows
//! route                    which ports and addresses a pair of ranks tries
//! adapter, shared_queue    what the streams on one adapter share
//! credits, stream          a stream of bytes, written into the peer's ring against credits
//! adapters                 all of one rank's adapters, and the buffers that its user registered
//! connect, connection      setting a stream up over a TCP socket, which then stays open
//! ```

mod abi;
mod adapter;
mod adapters;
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
mod queue_pair;
mod route;
mod shared_queue;
mod stream;
mod survey;
#[cfg(test)]
mod tests;

pub use adapters::{Adapters, Registration, lock_limit};
pub use connect::connect;
pub use filter::Filter;
pub use port::{Gid, Layer, Port};
pub use survey::{Unavailable, survey};
