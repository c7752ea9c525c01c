//! What a staged buffer shares with the threads that work for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::{Condvar, Mutex, MutexGuard};
use ringway_base::Fault;
use ringway_base::os::fork::Epoch;

use crate::pool::Buffer;

/// Adjacent bytes of a buffer, on the host.
pub(crate) struct Piece {
    /// Where it begins in the buffer.
    pub(crate) offset: usize,
    /// Its address on the device.
    pub(crate) address: u64,
    pub(crate) host: Buffer,
    /// Whether it is copied to the host, and whether it is copied back.
    pub(crate) read: bool,
    pub(crate) written: bool,
}

pub(crate) fn total_bytes(pieces: &[Piece]) -> usize {
    pieces.iter().map(|piece| piece.host.len()).sum()
}

#[derive(Default)]
pub(crate) struct Shared {
    state: Mutex<State>,
    idle: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    /// How many of the buffer's streams are still running earlier work.
    pub(crate) busy_streams: usize,
    /// The windows that have reached the host.
    pub(crate) fetched: BTreeMap<u64, Vec<Piece>>,
    /// The bytes that have yet to get back to the device.
    pub(crate) storing: usize,
    pub(crate) failure: Option<Fault>,
    /// Set while the engine waits.
    pub(crate) waker: Option<Waker>,
    /// How many windows the driver may be copying.
    copying: usize,
    fenced: bool,
}

/// Dropping this ends a buffer's staging: it waits for the copies that have begun, and prevents new ones.
pub struct Fence(pub(crate) Arc<Shared>, pub(crate) Epoch);

/// While this exists, a copy may touch the device's memory, and dropping the [`Fence`] waits.
pub(crate) struct CopyGuard(Arc<Shared>);

impl Shared {
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Notes how some work has ended, and wakes the engine if it waits.
    pub(crate) fn report(&self, result: Result<(), Fault>, note: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        match result {
            Ok(()) => note(&mut state),
            Err(fault) => drop(state.failure.get_or_insert(fault)),
        }
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Allows a copy to start, unless the call has ended or failed.
    pub(crate) fn begin_copy(self: &Arc<Self>) -> Option<CopyGuard> {
        let mut state = self.lock();
        (!state.fenced && state.failure.is_none()).then(|| {
            state.copying += 1;
            CopyGuard(Arc::clone(self))
        })
    }
}

impl Drop for CopyGuard {
    fn drop(&mut self) {
        self.0.lock().copying -= 1;
        self.0.idle.notify_all();
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // A forked child has no copiers to wait for.
        if self.1.is_current() {
            let mut state = self.0.lock();
            state.fenced = true;
            self.0.idle.wait_while(&mut state, |state| state.copying > 0);
            state.fetched.clear();
        }
    }
}
