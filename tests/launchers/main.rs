//! Real launchers and stores, each on a cluster of two hosts that exists only for its test.
//!
//! `.ci/tools.sh` installs the launchers. A test that lacks one says so and passes, unless `CI` is
//! set.

#[path = "../common/mod.rs"]
mod common;
mod flux;
mod home;
mod mpi;
mod rank;
mod sandbox;
mod slurm;
mod stores;
mod torchrun;
