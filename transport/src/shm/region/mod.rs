//! The memory that all ranks of one host share, and in which their collectives run.
//!
//! Each rank has a few **slots**, which only it writes. It **publishes** a **chunk** in a slot, under a [`Label`] that
//! says what the chunk is part of. The ranks that need the chunk find it by that label, read it where it lies, and
//! **release** it. The region keeps nothing for a group, so its size depends only on the number of ranks.
//!
//! Invariants:
//!
//! - A slot is reused only once its readers have released it, or have gone, or its call has failed. In the last two
//!   cases a reader that was still at work learns from [`Region::release`] that what it read means nothing.
//! - Nothing here waits, and no value that another rank can write is trusted as an offset or a length.

#![allow(unsafe_code)]

mod copier;
mod doorbell;
mod geometry;
mod protocol;
mod slots;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{self, Relaxed};

use copier::Copier;
pub use copier::CopyFn;
pub use doorbell::{Datagrams, Doorbell};
use geometry::Area;
pub use geometry::{Geometry, MAX_RANKS};
pub use protocol::Label;
use protocol::{Holding, Protocol, State, Words};
use slots::Slots;
pub use slots::Unpublished;

use super::file;
use crate::connection::{Medium, RailTraffic};
use crate::link::GroupId;
use crate::sys::Mapping;

/// What a chunk counts as in the traffic, beyond its data.
const HEADER_BYTES: u64 = 64;
/// How many times [`Region::spin_for`] looks.
const SPINS: u32 = 256;

/// One rank's view of its host's region. Its methods number ranks within the job.
pub struct Region {
    protocol: Protocol<Mapping>,
    slots: Slots,
    copier: Copier,
    doorbell: Box<dyn Doorbell>,
    /// The ranks, in ascending order; and for each rank of the job up to the last of them, its index there.
    ranks: Box<[u32]>,
    indexes: Box<[u16]>,
    peers: Box<[Peer]>,
    gone: Box<[bool]>,
    /// How many chunks this rank has published or released.
    moves: u64,
}

#[derive(Clone, Default)]
struct Peer {
    /// The slot in which its next chunk is most likely to be.
    next: usize,
    sent: u64,
    received: u64,
}

/// A chunk to be published.
pub struct Outgoing {
    /// What it is part of.
    pub label: Label,
    /// The signature of its call.
    pub signature: [u64; 4],
    /// How far apart its lanes are, and how many it has. Together they fit in a slot.
    pub lanes: (usize, usize),
    /// How many stages its plan has.
    pub stages: u32,
    /// Whether no further chunk follows it in its publication.
    pub is_last: bool,
}

/// This rank's lane of a chunk that a peer has published.
#[derive(Clone, Debug)]
pub struct Chunk {
    writer: usize,
    slot: usize,
    state: State,
    lane: Range<usize>,
}

/// Why a chunk has not been found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfound {
    /// The peer has not published it.
    Absent,
    /// The peer has made that call or an earlier one differently.
    Differing,
    /// The lane lies outside the chunk's memory.
    Malformed,
}

/// What is known of any chunk in the region.
pub struct Published {
    /// The rank that has published it.
    pub peer: u32,
    /// Its group.
    pub group: GroupId,
    /// Its call.
    pub call: u64,
    /// The signature of that call.
    pub signature: [u64; 4],
    /// What [`Region::release`] takes. Its lane is empty.
    pub chunk: Chunk,
}

impl Region {
    /// Makes the memory of a region.
    pub fn create(geometry: &Geometry) -> io::Result<OwnedFd> {
        file::create(geometry.bytes())
    }

    /// Maps that memory for rank `me`. `ranks` are all who share it, in ascending order.
    pub fn open(
        file: &OwnedFd,
        geometry: Geometry,
        ranks: &[u32],
        me: u32,
        doorbell: Box<dyn Doorbell>,
    ) -> io::Result<Self> {
        assert_eq!(ranks.len(), geometry.ranks);
        let mut indexes = vec![u16::MAX; ranks[ranks.len() - 1] as usize + 1];
        (0..).zip(ranks).for_each(|(index, &rank)| indexes[rank as usize] = index);
        let (words, me) = (file::map(file, geometry.bytes())?, indexes[me as usize].into());
        Ok(Self {
            protocol: Protocol { words, geometry, me },
            slots: Slots::new(&geometry),
            copier: Copier::new(),
            doorbell,
            ranks: ranks.into(),
            indexes: indexes.into(),
            peers: vec![Peer::default(); ranks.len()].into(),
            gone: vec![false; ranks.len()].into(),
            moves: 0,
        })
    }

    /// The most that one chunk holds.
    #[inline]
    pub fn slot_bytes(&self) -> usize {
        self.protocol.geometry.slot_bytes()
    }

