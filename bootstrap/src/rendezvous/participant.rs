//! The side of the rendezvous that every rank but 0 runs. A participant passes its children's messages up, and every
//! reply down. Dropping it always sends `Leave`, so that the coordinator need not wait for it.

use std::time::Duration;
use std::{io, thread};

use ringway_base::{Fault, clock, codec, text};

use super::context::Context;
use super::events::Event;
use super::message::{Attempt, AttemptId, Batch, Body, JoinRequest, Message, Offer, Reply, Secret};
use super::store::TypedStore;
use super::tree::{self, Children, Input, Subtree};
use super::uplink::Uplink;
use super::{connect, faults, started};
use crate::address::RendezvousAddress;
use crate::deadline::{Backoff, Deadline, FOREVER, WaitTimer};
use crate::store::tcp::{self, Nonce};

/// How long the coordinator has to answer a query.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// The same for a timeout in a job with a tree, where the answer goes to every rank, and is passed on.
const TREE_ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a rank that cannot start waits for a coordinator to report its fault to.
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a rank at a shared store waits for rank 0, before it looks whether the job has started without it. Each
/// further wait is longer.
const CLAIM_AFTER_MILLIS: (u64, u64) = (200, 5_000);
const MAX_MISSING_BYTES: usize = 300;

pub struct Participant<'a> {
    pub context: Context<'a>,
    /// These are known once the first round has passed.
    pub id: AttemptId,
    pub secret: Secret,
    uplink: Uplink<'a>,
    children: Children,
    subtree: Subtree,
    round: u32,
}

impl<'a> Participant<'a> {
    /// Finds the current attempt, and takes part in its first exchange.
    pub fn join(mut context: Context<'a>, offer: Offer) -> Result<(Self, Vec<u8>), Fault> {
        if offer.is_err() {
            context.timeout = context.timeout.min(REPORT_TIMEOUT);
        }
        let (who, agreed) = (context.me.clone(), context.agreed.clone());
        let request =
            JoinRequest { who, size: context.size, agreed, offer, secret_request: Vec::new() };
        let mut timer = WaitTimer::new(context.timeout);
        let RendezvousAddress::Handles { members, .. } = context.rendezvous else {
            return Self::join_at_store(&context, &request, &mut timer);
        };
        let mut children = Children::new();
        let parent = tree::attach_by_handles(&context, members, &mut children, &mut timer)?;
        let size = tree::subtree_size(context.me.rank, context.size);
        let mut me = Self::new(context, Uplink::Parent(parent), children, size);
        let outcome = me.run_round(Body::Join(request), &mut timer);
        me.conclude(outcome).map(|result| (me, result))
    }

    fn join_at_store(
        context: &Context<'a>,
        request: &JoinRequest,
        timer: &mut WaitTimer,
    ) -> Result<(Self, Vec<u8>), Fault> {
        let mut pause = Backoff::millis(1, 500);
        loop {
            let mut store = TypedStore::new(connect::connect(context, timer)?, context);
            store.backend.set_deadline(timer.deadline);
            let found = Self::find_attempt(context, &store, timer)?;
            let is_shared = store.backend.is_shared();
            let attach = |attempt| Self::attach(context, store, attempt);
            // A server that goes away before we have joined is the previous attempt's.
            let error = match found.and_then(|found| found.map(attach).transpose()) {
                Ok(Some((mut me, secret_request))) => match me
                    .run_round(Body::Join(JoinRequest { secret_request, ..request.clone() }), timer)
                {
                    Err(error) if !me.uplink.is_answered() && tcp::closed_in_order(&error) => {
                        me.children.reply(None, &Reply::StartAgain);
                        error
                    }
                    outcome => return me.conclude(outcome).map(|result| (me, result)),
                },
                Ok(None) => {
                    let why = "no attempt that this rank could join is open there";
                    return Err(faults::no_coordinator(context, timer, why));
                }
                Err(error) if is_shared => return Err(faults::store(context, &error)),
                Err(error) => error,
            };
            if timer.deadline.has_passed() {
                let why = format!("last tried: {}", faults::describe(&error));
                return Err(faults::no_coordinator(context, timer, why));
            }
            thread::sleep(pause.step());
        }
    }

