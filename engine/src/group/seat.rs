//! What a member knows of its group, and how it arranges a call.

use std::sync::Arc;

use ringway_collectives::choice::{self, Choice, Shape};
use ringway_collectives::kernel::{IntegerMean, in_default_float_mode};
use ringway_collectives::layout::{Cut, Layout};
use ringway_collectives::plan::{Plan, Role};
use ringway_collectives::schedule::{self, Algorithm, Collective};
use rustc_hash::FxHashMap;

use crate::rank_set::RankSet;
use crate::{Call, Shared};

/// How many compiled schedules are kept.
const MAX_PLANS: usize = 256;

pub(super) struct Seat {
    /// Each rank's number in the world.
    pub(super) members: Arc<[u32]>,
    pub(super) member_set: RankSet,
    /// The group's ranks, in order of their numbers in the world.
    by_world_rank: Vec<u32>,
    pub(super) rank: u32,
    shape: Shape,
    plans: FxHashMap<(Role, Algorithm), Arc<Plan>>,
    /// The last call's role and size, and how it was run.
    last: Option<(Role, Option<usize>, Choice, Arc<Plan>)>,
}

impl Seat {
    pub(super) fn new(members: Arc<[u32]>, rank: u32, shape: Shape) -> Self {
        let mut by_world_rank = Vec::from_iter(0..shape.ranks);
        by_world_rank.sort_by_key(|&rank| members[rank as usize]);
        let member_set = members.iter().copied().collect();
        Self {
            members,
            member_set,
            by_world_rank,
            rank,
            shape,
            plans: FxHashMap::default(),
            last: None,
        }
    }

    pub(super) fn size(&self) -> u32 {
        self.shape.ranks
    }

    /// The number in this group of a rank of the world.
    pub(super) fn rank_of(&self, peer: u32) -> Option<u32> {
        let index =
            self.by_world_rank.binary_search_by_key(&peer, |&rank| self.members[rank as usize]);
        Some(self.by_world_rank[index.ok()?])
    }

    /// How many of a call's windows may be open at once, what each does, and where.
    pub(super) fn arrange<M>(
        &mut self,
        call: &Call,
        mean: Option<IntegerMean>,
        shared: &mut Shared<M>,
    ) -> (u64, Arc<Plan>, Layout) {
        let Call { collective, mut content, in_place, .. } = *call;
        content.element_bytes = mean.map_or(content.element_bytes, IntegerMean::wide_bytes);
        let (cut, count) = match &call.edges {
            Some(edges) if collective == Collective::AllToAll => (Cut::Uneven(edges.clone()), None),
            Some(edges) => (Cut::Uneven(edges.clone()), edges.output.last().copied()),
            None if collective.has_blocks() => {
                (Cut::Even(content.count), Some(content.count.saturating_mul(self.members.len())))
            }
            None => (Cut::Whole(content.count), Some(content.count)),
        };
        let bytes = count.map(|count| count.saturating_mul(content.element_bytes));
        let (root, widened) = (call.root.unwrap_or(0), mean.is_some());
        let role = Role { collective, rank: self.rank, root, in_place, widened };
        let (choice, plan) = match &self.last {
            Some((last, size, choice, plan)) if (*last, *size) == (role, bytes) => {
                (*choice, Arc::clone(plan))
            }
            _ => {
                // Ranks must choose alike, also where two costs differ only by rounding.
                let choice = in_default_float_mode(|| {
                    choice::choose(collective, bytes, &self.shape, &shared.tuning)
                });
                let plan = self.compile(role, choice.algorithm);
                for &peer in &plan.peers {
                    shared.links.need(peer);
                }
                self.last = Some((role, bytes, choice, Arc::clone(&plan)));
                (choice, plan)
            }
        };
        let layout = Layout::new(content, cut, plan.blocks, plan.held.clone(), choice.window_bytes);
        (choice.depth, plan, layout)
    }

    fn compile(&mut self, role: Role, algorithm: Algorithm) -> Arc<Plan> {
        if let Some(plan) = self.plans.get(&(role, algorithm)) {
            return Arc::clone(plan);
        }
        let schedule = schedule::build(
            role.collective,
            algorithm,
            self.rank,
            &self.shape.hierarchy,
            role.root,
        )
        .expect("the model chooses among the collective's own algorithms");
        let plan = Arc::new(Plan::new(&schedule, &self.members, role));
        if self.plans.len() == MAX_PLANS {
            self.plans.clear();
        }
        self.plans.insert((role, algorithm), Arc::clone(&plan));
        plan
    }
}
