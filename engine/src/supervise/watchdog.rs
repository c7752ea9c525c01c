//! The stall watchdog of one group: it finds out who is late, warns, and enforces deadlines.
//!
//! The ranks that an operation waits for may be waiting too, so a rank is called late only on its own word.
//! One waiting rank asks all members for their progress, and floods the report. The other waiting ranks
//! would ask a little later, and find that it has been done.

use std::time::{Duration, Instant};

use ringway_base::{Fault, text};

use super::busy::BusyReason;
use super::context::{Context, INQUIRY_AFTER};
use super::lateness::{self, is_from_any, late};
use super::notice::Notice;
use super::poll::{self, Poll};
use super::progress::{ProgressReport, RankProgress};
use super::timers::Timer;
use crate::exec::{GroupView, MessageWait, Wait};
use crate::memory::Memory;
use ringway_base::RankSet;

/// How long ranks have to give their progress.
const PATIENCE: Duration = Duration::from_secs(1);
/// A report from up to this long before a warning is due serves for that warning.
const RECENT: Duration = Duration::from_secs(2);
/// After this long without a byte, ranks that do not answer are worth a warning. Until then a slow
/// network explains them.
const STILL: Duration = Duration::from_secs(5);
/// The least time between two warnings of one group.
const QUIET: Duration = Duration::from_secs(5);
/// How long a rank has waited, with no data moving, before it counts as stalled.
const STALLED_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Watchdog {
    poll: Option<Poll<RankProgress>>,
    /// The last report, and when it came.
    report: Option<(Instant, ProgressReport)>,
    /// When another rank last began to gather a report.
    asked: Option<Instant>,
    /// When the awaited peers were last told that they are awaited.
    inquired: Option<Instant>,
    /// No warning is given before this.
    quiet_until: Option<Instant>,
}

impl Watchdog {
    pub fn poll(&mut self) -> Option<&mut Poll<RankProgress>> {
        self.poll.as_mut()
    }

    pub fn note_asked(&mut self, now: Instant) {
        self.asked = Some(now);
    }

    /// Once a second, tells the peers that have been awaited for as long.
    pub fn inquire(&mut self, group: &GroupView<impl Memory>, cx: &mut Context) {
        let oldest = cx.timers.of(group).map(|(_, timer)| timer.started()).min();
        if oldest.is_some_and(|oldest| {
            cx.is_due(self.inquired.map_or(oldest, |last| last.max(oldest)) + INQUIRY_AFTER)
        }) {
            self.tell_awaited(INQUIRY_AFTER, group, cx);
        }
    }

    /// Tells the peers that have been awaited for at least `least`. They compare calls,
    /// and answer if they have closed the group or it has failed.
    pub fn tell_awaited(
        &mut self,
        least: Duration,
        group: &GroupView<impl Memory>,
        cx: &mut Context,
    ) {
        self.inquired = Some(cx.now);
        cx.tick_at(cx.now + INQUIRY_AFTER);
        let (oldest, peers) = group.awaited_peers().unwrap_or_default();
        let mut awaited = Vec::new();
        for (wait, _) in cx.timers.of(group).filter(|(_, timer)| timer.started() + least <= cx.now)
        {
            match wait {
                Wait::Call(call, _) if call == oldest => {
                    let with_call = |&peer| (peer, Some(call).zip(group.signature_to(call, peer)));
                    awaited.extend(peers.iter().map(with_call));
                }
                Wait::Call(..) => {}
                Wait::Message(message) => awaited.extend(message.peer.map(|peer| (peer, None))),
            }
        }
        awaited.sort_by_key(|(peer, _)| *peer);
        awaited.dedup_by_key(|(peer, _)| *peer);
        let blocked = cx.timers.of(group).any(|(_, timer)| timer.is_awaited());
        for (peer, call) in awaited {
            cx.tell(peer, &Notice::Waiting { group: group.id(), call, blocked });
        }
    }

    /// Floods and returns the report that this rank was gathering, once that is complete.
    pub fn finish_report(
        &mut self,
        group: &GroupView<impl Memory>,
        cx: &mut Context,
    ) -> Option<ProgressReport> {
        let poll = self.poll.take_if(|poll| poll.is_over(cx))?;
        let (report, topic) = (ProgressReport::of(poll.result()), cx.fresh_topic());
        cx.flood(topic, &Notice::Report { group: group.id(), report: report.clone() });
        Some(report)
    }

    /// Takes a report, and extends the deadlines of the operations that wait for a busy rank.
    pub fn on_report(
        &mut self,
        report: ProgressReport,
        group: &GroupView<impl Memory>,
        cx: &mut Context,
    ) {
        for (id, wait) in group.waits() {
            // The deadline runs from the end of a rank's work, also if that rank has made the call since.
            let concerns = |ranks: &RankSet| !matches!(wait, Wait::Message(MessageWait { peer: Some(peer), .. }) if !ranks.contains(peer));
            let done =
                report.rows.iter().filter(|(ranks, row)| row.busy.is_none() && concerns(ranks));
            let rows =
                late(&report, wait, cx.me).map(|(_, row)| row).chain(done.map(|(_, row)| row));
            if let Some(until) =
                rows.filter_map(|row| row.busy_ago).min().and_then(|ago| cx.now.checked_sub(ago))
            {
                cx.timers.get_mut(id).extend(until);
            }
        }
        (self.report, self.asked) = (Some((cx.now, report)), None);
        cx.tick_soon();
    }

