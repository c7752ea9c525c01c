//! Collectives over trees of any shape. Tree t of a forest carries block t.
//!
//! Every edge has a level, on which both of its ends agree, and a rank's edge to its parent is
//! above those to its children. A round is a rank's edges of one level, in all trees. So the trees
//! run side by side, and they cannot deadlock: both ends of the earliest unfinished edge are in
//! the round that holds it.

mod binary;
mod knomial;

use super::nested::subtrees;
use super::{Action, Hierarchy, Lane, Order, REDUCING, Run, SPREADING, Schedule};

/// One rank's place in one tree.
#[derive(Clone, Debug, Default)]
pub(super) struct Node {
    parent: Option<Edge>,
    /// Within a level, in the order in which they are reduced.
    children: Vec<Edge>,
    /// The peers among those that it reaches through shared memory, in order. Their edges are of the lowest level.
    sharers: Vec<u32>,
}

#[derive(Clone, Copy, Debug)]
struct Edge {
    peer: u32,
    level: u32,
    /// How many ranks the subtree under this edge has.
    weight: u32,
}

impl Node {
    /// The place of `rank` in a forest that is given as each rank's parent, or itself for a top.
    pub(super) fn among(parents: &[u32], rank: u32, hierarchy: &Hierarchy) -> Self {
        let totals = subtrees(parents, |_| 1);
        let edge = |peer, lower: u32| Edge {
            peer,
            level: totals[lower as usize].1,
            weight: totals[lower as usize].0,
        };
        let children =
            (0..).zip(parents).filter(|&(child, &parent)| parent == rank && child != rank);
        let parent = Some(parents[rank as usize])
            .filter(|&parent| parent != rank)
            .map(|parent| edge(parent, rank));
        let children = Vec::from_iter(children.map(|(child, _)| edge(child, child)));
        let peers = parent.iter().chain(&children).map(|edge| edge.peer);
        let sharers = peers.filter(|&peer| hierarchy.share_memory(rank, peer)).collect();
        Self { parent, children, sharers }
    }
}

/// Leaves every rank with every block fully reduced.
pub(super) fn all_reduce(schedule: &mut Schedule, forest: &[Node]) {
    reduce(schedule, forest);
    broadcast(schedule, forest);
}

/// Leaves the top of each tree with its block fully reduced.
pub(super) fn reduce(schedule: &mut Schedule, forest: &[Node]) {
    push_by_level(
        schedule,
        &steps(forest, Action::Send, Action::Reduce(Order::MineFirst)),
        REDUCING,
    );
}

/// Copies each block from the top of its tree to all.
pub(super) fn broadcast(schedule: &mut Schedule, forest: &[Node]) {
    let mut steps = steps(forest, Action::Receive, Action::Send);
    // The deepest subtrees come first, as they take the longest.
    steps.reverse();
    push_by_level(schedule, &steps, SPREADING);
}

struct EdgeStep {
    action: Action,
    edge: Edge,
    block: u32,
    is_shared: bool,
}

/// A step for each edge, from the lowest level up. Within a level they stay in order of tree, so
/// two ranks that are neighbours in several trees list their messages alike.
fn steps(forest: &[Node], with_parent: Action, with_child: Action) -> Vec<EdgeStep> {
    let mut steps = Vec::new();
    for (block, node) in (0..).zip(forest) {
        let step = |action, edge: Edge| EdgeStep {
            action,
            edge,
            block,
            is_shared: node.sharers.binary_search(&edge.peer).is_ok(),
        };
        steps.extend(node.parent.map(|edge| step(with_parent, edge)));
        steps.extend(node.children.iter().map(|&edge| step(with_child, edge)));
    }
    steps.sort_by_key(|step| step.edge.level);
    steps
}

fn push_by_level(schedule: &mut Schedule, steps: &[EdgeStep], stage: u8) {
    for round in steps.chunk_by(|a, b| a.edge.level == b.edge.level) {
        for &EdgeStep { action, edge, block, is_shared } in round {
            let action = if is_shared && matches!(action, Action::Reduce(_)) {
                Action::FanIn
            } else {
                action
            };
            let runs = [Run::single(block).weighing(edge.weight)];
            schedule.push_in(is_shared.then_some(Lane::common(stage)), action, edge.peer, runs);
        }
        schedule.end_round();
    }
}
