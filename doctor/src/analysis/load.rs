//! What a network delivers while all hosts send at once.
//!
//! In each round, every host sends to the one that is some distance after it. Paths that are slow then must share an
//! uplink with others, so they suggest which hosts are in different racks. Two further rounds test that guess: in one
//! all hosts send across racks, and in the other within them. The second shows that the hosts themselves are not the
//! limit. If the racks do not explain the slow paths, the worst rounds are repeated, and what is slow again is reported.

use std::collections::{BTreeMap, BTreeSet};

use super::speed::{SLOW, Speeds, Timed};
use crate::attribution::attribute;
use crate::evidence::{Pair, Timing, Trial};
use crate::names;
use crate::report::{Finding, FindingKind};

/// Fewer hosts cannot form two racks.
const LEAST_HOSTS: usize = 4;
const MAX_ROUNDS: usize = 16;
/// Its fractional part, in 32 bits.
const GOLDEN_RATIO: u32 = 0x9e37_79b9;
const MAX_REPEATS: usize = 2;
/// Racks are oversubscribed if their hosts get less than this fraction across them of what they get within.
const OVERSUBSCRIBED: f32 = 0.65;
/// Without racks to explain it, a path must stay below this fraction of the usual speed.
const CONGESTED: f32 = 0.5;
/// A path above the first of these fractions had its way to itself, and one below the second has shared it.
const UNSHARED: f32 = 0.8;
const SHARED: f32 = 0.55;
/// How often each host may move to another rack while the racks are guessed.
const MAX_PASSES: usize = 8;

pub(crate) struct Load<'a> {
    speeds: &'a Speeds<'a>,
    /// The paths that have no fault of their own.
    paths: BTreeMap<Pair, Timed<'a>>,
    /// The guess, if there is one. Each rack has several hosts.
    racks: Vec<Vec<usize>>,
    rack_of: BTreeMap<usize, usize>,
    /// If the guess has been confirmed, what a host gets across the worst uplink, and within its rack.
    oversubscription: Option<(f32, f32)>,
}

impl<'a> Load<'a> {
    pub(crate) fn new(speeds: &'a Speeds<'a>) -> Self {
        let faulty = BTreeSet::from_iter(
            speeds.slow_paths().filter(|path| speeds.stands(path)).map(|path| path.pair),
        );
        let is_sound = |(a, b): Pair| {
            !speeds.is_slow_host(a)
                && !speeds.is_slow_host(b)
                && !faulty.contains(&(a, b))
                && !faulty.contains(&(b, a))
        };
        let paths = speeds
            .timed
            .iter()
            .filter(|path| is_sound(path.pair))
            .map(|path| (path.pair, *path))
            .collect();
        let (racks, rack_of, oversubscription) = Default::default();
        let mut load = Self { speeds, paths, racks, rack_of, oversubscription };
        if !speeds.islands.is_empty() || load.hosts().len() < LEAST_HOSTS {
            load.paths.clear();
        }
        load.racks = load.guess_racks();
        load.rack_of = (0..)
            .zip(&load.racks)
            .flat_map(|(rack, hosts)| hosts.iter().map(move |&host| (host, rack)))
            .collect();
        load.oversubscription = load.compare();
        load
    }

    /// The hosts that take part.
    pub(super) fn hosts(&self) -> BTreeSet<usize> {
        self.paths.keys().flat_map(|&(from, to)| [from, to]).collect()
    }

    /// The rounds of one of the trials under load, given the results of those before it.
    pub(crate) fn rounds(&self, trial: Trial) -> Vec<Vec<Pair>> {
        match trial {
            Trial::AcrossRacks | Trial::WithinRacks if !self.racks.is_empty() => {
                vec![self.matching(trial == Trial::AcrossRacks)]
            }
            Trial::Reloaded => {
                let mut rounds = self.shifts();
                let slow = |round: &Vec<Pair>| {
                    round.iter().filter(|&&pair| self.is_congested(pair, Trial::Loaded)).count()
                };
                rounds.retain(|round| slow(round) > 0);
                rounds.sort_by_key(|round| std::cmp::Reverse(slow(round)));
                rounds.into_iter().take(MAX_REPEATS).collect()
            }
            Trial::Loaded => self.shifts(),
            _ => Vec::new(),
        }
    }

    /// The racks, if they are oversubscribed.
    pub(super) fn racks(&self) -> &[Vec<usize>] {
        if self.oversubscription.is_some() { &self.racks } else { &[] }
    }

