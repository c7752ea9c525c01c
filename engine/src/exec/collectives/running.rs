//! One collective call in progress, and the movement of its bytes.

use std::ops::Range;
use std::sync::Arc;

use ringway_base::copy::copy;
use ringway_collectives::Extent;
use ringway_collectives::kernel::{Operand, Widening, in_default_float_mode};
use ringway_collectives::layout::{BlockRange, Layout, Side};
use ringway_collectives::plan::{Plan, Step, StepPart, Work};
use ringway_collectives::schedule::{Collective, Order};
use ringway_transport::link::{GroupId, Position};
use ringway_transport::shm::region::Label;

use crate::exec::event::Result;
use crate::exec::members::Members;
use crate::exec::resources::Resources;
use crate::memory::Memory;
use crate::operation::{Call, Combine, OperationId, Sizing};
use crate::signature::Signature;

pub struct Running<M> {
    id: OperationId,
    call: Call,
    signature: Signature,
    /// A digest of the signatures of the group's calls, up to and including this one.
    digest: u64,
    memory: M,
    /// Room for `depth` windows, from when the first opens, if the plan needs any.
    scratch: Vec<u8>,
    plan: Arc<Plan>,
    /// If the elements are widened, the layout counts in wide elements, also in the user's buffers.
    layout: Layout,
    widening: Option<Widening>,
    ranks: u32,
    /// A window opens only once the one this many before it has finished.
    depth: u64,
    /// How many windows have yet to be stored.
    unfinished: u64,
    /// How many of the plan's first steps the short cut has done.
    pub steps_done: u32,
}

/// Bytes on one side.
type Span = (Side, Range<usize>);

impl<M: Memory> Running<M> {
    #[inline]
    pub fn new(
        id: OperationId,
        mut call: Call,
        memory: M,
        (plan, layout, widening): (Arc<Plan>, Layout, Option<Widening>),
        (depth, earlier_digest): (u64, u64),
        members: &Members,
    ) -> Self {
        let (signature, ranks) = (Signature::of(&call, members.order()), members.size());
        if let (Some(Combine::Kernel(_, kernel)), Some(widening)) = (&mut call.combine, widening) {
            *kernel = widening.kernel();
        }
        let (depth, unfinished, scratch) =
            (depth.min(layout.windows()), layout.windows(), Vec::new());
        let (digest, steps_done) = (signature.chain(earlier_digest), 0);
        Self {
            id,
            call,
            signature,
            digest,
            memory,
            scratch,
            plan,
            layout,
            widening,
            ranks,
            depth,
            unfinished,
            steps_done,
        }
    }

    pub fn id(&self) -> OperationId {
        self.id
    }

