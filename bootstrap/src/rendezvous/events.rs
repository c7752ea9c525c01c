//! The coordinator's input: the participants' messages and disconnections.
//!
//! Each participant's messages are delivered in the order that it wrote them, and before its disconnection. A
//! participant that reserved a slot and never wrote to it delays no other.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use super::message::Batch;
use super::store::TypedStore;
use crate::store::tcp::Nonce;

/// The most empty slots that are skipped and polled again later.
const MAX_GAPS: usize = 64;

pub enum Event {
    /// An error means that the batch is malformed.
    Batch(io::Result<Batch>),
    Departed(Nonce),
}

#[derive(Default)]
pub struct EventQueue {
    /// How many slots have been read or skipped. Slots are numbered from 1.
    passed: i64,
    /// The slots that were reserved but still empty when they were first read, in ascending order.
    gaps: Vec<i64>,
    ready: VecDeque<Event>,
}

impl EventQueue {
    /// The next event, or `None` if all have been seen and no message comes within `wait`.
    pub fn next(&mut self, store: &TypedStore<'_>, wait: Duration) -> io::Result<Option<Event>> {
        if self.ready.is_empty() && !self.fetch(store, wait)? {
            // A participant writes its last message before it disconnects, so read the slots again first.
            let departed = store.backend.take_departed();
            if !departed.is_empty() {
                while self.fetch(store, Duration::ZERO)? {}
                self.ready.extend(departed.into_iter().map(Event::Departed));
            }
        }
        Ok(self.ready.pop_front())
    }

    /// Queues the messages that have arrived, and returns whether there were any.
    fn fetch(&mut self, store: &TypedStore<'_>, mut wait: Duration) -> io::Result<bool> {
        let mut found = Vec::new();
        loop {
            if let Some(message) = store.take_batch(self.passed + 1, wait)? {
                found.push(message);
                self.passed += 1;
                break;
            }
            if self.gaps.len() == MAX_GAPS || store.count()? <= self.passed {
                break;
            }
            self.passed += 1;
            self.gaps.push(self.passed);
            wait = Duration::ZERO;
        }
        // Newest first: once a message is seen, so is every earlier one from the same participant.
        for index in (0..self.gaps.len()).rev() {
            if let Some(message) = store.take_batch(self.gaps[index], Duration::ZERO)? {
                found.push(message);
                self.gaps.remove(index);
            }
        }
        let any = !found.is_empty();
        self.ready.extend(found.into_iter().rev().map(Event::Batch));
        Ok(any)
    }
}
