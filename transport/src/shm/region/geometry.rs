//! Where things lie in a region.
//!
//! ```text
//! | flags, by rank | slot headers, by rank | receipts, by reader and then by writer | data, by rank |
//! ```
//!
//! Every cache line has one writer, apart from the flag of a sleeping rank. What different ranks write is two lines
//! apart, because processors fetch lines in pairs.

use std::ops::Range;

/// The most ranks that share a region. The receipts grow with the square of their number.
pub const MAX_RANKS: usize = 512;
/// The most slots that a rank has.
pub(super) const MAX_SLOTS: usize = 32;
/// What all ranks' buffers take together, unless that would leave the range of a buffer's size.
const BUDGET_BYTES: usize = 8 << 20;
const LEAST_BUFFER_BYTES: usize = 8 << 10;
const MOST_BUFFER_BYTES: usize = 128 << 10;
const PAIR_BYTES: usize = 128;
const PAGE_BYTES: usize = 4096;
/// Where the data lies that shares its header's first cache line.
const INLINE: Range<usize> = 40..64;

/// The sizes of a region.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub(super) ranks: usize,
    pub(super) slots: usize,
    pub(super) buffers: usize,
    pub(super) buffer_bytes: usize,
    small_bytes: usize,
    receipts: usize,
    row_bytes: usize,
    data: usize,
    data_bytes: usize,
}

/// Where a chunk's bytes lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Area {
    Inline,
    /// The slot's own few KiB.
    Small,
    /// One of the rank's buffers, which its slots share.
    Buffer(u8),
}

impl Geometry {
    /// The sizes for a host of so many ranks.
    pub fn new(ranks: usize) -> Self {
        let (slots, buffers) = match ranks {
            ..=8 => (MAX_SLOTS, 8),
            9..=16 => (16, 8),
            17..=128 => (8, 4),
            _ => (4, 2),
        };
        let share = (BUDGET_BYTES / ranks / buffers).clamp(LEAST_BUFFER_BYTES, MOST_BUFFER_BYTES);
        Self::with_sizes(ranks, slots, buffers, 1 << share.ilog2())
    }

    /// Other sizes, with which tests reach edge cases. `slots` is a power of two.
    pub fn with_sizes(ranks: usize, slots: usize, buffers: usize, buffer_bytes: usize) -> Self {
        assert!(
            ranks <= MAX_RANKS && slots.is_power_of_two() && slots <= MAX_SLOTS && buffers <= slots
        );
        let small_bytes = (buffer_bytes / 32).max(32);
        let (receipts, row_bytes) =
            (ranks * (2 + slots) * PAIR_BYTES, (ranks * slots * 8).next_multiple_of(PAIR_BYTES));
        let data = (receipts + ranks * row_bytes).next_multiple_of(PAGE_BYTES);
        let data_bytes =
            (buffers * buffer_bytes + slots * small_bytes).next_multiple_of(PAIR_BYTES);
        Self {
            ranks,
            slots,
            buffers,
            buffer_bytes,
            small_bytes,
            receipts,
            row_bytes,
            data,
            data_bytes,
        }
    }

    /// The most that one chunk holds.
    pub fn slot_bytes(&self) -> usize {
        self.buffer_bytes
    }

    /// The length of the region.
    pub fn bytes(&self) -> usize {
        self.data + self.ranks * self.data_bytes
    }

    /// The word that says for whom a rank sleeps.
    #[inline]
    pub(super) fn asleep(&self, rank: usize) -> usize {
        rank * 2 * PAIR_BYTES
    }

    /// The word that is not 0 once a rank is leaving the job.
    #[inline]
    pub(super) fn has_left(&self, rank: usize) -> usize {
        self.asleep(rank) + 8
    }

    /// The word that counts all that a rank does in the region.
    #[inline]
    pub(super) fn activity(&self, rank: usize) -> usize {
        self.asleep(rank) + PAIR_BYTES
    }

    #[inline]
    pub(super) fn header(&self, rank: usize, slot: usize) -> usize {
        (2 * self.ranks + rank * self.slots + slot) * PAIR_BYTES
    }

    /// The word with the ticket of the last chunk in a writer's slot that a reader has finished with.
    #[inline]
    pub(super) fn receipt(&self, reader: usize, writer: usize, slot: usize) -> usize {
        self.receipts + reader * self.row_bytes + (writer * self.slots + slot) * 8
    }

    /// The area of a slot's own that holds `bytes`, if it has one.
    #[inline]
    pub(super) fn own_area(&self, bytes: usize) -> Option<Area> {
        if bytes <= INLINE.len() {
            Some(Area::Inline)
        } else {
            (bytes <= self.small_bytes).then_some(Area::Small)
        }
    }

    /// `None` for a buffer that does not exist.
    #[inline]
    pub(super) fn area(&self, rank: usize, slot: usize, area: Area) -> Option<Range<usize>> {
        let data = self.data + rank * self.data_bytes;
        let (start, len) = match area {
            Area::Inline => (self.header(rank, slot) + INLINE.start, INLINE.len()),
            Area::Small => (
                data + self.buffers * self.buffer_bytes + slot * self.small_bytes,
                self.small_bytes,
            ),
            Area::Buffer(index) if usize::from(index) >= self.buffers => return None,
            Area::Buffer(index) => {
                (data + usize::from(index) * self.buffer_bytes, self.buffer_bytes)
            }
        };
        Some(start..start + len)
    }
}

#[test]
fn a_region_is_small_for_any_host() {
    for ranks in 2..=MAX_RANKS {
        let limit = if ranks <= 288 { 12 << 20 } else { 18 << 20 };
        assert!(Geometry::new(ranks).bytes() <= limit.min(ranks * (5 << 18)), "{ranks} ranks");
    }
}
