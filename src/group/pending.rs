//! The handle of a started operation.

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::refusals::MatchKey;
use super::{Group, Label};
use crate::Result;
use crate::driver::InFlight;

/// An operation in progress, from [`Group::start`]. Its output `O` is usually its buffers.
///
/// It can be waited for, polled, or awaited on any executor. A handle keeps its group open. So if you
/// [`forget`](std::mem::forget) a handle, call [`close`](Group::close): dropping the group will no longer close
/// it.
///
/// ```
/// use ringway::{Group, Op};
///
/// let world = Group::from_env()?;
/// let pending = world.start().all_reduce(vec![1.0f32; 1000], Op::Avg);
/// let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
/// let gradients = runtime.block_on(async { pending.await })?;
/// assert_eq!(gradients[0], 1.0);
/// # Ok::<(), ringway::Error>(())
/// ```
///
/// # Cancel safety
///
/// Dropping the handle of a receive withdraws the receive, so a timeout or a `select!` around it loses no
/// message. If the receive had already taken a message, the next matching receive gets that message.
///
/// A collective or a send still takes place if its handle is dropped, so the group stays in step. Its buffers
/// are freed when it ends, and a failure shows at the group's next call. If the handle of a `send_recv` is
/// dropped, the send goes on and the receive is withdrawn.
#[must_use = "without its handle a receive is withdrawn, and any operation's buffers and result are lost"]
pub struct Pending<O> {
    pub(super) group: Group,
    pub(super) label: Label,
    /// `None` once the outcome has been taken.
    pub(super) in_flight: Option<InFlight>,
    /// The match keys of the operation's messages, if they were refused.
    pub(super) refused: Vec<MatchKey>,
    pub(super) unpack: Unpack<O>,
}

/// Makes an operation's output from the owner of its memory and, for a receive, the sender's rank.
pub(super) type Unpack<O> = fn(Box<dyn Any + Send>, usize) -> O;

impl<O> Pending<O> {
    /// Blocks until the operation has ended, moving its data meanwhile.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let weights = world.start().broadcast(vec![1u8; 10], 0).wait()?;
    /// assert_eq!(weights.len(), 10);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn wait(self) -> Result<O> {
        let (output, result) = self.finish();
        result.map(|()| output)
    }

    /// As [`wait`](Self::wait), but gives the buffers back after a failure too. Whatever the operation
    /// could write is then unspecified.
    ///
    /// # Panics
    ///
    /// If the handle has already been awaited to its end.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let (weights, result) = world.start().broadcast(vec![1u8; 10], 99_999).finish();
    /// assert!(result.is_err() && weights == [1; 10]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn finish(mut self) -> (O, Result<()>) {
        self.complete()
    }

    /// Blocks until the operation has ended or `limit` has passed, moving its data meanwhile, and returns
    /// whether it has ended. The limit is not a deadline: an operation that has not ended simply goes on.
    ///
    /// ```
    /// let barrier = ringway::Group::from_env()?.start().barrier();
    /// while !barrier.wait_for(std::time::Duration::from_millis(100)) {
    ///     // Look for a signal, or show that the program is alive.
    /// }
    /// barrier.wait()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn wait_for(&self, limit: Duration) -> bool {
        let driver = &self.group.inner.node.driver;
        self.in_flight.as_ref().is_none_or(|op| driver.wait_for(op, limit))
    }

    /// Whether the operation has ended, so that waiting would not block.
    ///
    /// ```
    /// let barrier = ringway::Group::from_env()?.start().barrier();
    /// while !barrier.is_finished() {
    ///     std::thread::yield_now(); // or do some work
    /// }
    /// barrier.wait()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn is_finished(&self) -> bool {
        self.has_ended(None, false)
    }

    /// As [`is_finished`](Self::is_finished), but also wakes the async task of `context` when the operation has
    /// ended. Only the latest context is woken.
    ///
    /// ```
    /// let barrier = ringway::Group::from_env()?.start().barrier();
    /// let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    /// runtime.block_on(std::future::poll_fn(|context| barrier.poll_finished(context)));
    /// assert!(barrier.is_finished());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn poll_finished(&self, context: &mut Context<'_>) -> Poll<()> {
        if self.has_ended(Some(context.waker()), false) { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Starts a message's [lazy deadline](crate::Start::lazy_deadline), unless it is running. `wait`,
    /// `finish` and awaiting do so too, and the other methods do not.
    ///
    /// ```
    /// let world = ringway::Group::local(1)?[0].with_timeout(std::time::Duration::from_millis(10));
    /// let receiving = world.start().lazy_deadline().recv([0u8], 0, 0);
    /// receiving.start_deadline();
    /// assert!(receiving.wait_for(std::time::Duration::from_secs(60)));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn start_deadline(&self) {
        let inner = &self.group.inner;
        self.in_flight.iter().for_each(|op| inner.node.driver.start_deadline(&inner.slot, op));
    }

    /// Lets the operation go on with no handle, even if it is a receive. A detached receive still takes its
    /// message, and its buffer is freed afterwards.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// world.start().recv([0u8], world.rank(), 0).detach();
    /// world.send(&[1u8], world.rank(), 0)?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn detach(mut self) {
        self.abandon(false);
    }

    fn abandon(&mut self, withdrawn: bool) {
        if let Some(op) = self.in_flight.take() {
            self.group.inner.node.driver.abandon(&self.group.inner.slot, op, withdrawn);
        }
    }

    fn has_ended(&self, waker: Option<&Waker>, waiting: bool) -> bool {
        let driver = &self.group.inner.node.driver;
        self.in_flight.as_ref().is_none_or(|op| driver.has_ended(op, waker, waiting))
    }

    fn complete(&mut self) -> (O, Result<()>) {
        self.start_deadline();
        self.refused.drain(..).for_each(|key| self.group.inner.refusals.read(key));
        let op = self.in_flight.take().expect("a started operation is finished only once");
        let (owner, ended) = self.group.inner.node.driver.complete(op);
        let result = self.group.explain(self.label, ended);
        let sender = match (self.label, &result) {
            (Label::Other(_), Ok(peer)) => self.group.sender(*peer),
            _ => 0,
        };
        ((self.unpack)(owner, sender), result.map(drop))
    }
}

impl<O> Future for Pending<O> {
    type Output = Result<O>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<O>> {
        self.start_deadline();
        if !self.has_ended(Some(context.waker()), true) {
            return Poll::Pending;
        }
        let (output, result) = self.complete();
        Poll::Ready(result.map(|()| output))
    }
}

impl<O> Drop for Pending<O> {
    fn drop(&mut self) {
        self.abandon(true);
    }
}

impl<O> fmt::Debug for Pending<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("operation", &self.label).finish_non_exhaustive()
    }
}
