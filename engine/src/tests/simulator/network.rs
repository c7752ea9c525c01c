//! Connections, and what can happen to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ringway_control::plane::{Event, MAX_QUEUED, Message};

use super::connection::{Cut, Pipe, SimConnection};
use super::{Rng, Simulator, Step};

pub const PATH: &str = "a simulated connection";

/// One direction of a link, and its route.
type RoutedPipe = (Arc<Mutex<Pipe>>, Vec<u32>);

pub enum Packet {
    /// A connection of this generation is up, and whether it is relayed.
    Connected(u32, bool),
    Refused,
    Message(Message),
    /// The connection has ended, in good order or not.
    End(bool),
    /// The sender's process has exited, as the receiver's own kernel says.
    Exited,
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
    pub dropped: u64,
    /// By sender, receiver and generation.
    pipes: BTreeMap<(u32, u32, u32), RoutedPipe>,
    /// By sender, receiver and connection: the routes of the control connections that have relays.
    routes: BTreeMap<(u32, u32, u64), Vec<u32>>,
    /// By sender, receiver and connection: the control connections that have fallen silent for good.
    silent: BTreeSet<(u32, u32, u64)>,
    connections: u64,
    /// How many more of the links' connections are to be cut, and after how many bytes at most.
    cuts: (usize, usize),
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
    /// How often control messages have been dropped because their queue was full, apart from those that may be lost.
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

    /// Loses what waits for a path to open, as happens when its sender dies first.
    pub fn lose_held(&mut self) {
        self.network.held.clear();
    }

    /// Resets every connection that crosses the path between two ranks, as a firewall that forgets them does.
    pub fn reset(&mut self, a: u32, b: u32) {
        self.end_connections(|route| route.windows(2).any(|hop| hop == [a, b] || hop == [b, a]));
        for (from, to, connection) in self.direct_connections(a, b) {
            self.send(from, to, connection, Packet::End(false));
        }
    }

    /// Loses the connections between two ranks, although new ones work.
    pub fn cut(&mut self, a: u32, b: u32, cut: Cut) {
        if cut == Cut::Reset {
            return self.reset(a, b);
        }
        for (from, to) in [(a, b), (b, a)] {
            let pipes = self.network.pipes.range((from, to, 0)..=(from, to, u32::MAX));
            pipes.for_each(|(_, (pipe, _))| pipe.lock().unwrap().cut = Some((0, cut)));
        }
        // Loopback loses nothing, so the ranks of one host do not replace a silent control connection.
        if self.cluster.hosts[a as usize] != self.cluster.hosts[b as usize] {
            let connections = self.direct_connections(a, b);
            self.network.silent.extend(connections);
        }
    }

    /// Has the next `count` connections of links cut in some way, each after at most `bytes` in one direction.
    pub fn cut_new_links(&mut self, count: usize, bytes: usize) {
        self.network.cuts = (count, bytes);
    }

    /// Whether two ranks can reach each other now, with no relay.
    pub fn joins(&self, a: u32, b: u32) -> bool {
        self.cluster.is_direct(a, b) && self.network.is_open(a, b)
    }

    pub(super) fn is_on_same_side(&self, a: u32, b: u32) -> bool {
        self.network.partition.contains(&a) == self.network.partition.contains(&b)
    }

    /// Whether a new connection along `route` would reach its end.
    pub(super) fn works(&self, route: &[u32]) -> bool {
        relays(route).iter().all(|&relay| self.runs(relay)) && self.delivers(route)
    }

    /// Whether a probe would find that a path of a link's connection does not work.
    pub(super) fn fails_probe(&self, a: u32, b: u32, generation: u32) -> bool {
        [(a, b), (b, a)]
            .iter()
            .filter_map(|&(from, to)| self.network.pipes.get(&(from, to, generation)))
            .any(|(pipe, route)| {
                pipe.lock().unwrap().cut == Some((0, Cut::Rail)) || !self.works(route)
            })
    }

