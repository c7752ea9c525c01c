//! The chair's view of what guests do: their letters, and their disconnections.
//!
//! One guest's letters come in the order that it wrote them, and before its departure. A guest that
//! took a slot and never filled it holds up nobody.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use super::board::Board;
use super::message::{Job, Letter};
use crate::store::tcp::Nonce;

/// The most slots that are watched out of turn.
const MAX_GAPS: usize = 64;

pub enum Event {
    Letter(Letter),
    Malformed(io::Error),
    Departed(Nonce),
}

pub struct Mailbox {
    job: Job,
    next_slot: i64,
    /// Slots that were taken but still empty when their turn came, ascending.
    gaps: Vec<i64>,
    ready: VecDeque<Event>,
}

impl Mailbox {
    pub fn new(job: Job) -> Self {
        Self { job, next_slot: 1, gaps: Vec::new(), ready: VecDeque::new() }
    }

    /// The next event, or `None` if all have been seen and no letter comes within `wait`.
    pub fn next(&mut self, board: &Board<'_>, wait: Duration) -> io::Result<Option<Event>> {
        if self.ready.is_empty() && !self.fetch(board, wait)? {
            // Whoever has gone by now wrote its last letter before, so look for letters again.
            let departed = board.venue.take_departed();
            if !departed.is_empty() {
                while self.fetch(board, Duration::ZERO)? {}
                self.ready.extend(departed.into_iter().map(Event::Departed));
            }
        }
        Ok(self.ready.pop_front())
    }

    /// Whether it found any letter.
    fn fetch(&mut self, board: &Board<'_>, mut wait: Duration) -> io::Result<bool> {
        let mut found = Vec::new();
        loop {
            if let Some(letter) = board.take_letter(self.job, self.next_slot, wait)? {
                found.push(letter);
                self.next_slot += 1;
                break;
            }
            if self.gaps.len() == MAX_GAPS || board.count(self.job)? < self.next_slot {
                break;
            }
            self.gaps.push(self.next_slot);
            self.next_slot += 1;
            wait = Duration::ZERO;
        }
        // Newest first: once a letter is seen, so is every earlier one from the same guest.
        for index in (0..self.gaps.len()).rev() {
            if let Some(letter) = board.take_letter(self.job, self.gaps[index], Duration::ZERO)? {
                found.push(letter);
                self.gaps.remove(index);
            }
        }
        let any = !found.is_empty();
        let event =
            |letter: io::Result<Letter>| letter.map_or_else(Event::Malformed, Event::Letter);
        self.ready.extend(found.into_iter().rev().map(event));
        Ok(any)
    }
}
