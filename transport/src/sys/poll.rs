//! Sleeping until one of several descriptors is ready.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use nix::libc;

/// Descriptors to wait for, each with a key.
///
/// The set keeps only the descriptors' numbers, so that a thread can sleep without holding their owner's lock. If
/// one is closed meanwhile, the worst result is a needless wake-up. Unlike `epoll`, `poll` adds no cost to arriving
/// packets while no thread sleeps.
#[derive(Debug)]
pub struct PollSet<K> {
    descriptors: Vec<libc::pollfd>,
    keys: Vec<K>,
}

/// What a descriptor is waited for. An error or a hang-up ends any wait.
#[derive(Clone, Copy, Debug)]
pub struct Interest {
    /// Something to read.
    pub read: bool,
    /// Room to write.
    pub write: bool,
}

impl Interest {
    /// Only something to read.
    pub const READ: Self = Self { read: true, write: false };
}

impl<K> Default for PollSet<K> {
    fn default() -> Self {
        Self { descriptors: Vec::new(), keys: Vec::new() }
    }
}

impl<K: Copy> PollSet<K> {
    /// Empties the set.
    pub fn clear(&mut self) {
        self.descriptors.clear();
        self.keys.clear();
    }

    /// Adds a descriptor to wait for.
    pub fn add(&mut self, key: K, descriptor: BorrowedFd<'_>, Interest { read, write }: Interest) {
        let events = if read { libc::POLLIN } else { 0 } | if write { libc::POLLOUT } else { 0 };
        self.descriptors.push(libc::pollfd { fd: descriptor.as_raw_fd(), events, revents: 0 });
        self.keys.push(key);
    }

    /// Waits for at most `timeout`, rounded up to a millisecond. A signal ends the wait early.
    pub fn wait(&mut self, timeout: Option<Duration>) {
        let millis = timeout.map_or(-1, |timeout| {
            timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(libc::c_int::MAX)
        });
        let (start, len) = (self.descriptors.as_mut_ptr(), self.descriptors.len());
        // SAFETY: the pointer and length are those of a live vector, of which `poll` writes only
        // `revents`. It does nothing to the descriptors, so they need not be open.
        unsafe { libc::poll(start, len as libc::nfds_t, millis) };
    }

    /// The keys of those that the last wait found ready, in either direction, or broken.
    pub fn ready(&self) -> impl Iterator<Item = K> {
        let ready =
            |(descriptor, key): (&libc::pollfd, &K)| (descriptor.revents != 0).then_some(*key);
        self.descriptors.iter().zip(&self.keys).filter_map(ready)
    }
}
