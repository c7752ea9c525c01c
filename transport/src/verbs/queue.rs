//! A completion queue that several streams share. Whoever polls it sorts the news for all.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bytemuck::Zeroable;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::abi;
use super::device::{Completions, Device};
use super::ledger::{News, RECEIVE_DEPTH, SEND_DEPTH};

/// What an adapter pins for an entry.
pub(super) const ENTRY_BYTES: usize = 64;

pub(super) struct Queue {
    pub(super) completions: Arc<Completions>,
    seats: usize,
    state: Mutex<State>,
}

struct State {
    seats: FxHashMap<u64, Report>,
    /// Never used twice, since a stream's completions may outlast it.
    next_id: u64,
    /// Whether an event has been asked for and not yet taken.
    armed: bool,
    batch: [abi::Wc; 32],
}

/// All that has happened to a stream since it last asked.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Report {
    pub(super) news: News,
    /// The status of a request that failed.
    pub(super) failure: Option<u32>,
}

/// One stream's share of a queue. Its requests carry its `id`.
pub(super) struct Seat {
    pub(super) queue: Arc<Queue>,
    pub(super) id: u64,
}

impl Queue {
    /// With no more streams than this it cannot overflow, even if all fail and flush every request.
    pub(super) fn seats(entries: usize) -> usize {
        (entries - 1) / (SEND_DEPTH + RECEIVE_DEPTH) as usize
    }

    /// `entries` is a power of two. Adapters round up to one, after adding an entry of their own.
    pub(super) fn new(device: &Arc<Device>, entries: usize) -> io::Result<Arc<Self>> {
        let completions = Arc::new(Completions::new(device, entries - 1)?);
        let batch = [abi::Wc::zeroed(); 32];
        let state = State { seats: FxHashMap::default(), next_id: 0, armed: false, batch };
        Ok(Arc::new(Self { completions, seats: Self::seats(entries), state: Mutex::new(state) }))
    }

    /// A seat, unless all are taken.
    pub(super) fn seat(self: Arc<Self>) -> Option<Seat> {
        let mut state = self.state.lock();
        let id = (state.seats.len() < self.seats).then_some(state.next_id)?;
        state.next_id += 1;
        state.seats.insert(id, Report::default());
        drop(state);
        Some(Seat { queue: self, id })
    }

    fn drain(&self, State { seats, batch, .. }: &mut State) -> io::Result<()> {
        loop {
            let room = batch.len();
            let completions = self.completions.poll(batch)?;
            for completion in completions {
                let Some(Report { news, failure }) = seats.get_mut(&completion.wr_id) else {
                    continue;
                };
                match (completion.status, completion.opcode) {
                    (abi::WC_SUCCESS, abi::WC_RECV_RDMA_WITH_IMM) => {
                        news.arrived(completion.byte_len, u32::from_be(completion.imm_data));
                    }
                    (abi::WC_SUCCESS, _) => news.completions += 1,
                    // The others are flushed after the one that failed, and may be reported before it.
                    (status, _) if failure.is_none_or(|first| first == abi::WC_WR_FLUSH_ERR) => {
                        *failure = Some(status);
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

impl Seat {
    pub(super) fn poll(&self) -> io::Result<Report> {
        let mut state = self.queue.state.lock();
        self.queue.drain(&mut state)?;
        Ok(state.seats.get_mut(&self.id).map(std::mem::take).unwrap_or_default())
    }

    /// Has the descriptor become readable at the next completion of any stream, whoever polls it. Poll once
    /// more before sleeping.
    pub(super) fn arm(&self) -> io::Result<()> {
        let mut state = self.queue.state.lock();
        if std::mem::replace(&mut state.armed, true) {
            Ok(())
        } else {
            self.queue.completions.notify()
        }
    }

    /// The descriptor was readable.
    pub(super) fn woken(&self) {
        let mut state = self.queue.state.lock();
        state.armed = state.armed && !self.queue.completions.take_event();
    }
}

impl AsFd for Seat {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.completions.as_fd()
    }
}

impl Drop for Seat {
    /// Its queue pair must be gone, so that what it left in the queue can be cleared out.
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        let _ = self.queue.drain(&mut state);
        state.seats.remove(&self.id);
    }
}