    /// Each direction of the control connection between two ranks, unless it is relayed.
    fn direct_connections(&self, a: u32, b: u32) -> Vec<(u32, u32, u64)> {
        let direction = |(from, to): (u32, u32)| {
            Some((from, to, *self.ranks[to as usize].as_ref()?.connections.get(&from)?))
        };
        let all = [(a, b), (b, a)].into_iter().filter_map(direction);
        all.filter(|key| !self.network.routes.contains_key(key)).collect()
    }

    /// Ends the links and the relayed control connections whose routes are `chosen`. The links lose the
    /// bytes that were on their way.
    pub(super) fn end_connections(&mut self, chosen: impl Fn(&[u32]) -> bool) {
        for (&(_, to, _), (pipe, _)) in self.network.pipes.iter().filter(|(_, (_, r))| chosen(r)) {
            pipe.lock().unwrap().reset();
            self.waker(to).wake();
        }
        let ended = self.network.routes.iter().filter(|(_, route)| chosen(route));
        for (from, to, connection) in Vec::from_iter(ended.map(|(key, _)| *key)) {
            self.send(from, to, connection, Packet::End(true));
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
        if let Packet::Message(message) = &packet {
            // A real socket's buffer would hold some more.
            let queued = self.network.queued.entry((from, to, connection)).or_default();
            if !message.fits(MAX_QUEUED - *queued) {
                self.network.dropped += u64::from(message.is_numbered());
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
        let is_silent = self.network.silent.contains(&(from, to, connection));
        if is_silent || (matches!(packet, Packet::Message(_)) && relays(route).iter().any(is_dead))
        {
            // The packet is lost.
        } else if !self.delivers(route) {
            self.network.held.entry((from, to)).or_default().push((connection, packet));
        } else if let Some(rank) = &mut self.ranks[to as usize] {
            rank.inbox.push_back((from, connection, packet));
            self.wake(to);
        } else if matches!(packet, Packet::Connected(..)) {
            self.send(to, from, connection, Packet::End(true));
        }
    }

    pub(super) fn connect(&mut self, generation: u32, route: &[u32]) {
        self.network.connections += 1;
        for (from, to, route) in both_ways(route) {
            let is_relayed = !relays(&route).is_empty();
            if is_relayed {
                self.network.routes.insert((from, to, self.network.connections), route);
            }
            self.send(
                from,
                to,
                self.network.connections,
                Packet::Connected(generation, is_relayed),
            );
        }
    }

    pub(super) fn link(&mut self, generation: u32, route: &[u32]) {
        let pipes: [Arc<Mutex<Pipe>>; 2] = Default::default();
        if let (count @ 1.., bytes) = self.network.cuts {
            let cut = [Cut::Reset, Cut::Reset, Cut::Rail, Cut::Connection][self.rng.below(4)];
            pipes[self.rng.below(2)].lock().unwrap().cut = Some((self.rng.below(bytes), cut));
            self.network.cuts.0 = count - 1;
        }
        for (end, (me, peer, route)) in both_ways(route).into_iter().enumerate() {
            let connection = Box::new(SimConnection {
                incoming: Arc::clone(&pipes[1 - end]),
                outgoing: Arc::clone(&pipes[end]),
                capacity: self.network.capacity,
                rng: Rng(self.rng.below(usize::MAX) as u64),
                peer: self.waker(peer),
            });
            let relays = relays(&route).to_vec();
            let now = self.now;
            self.rank(me).detector.linked(peer, now);
            self.rank(me).events.push_back(Event::Linked { peer, generation, connection, relays });
            self.network.pipes.insert((me, peer, generation), (Arc::clone(&pipes[end]), route));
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

    /// Acts on a change to the network, or to a rank, which may be a relay.
    pub(super) fn update_paths(&mut self) {
        self.retry_dials(None);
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
