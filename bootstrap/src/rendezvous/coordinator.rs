//! Rank 0's side of the rendezvous: it gathers the offers, decides the outcome, and replies to every participant.
//!
//! The announcement is withdrawn before any participant learns that the first exchange succeeded, so a rank that
//! races ahead to the next attempt cannot join this one. After a failure the announcement stays for a moment, so
//! that late ranks learn the cause too.

use std::io;
use std::time::Duration;

use ringway_base::{Fault, FaultKind, codec, text};

use super::context::{Context, random};
use super::events::{Event, EventQueue};
use super::message::{Body, Identity, Message, Offer, Reply};
use super::reachability::Reachability;
use super::registry::Registry;
use super::store::{Backend, Key, TypedStore};
use super::{connect, faults};
use crate::deadline::{Deadline, WaitTimer};
use crate::limits::MAX_RESULT_BYTES;
use crate::store::tcp::Nonce;

/// How often a waiting coordinator checks for disconnections and for another rank 0.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// After a failure, the coordinator stops waiting for late ranks once the store has been idle this long.
const LINGER: Duration = Duration::from_secs(2);
/// The same limit for participants that have joined, and so are expected to leave.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that closing may take, however many messages keep arriving.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Coordinator<'a> {
    pub context: Context<'a>,
    pub store: TypedStore<'a>,
    events: EventQueue,
    registry: Registry,
    reachability: Reachability,
    round: u32,
    /// The missing ranks as text. It is cached, since thousands of participants may ask at once.
    missing: Option<String>,
    failure: Option<Fault>,
}

impl<'a> Coordinator<'a> {
    /// Announces a new attempt, and runs its first exchange.
    pub fn start(
        context: Context<'a>,
        offer: Offer,
        combine: impl FnOnce(Vec<Vec<u8>>) -> Offer,
    ) -> Result<(Self, Vec<u8>), Fault> {
        // A coordinator that is short of descriptors can still report that to the participants, a few at a time.
        let reserved = connect::reserve_descriptors(&context);
        let mut coordinator = Self::new(connect::open(&context)?, context)?;
        let offer = offer.and_then(|bytes| reserved.map(|()| bytes));
        coordinator.exchange(offer, combine).map(|result| (coordinator, result))
    }

    pub fn new(backend: Backend<'a>, context: Context<'a>) -> Result<Self, Fault> {
        let mut store = TypedStore::new(backend, &context);
        store.id = random()?;
        store.announce().map_err(|error| faults::store(&context, &error))?;
        Ok(Self {
            events: EventQueue::default(),
            registry: Registry::new(context.me.clone(), context.size, context.agreed.clone()),
            reachability: Reachability::new(&context, &store.backend),
            context,
            store,
            round: 0,
            missing: None,
            failure: None,
        })
    }

    /// Runs one exchange. After an error, drop the coordinator: that is what tells the participants.
    pub fn exchange(&mut self, offer: Offer, combine: impl FnOnce(Vec<Vec<u8>>) -> Offer) -> Offer {
        let outcome = self.gather(offer).and_then(|offers| {
            // If `combine` panics, the waiting participants get this fault.
            self.failure = Some(faults::left(&self.context.me));
            let result = combine(offers)?;
            self.failure = None;
            let result = faults::check_size("the result of an exchange", result, MAX_RESULT_BYTES)?;
            self.publish(&result).map_err(|error| faults::store(&self.context, &error))?;
            Ok(result)
        });
        outcome.map_err(|fault| self.failure.insert(fault.sanitized()).clone())
    }

    fn gather(&mut self, offer: Offer) -> Result<Vec<Vec<u8>>, Fault> {
        let mut timer = WaitTimer::new(self.context.timeout);
        self.store.backend.set_deadline(timer.deadline);
        self.missing = None;
        self.registry.accept(&self.context.me, offer)?;
        loop {
            if let Some(offers) = self.registry.take_offers() {
                self.store.backend.set_missing(None);
                return self.check_announcement().map(|()| offers);
            }
            let event = self.events.next(&self.store, timer.until_due().min(POLL_INTERVAL));
            match event.map_err(|error| faults::store(&self.context, &error))? {
                Some(event) => self.handle(event)?,
                None => {
                    let missing = self.missing();
                    self.check_announcement()?;
                    if self.round == 0 {
                        self.reachability.poll(&self.context, &self.store, &missing)?;
                    }
                    self.store.backend.set_missing(Some(missing));
                    self.check_timer(&mut timer, Duration::ZERO)?;
                }
            }
            // Messages that have already arrived still count at the deadline, but only for a limited time.
            self.check_timer(&mut timer, LINGER)?;
        }
    }

