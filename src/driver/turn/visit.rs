//! What a thread does during its turn: spinning, sleeping and handing over.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use ringway_collectives::engine::{Engine, GroupKey};
use ringway_transport::Fault;

use super::{Sleeper, State, Visit, bug};
use crate::driver::trace::Clocks;
use crate::driver::watchers::{Tickets, Watchers};
use crate::driver::{Ended, Loan};

/// How long a caller goes on looking after the last byte moved, before it sleeps. Being woken costs
/// about as much.
const SPIN: Duration = Duration::from_micros(100);

impl Visit<'_> {
    pub(in crate::driver) fn engine(&mut self) -> &mut Engine<Loan> {
        &mut self.state.engine
    }

    pub(in crate::driver) fn now(&self) -> Instant {
        self.now
    }

    pub(in crate::driver) fn watchers(&mut self) -> (&mut Watchers, &mut Engine<Loan>) {
        let State { watchers, engine, .. } = &mut *self.state;
        (watchers, engine)
    }

    pub(in crate::driver) fn waited(&self) -> Duration {
        self.state.waited
    }

    /// Waits for an operation, and spends its tickets. Of two jobs, the one that failed counts, or
    /// else the second.
    pub(in crate::driver) fn finish(&mut self, tickets: Tickets) -> Result<Ended, Fault> {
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
    pub(in crate::driver) fn settle(
        &mut self,
        group: GroupKey,
        deadline: Instant,
    ) -> Result<(), Fault> {
        self.wait(|engine, watchers| !watchers.owes(group, engine), Some(deadline))
    }

    /// Returns when `done` holds or `deadline` has passed, driving the engine if nobody else is.
    pub(in crate::driver) fn wait(
        &mut self,
        done: impl Fn(&Engine<Loan>, &Watchers) -> bool,
        deadline: Option<Instant>,
    ) -> Result<(), Fault> {
        let over = |visit: &Self| {
            done(&visit.state.engine, &visit.state.watchers)
                || deadline.is_some_and(|by| visit.now >= by)
        };
        self.share();
        while !over(self) {
            if !self.state.driven {
                self.drive(over, deadline)?;
                if over(self) {
                    break;
                }
                // Chores are other people's code, which may need a driver itself.
                self.pause();
            } else if let Some(deadline) = deadline {
                self.turns.changed.wait_until(&mut self.state, deadline);
            } else {
                self.turns.changed.wait(&mut self.state);
            }
            self.check()?;
            self.now = Instant::now();
        }
        Ok(())
    }

    /// Starts timing an operation. [`end_trace`](Self::end_trace) must follow.
    pub(in crate::driver) fn begin_trace(&mut self) -> Clocks {
        self.state.traced += 1;
        self.state.engine.time_reductions(Some(Instant::now));
        self.state.clocks()
    }

    pub(in crate::driver) fn end_trace(&mut self) -> Clocks {
        self.state.end_trace()
    }

    /// Counts the time that `work` takes as spent moving bytes, if its outcome says that any moved.
    #[inline]
    pub(in crate::driver) fn timed<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> T,
        moved: fn(&T) -> bool,
    ) -> T {
        let start = (self.state.traced > 0).then(Instant::now);
        let outcome = work(self);
        if let Some(start) = start.filter(|_| moved(&outcome)) {
            self.state.working += start.elapsed();
        }
        outcome
    }

    /// Drives the engine until `over` holds or there are chores.
    fn drive(
        &mut self,
        over: impl Fn(&Self) -> bool,
        deadline: Option<Instant>,
    ) -> Result<(), Fault> {
        self.relieve();
        self.state.driven = true;
        let mut idle_since = None;
        loop {
            let moved = self.round();
            if over(self) || !self.state.watchers.chores.is_empty() {
                break;
            }
            if moved {
                idle_since = None;
                MutexGuard::bump(&mut self.state);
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
        if std::mem::take(&mut self.state.dormant) {
            self.turns.progress_thread.get().into_iter().for_each(thread::Thread::unpark);
        }
        Ok(())
    }

    /// Lets other threads at the engine, and meanwhile runs what must not run under its lock.
    pub(super) fn pause(&mut self) {
        if self.state.watchers.chores.is_empty() {
            return MutexGuard::bump(&mut self.state);
        }
        let chores = std::mem::take(&mut self.state.watchers.chores);
        MutexGuard::unlocked(&mut self.state, || {
            chores.into_iter().for_each(|chore| drop(catch_unwind(AssertUnwindSafe(chore))));
        });
    }

    /// Sends the progress thread back to its naps.
    pub(super) fn relieve(&mut self) {
        self.count();
        if self.state.asleep.take_if(|sleeper| *sleeper == Sleeper::ProgressThread).is_some() {
            self.turns.nudge.wake();
        }
    }

    /// Only the holder of the lock writes the count, which spares an atomic addition.
    pub(super) fn count(&self) {
        self.turns.traffic.store(self.turns.traffic.load(Relaxed) + 1, Relaxed);
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        if self.state.panicked { Err(bug()) } else { Ok(()) }
    }

    /// For a thread that has been away from the lock, or at it for a while.
    pub(super) fn catch_up(&mut self) -> Result<(), Fault> {
        self.check()?;
        self.now = Instant::now();
        self.attend();
        Ok(())
    }

    /// Reads and writes what it can without waiting, and returns whether there is
    /// reason to go on at once.
    pub(super) fn round(&mut self) -> bool {
        let moved = self.timed(Self::pump, |&moved| moved);
        self.share();
        moved || !self.state.watchers.chores.is_empty()
    }

    fn pump(&mut self) -> bool {
        let State { engine, wires, .. } = &mut *self.state;
        wires.pump(engine, self.now)
    }

    /// Hands the engine its mail and the time.
    pub(super) fn attend(&mut self) {
        let (mailbox, State { engine, watchers, .. }) = (&self.turns.mailbox, &mut *self.state);
        if mailbox.answer() {
            while let Some(event) = mailbox.take() {
                engine.handle(event, self.now);
            }
            engine.poll_memory();
        }
        if engine.next_tick().is_some_and(|due| due <= self.now) {
            engine.tick(self.now);
            for warning in engine.take_warnings() {
                let log = self.turns.log.clone();
                watchers.chores.push(Box::new(move || log.warn(warning)));
            }
        }
    }

    /// Lets the control plane and the other callers know what has changed.
    pub(super) fn share(&mut self) {
        let state = &mut *self.state;
        if state.panicked {
            return;
        }
        while std::mem::replace(&mut state.announced, state.engine.ended()) != state.announced
            || state.watchers.changed
        {
            state.watchers.changed = false;
            for (trace, number, error) in state.watchers.review(&mut state.engine) {
                let clocks = state.end_trace();
                state
                    .watchers
                    .chores
                    .push(Box::new(move || trace.end(clocks, number, error.as_deref())));
            }
            self.turns.changed.notify_all();
        }
        let State { engine, asleep, .. } = state;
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
    pub(super) fn sleep(&mut self, sleeper: Sleeper, deadline: Option<Instant>) {
        let mut wires = std::mem::take(&mut self.state.wires);
        if wires.arm(&mut self.state.engine) {
            self.state.wires = wires;
            return;
        }
        wires.add_bell(self.turns.mailbox.bell());
        if sleeper == Sleeper::ProgressThread {
            wires.add_bell(self.turns.nudge.as_fd());
        }
        let wake = self.state.engine.next_tick().into_iter().chain(deadline).min();
        let timeout = wake.map(|wake| wake.saturating_duration_since(self.now));
        self.state.asleep = Some(sleeper);
        MutexGuard::unlocked(&mut self.state, || wires.wait(timeout));
        self.state.asleep.take_if(|asleep| *asleep == sleeper);
        if !self.state.panicked && wires.wake(&mut self.state.engine) {
            if sleeper == Sleeper::ProgressThread {
                self.turns.nudge.clear();
            }
            // Once a caller has taken over, the bell is for that caller.
            if sleeper == Sleeper::Caller || !self.state.driven {
                self.turns.mailbox.hush();
            }
        }
        self.state.wires = wires;
    }
}

impl State {
    fn clocks(&self) -> Clocks {
        Clocks { now: Instant::now(), working: self.working, reducing: self.engine.reducing() }
    }

    fn end_trace(&mut self) -> Clocks {
        self.traced -= 1;
        if self.traced == 0 {
            self.engine.time_reductions(None);
        }
        self.clocks()
    }
}
