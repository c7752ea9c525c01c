//! One rank's engine lock under loom, and the things that a model's threads do to it.

use std::rc::Rc;

use loom::thread::{self, JoinHandle};
use ringway_base::Fault;

use super::fake::{Connection, FakeEngine, Op, Record};
use super::primitives::{Descriptor, Loom, Monitor};
use crate::driver::Mailbox;
use crate::driver::handover::EngineLock;

pub(super) struct Rank {
    pub(super) lock: EngineLock<FakeEngine, Loom>,
    pub(super) connection: Rc<Connection>,
    pub(super) record: Rc<Record>,
}

/// Lets a thread wait for something without calling the rank, and so without driving.
#[derive(Clone, Default)]
pub(super) struct Latch(Rc<Monitor<bool>>);

/// Runs `model` in every order of its threads that has up to so many preemptions.
/// `LOOM_MAX_PREEMPTIONS` overrides that number.
pub(super) fn explore(preemptions: usize, model: impl Fn(&Rc<Rank>) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(move || {
        let [eventfd, interrupt, doorbell] = Descriptor::several();
        let (connection, record) = (Rc::new(Connection::new(doorbell)), Rc::default());
        let engine = FakeEngine::new(Rc::clone(&connection), Rc::clone(&record));
        let lock = EngineLock::from_parts(
            engine,
            Mailbox::with_eventfd(eventfd),
            interrupt,
            crate::driver::Spin::UNCROWDED,
        );
        let rank = Rc::new(Rank { lock, connection, record });
        model(&rank);
        assert_eq!(rank.record.violations.take(), [""; 0]);
    });
}

impl Rank {
    /// A blocking call.
    pub(super) fn call(&self, op: Op) -> Result<(), Fault> {
        self.lock.with(|guard| {
            guard.state.driven.submit(op, None);
            guard.wait_until(|engine| engine.has_ended(op), None)?;
            assert!(guard.state.driven.has_ended(op));
            Ok(())
        })
    }

    /// Starts an unattended operation.
    pub(super) fn start(&self, op: Op, callback: impl FnOnce() + 'static) {
        let started = self.lock.with(|guard| {
            guard.state.driven.submit(op, Some(Box::new(callback)));
            Ok(())
        });
        started.unwrap();
    }

    /// Starts an unattended operation, whose callback opens the latch.
    pub(super) fn start_latched(&self, op: Op) -> Latch {
        let latch = Latch::default();
        self.start(op, latch.opener());
        latch
    }

    pub(super) fn post(&self, event: u8) {
        self.lock.mailbox.post(event);
    }

    /// Lets this many more of the progress thread's idle intervals time out. No other interval does.
    pub(super) fn allow_intervals(&self, intervals: u32) {
        self.lock.parker.update(|wakes| wakes.timeouts += intervals);
    }

    pub(super) fn spawn(self: &Rc<Self>, body: impl FnOnce(&Self) + 'static) -> JoinHandle<()> {
        let rank = Rc::clone(self);
        thread::spawn(move || body(&rank))
    }

    /// Runs `body` beside the progress thread, which it then stops and joins.
    pub(super) fn with_progress_thread(self: &Rc<Self>, body: impl FnOnce()) {
        let progress = self.spawn(|rank| rank.lock.run_progress_thread());
        body();
        self.lock.stop();
        progress.join().unwrap();
    }
}

impl Latch {
    pub(super) fn opener(&self) -> impl FnOnce() + use<> {
        let open = Rc::clone(&self.0);
        move || open.update(|open| *open = true)
    }

    pub(super) fn wait(&self) {
        self.0.wait_until(|open| *open);
    }
}
