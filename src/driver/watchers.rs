//! The started operations of a rank, and what is to be done when each ends.
//!
//! Wakers and the destructors of users' buffers are other people's code, so they are only collected
//! here, and run once the engine's lock has been let go.

use std::task::Waker;

use ringway_collectives::engine::{Engine, GroupKey, Ticket};

use super::Loan;
use super::trace::Trace;

/// The jobs of one operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tickets(pub(super) Ticket, pub(super) Option<Ticket>);

pub(super) type Chore = Box<dyn FnOnce() + Send>;
type Resume = Box<dyn FnOnce(&mut Engine<Loan>) + Send>;

#[derive(Default)]
pub(super) struct Watcher {
    /// Gives the second job its memory, when the first has ended and the second has not.
    pub(super) resume: Option<Resume>,
    pub(super) waker: Option<Waker>,
    /// Frees the memory of an operation whose handle has been dropped.
    pub(super) free: Option<Chore>,
    /// With whether the operation is a collective.
    pub(super) trace: Option<(Trace, bool)>,
    /// Whether its caller means to drive it.
    pub(super) attended: bool,
}

#[derive(Default)]
pub(super) struct Watchers {
    /// Operations that had not ended at the last review.
    flying: Vec<(GroupKey, Tickets, Watcher)>,
    /// Whether any has been added since.
    pub(super) changed: bool,
    pub(super) chores: Vec<Chore>,
}

impl Tickets {
    pub(super) fn iter(self) -> impl Iterator<Item = Ticket> {
        std::iter::once(self.0).chain(self.1)
    }

    pub(super) fn have_ended(self, engine: &Engine<Loan>) -> bool {
        self.iter().all(|ticket| engine.has_ended(ticket))
    }
}

impl Watchers {
    pub(super) fn add(&mut self, group: GroupKey, tickets: Tickets, watcher: Watcher) {
        self.flying.push((group, tickets, watcher));
        self.changed = true;
    }

    pub(super) fn any_unattended(&self) -> bool {
        self.flying.iter().any(|(.., watcher)| !watcher.attended)
    }

    pub(super) fn find(&mut self, tickets: Tickets) -> Option<&mut Watcher> {
        self.flying
            .iter_mut()
            .find(|(_, theirs, _)| *theirs == tickets)
            .map(|(.., watcher)| watcher)
    }

    /// Has `free` run, and the tickets spent, when the operation has ended.
    pub(super) fn abandon(&mut self, group: GroupKey, tickets: Tickets, free: Chore) {
        match self.find(tickets) {
            Some(watcher) => watcher.free = Some(free),
            None => self.add(group, tickets, Watcher { free: Some(free), ..Watcher::default() }),
        }
    }

    /// Whether a group has a started operation that other ranks may be counting on.
    pub(super) fn owes(&self, group: GroupKey, engine: &Engine<Loan>) -> bool {
        let owed = |ticket| !engine.has_ended(ticket) && !engine.is_unmet(group, ticket);
        self.flying.iter().any(|(key, tickets, _)| *key == group && tickets.iter().any(owed))
    }

    /// Acts on the jobs that have ended. Resuming one may end others, so it is called until nothing
    /// more has. Returns the traces of those operations, each with its number and its error.
    pub(super) fn review(
        &mut self,
        engine: &mut Engine<Loan>,
    ) -> Vec<(Trace, Option<u64>, Option<String>)> {
        let mut traces = Vec::new();
        self.flying.retain_mut(|(_, tickets, watcher)| {
            if !tickets.have_ended(engine) {
                let resume = watcher.resume.take_if(|_| engine.has_ended(tickets.0));
                resume.into_iter().for_each(|resume| resume(engine));
                return true;
            }
            self.chores
                .extend(watcher.waker.take().map(|waker| Box::new(|| waker.wake()) as Chore));
            if let Some((trace, numbered)) = watcher.trace.take() {
                let outcomes = || tickets.iter().filter_map(|ticket| engine.peek(ticket));
                let error = outcomes().find_map(|outcome| outcome.result.as_ref().err());
                let number = outcomes().last().map(|outcome| outcome.number).filter(|_| numbered);
                traces.push((trace, number, error.map(|fault| fault.cause().into())));
            }
            if let Some(free) = watcher.free.take() {
                tickets.iter().for_each(|ticket| drop(engine.outcome(ticket)));
                self.chores.push(free);
            }
            false
        });
        traces
    }
}
