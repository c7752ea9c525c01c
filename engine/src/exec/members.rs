//! The members of a group, and the conversion between their numbers in the group and in the job.

use std::sync::Arc;

use ringway_base::digest;

use ringway_base::RankSet;

pub struct Members {
    /// Each member's number in the job.
    ranks: Arc<[u32]>,
    set: RankSet,
    /// The members' numbers in the group, in order of their numbers in the job. It is empty if the two orders agree.
    by_job_rank: Vec<u32>,
    rank: u32,
    order: u32,
}

impl Members {
    pub(super) fn new(ranks: Arc<[u32]>, rank: u32) -> Self {
        let mut by_job_rank =
            Vec::from_iter(0..if ranks.is_sorted() { 0 } else { ranks.len() as u32 });
        by_job_rank.sort_by_key(|&rank| ranks[rank as usize]);
        let order = digest(bytemuck::cast_slice(&ranks)) as u32;
        Self { set: ranks.iter().copied().collect(), ranks, by_job_rank, rank, order }
    }

    /// Their numbers in the job, in the group's order.
    pub fn ranks(&self) -> &[u32] {
        &self.ranks
    }

    pub fn set(&self) -> &RankSet {
        &self.set
    }

    pub fn size(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// This rank's number in the group.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The number in the group of a rank of the job.
    pub fn rank_of(&self, peer: u32) -> Option<u32> {
        if self.by_job_rank.is_empty() {
            return self.ranks.binary_search(&peer).ok().map(|rank| rank as u32);
        }
        let index = self.by_job_rank.binary_search_by_key(&peer, |&rank| self.ranks[rank as usize]);
        Some(self.by_job_rank[index.ok()?])
    }

    /// A digest of the order in which the members were listed, which the group's id does not depend on.
    pub(super) fn order(&self) -> u32 {
        self.order
    }
}
