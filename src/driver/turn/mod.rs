//! Taking turns at the engine, and the progress thread that stands in for callers.
//!
//! Invariants:
//!
//! - The engine is touched only within [`Turns::visit`] or the progress thread's equivalent, and
//!   never again after a panic in either.
//! - At most one caller drives. It holds the lock except while it sleeps or yields.
//! - Whoever changes the engine while another thread sleeps on it wakes that thread.

mod visit;
mod wires;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};
use ringway_collectives::engine::Engine;
use ringway_transport::control::Requests;
use ringway_transport::sys::Waker;
use ringway_transport::sys::fork::Epoch;
use ringway_transport::{Fault, FaultKind, Log};

use wires::Wires;

use super::watchers::{Tickets, Watchers};
use super::{Loan, Mailbox};

/// How long callers must have stayed away before the progress thread takes over. It looks this
/// often, so that callers need not wake it.
const NAP: Duration = Duration::from_millis(4);
/// After so many naps in which one caller has driven throughout, it sleeps until that caller leaves.
const NAPS_BEFORE_SLEEP: u32 = 25;

pub(super) struct Turns {
    state: Mutex<State>,
    /// For callers that wait for their outcome or their turn.
    changed: Condvar,
    mailbox: Arc<Mailbox>,
    requests: Option<Requests>,
    /// Ends the progress thread's sleep.
    nudge: Waker,
    /// Counts callers coming and going.
    traffic: AtomicU64,
    progress_thread: OnceLock<thread::Thread>,
    /// Tells the progress thread not to wait for callers to stay away.
    summoned: AtomicBool,
    stopped: AtomicBool,
    epoch: Epoch,
    /// Whether ranks outnumber cores, so that spinning would keep a peer from running.
    crowded: bool,
    log: Log,
}

struct State {
    engine: Engine<Loan>,
    /// Whether a caller is driving.
    driven: bool,
    /// Whether that caller has to wake the progress thread when it stops.
    dormant: bool,
    asleep: Option<Sleeper>,
    /// How many calls had ended when the waiting callers were last told.
    announced: u64,
    watchers: Watchers,
    /// How long callers have driven with nothing to move.
    waited: Duration,
    /// How many operations are being traced, and the time spent moving and reducing while any was.
    traced: usize,
    working: Duration,
    panicked: bool,
    wires: Wires,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sleeper {
    Caller,
    ProgressThread,
}

/// One thread's stay at the engine.
pub(super) struct Visit<'a> {
    turns: &'a Turns,
    state: MutexGuard<'a, State>,
    now: Instant,
}

impl Turns {
    pub(super) fn new(
        engine: Engine<Loan>,
        mailbox: Arc<Mailbox>,
        requests: Option<Requests>,
        crowded: bool,
        log: Log,
    ) -> io::Result<Self> {
        let state = State {
            engine,
            driven: false,
            dormant: false,
            asleep: None,
            announced: 0,
            watchers: Watchers::default(),
            waited: Duration::ZERO,
            traced: 0,
            working: Duration::ZERO,
            panicked: false,
            wires: Wires::default(),
        };
        Ok(Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
            mailbox,
            requests,
            nudge: Waker::new()?,
            traffic: AtomicU64::new(0),
            progress_thread: OnceLock::new(),
            summoned: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            epoch: Epoch::now(),
            crowded,
            log,
        })
    }

    /// Lets a caller act on an engine that has heard the latest news.
    pub(super) fn visit<T>(
        &self,
        act: impl FnOnce(&mut Visit<'_>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.check_process()?;
        self.guarded(self.state.lock(), |visit| {
            visit.relieve();
            visit.attend();
            let outcome = act(visit);
            visit.share();
            visit.count();
            if !visit.state.driven && visit.state.watchers.any_unattended() {
                self.summoned.store(true, Relaxed);
                self.progress_thread.get().into_iter().for_each(thread::Thread::unpark);
            }
            outcome
        })
    }

    /// Whether an operation has ended; if not, `waker` is woken when it has. Unlike a visit, this
    /// leaves the progress thread at its work.
    pub(super) fn glance(&self, tickets: Tickets, waker: Option<&std::task::Waker>) -> bool {
        if self.check_process().is_err() {
            return true;
        }
        let mut waker = waker.cloned();
        let mut state = self.state.lock();
        let ended = state.panicked || tickets.have_ended(&state.engine);
        if let Some(watcher) = state.watchers.find(tickets).filter(|_| waker.is_some()) {
            std::mem::swap(&mut watcher.waker, &mut waker);
        }
        ended
    }

    pub(super) fn check_process(&self) -> Result<(), Fault> {
        if self.epoch.is_current() {
            return Ok(());
        }
        Err(Fault::new(
            FaultKind::Closed,
            "the group belongs to the process that this one was forked from",
        ))
    }

    pub(super) fn has_progress_thread(&self) -> bool {
        self.progress_thread.get().is_some()
    }

    pub(super) fn introduce(&self, progress_thread: thread::Thread) {
        let _ = self.progress_thread.set(progress_thread);
    }

    /// The progress thread.
    pub(super) fn stand_in(&self) {
        let mut naps = 0;
        while !self.stopped.load(Relaxed) {
            let mut traffic = self.traffic.load(Relaxed);
            if !self.summoned.load(Relaxed) {
                thread::park_timeout(NAP);
            }
            let summoned = self.summoned.swap(false, Relaxed);
            let state = if summoned { Some(self.state.lock()) } else { self.state.try_lock() };
            let Some(mut state) = state else { continue };
            naps = if state.driven && self.traffic.load(Relaxed) == traffic { naps + 1 } else { 0 };
            if naps >= NAPS_BEFORE_SLEEP {
                state.dormant = true;
                drop(state);
                // The nap above may have used up the wake that came with `stop`.
                if !self.stopped.load(Relaxed) {
                    thread::park();
                }
                continue;
            }
            if state.driven {
                continue;
            }
            if summoned {
                traffic = self.traffic.load(Relaxed);
            }
            let alone = || self.traffic.load(Relaxed) == traffic && !self.stopped.load(Relaxed);
            let outcome = self.guarded(state, |visit| {
                // One round in any case: callers whose calls end at once never read the wires.
                visit.attend();
                visit.round();
                while alone() {
                    if visit.round() {
                        visit.pause();
                    } else {
                        visit.sleep(Sleeper::ProgressThread, None);
                    }
                    visit.catch_up()?;
                }
                visit.share();
                Ok(())
            });
            if outcome.is_err() {
                return;
            }
        }
    }

    /// Tells the progress thread to end.
    pub(super) fn stop(&self) {
        // Under the lock, so that the thread either sees the flag or is asleep and gets the nudge.
        let _state = self.state.lock();
        self.stopped.store(true, Relaxed);
        self.nudge.wake();
    }

    fn guarded<'a, T>(
        &'a self,
        state: MutexGuard<'a, State>,
        act: impl FnOnce(&mut Visit<'a>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut visit = Visit { turns: self, state, now: Instant::now() };
        visit.check()?;
        let outcome = catch_unwind(AssertUnwindSafe(|| act(&mut visit))).unwrap_or_else(|_| {
            visit.state.panicked = true;
            visit.state.engine.halt();
            visit.state.watchers.halt();
            self.changed.notify_all();
            self.mailbox.ring();
            Err(bug())
        });
        if !visit.state.watchers.chores.is_empty() {
            visit.pause();
        }
        outcome
    }
}

fn bug() -> Fault {
    Fault::new(FaultKind::System, "ringway has stopped after a panic of its own; please report it")
}
