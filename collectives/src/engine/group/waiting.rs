//! A call that takes long: whom it waits for, who is really late, and its deadline.

use std::time::Duration;

use ringway_transport::{Fault, FaultKind, text};

use super::post::{State, Transfer};
use super::{Group, Window};
use crate::engine::notice::{Absence, Notice};
use crate::engine::{INQUIRY_AFTER, Shared};
use crate::layout::Side;
use crate::plan::Work;
use crate::{Memory, Signature};

/// How many ranks' absences are kept.
const MAX_ABSENCES: usize = 64;
const ADVICE: &str = "no rank is known to be dead; if one is only slow, raise RINGWAY_TIMEOUT";

impl<M: Memory> Group<M> {
    /// Looks for a reason to fail, makes the inquiries that are due, and asks to be called again.
    pub(in crate::engine) fn look(&mut self, shared: &mut Shared<M>) -> Result<(), Fault> {
        if shared.troubled {
            self.check_peers(shared)?;
        }
        self.look_at_messages(shared)?;
        let mut urgent = false;
        for running in self.calls.iter().flatten() {
            let Some(timeout) = running.call.timeout else { continue };
            let Some(deadline) = running.started.checked_add(timeout) else { continue };
            if deadline <= shared.now {
                return Err(self.timed_out(timeout, shared));
            }
            // Finding out who is late takes a flood, so it is left until the answer is needed.
            let last_moment = deadline - INQUIRY_AFTER.min(timeout / 2);
            urgent |= last_moment <= shared.now;
            shared.look_at(if last_moment <= shared.now { deadline } else { last_moment });
        }
        let call = self.first();
        let Some(running) = self.running(call) else { return Ok(()) };
        let mut due = match self.inquiry {
            Some((asked, due)) if asked == call => due,
            _ => running.started + INQUIRY_AFTER,
        };
        if due <= shared.now {
            self.inquire(false, shared);
            due = shared.now + INQUIRY_AFTER;
        }
        self.inquiry = Some((call, due));
        shared.look_at(due);
        if urgent {
            self.hurry(call, shared);
        }
        Ok(())
    }

    fn look_at_messages(&mut self, shared: &mut Shared<M>) -> Result<(), Fault> {
        let mut silent = Vec::new();
        for (_, Transfer { message, state, started, .. }) in &self.post.transfers {
            let deadline = message.timeout.and_then(|timeout| started.checked_add(timeout));
            if let Some(timeout) =
                message.timeout.filter(|_| deadline.is_some_and(|by| by <= shared.now))
            {
                let whom = message.peer.map_or("any rank".into(), |peer| shared.roster.name(peer));
                let verb = if matches!(state, State::Posted | State::Receiving) {
                    "send"
                } else {
                    "receive"
                };
                let (limit, me, tag) = (text::duration(timeout), shared.me, message.tag);
                let text = format!(
                    "timed out after {limit}: rank {me} was waiting for {whom} to {verb} a message with tag {tag}"
                );
                return Err(Fault {
                    rank: message.peer,
                    ..Fault::new(FaultKind::Timeout, text).note(ADVICE)
                });
            }
            deadline
                .into_iter()
                .chain([shared.now + INQUIRY_AFTER])
                .for_each(|when| shared.look_at(when));
            silent.extend(message.peer.filter(|_| *started + INQUIRY_AFTER <= shared.now));
        }
        if !silent.is_empty()
            && self.post.inquired.is_none_or(|last| last + INQUIRY_AFTER <= shared.now)
        {
            self.post.inquired = Some(shared.now);
            silent.sort_unstable();
            silent.dedup();
            // No call has this number, so all that can come of it is word that the group has ended.
            let notice = Notice::Waiting {
                group: self.id,
                call: u64::MAX,
                signature: Signature::refused(),
                urgent: false,
            };
            silent.into_iter().for_each(|peer| shared.links.tell(peer, &notice));
        }
        Ok(())
    }

    /// Some rank's deadline for `call` is near. This rank owns up if it is late, and otherwise asks
    /// those that it waits for in turn.
    pub(in crate::engine) fn hurry(&mut self, call: u64, shared: &mut Shared<M>) {
        if self.hurried.replace(call) == Some(call) || self.failure.is_some() {
            return;
        }
        if call < self.made {
            return self.inquire(true, shared);
        }
        let notice = Notice::Absent { group: self.id, call, why: Absence::Late };
        shared.links.spread(&(self.id, call, shared.me), &notice);
    }

    pub(in crate::engine) fn note_absence(&mut self, rank: u32, call: u64, why: Absence) {
        if self.absent.len() == MAX_ABSENCES {
            self.absent.pop_front();
        }
        self.absent.push_back((rank, call, why));
    }

    fn inquire(&self, urgent: bool, shared: &mut Shared<M>) {
        let oldest = self.windows.front().and_then(|window| self.window(window.position));
        let Some((window, running)) = oldest else { return };
        for peer in self.needed(window, true) {
            let (call, signature) =
                (window.position.call, self.signature(running, peer, Side::Input));
            shared.links.tell(peer, &Notice::Waiting { group: self.id, call, signature, urgent });
        }
    }

    /// A rank is blamed only on its own word: the ones that this rank waits for may be waiting too.
    fn timed_out(&self, timeout: Duration, shared: &Shared<M>) -> Fault {
        let is_late =
            |(_, call, why): &&(u32, u64, Absence)| (*call, why) == (self.first(), &Absence::Late);
        let mut late: Vec<u32> =
            self.absent.iter().filter(is_late).map(|(rank, ..)| *rank).collect();
        late.sort_unstable();
        let names = |ranks: &[u32]| match ranks {
            [rank] => shared.roster.name(*rank),
            _ => text::ranks(ranks.iter().copied()),
        };
        let cause = if late.is_empty() {
            let awaited = self.windows.front().map(|window| self.needed(window, true));
            format!("rank {} was waiting for {}", shared.me, names(&awaited.unwrap_or_default()))
        } else {
            format!("{} had not made the call", names(&late))
        };
        let text = format!("timed out after {}: {cause}", text::duration(timeout));
        let fault = Fault::new(FaultKind::Timeout, text).note(ADVICE);
        Fault { rank: late.first().copied(), ..fault }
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
