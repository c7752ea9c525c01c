//! The connectivity test behind `ringway doctor`: measuring a cluster, analysing the results, and showing them.
//!
//! Only `measure`, `probe` and `facts` do I/O. The rest are pure functions of what those modules gather, so every rank
//! reaches the same report.
//!
//! This crate is internal to `ringway`, which exports only its report.

#![forbid(unsafe_code)]

mod analysis;
mod attribution;
mod cluster;
mod compare;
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

pub use analysis::{Advice, Check, report};
pub use facts::Facts;
pub use measure::{LocalHost, Measurements, Options, TIMEOUTS, measure};
pub use report::{
    Change, Finding, FindingKind, Host, Interface, InterfaceVerdict, Network, Outcome, Path,
    Report, Verdict,
};

/// What the targets in `fuzz/` need.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::cluster::Cluster;
    pub use crate::evidence::{Evidence, Loss, Observation, Reach, Timing, Untied};
    pub use crate::facts::{Breakage, RdmaPort, UnusedInterface};
    pub use crate::measure::messages::{Observations, combine, compile, read_combined, read_table};
    pub use crate::measure::sequence::{Measure, Round, Test, run};
    pub use crate::probe::fuzz::{receive, send};
}
