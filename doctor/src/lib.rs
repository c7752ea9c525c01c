//! The connectivity test behind `ringway doctor`: measuring a cluster, analysing the results, and showing them.
//!
//! Only `measure`, `probe` and `facts` do I/O. The rest are pure functions of what those modules gather, so every rank
//! reaches the same report.
//!
//! This crate is internal to `ringway`, which exports only its report.

#![forbid(unsafe_code)]

mod analysis;
mod cluster;
mod evidence;
mod facts;
mod measure;
mod names;
mod page;
mod probe;
mod report;
mod terminal;
#[cfg(test)]
mod tests;

pub use analysis::{Check, Recommendation, report};
pub use facts::gather_facts;
pub use measure::{LocalHost, Measurements, Options, TIMEOUTS, measure};
pub use report::{Finding, FindingKind, Host, Network, Outcome, Path, Report, Verdict};

/// What the targets in `fuzz/` need.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::cluster::Cluster;
    pub use crate::evidence::{Evidence, Facts, Reach, Sample, Timing};
    pub use crate::measure::{combine, compile, read_combined, read_table};
    pub use crate::probe::fuzz::{receive, send};
}
