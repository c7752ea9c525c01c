//! An operation in progress, which any number of Python threads may wait for.
//!
//! Invariant: the tensors that an operation uses are not released before it has ended.

use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use ringway::{Error, Pending};

use crate::{SIGNAL_INTERVAL, duration};

/// Operations whose handles were dropped early, with their tensors. There are no more of them than the
/// groups allow in progress.
static ORPHANS: Mutex<Vec<Orphan>> = Mutex::new(Vec::new());

type Orphan = (Box<dyn Flight>, Py<PyAny>);

/// A [`Pending`] of any type.
pub(crate) trait Flight: Send + Sync {
    fn is_finished(&self) -> bool;
    fn wait_for(&self, limit: Duration) -> bool;
    fn finish(self: Box<Self>) -> Result<Output, Error>;
}

/// What an operation gives, beyond what it writes into tensors.
pub(crate) enum Output {
    Nothing,
    Sender(usize),
    Parts(Vec<Vec<u8>>),
}

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Operation {
    /// Readers pass a queued writer: one of them may hold the interpreter, which another is waiting for.
    state: RwLock<State>,
    keep: Option<Py<PyAny>>,
    /// Makes an exception of a kind, a rank and a text.
    explain: Py<PyAny>,
}

enum State {
    Flying(Box<dyn Flight>),
    Ended(Result<Output, Error>),
}

struct Typed<O>(Pending<O>, fn(O) -> Output);

pub(crate) fn flight<O: 'static>(pending: Pending<O>) -> Box<dyn Flight> {
    Box::new(Typed(pending, |_| Output::Nothing))
}

pub(crate) fn heard<B: 'static>(pending: Pending<(B, usize)>) -> Box<dyn Flight> {
    Box::new(Typed(pending, |(_, sender)| Output::Sender(sender)))
}

pub(crate) fn gathered(pending: Pending<Vec<Vec<u8>>>) -> Box<dyn Flight> {
    Box::new(Typed(pending, Output::Parts))
}

impl<O> Flight for Typed<O> {
    fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    fn wait_for(&self, limit: Duration) -> bool {
        self.0.wait_for(limit)
    }

    fn finish(self: Box<Self>) -> Result<Output, Error> {
        self.0.wait().map(self.1)
    }
}

#[pymethods]
impl Operation {
    #[pyo3(signature = (seconds=None))]
    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<bool> {
        let deadline = duration(seconds).and_then(|limit| Instant::now().checked_add(limit));
        loop {
            let left =
                deadline.map_or(Duration::MAX, |by| by.saturating_duration_since(Instant::now()));
            if py.detach(|| self.settle(left.min(SIGNAL_INTERVAL))) {
                return Ok(true);
            }
            py.check_signals()?;
            if left <= SIGNAL_INTERVAL {
                return Ok(false);
            }
        }
    }

    fn is_finished(&self) -> bool {
        match &*self.state.read_recursive() {
            State::Flying(flight) => flight.is_finished(),
            State::Ended(_) => true,
        }
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        while !matches!(*self.state.read_recursive(), State::Ended(_)) {
            self.wait(py, None)?;
        }
        match &*self.state.read_recursive() {
            State::Ended(Err(error)) => Err(exception(self.explain.bind(py), error)),
            State::Ended(Ok(Output::Sender(rank))) => {
                Ok(rank.into_pyobject(py)?.into_any().unbind())
            }
            State::Ended(Ok(Output::Parts(parts))) => {
                let parts: Vec<_> = parts.iter().map(|part| PyByteArray::new(py, part)).collect();
                Ok(parts.into_pyobject(py)?.unbind())
            }
            State::Ended(Ok(Output::Nothing)) | State::Flying(_) => Ok(py.None()),
        }
    }
}

impl Operation {
    pub(crate) fn new(
        flight: Box<dyn Flight>,
        keep: Option<Py<PyAny>>,
        explain: Py<PyAny>,
    ) -> Self {
        Self { state: RwLock::new(State::Flying(flight)), keep, explain }
    }

    /// Whether it has ended, after waiting up to `limit`.
    fn settle(&self, limit: Duration) -> bool {
        match &*self.state.read_recursive() {
            State::Ended(_) => return true,
            State::Flying(flight) if !flight.wait_for(limit) => return false,
            State::Flying(_) => {}
        }
        let mut state = self.state.write();
        *state = match std::mem::replace(&mut *state, State::Ended(Ok(Output::Nothing))) {
            State::Flying(flight) => State::Ended(flight.finish()),
            ended => ended,
        };
        true
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let state = std::mem::replace(self.state.get_mut(), State::Ended(Ok(Output::Nothing)));
        if let (State::Flying(flight), Some(keep)) = (state, self.keep.take()) {
            match flight.is_finished() {
                true => bury((flight, keep)),
                false => ORPHANS.lock().push((flight, keep)),
            }
        }
    }
}

/// Releases the tensors of the orphans that have ended.
pub(crate) fn sweep(_attached: Python<'_>) {
    // Freeing a tensor can run any Python code, so the lock is let go first.
    let ended: Vec<_> = ORPHANS.lock().extract_if(.., |(flight, _)| flight.is_finished()).collect();
    ended.into_iter().for_each(bury);
}

/// The flight goes first, since it may have a copy on a GPU to wait for.
fn bury((flight, keep): Orphan) {
    drop(flight);
    drop(keep);
}

pub(crate) fn exception(explain: &Bound<'_, PyAny>, error: &Error) -> PyErr {
    let made = explain.call1((format!("{:?}", error.kind()), error.rank(), error.to_string()));
    made.map_or_else(|failure| failure, PyErr::from_value)
}
