//! Trees that enter each host and each island once. They are given as each rank's parent, or itself for a top.

use super::{Hierarchy, LEVELS};
use crate::schedule::tree::{self, Node};
use crate::schedule::{Action, Lane, REDUCING, Run, Schedule, doubling};

/// A chain from `root` through all ranks, so that each sends the buffer once. It forks only where islands do.
pub(in crate::schedule) fn chain(hierarchy: &Hierarchy, root: u32) -> Vec<u32> {
    join(hierarchy, root, LEVELS, |index| index - 1, true)
}

/// A binomial tree at each level, over the first ranks of its units. Where that would have one uplink
/// send the buffer many times, binary trees that hang from each other's leaves have none send it more than twice.
pub(in crate::schedule) fn leaders(hierarchy: &Hierarchy, root: u32) -> Vec<u32> {
    match hierarchy.is_wide() {
        true => join(hierarchy, root, LEVELS, |index| (index - 1) / 2, true),
        false => join(hierarchy, root, LEVELS, binomial, false),
    }
}

/// Reduces up the trees of [`leaders`], runs recursive doubling at the top level, and broadcasts back down.
/// The ranks of a single host that share memory take one round instead, in which each reduces all values.
pub(in crate::schedule) fn all_reduce_by_leaders(
    schedule: &mut Schedule,
    hierarchy: &Hierarchy,
    rank: u32,
) {
    if hierarchy.is_one_region() {
        for action in [Action::Send, Action::FanIn] {
            for peer in (0..hierarchy.size()).filter(|&peer| peer != rank) {
                schedule.push_in(
                    Some(Lane::common(REDUCING)),
                    action,
                    peer,
                    [Run::single(0).weighing(1)],
                );
            }
        }
        return schedule.end_round();
    }
    if let Some(parents) = &hierarchy.bridges {
        let centre = (0..)
            .zip(parents)
            .find(|(island, parent)| island == *parent)
            .map_or(0, |(island, _)| island);
        let root = hierarchy.ranks[hierarchy.positions_of(LEVELS - 1, centre).start as usize];
        return tree::all_reduce(
            schedule,
            &[Node::among(&leaders(hierarchy, root), rank, hierarchy)],
        );
    }
    let top = hierarchy.widths().iter().rposition(|&width| width > 1).unwrap_or(0);
    let forest =
        [Node::among(&join(hierarchy, hierarchy.ranks[0], top, binomial, false), rank, hierarchy)];
    let (own, units) = hierarchy.place(top, rank);
    let first_position = |unit: u32| {
        if unit == units.end { hierarchy.size() } else { hierarchy.positions_of(top, unit).start }
    };
    let leader = |unit: u32| hierarchy.ranks[first_position(unit) as usize];
    tree::reduce(schedule, &forest);
    if leader(own) == rank {
        doubling::reduce_among(schedule, own, units.clone(), &leader, &|units| {
            first_position(units.end) - first_position(units.start)
        });
    }
    tree::broadcast(schedule, &forest);
}

fn binomial(index: u32) -> u32 {
    index & (index - 1)
}

/// Joins the units of the lowest `levels`. Counting from the one that has `root`, or else the first, a unit
/// hangs from the unit `parent` gives: from its first rank, or `at_the_end` from its last. Ranks that share memory all
/// hang from their host's first, and have no children.
fn join(
    hierarchy: &Hierarchy,
    root: u32,
    levels: usize,
    parent: fn(u32) -> u32,
    at_the_end: bool,
) -> Vec<u32> {
    let mut parents = Vec::from_iter(0..hierarchy.size());
    // Each unit's first rank, and the one that others hang from.
    let mut ends: Vec<_> = hierarchy.ranks.iter().map(|&rank| (rank, rank)).collect();
    for (level, joined) in hierarchy.levels.iter().enumerate().take(levels) {
        let (with_root, _) = hierarchy.place(level, root);
        let is_star = level == 0 && hierarchy.slot_bytes.is_some();
        let (parent, at_the_end) =
            if is_star { ((|_| 0) as fn(u32) -> u32, false) } else { (parent, at_the_end) };
        let bridges = hierarchy.bridges.as_ref().filter(|_| level == LEVELS - 1);
        let bridges = bridges.map(|bridges| rerooted(bridges, with_root));
        let join_units = |units: &std::ops::Range<u32>| {
            let (count, first) = (
                units.len() as u32,
                if units.contains(&with_root) { with_root } else { units.start },
            );
            let nth = |index: u32| (units.start + (first - units.start + index) % count) as usize;
            for index in 1..count {
                let above = bridges
                    .as_ref()
                    .map_or(nth(parent(index)), |bridges| bridges[nth(index)] as usize);
                parents[ends[nth(index)].0 as usize] = ends[above].1;
            }
            (ends[nth(0)].0, if at_the_end { ends[nth(count - 1)].1 } else { ends[nth(0)].0 })
        };
        ends = joined.iter().map(join_units).collect();
    }
    parents
}

/// The same tree, hung from `root`.
fn rerooted(parents: &[u32], root: u32) -> Vec<u32> {
    let (mut turned, mut below, mut node) = (parents.to_vec(), root, root);
    loop {
        turned[node as usize] = below;
        if parents[node as usize] == node {
            return turned;
        }
        (below, node) = (node, parents[node as usize]);
    }
}
