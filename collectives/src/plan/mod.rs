//! A schedule, compiled for the engine.
//!
//! Schedules are written as if every rank had room for all blocks, and worked in place, round by
//! round. Compiling works out where each block's value really lies at each step, so that no call
//! copies its input first, and replaces the rounds by the waits that the data demands: a step follows
//! the last one that wrote its blocks, and a step that writes also follows those that read the old value.

#[cfg(test)]
mod check;
#[cfg(test)]
mod tests;

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::extent::Use;
use crate::layout::{BlockRange, Side};
use crate::schedule::{Action, Collective, Order, Run, Schedule};

/// The steps that one rank runs over each window of an operation.
#[derive(Debug, Default)]
pub struct Plan {
    /// How many blocks a window is cut into.
    pub blocks: u32,
    /// The blocks that this rank's input and output hold.
    pub held: [Range<u32>; 2],
    /// The steps. Each is listed after all the steps that it waits for.
    pub steps: Vec<Step>,
    /// How many blocks can arrive before their step may take them, and so need holding.
    pub exposed_blocks: usize,
    /// Whether any step uses [`Side::Scratch`].
    pub needs_scratch: bool,
    /// The blocks of the input and the output that the plan reads or writes.
    pub uses: Vec<Use>,
    /// Every rank that the steps exchange messages with, numbered within the world.
    pub peers: Vec<u32>,
    parts: Vec<StepPart>,
    followers: Vec<Vec<u32>>,
    /// From a peer and an ordinal to the step that takes that message.
    receives: FxHashMap<(u32, u32), u32>,
}

/// One message, or one copy within the rank.
#[derive(Debug)]
pub struct Step {
    /// What the step does with its [parts](Plan::parts).
    pub work: Work,
    /// The rank at the other end, numbered within the world.
    pub peer: u32,
    /// How many earlier messages go the same way between the same two ranks.
    pub ordinal: u32,
    /// How many steps must finish before this one starts.
    pub waits: u32,
    parts: Range<usize>,
}

/// What a step does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Sends its blocks to the peer.
    Send,
    /// Overwrites its blocks with the peer's.
    Receive,
    /// Combines its blocks with the peer's.
    Reduce(Order),
    /// Copies its blocks within this rank. Such a step has no peer.
    Copy,
}

/// Adjacent blocks of a step that have the same sides and weights.
#[derive(Clone, Debug)]
pub struct StepPart {
    /// Where this rank's value lies before the step. For a receive, it is the same as `to`.
    pub from: BlockRange,
    /// Where the value lies after the step. For a send, it is the same as `from`.
    pub to: BlockRange,
    /// How many ranks' contributions this rank's value and the peer's hold.
    pub weights: (u32, u32),
}

/// The rank that a plan is compiled for, and the arguments of its call that shape the plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Role {
    /// The collective that is called.
    pub collective: Collective,
    /// The calling rank, numbered within the group.
    pub rank: u32,
    /// The root, numbered within the group. A collective without a root ignores it.
    pub root: u32,
    /// Whether the output also serves as the input.
    pub in_place: bool,
    /// Whether elements are sent in a wider type. All blocks are then copied to scratch first, and the
    /// results copied out of it last.
    pub widened: bool,
}

/// The memory for one block on one side.
type Cell = (Side, u32);

struct Compiler {
    plan: Plan,
    /// By block: where its value lies, where it must end, and its weight.
    blocks: Vec<(Cell, Cell, u32)>,
    /// By side and block: the last step to write there, and the steps that have read since.
    uses: [Vec<(Option<u32>, Vec<u32>)>; 3],
    /// The cells that are read before they are written.
    given: FxHashSet<Cell>,
}

impl Plan {
    /// Compiles a rank's schedule. `members` gives each group rank's number in the world.
    pub fn new(schedule: &Schedule, members: &[u32], role: Role) -> Self {
        let Role { collective, rank, root, in_place, widened } = role;
        let count = schedule.blocks();
        let (given, kept) = collective.holdings(rank, root, count);
        let held = match in_place {
            true if given.len() > kept.len() => [0..0, given],
            true => [0..0, kept.clone()],
            false => [given, kept.clone()],
        };
        let source = if in_place { Side::Output } else { Side::Input };
        // An all-to-all's block d is for the rank d ahead, and ends as that of the rank d behind.
        let rotated = collective == Collective::AllToAll;
        let blocks = (0..count).map(|block| {
            let (first, last) = if rotated {
                ((rank + block) % count, (rank + count - block) % count)
            } else {
                (block, block)
            };
            let home = if kept.contains(&block) && !widened { Side::Output } else { Side::Scratch };
            ((source, first), (home, last), 1)
        });
        let mut compiler = Compiler {
            plan: Self { blocks: count, held, ..Self::default() },
            blocks: blocks.collect(),
            uses: std::array::from_fn(|_| vec![Default::default(); count as usize]),
            given: FxHashSet::default(),
        };
        if rotated && in_place && schedule.rounds() > 1 {
            // One round's arrivals would overwrite blocks that a later round has yet to send.
            compiler.add(Work::Copy, NO_PEER, 0, &[Run { blocks: 1..count, weight: 0 }], true);
        }
        if widened {
            compiler.add(Work::Copy, NO_PEER, 0, &[Run { blocks: 0..count, weight: 0 }], true);
        }
        let mut ordinals = FxHashMap::<(u32, bool), u32>::default();
        for round in 0..schedule.rounds() {
            let steps = schedule.round(round);
            let sends = steps.clone().filter(|step| step.action == Action::Send);
            for step in sends.chain(steps.filter(|step| step.action != Action::Send)) {
                let work = match step.action {
                    Action::Send => Work::Send,
                    Action::Receive => Work::Receive,
                    Action::Reduce(order) => Work::Reduce(order),
                };
                let peer = members[step.peer as usize];
                let next = ordinals.entry((peer, work == Work::Send)).or_default();
                compiler.add(work, peer, std::mem::replace(next, *next + 1), step.runs, false);
            }
        }
        kept.clone().for_each(|block| compiler.blocks[block as usize].1.0 = Side::Output);
        // In a group of one even a block that stays where it is has a step, which may have to scale it.
        let misplaced = |&block: &u32| {
            let (now, home, _) = compiler.blocks[block as usize];
            now != home || members.len() == 1
        };
        let misplaced: Vec<_> =
            kept.filter(misplaced).map(|b| Run { blocks: b..b + 1, weight: 0 }).collect();
        if !misplaced.is_empty() {
            compiler.add(Work::Copy, NO_PEER, 0, &misplaced, false);
        }
        let mut peers: Vec<_> = ordinals.into_keys().map(|(peer, _)| peer).collect();
        peers.sort_unstable();
        peers.dedup();
        Self { peers, uses: compiler.summarise_uses(), ..compiler.plan }
    }

