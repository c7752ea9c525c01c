//! The meeting's keys, and typed access to them. Everything read is bounded before it is decoded.

use std::time::Duration;
use std::{io, thread};

use bincode::Decode;
use ringway_base::{Fault, codec};
use ringway_control::handshake::{Key, VERSION};

use super::message::{Body, Call, Job, Letter, Reply};
use super::venue::Venue;
use super::{MAX_AGREED_BYTES, MAX_OFFER_BYTES, MAX_RESULT_BYTES, Party};
use crate::clock::{Backoff, Deadline};
use crate::store::tcp::Nonce;

const MAX_CALL_BYTES: usize = 1 << 10;
const MAX_LETTER_BYTES: usize = MAX_OFFER_BYTES + MAX_AGREED_BYTES + (1 << 10);
const MAX_REPLY_BYTES: usize = 2 * Fault::MAX_TEXT_BYTES;

/// A store, as one rank of one job sees it.
pub struct Board<'a> {
    pub venue: Venue<'a>,
    prefix: String,
    nonce: Nonce,
}

/// The names of the keys.
#[derive(Clone, Copy)]
pub enum Place {
    Call,
    Count(Job),
    Slot(Job, i64),
    Result(Job, u32),
    Reply(Job, Nonce, u32),
}

/// What keeps jobs with different tokens or labels apart in one store.
pub fn prefix(key: &Key, job_label: &str) -> String {
    format!("ringway/{}", hex(&key.digest(&[b"store", job_label.as_bytes()])[..12]))
}

impl<'a> Board<'a> {
    pub fn new(venue: Venue<'a>, party: &Party<'_>) -> Self {
        Self { venue, prefix: party.prefix.clone(), nonce: party.nonce }
    }

    pub fn set(&self, place: Place, value: &[u8]) -> io::Result<()> {
        self.venue.store().set(&self.key(place), value)
    }

    /// Removing only saves space, so a failure is no reason to stop.
    pub fn remove(&self, place: Place) {
        let _ = self.venue.store().remove(&self.key(place));
    }

    pub fn open_call(&self, call: &Call) -> io::Result<()> {
        self.set(Place::Call, &codec::encode(&(VERSION, call)))
    }

    /// Blanks the call before removing it, for a store that cannot remove.
    pub fn close_call(&self) -> io::Result<()> {
        self.set(Place::Call, &[0])?;
        self.remove(Place::Call);
        Ok(())
    }

    /// The open call. One that this version cannot read is taken for a stale one. It may return
    /// before `wait` is over.
    pub fn call(&self, wait: Duration) -> io::Result<Option<Call>> {
        let bytes = self.get(Place::Call, wait)?.filter(|bytes| bytes.len() <= MAX_CALL_BYTES);
        let call = bytes.and_then(|bytes| codec::decode::<(u16, Call)>(&bytes).ok());
        Ok(call.and_then(|(version, call)| (version == VERSION).then_some(call)))
    }

    /// Writes to the chair of `job`, and returns the slot.
    pub fn post(&self, job: Job, body: Body) -> io::Result<Place> {
        let slot = Place::Slot(job, self.venue.store().add(&self.key(Place::Count(job)), 1)?);
        self.set(slot, &codec::encode(&Letter { from: self.nonce, body }))?;
        Ok(slot)
    }

    /// How many slots have been taken. They are numbered from 1.
    pub fn count(&self, job: Job) -> io::Result<i64> {
        self.venue.store().add(&self.key(Place::Count(job)), 0)
    }

    /// Reads and removes a letter. The inner error is for one that is malformed.
    pub fn take_letter(
        &self,
        job: Job,
        slot: i64,
        wait: Duration,
    ) -> io::Result<Option<io::Result<Letter>>> {
        self.take(Place::Slot(job, slot), wait, MAX_LETTER_BYTES)
    }

    /// Reads and removes this rank's reply number `index`.
    pub fn take_reply(&self, job: Job, index: u32, wait: Duration) -> io::Result<Option<Reply>> {
        self.take(Place::Reply(job, self.nonce, index), wait, MAX_REPLY_BYTES)?.transpose()
    }

    pub fn result(&self, job: Job, round: u32, wait: Duration) -> io::Result<Vec<u8>> {
        let result = self.get(Place::Result(job, round), wait)?;
        let missing = || io::Error::new(io::ErrorKind::InvalidData, "a reply with no result");
        within(result.ok_or_else(missing)?, MAX_RESULT_BYTES)
    }

    fn take<T: Decode<()>>(
        &self,
        place: Place,
        wait: Duration,
        max_bytes: usize,
    ) -> io::Result<Option<io::Result<T>>> {
        let Some(bytes) = self.get(place, wait)? else { return Ok(None) };
        self.remove(place);
        Ok(Some(within(bytes, max_bytes).and_then(|bytes| codec::decode(&bytes))))
    }

    /// Waits all of `wait` for a value, even on a store that returns early.
    fn get(&self, place: Place, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        let (key, deadline) = (self.key(place), Deadline::after(wait));
        let mut pause = Backoff::millis(1, 250);
        loop {
            let value = self.venue.store().get(&key, deadline.left())?;
            if value.is_some() || deadline.has_passed() {
                return Ok(value);
            }
            thread::sleep(pause.step().min(deadline.left()));
        }
    }

    fn key(&self, place: Place) -> String {
        let (job, rest) = match place {
            Place::Call => return format!("{}/call", self.prefix),
            Place::Count(job) => (job, "count".into()),
            Place::Slot(job, slot) => (job, format!("slot/{slot}")),
            Place::Result(job, round) => (job, format!("result/{round}")),
            Place::Reply(job, nonce, index) => (job, format!("{}/{index}", hex(&nonce))),
        };
        format!("{}/{}/{rest}", self.prefix, hex(&job))
    }
}

fn within(bytes: Vec<u8>, max_bytes: usize) -> io::Result<Vec<u8>> {
    if bytes.len() > max_bytes {
        let text = format!("a message of {} bytes, where the limit is {max_bytes}", bytes.len());
        return Err(io::Error::new(io::ErrorKind::InvalidData, text));
    }
    Ok(bytes)
}

fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}
