//! Messages between two ranks.
//!
//! ```text
//! small, with credit    Letter: tag, signature, payload  ->   held until a receive takes it
//! any other             Offer: tag, signature            ->   listed until a receive takes it
//!                                                        <-   Accept: so many bytes
//!                       Body, Body, ...                  ->   straight into the receive's buffer
//! ```
//!
//! A receive into staged memory accepts a few windows at a time, and further ones as they fill.
//!
//! What waits for a receive is bounded: letters by the credit, and offers by the number of tasks that
//! their sender may have in progress. A frame names a transfer by its key on the rank that gets the
//! frame, and by the sender's count of its messages, which tells a stale key.

use ringway_base::{Fault, FaultKind};
use ringway_transport::link::{Header, Kind, Position};
use slab::Slab;

use super::matching::{Arrival, Data, Matcher};
use super::receive::violation;
use super::transfer::{State, Transfer};
use super::withdrawal::Saved;
use super::{Group, Route};
use crate::arena::Room;
use crate::call::{MAX_IN_FLIGHT, Message, OperationId, Outcome};
use crate::links::Payload;
use crate::outcomes::Receipt;
use crate::{Memory, Shared, Signature};

/// How many frames of one message are queued at a time, so that others get their turn.
const FRAMES_QUEUED: usize = 2;

pub(super) struct Post<M> {
    pub(super) transfers: Slab<Transfer<M>>,
    pub(super) matcher: Matcher,
    pub(super) saved: Slab<Saved>,
    /// The transfers that wait for their memory. Some may have ended since.
    pub(super) staging: Vec<usize>,
    /// How many messages this rank has sent.
    sent: u64,
}

impl<M: Memory> Post<M> {
    pub(super) fn new() -> Self {
        let (transfers, saved) = (Slab::new(), Slab::new());
        Self { transfers, matcher: Matcher::default(), saved, staging: Vec::new(), sent: 0 }
    }

    /// Returns the new transfer's key.
    pub(super) fn insert(
        &mut self,
        message: Message,
        state: State,
        memory: M,
        op_id: OperationId,
        shared: &mut Shared<M>,
    ) -> usize {
        let key = self.transfers.insert(Transfer::new(message, state, memory, op_id, shared.now));
        shared.outcomes.set_transfer(op_id, key);
        key
    }

    /// Removes a transfer, and files its outcome.
    pub(super) fn end(&mut self, key: usize, result: Result<(), Fault>, shared: &mut Shared<M>) {
        let Transfer { op_id, memory, message, state, sequence, .. } = self.transfers.remove(key);
        match state {
            State::Posted(posting) => self.matcher.unpost(posting),
            _ if state.receives() && result.is_ok() => {
                shared.outcomes.set_receipt(op_id, Receipt { message, sequence });
            }
            _ => {}
        }
        let number = message.peer.unwrap_or(0).into();
        shared.outcomes.file(op_id, Outcome { number, result, memory });
    }

    /// Lets go of everything, and returns the transfers' tickets and memory.
    pub(super) fn clear(&mut self, shared: &mut Shared<M>) -> Vec<(OperationId, M)> {
        let Self { transfers, matcher, .. } = std::mem::replace(self, Self::new());
        for arrival in matcher.into_arrivals() {
            if let Data::Held(room) = arrival.data {
                shared.arena.release(room);
            }
        }
        let end = |(_, Transfer { op_id, memory, letter, .. })| {
            letter.into_iter().for_each(|(_, room)| shared.arena.release(room));
            (op_id, memory)
        };
        transfers.into_iter().map(end).collect()
    }

    /// Ends the receives that no message has met with `fault`. No other rank knows of them.
    pub(super) fn end_posted(&mut self, fault: &Fault, shared: &mut Shared<M>) {
        let posted = self.transfers.iter().filter(|(_, transfer)| transfer.state.is_posted());
        for key in Vec::from_iter(posted.map(|(key, _)| key)) {
            self.end(key, Err(fault.clone()), shared);
        }
    }
}

