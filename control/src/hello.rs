//! The first message at a rank's port or at the rendezvous, which says what the connection is for.

use bincode::{Decode, Encode};

use crate::acceptor::Accepted;

/// Who has dialled.
#[derive(Debug, Encode, Decode)]
pub enum ClientHello<Hello> {
    /// `ringway status`
    Status,
    /// A rank, with the hello that this kind of port expects.
    Rank(Hello),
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

impl<Hello> Accepted<ClientHello<Hello>> {
    /// Returns the connection of a rank as `Ok`. Any other is the same at every kind of port, and is `Err`.
    pub fn into_rank<Other>(self) -> Result<Accepted<Hello>, Box<Accepted<ClientHello<Other>>>> {
        let Self { connection, hello, session } = self;
        let hello = match hello {
            ClientHello::Rank(hello) => return Ok(Accepted { connection, hello, session }),
            ClientHello::Status => ClientHello::Status,
            ClientHello::Child { parent, may_be_early } => {
                ClientHello::Child { parent, may_be_early }
            }
            ClientHello::Newcomer => ClientHello::Newcomer,
        };
        Err(Box::new(Accepted { connection, hello, session }))
    }
}
