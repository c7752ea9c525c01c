//! The topics of recent floods, so that each flood is forwarded once and replies can retrace its route.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use ringway_base::MAX_WORLD;
use rustc_hash::FxHashMap;

/// How many topics are remembered, so as not to pass them on twice: enough for every rank of the
/// largest job to flood two notices at once.
const MAX_TOPICS: usize = 2 * MAX_WORLD as usize;

#[derive(Debug, Default)]
pub(super) struct Topics {
    /// The neighbour from which each flood came, or this rank for its own floods.
    upstreams: FxHashMap<u64, u32>,
    /// Oldest first.
    order: VecDeque<u64>,
}

impl Topics {
    /// Returns whether `topic` is new.
    pub(super) fn insert(&mut self, topic: u64, upstream: u32) -> bool {
        let Entry::Vacant(entry) = self.upstreams.entry(topic) else { return false };
        entry.insert(upstream);
        if self.order.len() == MAX_TOPICS {
            self.order.pop_front().map(|oldest| self.upstreams.remove(&oldest));
        }
        self.order.push_back(topic);
        true
    }

    pub(super) fn upstream(&self, topic: u64) -> Option<u32> {
        self.upstreams.get(&topic).copied()
    }
}
