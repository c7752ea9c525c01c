//! What the streams on one adapter share: its context, its completion queues and the user's registered buffers.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use super::device::{Device, Region};
use super::shared_queue::{QUEUE_BYTES, SharedQueue, Slot};

/// An open adapter, and what its streams share.
pub(super) struct Adapter {
    pub(super) device: Arc<Device>,
    queues: Mutex<Vec<Weak<SharedQueue>>>,
    /// The user's registered buffers, keyed by end address. Each value has the start address.
    pub(super) buffers: RwLock<BTreeMap<usize, (usize, Region)>>,
}

/// The part of some bytes that lies in a registered buffer.
pub(super) struct RegisteredPart {
    pub(super) range: Range<usize>,
    pub(super) local_key: u32,
    pub(super) remote_key: u32,
}

impl Adapter {
    pub(super) fn new(device: Arc<Device>) -> Self {
        Self { device, queues: Mutex::default(), buffers: RwLock::default() }
    }

    /// Takes a slot in one of the adapter's completion queues, and creates a queue if all are full.
    pub(super) fn slot(&self) -> io::Result<Slot> {
        let mut queues = self.queues.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        if let Some(slot) = queues.iter().find_map(|queue| queue.upgrade()?.slot()) {
            return Ok(slot);
        }
        let queue = SharedQueue::new(&self.device)?;
        queues.push(Arc::downgrade(&queue));
        queue.slot().ok_or_else(|| io::Error::other("a new completion queue has no room"))
    }

    /// The first part of `bytes` that the user has registered.
    pub(super) fn registered(&self, bytes: &[u8]) -> Option<RegisteredPart> {
        let (Range { start, end }, buffers) = (addresses(bytes), self.buffers.read());
        let (&last, &(first, Region { local_key, remote_key, .. })) =
            buffers.range(start + 1..).next()?;
        let range = first.saturating_sub(start)..last.min(end) - start;
        (first < end).then_some(RegisteredPart { range, local_key, remote_key })
    }

    /// The memory that its completion queues and the registered buffers lock.
    pub(super) fn locked_bytes(&self) -> usize {
        let buffers: usize = self.buffers.read().iter().map(|(end, (start, _))| end - start).sum();
        buffers
            + QUEUE_BYTES
                * self.queues.lock().iter().filter(|queue| queue.strong_count() > 0).count()
    }
}

pub(super) fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr() as usize..bytes.as_ptr() as usize + bytes.len()
}