    /// Waits for an announcement until the deadline. The outer error says that another process has taken this rank.
    fn find_attempt(
        context: &Context<'a>,
        store: &TypedStore<'a>,
        timer: &mut WaitTimer,
    ) -> Result<io::Result<Option<Attempt>>, Fault> {
        let (whom, may_claim) =
            (format!("rank 0 at {}", context.rendezvous), started::applies(context, store));
        let mut pause = Backoff::millis(CLAIM_AFTER_MILLIS.0, CLAIM_AFTER_MILLIS.1);
        let mut due = Deadline::after(if may_claim { pause.step() } else { FOREVER });
        // A withdrawn announcement may still exist as a blank key, and then `attempt` returns at once.
        let found = timer.poll(context.log, &whom, Backoff::millis(1, 500), |wait| {
            let attempt = store.attempt(wait.min(due.left()))?;
            if attempt.is_some() || !due.has_passed() {
                return Ok(attempt.map(Ok));
            }
            due = Deadline::after(pause.step());
            Ok(started::claim(context, store)?.err().map(Err))
        });
        found.map_or_else(|error| Ok(Err(error)), |found| found.transpose().map(Ok))
    }

    /// Takes a place in the tree of `attempt`. A rank that finds a parent has no further use for the store. Any other
    /// gets a request for the job's secret too.
    fn attach(
        context: &Context<'a>,
        mut store: TypedStore<'a>,
        attempt: Attempt,
    ) -> io::Result<(Self, Vec<u8>)> {
        store.id = attempt.id;
        let mut children = Children::new();
        let (size, parent) = tree::attach_at_store(context, &store, &mut children)?;
        let (uplink, secret_request) = match parent {
            Some(parent) => (Uplink::Parent(parent), Vec::new()),
            None => Uplink::through_store(store, attempt.coordinator)?,
        };
        Ok((Self::new(context.clone(), uplink, children, size), secret_request))
    }

    fn new(context: Context<'a>, uplink: Uplink<'a>, children: Children, size: usize) -> Self {
        let (id, subtree) = (AttemptId::default(), Subtree::new(context.nonce, size));
        Self { context, id, secret: Secret::default(), uplink, children, subtree, round: 0 }
    }

    pub fn exchange(&mut self, offer: Offer) -> Offer {
        let own = offer.as_ref().err().map(|fault| faults::raised_by(&self.context.me, fault));
        let mut timer = WaitTimer::new(self.context.timeout);
        self.uplink.set_deadline(timer.deadline);
        let outcome = self.run_round(Body::Offer(offer), &mut timer);
        let own = own.filter(|_| outcome.is_err());
        self.conclude(outcome).map_err(|fault| own.into_iter().fold(fault, Fault::note))
    }

    /// Explains a failure of the uplink, and passes any failure on to the children.
    fn conclude(&mut self, outcome: io::Result<Offer>) -> Offer {
        let offer = outcome
            .unwrap_or_else(|error| Err(self.uplink.connection_fault(&self.context, &error)));
        offer.inspect_err(|fault| self.children.reply(None, &Reply::Failed(fault.clone())))
    }

