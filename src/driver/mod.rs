//! The threads that drive a rank's engine.
//!
//! One thread at a time drives it, for everyone. A blocked caller does if there is one, so that a
//! call costs no hand-off; further callers wait for their outcome or their turn. When no caller has
//! come for a while, the progress thread does, so that credits, comparisons and goodbyes go on.

mod handover;
mod loan;
mod mailbox;
mod trace;
mod watchers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use handover::EngineLock;
pub(crate) use loan::{Flight, Job, Jobs, Loan, Sequel};
pub(crate) use mailbox::Mailbox;
use parking_lot::Mutex;
use ringway_collectives::choice::Shape;
use ringway_collectives::engine::{Engine, GroupKey, Origin, RailTraffic, WorkKey};
use ringway_transport::control::Requests;
use ringway_transport::{Fault, FaultKind, Log, sys};
use watchers::Tickets;

use crate::{Counters, LinkCounters, RailCounters, Transport};

pub(crate) struct Driver {
    me: u32,
    lock: Arc<EngineLock>,
    progress: Mutex<Option<JoinHandle<()>>>,
    open_groups: AtomicUsize,
}

/// A group's place in the engine.
pub(crate) struct Seat {
    key: GroupKey,
    /// Changed and read under the engine's lock, so that `key` is never used stale.
    closed: AtomicBool,
}

/// The group that another is made from, and how.
pub(crate) type Parent<'a> = (&'a Seat, fn(GroupKey) -> Origin);

/// A collective's number in its group, or a receive's peer; and its result.
pub(crate) type Ended = (u64, Result<(), Fault>);

/// What retiring a group found.
pub(crate) struct Retired {
    pub(crate) failed: bool,
    /// Whether it was the rank's last group.
    pub(crate) was_last: bool,
}

impl Driver {
    /// With no control plane there are no peers, and so no progress thread until it is needed. Ranks
    /// are `crowded` if they outnumber cores.
    pub(crate) fn start(
        engine: Engine<Loan>,
        me: u32,
        crowded: bool,
        mailbox: Arc<Mailbox>,
        requests: Option<Requests>,
        log: Log,
    ) -> Result<Self, Fault> {
        let has_peers = requests.is_some();
        let lock = EngineLock::new(engine, mailbox, requests, crowded, log);
        let lock = Arc::new(lock.map_err(|error| sys::refused("make an eventfd", &error))?);
        let driver =
            Self { me, lock, progress: Mutex::new(None), open_groups: AtomicUsize::new(0) };
        if has_peers {
            driver.start_progress_thread()?;
        }
        Ok(driver)
    }

    /// Does nothing if it has been started before.
    fn start_progress_thread(&self) -> Result<(), Fault> {
        if self.lock.has_progress_thread() {
            return Ok(());
        }
        let mut progress = self.progress.lock();
        if progress.is_none() {
            let lock = Arc::clone(&self.lock);
            let thread = thread::Builder::new().name("ringway-progress".into());
            let thread = thread.spawn(move || lock.run_progress_thread());
            let thread = thread.map_err(|error| sys::refused("start a thread", &error))?;
            self.lock.set_progress_thread(progress.insert(thread).thread().clone());
        }
        Ok(())
    }

    /// Makes a group, unless `parent` has been closed: the rank may then be leaving.
    pub(crate) fn open(
        &self,
        parent: Option<Parent<'_>>,
        members: Arc<[u32]>,
        rank: u32,
        shape: Shape,
    ) -> Result<Seat, Fault> {
        self.lock.with(|guard| {
            let origin =
                parent.map_or(Ok(Origin::World), |(seat, origin)| seat.key().map(origin))?;
            self.open_groups.fetch_add(1, Relaxed);
            Ok(Seat {
                key: guard.engine().open(origin, members, rank, shape),
                closed: AtomicBool::new(false),
            })
        })
    }

    /// Takes no more calls for a group, and gives its started ones `patience` to end. It is
    /// called once, and [`close`](Self::close) follows.
    pub(crate) fn retire(&self, seat: &Seat, patience: Duration) -> Retired {
        let mut last = None;
        let mut count = || {
            *last.get_or_insert_with(|| {
                seat.closed.store(true, Relaxed);
                self.open_groups.fetch_sub(1, Relaxed) == 1
            })
        };
        let failed = self.lock.with(|guard| {
            count();
            if !thread::panicking() {
                guard.settle(seat.key, guard.now() + patience)?;
            }
            Ok(guard.engine().retire(seat.key, thread::panicking()))
        });
        Retired { failed: failed.unwrap_or(true), was_last: count() }
    }

    /// Removes a retired group, and returns its failure if it had one.
    pub(crate) fn close(&self, seat: &Seat) -> Result<(), Fault> {
        self.lock.with(|guard| guard.engine().close(seat.key).map_or(Ok(()), Err))
    }

    pub(crate) fn abort(&self, seat: &Seat, fault: Fault) {
        let _ = self.lock.with(|guard| seat.key().map(|key| guard.engine().abort(key, fault)));
    }

    /// Returns the survivors in order: each one's old rank, and how many calls it has completed.
    pub(crate) fn shrink(
        &self,
        seat: &Seat,
        timeout: Option<Duration>,
    ) -> Result<Vec<(u32, u64)>, Fault> {
        self.lock.with(|guard| {
            let now = guard.now();
            let ticket = guard.engine().shrink(seat.key()?, timeout, Loan::default(), now);
            guard.finish(Tickets(ticket, None))?.1?;
            Ok(guard.engine().survivors(seat.key()?))
        })
    }

    pub(crate) fn begin_work(&self, label: &str) -> Option<WorkKey> {
        self.lock.with(|guard| Ok(guard.engine().begin_work(label))).ok()
    }

    pub(crate) fn end_work(&self, key: WorkKey) {
        let _ = self.lock.with(|guard| {
            let now = guard.now();
            guard.engine().end_work(key, now);
            Ok(())
        });
    }

    pub(crate) fn counters(&self) -> Result<Counters, Fault> {
        self.lock.with(|guard| {
            let rail = |RailTraffic { path, medium, sent, received }| RailCounters {
                path,
                transport: Transport::of(medium),
                sent,
                received,
            };
            let links = guard.engine().traffic().into_iter().map(|(peer, rails)| LinkCounters {
                peer: peer as usize,
                rails: rails.into_iter().map(rail).collect(),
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

    /// Says goodbye on every link, and returns the peers that have not answered by `deadline`.
    pub(crate) fn leave(&self, deadline: Instant) -> Result<Vec<u32>, Fault> {
        self.lock.with(|guard| {
            guard.engine().leave();
            guard.wait(|engine, _| engine.rails().len() == 0, Some(deadline))?;
            Ok(guard.engine().linked())
        })
    }

    /// Ends the progress thread, and closes whatever links are left.
    pub(crate) fn stop(&self) {
        self.lock.stop();
        if let Some(thread) = self.progress.lock().take() {
            thread.thread().unpark();
            // It may be the one dropping the last handle, which a user's buffer can hold.
            if thread.thread().id() != thread::current().id() {
                let _ = thread.join();
            }
        }
        let _ = self.lock.with(|guard| {
            guard.engine().hang_up();
            Ok(())
        });
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Seat {
    fn key(&self) -> Result<GroupKey, Fault> {
        match self.closed.load(Relaxed) {
            false => Ok(self.key),
            true => Err(Fault::new(FaultKind::Closed, "the group has been closed")),
        }
    }
}
