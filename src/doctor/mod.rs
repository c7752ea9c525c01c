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

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, Log, clock};
use ringway_bootstrap::{RendezvousAddress, RendezvousOptions};
use ringway_control::reactor::Reactor;
use ringway_doctor::{
    Check, Measurements, Options, Recommendation, TIMEOUTS, gather_facts, measure,
};
#[doc(inline)]
pub use ringway_doctor::{Finding, FindingKind, Host, Network, Outcome, Path, Report, Verdict};

use crate::node::{Listening, listen};
use crate::settings::{self, Settings};
use crate::{Config, Error, Op, Result, Transport};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(180);

/// Enough elements for full-size packets on every link.
const CHECKED_ELEMENTS: u32 = 1 << 18;

/// How to examine a job's hosts. Rank 0's choices hold for all.
#[derive(Clone)]
#[must_use]
pub struct Doctor {
    config: Config,
    options: Options,
}

impl Doctor {
    /// The ranks find each other, and choose their interfaces, as `config` would have a group do.
    pub fn new(config: Config) -> Self {
        let progress = Arc::new(|_, _| ());
        Self { config, options: Options { timeout: DEFAULT_TIMEOUT, all_pairs: false, progress } }
    }

    /// How long the whole test may take, from 10 seconds to a day. The default is 3 minutes. The ranks have a third of
    /// that time to arrive, and measuring stops after three quarters of it.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { options: Options { timeout, ..self.options }, ..self }
    }

    /// Tries every pair of up to 256 hosts. By default that is done for up to 64, and a sample beyond.
    pub fn all_pairs(self, all_pairs: bool) -> Self {
        Self { options: Options { all_pairs, ..self.options }, ..self }
    }

    /// Calls `progress` on rank 0 with the number of steps done, and the number known so far.
    pub fn progress(self, progress: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { options: Options { progress: Arc::new(progress), ..self.options }, ..self }
    }

    /// Examines the hosts. Every rank gets a report, even one that meets no other.
    ///
    /// # Errors
    ///
    /// If this rank's own settings are wrong, or its host refuses it a port.
    pub fn run(&self) -> Result<Report> {
        let failed = |fault| Error::new("the doctor", fault);
        if !TIMEOUTS.contains(&self.options.timeout) {
            let text = "the timeout must be from 10s to 24h";
            return Err(failed(Fault::new(FaultKind::Config, text)));
        }
        let (me, Measurements { cluster, evidence, aborted, deadline }) =
            self.measure().map_err(failed)?;
        let check = aborted.unwrap_or_else(|| {
            let (address, island) = Recommendation::new(&cluster, &evidence).settings(&cluster, me);
            let mut config = island.into_iter().fold(self.config.clone(), Config::island);
            if let Some(address) = address {
                let transports = [Transport::Shm, Transport::Tcp];
                config = config.interfaces(address.to_string()).transports(transports);
            }
            all_reduce(config, deadline)
                .map_or_else(|error| Check::Failed(error.into_fault()), |()| Check::Passed)
        });
        Ok(ringway_doctor::report(&cluster, &evidence, &check, me))
    }

    /// Opens this rank's port as a group would, and measures from it. Returns this rank's number and the results.
    fn measure(&self) -> Result<(u32, Measurements), Fault> {
        let (start, config) = (clock::now(), &self.config);
        let (launch, variables) = &config.launch()?;
        let settings = Settings::read(config, variables)?;
        let key = &settings::key(config, variables)?;
        let (log, reactor) = (&Log::new(&settings.log, launch.rank), &Reactor::start()?);
        let address = launch.rendezvous.as_ref().filter(|_| launch.size > 1);
        // The doctor listens only once, so it cannot wait to see whether a loopback address has led to other hosts.
        let is_local =
            |at: &RendezvousAddress| at.is_loopback() && !settings.interfaces.names_a_network();
        let loopback_only = launch.one_host || address.is_none_or(is_local);
        let avoid = address.and_then(|at| at.port());
        let local =
            listen(&settings, Listening { loopback_only, avoid, ..Listening::default() }, log)?;
        let facts = gather_facts(variables, loopback_only, gpus());
        let timeout = Some(self.options.timeout / 3);
        let rendezvous = RendezvousOptions {
            launch,
            token: key,
            home: settings.home.as_deref(),
            timeout,
            agreed: Vec::new(),
            reactor,
            log,
            port: None,
            interrupt: None,
        };
        Ok((launch.rank, measure(&self.options, start, rendezvous, local, facts)?))
    }
}

/// A digest of each GPU that this rank can see.
#[cfg(feature = "cuda")]
fn gpus() -> Vec<u64> {
    let gpus = ringway_cuda::gpus().into_iter().flatten();
    gpus.map(|gpu| ringway_base::digest(gpu.uuid.as_bytes())).collect()
}

#[cfg(not(feature = "cuda"))]
fn gpus() -> Vec<u64> {
    Vec::new()
}

/// Starts a real group, and checks every element of a sum.
fn all_reduce(config: Config, deadline: Instant) -> Result<()> {
    let left = || clock::until(deadline).max(Duration::from_secs(2));
    // The group's warnings would only repeat the report.
    let mut config = config.log("off").init_timeout(left() / 2);
    config.never_awaits_network = true;
    let world = config.build()?;
    let (rank, size) = (world.rank() as u32, world.size() as u32);
    let mut values: Vec<u32> =
        (0..CHECKED_ELEMENTS).map(|index| index.wrapping_mul(rank + 1)).collect();
    world.with_timeout(left() / 2).all_reduce(&mut values, Op::Sum)?;
    let factor = size * (size + 1) / 2;
    let mut right =
        [(0..).zip(values).all(|(index, value): (u32, u32)| value == index.wrapping_mul(factor))];
    world.with_timeout(left() / 2).all_reduce(&mut right, Op::And)?;
    if right != [true] {
        let fault = Fault::new(FaultKind::Network, "a rank got a wrong result");
        return Err(Error::new("all_reduce", fault));
    }
    world.close()
}

impl fmt::Debug for Doctor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Doctor")
            .field("config", &self.config)
            .field("timeout", &self.options.timeout)
            .finish_non_exhaustive()
    }
}
