//! Point-to-point messages.
//!
//! ```text
//! small, with credit   EagerMessage: tag, signature, payload  ->   held until a receive matches it
//! any other            RequestToSend: tag, signature          ->   listed until a receive matches it
//!                                                             <-   ClearToSend: so many bytes
//!                      MessageData, MessageData, ...          ->   straight into the receive's buffer
//! ```
//!
//! A receive into staged memory clears a few windows at a time, and further ones as they fill.
//!
//! What waits for a receive is bounded: eager messages by the credit, and requests by the number of
//! operations that their sender may have in progress. A frame names a transfer by its key on the rank that
//! gets the frame, and by the sender's count of its messages, which exposes a stale key.
//!
//! A receive that is withdrawn after it has matched a message gives the message back at once, to its place
//! in the order of arrival. The sender cannot send it again. So the withdrawn receive goes on until it has
//! all the bytes, and saves them before it lets go of its buffer. The next receive is filled from that copy.

mod matching;
mod transfer;

use matching::{Data, Envelope, Matcher};
use ringway_base::{Fault, FaultKind};
use ringway_transport::link::{Fate, Header, Kind, Position};
use slab::Slab;
use transfer::{Buffer, State, Transfer};

use super::arena::{Arena, Room};
use super::completions::{Completions, Receipt};
use super::event::{Error, Result, Subject, require_same};
use super::links::{Body, Payload, Route};
use super::resources::Io;
use crate::memory::Memory;
use crate::operation::{Message, OperationId, Outcome};
use crate::signature::Signature;

/// How many frames of one message wait to be written at a time, so that other messages get their turn.
const FRAMES_QUEUED: usize = 2;

pub struct Messages<M> {
    transfers: Slab<Transfer<M>>,
    matcher: Matcher,
    saved: Slab<Saved>,
    /// The transfers that wait for their memory. Some may have ended since.
    staging: Vec<usize>,
    /// How many messages this rank has sent.
    sent: u64,
    /// The digest of the members' order, which every signature carries.
    order: u32,
}

/// The bytes of a message that was given back.
#[derive(Default)]
struct Saved {
    bytes: Vec<u8>,
    complete: bool,
    /// The receive that has matched it since.
    receiver: Option<usize>,
}

/// A message in progress, as the executor's owner sees it.
#[derive(Clone, Copy)]
pub struct MessageWait {
    pub peer: Option<u32>,
    pub tag: u64,
    pub receiving: bool,
    /// Whether the other end has taken it up.
    pub matched: bool,
    pub needs_its_peer: bool,
}

impl<M: Memory> Messages<M> {
    pub fn new() -> Self {
        let (transfers, matcher, saved, staging) = Default::default();
        Self { transfers, matcher, saved, staging, sent: 0, order: 0 }
    }

    pub fn join(&mut self, order: u32) {
        self.order = order;
    }

    pub fn len(&self) -> usize {
        self.transfers.len()
    }

    pub fn in_progress(&self) -> impl Iterator<Item = (OperationId, MessageWait)> {
        self.transfers.iter().map(|(_, transfer)| (transfer.id, wait(transfer)))
    }

    pub fn get(&self, key: usize) -> Option<MessageWait> {
        self.transfers.get(key).map(wait)
    }

    /// Whether any message waits for nothing but this rank's own memory.
    pub fn awaits_memory(&self) -> bool {
        self.transfers.iter().any(|(_, transfer)| transfer.awaits_memory())
    }

    /// Whether the message that `receive` would match has its bytes on this rank.
    pub fn has_data_for(&self, receive: &Message) -> bool {
        self.matcher.has_data_for((receive.peer, receive.tag))
    }

