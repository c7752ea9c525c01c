//! The messages on a control connection.

use std::sync::Arc;

use bincode::{Decode, Encode};
use ringway_base::Fault;

use crate::dial::Purpose;

/// The longest control message.
pub const MAX_MESSAGE_BYTES: usize = 256 << 10;
/// How many messages may wait for one neighbour. A neighbour that reads none of them is stopped or cut off, so further
/// messages to it are dropped. Floods reach the other ranks by other routes.
pub const MAX_QUEUED: usize = 4096;

/// A message between neighbours.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Message {
    /// Its place among the sender's messages to this neighbour, from 1; or 0 if it is not sent again.
    pub(super) number: u64,
    pub(super) body: Body,
}

#[derive(Clone, Debug, Encode, Decode)]
pub(super) enum Body {
    Heartbeat {
        incarnation: u64,
        /// The number of the last message that the sender has received.
        received: u64,
    },
    /// The sender has finished, and stays only to relay for ranks that have not.
    Lingering,
    /// If the sender now leaves or dies, it is because of this failure.
    Cause(Option<Fault>),
    Goodbye,
    Flood {
        topic: u64,
        from: u32,
        /// The copies for all neighbours, and those that are kept to be sent again, share it.
        gossip: Arc<Gossip>,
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

impl Body {
    pub(super) fn is_about_dialling(&self) -> bool {
        let unicast = match self {
            Self::Routed { unicast, .. } => unicast,
            Self::Flood { gossip, .. } => match &**gossip {
                Gossip::Unicast { unicast, .. } => unicast,
                _ => return false,
            },
            _ => return false,
        };
        !matches!(unicast, Unicast::Notice(_))
    }
}

/// What a flood carries to every rank.
#[derive(Clone, Debug, Encode, Decode)]
pub(super) enum Gossip {
    /// `rank` may be dead. `seen` is the highest of its incarnation numbers that the author has seen.
    Suspicion {
        rank: u32,
        seen: u64,
        /// If a connection to the rank has ended, the fault to announce unless the rank refutes the suspicion.
        verdict: Option<Fault>,
    },
    /// The author of the flood is alive.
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
    /// All the sender's dials have failed, for these reasons.
    DialFailed(Purpose, Vec<String>),
}
