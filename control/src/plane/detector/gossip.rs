//! Three ways for a message to travel beyond the neighbours.
//!
//! - A flood reaches every rank that any path leads to, once for each topic.
//! - A reply goes back the way that a flood came, which is known to work.
//! - A unicast goes to the neighbour that is nearest to its destination in the ring of rank numbers. If no neighbour is
//!   nearer than this rank, it is flooded.

use std::sync::Arc;
use std::time::Instant;

use ringway_base::{codec, digest};

use super::message::{Body, Gossip, Unicast};
use super::{Departure, FailureDetector, Output};
use crate::event::Event;

/// How many unicasts for stale neighbours may be flooded in one heartbeat interval: by all ranks together, and by one.
/// The limits matter because every rank may be sending to one that has stopped or been cut off.
const FLOODS_PER_JOB: u32 = 256;
const MAX_FLOODED_UNICASTS: u32 = 8;

impl FailureDetector {
    /// Sends a message to the rank `to`.
    pub(in crate::plane) fn unicast(&mut self, to: u32, unicast: Unicast) {
        self.route(self.me, to, unicast);
    }

    /// Starts a flood, unless its topic has been seen before.
    pub(super) fn start_flood(&mut self, topic: u64, gossip: Gossip) {
        self.forward(topic, self.me, &Arc::new(gossip), self.me);
    }

    /// Starts a flood under a topic that is unique to this rank.
    pub(super) fn announce(&mut self, from: u32, gossip: Gossip) {
        self.announced += 1;
        let topic = digest(&codec::encode(&("own", self.me, self.announced)));
        self.forward(topic, from, &Arc::new(gossip), self.me);
    }

    /// Forwards a flood and then acts on it, unless its topic has been seen before.
    pub(super) fn on_flood(
        &mut self,
        topic: u64,
        from: u32,
        gossip: Arc<Gossip>,
        upstream: u32,
        now: Instant,
    ) {
        if !self.forward(topic, from, &gossip, upstream) {
            return;
        }
        let size = self.roster.size();
        match Arc::unwrap_or_clone(gossip) {
            Gossip::Suspicion { rank, seen, .. } if rank == self.me && !self.is_gone(rank) => {
                self.refute(seen)
            }
            Gossip::Alive { incarnation } => {
                self.note_incarnation(from, incarnation);
                self.mark_alive(from, now);
                self.neighbours.entry(from).and_modify(|neighbour| neighbour.closed = false);
            }
            Gossip::Lost { rank, fault } if rank < size => {
                if !self.is_gone(rank) && rank != self.me && fault.rank != Some(rank) {
                    self.note_cause(rank, Some(fault.clone()), now);
                }
                self.mark_dead(rank, fault.sanitized())
            }
            Gossip::Left { rank, cause } if rank < size => {
                if !self.is_gone(rank) && rank != self.me {
                    self.note_cause(rank, cause, now);
                }
                self.mark_left(rank);
            }
            Gossip::Inquiry { rank } | Gossip::Suspicion { rank, .. }
                if self.departed.get(&rank) == Some(&Departure::Left) =>
            {
                // All answers to one inquiry share a topic, so only the first one spreads.
                let cause = self.cause(rank);
                self.start_flood(!topic, Gossip::Left { rank, cause });
            }
            Gossip::Suspicion { rank, seen, verdict: Some(verdict) } if rank < size => {
                self.on_suspicion(rank, seen, verdict, now)
            }
            Gossip::Notice(notice) if from != self.me => self.emit(Event::Notice { from, notice }),
            Gossip::Unicast { to, unicast } if to == self.me => self.route(from, to, unicast),
            _ => {}
        }
    }

    pub(super) fn reply(&mut self, topic: u64, from: u32, notice: Vec<u8>) {
        match self.topics.upstream(topic) {
            Some(upstream) if upstream != self.me => {
                self.send(upstream, Body::Reply { topic, from, notice })
            }
            Some(_) if from != self.me => self.emit(Event::Notice { from, notice }),
            _ => {}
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
                self.flooded_unicasts += u32::from(self.neighbours.contains_key(&to));
                if self.flooded_unicasts
                    <= (FLOODS_PER_JOB / self.roster.size()).clamp(1, MAX_FLOODED_UNICASTS)
                    || !self.neighbours.contains_key(&to)
                {
                    self.announce(from, Gossip::Unicast { to, unicast });
                }
            }
        }
    }

    /// Forwards a flood to every neighbour but `upstream`, if its topic is new. Returns whether it was.
    fn forward(&mut self, topic: u64, from: u32, gossip: &Arc<Gossip>, upstream: u32) -> bool {
        let new = self.topics.insert(topic, upstream);
        let peers = self
            .neighbours
            .iter()
            .filter(|&(&peer, one)| new && peer != upstream && !one.monitored);
        for peer in Vec::from_iter(peers.map(|(&peer, _)| peer)) {
            self.send(peer, Body::Flood { topic, from, gossip: Arc::clone(gossip) });
        }
        new
    }
}
