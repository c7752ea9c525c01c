//! Closing a group, on request or when its last handle is dropped.

use std::sync::Arc;
use std::thread;

use ringway_base::Fault;
use ringway_engine::Health;

use super::{Group, Inner};
use crate::{Error, Result, background};

/// How closing went.
pub(super) struct Closed {
    had_failed: bool,
    result: Result<(), Fault>,
}

impl Group {
    /// Closes the group for every handle on it. Its subgroups go on.
    ///
    /// This waits for the operations that were started, up to their deadlines, but a receive that has no
    /// message yet ends at once. If this rank has seen a failure, or a peer is blocked on this rank, the wait
    /// ends after 30 seconds without progress.
    ///
    /// Closing a rank's last group also leaves the job, and waits for the peers to confirm that they have
    /// received all that was sent to them. That wait outlasts an outage of `RINGWAY_DEAD_AFTER`, and is at least
    /// 30 seconds. It does not wait for the peers to close, unless this rank relays for them.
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
        let Inner { node, async_splits, .. } = &*self.inner;
        if node.driver.check_process().is_err() {
            return Ok(());
        }
        async_splits.wait_while(|_| true);
        let result = self.inner.close().map_or(Ok(()), |closed| closed.result.clone());
        // If only dropped groups are left, one of them leaves the job, and the caller counts on that being done.
        node.dropped_groups.wait_while(|dropped| node.driver.open_groups() <= dropped);
        result.map_err(|fault| self.error("close", fault))
    }

    /// As [`close`](Self::close), but it does not block. The future works on any executor.
    ///
    /// # Cancel safety
    ///
    /// The group is closed even if the future is dropped, and a normal exit of the process waits for that.
    ///
    /// ```
    /// async fn finish(world: ringway::Group) -> ringway::Result<()> {
    ///     world.close_async().await
    /// }
    /// ```
    pub fn close_async(self) -> impl Future<Output = Result<()>> + Send {
        background::run("close", true, move || self.close())
    }
}

impl Inner {
    /// Leaves the closing to a new thread. This value must be about to be dropped.
    fn close_elsewhere(&self) -> std::io::Result<()> {
        let (node, slot) = (Arc::clone(&self.node), self.slot.successor());
        let closings = (background::delay_exit(), node.dropped_groups.add());
        background::spawn(move || drop((Self::new(node, slot, None, false), closings)))
    }

    /// Closes the group, or waits for whoever is doing so.
    fn close(&self) -> Option<&Closed> {
        self.node.driver.check_process().ok()?;
        Some(self.closed.get_or_init(|| {
            let driver = &self.node.driver;
            let (health, was_last) = driver.retire(&self.slot);
            // Keep the group until the links have closed, since a peer's last frames may show a mismatch.
            let failed = health == Health::Failed;
            let goodbye = if was_last { self.node.leave(failed) } else { Ok(()) };
            let result = driver.close(&self.slot).and(goodbye);
            Closed { had_failed: health != Health::Sound, result }
        }))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let is_open = self.closed.get().is_none() && self.node.driver.check_process().is_ok();
        if is_open
            && background::is_on_runtime()
            && !thread::panicking()
            && self.close_elsewhere().is_ok()
        {
            return;
        }
        // Warn only of a failure in closing. An earlier one has been reported by a call, or affected no call.
        if self.closed.get().is_none()
            && let Some(Closed { had_failed: false, result: Err(fault) }) = self.close()
        {
            self.node.log.warn(Error::new("close", fault.clone()));
            self.node.log.flush();
        }
        if self.node.driver.check_process().is_err() {
            // The node's threads and descriptors do not exist here, so it must never be dropped.
            std::mem::forget(Arc::clone(&self.node));
        }
    }
}
