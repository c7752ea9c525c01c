//! Schedules that follow where ranks are: within a host, within an island, and across islands.
//!
//! A level joins **units**: the ranks of a host, the hosts of an island, or all islands. Any number may be
//! at each, in any order of rank.

mod exchange;
#[cfg(test)]
mod tests;
mod trees;

use std::ops::Range;

pub(super) use exchange::Exchange;
pub(crate) use exchange::MOST_IN_A_RING;
pub(super) use trees::{all_reduce_by_leaders, chain, leaders};

/// Within a host, within an island, and across islands.
const LEVELS: usize = 3;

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
        Self { ranks, positions, levels, above, bridges }
    }

    /// So many ranks on one host.
    pub fn flat(ranks: u32) -> Self {
        Self::new(&vec![(0, 0); ranks as usize], |_, _| true)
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

    /// Whether some islands reach each other only through others.
    pub(crate) fn is_bridged(&self) -> bool {
        self.bridges.is_some()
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
