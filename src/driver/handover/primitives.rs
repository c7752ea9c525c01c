//! The locks, atomics, wake-ups and clock that the hand-over protocol is written against.
//!
//! [`System`] is the only implementation outside the tests, and all calls to it are static.

use std::ops::DerefMut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use ringway_base::clock;
use ringway_transport::sys::Waker;

pub(crate) trait Primitives {
    type Mutex<T>;
    type MutexGuard<'a, T: 'a>: DerefMut<Target = T>;
    type Condvar: Default;
    type Flag: Flag;
    type Counter: Counter;
    type Parker: Parker;
    type EventFd: EventFd;

    /// The progress thread suspends itself after one caller has driven through this many idle intervals.
    const INTERVALS_BEFORE_SUSPEND: u32;

    fn now() -> Instant;
    fn yield_now();

    fn mutex<T>(value: T) -> Self::Mutex<T>;
    fn lock<T>(mutex: &Self::Mutex<T>) -> Self::MutexGuard<'_, T>;
    fn try_lock<T>(mutex: &Self::Mutex<T>) -> Option<Self::MutexGuard<'_, T>>;
    /// Releases the mutex while `work` runs.
    fn unlocked<T>(guard: &mut Self::MutexGuard<'_, T>, work: impl FnOnce());
    /// Lets a thread that waits for the mutex have it first.
    fn bump<T>(guard: &mut Self::MutexGuard<'_, T>);

    fn wait<T>(
        condvar: &Self::Condvar,
        guard: &mut Self::MutexGuard<'_, T>,
        timeout: Option<Duration>,
    );
    fn notify_all(condvar: &Self::Condvar);
}

/// An `AtomicBool`.
pub(crate) trait Flag: Default {
    fn load(&self, order: Ordering) -> bool;
    fn store(&self, value: bool, order: Ordering);
    fn swap(&self, value: bool, order: Ordering) -> bool;
}

/// An `AtomicU64`.
pub(crate) trait Counter: Default {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
}

/// Parks one thread. An `unpark` that comes early ends the next `park`.
pub(crate) trait Parker: Default {
    fn park(&self, timeout: Option<Duration>);
    fn unpark(&self);
}

/// Ends every poll that includes it, from `wake` until `clear`.
pub(crate) trait EventFd {
    fn wake(&self);
    fn clear(&self);
}

/// The operating system's threads and clock.
pub(crate) enum System {}

impl Primitives for System {
    type Mutex<T> = Mutex<T>;
    type MutexGuard<'a, T: 'a> = MutexGuard<'a, T>;
    type Condvar = Condvar;
    type Flag = AtomicBool;
    type Counter = AtomicU64;
    type Parker = OnceLock<Thread>;
    type EventFd = Waker;

    const INTERVALS_BEFORE_SUSPEND: u32 = 25;

    /// The driver reads the time only here.
    #[inline]
    fn now() -> Instant {
        clock::now()
    }

    fn yield_now() {
        thread::yield_now();
    }

    fn mutex<T>(value: T) -> Mutex<T> {
        Mutex::new(value)
    }

    #[inline]
    fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock()
    }

    fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
        mutex.try_lock()
    }

    #[inline]
    fn unlocked<T>(guard: &mut MutexGuard<'_, T>, work: impl FnOnce()) {
        MutexGuard::unlocked(guard, work);
    }

    #[inline]
    fn bump<T>(guard: &mut MutexGuard<'_, T>) {
        MutexGuard::bump(guard);
    }

    fn wait<T>(condvar: &Condvar, guard: &mut MutexGuard<'_, T>, timeout: Option<Duration>) {
        match timeout {
            Some(timeout) => _ = condvar.wait_for(guard, timeout),
            None => condvar.wait(guard),
        }
    }

    #[inline]
    fn notify_all(condvar: &Condvar) {
        condvar.notify_all();
    }
}

impl Flag for AtomicBool {
    #[inline]
    fn load(&self, order: Ordering) -> bool {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: bool, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn swap(&self, value: bool, order: Ordering) -> bool {
        self.swap(value, order)
    }
}

impl Counter for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }
}

/// The cell holds the thread that parks, once that thread has been started.
impl Parker for OnceLock<Thread> {
    fn park(&self, timeout: Option<Duration>) {
        timeout.map_or_else(thread::park, thread::park_timeout);
    }

    fn unpark(&self) {
        self.get().into_iter().for_each(Thread::unpark);
    }
}

impl EventFd for Waker {
    fn wake(&self) {
        self.wake();
    }

    fn clear(&self) {
        self.clear();
    }
}
