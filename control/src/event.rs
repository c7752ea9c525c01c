//! What the engine asks of the control plane, and what it is told. [`plane`](crate::plane) exports both types.

use std::fmt;
use std::time::Duration;

use ringway_base::{Fault, RankSet};
use ringway_transport::connection::Connection;

/// What the engine asks of the control plane.
#[derive(Debug)]
pub enum Request {
    /// Make a connection for a link, unless one of this generation or a later one is made or being made.
    Link {
        /// The rank at the other end.
        peer: u32,
        /// The least generation that the link can take.
        generation: u32,
    },
    /// Probe the paths of a link that has fallen silent, and make its next connection if one does not work.
    ProbeLink {
        /// The rank at the other end.
        peer: u32,
        /// The generation of the silent connection.
        generation: u32,
        /// The usual time for an answer on it.
        round_trip: Duration,
        /// A bit for each rail that has been stalled for so long that it needs no probe.
        stalled_rails: u16,
    },
    /// Make no more connections for the link to this rank, which is closed.
    Unlink(u32),
    /// Pass a notice to one rank's engine. It may be lost while ranks are failing.
    Unicast {
        /// The rank.
        peer: u32,
        /// The notice.
        notice: Vec<u8>,
    },
    /// Pass a notice to every other engine. Each engine receives only the first notice on a topic.
    Flood {
        /// The topic.
        topic: u64,
        /// The notice.
        notice: Vec<u8>,
    },
    /// Find out whether this rank has left. Only its neighbours are told when it does.
    Inquire(u32),
    /// Find out whether a rank has died, since its link's connection has ended as it would then, with no goodbye.
    Suspect {
        /// The rank.
        peer: u32,
        /// What the link ran over.
        path: String,
    },
    /// Find out which ranks of this host have exited, whether or not they said goodbye.
    FindExits,
    /// Record the failure to blame if this rank now leaves or dies. `None` clears it.
    Cause(Option<Fault>),
    /// Have all ranks treat this rank as dead, for this reason.
    Quit(Fault),
    /// Pass a notice to the engine that flooded this topic.
    Reply {
        /// The topic.
        topic: u64,
        /// The notice.
        notice: Vec<u8>,
    },
}

/// What the control plane tells the engine. Every rank in it is within the world.
pub enum Event {
    /// A link has a new connection, whichever end asked for it.
    Linked {
        /// The rank at the other end.
        peer: u32,
        /// The connection's generation.
        generation: u32,
        /// The connection that carries the link.
        connection: Box<dyn Connection>,
        /// The ranks that it runs through.
        relays: Vec<u32>,
    },
    /// No connection can be made for a link, or none has been possible for too long. The control plane goes on
    /// trying.
    Unreachable {
        /// The rank at the other end.
        peer: u32,
        /// The generation that it is trying to make.
        generation: u32,
        /// What was tried.
        fault: Fault,
    },
    /// A rank has said goodbye.
    Left {
        /// The rank.
        peer: u32,
        /// The failure that it left after.
        cause: Option<Fault>,
    },
    /// A rank has been declared dead. It may be this one.
    Lost {
        /// The rank.
        peer: u32,
        /// How that is known.
        fault: Fault,
    },
    /// Further ranks have been declared dead, at about the time of `cause`. Their own verdicts have been left out, since
    /// they were many. They do not include this rank.
    LostTogether {
        /// The ranks.
        ranks: RankSet,
        /// The verdict on a rank that was lost with them.
        cause: Fault,
    },
    /// The whole job must fail, and the other ranks do not know that yet.
    JobFailed(Fault),
    /// The kernel says that the processes of these ranks have exited.
    Exited(RankSet),
    /// Another engine's notice.
    Notice {
        /// Its rank.
        from: u32,
        /// The notice, unchecked.
        notice: Vec<u8>,
    },
    /// A client of `ringway status` wants to know where each rank is. The function takes the encoded report.
    Status(Box<dyn FnOnce(Vec<u8>) + Send>),
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Linked { peer, .. } => write!(f, "Linked({peer})"),
            Self::Unreachable { peer, .. } => write!(f, "Unreachable({peer})"),
            Self::Left { peer, .. } => write!(f, "Left({peer})"),
            Self::Lost { peer, .. } => write!(f, "Lost({peer})"),
            Self::LostTogether { ranks, .. } => write!(f, "LostTogether({})", ranks.len()),
            Self::JobFailed(_) => f.write_str("JobFailed"),
            Self::Exited(ranks) => write!(f, "Exited({})", ranks.len()),
            Self::Notice { from, .. } => write!(f, "Notice({from})"),
            Self::Status(_) => f.write_str("Status"),
        }
    }
}
