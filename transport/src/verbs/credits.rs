//! Credit-based flow control for one end of a stream. It does no I/O.
//!
//! Each end writes into the other's ring. A write needs two kinds of credit: room in that ring, and one of the
//! receives that the other end has posted. So an adapter never waits for the peer's software. Both kinds are
//! refunded in the immediate data of writes in the other direction, or in an empty write once a quarter of either
//! is owed.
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
/// At least one write in this many is signalled: it asks for a completion.
const SIGNAL_EVERY: u32 = SEND_DEPTH / 4;
/// A write is also signalled once this many bytes have been staged since the last signalled write.
pub(super) const SIGNAL_BYTES: u64 = 64 << 10;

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
    /// The position of the last write, of each signalled write in flight, and of the last one that completed.
    posted: Position,
    signalled: VecDeque<Position>,
    completed: Position,
}

#[derive(Clone, Copy, Debug, Default)]
struct Position {
    writes: u32,
    staged: u64,
    /// Where in the stream this write began, if the adapter reads it from the caller's memory.
    borrowed_from: Option<u64>,
}

/// Where a write's bytes lie while the adapter reads them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Inline,
    Staging,
    Caller,
}

/// How to post one write.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub(super) ring_offset: usize,
    pub(super) immediate: u32,
    pub(super) signalled: bool,
}

/// What a completion queue has reported of one stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Progress {
    /// The peer's writes, and their bytes.
    pub(super) writes: u32,
    bytes: u64,
    /// The credit that those writes refunded.
    refund_receives: u32,
    refund_bytes: u64,
    /// How many of our signalled writes have completed.
    pub(super) completions: u32,
}

impl Progress {
    pub(super) fn arrived(&mut self, bytes: u32, immediate: u32) {
        self.writes += 1;
        self.bytes += u64::from(bytes);
        self.refund_receives += immediate >> BYTE_BITS;
        self.refund_bytes += u64::from(immediate & ((1 << BYTE_BITS) - 1));
    }
}

impl Credits {
    pub(super) fn new(ring: usize, their_ring: usize, staging: usize) -> Self {
        let signalled = VecDeque::with_capacity(SEND_DEPTH as usize);
        Self { ring, their_ring, staging, receives: RECEIVE_DEPTH, signalled, ..Self::default() }
    }

    /// Applies what the completion queue reported. The caller must post a receive for each of the peer's writes.
    /// `Err` says which rule the peer broke.
    pub(super) fn update(&mut self, progress: Progress) -> Result<(), &'static str> {
        if self.arrived + progress.bytes - self.repaid > self.ring as u64
            || self.owed_receives + progress.writes > RECEIVE_DEPTH
        {
            return Err("the peer wrote more than it had credit for");
        }
        if self.refunded + progress.refund_bytes > self.sent
            || self.receives + progress.refund_receives > RECEIVE_DEPTH
        {
            return Err("the peer gave back more credit than it owed");
        }
        self.arrived += progress.bytes;
        self.owed_receives += progress.writes;
        self.refunded += progress.refund_bytes;
        self.receives += progress.refund_receives;
        for _ in 0..progress.completions {
            self.completed = self.signalled.pop_front().unwrap_or(self.completed);
        }
        Ok(())
    }

    /// The longest write that can be posted now. Several fit in a ring, so that they overlap.
    pub(super) fn room(&self, source: Source) -> usize {
        let free = |size: usize, head: u64, tail: u64| {
            (size - (head - tail) as usize).min(size - (head % size as u64) as usize)
        };
        let in_ring = free(self.their_ring, self.sent, self.refunded).min(self.their_ring / 4);
        match source {
            _ if self.receives < 2 || !self.can_post() => 0,
            Source::Staging => in_ring
                .min(free(self.staging, self.posted.staged, self.completed.staged))
                .min(self.staging / 2),
            _ => in_ring,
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

    /// Records a write that there is [`room`](Self::room) for, or an empty one that is due.
    pub(super) fn post(&mut self, source: Source, len: usize) -> Entry {
        let ring_offset = (self.sent % self.their_ring as u64) as usize;
        let immediate =
            std::mem::take(&mut self.owed_receives) << BYTE_BITS | (self.read - self.repaid) as u32;
        self.posted = Position {
            writes: self.posted.writes.wrapping_add(1),
            staged: self.posted.staged + if source == Source::Staging { len as u64 } else { 0 },
            borrowed_from: (source == Source::Caller).then_some(self.sent),
        };
        (self.sent, self.repaid, self.receives) =
            (self.sent + len as u64, self.read, self.receives - 1);
        let last = self.signalled.back().unwrap_or(&self.completed);
        let signalled = source == Source::Caller
            || self.posted.writes.wrapping_sub(last.writes) >= SIGNAL_EVERY
            || self.posted.staged - last.staged >= (self.staging as u64 / 4).min(SIGNAL_BYTES);
        self.signalled.extend(signalled.then_some(self.posted));
        Entry { ring_offset, immediate, signalled }
    }

    /// The distance from the first byte that the adapter may still read in the caller's memory to the last byte
    /// sent.
    pub(super) fn borrowed(&self) -> usize {
        let oldest = self.signalled.iter().find_map(|position| position.borrowed_from);
        oldest.map_or(0, |from| (self.sent - from) as usize)
    }

    /// Whether every signalled write has completed.
    pub(super) fn is_settled(&self) -> bool {
        self.signalled.is_empty()
    }

    /// The next bytes of our ring to read.
    pub(super) fn unread(&self) -> Range<usize> {
        let start = (self.read % self.ring as u64) as usize;
        let len = ((self.arrived - self.read) as usize).min(self.ring - start);
        start..start + len.min(self.ring / 4)
    }

    /// Marks `len` bytes of our ring as read, so that they can be refunded.
    pub(super) fn consume(&mut self, len: usize) {
        self.read += len as u64;
    }

    fn can_post(&self) -> bool {
        self.posted.writes.wrapping_sub(self.completed.writes) < SEND_DEPTH
    }
}
