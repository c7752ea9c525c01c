//! The proposer of one ballot: it finds out which members are there, and has that set accepted.

use std::time::{Duration, Instant};

use ringway_control::plane::Request;
use rustc_hash::FxHashMap;

use super::instance::Instance;
use super::message::{Ballot, Decision, PaxosMessage, Response, Round};
use crate::supervise::timers::{Mode, Timer};
use ringway_base::RankSet;

/// How often a proposer repeats itself. That makes up for lost answers, and shows that it lives.
const REPEAT: Duration = Duration::from_millis(500);
/// The fewest rounds that a rank must miss to be left out.
const MIN_MISSED: u32 = 4;
/// About how many silent ranks are asked after in one round, in case they have left.
const MAX_INQUIRIES: usize = 64;
/// How long before the first of the callers' deadlines a proposer stops waiting, at most.
const MARGIN: Duration = Duration::from_secs(5);

/// How long too few members wait for their hosts to say that the others have exited.
const EXITS_WITHIN: Duration = Duration::from_secs(1);

pub struct Proposer {
    round: Round,
    next_round: Instant,
    phase: Phase,
    /// The round with which the phase began.
    began: u32,
    awaited: RankSet,
    /// The last round that each awaited rank answered, if not with a promise.
    answered: FxHashMap<u32, u32>,
    /// Whether one of those answers, since the last round, was from a busy rank.
    busy: bool,
    /// The ranks that have promised, how many calls each has completed, and the timer of its call.
    promises: FxHashMap<u32, (u64, Timer)>,
    /// The latest decision that any of them has accepted. It may have been acted on, so it stands.
    prior: Option<(Ballot, Decision)>,
    /// The ranks that are no longer waited for.
    excluded: RankSet,
    /// The ranks that vote for a larger group, and those that ever have.
    formed: RankSet,
    ever_formed: RankSet,
    /// Since when the ranks that have promised have been too few.
    too_few_since: Option<Instant>,
}

enum Phase {
    Gathering,
    /// Some promises are old by now, and their ranks may have died.
    Confirming,
    /// With the ranks that have accepted.
    Proposing(Decision, RankSet),
}

pub enum Progress {
    /// The proposer has proposed this, and must accept it too.
    Proposed(Ballot, Decision),
    Decided(Decision),
    TooFew(RankSet),
    /// The proposal is getting no quorum, and a new ballot should begin.
    Stuck,
}

impl Proposer {
    pub fn new(ballot: Ballot, own: Response, instance: &mut Instance) -> Self {
        let mut proposer = Self {
            round: Round { ballot, number: 0 },
            next_round: instance.cx.now,
            phase: Phase::Gathering,
            began: 0,
            awaited: instance.members.clone(),
            answered: FxHashMap::default(),
            busy: false,
            promises: FxHashMap::default(),
            prior: None,
            excluded: RankSet::default(),
            formed: RankSet::default(),
            ever_formed: RankSet::default(),
            too_few_since: None,
        };
        proposer.answered(instance.cx.me, 0, own, instance);
        proposer
    }

    pub fn awaited(&self) -> &RankSet {
        &self.awaited
    }

    pub fn answered(&mut self, from: u32, round: u32, response: Response, instance: &mut Instance) {
        if round < self.began || matches!(self.phase, Phase::Proposing(..)) {
            return;
        }
        self.excluded.remove(from);
        match response {
            Response::Promise { completed, has_formed, had_formed, accepted, waited, timeout } => {
                if has_formed {
                    self.formed.insert(from);
                } else {
                    self.formed.remove(from);
                }
                if had_formed {
                    self.ever_formed.insert(from);
                }
                let now = instance.cx.now;
                let timer =
                    Timer::new(now.checked_sub(waited).unwrap_or(now), timeout, Mode::Running);
                self.promises.insert(from, (completed, timer));
                self.awaited.remove(from);
                if accepted.as_ref().map(|(ballot, _)| ballot)
                    > self.prior.as_ref().map(|(ballot, _)| ballot)
                {
                    self.prior = accepted;
                }
            }
            Response::Away { busy } => {
                self.promises.remove(&from);
                self.awaited.insert(from);
                self.answered.insert(from, self.round.number);
                self.busy |= busy;
            }
            Response::Closed => {
                self.awaited.remove(from);
                self.excluded.insert(from);
            }
        }
        if self.awaited.is_empty() {
            instance.cx.tick_soon();
        }
    }

    pub fn accepted(&mut self, from: u32, instance: &mut Instance) {
        if let Phase::Proposing(_, accepted) = &mut self.phase {
            accepted.insert(from);
            self.awaited.remove(from);
            if self.awaited.is_empty() || 2 * accepted.len() >= instance.members.len() {
                instance.cx.tick_soon();
            }
        }
    }

