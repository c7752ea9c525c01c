//! A rank's links, by peer.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use ringway_transport::connection::{Connection, Medium, Readiness};
use ringway_transport::link::{
    self, Fate, GroupId, Header, Kind, LEAST_TARGET_BYTES, Payloads, Position, ReplayPool,
};

use super::arena::{Arena, Room};
use crate::operation::GroupKey;

/// The replay pool holds this many segments, which is a little more than all of one group's eager credit.
const POOL_SEGMENTS: usize = 18;
const LEAST_POOL_BYTES: usize = 4 << 10;

pub type Body = link::Body<Payload>;
pub type Link = link::Link<Payload, (GroupKey, Route)>;

/// Where a queued frame's payload lies.
#[derive(Clone, Copy)]
pub enum Payload {
    /// From `offset` on in the data that a step of a collective sends.
    Step { group: GroupKey, position: Position, step: u32, offset: usize },
    /// From `offset` on in the buffer of a point-to-point transfer.
    Transfer { group: GroupKey, key: usize, offset: usize },
}

/// Where an incoming frame's payload goes.
pub enum Route {
    Discard,
    /// Straight from the connection into this step's blocks.
    Place(u32),
    /// Into this step's blocks as it arrives, through the reduction kernel.
    Reduce(u32),
    /// Straight from the connection into the buffer of this receive.
    Deliver(usize),
    /// Into the arena, because its step is not ready or it must be checked whole first.
    Hold(Room),
}

#[derive(Default)]
pub struct Links {
    /// For every rank of the job, its link once that has been used, and whether it is in `dirty`.
    by_peer: Vec<Option<Box<(Link, bool)>>>,
    used: Vec<u32>,
    connected: Vec<(u32, Medium)>,
    /// The links that may have something to write.
    dirty: VecDeque<u32>,
    /// The links that need their first connection.
    wanted: VecDeque<u32>,
    /// How many frames have arrived from all peers, apart from mere updates, acknowledgements and targets.
    frames_received: u64,
    pool: ReplayPool,
    /// The links that may owe an acknowledgement, and since when the first of them has.
    owing: Vec<u32>,
    owing_since: Option<Instant>,
    /// The peers that have been sent a goodbye, and have yet to acknowledge it.
    unacknowledged_goodbyes: BTreeSet<u32>,
}

impl Links {
    /// Frames of up to `segment_bytes`, which include all eager ones, may be copied until they are acknowledged.
    pub(super) fn new(ranks: u32, segment_bytes: usize) -> Self {
        let pool_bytes = (POOL_SEGMENTS * segment_bytes).max(LEAST_POOL_BYTES);
        let pool = ReplayPool::new(pool_bytes, segment_bytes);
        Self { by_peer: (0..ranks).map(|_| None).collect(), pool, ..Self::default() }
    }

    #[inline]
    pub fn get(&self, peer: u32) -> Option<&Link> {
        self.by_peer[peer as usize].as_ref().map(|entry| &entry.0)
    }

