//! Rank 0's side of a meeting: it gathers offers, judges, and replies to every guest.
//!
//! The call is closed before any guest hears that the first exchange passed, so a rank that races
//! ahead to the next attempt cannot land in this one. After a failure the call stays open for a
//! moment, so that latecomers hear the cause too.

use std::io;
use std::time::Duration;

use ringway_base::{Fault, FaultKind, codec, text};

use super::board::{Board, Place};
use super::mailbox::{Event, Mailbox};
use super::message::{Body, Call, Job, Letter, Offer, Reply, Who};
use super::roll::Roll;
use super::venue::{self, Lookout, Venue};
use super::{MAX_RESULT_BYTES, Party, faults, random};
use crate::clock::{Deadline, Vigil};
use crate::store::tcp::Nonce;

/// How often a waiting chair looks for departures and rivals.
const TICK: Duration = Duration::from_millis(100);
/// The silence after which a failed meeting stops waiting for latecomers.
const LINGER: Duration = Duration::from_secs(2);
/// The silence after which the chair stops waiting for guests that are known to be on their way.
const PATIENCE: Duration = Duration::from_secs(10);
/// The most that closing may take, however busy the guests keep it.
const LONGEST_CLOSING: Duration = Duration::from_secs(120);

pub struct Chair<'a> {
    pub party: Party<'a>,
    board: Board<'a>,
    call: Call,
    mailbox: Mailbox,
    roll: Roll,
    round: u32,
    /// The missing ranks in words, kept since thousands of guests may ask at once.
    missing: Option<String>,
    failure: Option<Fault>,
}

impl<'a> Chair<'a> {
    /// Opens the meeting, and holds its first exchange.
    pub fn convene(
        party: Party<'a>,
        offer: Offer,
        combine: impl FnOnce(Vec<Vec<u8>>) -> Offer,
    ) -> Result<(Self, Vec<u8>), Fault> {
        // Short of descriptors, the chair can still tell the guests so, a few at a time.
        let reserved = venue::reserve_descriptors(&party);
        let mut chair = Self::new(Venue::open(&party)?, party)?;
        let result = chair.exchange(offer.and_then(|bytes| reserved.map(|()| bytes)), combine)?;
        Ok((chair, result))
    }

    pub fn new(venue: Venue<'a>, party: Party<'a>) -> Result<Self, Fault> {
        let call = Call { job: random()?, chair: party.me.clone() };
        let board = Board::new(venue, &party);
        board.open_call(&call).map_err(|error| faults::store(&party, &error))?;
        Ok(Self {
            mailbox: Mailbox::new(call.job),
            roll: Roll::new(party.me.clone(), party.size, party.agreed.clone()),
            party,
            board,
            call,
            round: 0,
            missing: None,
            failure: None,
        })
    }

    pub fn job(&self) -> Job {
        self.call.job
    }

    /// After an error the chair must be dropped, which is when the guests are told.
    pub fn exchange(&mut self, offer: Offer, combine: impl FnOnce(Vec<Vec<u8>>) -> Offer) -> Offer {
        let outcome = self.gather(offer).and_then(|offers| {
            // What the waiting guests are told if `combine` unwinds.
            self.failure = Some(faults::left(&self.party.me));
            let result = combine(offers)?;
            self.failure = None;
            faults::check_size("the result of an exchange", &result, MAX_RESULT_BYTES)?;
            self.publish(&result).map_err(|error| faults::store(&self.party, &error))?;
            Ok(result)
        });
        outcome.map_err(|fault| self.failure.insert(fault.sanitized()).clone())
    }

