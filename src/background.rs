//! Blocking work on a thread of its own, for callers that run on an async runtime.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use ringway_base::os::{self, fork::PerProcess};
use tokio::sync::oneshot;

use crate::{Error, Result};

/// How long a new job waits for the groups that are closing, whose ports it may need.
const PORTS_TIMEOUT: Duration = Duration::from_secs(5);

static OF_PROCESS: PerProcess<Arc<Closings>> = PerProcess::new();
static WAITS_AT_EXIT: AtomicBool = AtomicBool::new(false);

/// Counts the groups that other threads are closing.
#[derive(Default)]
pub(crate) struct Closings {
    count: Mutex<usize>,
    ended: Condvar,
}

/// One of them, until it is dropped.
pub(crate) struct Closing(Arc<Closings>);

/// Begins `work` at once. If the future is dropped, so is the result.
pub(crate) fn run<T: Send + 'static, F: FnOnce() -> Result<T> + Send + 'static>(
    what: &'static str,
    work: F,
) -> impl Future<Output = Result<T>> + Send + use<T, F> {
    let (sender, result) = oneshot::channel();
    let thread = spawn(move || drop(sender.send(work())));
    async move {
        thread.map_err(|error| Error::new(what, os::refused("start a thread", &error)))?;
        result.await.expect("the work has panicked")
    }
}

pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    thread::Builder::new().name("ringway-async".into()).spawn(work).map(drop)
}

/// Whether this thread belongs to a tokio runtime. No other executor can be recognised.
pub(crate) fn is_on_runtime() -> bool {
    tokio::runtime::Handle::try_current().is_ok()
}

/// Keeps the process from exiting, so that what a closing group has sent is delivered.
pub(crate) fn delay_exit() -> Closing {
    extern "C" fn wait() {
        OF_PROCESS.get().wait();
    }
    if !WAITS_AT_EXIT.swap(true, SeqCst) {
        os::at_exit(wait);
    }
    OF_PROCESS.get().add()
}

pub(crate) fn await_ports() {
    if WAITS_AT_EXIT.load(SeqCst) {
        let Closings { count, ended } = &**OF_PROCESS.get();
        ended.wait_while_for(&mut count.lock(), |count| *count > 0, PORTS_TIMEOUT);
    }
}

impl Closings {
    pub(crate) fn add(self: &Arc<Self>) -> Closing {
        *self.count.lock() += 1;
        Closing(Arc::clone(self))
    }

    pub(crate) fn wait(&self) {
        self.ended.wait_while(&mut self.count.lock(), |count| *count > 0);
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        *self.0.count.lock() -= 1;
        self.0.ended.notify_all();
    }
}
