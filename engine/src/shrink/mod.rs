//! The survivors of a failed group agree on one new group.
//!
//! This is single-decree Paxos among the old group's members. A quorum is more than half of them, or
//! exactly half with the lowest; any two quorums share a rank, so whatever is lost, delayed or cut
//! off, at most one new group is ever decided on. Who is thought dead affects only whom a leader
//! waits for.
//!
//! ```text
//! leader, by flood                          each member, by reply
//!   Prepare, again and again          ->    Promise if it has called `shrink`, else Away or Closed
//!   Prepare once more, when all have  ->    Promise, which shows that it still lives
//!   Propose the survivors             ->    Accepted
//!   Decided
//! ```
//!
//! Any member that has called `shrink` leads if it hears no leader, the lowest first.

mod council;
mod leader;

use std::time::{Duration, Instant};

use bincode::{Decode, Encode};
pub(super) use council::Council;
use ringway_base::{Fault, FaultKind};
use ringway_transport::link::GroupId;

use super::groups::Found;
use super::notice::{self, Notice};
use super::rank_set::RankSet;
use super::{Engine, GroupKey, OperationId, Shared};
use crate::Memory;

/// How many decisions are kept after their groups have been closed, for members that missed them.
const MAX_DECISIONS: usize = 64;

/// A leader's term: a count, and its rank.
type Ballot = (u32, u32);

/// The members of the new group.
#[derive(Clone, Debug, Encode, Decode)]
pub(super) struct Decision {
    ranks: RankSet,
    /// The most calls that any has completed, and how many fewer each has.
    most: u64,
    lags: Vec<u64>,
}

/// One of a leader's floods.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(super) struct Round {
    ballot: Ballot,
    number: u32,
}

#[derive(Clone, Debug, Encode, Decode)]
pub(super) enum Motion {
    /// The leader is waiting for these ranks, of which some may have declared long work.
    Prepare {
        round: Round,
        whom: RankSet,
        excused: bool,
    },
    Answer {
        round: Round,
        presence: Presence,
    },
    Propose {
        round: Round,
        decision: Decision,
    },
    Accepted {
        ballot: Ballot,
    },
    /// The sender has heard of this later term.
    Outbid {
        ballot: Ballot,
    },
    Decided(Decision),
    /// All that could come have, and they are too few.
    TooFew {
        ballot: Ballot,
        present: RankSet,
    },
}

#[derive(Clone, Debug, Encode, Decode)]
pub(super) enum Presence {
    /// It has called `shrink`, and will accept nothing from an earlier term.
    Promise {
        completed: u64,
        accepted: Option<(Ballot, Decision)>,
        waited: Duration,
        timeout: Option<Duration>,
    },
    /// It has not.
    Away { excused: bool },
    /// It has closed the group.
    Closed,
}

/// The group that is being shrunk, as this rank knows it.
pub(super) struct Chamber<'a, M> {
    pub(super) id: GroupId,
    pub(super) members: RankSet,
    pub(super) shared: &'a mut Shared<M>,
}

impl Decision {
    fn new(mut survivors: Vec<(u32, u64)>) -> Self {
        survivors.sort_unstable();
        let most = survivors.iter().map(|(_, completed)| *completed).max().unwrap_or(0);
        let lags = survivors.iter().map(|(_, completed)| most - completed).collect();
        Self { ranks: survivors.iter().map(|(rank, _)| *rank).collect(), most, lags }
    }

    /// Each rank in order, and how many calls it has completed.
    fn survivors(&self) -> impl Iterator<Item = (u32, u64)> {
        self.ranks.iter().zip(self.lags.iter().map(|&lag| self.most.saturating_sub(lag)))
    }
}

impl<M> Chamber<'_, M> {
    fn is_quorum(&self, ranks: &RankSet) -> bool {
        let count = ranks.iter().filter(|&rank| self.members.contains(rank)).count();
        let has_lowest = self.members.iter().next().is_some_and(|lowest| ranks.contains(lowest));
        2 * count + usize::from(has_lowest) > self.members.len()
    }

    /// The members that are not known to have died or left.
    fn remaining(&self) -> RankSet {
        self.members.iter().filter(|&rank| !self.shared.links.has_ended(rank)).collect()
    }

    fn flood(&mut self, round: Round, motion: Motion) {
        self.shared
            .links
            .spread_on(topic(self.id, round), &Notice::Shrink { group: self.id, motion });
    }

    fn reply(&mut self, round: Round, motion: Motion) {
        reply(self.id, round, motion, self.shared);
    }
}

