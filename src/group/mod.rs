//! A group of ranks, and its collectives.

mod admit;
mod arguments;
mod busy;
mod close;
mod collectives;
mod messages;
mod numbering;
mod pending;
mod refusals;
mod scope;
mod shrink;
mod start;
mod subgroup;

use std::fmt;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

pub use admit::Grown;
use arguments::CallContext;
pub use busy::Busy;
use close::Closed;
use parking_lot::Mutex;
pub use pending::Pending;
use refusals::Refusals;
use ringway_base::{Fault, FaultKind, text};
use ringway_collectives::schedule::Collective;
pub use scope::{Scope, Scoped};
pub use shrink::{Shrunk, Survivor};
pub use start::Start;

use crate::background::Tasks;
use crate::driver::{Ended, GroupSlot, Options, Parent, Part, Parts};
use crate::node::Node;
use crate::{Config, Counters, Error, Member, Plain, Registered, Result};

/// Ranks that make collective calls together.
///
/// All of them must make the same calls in the same order, with the same types, lengths, operations
/// and roots. If they do not, the calls fail with an error that shows the difference.
///
/// A clone is another handle on the same group. Collectives are matched across ranks by the order in which they
/// are called. So threads that call in no fixed order need a [`subgroup`](Self::subgroup) each. Otherwise
/// similar calls of different threads could be matched with each other, with no error.
///
/// Calls block, and need no async runtime. Dropping the last handle does what [`close`](Self::close) does, but
/// can only log a failure. On a thread of a tokio runtime it does so in the background, and a normal exit of the process
/// waits for that. In a forked child the handles are inert: calls fail, and dropping them leaves the
/// parent's group alone.
///
/// # Errors
///
/// A collective fails if a member dies or leaves before it has done its part, if the members disagree, or if
/// its deadline passes. The group has then failed for good, and later calls return the same cause. The
/// survivors can [`shrink`](Self::shrink) it to a new group.
///
/// Success on a rank means only that this rank has done its part. A rank that only sends, such as the root of a
/// broadcast, may return before the others have called. It then learns of a mismatch from a later call or from
/// [`close`](Self::close).
///
/// ```
/// let world = ringway::Group::from_env()?;
/// let handle = world.clone();
/// std::thread::spawn(move || handle.barrier()).join().unwrap()?;
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone)]
pub struct Group {
    inner: Arc<Inner>,
    context: CallContext,
}

struct Inner {
    node: Arc<Node>,
    slot: GroupSlot,
    /// The timeout that the group was made with. `with_timeout` does not change it.
    timeout: Option<Duration>,
    /// Whether all members share one host's region, so that small calls may take the short cut.
    is_one_region: bool,
    /// For each rank, the number that it keeps through shrinks and admissions, unless all have their ranks as numbers.
    numbers: OnceLock<Arc<[u32]>>,
    refusals: Refusals,
    /// Ends when the latest split of this group has made its group.
    last_split: Mutex<Option<mpsc::Receiver<()>>>,
    /// The calls of `split_async` that have yet to make their groups.
    async_splits: Arc<Tasks>,
    closed: OnceLock<Closed>,
}

/// The name of an operation in errors.
#[derive(Clone, Copy, Debug)]
enum Label {
    Collective(Collective),
    Other(&'static str),
}

impl Group {
    /// Joins the job that the launcher describes in the environment, and returns the group of all
    /// its ranks. With no launcher, that is a group of one.
    ///
    /// # Errors
    ///
    /// As [`Config::build`].
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// println!("rank {} of {}", world.rank(), world.size());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn from_env() -> Result<Self> {
        Self::builder().build()
    }

