//! Rounds of sends and receives.
//!
//! A sender may be rounds ahead of its receiver. A round therefore never has more receives posted than
//! it has messages, and one that withdraws receives gives all its messages the same shape.

use std::time::Duration;

use super::Generator;
use crate::program::{Action, Call, GroupId, Operation, Shape, StepId, Waiting};

/// The tags that all rounds share.
const TAGS: [u64; 3] = [0, 1, u64::MAX];
/// The tag of a message that only holds its receiver back.
const HOLD_TAG: u64 = 2;

/// Messages that are alike but for their values. The two ranks may be the same.
#[derive(Clone, Copy)]
struct Stream {
    group: GroupId,
    from: usize,
    to: usize,
    tag: u64,
    shape: Shape,
    /// Whether the receives are `recv_any`.
    any: bool,
}

impl Generator<'_> {
    /// Messages of one pair, whose two sides take the tags in different orders.
    pub(super) fn messages(&mut self, group: GroupId) {
        let pair = self.stream(group);
        if pair.from != pair.to && self.rng.one_in(3) {
            self.send(pair, Self::block);
            return self.receive(pair, Self::block);
        }
        let mut streams: Vec<_> = (0..self.rng.within(1..7))
            .map(|_| Stream { tag: self.rng.pick(&TAGS), shape: self.rng.shape(), ..pair })
            .collect();
        let mut sides = [Self::send, Self::receive];
        sides.rotate_left(self.rng.below(2));
        streams.iter().for_each(|&stream| sides[0](self, stream, Self::start));
        let tags = self.rng.shuffled(TAGS);
        streams.sort_by_key(|stream| tags.iter().position(|&tag| tag == stream.tag));
        streams.iter().for_each(|&stream| sides[1](self, stream, Self::block_or_start));
    }

    /// Several ranks send one message each to a rank that takes them as they come.
    pub(super) fn receive_from_any(&mut self, group: GroupId) {
        let stream = Stream { tag: self.unused_tag(), any: true, ..self.stream(group) };
        let mut senders = self.rng.shuffled(0..self.size(group));
        senders.truncate(self.rng.within(1..senders.len() + 1));
        senders.iter().for_each(|&from| self.send(Stream { from, ..stream }, Self::start));
        senders.iter().for_each(|_| self.receive(stream, Self::block_or_start));
    }

    /// Every rank calls `send_recv` around a ring, and then sends a second message the same way.
    pub(super) fn shift(&mut self, group: GroupId) {
        let (size, Stream { tag, shape, .. }) = (self.size(group), self.stream(group));
        let distance = self.rng.below(size);
        let into =
            |to| Stream { group, from: (to + size - distance) % size, to, tag, shape, any: false };
        let mut withdrawn = Vec::new();
        for rank in 0..size {
            let (to, from) = ((rank + distance) % size, into(rank).from);
            let mut call = self.message(into(rank), Operation::SendRecv { to, from, tag });
            call.input = Some(self.rng.bytes(shape.bytes()));
            if self.ingredients.withdrawn_receives && self.rng.one_in(2) {
                let handle = self.push(group, rank, Action::Start(call));
                self.withdraw(handle);
                withdrawn.push(rank);
            } else {
                self.block_or_start(rank, call);
            }
        }
        (0..size).for_each(|rank| self.send(into(rank), Self::start));
        withdrawn.into_iter().for_each(|rank| self.receive(into(rank), Self::block));
        (0..size).for_each(|rank| self.receive(into(rank), Self::block_or_start));
    }

    /// Posts receives, drops the latest of them in any order, and posts them again.
    pub(super) fn withdraw_latest(&mut self, group: GroupId) {
        let stream = self.stream_to_withdraw_from(group);
        let (kept, dropped) = (self.rng.below(2), self.rng.within(1..4));
        // The extra message makes a lost one show as wrong data, and not as a timeout.
        let total = kept + dropped + 1;
        let early = if self.rng.one_in(4) { 0 } else { self.rng.within(1..total + 1) };
        (0..early).for_each(|_| self.send(stream, Self::start));
        if self.rng.one_in(2) {
            self.hold_back(group, stream.from, stream.to);
        }
        (0..kept).for_each(|_| self.receive(stream, Self::start));
        let handles: Vec<_> = (0..dropped).map(|_| self.post(stream)).collect();
        if self.rng.one_in(2) {
            for &handle in handles.iter().take(early.saturating_sub(kept)) {
                self.push_on(handle, Action::PollUntilFinished(handle));
            }
        }
        self.rng.shuffled(handles).into_iter().for_each(|handle| self.withdraw(handle));
        // Without this, the remaining sends race with the drops.
        if early == 0 || self.rng.one_in(2) {
            self.hold_back(group, stream.to, stream.from);
        }
        (early..total).for_each(|_| self.send(stream, Self::start));
        self.receive(stream, Self::block);
        (0..dropped).for_each(|_| self.receive(stream, Self::block_or_start));
    }

    /// Drops the older of two receives while only one message has been sent, which the other must get.
    pub(super) fn withdraw_oldest(&mut self, group: GroupId) {
        let stream = self.stream_to_withdraw_from(group);
        let (oldest, next) = (self.post(stream), self.post(stream));
        self.send(stream, Self::start);
        if self.rng.one_in(2) {
            self.push_on(oldest, Action::PollUntilFinished(oldest));
        }
        self.withdraw(oldest);
        self.hold_back(group, stream.to, stream.from);
        self.send(stream, Self::start);
        self.push_on(next, Action::Wait(next, Waiting::Block));
        self.receive(stream, Self::block_or_start);
    }

    /// The receiver posts nothing until `held` sends have been started.
    pub(super) fn burst_of_sends(&mut self, group: GroupId, held: usize, total: usize) {
        let stream = self.stream_for_burst(group);
        (0..held).for_each(|_| self.send(stream, Self::start));
        self.hold_back(group, stream.from, stream.to);
        (held..total).for_each(|_| self.send(stream, Self::start));
        (0..total).for_each(|_| self.receive(stream, Self::block_or_start));
    }

    /// The sender sends nothing until `held` receives have been posted.
    pub(super) fn burst_of_receives(&mut self, group: GroupId, held: usize, total: usize) {
        let stream = self.stream_for_burst(group);
        let dropped = if self.ingredients.withdrawn_receives { self.rng.below(held) } else { 0 };
        (dropped..held).for_each(|_| self.receive(stream, Self::start));
        let handles: Vec<_> = (0..dropped).map(|_| self.post(stream)).collect();
        self.hold_back(group, stream.to, stream.from);
        for handle in self.rng.shuffled(handles) {
            self.push_on(handle, Action::DropHandle(handle));
        }
        (held - dropped..total).for_each(|_| self.receive(stream, Self::start));
        (0..total).for_each(|_| self.send(stream, Self::block_or_start));
    }

    pub(super) fn hold_back_by_message(&mut self, group: GroupId, from: usize, to: usize) {
        let shape = self.rng.small_shape();
        let stream = Stream { group, from, to, tag: HOLD_TAG, shape, any: false };
        self.send(stream, Self::block);
        self.receive(stream, Self::block);
    }

    fn stream(&mut self, group: GroupId) -> Stream {
        let (from, to) = (self.rng.below(self.size(group)), self.rng.below(self.size(group)));
        Stream { group, from, to, tag: self.rng.pick(&TAGS), shape: self.rng.shape(), any: false }
    }

    /// Its messages are often large enough to be half received when their receive is dropped.
    fn stream_to_withdraw_from(&mut self, group: GroupId) -> Stream {
        let mut stream = self.stream(group);
        if self.rng.one_in(4) {
            stream.shape = self.rng.large_shape();
        }
        if self.rng.one_in(4) {
            (stream.tag, stream.any) = (self.unused_tag(), true);
        }
        stream
    }

    fn stream_for_burst(&mut self, group: GroupId) -> Stream {
        let (ranks, shape) = (self.rng.shuffled(0..self.size(group)), self.rng.small_shape());
        Stream { from: ranks[0], to: ranks[1], shape, ..self.stream(group) }
    }

    /// A `recv_any` with a shared tag could take the message of a rank that is rounds ahead.
    fn unused_tag(&self) -> u64 {
        HOLD_TAG + 1 + self.thread.steps.len() as u64
    }

    fn send(&mut self, stream: Stream, make: fn(&mut Self, usize, Call)) {
        let call = self.message(stream, Operation::Send { to: stream.to, tag: stream.tag });
        make(self, stream.from, call);
    }

    fn receive(&mut self, stream: Stream, make: fn(&mut Self, usize, Call)) {
        let Stream { from, to, tag, any, .. } = stream;
        let operation =
            if any { Operation::RecvAny { tag } } else { Operation::Recv { from, tag } };
        let call = self.message(stream, operation);
        make(self, to, call);
    }

    /// Starts a receive whose handle this round will end itself.
    fn post(&mut self, stream: Stream) -> StepId {
        self.receive(stream, Self::start);
        self.handles.pop().unwrap()
    }

    /// Drops a receive, at once or after it has had the time to take part of a large message.
    fn withdraw(&mut self, handle: StepId) {
        if self.rng.one_in(2) {
            let limit = Duration::from_micros(self.rng.below(500) as u64);
            self.push_on(handle, Action::WaitFor(handle, limit));
        }
        self.push_on(handle, Action::DropHandle(handle));
    }

    fn message(&mut self, Stream { group, shape, .. }: Stream, operation: Operation) -> Call {
        Call { group, operation, shape, input: None, buffer: self.rng.bytes(shape.bytes()) }
    }
}
