//! The words that ranks share, and the order in which they are read and written. Loom checks this file.
//!
//! ```text
//! first line of a header    | ticket, stride, area | group | call | window, stage, offset | digest | inline data |
//! second line               | signature | group id |
//! ```
//!
//! A header is a sequence lock. Its writer clears the first word, changes the others, and then stores a new ticket
//! there. A reader believes the other words only if the first was the same before and after it read them.
//!
//! A rank that is about to sleep sets its flag and then looks again. A rank that publishes or releases a chunk then
//! checks the flag. Both have a full fence between their two steps, so at least one sees what the other did.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use super::geometry::{Area, Geometry};
use crate::link::{GroupId, Position};

const GROUP: usize = 8;
const CALL: usize = 16;
const PLACE: usize = 24;
const DIGEST: usize = 32;
const DETAILS: usize = 64;
/// In the flag of a sleeping rank, which otherwise holds one more than the rank that it waits for.
const ANY_RANK: u64 = u64::MAX;

/// A region's memory. Offsets are multiples of 8.
pub(super) trait Words {
    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
    fn swap(&self, offset: usize, value: u64) -> u64;
    fn fence(&self, order: Ordering);
}

/// What a chunk is part of.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    /// The group.
    pub group: GroupId,
    /// The window.
    pub position: Position,
    /// Which of that window's publications.
    pub stage: u8,
    /// Where in each of its messages the chunk starts.
    pub offset: u32,
    /// A digest of the signatures of the group's calls, up to and including this one.
    pub digest: u64,
}

/// The first word of a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct State(u64);

/// What a slot holds.
pub(super) enum Holding {
    Chunk(State),
    /// A chunk of the same call, but with another digest.
    Differing,
    Other,
}

/// The second line of a header: a call's signature, and its group.
pub(super) type Details = [u64; 6];

/// One rank's view of the words. Ranks are numbered within the region.
pub(super) struct Protocol<W> {
    pub(super) words: W,
    pub(super) geometry: Geometry,
    pub(super) me: usize,
}

impl Label {
    #[inline]
    fn group_word(&self) -> u64 {
        self.group.family ^ self.group.serial.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    /// Windows that are 2^24 apart are never in the slots together.
    #[inline]
    fn place_word(&self) -> u64 {
        self.position.window << 40 | u64::from(self.stage) << 32 | u64::from(self.offset)
    }
}

impl State {
    /// `ticket` is not 0.
    #[inline]
    pub(super) fn new(ticket: u32, stride: usize, area: Area) -> Self {
        let area = match area {
            Area::Inline => 0,
            Area::Small => 1,
            Area::Buffer(index) => 2 + u64::from(index),
        };
        Self(u64::from(ticket) << 32 | (stride as u64) << 8 | area)
    }

    /// How far apart its lanes are.
    #[inline]
    pub(super) fn stride(self) -> usize {
        (self.0 as u32 >> 8) as usize
    }

    #[inline]
    pub(super) fn area(self) -> Area {
        match self.0 as u8 {
            0 => Area::Inline,
            1 => Area::Small,
            code => Area::Buffer(code - 2),
        }
    }
}

impl<W: Words> Protocol<W> {
    /// Takes one of this rank's slots from any rank that is still reading it. [`release`](Self::release) tells that
    /// rank so.
    #[inline]
    pub(super) fn retract(&self, slot: usize) {
        self.words.store(self.geometry.header(self.me, slot), 0, Relaxed);
        self.words.fence(Release);
    }

    /// Shows a chunk in a slot that has been [retracted](Self::retract). `None` leaves the details as they are.
    #[inline]
    pub(super) fn publish(
        &self,
        slot: usize,
        state: State,
        label: &Label,
        details: Option<&Details>,
    ) {
        let header = self.geometry.header(self.me, slot);
        let store = |offset, word| self.words.store(header + offset, word, Relaxed);
        store(GROUP, label.group_word());
        store(CALL, label.position.call);
        store(PLACE, label.place_word());
        store(DIGEST, label.digest);
        if let Some(details) = details {
            (0..).zip(details).for_each(|(index, &word)| store(DETAILS + 8 * index, word));
        }
        self.words.store(header, state.0, Release);
    }

