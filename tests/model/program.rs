//! What the generator writes, and the reference and the runner read.

use std::fmt;
use std::time::Duration;

use ringway::{Algorithm, Op};

/// An index into [`Thread::steps`]. The step that starts an operation also names its handle.
pub type StepId = usize;
/// An index into [`Thread::groups`].
pub type GroupId = usize;

pub struct Program {
    pub size: usize,
    pub algorithm: Algorithm,
    /// Every rank runs all of these at once. They share no group.
    pub threads: Vec<Thread>,
}

/// What one thread of each rank does.
#[derive(Default)]
pub struct Thread {
    /// The members of each group, as ranks of the world. Group 0 has all ranks, and is made before
    /// the threads start. That of thread 0 is the world itself.
    pub groups: Vec<Vec<usize>>,
    /// The steps of all ranks, in one order that a run could take. Each rank takes only its own.
    pub steps: Vec<Step>,
}

#[derive(Debug)]
pub struct Step {
    /// A rank of the world.
    pub rank: usize,
    pub action: Action,
}

#[derive(Debug)]
pub enum Action {
    Subgroup {
        parent: GroupId,
        ranks: Vec<usize>,
        child: GroupId,
    },
    Split {
        parent: GroupId,
        color: usize,
        key: usize,
        child: GroupId,
    },
    DropGroup(GroupId),
    Close(GroupId),
    Call(Call),
    Start(Call),
    /// Ends a started operation, and compares its result.
    Wait(StepId, Waiting),
    /// Lets a started operation go on for at most this long.
    WaitFor(StepId, Duration),
    PollUntilFinished(StepId),
    AssertFinished(StepId),
    DropHandle(StepId),
    /// Lets a rank of the world past one `AwaitSignal`, without using the library.
    Signal {
        to: usize,
    },
    AwaitSignal {
        from: usize,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Waiting {
    Block,
    Await,
}

/// One rank's part in an operation, with the bytes that its buffers hold beforehand.
pub struct Call {
    pub group: GroupId,
    pub operation: Operation,
    pub shape: Shape,
    /// `None` in place.
    pub input: Option<Vec<u8>>,
    pub buffer: Vec<u8>,
}

/// Roots and peers are ranks of the call's group.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Collective(Collective),
    Barrier,
    BroadcastBytes { root: usize },
    AllGatherBytes,
    Send { to: usize, tag: u64 },
    Recv { from: usize, tag: u64 },
    RecvAny { tag: u64 },
    SendRecv { to: usize, from: usize, tag: u64 },
}

/// The collectives on typed buffers.
#[derive(Clone, Copy, Debug)]
pub enum Collective {
    AllReduce { op: Op },
    Broadcast { root: usize },
    Reduce { op: Op, root: usize },
    AllGather,
    ReduceScatter { op: Op },
    Gather { root: usize },
    Scatter { root: usize },
    AllToAll,
}

/// The type and the length of a message or a block.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub scalar: Scalar,
    pub count: usize,
}

/// Only integers, whose reductions do not depend on the order.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    I8,
    U8,
    I16,
    U32,
    I64,
    U64,
}

/// What a call gives back.
#[derive(Clone, Default, PartialEq)]
pub struct Outcome {
    /// The input if there is one, and then the buffer; or the parts from `all_gather_bytes`.
    pub buffers: Vec<Vec<u8>>,
    /// The rank that `recv_any` names.
    pub sender: Option<usize>,
}

impl Thread {
    /// The call that a step makes or starts.
    pub fn call(&self, step: StepId) -> &Call {
        match &self.steps[step].action {
            Action::Call(call) | Action::Start(call) => call,
            other => panic!("step {step} is no call, but {other:?}"),
        }
    }

    /// The number that the rank which makes a call has in the call's group.
    pub fn caller(&self, step: StepId) -> usize {
        let members = &self.groups[self.call(step).group];
        members.iter().position(|&member| member == self.steps[step].rank).unwrap()
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { group, operation, shape: Shape { scalar, count }, input, .. } = self;
        let place = if input.is_some() { ", out of place" } else { "" };
        write!(f, "{operation:?} of {count} {scalar:?}{place} in group {group}")
    }
}

impl Operation {
    pub fn receives(self) -> bool {
        matches!(self, Self::Recv { .. } | Self::RecvAny { .. } | Self::SendRecv { .. })
    }

    pub fn is_collective(self) -> bool {
        !self.receives() && !matches!(self, Self::Send { .. })
    }
}

impl Shape {
    pub fn bytes(self) -> usize {
        self.count * self.scalar.bytes()
    }
}

impl Scalar {
    pub const ALL: [Self; 6] = [Self::I8, Self::U8, Self::I16, Self::U32, Self::I64, Self::U64];

    pub fn bytes(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 => 2,
            Self::U32 => 4,
            Self::I64 | Self::U64 => 8,
        }
    }

    /// The least and the greatest value.
    pub fn limits(self) -> (i128, i128) {
        let values = 1 << (8 * self.bytes());
        match self {
            Self::I8 | Self::I16 | Self::I64 => (-values / 2, values / 2 - 1),
            Self::U8 | Self::U32 | Self::U64 => (0, values - 1),
        }
    }

    /// The value of element `index`.
    pub fn read(self, bytes: &[u8], index: usize) -> i128 {
        fn element<const N: usize>(bytes: &[u8], index: usize) -> [u8; N] {
            bytes.as_chunks().0[index]
        }
        match self {
            Self::I8 => i8::from_le_bytes(element(bytes, index)).into(),
            Self::U8 => u8::from_le_bytes(element(bytes, index)).into(),
            Self::I16 => i16::from_le_bytes(element(bytes, index)).into(),
            Self::U32 => u32::from_le_bytes(element(bytes, index)).into(),
            Self::I64 => i64::from_le_bytes(element(bytes, index)).into(),
            Self::U64 => u64::from_le_bytes(element(bytes, index)).into(),
        }
    }

    /// Appends an element, wrapping a value that is out of range.
    pub fn push(self, bytes: &mut Vec<u8>, value: i128) {
        bytes.extend_from_slice(&value.to_le_bytes()[..self.bytes()]);
    }
}
