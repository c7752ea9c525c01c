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

use super::context::Context;

/// An operation that succeeds sooner after a failure may be another thread's, or part of cleaning up.
const RECOVERED_AFTER: Duration = Duration::from_secs(10);
const RECOVERED_AFTER_SUCCESSES: u32 = 64;
/// How many past failures, and how many groups that were closed after one, are remembered.
const REMEMBERED: usize = 64;

#[derive(Default)]
pub struct ExitCause {
    /// The failure, and from when a success shows that the program has recovered.
    current: Option<(Fault, Instant)>,
    /// How many operations have succeeded since.
    successes: u32,
    /// The first lines of failures that it has recovered from. Its old groups go on returning those.
    past: VecDeque<String>,
    closed_groups: VecDeque<(GroupId, Fault)>,
}

impl ExitCause {
    pub fn get(&self) -> Option<&Fault> {
        self.current.as_ref().map(|(fault, _)| fault)
    }

    pub fn note_new_group(&mut self, now: Instant) {
        self.current.iter_mut().for_each(|(_, from)| *from = now);
    }

    pub fn note_closing(&mut self, group: GroupId) {
        if let Some(fault) = self.get().cloned() {
            remember(&mut self.closed_groups, (group, fault));
        }
    }

    /// The failure that was current when a group was closed.
    pub fn of_closing(&self, group: GroupId) -> Option<&Fault> {
        self.closed_groups.iter().find(|(id, _)| *id == group).map(|(_, fault)| fault)
    }

    /// Notes a result that the program is being given.
    #[inline]
    pub fn note_result(&mut self, result: &Result<(), Fault>, cx: &mut Context) {
        match (result, &self.current) {
            (Ok(()), Some((_, from))) => {
                if self.successes == 0 {
                    cx.request(Request::Cause(None));
                }
                self.successes += 1;
                if *from <= cx.now || self.successes == RECOVERED_AFTER_SUCCESSES {
                    self.recover(None, cx);
                }
            }
            (Err(fault), None) if !self.past.iter().any(|past| past == fault.cause()) => {
                use FaultKind::{Argument, Closed, Excluded};
                if !matches!(fault.kind, Argument | Closed | Excluded) {
                    self.set(fault.clone(), cx);
                }
            }
            _ => {}
        }
    }

    #[cold]
    pub fn set(&mut self, fault: Fault, cx: &mut Context) {
        self.current = Some((fault.clone(), cx.now + RECOVERED_AFTER));
        self.successes = 0;
        cx.request(Request::Cause(Some(fault)));
    }

    /// Notes that the program is going on after the current failure, and after `other` too.
    #[cold]
    pub fn recover(&mut self, other: Option<&Fault>, cx: &mut Context) {
        let current = self.current.take().map(|(fault, _)| fault);
        if current.is_some() {
            cx.request(Request::Cause(None));
        }
        for fault in current.iter().chain(other) {
            remember(&mut self.past, fault.cause().into());
        }
    }
}

fn remember<T>(latest: &mut VecDeque<T>, item: T) {
    if latest.len() == REMEMBERED {
        latest.pop_front();
    }
    latest.push_back(item);
}
