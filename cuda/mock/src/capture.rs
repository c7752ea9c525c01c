//! While any stream captures a graph, only a thread whose mode is relaxed may wait for an event.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::status::{Error, Result, Status, call, require};

const RELAXED: u32 = 2;

static CAPTURES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(0) };
}

pub fn begin() {
    CAPTURES.fetch_add(1, SeqCst);
}

pub fn end() {
    CAPTURES.fetch_sub(1, SeqCst);
}

pub fn check() -> Result<()> {
    require(MODE.get() == RELAXED || CAPTURES.load(SeqCst) == 0, Error::Capturing)
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status {
    *mode = MODE.replace(*mode);
    call(|| Ok(()))
}
