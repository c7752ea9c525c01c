//! What to measure in a cluster, what the measurements mean, and how to show that. Nothing here does any I/O.
//!
//! This crate is internal to `ringway`, which exports only its report.

#![forbid(unsafe_code)]

mod analysis;
mod cluster;
mod evidence;
mod names;
mod page;
mod report;
mod terminal;
#[cfg(test)]
mod tests;

pub use analysis::{Check, Plan, report};
pub use cluster::{Cluster, Pair};
pub use evidence::{Evidence, Facts, Sample};
pub use report::{Finding, FindingKind, Host, Network, Outcome, Path, Report, Verdict};
