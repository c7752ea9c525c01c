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
    /// In order of rank and in runs: how many ranks have completed how many calls.
    completed: Vec<(u32, u64)>,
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
        /// Whether it holds the larger group, and whether it did in this call or in one that has failed.
        has_formed: bool,
        had_formed: bool,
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
        let runs = survivors.chunk_by(|a, b| a.1 == b.1);
        let completed = runs.map(|run| (run.len() as u32, run[0].1)).collect();
        let ranks = survivors.iter().map(|(rank, _)| *rank).collect();
        Self { ranks, grows: false, rests_on_exits: false, completed }
    }

    /// Leaves out any rank that is not among `members`, as a peer's decision may have.
    pub fn within(mut self, members: &RankSet) -> Self {
        self.ranks = self.ranks.within(members);
        self
    }

    /// Each rank in order, and how many calls it has completed.
    pub fn survivors(&self) -> impl Iterator<Item = (u32, u64)> {
        let runs =
            self.completed.iter().map(|&(count, calls)| std::iter::repeat_n(calls, count as usize));
        self.ranks.iter().zip(runs.flatten().chain(std::iter::repeat(0)))
    }
}
