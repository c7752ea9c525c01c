//! Schedules that follow where ranks are: within a host, within an island, and across islands.
//!
//! A level joins **units**: the ranks of a host, the hosts of an island, or all islands. Any number may be
//! at each, in any order of rank.

mod cycle;
mod exchange;
mod rounds;
#[cfg(test)]
mod tests;
mod trees;

use std::ops::Range;

pub(super) use exchange::{Exchange, all_reduce, reduce};
pub(crate) use rounds::radix_rounds;
pub(super) use trees::{all_reduce_by_leaders, chain, leaders};

use super::{Algorithm, Collective};

/// Within a host, within an island, and across islands.
const LEVELS: usize = 3;
/// Up to this many units go round a ring, which no unevenness can unbalance. More take fewer rounds.
const MOST_IN_A_RING: u32 = 8;
/// Up to this many ranks of a host get lanes of a few KiB each.
const MOST_RANKS_IN_LANES: u32 = 32;
/// The most hosts whose cables are followed.
const MAX_CABLED_HOSTS: u32 = 1024;

/// Where a group's ranks are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hierarchy {
    /// The ranks, by island and then by host. A rank's index here is its **position**.
    ranks: Vec<u32>,
    positions: Vec<u32>,
    /// For each level, the units of the level below that each of its own has. A unit below the first is a position.
    levels: [Vec<Range<u32>>; LEVELS],
    /// For each level, the unit that each unit of the level below is in.
    above: [Vec<u32>; LEVELS],
    /// Unless all islands reach each other, a tree of those that do: each one's parent, or itself for the centre.
    bridges: Option<Vec<u32>>,
    /// Whether it follows cables, so that hosts which it does not put side by side may have only a slow path.
    is_cabled: bool,
    /// The least that a slot holds, if the ranks of each host share a region of memory.
    slot_bytes: Option<usize>,
    /// Another arrangement of the same ranks, which loads what this one leaves idle. An allreduce gives it one part of
    /// the buffer for every so many parts that this one gets.
    complement: Option<(Box<Self>, u32)>,
}

impl Hierarchy {
    /// `places` has each rank's island and host, by any numbers, and `joined` says whether two islands reach
    /// each other with no relay.
    pub fn new(places: &[(u32, u32)], joined: impl Fn(u32, u32) -> bool) -> Self {
        let mut ranks = Vec::from_iter(0..places.len() as u32);
        ranks.sort_by_key(|&rank| places[rank as usize]);
        let mut positions = vec![0; ranks.len()];
        (0..).zip(&ranks).for_each(|(position, &rank)| positions[rank as usize] = position);
        let place = |position: u32| places[ranks[position as usize] as usize];
        let hosts = runs((0..ranks.len() as u32).map(place));
        let islands = runs(hosts.iter().map(|host| place(host.start).0));
        let names: Vec<_> =
            islands.iter().map(|island| place(hosts[island.start as usize].start).0).collect();
        let bridges = span(names.len(), |a, b| joined(names[a], names[b]));
        let all = std::iter::once(0..islands.len() as u32).collect();
        let levels = [hosts, islands, all];
        let above = levels.each_ref().map(|units| {
            (0..)
                .zip(units)
                .flat_map(|(unit, members)| members.clone().map(move |_| unit))
                .collect()
        });
        let plain = Self {
            ranks,
            positions,
            levels,
            above,
            bridges,
            is_cabled: false,
            slot_bytes: None,
            complement: None,
        };
        Self { complement: plain.straight_to_the_gateway(), ..plain }
    }

    /// `hosts` has each rank's host, numbered from 0 with no gaps, and `is_cabled` says whether a fast path joins two
    /// hosts. The hosts form a ring of such paths if one is found, and else a tree.
    pub fn along_cables(hosts: &[u32], is_cabled: impl Fn(u32, u32) -> bool) -> Self {
        Self::ring_of_cables(hosts, &is_cabled).unwrap_or_else(|| {
            let is_followed =
                hosts.iter().max().is_some_and(|last| (2..MAX_CABLED_HOSTS).contains(last));
            let places = Vec::from_iter(
                hosts.iter().map(|&host| (if is_followed { host } else { 0 }, host)),
            );
            Self { is_cabled: is_followed, ..Self::new(&places, is_cabled) }
        })
    }

    /// The same, if a ring is found.
    pub fn ring_of_cables(hosts: &[u32], is_cabled: impl Fn(u32, u32) -> bool) -> Option<Self> {
        let last = hosts.iter().max().filter(|last| (2..MAX_CABLED_HOSTS).contains(last))?;
        let turns = cycle::find(last + 1, is_cabled)?;
        // A cable carries both directions at once, so half of the buffer goes round the other way.
        let [forwards, backwards] = [0, u32::MAX].map(|flip| {
            let places = Vec::from_iter(hosts.iter().map(|&host| (0, turns[host as usize] ^ flip)));
            Self { is_cabled: true, ..Self::new(&places, |_, _| true) }
        });
        Some(Self { complement: Some((Box::new(backwards), 1)), ..forwards })
    }

