//! The `ringway` command.

mod failure;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// Starts and measures jobs that use collective communication.
#[derive(Parser)]
#[command(name = "ringway", version)]
enum Command {
    /// Start N ranks of a program on this host
    Run(run::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(args),
    };
    outcome.unwrap_or_else(|failure| {
        failure.print();
        ExitCode::from(failure.code)
    })
}
