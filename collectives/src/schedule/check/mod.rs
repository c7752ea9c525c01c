//! A symbolic checker: it runs all ranks' schedules on expressions instead of numbers.
//!
//! Schedules that pass
//!
//! 1. finish with no buffering at all,
//! 2. pair every send with a receive of the same blocks,
//! 3. never send or reduce a block that the rank does not have,
//! 4. give each reduction its true weight, and
//! 5. end with each due contribution exactly once, by the same expression on every rank.
//!
//! One run proves this for every timing, since no step depends on which message comes first.

mod expression;
mod machine;
mod tests;

use std::fmt;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Action, Collective, Schedule, Step};
pub use expression::{Expression, Expressions};
use machine::Machine;

/// What a collective is given and what it owes, block by block.
///
/// A block keeps its number as it travels, so a rank's input to it is named by the rank alone.
pub struct Contract {
    /// Whether (rank, block) holds that rank's input at the start.
    pub given: ByRankAndBlock<bool>,
    /// The ranks whose inputs (rank, block) must combine at the end, if its contents matter.
    pub owed: ByRankAndBlock<Option<Range<u32>>>,
}

type ByRankAndBlock<T> = Box<dyn Fn(u32, u32) -> T>;

impl Contract {
    pub fn new(
        given: impl Fn(u32, u32) -> bool + 'static,
        owed: impl Fn(u32, u32) -> Option<Range<u32>> + 'static,
    ) -> Self {
        Self { given: Box::new(given), owed: Box::new(owed) }
    }

    pub fn of(collective: Collective, size: u32, root: u32) -> Self {
        match collective {
            // A rank that has everyone's contribution knows that everyone has entered.
            Collective::AllReduce | Collective::Barrier => {
                Self::new(|_, _| true, move |_, _| Some(0..size))
            }
            Collective::Broadcast => {
                Self::new(move |rank, _| rank == root, move |_, _| Some(root..root + 1))
            }
            Collective::Reduce => {
                Self::new(|_, _| true, move |rank, _| (rank == root).then_some(0..size))
            }
            Collective::AllGather => {
                Self::new(|rank, block| rank == block, |_, block| Some(block..block + 1))
            }
            Collective::ReduceScatter => {
                Self::new(|_, _| true, move |rank, block| (rank == block).then_some(0..size))
            }
            Collective::Gather => Self::new(
                |rank, block| rank == block,
                move |rank, block| (rank == root).then_some(block..block + 1),
            ),
            Collective::Scatter => Self::new(
                move |rank, _| rank == root,
                move |rank, block| (rank == block).then_some(root..root + 1),
            ),
            Collective::AllToAll => Self::new(
                |_, _| true,
                move |rank, distance| {
                    let sender = (rank + size - distance) % size;
                    Some(sender..sender + 1)
                },
            ),
        }
    }

    /// Checks the `result` of each rank and block, and returns the first that is wrong.
    pub fn verify(
        &self,
        size: u32,
        blocks: u32,
        expressions: &Expressions,
        result: impl Fn(u32, u32) -> Option<Expression>,
    ) -> Result<(), (u32, u32, Fault)> {
        // For each block, the ranks whose results were audited in full; the others must equal them.
        let mut audited = vec![Vec::new(); blocks as usize];
        for rank in 0..size {
            for (block, audited) in (0..).zip(&mut audited) {
                let Some(owed) = (self.owed)(rank, block) else { continue };
                let fail = |fault| (rank, block, fault);
                let result = result(rank, block).ok_or_else(|| fail(Fault::NotHeld))?;
                let model = audited.iter().find(|(_, _, theirs)| *theirs == owed);
                if model.is_some_and(|&(_, theirs, _)| theirs == result) {
                    continue;
                }
                expressions.audit(result, owed.clone()).map_err(fail)?;
                if let Some(&(from, ..)) = model {
                    return Err(fail(Fault::DifferentExpression { from }));
                }
                audited.push((rank, result, owed));
            }
        }
        Ok(())
    }
}

