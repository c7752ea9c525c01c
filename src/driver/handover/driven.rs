//! What the hand-over protocol needs of the thing that it drives.

use std::time::{Duration, Instant};

use super::Primitives;

/// An engine with its connections and its started operations.
///
/// Every method but [`poll`](Self::poll) is called under the engine lock. After
/// [`on_panic`](Self::on_panic), only the two methods for callbacks are called under it.
pub(in crate::driver) trait Driven<P: Primitives> {
    /// What other threads post to the mailbox.
    type Event;
    /// The user's code, which must not run under the lock.
    type Callback: FnOnce();
    /// What a sleeping driver waits on. The driver keeps the set while the lock is released.
    type PollSet;

    /// Handles a notification of the mailbox, which may have come with no event.
    fn handle(&mut self, events: impl Iterator<Item = Self::Event>, now: Instant);

    /// When [`tick`](Self::tick) is next due.
    fn next_tick(&self) -> Option<Instant>;

    /// Runs the timers that are due.
    fn tick(&mut self, now: Instant);

    /// Reads and writes what it can without waiting, and returns whether anything moved.
    fn pump(&mut self, now: Instant) -> bool;

    /// Sends the engine's requests to the control plane, and defers the callbacks of operations that have
    /// ended. Returns whether waiting callers should check their operations again.
    fn publish(&mut self) -> bool;

    /// Whether an operation is in flight that no caller means to drive.
    fn has_unattended(&self) -> bool;

    /// Records that a caller has driven for `time` with nothing to move.
    fn count_idle(&mut self, time: Duration);

    fn has_callbacks(&self) -> bool;

    fn take_callbacks(&mut self) -> Vec<Self::Callback>;

    /// Gets ready to sleep on the connections, the mailbox's `eventfd` and `interrupt`. Returns `None` if a
    /// connection has work already.
    fn arm(
        &mut self,
        eventfd: &P::EventFd,
        interrupt: Option<&P::EventFd>,
    ) -> Option<Self::PollSet>;

    /// Sleeps until something in `set` is ready, or for `timeout`.
    fn poll(set: &mut Self::PollSet, timeout: Option<Duration>);

    /// Tells the connections what ended the sleep, and returns whether either eventfd was readable.
    fn disarm(&mut self, set: Self::PollSet) -> bool;

    /// Called exactly once, right after the first panic has been caught and before any waiter is
    /// released. The thread that panicked then runs the callbacks that are deferred here.
    ///
    /// The engine may be in any state, and another thread may still be in [`poll`](Self::poll).
    fn on_panic(&mut self);
}
