//! One call in progress, and the movement of its bytes.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_transport::Fault;

use crate::kernel::{Kernel, Operation, Weights};
use crate::layout::Layout;
use crate::plan::{Part, Plan, Work};
use crate::schedule::Collective;
use crate::{Content, Memory, Signature};

/// Says whether bytes are valid values of a type, for a type in which not all are.
pub type Check = fn(&[u8]) -> bool;

/// A collective call whose arguments have been checked.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// Which collective it is.
    pub collective: Collective,
    /// What the buffers hold.
    pub content: Content,
    /// What a peer's bytes must pass before they reach the output.
    pub check: Option<Check>,
    /// How to combine, if the collective does.
    pub reduction: Option<(Operation, Kernel)>,
    /// The root, if the collective has one. It is a rank of the group.
    pub root: Option<u32>,
    /// Whether the output is also the input.
    pub in_place: bool,
    /// How long it may take.
    pub timeout: Option<Duration>,
}

impl Call {
    pub(super) fn signature(&self, order: u64) -> Signature {
        let operation = self.reduction.map(|(operation, _)| operation);
        Signature::new(self.collective, self.content, operation, self.root, order)
    }
}

/// Claims a call's outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub(super) usize);

/// How a call ended. The engine no longer touches its memory.
#[derive(Debug)]
pub struct Outcome<M> {
    /// The call's number in its group, from 1, as messages give it.
    pub number: u64,
    /// Whether the output holds the result.
    pub result: Result<(), Fault>,
    /// The call's buffers.
    pub memory: M,
}

pub(super) struct Running<M> {
    pub(super) call: Call,
    pub(super) signature: Signature,
    pub(super) ticket: Ticket,
    pub(super) memory: M,
    pub(super) plan: Arc<Plan>,
    pub(super) layout: Layout,
    pub(super) ranks: u32,
    /// How many windows may be open at once, how many are, and how many have yet to finish.
    pub(super) depth: u64,
    pub(super) open: u64,
    pub(super) unfinished: u64,
    pub(super) started: Instant,
}

impl<M: Memory> Running<M> {
    /// The length of a step's message.
    pub(super) fn len(&self, window: u64, step: u32) -> usize {
        self.plan
            .parts(step)
            .iter()
            .map(|part| self.layout.blocks(window, &part.blocks).len())
            .sum()
    }

    /// The most that a window can make this rank hold. Its last block is as long as any.
    pub(super) fn exposure(&self, window: u64) -> usize {
        self.layout.blocks(window, &(self.plan.blocks - 1..self.plan.blocks)).len()
            * self.plan.exposed_blocks
    }

    /// Some bytes of a message that is being sent, from `offset` on.
    pub(super) fn source(&self, window: u64, step: u32, offset: usize) -> &[u8] {
        match self.locate(window, step, offset) {
            (Part { in_input: true, .. }, range) => self.memory.input(range),
            (_, range) => self.memory.output(range),
        }
    }

    /// Where some bytes of a message that is being received go, from `offset` on.
    pub(super) fn place(&mut self, window: u64, step: u32, offset: usize) -> &mut [u8] {
        let (_, range) = self.locate(window, step, offset);
        self.memory.output_mut(range)
    }

    /// Copies or reduces whole elements of an incoming message into the output.
    pub(super) fn absorb(&mut self, window: u64, step: u32, mut offset: usize, mut bytes: &[u8]) {
        let reduces = self.plan.steps[step as usize].work == Work::Reduce;
        let kernel = self.call.reduction.map(|(_, kernel)| kernel).filter(|_| reduces);
        while !bytes.is_empty() {
            let (part, range) = self.locate(window, step, offset);
            let (input, output) = if part.in_input && reduces {
                let (input, output) = self.memory.both(range.clone(), range);
                (Some(input), output)
            } else {
                (None, self.memory.output_mut(range))
            };
            let len = bytes.len().min(output.len()).min(input.map_or(usize::MAX, <[u8]>::len));
            let (theirs, rest) = bytes.split_at(len);
            match kernel {
                None => output[..len].copy_from_slice(theirs),
                Some(kernel) => {
                    let (mine, weight) = part.weights;
                    let weights = Weights { mine, theirs: weight, ranks: self.ranks };
                    kernel.reduce(&mut output[..len], input.map(|i| &i[..len]), theirs, weights);
                }
            }
            (offset, bytes) = (offset + len, rest);
        }
    }

    /// Runs a step that copies from input to output.
    pub(super) fn copy(&mut self, window: u64, step: u32) {
        for part in self.plan.parts(step) {
            let mut range = self.layout.blocks(window, &part.blocks);
            while !range.is_empty() {
                let (input, output) = self.memory.both(range.clone(), range.clone());
                let len = input.len().min(output.len());
                output[..len].copy_from_slice(&input[..len]);
                range.start += len;
            }
        }
    }

    /// The part that holds byte `offset` of a message, and that part's bytes from there on.
    fn locate(&self, window: u64, step: u32, mut offset: usize) -> (Part, Range<usize>) {
        for part in self.plan.parts(step) {
            let range = self.layout.blocks(window, &part.blocks);
            if offset < range.len() {
                return (part.clone(), range.start + offset..range.end);
            }
            offset -= range.len();
        }
        unreachable!("offsets are checked against their message before they are used")
    }
}
