//! Declaring long work.

use std::fmt;
use std::sync::{Arc, Weak};

use ringway_engine::BusyKey;

use super::Group;
use crate::node::Node;

/// Long work that this rank has declared with [`Group::busy`]. It ends when this is dropped.
///
/// ```
/// let busy: ringway::Busy = ringway::Group::from_env()?.busy("saving a checkpoint");
/// drop(busy);
/// # Ok::<(), ringway::Error>(())
/// ```
#[must_use = "the work counts as over once this is dropped"]
pub struct Busy {
    node: Weak<Node>,
    key: Option<BusyKey>,
}

impl Group {
    /// Declares that this rank is busy with long work, until the guard is dropped.
    ///
    /// Ranks that wait for this one, in any of its groups, show `label` in their warnings, and their deadlines
    /// restart when the work ends. They still fail at once if this rank dies. Nothing is sent unless a rank has
    /// waited a long time, so this is cheap. A label is cut to 120 bytes.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// if world.rank() == 0 {
    ///     let _busy = world.busy("building datasets");
    ///     // This may take hours.
    /// }
    /// world.barrier()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn busy(&self, label: impl fmt::Display) -> Busy {
        let node = &self.inner.node;
        Busy { node: Arc::downgrade(node), key: node.driver.begin_busy(&label.to_string()) }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        if let Some((node, key)) = self.node.upgrade().zip(self.key.take()) {
            node.driver.end_busy(key);
        }
    }
}

impl fmt::Debug for Busy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Busy").finish_non_exhaustive()
    }
}