    /// The reason that this rank has to be late in other groups, if it waits for a busy rank in this one.
    pub fn busy_reason(&self, group: &GroupView<impl Memory>, cx: &Context) -> Option<BusyReason> {
        let (when, report) = self.report.as_ref()?;
        let waits = cx
            .timers
            .of(group)
            .filter(|(wait, timer)| timer.started() <= *when && !is_from_any(*wait));
        let rows = waits.flat_map(|(wait, _)| late(report, wait, cx.me));
        rows.filter_map(|(_, row)| row.busy.as_ref()).min()?.passed_on()
    }

    /// Fails if a deadline has passed. Otherwise it warns and asks for a report where those are due.
    /// After a member's death, a stall is a reason for a report too. `reason` is why this rank may be late.
    pub fn tick(
        &mut self,
        has_dead_member: bool,
        reason: Option<&BusyReason>,
        group: &GroupView<impl Memory>,
        cx: &mut Context,
    ) -> Result<(), Fault> {
        let last_report = self.report.as_ref().map(|(when, _)| *when);
        // When the next report is wanted, and how long it may take.
        let mut wanted: Option<(Instant, Duration)> = None;
        let mut want = |wish| wanted = Some(wanted.map_or(wish, |other| wish.min(other)));
        if let Some(from) = has_dead_member.then(|| stalled_from(group, cx)).flatten() {
            want((
                last_report.filter(|&last| last >= from).map_or(from, |last| last + RECENT),
                PATIENCE,
            ));
        }
        let mut warning: Option<Instant> = None;
        for (wait, timer) in cx.timers.of(group) {
            if timer.deadline().is_some_and(|deadline| cx.is_due(deadline)) {
                let report = self.report.as_ref().filter(|(when, _)| *when >= timer.started());
                return Err(lateness::timed_out(
                    wait,
                    timer,
                    report.map(|(_, report)| report),
                    group,
                    cx,
                ));
            }
            if let Some((start, length)) = timer.last_stretch() {
                want((
                    last_report.map_or(start, |last| start.max(last + length / 3)),
                    PATIENCE.min(length / 3),
                ));
            }
            if !is_from_any(wait) {
                warning = Some(warning.map_or(timer.warning(), |due| due.min(timer.warning())));
            }
        }
        // One warning serves for all the operations that fall due at about its time.
        match warning
            .map(|due| self.quiet_until.map_or(due, |until| due.max(until)))
            .filter(|&due| cx.is_due(due))
        {
            Some(due) if last_report.is_some_and(|last| last + RECENT >= due) => {
                self.warn(group, cx)
            }
            Some(due) => want((due, PATIENCE)),
            None => {}
        }
        wanted.inspect(|&(when, patience)| self.ask(when, patience, reason, group, cx));
        Ok(())
    }

    /// Asks all members for their progress at `when`, unless another rank is doing so.
    fn ask(
        &mut self,
        when: Instant,
        patience: Duration,
        reason: Option<&BusyReason>,
        group: &GroupView<impl Memory>,
        cx: &mut Context,
    ) {
        let Some(members) = group.members().filter(|_| self.poll.is_none()) else { return };
        let when = self.asked.map_or(when, |asked| when.max(asked + 2 * patience));
        if cx.is_due(when + poll::stagger(members.rank(), members.size(), patience)) {
            let own = cx.progress(Some(group), None, reason, is_stalled(group, cx));
            let ask =
                |topic, whom| Notice::AskProgress { topic, whom, group: group.id(), call: None };
            self.poll = Some(Poll::open(members.set().clone(), own, patience, cx, ask));
            cx.tick_soon();
        }
    }

    /// Warns of the first operation that is due for a warning and has somebody to name.
    fn warn(&mut self, group: &GroupView<impl Memory>, cx: &mut Context) {
        let now = cx.now;
        let is_still = group.links().last_read().is_none_or(|last| last + STILL <= now);
        let describe = |(wait, timer): (Wait, Timer)| {
            let (_, report) = self.report.as_ref().filter(|_| timer.warning() <= now)?;
            let (mut whom, notes) = lateness::explain(report, wait, cx);
            whom.retain(|rank| is_still || !report.unanswered.contains(rank));
            let (names, waited) =
                (cx.roster.names(whom.iter()), text::duration(now - timer.started()));
            let status =
                format!("`ringway status {}` shows where every rank is", cx.roster.address(cx.me));
            let lines =
                [vec![format!("{wait} has waited {waited} for {names}")], notes, vec![status]];
            (!whom.is_empty()).then(|| lines.concat().join("\n  "))
        };
        let warning = cx.timers.of(group).find_map(describe);
        warning.into_iter().for_each(|warning| cx.warn(warning));
        group.waits().for_each(|(id, _)| cx.timers.get_mut(id).warned(now));
        self.quiet_until = Some(now + QUIET);
        cx.tick_at(now + QUIET);
    }
}

/// From when a group counts as stalled, if the program is waiting for one of its operations.
pub fn stalled_from(group: &GroupView<impl Memory>, cx: &Context) -> Option<Instant> {
    let awaited = cx.timers.of(group).filter(|(_, timer)| timer.is_awaited());
    let started = awaited.map(|(_, timer)| timer.started()).min()?;
    let since = group.moved_at().map_or(started, |moved| moved.max(started));
    group.call_awaiting_memory().is_none().then(|| since + STALLED_AFTER)
}

pub fn is_stalled(group: &GroupView<impl Memory>, cx: &Context) -> bool {
    stalled_from(group, cx).is_some_and(|from| from <= cx.now)
}
