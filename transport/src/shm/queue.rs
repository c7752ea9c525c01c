//! A queue of bytes from one process to another, with no lock.
//!
//! ```text
//! | consumed | reader asleep | writer asleep | length, bytes … | length, bytes … | 0 | …
//! ```
//!
//! A record starts on a cache line, and its first word is its length. The reader polls that word, so a small
//! message costs one transfer between cores. The writer clears the word after a record before it publishes the
//! record, so the reader never mistakes old bytes for a length.
//!
//! An end that is about to sleep sets its flag and then checks the queue again. The other end publishes and then
//! checks the flag. Both have a full fence between their two steps, so at least one sees what the other did.

use std::ops::Range;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

pub(super) const LINE_BYTES: usize = 64;
/// The offsets of the control words. They are two lines apart, because processors fetch lines in pairs.
const CONSUMED: usize = 0;
const READER_ASLEEP: usize = 2 * LINE_BYTES;
const WRITER_ASLEEP: usize = 4 * LINE_BYTES;
/// Where the ring begins.
pub(super) const CONTROL_BYTES: usize = 6 * LINE_BYTES;
/// A record takes at most this fraction of the ring, so that both ends can work at the same time.
const RECORDS: usize = 8;

/// The memory of one queue. Offsets of words are multiples of [`LINE_BYTES`].
pub(super) trait Memory {
    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
    fn swap(&self, offset: usize, value: u64) -> u64;
    /// A sequentially consistent fence.
    fn fence(&self);
    /// Lets `write` fill `range`, which the writer must own.
    fn fill(&mut self, range: Range<usize>, write: impl FnOnce(&mut [u8]));
}

#[derive(Debug)]
pub(super) struct Writer {
    ring: usize,
    head: u64,
    /// How far the reader was when we last looked.
    consumed: u64,
}

#[derive(Debug)]
pub(super) struct Reader {
    ring: usize,
    tail: u64,
    published: u64,
    /// The length of the record at the tail, once it has been seen.
    len: usize,
}

/// The offset of a record's bytes within the record. A long record's is such that a frame's payload is aligned.
fn lead(len: usize) -> usize {
    if len <= 2 * LINE_BYTES - 8 { 8 } else { LINE_BYTES }
}

fn span(len: usize) -> usize {
    (lead(len) + len).next_multiple_of(LINE_BYTES)
}

/// The length of the longest record that spans `room`, which is a whole number of lines.
fn capacity(room: usize) -> usize {
    room - lead(room - 8)
}

/// `ring` is a power of two.
fn offset(position: u64, ring: usize) -> usize {
    position as usize & (ring - 1)
}

impl Writer {
    pub(super) fn new(ring: usize) -> Self {
        Self { ring, head: 0, consumed: 0 }
    }

    /// Adds one record of at most `wanted` bytes, which `write` fills. Returns its length, or 0 if there is no
    /// room. Call [`must_wake`](Self::must_wake) after the last record.
    pub(super) fn push(
        &mut self,
        memory: &mut impl Memory,
        wanted: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> usize {
        if !self.has_room(memory) {
            return 0;
        }
        let start = offset(self.head, self.ring);
        let most = (self.ring / RECORDS).min(self.ring - start);
        let len = if span(wanted) <= most { wanted } else { capacity(most) };
        let first = CONTROL_BYTES + start + lead(len);
        memory.fill(first..first + len, write);
        self.head += span(len) as u64;
        memory.store(CONTROL_BYTES + offset(self.head, self.ring), 0, Relaxed);
        memory.store(CONTROL_BYTES + start, len as u64, Release);
        len
    }

    /// Whether the reader sleeps, and has to be woken for what was pushed.
    pub(super) fn must_wake(&self, memory: &impl Memory) -> bool {
        take_flag(memory, READER_ASLEEP)
    }

    /// Asks to be woken when there is room, and returns whether there is already.
    pub(super) fn arm(&mut self, memory: &impl Memory) -> bool {
        raise_flag(memory, WRITER_ASLEEP);
        self.has_room(memory)
    }

    /// Whether a reader that has [closed](Reader::close) had read everything.
    pub(super) fn is_drained(&self, memory: &impl Memory) -> bool {
        memory.load(CONSUMED, Acquire) == self.head
    }

    /// Whether there is room for the longest record, and the word after it.
    fn has_room(&mut self, memory: &impl Memory) -> bool {
        let fits = |consumed: u64| {
            self.head.wrapping_sub(consumed) < (self.ring - self.ring / RECORDS) as u64
        };
        if !fits(self.consumed) {
            self.consumed = memory.load(CONSUMED, Acquire);
        }
        fits(self.consumed)
    }
}

impl Reader {
    pub(super) fn new(ring: usize) -> Self {
        Self { ring, tail: 0, published: 0, len: 0 }
    }

    /// The range of the next record's bytes, which is empty if there is no record. `Err` holds an impossible
    /// length.
    pub(super) fn peek(&mut self, memory: &impl Memory) -> Result<Range<usize>, u64> {
        let start = offset(self.tail, self.ring);
        let len = memory.load(CONTROL_BYTES + start, Acquire);
        if len > self.ring as u64 || span(len as usize) > self.ring - start {
            return Err(len);
        }
        self.len = len as usize;
        let first = CONTROL_BYTES + start + lead(self.len);
        Ok(first..first + self.len)
    }

    /// Releases the record that `peek` returned, and returns whether the writer has to be woken.
    pub(super) fn pop(&mut self, memory: &impl Memory) -> bool {
        if self.len > 0 {
            self.tail += span(std::mem::take(&mut self.len)) as u64;
        }
        // A writer waits only for a ring that is nearly full, so it need not hear of every record.
        if self.tail - self.published < (self.ring / RECORDS) as u64 {
            return false;
        }
        self.close(memory);
        take_flag(memory, WRITER_ASLEEP)
    }

    /// Asks to be woken for the next record, and returns whether it is there already.
    pub(super) fn arm(&mut self, memory: &impl Memory) -> bool {
        raise_flag(memory, READER_ASLEEP);
        memory.load(CONTROL_BYTES + offset(self.tail, self.ring), Relaxed) != 0
    }

    /// Tells the writer exactly how much has been read.
    pub(super) fn close(&mut self, memory: &impl Memory) {
        self.published = self.tail;
        memory.store(CONSUMED, self.tail, Release);
    }
}

fn raise_flag(memory: &impl Memory, flag: usize) {
    memory.swap(flag, 1);
    memory.fence();
}

fn take_flag(memory: &impl Memory, flag: usize) -> bool {
    memory.fence();
    memory.load(flag, Relaxed) != 0 && memory.swap(flag, 0) != 0
}
