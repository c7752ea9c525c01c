//! Turning a call into a plan: the cost model chooses an algorithm, and its schedule is compiled once.

use std::sync::Arc;

use ringway_collectives::choice::{self, Choice, Shape};
use ringway_collectives::kernel::{IntegerMean, Widening, in_default_float_mode};
use ringway_collectives::layout::{Cut, Layout};
use ringway_collectives::plan::one_wait::OneWait;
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

/// All of a call that decides how it is run.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    role: Role,
    bytes: Option<usize>,
    is_half_sum: bool,
}

/// How a call is run.
struct Planned {
    key: Key,
    choice: Choice,
    plan: Arc<Plan>,
}

pub struct Planner {
    members: Members,
    shape: Shape,
    plans: FxHashMap<(Role, Algorithm), Arc<Plan>>,
    last: Option<Planned>,
}

impl Planner {
    pub fn new(members: Members, shape: Shape) -> Self {
        Self { members, shape, plans: FxHashMap::default(), last: None }
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    /// Gives a call its plan and its layout, and asks for the links that the plan needs. `digest` is that of the
    /// calls before it.
    #[inline]
    pub fn prepare<M: Memory>(
        &mut self,
        id: OperationId,
        call: Call,
        memory: M,
        digest: u64,
        res: &mut Resources<M>,
    ) -> Running<M> {
        let (mean, half_sum) = match (&call.combine, call.content.scalar) {
            (Some(Combine::Kernel(op, kernel)), Some(scalar)) => {
                (IntegerMean::of(scalar, *op), kernel.is_half_sum().then_some(*kernel))
            }
            _ => (None, None),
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
        let key = Key { role, bytes, is_half_sum: half_sum.is_some() };
        let Planned { choice, plan, .. } = self.planned(key, res);
        let (choice, plan) = (*choice, Arc::clone(plan));
        let widening =
            mean.map(Widening::Mean).or(half_sum.filter(|_| choice.widens).map(Widening::Half));
        content.element_bytes = widening.map_or(content.element_bytes, Widening::wide_bytes);
        let layout = Layout::new(content, cut, plan.blocks, plan.held.clone(), choice.window_bytes);
        Running::new(
            id,
            call,
            memory,
            (plan, layout, widening),
            (choice.depth, digest),
            &self.members,
        )
    }

    /// The plan of a call with even blocks, if that has one window and one wait.
    #[inline]
    pub fn one_wait<M>(&mut self, call: &Call, res: &mut Resources<M>) -> Option<&OneWait> {
        let is_half_sum = match &call.combine {
            Some(Combine::Kernel(op, _))
                if IntegerMean::of(call.content.scalar?, *op).is_some() =>
            {
                return None;
            }
            Some(Combine::Kernel(_, kernel)) => kernel.is_half_sum(),
            Some(Combine::Custom(_)) => return None,
            None => false,
        };
        let Call { collective, root, in_place, content, .. } = *call;
        let bytes =
            content.bytes() * if collective.has_blocks() { self.members.ranks().len() } else { 1 };
        let role = Role {
            collective,
            rank: self.members.rank(),
            root: root.unwrap_or(0),
            in_place,
            widened: false,
        };
        let key = Key { role, bytes: Some(bytes), is_half_sum };
        let Planned { choice, plan, .. } = self.planned(key, res);
        plan.one_wait.as_ref().filter(|_| bytes <= choice.window_bytes)
    }

    /// How a call is run. Most calls are like the one before, and so need no new choice.
    #[inline]
    fn planned<M>(&mut self, key: Key, res: &mut Resources<M>) -> &Planned {
        if self.last.as_ref().is_none_or(|last| last.key != key) {
            self.last = Some(self.choose(key, res));
        }
        self.last.as_ref().expect("it was just chosen")
    }

    #[inline(never)]
    fn choose<M>(&mut self, key: Key, res: &mut Resources<M>) -> Planned {
        let Key { role, bytes, is_half_sum } = key;
        // Ranks must choose alike, also where two costs differ only by rounding.
        let choice = in_default_float_mode(|| {
            choice::choose(role.collective, bytes, is_half_sum, &self.shape, &res.tuning)
        });
        let plan =
            self.compile(Role { widened: role.widened || choice.widens, ..role }, choice.algorithm);
        for &peer in &plan.peers {
            res.links.need(peer);
        }
        Planned { key, choice, plan }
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
