//! The side of a meeting that every rank but 0 takes.
//!
//! Until its first reply a guest cannot know that the call it answered is live, so it stands ready
//! to answer another. From then on it is bound to that chair. However it ends, it says that it is
//! leaving, so that the chair need not wait for it.

use std::time::Duration;
use std::{io, thread};

use ringway_base::{Fault, text};

use super::board::{Board, Place};
use super::message::{Body, Call, Entry, Job, Offer, Reply};
use super::venue::Venue;
use super::{Party, faults};
use crate::clock::{Backoff, Deadline, Vigil};
use crate::store::tcp;

/// How long the chair has to answer a question.
const ANSWER: Duration = Duration::from_secs(2);
/// How long a rank that cannot start waits for a chair to tell.
const BEARER_PATIENCE: Duration = Duration::from_secs(10);
const MAX_MISSING_BYTES: usize = 300;

pub struct Guest<'a> {
    pub party: Party<'a>,
    board: Board<'a>,
    call: Call,
    round: u32,
    replies: u32,
    /// The slots filled before the first reply, which nobody will empty if the call is stale.
    unanswered: Vec<Place>,
}

impl<'a> Guest<'a> {
    /// Finds the meeting, and takes part in its first exchange.
    pub fn join(mut party: Party<'a>, offer: Offer) -> Result<(Self, Vec<u8>), Fault> {
        if offer.is_err() {
            party.timeout = party.timeout.min(BEARER_PATIENCE);
        }
        let (who, agreed) = (party.me.clone(), party.agreed.clone());
        let letter = Body::Join(Entry { who, size: party.size, agreed, offer });
        let mut vigil = party.vigil();
        let mut pause = Backoff::millis(1, 500);
        loop {
            let mut board = Board::new(Venue::reach(&party, &mut vigil)?, &party);
            board.venue.bear_until(vigil.deadline);
            // A server that goes away before we have joined is the previous attempt's.
            let error = match await_call(&party, &board, &mut vigil) {
                Ok(Some(call)) => {
                    let (party, unanswered) = (party.clone(), Vec::new());
                    let mut guest = Self { party, board, call, round: 0, replies: 0, unanswered };
                    match guest.deliberate(&letter, &mut vigil) {
                        Ok(outcome) => return outcome.map(|result| (guest, result)),
                        Err(error) if guest.replies == 0 && tcp::closed_in_order(&error) => error,
                        Err(error) => return Err(guest.cut_off(&error)),
                    }
                }
                Ok(None) => {
                    let why = "no attempt that this rank could join is open there";
                    return Err(faults::no_chair(&party, &vigil, why));
                }
                Err(error) if board.venue.is_shared() => return Err(faults::store(&party, &error)),
                Err(error) => error,
            };
            if vigil.deadline.has_passed() {
                let why = format!("last tried: {}", faults::describe(&error));
                return Err(faults::no_chair(&party, &vigil, why));
            }
            thread::sleep(pause.step());
        }
    }

    pub fn job(&self) -> Job {
        self.call.job
    }

    pub fn exchange(&mut self, offer: Offer) -> Offer {
        let own =
            offer.as_ref().err().map(|fault| faults::raised_by(&self.party.me, fault.clone()));
        let mut vigil = self.party.vigil();
        self.board.venue.bear_until(vigil.deadline);
        let outcome = self.deliberate(&Body::Offer(offer), &mut vigil);
        outcome.unwrap_or_else(|error| match own {
            Some(own) => Err(self.cut_off(&error).note(own)),
            None => Err(self.cut_off(&error)),
        })
    }

