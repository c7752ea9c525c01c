//! Slow hosts, slow uplinks and slow paths, on a network that is otherwise idle.
//!
//! A path is only as fast as its slower end, so a host is judged by its best path in each direction. The hosts that are
//! not slow are then grouped into islands: two hosts share an island if fast paths join them. A slow path that neither
//! explains is a fault of its own. Paths that lose packets are left out, since the loss explains their speed.

use std::collections::{BTreeMap, BTreeSet};

use super::loss::is_lossy;
use crate::attribution::{Cause, Scope, Side, by_direction, sides};
use crate::cluster::{Cluster, components};
use crate::evidence::{Evidence, Pair, Sample, Timing, quantile};
use crate::names;
use crate::report::{Finding, FindingKind};

/// A host or an uplink is slow below this fraction of the usual speed.
pub(super) const SLOW: f32 = 0.7;
/// A single path, whose one timing is less certain than a host's best, is slow below this fraction.
const SLOW_PATH: f32 = 0.6;
/// Above this speed, what one TCP connection reaches depends on the processors, and only a large gap means anything.
pub(super) const TCP_CEILING_MBPS: f32 = 12_000.0;
const SLOW_ABOVE_CEILING: f32 = 0.4;
/// How often a path is timed alone before it counts as slow. Above a fraction of the usual speed, a disturbance is a likelier
/// cause, and it is timed more often.
const RETIMINGS: u8 = 2;
const NEAR_RETIMINGS: u8 = 4;
const NEAR: f32 = 0.35;
/// The most paths of a network that are timed alone in one pass, for hosts and uplinks, and for their own sake.
const MAX_HOST_DOUBTS: usize = 12;
const MAX_PATH_DOUBTS: usize = 4;

pub(crate) struct Speeds<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) evidence: &'a Evidence,
    pub(super) network: usize,
    /// The paths that can be judged, fastest first.
    pub(super) timed: Vec<Timed<'a>>,
    /// The fastest path of each side.
    best: BTreeMap<Side, Timed<'a>>,
    /// The upper quartile of the sides' best speeds.
    pub(super) usual: f32,
    /// The sides whose best path is slow, for whatever reason.
    pub(super) slow: BTreeSet<Side>,
    /// The sets of hosts behind slow uplinks; none if there is no such uplink.
    pub(super) islands: Vec<Vec<usize>>,
}

#[derive(Clone, Copy)]
pub(super) struct Timed<'a> {
    pub(super) pair: Pair,
    pub(super) timing: Timing,
    pub(super) sample: &'a Sample,
}

impl<'a> Speeds<'a> {
    pub(crate) fn new(cluster: &'a Cluster, evidence: &'a Evidence, network: usize) -> Self {
        let loses = |pair| evidence.get(network, pair).is_some_and(is_lossy);
        let intact = evidence.of(network).filter(|&((a, b), _)| !loses((a, b)) && !loses((b, a)));
        let mut timed =
            Vec::from_iter(intact.filter_map(|(pair, sample)| {
                Some(Timed { pair, timing: sample.timing()?, sample })
            }));
        timed.sort_by(|a, b| b.timing.mbps.total_cmp(&a.timing.mbps));
        let mut best = BTreeMap::new();
        for path in &timed {
            sides(path.pair).into_iter().for_each(|side| _ = best.entry(side).or_insert(*path));
        }
        let usual = quantile(best.values().map(|path| path.timing.mbps), 0.75).unwrap_or(0.0);
        let (slow, islands) = Default::default();
        let mut speeds = Self { cluster, evidence, network, timed, best, usual, slow, islands };
        // Of two hosts, either may be the slow one.
        if speeds.hosts().len() > 2 {
            let slow = speeds.best.iter().filter(|(_, path)| path.timing.mbps < speeds.limit(SLOW));
            speeds.slow = slow.map(|(side, _)| *side).collect();
        }
        // Missing timings must not be mistaken for a slow uplink.
        if !evidence.cut_short {
            speeds.islands = speeds.find_islands();
        }
        speeds
    }

    /// The hosts that have a path to be judged by.
    pub(super) fn hosts(&self) -> Vec<usize> {
        Vec::from_iter(BTreeSet::from_iter(self.best.keys().map(|(host, _)| *host)))
    }

    pub(super) fn is_slow_host(&self, host: usize) -> bool {
        self.slow.contains(&(host, true)) || self.slow.contains(&(host, false))
    }

    /// The speed below which something is slow, given the `fraction` of the usual speed that it must reach.
    pub(super) fn limit(&self, fraction: f32) -> f32 {
        match self.cluster.is_verbs(self.network) {
            true => fraction * self.usual,
            false => {
                (fraction * self.usual.min(TCP_CEILING_MBPS)).max(SLOW_ABOVE_CEILING * self.usual)
            }
        }
    }

