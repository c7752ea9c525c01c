//! The side of the rendezvous that every rank but 0 runs.
//!
//! Until its first reply, a participant cannot know whether the announcement that it read is stale, so it switches
//! to any newer one. After that reply it stays with its coordinator. Dropping a participant always sends `Leave`,
//! so that the coordinator need not wait for it.

use std::time::Duration;
use std::{io, thread};

use ringway_base::{Fault, text};

use super::context::Context;
use super::message::{Attempt, Body, Identity, JoinRequest, Offer, Reply};
use super::store::{Key, TypedStore};
use super::{connect, faults};
use crate::deadline::{Backoff, Deadline, WaitTimer};
use crate::store::tcp;

/// How long the coordinator has to answer a query.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a rank that cannot start waits for a coordinator to report its fault to.
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MISSING_BYTES: usize = 300;

pub struct Participant<'a> {
    pub context: Context<'a>,
    pub store: TypedStore<'a>,
    coordinator: Identity,
    round: u32,
    replies: u32,
    /// The slots written before the first reply. If the attempt is stale, no coordinator will remove them.
    unanswered: Vec<Key>,
}

impl<'a> Participant<'a> {
    /// Finds the current attempt, and takes part in its first exchange.
    pub fn join(mut context: Context<'a>, offer: Offer) -> Result<(Self, Vec<u8>), Fault> {
        if offer.is_err() {
            context.timeout = context.timeout.min(REPORT_TIMEOUT);
        }
        let (who, agreed) = (context.me.clone(), context.agreed.clone());
        let body = Body::Join(JoinRequest { who, size: context.size, agreed, offer });
        let mut timer = WaitTimer::new(context.timeout);
        let mut pause = Backoff::millis(1, 500);
        loop {
            let mut store = TypedStore::new(connect::connect(&context, &mut timer)?, &context);
            store.backend.set_deadline(timer.deadline);
            // A withdrawn announcement may still exist as a blank key, and then `attempt` returns at once.
            let whom = format!("rank 0 at {}", context.rendezvous);
            let found =
                timer.poll(context.log, &whom, Backoff::millis(1, 500), |wait| store.attempt(wait));
            // A server that goes away before we have joined is the previous attempt's.
            let error = match found {
                Ok(Some(Attempt { id, coordinator })) => {
                    store.id = id;
                    let (context, unanswered) = (context.clone(), Vec::new());
                    let mut me =
                        Self { context, store, coordinator, round: 0, replies: 0, unanswered };
                    match me.run_round(&body, &mut timer) {
                        Ok(outcome) => return outcome.map(|result| (me, result)),
                        Err(error) if me.replies == 0 && tcp::closed_in_order(&error) => error,
                        Err(error) => return Err(me.connection_fault(&error)),
                    }
                }
                Ok(None) => {
                    let why = "no attempt that this rank could join is open there";
                    return Err(faults::no_coordinator(&context, &timer, why));
                }
                Err(error) if store.backend.is_shared() => {
                    return Err(faults::store(&context, &error));
                }
                Err(error) => error,
            };
            if timer.deadline.has_passed() {
                let why = format!("last tried: {}", faults::describe(&error));
                return Err(faults::no_coordinator(&context, &timer, why));
            }
            thread::sleep(pause.step());
        }
    }

    pub fn exchange(&mut self, offer: Offer) -> Offer {
        let own = offer.as_ref().err().map(|fault| faults::raised_by(&self.context.me, fault));
        let mut timer = WaitTimer::new(self.context.timeout);
        self.store.backend.set_deadline(timer.deadline);
        self.run_round(&Body::Offer(offer), &mut timer).unwrap_or_else(|error| {
            Err(own.into_iter().fold(self.connection_fault(&error), Fault::note))
        })
    }

    /// Sends `body`, and waits for the round's outcome. The outer error is a failure of the store.
    fn run_round(&mut self, body: &Body, timer: &mut WaitTimer) -> io::Result<Offer> {
        self.send(body.clone())?;
        let mut recheck = Backoff::millis(5, 1_000);
        // When the answer to our query is due, and whether that query reported our timeout.
        let mut query: Option<(Deadline, bool)> = None;
        loop {
            let may_be_stale = self.replies == 0 && self.store.backend.is_shared();
            let wait = match query {
                Some((due, true)) => due.left(),
                Some((due, false)) => due.left().min(timer.deadline.left()),
                None => timer.until_due(),
            };
            let wait = if may_be_stale { wait.min(recheck.step()) } else { wait };
            if let Some(reply) = self.store.take_reply(self.replies, wait)? {
                self.replies += 1;
                match reply {
                    Reply::Passed => {
                        let result = self.store.result(self.round, ANSWER_TIMEOUT);
                        self.round += 1;
                        return result.map(Ok);
                    }
                    Reply::Failed(fault) => return Ok(Err(fault.sanitized())),
                    Reply::Missing(ranks) => {
                        let ranks = text::printable(&ranks, MAX_MISSING_BYTES);
                        timer.warn(self.context.log, ranks);
                        query = query.filter(|&(_, last)| last);
                    }
                }
            } else if may_be_stale && self.switch_attempt()? {
                self.send(body.clone())?;
                query = None;
                continue;
            }
            let round = self.round;
            match query {
                Some((due, true)) if due.has_passed() => return Ok(Err(self.silence_fault(timer))),
                Some((_, true)) => {}
                _ if timer.deadline.has_passed() => {
                    let waited_millis = timer.waited().as_millis() as u64;
                    self.send(Body::TimedOut { round, waited_millis })?;
                    query = Some((Deadline::after(ANSWER_TIMEOUT), true));
                }
                Some((due, _)) if due.has_passed() => {
                    timer.warn(self.context.log, "rank 0");
                    query = None;
                }
                None if timer.should_warn() => {
                    self.send(Body::WhoIsMissing { round })?;
                    query = Some((Deadline::after(ANSWER_TIMEOUT), false));
                }
                _ => {}
            }
        }
    }

    fn send(&mut self, body: Body) -> io::Result<()> {
        let slot = self.store.send(body)?;
        if self.replies == 0 {
            self.unanswered.push(slot);
        }
        Ok(())
    }

    /// Switches to a newer attempt, and returns whether there was one.
    fn switch_attempt(&mut self) -> io::Result<bool> {
        let newer = self.store.attempt(Duration::ZERO)?.filter(|open| open.id != self.store.id);
        let Some(attempt) = newer else { return Ok(false) };
        self.unanswered.drain(..).for_each(|slot| self.store.remove(slot));
        (self.store.id, self.coordinator) = (attempt.id, attempt.coordinator);
        Ok(true)
    }

    fn silence_fault(&self, timer: &WaitTimer) -> Fault {
        let who = &self.coordinator;
        if self.replies == 0 && self.store.backend.is_shared() {
            let why = format!("{who} was there, perhaps in an earlier attempt, but is silent");
            return faults::no_coordinator(&self.context, timer, why);
        }
        faults::silent_coordinator(who, timer.waited())
    }

    fn connection_fault(&self, error: &io::Error) -> Fault {
        if self.store.backend.is_shared() {
            return faults::store(&self.context, error);
        }
        faults::lost_coordinator(&self.context, &self.coordinator, error)
    }
}

impl Drop for Participant<'_> {
    fn drop(&mut self) {
        self.store.backend.set_deadline(Deadline::now());
        let _ = self.store.send(Body::Leave);
    }
}