impl<M: Memory> Group<M> {
    pub(super) fn start_send(&mut self, key: usize, shared: &mut Shared<M>) -> Result<(), Fault> {
        self.post.sent += 1;
        let transfer = &mut self.post.transfers[key];
        let (message, peer) = (transfer.message, transfer.message.peer.expect("a send has a peer"));
        (transfer.state, transfer.number) = (State::Offered, self.post.sent);
        transfer.stage(&mut self.post.staging, shared)?;
        let (len, reach, budget) = (message.content.bytes(), transfer.reach, self.budget);
        let mut header = Header::new(Kind::RequestToSend);
        header.position = Position { call: self.post.sent, window: message.tag };
        (header.ordinal, header.signature) =
            (key as u32, Signature::message(message.content, self.order).to_words());
        if peer == shared.me {
            return self.arrive_afresh(peer, &header, Data::AtSender, shared);
        }
        let mut payload = Payload::default();
        // A letter that waited for its memory could be overtaken. An offer keeps its place.
        if reach == len && self.channel(peer).afford(len, budget) {
            let transfer = &mut self.post.transfers[key];
            (transfer.state, transfer.queued) = (State::Sending(0), len);
            (header, payload) = (header.with_kind(Kind::EagerMessage), self.payload(key, 0));
            header.len = len as u32;
        }
        self.send(peer, header, payload, shared);
        Ok(())
    }

    pub(super) fn start_receive(
        &mut self,
        key: usize,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let message = self.post.transfers[key].message;
        let pattern = (message.peer, message.tag);
        if let Some(arrival) = self.post.matcher.take(pattern) {
            return self.meet(key, arrival, shared);
        }
        self.post.transfers[key].state = State::Posted(self.post.matcher.post(pattern, key));
        // The link is how we would hear that the peer has gone.
        message.peer.filter(|&peer| peer != shared.me).map(|peer| shared.links.need(peer));
        Ok(())
    }

    /// Takes the header of one of this module's frames.
    pub(super) fn begin_post(
        &mut self,
        peer: u32,
        header: &Header,
        kind: Kind,
        shared: &mut Shared<M>,
    ) -> Result<Route, Fault> {
        let (key, len) = (header.ordinal as usize, header.len as usize);
        let stray =
            |shared: &Shared<M>| violation(peer, "a frame that is no part of any message", shared);
        let named = self.post.transfers.get_mut(key).filter(|transfer| {
            (transfer.message.peer, transfer.number) == (Some(peer), header.position.call)
        });
        match (kind, named) {
            (Kind::EagerMessage, _) => {
                let unchecked = |&(_, key): &(_, usize)| {
                    let Transfer { message, memory, .. } = &self.post.transfers[key];
                    message.check.is_none() && !memory.is_staged()
                };
                let Some((posting, key)) =
                    self.post.matcher.receive_for(peer, header).filter(unchecked)
                else {
                    return Ok(Route::Hold(shared.arena.reserve(len)));
                };
                self.post.matcher.unpost(posting);
                let sequence = self.post.matcher.next_sequence();
                self.pair(key, peer, header, sequence, shared).map(|()| Route::Deliver(key))
            }
            (Kind::RequestToSend, _) => {
                let offers = &mut self.channel(peer).offers;
                *offers += 1;
                if *offers > MAX_IN_FLIGHT {
                    return Err(violation(
                        peer,
                        "more messages than it may have in progress",
                        shared,
                    ));
                }
                self.arrive_afresh(peer, header, Data::AtSender, shared).map(|()| Route::Discard)
            }
            (Kind::ClearToSend, Some(transfer)) if !transfer.state.receives() => {
                let (content, accepted) = (transfer.message.content, header.position.window);
                let is_letter = transfer.state != State::Offered && transfer.accepted.is_none();
                if is_letter || accepted > content.bytes() as u64 {
                    return Err(stray(shared));
                }
                let accepted = accepted as usize - accepted as usize % content.element_bytes;
                transfer.state = State::Sending(header.offset as u32);
                transfer.accepted = transfer.accepted.max(Some(accepted));
                self.carry_on(key, shared).map(|()| Route::Discard)
            }
            (
                Kind::MessageData,
                Some(transfer @ Transfer { state: State::Receiving(Some(_)), .. }),
            ) => {
                let Message { content, check, .. } = transfer.message;
                let fits = !transfer.ended
                    && header.offset == transfer.moved as u64
                    && len <= transfer.reach - transfer.moved
                    && len.is_multiple_of(content.element_bytes);
                match (fits, check) {
                    (false, _) => Err(stray(shared)),
                    (true, None) => Ok(Route::Deliver(key)),
                    (true, Some(_)) => Ok(Route::Hold(shared.arena.reserve(len))),
                }
            }
            _ => Err(stray(shared)),
        }
    }

    /// Where bytes on [`Route::Deliver`] go.
    pub(crate) fn deliver(&mut self, key: usize, offset: usize) -> Option<&mut [u8]> {
        let Transfer { memory, reach, moved, .. } = self.post.transfers.get_mut(key)?;
        Some(memory.output_mut(*moved + offset..*reach))
    }

