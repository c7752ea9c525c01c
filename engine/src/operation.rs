//! What the engine is asked to do, and what comes of it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ringway_base::Fault;
use ringway_collectives::kernel::{Kernel, ReduceOp};
use ringway_collectives::schedule::Collective;
use ringway_collectives::{Content, Edges};

/// The most calls and messages that one group may have in progress on one rank. One more fails the
/// group: were it only refused, the next message would be matched in its place.
pub const MAX_IN_FLIGHT: usize = 1 << 20;

/// Says whether bytes are valid values of a type, for a type in which not all are.
pub type Check = fn(&[u8]) -> bool;

/// Identifies a group from [`open`](crate::Engine::open) until [`close`](crate::Engine::close).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupKey(pub(crate) usize);

/// Where a group comes from.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    /// It is made from nothing.
    World,
    /// It is a subgroup of this one.
    Subgroup(GroupKey),
    /// It is a part of a split of this one.
    Split(GroupKey),
    /// It is what this one was shrunk to.
    After(GroupKey),
}

/// Something for a group to do.
#[derive(Clone, Debug)]
pub enum Operation {
    /// A collective.
    Collective(Call),
    /// Sends the input to one rank.
    Send(Message),
    /// Receives the output from one rank.
    Receive(Message),
    /// A collective whose arguments were invalid. It takes its number all the same. If the call was refused
    /// on every rank, the group goes on; otherwise the mismatch is found like any other.
    Refused(Fault),
}

/// A collective call whose arguments have been checked.
#[derive(Clone, Debug)]
pub struct Call {
    /// Which collective it is.
    pub collective: Collective,
    /// What the buffers hold. Where each rank has a block, its count is that of one block.
    pub content: Content,
    /// Where the blocks begin, if they are uneven. The count of `content` is then unused.
    pub edges: Option<Edges>,
    /// Who knows the lengths.
    pub sizing: Sizing,
    /// What a peer's bytes must pass before they reach the output.
    pub check: Option<Check>,
    /// How to combine, if the collective does.
    pub combine: Option<Combine>,
    /// The root, if the collective has one. It is a rank of the group.
    pub root: Option<u32>,
    /// Whether the output is also the input.
    pub in_place: bool,
    /// How long it may take.
    pub timeout: Option<Duration>,
    /// Whether that time begins afresh whenever another call of the group ends.
    pub lazy_deadline: bool,
}

/// A call with even blocks, of a type of which any bytes are a value, on memory that is at hand and in one piece.
pub struct PlainCall<'a> {
    /// Its arguments.
    pub call: &'a Call,
    /// Its input, unless it is in place.
    pub input: &'a [u8],
    /// Its output.
    pub output: &'a mut [u8],
}

/// Data whose length its receivers do not know takes two calls, made together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sizing {
    /// An ordinary call.
    Known,
    /// The first of the two, which moves the lengths.
    Announcing,
    /// The second. It waits, holding its place in the order, until
    /// [`Engine::resume`](super::Engine::resume) gives it its lengths and memory.
    Deferred,
}

/// How a reduction combines two values.
#[derive(Clone)]
pub enum Combine {
    /// With a kernel of ours, for this operation or for a scaled sum.
    Kernel(ReduceOp, Kernel),
    /// With the user's function.
    Custom(Arc<CustomKernel>),
}

/// Combines this rank's operand, or the output if there is none, with the peer's. It is told whether the peer's is the
/// left one, and returns false if the user's function panicked.
pub type CustomKernel = dyn Fn(&mut [u8], Option<&[u8]>, &[u8], bool) -> bool + Send + Sync;

/// One end of a message between two ranks.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The other end, numbered within the world. A receive from any rank has none.
    pub peer: Option<u32>,
    /// Only a receive with the same tag takes it.
    pub tag: u64,
    /// What the buffer holds. The two ends must agree.
    pub content: Content,
    /// Whether a receive into memory that is not staged also takes a message with fewer elements.
    pub takes_shorter: bool,
    /// What a peer's bytes must pass before they reach the output.
    pub check: Option<Check>,
    /// How long it may take.
    pub timeout: Option<Duration>,
    /// Whether that time begins only with [`Engine::start_deadline`](super::Engine::start_deadline).
    pub lazy_deadline: bool,
}

/// Identifies an operation from its submission until its outcome is claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OperationId(pub(crate) usize);

impl OperationId {
    /// A small number that no other unclaimed operation has.
    pub fn index(self) -> usize {
        self.0
    }
}

/// How an operation ended. The engine no longer touches its memory.
#[derive(Debug)]
pub struct Outcome<M> {
    /// A collective's number in its group, from 1, as messages give it; or the rank at the other end
    /// of a message.
    pub number: u64,
    /// Whether the output holds the result.
    pub result: Result<(), Fault>,
    /// The operation's buffers.
    pub memory: M,
}

impl fmt::Debug for Combine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel(operation, kernel) => match kernel.factor() {
                Some(factor) => write!(f, "Scaled({factor})"),
                None => operation.fmt(f),
            },
            Self::Custom(_) => f.write_str("Custom"),
        }
    }
}
