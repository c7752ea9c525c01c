//! An operation that takes long: who is really late, the warnings, and its deadline.
//!
//! The ranks that it waits for may be waiting too, so a rank is called late only on its own word. One
//! waiting rank asks all members and spreads the roll; the others, whose turn comes a little later,
//! find that it has been done.

use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, text};

use super::Group;
use super::waiting::Wait;
use crate::notice::Notice;
use crate::poll::{self, Poll};
use crate::rank_set::RankSet;
use crate::roll::{Roll, Standing};
use crate::timing::Timing;
use crate::work::Excuse;
use crate::{Memory, Shared};

/// A roll that was called up to this long before a warning is due serves for it.
const RECENT: Duration = Duration::from_secs(2);
/// After this long without a byte, ranks that do not answer are worth a warning. Until then a slow
/// network explains them.
const STILL: Duration = Duration::from_secs(5);
/// The least time between two warnings of one group.
const QUIET: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Vigil {
    pub(super) poll: Option<Poll<Standing>>,
    /// The last roll, and when it came.
    roll: Option<(Instant, Roll)>,
    /// When another rank last began one.
    pub(super) asked: Option<Instant>,
    /// No warning is given before this.
    quiet_until: Option<Instant>,
}

impl<M: Memory> Group<M> {
    /// Looks for a reason to fail or to warn, makes the inquiries that are due, and asks to be called
    /// again. `excuse` is this rank's own.
    pub(crate) fn look(
        &mut self,
        excuse: Option<&Excuse>,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        if shared.troubled {
            self.check_peers(shared)?;
        }
        self.inquire(shared);
        if let Some(poll) = self.vigil.poll.take_if(|poll| poll.is_over(shared)) {
            let (roll, topic) = (Roll::of(poll), shared.fresh_topic());
            shared.links.spread_on(topic, &Notice::Roll { group: self.id, roll: roll.clone() });
            self.hear_roll(roll, shared);
        }
        let last_roll = self.vigil.roll.as_ref().map(|(when, _)| *when);
        // When the next roll is wanted, and how long it may take.
        let mut wanted: Option<(Instant, Duration)> = None;
        let mut want = |wish| wanted = Some(wanted.map_or(wish, |other| wish.min(other)));
        if let Some(from) = self.has_dead_member().then(|| self.stalled_from(shared)).flatten() {
            let next = last_roll.filter(|&last| last >= from).map_or(from, |last| last + RECENT);
            want((next, poll::PATIENCE));
        }
        let mut warning: Option<Instant> = None;
        for (wait, timing) in self.waits() {
            if timing.deadline().is_some_and(|deadline| shared.is_due(deadline)) {
                return Err(self.timed_out(wait, timing, shared));
            }
            if let Some((start, length)) = timing.last_stretch() {
                let next = last_roll.map_or(start, |last| start.max(last + length / 3));
                want((next, poll::PATIENCE.min(length / 3)));
            }
            // No rank in particular is late for a receive from any.
            if !matches!(wait, Wait::Message { peer: None, .. }) {
                warning = Some(warning.map_or(timing.warning(), |due| due.min(timing.warning())));
            }
        }
        // One warning serves for all the operations that fall due at about its time.
        let warning = warning.map(|due| self.vigil.quiet_until.map_or(due, |until| due.max(until)));
        let warning = warning.filter(|&due| shared.is_due(due));
        let overdue = warning.zip(last_roll).is_some_and(|(due, last)| last + RECENT >= due);
        warning.into_iter().filter(|_| !overdue).for_each(|due| want((due, poll::PATIENCE)));
        if overdue {
            self.warn(shared);
        }
        if let Some((when, patience)) = wanted {
            self.call_roll(when, patience, excuse, shared);
        }
        Ok(())
    }

    /// Takes a roll, and moves the deadlines of those who wait for a rank with an excuse.
    pub(crate) fn hear_roll(&mut self, roll: Roll, shared: &mut Shared<M>) {
        let (me, now) = (shared.me, shared.now);
        self.each_wait(|wait, timing| {
            // The deadline runs from the end of a rank's work, also when that rank has come since.
            let come = roll.rows.iter().filter(|(ranks, standing)| {
                standing.excuse.is_none() && !matches!(wait, Wait::Message { peer: Some(peer), .. } if !ranks.contains(peer))
            });
            let rows = late(&roll, wait, me).map(|(_, row)| row).chain(come.map(|(_, row)| row));
            let rested = rows.filter_map(|standing| standing.rested).min();
            rested
                .and_then(|rested| now.checked_sub(rested))
                .into_iter()
                .for_each(|until| timing.excuse(until));
        });
        self.check_for_deadlock(&roll, shared);
        (self.vigil.roll, self.vigil.asked) = (Some((now, roll)), None);
        shared.look_soon();
    }

    /// The excuse that this rank has in other groups, for waiting on a busy rank in this one.
    pub(crate) fn excuse(&self, me: u32) -> Option<Excuse> {
        let (when, roll) = self.vigil.roll.as_ref()?;
        let waits = self.waits().filter(|(wait, timing)| {
            timing.started <= *when && !matches!(wait, Wait::Message { peer: None, .. })
        });
        let excuses = waits
            .flat_map(|(wait, _)| late(roll, wait, me))
            .filter_map(|(_, row)| row.excuse.as_ref());
        excuses.min()?.passed_on()
    }