    /// Warns when that is due, and fails once the timeout is `grace` in the past.
    fn check_timer(&mut self, timer: &mut WaitTimer, grace: Duration) -> Result<(), Fault> {
        if self.registry.is_complete() {
            return Ok(());
        }
        if timer.waited().saturating_sub(grace) >= self.context.timeout {
            return self.on_timeout(&self.context.me.clone(), timer.waited());
        }
        if timer.should_warn() {
            timer.warn(self.context.log, self.missing());
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<(), Fault> {
        let Message { from, body } = match event {
            Event::Message(Ok(message)) => message,
            Event::Message(Err(error)) => return Err(faults::store(&self.context, &error)),
            Event::Departed(nonce) => return self.on_departure(nonce, faults::died),
        };
        match (body, self.registry.who(from)) {
            (Body::DuplicateRankZero(who), _) => Err(faults::duplicate(&self.context.me, &who)),
            (Body::Join(request), _) if self.registry.register(from, &request) => {
                self.missing = None;
                if self.context.allow_missing && self.round > 0 {
                    self.reject_late(from)
                } else {
                    self.registry.admit(request)
                }
            }
            (Body::Offer(offer), Some(who)) => {
                self.missing = None;
                self.registry.accept(&who, offer)
            }
            (Body::WhoIsMissing { round }, Some(_)) if round == self.round => {
                let reply = Reply::Missing(self.missing());
                self.reply(from, &reply).map_err(|error| faults::store(&self.context, &error))
            }
            (Body::TimedOut { round, waited_millis }, Some(who)) if round == self.round => {
                self.on_timeout(&who, Duration::from_millis(waited_millis))
            }
            (Body::Leave, _) => self.on_departure(from, faults::left),
            _ => Ok(()),
        }
    }

    fn on_timeout(&mut self, whose: &Identity, waited: Duration) -> Result<(), Fault> {
        let missing: Vec<_> = self.registry.missing().collect();
        let causes = match missing.iter().any(|(_, holder)| holder.is_none()) {
            true => self.reachability.likely_cause(&self.context),
            false => Vec::new(),
        };
        if !self.context.allow_missing {
            return Err(faults::timed_out(&self.context, &missing, whose, waited, &causes));
        }
        if self.round == 0 && !causes.is_empty() {
            let late = text::ranks(missing.iter().map(|&(rank, _)| rank));
            self.context.log.warn(format_args!("going on without {late}; {}", causes.join("; ")));
        }
        let late: Vec<_> = missing.iter().map(|&(rank, _)| rank).collect();
        late.into_iter().for_each(|rank| self.registry.exclude(rank));
        let late = self.registry.excluded_participants();
        late.into_iter().try_for_each(|nonce| self.reject_late(nonce))
    }

    /// Handles a participant that has gone. That fails the rendezvous, unless missing ranks are allowed.
    fn on_departure(&mut self, nonce: Nonce, fault: fn(&Identity) -> Fault) -> Result<(), Fault> {
        match self.registry.unregister(nonce) {
            Some(who) if self.context.allow_missing => self.registry.exclude(who.rank),
            Some(who) => return Err(fault(&who)),
            None => {}
        }
        Ok(())
    }

    fn reject_late(&mut self, participant: Nonce) -> Result<(), Fault> {
        let text = "the other ranks have gone on without this one, which was late";
        let told = self.reply(participant, &Reply::Failed(Fault::new(FaultKind::Timeout, text)));
        self.registry.unregister(participant);
        told.map_err(|error| faults::store(&self.context, &error))
    }

    fn missing(&mut self) -> String {
        let describe = || text::ranks(self.registry.missing().map(|(rank, _)| rank));
        self.missing.get_or_insert_with(describe).clone()
    }

    /// Checks that the announcement is still ours. On a shared store, a second rank 0 would have replaced it.
    fn check_announcement(&mut self) -> Result<(), Fault> {
        if self.round > 0 || !self.store.backend.is_shared() {
            return Ok(());
        }
        let failed = |error| faults::store(&self.context, &error);
        match self.store.attempt(Duration::ZERO).map_err(failed)? {
            Some(attempt) if attempt.id == self.store.id => Ok(()),
            Some(attempt) => Err(self.store.report_duplicate(&attempt)),
            // The coordinator of an earlier attempt withdrew our announcement, mistaking it for its own.
            None => self.store.announce().map_err(failed),
        }
    }

    fn publish(&mut self, result: &[u8]) -> io::Result<()> {
        match self.round.checked_sub(1) {
            None => self.store.withdraw()?,
            // Every participant has read the previous result, or it would not have sent another offer.
            Some(previous) => self.store.remove(Key::Result(previous)),
        }
        self.store.set(Key::Result(self.round), result)?;
        self.round += 1;
        self.reply_to_all(&Reply::Passed)
    }

    fn reply_to_all(&mut self, reply: &Reply) -> io::Result<()> {
        self.registry.present().into_iter().try_for_each(|nonce| self.reply(nonce, reply))
    }

    fn reply(&mut self, to: Nonce, reply: &Reply) -> io::Result<()> {
        let Some(index) = self.registry.next_reply(to) else { return Ok(()) };
        self.store.set(Key::Reply(to, index), &codec::encode(reply))
    }

    /// Answers participants until all have left, or have been silent for too long.
    fn await_departures(&mut self) -> io::Result<()> {
        let failure = self.failure.take();
        let timed_out = failure.as_ref().is_some_and(|fault| fault.kind == FaultKind::Timeout);
        let idle_limit = if self.round == 0 || timed_out { LINGER } else { LEAVE_TIMEOUT };
        let told = failure.is_some();
        let last_reply = Reply::Failed(failure.unwrap_or_else(|| faults::left(&self.context.me)));
        if told {
            self.reply_to_all(&last_reply)?;
        }
        let (mut idle, limit) = (Deadline::after(idle_limit), Deadline::after(CLOSE_TIMEOUT));
        while !self.registry.is_finished() && !limit.has_passed() {
            let progress = match self.events.next(&self.store, idle.left().min(POLL_INTERVAL))? {
                Some(Event::Message(Ok(Message { from, body }))) => match body {
                    Body::Join(request) if self.registry.register(from, &request) => {
                        self.reply(from, &last_reply).map(|()| true)?
                    }
                    Body::Offer(_) if !told => self.reply(from, &last_reply).map(|()| true)?,
                    Body::Leave => self.registry.unregister(from).is_some(),
                    _ => false,
                },
                Some(Event::Departed(nonce)) => self.registry.unregister(nonce).is_some(),
                None if idle.has_passed() => break,
                Some(Event::Message(Err(_))) | None => false,
            };
            if progress {
                idle = Deadline::after(idle_limit);
            }
        }
        Ok(())
    }

    fn remove_keys(&mut self) -> io::Result<()> {
        let id = self.store.id;
        if self.round == 0 && self.store.attempt(Duration::ZERO)?.is_some_and(|open| open.id == id)
        {
            self.store.withdraw()?;
        }
        // A participant that has not left may be slow, not dead, and still want its result.
        if self.registry.is_empty() {
            self.store.remove(Key::Count);
            if let Some(last) = self.round.checked_sub(1) {
                self.store.remove(Key::Result(last));
            }
        }
        Ok(())
    }
}

impl Drop for Coordinator<'_> {
    fn drop(&mut self) {
        self.store.backend.set_deadline(Deadline::now());
        if let Err(error) = self.await_departures().and_then(|()| self.remove_keys()) {
            self.context.log.debug(faults::store(&self.context, &error));
        }
    }
}
