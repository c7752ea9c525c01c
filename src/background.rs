//! Blocking work on a thread of its own, for callers that run on an async runtime.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use ringway_base::os::{self, fork::PerProcess};
use tokio::sync::oneshot;

use crate::{Error, Result};

/// How long a rank that may use only certain ports waits for the groups that are closing, which may have them.
const PORTS_TIMEOUT: Duration = Duration::from_secs(5);

static OF_PROCESS: PerProcess<Arc<Tasks>> = PerProcess::new();
static WAITS_AT_EXIT: AtomicBool = AtomicBool::new(false);

/// Counts work that other threads have yet to finish.
#[derive(Default)]
pub(crate) struct Tasks {
    count: Mutex<usize>,
    ended: Condvar,
}

/// One piece of it, until it is dropped.
pub(crate) struct Task(Arc<Tasks>);

/// Begins `work` at once. If the future is dropped, so is the result. With `delays_exit`, the process waits for all that.
pub(crate) fn run<T: Send + 'static, F: FnOnce() -> Result<T> + Send + 'static>(
    what: &'static str,
    delays_exit: bool,
    work: F,
) -> impl Future<Output = Result<T>> + Send + use<T, F> {
    let ((sender, result), delay) = (oneshot::channel(), delays_exit.then(delay_exit));
    let thread = spawn(move || drop((sender.send(work()), delay)));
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
pub(crate) fn delay_exit() -> Task {
    extern "C" fn wait() {
        OF_PROCESS.get().wait_while(|_| true);
    }
    if !WAITS_AT_EXIT.swap(true, SeqCst) {
        os::at_exit(wait);
    }
    OF_PROCESS.get().add()
}

pub(crate) fn await_ports() {
    if WAITS_AT_EXIT.load(SeqCst) {
        let Tasks { count, ended } = &**OF_PROCESS.get();
        ended.wait_while_for(&mut count.lock(), |count| *count > 0, PORTS_TIMEOUT);
    }
}

impl Tasks {
    pub(crate) fn add(self: &Arc<Self>) -> Task {
        *self.count.lock() += 1;
        Task(Arc::clone(self))
    }

    /// Waits for as long as there are any, and `matters` holds of their number.
    pub(crate) fn wait_while(&self, matters: impl Fn(usize) -> bool) {
        self.ended.wait_while(&mut self.count.lock(), |count| *count > 0 && matters(*count));
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        *self.0.count.lock() -= 1;
        self.0.ended.notify_all();
    }
}
