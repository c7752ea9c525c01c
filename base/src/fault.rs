//! What went wrong, in a form that can travel between ranks.

use std::fmt;

use bincode::{Decode, Encode};

use crate::text;

/// The kinds of failure. `ringway::ErrorKind` mirrors and documents them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum FaultKind {
    /// A setting is missing or malformed.
    Config,
    /// A call's arguments are invalid, whatever the other ranks do.
    Argument,
    /// Ranks disagree: on a call, a setting, the size of the job, or who holds a rank.
    Mismatch,
    /// A deadline passed.
    Timeout,
    /// A rank died or fell silent.
    RankLost,
    /// A rank left cleanly while it was still needed.
    RankLeft,
    /// There is no working path to a rank or to the rendezvous.
    Network,
    /// A peer sent something that this protocol does not allow.
    Protocol,
    /// This host refused a resource: a port, a descriptor, a thread, a file.
    System,
    /// The group was closed, or belongs to the process that this one was forked from.
    Closed,
    /// A rank gave the group up on purpose.
    Aborted,
    /// The survivors continued without this rank, or this rank reaches too few others to continue.
    Excluded,
    /// A GPU or its driver is missing, or has failed.
    Device,
}

/// A failure: its kind, the rank at fault if there is one, and the full message.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Fault {
    /// What sort of failure it is.
    pub kind: FaultKind,
    /// The rank at fault, numbered within the world.
    pub rank: Option<u32>,
    /// The cause on the first line. Details and advice follow on lines indented by two spaces.
    pub text: String,
}

impl Fault {
    /// The most text that a fault from another rank keeps.
    pub const MAX_TEXT_BYTES: usize = 8 << 10;

    /// A fault that blames no rank.
    pub fn new(kind: FaultKind, text: impl Into<String>) -> Self {
        Self { kind, rank: None, text: text.into() }
    }

    /// Names the rank at fault.
    pub fn blaming(self, rank: u32) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// Adds a line of detail or advice.
    pub fn note(mut self, line: impl fmt::Display) -> Self {
        self.text = format!("{}\n  {line}", self.text);
        self
    }

    /// The first line of its text.
    pub fn cause(&self) -> &str {
        self.text.lines().next().unwrap_or_default()
    }

    /// Clears the rank at fault if it is outside a job of `size` ranks.
    pub fn within(self, size: u32) -> Self {
        Self { rank: self.rank.filter(|&rank| rank < size), ..self }
    }

    /// Limits the text's length and escapes its control characters. Use this on any fault that a peer sent.
    pub fn sanitized(self) -> Self {
        Self { text: text::printable_lines(&self.text, Self::MAX_TEXT_BYTES), ..self }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Fault {}
