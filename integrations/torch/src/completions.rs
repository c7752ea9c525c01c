//! A queue of the operations that have ended, so that one thread can wait for any number of them.

use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

#[pyclass(frozen, module = "ringway._native")]
#[derive(Default)]
pub(crate) struct Completions(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    tokens: Vec<usize>,
    closed: bool,
}

struct Notifier(Arc<Shared>, usize);

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn take(&self, py: Python<'_>) -> Vec<usize> {
        py.detach(|| {
            let mut state = self.0.state.lock();
            self.0.changed.wait_while(&mut state, |state| state.tokens.is_empty() && !state.closed);
            std::mem::take(&mut state.tokens)
        })
    }

    fn close(&self) {
        self.0.state.lock().closed = true;
        self.0.changed.notify_all();
    }
}

impl Completions {
    /// A waker that adds `token` to the queue.
    pub(crate) fn waker(&self, token: usize) -> Waker {
        Arc::new(Notifier(Arc::clone(&self.0), token)).into()
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        let Self(shared, token) = &*self;
        shared.state.lock().tokens.push(*token);
        shared.changed.notify_one();
    }
}
