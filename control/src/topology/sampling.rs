//! Which hosts each host probes in a round.

use std::collections::{BTreeMap, BTreeSet};

use super::graph::{ALL_PAIRS, Topology};
use super::routes::neighbours;
use crate::Roster;

impl Topology {
    /// The hosts that `host` probes in the next round.
    ///
    /// A small job probes all hosts. In a large job, the first round probes the hosts a power of two away. Partitions
    /// can be interleaved in any order, so that sample may show one network as several. Later rounds therefore probe
    /// one host of each network, and each host that is on none. Hosts that `host` is known to reach are skipped.
    pub(crate) fn targets(&self, host: u32, roster: &Roster) -> Vec<u32> {
        let count = self.vertices.len();
        let mut hosts: Vec<u32> = match self.rounds {
            _ if count <= ALL_PAIRS => self.hosts().collect(),
            0 => neighbours(host, count as u32),
            _ => self.representatives(),
        };
        hosts.retain(|&other| !self.direct(host, other, roster));
        // If there are too many targets, all hosts keep the first ones, and the rest vary by host and round.
        if let Some(rest) = hosts.get_mut(ALL_PAIRS / 2..).filter(|rest| rest.len() > ALL_PAIRS / 2)
        {
            rest.rotate_left((host + self.rounds) as usize * (ALL_PAIRS / 2) % rest.len());
        }
        hosts.truncate(ALL_PAIRS);
        hosts
    }

    /// One host of each network, largest network first, and then the hosts that are on no network.
    fn representatives(&self) -> Vec<u32> {
        let mut networks = BTreeMap::<u32, (usize, Option<u32>)>::new();
        let mut alone = Vec::new();
        for (host, vertices) in (0..).zip(&self.vertices) {
            for vertex in vertices {
                if let Some((size, first)) = vertex.network.map(|n| networks.entry(n).or_default())
                {
                    (*size, *first) = (*size + 1, first.or(vertex.accepts.then_some(host)));
                }
            }
            if vertices.iter().all(|vertex| vertex.network.is_none()) {
                alone.push(host);
            }
        }
        let mut networks: Vec<_> = networks.into_values().collect();
        networks.sort_by_key(|&(size, _)| std::cmp::Reverse(size));
        let mut seen = BTreeSet::new();
        let hosts = networks.into_iter().filter_map(|(_, first)| first).chain(alone);
        hosts.filter(|&host| seen.insert(host)).collect()
    }
}
