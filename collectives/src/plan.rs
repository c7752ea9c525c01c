//! A schedule, compiled for the engine.
//!
//! Schedules are written as if in place, round by round. Compiling works out where each block's
//! value really lies at each step, so that an out-of-place call copies nothing first, and replaces
//! the rounds by the waits that the data demands: a step follows the last one that wrote its
//! blocks, and a step that writes also follows the sends that read the old value.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::schedule::{Action, Run, Schedule};

#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub(crate) blocks: u32,
    pub(crate) steps: Vec<Step>,
    /// How many blocks can arrive before their step may take them, and so need holding.
    pub(crate) exposed_blocks: usize,
    /// Every rank that it talks to, numbered within the world.
    pub(crate) peers: Vec<u32>,
    parts: Vec<Part>,
    followers: Vec<Vec<u32>>,
    /// From a peer and an ordinal to the step that takes that message.
    receives: FxHashMap<(u32, u32), u32>,
}

#[derive(Debug)]
pub(crate) struct Step {
    pub(crate) work: Work,
    /// Numbered within the world.
    pub(crate) peer: u32,
    /// How many earlier messages go the same way between the same two ranks.
    pub(crate) ordinal: u32,
    /// How many steps it follows.
    pub(crate) waits: u32,
    parts: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Send,
    Receive,
    /// The built-in kernels are commutative bit for bit, so the order of operands is dropped here.
    Reduce,
    /// From input to output, for blocks that no message writes. It has no peer.
    Copy,
}

/// Adjacent blocks of a step that are all alike.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) blocks: Range<u32>,
    /// Whether this rank's value still lies in the input, not having been written yet.
    pub(crate) in_input: bool,
    /// How many ranks' contributions this rank's value and the peer's hold.
    pub(crate) weights: (u32, u32),
}

/// What the steps so far have done to one block.
#[derive(Clone)]
struct Block {
    in_input: bool,
    weight: u32,
    writer: Option<u32>,
    readers: Vec<u32>,
}

impl Plan {
    /// `members` gives each group rank's number in the world.
    pub(crate) fn new(schedule: &Schedule, members: &[u32], in_place: bool) -> Self {
        let fresh = Block { in_input: !in_place, weight: 1, writer: None, readers: Vec::new() };
        let mut blocks = vec![fresh; schedule.blocks() as usize];
        let mut plan = Self { blocks: schedule.blocks(), ..Self::default() };
        let mut ordinals = FxHashMap::<(u32, bool), u32>::default();
        for round in 0..schedule.rounds() {
            let steps = schedule.round(round);
            let sends = steps.clone().filter(|step| step.action == Action::Send);
            for step in sends.chain(steps.filter(|step| step.action != Action::Send)) {
                let work = match step.action {
                    Action::Send => Work::Send,
                    Action::Receive => Work::Receive,
                    Action::Reduce(_) => Work::Reduce,
                };
                let peer = members[step.peer as usize];
                let next = ordinals.entry((peer, work == Work::Send)).or_default();
                plan.add(work, peer, std::mem::replace(next, *next + 1), step.runs, &mut blocks);
            }
        }
        let untouched: Vec<_> = (0..plan.blocks)
            .filter(|&block| blocks[block as usize].in_input)
            .map(|block| Run { blocks: block..block + 1, weight: 0 })
            .collect();
        if !untouched.is_empty() {
            plan.add(Work::Copy, u32::MAX, 0, &untouched, &mut blocks);
        }
        plan.peers = ordinals.into_keys().map(|(peer, _)| peer).collect();
        plan.peers.sort_unstable();
        plan.peers.dedup();
        plan
    }

    #[inline]
    pub(crate) fn parts(&self, step: u32) -> &[Part] {
        &self.parts[self.steps[step as usize].parts.clone()]
    }

    /// The steps that wait for `step`.
    #[inline]
    pub(crate) fn followers(&self, step: u32) -> &[u32] {
        &self.followers[step as usize]
    }

    /// The step that takes a peer's message.
    #[inline]
    pub(crate) fn receiver(&self, peer: u32, ordinal: u32) -> Option<u32> {
        self.receives.get(&(peer, ordinal)).copied()
    }

    fn add(&mut self, work: Work, peer: u32, ordinal: u32, runs: &[Run], blocks: &mut [Block]) {
        let (index, first_part) = (self.steps.len() as u32, self.parts.len());
        let (mut leaders, mut block_count) = (Vec::new(), 0);
        for (run, number) in runs.iter().flat_map(|run| run.blocks.clone().map(move |b| (run, b))) {
            let block = &mut blocks[number as usize];
            let weights = if work == Work::Reduce { (block.weight, run.weight) } else { (0, 0) };
            let part = Part { blocks: number..number + 1, in_input: block.in_input, weights };
            match self.parts[first_part..].last_mut() {
                Some(last)
                    if (last.blocks.end, last.in_input, last.weights)
                        == (number, part.in_input, weights) =>
                {
                    last.blocks.end += 1;
                }
                _ => self.parts.push(part),
            }
            block_count += 1;
            leaders.extend(block.writer);
            if work != Work::Send {
                leaders.append(&mut block.readers);
                (block.in_input, block.writer) = (false, Some(index));
                block.weight = if work == Work::Reduce { block.weight + run.weight } else { 1 };
            } else if !block.in_input {
                block.readers.push(index);
            }
        }
        leaders.sort_unstable();
        leaders.dedup();
        for &leader in &leaders {
            self.followers[leader as usize].push(index);
        }
        if matches!(work, Work::Receive | Work::Reduce) {
            self.receives.insert((peer, ordinal), index);
            self.exposed_blocks += if leaders.is_empty() { 0 } else { block_count };
        }
        let (waits, parts) = (leaders.len() as u32, first_part..self.parts.len());
        self.steps.push(Step { work, peer, ordinal, waits, parts });
        self.followers.push(Vec::new());
    }
}