    pub fn send(&mut self, id: OperationId, message: Message, memory: M, io: &mut Io<M>) -> Result {
        let key = self.insert(id, message, State::Requested, memory, io);
        self.sent += 1;
        self.stage(key, io)?;
        let (peer, len) = (message.peer.expect("a send has a peer"), message.content.bytes());
        let mut header = self.request_to_send(&message);
        let transfer = &mut self.transfers[key];
        (transfer.number, header.position.call, header.ordinal) =
            (self.sent, self.sent, key as u32);
        if peer == io.res.me {
            return self.arrive(peer, &header, Data::AtSender, io);
        }
        // An eager message that waited for its memory could be overtaken. A request keeps its place.
        let mut payload = Body::EMPTY;
        if transfer.buffer.is_all_in_reach() && io.flow.admit_message(peer, len) {
            (transfer.state, transfer.queued) = (State::Sending(0), len);
            payload = Body::Lent(Payload::Transfer { group: io.group, key, offset: 0 });
            header = header.with_kind(Kind::EagerMessage);
            header.len = len as u32;
        }
        io.send(peer, header, payload);
        Ok(())
    }

    pub fn receive(
        &mut self,
        id: OperationId,
        message: Message,
        memory: M,
        io: &mut Io<M>,
    ) -> Result {
        let key = self.insert(id, message, State::Receiving(None), memory, io);
        let pattern = (message.peer, message.tag);
        if let Some(envelope) = self.matcher.take(pattern) {
            return self.deliver(key, envelope, io);
        }
        self.transfers[key].state = State::Posted(self.matcher.post(pattern, key));
        // The link is how this rank would hear that the peer has gone.
        message.peer.filter(|&peer| peer != io.res.me).inspect(|&peer| _ = io.res.links.need(peer));
        Ok(())
    }

    /// Withdraws a receive, whether or not it has ended. Any other operation is left as it is.
    pub fn withdraw(&mut self, id: OperationId, io: &mut Io<M>) -> Result {
        if let Some((Receipt { message, sequence }, memory)) = io.res.completions.reopen(id) {
            let key = self.insert(id, message, State::Receiving(None), memory, io);
            self.transfers[key].sequence = sequence;
            self.give_back(key, io)?;
            return self.start_saving(key, io);
        }
        match io.res.completions.transfer(id).map(|key| (key, self.transfers[key].state)) {
            Some((key, State::Posted(_))) => {
                self.end(key, Err(withdrawn()), &mut io.res.completions)
            }
            Some((key, State::Receiving(_) | State::Restoring)) => self.give_back(key, io)?,
            _ => {}
        }
        Ok(())
    }

    /// Takes the header of one of this module's frames. Nothing in it is trusted.
    pub fn begin_frame(&mut self, peer: u32, header: &Header, io: &mut Io<M>) -> Result<Route> {
        let (key, len) = (header.ordinal as usize, header.len as usize);
        let stray = Err(Error::Violation(peer, "a frame that is no part of any message"));
        let named = self.transfers.get_mut(key).filter(|transfer| {
            (transfer.message.peer, transfer.number) == (Some(peer), header.position.call)
        });
        match (header.kind(), named) {
            (Some(Kind::EagerMessage), _) => {
                let is_direct = |&(_, key): &(_, usize)| {
                    let Transfer { message, buffer, .. } = &self.transfers[key];
                    message.check.is_none() && !buffer.is_staged()
                };
                let Some((posting, key)) = self.matcher.receive_for(peer, header).filter(is_direct)
                else {
                    return Ok(Route::Hold(io.res.arena.reserve(len)));
                };
                self.matcher.unpost(posting);
                let sequence = self.matcher.next_sequence();
                self.pair(key, peer, header, sequence).map(|()| Route::Deliver(key))
            }
            (Some(Kind::RequestToSend), _) => {
                self.arrive(peer, header, Data::AtSender, io).map(|()| Route::Discard)
            }
            (Some(Kind::ClearToSend), Some(transfer)) if !transfer.state.receives() => {
                let (content, cleared) =
                    (transfer.message.content, header.position.window as usize);
                let is_eager = transfer.state != State::Requested && transfer.cleared.is_none();
                if is_eager || cleared > content.bytes() {
                    return stray;
                }
                transfer.state = State::Sending(header.offset as u32);
                transfer.cleared =
                    transfer.cleared.max(Some(cleared - cleared % content.element_bytes));
                self.advance(key, io).map(|()| Route::Discard)
            }
            (
                Some(Kind::MessageData),
                Some(transfer @ Transfer { state: State::Receiving(Some(_)), .. }),
            ) => {
                let (Message { content, check, .. }, room) =
                    (transfer.message, transfer.buffer.available());
                let fits = !transfer.buffer.has_ended()
                    && header.offset == room.start as u64
                    && len <= room.len()
                    && len.is_multiple_of(content.element_bytes);
                match (fits, check) {
                    (false, _) => stray,
                    (true, None) => Ok(Route::Deliver(key)),
                    (true, Some(_)) => Ok(Route::Hold(io.res.arena.reserve(len))),
                }
            }
            _ => stray,
        }
    }

