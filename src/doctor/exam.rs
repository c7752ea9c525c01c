//! The ranks' measuring, step by step.
//!
//! They keep in step at the rendezvous, since that works even where no two of them reach each other. The
//! meeting goes on without those that are missing, and rank 0's clock alone says when time is up.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, Log, clock, codec};
use ringway_bootstrap::{Rendezvous, RendezvousOptions};
use ringway_control::Roster;
use ringway_control::dial::Identity;
use ringway_control::exam::Examiner;
use ringway_control::reactor::Reactor;
use ringway_control::roster::Profile;
use ringway_doctor::{Check, Cluster, Evidence, Facts, Pair, Plan, Sample};

use super::{Doctor, facts};
use crate::node::listen;
use crate::settings::{self, Settings};

/// How long a pair sends for: as long as all rounds fit in the budget, within these bounds.
const WINDOWS: (Duration, Duration) = (Duration::from_millis(45), Duration::from_millis(180));
const ROUNDS_BUDGET: Duration = Duration::from_secs(12);
/// The same for a pair that seemed slow, and is timed again alone.
const SECOND_WINDOW: Duration = Duration::from_millis(450);
/// The most that trying all of a network's paths may take, and timing one.
const REACH_PATIENCE: Duration = Duration::from_secs(40);
const TIMING_PATIENCE: Duration = Duration::from_secs(6);
/// How much later than that a rank may report, before it counts as missing.
const GRACE: Duration = Duration::from_secs(4);

/// All but the final allreduce.
pub(super) struct Findings {
    pub(super) me: u32,
    pub(super) cluster: Cluster,
    pub(super) evidence: Evidence,
    /// Why there can be no such allreduce.
    pub(super) ending: Option<Check>,
    pub(super) deadline: Instant,
}

type Samples = Vec<(usize, Pair, Sample)>;

struct Exam<'a> {
    doctor: &'a Doctor,
    meeting: Rendezvous<'a>,
    examiner: Examiner<'a>,
    cluster: &'a Cluster,
    me: u32,
    evidence: Evidence,
    missing: BTreeSet<u32>,
    /// When the measuring stops.
    deadline: Instant,
    /// The steps that are done, and all that are known of.
    steps: (usize, usize),
}

