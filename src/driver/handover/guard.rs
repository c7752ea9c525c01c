//! What a thread does while it holds the engine lock: waiting, driving, sleeping and waking others.
//!
//! Invariants:
//!
//! - A thread that has released the lock and taken it again checks for a panic before it touches the engine.
//! - A thread publishes its changes before it waits, sleeps or leaves.
//! - The mailbox's eventfd is cleared only by a thread that has slept on it, and never while another thread may
//!   be asleep on it. The thread that clears it reads the mailbox before it releases the lock.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ringway_base::Fault;

use super::primitives::{Counter, EventFd, Parker, Primitives, System};
use super::{Driven, EngineLock, EngineState, Sleeper, State, panic_fault};

/// One thread's hold on the engine lock. Waiting releases the lock for a time.
pub(in crate::driver) struct Guard<'a, D: Driven<P> = EngineState, P: Primitives = System> {
    pub(super) lock: &'a EngineLock<D, P>,
    pub(super) state: P::MutexGuard<'a, State<D>>,
    pub(super) now: Instant,
}

impl<D: Driven<P>, P: Primitives> Guard<'_, D, P> {
    pub(in crate::driver) fn now(&self) -> Instant {
        self.now
    }

    /// Returns when `done` holds or `deadline` has passed, driving the engine if no other caller is.
    pub(super) fn wait_until(
        &mut self,
        done: impl Fn(&D) -> bool,
        deadline: Option<Instant>,
    ) -> Result<(), Fault> {
        let over =
            |guard: &Self| done(&guard.state.driven) || deadline.is_some_and(|by| guard.now >= by);
        self.check_panic()?;
        self.publish();
        while !over(self) {
            if self.state.caller_drives {
                let timeout = deadline.map(|by| by.saturating_duration_since(self.now));
                P::wait(&self.lock.changed, &mut self.state, timeout);
            } else {
                self.drive(over, deadline)?;
                if over(self) {
                    break;
                }
                // A callback may make a blocking call, which needs a driver. So callbacks run only after this
                // thread has stopped driving.
                self.run_callbacks();
            }
            self.check_panic()?;
            self.now = P::now();
        }
        Ok(())
    }

    /// Drives the engine as a caller, until `over` holds or there are deferred callbacks.
    fn drive(
        &mut self,
        over: impl Fn(&Self) -> bool,
        deadline: Option<Instant>,
    ) -> Result<(), Fault> {
        self.preempt_progress_thread();
        self.state.caller_drives = true;
        let mut idle_since = None;
        loop {
            let moved = self.pump();
            if over(self) || self.state.driven.has_callbacks() {
                break;
            }
            if moved {
                idle_since = None;
                P::bump(&mut self.state);
            } else if self.now - *idle_since.get_or_insert(self.now) >= self.lock.spin.limit {
                self.sleep(Sleeper::Caller, deadline);
            } else if self.lock.spin.yields {
                P::unlocked(&mut self.state, P::yield_now);
            } else {
                P::bump(&mut self.state);
            }
            let before = self.now;
            self.refresh()?;
            if !moved {
                self.state.driven.count_idle(self.now - before);
            }
        }
        self.state.caller_drives = false;
        P::notify_all(&self.lock.changed);
        if std::mem::take(&mut self.state.suspended) {
            self.lock.parker.unpark();
        }
        Ok(())
    }

    /// Lets other threads have the lock, and meanwhile runs the deferred callbacks if there are any.
    pub(super) fn yield_lock(&mut self) {
        if self.state.driven.has_callbacks() {
            self.run_callbacks();
        } else {
            P::bump(&mut self.state);
        }
    }

    /// Runs the deferred callbacks outside the lock. A panic in one does not concern the engine.
    pub(super) fn run_callbacks(&mut self) {
        let callbacks = self.state.driven.take_callbacks();
        let run = |callback| drop(catch_unwind(AssertUnwindSafe(callback)));
        P::unlocked(&mut self.state, || callbacks.into_iter().for_each(run));
    }

    /// Makes the progress thread stop driving, and wakes it if it is asleep on the connections.
    pub(super) fn preempt_progress_thread(&mut self) {
        self.count_activity();
        if self.state.asleep.take_if(|sleeper| *sleeper == Sleeper::ProgressThread).is_some() {
            self.lock.interrupt.wake();
        }
    }

    /// Only the holder of the lock writes the count, so no atomic addition is needed.
    pub(super) fn count_activity(&self) {
        self.lock.activity.store(self.lock.activity.load(Relaxed) + 1, Relaxed);
    }

    pub(super) fn check_panic(&self) -> Result<(), Fault> {
        if self.state.panicked { Err(panic_fault()) } else { Ok(()) }
    }

    /// Checks for a panic, reads the clock and handles events. A driver does this on every pass of its loop.
    pub(super) fn refresh(&mut self) -> Result<(), Fault> {
        self.check_panic()?;
        self.now = P::now();
        self.handle_events();
        Ok(())
    }

    /// Reads and writes what it can without waiting. Returns whether bytes moved or callbacks are waiting.
    pub(super) fn pump(&mut self) -> bool {
        let moved = self.state.driven.pump(self.now);
        self.publish();
        moved || self.state.driven.has_callbacks()
    }

    /// Hands the engine the mailbox's events and the time.
    pub(super) fn handle_events(&mut self) {
        let driven = &mut self.state.driven;
        if let Some(events) = self.lock.mailbox.take_if_notified() {
            driven.handle(events, self.now);
        }
        if driven.next_tick().is_some_and(|due| due <= self.now) {
            driven.tick(self.now);
        }
    }

    /// Wakes the waiting callers if an operation has ended, and the driver if it is asleep.
    pub(super) fn publish(&mut self) {
        if self.state.driven.publish() {
            P::notify_all(&self.lock.changed);
        }
        if self.state.asleep.take().is_some() {
            self.lock.mailbox.notify();
        }
    }

    /// Sleeps in the kernel until there may be something to do. [`refresh`](Self::refresh) must follow.
    pub(super) fn sleep(&mut self, sleeper: Sleeper, deadline: Option<Instant>) {
        let mailbox = &self.lock.mailbox;
        let interrupt = (sleeper == Sleeper::ProgressThread).then_some(&self.lock.interrupt);
        let Some(mut set) = self.state.driven.arm(mailbox.eventfd(), interrupt) else { return };
        let wake = self.state.driven.next_tick().into_iter().chain(deadline).min();
        let timeout = wake.map(|wake| wake.saturating_duration_since(self.now));
        self.state.asleep = Some(sleeper);
        P::unlocked(&mut self.state, || D::poll(&mut set, timeout));
        self.state.asleep.take_if(|asleep| *asleep == sleeper);
        if !self.state.panicked && self.state.driven.disarm(set) {
            interrupt.into_iter().for_each(EventFd::clear);
            // Once a caller has taken over, the progress thread must leave the mailbox's eventfd for that
            // caller.
            if sleeper == Sleeper::Caller || !self.state.caller_drives {
                mailbox.eventfd().clear();
            }
        }
    }
}
