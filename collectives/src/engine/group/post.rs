//! Messages between two ranks.
//!
//! ```text
//! small, with credit    Letter: tag, signature, payload  ->   held until a receive takes it
//! any other             Offer: tag, signature            ->   listed until a receive takes it
//!                                                        <-   Accept
//!                       Body, Body, ...                  ->   straight into the receive's buffer
//! ```
//!
//! Letters and offers are matched in the order in which they arrive, with receives in the order in
//! which they were made. What waits for a receive is bounded: letters by the credit, and offers by
//! the number of tasks that their sender may have in progress. A frame names a transfer by its key on
//! the rank that gets the frame, and by the sender's count of its messages, which tells a stale key.

use std::collections::VecDeque;
use std::time::Instant;

use ringway_transport::link::{Header, Kind, Position};
use ringway_transport::{Fault, FaultKind};
use slab::Slab;

use super::receive::violation;
use super::{Group, Route};
use crate::engine::Shared;
use crate::engine::arena::Room;
use crate::engine::call::{MAX_IN_FLIGHT, Message, Outcome, Ticket};
use crate::engine::links::Payload;
use crate::engine::timing::Timing;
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

pub(super) struct Transfer<M> {
    pub(super) message: Message,
    pub(super) state: State,
    pub(super) timing: Timing,
    pub(super) ticket: Ticket,
    memory: M,
    /// Its sender's count of it.
    number: u64,
    /// How many bytes have been written or have arrived, and how many have been queued.
    moved: usize,
    queued: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Offered,
    /// Its payload is going to the transfer with this key.
    Sending(u32),
    Posted,
    Receiving,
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
        self.transfers.drain().map(|transfer| (transfer.ticket, transfer.memory)).collect()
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

    fn add(
        &mut self,
        message: Message,
        state: State,
        memory: M,
        ticket: Ticket,
        now: Instant,
    ) -> usize {
        let number = self.sent;
        self.transfers.insert(Transfer {
            message,
            state,
            timing: Timing::new(now, message.timeout),
            ticket,
            memory,
            number,
            moved: 0,
            queued: 0,
        })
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
        let key = self.post.add(message, State::Offered, memory, ticket, shared.now);
        let mut header = Header::new(Kind::Offer);
        header.position = Position { call: self.post.sent, window: message.tag };
        (header.ordinal, header.signature) =
            (key as u32, Signature::message(message.content, self.order).to_words());
        if peer == shared.me {
            return self.arrive(Arrival { peer, header, room: None }, shared);
        }
        let (len, budget) = (message.content.bytes(), self.budget);
        let mut payload = Payload::default();
        if self.channel(peer).afford(len, budget) {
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
        let key = self.post.add(message, State::Posted, memory, ticket, shared.now);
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
                    self.post.transfers[self.post.posted[index]].message.check.is_none()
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
            (Kind::Accept, Some(transfer)) if transfer.state == State::Offered => {
                transfer.state = State::Sending(header.offset as u32);
                self.queue_body(key, shared);
                Ok(Route::Discard)
            }
            (Kind::Body, Some(Transfer { state: State::Receiving, message, moved, .. })) => {
                let Message { content, check, .. } = message;
                let fits = header.offset == *moved as u64
                    && len <= content.bytes() - *moved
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
        let Transfer { memory, message, moved, .. } = self.post.transfers.get_mut(key)?;
        Some(memory.output_mut(*moved + offset..message.content.bytes()))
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
        let Transfer { memory, message, .. } = &self.post.transfers[key];
        memory.input(offset..message.content.bytes())
    }

    /// Counts `len` bytes of a transfer as written or as received.
    pub(in crate::engine) fn transferred(
        &mut self,
        key: usize,
        len: usize,
        shared: &mut Shared<M>,
    ) {
        let Some(transfer) = self.post.transfers.get_mut(key) else { return };
        transfer.moved += len;
        if transfer.moved == transfer.message.content.bytes() {
            let Transfer { ticket, memory, message, .. } = self.post.transfers.remove(key);
            shared.file(
                ticket,
                Outcome { number: message.peer.unwrap_or(0).into(), result: Ok(()), memory },
            );
        } else if transfer.state != State::Receiving {
            self.queue_body(key, shared);
        }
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
        if let Some(room) = room {
            return self.unpack(key, peer, &header, room, shared);
        }
        let sender = header.ordinal as usize;
        if peer != shared.me {
            let mut accept = header.with_kind(Kind::Accept);
            (accept.offset, accept.len) = (key as u64, 0);
            self.send(peer, accept, Payload::default(), shared);
        } else if let Some((from, to)) = self.post.transfers.get2_mut(sender, key) {
            let (mut done, len) = (0, to.message.content.bytes());
            while done < len {
                let (source, target) =
                    (from.memory.input(done..len), to.memory.output_mut(done..len));
                let run = source.len().min(target.len());
                crate::memory::copy(&mut target[..run], &source[..run]);
                done += run;
            }
            [sender, key].into_iter().for_each(|key| self.transferred(key, len, shared));
        }
        Ok(())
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
        (transfer.message.peer, transfer.state) = (Some(peer), State::Receiving);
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
        self.transferred(key, header.len as usize, shared);
        Ok(())
    }

    fn queue_body(&mut self, key: usize, shared: &mut Shared<M>) {
        loop {
            let transfer = &mut self.post.transfers[key];
            let (State::Sending(receiver), Some(peer)) = (transfer.state, transfer.message.peer)
            else {
                return;
            };
            let (content, offset) = (transfer.message.content, transfer.queued);
            let frame = shared.frame_bytes(content.element_bytes);
            let len = frame.min(content.bytes() - offset);
            let mut header = Header::new(Kind::Body);
            (header.position.call, header.ordinal) = (transfer.number, receiver);
            (header.offset, header.len) = (offset as u64, len as u32);
            // An empty message has one empty body, and is over as soon as that is written.
            if (len == 0 && offset > 0) || offset - transfer.moved >= FRAMES_QUEUED * frame {
                return;
            }
            transfer.queued += len;
            self.send(peer, header, self.payload(key, offset), shared);
            if len == 0 {
                return;
            }
        }
    }

    fn payload(&self, key: usize, offset: usize) -> Payload {
        Payload { group: self.key, position: None, step: key as u32, offset }
    }
}
