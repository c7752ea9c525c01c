//! One rank's part in each step of the sequence: making its host's probes, and sharing the results.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ringway_base::{Fault, clock, codec};
use ringway_bootstrap::Rendezvous;

use super::Options;
use super::messages::{Observations, combine, read_combined};
use super::sequence::{Measure, Round, Test};
use crate::cluster::Cluster;
use crate::evidence::{Evidence, Observation, Trial};
use crate::probe::Prober;

/// How long probing all paths may take, and how long one test of one path may take.
const REACH_TIMEOUT: Duration = Duration::from_secs(40);
const TEST_TIMEOUT: Duration = Duration::from_secs(6);
/// How long after those timeouts a rank may still report, before it counts as missing.
const GRACE: Duration = Duration::from_secs(8);

pub(super) struct Session<'a> {
    pub(super) options: &'a Options,
    pub(super) rendezvous: Rendezvous<'a>,
    pub(super) prober: Prober<'a>,
    pub(super) cluster: &'a Cluster,
    pub(super) me: u32,
    pub(super) evidence: Evidence,
    pub(super) missing: BTreeSet<u32>,
    /// When the measuring stops.
    pub(super) deadline: Instant,
    /// How many steps are done, and how many are known so far.
    pub(super) steps: (usize, usize),
}

impl Measure for Session<'_> {
    fn evidence(&mut self) -> &mut Evidence {
        &mut self.evidence
    }

    fn has_all_ranks(&self) -> bool {
        self.missing.iter().all(|&rank| self.cluster.host_probed_by(rank).is_none())
    }

    fn probe(&mut self, networks: &[usize]) -> Result<(), Fault> {
        // After this barrier, every rank's prober is listening.
        self.share(GRACE, Vec::new())?;
        let (cluster, host) = (self.cluster, self.cluster.host_probed_by(self.me));
        let (mut paths, mut probes) = (Vec::new(), Vec::new());
        for &network in networks {
            for pair in cluster.pairs(network).into_iter().filter(|pair| Some(pair.0) == host) {
                if let Some(probe) = cluster.probe(network, pair, &self.evidence) {
                    paths.push((network, pair));
                    probes.push(probe);
                }
            }
        }
        let limit = clock::until(self.deadline).min(REACH_TIMEOUT);
        let outcomes = paths.into_iter().zip(self.prober.reach(probes, clock::now() + limit));
        let observations = outcomes.filter_map(|((network, pair), reach)| {
            Some((network, pair, Observation::Reach(reach?)))
        });
        self.share(limit + GRACE, observations.collect())
    }

    fn check_carriers(&mut self) -> Result<(), Fault> {
        let (cluster, flapped) = (self.cluster, self.prober.flapped());
        let observation = |(host, network)| {
            let peer = cluster.members(network).into_iter().find(|&peer| peer != host)?;
            flapped.contains(&&*cluster.endpoint(network, host)?.nic).then_some((
                network,
                (host, peer),
                Observation::Flapped,
            ))
        };
        let own = cluster
            .host_probed_by(self.me)
            .into_iter()
            .flat_map(|host| (0..cluster.networks()).map(move |network| (host, network)));
        let observations = own.filter_map(observation).collect();
        self.share(GRACE, observations)
    }

    fn test(&mut self, test: Test, window: Duration, rounds: Vec<Round>) -> Result<(), Fault> {
        if rounds.is_empty() {
            return Ok(());
        }
        let (host, mut observations) = (self.cluster.host_probed_by(self.me), Vec::new());
        self.steps.1 += rounds.len();
        for (network, round) in rounds {
            if self.evidence.cut_short {
                break;
            }
            // Ranks poll some stores ever more slowly, so they leave a short barrier closer together than a long one.
            if matches!(test, Test::Timing(trial) if trial >= Trial::Loaded) {
                self.share(GRACE, Vec::new())?;
            }
            let limit = clock::until(self.deadline).min(TEST_TIMEOUT);
            let deadline = clock::now() + limit;
            observations.extend(round.into_iter().find(|pair| Some(pair.0) == host).and_then(
                |pair| {
                    let probe = self.cluster.probe(network, pair, &self.evidence);
                    let probe = probe.filter(|probe| !self.missing.contains(&probe.peer))?;
                    let observation = match test {
                        Test::Loss => {
                            Observation::Loss(self.prober.count_loss(probe, window, deadline)?)
                        }
                        Test::Timing(trial) => {
                            Observation::Timing(trial, self.prober.time(probe, window, deadline))
                        }
                    };
                    Some((network, pair, observation))
                },
            ));
            self.share(limit + GRACE, Vec::new())?;
            self.steps.0 += 1;
            if self.me == 0 {
                (self.options.progress)(self.steps.0, self.steps.1);
            }
        }
        self.share(GRACE, observations)
    }
}

impl Session<'_> {
    /// Waits for all ranks that are left, and adds their observations to the evidence.
    fn share(&mut self, limit: Duration, observations: Observations) -> Result<(), Fault> {
        let deadline = self.deadline;
        let combine = |payloads| Ok(combine(payloads, clock::now() >= deadline));
        self.rendezvous.set_timeout(limit);
        let result = self.rendezvous.exchange(Ok(codec::encode(&observations)), combine)?;
        read_combined(&result, self.cluster, &mut self.evidence, &mut self.missing)
    }
}