    /// Publishes a chunk for `readers`, each of which comes with the length of its part. `fill` writes the chunk, with
    /// the function that it is given. [`wake`](Self::wake) must follow.
    #[inline]
    pub fn publish(
        &mut self,
        chunk: &Outgoing,
        readers: impl Iterator<Item = (u32, usize)> + Clone,
        fill: impl FnOnce(&mut [u8], CopyFn),
    ) -> Result<(), Unpublished> {
        let Outgoing {
            ref label,
            signature: [a, b, c, d],
            lanes: (stride, lanes),
            stages,
            is_last,
        } = *chunk;
        for (peer, _) in readers.clone() {
            if self.has_left(peer) || self.gone[self.index(peer)] {
                return Err(Unpublished::Later);
            }
        }
        let (index, area, slot) =
            self.slots.take(&self.protocol, (label, stride * lanes, stages), &self.gone)?;
        for (peer, len) in readers {
            let reader = self.indexes[peer as usize];
            slot.readers.push(reader);
            self.peers[usize::from(reader)].sent += HEADER_BYTES + len as u64;
        }
        let details = [a, b, c, d, label.group.family, label.group.serial];
        let is_new = std::mem::replace(&mut slot.details, details) != details;
        let (protocol, state) = (&mut self.protocol, State::new(slot.ticket, stride, area));
        slot.is_kept = !is_last;
        let room = protocol.geometry.area(protocol.me, index, area).expect("the buffer was free");
        assert!(stride * lanes <= room.len(), "a chunk is larger than a slot");
        // Readers poll the header's line, so all its stores are kept together.
        if area == Area::Inline {
            protocol.retract(index);
        }
        // SAFETY: the area was free. So its readers have released it, or will disregard what they read of it.
        self.copier.fill(
            unsafe { protocol.words.bytes_mut(room.start..room.start + stride * lanes) },
            fill,
        );
        if area != Area::Inline {
            protocol.retract(index);
        }
        protocol.publish(index, state, label, is_new.then_some(&details));
        self.note_move();
        Ok(())
    }

    /// Looks for a peer's chunk, and for lane number `lane` in it.
    #[inline]
    pub fn find(&self, peer: u32, label: &Label, lane: u32) -> Result<Chunk, Unfound> {
        let writer = self.index(peer);
        let (slot, state) = self.scan(writer, label, false)?;
        let area =
            self.protocol.geometry.area(writer, slot, state.area()).ok_or(Unfound::Malformed)?;
        let start = area.start + lane as usize * state.stride();
        let lane = start..start + state.stride();
        if lane.end <= area.end {
            Ok(Chunk { writer, slot, state, lane })
        } else {
            Err(Unfound::Malformed)
        }
    }

    /// Polls the slot in which a peer's next chunk is most likely to come, for a moment or until it may hold that chunk.
    /// This notices the chunk sooner than [`find`](Self::find), which looks at every slot.
    #[inline]
    pub fn spin_for(&self, peer: u32, label: &Label) {
        let writer = self.index(peer);
        let slot = self.peers[writer].next & (self.protocol.geometry.slots - 1);
        let _ = (0..SPINS).any(|_| self.protocol.may_hold(writer, slot, label));
    }

    /// Whether a peer has published its messages as far as the label's offset.
    pub fn reaches(&self, peer: u32, label: &Label) -> bool {
        self.scan(self.index(peer), label, true).is_ok()
    }

    /// The bytes of a chunk. They mean nothing unless [`release`](Self::release) then returns true.
    #[inline]
    pub fn bytes(&self, chunk: &Chunk) -> &[u8] {
        // SAFETY: the writer has published them, and leaves them alone until they are released. Only after it has
        // given up this rank or the call can they change, as they can under any faulty peer. Callers then either treat
        // them as plain numbers and discard the result, or copy them before any check or user's code sees them.
        unsafe { self.protocol.words.bytes(chunk.lane.clone()) }
    }

    /// Gives a chunk back, of which `len` bytes were for this rank. Returns false if its writer had already taken it
    /// back. [`wake`](Self::wake) must follow.
    #[inline]
    pub fn release(&mut self, chunk: &Chunk, len: usize) -> bool {
        let peer = &mut self.peers[chunk.writer];
        (peer.next, peer.received) = (chunk.slot + 1, peer.received + HEADER_BYTES + len as u64);
        let is_intact = self.protocol.release(chunk.writer, chunk.slot, chunk.state);
        self.note_move();
        is_intact
    }

    /// Gives back a chunk that this rank will never read, if it was for this rank at all.
    pub fn discard(&mut self, published: &Published) {
        let Chunk { writer, slot, state, .. } = published.chunk;
        if !self.protocol.has_released(writer, slot, state) {
            self.protocol.release(writer, slot, state);
            self.note_move();
            self.wake([published.peer]);
        }
    }

    /// Wakes those of `peers` that sleep, and may be waiting for what this rank has published or released.
    #[inline]
    pub fn wake(&self, peers: impl IntoIterator<Item = u32>) {
        let indexes = peers.into_iter().map(|peer| self.index(peer));
        self.protocol.take_sleepers(indexes, false).for_each(|index| self.doorbell.ring(index));
    }

    /// Asks to be woken by one peer, or by any. The caller must then look again for what it waits for.
    pub fn arm(&self, awaited: Option<u32>) {
        self.protocol.arm(awaited.map(|peer| self.index(peer)));
    }

    /// What wakes this rank.
    pub fn doorbell(&self) -> &dyn Doorbell {
        &*self.doorbell
    }

