//! All of a rank's groups: finding the one that a frame is for, and failing it.

use std::collections::VecDeque;

use ringway_base::{Fault, codec};
use ringway_transport::link::{GroupId, Header, Kind, Sink};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::group::{Group, Route};
use super::names::Names;
use super::roll::Standing;
use super::work::Excuse;
use super::{GroupKey, Origin, Shared};
use crate::Memory;

/// The most groups that peers may be using before this rank has made them.
const MAX_UNJOINED: usize = 65_536;
/// How many of the groups above it a group knows: its parent, and those nearest to the world.
const MAX_ANCESTORS: usize = 64;
const MAX_FOREIGN_FAILURES: usize = 64;
/// A frame up to this long arrives more or less at once.
const LONG_FRAME_BYTES: u32 = 4 << 10;

pub(super) struct Groups<M> {
    pub(super) by_key: Slab<Group<M>>,
    keys: FxHashMap<GroupId, usize>,
    /// A group that was made here and is not in `keys` has been closed.
    names: Names,
    /// How many of `by_key` this rank has made. Peers are already using the others.
    joined: usize,
    /// The groups that are being shrunk, and some that have been.
    shrinking: Vec<usize>,
    /// The latest failures of groups that are not known here. Most are other ranks' business, but
    /// this rank may be about to make one.
    foreign_failures: VecDeque<(GroupId, Fault, Option<u64>)>,
}

/// What a group's name means here.
pub(super) enum Found {
    Key(usize),
    Closed,
    /// It is new, and there is no room for it.
    TooMany,
}

impl<M: Memory> Groups<M> {
    pub(super) fn new() -> Self {
        Self {
            by_key: Slab::new(),
            keys: FxHashMap::default(),
            names: Names::default(),
            joined: 0,
            shrinking: Vec::new(),
            foreign_failures: VecDeque::new(),
        }
    }

    /// The key of the next group of `members`.
    pub(super) fn make(
        &mut self,
        origin: Origin,
        members: &[u32],
        shared: &mut Shared<M>,
    ) -> usize {
        let (parent, way) = match origin {
            Origin::World => (None, 0),
            Origin::Subgroup(parent) => (Some(parent), 1),
            Origin::Split(parent) => (Some(parent), 2),
            Origin::After(parent) => (Some(parent), 3),
        };
        let parent = parent.map(|GroupKey(parent)| &self.by_key[parent]);
        let id = self.names.make(parent.map(|parent| parent.id), way, members);
        let mut ancestors = parent.map(|parent| parent.ancestors.clone()).unwrap_or_default();
        let lineage = match (parent, origin) {
            // A group's successor takes its place, and is no subgroup of it.
            (Some(parent), Origin::After(_)) => parent.lineage,
            _ => {
                ancestors.truncate(MAX_ANCESTORS - 1);
                ancestors.extend(parent.map(|parent| parent.lineage));
                id
            }
        };
        let key = self.keys.get(&id).copied().unwrap_or_else(|| self.insert(id));
        (self.by_key[key].lineage, self.by_key[key].ancestors) = (lineage, ancestors);
        self.joined += 1;
        let failures = self.foreign_failures.iter().filter(|(failed, ..)| *failed == id);
        for (_, fault, unaffected) in Vec::from_iter(failures.cloned()) {
            self.failed(id, fault, unaffected, shared);
        }
        key
    }

    /// Takes another rank's word that a group has failed, leaving `unaffected` calls alone if that is given.
    pub(super) fn failed(
        &mut self,
        id: GroupId,
        fault: Fault,
        unaffected: Option<u64>,
        shared: &mut Shared<M>,
    ) {
        match (self.get(id), unaffected) {
            (Some(group), Some(unaffected)) => {
                group.note_failure_elsewhere(fault, unaffected, shared)
            }
            (Some(group), None) => {
                group.close_inquest(Some(fault.clone()), shared);
                group.fail(group.explain(fault), shared);
            }
            (None, _) => {
                if self.foreign_failures.len() == MAX_FOREIGN_FAILURES {
                    self.foreign_failures.pop_front();
                }
                self.foreign_failures.push_back((id, fault, unaffected));
            }
        }
    }

    /// Notes that a group is being shrunk, and fails those made from it that are in use. Idle ones go on.
    pub(super) fn begin_shrink(&mut self, key: usize, shared: &mut Shared<M>) {
        self.shrinking.extend((!self.shrinking.contains(&key)).then_some(key));
        let in_use = self.by_key.iter().filter(|(_, group)| group.is_in_use());
        for key in Vec::from_iter(in_use.map(|(key, _)| key)) {
            self.yield_to_shrink(key, shared);
        }
    }