    /// Does what is due, and asks to be called again. `timer` is that of the proposer's own call.
    pub fn tick(&mut self, timer: &mut Timer, instance: &mut Instance) -> Option<Progress> {
        // Silence is counted in rounds, so that time for which this rank was paused does not count.
        let limit = instance
            .cx
            .dead_after
            .map_or(u32::MAX, |limit| (limit.div_duration_f64(REPEAT) as u32).max(MIN_MISSED));
        if let Phase::Proposing(decision, accepted) = &self.phase {
            let is_unanimous = decision.ranks.without(accepted).is_empty();
            if if decision.rests_on_exits { is_unanimous } else { instance.is_quorum(accepted) } {
                return Some(Progress::Decided(decision.clone()));
            }
            // If too few are left to accept the proposal, a new ballot may find that the others have exited.
            let mut possible = instance.remaining();
            possible.add_all(accepted);
            let is_futile = match decision.rests_on_exits {
                true => !decision.ranks.without(&possible).is_empty(),
                false => !instance.is_quorum(&possible),
            };
            if is_futile || self.round.number - self.began > limit {
                return Some(Progress::Stuck);
            }
        } else {
            for rank in Vec::from_iter(self.awaited.iter()) {
                if instance.has_ended(rank) || self.missed(rank) > limit {
                    self.awaited.remove(rank);
                    self.excluded.insert(rank);
                }
            }
            if self.busy {
                let theirs = self.promises.values_mut().map(|(_, timer)| timer);
                theirs.chain([&mut *timer]).for_each(|timer| timer.extend(instance.cx.now));
            }
            let progress = self.conclude(instance);
            if progress.is_some() {
                return progress;
            }
        }
        if self.next_round <= instance.cx.now {
            self.repeat(instance);
        }
        instance.cx.tick_at(self.next_round);
        None
    }

    /// Moves on to the next phase, if nobody is worth waiting for any longer.
    fn conclude(&mut self, instance: &mut Instance) -> Option<Progress> {
        let cutoffs = self
            .promises
            .values()
            .filter_map(|(_, timer)| Some(timer.deadline()? - MARGIN.min(timer.timeout()? / 4)));
        let is_cut_off = cutoffs.min().is_some_and(|when| instance.cx.is_due(when));
        if !self.awaited.is_empty() && !is_cut_off {
            return None;
        }
        let is_there = |rank: u32| !instance.has_ended(rank) && !self.excluded.contains(rank);
        let survivors = self.promises.iter().map(|(&rank, &(completed, _))| (rank, completed));
        let mut fresh = Decision::new(survivors.filter(|&(rank, _)| is_there(rank)).collect());
        fresh.rests_on_exits = !instance.is_quorum(&fresh.ranks);
        if fresh.rests_on_exits && !instance.have_others_exited(&fresh.ranks) {
            if !self.awaited.is_empty() {
                return None;
            }
            if self.too_few_since.is_none() {
                self.next_round = instance.cx.now;
            }
            let since = *self.too_few_since.get_or_insert(instance.cx.now);
            if instance.can_see_others_exit(&fresh.ranks)
                && !instance.cx.is_due(since + EXITS_WITHIN)
            {
                return None;
            }
            self.round.number += 1;
            let message =
                PaxosMessage::TooFew { ballot: self.round.ballot, present: fresh.ranks.clone() };
            instance.flood(self.round, message);
            return Some(Progress::TooFew(fresh.ranks));
        }
        let me = instance.cx.me;
        (self.began, self.next_round) = (self.round.number + 1, instance.cx.now);
        self.awaited = fresh.ranks.iter().filter(|&rank| rank != me).collect();
        if matches!(self.phase, Phase::Gathering) && !is_cut_off && !self.awaited.is_empty() {
            self.phase = Phase::Confirming;
            return None;
        }
        // A majority chooses the larger group only if every member has formed it. So if that group has been chosen by
        // members that have exited since, and lives on in its newcomers, those that are left choose it again.
        fresh.grows = match fresh.rests_on_exits {
            true => fresh.ranks.without(&self.ever_formed).is_empty(),
            false => instance.members.without(&fresh.ranks.within(&self.formed)).is_empty(),
        };
        // Any other earlier decision has no living user: one that had it would not accept this proposal.
        let prior = self.prior.take().filter(|_| !fresh.rests_on_exits);
        let decision = prior.map_or(fresh, |(_, decision)| decision);
        self.phase = Phase::Proposing(decision.clone(), RankSet::from_iter([me]));
        self.repeat(instance);
        Some(Progress::Proposed(self.round.ballot, decision))
    }

    /// For how many rounds `rank` has not answered, the present one included.
    fn missed(&self, rank: u32) -> u32 {
        let last = self.answered.get(&rank).map_or(self.began, |&last| last.max(self.began));
        self.round.number.saturating_sub(last)
    }

    fn repeat(&mut self, instance: &mut Instance) {
        self.round.number += 1;
        let missing =
            self.awaited.iter().filter(|&rank| self.missed(rank) % 8 == 2).take(MAX_INQUIRIES);
        missing.for_each(|rank| instance.cx.request(Request::Inquire(rank)));
        self.next_round = instance.cx.now + REPEAT;
        let (round, busy) = (self.round, std::mem::take(&mut self.busy));
        let message = match &self.phase {
            Phase::Proposing(decision, _) => {
                PaxosMessage::Propose { round, decision: decision.clone() }
            }
            _ => {
                let is_slow = self.awaited.iter().any(|rank| self.missed(rank) > 1);
                let needs_exits = is_slow
                    || self.too_few_since.is_some()
                    || !instance.is_quorum(&instance.remaining());
                if needs_exits {
                    instance.cx.request(Request::FindExits);
                }
                PaxosMessage::Prepare { round, whom: self.awaited.clone(), busy, needs_exits }
            }
        };
        instance.flood(round, message);
    }
}
