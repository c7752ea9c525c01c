//! One instance of Paxos, as this rank knows it: the group that is being shrunk, and the way to its members.

use ringway_base::Fault;
use ringway_transport::link::GroupId;

use super::message::{PaxosMessage, Round};
use crate::operation::OperationId;
use crate::rank_set::RankSet;
use crate::supervise::context::{Context, topic};
use crate::supervise::notice::Notice;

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
        let count = ranks.iter().filter(|&rank| self.members.contains(rank)).count();
        let has_lowest = self.members.iter().next().is_some_and(|lowest| ranks.contains(lowest));
        2 * count + usize::from(has_lowest) > self.members.len()
    }

    /// The members that are not known to have died or left.
    pub fn remaining(&self) -> RankSet {
        self.members.iter().filter(|&rank| !self.cx.peers.has_ended(rank)).collect()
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
