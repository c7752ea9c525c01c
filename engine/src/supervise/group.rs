//! Supervising one group: whether it has failed, with what, and who has been told.

use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind};

use super::busy::BusyReason;
use super::context::{Context, GRACE, topic};
use super::departures::Departures;
use super::mismatch::{self, MismatchCheck};
use super::notice::Notice;
use super::progress::{ProgressReport, RankProgress};
use super::watchdog::{self, Watchdog};
use crate::exec::{Error, Executor, GroupView, Wait};
use crate::memory::Memory;
use crate::operation::{GroupKey, MAX_IN_FLIGHT};
use crate::signature::Signature;

/// How long a stall lasts before ranks that do not answer are taken to be cut off, and not just paused.
const SILENCE: Duration = Duration::from_secs(10);
/// For how long a closing group must have moved no data before its operations may be abandoned.
const CLOSING_PATIENCE: Duration = Duration::from_secs(30);

pub struct GroupMonitor {
    key: GroupKey,
    failure: Option<Fault>,
    /// If the group has failed here for want of a member, how many calls it had done its part in.
    completed: Option<u64>,
    departures: Departures,
    watchdog: Watchdog,
    /// While this lasts, the wording of the failure is not final.
    mismatch: Option<MismatchCheck>,
    /// When this rank began to close the group, and whether it has ended its operations since.
    closing: Option<Instant>,
    retired: bool,
}

/// How a group has fared on this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Nothing is known to be wrong.
    Sound,
    /// It has lost a member, but none of this rank's operations needed that one.
    MemberGone,
    /// It has failed.
    Failed,
}

impl GroupMonitor {
    pub fn new(key: GroupKey) -> Self {
        let (failure, completed, departures, watchdog, mismatch, closing) = Default::default();
        Self { key, failure, completed, departures, watchdog, mismatch, closing, retired: false }
    }

    pub fn failure(&self) -> Option<&Fault> {
        self.failure.as_ref()
    }

    /// The group's failure; or else what its next call that needs all members would fail with.
    pub fn first_cause(&self) -> Option<&Fault> {
        let elsewhere = self.departures.elsewhere().map(|(fault, _)| fault);
        self.failure().or(elsewhere).or(self.departures.death())
    }

    pub fn is_retired(&self) -> bool {
        self.retired
    }

    pub fn departures(&mut self) -> &mut Departures {
        &mut self.departures
    }

    pub fn busy_reason(&self, exec: &Executor<impl Memory>, cx: &Context) -> Option<BusyReason> {
        self.watchdog.busy_reason(&exec.view(self.key), cx)
    }

    /// Acts on the passing of time. `reason` is why this rank may be late.
    pub fn tick(
        &mut self,
        reason: Option<&BusyReason>,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        if let Some(interval) = cx.check_interval().filter(|_| self.failure.is_none()) {
            if exec.view(self.key).waits().next().is_some() {
                cx.tick_at(cx.now + interval);
            }
            // A peer in the region may have died together with all that could tell of it. Dialling it finds that out.
            if cx
                .timers
                .of(&exec.view(self.key))
                .any(|(_, timer)| timer.started() + GRACE <= cx.now)
            {
                let (_, awaited) = exec.view(self.key).awaited_peers().unwrap_or_default();
                awaited
                    .into_iter()
                    .filter(|&peer| peer != cx.me)
                    .for_each(|peer| _ = exec.links_mut().need(peer));
            }
            match self.departures.check(&exec.view(self.key), cx) {
                Ok(idle) => {
                    idle.into_iter().for_each(|(id, fault)| exec.fail_receive(self.key, id, fault))
                }
                Err(fault) => self.fail_for_departure(fault, exec, cx),
            }
        }
        let group = &exec.view(self.key);
        if self.failure.is_none() {
            self.watchdog.inquire(group, cx);
            if let Some(report) = self.watchdog.finish_report(group, cx) {
                self.on_report(report, group, cx);
            }
            if let Err(timeout) =
                self.watchdog.tick(self.departures.death().is_some(), reason, group, cx)
            {
                self.fail_and_announce(timeout, exec, cx);
            }
        } else if self.mismatch.as_mut().is_some_and(|check| check.tick(group, cx)) {
            self.end_mismatch_check(None, exec, cx);
        }
    }

