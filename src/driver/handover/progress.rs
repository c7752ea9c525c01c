//! The progress thread, which drives the engine while no caller does.
//!
//! Invariants:
//!
//! - The thread starts to drive only when no caller is driving. It stops as soon as a caller has entered or
//!   left, which it learns from the activity count.
//! - While it is not driving, the thread parks for one idle interval at a time, so that callers need not wake
//!   it. A request ends or skips the interval.
//! - The thread is *suspended*, that is, parked with no timeout, only while a caller is driving. That caller
//!   unparks it on stopping.
//! - [`EngineLock::stop`] ends the thread, whether it is parked, suspended or asleep on the connections.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringway_base::Fault;

use super::primitives::{Counter, EventFd, Flag, Parker, Primitives};
use super::{Driven, EngineLock, Guard, Sleeper};

/// How long callers must have stayed away before the progress thread takes over.
const IDLE_INTERVAL: Duration = Duration::from_millis(4);

impl<D: Driven<P>, P: Primitives> EngineLock<D, P> {
    /// The body of the progress thread.
    pub(in crate::driver) fn run_progress_thread(&self) {
        let mut intervals = 0;
        while !self.stopped.load(Relaxed) {
            let mut activity = self.activity.load(Relaxed);
            if !self.requested.load(Relaxed) {
                self.parker.park(Some(IDLE_INTERVAL));
            }
            let requested = self.requested.swap(false, Relaxed);
            let state =
                if requested { Some(P::lock(&self.state)) } else { P::try_lock(&self.state) };
            let Some(mut state) = state else { continue };
            let same_caller = state.caller_drives && self.activity.load(Relaxed) == activity;
            intervals = if same_caller { intervals + 1 } else { 0 };
            if intervals >= P::INTERVALS_BEFORE_SUSPEND {
                state.suspended = true;
                drop(state);
                // The timed park above may have used up the unpark that came with `stop`.
                if !self.stopped.load(Relaxed) {
                    self.parker.park(None);
                }
                continue;
            }
            if state.caller_drives {
                continue;
            }
            if requested {
                activity = self.activity.load(Relaxed);
            }
            if self.catching_panics(state, |guard| self.drive_alone(guard, activity)).is_err() {
                return;
            }
        }
    }

    /// Tells the progress thread to end.
    pub(in crate::driver) fn stop(&self) {
        // Under the lock, so that the thread either sees the flag or is asleep and gets the interrupt.
        let _state = P::lock(&self.state);
        self.stopped.store(true, Relaxed);
        self.interrupt.wake();
        self.parker.unpark();
    }

    /// Drives for as long as the count of callers' activity stays at `activity`.
    fn drive_alone(&self, guard: &mut Guard<'_, D, P>, activity: u64) -> Result<(), Fault> {
        // Pump at least once: callers whose operations end at once never read the connections.
        guard.handle_events();
        guard.pump();
        while self.activity.load(Relaxed) == activity && !self.stopped.load(Relaxed) {
            if guard.pump() {
                guard.yield_lock();
            } else {
                guard.sleep(Sleeper::ProgressThread, None);
            }
            guard.refresh()?;
        }
        // A caller may be asleep by now, and this thread may have consumed the wake-up of the caller's
        // connection.
        guard.publish();
        Ok(())
    }
}