    /// Whether each island is one host, and some reach each other only through others.
    pub fn bridges_single_hosts(&self) -> bool {
        self.is_bridged() && self.widths()[1] == 1
    }

    /// Where one host joins all islands, their hosts reduce among themselves first, and so send more than the gateway
    /// does. With m hosts in an island, sending one part in m + 1 straight to the gateway evens that out.
    fn straight_to_the_gateway(&self) -> Option<(Box<Self>, u32)> {
        let parents = self.bridges.as_ref().filter(|all| all.iter().all(|one| *one == all[0]))?;
        let (centre, hosts) = (&self.levels[1][parents[0] as usize], self.widths()[1]);
        if centre.len() > 1 || !(2..=MOST_IN_A_RING).contains(&hosts) {
            return None;
        }
        let places = Vec::from_iter(
            (0..self.size()).map(|rank| self.place(1, rank).0).map(|host| (host, host)),
        );
        let gateway = centre.start;
        let joined: &dyn Fn(u32, u32) -> bool = &|a, b| a == gateway || b == gateway;
        Some((Box::new(Self::new(&places, joined)), hosts))
    }

    /// So many ranks on one host.
    pub fn flat(ranks: u32) -> Self {
        Self::new(&vec![(0, 0); ranks as usize], |_, _| true)
    }

    /// The same, where the ranks of each host share a region of memory with slots of at least `slot_bytes`.
    #[must_use]
    pub fn sharing_memory(self, slot_bytes: usize) -> Self {
        let complement = self
            .complement
            .map(|(other, parts)| (Box::new(other.sharing_memory(slot_bytes)), parts));
        Self { slot_bytes: Some(slot_bytes), complement, ..self }
    }

    /// The size of a slot, if all ranks are on one host and share its region.
    pub(crate) fn slot_bytes_of_all(&self) -> Option<usize> {
        self.slot_bytes.filter(|_| self.hosts() == 1)
    }

    /// Whether all ranks are on one host and share its region.
    pub fn is_one_region(&self) -> bool {
        self.slot_bytes_of_all().is_some()
    }

    /// Whether two ranks have the same region.
    pub(crate) fn share_memory(&self, a: u32, b: u32) -> bool {
        self.slot_bytes.is_some() && self.place(1, a).0 == self.place(1, b).0
    }

    /// Whether an algorithm that follows the hierarchy runs in the hosts' regions, and not over links within them.
    pub(crate) fn uses_regions(&self, collective: Collective, algorithm: Algorithm) -> bool {
        let has_lanes = collective.reduces() && algorithm != Algorithm::Leaders;
        self.slot_bytes.is_some()
            && match algorithm {
                // A chain spreads the work over a host's ranks, where the region would leave it all to one.
                Algorithm::Nested if collective == Collective::Reduce => false,
                // Only so are a large host's values rounded once without being widened.
                Algorithm::Radix if self.hosts() == 1 => true,
                _ => !has_lanes || !self.has_short_lanes(),
            }
    }

    /// Whether a host has so many ranks that finding and releasing a lane takes longer than reducing it.
    pub(crate) fn has_short_lanes(&self) -> bool {
        self.widths()[0] > MOST_RANKS_IN_LANES
    }

    /// The same hierarchy, for a schedule that takes the links.
    pub(super) fn without_regions(&self) -> Self {
        let complement = self
            .complement
            .as_ref()
            .map(|(other, parts)| (Box::new(other.without_regions()), *parts));
        Self { slot_bytes: None, complement, ..self.clone() }
    }

