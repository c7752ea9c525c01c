//! How other threads reach the engine without taking its lock.
//!
//! A sender queues its event, sets the flag and then signals the eventfd. The driver clears the eventfd, clears
//! the flag and then empties the queue. So an event that the driver misses leaves the eventfd readable, and the
//! driver's next sleep ends at once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Wake;

use ringway_base::{Fault, os};
use ringway_control::plane::Event;
use ringway_transport::sys::Waker;

use super::handover::{EventFd, Flag, Primitives, System};

/// The control plane's events, and an eventfd that wakes the thread that drives the engine.
pub(crate) struct Mailbox<E = Event, P: Primitives = System> {
    events: P::Mutex<VecDeque<E>>,
    /// Lets a spinning driver check for events without a system call.
    notified: P::Flag,
    eventfd: P::EventFd,
}

impl Mailbox {
    pub(crate) fn new() -> Result<Arc<Self>, Fault> {
        let eventfd = Waker::new().map_err(|error| os::refused("make an eventfd", &error))?;
        Ok(Self::with_eventfd(eventfd))
    }
}

impl<E, P: Primitives> Mailbox<E, P> {
    pub(super) fn with_eventfd(eventfd: P::EventFd) -> Arc<Self> {
        Arc::new(Self { events: P::mutex(VecDeque::new()), notified: Default::default(), eventfd })
    }

    pub(crate) fn post(&self, event: E) {
        P::lock(&self.events).push_back(event);
        self.notify();
    }

    /// Makes the driver read the mailbox, even if it is asleep.
    pub(super) fn notify(&self) {
        self.notified.store(true, SeqCst);
        self.eventfd.wake();
    }

    /// Whether there may be events.
    #[inline]
    pub(super) fn is_notified(&self) -> bool {
        self.notified.load(SeqCst)
    }

    /// The events, if the mailbox has been notified since the last call. The caller must take them all.
    #[inline]
    pub(super) fn take_if_notified(&self) -> Option<impl Iterator<Item = E>> {
        let notified = self.notified.load(SeqCst) && self.notified.swap(false, SeqCst);
        notified.then(|| std::iter::from_fn(|| P::lock(&self.events).pop_front()))
    }

    /// The eventfd that a driver sleeps on. A driver that clears it must then call
    /// [`take_if_notified`](Self::take_if_notified).
    pub(super) fn eventfd(&self) -> &P::EventFd {
        &self.eventfd
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}