    /// Where bytes on [`Route::Deliver`] go.
    pub fn place(&mut self, key: usize, offset: usize) -> Option<&mut [u8]> {
        Some(self.transfers.get_mut(key)?.buffer.target(offset))
    }

    /// Takes the end of a frame that went into the arena.
    pub fn hold(&mut self, peer: u32, header: &Header, room: Room, io: &mut Io<M>) -> Result {
        match header.kind() {
            Some(Kind::EagerMessage) => self.arrive(peer, header, Data::Held(room), io),
            _ => self.unpack(header.ordinal as usize, peer, header, room, io),
        }
    }

    /// Some bytes of a send, from `offset` on.
    pub fn source(&self, key: usize, offset: usize) -> &[u8] {
        self.transfers[key].buffer.source(offset)
    }

    /// Notes what has become of a frame of a send. Its bytes count as moved once the link has let go of them, and of
    /// all before them.
    pub fn sent(&mut self, key: usize, len: usize, fate: Fate, io: &mut Io<M>) -> Result {
        let Some(transfer) = self.transfers.get_mut(key) else { return Ok(()) };
        match transfer.unacknowledged.note(len, fate) {
            Some(released) => self.moved(key, released, io),
            None => self.advance(key, io),
        }
    }

    /// Counts `len` bytes of a transfer as sent or as received.
    pub fn moved(&mut self, key: usize, len: usize, io: &mut Io<M>) -> Result {
        let Some(transfer) = self.transfers.get_mut(key) else { return Ok(()) };
        transfer.buffer.advance(len);
        self.advance(key, io)
    }

    /// Looks again at the transfers that wait for their memory.
    pub fn poll_memory(&mut self, io: &mut Io<M>) -> Result {
        for key in std::mem::take(&mut self.staging) {
            if self.transfers.get_mut(key).is_some_and(|one| std::mem::take(&mut one.listed)) {
                self.advance(key, io)?;
            }
        }
        Ok(())
    }

    /// Removes a transfer, and ends its operation.
    pub fn end(
        &mut self,
        key: usize,
        result: std::result::Result<(), Fault>,
        completions: &mut Completions<M>,
    ) {
        let Transfer { id, buffer, message, state, sequence, .. } = self.transfers.remove(key);
        if let State::Posted(posting) = state {
            self.matcher.unpost(posting);
        } else if state.receives() && result.is_ok() {
            completions.set_receipt(id, Receipt { message, sequence });
        }
        let number = message.peer.unwrap_or(0).into();
        completions.end(id, Outcome { number, result, memory: buffer.into_memory() });
    }

    /// Lets go of everything, and returns the operations that were in progress.
    pub fn stop(&mut self, arena: &mut Arena) -> impl Iterator<Item = (OperationId, u64, M)> {
        let Self { transfers, matcher, .. } = std::mem::replace(self, Self::new());
        for envelope in matcher.into_unexpected() {
            if let Data::Held(room) = envelope.data {
                arena.release(room);
            }
        }
        transfers.into_iter().map(|(_, Transfer { id, buffer, held, .. })| {
            held.into_iter().for_each(|(_, room)| arena.release(room));
            (id, 0, buffer.into_memory())
        })
    }

    /// Returns the new transfer's key.
    #[inline]
    fn insert(
        &mut self,
        id: OperationId,
        message: Message,
        state: State,
        memory: M,
        io: &mut Io<M>,
    ) -> usize {
        let key = self.transfers.insert(Transfer::new(id, message, state, memory));
        io.res.completions.set_transfer(id, key);
        key
    }

