//! Spreading suspicions, verdicts and goodbyes to all ranks.
//!
//! A rank passes each item on to its neighbours once, in a batch with whatever else it has learnt meanwhile. So the loss
//! of many ranks costs about as many messages as the loss of one. Only the first few verdicts of such a time keep their
//! text, and the others travel as a set of ranks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::{Fault, MAX_WORLD, RankSet, codec};
use rustc_hash::FxHashSet;

use super::message::{Body, Item, News};
use super::pacer::Pacer;
use super::{FailureDetector, MAX_NOTICE_BYTES};
use crate::event::Event;

/// How many verdicts of one series of batches keep their text, and how many suspicions keep theirs.
const MAX_DETAILED: u32 = 16;
/// Enough for several items about every rank of the largest job.
const MAX_SEEN: usize = 4 * MAX_WORLD as usize;
/// An inquiry is not repeated within this time.
const INQUIRY_TIME: Duration = Duration::from_secs(1);

/// The news that a rank has yet to pass on.
#[derive(Debug, Default)]
pub(super) struct Outgoing {
    items: Vec<Item>,
    lost_together: Option<(RankSet, Fault)>,
    /// The neighbour that all of it came from, if there is one such.
    source: Option<u32>,
    pacer: Pacer,
    /// Whether it has a verdict of this rank's own, which would be lost if the rank exited now.
    has_own_verdict: bool,
    verdicts: u32,
    suspicions: u32,
}

/// Keys of the latest items that a rank has passed on, and of as many before them.
#[derive(Debug, Default)]
pub(super) struct Seen(FxHashSet<u64>, FxHashSet<u64>);

impl Seen {
    /// Returns whether `key` is new.
    fn insert(&mut self, key: u64) -> bool {
        if self.0.len() == MAX_SEEN {
            self.1 = std::mem::take(&mut self.0);
        }
        !self.1.contains(&key) && self.0.insert(key)
    }
}

impl Outgoing {
    /// When the next batch is due, if it is being held.
    pub(super) fn due(&self) -> Option<Instant> {
        self.pacer.due().filter(|_| !self.is_empty())
    }

    fn is_empty(&self) -> bool {
        self.items.is_empty() && self.lost_together.is_none()
    }

    fn note_source(&mut self, source: u32) {
        self.source =
            if self.is_empty() { Some(source) } else { self.source.filter(|&one| one == source) };
    }
}

impl FailureDetector {
    /// Spreads news of this rank's own, unless another rank has spread the same.
    pub(super) fn announce(&mut self, news: News) {
        let item = Item { from: self.me, news };
        if self.is_new(&item) {
            self.pass_on(item, self.me);
        }
    }

    /// Asks all ranks whether `rank`, which does not answer, has said goodbye, unless some rank has just asked.
    pub fn inquire(&mut self, rank: u32, now: Instant) {
        let last = self.inquiries.get(&rank).copied();
        if !self.is_gone(rank) && last.is_none_or(|(_, when)| when + INQUIRY_TIME <= now) {
            let number = last.map_or(0, |(number, _)| number.wrapping_add(1));
            self.inquiries.insert(rank, (number, now));
            self.announce(News::Inquiry { rank, number });
        }
    }

    /// The same, unless any rank has ever asked. After an outage many ranks would ask.
    pub fn inquire_once(&mut self, rank: u32, now: Instant) {
        if !self.inquiries.contains_key(&rank) {
            self.inquire(rank, now);
        }
    }

    /// Answers the last inquiry about a neighbour that has just said goodbye, if there has been one.
    pub(super) fn answer_inquiry(&mut self, rank: u32) {
        if let Some(&(number, _)) = self.inquiries.get(&rank) {
            self.announce_left(rank, number);
        }
    }

    /// Takes a neighbour's batch.
    pub(super) fn on_news(&mut self, items: &[Item], source: u32, now: Instant) {
        for item in items {
            if self.counts(item.from) && self.is_new(item) {
                self.on_item(item.clone(), source, now);
            }
        }
    }

    /// Spreads a verdict and records it.
    pub(super) fn on_verdict(&mut self, from: u32, rank: u32, fault: Fault, source: u32) {
        let is_detailed = self.outgoing.verdicts < MAX_DETAILED || rank == self.me;
        if !is_detailed {
            return self.on_lost_together(RankSet::from_iter([rank]), fault, source);
        }
        self.outgoing.verdicts += 1;
        self.outgoing.has_own_verdict |= source == self.me;
        self.pass_on(
            Item { from, news: News::Lost { rank, fault: Box::new(fault.clone()) } },
            source,
        );
        self.mark_dead(rank, fault);
    }

    /// Sends the news that is held, if that is due or `is_urgent`.
    pub(super) fn flush_news(&mut self, is_urgent: bool, now: Instant) {
        let outgoing = &mut self.outgoing;
        let is_urgent = is_urgent | std::mem::take(&mut outgoing.has_own_verdict);
        if outgoing.is_empty() || !(is_urgent || outgoing.pacer.is_due(now)) {
            return;
        }
        outgoing.pacer.note_sent(now);
        let (mut items, source) = (std::mem::take(&mut outgoing.items), outgoing.source);
        if let Some((ranks, cause)) = outgoing.lost_together.take() {
            let news = News::LostTogether(Box::new((ranks.clone(), cause.clone())));
            items.push(Item { from: self.me, news });
            self.emit(Event::LostTogether { ranks, cause });
            self.repair_ring();
        }
        for batch in codec::batches(items, MAX_NOTICE_BYTES) {
            self.send_to_others(source, Body::News(Arc::from(batch)));
        }
    }

