//! Real engines and failure detectors, on a network and a clock that a seed controls.
//!
//! The control connections, dialling and relays are models. A dial succeeds if every rank on its route
//! runs and every hop is open.

mod cluster;
mod connection;
mod dialling;
mod memory;
mod network;
mod region;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use connection::Cut;
use dialling::{DialKey, Dials, Purpose};
pub use memory::SimMemory;
use network::{Network, Packet};
use ringway_base::{Fault, codec};
use ringway_collectives::choice::{Shape, Tuning};
use ringway_control::plane::{Event, FailureDetector, MAX_MESSAGE_BYTES, Output, Request};

use crate::{Engine, GroupKey, Operation, OperationId, Origin, Outcome, Successor};

pub const DEAD_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Rng(pub u64);

impl Rng {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    /// A delay of up to `most`, spread evenly over three orders of magnitude.
    pub fn delay(&mut self, most: Duration) -> Duration {
        most.mul_f64(self.below(1000) as f64 / 1000.0) / (1 << self.below(10))
    }
}

pub struct Rank {
    pub engine: Engine<SimMemory>,
    pub warnings: Vec<(Instant, String)>,
    pub detector: FailureDetector,
    /// How many control messages it has sent and received, apart from heartbeats.
    pub messages: u64,
    /// While this is set, the engine runs but control messages stay unread.
    pub control_stalled: bool,
    events: VecDeque<Event>,
    /// With each packet, its sender and the number of its connection.
    inbox: VecDeque<(u32, u64, Packet)>,
    /// The control connection that it has to each rank.
    connections: BTreeMap<u32, u64>,
    /// For each rank, the generation after that of its latest control connection.
    generations: BTreeMap<u32, u32>,
    deaths: BTreeMap<u32, Fault>,
    /// When it was stopped. A stopped rank does nothing, and its connections stay open.
    stopped: Option<Instant>,
    next_poll: Option<Instant>,
}

enum Step {
    Poll(u32),
    Arrive {
        from: u32,
        to: u32,
        connection: u64,
        packet: Packet,
    },
    Dial(DialKey),
    /// A rank, its peer, and the generation of the link's connection whose paths it has probed.
    Probe(u32, u32, u32),
}

/// Adds its rank to the list of ranks that must be polled.
struct RankWaker(u32, Arc<Mutex<Vec<u32>>>);

impl Wake for RankWaker {
    fn wake(self: Arc<Self>) {
        self.1.lock().unwrap().push(self.0);
    }
}

pub struct Simulator {
    /// `None` is a rank that has been killed.
    pub ranks: Vec<Option<Rank>>,
    pub rng: Rng,
    pub now: Instant,
    /// The longest that a message or a wake-up takes.
    pub latency: Duration,
    cluster: Cluster,
    network: Network,
    dials: Dials,
    /// Whether a rank's kernel tells it when a neighbour on its host exits.
    has_pidfds: bool,
    timeline: BTreeMap<(Instant, u64), Step>,
    steps: u64,
    woken: Arc<Mutex<Vec<u32>>>,
}

impl Simulator {
    /// A job on one host. `capacity` is how many bytes one direction of a link buffers.
    pub fn new(seed: u64, size: u32, tuning: Tuning, capacity: usize) -> Self {
        Self::on(seed, Cluster::one_host(size), tuning, capacity)
    }

    pub fn on(seed: u64, cluster: Cluster, tuning: Tuning, capacity: usize) -> Self {
        let roster = Arc::new(cluster.roster());
        let now = Instant::now();
        let mut sim = Self {
            ranks: Vec::new(),
            rng: Rng(seed),
            now,
            latency: Duration::from_millis(1),
            cluster,
            network: Network::new(capacity),
            dials: Dials::default(),
            has_pidfds: seed.is_multiple_of(2),
            timeline: BTreeMap::new(),
            steps: 0,
            woken: Arc::default(),
        };
        for me in 0..roster.size() {
            let neighbours = sim.cluster.neighbours(me);
            let mut detector = FailureDetector::new(me, Arc::clone(&roster), Some(DEAD_AFTER), now);
            neighbours
                .iter()
                .for_each(|&peer| detector.connected(peer, network::PATH.into(), false, now));
            detector.started();
            sim.ranks.push(Some(Rank {
                engine: Engine::new(
                    me,
                    Arc::clone(&roster),
                    tuning,
                    Some(DEAD_AFTER),
                    sim.waker(me),
                    now,
                ),
                warnings: Vec::new(),
                detector,
                messages: 0,
                control_stalled: false,
                events: VecDeque::new(),
                inbox: VecDeque::new(),
                connections: neighbours.into_iter().map(|peer| (peer, 0)).collect(),
                generations: BTreeMap::new(),
                deaths: BTreeMap::new(),
                stopped: None,
                next_poll: None,
            }));
            sim.wake(me);
        }
        sim.make_regions();
        sim
    }

