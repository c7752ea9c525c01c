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
//! Letters and offers are matched in the order in which they arrive, with receives in the order in
//! which they were made. What waits for a receive is bounded: letters by the credit, and offers by
//! the number of tasks that their sender may have in progress. A frame names a transfer by its key on
//! the rank that gets the frame, and by the sender's count of its messages, which tells a stale key.

use std::collections::VecDeque;

use ringway_transport::link::{Header, Kind, Position};
use ringway_transport::{Fault, FaultKind};
use slab::Slab;

use super::receive::violation;
use super::transfer::{State, Transfer};
use super::{Group, Route};
use crate::engine::Shared;
use crate::engine::arena::Room;
use crate::engine::call::{MAX_IN_FLIGHT, Message, Outcome, Ticket};
use crate::engine::links::Payload;
use crate::{Memory, Signature};

/// How many frames of one message are queued at a time, so that others get their turn.
const FRAMES_QUEUED: usize = 2;

pub(super) struct Post<M> {
    pub(super) transfers: Slab<Transfer<M>>,
    /// Receives that no message has met, oldest first.
    posted: VecDeque<usize>,
    /// Messages that no receive has met, oldest first.
    arrived: VecDeque<Arrival>,
    /// How many messages this rank has sent.
    sent: u64,
}

struct Arrival {
    peer: u32,
    header: Header,
    /// A letter's payload.
    room: Option<Room>,
}

impl<M> Post<M> {
    pub(super) fn new() -> Self {
        Self { transfers: Slab::new(), posted: VecDeque::new(), arrived: VecDeque::new(), sent: 0 }
    }

    /// Lets go of everything, and returns the transfers' tickets and memory.
    pub(super) fn clear(&mut self, shared: &mut Shared<M>) -> Vec<(Ticket, M)> {
        self.arrived
            .drain(..)
            .filter_map(|arrival| arrival.room)
            .for_each(|room| shared.arena.release(room));
        self.posted.clear();
        let end = |Transfer { ticket, memory, letter, .. }| {
            letter.into_iter().for_each(|(_, room)| shared.arena.release(room));
            (ticket, memory)
        };
        self.transfers.drain().map(end).collect()
    }

    /// Ends the receives that no message has met with `fault`. No other rank knows of them.
    pub(super) fn withdraw(&mut self, fault: &Fault, shared: &mut Shared<M>) {
        for key in self.posted.drain(..) {
            let Transfer { ticket, memory, .. } = self.transfers.remove(key);
            shared.file(ticket, Outcome { number: 0, result: Err(fault.clone()), memory });
        }
    }

    /// The oldest receive that would take a message, as an index into `posted`.
    fn taker(&self, peer: u32, header: &Header) -> Option<usize> {
        self.posted.iter().position(|&key| takes(&self.transfers[key].message, peer, header))
    }
}

fn takes(receive: &Message, peer: u32, header: &Header) -> bool {
    receive.tag == header.position.window && receive.peer.is_none_or(|wanted| wanted == peer)
}

impl<M: Memory> Group<M> {
    pub(super) fn start_send(
        &mut self,
        message: Message,
        memory: M,
        ticket: Ticket,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let peer = message.peer.expect("a send has a peer");
        self.post.sent += 1;
        let transfer = Transfer::new(message, State::Offered, memory, ticket, shared.now);
        let key = self.post.transfers.insert(transfer);
        let transfer = &mut self.post.transfers[key];
        transfer.number = self.post.sent;
        transfer.stage(shared)?;
        let (len, reach, budget) = (message.content.bytes(), transfer.reach, self.budget);
        let mut header = Header::new(Kind::Offer);
        header.position = Position { call: self.post.sent, window: message.tag };
        (header.ordinal, header.signature) =
            (key as u32, Signature::message(message.content, self.order).to_words());
        if peer == shared.me {
            return self.arrive(Arrival { peer, header, room: None }, shared);
        }
        let mut payload = Payload::default();
        // A letter that waited for its memory could be overtaken. An offer keeps its place.
        if reach == len && self.channel(peer).afford(len, budget) {
            let transfer = &mut self.post.transfers[key];
            (transfer.state, transfer.queued) = (State::Sending(0), len);
            (header, payload) = (header.with_kind(Kind::Letter), self.payload(key, 0));
            header.len = len as u32;
        }
        self.send(peer, header, payload, shared);
        Ok(())
    }

