//! The book-keeping of one end of a stream, with no I/O.
//!
//! Each end writes into the other's ring. A write needs room there, and a **ticket**: one of the receives
//! that the other end has posted. So an adapter never waits for the peer's software. Both come back in the
//! immediate data of the writes that go the other way, or in an empty write once a quarter is owed.
//!
//! The last ticket is spent only on a write that gives tickets back, so the two ends cannot both run out.

use std::collections::VecDeque;
use std::ops::Range;

/// The most writes in flight.
pub(super) const SEND_DEPTH: u32 = 64;
/// The number of tickets.
pub(super) const RECEIVE_DEPTH: u32 = 128;
/// The lengths that a ring may have. A refund of all of it fits in [`BYTE_BITS`].
pub(super) const RING_BYTES: Range<usize> = 4 << 10..1 << BYTE_BITS;
const BYTE_BITS: u32 = 22;
/// At least one write in so many asks for a completion.
const SIGNAL_EVERY: u32 = SEND_DEPTH / 4;
/// And one in so many staged bytes.
pub(super) const SIGNAL_BYTES: u64 = 64 << 10;

#[derive(Debug)]
pub(super) struct Ledger {
    ring: usize,
    their_ring: usize,
    staging: usize,
    /// Bytes written to the peer, and those of them that it has given back.
    sent: u64,
    refunded: u64,
    tickets: u32,
    /// Bytes from the peer: all that have arrived, have been read, and have been given back.
    arrived: u64,
    read: u64,
    repaid: u64,
    owed_tickets: u32,
    /// How far posting has got, where it was at each signalled write in flight, and at the last to complete.
    posted: Mark,
    signalled: VecDeque<Mark>,
    completed: Mark,
}

#[derive(Clone, Copy, Debug, Default)]
struct Mark {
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
pub(super) struct News {
    /// The peer's writes, and their bytes.
    pub(super) writes: u32,
    bytes: u64,
    /// What they gave back.
    refund_tickets: u32,
    refund_bytes: u64,
    /// How many of our signalled writes have completed.
    pub(super) completions: u32,
}

impl News {
    pub(super) fn arrived(&mut self, bytes: u32, immediate: u32) {
        self.writes += 1;
        self.bytes += u64::from(bytes);
        self.refund_tickets += immediate >> BYTE_BITS;
        self.refund_bytes += u64::from(immediate & ((1 << BYTE_BITS) - 1));
    }
}

impl Ledger {
    pub(super) fn new(ring: usize, their_ring: usize, staging: usize) -> Self {
        Self {
            ring,
            their_ring,
            staging,
            sent: 0,
            refunded: 0,
            tickets: RECEIVE_DEPTH,
            arrived: 0,
            read: 0,
            repaid: 0,
            owed_tickets: 0,
            posted: Mark::default(),
            signalled: VecDeque::with_capacity(SEND_DEPTH as usize),
            completed: Mark::default(),
        }
    }

    /// The caller must post a receive for each of the peer's writes. `Err` says which rule the peer broke.
    pub(super) fn hear(&mut self, news: News) -> Result<(), &'static str> {
        if self.arrived + news.bytes - self.repaid > self.ring as u64
            || self.owed_tickets + news.writes > RECEIVE_DEPTH
        {
            return Err("the peer wrote more than it had credit for");
        }
        if self.refunded + news.refund_bytes > self.sent
            || self.tickets + news.refund_tickets > RECEIVE_DEPTH
        {
            return Err("the peer gave back more credit than it owed");
        }
        self.arrived += news.bytes;
        self.owed_tickets += news.writes;
        self.refunded += news.refund_bytes;
        self.tickets += news.refund_tickets;
        for _ in 0..news.completions {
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
            _ if self.tickets < 2 || !self.can_post() => 0,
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
        let owes = self.owed_tickets >= RECEIVE_DEPTH / 4
            || self.read - self.repaid >= self.ring as u64 / 4;
        owes && self.can_post() && self.tickets >= if self.owed_tickets > 0 { 1 } else { 2 }
    }

    /// Records a write that there is [`room`](Self::room) for, or an empty one that is due.
    pub(super) fn post(&mut self, source: Source, len: usize) -> Entry {
        let ring_offset = (self.sent % self.their_ring as u64) as usize;
        let immediate =
            std::mem::take(&mut self.owed_tickets) << BYTE_BITS | (self.read - self.repaid) as u32;
        self.posted = Mark {
            writes: self.posted.writes.wrapping_add(1),
            staged: self.posted.staged + if source == Source::Staging { len as u64 } else { 0 },
            borrowed_from: (source == Source::Caller).then_some(self.sent),
        };
        (self.sent, self.repaid, self.tickets) =
            (self.sent + len as u64, self.read, self.tickets - 1);
        let last = self.signalled.back().unwrap_or(&self.completed);
        let signalled = source == Source::Caller
            || self.posted.writes.wrapping_sub(last.writes) >= SIGNAL_EVERY
            || self.posted.staged - last.staged >= (self.staging as u64 / 4).min(SIGNAL_BYTES);
        self.signalled.extend(signalled.then_some(self.posted));
        Entry { ring_offset, immediate, signalled }
    }

    /// How many of the last bytes sent begin with one that the adapter may yet read from the caller's memory.
    pub(super) fn borrowed(&self) -> usize {
        let oldest = self.signalled.iter().find_map(|mark| mark.borrowed_from);
        oldest.map_or(0, |from| (self.sent - from) as usize)
    }

    /// Whether every signalled write has completed.
    pub(super) fn is_settled(&self) -> bool {
        self.signalled.is_empty()
    }

    /// The next bytes of our ring to read.
    pub(super) fn unread(&self) -> Range<usize> {
        let start = (self.read % self.ring as u64) as usize;
        start
            ..start
                + ((self.arrived - self.read) as usize).min(self.ring - start).min(self.ring / 4)
    }

    /// Lets the peer write over the first `len` of them.
    pub(super) fn consume(&mut self, len: usize) {
        self.read += len as u64;
    }

    fn can_post(&self) -> bool {
        self.posted.writes.wrapping_sub(self.completed.writes) < SEND_DEPTH
    }
}