/// The first thing found wrong.
#[derive(Debug, PartialEq, Eq)]
pub struct Violation {
    pub rank: u32,
    /// For a wrong result, the last round that wrote the block, or else the number of rounds.
    pub round: usize,
    /// The block at fault, or the first of the step at fault.
    pub block: u32,
    pub fault: Fault,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Fault {
    /// The rank has no blocks, or not as many as rank 0.
    BlockCount {
        blocks: u32,
    },
    BlockOutOfRange,
    PeerOutOfRange {
        peer: u32,
    },
    TalksToItself,
    EmptyMessage {
        peer: u32,
    },
    /// The peer has no step for this one to meet.
    Unmatched {
        peer: u32,
    },
    /// Every unfinished rank is waiting, and this one for `peer`.
    Deadlock {
        peer: u32,
    },
    /// This receive and its send differ here. `None` is the end of a message.
    MismatchedBlocks {
        peer: u32,
        sent: Option<u32>,
        expected: Option<u32>,
    },
    /// This receive and its send differ in their lanes.
    WrongLane {
        peer: u32,
    },
    /// The block is sent, reduced or owed, but the rank does not have it.
    NotHeld,
    WrongWeight {
        stated: u32,
        actual: u32,
    },
    LostContribution {
        of: u32,
    },
    DoubledContribution {
        of: u32,
    },
    StrayContribution {
        of: u32,
    },
    /// The contributions are right, but grouped or ordered otherwise than on rank `from`.
    DifferentExpression {
        from: u32,
    },
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, round, block, fault } = self;
        write!(f, "rank {rank}, round {round}, block {block}: {fault:?}")
    }
}

/// Proves that `schedules`, one for each rank in order, fulfil `contract`.
pub fn check(schedules: &[Schedule], contract: &Contract) -> Result<(), Violation> {
    check_ranges(schedules)?;
    check_pairing(schedules)?;
    let mut machine = Machine::new(schedules, &contract.given);
    machine.run()?;
    let (size, blocks) = (schedules.len() as u32, schedules[0].blocks());
    let verdict = contract.verify(size, blocks, machine.expressions(), |r, b| machine.held(r, b));
    verdict.map_err(|(rank, block, fault)| Violation {
        rank,
        round: last_write(&schedules[rank as usize], block),
        block,
        fault,
    })
}

fn check_ranges(schedules: &[Schedule]) -> Result<(), Violation> {
    for (rank, schedule) in (0..).zip(schedules) {
        let blocks = schedule.blocks();
        if blocks == 0 || blocks != schedules[0].blocks() {
            let block = blocks.min(schedules[0].blocks());
            return Err(Violation { rank, round: 0, block, fault: Fault::BlockCount { blocks } });
        }
        for (round, step) in steps(schedule) {
            let peer = step.peer;
            let fail = |block, fault| Err(Violation { rank, round, block, fault });
            if let Some(run) = step.runs.iter().find(|run| run.blocks.end > blocks) {
                return fail(run.blocks.start.max(blocks), Fault::BlockOutOfRange);
            } else if peer as usize >= schedules.len() {
                return fail(first_block(step), Fault::PeerOutOfRange { peer });
            } else if peer == rank {
                return fail(first_block(step), Fault::TalksToItself);
            } else if step.runs.is_empty() {
                return fail(0, Fault::EmptyMessage { peer });
            }
        }
    }
    Ok(())
}

/// Counts ahead of the run, in which a step without a partner would pass for a deadlock.
fn check_pairing(schedules: &[Schedule]) -> Result<(), Violation> {
    let all_steps = || {
        (0..).zip(schedules).flat_map(|(rank, schedule)| {
            steps(schedule).map(move |(round, step)| (rank, round, step))
        })
    };
    let mut offers = FxHashMap::<_, u32>::default();
    for (rank, _, step) in all_steps() {
        *offers.entry((rank, step.peer, step.action == Action::Send)).or_default() += 1;
    }
    for (rank, round, step) in all_steps() {
        let left = offers.entry((step.peer, rank, step.action != Action::Send)).or_default();
        *left = left.checked_sub(1).ok_or_else(|| {
            let fault = Fault::Unmatched { peer: step.peer };
            Violation { rank, round, block: first_block(step), fault }
        })?;
    }
    Ok(())
}

fn last_write(schedule: &Schedule, block: u32) -> usize {
    steps(schedule)
        .filter(|&(_, step)| step.action != Action::Send && blocks(step).any(|at| at == block))
        .last()
        .map_or(schedule.rounds(), |(round, _)| round)
}

/// Every step, with its round.
pub fn steps(schedule: &Schedule) -> impl Iterator<Item = (usize, Step<'_>)> {
    (0..schedule.rounds()).flat_map(|round| schedule.round(round).map(move |step| (round, step)))
}

/// The blocks of a message, in order.
pub fn blocks(step: Step<'_>) -> impl Iterator<Item = u32> {
    step.runs.iter().flat_map(|run| run.blocks.clone())
}

fn first_block(step: Step<'_>) -> u32 {
    blocks(step).next().unwrap_or(0)
}
