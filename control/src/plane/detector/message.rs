//! The messages on a control connection.

use bincode::{Decode, Encode};
use ringway_base::Fault;

use crate::dial::Purpose;

/// What neighbours say to each other.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Message(pub(super) Body);

#[derive(Clone, Debug, Encode, Decode)]
pub(super) enum Body {
    Heartbeat {
        incarnation: u64,
    },
    /// The sender is done, and stays only to relay for those who are not.
    Lingering,
    /// If the sender now leaves or dies, it is because of this failure.
    Cause(Option<Fault>),
    Goodbye,
    Flood {
        topic: u64,
        from: u32,
        gossip: Gossip,
    },
    Routed {
        from: u32,
        to: u32,
        unicast: Unicast,
    },
    Reply {
        topic: u64,
        from: u32,
        notice: Vec<u8>,
    },
}

/// What a flood carries to every rank.
#[derive(Clone, Debug, Encode, Decode)]
pub(super) enum Gossip {
    /// This rank may be dead. So many of its proofs of life have been seen.
    Suspicion {
        rank: u32,
        seen: u64,
        /// If a connection to it has ended, what is to be announced unless it shows life.
        verdict: Option<Fault>,
    },
    /// The flood's sender lives.
    Alive {
        incarnation: u64,
    },
    Lost {
        rank: u32,
        fault: Fault,
    },
    Left {
        rank: u32,
        cause: Option<Fault>,
    },
    /// Has this rank left?
    Inquiry {
        rank: u32,
    },
    Notice(Vec<u8>),
    Unicast {
        to: u32,
        unicast: Unicast,
    },
}

/// A message from one rank to one other, which need not be its neighbour.
#[derive(Clone, Debug, Encode, Decode)]
pub enum Unicast {
    /// A notice from one engine to another.
    Notice(Vec<u8>),
    /// The sender's dials are not getting through, so the receiver should try from its end.
    DialBack(Purpose),
    /// It has, and this is what it tried.
    DialFailed(Purpose, Vec<String>),
}
