//! The speeds of the interfaces, where hosts have a choice of paths.
//!
//! Interfaces that have one name and are on one network are taken to be alike, and form a **kind**. Each kind is
//! sampled on one pair of hosts, so the time that this takes does not grow with the cluster.

use std::collections::{BTreeMap, BTreeSet};

use ringway_base::Fault;
use ringway_transport::interface::Endpoint;

use super::{Best, CLEARLY, LEAST_MBPS, MOST_MBPS, Measure, Speed, Trial};
use crate::Roster;
use crate::topology::Topology;

/// How many samples a kind gets if it seems slow, and how many if it seems so slow that noise cannot explain it.
const SAMPLES: usize = 3;
const SAMPLES_IF_FAR_BEHIND: usize = 2;
const FAR_BEHIND: u32 = 8;
/// How many interfaces are looked at to find the other end of a trial.
const MAX_PARTNERS: usize = 16;

/// The speeds of a job's interfaces.
#[derive(Clone, Debug, Default)]
pub struct Speeds {
    pub(crate) kinds: Vec<Kind>,
    /// For each endpoint of each host, the kind of its interface.
    by_host: Vec<Vec<Option<usize>>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Kind {
    /// Its network, by a number below that of the kinds.
    pub(crate) network: usize,
    /// For each of its interfaces, the host and the best endpoint.
    pub(crate) members: Vec<(u32, usize)>,
    pub(crate) is_tunnel: bool,
    pub(crate) speed: Option<Speed>,
}

impl Speeds {
    /// Sorts the interfaces into kinds, and measures nothing.
    pub fn unknown(roster: &Roster, topology: &Topology) -> Self {
        let (mut speeds, mut indexes, mut networks) =
            (Self::default(), BTreeMap::new(), BTreeMap::new());
        for (host, entry) in (0..).zip(&roster.hosts) {
            let mut by_nic = BTreeMap::new();
            for (index, Endpoint { nic, is_tunnel, .. }) in entry.endpoints.iter().enumerate() {
                let Some(network) = topology.segment(host, index) else { continue };
                by_nic.entry(nic).or_insert_with(|| {
                    let next = speeds.kinds.len();
                    let kind = *indexes.entry((network, nic)).or_insert(next);
                    if kind == next {
                        let (network, is_tunnel) =
                            (*networks.entry(network).or_insert(next), *is_tunnel);
                        speeds.kinds.push(Kind {
                            network,
                            members: Vec::new(),
                            is_tunnel,
                            speed: None,
                        });
                    }
                    speeds.kinds[kind].members.push((host, index));
                    kind
                });
            }
            speeds
                .by_host
                .push(entry.endpoints.iter().map(|end| by_nic.get(&end.nic).copied()).collect());
        }
        speeds
    }

    /// Measures the kinds, unless no pair of hosts has a choice between them.
    pub fn measure(
        mut self,
        roster: &Roster,
        topology: &Topology,
        measure: &mut Measure<'_>,
    ) -> Result<Self, Fault> {
        let mut networks = vec![Vec::new(); self.kinds.len()];
        self.kinds.iter().for_each(|kind| networks[kind.network].extend(&kind.members));
        networks.iter_mut().for_each(|members| members.sort_unstable());
        let trial = |index: usize, kind: &Kind, round: usize| {
            // Each kind begins at another host, so that their trials run at the same time.
            let count = kind.members.len();
            let own = kind.members[(index + round * count.div_ceil(SAMPLES)) % count];
            pair_up(own, &networks[kind.network], roster, topology)
        };
        let has_choice = |trial: Trial| topology.shared_nics([trial.host, trial.peer], roster) > 1;
        if !self.kinds.iter().enumerate().filter_map(|(i, kind)| trial(i, kind, 0)).any(has_choice)
        {
            return Ok(self);
        }
        for round in 0..SAMPLES {
            let doubtful = self.doubtful(round);
            let trials = Vec::from_iter(
                doubtful.into_iter().filter_map(|i| trial(i, &self.kinds[i], round)),
            );
            if trials.is_empty() {
                break;
            }
            for (trial, sample) in trials.iter().zip(measure(&trials)?) {
                let (Some((from, to)), Some(sample)) = (trial.ends, sample) else { continue };
                for (host, endpoint) in [(trial.host, from), (trial.peer, to)] {
                    let Some(kind) = self.by_host[host as usize][endpoint] else { continue };
                    let speed = &mut self.kinds[kind].speed;
                    *speed = Some(speed.map_or(sample, |known| known.or_better(sample)));
                }
            }
        }
        Ok(self)
    }

