//! What becomes of a group's operations when a member has died or left.
//!
//! A member may do its part and then go, and the data that it sent is as good as anybody's. So its
//! departure fails only the operations that still need it. The first rank to have such an operation fails
//! the group there, and tells the others how many calls it had completed. It has done its part in those
//! calls, so the others may still complete them. Any later operation fails, unless its data is here already.

use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, text};
use rustc_hash::FxHashMap;

use super::context::{Context, GRACE};
use super::peers::Gone;
use super::timers::Mode;
use crate::exec::{GroupView, MessageWait, Wait};
use crate::memory::Memory;
use crate::operation::{Operation, OperationId};

/// How long an operation whose data is here has to end, once the group has failed on another rank.
const LAST_CHANCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Departures {
    /// The first death of a member.
    death: Option<Fault>,
    elsewhere: Option<FailureElsewhere>,
    /// The peers that have closed the group: when this rank heard that, and after which failure they did.
    closed: FxHashMap<u32, (Instant, Option<Fault>)>,
    /// The first rank to give a reason for closing the group: without making which call, and why.
    closed_early: Option<(u32, u64, String)>,
}

/// The group has failed on another rank, for want of a member.
struct FailureElsewhere {
    fault: Fault,
    /// How many calls it leaves alone.
    completed: u64,
    /// When the other operations that are in progress here fail.
    due: Instant,
}

impl Departures {
    pub fn death(&self) -> Option<&Fault> {
        self.death.as_ref()
    }

    /// The failure on another rank, and how many calls it leaves alone.
    pub fn elsewhere(&self) -> Option<(&Fault, u64)> {
        self.elsewhere.as_ref().map(|known| (&known.fault, known.completed))
    }

    /// Notes a member's death, and returns whether it is the first.
    pub fn note_death(&mut self, fault: &Fault) -> bool {
        let is_first = self.death.is_none();
        self.death.get_or_insert_with(|| fault.clone());
        is_first
    }

    pub fn note_failure_elsewhere(&mut self, fault: Fault, completed: u64, cx: &mut Context) {
        let known =
            self.elsewhere.get_or_insert(FailureElsewhere { fault, completed, due: cx.now });
        known.completed = known.completed.min(completed);
        cx.note_trouble();
    }

    pub fn note_closed(&mut self, peer: u32, cause: Option<Fault>, cx: &mut Context) {
        self.closed.entry(peer).or_insert((cx.now, cause));
        cx.note_trouble();
    }

    pub fn note_closed_early(&mut self, rank: u32, call: u64, why: &str) {
        self.closed_early.get_or_insert((rank, call, text::printable(why, 512)));
    }

    /// What the group fails with, when it meets `fault`. A failure on another rank came first. A death
    /// that no operation has needed may have been harmless, and is only mentioned.
    pub fn explain(&self, fault: Fault) -> Fault {
        match (&self.elsewhere, &self.death) {
            (Some(known), _) => known.fault.clone(),
            (_, Some(death))
                if fault.kind == FaultKind::Timeout && !fault.text.contains(death.cause()) =>
            {
                fault.note(format_args!("earlier, {}", death.cause()))
            }
            _ => fault,
        }
    }

    /// Fails if a departure would keep an operation that is about to be submitted from completing.
    pub fn check_next(
        &mut self,
        operation: &Operation,
        group: &GroupView<impl Memory>,
        now: Instant,
    ) -> Result<(), Fault> {
        let (is_affected, needs_all) = match operation {
            Operation::Refused(_) => return Ok(()),
            Operation::Collective(call) => {
                let completed = self.elsewhere.as_ref().map_or(0, |known| known.completed);
                (group.calls().made() >= completed, !call.collective.has_root())
            }
            Operation::Send(_) | Operation::Receive(_) => (true, false),
        };
        match (self.elsewhere.as_mut().filter(|_| is_affected), &self.death) {
            (Some(known), _) if needs_all || !group.has_data_for(operation) => {
                return Err(known.fault.clone());
            }
            (Some(known), _) => known.due = now + LAST_CHANCE,
            // No member can have completed such a call before this rank made it.
            (None, Some(death)) if needs_all => return Err(death.clone()),
            (None, _) => {}
        }
        Ok(())
    }