    fn gather(&mut self, offer: Offer) -> Result<Vec<Vec<u8>>, Fault> {
        let mut vigil = self.party.vigil();
        self.board.venue.bear_until(vigil.deadline);
        let mut lookout = Lookout::new();
        self.missing = None;
        self.roll.accept(&self.party.me, offer)?;
        loop {
            if let Some(offers) = self.roll.take_offers() {
                self.board.venue.show_missing(None);
                return self.defend_call().map(|()| offers);
            }
            let event = self.mailbox.next(&self.board, vigil.quiet().min(TICK));
            match event.map_err(|error| faults::store(&self.party, &error))? {
                Some(event) => self.handle(event)?,
                None => {
                    let missing = self.missing();
                    self.board.venue.show_missing(Some(missing));
                    self.defend_call()?;
                    if self.round == 0 {
                        lookout.poll(&self.party, self.call.job)?;
                    }
                    self.mind(&mut vigil, Duration::ZERO)?;
                }
            }
            // Letters that are already in still count at the deadline, but not an endless stream.
            self.mind(&mut vigil, LINGER)?;
        }
    }

    /// Warns when that is due, and fails once the timeout is `grace` in the past.
    fn mind(&mut self, vigil: &mut Vigil, grace: Duration) -> Result<(), Fault> {
        if self.roll.is_complete() {
            return Ok(());
        }
        if vigil.waited().saturating_sub(grace) >= self.party.timeout {
            return self.time_is_up(&self.party.me.clone(), vigil.waited());
        }
        if vigil.should_warn() {
            let missing = self.missing();
            faults::warn_waiting(&self.party, vigil, &missing);
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<(), Fault> {
        let Letter { from, body } = match event {
            Event::Letter(letter) => letter,
            Event::Malformed(error) => return Err(faults::store(&self.party, &error)),
            Event::Departed(nonce) => {
                return self
                    .roll
                    .sign_out(nonce)
                    .map_or(Ok(()), |who| self.lose(&who, faults::died));
            }
        };
        match (body, self.roll.who(from)) {
            (Body::Rival(who), _) => Err(faults::duplicate(&self.party.me, &who)),
            (Body::Join(entry), _) if self.roll.sign_in(from, &entry) => {
                self.missing = None;
                if self.party.lenient && self.round > 0 {
                    self.send_away(from)
                } else {
                    self.roll.seat(entry)
                }
            }
            (Body::Offer(offer), Some(who)) => {
                self.missing = None;
                self.roll.accept(&who, offer)
            }
            (Body::WhoIsMissing { round }, Some(_)) if round == self.round => {
                let reply = Reply::Missing(self.missing());
                self.reply(from, &reply).map_err(|error| faults::store(&self.party, &error))
            }
            (Body::TimeIsUp { round, waited_millis }, Some(who)) if round == self.round => {
                let waited = Duration::from_millis(waited_millis);
                self.time_is_up(&who, waited)
            }
            (Body::Leave, Some(who)) => {
                self.roll.sign_out(from);
                self.lose(&who, faults::left)
            }
            _ => Ok(()),
        }
    }

    fn time_is_up(&mut self, whose: &Who, waited: Duration) -> Result<(), Fault> {
        if !self.party.lenient {
            return Err(faults::timed_out(&self.party, &self.roll, whose, waited));
        }
        let late: Vec<_> = self.roll.missing().map(|(rank, _)| rank).collect();
        late.into_iter().for_each(|rank| self.roll.excuse(rank));
        self.roll.excused_guests().into_iter().try_for_each(|guest| self.send_away(guest))
    }

    fn lose(&mut self, who: &Who, fault: fn(&Who) -> Fault) -> Result<(), Fault> {
        self.party.lenient.then(|| self.roll.excuse(who.rank)).ok_or_else(|| fault(who))
    }

    fn send_away(&mut self, guest: Nonce) -> Result<(), Fault> {
        let fault = Fault::new(
            FaultKind::Timeout,
            "the other ranks have gone on without this one, which was late",
        );
        let told = self.reply(guest, &Reply::Failed(fault));
        self.roll.sign_out(guest);
        told.map_err(|error| faults::store(&self.party, &error))
    }

    fn missing(&mut self) -> String {
        let describe = || text::ranks(self.roll.missing().map(|(rank, _)| rank));
        self.missing.get_or_insert_with(describe).clone()
    }

    /// On a shared store, a second rank 0 shows by replacing the call.
    fn defend_call(&self) -> Result<(), Fault> {
        if self.round > 0 || !self.board.venue.is_shared() {
            return Ok(());
        }
        let failed = |error| faults::store(&self.party, &error);
        match self.board.call(Duration::ZERO).map_err(failed)? {
            Some(call) if call.job == self.call.job => Ok(()),
            Some(call) => Err(venue::confront(&self.party, &self.board, &call)),
            // The chair of an earlier attempt closed ours in the belief that it was its own.
            None => self.board.open_call(&self.call).map_err(failed),
        }
    }

    fn publish(&mut self, result: &[u8]) -> io::Result<()> {
        match self.round.checked_sub(1) {
            None => self.board.close_call()?,
            // Every guest has read it, or it would not have offered again.
            Some(previous) => self.board.remove(Place::Result(self.call.job, previous)),
        }
        self.board.set(Place::Result(self.call.job, self.round), result)?;
        self.round += 1;
        self.reply_to_all(&Reply::Passed)
    }

    fn reply_to_all(&mut self, reply: &Reply) -> io::Result<()> {
        self.roll.present().into_iter().try_for_each(|nonce| self.reply(nonce, reply))
    }

    fn reply(&mut self, to: Nonce, reply: &Reply) -> io::Result<()> {
        let Some(index) = self.roll.next_reply(to) else { return Ok(()) };
        self.board.set(Place::Reply(self.call.job, to, index), &codec::encode(reply))
    }

    /// Answers guests until all have left, or have been silent for too long.
    fn see_out(&mut self) -> io::Result<()> {
        let failure = self.failure.take();
        let timed_out = failure.as_ref().is_some_and(|fault| fault.kind == FaultKind::Timeout);
        let patience = if self.round == 0 || timed_out { LINGER } else { PATIENCE };
        let told = failure.is_some();
        let farewell = Reply::Failed(failure.unwrap_or_else(|| faults::left(&self.party.me)));
        if told {
            self.reply_to_all(&farewell)?;
        }
        let (mut quiet, limit) = (Deadline::after(patience), Deadline::after(LONGEST_CLOSING));
        while (!self.roll.is_deserted() || self.roll.expects_more()) && !limit.has_passed() {
            let progress = match self.mailbox.next(&self.board, quiet.left().min(TICK))? {
                Some(Event::Letter(Letter { from, body })) => match body {
                    Body::Join(entry) if self.roll.sign_in(from, &entry) => {
                        self.reply(from, &farewell).map(|()| true)?
                    }
                    Body::Offer(_) if !told => self.reply(from, &farewell).map(|()| true)?,
                    Body::Leave => self.roll.sign_out(from).is_some(),
                    _ => false,
                },
                Some(Event::Departed(nonce)) => self.roll.sign_out(nonce).is_some(),
                None if quiet.has_passed() => break,
                Some(Event::Malformed(_)) | None => false,
            };
            if progress {
                quiet = Deadline::after(patience);
            }
        }
        Ok(())
    }

    fn clear_away(&mut self) -> io::Result<()> {
        let job = self.call.job;
        if self.round == 0 && self.board.call(Duration::ZERO)?.is_some_and(|call| call.job == job) {
            self.board.close_call()?;
        }
        // A guest that has not left may be slow, not dead, and still want its result.
        if self.roll.is_deserted() {
            self.board.remove(Place::Count(job));
            if let Some(last) = self.round.checked_sub(1) {
                self.board.remove(Place::Result(job, last));
            }
        }
        Ok(())
    }
}

impl Drop for Chair<'_> {
    fn drop(&mut self) {
        self.board.venue.bear_until(Deadline::after(Duration::ZERO));
        if let Err(error) = self.see_out().and_then(|()| self.clear_away()) {
            self.party.log.debug(faults::store(&self.party, &error));
        }
    }
}
