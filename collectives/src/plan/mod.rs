//! A schedule, compiled for the engine.
//!
//! Schedules are written as if every rank had room for all blocks, and worked in place, round by
//! round. Compiling works out where each block's value really lies at each step, so that no call
//! copies its input first, and replaces the rounds by the waits that the data demands: a step follows
//! the last one that wrote its blocks, and a step that writes also follows those that read the old value.
//!
//! A step that serves several peers at once has a step for each of them as its **members**, which follow it. The
//! members of a publication are sends, which have work to do only if the shared memory had no room. Those of a fan-in
//! are the inputs, whose messages wait until the fan-in has used them.

#[cfg(test)]
mod check;
mod compiler;
pub mod one_wait;
#[cfg(test)]
mod tests;

use std::ops::Range;

use one_wait::OneWait;
use rustc_hash::FxHashMap;

use crate::extent::Use;
use crate::layout::BlockRange;
use crate::schedule::{Collective, Lane, Order};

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
    /// Whether any step uses [scratch](crate::layout::Side::Scratch).
    pub needs_scratch: bool,
    /// The blocks of the input and the output that the plan reads or writes.
    pub uses: Vec<Use>,
    /// Every rank that the steps need a link to, numbered within the world.
    pub peers: Vec<u32>,
    /// How many stages its lanes have.
    pub stages: u32,
    /// The same plan in a simpler form, if it has that.
    pub one_wait: Option<OneWait>,
    operands: Vec<FanInOperand>,
    parts: Vec<StepPart>,
    followers: Vec<Vec<u32>>,
    /// From a peer and an ordinal to the step that takes that message.
    receives: FxHashMap<(u32, u32), u32>,
}

/// One message, or some work within the rank.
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
    /// Where its message lies in shared memory, if it goes that way. A step with members has its first member's.
    pub lane: Option<Lane>,
    /// The step of which it is a member, or else its own number.
    pub leader: u32,
    /// The steps that are its members.
    pub members: Range<u32>,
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
    /// Copies the messages of its members to shared memory.
    Publish,
    /// Combines its blocks with the messages of its members, in one pass.
    FanIn,
    /// Takes the peer's message for a fan-in.
    Input,
}

/// One operand of a part of a fan-in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FanInOperand {
    /// Which member brings it, counting from the first; or `None` for this rank's own value.
    pub member: Option<u32>,
    /// How many ranks' contributions it holds.
    pub weight: u32,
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
    operands: Range<usize>,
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

impl Plan {
    /// The blocks of a step, in the order in which its message carries them.
    #[inline]
    pub fn parts(&self, step: u32) -> &[StepPart] {
        &self.parts[self.steps[step as usize].parts.clone()]
    }

    /// The operands of a part of a fan-in, from left to right.
    #[inline]
    pub fn operands(&self, part: &StepPart) -> &[FanInOperand] {
        &self.operands[part.operands.clone()]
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

impl Work {
    /// Whether the step consumes a message from its peer.
    #[inline]
    pub fn takes_a_message(self) -> bool {
        matches!(self, Self::Receive | Self::Reduce(_) | Self::Input)
    }
}
