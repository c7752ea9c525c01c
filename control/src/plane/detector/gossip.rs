//! Three ways for an engine's notice to travel beyond the neighbours.
//!
//! - A flood reaches every rank that any path leads to, once for each topic.
//! - A reply goes back the way that a flood came, which is known to work. Replies are merged on their way.
//! - A unicast goes to the neighbour that is nearest to its destination in the ring of rank numbers. If no neighbour is
//!   nearer than this rank, it is spread with the news.

use std::sync::Arc;
use std::time::Instant;

use ringway_base::codec;

use super::message::{Body, News, Unicast};
use super::pacer::Pacer;
use super::{FailureDetector, MAX_NOTICE_BYTES, Output};
use crate::event::Event;

/// How many unicasts for stale neighbours or suspects may be spread in one heartbeat interval: by all ranks together, and
/// by one. The limits matter because every rank may be sending to one that has stopped or been cut off.
const FLOODS_PER_JOB: u32 = 256;
const MAX_FLOODED_UNICASTS: u32 = 8;
/// How many ranks may share one copy of a reply, and how long such a reply may be.
const MAX_SHARERS: usize = 1024;
const MAX_SHARED_BYTES: usize = 256;

/// The replies to one flood that a rank has yet to pass on.
#[derive(Debug, Default)]
pub(super) struct Replies {
    held: Vec<(Vec<u32>, Vec<u8>)>,
    pacer: Pacer,
}

impl Replies {
    /// When the next batch is due, if it is being held.
    pub(super) fn due(&self) -> Option<Instant> {
        self.pacer.due().filter(|_| !self.held.is_empty())
    }

    pub(super) fn is_over(&self, now: Instant) -> bool {
        self.held.is_empty() && self.pacer.is_quiet(now)
    }
}

impl FailureDetector {
    /// Sends a message to the rank `to`.
    pub(in crate::plane) fn unicast(&mut self, to: u32, unicast: Unicast) {
        self.route(self.me, to, unicast);
    }

    /// Forwards a flood to every neighbour but `upstream` and gives it to the engine, unless its topic has been seen.
    pub(super) fn flood(&mut self, topic: u64, from: u32, notice: Arc<[u8]>, upstream: u32) {
        if self.topics.insert(topic, upstream) {
            self.send_to_others(
                Some(upstream),
                Body::Flood { topic, from, notice: Arc::clone(&notice) },
            );
            if from != self.me {
                self.emit(Event::Notice { from, notice: notice.to_vec() });
            }
        }
    }

    /// Takes the reply that the ranks `from` have given to the flood of `topic`.
    pub(super) fn reply(&mut self, topic: u64, mut from: Vec<u32>, notice: Vec<u8>) {
        let sharers = if notice.len() <= MAX_SHARED_BYTES { MAX_SHARERS } else { 1 };
        from.truncate(sharers);
        from.retain(|&rank| self.counts(rank));
        match self.topics.upstream(topic) {
            Some(upstream) if upstream == self.me => {
                for from in from.into_iter().filter(|&rank| rank != upstream) {
                    self.emit(Event::Notice { from, notice: notice.clone() });
                }
            }
            Some(_) => {
                // Only the last reply may take this one in, since a rank's replies must keep their order.
                let held = &mut self.replies.entry(topic).or_default().held;
                match held.last_mut() {
                    Some((ranks, last))
                        if *last == notice && ranks.len() + from.len() <= sharers =>
                    {
                        ranks.extend(from)
                    }
                    _ => held.push((from, notice)),
                }
            }
            None => {}
        }
    }

    /// Sends the replies that are held, if that is due or `is_urgent`.
    pub(super) fn flush_replies(&mut self, is_urgent: bool, now: Instant) {
        let mut due = Vec::new();
        for (&topic, Replies { held, pacer }) in &mut self.replies {
            if !held.is_empty() && (is_urgent || pacer.is_due(now)) {
                pacer.note_sent(now);
                due.extend(
                    self.topics
                        .upstream(topic)
                        .map(|upstream| (topic, upstream, std::mem::take(held))),
                );
                held.clear();
            }
        }
        for (topic, upstream, held) in due {
            for replies in codec::batches(held, MAX_NOTICE_BYTES) {
                self.send(upstream, Body::Replies { topic, replies });
            }
        }
    }

    pub(super) fn route(&mut self, from: u32, to: u32, unicast: Unicast) {
        if to == self.me {
            if from != self.me {
                self.outputs.push_back(match unicast {
                    Unicast::Notice(notice) => Output::Event(Event::Notice { from, notice }),
                    _ => Output::Unicast(from, unicast),
                });
            }
            return;
        }
        if self.is_gone(to) {
            return;
        }
        let distance = |rank: u32| rank.abs_diff(to).min(self.roster.size() - rank.abs_diff(to));
        let usable = self.neighbours.iter().filter(|(_, neighbour)| !neighbour.stale);
        let nearest = usable.map(|(&peer, _)| peer).min_by_key(|&peer| distance(peer));
        match nearest.filter(|&peer| distance(peer) < distance(self.me)) {
            Some(peer) => self.send(peer, Body::Routed { from, to, unicast }),
            None => {
                let is_limited = self.neighbours.contains_key(&to) || self.suspected.contains(to);
                self.flooded_unicasts += u32::from(is_limited);
                let limit = (FLOODS_PER_JOB / self.roster.size()).clamp(1, MAX_FLOODED_UNICASTS);
                if !is_limited || self.flooded_unicasts <= limit {
                    self.spread(from, to, unicast);
                }
            }
        }
    }

    fn spread(&mut self, from: u32, to: u32, unicast: Unicast) {
        self.announced += 1;
        self.announce(News::Unicast {
            number: self.announced,
            from,
            to,
            unicast: Box::new(unicast),
        });
    }
}
