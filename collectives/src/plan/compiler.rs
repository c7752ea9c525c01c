//! Compiling a schedule: where each block lies at each step, and which steps must wait for which.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::one_wait::OneWait;
use super::{FanInOperand, Plan, Role, Step, StepPart, Work};
use crate::extent::Use;
use crate::layout::{BlockRange, Side};
use crate::schedule::{self, Action, Collective, Run, Schedule};

const NO_PEER: u32 = u32::MAX;

/// The memory for one block on one side.
pub(super) type Cell = (Side, u32);

struct Compiler<'a> {
    plan: Plan,
    /// Each group rank's number in the world.
    members: &'a [u32],
    /// By peer and direction, how many messages there have been.
    ordinals: FxHashMap<(u32, bool), u32>,
    /// By block: where its value lies, where it must end, and its weight.
    blocks: Vec<(Cell, Cell, u32)>,
    /// By side and block: the last step to write there, and the steps that have read since.
    uses: [Vec<(Option<u32>, Vec<u32>)>; 3],
    /// The cells that are read before they are written.
    given: FxHashSet<Cell>,
}

/// One block of a step.
struct Block {
    number: u32,
    /// How many ranks' contributions arrive for it.
    weight: u32,
    /// For a fan-in, its operands. The weight of this rank's own is not filled in.
    operands: Vec<FanInOperand>,
}

impl Block {
    fn moved(number: u32) -> Self {
        Self { number, weight: 0, operands: Vec::new() }
    }

    fn all_of(runs: &[Run]) -> impl Iterator<Item = Self> {
        runs.iter().flat_map(|run| {
            run.blocks.clone().map(|number| Self { weight: run.weight, ..Self::moved(number) })
        })
    }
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
            members,
            ordinals: FxHashMap::default(),
            blocks: blocks.collect(),
            uses: std::array::from_fn(|_| vec![Default::default(); count as usize]),
            given: FxHashSet::default(),
        };
        if rotated && in_place && schedule.rounds() > 1 {
            // One round's arrivals would overwrite blocks that a later round has yet to send.
            compiler.add(Work::Copy, (1..count).map(Block::moved), true);
        }
        if widened {
            compiler.add(Work::Copy, (0..count).map(Block::moved), true);
        }
        (0..schedule.rounds()).for_each(|round| compiler.add_round(schedule.round(round), rank));
        kept.clone().for_each(|block| compiler.blocks[block as usize].1.0 = Side::Output);
        // In a group of one even a block that stays where it is has a step, which may have to scale it.
        let misplaced = |&block: &u32| {
            let (now, home, _) = compiler.blocks[block as usize];
            now != home || members.len() == 1
        };
        let misplaced = Vec::from_iter(kept.filter(misplaced).map(Block::moved));
        if !misplaced.is_empty() {
            compiler.add(Work::Copy, misplaced, false);
        }
        compiler.finish()
    }
}

