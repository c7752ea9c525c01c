//! InfiniBand and RoCE: a reliable connection as a wire.
//!
//! ```text
//! abi, library, linked   libibverbs, loaded at run time or linked through rdma-sys
//! device, pair           its objects, each released on drop
//! port, survey, filter   what this host has, and what the user allows
//! route                  which two ports and addresses a pair of ranks tries
//! ledger, queue, stream  a stream of bytes, written into the peer's ring against credits
//! connect, wire          making and proving a link over a TCP connection, which then stays open
//! adapters               what one rank holds of all that, and the buffers that its user registered
//! ```

mod abi;
mod adapters;
mod connect;
mod connection;
mod device;
mod filter;
mod ledger;
mod library;
#[cfg(feature = "rdma-sys")]
mod linked;
mod pair;
mod port;
mod queue;
mod route;
mod stream;
mod survey;
#[cfg(test)]
mod tests;

pub use adapters::{Adapters, Lack, Registration, lock_limit};
pub use connect::connect;
pub use filter::Filter;
pub use port::{Gid, Layer, Port};
pub use survey::survey;
