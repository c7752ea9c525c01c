//! What a participant holds back in order to pass it on in one batch. It does no I/O, and reads no clock.

use std::time::{Duration, Instant};

use ringway_base::codec;

use crate::limits::MAX_BATCH_BYTES;
use crate::rendezvous::message::{Batch, Body, JoinRequest, Message};
use crate::store::tcp::Nonce;

/// How long offers wait for those of late ranks. The coordinator needs them to tell which ranks are missing. The time
/// doubles with each batch of a round.
const FIRST_HOLD: Duration = Duration::from_millis(100);
const LONGEST_HOLD: Duration = Duration::from_secs(1);
/// Room for a batch's sender and length.
const HEADER_BYTES: usize = 32;

/// The messages of a participant and of the ranks below it.
pub struct Subtree {
    me: Nonce,
    /// How many offers a round has. After the first, that is as many as the first had.
    expected: usize,
    offers: usize,
    held: Vec<Message>,
    due: Option<Instant>,
    hold: Duration,
    has_timed_out: bool,
}

impl Subtree {
    /// `size` counts the participant itself.
    pub fn new(me: Nonce, size: usize) -> Self {
        let (held, hold) = (Vec::new(), FIRST_HOLD);
        Self { me, expected: size, offers: 0, held, due: None, hold, has_timed_out: false }
    }

    pub fn push(&mut self, message: Message, now: Instant) {
        let mut due = now;
        match message.body {
            Body::Join(JoinRequest { offer: Ok(_), .. }) | Body::Offer(Ok(_)) => {
                self.offers += 1;
                if self.offers < self.expected {
                    due += self.hold;
                }
            }
            // One timeout ends the rendezvous.
            Body::TimedOut { .. } if std::mem::replace(&mut self.has_timed_out, true) => return,
            _ => {}
        }
        self.held.push(message);
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    /// Whether some offers of this round have yet to come.
    pub fn is_incomplete(&self) -> bool {
        self.offers < self.expected
    }

    /// When [`take`](Self::take) will have something.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// The batches that should be passed on now.
    pub fn take(&mut self, now: Instant) -> Vec<Batch> {
        if self.due.take_if(|due| *due <= now).is_none() {
            return Vec::new();
        }
        self.hold = (2 * self.hold).min(LONGEST_HOLD);
        let batches =
            codec::batches(std::mem::take(&mut self.held), MAX_BATCH_BYTES - HEADER_BYTES);
        batches.into_iter().map(|messages| Batch { sender: self.me, messages }).collect()
    }

    /// Notes that a round has passed, and so that all its offers have come.
    pub fn next_round(&mut self) {
        self.expected = std::mem::take(&mut self.offers);
        (self.hold, self.has_timed_out) = (FIRST_HOLD, false);
    }
}
