//! From a seed to a program that cannot deadlock, and whose results do not depend on timing.
//!
//! A thread's program is a series of *rounds*. When a round ends, every operation so far has been
//! started by all ranks that take part in it. A rank blocks only on earlier rounds, or within a round on
//! steps that its peers reach without waiting for it. Handles stay open across rounds.

mod collectives;
mod groups;
mod messages;
mod random;

use ringway::Algorithm;

use crate::common::ALGORITHMS;
use crate::program::{Action, Call, GroupId, Program, Step, StepId, Thread, Waiting};
use random::Rng;

const ROUNDS: usize = 40;

/// What a program has beyond plain collectives and messages. The seed's lowest bits choose, so the set
/// of seeds that fail points to the cause.
#[derive(Clone, Copy, Debug)]
pub struct Ingredients {
    /// Several threads a rank.
    threads: bool,
    /// Groups that the threads make and drop as they go.
    nested_groups: bool,
    /// Dropped handles of collectives and sends.
    dropped_handles: bool,
    /// Dropped handles of receives.
    withdrawn_receives: bool,
    /// Thousands of operations in progress at once.
    bursts: bool,
    /// Averages of values whose sum is out of their type's range.
    extreme_averages: bool,
    /// Checks that the collectives before a barrier have finished.
    barrier_checks: bool,
}

impl Ingredients {
    /// Any run of this many seeds has every combination.
    pub const COMBINATIONS: u64 = 1 << 6;

    pub fn of(seed: u64) -> Self {
        let bit = |index: u32| seed >> index & 1 == 1;
        Self {
            threads: bit(0),
            nested_groups: bit(1),
            dropped_handles: bit(2),
            withdrawn_receives: bit(3),
            bursts: bit(4),
            // These two share a bit, which halves the combinations. Their failures look nothing alike.
            extreme_averages: bit(5),
            barrier_checks: bit(5),
        }
    }
}

pub fn generate(seed: u64) -> Program {
    let (ingredients, mut rng) = (Ingredients::of(seed), Rng(Rng(seed).next()));
    let size = rng.within(2..6);
    let algorithm = if rng.one_in(2) { Algorithm::Auto } else { rng.pick(&ALGORITHMS).0 };
    let count = if ingredients.threads { rng.within(2..4) } else { 1 };
    let thread = |index| {
        let all = match index == 0 || rng.one_in(2) {
            true => Vec::from_iter(0..size),
            false => rng.shuffled(0..size),
        };
        let thread = Thread { groups: vec![all], steps: Vec::new() };
        Generator { ingredients, rng: &mut rng, thread, groups: vec![0], handles: Vec::new() }
            .rounds()
    };
    Program { size, algorithm, threads: (0..count).map(thread).collect() }
}

/// Writes one thread's steps.
struct Generator<'a> {
    ingredients: Ingredients,
    rng: &'a mut Rng,
    thread: Thread,
    /// The groups that have not been dropped or closed.
    groups: Vec<GroupId>,
    /// The handles that a later round must wait for or drop.
    handles: Vec<StepId>,
}

impl Generator<'_> {
    fn rounds(mut self) -> Thread {
        let Ingredients { nested_groups, withdrawn_receives, bursts, barrier_checks, .. } =
            self.ingredients;
        let burst = bursts.then(|| self.rng.below(ROUNDS));
        for round in 0..ROUNDS {
            if burst == Some(round) {
                self.burst();
            }
            let group = self.rng.pick(&self.groups);
            match self.rng.below(20) {
                0..3 if nested_groups => self.make_groups(group),
                3 if nested_groups => self.short_lived_groups(group),
                4 if nested_groups && group != 0 => self.end_group(group),
                5..8 if withdrawn_receives => self.withdraw_latest(group),
                8 if withdrawn_receives => self.withdraw_oldest(group),
                9..12 => self.messages(group),
                12 => self.receive_from_any(group),
                13 => self.shift(group),
                14 if barrier_checks => self.barrier_after_collectives(group),
                _ => self.collective(group),
            }
            self.end_handles(3);
        }
        self.end_handles(1);
        for group in self.rng.shuffled(self.groups.split_off(1)) {
            self.end_group(group);
        }
        self.thread
    }

    fn burst(&mut self) {
        let shared: Vec<_> =
            self.groups.iter().copied().filter(|&group| self.size(group) > 1).collect();
        let group = self.rng.pick(&shared);
        // The peer is held back until well over 4,096 are in progress, and then races with the rest.
        let held = self.rng.within(4400..5000);
        let total = held + self.rng.below(1000);
        match self.rng.below(3) {
            0 => self.burst_of_sends(group, held, total),
            1 => self.burst_of_receives(group, held, total),
            _ => self.burst_of_collectives(group, held, total),
        }
    }

    fn size(&self, group: GroupId) -> usize {
        self.thread.groups[group].len()
    }

    /// Gives a step to the rank that has the number `rank` in `group`.
    fn push(&mut self, group: GroupId, rank: usize, action: Action) -> StepId {
        self.thread.steps.push(Step { rank: self.thread.groups[group][rank], action });
        self.thread.steps.len() - 1
    }

    /// Gives a step to the rank that holds `handle`.
    fn push_on(&mut self, handle: StepId, action: Action) {
        self.thread.steps.push(Step { rank: self.thread.steps[handle].rank, action });
    }

    fn block(&mut self, rank: usize, call: Call) {
        self.push(call.group, rank, Action::Call(call));
    }

    /// Starts a call, and drops its handle at once or leaves it to a later round.
    fn start(&mut self, rank: usize, call: Call) {
        let handle = self.push(call.group, rank, Action::Start(call));
        match self.drops(handle) {
            true => self.push_on(handle, Action::DropHandle(handle)),
            false => self.handles.push(handle),
        }
    }

    fn block_or_start(&mut self, rank: usize, call: Call) {
        if self.rng.one_in(2) { self.block(rank, call) } else { self.start(rank, call) }
    }

    /// Whether to drop a handle whose operation takes place all the same.
    fn drops(&mut self, handle: StepId) -> bool {
        self.ingredients.dropped_handles
            && !self.thread.call(handle).operation.receives()
            && self.rng.one_in(4)
    }

    /// Waits for or drops one in `every` of the open handles, in any order.
    fn end_handles(&mut self, every: usize) {
        for handle in self.rng.shuffled(std::mem::take(&mut self.handles)) {
            if !self.rng.one_in(every) {
                self.handles.push(handle);
                continue;
            }
            if self.rng.one_in(8) {
                self.push_on(handle, Action::PollUntilFinished(handle));
            }
            let action = match self.drops(handle) {
                true => Action::DropHandle(handle),
                false if self.rng.one_in(8) => Action::Wait(handle, Waiting::Await),
                false => Action::Wait(handle, Waiting::Block),
            };
            self.push_on(handle, action);
        }
    }

    /// Keeps rank `to` from going on until rank `from` has come this far.
    fn hold_back(&mut self, group: GroupId, from: usize, to: usize) {
        if from != to && self.rng.one_in(2) {
            return self.hold_back_by_message(group, from, to);
        }
        let members = &self.thread.groups[group];
        let (sender, receiver) = (members[from], members[to]);
        self.push(group, from, Action::Signal { to: receiver });
        self.push(group, to, Action::AwaitSignal { from: sender });
    }
}
