//! The header in front of every frame.

use bincode::{Decode, Encode};
use bytemuck::{Pod, Zeroable};

/// The longest payload. It bounds how long one group can keep a link from another, and how much a
/// failed call must copy to finish a half-written frame.
pub const MAX_PAYLOAD_BYTES: usize = 512 << 10;

/// Names a group on every rank without their having to confer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable, Encode, Decode)]
pub struct GroupId {
    /// A digest of the parent group's id and of the set of members.
    pub family: u64,
    /// How many groups of that family came before.
    pub serial: u64,
}

/// A window's place in its group's stream of work. All ranks open windows in this order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Position {
    /// The call's number in its group, from 0.
    pub call: u64,
    /// The window's number in its call.
    pub window: u64,
}

impl Position {
    /// The least position after this one.
    pub fn next(self) -> Self {
        Self { window: self.window.saturating_add(1), ..self }
    }
}

/// What a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// Part of a step's data, in a window that the receiver has granted.
    Granted = 1,
    /// All of a step's data, paid for from the sender's credit.
    Eager,
    /// The sender has no credit left, and wants to hear when `position` is open.
    RequestGrant,
    /// Nothing but `credit` and `grant`.
    Update,
    /// The sender has closed the group, and this follows all that it sent in it.
    Closed,
    /// The sender is leaving, and only acknowledgements follow this frame.
    Goodbye,
    /// A whole point-to-point message, paid for from the sender's credit.
    EagerMessage,
    /// The sender has a message for which it has no credit, and waits to be cleared to send it.
    RequestToSend,
    /// A receive has matched that request, and has room for as many bytes as `position.window` says.
    ClearToSend,
    /// Part of a message that was cleared to send.
    MessageData,
    /// Nothing but `acknowledged`, and perhaps `wants_ack`. It belongs to no group.
    Ack,
    /// Where the receiver may write a step's data, from `offset` on. `grant` holds the address and the length,
    /// `signature` the keys, and `credit` the generation of the connection.
    StepTarget,
    /// The same for a message that is cleared to send.
    MessageTarget,
}

/// A frame's header. [`WireHeader`](super::WireHeader) is its form on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The length of the payload that follows.
    pub len: u32,
    pub(super) kind: u8,
    /// Not 0 if the frames after this one may be held back until TCP has acknowledged it.
    pub streaming: u8,
    /// Not 0 if the sender wants this frame to be acknowledged soon.
    pub wants_ack: u8,
    /// How many bytes of the stream in the other direction the sender has read.
    pub acknowledged: u64,
    /// The group.
    pub group: GroupId,
    /// The window that the payload belongs to; or a point-to-point message's number and tag.
    pub position: Position,
    /// Which of that window's sends from this sender to this receiver it belongs to; or a transfer's key.
    pub ordinal: u32,
    /// Bytes of the eager budget that the sender gives back.
    pub credit: u32,
    /// Where in its step's data or its message the payload starts.
    pub offset: u64,
    /// The sender has opened every window before this one, and can take their messages.
    pub grant: Position,
    /// The call as the sender made it.
    pub signature: [u64; 4],
}

impl Header {
    /// A header with every other field zero.
    #[inline]
    pub fn new(kind: Kind) -> Self {
        Self { kind: kind as u8, ..Self::default() }
    }

    /// The same header, but of another kind.
    pub fn with_kind(self, kind: Kind) -> Self {
        Self { kind: kind as u8, ..self }
    }

    /// The kind, unless a peer sent one that does not exist.
    #[inline]
    pub fn kind(&self) -> Option<Kind> {
        use Kind::*;
        let kinds = [
            Granted,
            Eager,
            RequestGrant,
            Update,
            Closed,
            Goodbye,
            EagerMessage,
            RequestToSend,
            ClearToSend,
            MessageData,
            Ack,
            StepTarget,
            MessageTarget,
        ];
        kinds.get(self.kind.wrapping_sub(1) as usize).copied()
    }
}