impl Compiler<'_> {
    fn add_round<'a>(&mut self, steps: impl Iterator<Item = schedule::Step<'a>>, rank: u32) {
        let (sends, receives): (Vec<_>, Vec<_>) =
            steps.partition(|step| step.action == Action::Send);
        let (published, sends): (Vec<_>, Vec<_>) =
            sends.into_iter().partition(|step| step.lane.is_some());
        let (inputs, receives): (Vec<_>, Vec<_>) =
            receives.into_iter().partition(|step| step.action == Action::FanIn);
        sends.iter().for_each(|step| self.add_message(Work::Send, step, None));
        self.add_publication(published);
        self.add_fan_in(inputs, rank);
        for step in &receives {
            let work = if let Action::Reduce(order) = step.action {
                Work::Reduce(order)
            } else {
                Work::Receive
            };
            self.add_message(work, step, None);
        }
    }

    fn add_publication(&mut self, sends: Vec<schedule::Step<'_>>) {
        if !sends.is_empty() {
            let blocks = sends
                .iter()
                .flat_map(|step| Block::all_of(step.runs))
                .map(|block| (block.number, block));
            let leader = self.add(Work::Publish, BTreeMap::from_iter(blocks).into_values(), false);
            sends.iter().for_each(|step| self.add_message(Work::Send, step, Some(leader)));
        }
    }

    fn add_fan_in(&mut self, mut inputs: Vec<schedule::Step<'_>>, rank: u32) {
        inputs.sort_by_key(|step| step.peer);
        let mut blocks = BTreeMap::new();
        for (member, step) in (0..).zip(&inputs) {
            for Block { number, weight, .. } in Block::all_of(step.runs) {
                let own = FanInOperand { member: None, weight: 0 };
                let block = blocks.entry(number).or_insert_with(|| Block {
                    number,
                    weight: 0,
                    operands: vec![own],
                });
                block.weight += weight;
                let at = block.operands.len() - usize::from(step.peer < rank);
                block.operands.insert(at, FanInOperand { member: Some(member), weight });
            }
        }
        if !inputs.is_empty() {
            let leader = self.add(Work::FanIn, blocks.into_values(), false);
            inputs.iter().for_each(|step| self.add_message(Work::Input, step, Some(leader)));
        }
    }

    fn add_message(&mut self, work: Work, step: &schedule::Step<'_>, leader: Option<u32>) {
        let (peer, index) =
            (self.members[step.peer as usize], self.add(work, Block::all_of(step.runs), false));
        let next = self.ordinals.entry((peer, work == Work::Send)).or_default();
        let (ordinal, plan) = (std::mem::replace(next, *next + 1), &mut self.plan);
        let added = &mut plan.steps[index as usize];
        (added.peer, added.ordinal, added.lane) = (peer, ordinal, step.lane);
        if let Some(leader) = leader {
            added.leader = leader;
            if plan.followers[leader as usize].last() != Some(&index) {
                added.waits += 1;
                plan.followers[leader as usize].push(index);
            }
            let first = leader + 1;
            plan.steps[leader as usize].members = first..index + 1;
            plan.steps[leader as usize].lane = plan.steps[first as usize].lane;
        }
        if work.takes_a_message() {
            plan.receives.insert((peer, ordinal), index);
            let blocks = step.runs.iter().map(|run| run.blocks.len()).sum();
            plan.exposed_blocks += if plan.steps[index as usize].waits == 0 { 0 } else { blocks };
        }
    }

    fn finish(self) -> Plan {
        let steps = &self.plan.steps;
        let linked = steps.iter().filter(|step| step.peer != NO_PEER && step.lane.is_none());
        let mut peers = Vec::from_iter(linked.map(|step| step.peer));
        peers.sort_unstable();
        peers.dedup();
        let stages = steps
            .iter()
            .filter_map(|step| step.lane)
            .fold(0_u32, |all, lane| all | 1 << lane.stage);
        let plan =
            Plan { peers, stages: stages.count_ones(), uses: self.summarise_uses(), ..self.plan };
        Plan { one_wait: OneWait::of(&plan), ..plan }
    }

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

    /// Adds a step with no peer, and returns its number. What it writes goes to the block's home, or with `to_scratch`
    /// to scratch.
    fn add(
        &mut self,
        work: Work,
        blocks: impl IntoIterator<Item = Block>,
        to_scratch: bool,
    ) -> u32 {
        let (index, first_part) = (self.plan.steps.len() as u32, self.plan.parts.len());
        let mut predecessors = Vec::new();
        for Block { number, weight: arriving, mut operands } in blocks {
            let (now, home, weight) = &mut self.blocks[number as usize];
            let (from, to) = match work {
                Work::Send | Work::Publish | Work::Input => (*now, *now),
                Work::Receive => (*home, *home),
                _ if to_scratch => (*now, (Side::Scratch, number)),
                _ => (*now, *home),
            };
            operands
                .iter_mut()
                .filter(|operand| operand.member.is_none())
                .for_each(|own| own.weight = *weight);
            let weights =
                if let Work::Reduce(_) | Work::FanIn = work { (*weight, arriving) } else { (0, 0) };
            (*now, *weight) = (to, *weight + weights.1);
            // An input's blocks give only the length of its message.
            if work != Work::Input {
                self.note_use(index, work, (from, to), &mut predecessors);
            }
            self.add_part(first_part, (from, to), weights, &operands);
        }
        predecessors.retain(|&predecessor| predecessor != index);
        predecessors.sort_unstable();
        predecessors.dedup();
        let plan = &mut self.plan;
        predecessors
            .iter()
            .for_each(|&predecessor| plan.followers[predecessor as usize].push(index));
        let (waits, parts) = (predecessors.len() as u32, first_part..plan.parts.len());
        plan.steps.push(Step {
            work,
            peer: NO_PEER,
            ordinal: 0,
            waits,
            lane: None,
            leader: index,
            members: 0..0,
            parts,
        });
        plan.followers.push(Vec::new());
        index
    }

    /// Notes that a step uses two cells, and lists the steps that it must therefore follow.
    fn note_use(
        &mut self,
        index: u32,
        work: Work,
        (from, to): (Cell, Cell),
        predecessors: &mut Vec<u32>,
    ) {
        let (writer, readers) = &mut self.uses[from.0 as usize][from.1 as usize];
        predecessors.extend(*writer);
        if writer.is_none() && work != Work::Receive {
            self.given.insert(from);
        }
        readers.push(index);
        if !matches!(work, Work::Send | Work::Publish) {
            let (writer, readers) = &mut self.uses[to.0 as usize][to.1 as usize];
            predecessors.extend(writer.replace(index));
            predecessors.append(readers);
        }
        self.plan.needs_scratch |= to.0 == Side::Scratch;
    }

    /// Adds a block to the step whose parts begin at `first_part`.
    fn add_part(
        &mut self,
        first_part: usize,
        (from, to): (Cell, Cell),
        weights: (u32, u32),
        operands: &[FanInOperand],
    ) {
        let Plan { parts, operands: all, .. } = &mut self.plan;
        let follows = |place: &BlockRange, (side, block): Cell| {
            (place.side, place.blocks.end) == (side, block)
        };
        match parts[first_part..].last_mut() {
            Some(last)
                if follows(&last.from, from)
                    && follows(&last.to, to)
                    && last.weights == weights
                    && all[last.operands.clone()] == *operands =>
            {
                last.from.blocks.end += 1;
                last.to.blocks.end += 1;
            }
            _ => {
                let place = |(side, block): Cell| BlockRange { side, blocks: block..block + 1 };
                let first = all.len();
                all.extend(operands);
                parts.push(StepPart {
                    from: place(from),
                    to: place(to),
                    weights,
                    operands: first..all.len(),
                });
            }
        }
    }
}