    /// Fails a group if one that it was made from is being shrunk. Its members are wanted there.
    #[inline]
    pub(super) fn yield_to_shrink(&mut self, key: usize, shared: &mut Shared<M>) {
        if self.shrinking.is_empty() {
            return;
        }
        self.shrinking.retain(|&key| self.by_key[key].council.is_under_way());
        let cause = self.shrinking_ancestors(key).find_map(Group::first_cause).cloned();
        if let Some(cause) = cause {
            let fault = cause.note(
                "this group was made from one that is being shrunk; call `shrink` on that one",
            );
            self.with(key, shared, |_, _| Err::<(), _>(fault));
        }
    }

    /// Whether this rank is in the `shrink` of a group that this one was made from.
    pub(super) fn is_shrinking_above(&self, key: usize) -> bool {
        self.shrinking_ancestors(key).any(|group| group.council.is_sitting())
    }

    fn shrinking_ancestors(&self, key: usize) -> impl Iterator<Item = &Group<M>> {
        let shrinking = self.shrinking.iter().map(|&key| &self.by_key[key]);
        shrinking.filter(move |group| self.by_key[key].ancestors.contains(&group.lineage))
    }

    /// The group that a peer names. One that this rank has yet to make gets a place to wait in.
    pub(super) fn find(&mut self, id: GroupId) -> Found {
        if let Some(&key) = self.keys.get(&id) {
            Found::Key(key)
        } else if self.names.was_made(id) {
            Found::Closed
        } else if self.by_key.len() - self.joined >= MAX_UNJOINED {
            Found::TooMany
        } else {
            Found::Key(self.insert(id))
        }
    }

    pub(super) fn key(&self, id: GroupId) -> Option<usize> {
        self.keys.get(&id).copied()
    }

    pub(super) fn get(&mut self, id: GroupId) -> Option<&mut Group<M>> {
        Some(&mut self.by_key[*self.keys.get(&id)?])
    }

    /// Why this rank may be late: its own work, or that of a rank that it waits for.
    pub(super) fn excuse(&self, shared: &Shared<M>) -> Option<Excuse> {
        let passed_on =
            || self.by_key.iter().filter_map(|(_, group)| group.excuse(shared.me)).min();
        shared.work.excuse().or_else(passed_on)
    }

    /// Where this rank stands in a group, with `call` or else its last.
    pub(super) fn standing(
        &mut self,
        id: GroupId,
        call: Option<u64>,
        shared: &Shared<M>,
    ) -> Standing {
        let excuse = self.excuse(shared);
        let has_lost = self.get(id).is_some_and(|group| group.has_dead_member());
        // It may be waiting in another group for a rank that waits in this one.
        let stalled = has_lost && self.by_key.iter().any(|(_, group)| group.is_stalled(shared));
        match self.get(id) {
            Some(group) => {
                let standing = shared.standing(excuse.as_ref(), group.is_in_call());
                group.standing(call, Standing { stalled, ..standing })
            }
            None => shared.standing(excuse.as_ref(), false),
        }
    }

    /// Lets every group act on the passing of time.
    pub(super) fn look(&mut self, shared: &mut Shared<M>) {
        let excuse = self.excuse(shared);
        if excuse.is_some() {
            shared.work.until = Some(shared.now);
        }
        self.with_each(shared, |group, shared| group.look(excuse.as_ref(), shared));
        for (_, group) in &mut self.by_key {
            group.look_at_inquest(shared);
            if group.council.is_sitting() {
                let (council, mut chamber) = group.convene(shared);
                council.look(&mut chamber);
            }
        }
    }

    pub(super) fn remove(&mut self, key: usize) -> Group<M> {
        let group = self.by_key.remove(key);
        self.keys.remove(&group.id);
        self.names.close(group.id);
        self.joined -= 1;
        self.shrinking.retain(|&other| other != key);
        group
    }

    /// Lets a group act. If it finds a failure, it fails and the other ranks are told.
    pub(super) fn with<T>(
        &mut self,
        key: usize,
        shared: &mut Shared<M>,
        act: impl FnOnce(&mut Group<M>, &mut Shared<M>) -> Result<T, Fault>,
    ) -> Option<T> {
        let group = &mut self.by_key[key];
        let fault = match act(group, shared) {
            Ok(value) => return Some(value),
            Err(fault) => fault,
        };
        if group.failure.is_none() {
            let fault = group.explain(fault);
            if !group.open_inquest(shared) {
                group.announce_own_failure(&fault, shared);
            }
            group.fail(fault, shared);
        }
        None
    }

    /// As [`with`](Self::with), for every group that has not failed.
    pub(super) fn with_each(
        &mut self,
        shared: &mut Shared<M>,
        act: impl Fn(&mut Group<M>, &mut Shared<M>) -> Result<(), Fault>,
    ) {
        for key in 0..self.by_key.capacity() {
            if self.by_key.get(key).is_some_and(|group| group.failure.is_none()) {
                self.with(key, shared, &act);
            }
        }
    }

