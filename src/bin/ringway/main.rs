//! The `ringway` command.

mod bench;
mod doctor;
mod failure;
mod gpus;
mod interfaces;
mod json;
mod run;
mod status;

use std::process::ExitCode;

use clap::Parser;

/// Starts, measures and inspects jobs that use collective communication.
#[derive(Parser)]
#[command(name = "ringway", version)]
enum Command {
    /// Start N ranks of a program on this host
    Run(run::Args),
    /// Time a collective and check its results, as nccl-tests does
    Bench(bench::Args),
    /// Find out which hosts reach which, how well, and what to set
    Doctor(doctor::Args),
    /// List the addresses of this host, with those that a rank would use, and its RDMA ports and GPUs
    Interfaces,
    /// Show where every rank of a running job is, and which one holds it up
    Status(status::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Interfaces => interfaces::main(),
        Command::Status(args) => status::main(args),
    };
    outcome.unwrap_or_else(|failure| {
        failure.print();
        ExitCode::from(failure.code)
    })
}
