//! A participant's way to the coordinator: through the store, or through its parent in the start-up tree.
//!
//! Until its first reply, a participant at a shared store cannot know whether the announcement that it read is stale,
//! so it switches to any newer one. After that reply it stays with its coordinator.

use std::io;
use std::time::Duration;

use ringway_base::Fault;
use ringway_transport::tls::SecretRequest;

use super::context::Context;
use super::faults;
use super::message::{Batch, Identity, Passed, Reply, StoredPassed};
use super::store::{Key, TypedStore};
use super::tree::{Children, Input, Parent};
use crate::deadline::{Backoff, Deadline, WaitTimer};

/// How long a result has to appear in the store after its reply.
const RESULT_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a parent waits for the store before it looks at its children, and the other way round.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub enum Uplink<'a> {
    Store(Box<ThroughStore<'a>>),
    Parent(Parent),
}

pub struct ThroughStore<'a> {
    store: TypedStore<'a>,
    coordinator: Identity,
    replies: u32,
    /// The batches that were written before the first reply, with their slots. If the attempt is stale, no coordinator
    /// will remove them, and the next attempt needs them.
    unanswered: Vec<(Key, Batch)>,
    recheck: Backoff,
    /// The request, until the first round has passed.
    secret_request: Option<SecretRequest>,
}

impl<'a> Uplink<'a> {
    /// Also returns the request for the job's secret, which must go with the request to join. A confidential
    /// store needs none.
    pub fn through_store(
        store: TypedStore<'a>,
        coordinator: Identity,
    ) -> io::Result<(Self, Vec<u8>)> {
        let (secret_request, bytes) =
            (!store.backend.is_confidential()).then(SecretRequest::new).transpose()?.unzip();
        let through = ThroughStore {
            store,
            coordinator,
            replies: 0,
            unanswered: Vec::new(),
            recheck: Backoff::millis(5, 1_000),
            secret_request,
        };
        Ok((Self::Store(Box::new(through)), bytes.unwrap_or_default()))
    }

    /// The rank at the other end.
    pub fn peer(&self) -> &Identity {
        match self {
            Self::Store(through) => &through.coordinator,
            Self::Parent(parent) => &parent.who,
        }
    }

    /// Whether the coordinator is known to have this rank's request.
    pub fn is_answered(&self) -> bool {
        matches!(self, Self::Store(through) if through.replies > 0)
    }

    pub fn set_deadline(&mut self, deadline: Deadline) {
        if let Self::Store(through) = self {
            through.store.backend.set_deadline(deadline);
        }
    }

    pub fn send(&mut self, batch: Batch) -> io::Result<()> {
        match self {
            Self::Store(through) => through.send(batch)?,
            Self::Parent(parent) => parent.send(batch),
        }
        Ok(())
    }

    /// The next reply in `round` or event of a child, if one comes within `wait`. It may return early. A store and the
    /// children cannot be waited for at once, so with both it waits for the children only if they are `awaited`.
    pub fn next(
        &mut self,
        (children, awaited): (&Children, bool),
        round: u32,
        wait: Duration,
    ) -> io::Result<Option<Input>> {
        let Self::Store(through) = self else { return Ok(children.next(wait)) };
        let (for_children, for_store) = match children.is_accepting() {
            false => (Duration::ZERO, wait),
            true if awaited => (wait.min(POLL_INTERVAL), Duration::ZERO),
            true => (Duration::ZERO, wait.min(POLL_INTERVAL)),
        };
        match children.next(for_children) {
            Some(input) => Ok(Some(input)),
            None => Ok(through.next(round, for_store)?.map(|reply| Input::Parent(Ok(reply)))),
        }
    }

    /// The fault for a coordinator that has not answered a timeout.
    pub fn silence_fault(&self, context: &Context<'_>, timer: &WaitTimer) -> Fault {
        let who = self.peer();
        if matches!(self, Self::Store(through) if through.may_be_stale()) {
            let why = format!("{who} was there, perhaps in an earlier attempt, but is silent");
            return faults::no_coordinator(context, timer, why);
        }
        faults::silent_parent(who, timer.waited())
    }

    pub fn connection_fault(&self, context: &Context<'_>, error: &io::Error) -> Fault {
        match self {
            Self::Store(through) if through.store.backend.is_shared() => {
                faults::store(context, error)
            }
            _ => faults::lost_parent(context, self.peer(), error),
        }
    }
}

impl ThroughStore<'_> {
    fn may_be_stale(&self) -> bool {
        self.replies == 0 && self.store.backend.is_shared()
    }

    fn send(&mut self, batch: Batch) -> io::Result<()> {
        let slot = self.store.send_batch(&batch)?;
        self.unanswered.extend(self.may_be_stale().then_some((slot, batch)));
        Ok(())
    }

    fn next(&mut self, round: u32, wait: Duration) -> io::Result<Option<Reply>> {
        let wait = if self.may_be_stale() { wait.min(self.recheck.step()) } else { wait };
        let Some(reply) = self.store.take_reply(self.replies, wait)? else {
            return if self.may_be_stale() {
                self.switch_attempt().map(|()| None)
            } else {
                Ok(None)
            };
        };
        self.replies += u32::from(!matches!(reply, Reply::StartAgain));
        self.unanswered.clear();
        Ok(Some(match reply {
            Reply::Passed(StoredPassed { secret: sealed, short_result }) => {
                let secret = match self.secret_request.take() {
                    Some(request) => Some(request.open(&sealed)?),
                    None => sealed.try_into().ok(),
                };
                let result =
                    short_result.map_or_else(|| self.store.result(round, RESULT_TIMEOUT), Ok)?;
                Reply::Passed(Passed { job: secret.map(|secret| (self.store.id, secret)), result })
            }
            Reply::Failed(fault) => Reply::Failed(fault),
            Reply::Missing(ranks) => Reply::Missing(ranks),
            Reply::StartAgain => Reply::StartAgain,
        }))
    }

    /// Switches to a newer attempt, if there is one.
    fn switch_attempt(&mut self) -> io::Result<()> {
        let newer = self.store.attempt(Duration::ZERO)?.filter(|open| open.id != self.store.id);
        let Some(attempt) = newer else { return Ok(()) };
        let unanswered = std::mem::take(&mut self.unanswered);
        unanswered.iter().for_each(|(slot, _)| self.store.remove(*slot));
        (self.store.id, self.coordinator) = (attempt.id, attempt.coordinator);
        unanswered.into_iter().try_for_each(|(_, batch)| self.send(batch))
    }
}
