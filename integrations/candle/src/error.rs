//! The error of every call: the core's, in a type that this crate may convert into candle's.

use std::fmt;

use crate::{ErrorKind, ringway};

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its `Display` gives the details. The wording may change between releases, so match on
/// [`kind`](Self::kind). `?` turns it into a [`candle_core::Error`].
#[derive(Clone)]
pub struct Error(pub(crate) ringway_replica::Error);

impl Error {
    /// What sort of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind()
    }

    /// The variable at fault, by its name in the `VarMap`. Of several, it is the first by name.
    pub fn parameter(&self) -> Option<&str> {
        self.0.parameter()
    }

    /// The ranks at fault, numbered within the whole job, or none if they cannot be singled out. Where
    /// ranks disagree, these are all but the largest set that agree with each other.
    pub fn ranks(&self) -> &[usize] {
        self.0.ranks()
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}

impl From<ringway::Error> for Error {
    fn from(error: ringway::Error) -> Self {
        Self(error.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

/// As readable as `Display`, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl std::error::Error for Error {}
