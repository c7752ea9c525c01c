//! The public API, with ranks as threads.

mod closing;
mod collectives;
#[path = "../common/mod.rs"]
mod common;
mod elastic;
mod endpoints;
mod failures;
mod handles;
mod reductions;
mod region;
mod runtimes;
mod sources;
mod subgroups;
