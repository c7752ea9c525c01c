//! The shrinks of all of a rank's groups, and what they mean for the groups that were made from those.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ringway_base::{Fault, FaultKind};
use ringway_transport::link::GroupId;

use super::instance::{self, Instance};
use super::message::{Decision, PaxosMessage, Response};
use super::paxos::Paxos;
use crate::exec::{Executor, Found};
use crate::memory::Memory;
use crate::operation::{GroupKey, OperationId, Origin};
use crate::supervise::context::Context;
use crate::supervise::groups::GroupMonitors;
use crate::supervise::timers::Timer;

/// How many decisions are kept after their groups have been closed, for members that missed them.
const MAX_DECISIONS: usize = 64;
/// How many of the groups above it a group knows: its parent, and those nearest to the world.
const MAX_ANCESTORS: usize = 64;

#[derive(Default)]
pub struct Shrinks {
    /// For each group that this rank has made.
    by_key: BTreeMap<GroupKey, Entry>,
    /// The groups that are being shrunk, and some that have been.
    under_way: Vec<GroupKey>,
    /// What the latest closed groups were shrunk to.
    decisions: VecDeque<(GroupId, Decision)>,
}

struct Entry {
    paxos: Paxos,
    /// The group's failure, once this rank has called `shrink`.
    cause: Option<Fault>,
    /// The group's own id; or that of the first of the groups that were shrunk, one after another, to give it.
    lineage: GroupId,
    /// The lineages of the groups that it was made from, from the world down.
    ancestors: Vec<GroupId>,
}

impl Shrinks {
    pub fn open(&mut self, key: GroupKey, id: GroupId, origin: Origin) {
        let (lineage, ancestors) = match origin {
            Origin::World => (id, Vec::new()),
            // A group's successor takes its place, and is no subgroup of it.
            Origin::After(parent) => {
                (self.by_key[&parent].lineage, self.by_key[&parent].ancestors.clone())
            }
            Origin::Subgroup(parent) | Origin::Split(parent) => {
                let Entry { lineage, ancestors, .. } = &self.by_key[&parent];
                (id, ancestors.iter().take(MAX_ANCESTORS - 1).chain([lineage]).copied().collect())
            }
        };
        self.by_key.insert(key, Entry { paxos: Paxos::default(), cause: None, lineage, ancestors });
    }

    pub fn close(&mut self, key: GroupKey, id: GroupId) {
        self.under_way.retain(|&other| other != key);
        if let Some(decision) =
            self.by_key.remove(&key).as_ref().and_then(|entry| entry.paxos.decided())
        {
            self.decisions.drain(..(self.decisions.len() + 1).saturating_sub(MAX_DECISIONS));
            self.decisions.push_back((id, decision.clone()));
        }
    }

    pub fn decision(&self, key: GroupKey) -> Option<&Decision> {
        self.by_key[&key].paxos.decided()
    }

    /// The timer of this rank's call of `shrink`, and the ranks that are awaited.
    pub fn waiting(&self, key: GroupKey) -> Option<(Timer, Vec<u32>)> {
        self.by_key.get(&key)?.paxos.waiting()
    }

    /// Joins in shrinking a group that has failed, as the operation `id`, with a vote for a larger group if this rank
    /// `has_formed` one.
    pub fn join(
        &mut self,
        key: GroupKey,
        (id, timeout, has_formed): (OperationId, Option<Duration>, bool),
        groups: &mut GroupMonitors,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        self.by_key.entry(key).and_modify(|entry| entry.cause = groups.get(key).failure().cloned());
        let completed = exec.view(key).calls().completed();
        self.run(key, exec, cx, |paxos, instance| {
            paxos.join(id, completed, timeout, has_formed, instance)
        });
        self.begin(key, groups, exec, cx);
    }

    /// Ends this rank's call of `shrink`, if it has one.
    pub fn abandon(
        &mut self,
        key: GroupKey,
        fault: Fault,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        self.run(key, exec, cx, |paxos, instance| paxos.end(Err(fault), instance));
    }

    pub fn tick(&mut self, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        self.joined().into_iter().for_each(|key| self.run(key, exec, cx, Paxos::tick));
    }

    /// Acts on the news that processes on this host have exited.
    pub fn on_exits(&mut self, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        self.joined().into_iter().for_each(|key| self.run(key, exec, cx, Paxos::on_exits));
    }

    fn joined(&self) -> Vec<GroupKey> {
        let joined = self.by_key.iter().filter(|(_, entry)| entry.paxos.is_joined());
        joined.map(|(&key, _)| key).collect()
    }

