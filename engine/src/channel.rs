//! Flow control between two ranks within one group.
//!
//! A message goes out in one of two ways, and either way the receiver has room for it:
//!
//! - *Granted*: the receiver has said that its window is open. It opens only as many windows as it
//!   could hold the messages of, and in the same order as everyone else.
//! - *Eager*: it is small, and paid for from a budget that the receiver refills as it consumes.
//!
//! Every frame carries the sender's grant and returned credit, so ranks that talk both ways need no
//! frames for flow control. A receiver grants unasked the windows that are large or one of many;
//! for any other a sender without credit asks, unless its credit is sure to come back. The oldest window is open on every rank that has
//! made the call and needs no credit, so no group can stall itself, and none shares with another.

use std::collections::VecDeque;
use std::time::Instant;

use ringway_base::Fault;
use ringway_transport::link::{Header, Kind, Position};

use super::arena::Room;

/// What an eager frame costs beyond its payload. It bounds their number as well as their bytes.
const FRAME_COST: usize = 4 << 10;
/// What a rank may have to hold of one group's eager frames, from all its peers together, unless
/// that would leave each of them less than [`MIN_EAGER_BYTES`] a message.
const GROUP_BUDGET: usize = 4 << 20;
const MIN_EAGER_BYTES: usize = 8 << 10;
const MAX_EAGER_BYTES: usize = 256 << 10;
/// More than any honest peer can make us hold in granted windows.
const MAX_HELD_BYTES: usize = 64 << 20;

/// One direction's allowance of eager bytes. Both ends derive it from the size of the group.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    /// The longest eager message. The budget pays for two.
    pub(super) eager_bytes: usize,
}

impl Budget {
    /// For a group whose size is not known here yet.
    pub(super) const LARGEST: Self = Self { eager_bytes: MAX_EAGER_BYTES };

    pub(super) fn new(ranks: usize, segment_bytes: usize) -> Self {
        let share = GROUP_BUDGET / 2 / ranks.max(2).saturating_sub(1);
        Self { eager_bytes: share.clamp(MIN_EAGER_BYTES, MAX_EAGER_BYTES).min(segment_bytes) }
    }

    #[inline]
    fn total(self) -> usize {
        2 * (self.eager_bytes + FRAME_COST)
    }
}

/// A frame that waits for its step.
pub(super) struct Held {
    pub(super) header: Header,
    pub(super) room: Room,
}

pub(super) struct Channel {
    /// Credit that we have spent and not had back.
    spent: usize,
    /// The latest window that it was spent on. A message between two ranks counts as later than all,
    /// since nothing says that it will ever be received.
    spent_on: Position,
    /// The peer has opened every window before this.
    granted: Position,
    /// We have asked for every window before this.
    asked: Position,
    /// Sends that are ready, but may not go yet: their window and step.
    pub(super) parked: VecDeque<(Position, u32)>,

    /// Credit that the peer has spent and not had back.
    owed: usize,
    /// The part of that whose frames we have consumed.
    freed: usize,
    /// The last grant that we sent.
    told: Position,
    /// The peer needs to hear of every window before this.
    wanted: Position,
    held: VecDeque<Held>,
    held_bytes: usize,
    /// How many of its offers no receive has taken.
    pub(super) offers: usize,

    /// When the peer said that it has closed the group, and after which failure.
    pub(super) closed: Option<(Instant, Option<Fault>)>,
}

impl Channel {
    pub(super) fn new(budget: Budget) -> Self {
        let start = Position::default();
        Self {
            spent: 0,
            spent_on: start,
            granted: start,
            asked: start,
            parked: VecDeque::with_capacity(8),
            owed: 0,
            freed: 0,
            told: start,
            wanted: start,
            held: VecDeque::with_capacity(budget.total() / FRAME_COST),
            held_bytes: 0,
            offers: 0,
            closed: None,
        }
    }

