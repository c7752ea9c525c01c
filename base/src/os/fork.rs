//! Keeping a forked child out of its parent's job.
//!
//! A child inherits every socket. If it kept them, the parent's death would close no connection
//! and go unnoticed until the heartbeats ran out. So the child closes its copies at once, with no
//! `shutdown`, which would act on the parent's too.
//!
//! The values that own those descriptors still exist in the child, where they must never be used or dropped. Their
//! owners check an [`Epoch`] to find out that they are in a child.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst};

use nix::libc;

/// One bit for each descriptor below Linux's default `nr_open`. A handler that runs after `fork`
/// may take no lock, hence the atomics.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Identifies the process in which a value was made.
#[derive(Clone, Copy, Debug)]
pub struct Epoch(u32);

impl Epoch {
    /// The current process.
    pub fn now() -> Self {
        install();
        Self(FORKS.load(SeqCst))
    }

    /// False in a child that was forked since [`now`](Self::now).
    #[inline]
    pub fn is_current(self) -> bool {
        FORKS.load(SeqCst) == self.0
    }
}

/// A static value of which each process has its own. A forked child starts again from the default,
/// so it inherits no lock that is held, and no record of threads that it does not have.
#[derive(Debug)]
pub struct PerProcess<T> {
    current: AtomicPtr<(Epoch, T)>,
    /// Makes this `Sync` only if `T` is.
    shared: PhantomData<T>,
}

impl<T: Default> PerProcess<T> {
    /// No value yet.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), shared: PhantomData }
    }

    /// This process's value, which is made at its first use and never dropped.
    pub fn get(&'static self) -> &'static T {
        loop {
            let seen = self.current.load(SeqCst);
            // SAFETY: the pointer is null or that of a box which is never freed or lent mutably.
            if let Some((epoch, value)) = unsafe { seen.as_ref() }
                && epoch.is_current()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Epoch::now(), T::default())));
            if self.current.compare_exchange(seen, fresh, SeqCst, SeqCst).is_err() {
                // SAFETY: the box was made just above, and no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// While this exists, a forked child closes the descriptor. It must be dropped before the
/// descriptor is closed, so declare it first in a struct that holds both.
#[derive(Debug)]
pub struct CloseInChild(usize);

impl CloseInChild {
    /// Marks `descriptor`.
    pub fn mark(descriptor: &impl AsFd) -> Self {
        install();
        let number = descriptor.as_fd().as_raw_fd() as usize;
        if let Some(word) = MARKED.get(number / 64) {
            WORDS_IN_USE.fetch_max(number / 64 + 1, SeqCst);
            word.fetch_or(1 << (number % 64), SeqCst);
        }
        Self(number)
    }
}

impl Drop for CloseInChild {
    fn drop(&mut self) {
        if let Some(word) = MARKED.get(self.0 / 64) {
            word.fetch_and(!(1 << (self.0 % 64)), SeqCst);
        }
    }
}

fn install() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: `in_child` is a plain function that uses only atomics and `close`, both of which
        // are allowed in the child of a threaded process.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, SeqCst);
    for (index, word) in MARKED.iter().enumerate().take(WORDS_IN_USE.load(SeqCst)) {
        let bits = word.swap(0, SeqCst);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: a marked descriptor is open and ours. Its owner is either on a thread that
            // does not exist in the child, or behind a handle that checks its `Epoch` and then
            // neither uses nor drops it.
            unsafe { libc::close((index * 64 + bit) as libc::c_int) };
        }
    }
}
