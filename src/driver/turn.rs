//! Taking turns at the engine: spinning, sleeping and handing over.
//!
//! Invariants:
//!
//! - The engine is touched only within [`Turns::visit`] or the progress thread's equivalent, and
//!   never again after a panic in either.
//! - At most one caller drives. It holds the lock except while it sleeps or yields.
//! - Whoever changes the engine while another thread sleeps on it wakes that thread.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};
use ringway_collectives::engine::{Engine, GroupKey, RailKey};
use ringway_transport::control::Requests;
use ringway_transport::sys::fork::Epoch;
use ringway_transport::sys::{PollSet, Waker};
use ringway_transport::{Fault, FaultKind};

use super::watchers::{Tickets, Watchers};
use super::{Ended, Loan, Mailbox};

/// How long a caller goes on looking after the last byte moved, before it sleeps. Being woken costs
/// about as much.
const SPIN: Duration = Duration::from_micros(100);
/// Up to this many wires are simply read in turn. More are polled first.
const FEW_RAILS: usize = 2;
/// How long callers must have stayed away before the progress thread takes over. It looks this
/// often, so that callers need not wake it.
const NAP: Duration = Duration::from_millis(4);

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
}

struct State {
    engine: Engine<Loan>,
    /// Whether a caller is driving.
    driven: bool,
    asleep: Option<Sleeper>,
    /// How many calls had ended when the waiting callers were last told.
    announced: u64,
    watchers: Watchers,
    /// How long callers have driven with nothing to move.
    waited: Duration,
    panicked: bool,
    poll_set: PollSet<Option<RailKey>>,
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
    ) -> io::Result<Self> {
        let poll_set = PollSet::default();
        let state = State {
            engine,
            driven: false,
            asleep: None,
            announced: 0,
            watchers: Watchers::default(),
            waited: Duration::ZERO,
            panicked: false,
            poll_set,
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
            if !visit.state.watchers.is_empty() && !visit.state.driven {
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

    pub(super) fn introduce(&self, progress_thread: thread::Thread) {
        let _ = self.progress_thread.set(progress_thread);
    }

    /// The progress thread.
    pub(super) fn stand_in(&self) {
        while !self.stopped.load(Relaxed) {
            let mut traffic = self.traffic.load(Relaxed);
            if !self.summoned.load(Relaxed) {
                thread::park_timeout(NAP);
            }
            let summoned = self.summoned.swap(false, Relaxed);
            let state = if summoned { Some(self.state.lock()) } else { self.state.try_lock() };
            let Some(state) = state.filter(|state| !state.driven) else { continue };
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

impl Visit<'_> {
    pub(super) fn engine(&mut self) -> &mut Engine<Loan> {
        &mut self.state.engine
    }

    pub(super) fn now(&self) -> Instant {
        self.now
    }

    pub(super) fn watchers(&mut self) -> &mut Watchers {
        &mut self.state.watchers
    }

    pub(super) fn waited(&self) -> Duration {
        self.state.waited
    }

    /// Waits for an operation, and spends its tickets. Of two jobs, the one that failed counts, or
    /// else the second.
    pub(super) fn finish(&mut self, tickets: Tickets) -> Result<Ended, Fault> {
        self.wait(|engine, _| tickets.have_ended(engine), None)?;
        let mut ended = (0, Ok(()));
        for outcome in tickets.iter().filter_map(|ticket| self.state.engine.outcome(ticket)) {
            if ended.1.is_ok() {
                ended = (outcome.number, outcome.result);
            }
        }
        Ok(ended)
    }

    /// Waits for the started operations of a group that other ranks may be counting on.
    pub(super) fn settle(&mut self, group: GroupKey, deadline: Instant) -> Result<(), Fault> {
        self.wait(|engine, watchers| !watchers.owes(group, engine), Some(deadline))
    }

    /// Returns when `done` holds or `deadline` has passed, driving the engine if nobody else is.
    pub(super) fn wait(
        &mut self,
        done: impl Fn(&Engine<Loan>, &Watchers) -> bool,
        deadline: Option<Instant>,
    ) -> Result<(), Fault> {
        let over = |visit: &Self| {
            done(&visit.state.engine, &visit.state.watchers)
                || deadline.is_some_and(|by| visit.now >= by)
        };
        self.share();
        while self.state.driven && !over(self) {
            match deadline {
                Some(deadline) => drop(self.turns.changed.wait_until(&mut self.state, deadline)),
                None => self.turns.changed.wait(&mut self.state),
            }
            self.check()?;
            self.now = Instant::now();
        }
        if over(self) {
            return Ok(());
        }
        self.relieve();
        self.state.driven = true;
        let mut idle_since = None;
        loop {
            let moved = self.round();
            if over(self) {
                break;
            }
            if moved {
                idle_since = None;
                self.pause();
            } else if self.now - *idle_since.get_or_insert(self.now) >= SPIN {
                self.sleep(Sleeper::Caller, deadline);
            } else if self.turns.crowded {
                MutexGuard::unlocked(&mut self.state, thread::yield_now);
            } else {
                MutexGuard::bump(&mut self.state);
            }
            let before = self.now;
            self.catch_up()?;
            if !moved {
                self.state.waited += self.now - before;
            }
        }
        self.state.driven = false;
        self.turns.changed.notify_all();
        Ok(())
    }

    /// Lets other threads at the engine, and meanwhile runs what must not run under its lock.
    fn pause(&mut self) {
        if self.state.watchers.chores.is_empty() {
            return MutexGuard::bump(&mut self.state);
        }
        let chores = std::mem::take(&mut self.state.watchers.chores);
        MutexGuard::unlocked(&mut self.state, || {
            chores.into_iter().for_each(|chore| drop(catch_unwind(AssertUnwindSafe(chore))));
        });
    }

    /// Sends the progress thread back to its naps.
    fn relieve(&mut self) {
        self.count();
        if self.state.asleep.take_if(|sleeper| *sleeper == Sleeper::ProgressThread).is_some() {
            self.turns.nudge.wake();
        }
    }

    /// Only the holder of the lock writes the count, which spares an atomic addition.
    fn count(&self) {
        self.turns.traffic.store(self.turns.traffic.load(Relaxed) + 1, Relaxed);
    }

    fn check(&self) -> Result<(), Fault> {
        if self.state.panicked { Err(bug()) } else { Ok(()) }
    }

    /// For a thread that has been away from the lock, or at it for a while.
    fn catch_up(&mut self) -> Result<(), Fault> {
        self.check()?;
        self.now = Instant::now();
        self.attend();
        Ok(())
    }

    /// Reads and writes what it can without waiting, and returns whether there is
    /// reason to go on at once.
    fn round(&mut self) -> bool {
        let State { engine, poll_set, .. } = &mut *self.state;
        let (few, mut moved) = (engine.rails().len() <= FEW_RAILS, false);
        if few {
            let mut keys = [None; FEW_RAILS];
            keys.iter_mut().zip(engine.rails()).for_each(|(slot, (key, ..))| *slot = Some(key));
            keys.into_iter().flatten().for_each(|key| moved |= engine.pump(key, self.now));
        } else {
            watch(engine, poll_set);
            poll_set.wait(Some(Duration::ZERO));
            poll_set.ready().flatten().for_each(|key| moved |= engine.pump(key, self.now));
        }
        self.share();
        moved || !self.state.watchers.chores.is_empty()
    }

    /// Hands the engine its mail and the time.
    fn attend(&mut self) {
        let (mailbox, engine) = (&self.turns.mailbox, &mut self.state.engine);
        if mailbox.answer() {
            while let Some(event) = mailbox.take() {
                engine.handle(event, self.now);
            }
            engine.poll_memory();
        }
        if engine.next_tick().is_some_and(|due| due <= self.now) {
            engine.tick(self.now);
        }
    }

    /// Lets the control plane and the other callers know what has changed.
    fn share(&mut self) {
        let State { engine, announced, asleep, watchers, .. } = &mut *self.state;
        while std::mem::replace(announced, engine.ended()) != *announced || watchers.changed {
            watchers.changed = false;
            watchers.review(engine);
            self.turns.changed.notify_all();
        }
        while let Some(request) = engine.request() {
            if let Some(requests) = &self.turns.requests {
                requests.send(request);
            }
        }
        if asleep.take().is_some() {
            self.turns.mailbox.ring();
        }
    }

    /// Sleeps in the kernel until there may be something to do.
    fn sleep(&mut self, sleeper: Sleeper, deadline: Option<Instant>) {
        let mut poll_set = std::mem::take(&mut self.state.poll_set);
        watch(&self.state.engine, &mut poll_set);
        poll_set.add(None, self.turns.mailbox.bell(), false);
        if sleeper == Sleeper::ProgressThread {
            poll_set.add(None, self.turns.nudge.as_fd(), false);
        }
        let wake = self.state.engine.next_tick().into_iter().chain(deadline).min();
        let timeout = wake.map(|wake| wake.saturating_duration_since(self.now));
        self.state.asleep = Some(sleeper);
        MutexGuard::unlocked(&mut self.state, || poll_set.wait(timeout));
        self.state.asleep.take_if(|asleep| *asleep == sleeper);
        if poll_set.ready().any(|key| key.is_none()) {
            if sleeper == Sleeper::ProgressThread {
                self.turns.nudge.clear();
            }
            // Once a caller has taken over, the bell is for that caller.
            if sleeper == Sleeper::Caller || !self.state.driven {
                self.turns.mailbox.hush();
            }
        }
        self.state.poll_set = poll_set;
    }
}

fn watch(engine: &Engine<Loan>, poll_set: &mut PollSet<Option<RailKey>>) {
    poll_set.clear();
    for (key, descriptor, has_output) in engine.rails() {
        descriptor.into_iter().for_each(|fd| poll_set.add(Some(key), fd, has_output));
    }
}

fn bug() -> Fault {
    Fault::new(FaultKind::System, "ringway has stopped after a panic of its own; please report it")
}