    /// Returns a rank, and has it polled soon so that it acts on whatever the caller changes.
    pub fn rank(&mut self, rank: u32) -> &mut Rank {
        self.wake(rank);
        self.ranks[rank as usize].as_mut().unwrap()
    }

    pub fn runs(&self, rank: u32) -> bool {
        self.ranks[rank as usize].as_ref().is_some_and(|rank| rank.stopped.is_none())
    }

    /// Makes a group of `members` on `rank`, which is one of them.
    pub fn open(&mut self, rank: u32, members: &[u32]) -> GroupKey {
        self.open_from(Origin::World, rank, members)
    }

    pub fn open_from(&mut self, origin: Origin, rank: u32, members: &[u32]) -> GroupKey {
        let shape = self.shape(members);
        let index = members.iter().position(|&member| member == rank).unwrap();
        self.rank(rank).engine.open(origin, members.into(), index as u32, shape)
    }

    /// Makes the group of all ranks on every rank.
    pub fn world(&mut self) -> Vec<GroupKey> {
        let members: Arc<[u32]> = (0..self.ranks.len() as u32).collect();
        let shape = self.shape(&members);
        let open = |&rank| {
            self.rank(rank).engine.open(Origin::World, Arc::clone(&members), rank, shape.clone())
        };
        members.iter().map(open).collect()
    }

    fn shape(&self, members: &[u32]) -> Shape {
        Shape {
            hierarchy: Arc::new(self.cluster.hierarchy(members)),
            ..Shape::flat(members.len() as u32)
        }
    }

    pub fn submit(
        &mut self,
        rank: u32,
        group: GroupKey,
        operation: Operation,
        memory: SimMemory,
    ) -> OperationId {
        let now = self.now;
        self.rank(rank).engine.submit(group, operation, memory, now)
    }

    pub fn shrink(&mut self, rank: u32, group: GroupKey, timeout: Option<Duration>) -> OperationId {
        self.vote(rank, group, timeout, false)
    }

    /// As `shrink`, for a rank that may have formed a larger group with newcomers.
    pub fn vote(
        &mut self,
        rank: u32,
        group: GroupKey,
        timeout: Option<Duration>,
        has_formed: bool,
    ) -> OperationId {
        let now = self.now;
        self.rank(rank).engine.shrink(
            group,
            timeout,
            has_formed,
            SimMemory::new(Vec::new(), Vec::new(), 1, 0),
            now,
        )
    }

    pub fn outcome(&mut self, rank: u32, op_id: OperationId) -> Option<Outcome<SimMemory>> {
        self.ranks[rank as usize].as_mut()?.engine.outcome(op_id)
    }

