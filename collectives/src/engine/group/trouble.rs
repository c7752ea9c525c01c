//! Why a call can never finish: the ranks disagree, or a peer is gone.

use ringway_transport::{Fault, FaultKind, text};

use super::Group;
use super::transfer::Transfer;
use crate::engine::links::Gone;
use crate::engine::notice::Notice;
use crate::engine::rank_set::RankSet;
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
        let ours = match (self.running(call), self.remembered(call)) {
            (Some(running), _) => self.signature(running, peer, Side::Output),
            // A finished call has had this peer's block, and compared its length then.
            (None, Some(ours)) if ours.is_pairwise() => ours.with_count(theirs.count()),
            (None, Some(ours)) => ours,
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
        if !ours.is_pairwise() && !theirs.is_pairwise() {
            self.disputed.set(Some(call));
        }
        if ours.is_pairwise() && ours.with_count(theirs.count()) == theirs {
            let text = format!("the ranks differ in the counts of call #{number}");
            return Err(Fault::new(FaultKind::Mismatch, text)
                .note(format_args!("{} sends {theirs}", shared.roster.name(peer)))
                .note(format_args!("{me} expects {ours}")));
        }
        let mut sides = [(shared.me, ours), (peer, theirs)];
        sides.sort_by_key(|&(rank, _)| rank);
        let sides = sides.map(|(rank, call)| (RankSet::from_iter([rank]), call));
        Err(self.mismatch(call, &sides, Vec::new(), shared))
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
        // One that has had all its bytes may still be waiting for its memory, but needs no peer.
        let open = self.post.transfers.iter().filter(|(_, one)| !one.ended && one.letter.is_none());
        for (_, Transfer { message, state, .. }) in open {
            let verb = if state.receives() { "sending" } else { "receiving" };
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
            (Some((Gone::Cut(fault) | Gone::Lost(fault), due)), None) => (fault.clone(), *due),
            (None, None) => return Ok(()),
        };
        if shared.is_due(due) { Err(fault) } else { Ok(()) }
    }

    /// Takes a rank's reason for closing the group without making `call`.
    pub(in crate::engine) fn note_parting(&mut self, rank: u32, call: u64, why: &str) {
        self.parting.get_or_insert((rank, call, text::printable(why, 512)));
    }

    /// Notes that this rank will make no more calls, and tells the others if it is for a reason that
    /// they could not guess.
    pub(in crate::engine) fn retire(&mut self, panicking: bool, shared: &mut Shared<M>) {
        self.retired = true;
        self.close_inquest(None, shared);
        let closed = || Fault::new(FaultKind::Closed, "the group was closed during a call");
        self.council.end(Err(closed()), shared);
        self.post.withdraw(&closed(), shared);
        let refused = self.refusals.back().filter(|(call, _)| call + 1 == self.made);
        let parting = match refused {
            Some((call, why)) => Some((*call, format!("its arguments were refused: {why}"))),
            None => panicking.then(|| (self.made, "it panicked".into())),
        };
        if let Some((call, why)) = parting.filter(|_| self.failure.is_none()) {
            let notice = Notice::Parted { group: self.id, call, why };
            shared.links.spread(&(self.id, "gone"), &notice);
        }
        if !self.calls.is_empty() || !self.post.transfers.is_empty() {
            self.fail(closed(), shared);
        }
    }

    /// The fault of a `call` that needs `peer`, which has gone as `how` says. A rank that gave a reason
    /// for going is named instead, since it is the likelier cause.
    fn left(&self, peer: u32, how: &str, call: u64, undone: &str, shared: &Shared<M>) -> Fault {
        let told = self
            .parting
            .as_ref()
            .filter(|(rank, from, _)| *from <= call && (call < u64::MAX || *rank == peer));
        let told = told.map(|(rank, _, why)| (*rank, "left", why.as_str()));
        let advice = "check that every rank makes the same number of calls";
        let (rank, how, note) = told.unwrap_or((peer, how, advice));
        let text = format!("{} {how} without {undone}", shared.roster.name(rank));
        Fault::new(FaultKind::RankLeft, text).blaming(rank).note(note)
    }
}

pub(super) fn different_orders<M>(peer: u32, shared: &Shared<M>) -> Fault {
    let (me, them) = (shared.roster.name(shared.me), shared.roster.name(peer));
    let text = format!("{me} and {them} listed the members of the subgroup in different orders");
    Fault::new(FaultKind::Mismatch, text).note("all members must pass the same list")
}
