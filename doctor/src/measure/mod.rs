//! Meeting the other ranks, and measuring with them.
//!
//! The ranks synchronise through the rendezvous, which works even if no two of them reach each other. They carry on
//! without ranks that are missing. Only rank 0's clock decides when time is up.

pub(crate) mod messages;
pub(crate) mod sequence;
mod session;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::{Fault, clock, codec};
use ringway_bootstrap::{Rendezvous, RendezvousOptions};
use ringway_control::dial::Dialler;
use ringway_control::encryption::Policy;
use ringway_control::port::Port;
use ringway_control::roster::Profile;
use ringway_transport::verbs::Adapters;

use self::messages::{compile, read_table};
use self::session::Session;
use crate::analysis::Check;
use crate::cluster::Cluster;
use crate::evidence::Evidence;
use crate::facts::Facts;
use crate::probe::Prober;

/// The range that [`Options::timeout`] must lie in.
pub const TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_secs(10)..=Duration::from_secs(86_400);

/// The user's choices. Those of rank 0 hold for all ranks.
#[derive(Clone)]
pub struct Options {
    /// How long the whole test may take.
    pub timeout: Duration,
    /// Whether to probe every pair even in a large cluster.
    pub all_pairs: bool,
    /// Called on rank 0 with the number of steps done, and the number known so far.
    pub progress: Arc<dyn Fn(usize, usize) + Send + Sync>,
}

/// This rank's open port, its profile, and its RDMA devices if it offers verbs.
pub type LocalHost = (Port, Profile, Option<Arc<Adapters>>);

/// The results of everything but the final allreduce.
pub struct Measurements {
    /// The hosts and their networks.
    pub cluster: Cluster,
    /// What was measured.
    pub evidence: Evidence,
    /// How the job ended, if ranks are missing and so the allreduce cannot run.
    pub aborted: Option<Check>,
    /// When the allreduce must be over.
    pub deadline: Instant,
}

/// Meets the other ranks and measures the paths between their hosts. The timeout counts from `start`, but waiting for the ranks
/// uses at most a third of it.
pub fn measure(
    options: &Options,
    start: Instant,
    rendezvous: RendezvousOptions<'_>,
    (port, profile, adapters): LocalHost,
    facts: Facts,
) -> Result<Measurements, Fault> {
    let RendezvousOptions { launch, reactor, log, .. } = rendezvous;
    let (me, timeout) = (launch.rank, options.timeout);
    let payload = codec::encode(&(profile, facts));
    let alone = |aborted| {
        let payloads =
            (0..launch.size).map(|rank| if rank == me { payload.clone() } else { Vec::new() });
        let (roster, facts) = compile(payloads.collect());
        let mut cluster = Cluster::new(Arc::new(roster), facts, false);
        cluster.placement = launch.placement.clone();
        Ok(Measurements {
            cluster,
            evidence: Evidence::default(),
            aborted,
            deadline: start + timeout,
        })
    };
    if launch.rendezvous.is_none() || launch.size <= 1 {
        return alone(None);
    }

    let left = || timeout - clock::since(start).min(timeout / 3);
    let table =
        |payloads| Ok(codec::encode(&(compile(payloads), options.all_pairs, left(), timeout)));
    let (rendezvous, table) = match Rendezvous::join_partial(rendezvous, payload.clone(), table) {
        Ok(joined) => joined,
        Err(fault) => return alone(Some(Check::CutOff(fault))),
    };
    let (mut cluster, left, timeout) = read_table(&table, launch.size)?;
    cluster.placement = launch.placement.clone();
    let (now, roster) = (clock::now(), Arc::clone(&cluster.roster));
    // It sends only zeros, and times the network itself.
    let job = (rendezvous.outcome().id, rendezvous.outcome().key.clone());
    let dialler = Dialler::new(me, job, Policy::Never, roster, log.clone(), adapters);
    let mut session = Session {
        options,
        rendezvous,
        prober: Prober::start(reactor, Arc::new(dialler), port)?,
        cluster: &cluster,
        me,
        evidence: Evidence::default(),
        missing: cluster.absent_ranks(),
        deadline: now + left.saturating_sub(timeout / 4),
        steps: (0, 1),
    };
    let aborted = match sequence::run(&cluster, &mut session) {
        Err(fault) => Some(Check::CutOff(fault)),
        Ok(()) => (!session.missing.is_empty()).then(|| Check::Missing(session.missing.clone())),
    };
    let evidence = std::mem::take(&mut session.evidence);
    drop(session);
    Ok(Measurements { cluster, evidence, aborted, deadline: now + left })
}