    fn request_to_send(&self, message: &Message) -> Header {
        let mut header = Header::new(Kind::RequestToSend);
        header.position.window = message.tag;
        header.signature = Signature::message(message.content, self.order).to_words();
        header
    }

    /// Stages a transfer's memory, and returns whether the transfer is over.
    #[inline]
    fn stage(&mut self, key: usize, io: &Io<M>) -> Result<bool> {
        let (is_over, waits) = self.transfers[key].stage(io.res)?;
        if waits && !std::mem::replace(&mut self.transfers[key].listed, true) {
            self.staging.push(key);
        }
        Ok(is_over)
    }

    /// Takes a transfer as far as its memory and its other end allow.
    fn advance(&mut self, key: usize, io: &mut Io<M>) -> Result {
        if let State::Saving | State::Restoring = self.transfers[key].state {
            return self.copy_saved(key, io);
        }
        if self.stage(key, io)? {
            if self.transfers[key].saved.is_some() {
                return self.start_saving(key, io);
            }
            self.end(key, Ok(()), &mut io.res.completions);
            return Ok(());
        }
        let transfer = &mut self.transfers[key];
        let Some(peer) = transfer.message.peer.filter(|_| !transfer.buffer.has_ended()) else {
            return Ok(());
        };
        let reach = transfer.buffer.available().end;
        match transfer.state {
            State::Sending(to) if peer == io.res.me => self.copy_to_self(key, to as usize, io)?,
            State::Receiving(Some(from)) if peer == io.res.me => {
                self.copy_to_self(from as usize, key, io)?
            }
            State::Sending(receiver) => queue_data(transfer, key, peer, receiver, io),
            State::Receiving(Some(sender)) if transfer.cleared < Some(reach) => {
                if transfer.cleared.replace(reach).is_none() {
                    offer_targets(transfer, key, peer, io);
                }
                let mut clear = Header::new(Kind::ClearToSend);
                clear.position = Position { call: transfer.number, window: reach as u64 };
                (clear.ordinal, clear.offset) = (sender, key as u64);
                io.send(peer, clear, Body::EMPTY);
            }
            _ => {
                if let Some((header, room)) =
                    transfer.held.take_if(|_| transfer.buffer.is_all_in_reach())
                {
                    self.unpack(key, peer, &header, room, io)?;
                }
            }
        }
        Ok(())
    }

    /// Copies a message that this rank sends to itself.
    fn copy_to_self(&mut self, sender: usize, receiver: usize, io: &mut Io<M>) -> Result {
        loop {
            let (from, to) =
                self.transfers.get2_mut(sender, receiver).expect("both ends end together");
            let (start, is_empty) =
                (from.buffer.available().start, from.message.content.bytes() == 0);
            if !is_empty && (from.buffer.available().is_empty() || to.buffer.available().is_empty())
            {
                return Ok(());
            }
            let len = to.buffer.fill(if is_empty { &[] } else { from.buffer.source(start) });
            from.buffer.advance(len);
            if from.buffer.has_ended() {
                self.advance(sender, io)?;
                return self.advance(receiver, io);
            }
            self.stage(sender, io)?;
            self.stage(receiver, io)?;
        }
    }

    fn arrive(&mut self, peer: u32, header: &Header, data: Data, io: &mut Io<M>) -> Result {
        let sequence = self.matcher.next_sequence();
        self.match_or_keep(Envelope { peer, header: *header, sequence, data }, io)
    }

    /// Gives a message to the receive that is waiting for it, or keeps it for a later one.
    fn match_or_keep(&mut self, envelope: Envelope, io: &mut Io<M>) -> Result {
        // A receive of another shape was posted for a later message than one that is being given back.
        let suits = |&(_, key): &(_, usize)| {
            let theirs = Signature::from_words(envelope.header.signature);
            !matches!(envelope.data, Data::Saved(_))
                || Signature::message(self.transfers[key].content_for(theirs), self.order) == theirs
        };
        let Some((posting, key)) =
            self.matcher.receive_for(envelope.peer, &envelope.header).filter(suits)
        else {
            self.matcher.keep(envelope);
            return Ok(());
        };
        self.matcher.unpost(posting);
        self.deliver(key, envelope, io)
    }

