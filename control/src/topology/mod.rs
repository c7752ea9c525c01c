//! Which hosts reach which. Rank 0 builds the topology from probes, and every rank holds the same copy.
//!
//! - A **network** is a set of interfaces joined by proven paths, whatever their subnet masks say.
//! - A **tied network** is the part of one that is joined by sockets which are tied to their interfaces at both ends.
//! - Two hosts reach each other if they share a network on which at least one of them accepts connections, unless that
//!   very pair was probed and had no path.
//! - A **partition** is a set of hosts that others cannot reach directly.
//! - An **island** is a set of hosts behind one uplink.
//!
//! Nothing here does any I/O. [`probe`](crate::probe) makes the probes.

mod builder;
mod graph;
mod islands;
mod routes;
mod sampling;
mod summary;
#[cfg(test)]
mod tests;

pub use builder::TopologyBuilder;
#[cfg(fuzzing)]
pub use builder::fuzz_report;
pub(crate) use graph::Probe;
pub use graph::{Split, Topology};
pub use islands::Islands;
pub use routes::neighbours;
pub(crate) use summary::names;
