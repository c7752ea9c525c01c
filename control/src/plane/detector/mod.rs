//! The control plane's protocol: who is alive, and the carrying of news.
//!
//! This file keeps the set of neighbours. Each rank stays connected to the next one round the circle
//! that is still there, so the rest hold together however many leave. A goodbye goes to the
//! neighbours only, since flooding all n of them would cost n² log n; it is flooded when a rank
//! inquires. A rank's first fate is its last.

mod gossip;
mod liveness;
pub(super) mod message;
mod topics;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::Fault;
use rustc_hash::{FxHashMap, FxHashSet};

use self::message::{Body, Gossip, Message, Unicast};
use self::topics::Topics;
use crate::Roster;
use crate::event::{Event, Request};

/// A rank that dies later than this after a failure is not taken to have exited because of it.
const EXITS_WITHIN: Duration = Duration::from_secs(10);

/// One rank's part in the protocol. It has no socket and reads no clock.
#[derive(Debug)]
pub struct FailureDetector {
    me: u32,
    roster: Arc<Roster>,
    dead_after: Option<Duration>,
    neighbours: BTreeMap<u32, Neighbour>,
    departed: FxHashMap<u32, Departure>,
    /// The failure that this rank, or a neighbour, has said that it would be leaving because of,
    /// and when it said so.
    causes: FxHashMap<u32, (Fault, Instant)>,
    /// Ranks whose connections have ended, and who have yet to show that they live.
    suspicions: BTreeMap<u32, Suspicion>,
    /// How often each rank has shown that it lives. A doubt cites the count that it has seen.
    incarnations: FxHashMap<u32, u64>,
    topics: Topics,
    /// How many floods this rank has announced, which makes their topics unique.
    announced: u64,
    /// How many letters for a stale neighbour have been flooded since the last heartbeat.
    detours: u32,
    /// Ranks that could not be made a neighbour. `None` until start-up has made the first ones.
    unreachable: Option<FxHashSet<u32>>,
    lingering: bool,
    next_beat: Instant,
    next_tick: Instant,
    outputs: VecDeque<Output>,
}

#[derive(Debug)]
struct Neighbour {
    /// When it last showed life, by any way.
    last_heard: Instant,
    /// Whether all ranks have been asked about it since.
    suspected: bool,
    /// Whether its own connection is silent, so that letters should go another way.
    stale: bool,
    path: String,
    /// A relayed connection's end may be the relay's, and so says nothing of the neighbour.
    relayed: bool,
    lingering: bool,
}

#[derive(Debug)]
struct Suspicion {
    since: Instant,
    /// What is announced if the rank shows no life.
    verdict: Fault,
    /// Whether it is still another rank's to judge.
    indirect: bool,
}

/// How a rank went out of the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Departure {
    Left,
    Lost,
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
    Unicast(u32, Unicast),
}

