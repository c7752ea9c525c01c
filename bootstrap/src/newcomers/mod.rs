//! How a process asks to join a group that runs. Any member can be its contact.
//!
//! ```text
//! newcomer                              contact
//!   the handshake, as `Newcomer`  ->
//!   its request                   ->
//!                                 <-    `Wait`, every second
//!   one byte, which shows it lives ->
//!                                 <-    `Invited`, when the members admit; or `Refused`
//! ```
//!
//! The connection then stays open while the new group forms, so that each end learns at once if the other gives up.

mod ask;
mod waiting;

use std::time::Duration;

pub use ask::{Contact, Invited, ask};
use bincode::{Decode, Encode};
use ringway_base::Fault;
pub use waiting::{Addressee, Newcomer, Newcomers};

use crate::handle::Handle;

const PING_INTERVAL: Duration = Duration::from_secs(1);
/// How long either end may be silent before the other drops the connection.
const SILENCE_LIMIT: Duration = Duration::from_secs(6);

/// What a newcomer asks for.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Request {
    /// Its own endpoint.
    pub handle: Handle,
    /// The number of the lost rank that it replaces, if it has one in mind.
    pub number: Option<u32>,
}

/// The group that the members and the newcomers are to form.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Invitation {
    /// Its epoch.
    pub epoch: u64,
    /// Its members, in order of rank.
    pub members: Vec<Invitee>,
}

/// One rank of such a group.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Invitee {
    /// Its endpoint.
    pub handle: Handle,
    /// The rank that it has when no lost rank is left to replace.
    pub number: u32,
    /// Its rank in the group that admits, unless it is a newcomer.
    pub old_rank: Option<u32>,
}

#[derive(Debug, Encode, Decode)]
enum Answer {
    Wait,
    Invited(Invitation),
    Refused(Fault),
}
