//! The connectivity test that `ringway doctor` runs: which hosts reach which, how well, and what to set.
//!
//! All ranks of a job make the call, instead of joining a group or before they do.
//!
//! ```
//! use ringway::Group;
//! use ringway::doctor::{Doctor, Verdict};
//!
//! let report = Doctor::new(Group::builder()).run()?;
//! if report.is_spokesman {
//!     print!("{report}");
//! }
//! assert_eq!(report.verdict, Verdict::Sound);
//! # Ok::<(), ringway::Error>(())
//! ```

mod exam;
mod facts;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, clock};
use ringway_doctor::{Check, Plan};
#[doc(inline)]
pub use ringway_doctor::{Finding, FindingKind, Host, Network, Outcome, Path, Report, Verdict};

use crate::{Config, Error, Op, Result, Transport};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(180);
const TIMEOUTS: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(10)..=Duration::from_secs(86_400);
/// Enough elements for full-size packets on every link.
const CHECKED_ELEMENTS: u32 = 1 << 18;

/// How to examine a job's hosts. Rank 0's choices hold for all.
#[derive(Clone)]
#[must_use]
pub struct Doctor {
    config: Config,
    timeout: Duration,
    all_pairs: bool,
    progress: Arc<dyn Fn(usize, usize) + Send + Sync>,
}

impl Doctor {
    /// The ranks find each other, and choose their interfaces, as `config` would have a group do.
    pub fn new(config: Config) -> Self {
        Self { config, timeout: DEFAULT_TIMEOUT, all_pairs: false, progress: Arc::new(|_, _| ()) }
    }

    /// How long the whole may take, from 10 seconds to a day. The default is 3 minutes. The ranks have a third
    /// of it to arrive, and the measuring stops at three quarters.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Tries every pair of up to 256 hosts. By default that is done for up to 64, and a sample beyond.
    pub fn all_pairs(self, all_pairs: bool) -> Self {
        Self { all_pairs, ..self }
    }

    /// Has `progress` called on rank 0 with the number of steps that are done, and of all that are known of.
    pub fn progress(self, progress: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(progress), ..self }
    }

    /// Examines the hosts. Every rank gets a report, even one that meets no other.
    ///
    /// # Errors
    ///
    /// If this rank's own settings are wrong, or its host refuses it a port.
    pub fn run(&self) -> Result<Report> {
        let failed = |fault| Error::new("the doctor", fault);
        if !TIMEOUTS.contains(&self.timeout) {
            return Err(failed(Fault::new(
                FaultKind::Config,
                "the timeout must be from 10s to 24h",
            )));
        }
        let exam::Findings { me, cluster, evidence, ending, deadline } =
            exam::examine(self).map_err(failed)?;
        let check = ending.unwrap_or_else(|| {
            let (address, island) = Plan::new(&cluster, &evidence).settings(&cluster, me);
            let mut config = island.into_iter().fold(self.config.clone(), Config::island);
            if let Some(address) = address {
                config = config
                    .interfaces(address.to_string())
                    .transports([Transport::Shm, Transport::Tcp]);
            }
            all_reduce(config, deadline)
                .map_or_else(|error| Check::Failed(error.into_fault()), |()| Check::Passed)
        });
        Ok(ringway_doctor::report(&cluster, &evidence, &check, me))
    }
}

/// Starts a real group, and checks every element of a sum.
fn all_reduce(config: Config, deadline: Instant) -> Result<()> {
    let left = || clock::until(deadline).max(Duration::from_secs(2));
    // Its warnings would only repeat the report.
    let world = config.log("off").init_timeout(left() / 2).build()?;
    let (rank, size) = (world.rank() as u32, world.size() as u32);
    let mut values: Vec<u32> =
        (0..CHECKED_ELEMENTS).map(|index| index.wrapping_mul(rank + 1)).collect();
    world.with_timeout(left() / 2).all_reduce(&mut values, Op::Sum)?;
    let factor = size * (size + 1) / 2;
    let mut right =
        [(0..).zip(values).all(|(index, value): (u32, u32)| value == index.wrapping_mul(factor))];
    world.with_timeout(left() / 2).all_reduce(&mut right, Op::And)?;
    if right != [true] {
        return Err(Error::new(
            "all_reduce",
            Fault::new(FaultKind::Network, "a rank got a wrong result"),
        ));
    }
    world.close()
}

impl fmt::Debug for Doctor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Doctor")
            .field("config", &self.config)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
