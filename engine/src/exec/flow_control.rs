//! Flow control between two ranks within one group.
//!
//! A collective's data goes out in one of two ways, and either way the receiver has room for it:
//!
//! - *Granted*: the receiver has said that its window is open. It opens only as many windows as it
//!   could hold the data of, and in the same order as every other rank.
//! - *Eager*: the data is small, and is paid for with credit that the receiver returns as it consumes.
//!
//! Every frame carries the sender's grant and returned credit, so ranks that send both ways need no frames
//! for flow control. A receiver grants a window unasked if it is large or one of many. For any other window,
//! a sender without credit asks, unless its credit is sure to come back. The oldest window is open on every
//! rank that has made the call, and needs no credit. So no group can stall itself, or another group.

use std::collections::VecDeque;

use ringway_transport::link::{GroupId, Header, Kind, Position};
use rustc_hash::FxHashMap;

use super::arena::{Arena, Room};
use super::event::{Error, Result};
use super::links::{Body, Links};
use crate::operation::MAX_IN_FLIGHT;

/// What an eager frame costs beyond its payload. It bounds their number as well as their bytes.
const FRAME_COST: usize = 4 << 10;
/// What a rank may have to hold of one group's eager frames, from all its peers together, unless
/// that would leave each of them less than [`MIN_EAGER_BYTES`] a message.
const GROUP_BUDGET: usize = 4 << 20;
const MIN_EAGER_BYTES: usize = 8 << 10;
const MAX_EAGER_BYTES: usize = 256 << 10;
/// More than any honest peer can make us hold in granted windows.
const MAX_HELD_BYTES: usize = 64 << 20;

/// One group's flow control with all its peers.
pub struct FlowControl {
    group: GroupId,
    /// The longest eager message. Both ends derive it from the size of the group.
    eager_bytes: usize,
    /// The next window to open. This rank grants every window before it.
    frontier: Position,
    /// One channel for each peer that has been used, with that peer's number in the job.
    channels: Vec<(u32, Channel)>,
    /// Each peer's index in `channels`, and the index that was last looked up.
    indexes: FxHashMap<u32, usize>,
    last: usize,
    /// Peers that may be owed an update.
    touched: Vec<u32>,
}

/// What may be done with a step's data.
pub enum Admission {
    /// It may go now, in frames of this kind.
    Send(Kind),
    /// The step is parked until the peer's next frame, and the peer must be asked for a grant.
    RequestGrant,
    /// The step is parked, and the grant or the credit will come unasked.
    Wait,
}

#[derive(Default)]
struct Channel {
    /// Credit that we have spent and not had back.
    spent: usize,
    /// The latest window that it was spent on. A point-to-point message counts as later than all windows,
    /// since it may never be received.
    spent_on: Position,
    /// The peer has opened every window before this.
    granted: Position,
    /// We have asked for every window before this.
    asked: Position,
    /// The steps whose sends are ready, but have neither grant nor credit.
    parked: VecDeque<(Position, u32)>,

    /// Credit that the peer has spent and not had back.
    owed: usize,
    /// The part of that credit whose frames we have consumed.
    freed: usize,
    /// The last grant that we sent.
    told: Position,
    /// The peer needs to hear of every window before this.
    wanted: Position,
    /// Frames that wait for their steps.
    held: VecDeque<(Header, Room)>,
    held_bytes: usize,
    /// How many of the peer's requests to send no receive has matched.
    unmatched: usize,
}

impl FlowControl {
    /// Until the group's size is known here, peers get the credit of the smallest group.
    pub fn new(group: GroupId) -> Self {
        let (frontier, channels, indexes, last, touched) = Default::default();
        Self { group, eager_bytes: MAX_EAGER_BYTES, frontier, channels, indexes, last, touched }
    }

    pub fn set_size(&mut self, ranks: usize, segment_bytes: usize) {
        let share = GROUP_BUDGET / 2 / ranks.max(2).saturating_sub(1);
        self.eager_bytes = share.clamp(MIN_EAGER_BYTES, MAX_EAGER_BYTES).min(segment_bytes);
    }

    pub fn group(&self) -> GroupId {
        self.group
    }

    pub fn eager_bytes(&self) -> usize {
        self.eager_bytes
    }

    /// Whether any frame has been sent, received or expected.
    pub fn is_used(&self) -> bool {
        !self.channels.is_empty()
    }

    pub fn frontier(&self) -> Position {
        self.frontier
    }

    /// Grants every window before `frontier`, on the next frame to each peer.
    pub fn grant(&mut self, frontier: Position) {
        self.frontier = frontier;
    }

