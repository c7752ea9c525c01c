//! Algorithms as data.
//!
//! A schedule is one rank's part in a collective, as rounds of steps over numbered blocks. It
//! knows nothing of sizes: the engine cuts a buffer into windows, cuts each window into
//! the schedule's number of blocks, and runs the same schedule over every window.
//!
//! What a schedule means:
//!
//! - A round's steps are posted together, and the round ends when all of them have. Its sends
//!   carry what the blocks held before the round. Its fan-in then takes effect, and then its other receives in the
//!   order listed.
//! - The k-th send from one rank to another meets the k-th receive there from that rank.
//! - A message is the blocks of its runs, one after the other. Both ends list the same blocks in
//!   the same order, though they may cut them into runs differently.
//! - A step with a [`Lane`] goes through the host's shared memory, where the sender publishes all of a round's such
//!   messages at once.
//!
//! The engine starts a step as soon as the earlier steps that touch its blocks are done. That gives
//! the same result as going round by round, and can only remove waits.

mod bruck;
mod catalog;
#[cfg(test)]
pub(crate) mod check;
mod circle;
mod circulant;
mod direct;
mod doubling;
mod nested;
mod ring;
#[cfg(test)]
mod tests;
mod tree;

use std::ops::Range;

pub use catalog::{Algorithm, Collective, build};
pub use nested::Hierarchy;
pub(crate) use nested::radix_rounds;

/// What a step does with its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Sends them to the peer.
    Send,
    /// Overwrites them with the peer's.
    Receive,
    /// Combines them with the peer's.
    Reduce(Order),
    /// Combines them with the peer's, and with those of the round's other fan-in steps, in one reduction. The operands
    /// are in order of rank. The message lists its blocks in ascending order.
    FanIn,
}

/// Where a message lies among those that its sender publishes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane {
    /// Tells a window's publications apart. One never depends on the reading of another of a higher stage.
    pub stage: u8,
    /// Receivers with the same index get the same blocks.
    pub index: u32,
    /// How many lanes the publication has.
    pub count: u32,
}

/// The stage in which a host's ranks bring their values together, and the one in which they get the result.
const REDUCING: u8 = 0;
const SPREADING: u8 = 1;

impl Lane {
    /// The only lane, which all receivers read.
    fn common(stage: u8) -> Self {
        Self { stage, index: 0, count: 1 }
    }

    /// How much of each of `count` lanes fits in a slot. It is whole cache lines if there are several, and may be 0.
    #[inline]
    pub fn bytes(slot_bytes: usize, count: u32, element_bytes: usize) -> usize {
        let share = if count == 1 { slot_bytes } else { slot_bytes / count as usize };
        let share = if count > 1 && share >= 64 { share & !63 } else { share };
        if element_bytes.is_power_of_two() {
            share & !(element_bytes - 1)
        } else {
            share - share % element_bytes
        }
    }
}

/// Which operand of a reduction is on the left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// `mine ∘ theirs`
    MineFirst,
    /// `theirs ∘ mine`
    TheirsFirst,
}

/// Adjacent blocks within one message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    /// The blocks; never empty.
    pub blocks: Range<u32>,
    /// In a step that reduces, how many ranks' contributions each arriving block holds; otherwise
    /// unused. It tells the kernel which reduction is a block's last, and how far to scale a
    /// partial f16 average.
    pub weight: u32,
}

impl Run {
    /// Blocks of a step that does not reduce.
    fn moved(blocks: Range<u32>) -> Self {
        Self { blocks, weight: 0 }
    }

    /// One block of a step that does not reduce.
    fn single(block: u32) -> Self {
        Self::moved(block..block + 1)
    }

    /// The same blocks, arriving with `weight` contributions each.
    fn weighing(self, weight: u32) -> Self {
        Self { weight, ..self }
    }
}

/// One message, seen from one end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Step<'a> {
    /// What happens to the blocks.
    pub action: Action,
    /// The rank at the other end, numbered within the group.
    pub peer: u32,
    /// The blocks.
    pub runs: &'a [Run],
    /// Its place in shared memory, if it goes that way.
    pub lane: Option<Lane>,
}

/// One rank's part in a collective.
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    blocks: u32,
    steps: Vec<StoredStep>,
    runs: Vec<Run>,
    round_ends: Vec<u32>,
}

#[derive(Clone, Debug)]
struct StoredStep {
    action: Action,
    peer: u32,
    runs: Range<u32>,
    lane: Option<Lane>,
}

impl Schedule {
    /// An empty schedule over `blocks` blocks.
    pub(crate) fn new(blocks: u32) -> Self {
        Self { blocks, ..Self::default() }
    }

    /// How many blocks a window is cut into. It is the same on every rank.
    pub(crate) fn blocks(&self) -> u32 {
        self.blocks
    }

    /// How many rounds there are.
    pub(crate) fn rounds(&self) -> usize {
        self.round_ends.len()
    }

    /// The steps of one round.
    pub(crate) fn round(&self, round: usize) -> impl Iterator<Item = Step<'_>> + Clone {
        let start = round.checked_sub(1).map_or(0, |previous| self.round_ends[previous]);
        self.steps[start as usize..self.round_ends[round] as usize].iter().map(|step| Step {
            action: step.action,
            peer: step.peer,
            runs: &self.runs[step.runs.start as usize..step.runs.end as usize],
            lane: step.lane,
        })
    }

    /// Adds a step to the current round. Empty runs are left out.
    pub(crate) fn push(&mut self, action: Action, peer: u32, runs: impl IntoIterator<Item = Run>) {
        self.push_in(None, action, peer, runs);
    }

    /// The same for a step that may have a lane.
    fn push_in(
        &mut self,
        lane: Option<Lane>,
        action: Action,
        peer: u32,
        runs: impl IntoIterator<Item = Run>,
    ) {
        let start = self.runs.len() as u32;
        self.runs.extend(runs.into_iter().filter(|run| !run.blocks.is_empty()));
        self.steps.push(StoredStep { action, peer, runs: start..self.runs.len() as u32, lane });
    }

    /// This schedule on the first `parts` parts of a window, and `other` on the one part that is left. They share no
    /// block, so the engine runs them at the same time.
    pub(crate) fn beside(&self, other: &Self, parts: u32) -> Self {
        let (own, others) = (parts * other.blocks, self.blocks);
        let divisor =
            (1..=own.min(others)).rfind(|&n| own % n == 0 && others % n == 0).unwrap_or(1);
        let (own, others) = (own / divisor, others / divisor);
        let mut both = Self::new(own * self.blocks + others * other.blocks);
        for (schedule, first, width, first_stage) in
            [(self, 0, own, 0), (other, own * self.blocks, others, SPREADING + 1)]
        {
            let place = |Run { blocks, weight }: &Run| Run {
                blocks: first + blocks.start * width..first + blocks.end * width,
                weight: *weight,
            };
            for round in 0..schedule.rounds() {
                for Step { action, peer, runs, lane } in schedule.round(round) {
                    let lane = lane.map(|lane| Lane { stage: first_stage + lane.stage, ..lane });
                    both.push_in(lane, action, peer, runs.iter().map(place));
                }
                both.end_round();
            }
        }
        both
    }

    /// Ends the current round, unless it has no step.
    pub(crate) fn end_round(&mut self) {
        let end = self.steps.len() as u32;
        if end > self.round_ends.last().copied().unwrap_or(0) {
            self.round_ends.push(end);
        }
    }
}
