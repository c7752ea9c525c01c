//! After two ranks have been found to differ in a call: asking all members what they made of it.
//!
//! The group has failed already and has let go of its links. Only its outcomes are held back, for a
//! moment, so that every rank's error can set all the calls side by side.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind};

use super::Group;
use crate::notice::Notice;
use crate::poll::{self, Poll};
use crate::rank_set::RankSet;
use crate::roll::Standing;
use crate::{Memory, OperationId, Outcome, Shared, Signature};

/// How long outcomes may be held back. The error then shows only the two calls.
const LONGEST: Duration = Duration::from_secs(2);
/// How long ranks that had not made the call get before they are asked a second time.
const SECOND_CHANCE: Duration = Duration::from_millis(250);
/// How many different calls, and how many of the calls before, an error shows.
const MAX_VERSIONS: usize = 8;
const MAX_EARLIER: usize = 3;

pub(super) struct Inquest<M> {
    call: u64,
    /// When this rank is to ask, unless another has.
    pub(super) ask_at: Option<Instant>,
    pub(super) poll: Option<Poll<Standing>>,
    asked_before: bool,
    until: Instant,
    withheld: Vec<(OperationId, u64, M)>,
}

impl<M: Memory> Group<M> {
    /// Opens an inquest, if the fault that the group is about to fail with is a difference that other
    /// ranks may have a part in. Returns whether it did.
    pub(crate) fn open_inquest(&mut self, shared: &mut Shared<M>) -> bool {
        let seat = self.seat.as_ref().filter(|seat| seat.size() > 2 && !self.retired);
        let Some((call, seat)) = self.disputed.take().zip(seat) else { return false };
        let deadlines = self.waits().filter_map(|(_, timing)| timing.deadline());
        self.inquest = Some(Inquest {
            call,
            ask_at: Some(shared.now + poll::stagger(seat.rank, seat.size(), LONGEST / 4)),
            poll: None,
            asked_before: false,
            until: deadlines.fold(shared.now + LONGEST, Instant::min),
            withheld: Vec::new(),
        });
        shared.look_soon();
        true
    }

    /// The group's failure, once its wording is final.
    pub(crate) fn verdict(&self) -> Option<&Fault> {
        self.failure.as_ref().filter(|_| self.inquest.is_none())
    }

    /// Ends an operation of a group that has failed, or holds it back for the verdict.
    pub(super) fn turn_down(
        &mut self,
        op_id: OperationId,
        number: u64,
        memory: M,
        shared: &mut Shared<M>,
    ) {
        match &mut self.inquest {
            Some(inquest) => inquest.withheld.push((op_id, number, memory)),
            None => {
                let fault = self.failure.clone().expect("the group has failed");
                shared.outcomes.file(op_id, Outcome { number, result: Err(fault), memory });
            }
        }
    }

    /// Makes sure that an operation with this timeout is not held back beyond it.
    pub(super) fn hasten_inquest(&mut self, timeout: Option<Duration>, shared: &mut Shared<M>) {
        if let Some((inquest, timeout)) = self.inquest.as_mut().zip(timeout) {
            inquest.until = inquest.until.min(shared.now + timeout.min(LONGEST));
            shared.look_at(inquest.until);
        }
    }

    /// Ends the inquest, if there is one, with another rank's finding or else with what is known here.
    pub(crate) fn close_inquest(&mut self, theirs: Option<Fault>, shared: &mut Shared<M>) {
        let Some(Inquest { call, poll, withheld, .. }) = self.inquest.take() else { return };
        let theirs = theirs.filter(|fault| fault.kind == FaultKind::Mismatch);
        let finding = theirs.or_else(|| self.tabulate(call, poll?, shared));
        self.failure = finding.or(self.failure.take());
        if let Some(fault) = self.failure.clone() {
            self.announce_own_failure(&fault, shared);
        }
        for (op_id, number, memory) in withheld {
            self.turn_down(op_id, number, memory, shared);
        }
    }