    /// Gives a receive its message.
    fn deliver(&mut self, key: usize, envelope: Envelope, io: &mut Io<M>) -> Result {
        let Envelope { peer, header, sequence, data } = envelope;
        let paired = self.pair(key, peer, &header, sequence);
        let transfer = &mut self.transfers[key];
        match data {
            // Stopping the group releases the room too.
            Data::Held(room) => transfer.held = Some((header, room)),
            Data::Saved(saved) => {
                (transfer.state, transfer.saved) = (State::Restoring, Some(saved));
                self.saved[saved].receiver = Some(key);
            }
            Data::AtSender if peer == io.res.me => {
                self.transfers[header.ordinal as usize].state = State::Sending(key as u32);
            }
            Data::AtSender => io.flow.matched(peer),
        }
        paired.and_then(|()| self.advance(key, io))
    }

    /// Ties a receive to a message, if the two agree.
    fn pair(&mut self, key: usize, peer: u32, header: &Header, sequence: u64) -> Result {
        let transfer = &mut self.transfers[key];
        let (tag, theirs) = (transfer.message.tag, Signature::from_words(header.signature));
        let content = transfer.content_for(theirs);
        if Signature::message(content, self.order) == theirs {
            transfer.allocate(content)?;
            transfer.shorten(content);
        }
        let expected =
            if transfer.buffer.awaits_length() { content } else { transfer.message.content };
        let ours = Signature::message(expected, self.order);
        require_same(peer, Subject::Message { tag }, ours, theirs)?;
        if header.kind() == Some(Kind::EagerMessage) && header.len as usize != content.bytes() {
            return Err(Error::Violation(peer, "a message of another length than it stated"));
        }
        let sender = (header.kind() == Some(Kind::RequestToSend)).then_some(header.ordinal);
        (transfer.message.peer, transfer.state) = (Some(peer), State::Receiving(sender));
        (transfer.number, transfer.sequence) = (header.position.call, sequence);
        Ok(())
    }

    /// Checks a held frame, and copies it into its receive.
    fn unpack(
        &mut self,
        key: usize,
        peer: u32,
        header: &Header,
        room: Room,
        io: &mut Io<M>,
    ) -> Result {
        let (Transfer { buffer, message, .. }, bytes) =
            (&mut self.transfers[key], io.res.arena.bytes(&room));
        let filled = message.check.is_none_or(|valid| valid(bytes)).then(|| buffer.fill(bytes));
        io.res.arena.release(room);
        filled.ok_or(Error::Violation(peer, "bytes that are not values of the message's type"))?;
        io.flow.consumed(peer, header);
        self.advance(key, io)
    }

    /// Lets another receive have the message that this one has matched.
    fn give_back(&mut self, key: usize, io: &mut Io<M>) -> Result {
        let header = self.request_to_send(&self.transfers[key].message);
        let Transfer { message, sequence, state, saved, .. } = &mut self.transfers[key];
        let saved = *saved.get_or_insert_with(|| self.saved.insert(Saved::default()));
        let peer = message.peer.expect("a receive that has a message knows its sender");
        let envelope = Envelope { peer, header, sequence: *sequence, data: Data::Saved(saved) };
        if *state == State::Restoring {
            self.saved[saved].receiver = None;
            self.end(key, Err(withdrawn()), &mut io.res.completions);
        }
        self.match_or_keep(envelope, io)
    }

    /// Begins to copy a withdrawn receive's whole message out of its buffer.
    fn start_saving(&mut self, key: usize, io: &mut Io<M>) -> Result {
        let transfer = &mut self.transfers[key];
        let (saved, len) =
            (transfer.saved.expect("it gave back"), transfer.message.content.bytes());
        self.saved[saved].bytes.try_reserve_exact(len).map_err(|_| Error::OutOfMemory(len))?;
        transfer.buffer.rewind();
        transfer.state = State::Saving;
        self.copy_saved(key, io)
    }

