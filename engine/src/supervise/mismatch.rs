//! Ranks that gave different arguments to one operation.
//!
//! Once two ranks have been found to differ in a call, the group stops. Its operations are held back for a
//! moment, while one rank asks all members for that call. Every rank's error then shows all the calls.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind};

use super::context::Context;
use super::notice::Notice;
use super::poll::{self, Poll};
use super::progress::RankProgress;
use crate::exec::{GroupView, Mismatch, Subject};
use crate::memory::Memory;
use crate::signature::Signature;
use ringway_base::RankSet;

/// How long operations may be held back. The error then shows only the two calls.
const LONGEST: Duration = Duration::from_secs(2);
/// How long ranks that had not made the call get before they are asked a second time.
const SECOND_CHANCE: Duration = Duration::from_millis(250);
/// How many different calls, and how many of the calls before, an error shows.
const MAX_VERSIONS: usize = 8;
const MAX_EARLIER: u64 = 3;

/// Finding out what all members made of one call.
pub struct MismatchCheck {
    call: u64,
    /// When this rank is to ask, unless another has.
    ask_at: Option<Instant>,
    poll: Option<Poll<RankProgress>>,
    asked_before: bool,
    until: Instant,
}

impl MismatchCheck {
    /// `None` if the group has only the two ranks that are known to differ.
    pub fn open(call: u64, group: &GroupView<impl Memory>, cx: &Context) -> Option<Self> {
        let members = group.members().filter(|members| members.size() > 2)?;
        let ask_at = Some(cx.now + poll::stagger(members.rank(), members.size(), LONGEST / 4));
        let cancelled = group.cancelled().into_iter().flatten();
        let deadlines = cancelled.filter_map(|&id| cx.timers.get(id, group).deadline());
        let until = deadlines.fold(cx.now + LONGEST, Instant::min);
        cx.tick_soon();
        Some(Self { call, ask_at, poll: None, asked_before: false, until })
    }

    /// Makes sure that an operation that begins now is not held back beyond its timeout.
    pub fn end_within(&mut self, timeout: Duration, cx: &Context) {
        self.until = self.until.min(cx.now + timeout.min(LONGEST));
        cx.tick_at(self.until);
    }

    /// Notes that another rank is asking, so that this one need not.
    pub fn note_asked(&mut self) {
        self.ask_at.take_if(|_| self.poll.is_none());
    }

    pub fn poll(&mut self) -> Option<&mut Poll<RankProgress>> {
        self.poll.as_mut()
    }

    /// Asks the members when that is due. Returns whether the check is over.
    pub fn tick(&mut self, group: &GroupView<impl Memory>, cx: &mut Context) -> bool {
        let call = self.call;
        if let Some(members) = group.members()
            && self.ask_at.take_if(|when| cx.is_due(*when)).is_some()
        {
            let ask = |topic, whom| Notice::AskProgress {
                topic,
                whom,
                group: group.id(),
                call: Some(call),
            };
            let own = cx.progress(Some(group), Some(call), None, false);
            self.asked_before = self.poll.is_some();
            self.poll = Some(Poll::open(members.set().clone(), own, LONGEST / 3, cx, ask));
        }
        let mut is_over = cx.is_due(self.until);
        if let Some(poll) =
            self.poll.as_ref().filter(|poll| self.ask_at.is_none() && poll.is_over(cx))
        {
            is_over |=
                self.asked_before || poll.result().0.iter().all(|(_, rank)| rank.has_made(call));
            self.ask_at = Some(cx.now + SECOND_CHANCE);
            cx.tick_at(cx.now + SECOND_CHANCE);
        }
        is_over
    }

