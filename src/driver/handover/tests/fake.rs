//! An engine of a few operations and one connection, which records every violation of the protocol that it
//! sees.

use std::cell::{Cell, RefCell};
use std::panic::resume_unwind;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use loom::sync::atomic::AtomicBool;

use super::primitives::{Descriptor, Loom};
use crate::driver::handover::{Driven, EventFd};

/// An operation, named for what ends it. A model starts each at most once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Op {
    /// The next pump.
    Send,
    /// A pump after the peer has written.
    Receive,
    /// The event with this number.
    Event(u8),
    /// Nothing.
    Stalled,
    /// Nothing, and the next pump panics.
    Panic,
}

pub(super) type Callback = Box<dyn FnOnce()>;

/// Like a ring in shared memory, it has a doorbell that a woken sleeper clears.
pub(super) struct Connection {
    written: AtomicBool,
    doorbell: Descriptor,
}

impl Connection {
    pub(super) fn new(doorbell: Descriptor) -> Self {
        Self { written: AtomicBool::new(false), doorbell }
    }

    pub(super) fn write_from_peer(&self) {
        self.written.store(true, Release);
        self.doorbell.wake();
    }
}

/// What the engine has seen. An assertion in the engine would be caught like any other panic.
#[derive(Default)]
pub(super) struct Record {
    pub(super) violations: RefCell<Vec<&'static str>>,
    pub(super) panic_hooks: Cell<u32>,
}

pub(super) struct FakeEngine {
    connection: Rc<Connection>,
    record: Rc<Record>,
    /// Each with its callback, if it is unattended.
    in_flight: Vec<(Op, Option<Callback>)>,
    ended: Vec<Op>,
    published: usize,
    callbacks: Vec<Callback>,
    caller_sleeps: bool,
    /// What the hook for a panic defers.
    pub(super) after_panic: Option<Callback>,
    pub(super) hook_panics: bool,
}

pub(super) struct PollSet {
    doorbell: Descriptor,
    eventfds: u8,
    ready: u8,
    for_caller: bool,
}

/// Unwinds without printing.
pub(super) fn panic_quietly() -> ! {
    resume_unwind(Box::new(()))
}

impl FakeEngine {
    pub(super) fn new(connection: Rc<Connection>, record: Rc<Record>) -> Self {
        Self {
            connection,
            record,
            in_flight: Vec::new(),
            ended: Vec::new(),
            published: 0,
            callbacks: Vec::new(),
            caller_sleeps: false,
            after_panic: None,
            hook_panics: false,
        }
    }

    pub(super) fn submit(&mut self, op: Op, callback: Option<Callback>) {
        self.touch();
        self.in_flight.push((op, callback));
    }

    pub(super) fn has_ended(&self, op: Op) -> bool {
        self.touch();
        self.ended.contains(&op)
    }

    fn awaits(&self, op: Op) -> bool {
        !self.has_ended(op) && self.in_flight.iter().any(|(theirs, _)| *theirs == op)
    }

    fn can_receive(&self) -> bool {
        self.awaits(Op::Receive) && self.connection.written.load(Acquire)
    }

    fn touch(&self) {
        self.require(self.record.panic_hooks.get() == 0, "the engine was touched after a panic");
    }

    fn drive(&self) {
        self.touch();
        self.require(!self.caller_sleeps, "two threads drove at once");
    }

    fn require(&self, holds: bool, violation: &'static str) {
        if !holds {
            self.record.violations.borrow_mut().push(violation);
        }
    }
}

impl Driven<Loom> for FakeEngine {
    type Event = u8;
    type Callback = Callback;
    type PollSet = PollSet;

    fn handle(&mut self, events: impl Iterator<Item = u8>, _: Instant) {
        self.touch();
        self.ended.extend(events.map(Op::Event));
    }

    fn next_tick(&self) -> Option<Instant> {
        self.touch();
        None
    }

    fn tick(&mut self, _: Instant) {
        self.require(false, "a tick came that was not due");
    }

    fn pump(&mut self, _: Instant) -> bool {
        self.drive();
        if self.awaits(Op::Panic) {
            panic_quietly();
        }
        let sent = self.awaits(Op::Send).then_some(Op::Send);
        let received = self.can_receive().then_some(Op::Receive);
        self.ended.extend(sent.into_iter().chain(received));
        sent.or(received).is_some()
    }

    fn publish(&mut self) -> bool {
        self.touch();
        let ended = self.in_flight.extract_if(.., |(op, _)| self.ended.contains(op));
        self.callbacks.extend(ended.filter_map(|(_, callback)| callback));
        std::mem::replace(&mut self.published, self.ended.len()) != self.published
    }

    fn has_unattended(&self) -> bool {
        self.touch();
        self.in_flight.iter().any(|(_, callback)| callback.is_some())
    }

    fn count_idle(&mut self, _: Duration) {
        self.touch();
    }

    fn has_callbacks(&self) -> bool {
        !self.callbacks.is_empty()
    }

    fn take_callbacks(&mut self) -> Vec<Callback> {
        std::mem::take(&mut self.callbacks)
    }

    fn arm(&mut self, eventfd: &Descriptor, interrupt: Option<&Descriptor>) -> Option<PollSet> {
        self.drive();
        if self.can_receive() {
            return None;
        }
        self.caller_sleeps = interrupt.is_none();
        Some(PollSet {
            doorbell: self.connection.doorbell.clone(),
            eventfds: eventfd.bit | interrupt.map_or(0, |interrupt| interrupt.bit),
            ready: 0,
            for_caller: self.caller_sleeps,
        })
    }

    fn poll(set: &mut PollSet, _: Option<Duration>) {
        set.ready = set.doorbell.poll_with(set.eventfds);
    }

    fn disarm(&mut self, set: PollSet) -> bool {
        self.touch();
        self.caller_sleeps &= !set.for_caller;
        if set.ready & set.doorbell.bit != 0 {
            set.doorbell.clear();
        }
        set.ready & set.eventfds != 0
    }

    fn on_panic(&mut self) {
        self.require(self.record.panic_hooks.get() == 0, "the hook for a panic ran twice");
        self.record.panic_hooks.set(self.record.panic_hooks.get() + 1);
        self.callbacks.extend(self.after_panic.take());
        if self.hook_panics {
            panic_quietly();
        }
    }
}
