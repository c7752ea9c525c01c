//! Connections, and what can happen to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind};
use ringway_control::plane::{Event, MAX_QUEUED, Message};

use super::connection::{Pipe, SimConnection};
use super::{Rng, Simulator, Step};

pub const PATH: &str = "a simulated connection";
/// How long a dial goes on, and how often it tries.
const DIAL_PATIENCE: Duration = Duration::from_secs(45);
const REDIAL: Duration = Duration::from_secs(1);

/// One direction of a link, and its route.
type RoutedPipe = (Arc<Mutex<Pipe>>, Vec<u32>);

pub enum Packet {
    Connected,
    Unreachable,
    Message(Message),
    End,
}

pub struct Dial {
    from: u32,
    to: u32,
    /// Which attempt at a link it is for; or none for a control connection.
    link: Option<u32>,
    until: Instant,
}

#[derive(Default)]
pub struct Network {
    capacity: usize,
    /// The ranks on one side of a partition, and pairs that cannot reach each other.
    partition: BTreeSet<u32>,
    severed: BTreeSet<(u32, u32)>,
    /// By sender and receiver: when the last packet arrives, and those that wait for the path to open.
    arrivals: BTreeMap<(u32, u32), Instant>,
    held: BTreeMap<(u32, u32), Vec<(u64, Packet)>>,
    /// By sender, receiver and connection: how many messages the receiver has yet to read.
    queued: BTreeMap<(u32, u32, u64), usize>,
    dropped: u64,
    /// By sender, receiver and attempt.
    pipes: BTreeMap<(u32, u32, u32), RoutedPipe>,
    /// By sender, receiver and connection: the routes of the control connections that have relays.
    routes: BTreeMap<(u32, u32, u64), Vec<u32>>,
    dialling: BTreeSet<(u32, u32, Option<u32>)>,
    connections: u64,
    /// Until when a pair's newest control connection is on its way to them.
    fresh: BTreeMap<(u32, u32), Instant>,
}

impl Network {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn note_read(&mut self, from: u32, to: u32, connection: u64, packet: &Packet) {
        if matches!(packet, Packet::Message(_)) {
            self.queued.entry((from, to, connection)).and_modify(|queued| *queued -= 1);
        }
    }

    fn is_open(&self, a: u32, b: u32) -> bool {
        self.partition.contains(&a) == self.partition.contains(&b)
            && !self.severed.contains(&(a.min(b), a.max(b)))
    }
}

/// The ranks between the ends of a route.
pub fn relays(route: &[u32]) -> &[u32] {
    &route[1..route.len() - 1]
}

/// A route as seen from each of its ends, after the two ends.
fn both_ways(route: &[u32]) -> [(u32, u32, Vec<u32>); 2] {
    let (a, b) = (route[0], route[route.len() - 1]);
    [(a, b, route.to_vec()), (b, a, route.iter().rev().copied().collect())]
}

impl Simulator {
    /// How many control messages have been dropped because their queue was full.
    pub fn dropped(&self) -> u64 {
        self.network.dropped
    }

    /// How many control connections have been made since start-up.
    pub fn reconnections(&self) -> u64 {
        self.network.connections
    }

    /// Cuts these ranks off from the rest, silently.
    pub fn partition(&mut self, partition: impl IntoIterator<Item = u32>) {
        self.network.partition = partition.into_iter().collect();
        self.update_paths();
    }

    /// Cuts the path between two ranks, silently.
    pub fn sever(&mut self, a: u32, b: u32) {
        self.network.severed.insert((a.min(b), a.max(b)));
        self.update_paths();
    }

    /// Opens all paths again. What was sent meanwhile arrives.
    pub fn heal(&mut self) {
        self.network.severed.clear();
        self.partition([]);
    }

