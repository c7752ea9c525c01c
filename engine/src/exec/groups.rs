//! All of a rank's groups, by key and by id.

use ringway_transport::link::{Fate, GroupId, Payloads};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::event::{ExecEvent, Result};
use super::group::GroupState;
use super::group_ids::GroupIds;
use super::links::Payload;
use super::resources::Resources;
use crate::memory::Memory;
use crate::operation::{GroupKey, Origin};

/// The most groups that peers may be using before this rank has made them.
pub const MAX_UNJOINED: usize = 65_536;

pub struct Groups<M> {
    by_key: Slab<GroupState<M>>,
    keys: FxHashMap<GroupId, GroupKey>,
    /// A group that was made here and is not in `keys` has been closed.
    ids: GroupIds,
    /// How many of the groups this rank has made. Peers are already using the others.
    joined: usize,
}

/// What a group's id means on this rank.
pub enum Found {
    Key(GroupKey),
    Closed,
    /// The group is new, and this rank has no room for another.
    TooMany,
}

impl<M: Memory> Groups<M> {
    pub fn new() -> Self {
        Self {
            by_key: Slab::new(),
            keys: FxHashMap::default(),
            ids: GroupIds::default(),
            joined: 0,
        }
    }

    /// The key of the next group of `members`.
    pub fn make(&mut self, origin: Origin, members: &[u32]) -> GroupKey {
        let (parent, way) = match origin {
            Origin::World => (None, 0),
            Origin::Subgroup(parent) => (Some(parent), 1),
            Origin::Split(parent) => (Some(parent), 2),
            Origin::After(parent) => (Some(parent), 3),
        };
        let id = self.ids.make(parent.map(|parent| self.get(parent).id()), way, members);
        self.joined += 1;
        self.key(id).unwrap_or_else(|| self.insert(id))
    }

    /// The group that a peer names. A group that this rank has yet to make gets a place to wait in.
    #[inline]
    pub fn find(&mut self, id: GroupId) -> Found {
        match self.key(id) {
            Some(key) => Found::Key(key),
            None if self.ids.was_made(id) => Found::Closed,
            None if self.by_key.len() - self.joined >= MAX_UNJOINED => Found::TooMany,
            None => Found::Key(self.insert(id)),
        }
    }

    #[inline]
    pub fn key(&self, id: GroupId) -> Option<GroupKey> {
        self.keys.get(&id).copied()
    }

    pub fn keys(&self) -> impl Iterator<Item = GroupKey> + use<M> {
        (0..self.by_key.capacity()).map(GroupKey)
    }

    pub fn get(&self, key: GroupKey) -> &GroupState<M> {
        &self.by_key[key.0]
    }

    pub fn get_mut(&mut self, key: GroupKey) -> &mut GroupState<M> {
        &mut self.by_key[key.0]
    }

    /// The group with this key, unless there is none or it has stopped.
    #[inline]
    pub fn live(&mut self, key: GroupKey) -> Option<&mut GroupState<M>> {
        self.by_key.get_mut(key.0).filter(|group| group.cancelled().is_none())
    }

    /// Lets a live group act. If the group finds that it cannot go on, it is stopped, and that is reported.
    #[inline]
    pub fn run<T>(
        &mut self,
        key: GroupKey,
        res: &mut Resources<M>,
        act: impl FnOnce(&mut GroupState<M>, &mut Resources<M>) -> Result<T>,
    ) -> Option<T> {
        let result = act(self.live(key)?, res);
        self.check(key, result, res)
    }

    /// Tells an operation what has become of one of its frames.
    #[inline]
    pub fn sent(&mut self, (payload, len, fate): (Payload, usize, Fate), res: &mut Resources<M>) {
        match payload {
            Payload::Step { group, position, step, .. } => self.run(group, res, |group, res| {
                group.act(res, |collectives, _, io| collectives.sent(position, step, len, fate, io))
            }),
            Payload::Transfer { group, key, .. } => self.run(group, res, |group, res| {
                group.note_movement(res.now);
                group.act(res, |_, messages, io| messages.sent(key, len, fate, io))
            }),
        };
    }

    /// Stops a group for the error in `result`, if there is one.
    #[inline]
    pub fn check<T>(
        &mut self,
        key: GroupKey,
        result: Result<T>,
        res: &mut Resources<M>,
    ) -> Option<T> {
        let stop = |error| {
            self.stop(key, res);
            res.events.push_back(ExecEvent::Stopped(key, error));
        };
        result.map_err(stop).ok()
    }

    #[cold]
    pub fn stop(&mut self, key: GroupKey, res: &mut Resources<M>) {
        if self.live(key).is_some() {
            res.links.cancel(self.get(key).id(), self);
            self.get_mut(key).stop(res);
            res.parked.remove(&key);
            self.discard_unwanted(res);
        }
    }

    /// Whether a group has stopped or been closed here, so that no chunk of it will be read.
    pub fn has_ended(&self, id: GroupId) -> bool {
        self.key(id)
            .map_or_else(|| self.ids.was_made(id), |key| self.get(key).cancelled().is_some())
    }

    /// Releases the peers' chunks for such groups.
    fn discard_unwanted(&self, res: &mut Resources<M>) {
        let Some(region) = &mut res.region else { return };
        for number in 0..region.all_slots() {
            if let Some(chunk) =
                region.published_in(number).filter(|chunk| self.has_ended(chunk.group))
            {
                region.discard(&chunk);
            }
        }
    }

    pub fn remove(&mut self, key: GroupKey) {
        let id = self.by_key.remove(key.0).id();
        self.keys.remove(&id);
        self.ids.close(id);
        self.joined -= 1;
    }

    fn insert(&mut self, id: GroupId) -> GroupKey {
        let key = GroupKey(self.by_key.vacant_key());
        self.by_key.insert(GroupState::new(id, key));
        self.keys.insert(id, key);
        key
    }
}

impl<M: Memory> Payloads<Payload> for Groups<M> {
    #[inline]
    fn bytes<'a>(&'a self, payload: &'a Payload, from: usize) -> &'a [u8] {
        match *payload {
            Payload::Step { group, position, step, offset } => {
                self.get(group).collectives().source(position, step, offset + from)
            }
            Payload::Transfer { group, key, offset } => {
                self.get(group).messages().source(key, offset + from)
            }
        }
    }
}
