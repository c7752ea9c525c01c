//! Reducing several peers' messages at once, where they lie: in the peers' slots, or in the arena.

use ringway_collectives::kernel::Operand;
use ringway_transport::link::{Header, Position};
use ringway_transport::shm::region::Chunk;

use super::chunks::{self, Source};
use super::running::Running;
use crate::exec::arena::{Arena, Room};
use crate::exec::event::{Error, Result};
use crate::exec::fan_in_buffers::{FanInBuffers, Input};
use crate::exec::flow_control::FlowControl;
use crate::exec::resources::{Io, Resources, region};
use crate::memory::Memory;

/// Why a fan-in has got no further.
pub(super) enum Wait {
    /// This member's bytes have not come.
    Member(u32),
    /// Its peer has made the call, or an earlier one, differently.
    Differing,
}

/// Finds the members' bytes from `offset` on, and returns how many the fan-in can now reduce. The search begins
/// at member number `first`.
#[inline]
pub(super) fn gather<M: Memory>(
    call: &Running<M>,
    (position, step): (Position, u32),
    (offset, left): (usize, usize),
    first: u32,
    io: &mut Io<M>,
) -> Result<std::result::Result<usize, Wait>> {
    let (members, place) = (call.step(step).members.clone(), (io.flow.group(), position));
    let mut len = None;
    let mut find = |member: u32| -> Result<std::result::Result<Option<Chunk>, Wait>> {
        let input = call.step(member);
        let source = match input.lane {
            Some(_) => {
                chunks::find(call, place, (member, offset, left), region(&mut io.res.region))?
            }
            None => Source::Absent,
        };
        Ok(match source {
            Source::Chunk(_, found) if *len.get_or_insert(found) != found => {
                return Err(Error::Violation(input.peer, "a chunk of the wrong length"));
            }
            Source::Chunk(chunk, _) => Ok(Some(chunk)),
            Source::Differing => Err(Wait::Differing),
            Source::Absent if is_held(call, position, member, io.flow) => Ok(None),
            Source::Absent => Err(Wait::Member(member)),
        })
    };
    if members.len() > 1
        && members.contains(&first)
        && let Err(wait) = find(first)?
    {
        return Ok(Err(wait));
    }
    let inputs = &mut io.res.fan_in.inputs;
    inputs.clear();
    // The higher ranks are likely to be the later ones, and waiting for a late one saves being woken often.
    for member in members.rev() {
        match find(member)? {
            Ok(chunk) => inputs.push(Input { chunk, used: offset }),
            Err(wait) => return Ok(Err(wait)),
        }
    }
    inputs.reverse();
    Ok(Ok(len.unwrap_or(left)))
}

/// Reduces the `len` bytes that have been [gathered](gather), and releases their chunks. Returns false if a
/// peer has taken its chunk back.
#[inline]
pub(super) fn reduce<M: Memory>(
    call: &mut Running<M>,
    (position, step): (Position, u32),
    (offset, len): (usize, usize),
    io: &mut Io<M>,
) -> Result<bool> {
    let first = call.step(step).members.start;
    if call.copies_chunks() && !check(call, (position, first), len, io)? {
        return Ok(false);
    }
    let Resources {
        region,
        arena,
        fan_in: FanInBuffers { inputs, operands, checked, own_copy, .. },
        reductions,
        ..
    } = io.res;
    let (mut skipped, mut left) = (offset, len);
    for part in 0..call.plan().parts(step).len() {
        let part_bytes = call.layout().len(position.window, &call.plan().parts(step)[part].to);
        let mut done = skipped.min(part_bytes);
        skipped -= done;
        while done < part_bytes && left > 0 {
            let (mut list, mut run) =
                (recycle(std::mem::take(operands)), left.min(part_bytes - done));
            let listed = call.plan().operands(&call.plan().parts(step)[part]);
            for operand in listed {
                let bytes =
                    operand.member.map(|member| match (&inputs[member as usize], &*region) {
                        (Input { chunk: Some(_), used }, _) if call.copies_chunks() => {
                            Ok(&checked[member as usize * len..][used - offset..len])
                        }
                        (Input { chunk: Some(chunk), used }, Some(region)) => {
                            Ok(&region.bytes(chunk)[used - offset..])
                        }
                        (Input { used, .. }, _) => {
                            held_bytes(call, (position, first + member), *used, io.flow, arena)
                        }
                    });
                let bytes = bytes.transpose()?;
                run = bytes.map_or(run, |bytes| run.min(bytes.len()));
                list.push(Operand { bytes, weight: operand.weight });
            }
            list.iter_mut()
                .for_each(|operand| operand.bytes = operand.bytes.map(|bytes| &bytes[..run]));
            let reduced = reductions
                .time(|| call.fan_in((position.window, step, part), done, &mut list, own_copy));
            *operands = recycle(list);
            let reduced = reduced.ok_or(Error::ReductionPanicked)?;
            let listed = call.plan().operands(&call.plan().parts(step)[part]);
            listed
                .iter()
                .filter_map(|operand| operand.member)
                .for_each(|member| inputs[member as usize].used += reduced);
            (done, left) = (done + reduced, left - reduced);
        }
    }
    let Some(region) = region.as_mut().filter(|_| !call.copies_chunks()) else {
        return Ok(true);
    };
    Ok(inputs
        .iter()
        .flat_map(|input| &input.chunk)
        .fold(true, |all, chunk| region.release(chunk, len) & all))
}

