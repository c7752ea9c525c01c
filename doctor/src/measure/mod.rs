//! The sequence of measurements that all ranks go through together.
//!
//! The ranks synchronise through the rendezvous, which works even if no two of them reach each other. They carry on
//! without ranks that are missing. Only rank 0's clock decides when time is up.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, clock, codec};
use ringway_bootstrap::{Rendezvous, RendezvousOptions};
use ringway_control::Roster;
use ringway_control::dial::Dialler;
use ringway_control::encryption::Policy;
use ringway_control::port::Port;
use ringway_control::roster::Profile;
use ringway_transport::verbs::Adapters;

use crate::analysis::{Check, Recommendation};
use crate::cluster::Cluster;
use crate::evidence::{Evidence, Facts, Pair, Sample};
use crate::probe::Prober;

/// The range that [`Options::timeout`] must lie in.
pub const TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_secs(10)..=Duration::from_secs(86_400);

/// The least and the most time that a pair sends for. Within these bounds, all rounds share `ROUNDS_BUDGET`.
const WINDOWS: (Duration, Duration) = (Duration::from_millis(45), Duration::from_millis(180));
const ROUNDS_BUDGET: Duration = Duration::from_secs(12);
/// How long a pair that seemed slow sends for when it is timed again, alone.
const RETIMING_WINDOW: Duration = Duration::from_millis(450);
/// How long probing all paths may take, and how long timing one path may take.
const REACH_TIMEOUT: Duration = Duration::from_secs(40);
const TIMING_TIMEOUT: Duration = Duration::from_secs(6);
/// How long after those timeouts a rank may still report, before it counts as missing.
const GRACE: Duration = Duration::from_secs(4);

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

/// What rank 0 sends to all: the roster and the facts, `all_pairs`, the time left, and the whole timeout.
type Table = ((Roster, Vec<Option<Facts>>), bool, Duration, Duration);
type Samples = Vec<(usize, Pair, Sample)>;

struct Session<'a> {
    options: &'a Options,
    rendezvous: Rendezvous<'a>,
    prober: Prober<'a>,
    cluster: &'a Cluster,
    me: u32,
    evidence: Evidence,
    missing: BTreeSet<u32>,
    /// When the measuring stops.
    deadline: Instant,
    /// How many steps are done, and how many are known so far.
    steps: (usize, usize),
}

/// Meets the other ranks and measures the paths between their hosts. The timeout counts from `start`.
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
        let cluster = Cluster::new(Arc::new(roster), facts, false);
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

    let left = || timeout.saturating_sub(clock::since(start));
    let table =
        |payloads| Ok(codec::encode(&(compile(payloads), options.all_pairs, left(), timeout)));
    let (rendezvous, table) = match Rendezvous::join_partial(rendezvous, payload.clone(), table) {
        Ok(joined) => joined,
        Err(fault) => return alone(Some(Check::CutOff(fault))),
    };
    let (cluster, left, timeout) = read_table(&table, launch.size)?;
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
        steps: (0, cluster.networks() + 1),
    };
    let aborted = match session.run() {
        Err(fault) => Some(Check::CutOff(fault)),
        Ok(()) => (!session.missing.is_empty()).then(|| Check::Missing(session.missing.clone())),
    };
    let evidence = std::mem::take(&mut session.evidence);
    drop(session);
    Ok(Measurements { cluster, evidence, aborted, deadline: now + left })
}

