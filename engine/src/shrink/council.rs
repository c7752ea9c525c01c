//! One member's part in shrinking a group: its promises, its wait, and when it leads.

use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, text};

use super::leader::{Leader, Ruling};
use super::{Ballot, Chamber, Decision, Motion, Presence, Round};
use crate::notice::Notice;
use crate::rank_set::RankSet;
use crate::timing::Timing;
use crate::{OperationId, Outcome, Shared, poll};

/// How long a leader may be silent before another takes over.
const LEADER_SILENCE: Duration = Duration::from_secs(2);

pub(crate) struct Council<M> {
    /// The latest term that this rank has heard of. It accepts nothing from an earlier one.
    promised: Ballot,
    accepted: Option<(Ballot, Decision)>,
    pub(super) decided: Option<Decision>,
    /// When that term's leader was last heard.
    heard: Option<Instant>,
    /// Its last request for promises, and whom it was for.
    summons: Option<(Round, RankSet)>,
    call: Option<ShrinkCall<M>>,
    /// Whether a call has returned the decision. The new group can be made only once.
    spent: bool,
    /// Whether a leader has asked for this rank, and whether a call of this rank's has ended.
    leader_heard: bool,
    own_call_ended: bool,
}

/// This rank's call of `shrink`, while it lasts.
struct ShrinkCall<M> {
    op_id: OperationId,
    memory: M,
    completed: u64,
    timing: Timing,
    /// Since when there has been no leader.
    vacant: Option<Instant>,
    leader: Option<Leader>,
}

impl<M> Default for Council<M> {
    fn default() -> Self {
        Self {
            promised: (0, 0),
            accepted: None,
            decided: None,
            heard: None,
            summons: None,
            call: None,
            spent: false,
            leader_heard: false,
            own_call_ended: false,
        }
    }
}

impl<M> Council<M> {
    pub(super) fn attend(
        &mut self,
        op_id: OperationId,
        memory: M,
        completed: u64,
        timeout: Option<Duration>,
        chamber: &mut Chamber<'_, M>,
    ) {
        let shared = &mut *chamber.shared;
        if self.spent || self.call.is_some() {
            let text = "this rank has already called it on this group, which has one successor";
            let result = Err(Fault::new(FaultKind::Argument, text).blaming(shared.me));
            return shared.outcomes.file(op_id, Outcome { number: 0, result, memory });
        }
        let timing = Timing::new(shared.now, timeout);
        self.call =
            Some(ShrinkCall { op_id, memory, completed, timing, vacant: None, leader: None });
        self.tell_leader(chamber);
        self.look(chamber);
    }

    pub(crate) fn is_sitting(&self) -> bool {
        self.call.is_some()
    }

    /// Whether the group is being shrunk, and this rank's own part in that is not over.
    pub(crate) fn is_under_way(&self) -> bool {
        self.is_sitting() || (self.leader_heard && !self.own_call_ended)
    }

    /// Notes that a leader is gathering the members, and returns whether that is news.
    pub(super) fn hear_leader(&mut self) -> bool {
        !std::mem::replace(&mut self.leader_heard, true) && !self.own_call_ended
    }

    /// The clock of this rank's call, and whom the leader is waiting for.
    pub(crate) fn waiting(&self) -> Option<(Timing, Vec<u32>)> {
        let call = self.call.as_ref()?;
        let whom = call
            .leader
            .as_ref()
            .map(Leader::awaited)
            .or(self.summons.as_ref().map(|(_, whom)| whom));
        Some((call.timing, whom.into_iter().flat_map(RankSet::iter).collect()))
    }

    /// Ends this rank's call, if it has one.
    pub(crate) fn end(&mut self, result: Result<(), Fault>, shared: &mut Shared<M>) {
        if let Some(ShrinkCall { op_id, memory, .. }) = self.call.take() {
            (self.spent, self.own_call_ended) = (result.is_ok(), true);
            shared.outcomes.file(op_id, Outcome { number: 0, result, memory });
        }
    }