    /// Queues a frame, with our grant and the credit that we owe.
    #[inline]
    pub fn send(&mut self, peer: u32, mut header: Header, body: Body, links: &mut Links) {
        (header.group, header.grant) = (self.group, self.frontier);
        let channel = self.channel(peer);
        (channel.told, header.credit) = (header.grant, channel.freed as u32);
        channel.owed -= std::mem::take(&mut channel.freed);
        links.send(peer, header, body);
    }

    /// Decides whether a step's `len` bytes may go now. If they go eagerly, this pays for them. `is_expected` is
    /// false for a message that the peer looks for in shared memory, and so grants only if it is asked.
    #[inline]
    pub fn admit(
        &mut self,
        peer: u32,
        position: Position,
        (step, len): (u32, usize),
        is_expected: bool,
    ) -> Admission {
        let eager_bytes = self.eager_bytes;
        let channel = self.channel(peer);
        if position < channel.granted {
            return Admission::Send(Kind::Granted);
        } else if channel.pay(position, len, eager_bytes) {
            return Admission::Send(Kind::Eager);
        }
        channel.parked.push_back((position, step));
        let comes_unasked = position.window > 0 || len > eager_bytes;
        // Earlier windows end without this one, and then return over half of the credit at once. Asking
        // would bring the credit back in ever smaller pieces.
        let credit_is_coming = channel.spent_on < position;
        if (is_expected && (comes_unasked || credit_is_coming)) || position < channel.asked {
            return Admission::Wait;
        }
        channel.asked = position.next();
        Admission::RequestGrant
    }

    /// Pays for a point-to-point message of `len` bytes to go eagerly, and returns whether it may.
    #[inline]
    pub fn admit_message(&mut self, peer: u32, len: usize) -> bool {
        let eager_bytes = self.eager_bytes;
        self.channel(peer).pay(Position { call: u64::MAX, window: 0 }, len, eager_bytes)
    }

    /// Takes an incoming frame's grant and credit, and charges the frame if it is eager. The steps that
    /// were parked go to `ready`, to try again.
    #[inline]
    pub fn receive(
        &mut self,
        peer: u32,
        header: &Header,
        ready: &mut VecDeque<(Position, u32)>,
    ) -> Result {
        let limit = credit(self.eager_bytes);
        let refuse = |what| Err(Error::Violation(peer, what));
        self.update(peer, |channel| {
            channel.granted = channel.granted.max(header.grant);
            let Some(spent) = channel.spent.checked_sub(header.credit as usize) else {
                return refuse("credit that it was not owed");
            };
            channel.spent = spent;
            match header.kind() {
                Some(Kind::RequestGrant) => {
                    channel.wanted = channel.wanted.max(header.position.next())
                }
                Some(Kind::Eager | Kind::EagerMessage) => channel.owed += cost(header),
                Some(Kind::RequestToSend) => channel.unmatched += 1,
                _ => {}
            }
            if channel.owed > limit || channel.held_bytes > MAX_HELD_BYTES {
                return refuse("more data than it had credit for");
            } else if channel.unmatched > MAX_IN_FLIGHT {
                return refuse("more messages than it may have in progress");
            } else if !channel.parked.is_empty() {
                ready.extend(channel.parked.drain(..));
            }
            Ok(())
        })
    }

    /// Notes that `peer` will send in the window at `position`, and whether it will need the grant.
    #[inline]
    pub fn expect(&mut self, peer: u32, position: Position, needs_grant: bool) {
        let wanted = if needs_grant { position.next() } else { Position::default() };
        self.update(peer, |channel| channel.wanted = channel.wanted.max(wanted));
    }

    /// Notes that a window has opened in which `peer` sends no frame, unless it has asked to.
    #[inline]
    pub fn expect_none(&mut self, peer: u32) {
        if self.existing_channel(peer).is_some() {
            self.update(peer, |_| ());
        }
    }

    /// Frees the credit that a frame took, now that its payload has reached its place.
    #[inline]
    pub fn consumed(&mut self, peer: u32, header: &Header) {
        if let Some(Kind::Eager | Kind::EagerMessage) = header.kind() {
            self.update(peer, |channel| channel.freed += cost(header));
        }
    }

    /// Notes that a receive has matched one of `peer`'s requests to send.
    pub fn matched(&mut self, peer: u32) {
        self.channel(peer).unmatched -= 1;
    }

    /// Sends grants and credit to the peers that need them, and that no data frame has carried them to.
    #[inline]
    pub fn send_updates(&mut self, links: &mut Links) {
        while let Some(peer) = self.touched.pop() {
            let (frontier, eager_bytes) = (self.frontier, self.eager_bytes);
            if self.channel(peer).owes_update(frontier, eager_bytes) {
                self.send(peer, Header::new(Kind::Update), Body::EMPTY, links);
            }
        }
    }

