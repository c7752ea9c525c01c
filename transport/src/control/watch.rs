//! The control plane's protocol: who is alive, and the carrying of news.
//!
//! - Neighbours exchange heartbeats. One that falls silent, or whose connection ends without a
//!   goodbye, is declared dead, and that news is flooded. A rank's first fate is its last.
//! - A goodbye goes to the neighbours only, since flooding all n of them would cost n² log n. It is
//!   flooded when a rank that finds the leaver's port closed inquires.
//! - A message for one rank goes to the neighbour nearest to it round the circle of ranks. Where no
//!   neighbour is nearer, it is flooded.
//! - Each rank stays connected to the next one round the circle that is still there, so the rest
//!   hold together however many leave.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bincode::{Decode, Encode};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Event, Request};
use crate::dial::Purpose;
use crate::{Fault, FaultKind, Roster, codec, digest, text};

/// How many flooded topics are remembered, so as not to pass them on twice.
const MAX_TOPICS: usize = 4096;

/// One rank's part in the protocol. It has no socket and reads no clock.
#[derive(Debug)]
pub struct Watch {
    me: u32,
    roster: Arc<Roster>,
    dead_after: Option<Duration>,
    neighbours: BTreeMap<u32, Neighbour>,
    fates: FxHashMap<u32, Fate>,
    topics: FxHashSet<u64>,
    topic_order: VecDeque<u64>,
    /// How many floods this rank has started.
    floods: u64,
    /// Ranks that could not be made a neighbour. `None` until start-up has made the first ones.
    unreachable: Option<FxHashSet<u32>>,
    lingering: bool,
    next_beat: Instant,
    outputs: VecDeque<Output>,
}

#[derive(Debug)]
struct Neighbour {
    heard: Instant,
    path: String,
    /// A relayed connection's end may be the relay's, and so says nothing of the neighbour.
    relayed: bool,
    lingering: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Left,
    Lost,
}

/// What neighbours say to each other.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Message(Said);

#[derive(Clone, Debug, Encode, Decode)]
enum Said {
    Heartbeat,
    /// The sender is done, and stays only to relay for those who are not.
    Lingering,
    Goodbye,
    Flood {
        topic: u64,
        from: u32,
        news: News,
    },
    Routed {
        from: u32,
        to: u32,
        letter: Letter,
    },
}

#[derive(Clone, Debug, Encode, Decode)]
enum News {
    Lost {
        rank: u32,
        fault: Fault,
    },
    Left {
        rank: u32,
    },
    /// Has this rank left?
    Inquiry {
        rank: u32,
    },
    Notice(Vec<u8>),
    Letter {
        to: u32,
        letter: Letter,
    },
}

/// What one rank says to another.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Letter(pub(super) Contents);

#[derive(Clone, Debug, Encode, Decode)]
pub(super) enum Contents {
    Notice(Vec<u8>),
    /// The sender's dials are not getting through, so the receiver should try from its end.
    CallMe(Purpose),
    /// It has, and this is what it tried.
    CannotCall(Purpose, Vec<String>),
}

/// What the watch wants done.
#[derive(Debug)]
pub enum Output {
    /// Send this to a neighbour.
    Send(u32, Message),
    /// Close the connection to a neighbour, once what was sent to it has been written.
    Close(u32),
    /// Make a control connection to this rank.
    Connect(u32),
    /// Tell the engine.
    Event(Event),
    /// Act on a letter about connections, from this rank.
    Letter(u32, Letter),
}

impl Watch {
    /// The watch of rank `me`, with no neighbours yet.
    pub fn new(me: u32, roster: Arc<Roster>, dead_after: Option<Duration>, now: Instant) -> Self {
        Self {
            me,
            next_beat: now + roster.heartbeat,
            roster,
            dead_after,
            neighbours: BTreeMap::new(),
            fates: FxHashMap::default(),
            topics: FxHashSet::default(),
            topic_order: VecDeque::new(),
            floods: 0,
            unreachable: None,
            lingering: false,
            outputs: VecDeque::new(),
        }
    }

    /// The next thing to do.
    pub fn output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// Whether `rank` is known to have died or left.
    pub fn is_gone(&self, rank: u32) -> bool {
        self.fates.contains_key(&rank)
    }

    /// A control connection to `peer` is up.
    pub fn connected(&mut self, peer: u32, path: String, relayed: bool, now: Instant) {
        self.neighbours.insert(peer, Neighbour { heard: now, path, relayed, lingering: false });
        if self.lingering {
            self.send(peer, Said::Lingering);
        }
        if self.fates.get(&self.me) == Some(&Fate::Left) {
            self.send(peer, Said::Goodbye);
        }
        if self.is_gone(peer) || self.is_gone(self.me) {
            self.drop_neighbour(peer);
        }
    }

