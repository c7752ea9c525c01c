//! `ringway run`: the ranks of a job, which end together. They run on this host, or on hosts that [`ssh`] reaches.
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
mod hosts;
mod lines;
mod local;
mod outcome;
mod output;
mod ports;
mod processes;
mod ssh;
mod supervisor;
mod sys;

use std::ffi::OsString;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, getpid};

pub use self::hosts::{Host, Hosts, Slots};
pub use self::ssh::{AgentArgs, LauncherStore, Remains, agent};
use crate::command::failure::{Context, ExitCode, Failure};
use crate::command::{INVOCATION, Invocation};

/// More ranks than this on one host are most likely a typing mistake.
const MAX_RANKS: usize = 1024;
const MAX_RESTARTS: usize = 50_000;

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start [default: the slots of the hosts]
    #[arg(long, value_name = "N", value_parser = parse_ranks, allow_negative_numbers = true)]
    #[arg(required_unless_present_any = ["hosts", "hostfile"])]
    ranks: Option<usize>,

    #[command(flatten)]
    hosts: Hosts,

    /// Let the other ranks go on when one fails, and succeed if any rank does
    #[arg(long)]
    keep_going: bool,

    /// Start a rank that fails again, as a newcomer to the running job, up to N times for all ranks together
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = parse_restarts, allow_negative_numbers = true)]
    restarts: usize,

    /// The program that each rank runs, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub struct Job {
    pub place: Place,
    program: Program,
    keep_going: bool,
    restarts: usize,
    /// Whether the job starts without the hosts that cannot be reached.
    skips_unreached: bool,
}

/// Where the ranks run.
pub enum Place {
    Here {
        ranks: usize,
    },
    /// The ranks get these variables too.
    Hosts(Vec<Host>, Vec<(OsString, OsString)>),
}

/// What the ranks run.
#[derive(Clone, bincode::Encode, bincode::Decode)]
struct Program {
    /// Whether it is this command, whose file each host finds for itself. `words` are then only its arguments.
    is_ringway: bool,
    words: Vec<Vec<u8>>,
}

pub fn main(args: Args) -> Result<ExitCode, Failure> {
    let Args { ranks, hosts, keep_going, restarts, command } = args;
    let place = hosts.place(ranks, Slots::All)?.expect("clap requires ranks or hosts");
    let words = command.into_iter().map(OsString::into_encoded_bytes).collect();
    let job = Job {
        place,
        program: Program { is_ringway: false, words },
        keep_going,
        restarts,
        skips_unreached: false,
    };
    job.launch(|code, _| Ok(code))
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
    pub fn of_this_command(place: Place) -> Self {
        let Invocation { args, .. } = INVOCATION.get().expect("`main` has set it");
        let mut args = [&args[..1], &["--launched".into()], &args[1..]].concat();
        // A variable's value may be a secret, and the ranks get it in their environment.
        let mut is_value = false;
        args.retain(|arg| {
            let follows_flag = std::mem::replace(&mut is_value, arg == "--env");
            !follows_flag && !is_value && !arg.as_encoded_bytes().starts_with(b"--env=")
        });
        let program = Program {
            is_ringway: true,
            words: args.into_iter().map(OsString::into_encoded_bytes).collect(),
        };
        Self { place, program, keep_going: false, restarts: 0, skips_unreached: false }
    }

    /// Has a job on several hosts go on without any host or rank that fails.
    pub fn despite_failures(self) -> Self {
        let keep_going = matches!(self.place, Place::Hosts(..));
        Self { keep_going, skips_unreached: true, ..self }
    }

    /// Runs the job to its end, and has `conclude` turn its exit code and its remains into the command's. It forks, so the
    /// process must not have started a thread yet.
    pub fn launch(
        &self,
        conclude: impl FnOnce(ExitCode, Remains) -> Result<ExitCode, Failure>,
    ) -> Result<ExitCode, Failure> {
        let signals = sys::take_over_signals().context("cannot handle signals")?;
        let launcher = getpid();
        match sys::fork().context("cannot start the supervisor")? {
            Some(supervisor) => wait_for(supervisor, &signals),
            None => {
                let outcome = supervisor::main(self, launcher, &signals)
                    .and_then(|(code, remains)| conclude(code, remains));
                std::process::exit(outcome.unwrap_or_else(Failure::report).into())
            }
        }
    }
}

impl Place {
    pub fn ranks(&self) -> usize {
        match self {
            Self::Here { ranks } => *ranks,
            Self::Hosts(hosts, _) => hosts.iter().map(|host| host.ranks).sum(),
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
