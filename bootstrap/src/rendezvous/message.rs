//! The messages that ranks write to the store, or send along the start-up tree. Their text comes from a peer, so escape it before showing it.

use std::fmt;

use bincode::{Decode, Encode};
use ringway_base::{Fault, os, text};

use ringway_control::claim::JobName;

use crate::store::tcp::Nonce;

/// A random number that the coordinator draws for each attempt.
pub type AttemptId = [u8; 16];
/// A second one, from which the job's key follows. It never crosses a network or a store unencrypted.
pub type Secret = [u8; 32];
/// What a rank contributes to an exchange, or what the exchange returns.
pub type Offer = Result<Vec<u8>, Fault>;
/// A rank that has made no offer in this round, and its holder if it has joined.
pub type Missing<'a> = (u32, Option<&'a Identity>);

/// The process and thread that claim a rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Identity {
    pub rank: u32,
    host: String,
    pid: u32,
    /// Distinguishes a rank that tries again from another thread that claims the same rank.
    thread: i32,
}

impl Identity {
    pub fn here(rank: u32) -> Self {
        let thread = nix::unistd::gettid().as_raw();
        Self { rank, host: os::host_name(), pid: std::process::id(), thread }
    }

    /// `node247, pid 9114`.
    pub fn process(&self) -> String {
        format!("{}, pid {}", text::printable(&self.host, 80), self.pid)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} ({})", self.rank, self.process())
    }
}

/// One attempt to start the job, as its coordinator announces it.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Attempt {
    pub id: AttemptId,
    pub coordinator: Identity,
    pub job: JobName,
}

/// What a participant passes towards the coordinator at once: its own messages, and those of the ranks below it.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Batch {
    pub sender: Nonce,
    pub messages: Vec<Message>,
}

/// A message from a participant to the coordinator.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Message {
    pub from: Nonce,
    pub body: Body,
}

/// Rounds count exchanges from 0. The coordinator ignores a query about a round that has ended.
#[derive(Clone, Debug, Encode, Decode)]
pub enum Body {
    Join(JoinRequest),
    Offer(Offer),
    WhoIsMissing {
        round: u32,
    },
    TimedOut {
        round: u32,
        waited_millis: u64,
    },
    /// The sender will read nothing more.
    Leave,
    /// The participant's connection to its parent has ended, as that parent reports.
    Died,
    /// The sender is rank 0 as well, and expects no reply.
    DuplicateRankZero(Identity),
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct JoinRequest {
    pub who: Identity,
    pub size: u32,
    pub agreed: Vec<(String, String)>,
    pub offer: Offer,
    /// From a rank that uses a store which others may read, its request for the job's secret.
    pub secret_request: Vec<u8>,
}

/// The end of a round, as it goes down the tree.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Passed {
    /// Only the first round gives these, so that they reach only those who have claimed a rank.
    pub job: Option<(AttemptId, Secret)>,
    pub result: Vec<u8>,
}

/// The end of a round, as one participant reads it in a store.
#[derive(Debug, Encode, Decode)]
pub struct StoredPassed {
    /// After the first round, the secret, or the reply to a request for it.
    pub secret: Vec<u8>,
    /// A long result has a key of its own, which all participants read.
    pub short_result: Option<Vec<u8>>,
}

/// The coordinator's word.
#[derive(Debug, Encode, Decode)]
pub enum Reply<Result = Passed> {
    Passed(Result),
    Failed(Fault),
    /// The ranks that the round is waiting for, in words.
    Missing(String),
    /// The attempt was an earlier one, which has closed.
    StartAgain,
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
