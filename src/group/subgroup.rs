//! Groups within a group. They share its links, and need no thread, port or rendezvous.

use std::collections::HashSet;
use std::sync::{Arc, mpsc};

use ringway_engine::{GroupKey, Origin};

use super::{CallContext, Group};
use crate::{Result, background};

/// A split's place among those of its group. Groups of the same members are told apart by the order in which they are
/// made, so each split waits for the one before. Nothing is sent: a receiver wakes when its sender is dropped.
struct SplitOrder {
    previous: Option<mpsc::Receiver<()>>,
    _unfinished: mpsc::Sender<()>,
}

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
        let (mut choices, order) = (vec![[color, key]; self.size()], self.next_split());
        self.all_gather(&mut choices)?;
        self.finish_split(&choices, order)
    }

    /// As [`split`](Self::split), but it does not block. Its all-gather takes its place in the group's order at once.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the new group is still made, and is then closed.
    ///
    /// ```
    /// async fn stage(world: &ringway::Group) -> ringway::Result<ringway::Group> {
    ///     world.split_async(world.rank() / 4, 0).await
    /// }
    /// ```
    pub fn split_async(
        &self,
        color: usize,
        key: usize,
    ) -> impl Future<Output = Result<Self>> + Send + use<> {
        let (group, order) = (self.clone(), self.next_split());
        let splitting = self.inner.async_splits.add();
        let choices = self.start().all_gather(vec![[color, key]; self.size()]);
        background::run("split", true, move || {
            (group.finish_split(&choices.wait()?, order), splitting).0
        })
    }

    /// This rank's number among the ranks of this group that share its host. Ask the group of all ranks for it to pick
    /// a GPU. A container with a network of its own counts as a host.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let gpu = world.local_rank();
    /// assert!(gpu < world.local_size());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn local_rank(&self) -> usize {
        self.ranks_of_host().take_while(|&rank| rank < self.rank()).count()
    }

    /// How many ranks of this group are on this rank's host.
    ///
    /// ```
    /// assert_eq!(ringway::Group::local(3)?[1].local_size(), 3);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn local_size(&self) -> usize {
        self.ranks_of_host().count()
    }

    /// The [`subgroup`](Self::subgroup) of the ranks on this rank's host, numbered by [`local_rank`](Self::local_rank). All
    /// of them call this, and it returns at once.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let host = world.host_group()?;
    /// if host.rank() == 0 {
    ///     // Download the weights, once for each host.
    /// }
    /// host.barrier()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn host_group(&self) -> Result<Self> {
        self.subgroup(&Vec::from_iter(self.ranks_of_host()))
    }

    fn ranks_of_host(&self) -> impl Iterator<Item = usize> {
        let CallContext { members, me, .. } = &self.context;
        (0..members.len()).filter(|&rank| self.inner.node.roster.are_local(*me, members[rank]))
    }

    fn next_split(&self) -> SplitOrder {
        let (unfinished, finished) = mpsc::channel();
        SplitOrder {
            previous: self.inner.last_split.lock().replace(finished),
            _unfinished: unfinished,
        }
    }

    /// Makes this rank's group, given every rank's color and key.
    fn finish_split(&self, choices: &[[usize; 2]], order: SplitOrder) -> Result<Self> {
        let mut ranks = Vec::from_iter(
            (0..self.size()).filter(|&rank| choices[rank][0] == choices[self.rank()][0]),
        );
        ranks.sort_by_key(|&rank| choices[rank][1]);
        order.previous.iter().for_each(|previous| _ = previous.recv());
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
