//! The error of every call, in a type that this crate may convert into candle's.

use std::fmt;

use ringway::Group;

use crate::ErrorKind;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its `Display` gives the details. The wording may change between releases, so match on
/// [`kind`](Self::kind). `?` turns it into a [`candle_core::Error`].
#[derive(Clone)]
pub struct Error(Origin);

#[derive(Clone)]
enum Origin {
    /// A call of `Replica`, or the group itself.
    Replica(ringway_replica::Error),
    /// A check of `TensorGroup`.
    Tensor { kind: ErrorKind, text: String, ranks: Vec<usize> },
}

impl Error {
    /// What sort of failure it is.
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            Origin::Replica(error) => error.kind(),
            Origin::Tensor { kind, .. } => *kind,
        }
    }

    /// The variable at fault, by its name in the `VarMap`. Of several, it is the first by name.
    pub fn parameter(&self) -> Option<&str> {
        match &self.0 {
            Origin::Replica(error) => error.parameter(),
            Origin::Tensor { .. } => None,
        }
    }

    /// The ranks at fault, numbered within the whole job, or none if they cannot be singled out. Where
    /// ranks disagree, these are all but the largest set that agree with each other.
    pub fn ranks(&self) -> &[usize] {
        match &self.0 {
            Origin::Replica(error) => error.ranks(),
            Origin::Tensor { ranks, .. } => ranks,
        }
    }

    pub(crate) fn of_replica(error: ringway_replica::Error) -> Self {
        Self(Origin::Replica(error))
    }

    /// The failure of `call`, which is the fault of `ranks`, numbered within `group`.
    pub(crate) fn new(
        kind: ErrorKind,
        call: &str,
        why: impl fmt::Display,
        group: &Group,
        ranks: &[usize],
    ) -> Self {
        let members = ranks.iter().filter_map(|&rank| group.member(rank));
        let ranks = members.map(|member| member.world_rank()).collect();
        Self(Origin::Tensor { kind, text: format!("{call} failed: {why}"), ranks })
    }

    /// An invalid argument of this rank.
    pub(crate) fn argument(call: &str, why: impl fmt::Display, group: &Group) -> Self {
        Self::new(ErrorKind::Group(ringway::ErrorKind::Argument), call, why, group, &[group.rank()])
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}

impl From<ringway::Error> for Error {
    fn from(error: ringway::Error) -> Self {
        Self::of_replica(error.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Origin::Replica(error) => fmt::Display::fmt(error, f),
            Origin::Tensor { text, .. } => f.write_str(text),
        }
    }
}

/// As readable as `Display`, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.0 {
            Origin::Replica(error) => error.source(),
            Origin::Tensor { .. } => None,
        }
    }
}
