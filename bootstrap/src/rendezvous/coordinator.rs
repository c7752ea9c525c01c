//! Rank 0's side of the rendezvous: it gathers the offers, decides the outcome, and replies to every participant.
//!
//! The announcement is withdrawn before any participant learns that the first exchange succeeded, so a rank that
//! races ahead to the next attempt cannot join this one. After a failure the announcement stays for a moment, so
//! that late ranks learn the cause too.

use std::time::Duration;
use std::{io, thread};

use ringway_base::{Fault, FaultKind, os, text};

use super::context::Context;
use super::downlink::Downlink;
use super::events::Event;
use super::message::{AttemptId, Batch, Body, Identity, Message, Offer, Passed, Reply, Secret};
use super::registry::Registry;
use super::store::{Backend, TypedStore};
use super::{connect, faults, started, tree};
use crate::address::RendezvousAddress;
use crate::deadline::{Deadline, WaitTimer};
use crate::limits::MAX_RESULT_BYTES;
use crate::status_key::StatusKey;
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
    pub id: AttemptId,
    pub secret: Secret,
    /// What the job has left in a shared store.
    pub entry: Option<started::Entry>,
    downlink: Downlink<'a>,
    registry: Registry,
    round: u32,
    /// The missing ranks as text. It is cached, since thousands of participants may ask at once.
    missing: Option<String>,
    failure: Option<Fault>,
    /// With which the owner can ask for the status of a closed start-up.
    status_key: Option<StatusKey>,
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
        let mut coordinator = match context.rendezvous {
            RendezvousAddress::Handles { .. } => Self::new(
                os::random_or_fault()?,
                Downlink::Children(tree::children_by_handles(&context)),
                context,
            )?,
            _ => {
                let (backend, status_key) = connect::open(&context)?;
                let mut coordinator = Self::at_store(backend, context)?;
                coordinator.status_key = status_key;
                coordinator
            }
        };
        let offer = offer.and_then(|bytes| reserved.map(|()| bytes));
        coordinator.exchange(offer, combine).map(|result| (coordinator, result))
    }

    pub fn at_store(backend: Backend<'a>, context: Context<'a>) -> Result<Self, Fault> {
        let (mut store, failed) =
            (TypedStore::new(backend, &context), |error| faults::store(&context, &error));
        let deadline = Deadline::after(context.timeout);
        while started::applies(&context, &store)
            && started::claim(&context, &store).map_err(failed)??
            && !deadline.has_passed()
        {
            thread::sleep(POLL_INTERVAL);
        }
        store.id = os::random_or_fault()?;
        Self::new(store.id, Downlink::announce(store, &context).map_err(failed)?, context)
    }

    fn new(id: AttemptId, downlink: Downlink<'a>, context: Context<'a>) -> Result<Self, Fault> {
        let registry = Registry::new(context.me.clone(), context.size, context.agreed.clone());
        let (secret, (entry, missing, failure, status_key)) =
            (os::random_or_fault()?, Default::default());
        Ok(Self {
            context,
            id,
            secret,
            entry,
            downlink,
            registry,
            round: 0,
            missing,
            failure,
            status_key,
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
            let passed =
                Passed { job: (self.round == 0).then_some((self.id, self.secret)), result };
            self.publish(&passed).map_err(|error| faults::store(&self.context, &error))?;
            self.round += 1;
            Ok(passed.result)
        });
        outcome.map_err(|fault| self.failure.insert(fault.sanitized()).clone())
    }

    fn publish(&mut self, passed: &Passed) -> io::Result<()> {
        if self.round == 0 {
            self.entry = self.downlink.record_start(&self.context)?;
        }
        self.downlink.publish(self.round, passed, &mut self.registry)
    }

    fn gather(&mut self, offer: Offer) -> Result<Vec<Vec<u8>>, Fault> {
        let mut timer = WaitTimer::new(self.context.timeout);
        self.downlink.set_deadline(timer.deadline);
        self.missing = None;
        self.registry.accept(&self.context.me, offer)?;
        loop {
            if let Some(offers) = self.registry.take_offers() {
                return self.downlink.attend(&self.context, self.round, None).map(|()| offers);
            }
            let event =
                self.downlink.next(self.context.slice(timer.until_due().min(POLL_INTERVAL)));
            match event.map_err(|error| faults::store(&self.context, &error))? {
                Some(event) => self.handle(event)?,
                None => {
                    let missing = self.missing();
                    self.downlink.attend(&self.context, self.round, Some(missing))?;
                    self.context.check_interrupt()?;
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
        match event {
            // The rest of a batch is taken even after a fault, since its sender needs a reply.
            Event::Batch(Ok(Batch { sender, messages })) => messages
                .into_iter()
                .map(|message| self.on_message(sender, message))
                .fold(Ok(()), Result::and),
            Event::Batch(Err(error)) => Err(faults::store(&self.context, &error)),
            // A participant that has found a parent closes its connection to the store.
            Event::Departed(nonce) if !self.registry.is_direct(nonce) => Ok(()),
            Event::Departed(nonce) => self.on_departure(nonce, faults::died),
        }
    }

    fn on_message(&mut self, sender: Nonce, Message { from, body }: Message) -> Result<(), Fault> {
        match (body, self.registry.who(from)) {
            (Body::DuplicateRankZero(who), _) => Err(faults::duplicate(&self.context.me, &who)),
            (Body::Join(request), _) if self.registry.register(from, &request, from == sender) => {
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
            (Body::Died, _) => self.on_departure(from, faults::died),
            _ => Ok(()),
        }
    }

    fn on_timeout(&mut self, whose: &Identity, waited: Duration) -> Result<(), Fault> {
        let missing: Vec<_> = self.registry.missing().collect();
        let causes = match missing.iter().any(|(_, holder)| holder.is_none()) {
            true => self.downlink.likely_cause(&self.context),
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

    fn reply(&mut self, to: Nonce, reply: &Reply) -> io::Result<()> {
        self.downlink.reply(to, reply, &mut self.registry)
    }

    /// Answers participants until all have left, or have been silent for too long.
    fn await_departures(&mut self) -> io::Result<()> {
        let failure = self.failure.take();
        let timed_out = failure.as_ref().is_some_and(|fault| fault.kind == FaultKind::Timeout);
        let idle_limit = if self.round == 0 || timed_out || self.context.interrupt.is_some() {
            LINGER
        } else {
            LEAVE_TIMEOUT
        };
        let told = failure.is_some();
        let last_reply = Reply::Failed(failure.unwrap_or_else(|| faults::left(&self.context.me)));
        if told {
            let direct = Vec::from_iter(self.registry.direct());
            direct.into_iter().try_for_each(|nonce| self.reply(nonce, &last_reply))?;
        }
        // Ranks that can be interrupted learn of a failure without coming here.
        let is_finished = if self.context.interrupt.is_some() {
            Registry::is_empty
        } else {
            Registry::is_finished
        };
        let (mut idle, limit) = (Deadline::after(idle_limit), Deadline::after(CLOSE_TIMEOUT));
        while !is_finished(&self.registry) && !limit.has_passed() {
            let mut progress = false;
            match self.downlink.next(idle.left().min(POLL_INTERVAL))? {
                Some(Event::Batch(Ok(Batch { sender, messages }))) => {
                    for Message { from, body } in messages {
                        progress |= match body {
                            Body::Join(request)
                                if self.registry.register(from, &request, from == sender) =>
                            {
                                // A rank too many must go on to make its claim from the job that has started.
                                let has_started = !told && !self.context.allow_missing;
                                self.reply(
                                    from,
                                    if has_started { &Reply::StartAgain } else { &last_reply },
                                )
                                .map(|()| true)?
                            }
                            Body::Offer(_) if !told => {
                                self.reply(from, &last_reply).map(|()| true)?
                            }
                            Body::Leave => self.registry.unregister(from).is_some(),
                            _ => false,
                        };
                    }
                }
                Some(Event::Departed(nonce)) => {
                    progress = self.registry.unregister(nonce).is_some()
                }
                None if idle.has_passed() => break,
                Some(Event::Batch(Err(_))) | None => {}
            }
            if progress {
                idle = Deadline::after(idle_limit);
            }
        }
        Ok(())
    }
}

impl Drop for Coordinator<'_> {
    fn drop(&mut self) {
        self.downlink.set_deadline(Deadline::now());
        let closed = self.await_departures().and_then(|()| {
            self.downlink.remove_keys(self.context.size, self.round, self.registry.is_empty())
        });
        if let Err(error) = closed {
            self.context.log.debug(faults::store(&self.context, &error));
        }
    }
}