    /// Resets every connection that crosses the path between two ranks, as a firewall that forgets them does.
    pub fn reset(&mut self, a: u32, b: u32) {
        self.end_connections(|route| route.windows(2).any(|hop| hop == [a, b] || hop == [b, a]));
        for (from, to) in [(a, b), (b, a)] {
            let rank = self.ranks[to as usize].as_ref().filter(|_| self.cluster.is_direct(a, b));
            if let Some(&connection) = rank.and_then(|rank| rank.connections.get(&from)) {
                self.send(from, to, connection, Packet::End);
            }
        }
    }

    /// Ends the links and the relayed control connections whose routes are `chosen`. The links lose the
    /// bytes that were on their way.
    pub(super) fn end_connections(&mut self, chosen: impl Fn(&[u32]) -> bool) {
        for (&(_, to, _), (pipe, _)) in self.network.pipes.iter().filter(|(_, (_, r))| chosen(r)) {
            let mut pipe = pipe.lock().unwrap();
            pipe.bytes.clear();
            pipe.closed = true;
            self.waker(to).wake();
        }
        let ended = self.network.routes.iter().filter(|(_, route)| chosen(route));
        for (from, to, connection) in Vec::from_iter(ended.map(|(key, _)| *key)) {
            self.send(from, to, connection, Packet::End);
        }
    }

    /// Has the links that exist send from the callers' memory, as an RDMA adapter does.
    pub fn use_zero_copy(&mut self) {
        self.network.pipes.values().for_each(|(pipe, _)| pipe.lock().unwrap().zero_copy = true);
    }

    /// For each hit, runs so many steps and then flips one bit in every pipe.
    pub fn corrupt(&mut self, hits: &[(i32, usize, u8)]) {
        for &(steps, place, bit) in hits {
            (0..steps).for_each(|_| self.step());
            for (pipe, _) in self.network.pipes.values() {
                let bytes = &mut pipe.lock().unwrap().bytes;
                let len = bytes.len().max(1);
                bytes.get_mut(place % len).into_iter().for_each(|byte| *byte ^= 1 << bit);
            }
        }
    }

    pub(super) fn send(&mut self, from: u32, to: u32, connection: u64, packet: Packet) {
        if matches!(packet, Packet::Message(_)) {
            // A real socket's buffer would hold some more.
            let queued = self.network.queued.entry((from, to, connection)).or_default();
            if *queued == MAX_QUEUED {
                self.network.dropped += 1;
                return;
            }
            *queued += 1;
        }
        let when = self.now + self.rng.delay(self.latency);
        let last = self.network.arrivals.entry((from, to)).or_insert(when);
        *last = when.max(*last);
        let when = *last;
        self.enqueue(when, Step::Arrive { from, to, connection, packet });
    }

    pub(super) fn arrive(&mut self, from: u32, to: u32, connection: u64, packet: Packet) {
        let direct = [from, to];
        let route = self.network.routes.get(&(from, to, connection)).map_or(&direct[..], |r| r);
        let is_dead = |&relay: &u32| self.ranks[relay as usize].is_none();
        if matches!(packet, Packet::Message(_)) && relays(route).iter().any(is_dead) {
            // The message is lost with the relay.
        } else if !self.delivers(route) {
            self.network.held.entry((from, to)).or_default().push((connection, packet));
        } else if let Some(rank) = &mut self.ranks[to as usize] {
            rank.inbox.push_back((from, connection, packet));
            self.wake(to);
        } else if matches!(packet, Packet::Connected) {
            self.send(to, from, connection, Packet::End);
        }
    }

    pub(super) fn dial(&mut self, from: u32, to: u32, link: Option<u32>) {
        if self.network.dialling.insert((from, to, link)) {
            let when = self.now + self.rng.delay(self.latency);
            self.enqueue(
                when,
                Step::Dial(Dial { from, to, link, until: self.now + DIAL_PATIENCE }),
            );
        }
    }

