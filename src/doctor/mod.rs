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
use ringway_doctor::{Advice, Check, Facts, Measurements, Options, TIMEOUTS, measure};
#[doc(inline)]
pub use ringway_doctor::{
    Change, Finding, FindingKind, Host, Interface, InterfaceVerdict, Network, Outcome, Path,
    Report, Verdict,
};

use crate::node::{Listening, listen};
use crate::settings::{self, Settings};
use crate::{Config, Error, Op, Result};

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
    /// that time to arrive, or `RINGWAY_INIT_TIMEOUT` if that is set. Measuring stops after three quarters of it.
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
            let mut config = self.config.clone();
            config.exported = Advice::new(&cluster, &evidence).variables(&cluster, me);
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
        let mut facts = Facts::gather(
            variables,
            (&settings.interfaces, &settings.adapters),
            loopback_only,
            gpus(),
        );
        facts
            .settings
            .extend(config.interfaces.clone().map(|list| ("RINGWAY_IFNAME".into(), list)));
        let [has_init_timeout, _] = has_timeouts(config);
        let timeout =
            if has_init_timeout { settings.init_timeout } else { Some(self.options.timeout / 3) };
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

/// Whether the user has set the timeout of start-up, and that of calls. Errors recommend raising them, so they override
/// the doctor's own.
fn has_timeouts(config: &Config) -> [bool; 2] {
    let is_set = |name| config.variables().text(name) != Ok(None);
    [
        config.init_timeout.is_some() || is_set("RINGWAY_INIT_TIMEOUT"),
        config.timeout.is_some() || is_set("RINGWAY_TIMEOUT"),
    ]
}

/// Starts a real group, and checks every element of a sum.
fn all_reduce(config: Config, deadline: Instant) -> Result<()> {
    let left = || clock::until(deadline).max(Duration::from_secs(2));
    // The group's warnings would only repeat the report.
    let ([has_init_timeout, has_timeout], mut config) = (has_timeouts(&config), config.log("off"));
    if !has_init_timeout {
        config = config.init_timeout(left() / 2);
    }
    config.never_awaits_network = true;
    let world = config.build()?;
    let timed = || if has_timeout { world.clone() } else { world.with_timeout(left() / 2) };
    let (rank, size) = (world.rank() as u32, world.size() as u32);
    let mut values: Vec<u32> =
        (0..CHECKED_ELEMENTS).map(|index| index.wrapping_mul(rank + 1)).collect();
    timed().all_reduce(&mut values, Op::Sum)?;
    let factor = size * (size + 1) / 2;
    let mut right =
        [(0..).zip(values).all(|(index, value): (u32, u32)| value == index.wrapping_mul(factor))];
    timed().all_reduce(&mut right, Op::And)?;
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