    /// Every link that has been used, with its peer.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &Link)> {
        self.used.iter().filter_map(|&peer| Some((peer, self.get(peer)?)))
    }

    pub fn connected(&self) -> &[(u32, Medium)] {
        &self.connected
    }

    /// The peers whose links have had a connection, and are not closed.
    pub fn open(&self) -> impl Iterator<Item = u32> {
        let is_open = |(_, link): &(_, &Link)| link.has_been_connected() && !link.is_closed();
        self.iter().filter(is_open).map(|(peer, _)| peer)
    }

    pub fn is_connected(&self, peer: u32) -> bool {
        self.get(peer).is_some_and(Link::is_connected)
    }

    pub fn generation(&self, peer: u32) -> u32 {
        self.get(peer).map_or(0, |link| link.offsets().generation)
    }

    /// Whether an adapter may still be reading the payload of a cancelled frame.
    pub fn reads_cancelled(&self) -> bool {
        self.iter().any(|(_, link)| link.reads_cancelled().is_some())
    }

    /// When a byte last arrived on any link.
    pub fn last_read(&self) -> Option<Instant> {
        self.iter().filter_map(|(_, link)| link.last_read()).max()
    }

    /// A link's connection to sleep on, and whether the link has anything to write.
    pub fn readiness(&mut self, peer: u32) -> Option<(&mut dyn Readiness, bool)> {
        let link = self.link(peer);
        let has_output = link.has_output();
        Some((link.readiness()?, has_output))
    }

    /// The next link that needs its first connection.
    #[inline]
    pub fn next_wanted(&mut self) -> Option<u32> {
        self.wanted.pop_front()
    }

    /// As [`link::Link::drain`].
    pub fn drain(&mut self, peer: u32) {
        self.link(peer).drain();
    }

    /// As [`link::Link::stop_sending`].
    pub fn stop_sending(&mut self, peer: u32) {
        self.link(peer).stop_sending();
    }

    /// As [`link::Link::acknowledge`].
    pub fn acknowledge(&mut self, peer: u32) {
        self.link(peer).acknowledge();
        self.mark_dirty(peer);
    }

    /// Notes that a link has come to owe an acknowledgement.
    #[inline]
    pub(super) fn note_owing(&mut self, peer: u32, now: Instant) {
        if !self.owing.contains(&peer) {
            self.owing.push(peer);
            self.owing_since.get_or_insert(now);
        }
    }

    #[inline]
    pub(super) fn owing_since(&self) -> Option<Instant> {
        self.owing_since
    }

    /// Queues the acknowledgements that are owed, and that no other frame has carried meanwhile.
    #[inline]
    pub fn acknowledge_owed(&mut self) {
        self.owing_since = None;
        while let Some(peer) = self.owing.pop() {
            if self.link(peer).owes_acknowledgement() {
                self.acknowledge(peer);
            }
        }
    }

    /// As [`link::Link::request_acknowledgement`].
    pub fn request_acknowledgement(&mut self, peer: u32) {
        self.link(peer).request_acknowledgement();
        self.mark_dirty(peer);
    }

    /// Queues this rank's last frame to `peer`, unless the link takes no more frames.
    pub fn send_goodbye(&mut self, peer: u32, cause: Vec<u8>) {
        if !self.link(peer).is_draining() {
            let mut header = Header::new(Kind::Goodbye);
            header.wants_ack = 1;
            self.send_owned(peer, header, cause);
            self.drain(peer);
            self.unacknowledged_goodbyes.insert(peer);
        }
    }

    #[inline]
    pub fn awaits_goodbye_ack(&self, peer: u32) -> bool {
        !self.unacknowledged_goodbyes.is_empty() && self.unacknowledged_goodbyes.contains(&peer)
    }

    /// Tells `peer` that this rank has closed a group. The frame follows all that was sent in the group.
    pub fn send_closed(&mut self, peer: u32, group: GroupId, cause: Vec<u8>) {
        let mut header = Header::new(Kind::Closed);
        header.group = group;
        self.send_owned(peer, header, cause);
    }

    /// Queues a frame. A closed link drops it, and its operation then waits until its group is stopped.
    #[inline]
    pub(super) fn send(&mut self, peer: u32, header: Header, body: Body) {
        let frames_received = self.frames_received;
        let (link, dirty) = self.entry(peer);
        let wanted = link.request().then_some(peer);
        link.push(header, body, frames_received);
        if !std::mem::replace(dirty, true) {
            self.dirty.push_back(peer);
        }
        wanted.inspect(|&wanted| self.wanted.push_back(wanted));
    }

    /// Whether it is worth offering targets to `peer`, which need not be a rank.
    #[inline]
    pub(super) fn take_targets(&self, peer: u32) -> bool {
        let entry = self.by_peer.get(peer as usize).and_then(Option::as_ref);
        entry.is_some_and(|entry| entry.0.takes_targets())
    }

    /// Offers `peer` a target for each registered piece of some data's `len` bytes, which `data` names. `place` gives
    /// the piece that begins at an offset.
    ///
    /// # Safety
    ///
    /// As for [`link::Link::offer_target`].
    #[allow(unsafe_code)]
    #[inline]
    pub(super) unsafe fn offer_targets<T>(
        &mut self,
        peer: u32,
        (mut data, len): (Header, usize),
        owner: &mut T,
        place: impl Fn(&mut T, usize) -> &mut [u8],
    ) {
        while len - data.offset as usize >= LEAST_TARGET_BYTES && self.take_targets(peer) {
            let piece = place(owner, data.offset as usize);
            let piece_len = piece.len().min(len - data.offset as usize);
            // SAFETY: the caller has promised the same.
            let target = unsafe { self.link(peer).offer_target(data, &mut piece[..piece_len]) };
            target.into_iter().for_each(|target| self.send(peer, target, Body::EMPTY));
            data.offset += piece_len as u64;
        }
    }

    /// Asks for a connection to `peer`, if this is the link's first use, and returns whether it is.
    #[inline]
    pub fn need(&mut self, peer: u32) -> bool {
        let is_first = self.link(peer).request();
        if is_first {
            self.wanted.push_back(peer);
        }
        is_first
    }

    /// As [`link::Link::attach`].
    pub(super) fn attach(
        &mut self,
        peer: u32,
        connection: Box<dyn Connection>,
        generation: u32,
        relayed: bool,
    ) -> bool {
        let medium = connection.medium();
        let attached = self.link(peer).attach(connection, generation, relayed);
        if attached {
            self.connected.retain(|&(other, _)| other != peer);
            self.connected.push((peer, medium));
            self.mark_dirty(peer);
        }
        attached
    }

    pub(super) fn disconnect(&mut self, peer: u32) {
        self.connected.retain(|&(other, _)| other != peer);
        self.link(peer).disconnect();
    }

    /// As [`link::Link::close`].
    pub(super) fn close(
        &mut self,
        peer: u32,
        arena: &mut Arena,
        report: impl FnMut(Payload, usize, Fate),
    ) {
        self.connected.retain(|&(other, _)| other != peer);
        self.unacknowledged_goodbyes.remove(&peer);
        let (link, pool) = self.with_pool(peer);
        if let Some((_, Route::Hold(room))) = link.close(pool, report) {
            arena.release(room);
        }
    }

    /// Has every link let go of a group's payloads.
    pub(super) fn cancel(&mut self, group: GroupId, payloads: &impl Payloads<Payload>) {
        for index in 0..self.used.len() {
            self.link(self.used[index]).cancel(group, payloads);
            self.mark_dirty(self.used[index]);
        }
    }

    #[inline]
    pub(super) fn count_frame(&mut self, kind: Kind) {
        self.frames_received += u64::from(!matches!(
            kind,
            Kind::Update | Kind::Ack | Kind::StepTarget | Kind::MessageTarget
        ));
    }

    /// Has the next flush write to a link, if it has anything to write.
    #[inline]
    pub fn mark_dirty(&mut self, peer: u32) {
        let (link, dirty) = self.entry(peer);
        if link.has_output() && !std::mem::replace(dirty, true) {
            self.dirty.push_back(peer);
        }
    }

    #[inline]
    pub fn has_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    #[inline]
    pub(super) fn pop_dirty(&mut self) -> Option<u32> {
        let peer = self.dirty.pop_front()?;
        self.entry(peer).1 = false;
        Some(peer)
    }

    #[inline]
    pub(super) fn with_pool(&mut self, peer: u32) -> (&mut Link, &mut ReplayPool) {
        self.entry(peer);
        let entry = self.by_peer[peer as usize].as_mut().expect("it has just been made");
        (&mut entry.0, &mut self.pool)
    }

    #[inline]
    pub(super) fn link(&mut self, peer: u32) -> &mut Link {
        &mut self.entry(peer).0
    }

    #[inline]
    fn entry(&mut self, peer: u32) -> &mut (Link, bool) {
        self.by_peer[peer as usize].get_or_insert_with(|| {
            self.used.push(peer);
            Box::default()
        })
    }

    fn send_owned(&mut self, peer: u32, mut header: Header, bytes: Vec<u8>) {
        header.len = bytes.len() as u32;
        self.send(peer, header, Body::Owned(bytes));
    }
}
