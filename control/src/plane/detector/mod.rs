//! The failure detector: the control plane's protocol, as a state machine. This file keeps the set of neighbours,
//! `liveness` decides who is dead, `news` spreads that, and `gossip` carries the engines' notices.
//!
//! - Each rank stays connected to the next living rank in the ring of rank numbers, so the survivors stay connected
//!   however many ranks leave.
//! - A neighbour stays one while its connection is broken. Its messages are kept, and go over the next connection.
//! - A goodbye goes only to the neighbours, since flooding all n goodbyes would cost n² log n messages. It is flooded
//!   when some rank inquires.
//! - Once a rank is recorded as dead or as having left, that record never changes.

mod gossip;
mod liveness;
pub(super) mod message;
mod news;
mod pacer;
mod session;
mod topics;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::{Fault, RankSet};
use rustc_hash::{FxHashMap, FxHashSet};

use self::gossip::Replies;
use self::message::{Body, Message, Unicast};
use self::news::{Outgoing, Seen};
use self::session::Session;
use self::topics::Topics;
use crate::Roster;
use crate::event::{Event, Request};

/// A failure is blamed for a rank's exit only if the exit follows within this time.
const EXITS_WITHIN: Duration = Duration::from_secs(10);
/// A shrink leaves out no rank that has been silent for less than this, unless its deadline has come.
const LONG_PAUSE: Duration = Duration::from_secs(2);
/// The longest notice leaves room in a message for the ranks that it comes from.
const MAX_NOTICE_BYTES: usize = message::MAX_MESSAGE_BYTES - (8 << 10);

/// One rank's part in the protocol. It has no socket and reads no clock.
#[derive(Debug)]
pub struct FailureDetector {
    me: u32,
    roster: Arc<Roster>,
    dead_after: Option<Duration>,
    neighbours: BTreeMap<u32, Neighbour>,
    sessions: FxHashMap<u32, Session>,
    /// The ranks that have died or left, and those of them that have died.
    gone: RankSet,
    lost: RankSet,
    /// The verdicts that came with their text, and a verdict from the time of the last that came without.
    verdicts: FxHashMap<u32, Fault>,
    last_cause: Option<Fault>,
    /// The ranks that any rank suspects.
    suspected: RankSet,
    /// For each rank that has been inquired after, the number of the last inquiry and when it came.
    inquiries: FxHashMap<u32, (u64, Instant)>,
    outgoing: Outgoing,
    seen: Seen,
    /// By the topics of recent floods.
    replies: BTreeMap<u64, Replies>,
    /// For this rank, its neighbours and ranks that have gone: the failure to blame if that rank leaves or dies, and
    /// when it was recorded.
    causes: FxHashMap<u32, (Fault, Instant)>,
    /// Ranks that seem to have exited, and that have not yet shown that they are alive.
    suspicions: BTreeMap<u32, Suspicion>,
    /// The highest incarnation number seen for each rank. A suspicion cites the number that its author had seen.
    incarnations: FxHashMap<u32, u64>,
    topics: Topics,
    /// How many unicasts this rank has spread.
    announced: u64,
    /// How many unicasts for stale neighbours have been flooded since the last heartbeat.
    flooded_unicasts: u32,
    /// Ranks that could not be made a neighbour. `None` until start-up has made the first ones.
    unreachable: Option<FxHashSet<u32>>,
    /// The last rank that this one has dialled because it seemed to be cut off.
    reached_out_to: u32,
    lingering: bool,
    /// When this rank woke from a long pause, unless it has heard since that it still belongs to the job.
    woke: Option<Instant>,
    next_beat: Instant,
    next_tick: Instant,
    outputs: VecDeque<Output>,
}

#[derive(Debug)]
struct Neighbour {
    /// When the neighbour last showed that it is alive, by any route.
    last_heard: Instant,
    /// Whether a suspicion of it has been flooded since then.
    suspected: bool,
    /// When its own connection last delivered a message.
    last_received: Instant,
    /// Whether that connection is silent or has ended. Unicasts then take another route, and another is dialled.
    stale: bool,
    /// Whether a connection to it has ended as one does when its process exits. A new connection or a refutation
    /// clears this. Any other message does not, since it may have been sent before the exit.
    closed: bool,
    /// Whether it has no control connection, and is watched only while its link is being repaired.
    monitored: bool,
    /// Whether any message has come on its connection.
    has_spoken: bool,
    round_trip: Duration,
    path: String,
    /// Whether the connection is relayed. If so, its end may mean only that the relay died.
    relayed: bool,
    lingering: bool,
}

