//! Runs schedules round by round, with no buffering: a message moves only while both of its ends
//! are in the current rounds of their ranks.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::expression::{Expression, Expressions};
use super::{Fault, Violation, blocks, first_block};
use crate::schedule::{Action, Order, Schedule, Step};

pub struct Machine<'a> {
    ranks: Vec<Rank<'a>>,
    expressions: Expressions,
    /// By (sender, receiver), the steps that wait for their other end: all sends, or all receives.
    waiting: FxHashMap<(u32, u32), VecDeque<Posted<'a>>>,
    /// Ranks all of whose posted steps have met their other ends.
    ready: VecDeque<u32>,
}

struct Rank<'a> {
    schedule: &'a Schedule,
    /// By block. It changes only between rounds, so sends carry what it held before theirs.
    held: Vec<Option<Expression>>,
    round: usize,
    /// How many steps of this round still wait.
    unmet: usize,
    /// By step of this round, what has arrived for it.
    arrived: Vec<Vec<Expression>>,
}

#[derive(Clone, Copy)]
struct Posted<'a> {
    rank: u32,
    index: usize,
    step: Step<'a>,
}

impl<'a> Machine<'a> {
    /// The schedules' peers and blocks must be in range.
    pub fn new(schedules: &'a [Schedule], given: impl Fn(u32, u32) -> bool) -> Self {
        let ranks = (0..).zip(schedules).map(|(rank, schedule)| {
            let input = |block| given(rank, block).then(|| Expression::input(rank));
            let held = (0..schedule.blocks()).map(input).collect();
            Rank { schedule, held, round: 0, unmet: 0, arrived: Vec::new() }
        });
        Self {
            ranks: ranks.collect(),
            expressions: Expressions::new(schedules.len()),
            waiting: FxHashMap::default(),
            ready: VecDeque::new(),
        }
    }

    pub fn run(&mut self) -> Result<(), Violation> {
        for rank in 0..self.ranks.len() as u32 {
            self.post_round(rank)?;
        }
        while let Some(rank) = self.ready.pop_front() {
            self.end_round(rank)?;
            self.post_round(rank)?;
        }
        let stuck = self.waiting.values().flatten().min_by_key(|end| (end.rank, end.index));
        stuck.map_or(Ok(()), |&Posted { rank, step, .. }| {
            Err(self.violation(rank, first_block(step), Fault::Deadlock { peer: step.peer }))
        })
    }

    pub fn held(&self, rank: u32, block: u32) -> Option<Expression> {
        self.ranks[rank as usize].held[block as usize]
    }

    pub fn expressions(&self) -> &Expressions {
        &self.expressions
    }

    fn post_round(&mut self, rank: u32) -> Result<(), Violation> {
        let state = &mut self.ranks[rank as usize];
        if state.round == state.schedule.rounds() {
            return Ok(());
        }
        let steps = state.schedule.round(state.round);
        state.unmet = steps.clone().count();
        state.arrived.resize(state.unmet, Vec::new());
        for (index, step) in steps.enumerate() {
            let posted = Posted { rank, index, step };
            let sends = step.action == Action::Send;
            let pair = if sends { (rank, step.peer) } else { (step.peer, rank) };
            let queue = self.waiting.entry(pair).or_default();
            match queue.front().copied().filter(|other| other.rank != rank) {
                None => queue.push_back(posted),
                Some(other) => {
                    queue.pop_front();
                    let (send, receive) = if sends { (posted, other) } else { (other, posted) };
                    self.deliver(send, receive)?;
                }
            }
        }
        Ok(())
    }

    fn deliver(&mut self, send: Posted<'a>, receive: Posted<'a>) -> Result<(), Violation> {
        if send.step.lane != receive.step.lane {
            return Err(self.violation(
                receive.rank,
                first_block(receive.step),
                Fault::WrongLane { peer: send.rank },
            ));
        }
        let (mut sent, mut expected) = (blocks(send.step), blocks(receive.step));
        loop {
            let block = match (sent.next(), expected.next()) {
                (None, None) => break,
                (Some(sent), Some(expected)) if sent == expected => sent,
                (sent, expected @ Some(block)) | (sent @ Some(block), expected @ None) => {
                    let fault = Fault::MismatchedBlocks { peer: send.rank, sent, expected };
                    return Err(self.violation(receive.rank, block, fault));
                }
            };
            let value = self.require(send.rank, block)?;
            self.ranks[receive.rank as usize].arrived[receive.index].push(value);
        }
        for rank in [send.rank, receive.rank] {
            let unmet = &mut self.ranks[rank as usize].unmet;
            *unmet -= 1;
            if *unmet == 0 {
                self.ready.push_back(rank);
            }
        }
        Ok(())
    }

    fn end_round(&mut self, rank: u32) -> Result<(), Violation> {
        let state = &mut self.ranks[rank as usize];
        let arrived = std::mem::take(&mut state.arrived);
        let (inputs, others): (Vec<_>, Vec<_>) = state
            .schedule
            .round(state.round)
            .zip(arrived)
            .partition(|(step, _)| step.action == Action::FanIn);
        self.fan_in(rank, inputs)?;
        for (step, message) in others {
            let weighed = step
                .runs
                .iter()
                .flat_map(|run| run.blocks.clone().map(|block| (block, run.weight)));
            for ((block, weight), theirs) in weighed.zip(message) {
                let value = match step.action {
                    Action::Reduce(order) => self.reduce(rank, block, order, theirs, weight)?,
                    Action::Receive => theirs,
                    Action::Send | Action::FanIn => unreachable!("nothing is left for it"),
                };
                self.ranks[rank as usize].held[block as usize] = Some(value);
            }
        }
        self.ranks[rank as usize].round += 1;
        Ok(())
    }

    fn fan_in(
        &mut self,
        rank: u32,
        inputs: Vec<(Step<'_>, Vec<Expression>)>,
    ) -> Result<(), Violation> {
        let mut operands = BTreeMap::<u32, BTreeMap<u32, Expression>>::new();
        for (step, message) in inputs {
            let weights = step.runs.iter().flat_map(|run| run.blocks.clone().map(|_| run.weight));
            for ((block, stated), theirs) in blocks(step).zip(weights).zip(message) {
                let actual = self.expressions.weight(theirs);
                if stated != actual {
                    return Err(self.violation(rank, block, Fault::WrongWeight { stated, actual }));
                }
                operands
                    .entry(block)
                    .or_default()
                    .extend([(step.peer, theirs), (rank, self.require(rank, block)?)]);
            }
        }
        for (block, operands) in operands {
            let combine = |left, right| self.expressions.reduce(Order::MineFirst, left, right);
            self.ranks[rank as usize].held[block as usize] = operands.into_values().reduce(combine);
        }
        Ok(())
    }

    fn reduce(
        &mut self,
        rank: u32,
        block: u32,
        order: Order,
        theirs: Expression,
        stated: u32,
    ) -> Result<Expression, Violation> {
        let mine = self.require(rank, block)?;
        let actual = self.expressions.weight(theirs);
        if stated != actual {
            return Err(self.violation(rank, block, Fault::WrongWeight { stated, actual }));
        }
        Ok(self.expressions.reduce(order, mine, theirs))
    }

    fn require(&self, rank: u32, block: u32) -> Result<Expression, Violation> {
        self.held(rank, block).ok_or_else(|| self.violation(rank, block, Fault::NotHeld))
    }

    fn violation(&self, rank: u32, block: u32, fault: Fault) -> Violation {
        Violation { rank, round: self.ranks[rank as usize].round, block, fault }
    }
}
