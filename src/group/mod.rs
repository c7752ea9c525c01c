//! A group of ranks, and its collectives.

mod subgroup;

use std::fmt;
use std::sync::{Arc, OnceLock};

use ringway_collectives::Content;
use ringway_collectives::engine::Call;
use ringway_collectives::kernel::Kernel;
use ringway_collectives::schedule::Collective;
use ringway_transport::{Fault, FaultKind};

use crate::buffers::sealed::Token;
use crate::driver::Seat;
use crate::node::Node;
use crate::{Buffers, Config, Element, Error, Member, Op, Plain, Result, element};

/// Ranks that make collective calls together.
///
/// All of them must make the same calls in the same order, with the same types, lengths, operations
/// and roots. If they do not, the calls fail with an error that shows the difference.
///
/// A clone is another handle on the same group. Calls are numbered as they arrive, so threads that
/// call in no fixed order need a [`subgroup`](Self::subgroup) each: like calls would be paired
/// crosswise, with no error.
///
/// Calls block, and need no async runtime. Dropping the
/// last handle does what [`close`](Self::close) does, but can only log a failure. In a forked child
/// the handles are inert: calls fail, and dropping them leaves the parent's group alone.
///
/// # Errors
///
/// Every collective fails if a member dies, leaves or disagrees, or its deadline passes. The group
/// has then failed for good, and later calls return the same cause.
#[derive(Clone)]
pub struct Group(Arc<Inner>);

struct Inner {
    node: Arc<Node>,
    seat: Seat,
    members: Arc<[u32]>,
    rank: u32,
    closed: OnceLock<Closed>,
}

