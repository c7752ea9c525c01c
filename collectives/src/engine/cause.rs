//! The failure that a rank would be leaving because of, if it left now.
//!
//! A program mostly answers an error by ending. The ranks that then miss this one must hear of that
//! error, and not that an innocent rank has left or died. So the first failure that the program is told
//! of goes to the control neighbours at once, and with every goodbye. It stands until the program shows
//! that it is going on: by shrinking or making a group, or by still completing operations much later.

use std::time::{Duration, Instant};

use ringway_transport::control::Request;
use ringway_transport::{Fault, FaultKind};

use super::Shared;

/// An operation that succeeds sooner after a failure may be another thread's, or part of cleaning up.
const GOING_ON_AFTER: Duration = Duration::from_secs(10);

/// The failure, and when the program was told of it.
#[derive(Default)]
pub(super) struct Cause(Option<(Fault, Instant)>);

impl Cause {
    pub(super) fn get(&self) -> Option<&Fault> {
        self.0.as_ref().map(|(fault, _)| fault)
    }
}

impl<M> Shared<M> {
    /// Notes a result that the program is being given.
    #[inline]
    pub(super) fn note_result(&mut self, result: &Result<(), Fault>) {
        match (result, &self.cause.0) {
            (Ok(()), Some((_, since))) if *since + GOING_ON_AFTER <= self.now => {
                self.set_cause(None)
            }
            (Err(fault), None)
                if !matches!(fault.kind, FaultKind::Argument | FaultKind::Closed) =>
            {
                self.set_cause(Some(fault.clone()));
            }
            _ => {}
        }
    }

    #[cold]
    pub(super) fn set_cause(&mut self, cause: Option<Fault>) {
        if self.cause.get() != cause.as_ref() {
            self.cause.0 = cause.clone().map(|fault| (fault, self.now));
            self.links.requests.push_back(Request::Cause(cause));
        }
    }
}
