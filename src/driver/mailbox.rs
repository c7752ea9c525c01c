//! How other threads reach the engine without taking its lock.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Wake;

use parking_lot::Mutex;
use ringway_transport::control::Event;
use ringway_transport::sys::Waker;
use ringway_transport::{Fault, sys};

/// The control plane's events, and a bell for whoever drives the engine.
pub(crate) struct Mailbox {
    events: Mutex<VecDeque<Event>>,
    /// Lets a spinning driver look without a system call.
    rung: AtomicBool,
    bell: Waker,
}

impl Mailbox {
    pub(crate) fn new() -> Result<Arc<Self>, Fault> {
        let bell = Waker::new().map_err(|error| sys::refused("make an eventfd", &error))?;
        Ok(Arc::new(Self { events: Mutex::default(), rung: AtomicBool::new(false), bell }))
    }

    pub(crate) fn post(&self, event: Event) {
        self.events.lock().push_back(event);
        self.ring();
    }

    /// Makes the driver look up, even from its sleep.
    pub(super) fn ring(&self) {
        self.rung.store(true, SeqCst);
        self.bell.wake();
    }

    /// Whether it has been rung since the last time. The caller then takes the events.
    pub(super) fn answer(&self) -> bool {
        self.rung.load(SeqCst) && self.rung.swap(false, SeqCst)
    }

    /// Called by a sleeper whom the bell woke, before it answers.
    pub(super) fn hush(&self) {
        self.bell.clear();
    }

    pub(super) fn take(&self) -> Option<Event> {
        self.events.lock().pop_front()
    }

    pub(super) fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