pub(super) fn examine(doctor: &Doctor) -> Result<Findings, Fault> {
    let (start, config, timeout) = (clock::now(), &doctor.config, doctor.timeout);
    let (launch, variables) = config.launch()?;
    let (settings, key, me) =
        (Settings::read(config, &variables)?, settings::key(config, &variables)?, launch.rank);
    let (log, reactor) = (Log::new(&settings.log, me), Reactor::start()?);
    let rendezvous = launch.rendezvous.as_ref().filter(|_| launch.size > 1);
    let loopback_only =
        launch.one_host || rendezvous.is_none_or(|rendezvous| rendezvous.is_loopback());
    let (port, profile, adapters) =
        listen(&settings, loopback_only, rendezvous.and_then(|r| r.port()), &log)?;
    let offer = codec::encode(&(profile, facts::gather(&variables, loopback_only)));
    let findings = |cluster, evidence, ending, deadline| {
        Ok(Findings { me, cluster, evidence, ending, deadline })
    };
    let alone = |ending| {
        let offers =
            (0..launch.size).map(|rank| if rank == me { offer.clone() } else { Vec::new() });
        let (roster, facts) = compile(offers.collect());
        findings(
            Cluster::new(Arc::new(roster), facts, false),
            Evidence::default(),
            ending,
            start + timeout,
        )
    };
    if rendezvous.is_none() {
        return alone(None);
    }

    let terms = RendezvousOptions {
        launch: &launch,
        key: &key,
        timeout: Some(timeout / 3),
        agreed: Vec::new(),
        reactor: &reactor,
        log: &log,
    };
    let table = |offers| {
        Ok(codec::encode(&(
            compile(offers),
            doctor.all_pairs,
            timeout.saturating_sub(clock::since(start)),
            timeout,
        )))
    };
    let (meeting, table) = match Rendezvous::join_whoever_comes(terms, offer.clone(), table) {
        Ok(joined) => joined,
        Err(fault) => return alone(Some(Check::CutOff(fault))),
    };
    let ((roster, facts), all_pairs, left, timeout): (
        (Roster, Vec<Option<Facts>>),
        _,
        Duration,
        Duration,
    ) = codec::decode(&table).map_err(malformed)?;
    let roster = Arc::new(Roster::decode(&codec::encode(&roster), launch.size)?);
    if facts.len() != launch.size as usize {
        return Err(malformed("facts of the wrong number of ranks"));
    }
    let (now, left) = (clock::now(), left.min(*super::TIMEOUTS.end()));
    let missing =
        (0..).zip(&facts).filter(|(_, facts)| facts.is_none()).map(|(rank, _)| rank).collect();
    let cluster = Cluster::new(Arc::clone(&roster), facts, all_pairs);
    let (job, topology, junction) = (meeting.job(), OnceLock::new(), Default::default());
    let identity = Identity {
        me,
        job,
        key: key.clone(),
        roster,
        log: log.clone(),
        topology,
        adapters,
        junction,
    };
    let examiner = Examiner::start(&reactor, Arc::new(identity), port)?;
    let (evidence, deadline) = (Evidence::default(), now + left.saturating_sub(timeout / 4));
    let steps = (0, cluster.networks() + 1);
    let mut exam = Exam {
        doctor,
        meeting,
        examiner,
        cluster: &cluster,
        me,
        evidence,
        missing,
        deadline,
        steps,
    };
    let ending = match exam.measure() {
        Err(fault) => Some(Check::CutOff(fault)),
        Ok(()) => (!exam.missing.is_empty()).then(|| Check::Missing(exam.missing.clone())),
    };
    let evidence = std::mem::take(&mut exam.evidence);
    drop(exam);
    findings(cluster, evidence, ending, now + left)
}

