//! A symbolic checker of compiled plans: it runs all ranks' plans on expressions, in the cells of
//! their input, output and scratch. Plans that pass
//!
//! 1. order every two steps of a rank that use one cell, unless both only read it,
//! 2. stay within the rank's buffers, and write neither the input nor an output cell that is not owed,
//! 3. finish, if messages that arrive before their step is ready are held, as the engine holds them,
//! 4. give each reduction the true weights of both operands,
//! 5. fulfil the collective's contract in the output, and
//! 6. are described truly by `uses`, `needs_scratch`, `exposed_blocks` and `peers`.
//!
//! Because of the first property, one run proves the others for every order of the steps.

use std::collections::{BTreeMap, BTreeSet};

use super::compiler::Cell;
use super::{Plan, Role, Work};
use crate::layout::{BlockRange, Side};
use crate::schedule::check::{Contract, Expression, Expressions, Fault};
use crate::schedule::{Collective, Order};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Defect {
    /// A step's `waits` is not the number of steps that list it as a follower.
    WrongWaits,
    /// Two steps, or two blocks of one step, conflict on a cell in no fixed order.
    Race,
    OutsideBuffer,
    /// A step writes the input, or an output cell whose contents are not owed.
    ForbiddenWrite,
    /// The engine cannot run the step as it is written.
    Unsupported,
    /// A send has no receive of the same length.
    Unmatched,
    Deadlock,
    /// A value is put in the cell of another block, or combined with another block's.
    WrongBlock,
    /// This field does not describe the steps.
    WrongSummary(&'static str),
    Data(Fault),
}

/// A block's number in the schedule, and the contributions that it holds.
type Value = (u32, Expression);
/// One block of a step: the cell that the step reads, the cell that it writes, and the weights.
type Move = (Option<Cell>, Option<Cell>, (u32, u32));

/// Proves that `ranks`, in order, carry out their collective. Otherwise returns a rank at fault.
pub(super) fn check(ranks: &[(Role, Plan)], members: &[u32]) -> Result<(), (u32, Defect)> {
    let (size, (role, plan)) = (members.len() as u32, &ranks[0]);
    let contract = Contract::of(role.collective, size, role.root);
    let mut states = Vec::new();
    for (role, plan) in ranks {
        let rank = Rank::new(*role, plan, size, &contract);
        let sound = rank.check_order().and_then(|()| rank.check_cells(&contract));
        sound.map_err(|defect| (role.rank, defect))?;
        states.push(rank);
    }
    let mut expressions = Expressions::new(members.len());
    // By sender, receiver and ordinal, with the ranks numbered within the world.
    let mut messages = BTreeMap::new();
    let mut progress = true;
    while std::mem::take(&mut progress) {
        for (rank, &me) in states.iter_mut().zip(members) {
            let ran = rank.run(me, &mut messages, &mut expressions);
            progress |= ran.map_err(|defect| (rank.role.rank, defect))?;
        }
    }
    if let Some(stuck) = states.iter().find(|rank| rank.waits.iter().any(Option::is_some)) {
        return Err((stuck.role.rank, Defect::Deadlock));
    }
    if let Some((sender, ..)) = messages.into_keys().next() {
        return Err((members.iter().position(|&m| m == sender).unwrap() as u32, Defect::Unmatched));
    }
    let result = |rank: u32, block| {
        let rank = &states[rank as usize];
        let value = rank.cells.get(&(Side::Output as usize, rank.last_cell(block)))?;
        // In a group of one, a result must still pass through a step, which may have to scale it.
        let is_scaled = size > 1 || !rank.plan.steps.is_empty();
        (value.0 == block && is_scaled).then_some(value.1)
    };
    let verdict = contract.verify(size, plan.blocks, &expressions, result);
    verdict.map_err(|(rank, _, fault)| (rank, Defect::Data(fault)))?;
    states.iter().try_for_each(|rank| rank.check_summary().map_err(|d| (rank.role.rank, d)))
}

struct Rank<'a> {
    role: Role,
    plan: &'a Plan,
    size: u32,
    /// By side and number, the cells that hold a value.
    cells: BTreeMap<(usize, u32), Value>,
    /// By side and number: whether the cell's first value has been read, and whether it has been written.
    used: BTreeMap<(usize, u32), (bool, bool)>,
    /// By step: how many steps it still waits for, or `None` once it has run.
    waits: Vec<Option<u32>>,
}

