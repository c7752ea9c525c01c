//! The public API, with ranks as real processes.

mod bad_input;
#[path = "../common/mod.rs"]
mod common;
mod deaths;
mod exits;
mod grid;
mod large;
mod lateness;
mod logging;
mod mismatches;
mod newcomers;
mod shared_memory;
mod shrinking;
mod spans;
mod suspension;
mod working;