impl Neighbour {
    fn new(path: String, relayed: bool, now: Instant) -> Self {
        let (suspected, stale, closed, monitored, has_spoken, round_trip, lingering) =
            Default::default();
        Self {
            last_heard: now,
            suspected,
            last_received: now,
            stale,
            closed,
            monitored,
            has_spoken,
            round_trip,
            path,
            relayed,
            lingering,
        }
    }
}

#[derive(Debug)]
struct Suspicion {
    since: Instant,
    verdict: Verdict,
    /// Whether another rank raised the suspicion, and is still expected to decide it.
    indirect: bool,
}

/// The fault to announce if a rank does not refute a suspicion.
#[derive(Clone, Debug)]
enum Verdict {
    /// From a rank that it had spoken to, and so had told of any failure that it might exit on.
    Informed(Fault),
    /// From a rank that only saw a connection end.
    Uninformed(Fault),
}

/// What the failure detector asks its caller to do.
#[derive(Debug)]
pub enum Output {
    /// Send this to a neighbour.
    Send(u32, Message),
    /// Close the connection to a neighbour, once what was sent to it has been written.
    Close(u32),
    /// Make a control connection to this rank, in place of any that there is, and go on trying.
    Connect(u32),
    /// Stop trying.
    GiveUp(u32),
    /// Warn that messages for this neighbour are being dropped.
    Overflow(u32),
    /// Tell the engine.
    Event(Event),
    /// Act on a message from this rank about dialling.
    Unicast(u32, Unicast),
}

impl FailureDetector {
    /// The failure detector of rank `me`, with no neighbours yet.
    pub fn new(me: u32, roster: Arc<Roster>, dead_after: Option<Duration>, now: Instant) -> Self {
        Self {
            me,
            next_beat: now + roster.heartbeat,
            next_tick: now + roster.heartbeat,
            roster,
            dead_after,
            neighbours: BTreeMap::new(),
            sessions: FxHashMap::default(),
            gone: RankSet::default(),
            lost: RankSet::default(),
            verdicts: FxHashMap::default(),
            last_cause: None,
            suspected: RankSet::default(),
            inquiries: FxHashMap::default(),
            outgoing: Outgoing::default(),
            seen: Seen::default(),
            replies: BTreeMap::new(),
            causes: FxHashMap::default(),
            suspicions: BTreeMap::new(),
            incarnations: FxHashMap::default(),
            topics: Topics::default(),
            announced: 0,
            flooded_unicasts: 0,
            unreachable: None,
            reached_out_to: me,
            lingering: false,
            woke: None,
            outputs: VecDeque::new(),
        }
    }

    /// The next thing to do.
    pub fn output(&mut self, now: Instant) -> Option<Output> {
        if self.outputs.is_empty() {
            self.flush(false, now);
        }
        self.outputs.pop_front()
    }

    /// Whether `rank` is known to have died or left.
    pub fn is_gone(&self, rank: u32) -> bool {
        self.gone.contains(rank)
    }

    /// A control connection to `peer` is up.
    pub fn connected(&mut self, peer: u32, path: String, relayed: bool, now: Instant) {
        let lingering = self.neighbours.get(&peer).is_some_and(|known| known.lingering);
        self.neighbours.insert(peer, Neighbour { lingering, ..Neighbour::new(path, relayed, now) });
        self.suspicions.remove(&peer);
        self.sessions.entry(peer).or_default().rewind();
        self.write(peer);
        if let Some(cause) = self.recent_cause(self.me, now) {
            self.send(peer, Body::Cause(Some(cause)));
        }
        if self.has_left(self.me) {
            self.send_last(peer, Body::Goodbye);
        }
        // A rank that was cut off may not know of a verdict on either of the two.
        [peer, self.me].into_iter().for_each(|rank| self.send_verdict(peer, rank));
        if self.is_gone(peer) || self.is_gone(self.me) {
            return self.drop_neighbour(peer);
        }
        // Start a new incarnation. Otherwise a later suspicion could have the same topic as one that never reached this
        // rank, and be dropped as a duplicate.
        self.incarnations.insert(self.me, self.incarnation_of(self.me).saturating_add(1));
        self.send_heartbeat(peer);
        if self.lingering {
            self.send(peer, Body::Lingering);
        }
    }