    /// The first test of [`look`](Self::look), which most slots fail.
    #[inline]
    pub(super) fn may_hold(&self, writer: usize, slot: usize, label: &Label) -> bool {
        self.words.load(self.geometry.header(writer, slot) + CALL, Relaxed) == label.position.call
    }

    /// Whether a writer's slot holds the chunk with this label. With `or_earlier`, the chunk may start before the
    /// label's offset, as long as it ends no earlier.
    #[inline]
    pub(super) fn look(
        &self,
        writer: usize,
        slot: usize,
        label: &Label,
        or_earlier: bool,
    ) -> Holding {
        let header = self.geometry.header(writer, slot);
        if !self.may_hold(writer, slot, label) {
            return Holding::Other;
        }
        match self.read(header, [GROUP, CALL, PLACE, DIGEST]) {
            Some((state, [group, call, place, digest]))
                if (group, call) == (label.group_word(), label.position.call) =>
            {
                let reach = if or_earlier { state.stride() as u64 } else { 0 };
                match label.place_word().wrapping_sub(place) <= reach {
                    _ if digest != label.digest => Holding::Differing,
                    true => Holding::Chunk(state),
                    false => Holding::Other,
                }
            }
            _ => Holding::Other,
        }
    }

    /// The chunk in a writer's slot, with its call and its details.
    pub(super) fn inspect(&self, writer: usize, slot: usize) -> Option<(State, u64, Details)> {
        let offsets =
            std::array::from_fn(|index| if index == 6 { CALL } else { DETAILS + 8 * index });
        let (state, [details @ .., call]) =
            self.read::<7>(self.geometry.header(writer, slot), offsets)?;
        Some((state, call, details))
    }

    /// Tells a writer that this rank has finished with a chunk. Returns false if the chunk has been retracted, so that
    /// what was read of it means nothing.
    #[inline]
    pub(super) fn release(&self, writer: usize, slot: usize, state: State) -> bool {
        self.words.fence(Acquire);
        let is_intact = self.words.load(self.geometry.header(writer, slot), Relaxed) == state.0;
        self.words.store(self.geometry.receipt(self.me, writer, slot), state.0 >> 32, Release);
        is_intact
    }

    /// Whether this rank has released that chunk already.
    pub(super) fn has_released(&self, writer: usize, slot: usize, state: State) -> bool {
        self.words.load(self.geometry.receipt(self.me, writer, slot), Relaxed) == state.0 >> 32
    }

    /// Whether a reader has finished with the chunk in one of this rank's slots.
    #[inline]
    pub(super) fn is_released(&self, reader: usize, slot: usize, ticket: u32) -> bool {
        self.words.load(self.geometry.receipt(reader, self.me, slot), Acquire) == u64::from(ticket)
    }

    /// Asks to be woken by one rank, or by any. The caller must then look again for what it waits for.
    pub(super) fn arm(&self, awaited: Option<usize>) {
        self.words
            .swap(self.geometry.asleep(self.me), awaited.map_or(ANY_RANK, |rank| rank as u64 + 1));
        self.words.fence(SeqCst);
    }

    /// Those of `ranks` that have to be woken for what this rank has done. With `all`, that is also those that wait
    /// for another.
    #[inline]
    pub(super) fn take_sleepers(
        &self,
        ranks: impl Iterator<Item = usize>,
        all: bool,
    ) -> impl Iterator<Item = usize> {
        self.words.fence(SeqCst);
        ranks.filter(move |&rank| {
            let flag = self.geometry.asleep(rank);
            let awaited = self.words.load(flag, Relaxed);
            awaited != 0
                && (all || awaited == ANY_RANK || awaited == self.me as u64 + 1)
                && self.words.swap(flag, 0) != 0
        })
    }

    #[inline]
    fn read<const N: usize>(
        &self,
        header: usize,
        offsets: [usize; N],
    ) -> Option<(State, [u64; N])> {
        let state = self.words.load(header, Acquire);
        let mut words = [0; N];
        for (word, offset) in words.iter_mut().zip(offsets) {
            *word = self.words.load(header + offset, Relaxed);
        }
        self.words.fence(Acquire);
        (state != 0 && self.words.load(header, Relaxed) == state).then_some((State(state), words))
    }
}
