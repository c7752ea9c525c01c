//! Watching the ranks, and ending all of them once one has failed, unless it is restarted or they are to keep going.
//!
//! The main thread never writes, so a reader that stalls cannot keep it from ending the job.

use std::collections::HashSet;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getppid, setsid};

use super::local::{self, Local};
use super::outcome::Outcome;
use super::output::{self, Output};
use super::processes::{Collected, Event, Processes, watch_signals};
use super::ssh::{Remains, Remote};
use super::{Job, Place};
use crate::command::failure::{Context, ExitCode, Failure};

/// How long the other ranks get to notice a failure and print their own errors.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);
/// From SIGTERM to SIGKILL.
pub const GRACE_PERIOD: Duration = Duration::from_secs(3);
/// How long a process may outlive SIGKILL, in a hung mount or driver, before we leave without it.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long output may take to drain after the user has interrupted the job.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs the job in the forked process.
pub fn main(job: &Job, launcher: Pid, signals: &SigSet) -> Result<(ExitCode, Remains), Failure> {
    setsid().context("cannot start a session")?;
    prctl::set_pdeathsig(Signal::SIGTERM).context("cannot watch the launcher")?;
    if getppid() != launcher {
        return Err(Failure::new("the launcher is gone"));
    }
    let (sender, events) = mpsc::channel();
    watch_signals(signals, sender.clone())?;
    let (mut pipes, mut refusal, mut remains) = (Vec::new(), None, Remains::default());
    let processes: Box<dyn Processes> = match &job.place {
        &Place::Here { ranks } => {
            prctl::set_child_subreaper(true).context("cannot adopt orphans")?;
            let mut local = Local::whole(job, ranks)?;
            let start =
                |rank| local.start(rank, (rank == 0).then(local::redirected_input).flatten());
            refusal = (0..ranks)
                .map(start)
                .try_for_each(|started| started.map(|ends| pipes.push(ends)))
                .err();
            Box::new(local)
        }
        Place::Hosts(hosts, variables) => {
            let remote;
            (remote, pipes) =
                Remote::start(job, (hosts, variables), (&sender, &events), &mut remains)?;
            Box::new(remote)
        }
    };
    let mut supervisor = Supervisor {
        launcher,
        events,
        processes,
        running: (0..pipes.len()).collect(),
        phase: Phase::Running,
        outcome: Outcome::default(),
        interrupted: false,
        restarts: Restarts { used: 0, limit: job.restarts, is_ending: false },
        keep_going: job.keep_going.then_some(KeepGoing::AllFailed(None)),
    };
    refusal.into_iter().for_each(|failure| supervisor.abort(failure));
    let notify = move |event| drop(sender.send(Event::Output(event)));
    // Lines of stderr always name their rank.
    let output = Output::forward(pipes, !job.program.is_ringway, notify)
        .context("cannot forward the ranks' output")?;

    supervisor.wait_until_all_are_gone(&output);
    supervisor.wait_for_output();
    Ok((supervisor.finish(output), remains))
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

struct Restarts {
    used: usize,
    limit: usize,
    /// Whether a rank has succeeded. The job is then ending, and would admit no newcomer.
    is_ending: bool,
}

struct Supervisor {
    launcher: Pid,
    events: Receiver<Event>,
    processes: Box<dyn Processes>,
    /// The ranks that have not been collected.
    running: HashSet<usize>,
    phase: Phase,
    outcome: Outcome,
    interrupted: bool,
    restarts: Restarts,
    /// `None` if one failure ends the job.
    keep_going: Option<KeepGoing>,
}

impl Supervisor {
    fn wait_until_all_are_gone(&mut self, output: &Output) {
        while self.collect(None, output) {
            if let Phase::Killing(_) = self.phase {
                // Again, for what was forked while the last round was being sent.
                self.processes.signal(&[Signal::SIGKILL]);
            }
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
                Some(Event::Host | Event::Output(output::Event::Drained)) => {}
                None => match self.phase {
                    Phase::Running | Phase::Reporting(_) => self.terminate(),
                    Phase::Terminating(_) => self.kill(),
                    Phase::Killing(_) => return self.outcome.note("some processes would not die"),
                },
            }
        }
    }

    /// A slow reader may hold the output of other hosts up for any time.
    fn wait_for_output(&mut self) {
        let deadline = self.interrupted.then(|| Instant::now() + DRAIN_TIMEOUT);
        while self.processes.has_output() {
            match self.next_event(deadline) {
                Some(Event::Signal(signal)) => return self.interrupt(signal),
                Some(Event::Output(output::Event::Failed(error))) => {
                    self.outcome.failed(Failure::output(error))
                }
                Some(_) => {}
                None => return,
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
                Some(Event::Child(_) | Event::Host) => continue,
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
            let (rank, failure) = match self.processes.collect(child) {
                Collected::Rank(rank, failure) => (rank, failure),
                Collected::StillRunning => return true,
                Collected::NoneLeft => return false,
            };
            self.running.remove(&rank);
            let has_succeeded = failure.is_none();
            self.restarts.is_ending |= has_succeeded;
            // A death that we caused is not the rank's failure.
            let is_own = matches!(self.phase, Phase::Running | Phase::Reporting(_));
            let failure = failure.filter(|failure| is_own && !self.recover(rank, failure, output));
            let failed = failure.is_some();
            match (&mut self.keep_going, failure) {
                (None, Some(failure)) => self.outcome.rank_failed(failure),
                (Some(keep_going), Some(failure)) => {
                    if let KeepGoing::AllFailed(first) = keep_going {
                        let code = *first.get_or_insert(failure.code);
                        if self.running.is_empty() {
                            self.outcome.failed(Failure::with_code(code, "no rank succeeded"));
                        }
                    }
                    output.report(failure);
                }
                (Some(keep_going), None) if has_succeeded => *keep_going = KeepGoing::OneSucceeded,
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
    fn recover(&mut self, rank: usize, failure: &Failure, output: &Output) -> bool {
        let Restarts { used, limit, is_ending } = &mut self.restarts;
        if !matches!(self.phase, Phase::Running)
            || self.running.is_empty()
            || *is_ending
            || used == limit
        {
            return false;
        }
        match self.processes.restart(rank) {
            Ok(place) => {
                *used += 1;
                self.running.insert(rank);
                let message = format!(
                    "{}; started it again {place} (restart {used} of {limit})",
                    failure.message
                );
                output.report(Failure { message, ..*failure });
                true
            }
            Err(refusal) => {
                output.report(refusal);
                false
            }
        }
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
            if self.processes.signal(&[Signal::SIGTERM, Signal::SIGCONT]) {
                self.outcome.note(format!(
                    "ended the remaining processes (SIGTERM, then SIGKILL after {GRACE_PERIOD:?})"
                ));
            }
        }
    }

    fn kill(&mut self) {
        if !matches!(self.phase, Phase::Killing(_)) {
            self.phase = Phase::Killing(Instant::now() + KILL_TIMEOUT);
            self.processes.signal(&[Signal::SIGKILL]);
        }
    }
}
