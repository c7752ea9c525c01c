//! Watching the ranks, and ending all of them once one has failed, unless it is restarted or they are to keep going.
//!
//! The main thread never writes, so a reader that stalls cannot keep it from ending the job.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getppid, setsid};

use super::outcome::{self, Outcome};
use super::output::{self, Output};
use super::ranks::{self, Rendezvous};
use super::restarts::Restarts;
use super::sys::{self, Reaped};
use super::{Job, descendants};
use crate::command::failure::{Context, Failure};

/// How long the other ranks get to notice a failure and print their own errors.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);
/// From SIGTERM to SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(3);
/// How long a process may outlive SIGKILL, in a hung mount or driver, before we leave without it.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long output may take to drain after the user has interrupted the job.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs the job in the forked process, and returns the exit code.
pub fn main(job: &Job, launcher: Pid, signals: &SigSet) -> Result<u8, Failure> {
    setsid().context("cannot start a session")?;
    prctl::set_child_subreaper(true).context("cannot adopt orphans")?;
    prctl::set_pdeathsig(Signal::SIGTERM).context("cannot watch the launcher")?;
    if getppid() != launcher {
        return Err(Failure::new("the launcher is gone"));
    }
    ranks::check_descriptor_limit(job)?;
    let rendezvous = Rendezvous::reserve(job)?;

    let (sender, events) = mpsc::channel();
    watch_signals(signals, sender.clone())?;
    let mut supervisor = Supervisor {
        launcher,
        events,
        running: HashMap::new(),
        phase: Phase::Running,
        outcome: Outcome::default(),
        interrupted: false,
        restarts: Restarts::new(job, &rendezvous),
        keep_going: job.keep_going.then_some(KeepGoing::AllFailed(None)),
    };
    let mut started = Vec::new();
    for rank in 0..job.ranks {
        match ranks::start(job, rank, &rendezvous) {
            Ok((process, writers)) => {
                supervisor.restarts.keep(writers);
                supervisor.running.insert(process.pid, rank);
                started.push(process);
            }
            Err(failure) => {
                supervisor.abort(failure);
                break;
            }
        }
    }
    let notify = move |event| drop(sender.send(Event::Output(event)));
    let output = Output::forward(started, job.prefix_stdout, notify)
        .context("cannot forward the ranks' output")?;

    supervisor.wait_until_all_are_gone(&output);
    Ok(supervisor.finish(output))
}

enum Event {
    /// A child has ended. Signals merge, so others may have too, but after this one.
    Child(Pid),
    Signal(Signal),
    Output(output::Event),
}

fn watch_signals(signals: &SigSet, events: Sender<Event>) -> Result<(), Failure> {
    let fd = SignalFd::with_flags(signals, SfdFlags::SFD_CLOEXEC).context("cannot read signals")?;
    let watch = move || {
        while let Ok(Some(info)) = fd.read_signal() {
            let _ = events.send(match Signal::try_from(info.ssi_signo as i32) {
                Ok(Signal::SIGCHLD) => Event::Child(Pid::from_raw(info.ssi_pid as i32)),
                Ok(signal) => Event::Signal(signal),
                Err(_) => continue,
            });
        }
    };
    thread::Builder::new().spawn(watch).map(drop).context("cannot start a thread")
}

/// A job only moves down this list. Each instant is when its phase runs out.
#[derive(Clone, Copy)]
enum Phase {
    Running,
    Reporting(Instant),
    Terminating(Instant),
    Killing(Instant),
}

/// The state of a job that runs with `--keep-going`.
enum KeepGoing {
    /// No rank has succeeded. This is the exit code of the first to fail.
    AllFailed(Option<u8>),
    OneSucceeded,
}

struct Supervisor<'a> {
    launcher: Pid,
    events: Receiver<Event>,
    /// The ranks that have not been collected, whose ids therefore cannot have been reused.
    running: HashMap<Pid, usize>,
    phase: Phase,
    outcome: Outcome,
    interrupted: bool,
    restarts: Restarts<'a>,
    /// `None` if one failure ends the job.
    keep_going: Option<KeepGoing>,
}

