//! Three ways for news to travel.
//!
//! - A flood reaches every rank that any path leads to, once for each topic.
//! - A reply goes back the way that a flood came, which is known to work.
//! - A letter for one rank goes to the neighbour nearest to it round the circle of ranks. Where no
//!   neighbour is nearer, it is flooded.

use std::time::Instant;

use ringway_base::{codec, digest};

use super::message::{Message, News, Said, Unicast};
use super::{FailureDetector, Fate, Output};
use crate::event::Event;

/// How many letters for stale neighbours are flooded in one heartbeat. Every rank may be writing to
/// one that has stopped.
const MAX_DETOURS: u32 = 16;

impl FailureDetector {
    /// Sends a letter to `to`.
    pub(in crate::plane) fn unicast(&mut self, to: u32, letter: Unicast) {
        self.route(self.me, to, letter);
    }

    /// Floods news of our own, unless its topic has been heard before.
    pub(super) fn start_flood(&mut self, topic: u64, news: News) {
        self.pass_on(topic, self.me, &news, self.me);
    }

    /// Floods news that no other rank could be flooding too.
    pub(super) fn announce(&mut self, from: u32, news: News) {
        self.announced += 1;
        let topic = digest(&codec::encode(&("own", self.me, self.announced)));
        self.pass_on(topic, from, &news, self.me);
    }

    /// Passes news on, then acts on it, unless its topic has been heard before.
    pub(super) fn hear_flood(
        &mut self,
        topic: u64,
        from: u32,
        news: News,
        bearer: u32,
        now: Instant,
    ) {
        if !self.pass_on(topic, from, &news, bearer) {
            return;
        }
        let size = self.roster.size();
        match news {
            News::Doubt { rank, seen, .. } if rank == self.me && !self.is_gone(rank) => {
                self.prove_life(seen)
            }
            News::Alive { proofs } => {
                self.count_proofs(from, proofs);
                self.lives(from, now);
            }
            News::Lost { rank, fault } if rank < size => self.lost(rank, fault.sanitized()),
            News::Left { rank, cause } if rank < size => {
                if !self.is_gone(rank) && rank != self.me {
                    self.note_cause(rank, cause, now);
                }
                self.left(rank);
            }
            News::Inquiry { rank } | News::Doubt { rank, .. }
                if self.fates.get(&rank) == Some(&Fate::Left) =>
            {
                // One answer for each inquiry, whoever gives it first.
                let cause = self.cause(rank);
                self.start_flood(!topic, News::Left { rank, cause });
            }
            News::Doubt { rank, seen, verdict: Some(verdict) } if rank < size => {
                self.hear_doubt(rank, seen, verdict, now)
            }
            News::Notice(notice) if from != self.me => self.emit(Event::Notice { from, notice }),
            News::Unicast { to, letter } if to == self.me => self.route(from, to, letter),
            _ => {}
        }
    }

    pub(super) fn reply(&mut self, topic: u64, from: u32, notice: Vec<u8>) {
        match self.topics.upstream(topic) {
            Some(bearer) if bearer != self.me => {
                self.send(bearer, Said::Reply { topic, from, notice })
            }
            Some(_) if from != self.me => self.emit(Event::Notice { from, notice }),
            _ => {}
        }
    }

    pub(super) fn route(&mut self, from: u32, to: u32, letter: Unicast) {
        if to == self.me {
            if from != self.me {
                self.outputs.push_back(match letter {
                    Unicast::Notice(notice) => Output::Event(Event::Notice { from, notice }),
                    _ => Output::Unicast(from, letter),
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
            Some(peer) => self.send(peer, Said::Routed { from, to, letter }),
            None => {
                self.detours += u32::from(self.neighbours.contains_key(&to));
                if self.detours <= MAX_DETOURS || !self.neighbours.contains_key(&to) {
                    self.announce(from, News::Unicast { to, letter });
                }
            }
        }
    }

    /// Returns whether the topic is new.
    fn pass_on(&mut self, topic: u64, from: u32, news: &News, bearer: u32) -> bool {
        let new = self.topics.insert(topic, bearer);
        for &peer in self.neighbours.keys().filter(|&&peer| new && peer != bearer) {
            let said = Said::Flood { topic, from, news: news.clone() };
            self.outputs.push_back(Output::Send(peer, Message(said)));
        }
        new
    }
}
