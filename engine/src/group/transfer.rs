//! One end of a message between two ranks, and how much of its memory is in reach.

use std::time::Instant;

use ringway_base::Fault;
use ringway_collectives::Extent;
use ringway_collectives::extent::Use;
use ringway_collectives::layout::{BlockRange, Cut, Layout, Side};
use ringway_transport::link::Header;

use super::matching::Posting;
use crate::arena::Room;
use crate::call::{Message, OperationId};
use crate::timing::Timing;
use crate::{Memory, Shared};

/// How many windows of staged memory are kept in reach. A receive's are what may be on the wire.
const WINDOWS_AHEAD: u64 = 8;

pub(super) struct Transfer<M> {
    pub(super) message: Message,
    pub(super) state: State,
    pub(super) timing: Timing,
    pub(super) op_id: OperationId,
    pub(super) memory: M,
    /// Its sender's count of it.
    pub(super) number: u64,
    /// Its message's place in the order of arrival, once a receive has one.
    pub(super) sequence: u64,
    /// How many bytes have been written or have arrived, and how many have been queued.
    pub(super) moved: usize,
    pub(super) queued: usize,
    /// How many the receiver has accepted, or `None` until it has said.
    pub(super) accepted: Option<usize>,
    /// Whether its last frame has been written or has arrived.
    pub(super) ended: bool,
    /// A letter that waits for this receive's memory.
    pub(super) letter: Option<(Header, Room)>,
    /// The key of the saved message that it fills, having been withdrawn, or that it is filled from.
    pub(super) saved: Option<usize>,
    /// How many bytes have been in reach. It ends on an element.
    pub(super) reach: usize,
    /// How many windows have been fetched, and how many stored.
    windows: [u64; 2],
    /// Whether it is listed among the transfers that wait for their memory.
    pub(super) listed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// It is being submitted.
    New,
    Offered,
    /// Its payload is going to the transfer with this key.
    Sending(u32),
    Posted(Posting),
    /// Its payload is coming from the transfer with this key, or in a letter.
    Receiving(Option<u32>),
    /// It has been withdrawn, and its payload is going from its buffer to a saved message.
    Saving,
    /// Its payload is coming from a saved message.
    Restoring,
}

impl<M: Memory> Transfer<M> {
    pub(super) fn new(
        message: Message,
        state: State,
        memory: M,
        op_id: OperationId,
        now: Instant,
    ) -> Self {
        Self {
            message,
            state,
            timing: match message.lazy_deadline {
                true => Timing::stopped(now),
                false => Timing::new(now, message.timeout),
            },
            op_id,
            reach: if memory.is_staged() { 0 } else { message.content.bytes() },
            memory,
            number: 0,
            sequence: 0,
            moved: 0,
            queued: 0,
            accepted: None,
            ended: false,
            letter: None,
            saved: None,
            windows: [0; 2],
            listed: false,
        }
    }

    /// Stores the windows that are done with and fetches the next. Returns whether it is over. If its
    /// memory keeps it waiting, it joins `staging`.
    #[inline]
    pub(super) fn stage(
        &mut self,
        staging: &mut Vec<usize>,
        shared: &Shared<M>,
    ) -> Result<bool, Fault> {
        if !self.memory.is_staged() {
            return Ok(self.ended);
        }
        let (content, receives) = (self.message.content, self.state.receives());
        let written = receives && self.state != State::Saving;
        let place =
            BlockRange { side: if receives { Side::Output } else { Side::Input }, blocks: 0..1 };
        let (cut, frame) = (Cut::Whole(content.count), shared.frame_bytes(content.element_bytes));
        let layout = &Layout::new(content, cut, 1, [0..1, 0..1], frame);
        let uses = &[Use { place, read: !written, written }];
        let extent = |window| Extent { layout, uses, window };
        let end = |windows: u64| content.bytes().min(windows as usize * layout.window_bytes());
        let Self { memory, windows: [fetched, stored], .. } = self;
        let waits = loop {
            let may_store = *stored < *fetched && end(*stored + 1) <= self.moved;
            if may_store && shared.poll(|context| memory.poll_store(extent(*stored), context))? {
                *stored += 1;
                continue;
            }
            let may_fetch = *fetched < layout.windows().min(*stored + WINDOWS_AHEAD);
            if !(may_fetch
                && shared.poll(|context| memory.poll_fetch(extent(*fetched), context))?)
            {
                break may_store || may_fetch;
            }
            *fetched += 1;
        };
        if waits && !std::mem::replace(&mut self.listed, true) {
            staging.extend(shared.outcomes.transfer(self.op_id));
        }
        self.reach = end(*fetched);
        Ok(self.ended && *stored == layout.windows())
    }

    /// Starts a receive that is over again, to read its buffer from the beginning.
    pub(super) fn rewind(&mut self) {
        self.memory.rewind();
        self.reach = if self.memory.is_staged() { 0 } else { self.message.content.bytes() };
        (self.state, self.moved, self.ended, self.windows) = (State::Saving, 0, false, [0; 2]);
    }

    /// Whether it waits for nothing but its own memory.
    pub(super) fn is_held_up(&self) -> bool {
        !self.state.is_posted() && self.memory.is_staged() && self.reach == self.moved
    }

    /// Whether it is a receive that has no message, and that the program is not waiting for.
    pub(super) fn is_idle(&self) -> bool {
        self.state.is_posted() && self.message.lazy_deadline
    }

    /// One that has had all its bytes may still be waiting for its memory, but needs no peer.
    pub(super) fn needs_its_peer(&self) -> bool {
        !self.ended
            && self.letter.is_none()
            && !matches!(self.state, State::Saving | State::Restoring)
    }
}

impl State {
    pub(super) fn receives(self) -> bool {
        matches!(self, Self::Posted(_) | Self::Receiving(_) | Self::Saving | Self::Restoring)
    }

    pub(super) fn is_posted(self) -> bool {
        matches!(self, Self::Posted(_))
    }
}
