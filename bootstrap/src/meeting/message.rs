//! What ranks write in a store. Text in these types is a peer's own until it is shown: showing it
//! escapes it.

use std::fmt;

use bincode::{Decode, Encode};
use ringway_base::{Fault, os, text};

use crate::store::tcp::Nonce;

pub type Job = [u8; 16];
pub type Offer = Result<Vec<u8>, Fault>;

/// A claim to a rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Who {
    pub rank: u32,
    host: String,
    pid: u32,
    /// Tells a rank that tries again from another thread that claims the same rank.
    thread: i32,
}

impl Who {
    pub fn here(rank: u32) -> Self {
        let thread = nix::unistd::gettid().as_raw();
        Self { rank, host: os::host_name(), pid: std::process::id(), thread }
    }

    /// `node247, pid 9114`.
    pub fn process(&self) -> String {
        format!("{}, pid {}", text::printable(&self.host, 80), self.pid)
    }
}

impl fmt::Display for Who {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} ({})", self.rank, self.process())
    }
}

/// The chair's invitation to one attempt.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Call {
    pub job: Job,
    pub chair: Who,
}

/// What a slot holds.
#[derive(Debug, Encode, Decode)]
pub struct Letter {
    pub from: Nonce,
    pub body: Body,
}

/// Rounds count exchanges from 0. A question that crossed its round's reply is ignored.
#[derive(Clone, Debug, Encode, Decode)]
pub enum Body {
    Join(Entry),
    Offer(Offer),
    WhoIsMissing {
        round: u32,
    },
    TimeIsUp {
        round: u32,
        waited_millis: u64,
    },
    /// The sender will read nothing more.
    Leave,
    /// The sender is rank 0 as well, and expects no reply.
    Rival(Who),
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Entry {
    pub who: Who,
    pub size: u32,
    pub agreed: Vec<(String, String)>,
    pub offer: Offer,
}

#[derive(Debug, Encode, Decode)]
pub enum Reply {
    /// The round's result is in the store.
    Passed,
    Failed(Fault),
    /// The ranks that the round is waiting for, in words.
    Missing(String),
}
