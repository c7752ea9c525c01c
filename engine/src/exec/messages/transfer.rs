//! One end of a point-to-point message: its state, and how much of its memory is within reach.

use std::ops::Range;

use ringway_base::copy::copy;
use ringway_collectives::extent::Use;
use ringway_collectives::layout::{BlockRange, Cut, Layout, Side};
use ringway_collectives::{Content, Extent};
use ringway_transport::link::{Fate, Header};

use super::matching::Posting;
use crate::exec::arena::Room;
use crate::exec::event::{Error, Result};
use crate::exec::resources::Resources;
use crate::memory::Memory;
use crate::operation::{Message, OperationId};
use crate::signature::Signature;

/// How many windows of staged memory are kept within reach. A receive clears only that much to be sent.
const WINDOWS_AHEAD: u64 = 8;
/// The longest message that a receive allocates memory for.
const MAX_ALLOCATED_BYTES: u64 = 64 << 30;

/// The protocol's record of one end. Only [`Messages`](super::Messages) reads and changes it.
pub struct Transfer<M> {
    pub id: OperationId,
    pub message: Message,
    pub state: State,
    pub buffer: Buffer<M>,
    /// The sender's count of its messages, as of this one.
    pub number: u64,
    /// The message's place in the order of arrival, once a receive has matched it.
    pub sequence: u64,
    /// How many bytes have been queued, and how many the receiver has cleared, once it has.
    pub queued: usize,
    pub cleared: Option<usize>,
    pub unacknowledged: Unacknowledged,
    /// An eager message that waits for this receive's memory.
    pub held: Option<(Header, Room)>,
    /// The key of the saved message that a withdrawn receive fills, or that a receive is filled from.
    pub saved: Option<usize>,
    /// Whether it is listed among the transfers that wait for their memory.
    pub listed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// A send that waits to be cleared.
    Requested,
    /// Its payload is going to the transfer with this key.
    Sending(u32),
    /// A receive that no message has matched.
    Posted(Posting),
    /// Its payload is coming from the transfer with this key, or in one eager frame.
    Receiving(Option<u32>),
    /// It has been withdrawn, and its payload is going from its buffer to a saved message.
    Saving,
    /// Its payload is coming from a saved message.
    Restoring,
}

impl State {
    pub fn receives(self) -> bool {
        !matches!(self, Self::Requested | Self::Sending(_))
    }

    pub fn is_matched(self) -> bool {
        !matches!(self, Self::Requested | Self::Posted(_))
    }
}

/// The bytes of a send that have been written, and do not count as moved yet.
#[derive(Default)]
pub struct Unacknowledged {
    /// Those that the link retains, and those that it has released although it retains earlier ones.
    retained: usize,
    behind: usize,
}

impl Unacknowledged {
    pub fn bytes(&self) -> usize {
        self.retained + self.behind
    }

    /// Notes a frame's fate, and returns how many more bytes now count as moved.
    pub fn note(&mut self, len: usize, fate: Fate) -> Option<usize> {
        match fate {
            Fate::Retained => self.retained += len,
            Fate::Released if self.retained > 0 => self.behind += len,
            Fate::Released => return Some(len),
            Fate::Acknowledged => {
                self.retained -= len;
                return Some(
                    len + if self.retained == 0 { std::mem::take(&mut self.behind) } else { 0 },
                );
            }
        }
        None
    }
}

/// A message's memory, which is passed through once from its start.
pub struct Buffer<M> {
    memory: M,
    len: usize,
    /// How many bytes have been written out or have arrived, and whether the last frame was among them.
    moved: usize,
    ended: bool,
    /// How many bytes have been brought within reach. It ends on an element.
    reach: usize,
    /// How many windows have been fetched, and how many stored.
    windows: [u64; 2],
}

impl<M: Memory> Transfer<M> {
    #[inline]
    pub fn new(id: OperationId, message: Message, state: State, memory: M) -> Self {
        let len = message.content.bytes();
        let reach = if memory.is_staged() { 0 } else { len };
        let buffer = Buffer { memory, len, moved: 0, ended: false, reach, windows: [0; 2] };
        let (number, sequence, queued, cleared, held, saved, listed) = Default::default();
        let unacknowledged = Unacknowledged::default();
        Self {
            id,
            message,
            state,
            buffer,
            number,
            sequence,
            queued,
            cleared,
            unacknowledged,
            held,
            saved,
            listed,
        }
    }

    /// What a receive would hold if it took the message whose signature is `theirs`.
    pub fn content_for(&self, theirs: Signature) -> Content {
        let Message { content, takes_shorter, .. } = self.message;
        let most = match takes_shorter && !self.buffer.is_staged() {
            _ if self.buffer.awaits_length() => MAX_ALLOCATED_BYTES / content.element_bytes as u64,
            true => content.count as u64,
            false => return content,
        };
        Content { count: theirs.count().min(most) as usize, ..content }
    }