    /// As [`from_env`](Self::from_env), but with settings from the program.
    ///
    /// ```
    /// let world = ringway::Group::builder().log("info").build()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn builder() -> Config {
        Config::default()
    }

    /// All `size` ranks of a job within this process, for tests. They use the same code and sockets
    /// as processes do, and read the same `RINGWAY_*` variables.
    ///
    /// # Errors
    ///
    /// As [`Config::build_local`].
    ///
    /// ```
    /// use ringway::{Group, Op};
    ///
    /// let ranks = Group::local(4)?;
    /// std::thread::scope(|scope| {
    ///     for group in ranks {
    ///         scope.spawn(move || {
    ///             let mut value = [group.rank()];
    ///             group.all_reduce(&mut value, Op::Sum).unwrap();
    ///             assert_eq!(value, [6]);
    ///         });
    ///     }
    /// });
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn local(size: usize) -> Result<Vec<Self>> {
        Self::builder().build_local(size)
    }

    /// This rank's number, from 0.
    ///
    /// ```
    /// assert_eq!(ringway::Group::local(3)?[1].rank(), 1);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn rank(&self) -> usize {
        self.context.rank as usize
    }

    /// How many ranks there are.
    ///
    /// ```
    /// assert_eq!(ringway::Group::local(3)?[1].size(), 3);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn size(&self) -> usize {
        self.context.members.len()
    }

    /// Where `rank` runs, or `None` if the group has no such rank.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// println!("the root is {}", world.member(0).unwrap());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn member(&self, rank: usize) -> Option<Member<'_>> {
        Some(Member { roster: &self.inner.node.roster, rank: *self.context.members.get(rank)? })
    }

    /// Where a rank of the whole job runs, whether or not it is in this group. [`Error::rank`] and the text of
    /// errors number ranks in this way.
    ///
    /// ```
    /// let alone = ringway::Group::local(3)?[2].subgroup(&[2])?;
    /// assert_eq!(alone.world_member(2), alone.member(0));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn world_member(&self, world_rank: usize) -> Option<Member<'_>> {
        Member::of(&self.inner.node.roster, world_rank)
    }

    /// The number of `member` in this group, or `None` if it is not in it. This is the inverse of
    /// [`member`](Self::member).
    ///
    /// ```
    /// let world = &ringway::Group::local(3)?[2];
    /// let pair = world.subgroup(&[2, 0])?;
    /// let numbers = [0, 1, 2].map(|rank| pair.rank_of(world.member(rank).unwrap()));
    /// assert_eq!(numbers, [Some(1), None, Some(0)]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn rank_of(&self, member: Member<'_>) -> Option<usize> {
        let rank = self.context.members.iter().position(|&rank| rank == member.rank);
        rank.filter(|&rank| self.member(rank) == Some(member))
    }

    /// A fingerprint of this group's layout: its ranks' hosts, islands and cables, and all else that chooses the order
    /// of a reduction. It is equal on all members. Two runs with the same fingerprint, inputs, `RINGWAY_ALGO` and
    /// release of ringway get the same bits.
    ///
    /// ```
    /// let [one, other] = [ringway::Group::local(3)?, ringway::Group::local(3)?];
    /// assert_eq!(one[0].layout_fingerprint(), other[2].layout_fingerprint());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn layout_fingerprint(&self) -> u64 {
        self.inner.node.shape(&self.context.members).fingerprint()
    }

    /// The started forms of the operations, which return at once.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let pending = world.start().all_reduce(vec![1.0f32; 1000], ringway::Op::Avg);
    /// // Compute something else here.
    /// assert_eq!(pending.wait()?[0], 1.0);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn start(&self) -> Start<'_> {
        Start { group: self, options: Options::default() }
    }

    /// Another handle on this group, whose calls time out after `limit` instead of `RINGWAY_TIMEOUT`. Subgroups
    /// that are made from the handle inherit the limit. A call that times out fails the group.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// world.with_timeout(std::time::Duration::from_secs(5)).barrier()?;
    /// world.with_timeout(None).barrier()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    #[must_use]
    pub fn with_timeout(&self, limit: impl Into<Option<Duration>>) -> Self {
        let mut handle = self.clone();
        handle.context.timeout = limit.into();
        handle
    }

    /// Fails the group on every rank, unless it has failed already. It may be called from any thread,
    /// and ends every operation in progress with an error that shows `reason`. Other groups go on.
    ///
    /// If `reason` quotes the [`Error`] that this rank has just had in another group, the group fails with
    /// that error's kind and culprit, so that all ranks name the first cause.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// world.abort("the loss is NaN");
    /// assert_eq!(world.barrier().unwrap_err().kind(), ringway::ErrorKind::Aborted);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn abort(&self, reason: impl fmt::Display) {
        let Inner { node, slot, .. } = &*self.inner;
        let reason = text::printable(&reason.to_string(), 1024);
        let text = format!("{} aborted the group: {reason}", node.roster.name(node.me));
        node.driver.abort(slot, Fault::new(FaultKind::Aborted, text).blaming(node.me));
    }

    /// Returns the error that an allreduce would now fail with, as far as this rank knows. It sends nothing and
    /// does not wait, so a watchdog may call it from any thread.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// world.check()?;
    /// world.abort("the loss is NaN");
    /// assert_eq!(world.check().unwrap_err().kind(), ringway::ErrorKind::Aborted);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn check(&self) -> Result<()> {
        let Inner { node, slot, .. } = &*self.inner;
        node.driver.check(slot).map_err(|fault| self.error("check", fault))
    }

    /// How many operations this rank has in progress on the group, from any thread. It is 0 once the group has failed or
    /// is being closed.
    ///
    /// ```
    /// let world = ringway::Group::local(2)?.remove(0);
    /// assert_eq!(world.in_progress(), 0);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn in_progress(&self) -> usize {
        self.inner.node.driver.in_progress(&self.inner.slot)
    }

    /// Call this in place of a collective that a layer above ringway has refused on this rank. If every rank
    /// refuses that collective, the group goes on. Otherwise the group fails, and the other ranks' errors show
    /// `reason`. Simply skipping the collective would match this rank's next one with the others' current one.
    ///
    /// ```
    /// let [first, second] = ringway::Group::local(2)?.try_into().unwrap();
    /// first.refuse("the tensor is sparse");
    /// assert!(second.barrier().unwrap_err().to_string().contains("the tensor is sparse"));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn refuse(&self, reason: impl fmt::Display) {
        let fault = self.context.refusal(text::printable(&reason.to_string(), 1024));
        let _ = self.run(Label::Other("refuse"), Ok((Part::refused(fault), None)));
    }

    /// What this rank has done so far, in all of its groups.
    ///
    /// ```
    /// assert!(ringway::Group::local(1)?[0].counters()?.links.is_empty());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn counters(&self) -> Result<Counters> {
        self.inner.node.driver.counters().map_err(|fault| self.error("counters", fault))
    }

    /// Pins a buffer, so that verbs links send from it and receive into it without a copy. Pinning takes about as long as filling
    /// the buffer, and counts against `ulimit -l`, so use it for large buffers that are used again and again.
    /// The other ranks need not do the same.
    ///
    /// This cannot fail. If there is no verbs link, the buffer works as any other does. So it does if the limit
    /// is too low, and ringway then logs a warning.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let mut gradients = world.register(vec![0.0f32; 1 << 20]);
    /// for _step in 0..10 {
    ///     world.all_reduce(&mut gradients, ringway::Op::Avg)?;
    /// }
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn register<T: Plain, B: AsMut<[T]> + 'static>(&self, buffer: B) -> Registered<T, B> {
        Registered::new(&self.inner.node, buffer)
    }

    pub(crate) fn world(node: Node) -> Result<Self, Fault> {
        let members = (0..node.roster.size()).collect();
        let context = CallContext {
            members,
            rank: node.me,
            me: node.me,
            timeout: node.access.settings.timeout,
        };
        Self::open(Arc::new(node), None, context)
    }

    fn open(
        node: Arc<Node>,
        parent: Option<Parent<'_>>,
        context: CallContext,
    ) -> Result<Self, Fault> {
        let shape = node.shape(&context.members);
        let is_one_region = shape.hierarchy.is_one_region();
        let slot = node.driver.open(parent, Arc::clone(&context.members), context.rank, shape)?;
        let inner = Inner::new(node, slot, context.timeout, is_one_region);
        Ok(Self { inner: Arc::new(inner), context })
    }

    /// Runs an operation to its end, and returns a collective's number or a receive's sender.
    fn run(&self, label: Label, parts: Result<Parts<'_>, Fault>) -> Result<u64> {
        let Inner { node, slot, .. } = &*self.inner;
        self.explain(label, parts.and_then(|parts| node.driver.run(slot, parts)))
    }

    #[inline]
    fn explain(&self, label: Label, ended: Result<Ended, Fault>) -> Result<u64> {
        Err(match (label, ended) {
            (_, Ok((number, Ok(())))) => return Ok(number),
            (Label::Collective(collective), Ok((number, Err(fault)))) => {
                self.error(format_args!("{} #{number}", collective.name()), fault)
            }
            (Label::Collective(collective), Err(fault)) => self.error(collective.name(), fault),
            (Label::Other(name), Ok((_, Err(fault))) | Err(fault)) => self.error(name, fault),
        })
    }

    /// The number that `rank` keeps through shrinks and admissions.
    fn number(&self, rank: usize) -> u32 {
        self.inner.numbers.get().map_or(rank as u32, |numbers| numbers[rank])
    }

    /// The error that says that `what` failed because of `fault`.
    fn error(&self, what: impl fmt::Display, fault: Fault) -> Error {
        Error::new(what, fault).among(&self.inner.node.roster)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

impl Inner {
    fn new(
        node: Arc<Node>,
        slot: GroupSlot,
        timeout: Option<Duration>,
        is_one_region: bool,
    ) -> Self {
        let (numbers, refusals, last_split, async_splits, closed) = Default::default();
        Self {
            node,
            slot,
            timeout,
            is_one_region,
            numbers,
            refusals,
            last_split,
            async_splits,
            closed,
        }
    }
}
