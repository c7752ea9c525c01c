//! What the executor reports to its owner. These are bare facts: the owner puts them into words.

use ringway_base::Fault;
use ringway_transport::link::{GroupId, ReadError};

use crate::operation::GroupKey;
use crate::signature::Signature;

pub enum ExecEvent {
    /// A group has stopped. Its operations end when the owner gives them a fault.
    Stopped(GroupKey, Error),
    /// A peer has closed a group. `cause` is what it gave [`Links::send_closed`](super::links::Links::send_closed).
    GroupClosed { peer: u32, group: GroupId, cause: Vec<u8> },
    /// A peer has sent its last frame.
    Goodbye { peer: u32, cause: Vec<u8> },
    /// A peer has read all that this rank has sent it, up to and including the goodbye.
    GoodbyeAcknowledged(u32),
    /// The connection to a peer can be read no further.
    LinkFailed(u32, ReadError),
}

/// Why a group cannot go on.
pub enum Error {
    /// This peer sent what the text describes, which the protocol does not allow.
    Violation(u32, &'static str),
    Mismatch(Box<Mismatch>),
    /// An operation's memory could not be fetched or stored.
    Memory(Fault),
    ReductionPanicked,
    TooManyOperations,
    /// So many bytes could not be allocated for a message.
    OutOfMemory(usize),
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// This rank and a peer gave different arguments to one operation.
pub struct Mismatch {
    pub peer: u32,
    pub subject: Subject,
    pub ours: Signature,
    pub theirs: Signature,
}

pub enum Subject {
    /// A collective call, numbered from 0.
    Call(u64),
    Message {
        tag: u64,
    },
}

/// Fails unless the two signatures are the same.
#[inline]
pub fn require_same(peer: u32, subject: Subject, ours: Signature, theirs: Signature) -> Result {
    if ours == theirs {
        return Ok(());
    }
    Err(Error::Mismatch(Box::new(Mismatch { peer, subject, ours, theirs })))
}
