//! One term of leading a shrink: finding out who is there, and having that accepted.

use std::time::{Duration, Instant};

use ringway_control::plane::Request;
use rustc_hash::FxHashMap;

use super::{Ballot, Chamber, Decision, Motion, Presence, Round};
use crate::rank_set::RankSet;
use crate::timing::Timing;

/// How often a leader repeats itself. That makes up for lost answers, and shows that it lives.
const REPEAT: Duration = Duration::from_millis(500);
/// The fewest rounds that a rank must miss to be left out.
const MIN_MISSED: u32 = 4;
/// About how many silent ranks are asked after in one round, in case they have left.
const MAX_INQUIRIES: usize = 64;
/// How long before the first of the callers' deadlines a leader stops waiting, at most.
const CLOSING_TIME: Duration = Duration::from_secs(5);

pub(super) struct Leader {
    round: Round,
    next_round: Instant,
    phase: Phase,
    /// The round with which the phase began.
    began: u32,
    awaited: RankSet,
    /// The last round that each awaited rank answered, if not with a promise.
    answered: FxHashMap<u32, u32>,
    /// Whether one of those answers, since the last round, had an excuse.
    excused: bool,
    /// The ranks that have promised, how many calls each has completed, and the clock of its call.
    promises: FxHashMap<u32, (u64, Timing)>,
    /// The latest decision that any of them has accepted. It may have been acted on, so it stands.
    prior: Option<(Ballot, Decision)>,
    /// The ranks that are no longer waited for.
    left_out: RankSet,
}

enum Phase {
    Gathering,
    /// Some promises are old by now, and their ranks may have died.
    Confirming,
    /// With the ranks that have accepted.
    Proposing(Decision, RankSet),
}

pub(super) enum Ruling {
    /// The leader has proposed this, and must accept it too.
    Proposed(Ballot, Decision),
    Decided(Decision),
    TooFew(RankSet),
    /// The proposal is getting no quorum, and a new term should begin.
    Stuck,
}

impl Leader {
    pub(super) fn new<M>(ballot: Ballot, own: Presence, chamber: &mut Chamber<'_, M>) -> Self {
        let mut leader = Self {
            round: Round { ballot, number: 0 },
            next_round: chamber.shared.now,
            phase: Phase::Gathering,
            began: 0,
            awaited: chamber.members.clone(),
            answered: FxHashMap::default(),
            excused: false,
            promises: FxHashMap::default(),
            prior: None,
            left_out: RankSet::default(),
        };
        leader.answered(chamber.shared.me, 0, own, chamber);
        leader
    }

    pub(super) fn awaited(&self) -> &RankSet {
        &self.awaited
    }

    pub(super) fn answered<M>(
        &mut self,
        from: u32,
        round: u32,
        presence: Presence,
        chamber: &mut Chamber<'_, M>,
    ) {
        if round < self.began || matches!(self.phase, Phase::Proposing(..)) {
            return;
        }
        self.left_out.remove(from);
        match presence {
            Presence::Promise { completed, accepted, waited, timeout } => {
                let now = chamber.shared.now;
                let timing = Timing::new(now.checked_sub(waited).unwrap_or(now), timeout);
                self.promises.insert(from, (completed, timing));
                self.awaited.remove(from);
                if accepted.as_ref().map(|(ballot, _)| ballot)
                    > self.prior.as_ref().map(|(ballot, _)| ballot)
                {
                    self.prior = accepted;
                }
            }
            Presence::Away { excused } => {
                self.promises.remove(&from);
                self.awaited.insert(from);
                self.answered.insert(from, self.round.number);
                self.excused |= excused;
            }
            Presence::Closed => {
                self.awaited.remove(from);
                self.left_out.insert(from);
            }
        }
        if self.awaited.is_empty() {
            chamber.shared.look_soon();
        }
    }

    pub(super) fn accepted<M>(&mut self, from: u32, chamber: &mut Chamber<'_, M>) {
        if let Phase::Proposing(_, accepted) = &mut self.phase {
            accepted.insert(from);
            self.awaited.remove(from);
            if 2 * accepted.len() >= chamber.members.len() {
                chamber.shared.look_soon();
            }
        }
    }