    pub fn on_message(
        &mut self,
        from: u32,
        id: GroupId,
        (message, their_cause): (PaxosMessage, Option<Fault>),
        groups: &mut GroupMonitors,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        let busy = groups.busy_reason(exec, cx).is_some();
        let Some(key) = exec.key(id).filter(|&key| exec.view(key).has_member(from)) else {
            return self.answer_as_stranger(id, message, busy, exec, cx);
        };
        if let (PaxosMessage::Prepare { round, .. }, Some(entry)) =
            (&message, self.by_key.get_mut(&key))
        {
            let (round, is_absent) =
                (*round, !entry.paxos.is_joined() && entry.paxos.decided().is_none());
            if entry.paxos.note_proposer() {
                let known = groups.get(key).first_cause().cloned().or(their_cause);
                let fault = known.unwrap_or_else(|| cause(key, from, groups, cx));
                groups.get_mut(key).on_failure(fault, None, exec, cx);
                self.begin(key, groups, exec, cx);
            }
            // This rank is in the shrink of a group above, and the two shrinks would wait for each other.
            if is_absent && self.shrinking_ancestors(key).any(|(_, paxos)| paxos.is_joined()) {
                return instance::reply(
                    id,
                    round,
                    PaxosMessage::Answer { round, response: Response::Closed },
                    cx,
                );
            }
        }
        self.run(key, exec, cx, |paxos, instance| paxos.on_message(from, message, busy, instance));
    }

    #[inline]
    pub fn are_none_under_way(&self) -> bool {
        self.under_way.is_empty()
    }

    /// Fails a group if one that it was made from is being shrunk, since its members are wanted there.
    #[inline]
    pub fn interrupt(
        &mut self,
        key: GroupKey,
        groups: &mut GroupMonitors,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        if self.under_way.is_empty() {
            return;
        }
        self.under_way.retain(|key| self.by_key[key].paxos.is_under_way());
        if let Some(cause) = self
            .shrinking_ancestors(key)
            .find_map(|(key, _)| groups.get(key).first_cause())
            .cloned()
        {
            let advice =
                "this group was made from one that is being shrunk; call `shrink` on that one";
            groups.get_mut(key).fail_and_announce(cause.note(advice), exec, cx);
        }
    }

    /// Notes that a group is being shrunk, and fails those made from it that are in use. Idle ones go on.
    fn begin(
        &mut self,
        key: GroupKey,
        groups: &mut GroupMonitors,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        self.under_way.extend((!self.under_way.contains(&key)).then_some(key));
        let in_use =
            self.by_key.keys().copied().filter(|&key| exec.view(key).waits().next().is_some());
        Vec::from_iter(in_use).into_iter().for_each(|key| self.interrupt(key, groups, exec, cx));
    }

    fn shrinking_ancestors(&self, key: GroupKey) -> impl Iterator<Item = (GroupKey, &Paxos)> {
        let entries = self.under_way.iter().map(|key| (*key, &self.by_key[key]));
        let ancestors =
            entries.filter(move |(_, entry)| self.by_key[&key].ancestors.contains(&entry.lineage));
        ancestors.map(|(key, entry)| (key, &entry.paxos))
    }

    /// Answers a proposer about a group that this rank has closed, or has yet to make.
    fn answer_as_stranger(
        &self,
        id: GroupId,
        message: PaxosMessage,
        busy: bool,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        if let PaxosMessage::Prepare { round, whom, .. } = message
            && whom.contains(cx.me)
        {
            let answer =
                match (self.decisions.iter().find(|(closed, _)| *closed == id), exec.find(id)) {
                    (Some((_, decision)), _) => PaxosMessage::Decided(decision.clone()),
                    (None, Found::Closed) => {
                        PaxosMessage::Answer { round, response: Response::Closed }
                    }
                    (None, _) => PaxosMessage::Answer { round, response: Response::Away { busy } },
                };
            instance::reply(id, round, answer, cx);
        }
    }

    /// Lets a group's Paxos act, and ends the call of `shrink` if it has a result.
    fn run(
        &mut self,
        key: GroupKey,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
        act: impl FnOnce(&mut Paxos, &mut Instance),
    ) {
        let group = exec.view(key);
        let (Some(entry), Some(members)) = (self.by_key.get_mut(&key), group.members()) else {
            return;
        };
        let mut instance = Instance {
            id: group.id(),
            members: members.set(),
            cause: entry.cause.as_ref(),
            cx,
            ended: None,
        };
        act(&mut entry.paxos, &mut instance);
        if let Some((id, result)) = instance.ended {
            exec.completions_mut().unpark(id, result);
        }
    }
}

/// What a group fails with when `rank` begins to shrink it.
pub fn cause(key: GroupKey, rank: u32, groups: &GroupMonitors, cx: &Context) -> Fault {
    groups.get(key).first_cause().cloned().unwrap_or_else(|| {
        let text = format!("{} is shrinking the group", cx.roster.name(rank));
        Fault::new(FaultKind::Aborted, text).blaming(rank)
    })
}