    fn call_roll(
        &mut self,
        when: Instant,
        patience: Duration,
        excuse: Option<&Excuse>,
        shared: &mut Shared<M>,
    ) {
        let Some(seat) = self.seat.as_ref().filter(|_| self.vigil.poll.is_none()) else { return };
        let when = self.vigil.asked.map_or(when, |asked| when.max(asked + 2 * patience));
        if shared.is_due(when + poll::stagger(seat.rank, seat.size(), patience)) {
            let own = self.standing(None, shared.standing(excuse, self.is_in_call()));
            let own = Standing { stalled: self.is_stalled(shared), ..own };
            let ask = |topic, whom| Notice::Ask { topic, whom, group: self.id, call: None };
            self.vigil.poll = Some(Poll::open(seat.member_set.clone(), own, patience, shared, ask));
            shared.look_soon();
        }
    }

    /// Warns of the first wait that is due for it and has somebody to name.
    fn warn(&mut self, shared: &mut Shared<M>) {
        let (me, now) = (shared.me, shared.now);
        let still = shared.links.last_heard().is_none_or(|last| last + STILL <= now);
        let warning = self.vigil.roll.as_ref().and_then(|(_, roll)| {
            self.waits().filter(|(_, timing)| timing.warning() <= now).find_map(|(wait, timing)| {
                let (mut whom, notes) = explain(roll, wait, shared);
                whom.retain(|rank| still || !roll.unanswered.contains(rank));
                let (names, waited) = (shared.roster.names(whom.iter()), now - timing.started);
                let text = format!("{wait} has waited {} for {names}", text::duration(waited));
                (!whom.is_empty()).then(|| [vec![text], notes].concat())
            })
        });
        if let Some(lines) = warning {
            let status =
                format!("`ringway status {}` shows where every rank is", shared.roster.address(me));
            shared.warn(format!("{}\n  {status}", lines.join("\n  ")));
        }
        self.each_wait(|_, timing| timing.warned(now));
        self.vigil.quiet_until = Some(now + QUIET);
        shared.look_at(now + QUIET);
    }

    fn timed_out(&self, wait: Wait, timing: Timing, shared: &Shared<M>) -> Fault {
        let roll = self
            .vigil
            .roll
            .as_ref()
            .filter(|(when, _)| *when >= timing.started)
            .map(|(_, roll)| roll);
        let notes = roll.map(|roll| explain(roll, wait, shared).1).unwrap_or_default();
        let (me, roster) = (shared.me, &shared.roster);
        let held_up = match wait {
            Wait::Call(..) => self.held_up().is_some(),
            Wait::Message { .. } => self.post.transfers.iter().any(|(_, one)| one.is_held_up()),
        };
        let (cause, rank) = match wait {
            _ if held_up => (format!("{} was waiting for its GPU", roster.name(me)), Some(me)),
            Wait::Message { peer, tag, receiving, .. } => {
                let whom = peer.map_or("any rank".into(), |peer| roster.name(peer));
                let verb = if receiving { "send" } else { "receive" };
                (
                    format!("rank {me} was waiting for {whom} to {verb} a message with tag {tag}"),
                    peer,
                )
            }
            Wait::Call(..) => {
                let rows = || roll.into_iter().flat_map(|roll| late(roll, wait, me));
                let absent = rows().all(|(_, standing)| standing.held_up.is_none());
                let verb = if absent { "made" } else { "done its part in" };
                let late: RankSet =
                    rows().flat_map(|(ranks, _)| Vec::from_iter(ranks.iter())).collect();
                match late.iter().next() {
                    None => (
                        format!("rank {me} was waiting for {}", roster.names(self.awaited(wait))),
                        roll.and_then(|roll| roll.unanswered.iter().find(|&rank| rank != me)),
                    ),
                    first => {
                        (format!("{} had not {verb} the call", roster.names(late.iter())), first)
                    }
                }
            }
        };
        let limit = text::duration(timing.timeout.unwrap_or_default());
        let fault = Fault {
            rank,
            ..Fault::new(FaultKind::Timeout, format!("timed out after {limit}: {cause}"))
        };
        notes.into_iter().fold(fault, Fault::note).note(
            "no rank that it needs is known to be dead; if one is only slow, have it call `busy`, or raise RINGWAY_TIMEOUT or the call's own limit",
        )
    }
}

/// The rows of the ranks that keep `wait` waiting.
fn late(roll: &Roll, wait: Wait, me: u32) -> impl Iterator<Item = (RankSet, &Standing)> {
    roll.rows.iter().filter_map(move |(ranks, standing)| {
        let ranks = match wait {
            Wait::Call(call, _) => standing.is_late_for(call).then(|| ranks.clone()),
            Wait::Message { moving: true, .. } => None,
            Wait::Message { peer: Some(peer), .. } => {
                ranks.contains(peer).then(|| RankSet::from_iter([peer]))
            }
            Wait::Message { peer: None, .. } => Some(ranks.clone()),
        };
        let mut ranks = ranks?;
        ranks.remove(me);
        (!ranks.is_empty()).then_some((ranks, standing))
    })
}

/// The ranks that are late for `wait` or did not answer, and a line on each lot of them.
fn explain<M>(roll: &Roll, wait: Wait, shared: &Shared<M>) -> (RankSet, Vec<String>) {
    let mut whom = roll.unanswered.clone();
    whom.retain(|rank| match wait {
        Wait::Message { peer, .. } => peer == Some(rank),
        Wait::Call(..) => rank != shared.me,
    });
    let silence = (!whom.is_empty()).then(|| {
        format!("{}: no answer, so stopped, cut off or gone", shared.roster.names(whom.iter()))
    });
    let mut notes = Vec::new();
    if !matches!(wait, Wait::Message { peer: None, .. }) {
        for (ranks, standing) in late(roll, wait, shared.me) {
            notes.push(standing.describe(&ranks, &shared.roster));
            ranks.iter().for_each(|rank| whom.insert(rank));
        }
    }
    notes.extend(silence);
    (whom, notes)
}