    /// Takes a member's motion. `excused` is whether this rank has an excuse for being away.
    pub(super) fn hear(
        &mut self,
        from: u32,
        motion: Motion,
        excused: bool,
        chamber: &mut Chamber<'_, M>,
    ) {
        let now = chamber.shared.now;
        match motion {
            Motion::Prepare { round, mut whom, excused: others_excused }
                if self.follows(round, chamber) =>
            {
                if whom.contains(chamber.shared.me) {
                    chamber.reply(
                        round,
                        Motion::Answer { round, presence: self.presence(excused, now) },
                    );
                }
                self.call
                    .iter_mut()
                    .filter(|_| others_excused)
                    .for_each(|call| call.timing.excuse(now));
                whom.retain(|rank| chamber.members.contains(rank));
                self.summons = Some((round, whom));
            }
            Motion::Propose { round, decision } if self.follows(round, chamber) => {
                (self.accepted, self.summons) = (Some((round.ballot, decision)), None);
                chamber.reply(round, Motion::Accepted { ballot: round.ballot });
            }
            Motion::Answer { round, presence } => {
                if let Some(leader) = self.leader(round.ballot) {
                    leader.answered(from, round.number, presence, chamber);
                }
            }
            Motion::Accepted { ballot } => {
                self.leader(ballot).into_iter().for_each(|leader| leader.accepted(from, chamber));
            }
            Motion::Outbid { ballot } if ballot > self.promised => self.yield_to(ballot, now),
            Motion::Decided(decision) if chamber.is_quorum(&decision.ranks) => {
                self.decide(decision, chamber)
            }
            Motion::TooFew { ballot, mut present } if ballot >= self.promised => {
                present.retain(|rank| chamber.members.contains(rank));
                if present.contains(chamber.shared.me) {
                    self.end(Err(too_few(&present, chamber)), chamber.shared);
                }
            }
            _ => {}
        }
    }

    /// Does what is due, and asks to be called again.
    pub(crate) fn look(&mut self, chamber: &mut Chamber<'_, M>) {
        if let Some(result) = self.ending(chamber) {
            self.end(result, chamber.shared);
            return self.tell_leader(chamber);
        }
        if !chamber.is_quorum(&chamber.remaining()) {
            return;
        }
        self.warn(chamber.shared);
        self.stand(chamber);
        let Some(ShrinkCall { leader: Some(leader), timing, .. }) = &mut self.call else { return };
        loop {
            match leader.look(timing, chamber) {
                None => return,
                Some(Ruling::Proposed(ballot, decision)) => {
                    self.accepted = Some((ballot, decision))
                }
                Some(Ruling::Decided(decision)) => return self.decide(decision, chamber),
                Some(Ruling::TooFew(present)) => {
                    return self.end(Err(too_few(&present, chamber)), chamber.shared);
                }
                Some(Ruling::Stuck) => {
                    self.yield_to(self.promised, chamber.shared.now);
                    return chamber.shared.look_soon();
                }
            }
        }
    }

    /// How the call ends, if that is clear.
    fn ending(&self, chamber: &mut Chamber<'_, M>) -> Option<Result<(), Fault>> {
        let ((timing, whom), shared) = (self.waiting()?, &mut *chamber.shared);
        let me = shared.roster.name(shared.me);
        let excluded = |text| Fault::new(FaultKind::Excluded, text).blaming(shared.me);
        if let Some(death) = shared.links.death(shared.me) {
            return Some(Err(excluded(format!("{me} has been given up for dead")).note(death)));
        }
        if let Some(Decision { ranks, .. }) = &self.decided {
            let fault = excluded(format!("{} went on without {me}", text::ranks(ranks.iter())))
                .note("it had not called `shrink` in time, or could not be reached");
            return Some(if ranks.contains(shared.me) { Ok(()) } else { Err(fault) });
        }
        if timing.deadline().is_some_and(|deadline| shared.is_due(deadline)) {
            let limit = text::duration(timing.timeout.unwrap_or_default());
            let text = format!(
                "timed out after {limit}, waiting for {}",
                shared.roster.names(whom.clone())
            );
            return Some(Err(Fault {
                rank: whom.first().copied(),
                ..Fault::new(FaultKind::Timeout, text)
            }));
        }
        // Ranks may have left because they have the decision. Their goodbyes come over the links, and
        // can overtake it.
        let remaining = chamber.remaining();
        let hopeless = !chamber.is_quorum(&remaining)
            && self.heard.is_none_or(|heard| chamber.shared.is_due(heard + LEADER_SILENCE));
        hopeless.then(|| Err(too_few(&remaining, chamber)))
    }

