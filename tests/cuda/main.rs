//! Calls on CUDA memory, with ranks as processes. They run on the mock driver, or with
//! `TEST_CUDA=real` on this machine's first GPU.

#![cfg(feature = "cuda")]
#![allow(unsafe_code, reason = "the driver's interface is C")]

#[path = "../common/mod.rs"]
mod common;
mod driver;
mod gpu;

mod collectives;
mod contexts;
mod failures;
#[cfg(feature = "cli")]
mod loading;
mod messages;
mod mock;
mod order;
mod refusals;
mod resources;
