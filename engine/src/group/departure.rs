//! What becomes of a group's operations when a member has died or left.
//!
//! A member may do its part and then go, and the data that it sent is as good as anybody's. So its
//! going fails only the operations that still need it. The first rank to have one fails the group
//! there, and tells the others how many calls it had completed. It has done its part in those, so the
//! others may still complete them. Any later operation fails, unless its data is here already.
//!
//! Ranks may also wait only for each other after a death, as they do in a circle of receives. If a roll
//! finds every living member stalled, the group fails with that death.

use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, text};
use ringway_collectives::schedule::Collective;

use super::Group;
use super::transfer::{State, Transfer};
use crate::links::Gone;
use crate::notice::Notice;
use crate::roll::Roll;
use crate::{GRACE, Memory, Shared};

/// How long an operation whose data is here has to end, once the group has failed on another rank.
const LAST_CHANCE: Duration = Duration::from_secs(1);
/// How long a rank has waited, with no data moving, before it counts as stalled.
const STALLED_AFTER: Duration = Duration::from_secs(1);
/// How long a stall lasts before ranks that do not answer are taken to be cut off, and not just paused.
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Departures {
    /// The first death of a member.
    death: Option<Fault>,
    elsewhere: Option<FailureElsewhere>,
    /// The first rank to give a reason for closing the group: without which call, and why.
    parting: Option<(u32, u64, String)>,
    /// If the group has failed here for a departure, how many calls it had done its part in.
    unaffected: Option<u64>,
}

/// The group has failed on another rank, for want of a member.
struct FailureElsewhere {
    fault: Fault,
    /// How many calls it leaves alone.
    unaffected: u64,
    /// When the other operations that are in progress here fail.
    due: Instant,
}

impl<M: Memory> Group<M> {
    /// Takes the news that a member is dead.
    pub(crate) fn note_death(&mut self, fault: &Fault, shared: &mut Shared<M>) {
        if self.departures.death.is_none() {
            self.departures.death = Some(fault.clone());
            // A rank that has not come to a call can tell that the dead one has not completed it.
            self.inquire_now(shared);
        }
    }

    /// Takes the news that the group has failed for a departure, after `unaffected` calls.
    pub(crate) fn note_failure_elsewhere(
        &mut self,
        fault: Fault,
        unaffected: u64,
        shared: &mut Shared<M>,
    ) {
        let first = FailureElsewhere { fault, unaffected, due: shared.now };
        let known = self.departures.elsewhere.get_or_insert(first);
        known.unaffected = known.unaffected.min(unaffected);
        shared.troubled = true;
        shared.look_soon();
    }

    /// Takes a rank's reason for closing the group without making `call`.
    pub(crate) fn note_parting(&mut self, rank: u32, call: u64, why: &str) {
        self.departures.parting.get_or_insert((rank, call, text::printable(why, 512)));
    }

    /// Another rank is waiting in `call`. If that needs all members and this one has not made it, a
    /// dead member has not completed it.
    pub(crate) fn note_awaited(
        &mut self,
        call: u64,
        collective: Collective,
        shared: &mut Shared<M>,
    ) {
        let hopeless = call >= self.made && !collective.has_root() && self.failure.is_none();
        if let Some(fault) = self.departures.death.clone().filter(|_| hopeless) {
            self.announce_failure(&fault, Some(call), shared);
            self.note_failure_elsewhere(fault, call, shared);
        }
    }

    pub(crate) fn has_dead_member(&self) -> bool {
        self.departures.death.is_some()
    }

    /// From when the group counts as stalled, if the program is waiting for one of its operations.
    pub(super) fn stalled_from(&self, shared: &Shared<M>) -> Option<Instant> {
        let awaited = self.tasks().filter(|(op_id, _)| shared.outcomes.is_awaited(*op_id));
        let started = awaited.map(|(_, timing)| timing.started).min()?;
        let waits_for_itself = self.held_up().is_some();
        let since = self.moved_at.map_or(started, |moved| moved.max(started));
        (!waits_for_itself).then(|| since + STALLED_AFTER)
    }

    pub(crate) fn is_stalled(&self, shared: &Shared<M>) -> bool {
        self.stalled_from(shared).is_some_and(|from| from <= shared.now)
    }

    /// Fails the group with its member's death, if `roll` shows that nothing else will happen in it.
    pub(super) fn check_for_deadlock(&mut self, roll: &Roll, shared: &mut Shared<M>) {
        let Some(death) = self.departures.death.clone().filter(|_| roll.all_stalled) else {
            return;
        };
        let for_long = self.stalled_from(shared).is_some_and(|from| from + SILENCE <= shared.now);
        if roll.unanswered.is_empty() || for_long {
            self.note_failure_elsewhere(death, self.ended(), shared);
        }
    }

