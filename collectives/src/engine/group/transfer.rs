//! One end of a message between two ranks, and how much of its memory is in reach.

use std::time::Instant;

use ringway_transport::Fault;
use ringway_transport::link::Header;

use crate::engine::Shared;
use crate::engine::arena::Room;
use crate::engine::call::{Message, Ticket};
use crate::engine::timing::Timing;
use crate::extent::Use;
use crate::layout::{Cut, Layout, Place, Side};
use crate::{Extent, Memory};

/// How many windows of staged memory are kept in reach. A receive's are what may be on the wire.
const WINDOWS_AHEAD: u64 = 8;

pub(super) struct Transfer<M> {
    pub(super) message: Message,
    pub(super) state: State,
    pub(super) timing: Timing,
    pub(super) ticket: Ticket,
    pub(super) memory: M,
    /// Its sender's count of it.
    pub(super) number: u64,
    /// How many bytes have been written or have arrived, and how many have been queued.
    pub(super) moved: usize,
    pub(super) queued: usize,
    /// How many the receiver has accepted, or `None` until it has said.
    pub(super) accepted: Option<usize>,
    /// Whether its last frame has been written or has arrived.
    pub(super) ended: bool,
    /// A letter that waits for this receive's memory.
    pub(super) letter: Option<(Header, Room)>,
    /// How many bytes have been in reach. It ends on an element.
    pub(super) reach: usize,
    /// How many windows have been fetched, and how many stored.
    windows: [u64; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Offered,
    /// Its payload is going to the transfer with this key.
    Sending(u32),
    Posted,
    /// Its payload is coming from the transfer with this key, or in a letter.
    Receiving(Option<u32>),
}

impl<M: Memory> Transfer<M> {
    pub(super) fn new(
        message: Message,
        state: State,
        memory: M,
        ticket: Ticket,
        now: Instant,
    ) -> Self {
        Self {
            message,
            state,
            timing: Timing::new(now, message.timeout),
            ticket,
            reach: if memory.is_staged() { 0 } else { message.content.bytes() },
            memory,
            number: 0,
            moved: 0,
            queued: 0,
            accepted: None,
            ended: false,
            letter: None,
            windows: [0; 2],
        }
    }

    /// Stores the windows that are done with and fetches the next. Returns whether it is over.
    #[inline]
    pub(super) fn stage(&mut self, shared: &Shared<M>) -> Result<bool, Fault> {
        if !self.memory.is_staged() {
            return Ok(self.ended);
        }
        let (content, written) = (self.message.content, self.state.receives());
        let place = Place { side: if written { Side::Output } else { Side::Input }, blocks: 0..1 };
        let (cut, frame) = (Cut::Whole(content.count), shared.frame_bytes(content.element_bytes));
        let layout = &Layout::new(content, cut, 1, [0..1, 0..1], frame);
        let uses = &[Use { place, read: !written, written }];
        let extent = |window| Extent { layout, uses, window };
        let end = |windows: u64| content.bytes().min(windows as usize * layout.window_bytes());
        let Self { memory, windows: [fetched, stored], .. } = self;
        while *stored < *fetched
            && end(*stored + 1) <= self.moved
            && shared.poll(|context| memory.poll_store(extent(*stored), context))?
        {
            *stored += 1;
        }
        while *fetched < layout.windows().min(*stored + WINDOWS_AHEAD)
            && shared.poll(|context| memory.poll_fetch(extent(*fetched), context))?
        {
            *fetched += 1;
        }
        self.reach = end(*fetched);
        Ok(self.ended && *stored == layout.windows())
    }

    /// Whether it waits for nothing but its own memory.
    pub(super) fn is_held_up(&self) -> bool {
        self.state != State::Posted && self.memory.is_staged() && self.reach == self.moved
    }
}

impl State {
    pub(super) fn receives(self) -> bool {
        matches!(self, Self::Posted | Self::Receiving(_))
    }
}
