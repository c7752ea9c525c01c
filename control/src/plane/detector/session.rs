//! The messages between two neighbours, numbered so that none is lost or repeated when their connection is replaced.

use std::collections::VecDeque;

use super::message::{Body, MAX_QUEUED, Message};

/// How many messages are kept for a neighbour that acknowledges none. They must all fit in a new connection's queue.
const MAX_UNACKNOWLEDGED: usize = MAX_QUEUED / 2;

#[derive(Debug, Default)]
pub(super) struct Session {
    /// The numbers of the last message that was sent, and of the last that was received.
    sent: u64,
    received: u64,
    unacknowledged: VecDeque<Message>,
}

impl Session {
    /// Numbers a message, and keeps it until a heartbeat acknowledges it. A message about dialling would be out of
    /// date by the time that it was sent again, so it has no number.
    pub(super) fn send(&mut self, body: Body) -> Message {
        if body.is_about_dialling() {
            return Message { number: 0, body };
        }
        if self.unacknowledged.len() == MAX_UNACKNOWLEDGED {
            self.unacknowledged.pop_front();
        }
        self.sent += 1;
        let message = Message { number: self.sent, body };
        self.unacknowledged.push_back(message.clone());
        message
    }

    /// A heartbeat has no number, and is not sent again.
    pub(super) fn heartbeat(&self, incarnation: u64) -> Message {
        Message { number: 0, body: Body::Heartbeat { incarnation, received: self.received } }
    }

    /// Returns a message's body, unless it has been received before.
    pub(super) fn receive(&mut self, Message { number, body }: Message) -> Option<Body> {
        if let Body::Heartbeat { received, .. } = body {
            self.unacknowledged.retain(|message| message.number > received);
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

    /// What a new connection must carry first.
    pub(super) fn unacknowledged(&self) -> impl Iterator<Item = Message> {
        self.unacknowledged.iter().cloned()
    }

    /// Forgets the messages for a rank that is gone.
    pub(super) fn clear(&mut self) {
        self.unacknowledged = VecDeque::new();
    }
}