    /// The most reductions, and so roundings, that a block meets under [`Algorithm::Radix`].
    pub(crate) fn most_roundings(&self, collective: Collective) -> u32 {
        let [ranks, hosts, islands] = self.widths();
        let rounds = |units| radix_rounds(units).1;
        let within_hosts = if self.uses_regions(collective, Algorithm::Radix) {
            u32::from(ranks > 1)
        } else {
            rounds(ranks)
        };
        let within_islands = if self.is_cabled { hosts / 2 } else { rounds(hosts) };
        let across_islands = self.bridges.as_ref().map_or(rounds(islands), |parents| {
            let height =
                subtrees(parents, |_| 1).iter().map(|&(_, height)| height).max().unwrap_or(0);
            // A rank's own block goes on down the tree from the centre.
            if collective == Collective::ReduceScatter { 2 * height } else { height }
        });
        within_hosts + within_islands + across_islands
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// How many hosts there are.
    pub fn hosts(&self) -> u32 {
        self.levels[0].len() as u32
    }

    /// The most ranks on a host, the most hosts in an island, and the number of islands.
    pub(crate) fn widths(&self) -> [u32; LEVELS] {
        self.levels
            .each_ref()
            .map(|units| units.iter().map(|unit| unit.len() as u32).max().unwrap_or(1))
    }

    /// The most ranks behind one uplink, be it a host's or an island's.
    pub(crate) fn sharers(&self) -> u32 {
        let level = usize::from(self.levels[1].len() > 1);
        (0..self.levels[level].len() as u32)
            .map(|unit| self.positions_of(level + 1, unit).len() as u32)
            .max()
            .unwrap_or(1)
    }

    /// Whether it has too many hosts in an island, or too many islands, for a ring.
    pub(crate) fn is_wide(&self) -> bool {
        self.widths()[1..].iter().any(|&width| width > MOST_IN_A_RING)
    }

    /// Whether some of its hosts have only a slow path between them.
    pub(crate) fn is_cabled(&self) -> bool {
        self.is_cabled
    }

    /// Whether the `units` that are joined at `level` exchange round a ring, and not in fewer rounds with more peers.
    pub(crate) fn is_ring(&self, level: usize, units: u32) -> bool {
        units <= MOST_IN_A_RING || (self.is_cabled && level == 1)
    }

    /// Whether some islands reach each other only through others.
    pub(crate) fn is_bridged(&self) -> bool {
        self.bridges.is_some()
    }

    /// Numbers that determine it.
    pub(crate) fn words(&self) -> impl Iterator<Item = u32> {
        let lists = [&self.ranks].into_iter().chain(&self.above).chain(&self.bridges);
        lists
            .flatten()
            .copied()
            .chain([self.is_cabled.into()])
            .chain(self.slot_bytes.map(|bytes| bytes as u32))
    }

    /// The positions in a unit that is joined at `level`.
    fn positions_of(&self, level: usize, unit: u32) -> Range<u32> {
        self.levels[..level].iter().rev().fold(unit..unit + 1, |units, members| {
            members[units.start as usize].start..members[units.end as usize - 1].end
        })
    }

    /// The unit that holds `rank` among those that are joined at `level`, and all that it is joined with there.
    fn place(&self, level: usize, rank: u32) -> (u32, Range<u32>) {
        let unit = self.above[..level]
            .iter()
            .fold(self.positions[rank as usize], |unit, above| above[unit as usize]);
        (unit, self.levels[level][self.above[level][unit as usize] as usize].clone())
    }
}

/// The runs of equal keys.
fn runs<K: PartialEq>(keys: impl Iterator<Item = K>) -> Vec<Range<u32>> {
    let (keys, mut end) = (Vec::from_iter(keys), 0);
    let run = |equal: &[K]| {
        end += equal.len() as u32;
        end - equal.len() as u32..end
    };
    keys.chunk_by(K::eq).map(run).collect()
}

/// A tree of joined pairs, unless all pairs are. What it cannot reach hangs from the centre, by relay.
fn span(count: usize, joined: impl Fn(usize, usize) -> bool) -> Option<Vec<u32>> {
    let degree = |&a: &usize| (0..count).filter(|&b| a != b && joined(a, b)).count();
    if count < 3 || (0..count).all(|a| degree(&a) == count - 1) {
        return None;
    }
    let centre = (0..count).rev().max_by_key(degree)?;
    let (mut parents, mut reached) = (vec![centre as u32; count], vec![centre]);
    let (mut unseen, mut next) = (Vec::from_iter((0..count).filter(|&island| island != centre)), 0);
    while let Some(&parent) = reached.get(next) {
        let first = reached.len();
        for child in unseen.extract_if(.., |&mut island| joined(parent, island)) {
            // Islands that reach each other form a chain, so that one of them crosses the bridge for all.
            let sibling = reached[first..].iter().rev().find(|&&sibling| joined(sibling, child));
            parents[child] = *sibling.unwrap_or(&parent) as u32;
            reached.push(child);
        }
        next += 1;
    }
    Some(parents)
}

/// For each node of a forest, the sum of `weight` over its subtree, and that subtree's height.
pub(super) fn subtrees(parents: &[u32], weight: impl Fn(u32) -> u32) -> Vec<(u32, u32)> {
    let mut totals: Vec<_> = (0..parents.len() as u32).map(|node| (weight(node), 0)).collect();
    let mut children = vec![0; parents.len()];
    let edges = || (0..parents.len()).filter(|&node| parents[node] as usize != node);
    edges().for_each(|node| children[parents[node] as usize] += 1);
    let mut finished: Vec<_> = edges().filter(|&node| children[node] == 0).collect();
    while let Some(node) = finished.pop() {
        let (parent, (sum, height)) = (parents[node] as usize, totals[node]);
        totals[parent] = (totals[parent].0 + sum, totals[parent].1.max(height + 1));
        children[parent] -= 1;
        finished.extend(
            (children[parent] == 0 && parents[parent] as usize != parent).then_some(parent),
        );
    }
    totals
}