    /// Takes a letter or a body that had to be held.
    pub(super) fn end_held_post(
        &mut self,
        peer: u32,
        header: &Header,
        room: Room,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        match header.kind() {
            Some(Kind::EagerMessage) => self.arrive_afresh(peer, header, Data::Held(room), shared),
            _ => self.unpack(header.ordinal as usize, peer, header, room, shared),
        }
    }

    /// Some bytes of a queued frame's payload.
    pub(super) fn post_source(&self, key: usize, offset: usize) -> &[u8] {
        let Transfer { memory, reach, .. } = &self.post.transfers[key];
        memory.input(offset..*reach)
    }

    /// Counts `len` bytes of a transfer as written or as received.
    pub(crate) fn transferred(
        &mut self,
        key: usize,
        len: usize,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let Some(transfer) = self.post.transfers.get_mut(key) else { return Ok(()) };
        self.moved_at = Some(shared.now);
        transfer.moved += len;
        transfer.ended = transfer.moved == transfer.message.content.bytes();
        self.carry_on(key, shared)
    }

    /// Looks again at the transfers that wait for their memory.
    pub(super) fn poll_transfers(&mut self, shared: &mut Shared<M>) -> Result<(), Fault> {
        for key in std::mem::take(&mut self.post.staging) {
            if self.post.transfers.get_mut(key).is_some_and(|one| std::mem::take(&mut one.listed)) {
                self.carry_on(key, shared)?;
            }
        }
        Ok(())
    }

    /// Takes a transfer as far as its memory and its other end allow.
    pub(super) fn carry_on(&mut self, key: usize, shared: &mut Shared<M>) -> Result<(), Fault> {
        let transfer = &mut self.post.transfers[key];
        if let State::Saving | State::Restoring = transfer.state {
            return self.copy_saved(key, shared);
        }
        match (transfer.stage(&mut self.post.staging, shared)?, transfer.saved) {
            (true, Some(_)) => return self.start_saving(key, shared),
            (true, None) => {
                self.post.end(key, Ok(()), shared);
                return Ok(());
            }
            (false, _) => {}
        }
        let Some(peer) = transfer.message.peer.filter(|_| !transfer.ended) else { return Ok(()) };
        let whole = transfer.reach == transfer.message.content.bytes();
        match transfer.state {
            State::Sending(to) if peer == shared.me => self.hand_over(key, to as usize, shared)?,
            State::Receiving(Some(from)) if peer == shared.me => {
                self.hand_over(from as usize, key, shared)?
            }
            State::Sending(receiver) => self.queue_body(key, peer, receiver, shared),
            State::Receiving(Some(sender)) if transfer.accepted < Some(transfer.reach) => {
                transfer.accepted = Some(transfer.reach);
                let mut accept = Header::new(Kind::ClearToSend);
                accept.position = Position { call: transfer.number, window: transfer.reach as u64 };
                (accept.ordinal, accept.offset) = (sender, key as u64);
                self.send(peer, accept, Payload::default(), shared);
            }
            _ => {
                if let Some((header, room)) = transfer.letter.take_if(|_| whole) {
                    self.unpack(key, peer, &header, room, shared)?;
                }
            }
        }
        Ok(())
    }

    /// Copies a message that this rank sends to itself.
    fn hand_over(
        &mut self,
        sender: usize,
        receiver: usize,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let (from, to) =
            self.post.transfers.get2_mut(sender, receiver).expect("both ends end together");
        while from.moved < from.reach.min(to.reach) {
            let range = from.moved..from.reach.min(to.reach);
            let (source, target) = (from.memory.input(range.clone()), to.memory.output_mut(range));
            let run = source.len().min(target.len());
            ringway_base::copy::copy(&mut target[..run], &source[..run]);
            (from.moved, to.moved) = (from.moved + run, from.moved + run);
            if from.moved < from.message.content.bytes() {
                from.stage(&mut self.post.staging, shared)?;
                to.stage(&mut self.post.staging, shared)?;
            }
        }
        if from.moved < from.message.content.bytes() {
            return Ok(());
        }
        (from.ended, to.ended) = (true, true);
        self.carry_on(sender, shared)?;
        self.carry_on(receiver, shared)
    }

    fn arrive_afresh(
        &mut self,
        peer: u32,
        header: &Header,
        data: Data,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let sequence = self.post.matcher.next_sequence();
        self.arrive(Arrival { peer, header: *header, sequence, data }, shared)
    }