/// How closing went.
struct Closed {
    had_failed: bool,
    result: Result<(), Fault>,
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
        self.0.rank as usize
    }

    /// How many ranks there are.
    ///
    /// ```
    /// assert_eq!(ringway::Group::local(3)?[1].size(), 3);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn size(&self) -> usize {
        self.0.members.len()
    }

    /// Where `rank` runs, or `None` if the group has no such rank.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// println!("the root is {}", world.member(0).unwrap());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn member(&self, rank: usize) -> Option<Member<'_>> {
        Some(Member { roster: &self.0.node.roster, rank: *self.0.members.get(rank)? })
    }

    /// Combines all ranks' values element by element, and gives every rank the result, bit for bit
    /// the same.
    ///
    /// ```
    /// use ringway::{Group, Op};
    ///
    /// let world = Group::from_env()?;
    /// let mut gradients = vec![0.25f32; 1 << 20];
    /// world.all_reduce(&mut gradients, Op::Avg)?;
    /// assert_eq!(gradients[0], 0.25);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn all_reduce<T: Element>(
        &self,
        buffers: &mut (impl Buffers<T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        let (input, output) = buffers.split(Token);
        let call = self.describe(Collective::AllReduce, input, output).and_then(|call| {
            let scalar = call.content.scalar.expect("every element is a scalar");
            let kernel = Kernel::new(scalar, op.operation()).map_err(|pair| pair.to_string())?;
            Ok(Call { reduction: Some((op.operation(), kernel)), ..call })
        });
        self.run(Collective::AllReduce, call, input, output)
    }

    /// Gives every rank the values of `root`. Out of place, only the root's input is looked at.
    ///
    /// A rank's success means that it has done its part: the root may return before the others have
    /// called, and then hears of a mismatch from a later call or from [`close`](Self::close).
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let mut seed = [if world.rank() == 0 { 42u64 } else { 0 }];
    /// world.broadcast(&mut seed, 0)?;
    /// assert_eq!(seed, [42]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn broadcast<T: Plain>(
        &self,
        buffers: &mut (impl Buffers<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let (input, output) = buffers.split(Token);
        let input = input.filter(|_| root == self.rank());
        let call = self
            .describe(Collective::Broadcast, input, output)
            .and_then(|call| Ok(Call { root: Some(self.root(root)?), ..call }));
        self.run(Collective::Broadcast, call, input, output)
    }

    /// Returns once every rank has called it.
    ///
    /// ```
    /// ringway::Group::from_env()?.barrier()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn barrier(&self) -> Result<()> {
        let call = self.describe::<()>(Collective::Barrier, None, &[]);
        self.run::<()>(Collective::Barrier, call, None, &mut [])
    }

    /// Closes the group for every handle on it. Its subgroups go on. Closing a rank's last group
    /// says goodbye, and waits up to 30 seconds for the
    /// peers to confirm that they have all that was sent to them. It does not wait for them to close,
    /// unless this rank relays for them.
    ///
    /// # Errors
    ///
    /// If the group has failed, a member has died, or a peer did not confirm. Every handle gets the
    /// same answer.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let other_handle = world.clone();
    /// world.close()?;
    /// assert_eq!(other_handle.barrier().unwrap_err().kind(), ringway::ErrorKind::Closed);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn close(self) -> Result<()> {
        let result = self.0.close().map_or(Ok(()), |closed| closed.result.clone());
        result.map_err(|fault| Error::new("close", fault))
    }

    pub(crate) fn world(node: Node) -> Result<Self, Fault> {
        let (members, rank) = ((0..node.roster.size()).collect(), node.me);
        Self::open(Arc::new(node), None, members, rank)
    }

    fn open(
        node: Arc<Node>,
        parent: Option<&Seat>,
        members: Arc<[u32]>,
        rank: u32,
    ) -> Result<Self, Fault> {
        let seat = node.driver.open(parent, Arc::clone(&members), rank, node.shape(&members))?;
        Ok(Self(Arc::new(Inner { node, seat, members, rank, closed: OnceLock::new() })))
    }

    /// The call on these buffers, or what is wrong with them.
    fn describe<T: Plain>(
        &self,
        collective: Collective,
        input: Option<&[T]>,
        output: &[T],
    ) -> Result<Call, String> {
        if let Some(input) = input.filter(|input| input.len() != output.len()) {
            return Err(format!(
                "the input has {} elements and the output {}",
                input.len(),
                output.len()
            ));
        }
        let (size, limit) = (size_of::<T>(), Content::MAX_ELEMENT_BYTES);
        if size > limit {
            return Err(format!("an element has {size} bytes, over the limit of {limit}"));
        }
        Ok(Call {
            collective,
            content: element::content::<T>(output.len()),
            check: None,
            reduction: None,
            root: None,
            in_place: input.is_none(),
            timeout: self.0.node.timeout,
        })
    }

    fn root(&self, root: usize) -> Result<u32, String> {
        match root < self.size() {
            true => Ok(root as u32),
            false => Err(format!("root {root} is outside a group of {}", self.size())),
        }
    }

    fn run<T: Plain>(
        &self,
        collective: Collective,
        call: Result<Call, String>,
        input: Option<&[T]>,
        output: &mut [T],
    ) -> Result<()> {
        let (node, seat) = (&self.0.node, &self.0.seat);
        let outcome = self.0.check_process().and_then(|()| match call {
            Ok(call) => node.driver.run(seat, call, input.unwrap_or_default(), output),
            Err(why) => {
                node.driver.refuse(seat, Fault::new(FaultKind::Argument, why).blaming(node.me))
            }
        });
        match outcome {
            Ok((_, Ok(()))) => Ok(()),
            Ok((number, Err(fault))) => {
                Err(Error::new(format_args!("{} #{number}", collective.name()), fault))
            }
            Err(fault) => Err(Error::new(collective.name(), fault)),
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

impl Inner {
    fn check_process(&self) -> Result<(), Fault> {
        if self.node.epoch.is_current() {
            return Ok(());
        }
        Err(Fault::new(
            FaultKind::Closed,
            "the group belongs to the process that this one was forked from",
        ))
    }

    /// Closes the group, or waits for whoever is doing so.
    fn close(&self) -> Option<&Closed> {
        self.check_process().ok()?;
        Some(self.closed.get_or_init(|| {
            let Node { driver, .. } = &*self.node;
            let retired = driver.retire(&self.seat);
            // The group stays until the goodbye is over, since a peer's last frames may show a mismatch.
            let goodbye = if retired.was_last { self.node.leave(retired.failed) } else { Ok(()) };
            Closed { had_failed: retired.failed, result: driver.close(&self.seat).and(goodbye) }
        }))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // An earlier failure has been reported by a call already, or was not needed for one.
        if self.closed.get().is_none()
            && let Some(Closed { had_failed: false, result: Err(fault) }) = self.close()
        {
            self.node.log.warn(Error::new("close", fault.clone()));
        }
        if self.check_process().is_err() {
            // The node's threads and descriptors do not exist here, so it must never be dropped.
            std::mem::forget(Arc::clone(&self.node));
        }
    }
}
