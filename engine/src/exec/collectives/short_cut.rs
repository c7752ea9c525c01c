//! The short cut for a blocking call that publishes one chunk, waits once, and reads its peers' chunks.
//!
//! It needs no operation, no window and no clock. It runs the same plan on the same chunks as a window would, so each
//! rank takes it or not as it likes. If the wait is long or anything is amiss, the call is submitted as usual, and
//! deadlines and diagnosis then reach it.

use ringway_base::copy::copy;
use ringway_collectives::kernel::{Kernel, Operand};
use ringway_collectives::plan::one_wait::{Block, OneWait};
use ringway_collectives::schedule::Lane;
use ringway_transport::link::Position;
use ringway_transport::shm::region::{Chunk, CopyFn, Label, Outgoing, Region, Unfound};

use super::Collectives;
use super::fan_in::recycle;
use crate::exec::resources::{Io, Resources, region};
use crate::memory::Memory;
use crate::operation::{Combine, PlainCall};
use crate::signature::Signature;

impl<M: Memory> Collectives<M> {
    /// Returns whether the call has succeeded. If not, it has no number yet, and must be the next to be submitted.
    #[inline]
    pub fn take_short_cut(
        &mut self,
        plain: &mut PlainCall<'_>,
        keep_waiting: impl FnMut() -> bool,
        io: &mut Io<M>,
    ) -> bool {
        let (call, position) = (plain.call, Position { call: self.calls.made(), window: 0 });
        let is_alone =
            self.calls.in_progress() == 0 && io.flow.held_for(position.call).next().is_none();
        let Some(planner) = self.planner.as_mut().filter(|_| is_alone) else { return false };
        let (signature, ranks) =
            (Signature::of(call, planner.members().order()), planner.members().size());
        let Some(plan) = planner.one_wait(call, io.res) else { return false };
        let Resources { region: own, fan_in, .. } = io.res;
        let (region, len, digest) =
            (region(own), call.content.bytes(), signature.chain(self.calls.digest()));
        let lanes =
            if call.collective.has_blocks() && call.combine.is_some() { ranks - 1 } else { 1 };
        if len > Lane::bytes(region.slot_bytes(), lanes, 1) {
            return false;
        }
        let label =
            Label { group: io.flow.group(), position, stage: plan.stage, offset: 0, digest };
        if !plan.readers.is_empty() {
            let chunk = Outgoing {
                label,
                signature: signature.to_words(),
                lanes: (len, plan.lanes.len()),
                stages: 1,
                is_last: true,
            };
            let fill = |room: &mut [u8], copy: CopyFn| {
                for (lane, &block) in plan.lanes.iter().enumerate() {
                    copy(&mut room[lane * len..][..len], plain.block(block, len));
                }
            };
            if region.publish(&chunk, plan.readers.iter().map(|&peer| (peer, len)), fill).is_err() {
                return false;
            }
        }
        let chunks = &mut fan_in.chunks;
        let has_succeeded = wait(plan, (&label, len), keep_waiting, region, chunks) && {
            match (&call.combine, plan.own_operand.zip(plan.own)) {
                (Some(Combine::Kernel(_, kernel)), Some(own)) => {
                    let peers = chunks.iter().map(|chunk| region.bytes(chunk));
                    reduce(kernel, plain, (own, len), peers, &mut fan_in.operands);
                }
                _ => place(plan, plain, len, chunks.iter().map(|chunk| region.bytes(chunk))),
            }
            chunks.iter().fold(true, |all, chunk| region.release(chunk, len) & all)
        };
        region.wake(plan.peers.iter().copied());
        if has_succeeded {
            self.has_uncompared |= call.collective.has_root();
            io.flow.grant(Position { call: self.calls.push_ended(signature, digest), window: 0 });
        } else {
            self.steps_done = plan.publishing_steps;
        }
        has_succeeded
    }
}

/// Finds all the peers' chunks, unless that takes too long or one is not as it should be.
#[inline]
fn wait(
    plan: &OneWait,
    (label, len): (&Label, usize),
    mut keep_waiting: impl FnMut() -> bool,
    region: &Region,
    chunks: &mut Vec<Chunk>,
) -> bool {
    chunks.clear();
    for &(peer, lane) in &plan.writers {
        loop {
            region.spin_for(peer, label);
            match region.find(peer, label, lane) {
                Ok(chunk) if chunk.lane_bytes() == len => break chunks.push(chunk),
                Err(Unfound::Absent) if keep_waiting() => {}
                _ => return false,
            }
        }
    }
    true
}

#[inline]
fn reduce<'a>(
    kernel: &Kernel,
    PlainCall { input, output, .. }: &'a mut PlainCall<'_>,
    ((own_operand, (from, to)), len): ((usize, (Block, usize)), usize),
    mut peers: impl ExactSizeIterator<Item = &'a [u8]>,
    kept: &mut Vec<Operand<'static>>,
) {
    let own = from.is_input.then(|| &input[from.index * len..][..len]);
    let (output, ranks) = (&mut output[to * len..][..len], peers.len() + 1);
    let mut operand =
        |rank| Operand { bytes: if rank == own_operand { own } else { peers.next() }, weight: 1 };
    if ranks == 2 {
        return kernel.reduce(output, &[operand(0), operand(1)], 2);
    }
    let mut operands = recycle(std::mem::take(kept));
    operands.extend((0..ranks).map(operand));
    kernel.reduce(output, &operands, ranks as u32);
    *kept = recycle(operands);
}

#[inline]
fn place<'a>(
    plan: &OneWait,
    plain: &mut PlainCall<'_>,
    len: usize,
    peers: impl Iterator<Item = &'a [u8]>,
) {
    for (&to, bytes) in plan.targets.iter().zip(peers) {
        copy(&mut plain.output[to * len..][..len], bytes);
    }
    if let Some((Block { is_input: true, index }, to)) = plan.own {
        copy(&mut plain.output[to * len..][..len], &plain.input[index * len..][..len]);
    }
}

impl PlainCall<'_> {
    #[inline]
    fn block(&self, block: Block, len: usize) -> &[u8] {
        &(if block.is_input { self.input } else { &*self.output })[block.index * len..][..len]
    }
}