    fn insert(&mut self, id: GroupId) -> usize {
        let key = self.by_key.insert(Group::new(id, self.by_key.vacant_key()));
        self.keys.insert(id, key);
        key
    }

    /// A frame's group, unless it has failed or been closed since the frame began.
    fn live(&mut self, key: usize, header: &Header) -> Option<&mut Group<M>> {
        self.by_key.get_mut(key).filter(|group| group.id == header.group && group.failure.is_none())
    }
}

/// A frame's group and route.
pub(super) type Cursor = (usize, Route);

/// Takes one peer's frames.
pub(super) struct Inbox<'a, M> {
    pub(super) peer: u32,
    pub(super) groups: &'a mut Groups<M>,
    pub(super) shared: &'a mut Shared<M>,
    /// Set when the peer says goodbye.
    pub(super) goodbye: bool,
    /// Whether its latest frame is part of a stream.
    pub(super) streaming: bool,
}

impl<M: Memory> Inbox<'_, M> {
    /// Takes the peer's word that it has closed a group or is leaving, and the failure that came before.
    fn take_closing(&mut self, header: &Header, route: Route) {
        let Self { peer, groups, shared, .. } = self;
        let mut cause = None;
        if let Route::Hold(room) = route {
            cause = codec::decode::<Fault>(shared.arena.bytes(&room)).ok();
            shared.arena.release(room);
        }
        let cause = cause.map(|fault| fault.sanitized().within(shared.roster.size()));
        if header.kind() == Some(Kind::Goodbye) {
            (self.goodbye, shared.links.need(*peer).cause) = (true, cause);
        } else if let Some(group) = groups.get(header.group) {
            group.closed_by(*peer, cause, shared);
        }
    }
}

impl<M: Memory> Sink for Inbox<'_, M> {
    type Cursor = Cursor;

    fn begin(&mut self, header: &Header) -> Result<Cursor, String> {
        let discard = (usize::MAX, Route::Discard);
        let kind = header.kind().ok_or("a frame of an unknown kind")?;
        self.streaming = header.streaming != 0;
        self.shared.links.heard += u64::from(kind != Kind::Update);
        if let Kind::Goodbye | Kind::Closed = kind {
            let cause = (header.len > 0).then(|| self.shared.arena.reserve(header.len as usize));
            return Ok(cause.map_or(discard, |room| (usize::MAX, Route::Hold(room))));
        }
        let key = match self.groups.find(header.group) {
            Found::Key(key) if self.groups.live(key, header).is_some() => key,
            Found::Key(_) | Found::Closed => return Ok(discard),
            Found::TooMany => {
                return Err(format!("data for over {MAX_UNJOINED} groups that were not made here"));
            }
        };
        let route = self.groups.with(key, self.shared, |group, shared| {
            let route = group.begin(self.peer, header, shared)?;
            // A grant on a long frame should not wait for the frame's end.
            if header.len > LONG_FRAME_BYTES && !matches!(route, Route::Hold(_)) {
                group.advance(shared)?;
            }
            Ok(route)
        });
        Ok(route.map_or(discard, |route| (key, route)))
    }

    fn place(
        &mut self,
        header: &Header,
        (key, route): &Cursor,
        offset: usize,
    ) -> Option<&mut [u8]> {
        match route {
            Route::Place(step) => self.groups.live(*key, header)?.place(header, *step, offset),
            Route::Deliver(transfer) => self.groups.live(*key, header)?.deliver(*transfer, offset),
            Route::Hold(room) => Some(&mut self.shared.arena.bytes(room)[offset..]),
            Route::Discard | Route::Reduce(_) => None,
        }
    }

    fn take(&mut self, header: &Header, (key, route): &Cursor, offset: usize, bytes: &[u8]) {
        if let (Route::Reduce(step), Some(group)) = (route, self.groups.live(*key, header)) {
            // Only a user's function can fail, and its frames are held instead.
            self.shared.reduce(|_| group.absorb(header, *step, offset, bytes));
        }
    }

    fn end(&mut self, header: &Header, (key, route): Cursor) -> Result<(), String> {
        if let Some(Kind::Goodbye | Kind::Closed) = header.kind() {
            self.take_closing(header, route);
        } else if self.groups.live(key, header).is_some() {
            self.groups.with(key, self.shared, |group, shared| {
                group.end(self.peer, header, route, shared)?;
                group.advance(shared)
            });
        } else if let Route::Hold(room) = route {
            self.shared.arena.release(room);
        }
        Ok(())
    }
}
