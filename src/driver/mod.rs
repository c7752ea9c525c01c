//! The threads that drive a rank's engine.
//!
//! To *drive* the engine is to move its bytes and hand it events and the time. One thread at a time drives, for
//! all operations of the rank. A blocked caller drives if there is one, so that a call needs no switch of
//! threads; further callers wait until their operation ends or the driver leaves. When no caller has come for a
//! while, the progress thread drives, so that credits, mismatch checks and the closing of links go on.

mod handover;
mod mailbox;
mod spin;
mod submit;
mod trace;
mod tracker;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::AcqRel, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use handover::EngineLock;
pub(crate) use mailbox::Mailbox;
use parking_lot::Mutex;
use ringway_base::{Fault, FaultKind, Log, os};
use ringway_collectives::choice::Shape;
use ringway_control::plane::Requests;
use ringway_engine::{BusyKey, GroupKey, Health, Origin, Successor};
use ringway_transport::connection::RailTraffic;
pub(crate) use spin::Spin;
use submit::RawBuffers;
pub(crate) use submit::{Continuation, InFlight, Options, Part, Parts};
pub(crate) use trace::is_tracing;
use tracker::OperationIds;

use crate::{Counters, LinkCounters, RailCounters, RailState, Transport};

/// How long a failed call waits for the control plane to send the failure to the other ranks.
const FAILURE_FLUSH_TIMEOUT: Duration = Duration::from_millis(100);

/// The engine, as the driver runs it: on buffers whose lifetime has been erased.
type Engine = ringway_engine::Engine<RawBuffers>;

/// A rank's engine behind its lock, and the progress thread. All of the rank's groups share one.
pub(crate) struct Driver {
    me: u32,
    lock: Arc<EngineLock>,
    progress: Mutex<Option<JoinHandle<()>>>,
    open_groups: AtomicUsize,
    requests: Option<Requests>,
}

/// A group's key in the engine, and whether the group has been closed.
pub(crate) struct GroupSlot {
    key: GroupKey,
    /// Changed and read under the engine lock, so that `key` is never used after the group has been removed.
    closed: AtomicBool,
}

/// The group that another is made from, and how.
pub(crate) type Parent<'a> = (&'a GroupSlot, fn(GroupKey) -> Origin);

/// How an operation ended: a collective's number in its group or a receive's sender, and the result.
pub(crate) type Ended = (u64, Result<(), Fault>);

impl Driver {
    /// Without `requests` there is no control plane and no peer, so the progress thread starts only when it is
    /// needed.
    pub(crate) fn start(
        engine: Engine,
        me: u32,
        spin: Spin,
        mailbox: Arc<Mailbox>,
        requests: Option<Requests>,
        log: Log,
    ) -> Result<Self, Fault> {
        let has_peers = requests.is_some();
        let lock = EngineLock::new(engine, mailbox, requests.clone(), spin, log);
        let lock = Arc::new(lock.map_err(|error| os::refused("make an eventfd", &error))?);
        let driver = Self { me, lock, progress: Mutex::default(), open_groups: 0.into(), requests };
        if has_peers {
            driver.start_progress_thread()?;
        }
        Ok(driver)
    }

    /// Does nothing if the thread is running already.
    fn start_progress_thread(&self) -> Result<(), Fault> {
        if self.lock.has_progress_thread() {
            return Ok(());
        }
        let mut progress = self.progress.lock();
        if progress.is_none() {
            let lock = Arc::clone(&self.lock);
            let thread = thread::Builder::new().name("ringway-progress".into());
            let thread = thread.spawn(move || lock.run_progress_thread());
            let thread = thread.map_err(|error| os::refused("start a thread", &error))?;
            self.lock.set_progress_thread(progress.insert(thread).thread().clone());
        }
        Ok(())
    }

    /// Makes a group. Fails if `parent` has been closed, since the rank may then be leaving the job.
    pub(crate) fn open(
        &self,
        parent: Option<Parent<'_>>,
        members: Arc<[u32]>,
        rank: u32,
        shape: Shape,
    ) -> Result<GroupSlot, Fault> {
        self.lock.with(|guard| {
            let origin =
                parent.map_or(Ok(Origin::World), |(slot, origin)| slot.key().map(origin))?;
            self.open_groups.fetch_add(1, Relaxed);
            let key = guard.engine().open(origin, members, rank, shape);
            Ok(GroupSlot { key, closed: AtomicBool::new(false) })
        })
    }

    /// Refuses further calls on a group, and waits for its started operations. Returns the group's health, and
    /// whether it was the rank's last group. Call this once, and then call [`close`](Self::close).
    pub(crate) fn retire(&self, slot: &GroupSlot) -> (Health, bool) {
        let health = self.lock.with(|guard| {
            slot.closed.store(true, Relaxed);
            if !thread::panicking() {
                guard.drain(slot.key)?;
            }
            Ok(guard.engine().retire(slot.key, thread::panicking()))
        });
        // Count down only after the wait, so that another thread does not close the links during it.
        let was_last = self.open_groups.fetch_sub(1, AcqRel) == 1;
        (health.unwrap_or(Health::Failed), was_last)
    }

    /// How many groups have not been retired.
    pub(crate) fn open_groups(&self) -> usize {
        self.open_groups.load(Relaxed)
    }

    /// Removes a retired group, and returns its failure if it had one.
    pub(crate) fn close(&self, slot: &GroupSlot) -> Result<(), Fault> {
        self.lock.with(|guard| guard.engine().close(slot.key).map_or(Ok(()), Err))
    }

