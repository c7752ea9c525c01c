//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{self, ForkResult, Pid, getpid, getppid};

/// Blocks the signals that a launcher acts on, so that they can be waited for, and returns them.
pub fn take_over_signals() -> nix::Result<SigSet> {
    use Signal::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    let mut signals = SigSet::from_iter([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM]);
    signals.thread_block()?;
    // SAFETY: no handler is installed, and this program has none that could be returned.
    unsafe {
        // A process that was told to ignore SIGCHLD would get no exit statuses.
        signal(SIGCHLD, SigHandler::SigDfl)?;
        let under_nohup = matches!(signal(SIGHUP, SigHandler::SigDfl)?, SigHandler::SigIgn);
        if under_nohup {
            signal(SIGHUP, SigHandler::SigIgn)?;
            signals.remove(SIGHUP);
        }
    }
    Ok(signals)
}

/// Returns the child's id in the parent, and `None` in the child.
pub fn fork() -> nix::Result<Option<Pid>> {
    // SAFETY: the only caller, `Job::launch`, runs before any thread is started, so the child
    // inherits no lock or half-changed state of another thread.
    Ok(match unsafe { unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// Makes the child start with no signal blocked, and die with the thread that spawns it.
pub fn tie_to_this_thread(command: &mut Command) {
    let parent = getpid();
    let prepare = move || -> io::Result<()> {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() != parent {
            return Err(Errno::ESRCH.into());
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: `prepare` only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
}

pub enum Reaped {
    Child(Pid, ExitStatus),
    StillRunning,
    NoChildren,
}

/// Collects the given child, or any, if it has ended.
///
/// nix's `waitpid` would lose the status of a child that a real-time signal killed.
pub fn reap(child: Option<Pid>) -> Reaped {
    let mut status = 0;
    // SAFETY: `status` is valid for the one write that the call makes.
    match unsafe { libc::waitpid(child.map_or(-1, Pid::as_raw), &mut status, libc::WNOHANG) } {
        -1 => Reaped::NoChildren,
        0 => Reaped::StillRunning,
        pid => Reaped::Child(Pid::from_raw(pid), ExitStatus::from_raw(status)),
    }
}