    /// Runs until a call ends, which it must within two minutes of simulated time.
    pub fn wait(&mut self, rank: u32, op_id: OperationId) -> Outcome<SimMemory> {
        let deadline = self.now + Duration::from_secs(120);
        loop {
            if let Some(outcome) = self.outcome(rank, op_id) {
                return outcome;
            }
            assert!(self.now < deadline, "rank {rank} hangs");
            self.advance(deadline);
        }
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.advance(end);
        }
    }

    /// Lets about one message cross the network.
    pub fn step(&mut self) {
        self.run_for(self.latency / 8);
    }

    /// Takes the next step, or else moves the clock to `limit`. Returns the rank that was polled.
    pub fn advance(&mut self, limit: Instant) -> Option<u32> {
        for rank in std::mem::take(&mut *Arc::clone(&self.woken).lock().unwrap()) {
            self.wake(rank);
        }
        let Some(next) = self.timeline.first_entry().filter(|next| next.key().0 <= limit) else {
            self.now = self.now.max(limit);
            return None;
        };
        let ((when, _), step) = next.remove_entry();
        self.now = self.now.max(when);
        match step {
            Step::Poll(me) => {
                let rank = self.ranks[me as usize].as_mut()?;
                rank.next_poll.take_if(|next| *next == when).filter(|_| rank.stopped.is_none())?;
                self.poll(me);
                return Some(me);
            }
            Step::Arrive { from, to, connection, packet } => {
                self.arrive(from, to, connection, packet)
            }
            Step::Dial(key) => self.try_dial(key, when),
            Step::Probe(from, to, generation) => self.probe(from, to, generation),
        }
        None
    }

    pub fn kill(&mut self, rank: u32) {
        self.kill_all(&[rank]);
    }

    pub fn kill_all(&mut self, ranks: &[u32]) {
        for &rank in ranks {
            let connections = self.ranks[rank as usize].take().map(|rank| rank.connections);
            for (peer, connection) in connections.into_iter().flatten() {
                self.send(rank, peer, connection, Packet::End(true));
                if self.sees_exit(peer, rank) {
                    self.send(rank, peer, connection, Packet::Exited);
                }
            }
        }
        self.end_connections(|route| {
            network::relays(route).iter().any(|relay| ranks.contains(relay))
        });
        self.update_paths();
    }

    /// The members of the successor of `group` on `rank`, which is not a larger group, as in `Successor::Survivors`.
    pub fn survivors(&mut self, rank: u32, group: GroupKey) -> Vec<(u32, u64)> {
        match self.rank(rank).engine.successor(group) {
            Successor::Survivors(survivors) => survivors,
            Successor::Larger => panic!("no rank has voted for a larger group"),
        }
    }

    fn sees_exit(&self, witness: u32, rank: u32) -> bool {
        self.has_pidfds && self.cluster.hosts[rank as usize] == self.cluster.hosts[witness as usize]
    }

    fn find_exits(&mut self, me: u32) {
        let is_read =
            |rank| self.ranks[me as usize].iter().all(|me| !me.connections.contains_key(&rank));
        let has_exited = |&rank: &u32| {
            self.sees_exit(me, rank) && self.ranks[rank as usize].is_none() && is_read(rank)
        };
        let exited = (0..self.cluster.size()).filter(has_exited).collect();
        self.rank(me).events.push_back(Event::Exited(exited));
    }

    /// Has the control plane of `rank` say goodbye.
    pub fn say_goodbye(&mut self, rank: u32) {
        let now = self.now;
        self.rank(rank).detector.leave(now);
    }

    pub fn stop(&mut self, rank: u32) {
        self.ranks[rank as usize]
            .iter_mut()
            .for_each(|rank| _ = rank.stopped.get_or_insert(self.now));
        self.update_paths();
    }

    pub fn resume(&mut self, rank: u32) {
        if let Some(since) = self.ranks[rank as usize].as_mut().and_then(|rank| rank.stopped.take())
        {
            self.postpone_dials(rank, self.now - since);
        }
        self.update_paths();
        self.wake(rank);
    }

    fn poll(&mut self, me: u32) {
        let now = self.now;
        let rank = self.ranks[me as usize].as_mut().unwrap();
        let Rank {
            engine,
            warnings,
            detector,
            events,
            inbox,
            connections,
            generations,
            deaths,
            control_stalled,
            messages,
            ..
        } = rank;
        let mut ended = Vec::new();
        detector.tick(now);
        for (peer, connection, packet) in
            inbox.drain(..if *control_stalled { 0 } else { inbox.len() })
        {
            self.network.note_read(peer, me, connection, &packet);
            match packet {
                Packet::Connected(generation, _) if generations.get(&peer) > Some(&generation) => {}
                Packet::Connected(generation, relayed) => {
                    ended.extend(connections.insert(peer, connection).map(|old| (peer, old)));
                    generations.insert(peer, generation + 1);
                    detector.connected(peer, network::PATH.into(), relayed, now);
                }
                Packet::Refused => detector.refused(peer, now),
                Packet::Exited => detector.exited(peer, now),
                _ if connections.get(&peer) != Some(&connection) => {}
                Packet::Message(message) if codec::encoded_len(&message) <= MAX_MESSAGE_BYTES => {
                    *messages += u64::from(message.is_numbered());
                    detector.received(peer, message, now)
                }
                Packet::Message(_) | Packet::End(_) => {
                    ended.extend(connections.remove_entry(&peer));
                    detector.disconnected(peer, matches!(packet, Packet::End(true)));
                }
            }
        }
        let mut busy = !events.is_empty();
        events.drain(..).for_each(|event| engine.handle(event, now));
        engine.poll_memory();
        if engine.next_tick().is_some_and(|due| due <= now) {
            engine.tick(now);
            warnings.extend(engine.take_warnings().into_iter().map(|warning| (now, warning)));
        }
        for (peer, _) in engine.links().to_vec() {
            busy |= engine.pump(peer, now);
        }
        busy |= engine.pump_region(now);
        busy = busy || engine.idle() || engine.arm_region();
        let requests = std::iter::from_fn(|| engine.request());
        let link_requests =
            Vec::from_iter(requests.filter_map(|request| detector.request(request, now)));
        let mut has_news = false;
        let (mut sends, mut dials) = (Vec::new(), Vec::new());
        while let Some(output) = detector.output(now) {
            let mut send =
                |peer, packet| sends.extend(connections.get(&peer).map(|&id| (peer, id, packet)));
            match output {
                Output::Send(peer, message) => {
                    *messages += u64::from(message.is_numbered());
                    send(peer, Packet::Message(message))
                }
                Output::Close(peer) => send(peer, Packet::End(true)),
                Output::Connect(peer) => {
                    dials.push((peer, Some(generations.get(&peer).copied().unwrap_or(0))))
                }
                Output::GiveUp(peer) => dials.push((peer, None)),
                Output::Event(event) => {
                    if let Event::Lost { peer, fault } = &event {
                        deaths.insert(*peer, fault.clone());
                    }
                    has_news |= matches!(event, Event::Lost { .. } | Event::LostTogether { .. });
                    events.push_back(event);
                }
                Output::Overflow(_) => self.network.dropped += 1,
                Output::Unicast(..) => unreachable!("only real dialling sends unicasts of its own"),
            }
        }
        let due =
            engine.next_tick().map_or(detector.next_tick(), |due| due.min(detector.next_tick()));
        busy |= !events.is_empty();
        sends.extend(
            ended.into_iter().map(|(peer, connection)| (peer, connection, Packet::End(true))),
        );
        sends
            .into_iter()
            .for_each(|(peer, connection, packet)| self.send(me, peer, connection, packet));
        for (peer, generation) in dials {
            match generation {
                Some(generation) => self.dial((me, peer, Purpose::Control), generation),
                None => self.cancel_dial((me, peer, Purpose::Control)),
            }
        }
        for request in link_requests {
            match request {
                Request::Link { peer, generation } => {
                    self.dial((me, peer, Purpose::Link), generation)
                }
                Request::ProbeLink { peer, generation, .. } => {
                    self.probe_later(me, peer, generation)
                }
                Request::Unlink(peer) => self.cancel_dial((me, peer, Purpose::Link)),
                Request::FindExits => self.find_exits(me),
                _ => unreachable!("the failure detector carries out every other request"),
            }
        }
        if has_news {
            self.retry_dials(Some(me));
        }
        self.wake_at(me, due);
        if busy {
            self.wake(me);
        }
    }

    fn waker(&self, rank: u32) -> Waker {
        Arc::new(RankWaker(rank, Arc::clone(&self.woken))).into()
    }

    fn wake(&mut self, rank: u32) {
        let when = self.now + self.rng.delay(self.latency);
        self.wake_at(rank, when);
    }

    fn wake_at(&mut self, me: u32, when: Instant) {
        let Some(rank) = &mut self.ranks[me as usize] else { return };
        if rank.next_poll.is_none_or(|next| when < next) {
            rank.next_poll = Some(when);
            self.enqueue(when, Step::Poll(me));
        }
    }

    fn enqueue(&mut self, when: Instant, step: Step) {
        self.steps += 1;
        self.timeline.insert((when, self.steps), step);
    }
}