    /// How a message of `len` bytes may go now, if it may. An eager one is paid for.
    #[inline]
    pub(super) fn admit(&mut self, position: Position, len: usize, budget: Budget) -> Option<Kind> {
        if position < self.granted {
            return Some(Kind::Granted);
        }
        self.pay(position, len, budget).then_some(Kind::Eager)
    }

    /// Pays for a message of `len` bytes between two ranks to go unasked, if it may.
    #[inline]
    pub(super) fn afford(&mut self, len: usize, budget: Budget) -> bool {
        self.pay(Position { call: u64::MAX, window: 0 }, len, budget)
    }

    #[inline]
    fn pay(&mut self, position: Position, len: usize, budget: Budget) -> bool {
        let affordable =
            len <= budget.eager_bytes && self.spent + len + FRAME_COST <= budget.total();
        if affordable {
            self.spent_on = if self.spent == 0 { position } else { self.spent_on.max(position) };
            self.spent += len + FRAME_COST;
        }
        affordable
    }

    /// Whether a message that was not admitted must ask for its grant. It is then taken as asked.
    pub(super) fn must_ask(&mut self, position: Position, len: usize, budget: Budget) -> bool {
        let comes_unasked = position.window > 0 || len > budget.eager_bytes;
        // Earlier windows end without this one, and then return over half of the budget at once. Asking
        // would bring it back in ever smaller pieces.
        let credit_is_coming = self.spent_on < position;
        let ask = !comes_unasked && !credit_is_coming && position >= self.asked;
        if ask {
            self.asked = position.next();
        }
        ask
    }

    /// Puts our grant and the credit that we owe on an outgoing frame.
    #[inline]
    pub(super) fn stamp(&mut self, header: &mut Header, frontier: Position) {
        (header.grant, self.told) = (frontier, frontier);
        header.credit = self.freed as u32;
        self.owed -= std::mem::take(&mut self.freed);
    }

    /// Takes the grant and credit of an incoming frame, and charges the frame if it is eager.
    #[inline]
    pub(super) fn hear(&mut self, header: &Header, budget: Budget) -> Result<(), &'static str> {
        self.granted = self.granted.max(header.grant);
        self.spent =
            self.spent.checked_sub(header.credit as usize).ok_or("credit that it was not owed")?;
        match header.kind() {
            Some(Kind::Ask) => self.want(header.position),
            Some(Kind::Eager | Kind::EagerMessage) => self.owed += header.len as usize + FRAME_COST,
            _ => {}
        }
        if self.owed > budget.total() || self.held_bytes > MAX_HELD_BYTES {
            return Err("more data than it had credit for");
        }
        Ok(())
    }

    /// Notes that the peer needs to hear when `position` is open.
    #[inline]
    pub(super) fn want(&mut self, position: Position) {
        self.wanted = self.wanted.max(position.next());
    }

    /// Notes that a frame's payload has reached its step.
    #[inline]
    pub(super) fn consumed(&mut self, header: &Header) {
        if matches!(header.kind(), Some(Kind::Eager | Kind::EagerMessage)) {
            self.freed += header.len as usize + FRAME_COST;
        }
    }

    /// Whether the peer should hear from us even though we have no data for it.
    #[inline]
    pub(super) fn owes_update(&self, frontier: Position, budget: Budget) -> bool {
        self.told < self.wanted.min(frontier) || self.freed >= budget.total() / 2
    }

    pub(super) fn hold(&mut self, held: Held) {
        self.held_bytes += held.header.len as usize + FRAME_COST;
        self.held.push_back(held);
    }

    /// The headers of the frames that wait.
    #[inline]
    pub(super) fn held(&self) -> impl Iterator<Item = &Header> {
        self.held.iter().map(|held| &held.header)
    }

    /// Removes the oldest waiting frame that `pick` chooses.
    pub(super) fn unhold(&mut self, pick: impl Fn(&Header) -> bool) -> Option<Held> {
        let index = self.held().position(pick)?;
        let held = self.held.remove(index)?;
        self.held_bytes -= held.header.len as usize + FRAME_COST;
        Some(held)
    }
}
