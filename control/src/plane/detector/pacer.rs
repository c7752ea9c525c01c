//! When the next of a series of batches may go. The first few go at once, so that a small job never waits. Later ones
//! are held for longer and longer, so that a rank sends few however much there is to pass on.

use std::time::{Duration, Instant};

const AT_ONCE: u32 = 3;
const FIRST_HOLD: Duration = Duration::from_millis(1);
/// A suspicion and its refutation must cross the largest job and come back within `ANSWER_WITHIN`.
const LONGEST_HOLD: Duration = Duration::from_millis(16);
/// A series ends after this long with no batch.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Pacer {
    /// How many batches the series has had, and when the last went.
    last: Option<(u32, Instant)>,
}

impl Pacer {
    /// When the next batch may go, unless that is at once.
    pub(super) fn due(&self) -> Option<Instant> {
        let (count, when) = self.last?;
        let doublings = count.checked_sub(AT_ONCE)?.min(8);
        Some(when + (FIRST_HOLD * (1 << doublings)).min(LONGEST_HOLD))
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.due().is_none_or(|due| due <= now)
    }

    /// Whether no series is under way.
    pub(super) fn is_quiet(&self, now: Instant) -> bool {
        self.last.is_none_or(|(_, when)| when + QUIET <= now)
    }

    pub(super) fn note_sent(&mut self, now: Instant) {
        let count = self.last.filter(|_| !self.is_quiet(now)).map_or(0, |(count, _)| count);
        self.last = Some((count.saturating_add(1), now));
    }
}