    /// Keeps a frame until its step is ready.
    pub fn hold(&mut self, peer: u32, header: Header, room: Room) {
        let channel = self.channel(peer);
        channel.held_bytes += cost(&header);
        channel.held.push_back((header, room));
    }

    /// Removes the oldest held frame of one of a window's transfers.
    #[inline]
    pub fn unhold(&mut self, peer: u32, transfer: (Position, u32)) -> Option<(Header, Room)> {
        let channel = self.existing_channel(peer)?;
        let index = channel.held.iter().position(|(h, _)| (h.position, h.ordinal) == transfer)?;
        channel.held.remove(index).inspect(|(header, _)| channel.held_bytes -= cost(header))
    }

    /// The held frames of one of a window's transfers.
    #[inline]
    pub fn held(
        &self,
        peer: u32,
        transfer: (Position, u32),
    ) -> impl Iterator<Item = &(Header, Room)> {
        let channel = self.indexes.get(&peer).map(|&index| &self.channels[index].1);
        channel
            .into_iter()
            .flat_map(|one| &one.held)
            .filter(move |(h, _)| (h.position, h.ordinal) == transfer)
    }

    /// Whether those frames are as long as the transfer.
    #[inline]
    pub fn holds_all(&self, peer: u32, transfer: (Position, u32), len: usize) -> bool {
        let lengths = self.held(peer, transfer).map(|(header, _)| header.len as usize);
        lengths.reduce(|sum, len| sum + len) == Some(len)
    }

    /// For each peer that has sent frames ahead for `call`, the first of them.
    #[inline]
    pub fn held_for(&self, call: u64) -> impl Iterator<Item = (u32, &Header)> {
        self.channels.iter().filter_map(move |(peer, channel)| {
            Some((*peer, &channel.held.iter().find(|(header, _)| header.position.call == call)?.0))
        })
    }

    pub fn clear(&mut self, arena: &mut Arena) {
        let held = self.channels.drain(..).flat_map(|(_, channel)| channel.held);
        held.for_each(|(_, room)| arena.release(room));
        self.indexes.clear();
        self.touched.clear();
    }

    /// Changes a channel, and notes if its peer is then owed an update.
    #[inline]
    fn update<T>(&mut self, peer: u32, change: impl FnOnce(&mut Channel) -> T) -> T {
        let (frontier, eager_bytes) = (self.frontier, self.eager_bytes);
        let channel = self.channel(peer);
        let result = change(channel);
        if channel.owes_update(frontier, eager_bytes) && self.touched.last() != Some(&peer) {
            self.touched.push(peer);
        }
        result
    }

    #[inline]
    fn channel(&mut self, peer: u32) -> &mut Channel {
        if self.channels.get(self.last).is_none_or(|(last, _)| *last != peer) {
            self.look_up(peer);
        }
        &mut self.channels[self.last].1
    }

    #[inline]
    fn existing_channel(&mut self, peer: u32) -> Option<&mut Channel> {
        if self.channels.get(self.last)?.0 != peer {
            self.last = *self.indexes.get(&peer)?;
        }
        Some(&mut self.channels[self.last].1)
    }

    /// Points `last` at a peer's channel, which is made at its first use.
    #[inline(never)]
    fn look_up(&mut self, peer: u32) {
        self.last = *self.indexes.entry(peer).or_insert_with(|| {
            let parked = VecDeque::with_capacity(8);
            let held = VecDeque::with_capacity(credit(self.eager_bytes) / FRAME_COST);
            self.channels.push((peer, Channel { parked, held, ..Channel::default() }));
            self.channels.len() - 1
        });
    }
}

impl Channel {
    #[inline]
    fn pay(&mut self, position: Position, len: usize, eager_bytes: usize) -> bool {
        let affordable = len <= eager_bytes && self.spent + len + FRAME_COST <= credit(eager_bytes);
        if affordable {
            self.spent_on = if self.spent == 0 { position } else { self.spent_on.max(position) };
            self.spent += len + FRAME_COST;
        }
        affordable
    }

    #[inline]
    fn owes_update(&self, frontier: Position, eager_bytes: usize) -> bool {
        self.told < self.wanted.min(frontier) || self.freed >= credit(eager_bytes) / 2
    }
}

/// One direction's credit, which pays for two of the longest eager messages.
fn credit(eager_bytes: usize) -> usize {
    2 * (eager_bytes + FRAME_COST)
}

fn cost(header: &Header) -> usize {
    header.len as usize + FRAME_COST
}
