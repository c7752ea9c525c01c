//! The real engine behind the lock, with its connections, its started operations and its timing.
//!
//! Nothing here decides which thread drives, sleeps or is woken. An operation that reaches the engine
//! from here does so through a [`Guard`], whose holder publishes the change.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::Thread;
use std::time::{Duration, Instant};

use ringway_base::{Fault, Log};
use ringway_control::plane::{Event, Request, Requests};
use ringway_engine::{Call, GroupKey, Operation, OperationId, PlainCall};
use ringway_transport::sys::Waker;

use super::poller::Poller;
use super::{Driven, EngineLock, Guard, Primitives, System};
use crate::driver::trace::Clocks;
use crate::driver::tracker::{OperationIds, Tracker};
use crate::driver::{Ended, Engine, GroupSlot, Mailbox, RawBuffers, Spin};

pub(in crate::driver) struct EngineState {
    engine: Engine,
    poller: Poller,
    tracker: Tracker,
    requests: Option<Requests>,
    log: Log,
    /// How many operations had ended when the waiting callers were last woken.
    published: u64,
    /// How long callers have driven with nothing to move.
    waited: Duration,
    /// How many operations are being traced, and the time spent moving and reducing while any was.
    traced: usize,
    working: Duration,
    /// The engine's total time in reductions, as last read.
    reducing: Duration,
}

impl EngineLock {
    pub(in crate::driver) fn new(
        engine: Engine,
        mailbox: Arc<Mailbox>,
        requests: Option<Requests>,
        spin: Spin,
        log: Log,
    ) -> io::Result<Self> {
        let state = EngineState {
            engine,
            poller: Poller::default(),
            tracker: Tracker::default(),
            requests,
            log,
            published: 0,
            waited: Duration::ZERO,
            traced: 0,
            working: Duration::ZERO,
            reducing: Duration::ZERO,
        };
        Ok(Self::from_parts(state, mailbox, Waker::new()?, spin))
    }

    /// Whether an operation has ended; if not, `waker` is woken when it has. Unlike [`with`](Self::with), this
    /// does not preempt the progress thread. `waiting` says that the program is waiting for the operation.
    pub(in crate::driver) fn has_ended(
        &self,
        op_ids: OperationIds,
        waker: Option<&std::task::Waker>,
        waiting: bool,
    ) -> bool {
        if self.check_process().is_err() {
            return true;
        }
        // Wakers are the user's code, so they are cloned and dropped outside the lock.
        let mut waker = waker.cloned();
        let ended = self.peek(|state| {
            if let Some(tracked) = state.tracker.find(op_ids).filter(|_| waker.is_some()) {
                std::mem::swap(&mut tracked.waker, &mut waker);
            }
            op_ids.iter().filter(|_| waiting).for_each(|op_id| state.engine.note_waiting(op_id));
            op_ids.have_ended(&state.engine)
        });
        ended.unwrap_or(true)
    }

    /// Runs a call by the engine's short cut and returns `None`; or else has `submit` run it under the same hold on the
    /// lock. The short cut spins with the lock held, so it is not taken while other operations may need driving.
    #[inline]
    pub(in crate::driver) fn run_plain<'a>(
        &self,
        slot: &GroupSlot,
        job: (Call, &'a [u8], &'a mut [u8]),
        submit: impl FnOnce(&mut Guard<'_>, (Call, &'a [u8], &'a mut [u8])) -> Result<Ended, Fault>,
    ) -> Option<Result<Ended, Fault>> {
        let short_cut =
            |state: &mut EngineState,
             is_asleep,
             (call, input, output): &mut (Call, &[u8], &mut [u8])| {
                let Some(key) = slot.open_key().filter(|_| is_asleep || state.engine.is_idle())
                else {
                    return false;
                };
                let mut waited = Duration::ZERO;
                let keep_waiting = self.spin.on_short_cut(&mut waited);
                let has_succeeded = state.engine.take_short_cut(
                    key,
                    &mut PlainCall { call, input, output },
                    keep_waiting,
                );
                if !waited.is_zero() {
                    state.waited += waited;
                }
                has_succeeded
            };
        self.with_short_cut(job, short_cut, submit)
    }

    pub(in crate::driver) fn has_progress_thread(&self) -> bool {
        self.parker.get().is_some()
    }

    /// Records the thread that runs [`run_progress_thread`](Self::run_progress_thread). Until then, nothing
    /// unparks that thread.
    pub(in crate::driver) fn set_progress_thread(&self, thread: Thread) {
        let _ = self.parker.set(thread);
    }
}

