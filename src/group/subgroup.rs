//! Groups within a group. They share its links, and need no thread, port or rendezvous.

use std::collections::HashSet;
use std::sync::Arc;

use ringway_engine::{GroupKey, Origin};

use super::{CallContext, Group};
use crate::Result;

impl Group {
    /// The group of these ranks of this one, numbered in the order given.
    ///
    /// Only the members of the new group call this, all with the same list. It does not communicate, so it
    /// returns at once. Groups may overlap, and each fails or is closed on its own: a subgroup outlives its
    /// parent, and a subgroup without a dead rank can be made and used after the parent has failed. Members
    /// that make several subgroups of the same ranks from one group must make them in the same order. Subgroups
    /// of different parents can be made in any order.
    ///
    /// # Errors
    ///
    /// If the list repeats a rank, has one outside this group, or lacks the caller's.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// if world.rank() % 2 == 0 {
    ///     let ranks: Vec<usize> = (0..world.size()).step_by(2).collect();
    ///     let evens = world.subgroup(&ranks)?;
    ///     assert_eq!(evens.rank(), world.rank() / 2);
    ///     evens.barrier()?;
    /// }
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        self.child(Origin::Subgroup, ranks)
    }

    /// Divides the group. Ranks that give the same `color` form a [`subgroup`](Self::subgroup), in order of
    /// `key` and then of rank. Every rank must call this. It performs an all-gather, and its errors use that
    /// name.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let stage = world.split(world.rank() / 4, 0)?; // ranks 0-3, 4-7, ...
    /// assert_eq!(stage.rank(), world.rank() % 4);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn split(&self, color: usize, key: usize) -> Result<Self> {
        let mut choices = vec![[color, key]; self.size()];
        self.all_gather(&mut choices)?;
        let mut ranks: Vec<usize> =
            (0..self.size()).filter(|&rank| choices[rank][0] == color).collect();
        ranks.sort_by_key(|&rank| choices[rank][1]);
        self.child(Origin::Split, &ranks)
    }

    fn child(&self, origin: fn(GroupKey) -> Origin, ranks: &[usize]) -> Result<Self> {
        let opened =
            self.position_in(ranks).map_err(|why| self.context.refusal(why)).and_then(|rank| {
                let members = ranks.iter().map(|&rank| self.context.members[rank]).collect();
                let context = CallContext { members, rank, ..self.context };
                Self::open(Arc::clone(&self.inner.node), Some((&self.inner.slot, origin)), context)
            });
        opened.map_err(|fault| self.error("subgroup", fault))
    }

    /// This rank's position in a list of members, or what is wrong with the list.
    fn position_in(&self, ranks: &[usize]) -> Result<u32, String> {
        let mut seen = HashSet::new();
        for &rank in ranks {
            if rank >= self.size() {
                return Err(format!("rank {rank} is outside a group of {}", self.size()));
            }
            if !seen.insert(rank) {
                return Err(format!("rank {rank} is listed twice"));
            }
        }
        let me = self.rank();
        let position = ranks.iter().position(|&rank| rank == me).map(|position| position as u32);
        position.ok_or_else(|| format!("rank {me} is not in the list; only members call it"))
    }
}
