//! A `tracing` span for each operation, if the program's subscriber wants one.

use std::time::{Duration, Instant};

use ringway_collectives::schedule::Collective;
use ringway_engine::Operation;
use tracing::level_filters::LevelFilter;
use tracing::{Span, field};

/// An operation's span, and the rank's clocks at the start of the operation.
pub(super) struct Trace {
    pub(super) span: Span,
    pub(super) began: Clocks,
}

/// A rank's time so far. The two sums grow only while some operation is traced.
#[derive(Clone, Copy)]
pub(super) struct Clocks {
    pub(super) now: Instant,
    /// The time spent reading, writing and reducing.
    pub(super) working: Duration,
    pub(super) reducing: Duration,
}

/// Profilers show a span by its name, which has to be a constant.
macro_rules! span {
    ($name:literal) => {
        tracing::debug_span!(
            target: "ringway",
            $name,
            rank = field::Empty,
            number = field::Empty,
            tag = field::Empty,
            bytes = field::Empty,
            waiting_us = field::Empty,
            moving_us = field::Empty,
            reducing_us = field::Empty,
            error = field::Empty,
        )
    };
}

/// Whether the subscriber may want spans.
#[inline]
pub(crate) fn is_tracing() -> bool {
    LevelFilter::current() >= LevelFilter::DEBUG
}

/// The span for `operation`, if the subscriber wants one.
#[inline]
pub(super) fn span(operation: &Operation, rank: u32) -> Option<Span> {
    if is_tracing() { make_span(operation, rank) } else { None }
}

#[cold]
fn make_span(operation: &Operation, rank: u32) -> Option<Span> {
    let (span, bytes, tag) = match operation {
        Operation::Refused(_) => return None,
        Operation::Send(message) => (span!("send"), message.content.bytes(), Some(message.tag)),
        Operation::Receive(message) => (span!("recv"), message.content.bytes(), Some(message.tag)),
        Operation::Collective(call) => {
            let span = match call.collective {
                Collective::AllReduce => span!("all_reduce"),
                Collective::Broadcast => span!("broadcast"),
                Collective::Reduce => span!("reduce"),
                Collective::AllGather => span!("all_gather"),
                Collective::ReduceScatter => span!("reduce_scatter"),
                Collective::Gather => span!("gather"),
                Collective::Scatter => span!("scatter"),
                Collective::AllToAll => span!("all_to_all"),
                Collective::Barrier => span!("barrier"),
            };
            let total = call.edges.as_ref().and_then(|edges| edges.output.last().copied());
            (span, total.unwrap_or(call.content.count) * call.content.element_bytes, None)
        }
    };
    span.record("rank", rank).record("bytes", bytes).record("tag", tag);
    (!span.is_disabled()).then_some(span)
}

impl Trace {
    /// Records the operation's times and outcome. This runs the subscriber, so the engine lock must not be
    /// held.
    pub(super) fn end(self, ended: Clocks, number: Option<u64>, error: Option<&str>) {
        let working = ended.working - self.began.working;
        let reducing = ended.reducing - self.began.reducing;
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        self.span
            .record("number", number)
            .record("waiting_us", micros((ended.now - self.began.now).saturating_sub(working)))
            .record("moving_us", micros(working.saturating_sub(reducing)))
            .record("reducing_us", micros(reducing))
            .record("error", error);
    }
}
