//! What the streams on one adapter share: its context, its completion queues and the user's registered buffers.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use super::device::{Device, Region};
use super::shared_queue::{ENTRY_BYTES, SharedQueue, Slot};

/// About what an adapter pins for a queue pair.
const PAIR_BYTES: usize = 64 << 10;

/// The buffers of one link.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) ring: usize,
    pub(super) staging: usize,
    /// The entries of a completion queue, which several links share.
    pub(super) queue: usize,
}

/// An open adapter, and what its streams share.
pub(super) struct Adapter {
    pub(super) device: Arc<Device>,
    queues: Mutex<Vec<Weak<SharedQueue>>>,
    /// The user's registered buffers, keyed by end address. Each value has the start address.
    pub(super) buffers: RwLock<BTreeMap<usize, (usize, Region)>>,
}

impl Sizes {
    /// An estimate of the memory that `links` links lock, over `adapters` adapters.
    pub(super) fn locked(self, links: usize, adapters: usize) -> u64 {
        let queues = links.min(adapters + links / SharedQueue::slots(self.queue));
        (queues * self.queue * ENTRY_BYTES + links * (self.ring + self.staging + PAIR_BYTES)) as u64
    }
}

impl Adapter {
    pub(super) fn new(device: Arc<Device>) -> Self {
        Self { device, queues: Mutex::default(), buffers: RwLock::default() }
    }

    /// Takes a slot in one of the adapter's completion queues, and creates a queue if all are full.
    pub(super) fn slot(&self, entries: usize) -> io::Result<Slot> {
        let mut queues = self.queues.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        if let Some(slot) = queues.iter().find_map(|queue| queue.upgrade()?.slot()) {
            return Ok(slot);
        }
        let queue = SharedQueue::new(&self.device, entries)?;
        queues.push(Arc::downgrade(&queue));
        queue.slot().ok_or_else(|| io::Error::other("a new completion queue has no room"))
    }

    /// The first range of `bytes` that the user has registered, and its local key.
    pub(super) fn registered(&self, bytes: &[u8]) -> Option<(Range<usize>, u32)> {
        let (Range { start, end }, buffers) = (addresses(bytes), self.buffers.read());
        let (&last, (first, region)) = buffers.range(start + 1..).next()?;
        (*first < end)
            .then(|| (first.saturating_sub(start)..last.min(end) - start, region.local_key))
    }

    pub(super) fn registered_bytes(&self) -> usize {
        self.buffers.read().iter().map(|(end, (start, _))| end - start).sum()
    }
}

pub(super) fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr() as usize..bytes.as_ptr() as usize + bytes.len()
}