impl Exam<'_> {
    fn measure(&mut self) -> Result<(), Fault> {
        let (cluster, host) = (self.cluster, self.cluster.led_by(self.me));
        // Every rank is answering once this has passed.
        self.share(GRACE, Vec::new())?;
        // Verbs are set up over the others, so those come first.
        for verbs in [false, true] {
            let networks =
                (0..cluster.networks()).filter(|&network| cluster.is_verbs(network) == verbs);
            let networks: Vec<_> = networks.collect();
            let ours = networks.iter().flat_map(|&network| {
                cluster.pairs(network).into_iter().map(move |pair| (network, pair))
            });
            let ours = ours.filter(|(_, pair)| Some(pair.0) == host);
            let (paths, trials): (Vec<_>, Vec<_>) = ours
                .filter_map(|(network, pair)| {
                    Some(((network, pair), cluster.trial(network, pair, &self.evidence)?))
                })
                .unzip();
            let patience = self.left().min(REACH_PATIENCE);
            let outcomes =
                paths.into_iter().zip(self.examiner.reach(trials, clock::now() + patience));
            let samples = outcomes.filter_map(|((network, pair), reach)| {
                Some((network, pair, Sample { reach: reach?, timing: None }))
            });
            self.share(patience + GRACE, samples.collect())?;
            self.advance(networks.len());
        }
        let of = |network| {
            cluster
                .rounds(self.evidence.working(network))
                .into_iter()
                .map(move |round| (network, round))
        };
        let rounds: Vec<_> = (0..cluster.networks()).flat_map(of).collect();
        self.time(
            (ROUNDS_BUDGET / rounds.len().max(1) as u32).clamp(WINDOWS.0, WINDOWS.1),
            rounds,
        )?;
        // A missing rank takes its timings with it, which is no path's fault.
        if self.missing.is_empty() {
            let of = |network| {
                cluster
                    .rounds(self.evidence.untimed(network))
                    .into_iter()
                    .map(move |round| (network, round))
            };
            self.time(WINDOWS.0, (0..cluster.networks()).flat_map(of).collect())?;
        }
        if self.missing.is_empty() && !self.evidence.cut_short {
            self.evidence.fail_untimed();
        }
        let of = |network| {
            Plan::doubts(cluster, &self.evidence, network)
                .into_iter()
                .map(move |pair| (network, vec![pair]))
        };
        self.time(SECOND_WINDOW, (0..cluster.networks()).flat_map(of).collect())
    }

    /// Times the pairs of each round together, and then tells all ranks the results.
    fn time(&mut self, window: Duration, rounds: Vec<(usize, Vec<Pair>)>) -> Result<(), Fault> {
        let (host, mut samples) = (self.cluster.led_by(self.me), Vec::new());
        self.steps.1 += rounds.len();
        for (network, round) in rounds {
            if self.evidence.cut_short {
                break;
            }
            let patience = self.left().min(TIMING_PATIENCE);
            let timed = round.into_iter().find(|pair| Some(pair.0) == host).and_then(|pair| {
                let trial = self
                    .cluster
                    .trial(network, pair, &self.evidence)
                    .filter(|trial| !self.missing.contains(&trial.peer))?;
                let timing = self.examiner.time(trial, window, clock::now() + patience);
                Some((
                    network,
                    pair,
                    Sample { timing, ..self.evidence.get(network, pair)?.clone() },
                ))
            });
            samples.extend(timed);
            self.share(patience + GRACE, Vec::new())?;
            self.advance(1);
        }
        self.share(GRACE, samples)
    }

    /// Waits for all ranks that are left, and adds their samples to the evidence.
    fn share(&mut self, patience: Duration, samples: Samples) -> Result<(), Fault> {
        let (cluster, deadline) = (self.cluster, self.deadline);
        let combine = |offers: Vec<Vec<u8>>| {
            let (mut all, mut missing) = (Samples::new(), Vec::new());
            for (rank, offer) in (0u32..).zip(offers) {
                match codec::decode::<Samples>(&offer) {
                    Ok(samples) => all.extend(samples),
                    Err(_) => missing.push(rank),
                }
            }
            Ok(codec::encode(&(all, missing, clock::now() >= deadline)))
        };
        self.meeting.set_timeout(patience);
        let result = self.meeting.exchange(Ok(codec::encode(&samples)), combine)?;
        let (samples, missing, late): (Samples, Vec<u32>, bool) =
            codec::decode(&result).map_err(malformed)?;
        for (network, pair, sample) in
            samples.into_iter().filter(|(network, pair, _)| cluster.has(*network, *pair))
        {
            self.evidence.add(network, pair, sample);
        }
        self.missing.extend(missing.into_iter().filter(|&rank| rank < cluster.ranks()));
        self.evidence.cut_short |= late;
        Ok(())
    }

    fn left(&self) -> Duration {
        clock::until(self.deadline)
    }

    fn advance(&mut self, steps: usize) {
        self.steps.0 += steps;
        if self.me == 0 {
            (self.doctor.progress)(self.steps.0, self.steps.1);
        }
    }
}

/// A rank with no offer gets a place in the table, and no facts.
fn compile(offers: Vec<Vec<u8>>) -> (Roster, Vec<Option<Facts>>) {
    let read = |offer: &Vec<u8>| match codec::decode::<(Profile, Facts)>(offer) {
        Ok((profile, facts)) => (profile, Some(facts)),
        Err(_) => (Profile::alone(), None),
    };
    let (profiles, facts) = offers.iter().map(read).unzip();
    (Roster::compile(profiles), facts)
}

fn malformed(what: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::Protocol, format!("rank 0 sent {what}")).blaming(0)
}
