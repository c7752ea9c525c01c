//! The clock of every deadline: the monotonic clock, less the time for which the process was stopped.
//!
//! The kernel does not say for how long a process has been stopped, by `SIGSTOP` or the cgroup
//! freezer. So each control thread runs a ticker, and the time by which a tick is overdue counts as
//! stopped. The first thread to read the clock after a stop records it, so the order in which threads
//! wake does not matter.
//!
//! Invariants:
//!
//! - The clock never goes back, and never runs ahead of the monotonic clock.
//! - At most 400 ms of one stop count as time that has passed.
//! - While the process has no ticker, the clock runs like the monotonic one.
//! - Reading the clock takes no lock.
//!
//! Never compare an `Instant` from this clock with one from `Instant::now`, and never pass it to `elapsed`,
//! `Condvar::wait_until` or tokio. Sleep for [`until`] and check again, or use [`timer`](crate::timer).

use std::convert::Infallible;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use crate::os::fork::PerProcess;

/// The time between two ticks, and the unit in which stops are measured.
const PERIOD_MILLIS: u32 = 100;
/// The next tick is overdue this many periods after the period of the last tick.
const OVERDUE_AFTER: u32 = 3;

/// The start of period 0. The first ticker sets it.
static ORIGIN: OnceLock<Instant> = OnceLock::new();
static STATE: AtomicU64 = AtomicU64::new(State { stopped: 0, overdue: None }.pack());
static TICKERS: PerProcess<AtomicUsize> = PerProcess::new();

/// The current time.
#[inline]
pub fn now() -> Instant {
    read(false)
}

/// How long it is until `deadline`, or zero if that has passed.
pub fn until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(now())
}

/// How long it has been since `earlier`.
pub fn since(earlier: Instant) -> Duration {
    now().saturating_duration_since(earlier)
}

/// What the monotonic clock will show at `time`, unless the process is stopped again before then.
pub fn to_monotonic(time: Instant) -> Instant {
    time + State::unpack(STATE.load(SeqCst)).stopped()
}

/// While a ticker exists, the absence of ticks means that the process is stopped.
#[derive(Debug)]
pub struct Ticker(());

impl Ticker {
    /// Makes the first tick, and starts counting overdue ticks as stops. Call [`run`](Self::run) at once.
    pub fn start() -> Self {
        ORIGIN.get_or_init(Instant::now);
        // Tick before counting this ticker, so that the time since an earlier ticker ended is not taken for a stop.
        read(true);
        TICKERS.get().fetch_add(1, SeqCst);
        Self(())
    }

    /// Ticks until the future is dropped.
    pub async fn run(self) -> Infallible {
        loop {
            tokio::time::sleep(Duration::from_millis(PERIOD_MILLIS.into())).await;
            read(true);
        }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        // Records a stop that has only just ended.
        read(true);
        TICKERS.get().fetch_sub(1, SeqCst);
    }
}

#[inline]
fn read(is_tick: bool) -> Instant {
    loop {
        let (packed, monotonic) = (STATE.load(SeqCst), Instant::now());
        let state = State::unpack(packed);
        let next = match ORIGIN.get() {
            Some(&origin) => {
                state.at(period(monotonic - origin), is_tick, || TICKERS.get().load(SeqCst) > 0)
            }
            None => state,
        };
        // A stop may fall between the two readings above, and another thread may have recorded it.
        let is_current = match next == state {
            true => STATE.load(SeqCst) == packed,
            false => STATE.compare_exchange(packed, next.pack(), SeqCst, SeqCst).is_ok(),
        };
        if is_current {
            return if next.stopped == 0 { monotonic } else { monotonic - next.stopped() };
        }
    }
}

/// The number of a period. After 13 years the numbers run out, and stops count like other time.
#[inline]
fn period(since_origin: Duration) -> u32 {
    let periods = since_origin.as_millis() as u64 / u64::from(PERIOD_MILLIS);
    periods.try_into().unwrap_or(u32::MAX)
}

/// What is known of stops. It fits one atomic word, so that each stop is recorded exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct State {
    /// For how many periods the process has been stopped in all.
    stopped: u32,
    /// The first period in which the next tick is overdue, if a tick is expected. It is never 0.
    overdue: Option<u32>,
}

impl State {
    /// The state after a reading of the clock in `period`.
    #[inline]
    fn at(self, period: u32, is_tick: bool, has_ticker: impl FnOnce() -> bool) -> Self {
        let renewed = Some(period.saturating_add(OVERDUE_AFTER));
        match self.overdue.and_then(|overdue| period.checked_sub(overdue)) {
            Some(missed) if has_ticker() => {
                Self { stopped: self.stopped + missed, overdue: renewed }
            }
            _ if is_tick => Self { overdue: renewed, ..self },
            Some(_) => Self { overdue: None, ..self },
            None => self,
        }
    }

    #[inline]
    fn stopped(self) -> Duration {
        Duration::from_millis(u64::from(self.stopped) * u64::from(PERIOD_MILLIS))
    }

    const fn pack(self) -> u64 {
        let overdue = if let Some(period) = self.overdue { period } else { 0 };
        (self.stopped as u64) << 32 | overdue as u64
    }

    #[inline]
    fn unpack(word: u64) -> Self {
        Self { stopped: (word >> 32) as u32, overdue: Some(word as u32).filter(|&at| at != 0) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TICKED_AT_10: State = State { stopped: 0, overdue: Some(10 + OVERDUE_AFTER) };

    #[test]
    fn a_stop_is_recorded_once_whichever_thread_wakes_first() {
        for ticker_is_first in [true, false] {
            let first = TICKED_AT_10.at(100, ticker_is_first, || true);
            assert_eq!(first.stopped, 90 - OVERDUE_AFTER);
            assert_eq!(first.at(100, !ticker_is_first, || true), first);
        }
    }

    #[test]
    fn time_without_a_ticker_is_no_stop() {
        assert_eq!(TICKED_AT_10.at(100, false, || false), State { stopped: 0, overdue: None });
        assert_eq!(TICKED_AT_10.at(100, true, || false), State { stopped: 0, overdue: Some(103) });
    }

    proptest! {
        #[test]
        fn the_clock_never_goes_back_and_counts_little_of_a_stop(
            readings in prop::collection::vec((0..900u64, any::<bool>(), any::<bool>()), 0..50),
        ) {
            let (mut state, mut monotonic) = (State::unpack(0), Duration::ZERO);
            for (millis, is_tick, has_ticker) in readings {
                let (before, tick_expected) = (monotonic - state.stopped(), state.overdue.is_some());
                monotonic += Duration::from_millis(millis);
                state = State::unpack(state.at(period(monotonic), is_tick, || has_ticker).pack());
                let after = monotonic - state.stopped();
                prop_assert!(after >= before);
                if has_ticker && tick_expected {
                    prop_assert!(after - before < Duration::from_millis(400));
                }
            }
        }
    }
}