    /// The control connection to `peer` has ended.
    pub fn disconnected(&mut self, peer: u32) {
        let Some(Neighbour { path, relayed, .. }) = self.neighbours.remove(&peer) else { return };
        if relayed {
            self.unreachable(peer);
        } else {
            let text = format!("{} died, or exited without closing", self.roster.name(peer));
            let fault = Fault::new(FaultKind::RankLost, text)
                .note(format_args!("its connection to rank {} ended, over {path}", self.me))
                .note(
                    "see that rank's own output; if it has none, look for the OOM killer in dmesg",
                );
            self.declare_dead(peer, fault);
        }
    }

    /// A neighbour has spoken.
    pub fn received(&mut self, peer: u32, Message(said): Message, now: Instant) {
        let Some(neighbour) = self.neighbours.get_mut(&peer) else { return };
        neighbour.heard = now;
        let size = self.roster.size();
        match said {
            Said::Lingering => neighbour.lingering = true,
            Said::Goodbye => self.left(peer),
            Said::Flood { topic, from, news } if from < size => {
                self.flood(topic, from, news, Some(peer))
            }
            Said::Routed { from, to, letter } if from < size && to < size => {
                self.route(from, to, letter)
            }
            Said::Heartbeat | Said::Flood { .. } | Said::Routed { .. } => {}
        }
    }

    /// Carries out an engine's request, unless it is for a link, whose peer is then returned.
    pub fn request(&mut self, request: Request) -> Option<u32> {
        match request {
            Request::Link(peer) => return Some(peer),
            Request::Tell { peer, notice } => self.write(peer, Contents::Notice(notice)),
            Request::Spread { topic, notice } => {
                self.flood(topic, self.me, News::Notice(notice), None)
            }
        }
        None
    }

    /// Asks all ranks whether `rank`, whose port does not answer, has said goodbye.
    pub fn inquire(&mut self, rank: u32) {
        if !self.is_gone(rank) {
            self.announce(self.me, News::Inquiry { rank });
        }
    }

    /// Start-up has made its connections. From now on the watch asks for those that it lacks.
    pub fn started(&mut self) {
        self.unreachable.get_or_insert_default();
    }

    /// No control connection to `peer` could be made.
    pub fn unreachable(&mut self, peer: u32) {
        if self.unreachable.as_mut().is_some_and(|unreachable| unreachable.insert(peer)) {
            self.mend();
        }
    }

    /// Tells the neighbours that this rank is waiting only for them to finish.
    pub fn linger(&mut self) {
        self.lingering = true;
        let said = |&peer| Output::Send(peer, Message(Said::Lingering));
        self.outputs.extend(self.neighbours.keys().map(said));
    }

    /// Whether every neighbour has finished.
    pub fn is_last(&self) -> bool {
        self.neighbours.values().all(|neighbour| neighbour.lingering)
    }

    /// Says goodbye to every neighbour.
    pub fn leave(&mut self) {
        self.fates.entry(self.me).or_insert(Fate::Left);
        for peer in std::mem::take(&mut self.neighbours).into_keys() {
            self.send(peer, Said::Goodbye);
            self.outputs.push_back(Output::Close(peer));
        }
    }

    /// When [`tick`](Self::tick) should next be called.
    pub fn next_tick(&self) -> Instant {
        self.next_beat
    }

    /// Sends heartbeats, and judges silences.
    pub fn tick(&mut self, now: Instant) {
        let Some(overslept) = now.checked_duration_since(self.next_beat) else { return };
        self.next_beat = now + self.roster.heartbeat;
        let mut silent = Vec::new();
        for (&peer, neighbour) in &mut self.neighbours {
            // While this process was not running, it could not have heard anyone.
            neighbour.heard = (neighbour.heard + overslept).min(now);
            self.outputs.push_back(Output::Send(peer, Message(Said::Heartbeat)));
            if let Some(limit) = self.dead_after {
                // If the silence is a relay's, its own neighbours should be the first to say so.
                let limit = if neighbour.relayed { limit.saturating_mul(2) } else { limit };
                match limit.checked_sub(now - neighbour.heard).filter(|left| !left.is_zero()) {
                    Some(left) => self.next_beat = now + left.min(self.next_beat - now),
                    None => silent.push((peer, limit, neighbour.path.clone())),
                }
            }
        }
        for (peer, limit, path) in silent {
            let text =
                format!("{} has been silent for {}", self.roster.name(peer), text::duration(limit));
            let fault = Fault::new(FaultKind::RankLost, text)
                .note(format_args!("last heard by rank {} over {path}", self.me))
                .note("if it is paused in a debugger, set RINGWAY_DEAD_AFTER=none");
            self.declare_dead(peer, fault);
        }
        // Not at once on a goodbye: at the end of a job, all ranks would dial the ones just leaving.
        self.mend();
    }