    /// Whether oversubscription may be why a path was slow beside others.
    pub(crate) fn explains(&self, (from, to): Pair) -> bool {
        self.oversubscription.is_some()
            && self.rack_of.get(&from).is_none_or(|rack| self.rack_of.get(&to) != Some(rack))
    }

    /// Whether the processors held the hosts back under load, so that the network may have a limit that did not show.
    pub(super) fn is_cpu_bound(&self) -> bool {
        let loaded =
            Vec::from_iter(self.paths.values().filter_map(|path| path.sample.of(Trial::Loaded)));
        let held_back = loaded
            .iter()
            .filter(|timing| timing.is_cpu_bound && timing.mbps < self.speeds.limit(SLOW));
        4 * held_back.count() > loaded.len()
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        let Speeds { cluster, network, usual, .. } = *self.speeds;
        let (name, mut findings) = (cluster.network_name(network), Vec::new());
        if let Some((across, within)) = self.oversubscription {
            let text = format!(
                "{name} is oversubscribed {:.1}:1 between the racks {}: when all hosts send, each gets {} across, and {} within",
                (within / across).min(999.0),
                names::list(self.racks.iter().map(|rack| cluster.names(rack))),
                names::speed(across),
                names::speed(within)
            );
            findings.push(Finding::new(
                FindingKind::Oversubscribed,
                Some(network),
                self.racks.concat(),
                text,
            ));
        }
        let repeated =
            self.paths.iter().filter(|(_, path)| path.sample.of(Trial::Reloaded).is_some());
        let stays_slow = |pair| {
            self.is_congested(pair, Trial::Loaded) && self.is_congested(pair, Trial::Reloaded)
        };
        for cause in attribute(repeated.map(|(&pair, _)| (pair, stays_slow(pair)))) {
            let timings =
                cause.paths.iter().filter_map(|pair| self.paths[pair].sample.of(Trial::Reloaded));
            let text = format!(
                "{name} is slow under load {}: {} when all hosts send, and {} otherwise",
                cause.describe(|host| cluster.name(host)),
                names::speed(mean(timings).unwrap_or(0.0)),
                names::speed(usual)
            );
            findings.push(Finding::new(FindingKind::Congested, Some(network), cause.hosts, text));
        }
        findings
    }

    /// Whether a path was very slow in `trial`, for a reason that is not known.
    fn is_congested(&self, pair: Pair, trial: Trial) -> bool {
        let is_slow =
            |timing: Timing| !timing.is_cpu_bound && timing.mbps < self.speeds.limit(CONGESTED);
        !self.explains(pair) && self.paths[&pair].sample.of(trial).is_some_and(is_slow)
    }

    /// The paths by their distance, for the shortest distances and a scattering of the others.
    fn shifts(&self) -> Vec<Vec<Pair>> {
        let Speeds { cluster, network, .. } = *self.speeds;
        // In a sample, only some distances among all members have been probed.
        let members =
            if cluster.sampled { cluster.members(network) } else { Vec::from_iter(self.hosts()) };
        let place = |host| members.partition_point(|&other| other < host);
        let mut shifts = BTreeMap::<usize, Vec<Pair>>::new();
        for &(from, to) in self.paths.keys() {
            shifts
                .entry((place(to) + members.len() - place(from)) % members.len())
                .or_default()
                .push((from, to));
        }
        let mut shifts = Vec::from_iter(shifts.into_values().enumerate());
        // An even step could miss every distance within racks whose hosts take turns, and this one has no period.
        let scatter = |index: usize| (index as u32).wrapping_mul(GOLDEN_RATIO);
        shifts.sort_by_key(|&(index, _)| (index >= MAX_ROUNDS / 2).then(|| scatter(index)));
        shifts.into_iter().take(MAX_ROUNDS).map(|(_, round)| round).collect()
    }

    /// As many paths across racks, or within them, as can be found with no host sending or receiving twice. Each rack
    /// sends to the next one first, and each host likewise, so that few are left over.
    fn matching(&self, across: bool) -> Vec<Pair> {
        let count = self.speeds.cluster.hosts.len();
        let mut pairs = Vec::new();
        for &(from, to) in self.paths.keys() {
            let Some((near, far)) = self.rack_of.get(&from).zip(self.rack_of.get(&to)) else {
                continue;
            };
            if (near != far) == across {
                pairs.push((
                    (far + self.racks.len() - near) % self.racks.len(),
                    (to + count - from) % count,
                    (from, to),
                ));
            }
        }
        pairs.sort_unstable();
        let (mut sends, mut receives) = (vec![false; count], vec![false; count]);
        let mut take = |&(from, to): &Pair| {
            let is_free = !sends[from] && !receives[to];
            (sends[from], receives[to]) = (sends[from] || is_free, receives[to] || is_free);
            is_free
        };
        pairs.into_iter().map(|(.., pair)| pair).filter(|pair| take(pair)).collect()
    }

