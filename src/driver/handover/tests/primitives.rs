//! The primitives on loom. No wait times out by itself, so a lost wake-up is a deadlock.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use loom::sync::atomic::{AtomicBool, AtomicU64};
use loom::sync::{Condvar, Mutex, MutexGuard};

use crate::driver::Spin;
use crate::driver::handover::primitives::{Counter, EventFd, Flag, Parker, Primitives};

pub(super) enum Loom {}

/// Loom's guard cannot release its mutex for a time, so this one holds none meanwhile.
pub(super) struct LoomGuard<'a, T> {
    mutex: &'a Mutex<T>,
    held: Option<MutexGuard<'a, T>>,
}

impl Primitives for Loom {
    type Mutex<T> = Mutex<T>;
    type MutexGuard<'a, T: 'a> = LoomGuard<'a, T>;
    type Condvar = Condvar;
    type Flag = AtomicBool;
    type Counter = AtomicU64;
    type Parker = Monitor<Wakes>;
    type EventFd = Descriptor;

    const INTERVALS_BEFORE_SUSPEND: u32 = 1;

    /// Each reading is a whole spin later than the last, so an idle driver spins once and then sleeps.
    fn now() -> Instant {
        // All of loom's threads run on the test's own.
        thread_local!(static NOW: Cell<Instant> = Cell::new(Instant::now()));
        NOW.replace(NOW.get() + Spin::UNCROWDED.limit)
    }

    /// Loom tries the other threads when the lock is taken again. Its own yield would force them to run.
    fn yield_now() {}

    fn mutex<T>(value: T) -> Mutex<T> {
        Mutex::new(value)
    }

    fn lock<T>(mutex: &Mutex<T>) -> LoomGuard<'_, T> {
        LoomGuard { mutex, held: Some(mutex.lock().unwrap()) }
    }

    fn try_lock<T>(mutex: &Mutex<T>) -> Option<LoomGuard<'_, T>> {
        mutex.try_lock().ok().map(|held| LoomGuard { mutex, held: Some(held) })
    }

    fn unlocked<T>(guard: &mut LoomGuard<'_, T>, work: impl FnOnce()) {
        guard.held = None;
        work();
        guard.held = Some(guard.mutex.lock().unwrap());
    }

    fn bump<T>(guard: &mut LoomGuard<'_, T>) {
        Self::unlocked(guard, || {});
    }

    fn wait<T>(condvar: &Condvar, guard: &mut LoomGuard<'_, T>, _: Option<Duration>) {
        guard.held = Some(condvar.wait(guard.held.take().unwrap()).unwrap());
    }

    fn notify_all(condvar: &Condvar) {
        condvar.notify_all();
    }
}

impl<T> Deref for LoomGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.held.as_ref().unwrap()
    }
}

impl<T> DerefMut for LoomGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_mut().unwrap()
    }
}

impl Flag for AtomicBool {
    fn load(&self, order: Ordering) -> bool {
        self.load(order)
    }

    /// Loom 0.7 can lose a store that races with a swap, which no ordering allows. It orders two swaps.
    fn store(&self, value: bool, order: Ordering) {
        self.swap(value, order);
    }

    fn swap(&self, value: bool, order: Ordering) -> bool {
        self.swap(value, order)
    }
}

impl Counter for AtomicU64 {
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }
}

/// A value that threads can wait on.
#[derive(Default)]
pub(super) struct Monitor<T> {
    value: Mutex<T>,
    changed: Condvar,
    /// Spares loom the orders of notifications that nobody hears. It is used only under the mutex.
    awaited: Cell<bool>,
}

impl<T> Monitor<T> {
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut value = self.value.lock().unwrap();
        let result = change(&mut value);
        if self.awaited.take() {
            self.changed.notify_all();
        }
        result
    }

    pub(super) fn wait_until(&self, mut ready: impl FnMut(&mut T) -> bool) {
        let mut value = self.value.lock().unwrap();
        while !ready(&mut value) {
            self.awaited.set(true);
            value = self.changed.wait(value).unwrap();
        }
    }
}

/// What can end a park.
#[derive(Default)]
pub(super) struct Wakes {
    unparked: bool,
    /// How many more parks may time out.
    pub(super) timeouts: u32,
    /// Whether the thread has ever parked with no timeout.
    pub(super) was_suspended: bool,
}

impl Parker for Monitor<Wakes> {
    fn park(&self, timeout: Option<Duration>) {
        self.wait_until(|wakes| {
            wakes.was_suspended |= timeout.is_none();
            if std::mem::take(&mut wakes.unparked) {
                return true;
            }
            let times_out = timeout.is_some() && wakes.timeouts > 0;
            wakes.timeouts -= u32::from(times_out);
            times_out
        });
    }

    fn unpark(&self) {
        self.update(|wakes| wakes.unparked = true);
    }
}

/// An eventfd, as one bit in a set of those that are readable.
#[derive(Clone)]
pub(super) struct Descriptor {
    readable: Rc<Monitor<u8>>,
    pub(super) bit: u8,
}

impl Descriptor {
    /// Descriptors that can be polled together.
    pub(super) fn several<const N: usize>() -> [Self; N] {
        let readable = Rc::<Monitor<u8>>::default();
        std::array::from_fn(|index| Self { readable: Rc::clone(&readable), bit: 1 << index })
    }

    /// Waits until this one or one of `others` is readable, and returns the bits of those that are. As in
    /// the kernel, a descriptor that is cleared before the thread has looked leaves the thread asleep.
    pub(super) fn poll_with(&self, others: u8) -> u8 {
        let mut ready = 0;
        self.readable.wait_until(|readable| {
            ready = *readable & (self.bit | others);
            ready != 0
        });
        ready
    }
}

impl EventFd for Descriptor {
    fn wake(&self) {
        self.readable.update(|readable| *readable |= self.bit);
    }

    fn clear(&self) {
        *self.readable.value.lock().unwrap() &= !self.bit;
    }
}
