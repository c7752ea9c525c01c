//! The error of every call.

use std::fmt;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its `Display` gives the details. The wording may change between releases, so match on
/// [`kind`](Self::kind).
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    text: String,
    parameter: Option<String>,
    ranks: Vec<usize>,
}

/// The kinds of [`Error`].
///
/// `Calls`, `Structure` and `Values` come to every rank alike. They change no tensor, and the group
/// can still be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The ranks made different calls, or have buckets of different sizes.
    Calls,
    /// The ranks' models differ in their parameters' names, number, shapes or types.
    Structure,
    /// A check found a parameter whose values differ between ranks.
    Values,
    /// This rank could not describe, read or write a tensor. It has aborted the group.
    Framework,
    /// The group failed, or could not be formed.
    Group(ringway::ErrorKind),
}

impl Error {
    /// What sort of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The parameter at fault, as the message shows it. Of several, it is the first by name.
    pub fn parameter(&self) -> Option<&str> {
        self.parameter.as_deref()
    }

    /// The ranks at fault, numbered within the whole job, or none if they cannot be singled out.
    ///
    /// Where ranks disagree, these are all but the largest set that agree with each other. Of sets
    /// that are equally large, the one with the lowest rank of the group counts as right.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    pub(crate) fn new(kind: ErrorKind, text: String, ranks: Vec<usize>) -> Self {
        Self { kind, text, parameter: None, ranks }
    }

    pub(crate) fn about(self, parameter: String) -> Self {
        Self { parameter: Some(parameter), ..self }
    }

    pub(crate) fn blaming(self, rank: usize) -> Self {
        Self { text: format!("rank {rank} {}", self.text), ranks: vec![rank], ..self }
    }

    pub(crate) fn during(self, call: &str) -> Self {
        Self { text: format!("{call} failed: {}", self.text), ..self }
    }
}

impl From<ringway::Error> for Error {
    fn from(error: ringway::Error) -> Self {
        Self::new(ErrorKind::Group(error.kind()), error.to_string(), Vec::from_iter(error.rank()))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// As readable as `Display`, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}
