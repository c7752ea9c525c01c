//! What a connection is for.

use bincode::{Decode, Encode};

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Purpose {
    /// The control plane. The number is the generation, which is higher than that of any earlier connection.
    Control(u32),
    /// A link for data. The number is the generation.
    Link(u32),
    /// Only to see that the path works.
    Probe,
    /// One leg of a relayed connection, with a random number to tell it from the others.
    Hop(u64),
    /// A further rail of a link: the nonce that the other end gave, and its number.
    Rail(u64, u8),
    /// Only to time the bytes that the listener then sends. It is true if a rough figure will do.
    Timing(bool),
    /// Only to see how it ends.
    Sentinel,
    /// Only to see that an RDMA route works.
    VerbsTrial,
}

impl Purpose {
    /// Whether the two ranks must agree on one connection for it.
    pub(crate) fn is_paired(self) -> bool {
        matches!(self, Self::Control(_) | Self::Link(_) | Self::Hop(_))
    }

    /// Whether it is the first of a pair's connections, and so no repair.
    pub(crate) fn is_first(self) -> bool {
        matches!(self, Self::Control(0) | Self::Link(0))
    }

    pub(crate) fn generation(self) -> u32 {
        match self {
            Self::Control(generation) | Self::Link(generation) => generation,
            _ => 0,
        }
    }

    pub(crate) fn without_generation(self) -> Self {
        match self {
            Self::Control(_) => Self::Control(0),
            Self::Link(_) => Self::Link(0),
            other => other,
        }
    }
}
