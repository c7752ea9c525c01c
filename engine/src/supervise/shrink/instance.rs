//! One instance of Paxos, as this rank knows it: the group that is being shrunk, and the way to its members.

use ringway_base::Fault;
use ringway_transport::link::GroupId;
use rustc_hash::FxHashSet;

use super::message::{PaxosMessage, Round};
use crate::operation::OperationId;
use crate::supervise::context::{Context, topic};
use crate::supervise::notice::Notice;
use ringway_base::RankSet;

pub struct Instance<'a> {
    pub id: GroupId,
    pub members: &'a RankSet,
    /// The group's failure, once this rank has called `shrink`.
    pub cause: Option<&'a Fault>,
    pub cx: &'a mut Context,
    /// A call of `shrink` that has just ended.
    pub ended: Option<(OperationId, Result<(), Fault>)>,
}

impl Instance<'_> {
    pub fn is_quorum(&self, ranks: &RankSet) -> bool {
        let count = ranks.within(self.members).len();
        let has_lowest = self.members.iter().next().is_some_and(|lowest| ranks.contains(lowest));
        2 * count + usize::from(has_lowest) > self.members.len()
    }

    /// The members that are not known to have died or left.
    pub fn remaining(&self) -> RankSet {
        self.members.without(self.cx.peers.ended()).without(self.cx.peers.exited())
    }

    /// Whether `rank` is known to have died or left.
    pub fn has_ended(&self, rank: u32) -> bool {
        self.cx.peers.has_ended(rank) || self.cx.peers.exited().contains(rank)
    }

    /// Whether every member that is not among `present` is known to have exited.
    pub fn have_others_exited(&self, present: &RankSet) -> bool {
        self.members.without(present).without(self.cx.peers.exited()).is_empty()
    }

    /// Whether the hosts of `present` could show that.
    pub fn can_see_others_exit(&self, present: &RankSet) -> bool {
        let roster = &self.cx.roster;
        let seen: FxHashSet<_> =
            present.iter().filter_map(|rank| roster.process_table(rank)).collect();
        let unproven = self.members.without(present).without(self.cx.peers.exited());
        unproven
            .iter()
            .all(|rank| roster.process_table(rank).is_some_and(|table| seen.contains(&table)))
    }

    /// Whether `present` are enough, or may yet turn out to be.
    pub fn may_go_on(&self, present: &RankSet) -> bool {
        self.is_quorum(present) || self.can_see_others_exit(present)
    }

    pub fn flood(&mut self, round: Round, message: PaxosMessage) {
        let cause = self.cause.filter(|_| matches!(message, PaxosMessage::Prepare { .. })).cloned();
        self.cx.flood(
            topic(&("shrink", self.id, round)),
            &Notice::Shrink { group: self.id, message, cause },
        );
    }

    pub fn reply(&mut self, round: Round, message: PaxosMessage) {
        reply(self.id, round, message, self.cx);
    }
}

/// Answers the proposer of `round`.
pub fn reply(group: GroupId, round: Round, message: PaxosMessage, cx: &mut Context) {
    cx.reply(topic(&("shrink", group, round)), &Notice::Shrink { group, message, cause: None });
}