    /// For each host and each peer, how much their timings speak for sharing a rack. A slow timing counts for more than a fast
    /// one, since a path across racks is fast whenever it has the uplink to itself.
    fn affinities(&self) -> BTreeMap<usize, BTreeMap<usize, i32>> {
        let weight = |timing: Timing| match timing.mbps {
            mbps if mbps >= self.speeds.limit(UNSHARED) => 1,
            _ if timing.is_cpu_bound => 0,
            mbps if mbps >= self.speeds.limit(SHARED) => -1,
            _ => -4,
        };
        let mut affinities = BTreeMap::<usize, BTreeMap<usize, i32>>::new();
        for (&(a, b), path) in
            self.paths.iter().filter(|(_, path)| path.sample.of(Trial::Loaded).is_some())
        {
            let sum: i32 = [Trial::Paired, Trial::Loaded]
                .into_iter()
                .filter_map(|trial| path.sample.of(trial))
                .map(weight)
                .sum();
            for (host, peer) in [(a, b), (b, a)] {
                *affinities.entry(host).or_default().entry(peer).or_default() += sum;
            }
        }
        affinities
    }

    /// Moves each host in turn to the rack that suits it best. A host that none suits goes to the least unsuitable.
    fn guess_racks(&self) -> Vec<Vec<usize>> {
        let affinities = self.affinities();
        let mut labels = BTreeMap::from_iter(affinities.keys().map(|&host| (host, host)));
        for pass in 0..=MAX_PASSES {
            let mut sizes = BTreeMap::<usize, usize>::new();
            labels.values().for_each(|&label| *sizes.entry(label).or_default() += 1);
            for (&host, peers) in &affinities {
                let (own, mut scores) = (labels[&host], BTreeMap::<usize, i32>::new());
                peers
                    .iter()
                    .for_each(|(peer, weight)| *scores.entry(labels[peer]).or_default() += weight);
                let is_left_over = pass == MAX_PASSES && sizes[&own] == 1;
                scores.retain(
                    |label, score| if is_left_over { sizes[label] > 1 } else { *score > 0 },
                );
                let best =
                    scores.into_iter().rev().max_by_key(|&(label, score)| (score, label == own));
                labels.extend(best.map(|(label, _)| (host, label)));
            }
        }
        let is_split = affinities.iter().any(|(host, peers)| {
            peers.iter().any(|(peer, weight)| *weight < 0 && labels[peer] != labels[host])
        });
        let mut racks = BTreeMap::<usize, Vec<usize>>::new();
        labels.into_iter().for_each(|(host, label)| racks.entry(label).or_default().push(host));
        let mut racks = Vec::from_iter(racks.into_values().filter(|rack| rack.len() > 1));
        racks.sort();
        if racks.len() > 1 && is_split { racks } else { Vec::new() }
    }

    fn compare(&self) -> Option<(f32, f32)> {
        let timings = |trial, keeps: &dyn Fn(Pair) -> bool| {
            Vec::from_iter(
                self.paths
                    .values()
                    .filter(|path| keeps(path.pair))
                    .filter_map(|path| path.sample.of(trial)),
            )
        };
        let within = mean(timings(Trial::WithinRacks, &|_| true))?;
        let uplinks = (0..self.racks.len()).flat_map(|rack| {
            let is_in = move |host| self.rack_of.get(&host) == Some(&rack);
            [
                timings(Trial::AcrossRacks, &|(from, _)| is_in(from)),
                timings(Trial::AcrossRacks, &|(_, to)| is_in(to)),
            ]
        });
        let is_limit = |flows: &Vec<Timing>| {
            2 * flows.iter().filter(|timing| timing.is_cpu_bound).count() < flows.len()
        };
        let across = uplinks.filter(is_limit).filter_map(mean).reduce(f32::min)?;
        (across < OVERSUBSCRIBED * within).then_some((across, within))
    }
}

fn mean(timings: impl IntoIterator<Item = Timing>) -> Option<f32> {
    let (sum, count) = timings
        .into_iter()
        .fold((0.0, 0.0), |(sum, count), timing| (sum + timing.mbps, count + 1.0));
    (count > 0.0).then(|| sum / count)
}