impl FailureDetector {
    /// The watch of rank `me`, with no neighbours yet.
    pub fn new(me: u32, roster: Arc<Roster>, dead_after: Option<Duration>, now: Instant) -> Self {
        Self {
            me,
            next_beat: now + roster.heartbeat,
            next_tick: now + roster.heartbeat,
            roster,
            dead_after,
            neighbours: BTreeMap::new(),
            departed: FxHashMap::default(),
            causes: FxHashMap::default(),
            suspicions: BTreeMap::new(),
            incarnations: FxHashMap::default(),
            topics: Topics::default(),
            announced: 0,
            detours: 0,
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
        self.departed.contains_key(&rank)
    }

    /// A control connection to `peer` is up.
    pub fn connected(&mut self, peer: u32, path: String, relayed: bool, now: Instant) {
        let (suspected, stale, lingering) = (false, false, false);
        let neighbour = Neighbour { last_heard: now, suspected, stale, path, relayed, lingering };
        self.neighbours.insert(peer, neighbour);
        if !self.is_gone(peer) {
            self.causes.remove(&peer);
        }
        if let Some(cause) = self.recent_cause(self.me, now) {
            self.send(peer, Body::Cause(Some(cause)));
        }
        if self.departed.get(&self.me) == Some(&Departure::Left) {
            self.send(peer, Body::Goodbye);
        }
        if self.is_gone(peer) || self.is_gone(self.me) {
            return self.drop_neighbour(peer);
        }
        // A doubt that never reached this rank must not stand in for a later one.
        self.incarnations.insert(self.me, self.incarnation_of(self.me).saturating_add(1));
        self.send(peer, self.heartbeat());
        if self.lingering {
            self.send(peer, Body::Lingering);
        }
    }

    /// The control connection to `peer` has ended.
    pub fn disconnected(&mut self, peer: u32, now: Instant) {
        match self.neighbours.remove(&peer) {
            Some(Neighbour { relayed: true, .. }) => self.unreachable(peer),
            Some(Neighbour { path, .. }) => self.suspect_disconnected(peer, &path, now),
            None => {}
        }
    }

    /// A neighbour has spoken.
    pub fn received(&mut self, peer: u32, Message(body): Message, now: Instant) {
        let Some(neighbour) = self.neighbours.get_mut(&peer) else { return };
        neighbour.stale = false;
        neighbour.lingering |= matches!(body, Body::Lingering);
        self.mark_alive(peer, now);
        let size = self.roster.size();
        // A rank that has been given up may wake, but must not disturb the rest.
        let counts = |rank: u32| rank < size && self.departed.get(&rank) != Some(&Departure::Lost);
        match body {
            Body::Heartbeat { incarnation } => self.note_incarnation(peer, incarnation),
            Body::Cause(cause) => self.note_cause(peer, cause, now),
            Body::Goodbye => self.mark_left(peer),
            Body::Flood { topic, from, gossip } if counts(from) => {
                self.on_flood(topic, from, gossip, peer, now)
            }
            Body::Routed { from, to, unicast } if counts(from) && to < size => {
                self.route(from, to, unicast)
            }
            Body::Reply { topic, from, notice } if counts(from) => self.reply(topic, from, notice),
            _ => {}
        }
    }

    /// Carries out an engine's request, unless it is for a link, whose peer and attempt are then returned.
    pub fn request(&mut self, request: Request, now: Instant) -> Option<(u32, u32)> {
        match request {
            Request::Link { peer, attempt } => return Some((peer, attempt)),
            Request::Unicast { peer, notice } => self.unicast(peer, Unicast::Notice(notice)),
            Request::Flood { topic, notice } => self.start_flood(topic, Gossip::Notice(notice)),
            Request::Inquire(rank) => self.inquire(rank),
            Request::Cause(cause) => {
                self.note_cause(self.me, cause, now);
                self.send_to_all(Body::Cause(self.cause(self.me)));
            }
            Request::Suspect { peer, path } => self.suspect(peer, &path, now),
            Request::Quit(fault) => self.declare_dead(self.me, fault),
            Request::Reply { topic, notice } => self.reply(topic, self.me, notice),
        }
        None
    }

    /// Asks all ranks whether `rank`, which does not answer, has said goodbye.
    pub fn inquire(&mut self, rank: u32) {
        if !self.is_gone(rank) {
            self.announce(self.me, Gossip::Inquiry { rank });
        }
    }

    /// Start-up has made its connections. From now on the watch asks for those that it lacks.
    pub fn started(&mut self) {
        self.unreachable.get_or_insert_default();
    }

    /// No control connection to `peer` could be made.
    pub fn unreachable(&mut self, peer: u32) {
        if self.unreachable.as_mut().is_some_and(|unreachable| unreachable.insert(peer)) {
            self.repair_ring();
        }
    }

    /// Tells the neighbours that this rank is waiting only for them to finish.
    pub fn linger(&mut self) {
        self.lingering = true;
        self.send_to_all(Body::Lingering);
    }

    /// Whether every neighbour has finished.
    pub fn is_last(&self) -> bool {
        self.neighbours.values().all(|neighbour| neighbour.lingering)
    }

    /// Says goodbye to every neighbour.
    pub fn leave(&mut self) {
        self.departed.entry(self.me).or_insert(Departure::Left);
        for peer in std::mem::take(&mut self.neighbours).into_keys() {
            self.send(peer, Body::Goodbye);
            self.outputs.push_back(Output::Close(peer));
        }
    }

    /// Connects to the next rank round the circle that may be there, if it is not a neighbour.
    fn repair_ring(&mut self) {
        let Some(unreachable) = &self.unreachable else { return };
        let size = self.roster.size();
        let mut others = (1..size).map(|distance| (self.me + distance) % size);
        let next = others.find(|rank| !self.is_gone(*rank) && !unreachable.contains(rank));
        let active = !self.is_gone(self.me) && !self.lingering;
        let missing = next.filter(|next| active && !self.neighbours.contains_key(next));
        self.outputs.extend(missing.map(Output::Connect));
    }

    fn note_cause(&mut self, rank: u32, cause: Option<Fault>, now: Instant) {
        let size = self.roster.size();
        match cause {
            Some(fault) => self.causes.insert(rank, (fault.sanitized().within(size), now)),
            None => self.causes.remove(&rank),
        };
    }

    fn cause(&self, rank: u32) -> Option<Fault> {
        self.causes.get(&rank).map(|(fault, _)| fault.clone())
    }

    fn recent_cause(&self, rank: u32, now: Instant) -> Option<Fault> {
        let recent = self.causes.get(&rank).filter(|(_, since)| now < *since + EXITS_WITHIN);
        recent.map(|(fault, _)| fault.clone())
    }

    fn mark_left(&mut self, rank: u32) {
        if rank != self.me && !self.is_gone(rank) {
            self.departed.insert(rank, Departure::Left);
            self.emit(Event::Left { peer: rank, cause: self.cause(rank) });
        }
        self.drop_neighbour(rank);
    }

    fn send(&mut self, peer: u32, body: Body) {
        self.outputs.push_back(Output::Send(peer, Message(body)));
    }

    fn send_to_all(&mut self, body: Body) {
        let send = |&peer| Output::Send(peer, Message(body.clone()));
        self.outputs.extend(self.neighbours.keys().map(send));
    }

    fn emit(&mut self, event: Event) {
        self.outputs.push_back(Output::Event(event));
    }

    fn drop_neighbour(&mut self, peer: u32) {
        self.suspicions.remove(&peer);
        if self.neighbours.remove(&peer).is_some() {
            self.outputs.push_back(Output::Close(peer));
        }
    }
}
