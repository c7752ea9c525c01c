//! The started operations of a rank, and what is to be done when each ends.
//!
//! Wakers and the destructors of users' buffers may block or call back into ringway. So they are only collected
//! here, as deferred callbacks, and run after the engine lock has been released. The engine reports which
//! operations have ended, so the work here does not grow with the number in flight.

use std::cell::Cell;
use std::task::Waker;

use ringway_engine::{GroupKey, OperationId};

use super::Engine;
use super::trace::Trace;

/// The engine's ids for the one or two parts of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct OperationIds(pub(super) OperationId, pub(super) Option<OperationId>);

pub(super) type Callback = Box<dyn FnOnce() + Send>;
/// The trace of an operation that has ended, with the operation's number and its error.
type EndedTrace = (Trace, Option<u64>, Option<String>);
type Resume = Box<dyn FnOnce(&mut Engine) + Send>;

/// What is to be done for one started operation.
#[derive(Default)]
pub(super) struct Tracked {
    /// Gives the second part its memory, when the first part has ended and the second has not.
    pub(super) resume: Option<Resume>,
    pub(super) waker: Option<Waker>,
    /// Frees the memory of an operation whose handle has been dropped.
    pub(super) free: Option<Callback>,
    /// The operation's trace, and whether the operation is a collective.
    pub(super) trace: Option<(Trace, bool)>,
    /// Whether the caller means to drive the operation itself.
    pub(super) attended: bool,
}

#[derive(Default)]
pub(super) struct Tracker {
    /// The operations that had not ended when [`process_ended`](Self::process_ended) last ran, by the index of
    /// their first id.
    in_flight: Vec<Option<(GroupKey, OperationIds, Tracked)>>,
    /// How many operations in flight are not attended.
    unattended: usize,
    /// Where [`has_outstanding`](Self::has_outstanding) last found an operation, and so begins its next search.
    last_outstanding: Cell<usize>,
    /// Whether an operation has been added or abandoned since `process_ended` last ran.
    pub(super) changed: bool,
    pub(super) callbacks: Vec<Callback>,
}

impl OperationIds {
    pub(super) fn iter(self) -> impl Iterator<Item = OperationId> {
        std::iter::once(self.0).chain(self.1)
    }

    pub(super) fn have_ended(self, engine: &Engine) -> bool {
        self.iter().all(|op_id| engine.has_ended(op_id))
    }
}

impl Tracker {
    pub(super) fn add(
        &mut self,
        group: GroupKey,
        op_ids: OperationIds,
        tracked: Tracked,
        engine: &mut Engine,
    ) {
        let index = op_ids.0.index();
        self.in_flight.resize_with(self.in_flight.len().max(index + 1), || None);
        self.unattended += usize::from(!tracked.attended);
        self.in_flight[index] = Some((group, op_ids, tracked));
        self.watch(op_ids, engine);
    }

    pub(super) fn any_unattended(&self) -> bool {
        self.unattended > 0
    }

    pub(super) fn find(&mut self, op_ids: OperationIds) -> Option<&mut Tracked> {
        self.in_flight.get_mut(op_ids.0.index())?.as_mut().map(|(.., tracked)| tracked)
    }

    /// Arranges to run `free` and to discard the outcome when the operation has ended.
    pub(super) fn abandon(
        &mut self,
        group: GroupKey,
        op_ids: OperationIds,
        free: Callback,
        engine: &mut Engine,
    ) {
        let Some(tracked) = self.find(op_ids) else {
            let tracked = Tracked { free: Some(free), ..Tracked::default() };
            return self.add(group, op_ids, tracked, engine);
        };
        tracked.free = Some(free);
        // Watch again: withdrawing a receive that had ended makes it unfinished for a moment.
        self.watch(op_ids, engine);
    }

    /// Whether a group has a started operation that other ranks may be counting on.
    pub(super) fn has_outstanding(&self, group: GroupKey, engine: &Engine) -> bool {
        let outstanding = |op_id| !engine.has_ended(op_id) && !engine.is_unmatched(group, op_id);
        let is_outstanding = |&index: &usize| match &self.in_flight[index] {
            Some((key, op_ids, _)) => *key == group && op_ids.iter().any(outstanding),
            None => false,
        };
        let start = self.last_outstanding.get();
        let found = (start..self.in_flight.len()).chain(0..start).find(is_outstanding);
        found.inspect(|&index| self.last_outstanding.set(index)).is_some()
    }

    /// Handles the parts that have ended: resumes second parts, and defers wakers and the freeing of memory.
    /// Returns the traces of the operations whose parts have all ended.
    pub(super) fn process_ended(&mut self, engine: &mut Engine) -> Vec<EndedTrace> {
        let mut traces = Vec::new();
        while let Some(first) = engine.next_report() {
            let entry = &mut self.in_flight[first.index()];
            let Some((_, op_ids, tracked)) =
                entry.take_if(|(_, op_ids, _)| op_ids.have_ended(engine))
            else {
                let resumable = entry.as_mut().filter(|_| engine.has_ended(first));
                let resume = resumable.and_then(|(.., tracked)| tracked.resume.take());
                resume.into_iter().for_each(|resume| resume(engine));
                continue;
            };
            self.unattended -= usize::from(!tracked.attended);
            self.callbacks.extend(tracked.waker.map(wake));
            if let Some((trace, numbered)) = tracked.trace {
                let outcomes = || op_ids.iter().filter_map(|op_id| engine.peek(op_id));
                let error = outcomes().find_map(|outcome| outcome.result.as_ref().err());
                let number = outcomes().last().map(|outcome| outcome.number).filter(|_| numbered);
                traces.push((trace, number, error.map(|fault| fault.cause().into())));
            }
            if let Some(free) = tracked.free {
                op_ids.iter().for_each(|op_id| drop(engine.discard(op_id)));
                self.callbacks.push(free);
            }
        }
        traces
    }

    /// For an engine that has been halted: defers waking all futures and freeing all abandoned memory.
    pub(super) fn halt(&mut self) {
        for (.., tracked) in self.in_flight.iter_mut().flatten() {
            self.callbacks
                .extend(tracked.waker.take().map(wake).into_iter().chain(tracked.free.take()));
        }
    }

    fn watch(&mut self, op_ids: OperationIds, engine: &mut Engine) {
        op_ids.iter().for_each(|op_id| engine.watch(op_id, op_ids.0));
        self.changed = true;
    }
}

fn wake(waker: Waker) -> Callback {
    Box::new(|| waker.wake())
}
