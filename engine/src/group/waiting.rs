//! What a group's operations are waiting for, and what this rank tells the peers concerned.

use std::fmt;
use std::time::Duration;

use ringway_base::text;
use ringway_collectives::layout::Side;
use ringway_collectives::plan::Work;
use ringway_collectives::schedule::Collective;

use super::transfer::{State, Transfer};
use super::{Group, Window};
use crate::links::Link;
use crate::notice::Notice;
use crate::running::Running;
use crate::status::{GroupReport, Waiting};
use crate::timing::Timing;
use crate::{Call, INQUIRY_AFTER, Memory, Shared, Signature};

/// How many of its last calls, and of the peers that it waits for, a rank reports.
const REPORTED: usize = 4;

/// An operation in progress.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    /// A call, numbered from 0.
    Call(u64, Collective),
    /// A message that the other end has not taken up, or that is `moving`.
    Message { peer: Option<u32>, tag: u64, receiving: bool, moving: bool },
}

impl Wait {
    fn of<M>(Transfer { message, state, .. }: &Transfer<M>) -> Self {
        let receiving = state.receives();
        let moving = !matches!(state, State::Posted(_) | State::Offered);
        Self::Message { peer: message.peer, tag: message.tag, receiving, moving }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Call(call, collective) => write!(f, "{} #{}", collective.name(), call + 1),
            Self::Message { tag, receiving: true, .. } => write!(f, "recv with tag {tag}"),
            Self::Message { tag, .. } => write!(f, "send with tag {tag}"),
        }
    }
}

impl<M: Memory> Group<M> {
    /// The calls in order, and then the messages.
    pub(super) fn waits(&self) -> impl Iterator<Item = (Wait, Timing)> {
        let calls = (self.first()..).zip(&self.calls).filter_map(|(call, running)| {
            let Running { call: Call { collective, lazy_deadline, .. }, timing, .. } =
                running.as_ref()?;
            let mut timing = *timing;
            self.last_ended
                .into_iter()
                .filter(|_| *lazy_deadline)
                .for_each(|ended| timing.excuse(ended));
            Some((Wait::Call(call, *collective), timing))
        });
        calls.chain(
            self.post.transfers.iter().map(|(_, transfer)| (Wait::of(transfer), transfer.timing)),
        )
    }

    pub(super) fn each_wait(&mut self, mut act: impl FnMut(Wait, &mut Timing)) {
        for (call, running) in (self.first()..).zip(&mut self.calls) {
            if let Some(running) = running {
                act(Wait::Call(call, running.call.collective), &mut running.timing);
            }
        }
        for (_, transfer) in &mut self.post.transfers {
            act(Wait::of(transfer), &mut transfer.timing);
        }
    }

    /// Once a second, tells the peers that have been waited for as long. They compare calls and
    /// tallies, and answer if they have closed the group or it has failed.
    pub(super) fn inquire(&mut self, shared: &mut Shared<M>) {
        let Some(oldest) = self.waits().map(|(_, timing)| timing.started).min() else { return };
        if shared.is_due(oldest.max(self.inquired.unwrap_or(oldest)) + INQUIRY_AFTER) {
            self.tell_awaited(INQUIRY_AFTER, shared);
        }
    }

    /// Tells the peers that are being waited for, however briefly.
    pub(super) fn inquire_now(&mut self, shared: &mut Shared<M>) {
        if self.is_in_call() {
            self.tell_awaited(Duration::ZERO, shared);
        }
    }

    fn tell_awaited(&mut self, least: Duration, shared: &mut Shared<M>) {
        self.inquired = Some(shared.now);
        shared.look_at(shared.now + INQUIRY_AFTER);
        let is_old = |timing: &Timing| timing.started + least <= shared.now;
        let mut awaited: Vec<(u32, Option<(u64, Signature)>)> = Vec::new();
        let oldest = self.windows.front().and_then(|window| self.window(window.position));
        if let Some((window, running)) = oldest.filter(|(_, running)| is_old(&running.timing)) {
            let call = |peer| (window.position.call, self.signature(running, peer, Side::Input));
            awaited
                .extend(self.needed(window, true).into_iter().map(|peer| (peer, Some(call(peer)))));
        }
        let messages = self.post.transfers.iter().filter(|(_, transfer)| is_old(&transfer.timing));
        let peers = messages.filter_map(|(_, transfer)| transfer.message.peer);
        awaited.extend(peers.map(|peer| (peer, None)));
        awaited.sort_by_key(|(peer, _)| *peer);
        awaited.dedup_by_key(|(peer, _)| *peer);
        let blocked = self.tasks().any(|(op_id, _)| shared.outcomes.is_awaited(op_id));
        for (peer, call) in awaited {
            let tally = shared.links.by_peer.get(&peer).and_then(Link::tally);
            shared.links.tell(peer, &Notice::Waiting { group: self.id, call, blocked, tally });
        }
    }

    /// The peers that `wait` needs next, in order.
    pub(super) fn awaited(&self, wait: Wait) -> Vec<u32> {
        match wait {
            Wait::Call(..) => {
                self.windows.front().map(|window| self.needed(window, true)).unwrap_or_default()
            }
            Wait::Message { peer, .. } => Vec::from_iter(peer),
        }
    }

    /// `None` if this rank has not made the group.
    pub(crate) fn report(&self, shared: &Shared<M>) -> Option<GroupReport> {
        let seat = self.seat.as_ref()?;
        let waiting = |operation: String, call, timing: Timing, mut peers: Vec<u32>| {
            peers.truncate(REPORTED);
            Waiting { operation, call, elapsed: shared.now - timing.started, peers }
        };
        let shrinking = self
            .council
            .waiting()
            .map(|(timing, peers)| waiting("shrink".into(), None, timing, peers));
        let oldest = self.waits().next().map(|(wait, timing)| {
            let call = if let Wait::Call(call, _) = wait { Some(call + 1) } else { None };
            waiting(wait.to_string(), call, timing, self.awaited(wait))
        });
        Some(GroupReport {
            id: self.id,
            size: seat.size(),
            members: text::ranks(seat.member_set.iter()),
            made: self.made,
            completed: self.completed(),
            calls: self
                .recent(self.made, REPORTED)
                .map(|(number, call)| (number, call.to_string()))
                .collect(),
            waiting: shrinking.or(oldest),
            failure: self.first_cause().map(|fault| text::printable(fault.cause(), 256)),
        })
    }

    /// The peers that still have to send or read something for `window` to finish, in order. With
    /// `now`, only those that it is waiting for at present.
    pub(super) fn needed(&self, window: &Window, now: bool) -> Vec<u32> {
        let Some(running) = self.running(window.position.call) else { return Vec::new() };
        let steps = running.plan.steps.iter().zip(&window.steps);
        let mut peers: Vec<u32> = steps
            .filter(|(_, progress)| !progress.done && (progress.waits == 0 || !now))
            .filter(|(_, progress)| progress.left > 0 || window.position.window == 0)
            .filter(|(step, progress)| match step.work {
                Work::Send => true,
                Work::Copy => false,
                Work::Receive | Work::Reduce(_) => {
                    let held = self.channels.get(&step.peer).into_iter().flat_map(|c| c.held());
                    let arrived = held
                        .filter(|h| (h.position, h.ordinal) == (window.position, step.ordinal))
                        .map(|header| header.len as usize)
                        .reduce(|sum, len| sum + len);
                    arrived != Some(progress.left)
                }
            })
            .map(|(step, _)| step.peer)
            .collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }
}
