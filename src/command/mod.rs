//! The `ringway` command. It is here so that the Python wheel can carry it too, and is not public API.

mod bench;
mod doctor;
mod failure;
mod gpus;
mod interfaces;
mod json;
mod run;
mod status;
mod text_file;

use std::ffi::OsString;
use std::sync::OnceLock;

use clap::Parser;

use self::failure::Failure;

/// How this process was started, for the commands that start ranks of themselves.
static INVOCATION: OnceLock<Invocation> = OnceLock::new();

/// A command line.
pub struct Invocation {
    /// The interpreter and its arguments, or nothing if the command is this program's own file.
    pub interpreter: Vec<OsString>,
    /// What follows `ringway`.
    pub args: Vec<OsString>,
}

/// Starts, measures and inspects jobs that use collective communication.
#[derive(Parser)]
#[command(name = "ringway", version)]
enum Command {
    /// Start the ranks of a program, on this host or through ssh
    Run(run::Args),
    /// Time a collective and check its results, as nccl-tests does
    Bench(bench::Args),
    /// Find out which hosts reach which, how well, and what to set
    Doctor(doctor::Args),
    /// List the addresses of this host, with those that a rank would use, and its RDMA ports and GPUs
    Interfaces,
    /// Show where every rank of a running job is, and which one holds it up
    Status(status::Args),
    /// What --hosts runs on each host
    #[command(hide = true)]
    Agent(run::AgentArgs),
}

/// Runs the command, and returns its exit code. It may fork or exit, so it must be all that the process
/// does, and no thread may have been started.
pub fn main(invocation: Invocation) -> u8 {
    let args = INVOCATION.get_or_init(|| invocation).args.iter().cloned();
    let outcome = match Command::parse_from(std::iter::once("ringway".into()).chain(args)) {
        Command::Run(args) => run::main(args),
        Command::Agent(args) => run::agent(args),
        Command::Bench(args) => bench::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Interfaces => interfaces::main(),
        Command::Status(args) => status::main(args),
    };
    outcome.unwrap_or_else(Failure::report)
}
