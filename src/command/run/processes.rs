//! What the supervisor needs of the ranks' processes, wherever they run, and the events that wake it.

use std::sync::mpsc::Sender;
use std::thread;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::output;
use crate::command::failure::{Context, Failure};

pub trait Processes {
    /// Collects `child`, or any rank that has ended.
    fn collect(&mut self, child: Option<Pid>) -> Collected;

    /// Whether output of ranks that have ended is still on its way to their pipes.
    fn has_output(&mut self) -> bool {
        false
    }

    /// Starts a rank again as a newcomer, and says where: `as pid 9114`.
    fn restart(&mut self, rank: usize) -> Result<String, Failure>;

    /// Signals the ranks and all their descendants. Returns whether there were any.
    fn signal(&mut self, signals: &[Signal]) -> bool;
}

pub enum Collected {
    /// A rank has ended, with its failure unless it has succeeded.
    Rank(usize, Option<Failure>),
    StillRunning,
    NoneLeft,
}

pub enum Event {
    /// A child has ended. Signals merge, so others may have too, but after this one.
    Child(Pid),
    /// Another host has news for [`Processes::collect`].
    Host,
    Signal(Signal),
    Output(output::Event),
}

/// Sends an event for each of `signals`, which must be blocked.
pub fn watch_signals<E: From<Event> + Send + 'static>(
    signals: &SigSet,
    events: Sender<E>,
) -> Result<(), Failure> {
    let fd = SignalFd::with_flags(signals, SfdFlags::SFD_CLOEXEC).context("cannot read signals")?;
    start_thread(move || {
        while let Ok(Some(info)) = fd.read_signal() {
            let event = match Signal::try_from(info.ssi_signo as i32) {
                Ok(Signal::SIGCHLD) => Event::Child(Pid::from_raw(info.ssi_pid as i32)),
                Ok(signal) => Event::Signal(signal),
                Err(_) => continue,
            };
            let _ = events.send(event.into());
        }
    })
}

/// Starts a thread that nobody waits for.
pub fn start_thread(work: impl FnOnce() + Send + 'static) -> Result<(), Failure> {
    thread::Builder::new().spawn(work).map(drop).context("cannot start a thread")
}
