//! The lines that wait to be written, and the thread that writes them.
//!
//! Invariants:
//!
//! - No subscriber runs under the lock, and so adding a line never waits for one.
//! - At most one thread writes, in the order of the queue. It ends when the queue is empty.
//!
//! The locks come from std. `parking_lot`'s share a global table, which another thread may hold at a fork, and they
//! need thread-local values, which are gone at exit.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tracing::{Dispatch, Level, dispatcher};

use crate::clock;

/// Once the lines that wait take this much memory, further ones are dropped.
const MAX_BYTES: usize = 1 << 20;
/// A subscriber that has spent this long on one line counts as blocked, and no flush waits for it.
const BLOCKED_AFTER: Duration = Duration::from_secs(1);
/// The longest that a flush waits for a subscriber that is only slow.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// One event, and the subscriber that it is for.
pub(super) struct Line {
    pub(super) dispatch: Dispatch,
    pub(super) level: Level,
    pub(super) rank: Option<u32>,
    pub(super) text: String,
}

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    written: Condvar,
}

#[derive(Default)]
struct State {
    /// Each line, with the number of lines that were dropped after it.
    lines: VecDeque<(Line, u64)>,
    bytes: usize,
    /// How many lines have ever been queued, and how many of those written.
    queued: u64,
    written: u64,
    has_writer: bool,
    /// When the writer began its current line.
    writing_since: Option<Instant>,
}

impl Queue {
    /// Adds `line`, or counts it as dropped if the queue is full.
    pub(super) fn push(&'static self, line: Line) {
        let mut state = self.lock();
        if state.bytes < MAX_BYTES {
            state.bytes += line.bytes();
            state.queued += 1;
            state.lines.push_back((line, 0));
        } else if let Some((_, dropped)) = state.lines.back_mut() {
            *dropped += 1;
        }
        self.start_writer(&mut state);
    }

    /// Waits for the lines that are queued by now, unless their subscriber is blocked or too slow.
    pub(super) fn flush(&'static self) {
        let mut state = self.lock();
        self.start_writer(&mut state);
        let (wanted, deadline) = (state.queued, clock::now() + FLUSH_TIMEOUT);
        while state.written < wanted && state.has_writer {
            let blocked = state.writing_since.unwrap_or_else(clock::now) + BLOCKED_AFTER;
            let left = clock::until(deadline.min(blocked));
            if left.is_zero() {
                return;
            }
            state =
                self.written.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// If the thread cannot be started, the lines wait for the next push or flush.
    fn start_writer(&'static self, state: &mut State) {
        if !state.has_writer && !state.lines.is_empty() {
            let writer = thread::Builder::new().name("ringway-log".into());
            state.has_writer = writer.spawn(|| self.write_all()).is_ok();
        }
    }

    fn write_all(&self) {
        let mut state = self.lock();
        while let Some((line, dropped)) = state.lines.pop_front() {
            state.bytes -= line.bytes();
            state.writing_since = Some(clock::now());
            drop(state);
            // A subscriber that panics loses only this line.
            let _ = catch_unwind(AssertUnwindSafe(move || line.write(dropped)));
            state = self.lock();
            state.written += 1;
            state.writing_since = None;
            self.written.notify_all();
        }
        state.has_writer = false;
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Line {
    fn bytes(&self) -> usize {
        size_of::<(Self, u64)>() + self.text.capacity()
    }

    /// Hands the line to its subscriber, and then reports the lines that were `dropped` after it.
    fn write(self, dropped: u64) {
        let Self { dispatch, level, rank, text } = self;
        let rank = rank.map_or(String::new(), |rank| format!("rank {rank}: "));
        dispatcher::with_default(&dispatch, || {
            match level {
                Level::WARN => tracing::warn!(target: "ringway", "{rank}{text}"),
                Level::INFO => tracing::info!(target: "ringway", "{rank}{text}"),
                _ => tracing::debug!(target: "ringway", "{rank}{text}"),
            }
            if dropped > 0 {
                tracing::warn!(
                    target: "ringway",
                    "{rank}dropped {dropped} log lines here, because the log was not being read fast enough"
                );
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Receiver, Sender};

    use tracing::{Event, Subscriber};
    use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

    use super::*;

    const HANG: Duration = Duration::from_secs(60);

    /// Reports each event, and then blocks until the sender of `release` has been dropped.
    struct Blocking {
        events: Sender<String>,
        release: Mutex<Receiver<()>>,
    }

    impl<S: Subscriber> Layer<S> for Blocking {
        fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
            let event = format!("{event:?}");
            assert!(!event.contains("rank 0: panic"));
            let _ = self.events.send(event);
            let _ = self.release.lock().unwrap().recv();
        }
    }

    /// A queue, a way to add to it, the events of its subscriber, and what blocks that until dropped.
    fn blocked_queue() -> (&'static Queue, impl Fn(&str), Receiver<String>, Sender<()>) {
        let ((events, seen), (block, release)) = (mpsc::channel(), mpsc::channel());
        let layer = Blocking { events, release: Mutex::new(release) };
        let dispatch = Dispatch::new(tracing_subscriber::registry().with(layer));
        let queue: &Queue = Box::leak(Box::default());
        let push = move |text: &str| {
            let (dispatch, text) = (dispatch.clone(), text.into());
            queue.push(Line { dispatch, level: Level::INFO, rank: Some(0), text });
        };
        (queue, push, seen, block)
    }

    #[test]
    fn a_full_queue_keeps_its_order_and_reports_how_many_lines_it_dropped() {
        let (queue, push, seen, block) = blocked_queue();
        push("first");
        assert!(seen.recv_timeout(HANG).unwrap().contains("rank 0: first"));
        let padding = " ".repeat(MAX_BYTES / 4);
        (0..10).for_each(|number| push(&format!("line {number}{padding}")));
        queue.flush();
        assert!(seen.try_recv().is_err());

        drop(block);
        for part in ["line 0", "line 1", "line 2", "line 3", "dropped 6 log lines"] {
            assert!(seen.recv_timeout(HANG).unwrap().contains(part), "{part}");
        }
        push("last");
        assert!(seen.recv_timeout(HANG).unwrap().contains("rank 0: last"));
    }

    #[test]
    fn a_subscriber_that_panics_gets_the_next_line() {
        let (_, push, seen, _) = blocked_queue();
        push("panic");
        push("next");
        assert!(seen.recv_timeout(HANG).unwrap().contains("rank 0: next"));
    }
}