    /// Posts `letter`, and waits for the round's outcome. The outer error is the store's.
    fn deliberate(&mut self, letter: &Body, vigil: &mut Vigil) -> io::Result<Offer> {
        self.post(letter.clone())?;
        let mut recheck = Backoff::millis(5, 1_000);
        // When the chair's answer is due, and whether the question was our last.
        let mut question: Option<(Deadline, bool)> = None;
        loop {
            let in_doubt = self.replies == 0 && self.board.venue.is_shared();
            let wait = match question {
                Some((due, true)) => due.left(),
                Some((due, false)) => due.left().min(vigil.deadline.left()),
                None => vigil.quiet(),
            };
            let wait = if in_doubt { wait.min(recheck.step()) } else { wait };
            if let Some(reply) = self.board.take_reply(self.call.job, self.replies, wait)? {
                self.replies += 1;
                match reply {
                    Reply::Passed => {
                        self.round += 1;
                        return self.board.result(self.call.job, self.round - 1, ANSWER).map(Ok);
                    }
                    Reply::Failed(fault) => return Ok(Err(fault.sanitized())),
                    Reply::Missing(ranks) => {
                        let ranks = text::printable(&ranks, MAX_MISSING_BYTES);
                        faults::warn_waiting(&self.party, vigil, &ranks);
                        question = question.filter(|&(_, last)| last);
                    }
                }
            } else if in_doubt && self.follow_call()? {
                self.post(letter.clone())?;
                question = None;
                continue;
            }
            let round = self.round;
            match question {
                Some((due, true)) if due.has_passed() => return Ok(Err(self.unheard(vigil))),
                Some((_, true)) => {}
                _ if vigil.deadline.has_passed() => {
                    let waited_millis = vigil.waited().as_millis() as u64;
                    self.post(Body::TimeIsUp { round, waited_millis })?;
                    question = Some((Deadline::after(ANSWER), true));
                }
                Some((due, _)) if due.has_passed() => {
                    faults::warn_waiting(&self.party, vigil, "rank 0");
                    question = None;
                }
                None if vigil.should_warn() => {
                    self.post(Body::WhoIsMissing { round })?;
                    question = Some((Deadline::after(ANSWER), false));
                }
                _ => {}
            }
        }
    }

    fn post(&mut self, body: Body) -> io::Result<()> {
        let slot = self.board.post(self.call.job, body)?;
        if self.replies == 0 {
            self.unanswered.push(slot);
        }
        Ok(())
    }

    /// Moves to a newer call, if there is one.
    fn follow_call(&mut self) -> io::Result<bool> {
        let newer = self.board.call(Duration::ZERO)?.filter(|call| call.job != self.call.job);
        let Some(call) = newer else { return Ok(false) };
        self.unanswered.drain(..).for_each(|slot| self.board.remove(slot));
        self.call = call;
        Ok(true)
    }

    fn unheard(&self, vigil: &Vigil) -> Fault {
        if self.replies == 0 && self.board.venue.is_shared() {
            let chair = &self.call.chair;
            let why = format!("{chair} was there, perhaps in an earlier attempt, but is silent");
            return faults::no_chair(&self.party, vigil, why);
        }
        faults::silent_chair(&self.call.chair, vigil.waited())
    }

    fn cut_off(&self, error: &io::Error) -> Fault {
        if self.board.venue.is_shared() {
            return faults::store(&self.party, error);
        }
        faults::lost_chair(&self.party, &self.call.chair, error)
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        self.board.venue.bear_until(Deadline::after(Duration::ZERO));
        let _ = self.board.post(self.call.job, Body::Leave);
    }
}

/// The first open call, or `None` at the deadline.
fn await_call(party: &Party<'_>, board: &Board<'_>, vigil: &mut Vigil) -> io::Result<Option<Call>> {
    let mut pause = Backoff::millis(1, 500);
    loop {
        let call = board.call(vigil.quiet())?;
        if call.is_some() || vigil.deadline.has_passed() {
            return Ok(call);
        }
        if vigil.should_warn() {
            faults::warn_waiting(party, vigil, &format!("rank 0 at {}", party.rendezvous));
        }
        // A closed call is a key like any other, so the store does not wait for it to change.
        thread::sleep(pause.step().min(vigil.quiet()));
    }
}