    /// Gives a receive that awaits its length the memory for `content`.
    pub fn allocate(&mut self, content: Content) -> Result {
        if self.buffer.awaits_length() {
            self.buffer
                .memory
                .allocate(content.bytes())
                .then_some(())
                .ok_or(Error::OutOfMemory(content.bytes()))?;
            self.buffer.reach = content.bytes();
        }
        Ok(())
    }

    /// Has a receive that has not begun fill only as much of its memory as `content` takes.
    pub fn shorten(&mut self, content: Content) {
        (self.message.content, self.buffer.len) = (content, content.bytes());
        self.buffer.reach = self.buffer.reach.min(self.buffer.len);
    }

    /// Stores the windows that are done with, and fetches the next. Returns whether the transfer is over,
    /// and whether it waits for its memory.
    #[inline]
    pub fn stage(&mut self, res: &Resources<M>) -> Result<(bool, bool)> {
        let Buffer { memory, len, moved, ended, reach, windows: [fetched, stored] } =
            &mut self.buffer;
        if !memory.is_staged() {
            return Ok((*ended, false));
        }
        let (content, receives) = (self.message.content, self.state.receives());
        let written = receives && self.state != State::Saving;
        let place =
            BlockRange { side: if receives { Side::Output } else { Side::Input }, blocks: 0..1 };
        let (cut, frame) = (Cut::Whole(content.count), res.frame_bytes(content.element_bytes));
        let layout = &Layout::new(content, cut, 1, [0..1, 0..1], frame);
        let uses = &[Use { place, read: !written, written }];
        let extent = |window| Extent { layout, uses, window };
        let end = |windows: u64| (*len).min(windows as usize * layout.window_bytes());
        let waits = loop {
            let may_store = *stored < *fetched && end(*stored + 1) <= *moved;
            if may_store && res.poll(|cx| memory.poll_store(extent(*stored), cx))? {
                *stored += 1;
                continue;
            }
            let may_fetch = *fetched < layout.windows().min(*stored + WINDOWS_AHEAD);
            if !(may_fetch && res.poll(|cx| memory.poll_fetch(extent(*fetched), cx))?) {
                break may_store || may_fetch;
            }
            *fetched += 1;
        };
        *reach = end(*fetched);
        Ok((*ended && *stored == layout.windows(), waits))
    }

    /// Whether it waits for nothing but its own memory.
    pub fn awaits_memory(&self) -> bool {
        let is_posted = matches!(self.state, State::Posted(_));
        !is_posted && self.buffer.memory.is_staged() && self.buffer.available().is_empty()
    }

    /// A transfer that has had all its bytes may still be waiting for its memory, but needs no peer.
    pub fn needs_its_peer(&self) -> bool {
        let is_local = matches!(self.state, State::Saving | State::Restoring);
        !self.buffer.ended && self.held.is_none() && !is_local
    }
}

impl<M: Memory> Buffer<M> {
    /// The bytes that are within reach and have not moved yet.
    pub fn available(&self) -> Range<usize> {
        self.moved..self.reach
    }

    pub fn is_all_in_reach(&self) -> bool {
        self.reach == self.len
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    pub fn is_staged(&self) -> bool {
        self.memory.is_staged()
    }

    pub fn awaits_length(&self) -> bool {
        self.memory.awaits_length()
    }

    /// Counts `len` more bytes as moved.
    pub fn advance(&mut self, len: usize) {
        self.moved += len;
        self.ended = self.moved == self.len;
    }

    /// Some bytes to send, from `offset` in the message on.
    pub fn source(&self, offset: usize) -> &[u8] {
        self.memory.input(offset..self.reach)
    }

    /// Some room for incoming bytes, from `offset` past those that have moved.
    pub fn target(&mut self, offset: usize) -> &mut [u8] {
        self.memory.output_mut(self.moved + offset..self.reach)
    }

    /// Receives as many of `bytes` as are within reach, and returns their number.
    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        let (len, mut done) = (bytes.len().min(self.available().len()), 0);
        while done < len {
            let target = self.memory.output_mut(self.moved + done..self.moved + len);
            copy(target, &bytes[done..][..target.len()]);
            done += target.len();
        }
        self.advance(len);
        len
    }

    /// Appends the received bytes that are within reach to `saved`.
    pub fn save_to(&mut self, saved: &mut Vec<u8>) {
        while saved.len() < self.reach {
            saved.extend_from_slice(self.memory.output(saved.len()..self.reach));
        }
        self.advance(self.available().len());
    }

    /// Starts again from the beginning, after all has been received and stored.
    pub fn rewind(&mut self) {
        self.memory.rewind();
        self.reach = if self.memory.is_staged() { 0 } else { self.len };
        (self.moved, self.ended, self.windows) = (0, false, [0; 2]);
    }

    pub fn into_memory(self) -> M {
        self.memory
    }
}