    /// The speed of the interface of a host's endpoint, if it was measured.
    pub(crate) fn of(&self, host: u32, endpoint: usize) -> Option<Speed> {
        self.kinds[self.by_host[host as usize][endpoint]?].speed
    }

    /// A line for each of the first few kinds that were measured.
    pub fn describe(&self, roster: &Roster) -> Vec<String> {
        let line = |Kind { members, speed, .. }: &Kind| {
            let (Speed { mbps, round_trip_us }, (host, endpoint)) = ((*speed)?, members[0]);
            let nic = roster.hosts[host as usize].endpoints[endpoint].way();
            let hosts = crate::topology::names(members.iter().map(|(host, _)| *host), roster);
            let bound = match mbps {
                LEAST_MBPS => " or less",
                MOST_MBPS => " or more",
                _ => "",
            };
            Some(format!("{nic} of {hosts}: {mbps} Mbit/s{bound}, round trip {round_trip_us} us"))
        };
        self.kinds.iter().filter_map(line).take(16).collect()
    }

    /// The kinds that need another sample after so many rounds, because their speed would count against them.
    fn doubtful(&self, rounds: usize) -> BTreeSet<usize> {
        let speeds = || self.kinds.iter().filter_map(|kind| Some((kind.is_tunnel, kind.speed?)));
        let most = speeds().map(|(_, speed)| speed.mbps).max().unwrap_or(0);
        let tunnel = speeds()
            .filter(|(is_tunnel, _)| *is_tunnel)
            .map(|(_, speed)| speed)
            .reduce(Speed::or_better);
        let is_doubtful = |&index: &usize| match self.kinds[index].speed {
            None => rounds < SAMPLES_IF_FAR_BEHIND,
            Some(speed) if FAR_BEHIND * speed.mbps <= most => rounds < SAMPLES_IF_FAR_BEHIND,
            Some(speed) => {
                CLEARLY * speed.mbps <= most
                    || tunnel.is_some_and(|one| Best(Some(speed)).cannot_carry(one))
            }
        };
        (0..self.kinds.len()).filter(is_doubtful).collect()
    }
}

/// A trial between the interface `own` and a later one of its `network`, in a direction that works.
fn pair_up(
    own: (u32, usize),
    network: &[(u32, usize)],
    roster: &Roster,
    topology: &Topology,
) -> Option<Trial> {
    let entry = |(host, _): (u32, usize)| &roster.hosts[host as usize];
    let end = |member: (u32, usize)| &entry(member).endpoints[member.1];
    let later = network.iter().cycle().skip(network.partition_point(|&member| member <= own));
    let mut partners = Vec::from_iter(later.take(network.len().min(MAX_PARTNERS)).copied());
    partners.retain(|&other| entry(other).stack != entry(own).stack);
    partners.sort_by_key(|&other| {
        (end(other).subnet() != end(own).subnet(), end(other).nic != end(own).nic)
    });
    let mut pairs = partners.into_iter().flat_map(|other| [(own, other), (other, own)]);
    pairs.find_map(|((host, from), (peer, to))| {
        let connects = |is_untied| topology.connects((host, peer), (from, Some(to)), is_untied);
        let trial = Trial { host, peer, ends: Some((from, to)), is_rough: false };
        (connects(false) || connects(true)).then_some(trial)
    })
}
