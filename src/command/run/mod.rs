//! `ringway run`: N ranks on this host, which end together.
//!
//! ```text
//! launcher            the process that the user started: passes signals on, and waits
//! `- supervisor       its fork, in a session of its own: starts, watches and ends the ranks
//!    |- rank 0        each in a process group of its own
//!    `- rank 1 ...
//! ```
//!
//! There are two processes so that the supervisor is left to clean up when the launcher, or its whole process
//! group, gets SIGKILL. The supervisor also starts with no children, unlike the launcher (think of `> >(tee
//! log)`), and adopts orphans. So its descendants are exactly the job, and nothing else is ever signalled.

mod descendants;
mod lines;
mod outcome;
mod output;
mod ranks;
mod restarts;
mod supervisor;
mod sys;

use std::ffi::OsString;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, getpid};

use crate::command::failure::{Context, ExitCode, Failure};
use crate::command::{INVOCATION, Invocation};

/// More ranks than this on one host are most likely a typing mistake.
const MAX_RANKS: usize = 1024;
const MAX_RESTARTS: usize = 50_000;

#[derive(clap::Args)]
pub struct Job {
    /// How many ranks to start
    #[arg(long, value_name = "N", value_parser = parse_ranks, allow_negative_numbers = true)]
    ranks: usize,

    /// Let the other ranks go on when one fails, and succeed if any rank does
    #[arg(long)]
    keep_going: bool,

    /// Start a rank that fails again, as a newcomer to the running job, up to N times for all ranks together
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = parse_restarts, allow_negative_numbers = true)]
    restarts: usize,
    /// The program that each rank runs, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    /// Whether lines of stdout name their rank. Those of stderr always do.
    #[arg(skip = true)]
    prefix_stdout: bool,
}

pub fn parse_ranks(text: &str) -> Result<usize, String> {
    match text.parse() {
        Ok(ranks @ 1..=MAX_RANKS) => Ok(ranks),
        _ => Err(format!("expected a number of ranks from 1 to {MAX_RANKS}")),
    }
}

fn parse_restarts(text: &str) -> Result<usize, String> {
    match text.parse() {
        Ok(restarts @ ..=MAX_RESTARTS) => Ok(restarts),
        _ => Err(format!("expected a number of restarts from 0 to {MAX_RESTARTS}")),
    }
}

impl Job {
    /// Ranks that each run this very command line, with `--launched` added.
    pub fn of_this_command(ranks: usize) -> Result<Self, Failure> {
        let Invocation { interpreter, args } = INVOCATION.get().expect("`main` has set it");
        let mut command = interpreter.clone();
        if command.is_empty() {
            command.push(
                std::env::current_exe().context("cannot find this program's own file")?.into(),
            );
        }
        command.extend([&args[..1], &["--launched".into()], &args[1..]].concat());
        Ok(Self { ranks, keep_going: false, restarts: 0, command, prefix_stdout: false })
    }

    /// Runs the job to its end. It forks, so the process must not have started a thread yet.
    pub fn launch(&self) -> Result<ExitCode, Failure> {
        let signals = sys::take_over_signals().context("cannot handle signals")?;
        let launcher = getpid();
        match sys::fork().context("cannot start the supervisor")? {
            Some(supervisor) => wait_for(supervisor, &signals),
            None => {
                let outcome = supervisor::main(self, launcher, &signals);
                std::process::exit(outcome.unwrap_or_else(Failure::report).into())
            }
        }
    }
}

fn wait_for(supervisor: Pid, signals: &SigSet) -> Result<ExitCode, Failure> {
    loop {
        let signal = signals.wait().context("cannot wait for a signal")?;
        if signal != Signal::SIGCHLD {
            kill(supervisor, signal).context("cannot signal the supervisor")?;
        } else if let sys::Reaped::Child(_, status) = sys::reap(Some(supervisor)) {
            return match status.code() {
                Some(code) => Ok(code as u8),
                None => Err(outcome::of_process("the supervisor", supervisor, status)),
            };
        }
    }
}
