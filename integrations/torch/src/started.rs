//! A [`Pending`] of any type.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use ringway::{Error, Pending};

/// The methods are those of [`Pending`].
pub(crate) trait AnyPending: Send + Sync {
    fn is_finished(&self) -> bool;
    /// Whether it has ended. If not, `waker` is woken when it has, instead of any earlier one.
    fn poll_finished(&self, waker: &Waker) -> bool;
    fn start_deadline(&self);
    fn wait_for(&self, limit: Duration) -> bool;
    fn finish(self: Box<Self>) -> Result<Output, Error>;
    fn detach(self: Box<Self>);
}

/// What an operation gives, beyond what it writes into tensors.
pub(crate) enum Output {
    Nothing,
    Sender(usize),
    Parts(Vec<Vec<u8>>),
}

struct Typed<O>(Pending<O>, fn(O) -> Output);

/// An operation that has been started.
pub(crate) struct Started {
    /// Dropped before the storages, since it may have to wait for a copy on the GPU.
    pub(crate) pending: Box<dyn AnyPending>,
    /// The storages of an operation on a device, whose raw buffers cannot own them.
    pub(crate) storages: Option<Py<PyAny>>,
}

/// A waker that owns its operation, and frees it when it has ended.
struct Detached(Mutex<Option<Started>>);

/// Erases the type of an operation whose only result is what it writes into tensors.
pub(crate) fn erase<O: 'static>(pending: Pending<O>) -> Started {
    Started::new(pending, |_| Output::Nothing)
}

impl Started {
    /// `output` makes the operation's result from what `pending` ends with.
    pub(crate) fn new<O: 'static>(pending: Pending<O>, output: fn(O) -> Output) -> Self {
        Self { pending: Box::new(Typed(pending, output)), storages: None }
    }

    /// Lets the operation go on with no handle. Its storages are kept until it has ended.
    pub(crate) fn detach(self) {
        if self.storages.is_none() {
            return self.pending.detach();
        }
        let detached = Arc::new(Detached(Mutex::new(None)));
        let waker = Waker::from(Arc::clone(&detached));
        // The lock makes an immediate wake wait until the operation has been stored, and so can be freed.
        if detached.0.lock().insert(self).pending.poll_finished(&waker) {
            waker.wake();
        }
    }
}

impl<O> AnyPending for Typed<O> {
    fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    fn poll_finished(&self, waker: &Waker) -> bool {
        self.0.poll_finished(&mut Context::from_waker(waker)).is_ready()
    }

    fn start_deadline(&self) {
        self.0.start_deadline();
    }

    fn wait_for(&self, limit: Duration) -> bool {
        self.0.wait_for(limit)
    }

    fn finish(self: Box<Self>) -> Result<Output, Error> {
        self.0.wait().map(self.1)
    }

    fn detach(self: Box<Self>) {
        self.0.detach();
    }
}

impl Wake for Detached {
    fn wake(self: Arc<Self>) {
        let ended = self.0.lock().take();
        if let Some(ended) = ended {
            ended.pending.detach();
        }
    }
}