    /// Copies between a transfer's buffer and its saved message, as far as its memory allows.
    fn copy_saved(&mut self, key: usize, io: &mut Io<M>) -> Result {
        let Transfer { saved, state, .. } = self.transfers[key];
        let (saved, saving) = (saved.expect("it saves or restores"), state == State::Saving);
        loop {
            let (Saved { bytes, complete, .. }, buffer) =
                (&mut self.saved[saved], &mut self.transfers[key].buffer);
            match (saving, complete) {
                (true, _) => buffer.save_to(bytes),
                (false, true) => _ = buffer.fill(&bytes[buffer.available().start..]),
                (false, false) => return Ok(()),
            }
            if self.stage(key, io)? {
                break;
            } else if self.transfers[key].buffer.available().is_empty() {
                return Ok(());
            }
        }
        self.end(key, if saving { Err(withdrawn()) } else { Ok(()) }, &mut io.res.completions);
        if !saving {
            self.saved.remove(saved);
            return Ok(());
        }
        self.saved[saved].complete = true;
        self.saved[saved].receiver.map_or(Ok(()), |receiver| self.copy_saved(receiver, io))
    }
}

/// Lets the sender's adapter write a message that is about to be cleared straight into its receive.
fn offer_targets<M: Memory>(transfer: &mut Transfer<M>, key: usize, peer: u32, io: &mut Io<M>) {
    if transfer.message.check.is_some() || transfer.buffer.is_staged() {
        return;
    }
    let mut data = Header::new(Kind::MessageTarget);
    (data.group, data.position.call, data.ordinal) = (io.flow.group(), transfer.number, key as u32);
    let data = (data, transfer.message.content.bytes());
    // SAFETY: no frame of it has come, and `begin_frame` delivers them all. Even a receive that is withdrawn keeps its
    // buffer until the last, and a group that stops is cancelled before its memory is released.
    #[allow(unsafe_code)]
    unsafe {
        io.res.links.offer_targets(peer, data, &mut transfer.buffer, Buffer::target);
    }
}

/// Queues the next frames of a send that the transfer `receiver` has cleared.
fn queue_data<M: Memory>(
    transfer: &mut Transfer<M>,
    key: usize,
    peer: u32,
    receiver: u32,
    io: &mut Io<M>,
) {
    let (content, available) = (transfer.message.content, transfer.buffer.available());
    let frame = io.res.frame_bytes(content.element_bytes);
    while let Some(cleared) = transfer.cleared {
        let offset = transfer.queued;
        let len = frame.min(cleared.min(available.end).saturating_sub(offset));
        // An empty message has one empty frame, and is over as soon as the link lets go of that.
        let is_empty = content.bytes() == 0;
        let unwritten = offset - available.start - transfer.unacknowledged.bytes();
        if (len == 0 && !is_empty) || unwritten >= FRAMES_QUEUED * frame {
            return;
        }
        let mut header = Header::new(Kind::MessageData);
        (header.position.call, header.ordinal) = (transfer.number, receiver);
        (header.offset, header.len) = (offset as u64, len as u32);
        transfer.queued += len;
        transfer.cleared.take_if(|_| is_empty);
        let payload = Payload::Transfer { group: io.group, key, offset };
        let is_retained = content.bytes() > io.res.copied_bytes();
        io.send(
            peer,
            header,
            if is_retained { Body::Retained(payload) } else { Body::Lent(payload) },
        );
    }
}

fn wait<M: Memory>(transfer: &Transfer<M>) -> MessageWait {
    let Transfer { message: Message { peer, tag, .. }, state, .. } = *transfer;
    let needs_its_peer = transfer.needs_its_peer();
    MessageWait {
        peer,
        tag,
        receiving: state.receives(),
        matched: state.is_matched(),
        needs_its_peer,
    }
}

fn withdrawn() -> Fault {
    Fault::new(FaultKind::Closed, "the receive was withdrawn")
}