    /// Sends a letter to `to`.
    pub(super) fn write(&mut self, to: u32, contents: Contents) {
        self.route(self.me, to, Letter(contents));
    }

    fn mend(&mut self) {
        let Some(unreachable) = &self.unreachable else { return };
        let size = self.roster.size();
        let mut others = (1..size).map(|distance| (self.me + distance) % size);
        let next = others.find(|rank| !self.is_gone(*rank) && !unreachable.contains(rank));
        let active = !self.is_gone(self.me) && !self.lingering;
        let missing = next.filter(|next| active && !self.neighbours.contains_key(next));
        self.outputs.extend(missing.map(Output::Connect));
    }

    fn declare_dead(&mut self, rank: u32, fault: Fault) {
        // The word of a rank that has itself been given up counts for nothing.
        if !self.is_gone(rank) && !self.is_gone(self.me) {
            let topic = digest(&codec::encode(&("lost", rank)));
            self.flood(topic, self.me, News::Lost { rank, fault: fault.blaming(rank) }, None);
        }
    }

    fn left(&mut self, rank: u32) {
        if rank != self.me && !self.is_gone(rank) {
            self.fates.insert(rank, Fate::Left);
            self.outputs.push_back(Output::Event(Event::Left { peer: rank }));
        }
        self.drop_neighbour(rank);
    }

    /// Floods news that no other rank could be flooding too.
    fn announce(&mut self, from: u32, news: News) {
        self.floods += 1;
        self.flood(digest(&codec::encode(&("own", self.me, self.floods))), from, news, None);
    }

    /// Passes news on, then acts on it, unless its topic has been heard before.
    fn flood(&mut self, topic: u64, from: u32, news: News, heard_from: Option<u32>) {
        if !self.topics.insert(topic) {
            return;
        }
        self.topic_order.push_back(topic);
        if self.topic_order.len() > MAX_TOPICS {
            self.topic_order.pop_front().map(|oldest| self.topics.remove(&oldest));
        }
        for &peer in self.neighbours.keys().filter(|&&peer| Some(peer) != heard_from) {
            let said = Said::Flood { topic, from, news: news.clone() };
            self.outputs.push_back(Output::Send(peer, Message(said)));
        }
        let size = self.roster.size();
        match news {
            News::Lost { rank, fault } if rank < size && !self.is_gone(rank) => {
                self.fates.insert(rank, Fate::Lost);
                self.drop_neighbour(rank);
                let fault = fault.sanitized();
                self.outputs.push_back(Output::Event(Event::Lost { peer: rank, fault }));
            }
            News::Left { rank } if rank < size => self.left(rank),
            News::Inquiry { rank } if self.fates.get(&rank) == Some(&Fate::Left) => {
                // One answer for each inquiry, whoever gives it first.
                self.flood(!topic, self.me, News::Left { rank }, None);
            }
            News::Notice(notice) if from != self.me => {
                self.outputs.push_back(Output::Event(Event::Notice { from, notice }));
            }
            News::Letter { to, letter } if to == self.me => self.route(from, to, letter),
            _ => {}
        }
    }

    fn route(&mut self, from: u32, to: u32, letter: Letter) {
        if to == self.me {
            if from != self.me {
                self.outputs.push_back(match letter.0 {
                    Contents::Notice(notice) => Output::Event(Event::Notice { from, notice }),
                    _ => Output::Letter(from, letter),
                });
            }
            return;
        }
        if self.is_gone(to) {
            return;
        }
        let distance = |rank: u32| rank.abs_diff(to).min(self.roster.size() - rank.abs_diff(to));
        let nearest = self.neighbours.keys().copied().min_by_key(|&peer| distance(peer));
        match nearest.filter(|&peer| distance(peer) < distance(self.me)) {
            Some(peer) => self.send(peer, Said::Routed { from, to, letter }),
            None => self.announce(from, News::Letter { to, letter }),
        }
    }

    fn send(&mut self, peer: u32, said: Said) {
        self.outputs.push_back(Output::Send(peer, Message(said)));
    }

    fn drop_neighbour(&mut self, peer: u32) {
        if self.neighbours.remove(&peer).is_some() {
            self.outputs.push_back(Output::Close(peer));
        }
    }
}
