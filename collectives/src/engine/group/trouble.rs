//! Why a call cannot finish: the ranks disagree, a peer is gone, or time is up.

use std::time::{Duration, Instant};

use ringway_transport::control::Request;
use ringway_transport::{Fault, FaultKind, codec, text};

use super::{Group, Window};
use crate::engine::links::Gone;
use crate::engine::{GRACE, INQUIRY_AFTER, Notice, Shared};
use crate::plan::Work;
use crate::{Memory, Signature};

impl<M: Memory> Group<M> {
    /// Compares a peer's call with ours of the same number, if we have made it.
    pub(in crate::engine) fn compare(
        &self,
        peer: u32,
        call: u64,
        theirs: Signature,
        shared: &Shared<M>,
    ) -> Result<(), Fault> {
        let remembered = call
            .checked_sub(self.made - self.history.len() as u64)
            .and_then(|index| self.history.get(index as usize));
        let ours = self.running(call).map(|running| &running.signature).or(remembered);
        let Some(ours) = ours.filter(|&ours| *ours != theirs) else { return Ok(()) };
        let (me, number) = (shared.roster.name(shared.me), call + 1);
        if *ours == Signature::REFUSED {
            let why = self.refusal.as_ref().filter(|(refused, _)| *refused == call);
            let why = why.map_or("its arguments were wrong", |(_, why)| why);
            let text = format!("call #{number} was refused on {me}: {why}");
            let fault = Fault::new(FaultKind::Mismatch, text).blaming(shared.me);
            return Err(fault.note(format_args!("{} called {theirs}", shared.roster.name(peer))));
        }
        if ours.differs_in_order(&theirs) {
            let text = format!(
                "{me} and {} listed the members of the subgroup in different orders",
                shared.roster.name(peer)
            );
            return Err(
                Fault::new(FaultKind::Mismatch, text).note("all members must pass the same list")
            );
        }
        let mut sides = [(shared.me, *ours), (peer, theirs)];
        sides.sort_by_key(|&(rank, _)| rank);
        let text =
            format!("the ranks differ in the {} of call #{number}", ours.difference(&theirs));
        let fault =
            sides.iter().fold(Fault::new(FaultKind::Mismatch, text), |fault, (rank, call)| {
                fault.note(format_args!("{} called {call}", shared.roster.name(*rank)))
            });
        Err(fault.note("all ranks of a group must make the same calls in the same order"))
    }

    /// Compares the call just made with the frames that came ahead of it. Those of a rank that
    /// disagrees may be for no step of ours, and would otherwise never be looked at.
    pub(super) fn compare_held(&self, shared: &Shared<M>) -> Result<(), Fault> {
        let call = self.made - 1;
        for (&peer, channel) in &self.channels {
            if let Some(header) = channel.held().find(|header| header.position.call == call) {
                self.compare(peer, call, Signature::from_words(header.signature), shared)?;
            }
        }
        Ok(())
    }

    /// Looks for a reason to fail, makes the inquiries that are due, and asks to be called again.
    pub(in crate::engine) fn look(&mut self, shared: &mut Shared<M>) -> Result<(), Fault> {
        if shared.troubled {
            self.check_peers(shared)?;
        }
        for running in self.calls.iter().flatten() {
            let Some(timeout) = running.call.timeout else { continue };
            match running.started.checked_add(timeout) {
                Some(deadline) if deadline <= shared.now => {
                    return Err(self.timed_out(timeout, shared));
                }
                Some(deadline) => shared.look_at(deadline),
                None => {}
            }
        }
        self.inquire(shared);
        Ok(())
    }

    fn check_peers(&self, shared: &mut Shared<M>) -> Result<(), Fault> {
        for window in &self.windows {
            for peer in self.needed(window, false) {
                let closed = self.channels.get(&peer).and_then(|channel| channel.closed);
                let gone = shared.links.by_peer.get(&peer).and_then(|link| link.gone.as_ref());
                let left = |what: &str| {
                    let (name, number) = (shared.roster.name(peer), window.position.call + 1);
                    let text = format!("{name} {what} without making call #{number}");
                    Fault::new(FaultKind::RankLeft, text)
                        .blaming(peer)
                        .note("check that every rank makes the same number of calls")
                };
                let (fault, due) = match (gone, closed) {
                    (Some((Gone::Left, due)), _) => (left("left cleanly"), *due),
                    (_, Some(since)) => (left("closed the group"), since + GRACE),
                    (Some((Gone::Cut(fault), due)), None) => (fault.clone(), *due),
                    (None, None) => continue,
                };
                if due <= shared.now {
                    return Err(fault);
                }
                shared.look_at(due);
            }
        }
        Ok(())
    }

    fn inquire(&mut self, shared: &mut Shared<M>) {
        let Some(window) = self.windows.front() else { return };
        let call = window.position.call;
        let Some(running) = self.running(call) else { return };
        let mut due: Instant = match self.inquiry {
            Some((asked, due)) if asked == call => due,
            _ => running.started + INQUIRY_AFTER,
        };
        if due <= shared.now {
            let signature = running.signature;
            let notice = codec::encode(&Notice::Waiting { group: self.id, call, signature });
            for peer in self.needed(window, true) {
                shared.links.requests.push_back(Request::Tell { peer, notice: notice.clone() });
            }
            due = shared.now + INQUIRY_AFTER;
        }
        self.inquiry = Some((call, due));
        shared.look_at(due);
    }

    fn timed_out(&self, timeout: Duration, shared: &Shared<M>) -> Fault {
        let window = self.windows.front();
        let peers = window.map(|window| self.needed(window, true)).unwrap_or_default();
        let whom = match peers[..] {
            [] => "its own buffers".into(),
            [peer] => shared.roster.name(peer),
            _ => text::ranks(peers.iter().copied()),
        };
        let text = format!(
            "timed out after {}, with rank {} waiting for {whom}",
            text::duration(timeout),
            shared.me,
        );
        let fault = Fault::new(FaultKind::Timeout, text)
            .note("no rank is known to be dead; if one is only slow, raise RINGWAY_TIMEOUT");
        if let [peer] = peers[..] { fault.blaming(peer) } else { fault }
    }

    /// The peers that still have to send or read something for `window` to finish, in order. With
    /// `now`, only those that it is waiting for at present.
    fn needed(&self, window: &Window, now: bool) -> Vec<u32> {
        let Some(running) = self.running(window.position.call) else { return Vec::new() };
        let steps = running.plan.steps.iter().zip(&window.steps);
        let mut peers: Vec<u32> = steps
            .filter(|(_, progress)| !progress.done && (progress.waits == 0 || !now))
            .filter(|(_, progress)| progress.left > 0 || window.position.window == 0)
            .filter(|(step, progress)| match step.work {
                Work::Send => true,
                Work::Copy => false,
                Work::Receive | Work::Reduce => {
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
