//! Credit-based flow control for one end of a stream. It does no I/O.
//!
//! Each end writes into the other's ring. A write needs two kinds of credit: room in that ring, and one of the
//! receives that the other end has posted. So an adapter never waits for the peer's software. Both kinds are
//! refunded in the immediate data of writes in the other direction, or in an empty write once a quarter of either
//! is owed.
//!
//! A **direct** write goes to a registered buffer instead of the ring, and needs only a receive. That is refunded once
//! the reader has passed the write, which bounds how many such writes it must remember.
//!
//! The last receive is spent only on a write that refunds receives, so the two ends cannot both run out.

use std::collections::VecDeque;
use std::ops::Range;

/// The most writes in flight.
pub(super) const SEND_DEPTH: u32 = 64;
/// The number of receives that each end keeps posted.
pub(super) const RECEIVE_DEPTH: u32 = 128;
/// The lengths that a ring may have. A refund of all of it fits in [`BYTE_BITS`].
pub(super) const RING_BYTES: Range<usize> = 4 << 10..1 << BYTE_BITS;
const BYTE_BITS: u32 = 22;
/// The bit of the immediate data that marks a direct write.
const DIRECT: u32 = 1 << 31;
/// At least one write in this many is signalled: it asks for a completion.
const SIGNAL_EVERY: u32 = SEND_DEPTH / 4;
/// A write is also signalled once this many bytes have been staged since the last signalled write.
const SIGNAL_BYTES: u64 = 64 << 10;

#[derive(Debug, Default)]
pub(super) struct Credits {
    ring: usize,
    their_ring: usize,
    staging: usize,
    /// The bytes written to the peer, and how many of them it has refunded.
    sent: u64,
    refunded: u64,
    /// The peer's posted receives that we may still use.
    receives: u32,
    /// The bytes from the peer that have arrived, that have been read, and that we have refunded.
    arrived: u64,
    read: u64,
    repaid: u64,
    owed_receives: u32,
    /// The peer's unread direct writes: how many bytes had arrived in the ring before each, and what is left of it.
    direct: VecDeque<(u64, usize)>,
    /// The position of the last write, of each signalled write in flight, and of the last one that completed.
    posted: Position,
    signalled: VecDeque<Position>,
    completed: Position,
}

#[derive(Clone, Copy, Debug, Default)]
struct Position {
    writes: u32,
    staged: u64,
    /// Where in the connection's stream this write began, if the adapter reads it from the caller's memory.
    borrowed_from: Option<u64>,
}

/// Where a write's bytes lie while the adapter reads them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Inline,
    Staging,
    /// In the caller's memory, with the offset of the first byte in the connection's stream.
    Caller(u64),
}

/// Where a write's bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Destination {
    Ring,
    Direct,
}

/// How to post one write.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub(super) ring_offset: usize,
    pub(super) immediate: u32,
    pub(super) signalled: bool,
}

/// One of the peer's writes, as the completion queue reports it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival {
    pub(super) len: u32,
    pub(super) immediate: u32,
}

/// What the reader comes to next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Input {
    /// These bytes of the ring.
    Ring(Range<usize>),
    /// So many bytes that are already in their place.
    Direct(usize),
}

impl Credits {
    pub(super) fn new(ring: usize, their_ring: usize, staging: usize) -> Self {
        let signalled = VecDeque::with_capacity(SEND_DEPTH as usize);
        let (receives, direct) = (RECEIVE_DEPTH, VecDeque::with_capacity(RECEIVE_DEPTH as usize));
        Self { ring, their_ring, staging, receives, direct, signalled, ..Self::default() }
    }