    /// Fails if an operation in progress needs a peer that is gone. A receive that no message has matched,
    /// and that the program is not waiting for, is returned instead: no rank depends on it.
    pub fn check(
        &self,
        group: &GroupView<impl Memory>,
        cx: &Context,
    ) -> Result<Vec<(OperationId, Fault)>, Fault> {
        if let Some(known) = &self.elsewhere
            && group
                .waits()
                .any(|(_, wait)| matches!(wait, Wait::Call(call, _) if call >= known.completed))
            && cx.is_due(known.due)
        {
            return Err(known.fault.clone());
        }
        for (call, peers) in group.needed_peers() {
            let undone = || format!("making call #{}", call + 1);
            peers
                .into_iter()
                .try_for_each(|peer| self.check_peer(peer, call, undone, group, cx))?;
        }
        let mut idle = Vec::new();
        for (id, wait) in group.waits() {
            let Wait::Message(message @ MessageWait { needs_its_peer: true, .. }) = wait else {
                continue;
            };
            let is_idle = || {
                message.receiving
                    && !message.matched
                    && cx.timers.get(id, group).mode() == Mode::NotStarted
            };
            match self.check_message(message, group, cx) {
                Err(fault) if is_idle() => idle.push((id, fault)),
                verdict => verdict?,
            }
        }
        Ok(idle)
    }

    fn check_message(
        &self,
        message: MessageWait,
        group: &GroupView<impl Memory>,
        cx: &Context,
    ) -> Result<(), Fault> {
        if let Some(known) = self.elsewhere.as_ref().filter(|known| cx.is_due(known.due)) {
            return Err(known.fault.clone());
        }
        let verb = if message.receiving { "sending" } else { "receiving" };
        let undone = || format!("{verb} a message with tag {}", message.tag);
        let check = |peer| self.check_peer(peer, u64::MAX, undone, group, cx);
        if let Some(peer) = message.peer {
            return check(peer);
        }
        // A receive from any rank fails only when all the others are gone.
        let mut last = None;
        for &peer in
            group.members().iter().flat_map(|all| all.ranks()).filter(|&&peer| peer != cx.me)
        {
            let Err(fault) = check(peer) else { return Ok(()) };
            last = Some(fault);
        }
        last.map_or(Ok(()), |last| Err(self.death.clone().unwrap_or(last)))
    }

    /// Fails if `peer` has gone without doing what is `undone`, by `call` at the latest.
    fn check_peer(
        &self,
        peer: u32,
        call: u64,
        undone: impl Fn() -> String,
        group: &GroupView<impl Memory>,
        cx: &Context,
    ) -> Result<(), Fault> {
        let left = |how, cause: Option<&Fault>| match cause {
            Some(cause) => {
                let them = cx.roster.name(peer);
                cause
                    .clone()
                    .note(format_args!("after that failure, {them} left without {}", undone()))
            }
            None => self.left(peer, how, call, &undone(), cx),
        };
        let (fault, due) = match (cx.gone(peer), self.closed.get(&peer)) {
            (Some((Gone::Left, due)), _) => (left("left cleanly", cx.peers.cause(peer)), due),
            (_, Some((since, cause))) => (left("closed the group", cause.as_ref()), *since + GRACE),
            // What a dead rank sent may still be arriving.
            (Some(_), None) if group.links().is_connected(peer) => return Ok(()),
            (Some((Gone::Unreachable(fault) | Gone::Dead(fault), due)), None) => (fault, due),
            (None, None) => return Ok(()),
        };
        if cx.is_due(due) { Err(fault) } else { Ok(()) }
    }

    /// The fault of a `call` that needs `peer`, which has gone as `how` says. A rank that gave a reason
    /// for going is named instead, since it is the likelier cause.
    fn left(&self, peer: u32, how: &str, call: u64, undone: &str, cx: &Context) -> Fault {
        let told = self.closed_early.as_ref();
        let told =
            told.filter(|(rank, from, _)| *from <= call && (call < u64::MAX || *rank == peer));
        let told = told.map(|(rank, _, why)| (*rank, "left", why.as_str()));
        let advice = "check that every rank makes the same number of calls";
        let (rank, how, note) = told.unwrap_or((peer, how, advice));
        let text = format!("{} {how} without {undone}", cx.roster.name(rank));
        Fault::new(FaultKind::RankLeft, text).blaming(rank).note(note)
    }
}
