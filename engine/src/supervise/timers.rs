//! The deadline and the warnings of each operation.

use std::time::{Duration, Instant};

use crate::exec::{GroupView, Wait};
use crate::memory::Memory;
use crate::operation::OperationId;

/// How long a wait lasts before the first warning. The intervals then double.
const FIRST_WARNING: Duration = Duration::from_secs(10);
const LONGEST_QUIET: Duration = Duration::from_secs(30 * 60);
/// For how long before a deadline the group is asked who is late, and whether with a reason.
const LAST_STRETCH: Duration = Duration::from_secs(9);
const NEVER: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Clone, Copy, Debug)]
pub struct Timer {
    started: Instant,
    /// What the deadline is counted from: the start, or when a late rank was last busy.
    since: Instant,
    timeout: Option<Duration>,
    next_warning: Duration,
    mode: Mode,
    /// Whether the program is waiting for the operation, and not doing something else.
    awaited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Running,
    /// The time begins afresh whenever another call of the group ends.
    SinceLastCall,
    /// No deadline or warning is due until it is restarted in another mode.
    NotStarted,
}

impl Timer {
    #[inline]
    pub fn new(now: Instant, timeout: Option<Duration>, mode: Mode) -> Self {
        let next_warning = if mode == Mode::NotStarted { NEVER } else { FIRST_WARNING };
        Self { started: now, since: now, timeout, next_warning, mode, awaited: true }
    }

    /// Counts the timeout and the warnings from `now`.
    pub fn restart(&mut self, now: Instant, mode: Mode) {
        *self = Self { awaited: self.awaited, ..Self::new(now, self.timeout, mode) };
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn started(&self) -> Instant {
        self.started
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// How much of the timeout has been used.
    pub fn used(&self, now: Instant) -> Duration {
        now - self.since
    }

    pub fn is_awaited(&self) -> bool {
        self.awaited
    }

    pub fn set_awaited(&mut self, awaited: bool) {
        self.awaited = awaited;
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.since.checked_add(self.timeout.filter(|_| self.mode != Mode::NotStarted)?)
    }

    /// When the last stretch before the deadline begins, and how long it is.
    pub fn last_stretch(&self) -> Option<(Instant, Duration)> {
        let length = LAST_STRETCH.min(self.timeout? / 4 * 3);
        Some((self.deadline()? - length, length))
    }

    /// Counts the timeout from `since`, if that is later.
    pub fn extend(&mut self, since: Instant) {
        self.since = self.since.max(since);
    }

    pub fn warning(&self) -> Instant {
        self.started + self.next_warning
    }

    /// Moves the next warning past `now`.
    pub fn warned(&mut self, now: Instant) {
        while self.warning() <= now {
            self.next_warning += self.next_warning.min(LONGEST_QUIET);
        }
    }
}

/// By operation id.
#[derive(Default)]
pub struct Timers(Vec<Timer>);

impl Timers {
    #[inline]
    pub fn set(&mut self, id: OperationId, timer: Timer) {
        match self.0.get_mut(id.index()) {
            Some(slot) => *slot = timer,
            None => self.0.resize(id.index() + 1, timer),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, id: OperationId) -> &mut Timer {
        &mut self.0[id.index()]
    }

    /// The timer of one of a group's operations.
    pub fn get(&self, id: OperationId, group: &GroupView<impl Memory>) -> Timer {
        let mut timer = self.0[id.index()];
        let last_call = group.calls().last_ended().filter(|_| timer.mode == Mode::SinceLastCall);
        last_call.inspect(|&ended| timer.extend(ended));
        timer
    }

    /// A group's operations in progress, with their timers.
    pub fn of(&self, group: &GroupView<impl Memory>) -> impl Iterator<Item = (Wait, Timer)> {
        group.waits().map(|(id, wait)| (wait, self.get(id, group)))
    }
}
