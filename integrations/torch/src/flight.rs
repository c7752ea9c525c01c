//! A [`Pending`] of any type.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use ringway::{Error, Pending};

/// The methods are those of [`Pending`].
pub(crate) trait Flight: Send + Sync {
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

/// An operation on a device, with the storages that its buffers cannot own.
struct OnDevice {
    /// It is dropped first, since it may have a copy on the GPU to wait for.
    flight: Box<dyn Flight>,
    _storages: Py<PyAny>,
}

/// A waker that owns its operation, and frees it when it has ended.
struct Detached(Mutex<Option<Box<OnDevice>>>);

pub(crate) fn flight<O: 'static>(pending: Pending<O>) -> Box<dyn Flight> {
    Box::new(Typed(pending, |_| Output::Nothing))
}

pub(crate) fn heard<B: 'static>(pending: Pending<(B, usize)>) -> Box<dyn Flight> {
    Box::new(Typed(pending, |(_, sender)| Output::Sender(sender)))
}

pub(crate) fn gathered(pending: Pending<Vec<Vec<u8>>>) -> Box<dyn Flight> {
    Box::new(Typed(pending, Output::Parts))
}

/// Keeps `storages` until the operation has ended, even if it is detached.
pub(crate) fn on_device(flight: Box<dyn Flight>, storages: Py<PyAny>) -> Box<dyn Flight> {
    Box::new(OnDevice { flight, _storages: storages })
}

impl<O> Flight for Typed<O> {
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

impl Flight for OnDevice {
    fn is_finished(&self) -> bool {
        self.flight.is_finished()
    }

    fn poll_finished(&self, waker: &Waker) -> bool {
        self.flight.poll_finished(waker)
    }

    fn start_deadline(&self) {
        self.flight.start_deadline();
    }

    fn wait_for(&self, limit: Duration) -> bool {
        self.flight.wait_for(limit)
    }

    fn finish(self: Box<Self>) -> Result<Output, Error> {
        self.flight.finish()
    }

    fn detach(self: Box<Self>) {
        let detached = Arc::new(Detached(Mutex::new(None)));
        let waker = Waker::from(Arc::clone(&detached));
        // The lock makes a wake that comes at once wait until the operation is there to be freed.
        if detached.0.lock().insert(self).poll_finished(&waker) {
            waker.wake();
        }
    }
}

impl Wake for Detached {
    fn wake(self: Arc<Self>) {
        let ended = self.0.lock().take();
        if let Some(ended) = ended {
            ended.flight.detach();
        }
    }
}
