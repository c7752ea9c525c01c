//! The `ringway` command.

use std::process::ExitCode;

use ringway::command::{self, Invocation};

fn main() -> ExitCode {
    let args = std::env::args_os().skip(1).collect();
    command::main(Invocation { interpreter: Vec::new(), args }).into()
}