    /// The control connection to `peer` has ended, in good order or with a reset.
    pub fn disconnected(&mut self, peer: u32, is_orderly: bool) {
        let (is_local, is_active) = (self.is_local(peer), !self.is_gone(self.me));
        if let Some(neighbour) = self.neighbours.get_mut(&peer) {
            neighbour.stale = true;
            neighbour.closed |= !neighbour.relayed && (is_orderly || is_local);
            self.outputs.extend(is_active.then_some(Output::Connect(peer)));
        }
    }

    /// Handles a message from a neighbour.
    pub fn received(&mut self, peer: u32, message: Message, now: Instant) {
        let Some(neighbour) = self.neighbours.get_mut(&peer) else { return };
        (neighbour.stale, neighbour.has_spoken, neighbour.last_received) = (false, true, now);
        neighbour.lingering |= matches!(message.body, Body::Lingering);
        self.mark_alive(peer, now);
        // What comes at once after a pause may have been sent long before.
        self.woke.take_if(|woke| *woke + self.roster.heartbeat < now);
        let session = self.sessions.entry(peer).or_default();
        let Some(body) = session.receive(message) else { return };
        if session.owes_acknowledgement() {
            self.send_heartbeat(peer);
        }
        match body {
            Body::Heartbeat { incarnation, .. } => {
                self.note_incarnation(peer, incarnation);
                self.write(peer);
            }
            Body::Cause(cause) => self.note_cause(peer, cause, now),
            Body::Goodbye => {
                self.mark_left(peer);
                self.answer_inquiry(peer);
            }
            Body::Flood { topic, from, notice } if self.counts(from) => {
                self.flood(topic, from, notice, peer)
            }
            Body::News(items) => self.on_news(&items, peer, now),
            Body::Routed { from, to, unicast } if self.counts(from) && to < self.roster.size() => {
                self.route(from, to, unicast)
            }
            Body::Replies { topic, replies } => {
                replies.into_iter().for_each(|(from, notice)| self.reply(topic, from, notice))
            }
            _ => {}
        }
    }

    /// Carries out a request of the engine, or returns it if it is about a link's connections or needs the kernel.
    pub fn request(&mut self, request: Request, now: Instant) -> Option<Request> {
        match request {
            // The others may have left a paused rank out, and have handed the job on to newcomers before they exited.
            Request::FindExits if self.woke.is_some() || self.next_tick + LONG_PAUSE <= now => {}
            Request::Link { .. } | Request::ProbeLink { .. } | Request::FindExits => {
                return Some(request);
            }
            Request::Unlink(peer) => {
                self.stop_monitoring(peer);
                return Some(request);
            }
            // The receiver would end the connection, and each new one would carry the notice again.
            Request::Unicast { notice, .. }
            | Request::Flood { notice, .. }
            | Request::Reply { notice, .. }
                if notice.len() > MAX_NOTICE_BYTES => {}
            Request::Unicast { peer, notice } => self.unicast(peer, Unicast::Notice(notice)),
            Request::Flood { topic, notice } => self.flood(topic, self.me, notice.into(), self.me),
            Request::Inquire(rank) => self.inquire(rank, now),
            Request::Cause(cause) => {
                // The program may now exit.
                self.flush(cause.is_some(), now);
                self.note_cause(self.me, cause, now);
                self.send_to_all(Body::Cause(self.cause(self.me)));
            }
            Request::Suspect { peer, path } => self.closed(peer, path, now),
            Request::Quit(fault) => {
                self.declare_dead(self.me, fault);
                self.flush(true, now);
            }
            Request::Reply { topic, notice } => self.reply(topic, vec![self.me], notice),
        }
        None
    }

    /// Notes how long an answer from a neighbour usually takes.
    pub fn set_round_trip(&mut self, peer: u32, round_trip: Duration) {
        self.neighbours.entry(peer).and_modify(|neighbour| neighbour.round_trip = round_trip);
    }

    /// Start-up has made its connections. From now on the failure detector asks for any that it lacks.
    pub fn started(&mut self) {
        self.unreachable.get_or_insert_default();
    }