    /// The fault that sets all the answers side by side, unless they show no difference.
    pub fn finding(&self, group: &GroupView<impl Memory>, cx: &Context) -> Option<Fault> {
        let (answers, missing) = self.poll.as_ref()?.result();
        let (mut versions, mut absent) = (BTreeMap::<_, RankSet>::new(), RankSet::default());
        for (rank, progress) in answers {
            match (progress.has_made(self.call), progress.call) {
                (true, Some(call)) => versions.entry(call.to_words()).or_default().insert(*rank),
                (true, None) => {}
                (false, _) => absent.insert(*rank),
            }
        }
        let versions =
            versions.into_iter().map(|(words, ranks)| (ranks, Signature::from_words(words)));
        let mut versions: Vec<_> = versions.collect();
        versions.sort_by_key(|(ranks, _)| (usize::MAX - ranks.len(), ranks.iter().next()));
        let odd = match &versions[..] {
            [] | [_] => return None,
            [(many, _), (one, _)] if many.len() > 1 && one.len() == 1 => one.iter().next(),
            _ => None,
        };
        let rest: RankSet =
            versions.iter().skip(MAX_VERSIONS).flat_map(|(ranks, _)| ranks.iter()).collect();
        let others = [
            (&rest, "made yet other calls"),
            (&absent, "had not made the call"),
            (missing, "did not answer"),
        ];
        let others = others.into_iter().filter(|(ranks, _)| !ranks.is_empty());
        let lines = others.map(|(ranks, what)| format!("{} {what}", cx.roster.names(ranks.iter())));
        versions.truncate(MAX_VERSIONS);
        Some(Fault { rank: odd, ..tabulate(self.call, &versions, lines.collect(), group, cx) })
    }
}

/// The fault for a mismatch between two ranks; and its call, if other ranks may have a part in that.
pub fn describe(
    mismatch: Mismatch,
    group: &GroupView<impl Memory>,
    cx: &Context,
) -> (Fault, Option<u64>) {
    let Mismatch { peer, subject, ours, theirs } = mismatch;
    let (me, them) = (cx.my_name(), cx.roster.name(peer));
    let fault = |text| Fault::new(FaultKind::Mismatch, text);
    let fault = match subject {
        _ if ours.differs_in_order(&theirs) => {
            fault(format!("{me} and {them} listed the members of the subgroup in different orders"))
                .note("all members must pass the same list")
        }
        Subject::Message { tag } => {
            let what = ours.difference(&theirs);
            fault(format!("the two ends differ in the {what} of a message with tag {tag}"))
                .note(format_args!("{them} sent {theirs}"))
                .note(format_args!("{me} expected {ours}"))
        }
        Subject::Call(call) if ours == Signature::refused() => {
            let why = group.calls().refusal(call).unwrap_or("its arguments were wrong");
            fault(format!("call #{} was refused on {me}: {why}", call + 1))
                .blaming(cx.me)
                .note(format_args!("{them} called {theirs}"))
        }
        Subject::Call(call) if ours.against(theirs) == theirs => {
            fault(format!("the ranks differ in the counts of call #{}", call + 1))
                .note(format_args!("{them} sends {theirs}"))
                .note(format_args!("{me} expects {ours}"))
        }
        Subject::Call(call) => {
            let mut sides = [(cx.me, ours), (peer, theirs)];
            sides.sort_by_key(|&(rank, _)| rank);
            let sides = sides.map(|(rank, call)| (RankSet::from_iter([rank]), call));
            let disputed = (!ours.is_pairwise() && !theirs.is_pairwise()).then_some(call);
            return (tabulate(call, &sides, Vec::new(), group, cx), disputed);
        }
    };
    (fault, None)
}

/// The fault of ranks that made these different `versions` of a call.
fn tabulate(
    call: u64,
    versions: &[(RankSet, Signature)],
    others: Vec<String>,
    group: &GroupView<impl Memory>,
    cx: &Context,
) -> Fault {
    let difference = versions[0].1.difference(&versions[1].1);
    let text = format!("the ranks differ in the {difference} of call #{}", call + 1);
    let names: Vec<_> = versions.iter().map(|(ranks, _)| cx.roster.names(ranks.iter())).collect();
    let width = names.iter().map(String::len).max().unwrap_or(0);
    let rows = names
        .iter()
        .zip(versions)
        .map(|(names, (_, call))| format!("{names:width$} called {call}"));
    let earlier = group.calls().recent(call, MAX_EARLIER);
    let earlier: Vec<_> = earlier.map(|(number, call)| format!("#{number} {call}")).collect();
    let earlier = (!earlier.is_empty())
        .then(|| format!("before it, rank {} made {}", cx.me, earlier.join("; ")));
    rows.chain(others)
        .chain(earlier)
        .fold(Fault::new(FaultKind::Mismatch, text), Fault::note)
        .note("all ranks of a group must make the same calls in the same order")
}