    /// Lets the next verdicts keep their text again, once there has been no news for a while.
    pub(super) fn end_series(&mut self, now: Instant) {
        if self.outgoing.pacer.is_quiet(now) {
            (self.outgoing.verdicts, self.outgoing.suspicions) = (0, 0);
        }
    }

    fn on_item(&mut self, Item { from, mut news }: Item, source: u32, now: Instant) {
        match news {
            News::Lost { rank, fault } => {
                if rank != self.me && fault.rank != Some(rank) && !self.is_gone(rank) {
                    self.note_cause(rank, Some(Fault::clone(&fault)), now);
                }
                return self.on_verdict(from, rank, fault.sanitized(), source);
            }
            News::LostTogether(lost) => {
                return self.on_lost_together(lost.0, lost.1.sanitized(), source);
            }
            News::Suspicion { ref mut verdict, .. } if self.outgoing.suspicions >= MAX_DETAILED => {
                *verdict = None
            }
            _ => {}
        }
        self.pass_on(Item { from, news: news.clone() }, source);
        match news {
            News::Suspicion { rank, seen, .. } if rank == self.me && !self.is_gone(rank) => {
                self.refute(seen)
            }
            // These answers have numbers of their own.
            News::Suspicion { rank, seen, .. } if self.has_left(rank) => {
                self.announce_left(rank, !seen)
            }
            News::Suspicion { rank, seen, verdict, .. } => {
                if self.incarnation_of(rank) <= seen {
                    self.suspected.insert(rank);
                }
                verdict
                    .into_iter()
                    .for_each(|verdict| self.on_suspicion(rank, seen, *verdict, now));
            }
            News::Alive { incarnation } => {
                self.note_incarnation(from, incarnation);
                self.mark_alive(from, now);
                self.neighbours.entry(from).and_modify(|neighbour| neighbour.closed = false);
            }
            News::Inquiry { rank, number } if self.has_left(rank) => {
                self.announce_left(rank, number)
            }
            News::Inquiry { rank, number } => {
                let latest = self.inquiries.get(&rank).map_or(number, |known| number.max(known.0));
                self.inquiries.insert(rank, (latest, now));
            }
            News::Left { rank, cause, .. } => {
                if !self.is_gone(rank) && rank != self.me {
                    self.note_cause(rank, cause.map(|cause| *cause), now);
                }
                self.mark_left(rank);
            }
            News::Unicast { from, to, unicast, .. } if to == self.me && self.counts(from) => {
                self.route(from, to, *unicast)
            }
            News::Unicast { .. } | News::Lost { .. } | News::LostTogether(_) => {}
        }
    }

    /// The engine hears of these ranks when the next batch goes, so that it gets few events.
    fn on_lost_together(&mut self, mut ranks: RankSet, cause: Fault, source: u32) {
        ranks.truncate(self.roster.size());
        let (mut ranks, cause) = (ranks.without(&self.gone), cause.within(self.roster.size()));
        if ranks.remove(self.me) {
            self.on_verdict(source, self.me, self.roster.lost_with(self.me, &cause), source);
        }
        if ranks.is_empty() {
            return;
        }
        self.gone.add_all(&ranks);
        self.lost.add_all(&ranks);
        self.suspicions.retain(|&rank, _| !ranks.contains(rank));
        self.last_cause = Some(cause.clone());
        let neighbours =
            Vec::from_iter(self.neighbours.keys().copied().filter(|&peer| ranks.contains(peer)));
        neighbours.into_iter().for_each(|peer| self.drop_dead_neighbour(peer));
        self.outgoing.note_source(source);
        self.outgoing.lost_together.get_or_insert((RankSet::default(), cause)).0.add_all(&ranks);
    }

    fn announce_left(&mut self, rank: u32, number: u64) {
        self.announce(News::Left { rank, number, cause: self.cause(rank).map(Box::new) });
    }

    fn pass_on(&mut self, item: Item, source: u32) {
        self.outgoing.suspicions +=
            u32::from(matches!(item.news, News::Suspicion { verdict: Some(_), .. }));
        self.outgoing.note_source(source);
        self.outgoing.items.push(item);
    }

    /// Whether an item is within the job, and has not been passed on. This notes that it now has been.
    fn is_new(&mut self, Item { from, news }: &Item) -> bool {
        let (kind, rank, number) = match *news {
            News::LostTogether(ref lost) => return !lost.0.without(&self.gone).is_empty(),
            News::Suspicion { rank, .. } | News::Inquiry { rank, .. } | News::Lost { rank, .. }
                if self.lost.contains(rank) =>
            {
                return false;
            }
            News::Suspicion { rank, seen, grounds, .. } => (grounds as u64, rank, seen),
            News::Alive { incarnation } => (4, *from, incarnation),
            News::Lost { rank, .. } => (5, rank, 0),
            News::Inquiry { rank, number } => (6, rank, number),
            News::Left { rank, number, .. } => (7, rank, number),
            News::Unicast { number, .. } => (8, *from, number),
        };
        rank < self.roster.size() && self.seen.insert(number << 24 | kind << 20 | u64::from(rank))
    }
}