impl Guard<'_> {
    pub(in crate::driver) fn engine(&mut self) -> &mut Engine {
        &mut self.state.driven.engine
    }

    pub(in crate::driver) fn tracker(&mut self) -> (&mut Tracker, &mut Engine) {
        let EngineState { tracker, engine, .. } = &mut self.state.driven;
        (tracker, engine)
    }

    pub(in crate::driver) fn waited(&self) -> Duration {
        self.state.driven.waited
    }

    /// Waits for an operation, and takes its outcome, after which its ids are invalid. If it has two parts, the
    /// outcome is that of the first part to have failed, or else of the second part.
    pub(in crate::driver) fn finish(&mut self, op_ids: OperationIds) -> Result<Ended, Fault> {
        self.wait_for(op_ids, None)?;
        let mut ended = (0, Ok(()));
        for outcome in op_ids.iter().filter_map(|op_id| self.engine().outcome(op_id)) {
            if ended.1.is_ok() {
                ended = (outcome.number, outcome.result);
            }
        }
        Ok(ended)
    }

    /// Returns when an operation has ended or `deadline` has passed.
    pub(in crate::driver) fn wait_for(
        &mut self,
        op_ids: OperationIds,
        deadline: Option<Instant>,
    ) -> Result<(), Fault> {
        op_ids.iter().for_each(|op_id| self.engine().note_waiting(op_id));
        self.wait(|engine| op_ids.have_ended(engine), deadline)
    }

    /// Waits for the started operations of a group that other ranks may be counting on.
    pub(in crate::driver) fn drain(&mut self, group: GroupKey) -> Result<(), Fault> {
        let drained = |state: &EngineState| !state.tracker.has_outstanding(group, &state.engine);
        self.state.driven.engine.begin_closing(group, self.now);
        while !drained(&self.state.driven)
            && !self.state.driven.engine.should_abandon_closing(group, self.now)
        {
            let look_again = self.now() + Duration::from_secs(1);
            self.wait_until(drained, Some(look_again))?;
        }
        Ok(())
    }

    /// Returns when `done` holds or `deadline` has passed, driving the engine if no other caller is.
    pub(in crate::driver) fn wait(
        &mut self,
        done: impl Fn(&Engine) -> bool,
        deadline: Option<Instant>,
    ) -> Result<(), Fault> {
        self.wait_until(|state| done(&state.engine), deadline)
    }

    /// Starts timing an operation. [`end_trace`](Self::end_trace) must follow.
    pub(in crate::driver) fn begin_trace(&mut self) -> Clocks {
        let state = &mut self.state.driven;
        state.traced += 1;
        state.reducing = state.engine.time_reductions(Some(System::now));
        state.clocks()
    }

    /// Stops timing an operation. This is safe after a wait that failed because another thread panicked.
    pub(in crate::driver) fn end_trace(&mut self) -> Clocks {
        if self.state.panicked { self.state.driven.clocks() } else { self.state.driven.end_trace() }
    }

    /// Submits an operation, and counts the time that this takes as spent moving bytes.
    #[inline]
    pub(in crate::driver) fn submit(
        &mut self,
        key: GroupKey,
        operation: Operation,
        buffers: RawBuffers,
    ) -> OperationId {
        let (state, now) = (&mut self.state.driven, self.now);
        let start = state.start_timer();
        let id = state.engine.submit(key, operation, buffers, now);
        state.stop_timer(start);
        id
    }
}

impl Driven<System> for EngineState {
    type Event = Event;
    type Callback = Box<dyn FnOnce() + Send>;
    type PollSet = Poller;

    fn handle(&mut self, events: impl Iterator<Item = Event>, now: Instant) {
        events.for_each(|event| self.engine.handle(event, now));
        self.engine.poll_memory();
    }

    #[inline]
    fn next_tick(&self) -> Option<Instant> {
        self.engine.next_tick()
    }

    fn tick(&mut self, now: Instant) {
        self.engine.tick(now);
        self.engine.take_warnings().into_iter().for_each(|warning| self.log.warn(warning));
    }

    #[inline]
    fn pump(&mut self, now: Instant) -> bool {
        let start = self.start_timer();
        let moved = self.poller.pump(&mut self.engine, now);
        self.stop_timer(start.filter(|_| moved));
        moved
    }

    fn publish(&mut self) -> bool {
        let mut changed = false;
        while std::mem::replace(&mut self.published, self.engine.ended()) != self.published
            || self.tracker.changed
        {
            self.tracker.changed = false;
            for (trace, number, error) in self.tracker.process_ended(&mut self.engine) {
                let clocks = self.end_trace();
                let end = move || trace.end(clocks, number, error.as_deref());
                self.tracker.callbacks.push(Box::new(end));
            }
            changed = true;
        }
        while let Some(request) = self.engine.request() {
            if let Some(requests) = &self.requests {
                requests.send(request);
            }
        }
        changed
    }

    #[inline]
    fn has_unattended(&self) -> bool {
        self.tracker.any_unattended()
    }

    #[inline]
    fn count_idle(&mut self, time: Duration) {
        self.waited += time;
    }

    #[inline]
    fn has_callbacks(&self) -> bool {
        !self.tracker.callbacks.is_empty()
    }

    fn take_callbacks(&mut self) -> Vec<Self::Callback> {
        std::mem::take(&mut self.tracker.callbacks)
    }

    fn arm(&mut self, eventfd: &Waker, interrupt: Option<&Waker>) -> Option<Poller> {
        if self.poller.arm(&mut self.engine) {
            return None;
        }
        self.poller.add_eventfd(eventfd.as_fd());
        interrupt.into_iter().for_each(|fd| self.poller.add_eventfd(fd.as_fd()));
        Some(std::mem::take(&mut self.poller))
    }

    fn poll(poller: &mut Poller, timeout: Option<Duration>) {
        poller.wait(timeout);
    }

    fn disarm(&mut self, poller: Poller) -> bool {
        self.poller = poller;
        self.poller.wake(&mut self.engine)
    }

    fn on_panic(&mut self) {
        let fault = self.engine.halt();
        self.tracker.halt();
        self.requests.iter().for_each(|requests| requests.send(Request::Quit(fault.clone())));
    }
}

impl EngineState {
    /// The time, if any operation is being traced.
    #[inline]
    fn start_timer(&self) -> Option<Instant> {
        (self.traced > 0).then(System::now)
    }

    #[inline]
    fn stop_timer(&mut self, start: Option<Instant>) {
        if let Some(start) = start {
            self.working += System::now() - start;
        }
    }

    fn end_trace(&mut self) -> Clocks {
        self.traced -= 1;
        self.reducing = self.engine.time_reductions((self.traced > 0).then_some(System::now));
        self.clocks()
    }

    fn clocks(&self) -> Clocks {
        Clocks { now: System::now(), working: self.working, reducing: self.reducing }
    }
}
