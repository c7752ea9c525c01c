//! The messages of Paxos, and the value that it decides on.

use std::time::Duration;

use bincode::{Decode, Encode};

use ringway_base::RankSet;

/// A proposer's ballot: a count, and its rank.
pub type Ballot = (u32, u32);

/// The members of the new group.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Decision {
    pub ranks: RankSet,
    /// Whether they go on in the larger group that they have formed with newcomers.
    pub grows: bool,
    /// Whether they are too few for a majority, and go on because all other members have exited.
    pub rests_on_exits: bool,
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
    /// The proposer is waiting for these ranks, of which some may have declared long work. If it `needs_exits`, all
    /// members are to look for those on their hosts.
    Prepare { round: Round, whom: RankSet, busy: bool, needs_exits: bool },
    /// The sender's host says that the processes of these ranks have exited.
    Exited(RankSet),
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
        /// Whether it has formed the larger group.
        has_formed: bool,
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
        Self {
            ranks: survivors.iter().map(|(rank, _)| *rank).collect(),
            grows: false,
            rests_on_exits: false,
            most,
            lags,
        }
    }

    /// Leaves out any rank that is not among `members`, as a peer's decision may have.
    pub fn within(mut self, members: &RankSet) -> Self {
        self.ranks = self.ranks.within(members);
        self.lags.resize(self.ranks.len(), 0);
        self
    }

    /// Each rank in order, and how many calls it has completed.
    pub fn survivors(&self) -> impl Iterator<Item = (u32, u64)> {
        self.ranks.iter().zip(self.lags.iter().map(|&lag| self.most.saturating_sub(lag)))
    }
}
