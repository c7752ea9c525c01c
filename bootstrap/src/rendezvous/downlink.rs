//! The coordinator's way to its direct participants: through a store, or over connections to its own port.

use std::io;
use std::time::Duration;

use ringway_base::{Fault, codec};
use ringway_transport::tls::send_secret;

use super::causes::OTHER_GROUP;
use super::context::Context;
use super::events::{Event, EventQueue};
use super::message::{Passed, Reply, StoredPassed};
use super::reachability::Reachability;
use super::registry::Registry;
use super::store::{Key, TypedStore};
use super::tree::{self, Children, Input};
use super::{faults, started};
use crate::deadline::Deadline;
use crate::store::tcp::Nonce;

/// A result up to this long goes in every reply, which saves each participant a round trip.
const MAX_SHORT_RESULT_BYTES: usize = 256;

pub enum Downlink<'a> {
    Store(Box<ThroughStore<'a>>),
    Children(Children),
}

pub struct ThroughStore<'a> {
    store: TypedStore<'a>,
    events: EventQueue,
    reachability: Reachability,
}

impl<'a> Downlink<'a> {
    /// Announces the attempt of `store`.
    pub fn announce(store: TypedStore<'a>, context: &Context<'a>) -> io::Result<Self> {
        store.announce()?;
        let reachability = Reachability::new(context, &store.backend);
        Ok(Self::Store(Box::new(ThroughStore {
            store,
            events: EventQueue::default(),
            reachability,
        })))
    }

    /// The next event, or `None` if all have been seen and no message comes within `wait`.
    pub fn next(&mut self, wait: Duration) -> io::Result<Option<Event>> {
        match self {
            Self::Store(through) => through.events.next(&through.store, wait),
            Self::Children(children) => match children.next(wait) {
                Some(Input::Child(event)) => Ok(Some(event)),
                Some(Input::Parent(_)) | None => Ok(None),
            },
        }
    }

    pub fn set_deadline(&mut self, deadline: Deadline) {
        if let Self::Store(through) = self {
            through.store.backend.set_deadline(deadline);
        }
    }

    /// Does what is due while `round` waits for the ranks `missing`, or when it has all offers.
    pub fn attend(
        &mut self,
        context: &Context<'_>,
        round: u32,
        missing: Option<String>,
    ) -> Result<(), Fault> {
        let Self::Store(through) = self else { return Ok(()) };
        if round == 0 {
            through.check_announcement(context)?;
            if let Some(missing) = &missing {
                through.reachability.poll(context, &through.store, missing)?;
            }
        }
        through.store.backend.set_missing(missing);
        Ok(())
    }

    /// Why ranks have not joined, in lines for an error.
    pub fn likely_cause(&self, context: &Context<'_>) -> Vec<String> {
        match self {
            Self::Store(through) => through.reachability.likely_cause(context, &through.store),
            Self::Children(_) => vec![format!("likely cause: {OTHER_GROUP}")],
        }
    }

    /// Leaves word in a shared store that the job has started. It comes before the first result.
    pub fn record_start(&self, context: &Context<'_>) -> io::Result<Option<started::Entry>> {
        let Self::Store(through) = self else { return Ok(None) };
        started::record(context, &through.store)
    }

    /// Gives all participants the result of `round`.
    pub fn publish(&self, round: u32, passed: &Passed, registry: &mut Registry) -> io::Result<()> {
        let store = match self {
            Self::Store(through) => &through.store,
            Self::Children(children) => {
                children.reply(None, &Reply::Passed(passed.clone()));
                return Ok(());
            }
        };
        match round.checked_sub(1) {
            None => store.withdraw()?,
            // Every participant has read the previous result, or it would not have sent another offer.
            Some(previous) => store.remove(Key::Result(previous)),
        }
        let short_result =
            Some(&passed.result).filter(|result| result.len() <= MAX_SHORT_RESULT_BYTES);
        if short_result.is_none() {
            store.set(Key::Result(round), &passed.result)?;
        }
        for to in Vec::from_iter(registry.direct()) {
            let secret = match (passed.job, registry.take_secret_request(to)) {
                (None, _) => Vec::new(),
                (Some((_, secret)), _) if store.backend.is_confidential() => secret.into(),
                (Some((_, secret)), request) => send_secret(&request.unwrap_or_default(), &secret)?,
            };
            let reply = codec::encode(&Reply::Passed(StoredPassed {
                secret,
                short_result: short_result.cloned(),
            }));
            registry
                .next_reply(to)
                .map_or(Ok(()), |index| store.set(Key::Reply(to, index), &reply))?;
        }
        Ok(())
    }

    /// Sends a reply that holds no result, unless `to` has a parent or has gone.
    pub fn reply(&self, to: Nonce, reply: &Reply, registry: &mut Registry) -> io::Result<()> {
        match (self, registry.next_reply(to)) {
            (_, None) => {}
            (Self::Store(through), Some(index)) => {
                through.store.set(Key::Reply(to, index), &codec::encode(reply))?
            }
            (Self::Children(children), Some(_)) => children.reply(Some(to), reply),
        }
        Ok(())
    }

    /// Removes what an attempt of `size` ranks that has had so many `rounds` has left in the store. A participant that
    /// has not left may be slow, not dead, and still want its result.
    pub fn remove_keys(&self, size: u32, rounds: u32, have_all_left: bool) -> io::Result<()> {
        let Self::Store(through) = self else { return Ok(()) };
        let store = &through.store;
        if rounds == 0 && store.attempt(Duration::ZERO)?.is_some_and(|open| open.id == store.id) {
            store.withdraw()?;
        }
        if have_all_left {
            store.remove(Key::Count);
            rounds.checked_sub(1).into_iter().for_each(|last| store.remove(Key::Result(last)));
            if tree::has_inner_parents(size) {
                store.remove(Key::Places);
                (1..=tree::parent(size - 1)).for_each(|place| store.remove(Key::Parent(place)));
            }
        }
        Ok(())
    }
}

impl ThroughStore<'_> {
    /// Checks that the announcement is still ours. On a shared store, a second rank 0 would have replaced it.
    fn check_announcement(&mut self, context: &Context<'_>) -> Result<(), Fault> {
        if !self.store.backend.is_shared() {
            return Ok(());
        }
        let failed = |error| faults::store(context, &error);
        for key in self.store.announcements() {
            match self.store.announced(key, Duration::ZERO).map_err(failed)? {
                Some(attempt) if attempt.id == self.store.id || !self.store.is_ours(&attempt) => {}
                Some(attempt) => return Err(self.store.report_duplicate(&attempt)),
                // The coordinator of an earlier attempt withdrew our announcement, mistaking it for its own.
                None => self.store.announce().map_err(failed)?,
            }
        }
        Ok(())
    }
}
