//! Which ranks an operation is waiting for, by a progress report, and the words for that.

use ringway_base::{Fault, FaultKind, text};

use super::context::Context;
use super::progress::{ProgressReport, RankProgress};
use super::timers::Timer;
use crate::exec::{GroupView, MessageWait, Wait};
use crate::memory::Memory;
use ringway_base::RankSet;

/// No rank in particular is late for a receive from any rank.
pub fn is_from_any(wait: Wait) -> bool {
    matches!(wait, Wait::Message(MessageWait { peer: None, .. }))
}

/// The rows of the ranks that keep `wait` waiting.
pub fn late(
    report: &ProgressReport,
    wait: Wait,
    me: u32,
) -> impl Iterator<Item = (RankSet, &RankProgress)> {
    report.rows.iter().filter_map(move |(ranks, progress)| {
        let mut ranks = match wait {
            Wait::Call(call, _) => progress.is_late_for(call).then(|| ranks.clone()),
            Wait::Message(MessageWait { matched: true, .. }) => None,
            Wait::Message(MessageWait { peer: Some(peer), .. }) => {
                ranks.contains(peer).then(|| RankSet::from_iter([peer]))
            }
            Wait::Message(_) => Some(ranks.clone()),
        }?;
        ranks.remove(me);
        (!ranks.is_empty()).then_some((ranks, progress))
    })
}

/// The ranks that are late for `wait` or did not answer, and a line on each set of them.
pub fn explain(report: &ProgressReport, wait: Wait, cx: &Context) -> (RankSet, Vec<String>) {
    let mut whom = report.unanswered.clone();
    whom.retain(|rank| match wait {
        Wait::Message(message) => message.peer == Some(rank),
        Wait::Call(..) => rank != cx.me,
    });
    let silence = (!whom.is_empty()).then(|| {
        format!("{}: no answer, so stopped, cut off or gone", cx.roster.names(whom.iter()))
    });
    let mut notes = Vec::new();
    for (ranks, progress) in late(report, wait, cx.me).filter(|_| !is_from_any(wait)) {
        notes.push(progress.describe(&ranks, &cx.roster));
        ranks.iter().for_each(|rank| whom.insert(rank));
    }
    notes.extend(silence);
    (whom, notes)
}

/// The peers that `wait` needs next, in order. They may well be waiting too.
pub fn next_peers(wait: Wait, group: &GroupView<impl Memory>) -> Vec<u32> {
    match wait {
        Wait::Call(..) => group.awaited_peers().unwrap_or_default().1,
        Wait::Message(message) => Vec::from_iter(message.peer),
    }
}

/// The fault of an operation whose deadline has passed.
pub fn timed_out(
    wait: Wait,
    timer: Timer,
    report: Option<&ProgressReport>,
    group: &GroupView<impl Memory>,
    cx: &Context,
) -> Fault {
    let (me, roster) = (cx.me, &cx.roster);
    let awaits_memory = match wait {
        Wait::Call(..) => group.call_awaiting_memory().is_some(),
        Wait::Message(_) => group.message_awaits_memory(),
    };
    let rows = || report.into_iter().flat_map(|report| late(report, wait, me));
    let late: RankSet = rows().flat_map(|(ranks, _)| Vec::from_iter(ranks.iter())).collect();
    let (cause, rank) = match wait {
        _ if awaits_memory => (format!("{} was waiting for its GPU", cx.my_name()), Some(me)),
        Wait::Message(MessageWait { peer, tag, receiving, .. }) => {
            let whom = peer.map_or("any rank".into(), |peer| roster.name(peer));
            let verb = if receiving { "send" } else { "receive" };
            (format!("rank {me} was waiting for {whom} to {verb} a message with tag {tag}"), peer)
        }
        Wait::Call(..) if late.is_empty() => (
            format!("rank {me} was waiting for {}", roster.names(next_peers(wait, group))),
            report.and_then(|report| report.unanswered.iter().find(|&rank| rank != me)),
        ),
        Wait::Call(..) => {
            let is_absent = rows().all(|(_, progress)| progress.awaits_memory.is_none());
            let verb = if is_absent { "made" } else { "done its part in" };
            (format!("{} had not {verb} the call", roster.names(late.iter())), late.iter().next())
        }
    };
    let limit = text::duration(timer.timeout().unwrap_or_default());
    let fault = Fault {
        rank,
        ..Fault::new(FaultKind::Timeout, format!("timed out after {limit}: {cause}"))
    };
    let notes = report.map(|report| explain(report, wait, cx).1).unwrap_or_default();
    notes.into_iter().fold(fault, Fault::note).note(
        "no rank that it needs is known to be dead; if one is only slow, have it call `busy`, or raise RINGWAY_TIMEOUT or the call's own limit",
    )
}
