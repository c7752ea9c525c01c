//! How other threads reach the engine without taking its lock.
//!
//! A sender queues its event, sets the flag and then wakes the bell. The driver clears the bell, clears
//! the flag and then empties the queue. So an event that the driver misses leaves the bell readable,
//! and the driver's next sleep ends at once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Wake;

use ringway_base::{Fault, os};
use ringway_control::plane::Event;
use ringway_transport::sys::Waker;

use super::handover::{EventFd, Flag, Primitives, System};

/// The control plane's events, and a bell for whoever drives the engine.
pub(crate) struct Mailbox<E = Event, P: Primitives = System> {
    events: P::Mutex<VecDeque<E>>,
    /// Lets a spinning driver look without a system call.
    rung: P::Flag,
    bell: P::EventFd,
}

impl Mailbox {
    pub(crate) fn new() -> Result<Arc<Self>, Fault> {
        let bell = Waker::new().map_err(|error| os::refused("make an eventfd", &error))?;
        Ok(Self::with_bell(bell))
    }
}

impl<E, P: Primitives> Mailbox<E, P> {
    pub(super) fn with_bell(bell: P::EventFd) -> Arc<Self> {
        Arc::new(Self { events: P::mutex(VecDeque::new()), rung: Default::default(), bell })
    }

    pub(crate) fn post(&self, event: E) {
        P::lock(&self.events).push_back(event);
        self.ring();
    }

    /// Makes the driver read the mailbox, even if it is asleep.
    pub(super) fn ring(&self) {
        self.rung.store(true, SeqCst);
        self.bell.wake();
    }

    /// The events, if the bell has been rung since the last call. The caller must take them all.
    #[inline]
    pub(super) fn take_if_rung(&self) -> Option<impl Iterator<Item = E>> {
        let rung = self.rung.load(SeqCst) && self.rung.swap(false, SeqCst);
        rung.then(|| std::iter::from_fn(|| P::lock(&self.events).pop_front()))
    }

    /// What a driver sleeps on. A driver that clears it must then call
    /// [`take_if_rung`](Self::take_if_rung).
    pub(super) fn bell(&self) -> &P::EventFd {
        &self.bell
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
