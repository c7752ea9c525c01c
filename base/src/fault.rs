//! What went wrong, in a form that can travel between ranks.

use std::sync::Arc;
use std::{fmt, io};

use bincode::de::Decoder;
use bincode::enc::Encoder;
use bincode::error::{DecodeError, EncodeError};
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
    /// The system's error behind it, which the text has too.
    pub source: LocalError,
}

/// An error that stays in the process where it happened. It is neither sent nor compared.
#[derive(Clone, Debug, Default)]
pub struct LocalError(Option<Arc<io::Error>>);

impl Fault {
    /// The most text that a fault from another rank keeps.
    pub const MAX_TEXT_BYTES: usize = 8 << 10;

    /// A fault that blames no rank.
    pub fn new(kind: FaultKind, text: impl Into<String>) -> Self {
        Self { kind, rank: None, text: text.into(), source: LocalError::default() }
    }

    /// Names the rank at fault.
    pub fn blaming(self, rank: u32) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// Keeps the code of the system's `error`, or else its kind and its text.
    pub fn caused_by(self, error: &io::Error) -> Self {
        let copy = error.raw_os_error().map(io::Error::from_raw_os_error);
        let copy = copy.unwrap_or_else(|| io::Error::new(error.kind(), error.to_string()));
        Self { source: LocalError(Some(Arc::new(copy))), ..self }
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

impl std::error::Error for Fault {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.0.as_deref().map(|error| error as _)
    }
}

impl PartialEq for LocalError {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for LocalError {}

// Nothing can change the error through a shared reference.
impl std::panic::UnwindSafe for LocalError {}
impl std::panic::RefUnwindSafe for LocalError {}

impl Encode for LocalError {
    fn encode<E: Encoder>(&self, _: &mut E) -> Result<(), EncodeError> {
        Ok(())
    }
}

impl<Context> Decode<Context> for LocalError {
    fn decode<D: Decoder>(_: &mut D) -> Result<Self, DecodeError> {
        Ok(Self::default())
    }
}

bincode::impl_borrow_decode!(LocalError);
