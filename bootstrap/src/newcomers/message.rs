//! What a newcomer and its contact tell each other.

use std::time::Duration;

use bincode::{Decode, Encode};
use ringway_base::Fault;

use crate::handle::Handle;

pub const PING_INTERVAL: Duration = Duration::from_secs(1);
/// How long either end may be silent before the other drops the connection.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(6);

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
pub enum Answer {
    Wait,
    Invited(Invitation),
    Refused(Fault),
}