    fn warn(&mut self, shared: &mut Shared<M>) {
        let Some((timing, whom)) =
            self.waiting().filter(|(timing, _)| shared.is_due(timing.warning()))
        else {
            return;
        };
        let waited = text::duration(shared.now - timing.started);
        shared.warn(format!("shrink has waited {waited} for {}", shared.roster.names(whom)));
        self.call.iter_mut().for_each(|call| call.timing.warned(shared.now));
    }

    /// Takes the lead, if nobody has it and the ranks below this one have had their chance.
    fn stand(&mut self, chamber: &mut Chamber<'_, M>) {
        let presence = self.presence(false, chamber.shared.now);
        let Some(call) = self.call.as_mut().filter(|call| call.leader.is_none()) else { return };
        let (shared, (term, incumbent)) = (&mut *chamber.shared, self.promised);
        let in_office = incumbent != shared.me && !shared.links.has_ended(incumbent);
        if self.heard.is_some_and(|heard| in_office && !shared.is_due(heard + LEADER_SILENCE)) {
            return;
        }
        let before = chamber.members.iter().take_while(|&rank| rank < shared.me);
        let place = before.filter(|&rank| !shared.links.has_ended(rank)).count() as u32;
        let turn = poll::stagger(place, chamber.members.len() as u32, LEADER_SILENCE);
        if shared.is_due(*call.vacant.get_or_insert(shared.now) + turn) {
            self.promised = (term.saturating_add(1), shared.me);
            call.leader = Some(Leader::new(self.promised, presence, chamber));
        }
    }

    /// Whether this rank goes along with a leader's round. If not, the leader is told why.
    fn follows(&mut self, round: Round, chamber: &mut Chamber<'_, M>) -> bool {
        if let Some(decision) = &self.decided {
            chamber.reply(round, Motion::Decided(decision.clone()));
        } else if round.ballot < self.promised {
            chamber.reply(round, Motion::Outbid { ballot: self.promised });
        } else {
            self.yield_to(round.ballot, chamber.shared.now);
            chamber.shared.look_at(chamber.shared.now + LEADER_SILENCE);
            return true;
        }
        false
    }

    /// Tells the leader, if one is gathering promises, that this rank has come or gone.
    fn tell_leader(&self, chamber: &mut Chamber<'_, M>) {
        let summons = self.summons.as_ref().filter(|_| self.decided.is_none());
        if let Some(&(round, _)) = summons.filter(|(round, _)| round.ballot == self.promised) {
            let presence = self.presence(false, chamber.shared.now);
            chamber.reply(round, Motion::Answer { round, presence });
        }
    }

    fn yield_to(&mut self, ballot: Ballot, now: Instant) {
        (self.promised, self.heard) = (ballot, Some(now));
        self.call.iter_mut().for_each(|call| (call.vacant, call.leader) = (None, None));
    }

    fn decide(&mut self, mut decision: Decision, chamber: &mut Chamber<'_, M>) {
        if self.decided.is_none() {
            decision.ranks.retain(|rank| chamber.members.contains(rank));
            decision.lags.resize(decision.ranks.len(), 0);
            let notice =
                Notice::Shrink { group: chamber.id, motion: Motion::Decided(decision.clone()) };
            chamber.shared.links.spread(&("decided", chamber.id), &notice);
            self.decided = Some(decision);
        }
        self.look(chamber);
    }

    fn leader(&mut self, ballot: Ballot) -> Option<&mut Leader> {
        self.call.as_mut().filter(|_| ballot == self.promised)?.leader.as_mut()
    }

    fn presence(&self, excused: bool, now: Instant) -> Presence {
        match &self.call {
            Some(call) => Presence::Promise {
                completed: call.completed,
                accepted: self.accepted.clone(),
                waited: now - call.timing.since,
                timeout: call.timing.timeout,
            },
            None => Presence::Away { excused },
        }
    }
}

fn too_few<M>(present: &RankSet, chamber: &Chamber<'_, M>) -> Fault {
    let (size, lowest) = (chamber.members.len(), chamber.members.iter().next().unwrap_or(0));
    let missing = chamber.members.iter().filter(|&rank| !present.contains(rank));
    let text =
        format!("{} of the group's {size} ranks are left here, too few to go on", present.len());
    Fault::new(FaultKind::Excluded, text)
        .note(format_args!("missing: {}", chamber.shared.roster.names(missing)))
        .note(format_args!("it takes more than half, or exactly half with rank {lowest}, so that only one side of a partition goes on"))
}