    pub(crate) fn check(&self, slot: &GroupSlot) -> Result<(), Fault> {
        self.lock.with(|guard| guard.engine().failure(slot.key()?).cloned().map_or(Ok(()), Err))
    }

    pub(crate) fn in_progress(&self, slot: &GroupSlot) -> usize {
        self.lock.with(|guard| Ok(guard.engine().in_progress(slot.key()?))).unwrap_or(0)
    }

    /// Fails a group on every rank. If `fault` quotes this rank's first failure, the group fails with that
    /// first failure instead.
    pub(crate) fn abort(&self, slot: &GroupSlot, fault: Fault) {
        self.with_group(slot, |engine, key, _| {
            let fault = match engine.cause().filter(|cause| fault.text.contains(cause.cause())) {
                Some(cause) => cause
                    .clone()
                    .note(format_args!("after that failure, rank {} aborted this group", self.me)),
                None => fault,
            };
            engine.abort(key, fault);
        });
    }

    /// Waits until a failure has been sent to the other ranks, since a program may exit as soon as it gets the
    /// error.
    #[inline]
    fn flush_failure(&self, result: &Result<(), Fault>) {
        if let (Err(_), Some(requests)) = (result, &self.requests) {
            requests.flush(FAILURE_FLUSH_TIMEOUT);
        }
    }

    /// As [`ringway_engine::Engine::shrink`], until the members have agreed.
    pub(crate) fn shrink(
        &self,
        slot: &GroupSlot,
        timeout: Option<Duration>,
        has_formed: bool,
    ) -> Result<Successor, Fault> {
        let (result, successor) = self.lock.with(|guard| {
            let now = guard.now();
            let op_id =
                guard.engine().shrink(slot.key()?, timeout, has_formed, RawBuffers::default(), now);
            let (_, result) = guard.finish(OperationIds(op_id, None))?;
            let key = slot.key().or_else(|closed| result.clone().and(Err(closed)))?;
            if result.as_ref().is_err_and(|fault| fault.kind != FaultKind::Argument) {
                guard.engine().give_up(key);
            }
            Ok((result, guard.engine().successor(key)))
        })?;
        self.flush_failure(&result);
        result.map(|()| successor)
    }

    pub(crate) fn begin_busy(&self, label: &str) -> Option<BusyKey> {
        self.with_engine(|engine, _| engine.begin_busy(label))
    }

    pub(crate) fn end_busy(&self, key: BusyKey) {
        self.with_engine(|engine, now| engine.end_busy(key, now));
    }

    pub(crate) fn counters(&self) -> Result<Counters, Fault> {
        self.lock.with(|guard| {
            let rail = |RailTraffic { path, medium, sent, received, is_up, .. }| RailCounters {
                state: if is_up { RailState::Up } else { RailState::Down },
                path,
                transport: Transport::of(medium),
                sent,
                received,
            };
            let links = guard.engine().traffic().into_iter().map(|(peer, link)| LinkCounters {
                repairs: link.repairs,
                peer: peer as usize,
                rails: link.rails.into_iter().map(rail).collect(),
            });
            Ok(Counters {
                calls: guard.engine().submitted(),
                waiting: guard.waited(),
                links: links.collect(),
            })
        })
    }

    /// Fails in a forked child, where the engine's threads and descriptors do not exist.
    pub(crate) fn check_process(&self) -> Result<(), Fault> {
        self.lock.check_process()
    }

    /// Says goodbye on every link, unless that is done, and returns the peers that have not answered by `deadline`.
    pub(crate) fn leave(&self, deadline: Instant) -> Result<BTreeSet<u32>, Fault> {
        self.lock.with(|guard| {
            let now = guard.now();
            guard.engine().leave(now);
            guard.wait(|engine| engine.open_links().next().is_none(), Some(deadline))?;
            Ok(guard.engine().open_links().collect())
        })
    }

    /// Ends the progress thread, and closes whatever links are left.
    pub(crate) fn stop(&self) {
        self.lock.stop();
        if let Some(thread) = self.progress.lock().take() {
            thread.thread().unpark();
            // The progress thread may itself be running this, if it has freed a user's buffer that held the
            // last handle.
            if thread.thread().id() != thread::current().id() {
                let _ = thread.join();
            }
        }
        self.with_engine(|engine, _| engine.hang_up());
    }

    /// Runs `act`, which does not wait, under the engine lock. Returns `None` after a panic or in a forked child.
    fn with_engine<T>(&self, act: impl FnOnce(&mut Engine, Instant) -> T) -> Option<T> {
        let outcome = self.lock.with(|guard| {
            let now = guard.now();
            Ok(act(guard.engine(), now))
        });
        outcome.ok()
    }

    /// As [`with_engine`](Self::with_engine), but does nothing if the group has been closed.
    fn with_group(&self, slot: &GroupSlot, act: impl FnOnce(&mut Engine, GroupKey, Instant)) {
        self.with_engine(|engine, now| slot.key().map(|key| act(engine, key, now)));
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.stop();
    }
}

impl GroupSlot {
    /// A slot that takes the place of this one, which must not be used again.
    pub(crate) fn successor(&self) -> Self {
        Self { key: self.key, closed: self.closed.load(Relaxed).into() }
    }

    fn key(&self) -> Result<GroupKey, Fault> {
        self.open_key().ok_or_else(|| Fault::new(FaultKind::Closed, "the group has been closed"))
    }

    #[inline]
    fn open_key(&self) -> Option<GroupKey> {
        (!self.closed.load(Relaxed)).then_some(self.key)
    }
}