    /// The group's failure; or else what its next call that needs all members would fail with.
    pub(crate) fn first_cause(&self) -> Option<&Fault> {
        let Departures { death, elsewhere, .. } = &self.departures;
        let elsewhere = elsewhere.as_ref().map(|known| &known.fault);
        self.failure.as_ref().or(elsewhere).or(death.as_ref())
    }

    /// What the group fails with, when it meets `fault`. A failure on another rank came first. A death
    /// that no operation has needed may have been harmless, and is only mentioned.
    pub(crate) fn explain(&self, fault: Fault) -> Fault {
        match &self.departures {
            Departures { elsewhere: Some(known), .. } => known.fault.clone(),
            Departures { death: Some(death), .. }
                if !fault.text.contains(death.cause()) && fault.kind == FaultKind::Timeout =>
            {
                fault.note(format_args!("earlier, {}", death.cause()))
            }
            _ => fault,
        }
    }

    /// What a waiting rank that has missed the news of a failure must be told.
    pub(crate) fn failure_notice(&self) -> Option<Notice> {
        let (fault, unaffected) = match &self.departures.elsewhere {
            Some(known) if self.failure.is_none() => (&known.fault, Some(known.unaffected)),
            _ => (self.verdict()?, self.departures.unaffected),
        };
        Some(Notice::Failed { group: self.id, fault: fault.clone(), unaffected })
    }

    /// Tells all ranks that the group is failing here with `fault`.
    pub(crate) fn announce_own_failure(&self, fault: &Fault, shared: &mut Shared<M>) {
        self.announce_failure(fault, self.departures.unaffected, shared);
    }

    /// Fails if a departure keeps the call that has just been made from completing.
    #[cold]
    pub(super) fn admit_call(
        &mut self,
        collective: Collective,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let call = self.made - 1;
        let has_data = || {
            self.channels.values().any(|one| one.held().any(|header| header.position.call == call))
        };
        let Departures { death, elsewhere, .. } = &mut self.departures;
        let verdict = match (elsewhere, death) {
            (Some(known), _) if call >= known.unaffected => {
                known.admit(collective.has_root() && has_data(), shared)
            }
            // No member can have completed such a call before this rank made it.
            (_, Some(fault)) if !collective.has_root() => Err(fault.clone()),
            _ => Ok(()),
        };
        self.blame_departure(verdict)
    }

    /// The same for a message.
    #[cold]
    pub(super) fn admit_message(
        &mut self,
        key: usize,
        receiving: bool,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let message = self.post.transfers[key].message;
        let has_data = || receiving && self.post.matcher.has_data_for((message.peer, message.tag));
        let verdict = match &mut self.departures.elsewhere {
            Some(known) => known.admit(has_data(), shared),
            None => Ok(()),
        };
        self.blame_departure(verdict)
    }

    /// Fails if an operation in progress needs a peer that is gone.
    pub(super) fn check_peers(&mut self, shared: &mut Shared<M>) -> Result<(), Fault> {
        let verdict = self.check_calls(shared).and_then(|()| self.check_messages(shared));
        self.blame_departure(verdict)
    }

    fn check_calls(&self, shared: &mut Shared<M>) -> Result<(), Fault> {
        if let Some(known) =
            self.departures.elsewhere.as_ref().filter(|known| self.made > known.unaffected)
            && self
                .calls
                .iter()
                .rev()
                .take((self.made - known.unaffected) as usize)
                .any(Option::is_some)
            && shared.is_due(known.due)
        {
            return Err(known.fault.clone());
        }
        for window in &self.windows {
            for peer in self.needed(window, false) {
                let undone = || format!("making call #{}", window.position.call + 1);
                self.check_peer(peer, window.position.call, undone, shared)?;
            }
        }
        Ok(())
    }

    fn check_messages(&mut self, shared: &mut Shared<M>) -> Result<(), Fault> {
        let mut unwanted = Vec::new();
        for (key, transfer) in &self.post.transfers {
            match self.check_message(transfer, shared) {
                // No rank depends on a receive that has no message, and that nobody waits for.
                Err(fault) if transfer.is_idle() => unwanted.push((key, fault)),
                verdict => verdict?,
            }
        }
        unwanted.into_iter().for_each(|(key, fault)| self.post.end(key, Err(fault), shared));
        Ok(())
    }

