//! Comparing this rank's calls with its peers'.

use ringway_base::{Fault, FaultKind};
use ringway_collectives::layout::Side;

use super::Group;
use crate::rank_set::RankSet;
use crate::{Memory, Shared, Signature};

impl<M: Memory> Group<M> {
    /// Compares a peer's call with ours of the same number, if we have made it.
    pub(crate) fn compare(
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
}

pub(super) fn different_orders<M>(peer: u32, shared: &Shared<M>) -> Fault {
    let (me, them) = (shared.roster.name(shared.me), shared.roster.name(peer));
    let text = format!("{me} and {them} listed the members of the subgroup in different orders");
    Fault::new(FaultKind::Mismatch, text).note("all members must pass the same list")
}