    /// The chunks in the peers' slots, whether or not they have been read.
    pub fn published(&self) -> impl Iterator<Item = Published> {
        (0..self.all_slots()).filter_map(|number| self.published_in(number))
    }

    /// The groups that have chunks in the slots, this rank's included. A group may come many times.
    pub fn groups(&self) -> impl Iterator<Item = GroupId> {
        self.published().map(|chunk| chunk.group).chain(self.slots.groups())
    }

    /// How many slots all ranks have together.
    pub fn all_slots(&self) -> usize {
        self.ranks.len() * self.protocol.geometry.slots
    }

    /// The chunk in one of those, unless that is empty or this rank's own.
    pub fn published_in(&self, number: usize) -> Option<Published> {
        let slots = self.protocol.geometry.slots;
        let (writer, slot) = (
            Some(number >> slots.ilog2()).filter(|&one| one != self.protocol.me)?,
            number & (slots - 1),
        );
        let (state, call, [signature @ .., family, serial]) =
            self.protocol.inspect(writer, slot)?;
        let (group, chunk) =
            (GroupId { family, serial }, Chunk { writer, slot, state, lane: 0..0 });
        Some(Published { peer: self.ranks[writer], group, call, signature, chunk })
    }

    /// How many chunks this rank has published or released.
    #[inline]
    pub fn moves(&self) -> u64 {
        self.moves
    }

    /// A number that changes whenever any rank publishes or releases a chunk.
    pub fn activity(&self) -> u64 {
        let Protocol { words, geometry, .. } = &self.protocol;
        (0..geometry.ranks)
            .map(|rank| words.load(geometry.activity(rank), Ordering::Acquire))
            .fold(0, u64::wrapping_add)
    }

    /// Gives up this rank's chunks of the group's calls that have `failed`.
    pub fn abandon(&mut self, group: GroupId, failed: impl Fn(u64) -> bool) {
        self.slots.abandon(group, failed);
        self.note_move();
    }

    /// Notes that a rank, which need not be of this host, will release nothing more.
    pub fn forget(&mut self, peer: u32) {
        if let Ok(index) = self.ranks.binary_search(&peer) {
            self.gone[index] = true;
            self.note_move();
        }
    }

    /// Shows the peers that this rank is leaving the job.
    pub fn leave(&self) {
        let Protocol { words, geometry, me } = &self.protocol;
        words.store(geometry.has_left(*me), 1, Ordering::Release);
        self.protocol
            .take_sleepers(0..geometry.ranks, true)
            .for_each(|index| self.doorbell.ring(index));
    }

    /// Whether a peer is leaving the job, or has left it.
    #[inline]
    pub fn has_left(&self, peer: u32) -> bool {
        self.protocol.words.load(self.protocol.geometry.has_left(self.index(peer)), Relaxed) != 0
    }

    /// Whether that holds for any rank.
    pub fn has_any_left(&self) -> bool {
        self.ranks.iter().any(|&rank| self.has_left(rank))
    }

    /// What this rank has exchanged with each peer, if anything.
    pub fn traffic(&self) -> impl Iterator<Item = (u32, RailTraffic)> {
        let used =
            self.ranks.iter().zip(&self.peers).filter(|(_, peer)| peer.sent + peer.received > 0);
        used.map(|(&rank, &Peer { sent, received, .. })| {
            (
                rank,
                RailTraffic {
                    path: file::PATH.into(),
                    medium: Medium::Shm,
                    sent,
                    received,
                    is_up: true,
                    is_relayed: false,
                },
            )
        })
    }

    #[inline]
    fn scan(
        &self,
        writer: usize,
        label: &Label,
        or_earlier: bool,
    ) -> Result<(usize, State), Unfound> {
        let (slots, first) = (self.protocol.geometry.slots, self.peers[writer].next);
        for slot in (first..first + slots).map(|slot| slot & (slots - 1)) {
            match self.protocol.look(writer, slot, label, or_earlier) {
                Holding::Chunk(state) => return Ok((slot, state)),
                Holding::Differing => return Err(Unfound::Differing),
                Holding::Other => {}
            }
        }
        Err(Unfound::Absent)
    }

    #[inline]
    fn index(&self, peer: u32) -> usize {
        self.indexes[peer as usize].into()
    }

    #[inline]
    fn note_move(&mut self) {
        let Protocol { words, geometry, me } = &self.protocol;
        self.moves += 1;
        words.store(geometry.activity(*me), self.moves, Ordering::Release);
    }
}

impl Chunk {
    /// The length of its lane. The last chunk of a message may hold less.
    #[inline]
    pub fn lane_bytes(&self) -> usize {
        self.lane.len()
    }
}

impl Words for Mapping {
    #[inline]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.word(offset).load(order)
    }

    #[inline]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.word(offset).store(value, order);
    }

    #[inline]
    fn swap(&self, offset: usize, value: u64) -> u64 {
        self.word(offset).swap(value, Relaxed)
    }

    #[inline]
    fn fence(&self, order: Ordering) {
        std::sync::atomic::fence(order);
    }
}