    /// The paths to time alone before a host or an uplink is called slow.
    pub(crate) fn doubts_of_hosts(&self) -> Vec<Pair> {
        let sides = self
            .slow
            .iter()
            .filter(|&&side| !self.is_confirmed(side))
            .filter_map(|&side| self.witness(side));
        let uplinks = self.uplinks().filter(|path| path.sample.retimings < self.retimings(path));
        let mut doubts =
            Vec::from_iter(uplinks.chain(sides).map(|path| path.pair).take(MAX_HOST_DOUBTS));
        // They are compared with the usual speed, so that must be right too.
        let reference = self.timed.iter().find(|path| path.timing.mbps <= self.usual);
        doubts.extend(
            reference
                .filter(|path| !doubts.is_empty() && path.sample.retimings == 0)
                .map(|path| path.pair),
        );
        doubts
    }

    /// The paths to time alone before they are called slow themselves. Those that are half done come first.
    pub(crate) fn doubts_of_paths(&self, is_explained: impl Fn(Pair) -> bool) -> Vec<Pair> {
        let mut doubts = Vec::from_iter(self.slow_paths().filter(|path| !is_explained(path.pair)));
        doubts.retain(|path| path.sample.retimings < self.retimings(path));
        // If several have turned out to be fast, the rest are probably slow only beside other transfers.
        let is_cleared = |path: &&Timed<'_>| {
            path.sample.retimings > 0 && path.timing.mbps >= self.limit(SLOW_PATH)
        };
        let has_cleared_enough =
            self.timed.iter().filter(is_cleared).count() >= 2 * MAX_PATH_DOUBTS;
        doubts.retain(|path| !has_cleared_enough || path.sample.retimings > 0);
        doubts.sort_by_key(|path| path.sample.retimings);
        doubts.iter().rev().map(|path| path.pair).take(MAX_PATH_DOUBTS).collect()
    }

    /// The slow paths that no slow host or uplink explains, confirmed or not.
    pub(super) fn slow_paths(&self) -> impl Iterator<Item = Timed<'a>> {
        let island =
            |host| self.islands.iter().position(|island| island.binary_search(&host).is_ok());
        self.timed.iter().copied().filter(move |&Timed { pair, timing, .. }| {
            timing.mbps < self.limit(SLOW_PATH)
                && !sides(pair).iter().any(|side| self.slow.contains(side))
                && island(pair.0) == island(pair.1)
        })
    }

    /// The hosts that seem slow, but only because of their processors or for want of a second timing.
    pub(super) fn unjudged_hosts(&self) -> BTreeSet<usize> {
        self.slow.difference(&self.faulty_sides()).map(|(host, _)| *host).collect()
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        let (&Self { cluster, network, .. }, usual) = (self, names::speed(self.usual));
        let (name, mut findings) = (cluster.network_name(network), Vec::new());
        let fastest = |paths: &mut dyn Iterator<Item = Timed<'_>>| {
            paths.map(|path| path.timing.mbps).reduce(f32::max).map(names::speed)
        };
        let faulty = self.faulty_sides();
        for Cause { scope, hosts, .. } in by_direction(&faulty) {
            let mut paths =
                faulty.iter().filter(|(host, _)| hosts.contains(host)).map(|side| self.best[side]);
            let direction = match scope {
                Scope::Sending => "when it sends",
                Scope::Receiving => "when it receives",
                _ => "both ways",
            };
            let text = format!(
                "{} is slow {direction}: at best {}, where other hosts reach {usual}",
                cluster.interfaces(network, &hosts),
                fastest(&mut paths).unwrap_or_default()
            );
            findings.push(Finding::new(FindingKind::SlowHost, Some(network), hosts, text));
        }
        if let Some(speed) = fastest(&mut self.uplinks()) {
            let islands = names::list(self.islands.iter().map(|island| cluster.names(island)));
            let text = format!(
                "{name} has a slow uplink between {islands}: at best {speed} across, and {usual} within"
            );
            findings.push(Finding::new(
                FindingKind::SlowUplink,
                Some(network),
                self.islands.concat(),
                text,
            ));
        }
        let paths = Vec::from_iter(self.slow_paths().filter(|path| self.stands(path)));
        if let Some(speed) = fastest(&mut paths.iter().copied()) {
            let cause = Cause::of_paths(Scope::Paths, paths.iter().map(|path| path.pair).collect());
            let place = cause.describe(|host| cluster.name(host));
            let text =
                format!("{name} is slow {place}: at best {speed}, where other paths reach {usual}");
            findings.push(Finding::new(FindingKind::SlowPath, Some(network), cause.hosts, text));
        }
        findings
    }

    /// Only some of many slow sides are timed again, and those vouch for the rest.
    fn faulty_sides(&self) -> BTreeSet<Side> {
        let mut faulty = self.slow.clone();
        faulty.retain(|side| !self.best[side].timing.is_cpu_bound);
        if faulty.iter().any(|&side| self.is_confirmed(side)) { faulty } else { BTreeSet::new() }
    }

    /// The paths of `side` whose other ends are not slow, fastest first.
    fn witnesses(&self, side: Side) -> impl Iterator<Item = Timed<'a>> {
        self.timed.iter().copied().filter(move |path| {
            let ends = sides(path.pair);
            ends.contains(&side) && ends.iter().all(|end| *end == side || !self.slow.contains(end))
        })
    }

    fn witness(&self, side: Side) -> Option<Timed<'a>> {
        self.witnesses(side).next()
    }

    fn is_confirmed(&self, side: Side) -> bool {
        let done = self.witnesses(side).map(|path| u32::from(path.sample.retimings)).sum::<u32>();
        done >= self.retimings(&self.best[&side]).into()
    }

    /// Whether the timing of `path` stands as that of the path itself.
    pub(super) fn stands(&self, path: &Timed<'_>) -> bool {
        path.sample.retimings >= self.retimings(path) && !path.timing.is_cpu_bound
    }

    fn retimings(&self, path: &Timed<'_>) -> u8 {
        if path.timing.mbps < NEAR * self.usual { RETIMINGS } else { NEAR_RETIMINGS }
    }

    fn find_islands(&self) -> Vec<Vec<usize>> {
        let (slow, sound): (Vec<_>, Vec<_>) =
            self.hosts().into_iter().partition(|&host| self.is_slow_host(host));
        let timings = BTreeMap::from_iter(self.timed.iter().map(|path| (path.pair, path.timing)));
        let is_fast =
            |pair| timings.get(&pair).is_none_or(|timing| timing.mbps >= self.limit(SLOW));
        let fast = timings.keys().copied().filter(|&(a, b)| is_fast((a, b)) && is_fast((b, a)));
        let parts = components(&sound, fast.clone());
        // A fast path each way shows a sound uplink, even if the two paths join different hosts.
        let part_of = first_hosts(&parts);
        let crossings = BTreeSet::from_iter(
            (timings.keys().filter(|&&pair| is_fast(pair)))
                .filter_map(|(a, b)| Some((*part_of.get(a)?, *part_of.get(b)?))),
        );
        let uplinks = crossings.iter().copied().filter(|&(a, b)| crossings.contains(&(b, a)));
        let mut islands = components(&sound, fast.chain(uplinks));
        if islands.len() < 2
            || islands[0].len() < 2
            || components(&sound, timings.keys().copied()).len() > 1
        {
            return Vec::new();
        }
        let island_of = first_hosts(&islands);
        let is_across =
            |(a, b): Pair| island_of.get(&a).zip(island_of.get(&b)).is_some_and(|(a, b)| a != b);
        let slow_across =
            self.timed.iter().filter(|path| is_across(path.pair) && !is_fast(path.pair));
        if 2 * slow_across.clone().filter(|path| path.timing.is_cpu_bound).count()
            >= slow_across.count()
        {
            return Vec::new();
        }
        // A slow host goes with its fastest peer.
        for host in slow {
            let mut paths = self
                .timed
                .iter()
                .map(|path| path.pair)
                .filter(|&(from, to)| host == from || host == to);
            let island = paths.find_map(|(from, to)| {
                islands.iter().position(|island| island.contains(&from) || island.contains(&to))
            });
            islands[island.unwrap_or(0)].push(host);
        }
        islands.iter_mut().for_each(|island| island.sort_unstable());
        islands.sort();
        islands
    }

    /// For each island, its fastest path out or its fastest path in, whichever is slower.
    fn uplinks(&self) -> impl Iterator<Item = Timed<'a>> {
        self.islands.iter().filter_map(|island| {
            let inside = |host| island.binary_search(&host).is_ok();
            let fastest = |out: bool| {
                self.timed
                    .iter()
                    .find(|path| (inside(path.pair.0), inside(path.pair.1)) == (out, !out))
            };
            let paths = [true, false].into_iter().filter_map(fastest);
            paths.min_by(|a, b| a.timing.mbps.total_cmp(&b.timing.mbps)).copied()
        })
    }
}

/// For each host, the first host of its island.
fn first_hosts(islands: &[Vec<usize>]) -> BTreeMap<usize, usize> {
    islands.iter().flat_map(|island| island.iter().map(|&host| (host, island[0]))).collect()
}