    /// Takes one of the peer's writes, for which the caller must post a receive. `Err` says which rule the peer
    /// broke.
    pub(super) fn arrive(
        &mut self,
        Arrival { len, immediate }: Arrival,
    ) -> Result<(), &'static str> {
        let is_direct = immediate & DIRECT != 0 && len > 0;
        let in_ring = if is_direct { 0 } else { u64::from(len) };
        let (receives, bytes) =
            ((immediate & !DIRECT) >> BYTE_BITS, u64::from(immediate & ((1 << BYTE_BITS) - 1)));
        if self.arrived + in_ring - self.repaid > self.ring as u64
            || self.owed_receives + self.direct.len() as u32 >= RECEIVE_DEPTH
        {
            return Err("the peer wrote more than it had credit for");
        }
        if self.refunded + bytes > self.sent || self.receives + receives > RECEIVE_DEPTH {
            return Err("the peer gave back more credit than it owed");
        }
        self.direct.extend(is_direct.then_some((self.arrived, len as usize)));
        self.owed_receives += u32::from(!is_direct);
        self.arrived += in_ring;
        (self.refunded, self.receives) = (self.refunded + bytes, self.receives + receives);
        Ok(())
    }

    /// Notes that `count` more of our signalled writes have completed.
    pub(super) fn complete(&mut self, count: u32) {
        for _ in 0..count {
            self.completed = self.signalled.pop_front().unwrap_or(self.completed);
        }
    }

    /// The longest write that can be posted now. Several fit in a ring, so that they overlap.
    pub(super) fn room(&self, source: Source, destination: Destination) -> usize {
        let free = |size: usize, head: u64, tail: u64| {
            (size - (head - tail) as usize).min(size - (head % size as u64) as usize)
        };
        let there = match destination {
            Destination::Ring => {
                free(self.their_ring, self.sent, self.refunded).min(self.their_ring / 4)
            }
            Destination::Direct => usize::MAX,
        };
        match source {
            _ if self.receives < 2 || !self.can_post() => 0,
            Source::Staging => there
                .min(free(self.staging, self.posted.staged, self.completed.staged))
                .min(self.staging / 2),
            _ => there,
        }
    }

    /// Where in the staging buffer the next write from it begins.
    pub(super) fn staging_offset(&self) -> usize {
        (self.posted.staged % self.staging as u64) as usize
    }

    /// Whether an empty write should be posted now, to give back what is owed.
    pub(super) fn should_refund(&self) -> bool {
        let owes = self.owed_receives >= RECEIVE_DEPTH / 4
            || self.read - self.repaid >= self.ring as u64 / 4;
        owes && self.can_post() && self.receives >= if self.owed_receives > 0 { 1 } else { 2 }
    }

    /// Records a write that there is [`room`](Self::room) for, or an empty one that is due. With `signal`, it asks for
    /// a completion in any case.
    pub(super) fn post(
        &mut self,
        source: Source,
        to: Destination,
        len: usize,
        signal: bool,
    ) -> Entry {
        let ring_offset = (self.sent % self.their_ring as u64) as usize;
        let (in_ring, mark) = if to == Destination::Ring { (len as u64, 0) } else { (0, DIRECT) };
        let immediate = mark
            | std::mem::take(&mut self.owed_receives) << BYTE_BITS
            | (self.read - self.repaid) as u32;
        self.posted = Position {
            writes: self.posted.writes.wrapping_add(1),
            staged: self.posted.staged + if source == Source::Staging { len as u64 } else { 0 },
            borrowed_from: if let Source::Caller(offset) = source { Some(offset) } else { None },
        };
        (self.sent, self.repaid, self.receives) =
            (self.sent + in_ring, self.read, self.receives - 1);
        let last = self.signalled.back().unwrap_or(&self.completed);
        let signalled = signal
            || self.posted.borrowed_from.is_some()
            || self.posted.writes.wrapping_sub(last.writes) >= SIGNAL_EVERY
            || self.posted.staged - last.staged >= (self.staging as u64 / 4).min(SIGNAL_BYTES);
        self.signalled.extend(signalled.then_some(self.posted));
        Entry { ring_offset, immediate, signalled }
    }

    /// The offset in the connection's stream of the first byte that the adapter may still read in the caller's memory.
    pub(super) fn borrowed_from(&self) -> Option<u64> {
        self.signalled.iter().find_map(|position| position.borrowed_from)
    }

    /// Whether every signalled write has completed.
    pub(super) fn is_settled(&self) -> bool {
        self.signalled.is_empty()
    }

    /// What there is to read.
    pub(super) fn input(&self) -> Option<Input> {
        let end = match self.direct.front() {
            Some(&(after, len)) if after == self.read => return Some(Input::Direct(len)),
            Some(&(after, _)) => after,
            None => self.arrived,
        };
        let start = (self.read % self.ring as u64) as usize;
        let len = ((end - self.read) as usize).min(self.ring - start).min(self.ring / 4);
        (len > 0).then_some(Input::Ring(start..start + len))
    }

    /// Marks `len` bytes of the [`input`](Self::input) as read, so that they can be refunded.
    pub(super) fn consume(&mut self, len: usize) {
        match self.direct.front_mut().filter(|(after, _)| *after == self.read) {
            Some((_, left)) if *left > len => *left -= len,
            Some(_) => {
                self.direct.pop_front();
                self.owed_receives += 1;
            }
            None => self.read += len as u64,
        }
    }

    fn can_post(&self) -> bool {
        self.posted.writes.wrapping_sub(self.completed.writes) < SEND_DEPTH
    }
}