/// Copies the chunks out and releases them, so that they cannot change, and checks all the members' values.
/// Returns false if a peer has taken its chunk back.
#[cold]
fn check<M: Memory>(
    call: &Running<M>,
    (position, first): (Position, u32),
    len: usize,
    io: &mut Io<M>,
) -> Result<bool> {
    let Resources { region: own, arena, fan_in: FanInBuffers { inputs, checked, .. }, .. } = io.res;
    checked.clear();
    for ((index, member), input) in (0..).zip(first..).zip(inputs) {
        let (peer, transfer) = (call.step(member).peer, (position, call.step(member).ordinal));
        let is_valid = match &input.chunk {
            Some(chunk) => {
                checked.resize(index * len, 0);
                checked.extend_from_slice(&region(own).bytes(chunk)[..len]);
                if !region(own).release(chunk, len) {
                    return Ok(false);
                }
                call.is_valid(&checked[index * len..])
            }
            None => io.flow.held(peer, transfer).all(|(header, room)| {
                is_whole(call, header.offset as usize, header.len as usize)
                    && call.is_valid(arena.get(room))
            }),
        };
        if !is_valid {
            return Err(Error::Violation(peer, chunks::NOT_VALUES));
        }
    }
    Ok(true)
}

/// Whether a member's whole message has come over the link. After the first window, an empty one is not sent.
#[inline]
fn is_held(
    call: &Running<impl Memory>,
    position: Position,
    member: u32,
    flow: &FlowControl,
) -> bool {
    let (input, len) = (call.step(member), || call.len(position.window, member));
    (position.window > 0 && len() == 0)
        || (flow.is_used() && flow.holds_all(input.peer, (position, input.ordinal), len()))
}

/// Some whole elements of a member's held message, from `offset` on.
fn held_bytes<'a>(
    call: &Running<impl Memory>,
    (position, member): (Position, u32),
    offset: usize,
    flow: &FlowControl,
    arena: &'a Arena,
) -> Result<&'a [u8]> {
    let input = call.step(member);
    let rest = |(header, room): &(Header, Room)| {
        arena.get(room).get(offset.checked_sub(header.offset as usize)?..)
    };
    let mut runs = flow.held(input.peer, (position, input.ordinal)).filter_map(rest);
    let found = runs.find(|run| !run.is_empty() && is_whole(call, offset, run.len()));
    found.ok_or(Error::Violation(input.peer, "data that is no part of the call"))
}

fn is_whole(call: &Running<impl Memory>, offset: usize, len: usize) -> bool {
    [offset, len].iter().all(|bytes| bytes.is_multiple_of(call.layout().element_bytes()))
}

/// An empty list with the same allocation, for operands of another lifetime.
#[inline]
pub(super) fn recycle<'a>(mut list: Vec<Operand<'_>>) -> Vec<Operand<'a>> {
    list.clear();
    list.into_iter().map(|_| unreachable!("it is empty")).collect()
}
