//! Rounds that make and end groups.

use super::Generator;
use crate::program::{Action, GroupId};

impl Generator<'_> {
    /// Makes a subgroup of `parent`, or splits it.
    pub(super) fn make_groups(&mut self, parent: GroupId) {
        let first = self.thread.groups.len();
        if self.rng.one_in(2) {
            self.subgroup(parent)
        } else {
            self.split(parent)
        }
        // All new groups begin alike, so two that the library confuses give wrong data, not an error.
        (first..self.thread.groups.len()).for_each(|group| self.plain_sum(group));
    }

    /// Makes, uses and ends groups in quick succession, so that this races between the threads.
    pub(super) fn short_lived_groups(&mut self, parent: GroupId) {
        for _ in 0..self.rng.within(2..10) {
            let first = self.thread.groups.len();
            self.make_groups(parent);
            (first..self.thread.groups.len()).for_each(|group| self.end_group(group));
        }
    }

    /// The group's subgroups, and the handles of its operations, outlive it.
    pub(super) fn end_group(&mut self, group: GroupId) {
        self.groups.retain(|&open| open != group);
        for rank in 0..self.size(group) {
            // `close` ends a receive whose message is still on its way, whereas a drop leaves the group
            // to the receive's handle.
            let receiving = self.handles.iter().any(|&handle| {
                let call = self.thread.call(handle);
                call.group == group
                    && call.operation.receives()
                    && self.thread.caller(handle) == rank
            });
            let closes = self.rng.one_in(2) && !receiving;
            let end = if closes { Action::Close } else { Action::DropGroup };
            self.push(group, rank, end(group));
        }
    }

    fn subgroup(&mut self, parent: GroupId) {
        let size = self.size(parent);
        let mut ranks = self.rng.shuffled(0..size);
        if self.rng.one_in(2) {
            ranks.truncate(self.rng.within(1..size + 1));
        }
        if self.rng.one_in(2) {
            ranks.sort_unstable();
        }
        let child = self.add_group(parent, &ranks);
        for &rank in &ranks {
            self.push(parent, rank, Action::Subgroup { parent, ranks: ranks.clone(), child });
        }
    }

    fn split(&mut self, parent: GroupId) {
        let (size, colors, keys) =
            (self.size(parent), self.rng.within(1..3), self.rng.within(1..4));
        let wishes: Vec<_> =
            (0..size).map(|_| (self.rng.below(colors), self.rng.below(keys))).collect();
        for color in 0..colors {
            let mut ranks: Vec<_> = (0..size).filter(|&rank| wishes[rank].0 == color).collect();
            if ranks.is_empty() {
                continue;
            }
            ranks.sort_by_key(|&rank| (wishes[rank].1, rank));
            let child = self.add_group(parent, &ranks);
            for rank in ranks {
                self.push(
                    parent,
                    rank,
                    Action::Split { parent, color, key: wishes[rank].1, child },
                );
            }
        }
    }

    fn add_group(&mut self, parent: GroupId, ranks: &[usize]) -> GroupId {
        let members = ranks.iter().map(|&rank| self.thread.groups[parent][rank]).collect();
        let group = self.thread.groups.len();
        self.thread.groups.push(members);
        self.groups.push(group);
        group
    }
}