    pub(super) fn start_receive(
        &mut self,
        message: Message,
        memory: M,
        ticket: Ticket,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let transfer = Transfer::new(message, State::Posted, memory, ticket, shared.now);
        let key = self.post.transfers.insert(transfer);
        let index = self
            .post
            .arrived
            .iter()
            .position(|arrival| takes(&message, arrival.peer, &arrival.header));
        if let Some(arrival) = index.and_then(|index| self.post.arrived.remove(index)) {
            return self.meet(key, arrival, shared);
        }
        self.post.posted.push_back(key);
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
            (Kind::Letter, _) => {
                let index = self.post.taker(peer, header);
                let unchecked = |&index: &usize| {
                    let Transfer { message, memory, .. } =
                        &self.post.transfers[self.post.posted[index]];
                    message.check.is_none() && !memory.is_staged()
                };
                match index.filter(unchecked).and_then(|index| self.post.posted.remove(index)) {
                    Some(key) => self.pair(key, peer, header, shared).map(|()| Route::Deliver(key)),
                    None => Ok(Route::Hold(shared.arena.reserve(len))),
                }
            }
            (Kind::Offer, _) => {
                let offers = |arrival: &&Arrival| arrival.peer == peer && arrival.room.is_none();
                if self.post.arrived.len() >= MAX_IN_FLIGHT
                    && self.post.arrived.iter().filter(offers).count() >= MAX_IN_FLIGHT
                {
                    return Err(violation(
                        peer,
                        "more messages than it may have in progress",
                        shared,
                    ));
                }
                self.arrive(Arrival { peer, header: *header, room: None }, shared)
                    .map(|()| Route::Discard)
            }
            (Kind::Accept, Some(transfer)) if !transfer.state.receives() => {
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
            (Kind::Body, Some(transfer @ Transfer { state: State::Receiving(Some(_)), .. })) => {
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
    pub(in crate::engine) fn deliver(&mut self, key: usize, offset: usize) -> Option<&mut [u8]> {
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
            Some(Kind::Letter) => {
                self.arrive(Arrival { peer, header: *header, room: Some(room) }, shared)
            }
            _ => self.unpack(header.ordinal as usize, peer, header, room, shared),
        }
    }

    /// Some bytes of a queued frame's payload.
    pub(super) fn post_source(&self, key: usize, offset: usize) -> &[u8] {
        let Transfer { memory, reach, .. } = &self.post.transfers[key];
        memory.input(offset..*reach)
    }

    /// Counts `len` bytes of a transfer as written or as received.
    pub(in crate::engine) fn transferred(
        &mut self,
        key: usize,
        len: usize,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let Some(transfer) = self.post.transfers.get_mut(key) else { return Ok(()) };
        transfer.moved += len;
        transfer.ended = transfer.moved == transfer.message.content.bytes();
        self.carry_on(key, shared)
    }

    /// Looks again at the transfers whose memory is staged.
    pub(super) fn poll_transfers(&mut self, shared: &mut Shared<M>) -> Result<(), Fault> {
        for key in 0..self.post.transfers.capacity() {
            let waits = |one: &Transfer<M>| one.memory.is_staged() && one.state != State::Posted;
            if self.post.transfers.get(key).is_some_and(waits) {
                self.carry_on(key, shared)?;
            }
        }
        Ok(())
    }

    /// Takes a transfer as far as its memory and its other end allow.
    fn carry_on(&mut self, key: usize, shared: &mut Shared<M>) -> Result<(), Fault> {
        let transfer = &mut self.post.transfers[key];
        if transfer.stage(shared)? {
            let Transfer { ticket, memory, message, .. } = self.post.transfers.remove(key);
            let number = message.peer.unwrap_or(0).into();
            shared.file(ticket, Outcome { number, result: Ok(()), memory });
            return Ok(());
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
                let mut accept = Header::new(Kind::Accept);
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
            ringway_transport::copy::copy(&mut target[..run], &source[..run]);
            (from.moved, to.moved) = (from.moved + run, from.moved + run);
            if from.moved < from.message.content.bytes() {
                from.stage(shared)?;
                to.stage(shared)?;
            }
        }
        if from.moved < from.message.content.bytes() {
            return Ok(());
        }
        (from.ended, to.ended) = (true, true);
        self.carry_on(sender, shared)?;
        self.carry_on(receiver, shared)
    }

    fn arrive(&mut self, arrival: Arrival, shared: &mut Shared<M>) -> Result<(), Fault> {
        match self
            .post
            .taker(arrival.peer, &arrival.header)
            .and_then(|index| self.post.posted.remove(index))
        {
            Some(key) => self.meet(key, arrival, shared),
            None => {
                self.post.arrived.push_back(arrival);
                Ok(())
            }
        }
    }

    /// Gives a receive its message.
    fn meet(
        &mut self,
        key: usize,
        Arrival { peer, header, room }: Arrival,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        if let Err(fault) = self.pair(key, peer, &header, shared) {
            room.into_iter().for_each(|room| shared.arena.release(room));
            return Err(fault);
        }
        self.post.transfers[key].letter = room.map(|room| (header, room));
        if peer == shared.me {
            self.post.transfers[header.ordinal as usize].state = State::Sending(key as u32);
        }
        self.carry_on(key, shared)
    }

    /// Ties a receive to a message, if the two agree.
    fn pair(
        &mut self,
        key: usize,
        peer: u32,
        header: &Header,
        shared: &Shared<M>,
    ) -> Result<(), Fault> {
        let transfer = &mut self.post.transfers[key];
        let Message { content, tag, .. } = transfer.message;
        let (ours, theirs) =
            (Signature::message(content, self.order), Signature::from_words(header.signature));
        if ours.differs_in_order(&theirs) {
            return Err(super::trouble::different_orders(peer, shared));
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
        if header.kind() == Some(Kind::Letter) && header.len as usize != content.bytes() {
            return Err(violation(peer, "a message of another length than it stated", shared));
        }
        let sender = (header.kind() == Some(Kind::Offer)).then_some(header.ordinal);
        (transfer.message.peer, transfer.state) = (Some(peer), State::Receiving(sender));
        transfer.number = header.position.call;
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
            let mut header = Header::new(Kind::Body);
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
