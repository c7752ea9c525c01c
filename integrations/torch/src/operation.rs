//! An operation in progress, which any number of Python threads may wait for.

use std::time::Duration;

use parking_lot::RwLock;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use ringway::Error;

use crate::completions::Completions;
use crate::started::{AnyPending, Output, Started};
use crate::{SIGNAL_INTERVAL, duration};

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Operation {
    /// It is read with `read_recursive`, which does not wait behind a queued writer. A reader that waited
    /// there could be holding the GIL that an earlier reader needs.
    state: RwLock<State>,
    /// A Python function that makes an exception from an error's kind, rank, text and culprit.
    explain: Py<PyAny>,
}

enum State {
    InFlight(Started),
    Ended(Result<Output, Error>),
}

#[pymethods]
impl Operation {
    pub(crate) fn wait(&self, py: Python<'_>) -> PyResult<bool> {
        loop {
            if let State::Ended(outcome) = &*self.state.read_recursive() {
                return Ok(outcome.is_ok());
            }
            let ended = py.detach(|| {
                self.in_flight(AnyPending::start_deadline);
                self.complete(SIGNAL_INTERVAL)
            });
            if !ended {
                py.check_signals()?;
            }
        }
    }

    pub(crate) fn wait_for(&self, py: Python<'_>, seconds: f64) -> bool {
        py.detach(|| self.complete(duration(Some(seconds)).unwrap_or(Duration::MAX)))
    }

    fn is_finished(&self) -> bool {
        self.in_flight(AnyPending::is_finished).unwrap_or(true)
    }

    fn notify(&self, completions: &Completions, token: usize) {
        let waker = completions.waker(token);
        if self.in_flight(|pending| pending.poll_finished(&waker)).unwrap_or(true) {
            waker.wake();
        }
    }

    pub(crate) fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.wait(py)?;
        match &*self.state.read_recursive() {
            State::Ended(Err(error)) => Err(exception(self.explain.bind(py), error)),
            State::Ended(Ok(Output::Sender(rank))) => {
                Ok(rank.into_pyobject(py)?.into_any().unbind())
            }
            State::Ended(Ok(Output::Parts(parts))) => {
                let parts: Vec<_> = parts.iter().map(|part| PyByteArray::new(py, part)).collect();
                Ok(parts.into_pyobject(py)?.unbind())
            }
            State::Ended(Ok(Output::Nothing)) | State::InFlight(_) => Ok(py.None()),
        }
    }
}

impl Operation {
    pub(crate) fn new(started: Started, explain: Py<PyAny>) -> Self {
        Self { state: RwLock::new(State::InFlight(started)), explain }
    }

    /// Calls `act` on the operation, or returns `None` if its result has been taken.
    fn in_flight<T>(&self, act: impl FnOnce(&(dyn AnyPending + 'static)) -> T) -> Option<T> {
        match &*self.state.read_recursive() {
            State::InFlight(started) => Some(act(&*started.pending)),
            State::Ended(_) => None,
        }
    }

    /// Waits up to `limit` for the operation, stores its result if it has ended, and returns whether it has.
    fn complete(&self, limit: Duration) -> bool {
        match self.in_flight(|pending| pending.wait_for(limit)) {
            Some(true) => {}
            ended => return ended.is_none(),
        }
        let mut state = self.state.write();
        *state = match std::mem::replace(&mut *state, State::Ended(Ok(Output::Nothing))) {
            State::InFlight(started) => State::Ended(started.pending.finish()),
            ended => ended,
        };
        true
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let state = std::mem::replace(self.state.get_mut(), State::Ended(Ok(Output::Nothing)));
        if let State::InFlight(started) = state {
            started.detach();
        }
    }
}

pub(crate) fn exception(explain: &Bound<'_, PyAny>, error: &Error) -> PyErr {
    let culprit = error.culprit().map(|member| (member.host(), member.pid()));
    let made =
        explain.call1((format!("{:?}", error.kind()), error.rank(), error.to_string(), culprit));
    made.map_or_else(|failure| failure, PyErr::from_value)
}
