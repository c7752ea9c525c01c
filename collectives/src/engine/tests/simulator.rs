//! Real engines and watches, on wires and a clock that a seed controls.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ringway_transport::control::{self, Event, Message, Output, Watch};
use ringway_transport::link::Wire;
use ringway_transport::roster::{Host, Member};
use ringway_transport::{Fault, Roster};

use crate::choice::{Shape, Tuning};
use crate::engine::{Engine, GroupKey, Outcome, Task, Ticket};
use crate::{Extent, Memory};

pub const DEAD_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Rng(pub u64);

impl Rng {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }
}

/// One direction of a wire.
#[derive(Default)]
pub struct Pipe {
    pub bytes: VecDeque<u8>,
    closed: bool,
}

struct SimWire {
    incoming: Arc<Mutex<Pipe>>,
    outgoing: Arc<Mutex<Pipe>>,
    capacity: usize,
    rng: Rng,
}

impl Wire for SimWire {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut pipe = self.outgoing.lock().unwrap();
        if pipe.closed {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let before = pipe.bytes.len();
        let room = (self.capacity - before).min(1 + self.rng.below(2 * self.capacity));
        pipe.bytes.extend(parts.iter().flat_map(|part| part.iter()).take(room));
        Ok(pipe.bytes.len() - before)
    }

    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])> {
        let mut pipe = self.incoming.lock().unwrap();
        if pipe.bytes.is_empty() && pipe.closed {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let most = 1 + self.rng.below(2 * self.capacity);
        let len = pipe.bytes.len().min(direct.len() + spare.len()).min(most);
        for (to, from) in direct.iter_mut().chain(&mut *spare).zip(pipe.bytes.drain(..len)) {
            *to = from;
        }
        let placed = len.min(direct.len());
        Ok((placed, &spare[..len - placed]))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn path(&self) -> &str {
        "a simulated wire"
    }
}

impl Drop for SimWire {
    fn drop(&mut self) {
        self.incoming.lock().unwrap().closed = true;
        self.outgoing.lock().unwrap().closed = true;
    }
}

/// Memory in pieces, which like a device's is in reach only between a slow fetch and a slow store.
#[derive(Debug)]
pub struct Awkward {
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    piece_bytes: usize,
    delay: usize,
    polls: usize,
    /// By window, its bytes of the input and of the output. A message has all in reach.
    fetched: Option<BTreeMap<u64, [Vec<Range<usize>>; 2]>>,
}

impl Awkward {
    pub fn new(input: Vec<u8>, output: Vec<u8>, piece_bytes: usize, delay: usize) -> Self {
        Self { input, output, piece_bytes, delay, polls: 0, fetched: None }
    }

    fn reach(&self, side: usize, range: Range<usize>) -> Range<usize> {
        let inside = |window: &Range<usize>| window.start <= range.start && range.end <= window.end;
        let in_reach = |windows: &BTreeMap<_, [Vec<_>; 2]>| {
            windows.values().flat_map(|sides| &sides[side]).any(inside)
        };
        assert!(
            self.fetched.as_ref().is_none_or(in_reach),
            "{range:?} is not in {:?}",
            self.fetched
        );
        range.start..range.end.min((range.start / self.piece_bytes + 1) * self.piece_bytes)
    }

    fn dawdle(&mut self) -> Poll<()> {
        self.polls += 1;
        if self.polls.is_multiple_of(self.delay + 1) { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Memory for Awkward {
    fn input(&self, range: Range<usize>) -> &[u8] {
        &self.input[self.reach(0, range)]
    }

    fn output(&self, range: Range<usize>) -> &[u8] {
        &self.output[self.reach(1, range)]
    }

    fn output_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        let range = self.reach(1, range);
        &mut self.output[range]
    }

    fn both(&mut self, input: Range<usize>, output: Range<usize>) -> (&[u8], &mut [u8]) {
        let (input, output) = (self.reach(0, input), self.reach(1, output));
        (&self.input[input], &mut self.output[output])
    }

    fn poll_fetch(&mut self, extent: Extent<'_>, _: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        let sides = [extent.input().collect(), extent.output().collect()];
        self.dawdle()
            .map(|()| drop(self.fetched.get_or_insert_default().insert(extent.window, sides)))
            .map(Ok)
    }

    fn poll_store(&mut self, extent: Extent<'_>, _: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        self.fetched.get_or_insert_default().remove(&extent.window);
        self.dawdle().map(Ok)
    }
}

pub struct Rank {
    pub engine: Engine<Awkward>,
    pub watch: Watch,
    events: VecDeque<Event>,
    /// `None` is the end of a control connection.
    inbox: VecDeque<(u32, Option<Message>)>,
    /// A stopped rank does nothing, and its connections stay open.
    pub stopped: bool,
}

pub struct Simulator {
    /// `None` is a rank that has been killed.
    pub ranks: Vec<Option<Rank>>,
    /// By sender and receiver.
    pub pipes: BTreeMap<(u32, u32), Arc<Mutex<Pipe>>>,
    pub rng: Rng,
    pub now: Instant,
    capacity: usize,
    linked: BTreeSet<(u32, u32)>,
}

impl Simulator {
    pub fn new(seed: u64, size: u32, tuning: Tuning, capacity: usize) -> Self {
        let roster = Arc::new(Roster {
            hosts: vec![Host { name: "sim".into(), ..Host::default() }],
            members: (0..size)
                .map(|rank| Member { pid: 100 + rank, ..Member::default() })
                .collect(),
            heartbeat: DEAD_AFTER / 6,
        });
        let now = Instant::now();
        let rank = |me| {
            let mut watch = Watch::new(me, Arc::clone(&roster), Some(DEAD_AFTER), now);
            for peer in control::neighbours(me, size) {
                watch.connected(peer, "a simulated connection".into(), false, now);
            }
            let engine = Engine::new(me, Arc::clone(&roster), tuning, Waker::noop().clone(), now);
            Some(Rank {
                engine,
                watch,
                events: VecDeque::new(),
                inbox: VecDeque::new(),
                stopped: false,
            })
        };
        let ranks = (0..size).map(rank).collect();
        Self {
            ranks,
            pipes: BTreeMap::new(),
            rng: Rng(seed),
            now,
            capacity,
            linked: BTreeSet::new(),
        }
    }

    pub fn rank(&mut self, rank: u32) -> &mut Rank {
        self.ranks[rank as usize].as_mut().unwrap()
    }

    /// Makes a group of `members` on one of them.
    pub fn open(&mut self, rank: u32, members: &[u32]) -> GroupKey {
        let shape = Shape { ranks: members.len() as u32, ranks_per_core: 1.0, wire_mbps: None };
        let index = members.iter().position(|&member| member == rank).unwrap();
        self.rank(rank).engine.open(members.into(), index as u32, shape)
    }

    /// Makes the group of all ranks on each.
    pub fn world(&mut self) -> Vec<GroupKey> {
        let members: Vec<u32> = (0..self.ranks.len() as u32).collect();
        members.iter().map(|&rank| self.open(rank, &members)).collect()
    }

    pub fn submit(&mut self, rank: u32, group: GroupKey, task: Task, memory: Awkward) -> Ticket {
        let now = self.now;
        self.rank(rank).engine.submit(group, task, memory, now)
    }

    /// Runs until a call ends, which it must within two minutes of simulated time.
    pub fn wait(&mut self, rank: u32, ticket: Ticket) -> Outcome<Awkward> {
        let deadline = self.now + Duration::from_secs(120);
        loop {
            if let Some(outcome) = self.rank(rank).engine.outcome(ticket) {
                return outcome;
            }
            assert!(self.now < deadline, "rank {rank} hangs");
            self.step();
        }
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.step();
        }
    }

    /// For each hit, runs so many steps and then flips one bit in every pipe.
    pub fn corrupt(&mut self, hits: &[(i32, usize, u8)]) {
        for &(steps, place, bit) in hits {
            (0..steps).for_each(|_| self.step());
            for pipe in self.pipes.values() {
                let bytes = &mut pipe.lock().unwrap().bytes;
                let len = bytes.len().max(1);
                bytes.get_mut(place % len).into_iter().for_each(|byte| *byte ^= 1 << bit);
            }
        }
    }

    pub fn kill(&mut self, rank: u32) {
        self.ranks[rank as usize] = None;
        for peer in control::neighbours(rank, self.ranks.len() as u32) {
            self.post(rank, peer, None);
        }
    }

    /// Gives most ranks a turn. Time passes only if none of them had anything to do.
    pub fn step(&mut self) {
        let mut busy = false;
        for rank in 0..self.ranks.len() as u32 {
            let runs = self.ranks[rank as usize].as_ref().is_some_and(|rank| !rank.stopped);
            if runs && self.rng.below(4) > 0 {
                busy |= self.turn(rank);
            }
        }
        if !busy {
            self.now += Duration::from_millis(5);
        }
    }

    fn turn(&mut self, me: u32) -> bool {
        let now = self.now;
        let Rank { engine, watch, events, inbox, .. } = self.rank(me);
        let mut busy = !inbox.is_empty() || !events.is_empty();
        for (peer, message) in inbox.drain(..) {
            match message {
                Some(message) => watch.received(peer, message, now),
                None => watch.disconnected(peer),
            }
        }
        watch.tick(now);
        events.drain(..).for_each(|event| engine.handle(event, now));
        engine.poll_memory();
        if engine.next_tick().is_some_and(|due| due <= now) {
            engine.tick(now);
        }
        for key in engine.rails().map(|(key, ..)| key).collect::<Vec<_>>() {
            busy |= engine.pump(key, now);
        }
        let requests = std::iter::from_fn(|| engine.request());
        let links: Vec<u32> = requests.filter_map(|request| watch.request(request)).collect();
        for output in std::iter::from_fn(|| watch.output()).collect::<Vec<_>>() {
            match output {
                Output::Send(peer, message) => self.post(me, peer, Some(message)),
                Output::Close(peer) => self.post(me, peer, None),
                Output::Event(event) => self.rank(me).events.push_back(event),
                Output::Letter(..) | Output::Connect(_) => unreachable!("nothing is dialled here"),
            }
        }
        links.into_iter().for_each(|peer| self.link(me, peer));
        busy
    }

    fn post(&mut self, from: u32, to: u32, message: Option<Message>) {
        if let Some(rank) = &mut self.ranks[to as usize] {
            rank.inbox.push_back((from, message));
        }
    }

    fn link(&mut self, a: u32, b: u32) {
        if !self.linked.insert((a.min(b), a.max(b))) {
            return;
        }
        for (me, peer) in [(a, b), (b, a)] {
            let wire = Box::new(SimWire {
                incoming: Arc::clone(self.pipes.entry((peer, me)).or_default()),
                outgoing: Arc::clone(self.pipes.entry((me, peer)).or_default()),
                capacity: self.capacity,
                rng: Rng(self.rng.below(usize::MAX) as u64),
            });
            if let Some(rank) = &mut self.ranks[me as usize] {
                rank.events.push_back(Event::Linked { peer, wire, relays: Vec::new() });
            }
        }
    }
}
