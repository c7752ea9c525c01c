//! The messages on a control connection.

use std::sync::Arc;

use bincode::{Decode, Encode};
use ringway_base::{Fault, RankSet};

use crate::dial::Purpose;

/// The longest control message.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// How many messages may wait in a connection's queue.
pub const MAX_QUEUED: usize = 4096;
/// How many numbered messages may be on their way to one neighbour. Further ones wait for its acknowledgement.
pub(super) const WINDOW: usize = MAX_QUEUED / 2;

/// Room for the goodbye and the verdicts that go beyond the window.
const LAST_MESSAGES: usize = 8;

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
    /// An engine's notice to all ranks. The copies for all neighbours, and those that are kept, share its bytes.
    Flood {
        topic: u64,
        from: u32,
        notice: Arc<[u8]>,
    },
    News(Arc<[Item]>),
    Routed {
        from: u32,
        to: u32,
        unicast: Unicast,
    },
    /// Answers to a flood, in order. Each has the ranks that gave it.
    Replies {
        topic: u64,
        replies: Vec<(Vec<u32>, Vec<u8>)>,
    },
}

impl Message {
    /// Whether it is sent again if its connection fails. Heartbeats and messages about dialling are not.
    pub fn is_numbered(&self) -> bool {
        self.number > 0
    }

    /// Whether it goes into a queue that has `room` for so many. A numbered message always does, because the others,
    /// which may be lost, leave it room.
    pub fn fits(&self, room: usize) -> bool {
        room > if self.is_numbered() { 0 } else { WINDOW + LAST_MESSAGES }
    }
}

impl Body {
    pub(super) fn is_about_dialling(&self) -> bool {
        let is_dialling = |unicast: &Unicast| !matches!(unicast, Unicast::Notice(_));
        match self {
            Self::Routed { unicast, .. } => is_dialling(unicast),
            Self::News(items) => items.iter().all(
                |item| matches!(&item.news, News::Unicast { unicast, .. } if is_dialling(unicast)),
            ),
            _ => false,
        }
    }
}

/// A piece of news, and the rank that it comes from.
#[derive(Clone, Debug, Encode, Decode)]
pub(super) struct Item {
    pub(super) from: u32,
    pub(super) news: News,
}

/// What every rank passes on to its neighbours, once. The faults are boxed to keep a long list of items small.
#[derive(Clone, Debug, Encode, Decode)]
pub(super) enum News {
    /// `rank` may be dead. `seen` is the highest of its incarnation numbers that the author has seen.
    Suspicion {
        rank: u32,
        seen: u64,
        grounds: Grounds,
        /// If a connection to the rank has ended, the fault to announce unless the rank refutes the suspicion.
        verdict: Option<Box<Fault>>,
    },
    /// The author is alive.
    Alive {
        incarnation: u64,
    },
    Lost {
        rank: u32,
        fault: Box<Fault>,
    },
    /// Verdicts that were too many to pass on one by one, and a verdict from the same time.
    LostTogether(Box<(RankSet, Fault)>),
    /// Has this rank left? A later inquiry has a higher number.
    Inquiry {
        rank: u32,
        number: u64,
    },
    /// The answer to an inquiry, or to a suspicion, that had this number.
    Left {
        rank: u32,
        number: u64,
        cause: Option<Box<Fault>>,
    },
    /// A unicast that has no route. The number is that of the rank which found so.
    Unicast {
        number: u64,
        from: u32,
        to: u32,
        unicast: Box<Unicast>,
    },
}

/// Why a rank is suspected. A suspicion on other grounds spreads although one has before.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(super) enum Grounds {
    Silent,
    /// Its connection to a rank that it had spoken to has ended.
    Ended,
    /// Another connection has ended.
    Unexplained,
    /// An earlier suspicion has had no verdict.
    Unjudged,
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
    /// The receiver is to show that it is alive, by sending this number back.
    Ping(u64),
    /// It is.
    Pong(u64),
}