    /// Sends `body`, and waits for the round's outcome. The outer error is a failure of the uplink.
    fn run_round(&mut self, body: Body, timer: &mut WaitTimer) -> io::Result<Offer> {
        self.push(self.context.nonce, body);
        // When the answer to our query is due, and whether that query reported our timeout.
        let mut query: Option<(Deadline, bool)> = None;
        loop {
            self.flush()?;
            let wait = match query {
                Some((due, true)) => due.left(),
                Some((due, false)) => due.left().min(timer.deadline.left()),
                None => timer.until_due(),
            };
            let wait = self.subtree.due().map_or(wait, |due| wait.min(clock::until(due)));
            let children = (&self.children, self.subtree.is_incomplete());
            match self.uplink.next(children, self.round, self.context.slice(wait))? {
                Some(Input::Child(event)) => {
                    // If no answer comes, this rank knows better than its child who is silent.
                    if self.on_child(event) && !matches!(query, Some((_, true))) {
                        query = Some((self.last_answer_due(), true));
                    }
                }
                Some(Input::Parent(reply)) => match reply? {
                    Reply::Failed(fault) => return Ok(Err(fault.sanitized())),
                    Reply::StartAgain => return Err(tcp::closing()),
                    Reply::Missing(ranks) => {
                        let ranks = text::printable(&ranks, MAX_MISSING_BYTES);
                        // The answer may be to the query of a parent that came much earlier.
                        if timer.waited() >= ANSWER_TIMEOUT {
                            timer.warn(self.context.log, &ranks);
                        }
                        self.children.reply(None, &Reply::Missing(ranks));
                        query = query.filter(|&(_, last)| last);
                    }
                    Reply::Passed(passed) => {
                        if self.round == 0 {
                            (self.id, self.secret) =
                                passed.job.ok_or_else(|| codec::invalid("a reply with no key"))?;
                        }
                        self.children.reply(None, &Reply::Passed(passed.clone()));
                        self.round += 1;
                        self.subtree.next_round();
                        return Ok(Ok(passed.result));
                    }
                },
                None => {
                    if let Err(fault) = self.context.check_interrupt() {
                        return Ok(Err(fault));
                    }
                }
            }
            let round = self.round;
            match query {
                Some((due, true)) if due.has_passed() => {
                    return Ok(Err(self.uplink.silence_fault(&self.context, timer)));
                }
                Some((_, true)) => {}
                _ if timer.deadline.has_passed() => {
                    let waited_millis = timer.waited().as_millis() as u64;
                    self.push(self.context.nonce, Body::TimedOut { round, waited_millis });
                    query = Some((self.last_answer_due(), true));
                }
                Some((due, _)) if due.has_passed() => {
                    timer.warn(self.context.log, "rank 0");
                    query = None;
                }
                // A rank further down hears the answer to its parent's query.
                None if timer.should_warn() && self.uplink.peer().rank == 0 => {
                    self.push(self.context.nonce, Body::WhoIsMissing { round });
                    query = Some((Deadline::after(ANSWER_TIMEOUT), false));
                }
                _ => {}
            }
        }
    }

    /// When the answer to a timeout is due. A rank further down waits longer, so that its parent can report first.
    fn last_answer_due(&self) -> Deadline {
        let has_tree = tree::has_inner_parents(self.context.size) && !self.context.allow_missing;
        let wait = if has_tree { TREE_ANSWER_TIMEOUT } else { ANSWER_TIMEOUT };
        Deadline::after(if self.uplink.peer().rank == 0 { wait } else { 2 * wait })
    }

    /// Returns whether the event reports a timeout in this round.
    fn on_child(&mut self, event: Event) -> bool {
        let mut has_timed_out = false;
        match event {
            Event::Batch(batch) => {
                for message in batch.into_iter().flat_map(|Batch { messages, .. }| messages) {
                    has_timed_out |=
                        matches!(message.body, Body::TimedOut { round, .. } if round == self.round);
                    self.subtree.push(message, clock::now());
                }
            }
            // The coordinator ignores this if the child has said that it leaves.
            Event::Departed(child) => self.push(child, Body::Died),
        }
        has_timed_out
    }

    fn push(&mut self, from: Nonce, body: Body) {
        self.subtree.push(Message { from, body }, clock::now());
    }

    fn flush(&mut self) -> io::Result<()> {
        self.subtree.take(clock::now()).into_iter().try_for_each(|batch| self.uplink.send(batch))
    }
}

impl Drop for Participant<'_> {
    fn drop(&mut self) {
        self.uplink.set_deadline(Deadline::now());
        self.push(self.context.nonce, Body::Leave);
        let _ = self.flush();
        // A child that has had its last result, or a failure, does not read this.
        self.children.reply(None, &Reply::Failed(faults::left(&self.context.me)));
        self.children.await_departures();
    }
}
