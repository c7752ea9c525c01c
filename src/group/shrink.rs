//! Going on after a failure.

use std::sync::Arc;

use ringway_base::{Fault, FaultKind};
use ringway_engine::{Origin, Successor};

use super::{CallContext, Group};
use crate::Result;

/// What the survivors of a group have agreed on, in [`Group::shrink`]. It is the same on all of them.
///
/// ```
/// let ringway::Shrunk { group, survivors, .. } = ringway::Group::from_env()?.shrink()?;
/// assert_eq!(survivors.len(), group.size());
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shrunk {
    /// The new group. Its ranks keep their order, and are numbered from 0.
    pub group: Group,
    /// One for each rank of the new group.
    pub survivors: Vec<Survivor>,
    /// The ranks of the old group that are not in the new one, numbered as in the old group.
    pub lost: Vec<usize>,
}

/// A member of a [`Shrunk`] group, and how far it had got in the old one.
///
/// ```
/// let world = ringway::Group::from_env()?;
/// world.barrier()?;
/// let shrunk = world.shrink()?;
/// let me = shrunk.survivors[shrunk.group.rank()];
/// assert_eq!((me.old_rank, me.completed), (world.rank(), 1));
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Survivor {
    /// Its rank in the old group.
    pub old_rank: usize,
    /// The number of its last completed collective, as in `all_reduce #412`, or 0. The group's failure affected
    /// neither that call nor any before it. `broadcast_bytes` and `all_gather_bytes` take two numbers each, and
    /// a message between two ranks takes none. A refused call takes a number, but is never the last completed.
    pub completed: u64,
}

impl Group {
    /// Agrees with the other survivors of a failure on one new group. Every rank that is to go on
    /// calls it, once. If this group has not failed, it is failed first.
    ///
    /// Shrinking also wakes the members that are waiting in other groups. Once any rank has called this, a
    /// group that was made from this one fails if it has an operation in progress, or is given one by a rank
    /// that has not finished shrinking.
    ///
    /// This waits for the members that are alive, but leaves out any that has not called it when the
    /// [deadline](Self::with_timeout) is near. The new group has the timeout that this group was made with.
    /// Shrinking needs no rendezvous and no particular rank, and survives further deaths. A rank that dies at
    /// the last moment may be in the new group, whose first call then fails: shrink that group in turn.
    ///
    /// One call can succeed on some ranks and fail on others, so the survivors may be at different
    /// steps. [`Survivor::completed`] says where each is.
    ///
    /// # Errors
    ///
    /// [`Excluded`](crate::ErrorKind::Excluded) if the others have gone on without this rank, or if this rank
    /// reaches too few ranks. A new group needs more than half of this group, or exactly half including the
    /// member whose rank in the job is lowest. So at most one side of a partition goes on. Fewer will do
    /// if each of the others ran on a host of theirs, and its process has exited.
    ///
    /// ```
    /// use ringway::{ErrorKind, Group, Op};
    ///
    /// let mut group = Group::from_env()?;
    /// let ranks = loop {
    ///     let mut count = [1];
    ///     match group.all_reduce(&mut count, Op::Sum) {
    ///         Ok(()) => break count[0],
    ///         Err(error) if error.kind() == ErrorKind::RankLost => group = group.shrink()?.group,
    ///         Err(error) => return Err(error),
    ///     }
    /// };
    /// assert_eq!(ranks, group.size());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn shrink(&self) -> Result<Shrunk> {
        let shrunk = self.agree_on_successor(false).and_then(|agreed| {
            let text =
                "the others have gone on with newcomers, after this rank's `admit` had failed";
            agreed.ok_or_else(|| Fault::new(FaultKind::Excluded, text).blaming(self.context.me))
        });
        shrunk.map_err(|fault| self.error("shrink", fault))
    }

    /// As [`shrink`](Self::shrink), but it does not block.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the rank still shrinks the group, and then closes the new one.
    ///
    /// ```
    /// async fn recover(failed: ringway::Group) -> ringway::Result<ringway::Group> {
    ///     Ok(failed.shrink_async().await?.group)
    /// }
    /// ```
    pub fn shrink_async(&self) -> impl Future<Output = Result<Shrunk>> + Send + use<> {
        let group = self.clone();
        crate::background::run("shrink", true, move || group.shrink())
    }

    /// Agrees with the other members on this group's one successor. It is `None` if that is the larger group that this
    /// rank `has_formed` with newcomers.
    pub(super) fn agree_on_successor(&self, has_formed: bool) -> Result<Option<Shrunk>, Fault> {
        let (node, slot, old) = (&self.inner.node, &self.inner.slot, &self.context);
        let Successor::Survivors(agreed) = node.driver.shrink(slot, old.timeout, has_formed)?
        else {
            return Ok(None);
        };
        let survivor = |(old_rank, completed)| Survivor { old_rank: old_rank as usize, completed };
        let survivors: Vec<Survivor> = agreed.into_iter().map(survivor).collect();
        let new_rank = |rank| survivors.binary_search_by_key(&rank, |survivor| survivor.old_rank);
        let rank = new_rank(self.rank()).expect("a shrink ends well only for a survivor") as u32;
        let lost = (0..self.size()).filter(|&rank| new_rank(rank).is_err()).collect();
        let members = survivors.iter().map(|survivor| old.members[survivor.old_rank]).collect();
        let context = CallContext { members, rank, timeout: self.inner.timeout, ..*old };
        let group = Self::open(Arc::clone(node), Some((slot, Origin::After)), context)?;
        group
            .inner
            .numbers
            .get_or_init(|| survivors.iter().map(|one| self.number(one.old_rank)).collect());
        Ok(Some(Shrunk { group, survivors, lost }))
    }
}