    pub(super) fn try_dial(&mut self, dial: Dial) {
        let Dial { from, to, link, until } = dial;
        // As in the product, a rank avoids only those relays that it knows to be gone.
        let dialler = self.ranks[from as usize].as_ref();
        let usable = |relay| dialler.is_some_and(|rank| !rank.detector.is_gone(relay));
        let route = self.cluster.route(from, to, usable);
        let open = route.as_ref().is_some_and(|route| {
            relays(route).iter().all(|&relay| self.runs(relay)) && self.delivers(route)
        });
        let is_closed = self.cluster.is_direct(from, to) && self.ranks[to as usize].is_none();
        let refused = route.is_none() || (open && is_closed && link.is_none());
        let works = open && self.runs(from) && self.runs(to);
        if !works && !refused && self.now < until {
            return self.enqueue(self.now + REDIAL, Step::Dial(dial));
        }
        self.network.dialling.remove(&(from, to, link));
        let Some(rank) = &mut self.ranks[from as usize] else { return };
        let route = route.unwrap_or_default();
        match link {
            None if !works => rank.inbox.push_back((to, 0, Packet::Unreachable)),
            None if rank.connections.contains_key(&to) => {}
            None => self.connect(from, to, &route),
            Some(attempt) if works => self.link(from, to, attempt, &route),
            Some(attempt) => {
                let fault =
                    Fault::new(FaultKind::Network, format!("there is no path to rank {to}"))
                        .blaming(to);
                rank.events.push_back(Event::Unreachable { peer: to, generation: attempt, fault });
            }
        }
        self.wake(from);
    }

    fn connect(&mut self, a: u32, b: u32, route: &[u32]) {
        let fresh = self.network.fresh.entry((a.min(b), a.max(b))).or_insert(self.now);
        if *fresh <= self.now {
            *fresh = self.now + 2 * self.latency;
            self.network.connections += 1;
            for (from, to, route) in both_ways(route) {
                if !relays(&route).is_empty() {
                    self.network.routes.insert((from, to, self.network.connections), route);
                }
                self.send(from, to, self.network.connections, Packet::Connected);
            }
        }
    }

    fn link(&mut self, a: u32, b: u32, attempt: u32, route: &[u32]) {
        if self.network.pipes.contains_key(&(a, b, attempt)) {
            return;
        }
        let pipes: [Arc<Mutex<Pipe>>; 2] = Default::default();
        for (end, (me, peer, route)) in both_ways(route).into_iter().enumerate() {
            let connection = Box::new(SimConnection {
                incoming: Arc::clone(&pipes[1 - end]),
                outgoing: Arc::clone(&pipes[end]),
                capacity: self.network.capacity,
                rng: Rng(self.rng.below(usize::MAX) as u64),
                peer: self.waker(peer),
            });
            let relays = relays(&route).to_vec();
            self.rank(me).events.push_back(Event::Linked {
                peer,
                generation: attempt,
                connection,
                relays,
            });
            self.network.pipes.insert((me, peer, attempt), (Arc::clone(&pipes[end]), route));
        }
    }

    /// Whether anything reaches the end of `route`. Behind a dead relay that is only the end of the stream,
    /// which starts at that relay.
    fn delivers(&self, route: &[u32]) -> bool {
        let dead = relays(route).iter().rposition(|&relay| self.ranks[relay as usize].is_none());
        let route = &route[dead.map_or(0, |index| index + 1)..];
        route.windows(2).all(|hop| self.network.is_open(hop[0], hop[1]))
            && relays(route).iter().all(|&relay| self.runs(relay))
    }

    /// Acts on a change to a rank that may be a relay.
    pub(super) fn update_relayed_paths(&mut self) {
        if self.cluster.has_relays() {
            self.update_paths();
        }
    }

    fn update_paths(&mut self) {
        for (pipe, route) in self.network.pipes.values() {
            pipe.lock().unwrap().blocked = !self.delivers(route);
        }
        for ((from, to), packets) in std::mem::take(&mut self.network.held) {
            packets
                .into_iter()
                .for_each(|(connection, packet)| self.arrive(from, to, connection, packet));
        }
        (0..self.ranks.len() as u32).for_each(|rank| self.wake(rank));
    }
}