    /// Does what is due, and asks to be called again. `timing` is that of the leader's own call.
    pub(super) fn look<M>(
        &mut self,
        timing: &mut Timing,
        chamber: &mut Chamber<'_, M>,
    ) -> Option<Ruling> {
        // Silence is counted in rounds, so that time for which this rank was paused does not count.
        let limit = chamber
            .shared
            .dead_after
            .map_or(u32::MAX, |limit| (limit.div_duration_f64(REPEAT) as u32).max(MIN_MISSED));
        if let Phase::Proposing(decision, accepted) = &self.phase {
            if chamber.is_quorum(accepted) {
                return Some(Ruling::Decided(decision.clone()));
            }
            if self.round.number - self.began > limit {
                return Some(Ruling::Stuck);
            }
        } else {
            for rank in Vec::from_iter(self.awaited.iter()) {
                if chamber.shared.links.has_ended(rank) || self.missed(rank) > limit {
                    self.awaited.remove(rank);
                    self.left_out.insert(rank);
                }
            }
            if self.excused {
                let theirs = self.promises.values_mut().map(|(_, timing)| timing);
                theirs.chain([&mut *timing]).for_each(|timing| timing.excuse(chamber.shared.now));
            }
            let ruling = self.conclude(chamber);
            if ruling.is_some() {
                return ruling;
            }
        }
        if self.next_round <= chamber.shared.now {
            self.repeat(chamber);
        }
        chamber.shared.look_at(self.next_round);
        None
    }

    /// Moves on to the next phase, if nobody is worth waiting for any longer.
    fn conclude<M>(&mut self, chamber: &mut Chamber<'_, M>) -> Option<Ruling> {
        let closing_times = self.promises.values().filter_map(|(_, timing)| {
            Some(timing.deadline()? - CLOSING_TIME.min(timing.timeout? / 4))
        });
        let closing = closing_times.min().is_some_and(|when| chamber.shared.is_due(when));
        if !self.awaited.is_empty() && !closing {
            return None;
        }
        let is_there =
            |rank: u32| !chamber.shared.links.has_ended(rank) && !self.left_out.contains(rank);
        let survivors = self.promises.iter().map(|(&rank, &(completed, _))| (rank, completed));
        let fresh = Decision::new(survivors.filter(|&(rank, _)| is_there(rank)).collect());
        if !chamber.is_quorum(&fresh.ranks) {
            if !self.awaited.is_empty() {
                return None;
            }
            self.round.number += 1;
            let motion = Motion::TooFew { ballot: self.round.ballot, present: fresh.ranks.clone() };
            chamber.flood(self.round, motion);
            return Some(Ruling::TooFew(fresh.ranks));
        }
        let me = chamber.shared.me;
        (self.began, self.next_round) = (self.round.number + 1, chamber.shared.now);
        self.awaited = fresh.ranks.iter().filter(|&rank| rank != me).collect();
        if matches!(self.phase, Phase::Gathering) && !closing && !self.awaited.is_empty() {
            self.phase = Phase::Confirming;
            return None;
        }
        let decision = self.prior.take().map_or(fresh, |(_, decision)| decision);
        self.phase = Phase::Proposing(decision.clone(), RankSet::from_iter([me]));
        self.repeat(chamber);
        Some(Ruling::Proposed(self.round.ballot, decision))
    }

    /// For how many rounds `rank` has not answered, the present one included.
    fn missed(&self, rank: u32) -> u32 {
        let last = self.answered.get(&rank).map_or(self.began, |&last| last.max(self.began));
        self.round.number.saturating_sub(last)
    }

    fn repeat<M>(&mut self, chamber: &mut Chamber<'_, M>) {
        self.round.number += 1;
        let missing =
            self.awaited.iter().filter(|&rank| self.missed(rank) % 8 == 2).take(MAX_INQUIRIES);
        chamber.shared.links.requests.extend(missing.map(Request::Inquire));
        self.next_round = chamber.shared.now + REPEAT;
        let (round, excused) = (self.round, std::mem::take(&mut self.excused));
        let motion = match &self.phase {
            Phase::Proposing(decision, _) => Motion::Propose { round, decision: decision.clone() },
            _ => Motion::Prepare { round, whom: self.awaited.clone(), excused },
        };
        chamber.flood(round, motion);
    }
}