impl Supervisor<'_> {
    fn wait_until_all_are_gone(&mut self, output: &Output) {
        loop {
            let deadline = match self.phase {
                Phase::Running => None,
                Phase::Reporting(end) | Phase::Terminating(end) | Phase::Killing(end) => Some(end),
            };
            match self.next_event(deadline) {
                Some(Event::Child(first)) => _ = self.collect(Some(first), output),
                Some(Event::Signal(signal)) => self.interrupt(signal),
                Some(Event::Output(output::Event::Failed(error))) => {
                    self.abort(Failure::output(error));
                }
                Some(Event::Output(output::Event::Drained)) => {}
                None => match self.phase {
                    Phase::Running | Phase::Reporting(_) => self.terminate(),
                    Phase::Terminating(_) => self.kill(),
                    Phase::Killing(_) => return self.outcome.note("some processes would not die"),
                },
            }
            if !self.collect(None, output) {
                return;
            }
            if let Phase::Killing(_) = self.phase {
                // Again, for what was forked while the last round was being sent.
                self.signal_all(&[Signal::SIGKILL]);
            }
        }
    }

    /// Waits for the ranks' output to be written, followed by the job's outcome, and returns the exit code.
    fn finish(mut self, output: Output) -> u8 {
        let failure = self.outcome.failure();
        let code = failure.as_ref().map(|failure| failure.code);
        output.finish(failure);
        let deadline = self.interrupted.then(|| Instant::now() + DRAIN_TIMEOUT);
        loop {
            match self.next_event(deadline) {
                Some(Event::Child(_)) => continue,
                Some(Event::Signal(signal)) => self.outcome.interrupted(signal),
                Some(Event::Output(output::Event::Failed(error))) if code.is_none() => {
                    let failure = Failure::output(error);
                    failure.print();
                    self.outcome.failed(failure);
                    continue;
                }
                Some(Event::Output(output::Event::Failed(_))) => continue,
                Some(Event::Output(output::Event::Drained)) | None => {}
            }
            return self.outcome.failure().map_or(0, |failure| failure.code);
        }
    }

    /// `None` once the deadline has passed, however many events are waiting.
    fn next_event(&self, deadline: Option<Instant>) -> Option<Event> {
        match deadline {
            Some(end) => self.events.recv_timeout(end.checked_duration_since(Instant::now())?).ok(),
            None => self.events.recv().ok(),
        }
    }

    /// Collects `child`, or all children that have ended. Returns whether any is left running.
    fn collect(&mut self, child: Option<Pid>, output: &Output) -> bool {
        loop {
            let (pid, status) = match sys::reap(child) {
                Reaped::Child(pid, status) => (pid, status),
                Reaped::StillRunning => return true,
                Reaped::NoChildren => return false,
            };
            let Some(rank) = self.running.remove(&pid) else { continue };
            // A death that we caused is not the rank's failure.
            let mut failed =
                !status.success() && matches!(self.phase, Phase::Running | Phase::Reporting(_));
            if status.success() {
                self.restarts.note_success();
            }
            if failed
                && self.recover(
                    rank,
                    outcome::of_process(&format!("rank {rank}"), pid, status),
                    output,
                )
            {
                failed = false;
            }
            match &mut self.keep_going {
                None if failed => self.outcome.rank_failed(rank, pid, status),
                Some(keep_going) if failed => {
                    let failure = outcome::of_process(&format!("rank {rank}"), pid, status);
                    if let KeepGoing::AllFailed(first) = keep_going {
                        let code = *first.get_or_insert(failure.code);
                        if self.running.is_empty() {
                            self.outcome.failed(Failure::with_code(code, "no rank succeeded"));
                        }
                    }
                    output.report(failure);
                }
                Some(keep_going) if status.success() => *keep_going = KeepGoing::OneSucceeded,
                _ => {}
            }
            // What the ranks leave behind when they succeed is ended in the same way.
            if ((failed && self.keep_going.is_none()) || self.running.is_empty())
                && matches!(self.phase, Phase::Running)
            {
                self.phase = Phase::Reporting(Instant::now() + REPORT_TIMEOUT);
            }
        }
    }

    /// Restarts a rank that has failed, if others are left for it to join. Returns whether the job can ignore the failure.
    fn recover(&mut self, rank: usize, mut failure: Failure, output: &Output) -> bool {
        let may_restart = matches!(self.phase, Phase::Running) && !self.running.is_empty();
        let note = match may_restart.then(|| self.restarts.restart(rank)).flatten() {
            Some(Ok((pid, note))) => {
                self.running.insert(pid, rank);
                note
            }
            Some(Err(refusal)) => {
                output.report(refusal);
                return false;
            }
            None => return false,
        };
        failure.message = format!("{}; {note}", failure.message);
        output.report(failure);
        true
    }

    fn interrupt(&mut self, signal: Signal) {
        self.outcome.interrupted(signal);
        // Only Ctrl-C counts twice: `timeout` and closing terminals send their signal repeatedly.
        let insisting = self.interrupted && signal == Signal::SIGINT;
        self.interrupted = true;
        if insisting || getppid() != self.launcher { self.kill() } else { self.terminate() }
    }

    fn abort(&mut self, failure: Failure) {
        self.outcome.failed(failure);
        self.terminate();
    }

    fn terminate(&mut self) {
        if let Phase::Running | Phase::Reporting(_) = self.phase {
            self.phase = Phase::Terminating(Instant::now() + GRACE_PERIOD);
            // A stopped process does not act on SIGTERM until it is continued.
            if self.signal_all(&[Signal::SIGTERM, Signal::SIGCONT]) {
                self.outcome.note(format!(
                    "ended the remaining processes (SIGTERM, then SIGKILL after {GRACE_PERIOD:?})"
                ));
            }
        }
    }

    fn kill(&mut self) {
        if !matches!(self.phase, Phase::Killing(_)) {
            self.phase = Phase::Killing(Instant::now() + KILL_TIMEOUT);
            self.signal_all(&[Signal::SIGKILL]);
        }
    }

    /// Returns whether there was anything to signal.
    fn signal_all(&self, signals: &[Signal]) -> bool {
        let everyone = descendants::list();
        let mut any = false;
        for &signal in signals {
            let sent = match &everyone {
                Some(pids) => pids.iter().filter(|&&pid| kill(pid, signal).is_ok()).count(),
                None => self.running.keys().filter(|&&pid| killpg(pid, signal).is_ok()).count(),
            };
            any |= sent > 0;
        }
        any
    }
}