impl<'a> Rank<'a> {
    fn new(role: Role, plan: &'a Plan, size: u32, contract: &Contract) -> Self {
        let side = if role.in_place { Side::Output } else { Side::Input } as usize;
        let shift = if role.collective == Collective::AllToAll { role.rank } else { 0 };
        let given = (0..plan.blocks).filter(|&block| (contract.given)(role.rank, block));
        let cell = |b| ((side, (b + shift) % plan.blocks), (b, Expression::input(role.rank)));
        let waits = plan.steps.iter().map(|step| Some(step.waits)).collect();
        Self { role, plan, size, cells: given.map(cell).collect(), used: BTreeMap::new(), waits }
    }

    /// The output cell in which a block ends. The function is its own inverse.
    fn last_cell(&self, block: u32) -> u32 {
        match self.role.collective {
            Collective::AllToAll => (self.role.rank + self.size - block) % self.size,
            _ => block,
        }
    }

    fn steps(&self) -> impl Iterator<Item = (u32, &'a super::Step)> + use<'a> {
        (0..).zip(&self.plan.steps)
    }

    fn moves(&self, step: u32) -> Vec<Move> {
        let work = self.plan.steps[step as usize].work;
        let cells = |&BlockRange { side, ref blocks }| blocks.clone().map(move |b| (side, b));
        let moves = self.plan.parts(step).iter().flat_map(|part| {
            cells(&part.from).zip(cells(&part.to)).map(move |(from, to)| {
                let reads = !matches!(work, Work::Receive | Work::Input);
                let writes = !matches!(work, Work::Send | Work::Publish | Work::Input);
                (reads.then_some(from), writes.then_some(to), part.weights)
            })
        });
        moves.collect()
    }

    fn check_order(&self) -> Result<(), Defect> {
        let count = self.plan.steps.len();
        let (mut waits, mut before) = (vec![0; count], vec![vec![false; count]; count]);
        let mut accesses = BTreeMap::<_, Vec<(usize, bool)>>::new();
        for (index, step) in self.steps() {
            let me = index as usize;
            require(waits[me] == step.waits, Defect::WrongWaits)?;
            for (from, to, _) in self.moves(index) {
                let read = from.filter(|_| from != to).map(|cell| (cell, false));
                for ((side, cell), writes) in read.into_iter().chain(to.map(|cell| (cell, true))) {
                    let earlier = accesses.entry((side as usize, cell)).or_default();
                    let is_safe =
                        |&(other, wrote): &(usize, bool)| !(wrote || writes) || before[me][other];
                    require(earlier.iter().all(is_safe), Defect::Race)?;
                    earlier.push((me, writes));
                }
            }
            // The compiler lists a step after all that it waits for, so one pass finds every path.
            before[me][me] = true;
            let mine = std::mem::take(&mut before[me]);
            for &follower in self.plan.followers(index) {
                require(follower > index, Defect::WrongWaits)?;
                waits[follower as usize] += 1;
                before[follower as usize].iter_mut().zip(&mine).for_each(|(all, new)| *all |= new);
            }
        }
        Ok(())
    }

    fn check_cells(&self, contract: &Contract) -> Result<(), Defect> {
        for (index, step) in self.steps() {
            let receiver = self.plan.receiver(step.peer, step.ordinal);
            require(!step.work.takes_a_message() || receiver == Some(index), Defect::Unmatched)?;
            require(self.has_sound_lanes(step), Defect::Unsupported)?;
            for super::StepPart { from, to, .. } in self.plan.parts(index) {
                // The engine takes two places on one side to be the same place, and changes the width
                // of elements only in a copy to or from scratch.
                let in_scratch = [from, to].iter().filter(|one| one.side == Side::Scratch).count();
                let is_local = matches!(step.work, Work::Copy | Work::Reduce(_) | Work::FanIn);
                let runs = (from == to || (is_local && from.side != to.side))
                    && from.blocks.len() == to.blocks.len()
                    && (!self.role.widened
                        || in_scratch == 2 - usize::from(step.work == Work::Copy));
                require(runs, Defect::Unsupported)?;
            }
            for (from, to, _) in self.moves(index) {
                let is_owed =
                    |cell| (contract.owed)(self.role.rank, self.last_cell(cell)).is_some();
                let may_write = |(side, cell)| match side {
                    Side::Output => is_owed(cell),
                    side => side == Side::Scratch,
                };
                let exists = |(side, cell): Cell| match side {
                    Side::Scratch => cell < self.plan.blocks,
                    side => self.plan.held[side as usize].contains(&cell),
                };
                require(from.into_iter().chain(to).all(exists), Defect::OutsideBuffer)?;
                require(to.is_none_or(may_write), Defect::ForbiddenWrite)?;
            }
        }
        Ok(())
    }

    /// A stage is one publication, whose members get the same blocks if they have the same lane. The inputs of a
    /// fan-in all have lanes and the same blocks, or have no lanes.
    fn has_sound_lanes(&self, step: &super::Step) -> bool {
        let member = |index: u32| {
            let blocks = self.plan.parts(index).iter().flat_map(|part| part.to.blocks.clone());
            (self.plan.steps[index as usize].lane, Vec::from_iter(blocks))
        };
        let members = Vec::from_iter(step.members.clone().map(member));
        let stage = |step: &super::Step| step.lane.map(|lane| (lane.stage, lane.count));
        let is_alike = members.iter().all(|(lane, blocks)| match step.work {
            Work::Publish => members.iter().all(|other| other.0 != *lane || other.1 == *blocks),
            _ => lane.is_none() || *blocks == members[0].1,
        });
        let rivals = self
            .steps()
            .filter(|(_, other)| other.work == Work::Publish && stage(other) == stage(step));
        is_alike
            && step
                .members
                .clone()
                .all(|index| stage(&self.plan.steps[index as usize]) == stage(step))
            && step
                .lane
                .is_none_or(|lane| lane.index < lane.count && !matches!(step.work, Work::Reduce(_)))
            && (step.work != Work::Publish || rivals.count() == 1)
    }

    /// Runs a fan-in, and returns false if some of its messages have not come.
    fn fan_in(
        &mut self,
        index: u32,
        me: u32,
        messages: &BTreeMap<(u32, u32, u32), Vec<Value>>,
        expressions: &mut Expressions,
    ) -> Result<bool, Defect> {
        let plan = self.plan;
        let inputs =
            plan.steps[index as usize].members.clone().map(|member| &plan.steps[member as usize]);
        let inputs = inputs.map(|input| {
            messages.get(&(input.peer, me, input.ordinal)).map(|values| values.iter())
        });
        let Some(mut inputs) = inputs.collect::<Option<Vec<_>>>() else { return Ok(false) };
        for part in plan.parts(index) {
            for (from, to) in part.from.blocks.clone().zip(part.to.blocks.clone()) {
                let (mine, mut total) = (self.read((part.from.side, from))?, None);
                for operand in plan.operands(part) {
                    let next = operand
                        .member
                        .map_or(Some(mine), |member| inputs[member as usize].next().copied());
                    let next = next.ok_or(Defect::Unmatched)?;
                    let (stated, actual) = (operand.weight, expressions.weight(next.1));
                    require(stated == actual, Defect::Data(Fault::WrongWeight { stated, actual }))?;
                    require(next.0 == mine.0, Defect::WrongBlock)?;
                    total =
                        Some(total.map_or(next.1, |left| {
                            expressions.reduce(Order::MineFirst, left, next.1)
                        }));
                }
                self.write((part.to.side, to), (mine.0, total.ok_or(Defect::Unsupported)?))?;
            }
        }
        Ok(true)
    }

    /// Runs the steps that are ready, and returns whether there were any.
    fn run(
        &mut self,
        me: u32,
        messages: &mut BTreeMap<(u32, u32, u32), Vec<Value>>,
        expressions: &mut Expressions,
    ) -> Result<bool, Defect> {
        let mut progress = false;
        for (index, step) in self.steps() {
            if self.waits[index as usize] != Some(0) {
                continue;
            }
            let (mut moves, mut message) = (self.moves(index), Vec::new());
            if step.work.takes_a_message() {
                let Some(sent) = messages.remove(&(step.peer, me, step.ordinal)) else { continue };
                require(sent.len() == moves.len(), Defect::Unmatched)?;
                message = sent;
            }
            if step.work == Work::FanIn && !self.fan_in(index, me, messages, expressions)? {
                continue;
            } else if matches!(step.work, Work::FanIn | Work::Input) {
                moves.clear();
            }
            for (at, (from, to, weights)) in moves.into_iter().enumerate() {
                let value = match (step.work, from.map(|cell| self.read(cell)).transpose()?) {
                    (Work::Reduce(order), Some(mine)) => {
                        reduce(expressions, order, mine, message[at], weights)?
                    }
                    (_, mine) => mine.unwrap_or_else(|| message[at]),
                };
                match to {
                    Some(cell) => self.write(cell, value)?,
                    None => message.push(value),
                }
            }
            if step.work == Work::Send {
                let earlier = messages.insert((me, step.peer, step.ordinal), message);
                require(earlier.is_none(), Defect::Unmatched)?;
            }
            (self.waits[index as usize], progress) = (None, true);
            for &follower in self.plan.followers(index) {
                self.waits[follower as usize].iter_mut().for_each(|waits| *waits -= 1);
            }
        }
        Ok(progress)
    }

    fn read(&mut self, (side, cell): Cell) -> Result<Value, Defect> {
        let (read, written) = self.used.entry((side as usize, cell)).or_default();
        *read |= !*written;
        self.cells.get(&(side as usize, cell)).copied().ok_or(Defect::Data(Fault::NotHeld))
    }

    /// Blocks may differ in length, so a value may only go to a cell of its own block.
    fn write(&mut self, (side, cell): Cell, value: Value) -> Result<(), Defect> {
        self.used.entry((side as usize, cell)).or_default().1 = true;
        self.cells.insert((side as usize, cell), value);
        let block = if side == Side::Output { self.last_cell(cell) } else { cell };
        require(value.0 == block, Defect::WrongBlock)
    }

    fn check_summary(&self) -> Result<(), Defect> {
        let (mut stated, mut actual) = (Vec::new(), self.used.clone());
        let scratch = actual.split_off(&(Side::Scratch as usize, 0));
        for one in &self.plan.uses {
            let cell = |cell| ((one.place.side as usize, cell), (one.read, one.written));
            stated.extend(one.place.blocks.clone().map(cell));
        }
        let remote = self.steps().filter(|(_, step)| {
            step.lane.is_none() && (step.work == Work::Send || step.work.takes_a_message())
        });
        let peers = BTreeSet::from_iter(remote.map(|(_, step)| step.peer));
        let late = self.steps().filter(|(_, step)| step.work.takes_a_message() && step.waits > 0);
        let exposed: usize = late.map(|(index, _)| self.moves(index).len()).sum();
        [
            ("uses", stated.into_iter().eq(actual)),
            ("needs_scratch", self.plan.needs_scratch != scratch.is_empty()),
            ("exposed_blocks", self.plan.exposed_blocks == exposed),
            ("peers", self.plan.peers.iter().eq(&peers)),
        ]
        .into_iter()
        .try_for_each(|(field, is_right)| require(is_right, Defect::WrongSummary(field)))
    }
}

fn reduce(
    expressions: &mut Expressions,
    order: Order,
    (block, mine): Value,
    (their_block, theirs): Value,
    weights: (u32, u32),
) -> Result<Value, Defect> {
    require(block == their_block, Defect::WrongBlock)?;
    for (stated, operand) in [(weights.0, mine), (weights.1, theirs)] {
        let actual = expressions.weight(operand);
        require(stated == actual, Defect::Data(Fault::WrongWeight { stated, actual }))?;
    }
    Ok((block, expressions.reduce(order, mine, theirs)))
}

fn require(holds: bool, defect: Defect) -> Result<(), Defect> {
    if holds { Ok(()) } else { Err(defect) }
}
