//! All that the executor shows of a group. A view can change nothing.

use std::fmt;
use std::time::Instant;

use ringway_collectives::schedule::Collective;
use ringway_transport::link::GroupId;
use ringway_transport::shm::region::Region;

use super::collectives::Calls;
use super::group::GroupState;
use super::links::Links;
use super::members::Members;
use super::messages::MessageWait;
use crate::memory::Memory;
use crate::operation::{Operation, OperationId};
use crate::signature::Signature;

pub struct GroupView<'a, M> {
    group: &'a GroupState<M>,
    links: &'a Links,
    region: Option<&'a Region>,
}

/// An operation in progress.
#[derive(Clone, Copy)]
pub enum Wait {
    /// A collective call, numbered from 0.
    Call(u64, Collective),
    Message(MessageWait),
}

impl<'a, M: Memory> GroupView<'a, M> {
    #[inline]
    pub(super) fn new(
        group: &'a GroupState<M>,
        links: &'a Links,
        region: Option<&'a Region>,
    ) -> Self {
        Self { group, links, region }
    }

    pub fn id(&self) -> GroupId {
        self.group.id()
    }

    /// `None` until this rank has made the group.
    pub fn members(&self) -> Option<&'a Members> {
        self.group.collectives().members()
    }

    pub fn has_member(&self, peer: u32) -> bool {
        self.members().is_some_and(|members| members.set().contains(peer))
    }

    pub fn calls(&self) -> &'a Calls<M> {
        self.group.collectives().calls()
    }

    /// The rank's links, which all its groups share.
    pub fn links(&self) -> &'a Links {
        self.links
    }

    /// The calls in progress in their order, and then the messages.
    pub fn waits(&self) -> impl Iterator<Item = (OperationId, Wait)> + use<'a, M> {
        let calls = self
            .group
            .collectives()
            .in_progress()
            .map(|(id, call, what)| (id, Wait::Call(call, what)));
        calls.chain(
            self.group.messages().in_progress().map(|(id, message)| (id, Wait::Message(message))),
        )
    }

    /// Once the group has stopped, the operations that have yet to be given its fault.
    pub fn cancelled(&self) -> Option<&'a [OperationId]> {
        self.group.cancelled()
    }

    /// Whether data has arrived ahead for an operation that is about to be submitted.
    pub fn has_data_for(&self, operation: &Operation) -> bool {
        match operation {
            Operation::Collective(_) => {
                self.group.collectives().sent_ahead(self.group.flow(), self.region).next().is_some()
            }
            Operation::Receive(message) => self.group.messages().has_data_for(message),
            Operation::Send(_) | Operation::Refused(_) => false,
        }
    }

    /// When one of its frames last began to arrive, or a chunk or a part of a message moved.
    pub fn moved_at(&self) -> Option<Instant> {
        self.group.moved_at()
    }

    /// For each open window, its call and the peers that have yet to do their part in it.
    pub fn needed_peers(&self) -> impl Iterator<Item = (u64, Vec<u32>)> {
        self.group.collectives().needs(self.group.flow(), self.region, false)
    }

    /// The call of the oldest open window, and the peers that the window is waiting for at present.
    pub fn awaited_peers(&self) -> Option<(u64, Vec<u32>)> {
        self.group.collectives().needs(self.group.flow(), self.region, true).next()
    }

    /// The signature that a call in progress has in its frames to `peer`.
    pub fn signature_to(&self, call: u64, peer: u32) -> Option<Signature> {
        self.group.collectives().signature_to(call, peer)
    }

    /// The call that waits for nothing but this rank's own memory, if one does.
    pub fn call_awaiting_memory(&self) -> Option<u64> {
        self.group.collectives().awaits_memory().then_some(self.group.flow().frontier().call)
    }

    /// Whether a message waits for nothing but this rank's own memory.
    pub fn message_awaits_memory(&self) -> bool {
        self.group.messages().awaits_memory()
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Call(call, collective) => write!(f, "{} #{}", collective.name(), call + 1),
            Self::Message(MessageWait { tag, receiving: true, .. }) => {
                write!(f, "recv with tag {tag}")
            }
            Self::Message(MessageWait { tag, .. }) => write!(f, "send with tag {tag}"),
        }
    }
}
