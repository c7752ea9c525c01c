//! The error of every call.

use std::fmt;
use std::sync::Arc;

use ringway_base::{Fault, FaultKind};
use ringway_control::Roster;

use crate::Member;

/// A result whose error is ringway's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its `Display` gives the call, the rank and host, the cause and what to try. The wording
/// may change between releases, so match on [`kind`](Self::kind).
///
/// ```
/// use ringway::{ErrorKind, Group, Op};
///
/// let world = Group::from_env()?;
/// let error = world.all_reduce(&mut [1.0f32], Op::Xor).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Argument);
/// assert_eq!(error.rank(), Some(world.rank()));
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    fault: Fault,
    /// `None` before the rendezvous has ended.
    roster: Option<Arc<Roster>>,
}

/// The kinds of [`Error`], by who is at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is missing or malformed.
    Config,
    /// A call's arguments are invalid, whatever the other ranks passed. Nothing was sent and no buffer was
    /// touched. If every rank's call was refused, the group can still be used.
    Argument,
    /// Ranks disagree: on a call, on a setting, on the size of the job, or on who holds a rank.
    Mismatch,
    /// A deadline passed.
    Timeout,
    /// A rank died or fell silent.
    RankLost,
    /// A rank left cleanly while it was still needed.
    RankLeft,
    /// There is no working path to a rank or to the rendezvous, and none has come back in time.
    Network,
    /// A peer sent something that the protocol does not allow.
    Protocol,
    /// A host refused a resource: a port, a descriptor, a thread, a file.
    System,
    /// The group was closed, or belongs to the process that this one was forked from.
    Closed,
    /// A rank called [`abort`](crate::Group::abort), or its [`Custom`](crate::Custom) function panicked.
    Aborted,
    /// This rank cannot go on after a [`shrink`](crate::Group::shrink): the others have gone on without it, or
    /// it reaches too few ranks.
    Excluded,
    /// A GPU or its driver is missing, or has failed.
    Device,
}

impl Error {
    /// What sort of failure it is.
    pub fn kind(&self) -> ErrorKind {
        match self.0.fault.kind {
            FaultKind::Config => ErrorKind::Config,
            FaultKind::Argument => ErrorKind::Argument,
            FaultKind::Mismatch => ErrorKind::Mismatch,
            FaultKind::Timeout => ErrorKind::Timeout,
            FaultKind::RankLost => ErrorKind::RankLost,
            FaultKind::RankLeft => ErrorKind::RankLeft,
            FaultKind::Network => ErrorKind::Network,
            FaultKind::Protocol => ErrorKind::Protocol,
            FaultKind::System => ErrorKind::System,
            FaultKind::Closed => ErrorKind::Closed,
            FaultKind::Aborted => ErrorKind::Aborted,
            FaultKind::Excluded => ErrorKind::Excluded,
            FaultKind::Device => ErrorKind::Device,
        }
    }

    /// The rank at fault, if one can be singled out. Like every rank in an error, it is numbered within the
    /// whole job. For its number in a subgroup or a shrunk group, use [`culprit`](Self::culprit).
    pub fn rank(&self) -> Option<usize> {
        self.0.fault.rank.map(|rank| rank as usize)
    }

    /// The process at fault, if one can be singled out and the job had started.
    /// [`Group::rank_of`](crate::Group::rank_of) gives its number in any group.
    ///
    /// ```
    /// let ranks = ringway::Group::local(3)?;
    /// let [ours, theirs] = [1, 2].map(|rank| ranks[rank].subgroup(&[2, 1]).unwrap());
    /// theirs.abort("the loss is NaN");
    /// let error = ours.barrier().unwrap_err();
    /// let culprit = error.culprit().unwrap();
    /// assert_eq!((culprit.world_rank(), ours.rank_of(culprit)), (2, Some(0)));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn culprit(&self) -> Option<Member<'_>> {
        Member::of(self.0.roster.as_ref()?, self.rank()?)
    }

    pub(crate) fn into_fault(self) -> Fault {
        self.0.fault
    }

    /// The error that says that `what` failed because of `fault`.
    pub(crate) fn new(what: impl fmt::Display, fault: Fault) -> Self {
        let fault = Fault { text: format!("{what} failed: {}", fault.text), ..fault };
        Self(Box::new(Details { fault, roster: None }))
    }

    /// Adds the job's members, so that `culprit` can name one.
    pub(crate) fn among(mut self, roster: &Arc<Roster>) -> Self {
        self.0.roster = Some(Arc::clone(roster));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fault.fmt(f)
    }
}

/// As readable as `Display`, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

/// If this rank's own system has refused something, the source is a [`std::io::Error`] with the system's code.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.fault.source()
    }
}
