//! The ids of groups, on which the members agree without conferring.
//!
//! A group's family is a digest of its parent's id and of its set of members, and its serial number says
//! how many groups of that family came before. So threads that make groups from different parents need
//! keep no order among themselves.

use std::collections::VecDeque;

use ringway_base::{codec, digest};
use ringway_transport::link::GroupId;
use rustc_hash::FxHashMap;

/// How many families are remembered once they can have no more groups. A frame for one that has been
/// forgotten is taken to be for a group that this rank has yet to make.
const MAX_FINISHED: usize = 16_384;

#[derive(Default)]
pub struct GroupIds {
    families: FxHashMap<u64, Family>,
    /// For each open group, the families that have been made from it.
    children: FxHashMap<GroupId, Vec<u64>>,
    finished: VecDeque<u64>,
}

struct Family {
    made: u64,
    /// How many of its groups are open, and one more while their parent is.
    open: u64,
}

impl GroupIds {
    /// The id of the next group of `members`. `way` tells apart the ways to make one from `parent`.
    pub fn make(&mut self, parent: Option<GroupId>, way: u8, members: &[u32]) -> GroupId {
        let mut sorted = members.to_vec();
        sorted.sort_unstable();
        let family = digest(&codec::encode(&(parent, way, sorted)));
        let entry = self.families.entry(family).or_insert_with(|| {
            parent.into_iter().for_each(|id| self.children.entry(id).or_default().push(family));
            Family { made: 0, open: 1 }
        });
        (entry.made, entry.open) = (entry.made + 1, entry.open + 1);
        GroupId { family, serial: entry.made - 1 }
    }

    pub fn was_made(&self, id: GroupId) -> bool {
        self.families.get(&id.family).is_some_and(|family| id.serial < family.made)
    }

    /// Notes that a group that was made here has been closed.
    pub fn close(&mut self, id: GroupId) {
        for key in self.children.remove(&id).into_iter().flatten().chain([id.family]) {
            let family = self.families.get_mut(&key).expect("a family outlasts its groups");
            family.open -= 1;
            self.finished.extend((family.open == 0).then_some(key));
        }
        let excess = self.finished.len().saturating_sub(MAX_FINISHED);
        for key in self.finished.drain(..excess) {
            self.families.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_groups_that_come_and_go_leave_a_bounded_record() {
        let mut ids = GroupIds::default();
        let world = ids.make(None, 0, &[0, 1]);
        let kept_parent = ids.make(Some(world), 0, &[0]);
        let kept = ids.make(Some(kept_parent), 0, &[0]);
        ids.close(kept_parent);
        for _ in 0..2 * MAX_FINISHED {
            let outer = ids.make(Some(world), 0, &[0, 1]);
            let inner = ids.make(Some(outer), 0, &[0, 1]);
            ids.close(outer);
            ids.close(inner);
            assert!(inner.family != outer.family && ids.was_made(inner) && ids.was_made(outer));
        }
        assert!(ids.was_made(kept) && ids.families.len() <= MAX_FINISHED + 4);
    }
}
