//! The messages between two neighbours, numbered so that none is lost or repeated when their connection is replaced.

use std::collections::VecDeque;

use super::message::{Body, Message, WINDOW};

/// How many messages are kept for a neighbour that acknowledges none. It is stopped or cut off, so further ones are
/// dropped, with a warning.
const MAX_KEPT: usize = 32 * WINDOW;
/// After so many messages the receiver acknowledges at once, so that a sender's window fills only if it is paused.
const ACKNOWLEDGE_EVERY: u64 = WINDOW as u64 / 4;

#[derive(Debug, Default)]
pub(super) struct Session {
    /// The numbers of the last message that was sent, of the last that was received, and of the last that this end
    /// has acknowledged.
    sent: u64,
    received: u64,
    acknowledged: u64,
    /// The first `written` of these have been given to the connection.
    unacknowledged: VecDeque<Message>,
    written: usize,
    has_overflowed: bool,
}

impl Session {
    /// Numbers a message, and keeps it until a heartbeat acknowledges it. Returns true if it is the first of a series
    /// that has to be dropped instead.
    pub(super) fn send(&mut self, body: Body) -> bool {
        let is_full = self.unacknowledged.len() == MAX_KEPT;
        if !is_full {
            self.sent += 1;
            self.unacknowledged.push_back(Message { number: self.sent, body });
        }
        !std::mem::replace(&mut self.has_overflowed, is_full) && is_full
    }

    /// Numbers a message that overtakes those which wait, and is not kept.
    pub(super) fn last(&mut self, body: Body) -> Message {
        self.sent += 1;
        Message { number: self.sent, body }
    }

    /// The messages that may now be given to the connection.
    pub(super) fn writable(&mut self) -> impl Iterator<Item = Message> {
        let end = self.unacknowledged.len().min(WINDOW);
        self.unacknowledged.range(std::mem::replace(&mut self.written, end)..end).cloned()
    }

    /// Notes that there is a new connection, which must carry all that has not been acknowledged.
    pub(super) fn rewind(&mut self) {
        self.written = 0;
    }

    pub(super) fn owes_acknowledgement(&self) -> bool {
        self.received - self.acknowledged >= ACKNOWLEDGE_EVERY
    }

    /// A heartbeat has no number, and is not sent again.
    pub(super) fn heartbeat(&mut self, incarnation: u64) -> Message {
        self.acknowledged = self.received;
        Message { number: 0, body: Body::Heartbeat { incarnation, received: self.received } }
    }

    /// Returns a message's body, unless it has been received before.
    pub(super) fn receive(&mut self, Message { number, body }: Message) -> Option<Body> {
        if let Body::Heartbeat { received, .. } = body {
            let count = self.unacknowledged.partition_point(|message| message.number <= received);
            self.unacknowledged.drain(..count);
            self.written = self.written.saturating_sub(count);
            if self.unacknowledged.is_empty() {
                self.unacknowledged.shrink_to(16);
            }
        } else if number > self.received {
            self.received = number;
        } else if number > 0 {
            return None;
        }
        Some(body)
    }

    /// Forgets the messages for a rank that is gone.
    pub(super) fn clear(&mut self) {
        (self.unacknowledged, self.written) = (VecDeque::new(), 0);
    }
}

#[test]
fn a_neighbour_that_reads_late_gets_every_message_and_an_overflow_is_reported_once() {
    let (mut sender, mut receiver) = (Session::default(), Session::default());
    let overflows = (0..MAX_KEPT + 9).filter(|_| sender.send(Body::Lingering)).count();
    let mut numbers = Vec::new();
    while let batch @ [_, ..] = &Vec::from_iter(sender.writable())[..] {
        assert!(batch.len() <= WINDOW);
        for message in batch {
            numbers.extend(receiver.receive(message.clone()).map(|_| message.number));
        }
        assert!(receiver.owes_acknowledgement());
        sender.receive(receiver.heartbeat(0));
    }
    assert_eq!((overflows, numbers), (1, Vec::from_iter(1..=MAX_KEPT as u64)));
}
