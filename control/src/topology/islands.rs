//! Which hosts are behind the same uplink, for the schedules.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::graph::Topology;
use crate::Roster;

/// The most islands. Any further hosts that fit in none of them are put in the last one.
const MAX_ISLANDS: usize = 1024;

/// Hosts share an island if they have the same label and, in a job that needs relays, are on the same networks
/// and reach each other.
#[derive(Clone, Debug, Default)]
pub struct Islands {
    /// By host. It is empty in a job of one.
    islands: Vec<u32>,
    /// The pairs that need relays, lower first.
    apart: BTreeSet<(u32, u32)>,
}

impl Islands {
    /// Islands that all reach each other, from any number for each host.
    pub(crate) fn numbered(numbers: impl IntoIterator<Item = usize>) -> Self {
        let mut known = FxHashMap::default();
        let island = |number| {
            let next = known.len().min(MAX_ISLANDS - 1) as u32;
            *known.entry(number).or_insert(next)
        };
        Self { islands: numbers.into_iter().map(island).collect(), apart: BTreeSet::new() }
    }

    /// The island of a host.
    pub fn of(&self, host: u32) -> u32 {
        self.islands.get(host as usize).copied().unwrap_or(0)
    }

    /// How many there are.
    pub fn count(&self) -> u32 {
        self.islands.iter().max().map_or(1, |last| last + 1)
    }

    /// Whether two islands reach each other with no relay.
    pub fn joined(&self, a: u32, b: u32) -> bool {
        !self.apart.contains(&(a.min(b), a.max(b)))
    }
}

impl Topology {
    /// The islands that labels and partitions make.
    pub(crate) fn islands(&self, roster: &Roster) -> Islands {
        let direct = |a, b| self.is_flat() || self.direct(a, b, roster);
        let (mut firsts, mut alike) = (Vec::new(), FxHashMap::<_, Vec<u32>>::default());
        let island = |host: u32| {
            let networks: Vec<_> =
                self.networks(host).into_iter().filter(|_| !self.is_flat()).collect();
            let known = alike.entry((roster.hosts[host as usize].island, networks)).or_default();
            if let Some(&island) =
                known.iter().find(|&&island| direct(firsts[island as usize], host))
            {
                return island;
            }
            if firsts.len() < MAX_ISLANDS {
                known.push(firsts.len() as u32);
                firsts.push(host);
            }
            firsts.len() as u32 - 1
        };
        let islands = self.hosts().map(island).collect();
        let pairs = (0..firsts.len() as u32).flat_map(|b| (0..b).map(move |a| (a, b)));
        let apart = pairs.filter(|&(a, b)| !direct(firsts[a as usize], firsts[b as usize]));
        Islands { islands, apart: apart.collect() }
    }

    /// How many interfaces the poorer of two hosts has on networks that both are on.
    pub(crate) fn shared_nics(&self, [a, b]: [u32; 2], roster: &Roster) -> usize {
        let nics = |host: u32, other: BTreeSet<u32>| {
            let ends =
                self.vertices[host as usize].iter().zip(&roster.hosts[host as usize].endpoints);
            let shared = ends.filter(|(vertex, _)| {
                vertex.network.is_some_and(|network| other.contains(&network))
            });
            BTreeSet::from_iter(shared.map(|(_, end)| &end.nic)).len()
        };
        nics(a, self.networks(b)).min(nics(b, self.networks(a)))
    }

    fn networks(&self, host: u32) -> BTreeSet<u32> {
        self.vertices[host as usize].iter().filter_map(|vertex| vertex.network).collect()
    }
}