    /// Fails the group for an error at which the executor has stopped it.
    pub fn on_error(&mut self, error: Error, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        let (me, group) = (cx.my_name(), &exec.view(self.key));
        let own = |kind, text| Fault::new(kind, text).blaming(cx.me);
        let fault = match error {
            Error::Violation(peer, what) => {
                Fault::new(FaultKind::Protocol, format!("{} sent {what}", cx.roster.name(peer)))
                    .blaming(peer)
            }
            Error::Memory(fault) => own(fault.kind, format!("on {me}, {fault}")),
            Error::ReductionPanicked => {
                own(FaultKind::Aborted, format!("the reduction's function panicked on {me}"))
            }
            Error::OutOfMemory(len) => {
                let text = format!("{me} cannot allocate {len} bytes for a message");
                own(FaultKind::System, text)
            }
            Error::TooManyOperations => {
                let text = format!(
                    "{me} has over {MAX_IN_FLIGHT} operations in progress in the group, which is the limit"
                );
                own(FaultKind::System, text).note("wait for some before starting more")
            }
            Error::Mismatch(found) => {
                let (fault, call) = mismatch::describe(*found, group, cx);
                if self.failure.is_none() && !self.retired {
                    self.mismatch = call.and_then(|call| MismatchCheck::open(call, group, cx));
                }
                fault
            }
        };
        self.fail_and_announce(fault, exec, cx);
    }

    /// Fails the group because an operation needs a member that is gone.
    pub fn fail_for_departure(
        &mut self,
        fault: Fault,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        // Frames of any call may still be waiting in a link to an unreachable rank.
        if self.failure.is_none() && fault.kind != FaultKind::Network {
            self.completed = Some(exec.view(self.key).calls().ended());
        }
        self.fail_and_announce(fault, exec, cx);
    }

    /// Fails the group, unless it has failed, and tells the other ranks.
    pub fn fail_and_announce(
        &mut self,
        fault: Fault,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        let fault = self.departures.explain(fault);
        if self.failure.is_none() && self.mismatch.is_none() {
            self.announce(&fault, self.completed, &exec.view(self.key), cx);
        }
        self.fail(fault, exec, cx);
    }

    /// Fails the group on this rank alone, unless it has failed.
    pub fn fail(&mut self, fault: Fault, exec: &mut Executor<impl Memory>, cx: &Context) {
        exec.stop(self.key);
        // The link monitor bounds the time that an adapter may take over the cancelled frames.
        if exec.links().reads_cancelled() {
            cx.tick_soon();
        }
        self.failure.get_or_insert(fault);
        self.watchdog = Watchdog::default();
        self.end_cancelled(None, exec, cx);
    }

    /// Gives the failure to the operations that the executor has cancelled. During a mismatch check they wait,
    /// but for no longer than `timeout`.
    pub fn end_cancelled(
        &mut self,
        timeout: Option<Duration>,
        exec: &mut Executor<impl Memory>,
        cx: &Context,
    ) {
        match (&mut self.mismatch, &self.failure) {
            (Some(check), _) => check.end_within(timeout.unwrap_or(Duration::MAX), cx),
            (None, Some(fault)) => exec.fail_cancelled(self.key, fault),
            (None, None) => {}
        }
    }

    /// Ends the mismatch check, if there is one, with another rank's finding or else with what is known here.
    pub fn end_mismatch_check(
        &mut self,
        theirs: Option<&Fault>,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        let (Some(check), group) = (self.mismatch.take(), &exec.view(self.key)) else { return };
        let theirs = theirs.filter(|fault| fault.kind == FaultKind::Mismatch).cloned();
        self.failure = theirs.or_else(|| check.finding(group, cx)).or(self.failure.take());
        self.failure.iter().for_each(|fault| self.announce(fault, self.completed, group, cx));
        self.end_cancelled(None, exec, cx);
    }

    /// Takes another rank's word that the group has failed, leaving `completed` calls alone if that is given.
    pub fn on_failure(
        &mut self,
        fault: Fault,
        completed: Option<u64>,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        if let Some(completed) = completed {
            return self.departures.note_failure_elsewhere(fault, completed, cx);
        }
        self.end_mismatch_check(Some(&fault), exec, cx);
        self.fail(self.departures.explain(fault), exec, cx);
    }

    /// Takes the news that `rank` is dead, if it is a member.
    pub fn on_death(&mut self, rank: u32, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        let group = &exec.view(self.key);
        let Some(death) =
            &(group.has_member(rank) && !self.retired).then(|| cx.death(rank)).flatten()
        else {
            return;
        };
        if rank == cx.me {
            // Every rank has heard that this one is given up, so the failure need not be announced.
            self.fail(self.first_cause().unwrap_or(death).clone(), exec, cx);
        } else if self.departures.note_death(death) && group.calls().in_progress() > 0 {
            // A rank that has not made a call yet can tell that the dead rank has not completed it.
            self.watchdog.tell_awaited(Duration::ZERO, group, cx);
        }
    }

    /// Takes the news that ranks have died in numbers. Only the first death of a member matters to a group.
    pub fn on_lost_together(&mut self, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        let members =
            exec.view(self.key).members().map(|all| cx.peers.firsts_lost_together(all.set()));
        members.into_iter().flatten().for_each(|rank| self.on_death(rank, exec, cx));
    }

