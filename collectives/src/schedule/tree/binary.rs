//! Double binary trees.
//!
//! One tree is the positions 1 to n in order, each as high as its number has trailing zeros, so the
//! odd ones are the leaves. The second has every rank one position further on. No rank is inner in
//! both, so none sends more than two blocks, which make one buffer, down them.
//!
//! ```text
//! position     1 2 3 4 5 6       1 2 3 4 5 6
//!
//! level 2        ┌───3───┐         ┌───2───┐
//! level 1      ┌─1─┐   ┌─5       ┌─0─┐   ┌─4
//! level 0      0   2   4         5   1   3
//! ```

use std::iter::successors;

use super::{Edge, Node};
use crate::schedule::circle::Circle;

impl Node {
    /// This rank's places in two trees that each span the group.
    pub fn double_binary(circle: Circle) -> [Self; 2] {
        [0, 1].map(|shift| Tree { members: circle.size, shift }.node(circle.rank, |rank| rank))
    }

    /// This rank's places in two trees of the other ranks, both hung under `root`, which therefore
    /// sends each block once. Whatever the root, peers are a power of two apart, but for the root
    /// and the top of the second tree.
    pub fn double_binary_under(circle: Circle, root: u32) -> [Self; 2] {
        let members = circle.size - 1;
        if members == 0 {
            return Default::default();
        }
        let rank_of = |member| Circle { rank: root, ..circle }.ahead(member + 1);
        [0, 1].map(|shift| {
            let tree = Tree { members, shift };
            let from_root = tree.edge_above(tree.top(), rank_of(tree.member_at(tree.top())));
            let Some(member) = circle.distance_from(root).checked_sub(1) else {
                return Self { children: vec![from_root], ..Self::default() };
            };
            let mut node = tree.node(member, rank_of);
            node.parent.get_or_insert(Edge { peer: root, ..from_root });
            node
        })
    }
}

/// A tree of members `0..members`, in which member 0 is at position `1 + shift`.
#[derive(Clone, Copy)]
struct Tree {
    members: u32,
    shift: u32,
}

impl Tree {
    fn node(self, member: u32, rank_of: impl Fn(u32) -> u32) -> Node {
        let position = Circle::new(member, self.members).ahead(self.shift) + 1;
        let rank_at = |position| rank_of(self.member_at(position));
        Node {
            sharers: Vec::new(),
            parent: self.parent(position).map(|parent| self.edge_above(position, rank_at(parent))),
            children: self.children(position).map(|at| self.edge_above(at, rank_at(at))).collect(),
        }
    }

    fn member_at(self, position: u32) -> u32 {
        Circle::new(position - 1, self.members).behind(self.shift)
    }

    fn top(self) -> u32 {
        1 << self.members.ilog2()
    }

    fn parent(self, position: u32) -> Option<u32> {
        let span = span(position);
        // A left child whose parent is past the end hangs from the ancestor on its other side.
        let has_parent_to_right = (position / span) % 4 == 1 && span <= self.members - position;
        let parent = if has_parent_to_right { position + span } else { position - span };
        (parent != 0).then_some(parent)
    }

    fn children(self, position: u32) -> impl Iterator<Item = u32> {
        let gaps =
            || successors(Some(span(position) / 2), |gap| Some(gap / 2)).take_while(|&gap| gap > 0);
        let left = gaps().next().map(|gap| position - gap);
        let right = gaps().find(|&gap| gap <= self.members - position).map(|gap| position + gap);
        left.into_iter().chain(right)
    }

    /// The edge between `position` and its parent, as seen by the end that is not `peer`.
    fn edge_above(self, position: u32, peer: u32) -> Edge {
        let span = span(position);
        let weight = span + (span - 1).min(self.members - position);
        Edge { peer, level: position.trailing_zeros(), weight }
    }
}

/// A position's subtree is the positions that are less than this far from it.
fn span(position: u32) -> u32 {
    1 << position.trailing_zeros()
}
