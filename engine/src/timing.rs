//! The clock of one call or message.

use std::time::{Duration, Instant};

/// How long a wait lasts before the first warning. The intervals then double.
const FIRST_WARNING: Duration = Duration::from_secs(10);
const LONGEST_QUIET: Duration = Duration::from_secs(30 * 60);
/// For how long before a deadline the group is asked who is late, and whether with an excuse.
const LAST_STRETCH: Duration = Duration::from_secs(9);
const NEVER: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub(super) started: Instant,
    /// What its deadline is counted from: its start, or when a late rank last had an excuse.
    pub(super) since: Instant,
    pub(super) timeout: Option<Duration>,
    next_warning: Duration,
}

impl Timing {
    #[inline]
    pub(super) fn new(now: Instant, timeout: Option<Duration>) -> Self {
        Self { started: now, since: now, timeout, next_warning: FIRST_WARNING }
    }

    /// A clock that has not started: no deadline or warning is ever due.
    pub(super) fn stopped(now: Instant) -> Self {
        Self { next_warning: NEVER, ..Self::new(now, None) }
    }

    /// When it should first be looked at, if that is before `usual`.
    #[inline]
    pub(super) fn first_look(timeout: Option<Duration>, usual: Duration) -> Duration {
        timeout.map_or(usual, |timeout| usual.min(timeout / 4))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.since.checked_add(self.timeout?)
    }

    /// When the last stretch begins, and how long it is.
    pub(super) fn last_stretch(&self) -> Option<(Instant, Duration)> {
        let length = LAST_STRETCH.min(self.timeout? / 4 * 3);
        Some((self.deadline()? - length, length))
    }

    pub(super) fn excuse(&mut self, until: Instant) {
        self.since = self.since.max(until);
    }

    pub(super) fn warning(&self) -> Instant {
        self.started + self.next_warning
    }

    /// Moves the next warning past `now`.
    pub(super) fn warned(&mut self, now: Instant) {
        while self.warning() <= now {
            self.next_warning += self.next_warning.min(LONGEST_QUIET);
        }
    }
}
