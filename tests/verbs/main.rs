//! Verbs links, with ranks as processes.
//!
//! The tests in [`mock`] run anywhere. The others need an RDMA port, and so run only with `--ignored`, which
//! `tests/verbs/run.sh` does in a guest with Soft-RoCE. Those in [`soft_roce`] and [`soft_roce_outages`] rearrange that
//! guest's devices; the others run on any host with an active port.

#[path = "../common/mod.rs"]
mod common;
mod host;

mod collectives;
mod failures;
mod mock;
mod registered;
mod soft_roce;
mod soft_roce_outages;