    /// Takes a peer's word that it waits for this rank in `call`, which it made with `signature`.
    pub fn on_waiting(
        &mut self,
        peer: u32,
        (call, signature): (u64, Signature),
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) {
        if self.failure.is_some() || !exec.compare(self.key, peer, call, signature) {
            return;
        }
        // If the call needs all members and this rank has not made it, a dead member has not completed it.
        let group = &exec.view(self.key);
        let needs_all = signature.collective().is_some_and(|collective| !collective.has_root());
        if let Some(death) =
            self.departures.death().filter(|_| needs_all && call >= group.calls().made())
        {
            self.announce(death, Some(call), group, cx);
            self.departures.note_failure_elsewhere(death.clone(), call, cx);
        }
    }

    /// What a waiting rank must be told, if it has missed the news of a failure.
    pub fn failure_notice(&self, group: &GroupView<impl Memory>) -> Option<Notice> {
        let (fault, completed) = match (self.failure(), self.departures.elsewhere()) {
            (None, Some((fault, completed))) => (fault, Some(completed)),
            (failure, _) => (failure.filter(|_| self.mismatch.is_none())?, self.completed),
        };
        Some(Notice::Failed { group: group.id(), fault: fault.clone(), completed })
    }

    /// Notes that another rank is asking the members for their progress, or about one call.
    pub fn note_asked(&mut self, call: Option<u64>, now: Instant) {
        match call {
            None => self.watchdog.note_asked(now),
            Some(_) => self.mismatch.iter_mut().for_each(MismatchCheck::note_asked),
        }
    }

    /// Takes a member's answer to such a question of this rank's.
    pub fn on_progress(&mut self, from: u32, topic: u64, progress: RankProgress, cx: &Context) {
        let poll = self.mismatch.as_mut().and_then(MismatchCheck::poll).or(self.watchdog.poll());
        poll.into_iter().for_each(|poll| poll.answer(from, topic, progress.clone(), cx));
    }

    /// Takes a progress report. After a death, ranks may be waiting only for each other, as they do in a
    /// circle of receives. So if the report finds every living member stalled, the group fails with the death.
    pub fn on_report(
        &mut self,
        report: ProgressReport,
        group: &GroupView<impl Memory>,
        cx: &mut Context,
    ) {
        let for_long =
            || watchdog::stalled_from(group, cx).is_some_and(|from| from + SILENCE <= cx.now);
        if let Some(death) = self.departures.death()
            && report.all_stalled
            && (report.unanswered.is_empty() || for_long())
        {
            self.departures.note_failure_elsewhere(death.clone(), group.calls().ended(), cx);
        }
        self.watchdog.on_report(report, group, cx);
    }

    pub fn begin_closing(&mut self, now: Instant) {
        self.closing = Some(now);
    }

    /// Whether the group has been closing for long with no data moving.
    pub fn is_stuck_closing(&self, group: &GroupView<impl Memory>, now: Instant) -> bool {
        self.closing.max(group.moved_at()).is_some_and(|since| since + CLOSING_PATIENCE <= now)
    }

    /// Ends the operations that are left with `closed`. If this rank is leaving for a reason that the others
    /// could not guess, it tells them.
    pub fn retire(
        &mut self,
        closed: Fault,
        panicked: bool,
        exec: &mut Executor<impl Memory>,
        cx: &mut Context,
    ) -> Health {
        self.retired = true;
        self.end_mismatch_check(None, exec, cx);
        let is_posted = |(_, wait): &(_, Wait)| matches!(wait, Wait::Message(one) if one.receiving && !one.matched);
        for (id, _) in Vec::from_iter(exec.view(self.key).waits().filter(is_posted)) {
            exec.fail_receive(self.key, id, closed.clone());
        }
        let group = &exec.view(self.key);
        let (id, made) = (group.id(), group.calls().made());
        let reason = match made.checked_sub(1).and_then(|last| group.calls().refusal(last)) {
            Some(why) => Some((made - 1, format!("its arguments were refused: {why}"))),
            None => panicked.then(|| (made, "it panicked".into())),
        };
        if let Some((call, why)) = reason.filter(|_| self.failure.is_none()) {
            cx.flood(topic(&(id, "gone")), &Notice::ClosedEarly { group: id, call, why });
        }
        if group.waits().next().is_some() {
            self.fail(closed, exec, cx);
        }
        match (&self.failure, self.first_cause()) {
            (Some(_), _) => Health::Failed,
            (None, Some(_)) => Health::MemberGone,
            (None, None) => Health::Sound,
        }
    }

    /// Floods a failure, unless all ranks know of one that leaves no more calls alone.
    fn announce(
        &self,
        fault: &Fault,
        completed: Option<u64>,
        group: &GroupView<impl Memory>,
        cx: &mut Context,
    ) {
        if self.departures.elsewhere().zip(completed).is_none_or(|((_, known), ours)| ours < known)
        {
            let notice = Notice::Failed { group: group.id(), fault: fault.clone(), completed };
            cx.flood(topic(&(group.id(), completed)), &notice);
        }
    }
}
