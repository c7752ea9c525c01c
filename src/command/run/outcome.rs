//! What the user is told about a job that did not succeed. The first cause decides the exit code.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::command::failure::{Failure, signal_code};

const MAX_NOTES: usize = 8;

#[derive(Default)]
pub struct Outcome {
    cause: Option<Failure>,
    notes: Vec<String>,
}

impl Outcome {
    pub fn failed(&mut self, failure: Failure) {
        self.cause.get_or_insert(failure);
    }

    pub fn interrupted(&mut self, signal: Signal) {
        self.failed(of_signal(signal));
    }

    pub fn rank_failed(&mut self, failure: Failure) {
        match &self.cause {
            None => self.failed(failure),
            // A crashed rank can be slower to die than its peers are to notice.
            Some(cause) if cause.code != failure.code && self.notes.len() < MAX_NOTES => {
                self.note(format!("then {}", failure.message));
            }
            Some(_) => {}
        }
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    pub fn failure(&self) -> Option<Failure> {
        let Failure { code, message } = self.cause.as_ref()?;
        let mut lines = vec![message.as_str()];
        if !message.is_empty() {
            lines.extend(self.notes.iter().map(String::as_str));
        }
        Some(Failure::with_code(*code, lines.join("\n  ")))
    }
}

/// The failure of a launcher that got `signal`.
pub fn of_signal(signal: Signal) -> Failure {
    Failure::with_code(signal_code(signal as i32), format!("stopped by {signal}"))
}

/// Says how a process ended, with the exit code that a shell would report for it.
pub fn of_process(name: &str, pid: Pid, status: ExitStatus) -> Failure {
    let (code, how) = match status.signal() {
        Some(number) => {
            let signal = Signal::try_from(number)
                .map_or_else(|_| format!("signal {number}"), |signal| signal.to_string());
            (signal_code(number), format!("was killed by {signal}"))
        }
        None => {
            let code = status.code().unwrap_or(1);
            (code as u8, format!("exited with code {code}"))
        }
    };
    Failure::with_code(code, format!("{name} (pid {pid}) {how}"))
}
