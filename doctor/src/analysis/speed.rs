//! Slow hosts and slow uplinks.
//!
//! A path is only as fast as its slower end, so a host is judged by its best path in each direction. The hosts that are
//! not slow are then grouped into islands: two hosts share an island if fast paths join them.

use std::collections::BTreeMap;

use crate::cluster::{Cluster, components};
use crate::evidence::{Evidence, Pair};
use crate::names;
use crate::report::{Finding, FindingKind};

/// A speed below this fraction of the usual speed is slow.
const SLOW: f32 = 0.4;
/// The most pairs of a network that are timed again.
const MAX_RETIMED: usize = 16;

pub(super) struct Speeds<'a> {
    cluster: &'a Cluster,
    network: usize,
    timed: Vec<(Pair, f32)>,
    /// The upper quartile of the hosts' best speeds.
    usual: f32,
    /// Each slow host's best path in the direction in which it is slow.
    slow: BTreeMap<usize, (Pair, f32)>,
    /// The sets of hosts behind slow uplinks; none if there is no such uplink.
    pub(super) islands: Vec<Vec<usize>>,
}

impl<'a> Speeds<'a> {
    pub(super) fn new(cluster: &'a Cluster, evidence: &Evidence, network: usize) -> Self {
        let timed = evidence.of(network).filter_map(|(pair, sample)| Some((pair, sample.mbps()?)));
        let mut timed = Vec::from_iter(timed);
        timed.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut best = BTreeMap::new();
        for &(pair, mbps) in &timed {
            best.entry((pair.0, true)).or_insert((pair, mbps));
            best.entry((pair.1, false)).or_insert((pair, mbps));
        }
        let mut bests: Vec<_> = best.values().map(|(_, mbps)| *mbps).collect();
        bests.sort_by(f32::total_cmp);
        let usual = bests.get(bests.len() * 3 / 4).copied().unwrap_or(0.0);
        best.retain(|_, (_, mbps)| *mbps < SLOW * usual);
        let slow = best.into_iter().map(|((host, _), path)| (host, path)).collect();
        let mut speeds = Self { cluster, network, timed, usual, slow, islands: Vec::new() };
        // Missing timings must not be mistaken for a slow uplink.
        let members = cluster.members(network);
        if !evidence.cut_short
            && components(&members, speeds.timed.iter().map(|(pair, _)| *pair)).len() == 1
        {
            speeds.find_islands(&members);
        }
        speeds
    }

    fn find_islands(&mut self, members: &[usize]) {
        let sound: Vec<_> =
            members.iter().copied().filter(|host| !self.slow.contains_key(host)).collect();
        let speeds = BTreeMap::from_iter(self.timed.iter().copied());
        let is_fast = |pair: Pair| speeds.get(&pair).is_none_or(|mbps| *mbps >= SLOW * self.usual);
        let fast = speeds.keys().copied().filter(|&(a, b)| is_fast((a, b)) && is_fast((b, a)));
        let mut islands = components(&sound, fast);
        if islands.len() > 1 {
            // A slow host goes with its fastest peer.
            for &host in self.slow.keys() {
                let mut paths =
                    self.timed.iter().filter(|((from, to), _)| host == *from || host == *to);
                let island = paths.find_map(|((from, to), _)| {
                    islands.iter().position(|island| island.contains(from) || island.contains(to))
                });
                islands[island.unwrap_or(0)].push(host);
            }
            islands.iter_mut().for_each(|island| island.sort_unstable());
            islands.sort();
            self.islands = islands;
        }
    }

    /// For each island, its fastest path out or its fastest path in, whichever is slower.
    fn uplinks(&self) -> impl Iterator<Item = (Pair, f32)> {
        self.islands.iter().filter_map(|island| {
            let inside = |host| island.binary_search(host).is_ok();
            let fastest = |out: bool| {
                self.timed.iter().find(|((from, to), _)| (inside(from), inside(to)) == (out, !out))
            };
            let paths = [true, false].into_iter().filter_map(fastest);
            paths.min_by(|a, b| a.1.total_cmp(&b.1)).copied()
        })
    }

    pub(super) fn slow_pairs(&self) -> Vec<Pair> {
        let paths = self.uplinks().chain(self.slow.values().copied());
        paths.map(|(pair, _)| pair).take(MAX_RETIMED).collect()
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        let (Self { cluster, network, .. }, usual) = (self, names::speed(self.usual));
        let fastest = |paths: &mut dyn Iterator<Item = (Pair, f32)>| {
            paths.map(|(_, mbps)| mbps).reduce(f32::max).map(names::speed)
        };
        let (name, slow) =
            (cluster.network_name(*network), Vec::from_iter(self.slow.keys().copied()));
        let hosts = fastest(&mut self.slow.values().copied()).map(|speed| {
            let text = format!(
                "{name} is slow on {}: at best {speed}, where other hosts reach {usual}",
                cluster.names(&slow)
            );
            Finding::new(FindingKind::SlowHost, Some(*network), slow, text)
        });
        let uplink = fastest(&mut self.uplinks()).map(|speed| {
            let islands = names::list(self.islands.iter().map(|island| cluster.names(island)));
            let text = format!("{name} has a slow uplink between {islands}: at best {speed} across, and {usual} within");
            Finding::new(FindingKind::SlowUplink, Some(*network), self.islands.concat(), text)
        });
        hosts.into_iter().chain(uplink).collect()
    }
}
