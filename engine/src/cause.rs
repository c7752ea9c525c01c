//! The failure that a rank would be leaving because of, if it left now.
//!
//! A program mostly answers an error by ending. The ranks that then miss this one must hear of that
//! error, and not that an innocent rank has left or died. So the first failure that the program is told
//! of goes with every goodbye, until the program has recovered: until it shrinks, completes an operation
//! after it has made a new group, or completes many operations or a much later one.
//!
//! A program may also exit with no goodbye, so the failure goes to the control neighbours at once. They
//! cannot tell such an exit from a kill, so it is taken back from them at the first sign of going on.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind};
use ringway_control::plane::Request;
use ringway_transport::link::GroupId;

use super::Shared;

/// An operation that succeeds sooner after a failure may be another thread's, or part of cleaning up.
const RECOVERED_AFTER: Duration = Duration::from_secs(10);
const RECOVERED_AFTER_SUCCESSES: u32 = 64;
/// How many past failures, and how many groups that were closed after one, are remembered.
const REMEMBERED: usize = 64;

#[derive(Default)]
pub(super) struct Cause {
    /// The failure, and from when a success shows that the program has recovered.
    standing: Option<(Fault, Instant)>,
    /// How many operations have succeeded since.
    successes: u32,
    /// The first lines of failures that it has recovered from. Its old groups go on returning those.
    past: VecDeque<String>,
    closed_groups: VecDeque<(GroupId, Fault)>,
}

impl Cause {
    pub(super) fn get(&self) -> Option<&Fault> {
        self.standing.as_ref().map(|(fault, _)| fault)
    }

    pub(super) fn note_new_group(&mut self, now: Instant) {
        self.standing.iter_mut().for_each(|(_, from)| *from = now);
    }

    pub(super) fn note_closing(&mut self, group: GroupId) {
        if let Some(fault) = self.get().cloned() {
            remember(&mut self.closed_groups, (group, fault));
        }
    }

    /// The failure that stood when a group was closed.
    pub(super) fn of_closing(&self, group: GroupId) -> Option<&Fault> {
        self.closed_groups.iter().find(|(id, _)| *id == group).map(|(_, fault)| fault)
    }
}

impl<M> Shared<M> {
    /// Notes a result that the program is being given.
    #[inline]
    pub(super) fn note_result(&mut self, result: &Result<(), Fault>) {
        match (result, &self.cause.standing) {
            (Ok(()), Some((_, from))) => {
                let first = self.cause.successes == 0;
                self.links.requests.extend(first.then_some(Request::Cause(None)));
                self.cause.successes += 1;
                if *from <= self.now || self.cause.successes == RECOVERED_AFTER_SUCCESSES {
                    self.recover(None);
                }
            }
            (Err(fault), None) => {
                let is_past = self.cause.past.iter().any(|past| past == fault.cause());
                if !is_past
                    && !matches!(
                        fault.kind,
                        FaultKind::Argument | FaultKind::Closed | FaultKind::Excluded
                    )
                {
                    self.set_cause(fault.clone());
                }
            }
            _ => {}
        }
    }

    #[cold]
    pub(super) fn set_cause(&mut self, fault: Fault) {
        self.cause.standing = Some((fault.clone(), self.now + RECOVERED_AFTER));
        self.cause.successes = 0;
        self.links.requests.push_back(Request::Cause(Some(fault)));
    }

    /// Notes that the program is going on after the failure that stands, and after `other` too.
    #[cold]
    pub(super) fn recover(&mut self, other: Option<&Fault>) {
        let standing = self.cause.standing.take().map(|(fault, _)| fault);
        self.links.requests.extend(standing.is_some().then_some(Request::Cause(None)));
        for fault in standing.iter().chain(other) {
            remember(&mut self.cause.past, fault.cause().into());
        }
    }
}

fn remember<T>(latest: &mut VecDeque<T>, item: T) {
    if latest.len() == REMEMBERED {
        latest.pop_front();
    }
    latest.push_back(item);
}
