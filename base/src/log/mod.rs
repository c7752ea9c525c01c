//! Logging through `tracing`, which reaches stderr even when the program has no subscriber.
//!
//! Logging never blocks: a line is formatted and queued, and a thread of its own runs the subscriber.

mod queue;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, io};

use parking_lot::Mutex;
use queue::{Line, Queue};
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Level, dispatcher};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::os;
use crate::os::fork::PerProcess;

/// A forked child has a queue of its own, and so does not repeat its parent's lines.
static QUEUE: PerProcess<Queue> = PerProcess::new();
static FLUSHES_AT_EXIT: AtomicBool = AtomicBool::new(false);

/// One rank's log. Events go to the program's subscriber if it has one, and otherwise to stderr
/// through a filter of our own. No global subscriber is set.
#[derive(Clone, Debug)]
pub struct Log {
    fallback: Dispatch,
    filter: Arc<Filter>,
    rank: Option<u32>,
    /// The topics that [`warn_once`](Self::warn_once) has reported. A topic is a subject and a problem.
    warned: Arc<Mutex<Vec<Topic>>>,
}

type Topic = (&'static str, &'static str);

/// Which events reach stderr when the program has no subscriber.
#[derive(Clone, Debug)]
pub struct Filter(Targets);

impl Filter {
    /// Reads a level, or `target=level` directives separated by commas.
    pub fn parse(text: &str) -> Option<Self> {
        let text: String = text.split_whitespace().collect::<String>().to_ascii_lowercase();
        // A bare word that is not a level would be parsed as a target, which would silence our warnings.
        let is_valid = |directive: &str| {
            directive.contains('=')
                || directive == "ringway"
                || (!directive.is_empty() && directive.parse::<LevelFilter>().is_ok())
        };
        text.split(',').all(is_valid).then(|| text.parse().ok().map(Self))?
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self(Targets::new().with_default(LevelFilter::WARN))
    }
}

impl Log {
    /// The log of `rank`.
    pub fn new(filter: &Filter, rank: u32) -> Self {
        Self { rank: Some(rank), ..Self::without_rank(filter) }
    }

    /// The log of a process that has no rank yet.
    pub fn without_rank(filter: &Filter) -> Self {
        let stderr = tracing_subscriber::fmt::layer()
            // Another crate of the program may have turned colours on.
            .with_ansi(false)
            .with_writer(|| UnlockedStderr)
            .log_internal_errors(false);
        let subscriber = tracing_subscriber::registry().with(stderr).with(filter.0.clone());
        Self {
            fallback: Dispatch::new(subscriber),
            filter: Arc::new(filter.clone()),
            rank: None,
            warned: Arc::default(),
        }
    }

    /// Logs something that the user should act on.
    pub fn warn(&self, message: impl fmt::Display) {
        self.log(Level::WARN, &message);
    }

    /// Logs a decision that the user may want to check.
    pub fn info(&self, message: impl fmt::Display) {
        self.log(Level::INFO, &message);
    }

    /// Logs detail for a bug report.
    pub fn debug(&self, message: impl fmt::Display) {
        self.log(Level::DEBUG, &message);
    }

    /// Warns, unless this rank has already warned about `topic`.
    pub fn warn_once(&self, topic: Topic, message: impl fmt::Display) {
        let mut warned = self.warned.lock();
        if !warned.contains(&topic) {
            warned.push(topic);
            drop(warned);
            self.warn(message);
        }
    }

    /// Waits until the lines that this process has logged are written. It waits at most 3 s, and
    /// not at all if one line has been stuck for 1 s. The engine and the control thread must not call it.
    pub fn flush(&self) {
        QUEUE.get().flush();
    }

    fn log(&self, level: Level, message: &dyn fmt::Display) {
        // Asking the program's subscriber whether it wants a line may block, so only the writer thread does that.
        if level > LevelFilter::current() {
            return;
        }
        let mut dispatch = dispatcher::get_default(Dispatch::clone);
        if dispatch.is::<NoSubscriber>() {
            if !self.filter.0.would_enable("ringway", &level) {
                return;
            }
            dispatch = self.fallback.clone();
        }
        if !FLUSHES_AT_EXIT.swap(true, Relaxed) {
            os::at_exit(flush_at_exit);
        }
        QUEUE.get().push(Line { dispatch, level, rank: self.rank, text: message.to_string() });
    }
}

extern "C" fn flush_at_exit() {
    QUEUE.get().flush();
}

/// Standard error without std's lock. A write may block for long, and a child that was forked
/// meanwhile would find that lock held for good.
struct UnlockedStderr;

impl io::Write for UnlockedStderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(nix::unistd::write(io::stderr(), bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_take_levels_and_directives() {
        for text in ["info", "INFO", "warn, ringway=info"] {
            let filter = Filter::parse(text).unwrap().0;
            assert!(filter.would_enable("ringway", &Level::INFO), "{text}");
            assert!(!filter.would_enable("ringway", &Level::DEBUG), "{text}");
        }
        assert!(Filter::parse("verbose").is_none());
        assert!(Filter::parse("ringway=loud").is_none());
    }
}