fn topic(group: GroupId, round: Round) -> u64 {
    notice::topic(&("shrink", group, round))
}

fn reply<M>(group: GroupId, round: Round, motion: Motion, shared: &mut Shared<M>) {
    shared.links.reply(topic(group, round), &Notice::Shrink { group, motion });
}

impl<M: Memory> Engine<M> {
    /// Fails a group, if it has not failed, and joins the others in deciding who goes on. When the
    /// task has ended well, [`survivors`](Self::survivors) says who. `memory` is only given back.
    pub fn shrink(
        &mut self,
        key: GroupKey,
        timeout: Option<Duration>,
        memory: M,
        now: Instant,
    ) -> OperationId {
        self.shared.now = now;
        self.abort(key, self.shrinking(key.0, self.shared.me));
        let op_id = self.shared.outcomes.issue();
        let group = &mut self.groups.by_key[key.0];
        self.shared.recover(group.failure.as_ref());
        let completed = group.completed();
        let (council, mut chamber) = group.convene(&mut self.shared);
        council.attend(op_id, memory, completed, timeout, &mut chamber);
        self.groups.begin_shrink(key.0, &mut self.shared);
        op_id
    }

    /// Notes that a shrink has failed. If the rank now leaves, it is because of the group's failure.
    pub fn give_up(&mut self, GroupKey(key): GroupKey) {
        self.groups.by_key[key]
            .failure
            .iter()
            .for_each(|fault| self.shared.set_cause(fault.clone()));
    }

    /// The members of a group's successor in their old order: each one's number in the old group, and
    /// how many of its calls it has completed.
    pub fn survivors(&self, GroupKey(key): GroupKey) -> Vec<(u32, u64)> {
        let group = &self.groups.by_key[key];
        let survivors = group.council.decided.iter().flat_map(Decision::survivors);
        let mut survivors: Vec<_> = survivors
            .filter_map(|(rank, completed)| Some((group.rank_of(rank)?, completed)))
            .collect();
        survivors.sort_unstable();
        survivors
    }

    /// Keeps the decision of a group that is being closed.
    pub(super) fn keep_decision(&mut self, key: usize) {
        let group = &mut self.groups.by_key[key];
        if let Some(decision) = group.council.decided.take() {
            if self.decisions.len() == MAX_DECISIONS {
                self.decisions.pop_front();
            }
            self.decisions.push_back((group.id, decision));
        }
    }

    pub(super) fn hear_motion(&mut self, from: u32, id: GroupId, motion: Motion) {
        let excused = self.groups.excuse(&self.shared).is_some();
        if let Some(key) =
            self.groups.key(id).filter(|&key| self.groups.by_key[key].has_member(from))
        {
            if let Motion::Prepare { round, .. } = motion {
                let council = &mut self.groups.by_key[key].council;
                let absent = !council.is_sitting() && council.decided.is_none();
                if council.hear_leader() {
                    self.groups.failed(id, self.shrinking(key, from), None, &mut self.shared);
                    self.groups.begin_shrink(key, &mut self.shared);
                }
                // Otherwise the two shrinks would wait for each other.
                if absent && self.groups.is_shrinking_above(key) {
                    let motion = Motion::Answer { round, presence: Presence::Closed };
                    return reply(id, round, motion, &mut self.shared);
                }
            }
            let (council, mut chamber) = self.groups.by_key[key].convene(&mut self.shared);
            return council.hear(from, motion, excused, &mut chamber);
        }
        let Motion::Prepare { round, whom, .. } = motion else { return };
        if whom.contains(self.shared.me) {
            let decision = self.decisions.iter().find(|(closed, _)| *closed == id);
            let motion = match (decision, self.groups.find(id)) {
                (Some((_, decision)), _) => Motion::Decided(decision.clone()),
                (None, Found::Closed) => Motion::Answer { round, presence: Presence::Closed },
                (None, _) => Motion::Answer { round, presence: Presence::Away { excused } },
            };
            reply(id, round, motion, &mut self.shared);
        }
    }

    /// What a group fails with when `rank` begins to shrink it.
    fn shrinking(&self, key: usize, rank: u32) -> Fault {
        self.groups.by_key[key].first_cause().cloned().unwrap_or_else(|| {
            let text = format!("{} is shrinking the group", self.shared.roster.name(rank));
            Fault::new(FaultKind::Aborted, text).blaming(rank)
        })
    }
}