    /// Gives a message to the receive that is waiting for it, or keeps it for a later one.
    pub(super) fn arrive(&mut self, arrival: Arrival, shared: &mut Shared<M>) -> Result<(), Fault> {
        // A receive of another shape was posted for a later message than one that is being given back.
        let suits = |&(_, key): &(_, usize)| {
            let expected = Signature::message(self.post.transfers[key].message.content, self.order);
            !matches!(arrival.data, Data::Saved(_))
                || expected.to_words() == arrival.header.signature
        };
        let Some((posting, key)) =
            self.post.matcher.receive_for(arrival.peer, &arrival.header).filter(suits)
        else {
            self.post.matcher.keep(arrival);
            return Ok(());
        };
        self.post.matcher.unpost(posting);
        self.meet(key, arrival, shared)
    }

    /// Gives a receive its message.
    fn meet(
        &mut self,
        key: usize,
        Arrival { peer, header, sequence, data }: Arrival,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let paired = self.pair(key, peer, &header, sequence, shared);
        let transfer = &mut self.post.transfers[key];
        match data {
            // Failing the group releases the room too.
            Data::Held(room) => transfer.letter = Some((header, room)),
            Data::Saved(saved) => {
                (transfer.state, transfer.saved) = (State::Restoring, Some(saved));
                self.post.saved[saved].taker = Some(key);
            }
            Data::AtSender if peer == shared.me => {
                self.post.transfers[header.ordinal as usize].state = State::Sending(key as u32);
            }
            Data::AtSender => self.channel(peer).offers -= 1,
        }
        paired.and_then(|()| self.carry_on(key, shared))
    }

    /// Ties a receive to a message, if the two agree.
    fn pair(
        &mut self,
        key: usize,
        peer: u32,
        header: &Header,
        sequence: u64,
        shared: &Shared<M>,
    ) -> Result<(), Fault> {
        let transfer = &mut self.post.transfers[key];
        let Message { content, tag, .. } = transfer.message;
        let (ours, theirs) =
            (Signature::message(content, self.order), Signature::from_words(header.signature));
        if ours.differs_in_order(&theirs) {
            return Err(super::comparison::different_orders(peer, shared));
        }
        if ours != theirs {
            let (me, them) = (shared.roster.name(shared.me), shared.roster.name(peer));
            let text = format!(
                "the two ends differ in the {} of a message with tag {tag}",
                ours.difference(&theirs)
            );
            let fault =
                Fault::new(FaultKind::Mismatch, text).note(format_args!("{them} sent {theirs}"));
            return Err(fault.note(format_args!("{me} expected {ours}")));
        }
        if header.kind() == Some(Kind::EagerMessage) && header.len as usize != content.bytes() {
            return Err(violation(peer, "a message of another length than it stated", shared));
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
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let Transfer { memory, message, moved, .. } = &mut self.post.transfers[key];
        let mut bytes = &*shared.arena.bytes(&room);
        let (valid, end) = (message.check.is_none_or(|valid| valid(bytes)), *moved + bytes.len());
        while valid && !bytes.is_empty() {
            let target = memory.output_mut(end - bytes.len()..end);
            let (run, rest) = bytes.split_at(target.len());
            target.copy_from_slice(run);
            bytes = rest;
        }
        shared.arena.release(room);
        if !valid {
            return Err(violation(peer, "bytes that are not values of the message's type", shared));
        }
        self.credit(peer, header);
        self.transferred(key, header.len as usize, shared)
    }

    fn queue_body(&mut self, key: usize, peer: u32, receiver: u32, shared: &mut Shared<M>) {
        loop {
            let transfer = &mut self.post.transfers[key];
            let Some(accepted) = transfer.accepted else { return };
            let (content, offset) = (transfer.message.content, transfer.queued);
            let frame = shared.frame_bytes(content.element_bytes);
            let len = frame.min(accepted.min(transfer.reach).saturating_sub(offset));
            // An empty message has one empty body, and is over as soon as that is written.
            let empty = content.bytes() == 0;
            if (len == 0 && !empty) || offset - transfer.moved >= FRAMES_QUEUED * frame {
                return;
            }
            let mut header = Header::new(Kind::MessageData);
            (header.position.call, header.ordinal) = (transfer.number, receiver);
            (header.offset, header.len) = (offset as u64, len as u32);
            transfer.queued += len;
            transfer.accepted.take_if(|_| empty);
            self.send(peer, header, self.payload(key, offset), shared);
        }
    }

    fn payload(&self, key: usize, offset: usize) -> Payload {
        Payload { group: self.key, position: None, step: key as u32, offset }
    }
}
