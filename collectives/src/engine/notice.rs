//! What engines tell each other through the control plane.

use bincode::{Decode, Encode};
use ringway_transport::control::Request;
use ringway_transport::link::{GroupId, Header, Kind};
use ringway_transport::{Fault, codec, digest};

use super::Engine;
use super::groups::Found;
use super::links::{Links, Payload};
use crate::{Memory, Signature};

#[derive(Debug, Encode, Decode)]
pub(super) enum Notice {
    /// The sender has been waiting for the receiver in this call. If some rank's deadline is near it
    /// is `urgent`, and is passed along the chain of waiting ranks to those that are late.
    Waiting { group: GroupId, call: u64, signature: Signature, urgent: bool },
    /// The sender has not made this call.
    Absent { group: GroupId, call: u64, why: Absence },
    /// The group has failed.
    Failed { group: GroupId, fault: Fault },
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub(super) enum Absence {
    /// It may yet.
    Late,
    /// It has closed the group, for this reason.
    Gone(String),
}

impl Links {
    pub(super) fn tell(&mut self, peer: u32, notice: &Notice) {
        self.requests.push_back(Request::Tell { peer, notice: codec::encode(notice) });
    }

    /// Tells all ranks, unless they have heard another notice with the same `topic`.
    pub(super) fn spread(&mut self, topic: &impl Encode, notice: &Notice) {
        let topic = digest(&codec::encode(topic));
        self.requests.push_back(Request::Spread { topic, notice: codec::encode(notice) });
    }
}

impl<M: Memory> Engine<M> {
    pub(super) fn notice(&mut self, from: u32, notice: Notice) {
        match notice {
            Notice::Waiting { group, call, signature, urgent } => match self.groups.find(group) {
                Found::Key(key) => {
                    self.groups.with(key, &mut self.shared, |group, shared| {
                        group.compare(from, call, signature, shared)?;
                        if urgent {
                            group.hurry(call, shared);
                        }
                        Ok(())
                    });
                    // The flood of a failure can miss ranks while others are coming and going.
                    if let Some(fault) = self.groups.by_key[key].failure.clone() {
                        self.shared.links.tell(from, &Notice::Failed { group, fault });
                    }
                }
                // The answer goes over the link, so that it cannot overtake our last data.
                Found::Closed if !self.leaving => {
                    let mut header = Header::new(Kind::Closed);
                    header.group = group;
                    self.shared.links.send(from, header, Payload::default());
                }
                Found::Closed | Found::TooMany => {}
            },
            Notice::Absent { group, call, why } => {
                if let Some(key) = self.groups.key(group) {
                    self.groups.by_key[key].note_absence(from, call, why);
                }
            }
            Notice::Failed { group, fault } => {
                self.groups.failed(group, fault.sanitized(), &mut self.shared);
            }
        }
    }
}
