//! What engines tell each other through the control plane.

use bincode::{Decode, Encode};
use ringway_base::{Fault, codec, digest};
use ringway_control::plane::Request;
use ringway_transport::link::{GroupId, Header, Kind};

use super::Engine;
use super::breaks::Tally;
use super::group::Group;
use super::groups::Found;
use super::links::Links;
use super::rank_set::RankSet;
use super::roll::{Roll, Standing};
use super::shrink::Motion;
use super::status::Activity;
use crate::{Memory, Signature};

#[derive(Debug, Encode, Decode)]
pub(super) enum Notice {
    /// The sender has been waiting for the receiver: in this call, or for a message.
    Waiting {
        group: GroupId,
        call: Option<(u64, Signature)>,
        /// Whether its program is waiting too, and not doing something else.
        blocked: bool,
        tally: Option<Tally>,
    },
    /// This attempt at the link between the two has been given up.
    Broken {
        attempt: u32,
        fault: Fault,
        echo: bool,
    },
    /// The sender has closed the group without making this call, for this reason.
    Parted {
        group: GroupId,
        call: u64,
        why: String,
    },
    /// The group has failed. If that is for want of a member, so many of its calls may still complete.
    Failed {
        group: GroupId,
        fault: Fault,
        unaffected: Option<u64>,
    },
    /// These ranks are to say where they stand in the group, or what they made of one call.
    Ask {
        topic: u64,
        whom: RankSet,
        group: GroupId,
        call: Option<u64>,
    },
    Standing {
        topic: u64,
        group: GroupId,
        standing: Standing,
    },
    Roll {
        group: GroupId,
        roll: Roll,
    },
    /// All ranks are to say what they are doing.
    Survey {
        topic: u64,
    },
    Activity {
        topic: u64,
        activity: Activity,
    },
    Shrink {
        group: GroupId,
        motion: Motion,
    },
}

impl Links {
    pub(super) fn tell(&mut self, peer: u32, notice: &Notice) {
        self.requests.push_back(Request::Unicast { peer, notice: codec::encode(notice) });
    }

    /// Tells all ranks, unless they have heard another notice on the same `subject`.
    pub(super) fn spread(&mut self, subject: &impl Encode, notice: &Notice) {
        self.spread_on(topic(subject), notice);
    }

    pub(super) fn spread_on(&mut self, topic: u64, notice: &Notice) {
        self.requests.push_back(Request::Flood { topic, notice: codec::encode(notice) });
    }

    /// Answers the rank that spread `topic`.
    pub(super) fn reply(&mut self, topic: u64, notice: &Notice) {
        self.requests.push_back(Request::Reply { topic, notice: codec::encode(notice) });
    }
}

pub(super) fn topic(subject: &impl Encode) -> u64 {
    digest(&codec::encode(subject))
}

impl<M: Memory> Engine<M> {
    pub(super) fn notice(&mut self, from: u32, notice: Notice) {
        let Self { groups, shared, .. } = self;
        let size = shared.roster.size();
        match notice {
            Notice::Waiting { group, call, blocked, tally } => {
                let is_under_way = call
                    .zip(groups.get(group))
                    .is_some_and(|((call, _), group)| group.has_made(call));
                if blocked && !is_under_way {
                    shared.blocked_peer = Some(shared.now);
                }
                self.awaited(from, group, call);
                tally.into_iter().for_each(|tally| self.check_tally(from, tally));
            }
            Notice::Broken { attempt, fault, echo } => {
                self.hear_broken(from, attempt, fault.sanitized().within(size), echo)
            }
            Notice::Parted { group, call, why } => {
                groups
                    .get(group)
                    .into_iter()
                    .for_each(|group| group.note_parting(from, call, &why));
            }
            Notice::Failed { group, fault, unaffected } => {
                groups.failed(group, fault.sanitized().within(size), unaffected, shared)
            }
            Notice::Ask { topic, whom, group, call } if whom.contains(shared.me) => {
                let standing = groups.standing(group, call, shared);
                shared.links.reply(topic, &Notice::Standing { topic, group, standing });
                groups.get(group).into_iter().for_each(|group| group.hear_ask(call, shared.now));
            }
            Notice::Ask { .. } => {}
            Notice::Standing { topic, group, standing } => {
                if let Some(poll) = groups.get(group).and_then(|group| group.poll(topic)) {
                    poll.answer(from, topic, standing, shared);
                }
            }
            Notice::Roll { group, roll } => {
                if let Some(group) = groups.get(group) {
                    group.hear_roll(roll.sanitized(size), shared);
                }
            }
            Notice::Survey { topic } => {
                let activity = self.activity();
                self.shared.links.reply(topic, &Notice::Activity { topic, activity });
            }
            Notice::Activity { topic, activity } => self.hear_activity(from, topic, activity),
            Notice::Shrink { group, motion } => self.hear_motion(from, group, motion),
        }
    }

    fn awaited(&mut self, from: u32, group: GroupId, call: Option<(u64, Signature)>) {
        match self.groups.find(group) {
            Found::Key(key) => {
                if let Some((call, signature)) = call {
                    let compare = |group: &mut Group<M>, shared: &mut _| {
                        group.compare(from, call, signature, shared)?;
                        signature
                            .collective()
                            .into_iter()
                            .for_each(|made| group.note_awaited(call, made, shared));
                        Ok(())
                    };
                    self.groups.with(key, &mut self.shared, compare);
                }
                // The flood of a failure can miss ranks while others are coming and going.
                if let Some(notice) = self.groups.by_key[key].failure_notice() {
                    self.shared.links.tell(from, &notice);
                }
            }
            // The answer goes over the link, so that it cannot overtake our last data.
            Found::Closed if !self.leaving => {
                let mut header = Header::new(Kind::Closed);
                header.group = group;
                self.shared.links.send_with_cause(
                    from,
                    header,
                    self.shared.cause.of_closing(group),
                );
            }
            Found::Closed | Found::TooMany => {}
        }
    }
}
