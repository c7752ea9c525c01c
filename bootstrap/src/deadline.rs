//! Deadlines and growing pauses. No duration that a caller passes can overflow an `Instant` here.

use std::fmt::Display;
use std::time::{Duration, Instant};
use std::{io, thread};

use ringway_base::{Fault, FaultKind, Log, clock, text};

/// Thirty years: longer than any job, and short enough to add to an `Instant` many times over.
pub const FOREVER: Duration = Duration::from_secs(30 * 365 * 86_400);

#[derive(Clone, Copy, Debug)]
pub struct Deadline(Instant);

impl Deadline {
    pub fn after(wait: Duration) -> Self {
        Self(clock::now() + wait.min(FOREVER))
    }

    pub fn now() -> Self {
        Self(clock::now())
    }

    pub fn left(self) -> Duration {
        clock::until(self.0)
    }

    pub fn has_passed(self) -> bool {
        self.left().is_zero()
    }
}

/// Pauses that grow by half each time, up to a limit.
#[derive(Debug)]
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn millis(first: u64, longest: u64) -> Self {
        Self { next: Duration::from_millis(first), longest: Duration::from_millis(longest) }
    }

    pub fn step(&mut self) -> Duration {
        let pause = self.next;
        self.next = (pause * 3 / 2).min(self.longest);
        pause
    }
}

/// Times one wait for other ranks: when to warn about it, and when to give up.
#[derive(Debug)]
pub struct WaitTimer {
    pub deadline: Deadline,
    began: Instant,
    warning: Deadline,
    interval: Duration,
}

impl WaitTimer {
    const FIRST_WARNING: Duration = Duration::from_secs(10);
    const LONGEST_INTERVAL: Duration = Duration::from_secs(600);

    pub fn new(timeout: Duration) -> Self {
        Self {
            began: clock::now(),
            deadline: Deadline::after(timeout),
            warning: Deadline::after(Self::FIRST_WARNING),
            interval: Self::FIRST_WARNING,
        }
    }

    pub fn waited(&self) -> Duration {
        clock::since(self.began)
    }

    /// How long the caller may sleep before a warning or the deadline is due.
    pub fn until_due(&self) -> Duration {
        self.deadline.left().min(self.warning.left())
    }

    /// True once for each warning that has come due.
    pub fn should_warn(&mut self) -> bool {
        let due = self.warning.has_passed();
        if due {
            self.interval = (self.interval * 2).min(Self::LONGEST_INTERVAL);
            self.warning = Deadline::after(self.interval);
        }
        due
    }

    /// Calls `look` until it finds something, and returns `None` at the deadline. `look` is told how long it may block.
    pub fn poll<T>(
        &mut self,
        log: &Log,
        whom: &str,
        mut pause: Backoff,
        mut look: impl FnMut(Duration) -> io::Result<Option<T>>,
    ) -> io::Result<Option<T>> {
        loop {
            let found = look(self.until_due())?;
            if found.is_some() || self.deadline.has_passed() {
                return Ok(found);
            }
            if self.should_warn() {
                self.warn(log, whom);
            }
            thread::sleep(pause.step().min(self.until_due()));
        }
    }

    pub fn warn(&self, log: &Log, whom: impl Display) {
        log.warn(format_args!("start-up has waited {} for {whom}", text::duration(self.waited())));
    }
}

/// The fault for a wait that has run out.
pub fn timeout(waited: Duration, whom: impl Display) -> Fault {
    let text = format!("start-up timed out after {}, waiting for {whom}", text::duration(waited));
    Fault::new(FaultKind::Timeout, text)
}
