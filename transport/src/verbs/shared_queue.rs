//! A completion queue that several streams share. The stream that polls it records each completion for its owner.

use std::io;
use std::sync::Arc;

use bytemuck::Zeroable;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::abi;
use super::credits::{Arrival, RECEIVE_DEPTH, SEND_DEPTH};
use super::device::{CompletionQueue, Device};

/// Adapters round a queue's length up to a power of two, after adding an entry of their own.
const ENTRIES: usize = 1024 - 1;
/// What an adapter pins for a queue.
pub(super) const QUEUE_BYTES: usize = 64 * (ENTRIES + 1);
/// How many streams may share a queue. It then cannot overflow, even if all fail and flush every request.
const SLOTS: usize = ENTRIES / (SEND_DEPTH + RECEIVE_DEPTH) as usize;

pub(super) struct SharedQueue {
    pub(super) completions: Arc<CompletionQueue>,
    state: Mutex<State>,
}

struct State {
    slots: FxHashMap<u64, Report>,
    /// Ids are never reused, since a stream's completions may arrive after it is dropped.
    next_id: u64,
    /// Whether an event has been asked for and not yet taken.
    armed: bool,
    batch: [abi::Wc; 32],
}

/// All that has happened to a stream since it last asked.
pub(super) struct Report {
    /// The peer's writes, in order. There are no more of them than posted receives.
    pub(super) arrivals: Vec<Arrival>,
    /// How many of our signalled writes have completed.
    pub(super) completions: u32,
    /// The status of a request that failed.
    pub(super) failure: Option<u32>,
}

/// One stream's share of a queue. Its requests carry its `id`.
pub(super) struct Slot {
    pub(super) queue: Arc<SharedQueue>,
    pub(super) id: u64,
}

impl Report {
    pub(super) fn new() -> Self {
        Self { arrivals: Vec::with_capacity(RECEIVE_DEPTH as usize), completions: 0, failure: None }
    }

    fn is_empty(&self) -> bool {
        self.arrivals.is_empty() && self.completions == 0 && self.failure.is_none()
    }
}

impl SharedQueue {
    pub(super) fn new(device: &Arc<Device>) -> io::Result<Arc<Self>> {
        let completions = Arc::new(CompletionQueue::new(device, ENTRIES)?);
        let batch = [abi::Wc::zeroed(); 32];
        let state = State { slots: FxHashMap::default(), next_id: 0, armed: false, batch };
        Ok(Arc::new(Self { completions, state: Mutex::new(state) }))
    }

    /// Takes a slot, unless all are taken.
    pub(super) fn slot(self: Arc<Self>) -> Option<Slot> {
        let mut state = self.state.lock();
        let id = (state.slots.len() < SLOTS).then_some(state.next_id)?;
        state.next_id += 1;
        state.slots.insert(id, Report::new());
        drop(state);
        Some(Slot { queue: self, id })
    }

    fn drain(&self, State { slots, batch, .. }: &mut State) -> io::Result<()> {
        loop {
            let room = batch.len();
            let completions = self.completions.poll(batch)?;
            for completion in completions {
                let Some(report) = slots.get_mut(&completion.wr_id) else {
                    continue;
                };
                match (completion.status, completion.opcode) {
                    (abi::WC_SUCCESS, abi::WC_RECV_RDMA_WITH_IMM) => {
                        let (len, immediate) =
                            (completion.byte_len, u32::from_be(completion.imm_data));
                        report.arrivals.push(Arrival { len, immediate });
                    }
                    (abi::WC_SUCCESS, _) => report.completions += 1,
                    // The other requests are flushed after the one that failed, and may be reported before it.
                    (status, _)
                        if report.failure.is_none_or(|first| first == abi::WC_WR_FLUSH_ERR) =>
                    {
                        report.failure = Some(status);
                    }
                    _ => {}
                }
            }
            if completions.len() < room {
                return Ok(());
            }
        }
    }
}

impl Slot {
    /// Returns whether anything has happened since the last call, and if so puts it in `report`.
    pub(super) fn poll(&self, report: &mut Report) -> io::Result<bool> {
        let mut state = self.queue.state.lock();
        self.queue.drain(&mut state)?;
        let Some(ours) = state.slots.get_mut(&self.id).filter(|ours| !ours.is_empty()) else {
            return Ok(false);
        };
        std::mem::swap(ours, report);
        ours.arrivals.clear();
        (ours.completions, ours.failure) = (0, None);
        Ok(true)
    }

    /// Makes the descriptor readable at the next completion of any stream, even if another stream polls that
    /// completion. Poll once more before sleeping.
    pub(super) fn arm(&self) -> io::Result<()> {
        let mut state = self.queue.state.lock();
        let was_armed = std::mem::replace(&mut state.armed, true);
        if was_armed { Ok(()) } else { self.queue.completions.notify() }
    }

    /// Takes the event that made the descriptor readable.
    pub(super) fn woken(&self) {
        let mut state = self.queue.state.lock();
        state.armed = state.armed && !self.queue.completions.take_event();
    }
}

impl Drop for Slot {
    /// The stream's queue pair must be dropped first, so that its last completions can be drained here.
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        let _ = self.queue.drain(&mut state);
        state.slots.remove(&self.id);
    }
}
