//! Turning a call into a plan: the cost model chooses an algorithm, and its schedule is compiled once.

use std::sync::Arc;

use ringway_collectives::choice::{self, Choice, Shape};
use ringway_collectives::kernel::{IntegerMean, in_default_float_mode};
use ringway_collectives::layout::{Cut, Layout};
use ringway_collectives::plan::{Plan, Role};
use ringway_collectives::schedule::{self, Algorithm, Collective};
use rustc_hash::FxHashMap;

use super::running::Running;
use crate::exec::members::Members;
use crate::exec::resources::Resources;
use crate::memory::Memory;
use crate::operation::{Call, Combine, OperationId};

/// How many compiled schedules are kept.
const MAX_PLANS: usize = 256;

pub struct Planner {
    members: Members,
    shape: Shape,
    plans: FxHashMap<(Role, Algorithm), Arc<Plan>>,
    /// The last call's role and size, and how it was run.
    last: Option<(Role, Option<usize>, Choice, Arc<Plan>)>,
}

impl Planner {
    pub fn new(members: Members, shape: Shape) -> Self {
        Self { members, shape, plans: FxHashMap::default(), last: None }
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    /// Gives a call its plan and its layout, and asks for the links that the plan needs.
    #[inline]
    pub fn prepare<M: Memory>(
        &mut self,
        id: OperationId,
        call: Call,
        memory: M,
        res: &mut Resources<M>,
    ) -> Running<M> {
        let mean = match (&call.combine, call.content.scalar) {
            (Some(Combine::Kernel(op, _)), Some(scalar)) => IntegerMean::of(scalar, *op),
            _ => None,
        };
        let Call { collective, mut content, in_place, .. } = call;
        content.element_bytes = mean.map_or(content.element_bytes, IntegerMean::wide_bytes);
        let (cut, count) = match &call.edges {
            Some(edges) if collective == Collective::AllToAll => (Cut::Uneven(edges.clone()), None),
            Some(edges) => (Cut::Uneven(edges.clone()), edges.output.last().copied()),
            None if collective.has_blocks() => (
                Cut::Even(content.count),
                Some(content.count.saturating_mul(self.members.ranks().len())),
            ),
            None => (Cut::Whole(content.count), Some(content.count)),
        };
        let bytes = count.map(|count| count.saturating_mul(content.element_bytes));
        let (root, widened) = (call.root.unwrap_or(0), mean.is_some());
        let role = Role { collective, rank: self.members.rank(), root, in_place, widened };
        let (choice, plan) = match &self.last {
            Some((last, size, choice, plan)) if (*last, *size) == (role, bytes) => {
                (*choice, Arc::clone(plan))
            }
            _ => {
                // Ranks must choose alike, also where two costs differ only by rounding.
                let choice = in_default_float_mode(|| {
                    choice::choose(collective, bytes, &self.shape, &res.tuning)
                });
                let plan = self.compile(role, choice.algorithm);
                for &peer in &plan.peers {
                    res.links.need(peer);
                }
                self.last = Some((role, bytes, choice, Arc::clone(&plan)));
                (choice, plan)
            }
        };
        let layout = Layout::new(content, cut, plan.blocks, plan.held.clone(), choice.window_bytes);
        Running::new(id, call, memory, (plan, layout, mean), choice.depth, &self.members)
    }

    fn compile(&mut self, role: Role, algorithm: Algorithm) -> Arc<Plan> {
        if let Some(plan) = self.plans.get(&(role, algorithm)) {
            return Arc::clone(plan);
        }
        let schedule = schedule::build(
            role.collective,
            algorithm,
            role.rank,
            &self.shape.hierarchy,
            role.root,
        )
        .expect("the model chooses among the collective's own algorithms");
        let plan = Arc::new(Plan::new(&schedule, self.members.ranks(), role));
        if self.plans.len() == MAX_PLANS {
            self.plans.clear();
        }
        self.plans.insert((role, algorithm), Arc::clone(&plan));
        plan
    }
}
