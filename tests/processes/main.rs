//! The public API, with ranks as real processes.

mod bad_input;
mod claims;
#[path = "../common/mod.rs"]
mod common;
mod deaths;
mod exits;
mod grid;
mod keys;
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
