//! Why a command ends badly: what it tells the user, and its exit code.

use std::fmt::Display;
use std::io::{self, Write};

use nix::sys::signal::Signal;

pub type ExitCode = u8;

#[derive(Clone, Debug, bincode::Encode, bincode::Decode)]
pub struct Failure {
    pub code: ExitCode,
    /// Empty when there is nothing that the user does not know already.
    pub message: String,
}

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self::with_code(1, message)
    }

    /// A bad command line. The code is the one that clap gives for those that it catches.
    pub fn usage(message: impl Display) -> Self {
        Self::with_code(2, message)
    }

    /// The command's own output could not be written. A reader that has left, as `head` does, gets no message.
    pub fn output(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::with_code(signal_code(Signal::SIGPIPE as i32), ""),
            _ => Self::new(format!("cannot write the output: {error}")),
        }
    }

    pub fn with_code(code: u8, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }

    /// Prints the failure, and returns its exit code.
    pub fn report(self) -> ExitCode {
        self.print();
        self.code
    }

    pub fn print(&self) {
        if !self.message.is_empty() {
            // One write, so that ranks sharing a terminal do not mix their words. If stderr is
            // closed, the exit code is all that can be said.
            let _ = io::stderr().write_all(format!("ringway: {}\n", self.message).as_bytes());
        }
    }
}

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        Self::new(error)
    }
}

/// The exit code by which shells report a death by `signal`.
pub fn signal_code(signal: i32) -> u8 {
    128 + signal as u8
}

/// Turns a system error into a [`Failure`] that says what was being done.
pub trait Context<T> {
    fn context(self, what: impl Display) -> Result<T, Failure>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Result<T, Failure> {
        self.map_err(|error| Failure::new(format!("{what}: {}", error.into())))
    }
}
