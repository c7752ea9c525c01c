//! The messages of Paxos, and the value that it decides on.

use std::time::Duration;

use bincode::{Decode, Encode};

use crate::rank_set::RankSet;

/// A proposer's ballot: a count, and its rank.
pub type Ballot = (u32, u32);

/// The members of the new group.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Decision {
    pub ranks: RankSet,
    /// The most calls that any has completed, and how many fewer each has.
    most: u64,
    lags: Vec<u64>,
}

/// One of a proposer's floods.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub struct Round {
    pub ballot: Ballot,
    pub number: u32,
}

#[derive(Clone, Debug, Encode, Decode)]
pub enum PaxosMessage {
    /// The proposer is waiting for these ranks, of which some may have declared long work.
    Prepare { round: Round, whom: RankSet, busy: bool },
    /// A member's answer to `Prepare`.
    Answer { round: Round, response: Response },
    /// The accept request of Paxos.
    Propose { round: Round, decision: Decision },
    /// A member's answer to `Propose`.
    Accepted { ballot: Ballot },
    /// The sender has heard of this later ballot.
    Rejected { ballot: Ballot },
    /// A quorum has accepted this.
    Decided(Decision),
    /// All the members that could join have joined, and they are too few.
    TooFew { ballot: Ballot, present: RankSet },
}

#[derive(Clone, Debug, Encode, Decode)]
pub enum Response {
    /// It has called `shrink`, and will accept nothing from an earlier ballot.
    Promise {
        completed: u64,
        accepted: Option<(Ballot, Decision)>,
        waited: Duration,
        timeout: Option<Duration>,
    },
    /// It has not called `shrink` yet, and may have declared long work.
    Away { busy: bool },
    /// It has closed the group.
    Closed,
}

impl Decision {
    pub fn new(mut survivors: Vec<(u32, u64)>) -> Self {
        survivors.sort_unstable();
        let most = survivors.iter().map(|(_, completed)| *completed).max().unwrap_or(0);
        let lags = survivors.iter().map(|(_, completed)| most - completed).collect();
        Self { ranks: survivors.iter().map(|(rank, _)| *rank).collect(), most, lags }
    }

    /// Leaves out any rank that is not among `members`, as a peer's decision may have.
    pub fn within(mut self, members: &RankSet) -> Self {
        self.ranks.retain(|rank| members.contains(rank));
        self.lags.resize(self.ranks.len(), 0);
        self
    }

    /// Each rank in order, and how many calls it has completed.
    pub fn survivors(&self) -> impl Iterator<Item = (u32, u64)> {
        self.ranks.iter().zip(self.lags.iter().map(|&lag| self.most.saturating_sub(lag)))
    }
}
