//! A rank's links, by peer.

use std::collections::VecDeque;
use std::time::Instant;

use ringway_transport::connection::{Connection, Medium, RailTraffic, Readiness};
use ringway_transport::link::{self, GroupId, Header, Kind, Payloads, Position};

use super::arena::{Arena, Room};
use crate::operation::GroupKey;

pub type Link = link::Link<Payload, (GroupKey, Route)>;

/// Where a queued frame's payload lies.
pub enum Payload {
    /// From `offset` on in the data that a step of a collective sends.
    Step {
        group: GroupKey,
        position: Position,
        step: u32,
        offset: usize,
    },
    /// From `offset` on in the buffer of a point-to-point transfer.
    Transfer {
        group: GroupKey,
        key: usize,
        offset: usize,
    },
    Owned(Vec<u8>),
    Empty,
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
    /// The links that need a connection, and its generation.
    wanted: VecDeque<(u32, u32)>,
    /// How many frames have arrived from all peers, apart from mere updates.
    frames_received: u64,
}

impl Links {
    pub(super) fn new(ranks: u32) -> Self {
        Self { by_peer: (0..ranks).map(|_| None).collect(), ..Self::default() }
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

    /// What each link's rails have carried, in order of peer.
    pub fn traffic(&self) -> Vec<(u32, Vec<RailTraffic>)> {
        let peers = 0..self.by_peer.len() as u32;
        peers.filter_map(|peer| Some((peer, self.get(peer)?.traffic()?))).collect()
    }

    /// A link's connection to sleep on, and whether the link has anything to write.
    pub fn readiness(&mut self, peer: u32) -> Option<(&mut dyn Readiness, bool)> {
        let link = self.link(peer);
        let has_output = link.has_output();
        Some((link.readiness()?, has_output))
    }

    /// The next link that needs a connection: its peer and its generation.
    #[inline]
    pub fn next_wanted(&mut self) -> Option<(u32, u32)> {
        self.wanted.pop_front()
    }

    /// As [`link::Link::attach`].
    pub fn attach(&mut self, peer: u32, connection: Box<dyn Connection>, relayed: bool) -> bool {
        let medium = connection.medium();
        let attached = self.link(peer).attach(connection, relayed);
        self.connected.extend(attached.then_some((peer, medium)));
        self.mark_dirty(peer);
        attached
    }

    pub fn stop_sending(&mut self, peer: u32) {
        self.link(peer).stop_sending();
    }

    pub fn reopen(&mut self, peer: u32, generation: u32) {
        self.link(peer).reopen(generation);
    }

    /// Queues this rank's last frame to `peer`.
    pub fn send_goodbye(&mut self, peer: u32, cause: Vec<u8>) {
        self.send_owned(peer, Header::new(Kind::Goodbye), cause);
    }

    /// Tells `peer` that this rank has closed a group. The frame follows all that was sent in the group.
    pub fn send_closed(&mut self, peer: u32, group: GroupId, cause: Vec<u8>) {
        let mut header = Header::new(Kind::Closed);
        header.group = group;
        self.send_owned(peer, header, cause);
    }

    /// Queues a frame. A closed link drops it, and its operation then waits until its group is stopped.
    #[inline]
    pub(super) fn send(&mut self, peer: u32, header: Header, payload: Payload) {
        let frames_received = self.frames_received;
        let (link, dirty) = self.entry(peer);
        let wanted = link.request().then(|| (peer, link.offsets().generation));
        link.push(header, payload, frames_received);
        if !std::mem::replace(dirty, true) {
            self.dirty.push_back(peer);
        }
        wanted.inspect(|&wanted| self.wanted.push_back(wanted));
    }

    /// Asks for a connection to `peer`, if this is the link's first use.
    #[inline]
    pub(super) fn need(&mut self, peer: u32) {
        if self.link(peer).request() {
            self.wanted.push_back((peer, self.generation(peer)));
        }
    }

    pub(super) fn close(&mut self, peer: u32, arena: &mut Arena) {
        self.connected.retain(|&(other, _)| other != peer);
        if let Some((_, Route::Hold(room))) = self.link(peer).close() {
            arena.release(room);
        }
    }

    /// Forgets a group's queued frames on every link.
    pub(super) fn cancel(&mut self, group: GroupId, payloads: &impl Payloads<Payload>) {
        for index in 0..self.used.len() {
            self.link(self.used[index]).cancel(group, payloads);
        }
    }

    #[inline]
    pub(super) fn count_frame(&mut self, kind: Kind) {
        self.frames_received += u64::from(kind != Kind::Update);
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
    pub(super) fn pop_dirty(&mut self) -> Option<(u32, &mut Link)> {
        let peer = self.dirty.pop_front()?;
        let (link, dirty) = self.entry(peer);
        *dirty = false;
        Some((peer, link))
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
        self.send(peer, header, Payload::Owned(bytes));
    }
}
