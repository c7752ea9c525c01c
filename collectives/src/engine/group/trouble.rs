//! Why a call can never finish: the ranks disagree, or a peer is gone.

use ringway_transport::{Fault, FaultKind, text};

use super::Group;
use super::post::{State, Transfer};
use crate::engine::links::Gone;
use crate::engine::notice::{Absence, Notice};
use crate::engine::{GRACE, Shared};
use crate::layout::Side;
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
        let ours = match (self.running(call), remembered) {
            (Some(running), _) => self.signature(running, peer, Side::Output),
            // A finished call has had this peer's block, and compared its length then.
            (None, Some(ours)) if ours.is_pairwise() => ours.with_count(theirs.count()),
            (None, Some(ours)) => *ours,
            (None, None) => theirs,
        };
        if ours == theirs {
            return Ok(());
        }
        let (me, number) = (shared.roster.name(shared.me), call + 1);
        if ours == Signature::refused() {
            let why = self.refusals.iter().find(|(refused, _)| *refused == call);
            let why = why.map_or("its arguments were wrong", |(_, why)| why);
            let text = format!("call #{number} was refused on {me}: {why}");
            let fault = Fault::new(FaultKind::Mismatch, text).blaming(shared.me);
            return Err(fault.note(format_args!("{} called {theirs}", shared.roster.name(peer))));
        }
        if ours.differs_in_order(&theirs) {
            return Err(different_orders(peer, shared));
        }
        let mut sides = [(shared.me, ours), (peer, theirs)];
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

    /// Fails if an open window or a message needs a peer that is gone.
    pub(super) fn check_peers(&self, shared: &mut Shared<M>) -> Result<(), Fault> {
        for window in &self.windows {
            for peer in self.needed(window, false) {
                let undone = || format!("making call #{}", window.position.call + 1);
                self.check_peer(peer, window.position.call, undone, shared)?;
            }
        }
        for (_, Transfer { message, state, .. }) in &self.post.transfers {
            let verb = if matches!(state, State::Posted | State::Receiving) {
                "sending"
            } else {
                "receiving"
            };
            let undone = || format!("{verb} a message with tag {}", message.tag);
            let members = self.seat.iter().flat_map(|seat| seat.members.iter().copied());
            let (me, mut verdict) = (shared.me, Ok(()));
            // A receive from any rank fails only when all the others are gone.
            for peer in message
                .peer
                .into_iter()
                .chain(members.filter(|&p| message.peer.is_none() && p != me))
            {
                verdict = self.check_peer(peer, u64::MAX, undone, shared);
                if verdict.is_ok() {
                    break;
                }
            }
            verdict?;
        }
        Ok(())
    }

    /// Fails if `peer` has gone without doing what is `undone`, by `call` at the latest.
    fn check_peer(
        &self,
        peer: u32,
        call: u64,
        undone: impl Fn() -> String,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let closed = self.channels.get(&peer).and_then(|channel| channel.closed);
        let gone = shared.links.by_peer.get(&peer).and_then(|link| link.gone.as_ref());
        let (fault, due) = match (gone, closed) {
            (Some((Gone::Left, due)), _) => {
                (self.left(peer, "left cleanly", call, &undone(), shared), *due)
            }
            (_, Some(since)) => {
                (self.left(peer, "closed the group", call, &undone(), shared), since + GRACE)
            }
            (Some((Gone::Cut(fault), due)), None) => (fault.clone(), *due),
            (None, None) => return Ok(()),
        };
        if due <= shared.now {
            return Err(fault);
        }
        shared.look_at(due);
        Ok(())
    }

    /// Notes that this rank will make no more calls, and tells the others if it is for a reason that
    /// they could not guess.
    pub(in crate::engine) fn retire(&mut self, panicking: bool, shared: &mut Shared<M>) {
        let refused = self.refusals.back().filter(|(call, _)| call + 1 == self.made);
        let parting = match refused {
            Some((call, why)) => Some((*call, format!("its arguments were refused: {why}"))),
            None => panicking.then(|| (self.made, "it panicked".into())),
        };
        if let Some((call, why)) = parting.filter(|_| self.failure.is_none()) {
            let notice = Notice::Absent { group: self.id, call, why: Absence::Gone(why) };
            shared.links.spread(&(self.id, "gone"), &notice);
        }
        if !self.calls.is_empty() || !self.post.transfers.is_empty() {
            self.fail(Fault::new(FaultKind::Closed, "the group was closed during a call"), shared);
        }
    }

    /// The fault of a `call` that needs `peer`, which has gone as `how` says. A rank that gave a reason
    /// for going is named instead, since it is the likelier cause.
    fn left(&self, peer: u32, how: &str, call: u64, undone: &str, shared: &Shared<M>) -> Fault {
        let told = self.absent.iter().find_map(|(rank, from, why)| match why {
            Absence::Gone(why) if *from <= call && (call < u64::MAX || *rank == peer) => {
                Some((*rank, "left", why.as_str()))
            }
            _ => None,
        });
        let advice = "check that every rank makes the same number of calls";
        let (rank, how, note) = told.unwrap_or((peer, how, advice));
        let text = format!("{} {how} without {undone}", shared.roster.name(rank));
        Fault::new(FaultKind::RankLeft, text).blaming(rank).note(text::printable(note, 512))
    }
}

pub(super) fn different_orders<M>(peer: u32, shared: &Shared<M>) -> Fault {
    let (me, them) = (shared.roster.name(shared.me), shared.roster.name(peer));
    let text = format!("{me} and {them} listed the members of the subgroup in different orders");
    Fault::new(FaultKind::Mismatch, text).note("all members must pass the same list")
}