    /// No control connection to `peer` has been possible for too long. It `is_hopeless` if that will not change.
    pub fn unreachable(&mut self, peer: u32, is_hopeless: bool) {
        // The silence of a rank whose relays are gone says nothing about that rank.
        if is_hopeless && self.neighbours.get(&peer).is_some_and(|neighbour| neighbour.relayed) {
            self.drop_neighbour(peer);
        }
        if !self.neighbours.contains_key(&peer) {
            self.outputs.push_back(Output::GiveUp(peer));
            if self.unreachable.as_mut().is_some_and(|unreachable| unreachable.insert(peer)) {
                self.repair_ring();
            }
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
    pub fn leave(&mut self, now: Instant) {
        self.flush(true, now);
        self.gone.insert(self.me);
        for peer in std::mem::take(&mut self.neighbours).into_keys() {
            self.send_last(peer, Body::Goodbye);
            self.outputs.push_back(Output::Close(peer));
        }
    }

    /// Connects to the next rank in the ring that may be alive and reachable, unless it is already a neighbour.
    fn repair_ring(&mut self) {
        let Some(unreachable) = &self.unreachable else { return };
        let size = self.roster.size();
        let mut others = (1..size).map(|distance| (self.me + distance) % size);
        let next = others.find(|rank| !self.is_gone(*rank) && !unreachable.contains(rank));
        let active = !self.is_gone(self.me) && !self.lingering;
        let missing = next
            .filter(|next| active && self.neighbours.get(next).is_none_or(|known| known.monitored));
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
            self.gone.insert(rank);
            self.emit(Event::Left { peer: rank, cause: self.cause(rank) });
        }
        self.drop_neighbour(rank);
    }

    fn is_local(&self, peer: u32) -> bool {
        self.roster.are_local(self.me, peer)
    }

    fn has_left(&self, rank: u32) -> bool {
        self.is_gone(rank) && !self.lost.contains(rank)
    }

    /// A rank that was declared dead may wake up, and its messages must then be ignored.
    fn counts(&self, rank: u32) -> bool {
        rank < self.roster.size() && !self.lost.contains(rank)
    }

    fn flush(&mut self, is_urgent: bool, now: Instant) {
        self.flush_news(is_urgent, now);
        self.flush_replies(is_urgent, now);
    }

    /// A message about dialling would be out of date by the time that it was sent again, so it has no number.
    fn send(&mut self, peer: u32, body: Body) {
        if body.is_about_dialling() {
            return self.outputs.push_back(Output::Send(peer, Message { number: 0, body }));
        }
        if self.sessions.entry(peer).or_default().send(body) {
            self.outputs.push_back(Output::Overflow(peer));
        }
        self.write(peer);
    }

    /// Sends a message after which the connection is closed, and which therefore cannot wait for the window.
    fn send_last(&mut self, peer: u32, body: Body) {
        self.outputs
            .push_back(Output::Send(peer, self.sessions.entry(peer).or_default().last(body)));
    }

    fn write(&mut self, peer: u32) {
        let messages = self.sessions.entry(peer).or_default().writable();
        self.outputs.extend(messages.map(|message| Output::Send(peer, message)));
    }

    /// Sends to every neighbour that has a control connection, apart from the `source` of the message.
    fn send_to_others(&mut self, source: Option<u32>, body: Body) {
        let others =
            self.neighbours.iter().filter(|&(&peer, one)| Some(peer) != source && !one.monitored);
        for peer in Vec::from_iter(others.map(|(&peer, _)| peer)) {
            self.send(peer, body.clone());
        }
    }

    fn send_heartbeat(&mut self, peer: u32) {
        let incarnation = self.incarnation_of(self.me);
        self.outputs.push_back(Output::Send(
            peer,
            self.sessions.entry(peer).or_default().heartbeat(incarnation),
        ));
    }

    fn send_to_all(&mut self, body: Body) {
        for peer in Vec::from_iter(self.neighbours.keys().copied()) {
            self.send(peer, body.clone());
        }
    }

    fn emit(&mut self, event: Event) {
        self.outputs.push_back(Output::Event(event));
    }

    fn drop_neighbour(&mut self, peer: u32) {
        self.suspicions.remove(&peer);
        self.sessions.entry(peer).and_modify(Session::clear);
        if self.neighbours.remove(&peer).is_some() {
            self.outputs.push_back(Output::Close(peer));
        }
    }
}
