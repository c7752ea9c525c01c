//! The engine lock, and the hand-over of the engine between callers and the progress thread.
//!
//! The protocol is in this file, [`guard`] and [`progress`]. It reaches the engine only through
//! [`Driven`] and the operating system only through [`Primitives`], so the tests run it under loom.
//!
//! Invariants:
//!
//! - The engine is touched only under the lock.
//! - At most one thread drives, that is, moves bytes and sleeps on the connections. A caller that has to wait
//!   drives unless another caller does. Any caller preempts the progress thread.
//! - A driver holds the lock except while it sleeps or lets other threads in.
//! - A thread that changes the engine while the driver sleeps wakes the driver.
//! - Waiting callers are woken whenever an operation ends or a caller stops driving.
//! - An operation is *unattended* if no caller means to drive it. A caller that leaves one behind, while no
//!   other caller is driving, requests the progress thread.
//! - Deferred callbacks run outside the lock, and never on a caller that is driving. They are the
//!   user's code, which may block or make calls of its own.
//! - After a panic under the lock, [`Driven::on_panic`] runs once, every waiter returns an error, and
//!   the engine is never touched again.

mod driven;
mod engine;
mod guard;
mod poller;
mod primitives;
mod progress;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use driven::Driven;
use engine::EngineState;
pub(super) use guard::Guard;
use primitives::Parker;
pub(super) use primitives::{EventFd, Flag, Primitives, System};
use ringway_base::os::fork::Epoch;
use ringway_base::{Fault, FaultKind};

use super::{Mailbox, Spin};

/// An engine, and what the threads that share it need in order to take over from each other.
pub(super) struct EngineLock<D: Driven<P> = EngineState, P: Primitives = System> {
    state: P::Mutex<State<D>>,
    /// Wakes the callers that wait for their operation to end, or for the driver to leave.
    changed: P::Condvar,
    mailbox: Arc<Mailbox<D::Event, P>>,
    /// Ends the progress thread's sleep on the connections.
    interrupt: P::EventFd,
    /// Wakes the progress thread when it is parked, whether for an idle interval or suspended.
    parker: P::Parker,
    /// Counts the times that callers have entered and left. It is written only under the lock.
    activity: P::Counter,
    /// Asks the progress thread to drive now, without first waiting for an idle interval.
    requested: P::Flag,
    stopped: P::Flag,
    epoch: Epoch,
    spin: Spin,
}

struct State<D> {
    driven: D,
    caller_drives: bool,
    /// Whether the progress thread is suspended, so that the driving caller must unpark it on stopping.
    suspended: bool,
    /// The driver, if it sleeps on the connections and nobody has woken it yet.
    asleep: Option<Sleeper>,
    panicked: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sleeper {
    Caller,
    ProgressThread,
}

impl<D: Driven<P>, P: Primitives> EngineLock<D, P> {
    fn from_parts(
        driven: D,
        mailbox: Arc<Mailbox<D::Event, P>>,
        interrupt: P::EventFd,
        spin: Spin,
    ) -> Self {
        let state =
            State { driven, caller_drives: false, suspended: false, asleep: None, panicked: false };
        Self {
            state: P::mutex(state),
            changed: Default::default(),
            mailbox,
            interrupt,
            parker: Default::default(),
            activity: Default::default(),
            requested: Default::default(),
            stopped: Default::default(),
            epoch: Epoch::now(),
            spin,
        }
    }

    /// Takes the lock for a caller, handles the latest events, and runs `act`. If `act` gets an error from a
    /// wait, it must not touch the engine again.
    pub(super) fn with<T>(
        &self,
        act: impl FnOnce(&mut Guard<'_, D, P>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.check_process()?;
        self.with_locked(P::lock(&self.state), act)
    }

    /// As [`with`](Self::with), but first lets `short_cut` try to do the work on `job`. It is told whether a
    /// driver is asleep. Returns `None` if it has succeeded. It must then have given the driver nothing to do, since no
    /// thread is woken or preempted.
    #[inline]
    fn with_short_cut<J, T>(
        &self,
        mut job: J,
        short_cut: impl FnOnce(&mut D, bool, &mut J) -> bool,
        act: impl FnOnce(&mut Guard<'_, D, P>, J) -> Result<T, Fault>,
    ) -> Option<Result<T, Fault>> {
        if let Err(fault) = self.check_process() {
            return Some(Err(fault));
        }
        let mut state = P::lock(&self.state);
        if !state.panicked && !self.mailbox.is_notified() {
            let is_asleep = state.asleep.is_some();
            match catch_unwind(AssertUnwindSafe(|| {
                short_cut(&mut state.driven, is_asleep, &mut job)
            })) {
                Ok(true) => return None,
                Ok(false) => {}
                Err(panic) => {
                    return Some(self.with_locked(state, |_| std::panic::resume_unwind(panic)));
                }
            }
        }
        Some(self.with_locked(state, |guard| act(guard, job)))
    }

    fn with_locked<'a, T>(
        &'a self,
        state: P::MutexGuard<'a, State<D>>,
        act: impl FnOnce(&mut Guard<'a, D, P>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.catching_panics(state, |guard| {
            guard.preempt_progress_thread();
            guard.handle_events();
            let outcome = act(guard);
            if guard.state.panicked {
                return outcome;
            }
            guard.publish();
            guard.count_activity();
            if !guard.state.caller_drives && guard.state.driven.has_unattended() {
                self.requested.store(true, Relaxed);
                self.parker.unpark();
            }
            outcome
        })
    }

    /// Runs `look` under the lock without preempting the progress thread, so `look` must not give the driver
    /// anything to do. Returns `None` if the engine will never run again.
    fn peek<T>(&self, look: impl FnOnce(&mut D) -> T) -> Option<T> {
        self.check_process().ok()?;
        let mut state = P::lock(&self.state);
        (!state.panicked).then(|| look(&mut state.driven))
    }

    #[inline]
    pub(super) fn check_process(&self) -> Result<(), Fault> {
        if self.epoch.is_current() {
            return Ok(());
        }
        Err(Fault::new(
            FaultKind::Closed,
            "the group belongs to the process that this one was forked from",
        ))
    }

    /// Runs `act` unless there has been a panic, and then the callbacks that have been deferred.
    fn catching_panics<'a, T>(
        &'a self,
        state: P::MutexGuard<'a, State<D>>,
        act: impl FnOnce(&mut Guard<'a, D, P>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut guard = Guard { lock: self, state, now: P::now() };
        guard.check_panic()?;
        let outcome = catch_unwind(AssertUnwindSafe(|| act(&mut guard))).unwrap_or_else(|_| {
            self.poison(&mut guard.state);
            Err(panic_fault())
        });
        if guard.state.driven.has_callbacks() {
            guard.run_callbacks();
        }
        outcome
    }

    /// Stops the engine for good after a panic, and releases every thread that waits for it.
    #[cold]
    fn poison(&self, state: &mut State<D>) {
        if std::mem::replace(&mut state.panicked, true) {
            return;
        }
        // The hook works on a broken engine. If it panics too, the waiters must still be released.
        let _ = catch_unwind(AssertUnwindSafe(|| state.driven.on_panic()));
        P::notify_all(&self.changed);
        self.mailbox.notify();
    }
}

fn panic_fault() -> Fault {
    Fault::new(FaultKind::System, "ringway has stopped after a panic of its own; please report it")
}
