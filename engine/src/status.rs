//! The report that `ringway status` gets: where every rank of the job is.

use std::net::SocketAddr;
use std::time::Duration;

use bincode::{Decode, Encode};
use ringway_transport::link::{GroupId, Traffic};

/// The answer to `ringway status`. Its text is the ranks' own, and is not yet safe to print.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Report {
    /// The rank that made it.
    pub asked: u32,
    /// Every rank of the job, in order.
    pub ranks: Vec<RankReport>,
}

/// One rank.
#[derive(Clone, Debug, Encode, Decode)]
pub struct RankReport {
    /// Its host's name.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// Where it listens.
    pub address: SocketAddr,
    /// What is known of it.
    pub state: RankState,
}

/// What is known of a rank.
#[derive(Clone, Debug, Encode, Decode)]
pub enum RankState {
    /// It answered.
    Alive(Activity),
    /// It did not answer in time. It may be stopped or cut off, or have left unknown to the asked rank.
    Silent,
    /// It has said goodbye.
    Left,
    /// It has been declared dead, on these grounds.
    Lost(String),
}

/// What a rank is doing.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Activity {
    /// The label of the long work that it has declared.
    pub work: Option<String>,
    /// Its groups, or the first few.
    pub groups: Vec<GroupReport>,
    /// Its links with their peers, or the first few.
    pub links: Vec<(u32, Traffic)>,
    /// How often its links have moved to new connections, in all.
    pub repairs: u64,
}

/// A group, as one of its members sees it.
#[derive(Clone, Debug, Encode, Decode)]
pub struct GroupReport {
    /// The same on all members.
    pub id: GroupId,
    /// How many members it has.
    pub size: u32,
    /// `ranks 0-3 and 8`
    pub members: String,
    /// How many collective calls this rank has made.
    pub made: u64,
    /// How many of them have ended well, from the first on.
    pub completed: u64,
    /// The last few of them, oldest first, with their numbers.
    pub calls: Vec<(u64, String)>,
    /// Its oldest operation in progress.
    pub waiting: Option<Waiting>,
    /// The first line of its failure.
    pub failure: Option<String>,
}

/// An operation in progress.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Waiting {
    /// `all_reduce #412`, `recv with tag 7`, `shrink`
    pub operation: String,
    /// Its number, if it is a collective call.
    pub call: Option<u64>,
    /// How long ago it began.
    pub elapsed: Duration,
    /// The first few ranks that it needs next. They may well be waiting too.
    pub peers: Vec<u32>,
}
