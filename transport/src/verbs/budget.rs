//! How a rank divides the memory that it may lock among its links.
//!
//! Every link may have one stream of the smallest size. Further rails and longer rings are paid for from a pool, which
//! is small enough to leave room for other links, for repairs and for registered buffers.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use crate::connection::MAX_VERBS_RAILS;

/// The pool is half of `ulimit -l`, and at most this.
const MAX_POOL_BYTES: u64 = 32 << 20;
/// The pool is divided among at most this many links, since few jobs keep more of them busy.
const BUSY_LINKS: usize = 16;
/// About what an adapter pins for a queue pair.
const PAIR_BYTES: usize = 64 << 10;

/// The buffers of one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sizes {
    pub(super) ring: usize,
    pub(super) staging: usize,
}

/// A count of bytes or of links, to which each [`Claim`] adds while it lives.
#[derive(Default)]
pub(super) struct Tally(Arc<AtomicUsize>);

pub(super) struct Claim(Arc<AtomicUsize>, usize);

pub(super) struct Pool {
    bytes: usize,
    claimed: Tally,
}

/// The memory that one link may lock. A link keeps its share through repairs, so that it keeps its rails.
pub struct Share(Claim);

impl Sizes {
    /// With these, 16 links over eight adapters fit in the usual `ulimit -l` of 8 MiB.
    pub(super) const SMALL: Self = Self { ring: 256 << 10, staging: 128 << 10 };
    const MEDIUM: Self = Self { ring: 512 << 10, staging: 256 << 10 };
    /// This ring holds 20 µs of 400 Gbit/s, which is several round trips.
    const LARGE: Self = Self { ring: 1 << 20, staging: 512 << 10 };
    /// For a stream that only tests its route.
    pub(super) const TRIAL: Self = Self { ring: 32 << 10, staging: 32 << 10 };

    /// An estimate of the memory that a stream locks.
    pub(super) const fn locked(self) -> usize {
        self.ring + self.staging + PAIR_BYTES
    }
}

impl Tally {
    pub(super) fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub(super) fn claim(&self, amount: usize) -> Claim {
        self.0.fetch_add(amount, Relaxed);
        Claim(Arc::clone(&self.0), amount)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Pool {
    pub(super) fn new(lock_limit: Option<u64>) -> Self {
        let bytes = lock_limit.map_or(MAX_POOL_BYTES, |limit| MAX_POOL_BYTES.min(limit / 2));
        Self { bytes: bytes as usize, claimed: Tally::default() }
    }

    /// The share of a new link, as one of `links`. With 0, the link gets only the least.
    pub(super) fn share(&self, links: usize) -> Share {
        let left = self.bytes.saturating_sub(self.claimed.get());
        let even = self.bytes.checked_div(links.min(BUSY_LINKS)).unwrap_or(0);
        Share(self.claimed.claim(left.min(even)))
    }
}

impl Share {
    /// The most rails that it pays for.
    pub(super) fn rails(&self) -> usize {
        (self.0.1 / Sizes::SMALL.locked()).clamp(1, MAX_VERBS_RAILS)
    }

    /// The buffers of each of `rails` rails.
    pub(super) fn sizes(&self, rails: usize) -> Sizes {
        let fits = |sizes: &Sizes| rails * sizes.locked() <= self.0.1;
        [Sizes::LARGE, Sizes::MEDIUM].into_iter().find(fits).unwrap_or(Sizes::SMALL)
    }
}

/// How many bytes this process may lock, unless there is no limit.
pub fn lock_limit() -> Option<u64> {
    let (soft, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (soft != RLIM_INFINITY).then_some(soft)
}

/// The same, unless this process has `CAP_IPC_LOCK`, as pods that use RDMA often do. The kernel heeds that only in the
/// first user namespace.
pub(super) fn binding_lock_limit() -> Option<u64> {
    let read = |file| std::fs::read_to_string(file).unwrap_or_default();
    let has_capability = read("/proc/self/status").lines().any(|line| {
        let mask = line.strip_prefix("CapEff:").map(|mask| u64::from_str_radix(mask.trim(), 16));
        matches!(mask, Some(Ok(mask)) if mask >> 14 & 1 == 1)
    });
    let is_first_namespace =
        read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
    lock_limit().filter(|_| !(has_capability && is_first_namespace))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::shared_queue::QUEUE_BYTES;

    #[test]
    fn up_to_sixteen_links_over_eight_adapters_fit_in_the_usual_limit() {
        for (peers, ports) in (1..=16).flat_map(|peers| [(peers, 1), (peers, 8)]) {
            let pool = Pool::new(Some(8 << 20));
            let shares = Vec::from_iter((0..peers).map(|_| pool.share(peers)));
            let locked = |share: &Share| {
                let rails = share.rails().min(ports);
                rails * share.sizes(rails).locked()
            };
            assert!(
                shares.iter().map(locked).sum::<usize>() + 8 * QUEUE_BYTES <= 8 << 20,
                "{peers}"
            );
        }
    }

    #[test]
    fn few_links_get_long_rings_or_many_rails_and_the_pool_gets_its_memory_back() {
        let usual = Pool::new(Some(8 << 20)).share(1);
        assert_eq!(
            (usual.rails(), usual.sizes(2), usual.sizes(8)),
            (8, Sizes::LARGE, Sizes::SMALL)
        );
        let pool = Pool::new(None);
        let shares = Vec::from_iter((0..17).map(|_| pool.share(1000)));
        assert_eq!((shares[15].rails(), shares[15].sizes(1)), (4, Sizes::LARGE));
        assert_eq!((shares[16].rails(), shares[16].sizes(1)), (1, Sizes::SMALL));
        drop(shares);
        assert_eq!(pool.share(1000).rails(), 4);
    }
}