    pub(crate) fn look_at_inquest(&mut self, shared: &mut Shared<M>) {
        let Some(call) = self.inquest.as_ref().map(|inquest| inquest.call) else { return };
        let own = self.standing(Some(call), Standing::default());
        let Some((inquest, seat)) = self.inquest.as_mut().zip(self.seat.as_ref()) else { return };
        if inquest.ask_at.take_if(|when| shared.is_due(*when)).is_some() {
            let ask = |topic, whom| Notice::Ask { topic, whom, group: self.id, call: Some(call) };
            inquest.asked_before = inquest.poll.is_some();
            inquest.poll = Some(Poll::open(seat.member_set.clone(), own, LONGEST / 3, shared, ask));
        }
        let mut over = shared.is_due(inquest.until);
        if let Some(poll) =
            inquest.poll.as_ref().filter(|poll| inquest.ask_at.is_none() && poll.is_over(shared))
        {
            over |= inquest.asked_before
                || poll.answers.iter().all(|(_, standing)| standing.has_made(call));
            inquest.ask_at = Some(shared.now + SECOND_CHANCE);
            shared.look_at(shared.now + SECOND_CHANCE);
        }
        if over {
            self.close_inquest(None, shared);
        }
    }

    /// `None` if the answers show no difference.
    fn tabulate(&self, call: u64, poll: Poll<Standing>, shared: &Shared<M>) -> Option<Fault> {
        let (mut versions, mut absent) = (BTreeMap::<_, RankSet>::new(), RankSet::default());
        for (rank, standing) in &poll.answers {
            match standing.call.filter(|_| standing.has_made(call)) {
                Some(signature) => versions.entry(signature.to_words()).or_default().insert(*rank),
                None if !standing.has_made(call) => absent.insert(*rank),
                None => {}
            }
        }
        let mut versions: Vec<_> = versions
            .into_iter()
            .map(|(words, ranks)| (ranks, Signature::from_words(words)))
            .collect();
        versions.sort_by_key(|(ranks, _)| (usize::MAX - ranks.len(), ranks.iter().next()));
        let odd = match &versions[..] {
            [] | [_] => return None,
            [(many, _), (one, _)] if many.len() > 1 && one.len() == 1 => one.iter().next(),
            _ => None,
        };
        let mut lines = Vec::new();
        let rest: RankSet =
            versions.iter().skip(MAX_VERSIONS).flat_map(|(ranks, _)| ranks.iter()).collect();
        for (ranks, what) in [
            (rest, "made yet other calls"),
            (absent, "had not made the call"),
            (poll.missing, "did not answer"),
        ] {
            lines.extend(
                (!ranks.is_empty())
                    .then(|| format!("{} {what}", shared.roster.names(ranks.iter()))),
            );
        }
        versions.truncate(MAX_VERSIONS);
        Some(Fault { rank: odd, ..self.mismatch(call, &versions, lines, shared) })
    }

    /// The fault of ranks that made these different `versions` of a call.
    pub(super) fn mismatch(
        &self,
        call: u64,
        versions: &[(RankSet, Signature)],
        others: Vec<String>,
        shared: &Shared<M>,
    ) -> Fault {
        let difference = versions[0].1.difference(&versions[1].1);
        let text = format!("the ranks differ in the {difference} of call #{}", call + 1);
        let names: Vec<_> =
            versions.iter().map(|(ranks, _)| shared.roster.names(ranks.iter())).collect();
        let width = names.iter().map(String::len).max().unwrap_or(0);
        let rows = names
            .iter()
            .zip(versions)
            .map(|(names, (_, call))| format!("{names:width$} called {call}"));
        let earlier: Vec<_> = self
            .recent(call, MAX_EARLIER)
            .map(|(number, call)| format!("#{number} {call}"))
            .collect();
        let earlier = (!earlier.is_empty())
            .then(|| format!("before it, rank {} made {}", shared.me, earlier.join("; ")));
        rows.chain(others)
            .chain(earlier)
            .fold(Fault::new(FaultKind::Mismatch, text), Fault::note)
            .note("all ranks of a group must make the same calls in the same order")
    }
}
