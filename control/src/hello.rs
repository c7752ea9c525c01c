//! The first message at a rank's port or at the rendezvous, which says what the connection is for.

use bincode::{Decode, Encode};

use crate::claim::Claim;
use crate::encryption::Exposure;
use crate::purpose::Purpose;

/// The most padding that proves a path, each way.
pub(crate) const MAX_PROOF_BYTES: u32 = 128 << 10;

/// Who has dialled.
#[derive(Debug, Encode, Decode)]
pub enum ClientHello {
    /// `ringway status`
    Status,
    /// A rank of a job that has its key.
    Rank(Hello),
    /// A process that wants a rank in a job that is to start. The answer is a [`claim::Answer`](crate::claim::Answer).
    Claim(Claim),
    /// A rank that is starting, and wants this one as its parent in the start-up tree. A refusal is `None`.
    Child {
        /// Stands for the start-up and for the parent.
        parent: [u8; 16],
        /// Whether the parent may have yet to begin that start-up.
        may_be_early: bool,
    },
    /// A process that asks to join a running group. The answer is a [`Membership`].
    Newcomer,
}

impl ClientHello {
    /// Whether the connection keeps its TLS in any case.
    pub(crate) fn stays_encrypted(&self) -> bool {
        !matches!(self, Self::Rank(hello) if !matches!(hello.purpose, Purpose::Control(_)))
    }
}

/// What a process tells a newcomer of itself.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub enum Membership {
    /// It is in no group.
    None,
    /// Its launcher's job is still waiting for ranks.
    AtRendezvous,
    /// It is in a group, and takes the newcomer's request.
    Member,
}

/// What a rank sends in the handshake when it dials another rank.
#[derive(Debug, Encode, Decode)]
pub struct Hello {
    pub(crate) job: [u8; 16],
    pub(crate) from: u32,
    pub(crate) to: u32,
    pub(crate) purpose: Purpose,
    pub(crate) proof_bytes: u32,
    pub(crate) exposure: Exposure,
}

impl Hello {
    /// Whether rank `me` of this job of `size` ranks should answer it.
    pub(crate) fn is_acceptable(&self, job: [u8; 16], me: u32, size: u32) -> bool {
        (self.job, self.to) == (job, me)
            && self.from < size
            && self.from != me
            && self.proof_bytes <= MAX_PROOF_BYTES
    }

    /// Its sender and the length of its proof, if it is acceptable.
    #[cfg(fuzzing)]
    pub fn fuzz_accept(&self, job: [u8; 16], me: u32, size: u32) -> Option<(u32, u32)> {
        self.is_acceptable(job, me, size).then_some((self.from, self.proof_bytes))
    }
}
