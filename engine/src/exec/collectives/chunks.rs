//! Moving one chunk of a step's message into the host's region, or out of it.

use ringway_collectives::schedule::Lane;
use ringway_transport::link::{GroupId, Position};
use ringway_transport::shm::region::{Chunk, Outgoing, Region, Unfound, Unpublished};

use super::running::Running;
use crate::exec::event::{Error, Result};
use crate::exec::resources::{Resources, region};
use crate::memory::Memory;

pub(super) const NOT_VALUES: &str = "bytes that are not values of the call's type";

/// What the region has of a step's message.
pub(super) enum Source {
    /// A chunk, and how many of its bytes are the message's.
    Chunk(Chunk, usize),
    Absent,
    /// The peer has made the call, or an earlier one, differently.
    Differing,
}

/// The length of a publication's longest message, and the most of each message that one chunk holds.
#[inline]
pub(super) fn measure(
    call: &Running<impl Memory>,
    window: u64,
    step: u32,
    region: &Region,
) -> (usize, usize) {
    let (members, lanes) =
        (call.step(step).members.clone(), call.step(step).lane.map_or(1, |lane| lane.count));
    let distinct = members.take(if lanes == 1 { 1 } else { usize::MAX });
    let longest = distinct.map(|member| call.len(window, member)).max().unwrap_or(0);
    (longest, Lane::bytes(region.slot_bytes(), lanes, call.layout().element_bytes()))
}

/// Publishes `stride` bytes of each of a publication's messages, from `offset` on. `longest` is as [`measure`] gives it.
#[inline]
pub(super) fn publish(
    call: &Running<impl Memory>,
    (group, position, step): (GroupId, Position, u32),
    (offset, stride, longest): (usize, usize, usize),
    region: &mut Region,
) -> std::result::Result<(), Unpublished> {
    let (members, lanes) =
        (call.step(step).members.clone(), call.step(step).lane.map_or(1, |lane| lane.count));
    let part = |member| {
        let len = if lanes == 1 { longest } else { call.len(position.window, member) };
        (member, len.saturating_sub(offset).min(stride))
    };
    // The first window's empty messages are published, since they carry the signature.
    let parts =
        members.map(part).filter(|&(_, len)| len > 0 || (position.window, offset) == (0, 0));
    let chunk = Outgoing {
        label: call.label((group, position), step, offset),
        signature: call.signature().to_words(),
        lanes: (stride, lanes as usize),
        stages: call.plan().stages,
        is_last: offset + stride == longest,
    };
    region.publish(
        &chunk,
        parts.clone().map(|(member, len)| (call.step(member).peer, len)),
        |room, copy| {
            for (member, len) in parts.clone().take(lanes as usize) {
                let lane = call.step(member).lane.map_or(0, |lane| lane.index as usize);
                let (room, mut done) = (&mut room[lane * stride..][..len], 0);
                while done < len {
                    let bytes = call.source(position.window, member, offset + done);
                    let run = bytes.len().min(len - done);
                    copy(&mut room[done..done + run], &bytes[..run]);
                    done += run;
                }
            }
        },
    )
}

/// Looks for the chunk at `offset` in a step's message, which has `left` bytes from there on.
#[inline]
pub(super) fn find(
    call: &Running<impl Memory>,
    place: (GroupId, Position),
    (step, offset, left): (u32, usize, usize),
    region: &Region,
) -> Result<Source> {
    let (peer, lane) = (call.step(step).peer, call.step(step).lane.map_or(0, |lane| lane.index));
    let is_whole = |len: usize| len > 0 && len.is_multiple_of(call.layout().element_bytes());
    match region.find(peer, &call.label(place, step, offset), lane) {
        Ok(chunk) if chunk.lane_bytes() >= left || is_whole(chunk.lane_bytes()) => {
            let len = chunk.lane_bytes().min(left);
            Ok(Source::Chunk(chunk, len))
        }
        Ok(_) | Err(Unfound::Malformed) => {
            Err(Error::Violation(peer, "a chunk that is no part of the call"))
        }
        Err(Unfound::Absent) => Ok(Source::Absent),
        Err(Unfound::Differing) => Ok(Source::Differing),
    }
}

/// Copies `len` bytes of a chunk into a step's blocks, and releases it. Returns false if the peer has taken it back.
#[inline]
pub(super) fn receive<M: Memory>(
    call: &mut Running<M>,
    (window, step, offset): (u64, u32, usize),
    (chunk, len): (&Chunk, usize),
    res: &mut Resources<M>,
) -> Result<bool> {
    let (region, checked) = (region(&mut res.region), &mut res.fan_in.checked);
    if !call.copies_chunks() {
        let absorbed = call.absorb(window, step, offset, &region.bytes(chunk)[..len]);
        return absorbed.then(|| region.release(chunk, len)).ok_or(Error::ReductionPanicked);
    }
    // The bytes must not change between the check and the copy.
    region.bytes(chunk)[..len].clone_into(checked);
    if !region.release(chunk, len) {
        return Ok(false);
    } else if !call.is_valid(checked) {
        return Err(Error::Violation(call.step(step).peer, NOT_VALUES));
    }
    call.absorb(window, step, offset, checked).then_some(true).ok_or(Error::ReductionPanicked)
}
