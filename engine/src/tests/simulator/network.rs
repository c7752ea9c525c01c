//! Connections, and what can happen to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind};
use ringway_control::plane::{Event, Message};

use super::wire::{Pipe, SimConnection};
use super::{Rng, Simulator, Step};

pub const PATH: &str = "a simulated connection";
/// How long a dial goes on, and how often it tries.
const DIAL_PATIENCE: Duration = Duration::from_secs(45);
const REDIAL: Duration = Duration::from_secs(1);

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
    island: BTreeSet<u32>,
    severed: BTreeSet<(u32, u32)>,
    /// By sender and receiver: when the last packet arrives, and those that wait for the path to open.
    arrivals: BTreeMap<(u32, u32), Instant>,
    held: BTreeMap<(u32, u32), Vec<(u64, Packet)>>,
    /// By sender, receiver and attempt.
    pipes: BTreeMap<(u32, u32, u32), Arc<Mutex<Pipe>>>,
    dialling: BTreeSet<(u32, u32, Option<u32>)>,
    connections: u64,
    /// Until when a pair's newest control connection is on its way to them.
    fresh: BTreeMap<(u32, u32), Instant>,
}

impl Network {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    fn is_open(&self, a: u32, b: u32) -> bool {
        self.island.contains(&a) == self.island.contains(&b)
            && !self.severed.contains(&(a.min(b), a.max(b)))
    }
}

impl Simulator {
    /// Cuts these ranks off from the rest, silently.
    pub fn partition(&mut self, island: impl IntoIterator<Item = u32>) {
        self.network.island = island.into_iter().collect();
        self.rewire();
    }

    /// Cuts the path between two ranks, silently.
    pub fn sever(&mut self, a: u32, b: u32) {
        self.network.severed.insert((a.min(b), a.max(b)));
        self.rewire();
    }

    /// Opens all paths again. What was sent meanwhile arrives.
    pub fn heal(&mut self) {
        self.network.severed.clear();
        self.partition([]);
    }

    /// Resets every connection between two ranks, as a firewall that forgets them does.
    pub fn reset(&mut self, a: u32, b: u32) {
        for (from, to) in [(a, b), (b, a)] {
            for (_, pipe) in self.network.pipes.range((from, to, 0)..=(from, to, u32::MAX)) {
                let mut pipe = pipe.lock().unwrap();
                pipe.bytes.clear();
                pipe.closed = true;
            }
            let connection =
                self.ranks[to as usize].as_ref().and_then(|rank| rank.connections.get(&from));
            connection
                .copied()
                .into_iter()
                .for_each(|connection| self.send(from, to, connection, Packet::End));
            self.wake(to);
        }
    }

    /// For each hit, runs so many steps and then flips one bit in every pipe.
    pub fn corrupt(&mut self, hits: &[(i32, usize, u8)]) {
        for &(steps, place, bit) in hits {
            (0..steps).for_each(|_| self.step());
            for pipe in self.network.pipes.values() {
                let bytes = &mut pipe.lock().unwrap().bytes;
                let len = bytes.len().max(1);
                bytes.get_mut(place % len).into_iter().for_each(|byte| *byte ^= 1 << bit);
            }
        }
    }

    pub(super) fn send(&mut self, from: u32, to: u32, connection: u64, packet: Packet) {
        let when = self.now + self.rng.delay(self.latency);
        let last = self.network.arrivals.entry((from, to)).or_insert(when);
        *last = when.max(*last);
        let when = *last;
        self.plan(when, Step::Arrive { from, to, connection, packet });
    }

    pub(super) fn arrive(&mut self, from: u32, to: u32, connection: u64, packet: Packet) {
        if !self.network.is_open(from, to) {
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
            self.plan(when, Step::Dial(Dial { from, to, link, until: self.now + DIAL_PATIENCE }));
        }
    }

    pub(super) fn try_dial(&mut self, dial: Dial) {
        let Dial { from, to, link, until } = dial;
        let open = self.network.is_open(from, to);
        let refused = open && self.ranks[to as usize].is_none() && link.is_none();
        let works = open && self.runs(from) && self.runs(to);
        if !works && !refused && self.now < until {
            return self.plan(self.now + REDIAL, Step::Dial(dial));
        }
        self.network.dialling.remove(&(from, to, link));
        let Some(rank) = &mut self.ranks[from as usize] else { return };
        match link {
            None if !works => rank.inbox.push_back((to, 0, Packet::Unreachable)),
            None if rank.connections.contains_key(&to) => {}
            None => self.connect(from, to),
            Some(attempt) if works => self.link(from, to, attempt),
            Some(attempt) => {
                let fault =
                    Fault::new(FaultKind::Network, format!("there is no path to rank {to}"))
                        .blaming(to);
                rank.events.push_back(Event::Unreachable { peer: to, attempt, fault });
            }
        }
        self.wake(from);
    }

    fn connect(&mut self, a: u32, b: u32) {
        let fresh = self.network.fresh.entry((a.min(b), a.max(b))).or_insert(self.now);
        if *fresh <= self.now {
            *fresh = self.now + 2 * self.latency;
            self.network.connections += 1;
            for (from, to) in [(a, b), (b, a)] {
                self.send(from, to, self.network.connections, Packet::Connected);
            }
        }
    }

    fn link(&mut self, a: u32, b: u32, attempt: u32) {
        if self.network.pipes.contains_key(&(a, b, attempt)) {
            return;
        }
        for (me, peer) in [(a, b), (b, a)] {
            let wire = Box::new(SimConnection {
                incoming: Arc::clone(self.network.pipes.entry((peer, me, attempt)).or_default()),
                outgoing: Arc::clone(self.network.pipes.entry((me, peer, attempt)).or_default()),
                capacity: self.network.capacity,
                rng: Rng(self.rng.below(usize::MAX) as u64),
                peer: self.waker(peer),
            });
            self.rank(me).events.push_back(Event::Linked {
                peer,
                attempt,
                wire,
                relays: Vec::new(),
            });
        }
    }

    fn rewire(&mut self) {
        for (&(from, to, _), pipe) in &self.network.pipes {
            pipe.lock().unwrap().blocked = !self.network.is_open(from, to);
        }
        for ((from, to), packets) in std::mem::take(&mut self.network.held) {
            packets
                .into_iter()
                .for_each(|(connection, packet)| self.arrive(from, to, connection, packet));
        }
        (0..self.ranks.len() as u32).for_each(|rank| self.wake(rank));
    }
}
