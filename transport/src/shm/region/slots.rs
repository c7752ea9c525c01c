//! A rank's own slots and buffers: which are taken, and which publication gets the next.
//!
//! All of a rank's groups share them, and yet no group may be stalled by another. So a publication waits only if its
//! own group has a chunk in the slots that comes no later than it. That chunk will be read whatever else happens. A
//! publication that has nothing to wait for and finds no room is refused, and its messages take the links.

use super::geometry::{Area, Geometry};
use super::protocol::{Details, Label, Protocol, Words};
use crate::link::{GroupId, Position};

pub(super) struct Slots {
    slots: Box<[Slot]>,
    /// A bit for each that is free.
    free_slots: u32,
    free_buffers: u32,
    /// Slots are taken in turn, so that a reader knows where to look first.
    next: usize,
    last_ticket: u32,
}

#[derive(Default)]
pub(super) struct Slot {
    pub(super) ticket: u32,
    /// The ranks that may not have released the chunk yet.
    pub(super) readers: Vec<u16>,
    /// What the header's second line holds.
    pub(super) details: Details,
    /// Whether its publication has more chunks. It then keeps this slot, so as never to be refused half-way.
    pub(super) is_kept: bool,
    group: GroupId,
    order: (Position, u8),
    buffer: Option<u8>,
    /// Whether its call has failed, so that its readers need not be waited for.
    is_abandoned: bool,
    /// Whether a reader has been passed over that had not released it.
    is_unread: bool,
}

/// Why a chunk has not been published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unpublished {
    /// It may be once a rank has released another. It never will be if a reader has gone or is leaving.
    Later,
    /// Other groups have all the room. This is only ever said of a publication's first chunk.
    NoRoom,
}

impl Slots {
    pub(super) fn new(geometry: &Geometry) -> Self {
        let slot = |_| Slot { readers: Vec::with_capacity(geometry.ranks), ..Slot::default() };
        let bits = |count: usize| ((1_u64 << count) - 1) as u32;
        let (free_slots, free_buffers) = (bits(geometry.slots), bits(geometry.buffers));
        Self {
            slots: (0..geometry.slots).map(slot).collect(),
            free_slots,
            free_buffers,
            next: 0,
            last_ticket: 0,
        }
    }

    /// Takes a slot for a chunk of `bytes`, whose plan has so many `stages`. The ranks that are `gone` read nothing.
    #[inline]
    pub(super) fn take(
        &mut self,
        protocol: &Protocol<impl Words>,
        (label, bytes, stages): (&Label, usize, u32),
        gone: &[bool],
    ) -> Result<(usize, Area, &mut Slot), Unpublished> {
        let own_area = protocol.geometry.own_area(bytes);
        if own_area.is_none() || label.offset > 0 || self.are_scarce() {
            self.admit(protocol, label, own_area.is_none().then_some(stages), gone)?;
        }
        let area = own_area.unwrap_or(Area::Buffer(self.free_buffers.trailing_zeros() as u8));
        let buffer = if let Area::Buffer(buffer) = area { Some(buffer) } else { None };
        let index = (self.next
            + self.free_slots.rotate_right(self.next as u32).trailing_zeros() as usize)
            % 32;
        self.free_slots &= !(1 << index);
        self.free_buffers &= !buffer.map_or(0, |buffer| 1 << buffer);
        (self.next, self.last_ticket) = (index + 1, self.last_ticket.checked_add(1).unwrap_or(1));
        let slot = &mut self.slots[index];
        (slot.ticket, slot.buffer, slot.is_abandoned) = (self.last_ticket, buffer, false);
        (slot.group, slot.order) = (label.group, (label.position, label.stage));
        Ok((index, area, slot))
    }

    /// Gives up the chunks of the group's calls that have `failed`.
    pub(super) fn abandon(&mut self, group: GroupId, failed: impl Fn(u64) -> bool) {
        for slot in
            self.slots.iter_mut().filter(|slot| slot.group == group && failed(slot.order.0.call))
        {
            (slot.is_abandoned, slot.is_kept) = (true, false);
        }
    }

    /// The groups whose chunks the slots hold, or last held.
    pub(super) fn groups(&self) -> impl Iterator<Item = GroupId> {
        self.slots.iter().map(|slot| slot.group)
    }

    /// The last quarter is left to the groups that have no slot yet.
    #[inline]
    fn are_scarce(&self) -> bool {
        self.free_slots.count_ones() as usize <= self.slots.len() / 4
    }

    /// Frees what can be freed, and decides whether the chunk may have a slot. With `stages` it also needs a buffer.
    fn admit(
        &mut self,
        protocol: &Protocol<impl Words>,
        label: &Label,
        stages: Option<u32>,
        gone: &[bool],
    ) -> Result<(), Unpublished> {
        let order = (label.position, label.stage);
        let (mut earlier, mut earlier_buffers, mut stage_buffers, mut kept) = (0, 0, 0, None);
        for index in 0..self.slots.len() {
            if self.free_slots & 1 << index != 0 {
                continue;
            }
            let slot = &self.slots[index];
            let is_earlier = slot.group == label.group && slot.order <= order;
            let is_own = is_earlier && slot.is_kept && slot.order == order;
            if (is_own || !slot.is_kept) && self.try_to_free(protocol, index, gone) {
                if is_own {
                    return Ok(());
                }
            } else if is_earlier {
                let (has_buffer, stage) =
                    (self.slots[index].buffer.is_some(), self.slots[index].order.1);
                earlier += 1;
                earlier_buffers += u32::from(has_buffer);
                stage_buffers += u32::from(has_buffer && stage == label.stage);
                kept = kept.or(is_own.then_some(index));
            }
        }
        // A group takes half of the buffers, and shares them equally among its stages.
        let share = stages
            .map_or(u32::MAX, |stages| (protocol.geometry.buffers as u32 / 2 / stages).max(1));
        let lacks_buffer = stages.is_some() && self.free_buffers == 0;
        let has_its_share = (earlier > 0 && self.are_scarce()) || stage_buffers >= share;
        let will_free_a_buffer = lacks_buffer && earlier_buffers > 0;
        if has_its_share || will_free_a_buffer {
            return Err(Unpublished::Later);
        } else if lacks_buffer || self.free_slots == 0 {
            return Err(if kept.is_some() { Unpublished::Later } else { Unpublished::NoRoom });
        }
        kept.into_iter().for_each(|index| self.slots[index].is_kept = false);
        Ok(())
    }

    fn try_to_free(
        &mut self,
        protocol: &Protocol<impl Words>,
        index: usize,
        gone: &[bool],
    ) -> bool {
        let slot = &mut self.slots[index];
        while let Some(reader) = slot.readers.last().map(|&reader| usize::from(reader)) {
            if !protocol.is_released(reader, index, slot.ticket) {
                if !slot.is_abandoned && !gone[reader] {
                    return false;
                }
                slot.is_unread = true;
            }
            slot.readers.pop();
        }
        // Such a reader may be alive after all, and must find out if it is reading the chunk at this moment.
        if std::mem::take(&mut slot.is_unread) {
            protocol.retract(index);
        }
        self.free_slots |= 1 << index;
        self.free_buffers |= slot.buffer.map_or(0, |buffer| 1 << buffer);
        slot.is_kept = false;
        true
    }
}
