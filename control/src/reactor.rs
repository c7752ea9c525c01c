//! The background thread on which one rank's control plane runs.

use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use ringway_base::clock::Ticker;
use ringway_base::{Fault, os};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// A tokio runtime on a thread of our own, so that nothing depends on whether the caller has one.
/// Dropping it drops every task and joins the thread.
///
/// The thread also ticks for the [`clock`](ringway_base::clock), so no task may block it.
#[derive(Debug)]
pub struct Reactor {
    handle: Handle,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Reactor {
    /// Starts the thread.
    pub fn start() -> Result<Self, Fault> {
        Self::try_start().map_err(|error| os::refused("start the control thread", &error))
    }

    fn try_start() -> io::Result<Self> {
        let (started, outcome) = mpsc::sync_channel(1);
        let (stop, stopped) = oneshot::channel();
        // The runtime is made and dropped on its own thread: tokio forbids dropping one in a task.
        let thread = thread::Builder::new().name("ringway-control".into()).spawn(move || {
            match Builder::new_current_thread().enable_io().enable_time().build() {
                Ok(runtime) => {
                    runtime.spawn(Ticker::start().run());
                    let _ = started.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(stopped);
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        let handle = outcome.recv().map_err(io::Error::other)??;
        Ok(Self { handle, stop: Some(stop), thread: Some(thread) })
    }

    /// Runs `task` in the background, until it ends, the returned guard is dropped or the reactor is.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Task {
        Task(self.handle.spawn(task).abort_handle())
    }

    /// Runs `task` and blocks until it ends, so the task must bound its own waits. Safe to call
    /// inside another runtime.
    pub fn run<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> T {
        let (done, outcome) = mpsc::sync_channel(1);
        self.handle.spawn(async move { drop(done.send(task.await)) });
        outcome.recv().expect("the reactor outlives this call, and its tasks do not panic")
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        drop(self.stop.take());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// A background task, which is cancelled when this is dropped.
#[derive(Debug)]
#[must_use = "dropping a task cancels it"]
pub struct Task(tokio::task::AbortHandle);

impl Task {
    /// Runs `task` on the reactor that the calling task runs on.
    pub fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(task).abort_handle())
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