    pub fn collective(&self) -> Collective {
        self.call.collective
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn step(&self, step: u32) -> &Step {
        &self.plan.steps[step as usize]
    }

    pub fn signature(&self) -> Signature {
        self.signature
    }

    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// The label of the chunk at `offset` in the message of a step that has a lane.
    #[inline]
    pub fn label(&self, (group, position): (GroupId, Position), step: u32, offset: usize) -> Label {
        let stage = self.step(step).lane.map_or(0, |lane| lane.stage);
        Label { group, position, stage, offset: offset as u32, digest: self.digest }
    }

    /// Whether not all bytes are values of its type.
    #[inline]
    pub fn checks_values(&self) -> bool {
        self.call.check.is_some()
    }

    /// Whether it copies a peer's chunk before using it. A peer whose call has failed may reuse its slot at any time,
    /// and neither a check nor the user's function must see the bytes change.
    #[inline]
    pub fn copies_chunks(&self) -> bool {
        self.checks_values() || self.is_custom()
    }

    /// Whether it reduces with the user's function.
    #[inline]
    pub fn is_custom(&self) -> bool {
        matches!(self.call.combine, Some(Combine::Custom(_)))
    }

    /// The signature in frames to `peer`; or, for [`Side::Output`], in frames from it.
    #[inline]
    pub fn signature_with(&self, peer: u32, side: Side, members: Option<&Members>) -> Signature {
        match members.filter(|_| self.signature.is_pairwise()).and_then(|all| all.rank_of(peer)) {
            Some(rank) => self.signature.with_count(self.layout.count(side, rank) as u64),
            None => self.signature,
        }
    }

    /// Whether it is still waiting to be told its lengths.
    pub fn is_deferred(&self) -> bool {
        self.call.sizing == Sizing::Deferred
    }

    /// Replaces a deferred call by the same call with its lengths. That call is marked as deferred too,
    /// so its signature is the one that the peers already have.
    pub fn resume(&mut self, resumed: Self) {
        *self = Self { digest: self.digest, ..resumed };
        self.call.sizing = Sizing::Known;
    }

    /// Whether its window at `next` cannot open while the window at `open` is.
    pub fn must_wait_for(&self, next: Position, open: Position) -> bool {
        // A barrier completes the calls before it, so it begins only once they have ended here.
        self.call.collective == Collective::Barrier
            || (open.call == next.call && open.window + self.depth <= next.window)
    }

    /// Whether its windows use scratch or staging memory, of which there is only enough for `depth` of them.
    pub fn has_own_memory(&self) -> bool {
        self.plan.needs_scratch || self.memory.is_staged()
    }

    /// Whether it cannot end before the ranks that it sends to have made the call.
    pub fn waits_for_all(&self) -> bool {
        !self.call.collective.has_root() || self.layout.windows() > 1
    }

    /// Whether a step's frames must arrive whole before they are used. A user's elements may be longer than
    /// the pieces in which a frame arrives.
    pub fn needs_whole_frames(&self, step: u32) -> bool {
        self.checks_values() || (self.is_custom() && self.step(step).work != Work::Receive)
    }

    /// Whether a peer's bytes are values of the call's type.
    pub fn is_valid(&self, bytes: &[u8]) -> bool {
        self.call.check.is_none_or(|valid| valid(bytes))
    }

    /// Brings a window's memory within reach, and returns whether it is there.
    #[inline]
    pub fn fetch(&mut self, window: u64, res: &mut Resources<M>) -> Result<bool> {
        let fetch = |memory: &mut M, extent: Extent| res.poll(|cx| memory.poll_fetch(extent, cx));
        let fetched = !self.memory.is_staged() || self.stage(window, fetch)?;
        if fetched && self.plan.needs_scratch && window == 0 {
            self.scratch = res.scratch.pop().unwrap_or_default();
            let needed = self.depth as usize * self.layout.window_bytes();
            self.scratch.resize(needed.max(self.scratch.len()), 0);
        }
        Ok(fetched)
    }

    /// Puts a finished window's output where it belongs, and returns whether that is done.
    #[inline]
    pub fn store(&mut self, window: u64, res: &Resources<M>) -> Result<bool> {
        let store = |memory: &mut M, extent: Extent| res.poll(|cx| memory.poll_store(extent, cx));
        let stored = !self.memory.is_staged() || self.stage(window, store)?;
        self.unfinished -= u64::from(stored);
        Ok(stored)
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// The user's memory, and the scratch.
    #[inline]
    pub fn into_memory(self) -> (M, Vec<u8>) {
        (self.memory, self.scratch)
    }

    /// The length of a step's data.
    #[inline]
    pub fn len(&self, window: u64, step: u32) -> usize {
        self.plan.parts(step).iter().map(|part| self.layout.len(window, &part.to)).sum()
    }

    /// The most of our own memory that a window can take up.
    pub fn max_held_bytes(&self) -> usize {
        let Plan { blocks, exposed_blocks, needs_scratch, .. } = *self.plan;
        let window = self.layout.window_bytes();
        let block = if blocks == 1 { window } else { window.div_ceil(blocks as usize) };
        block * exposed_blocks + if needs_scratch { window } else { 0 }
    }

    /// Some bytes of the data that a step sends, from `offset` on.
    #[inline]
    pub fn source(&self, window: u64, step: u32, offset: usize) -> &[u8] {
        match self.locate(window, step, offset).1 {
            (Side::Input, range) => self.memory.input(range),
            (Side::Output, range) => self.memory.output(range),
            (Side::Scratch, range) => &self.scratch[range],
        }
    }

    /// Where some bytes of the data that a step receives go, from `offset` on.
    pub fn place(&mut self, window: u64, step: u32, offset: usize) -> &mut [u8] {
        let (_, from, to) = self.locate(window, step, offset);
        operands(&mut self.memory, &mut self.scratch, from, to).1
    }

    /// Copies or reduces whole elements of incoming data into place. Returns false if the
    /// user's function panicked.
    pub fn absorb(&mut self, window: u64, step: u32, mut offset: usize, mut bytes: &[u8]) -> bool {
        let work = self.step(step).work;
        while !bytes.is_empty() {
            let (&StepPart { weights, .. }, from, to) = self.locate(window, step, offset);
            let (mine, out) = operands(&mut self.memory, &mut self.scratch, from, to);
            let len = bytes.len().min(out.len());
            let (out, mine, (theirs, rest)) =
                (&mut out[..len], mine.map(|m| &m[..len]), bytes.split_at(len));
            match (work, &self.call.combine) {
                (Work::Reduce(_), Some(Combine::Kernel(_, kernel))) => {
                    let mine = Operand { bytes: mine, weight: weights.0 };
                    kernel.reduce(
                        out,
                        &[mine, Operand { bytes: Some(theirs), weight: weights.1 }],
                        self.ranks,
                    );
                }
                (Work::Reduce(order), Some(Combine::Custom(custom))) => {
                    let theirs_first = order == Order::TheirsFirst;
                    if !in_default_float_mode(|| custom(out, mine, theirs, theirs_first)) {
                        return false;
                    }
                }
                _ => copy(out, theirs),
            }
            (offset, bytes) = (offset + len, rest);
        }
        true
    }

    /// Reduces some bytes of a part of a fan-in, from `offset` within the part on. `operands` has the peers' bytes, of
    /// equal length, and no bytes for this rank's own. Returns how many bytes it has reduced, which is fewer if the
    /// memory is in pieces; or `None` if the user's function panicked.
    #[inline]
    pub fn fan_in<'a>(
        &'a mut self,
        (window, step, part): (u64, u32, usize),
        offset: usize,
        operands: &mut [Operand<'a>],
        own_copy: &'a mut Vec<u8>,
    ) -> Option<usize> {
        let is_custom = self.is_custom();
        let (from, to) = self.spans(window, &self.plan.parts(step)[part], offset);
        let (mine, out) = self::operands(&mut self.memory, &mut self.scratch, from, to);
        let len =
            operands.iter().find_map(|operand| operand.bytes).map_or(0, <[u8]>::len).min(out.len());
        let out = &mut out[..len];
        // The user's function takes two operands at a time, so the output is overwritten before the last is read.
        let mine = if mine.is_none() && is_custom {
            out[..].clone_into(own_copy);
            Some(&own_copy[..])
        } else {
            mine
        };
        operands
            .iter_mut()
            .for_each(|operand| operand.bytes = operand.bytes.or(mine).map(|bytes| &bytes[..len]));
        match &self.call.combine {
            Some(Combine::Kernel(_, kernel)) => kernel.reduce(out, operands, self.ranks),
            Some(Combine::Custom(custom)) => {
                let mut left = operands[0].bytes;
                let mut combine = |right| custom(out, left.take(), right, false);
                in_default_float_mode(|| {
                    operands[1..].iter().filter_map(|one| one.bytes).all(&mut combine)
                })
                .then_some(())?;
            }
            None => {}
        }
        Some(len)
    }

    /// Runs a step that copies `len` bytes within this rank.
    pub fn copy(&mut self, window: u64, step: u32, len: usize) {
        let mut offset = 0;
        while offset < len {
            let (_, from, to) = self.locate(window, step, offset);
            if let Some(widening) = self.widening {
                offset += self.convert(widening, from, to);
                continue;
            }
            let (source, out) = operands(&mut self.memory, &mut self.scratch, from, to);
            if let Some(source) = source {
                copy(out, source);
            }
            if let (1, Some(Combine::Kernel(_, kernel))) = (self.ranks, &self.call.combine)
                && kernel.factor().is_some()
            {
                kernel.reduce(out, &[Operand { bytes: None, weight: 1 }], 1);
            }
            offset += out.len();
        }
    }

    /// Lets staged memory act on a window.
    fn stage<T>(&mut self, window: u64, act: impl FnOnce(&mut M, Extent<'_>) -> T) -> T {
        let layout = &self.layout.with_element_bytes(self.call.content.element_bytes);
        act(&mut self.memory, Extent { layout, uses: &self.plan.uses, window })
    }

    /// Widens elements into scratch, or narrows their totals out of it. Returns the wide bytes done.
    fn convert(&mut self, widening: Widening, (side, from): Span, (_, to): Span) -> usize {
        let ratio = widening.wide_bytes() / self.call.content.element_bytes;
        let narrow = |wide: Range<usize>| wide.start / ratio..wide.end / ratio;
        let Self { memory, scratch, ranks, .. } = self;
        match side {
            Side::Input => widening.widen(&mut scratch[to], memory.input(narrow(from))),
            Side::Output => widening.widen(&mut scratch[to], memory.output(narrow(from))),
            Side::Scratch => widening.narrow(memory.output_mut(narrow(to)), &scratch[from], *ranks),
        }
    }

    /// The part that holds byte `offset` of a step, and its old and new bytes from there on.
    fn locate(&self, window: u64, step: u32, mut offset: usize) -> (&StepPart, Span, Span) {
        // Offsets are checked against their step before they are used, so the last part needs no measuring.
        let (last, earlier) =
            self.plan.parts(step).split_last().expect("a step that has bytes has a part");
        let holds_it = |part: &&StepPart| {
            let further = offset.checked_sub(self.layout.len(window, &part.to));
            offset = further.unwrap_or(offset);
            further.is_none()
        };
        let part = earlier.iter().find(holds_it).unwrap_or(last);
        let (from, to) = self.spans(window, part, offset);
        (part, from, to)
    }

    /// A part's old and new bytes from `offset` on, as far as they are adjacent.
    #[inline]
    fn spans(&self, window: u64, part: &StepPart, offset: usize) -> (Span, Span) {
        let span = |place: &BlockRange| {
            let range = self.layout.span(window, place, offset);
            let shift = match place.side {
                Side::Scratch => (window % self.depth) as usize * self.layout.window_bytes(),
                _ => 0,
            };
            (place.side, range.start + shift..range.end + shift)
        };
        let to = span(&part.to);
        (if part.from == part.to { to.clone() } else { span(&part.from) }, to)
    }
}

/// The bytes to read, unless they are the ones to be written, and as many to write.
#[inline]
fn operands<'a>(
    memory: &'a mut impl Memory,
    scratch: &'a mut [u8],
    (from, source): Span,
    (to, target): Span,
) -> (Option<&'a [u8]>, &'a mut [u8]) {
    let (read, write) = match (from, to) {
        (Side::Scratch, Side::Scratch) => return (None, &mut scratch[target]),
        (Side::Input, Side::Scratch) => (memory.input(source), &mut scratch[target]),
        (Side::Output, Side::Scratch) => (memory.output(source), &mut scratch[target]),
        (Side::Input, _) => memory.both(source, target),
        (Side::Scratch, _) => (&scratch[source], memory.output_mut(target)),
        (Side::Output, _) => return (None, memory.output_mut(target)),
    };
    let len = read.len().min(write.len());
    (Some(&read[..len]), &mut write[..len])
}