impl Session<'_> {
    fn run(&mut self) -> Result<(), Fault> {
        let (cluster, host) = (self.cluster, self.cluster.host_probed_by(self.me));
        // A barrier: after it, every rank's prober is listening.
        self.share(GRACE, Vec::new())?;
        // Verbs connections are set up over TCP, so probe the TCP networks first.
        for verbs in [false, true] {
            let networks =
                (0..cluster.networks()).filter(|&network| cluster.is_verbs(network) == verbs);
            let networks: Vec<_> = networks.collect();
            let (mut paths, mut probes) = (Vec::new(), Vec::new());
            for &network in &networks {
                for pair in cluster.pairs(network).into_iter().filter(|pair| Some(pair.0) == host) {
                    let Some(probe) = cluster.probe(network, pair, &self.evidence) else {
                        continue;
                    };
                    paths.push((network, pair));
                    probes.push(probe);
                }
            }
            let limit = self.left().min(REACH_TIMEOUT);
            let outcomes = paths.into_iter().zip(self.prober.reach(probes, clock::now() + limit));
            let samples = outcomes.filter_map(|((network, pair), reach)| {
                Some((network, pair, Sample { reach: reach?, timing: None }))
            });
            self.share(limit + GRACE, samples.collect())?;
            self.advance(networks.len());
        }
        let rounds = self.rounds(|network| cluster.rounds(self.evidence.working(network)));
        let window = (ROUNDS_BUDGET / rounds.len().max(1) as u32).clamp(WINDOWS.0, WINDOWS.1);
        self.time(window, rounds)?;
        // Retry the untimed paths, unless a rank is missing: its timings are lost through no fault of the paths.
        if self.missing.is_empty() {
            let rounds = self.rounds(|network| cluster.rounds(self.evidence.untimed(network)));
            self.time(WINDOWS.0, rounds)?;
        }
        if self.missing.is_empty() && !self.evidence.cut_short {
            self.evidence.fail_untimed();
        }
        let slow =
            |network| Recommendation::slow_pairs(cluster, &self.evidence, network).into_iter();
        self.time(
            RETIMING_WINDOW,
            self.rounds(|network| slow(network).map(|pair| vec![pair]).collect()),
        )
    }

    /// The rounds of all networks, each with the index of its network.
    fn rounds(&self, of: impl Fn(usize) -> Vec<Vec<Pair>>) -> Vec<(usize, Vec<Pair>)> {
        let labelled = |network| of(network).into_iter().map(move |round| (network, round));
        (0..self.cluster.networks()).flat_map(labelled).collect()
    }

    /// Times the pairs of each round together, and then tells all ranks the results.
    fn time(&mut self, window: Duration, rounds: Vec<(usize, Vec<Pair>)>) -> Result<(), Fault> {
        let (host, mut samples) = (self.cluster.host_probed_by(self.me), Vec::new());
        self.steps.1 += rounds.len();
        for (network, round) in rounds {
            if self.evidence.cut_short {
                break;
            }
            let limit = self.left().min(TIMING_TIMEOUT);
            let timed = round.into_iter().find(|pair| Some(pair.0) == host).and_then(|pair| {
                let probe = self.cluster.probe(network, pair, &self.evidence);
                let probe = probe.filter(|probe| !self.missing.contains(&probe.peer))?;
                let timing = self.prober.time(probe, window, clock::now() + limit);
                let reach = self.evidence.get(network, pair)?.reach.clone();
                Some((network, pair, Sample { reach, timing }))
            });
            samples.extend(timed);
            self.share(limit + GRACE, Vec::new())?;
            self.advance(1);
        }
        self.share(GRACE, samples)
    }

    /// Waits for all ranks that are left, and adds their samples to the evidence.
    fn share(&mut self, limit: Duration, samples: Samples) -> Result<(), Fault> {
        let deadline = self.deadline;
        let combine = |payloads| Ok(combine(payloads, clock::now() >= deadline));
        self.rendezvous.set_timeout(limit);
        let result = self.rendezvous.exchange(Ok(codec::encode(&samples)), combine)?;
        read_combined(&result, self.cluster, &mut self.evidence, &mut self.missing)
    }

    fn left(&self) -> Duration {
        clock::until(self.deadline)
    }

    fn advance(&mut self, steps: usize) {
        self.steps.0 += steps;
        if self.me == 0 {
            (self.options.progress)(self.steps.0, self.steps.1);
        }
    }
}

/// Compiles the roster. A rank that sent nothing gets a placeholder entry, and no facts.
pub fn compile(payloads: Vec<Vec<u8>>) -> (Roster, Vec<Option<Facts>>) {
    let read = |payload: &Vec<u8>| match codec::decode::<(Profile, Facts)>(payload) {
        Ok((profile, facts)) => (profile, Some(facts)),
        Err(_) => (Profile::alone(), None),
    };
    let (profiles, facts) = payloads.iter().map(read).unzip();
    (Roster::compile(profiles), facts)
}

/// The cluster in rank 0's table for a job of `size` ranks, the time left, and the whole timeout.
pub fn read_table(table: &[u8], size: u32) -> Result<(Cluster, Duration, Duration), Fault> {
    let ((roster, facts), all_pairs, left, timeout): Table =
        codec::decode(table).map_err(malformed)?;
    let roster = Arc::new(Roster::decode(&codec::encode(&roster), size)?);
    if facts.len() != size as usize {
        return Err(malformed("facts of the wrong number of ranks"));
    }
    Ok((Cluster::new(roster, facts, all_pairs), left.min(*TIMEOUTS.end()), timeout))
}

/// What rank 0 sends to all after a step: their samples, the ranks that sent none, and whether time is up.
pub fn combine(payloads: Vec<Vec<u8>>, is_late: bool) -> Vec<u8> {
    let (mut all, mut missing) = (Samples::new(), Vec::new());
    for (rank, payload) in (0u32..).zip(payloads) {
        match codec::decode::<Samples>(&payload) {
            Ok(samples) => all.extend(samples),
            Err(_) => missing.push(rank),
        }
    }
    codec::encode(&(all, missing, is_late))
}

/// Takes in what [`combine`] made, apart from the paths and ranks that `cluster` does not have.
pub fn read_combined(
    combined: &[u8],
    cluster: &Cluster,
    evidence: &mut Evidence,
    missing: &mut BTreeSet<u32>,
) -> Result<(), Fault> {
    let (samples, ranks, is_late): (Samples, Vec<u32>, bool) =
        codec::decode(combined).map_err(malformed)?;
    for (network, pair, sample) in
        samples.into_iter().filter(|(network, pair, _)| cluster.has(*network, *pair))
    {
        evidence.add(network, pair, sample);
    }
    missing.extend(ranks.into_iter().filter(|&rank| rank < cluster.roster.size()));
    evidence.cut_short |= is_late;
    Ok(())
}

fn malformed(what: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::Protocol, format!("rank 0 sent {what}")).blaming(0)
}