    /// The blocks of a step, in the order in which its message carries them.
    #[inline]
    pub fn parts(&self, step: u32) -> &[StepPart] {
        &self.parts[self.steps[step as usize].parts.clone()]
    }

    /// The steps that wait for `step`.
    #[inline]
    pub fn followers(&self, step: u32) -> &[u32] {
        &self.followers[step as usize]
    }

    /// The step that takes a peer's message.
    #[inline]
    pub fn receiver(&self, peer: u32, ordinal: u32) -> Option<u32> {
        self.receives.get(&(peer, ordinal)).copied()
    }
}

const NO_PEER: u32 = u32::MAX;

impl Work {
    /// Whether the step consumes a message from its peer.
    pub fn takes_a_message(self) -> bool {
        matches!(self, Self::Receive | Self::Reduce(_))
    }
}

impl Compiler {
    fn summarise_uses(&self) -> Vec<Use> {
        let mut uses = Vec::<Use>::new();
        for side in [Side::Input, Side::Output] {
            for (block, (writer, _)) in (0..).zip(&self.uses[side as usize]) {
                let (read, written) = (self.given.contains(&(side, block)), writer.is_some());
                match uses.last_mut() {
                    Some(Use { place, read: r, written: w })
                        if (place.side, place.blocks.end, *r, *w)
                            == (side, block, read, written) =>
                    {
                        place.blocks.end += 1
                    }
                    _ if !read && !written => {}
                    _ => uses.push(Use {
                        place: BlockRange { side, blocks: block..block + 1 },
                        read,
                        written,
                    }),
                }
            }
        }
        uses
    }

    /// Adds a step. What it writes goes to the block's home, or with `to_scratch` to scratch.
    fn add(&mut self, work: Work, peer: u32, ordinal: u32, runs: &[Run], to_scratch: bool) {
        let (index, first_part) = (self.plan.steps.len() as u32, self.plan.parts.len());
        let (mut predecessors, mut block_count) = (Vec::new(), 0);
        for (run, number) in runs.iter().flat_map(|run| run.blocks.clone().map(move |b| (run, b))) {
            let (now, home, weight) = &mut self.blocks[number as usize];
            let (from, to) = match work {
                Work::Send => (*now, *now),
                Work::Receive => (*home, *home),
                _ if to_scratch => (*now, (Side::Scratch, number)),
                _ => (*now, *home),
            };
            let weights = if let Work::Reduce(_) = work { (*weight, run.weight) } else { (0, 0) };
            (*now, *weight) = (to, *weight + weights.1);

            let (writer, readers) = &mut self.uses[from.0 as usize][from.1 as usize];
            predecessors.extend(*writer);
            if writer.is_none() && work != Work::Receive {
                self.given.insert(from);
            }
            readers.push(index);
            if work != Work::Send {
                let (writer, readers) = &mut self.uses[to.0 as usize][to.1 as usize];
                predecessors.extend(writer.replace(index));
                predecessors.append(readers);
            }
            self.plan.needs_scratch |= to.0 == Side::Scratch;
            block_count += 1;

            let follows = |place: &BlockRange, (side, block): Cell| {
                (place.side, place.blocks.end) == (side, block)
            };
            match self.plan.parts[first_part..].last_mut() {
                Some(last)
                    if follows(&last.from, from)
                        && follows(&last.to, to)
                        && last.weights == weights =>
                {
                    last.from.blocks.end += 1;
                    last.to.blocks.end += 1;
                }
                _ => {
                    let place = |(side, block): Cell| BlockRange { side, blocks: block..block + 1 };
                    self.plan.parts.push(StepPart { from: place(from), to: place(to), weights });
                }
            }
        }
        predecessors.retain(|&predecessor| predecessor != index);
        predecessors.sort_unstable();
        predecessors.dedup();
        let plan = &mut self.plan;
        for &predecessor in &predecessors {
            plan.followers[predecessor as usize].push(index);
        }
        if work.takes_a_message() {
            plan.receives.insert((peer, ordinal), index);
            plan.exposed_blocks += if predecessors.is_empty() { 0 } else { block_count };
        }
        let (waits, parts) = (predecessors.len() as u32, first_part..plan.parts.len());
        plan.steps.push(Step { work, peer, ordinal, waits, parts });
        plan.followers.push(Vec::new());
    }
}