    fn check_message(&self, transfer: &Transfer<M>, shared: &mut Shared<M>) -> Result<(), Fault> {
        let Transfer { message, state, .. } = transfer;
        if !transfer.needs_its_peer() {
            return Ok(());
        }
        if let Some(known) =
            self.departures.elsewhere.as_ref().filter(|known| shared.is_due(known.due))
        {
            return Err(known.fault.clone());
        }
        let verb = if matches!(state, State::Offered | State::Sending(_)) {
            "receiving"
        } else {
            "sending"
        };
        let undone = || format!("{verb} a message with tag {}", message.tag);
        let members = self.seat.iter().flat_map(|seat| seat.members.iter().copied());
        let (me, mut verdict) = (shared.me, Ok(()));
        let others = members.filter(|&peer| message.peer.is_none() && peer != me);
        // A receive from any rank fails only when all the others are gone.
        for peer in message.peer.into_iter().chain(others) {
            verdict = self.check_peer(peer, u64::MAX, undone, shared);
            if verdict.is_ok() || message.peer.is_some() {
                return verdict;
            }
        }
        verdict.map_err(|last| self.departures.death.clone().unwrap_or(last))
    }

    /// Fails if `peer` has gone without doing what is `undone`, by `call` at the latest.
    fn check_peer(
        &self,
        peer: u32,
        call: u64,
        undone: impl Fn() -> String,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let closed = self.channels.get(&peer).and_then(|channel| channel.closed.as_ref());
        let link = shared.links.by_peer.get(&peer);
        let left = |how, cause: Option<&Fault>| match cause {
            Some(cause) => {
                let them = shared.roster.name(peer);
                cause
                    .clone()
                    .note(format_args!("after that failure, {them} left without {}", undone()))
            }
            None => self.left(peer, how, call, &undone(), shared),
        };
        let (fault, due) = match (link.and_then(|link| link.gone.as_ref()), closed) {
            (Some((Gone::Left, due)), _) => {
                (left("left cleanly", link.and_then(|link| link.cause.as_ref())), *due)
            }
            (_, Some((since, cause))) => (left("closed the group", cause.as_ref()), *since + GRACE),
            // What a dead rank sent may still be arriving.
            (Some(_), None) if link.is_some_and(|link| link.rail.is_some()) => return Ok(()),
            (Some((Gone::Cut(fault) | Gone::Lost(fault), due)), None) => (fault.clone(), *due),
            (None, None) => return Ok(()),
        };
        if shared.is_due(due) { Err(fault) } else { Ok(()) }
    }

    /// The fault of a `call` that needs `peer`, which has gone as `how` says. A rank that gave a reason
    /// for going is named instead, since it is the likelier cause.
    fn left(&self, peer: u32, how: &str, call: u64, undone: &str, shared: &Shared<M>) -> Fault {
        let told = self.departures.parting.as_ref();
        let told =
            told.filter(|(rank, from, _)| *from <= call && (call < u64::MAX || *rank == peer));
        let told = told.map(|(rank, _, why)| (*rank, "left", why.as_str()));
        let advice = "check that every rank makes the same number of calls";
        let (rank, how, note) = told.unwrap_or((peer, how, advice));
        let text = format!("{} {how} without {undone}", shared.roster.name(rank));
        Fault::new(FaultKind::RankLeft, text).blaming(rank).note(note)
    }

    /// Notes that the group is about to fail for a departure, if `verdict` says so.
    fn blame_departure(&mut self, verdict: Result<(), Fault>) -> Result<(), Fault> {
        verdict.inspect_err(|fault| {
            // A broken link has lost frames of any call.
            self.departures.unaffected = (fault.kind != FaultKind::Network).then(|| self.ended());
        })
    }

    fn announce_failure(&self, fault: &Fault, unaffected: Option<u64>, shared: &mut Shared<M>) {
        let known = self.departures.elsewhere.as_ref().map(|known| known.unaffected);
        if known.zip(unaffected).is_none_or(|(known, unaffected)| unaffected < known) {
            let notice = Notice::Failed { group: self.id, fault: fault.clone(), unaffected };
            shared.links.spread(&(self.id, unaffected), &notice);
        }
    }
}

impl FailureElsewhere {
    fn admit<M>(&mut self, has_data: bool, shared: &mut Shared<M>) -> Result<(), Fault> {
        if !has_data {
            return Err(self.fault.clone());
        }
        self.due = shared.now + LAST_CHANCE;
        Ok(())
    }
}
