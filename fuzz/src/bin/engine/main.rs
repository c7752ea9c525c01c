//! Engines that read a peer's bytes. The input is a script: it has real engines make sound calls, replaces
//! their connections, and meddles with their frames and notices in flight. Every call must end by its
//! deadline, and succeed if nothing was meddled with.

#![no_main]

mod operations;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use libfuzzer_sys::fuzz_target;
use operations::{Buffers, TIMEOUT, Work};
use ringway_base::{Fault, FaultKind, codec};
use ringway_collectives::choice::{Shape, Tuning};
use ringway_collectives::schedule::Algorithm;
use ringway_control::Roster;
use ringway_control::plane::{Event, Request};
use ringway_control::roster::{Host, Member};
use ringway_engine::{Engine, GroupKey, Operation, OperationId, Origin};
use ringway_fuzz::pipe::{Pipe, PipeConnection};
use ringway_fuzz::{Input, assert_printable};
use ringway_transport::link::{Offsets, SHORT_HEADER_BYTES};

const MAX_STEPS: usize = 64;
const MAX_OPERATIONS: usize = 6;

fuzz_target!(|bytes: &[u8]| {
    let mut input = Input(bytes);
    let mut job = Job::new(&mut input);
    for _ in 0..MAX_STEPS {
        if !input.is_empty() {
            job.step(&mut input);
        }
    }
    job.finish();
});

struct Job {
    ranks: Vec<Rank>,
    /// The generation of each pair's latest connection, by its lower and its higher rank.
    generations: BTreeMap<(usize, usize), u32>,
    step_bytes: usize,
    now: Instant,
    operations: usize,
    meddled: bool,
}

struct Rank {
    engine: Engine<Buffers>,
    group: GroupKey,
    /// The latest connections, by sender.
    incoming: Vec<Pipe>,
    /// The connections that the engine has yet to be given.
    linked: VecDeque<Event>,
    notices: VecDeque<(u32, Vec<u8>)>,
    to_do: VecDeque<(Operation, Buffers)>,
    op_ids: Vec<OperationId>,
}

impl Job {
    fn new(input: &mut Input<'_>) -> Self {
        let size = 2 + input.below(3);
        let algorithm = Algorithm::ALL.get(input.below(Algorithm::ALL.len() + 1)).copied();
        let tuning = Tuning { algorithm, segment_bytes: input.pick(&[64, 256, 8 << 10]) };
        let step_bytes = input.pick(&[usize::MAX, SHORT_HEADER_BYTES + 4, 37]);
        let roster = Arc::new(Roster {
            hosts: vec![Host::default()],
            members: vec![Member::default(); size],
            heartbeat: TIMEOUT,
        });
        let now = Instant::now();
        let rank = |me: usize| {
            let waker = Waker::noop().clone();
            let mut engine = Engine::new(me as u32, Arc::clone(&roster), tuning, None, waker, now);
            let shape = Shape::flat(size as u32);
            Rank {
                group: engine.open(Origin::World, (0..size as u32).collect(), me as u32, shape),
                engine,
                incoming: vec![Pipe::default(); size],
                linked: VecDeque::new(),
                notices: VecDeque::new(),
                to_do: VecDeque::new(),
                op_ids: Vec::new(),
            }
        };
        let (ranks, generations) = ((0..size).map(rank).collect(), BTreeMap::new());
        let mut job = Self { ranks, generations, step_bytes, now, operations: 0, meddled: false };
        for me in 0..size {
            (0..me).for_each(|peer| job.link(me, peer, Some(0)));
        }
        // Otherwise a script begins in the exchange of counts, which takes it a few turns to get through.
        if input.flag() {
            job.settle();
        }
        job
    }

    /// Gives a pair a connection of this generation, unless it has had one as late. `None` stands for the next.
    fn link(&mut self, me: usize, peer: usize, generation: Option<u32>) {
        let pair = (me.min(peer), me.max(peer));
        let latest = self.generations.get(&pair).copied();
        let generation = generation.unwrap_or(latest.unwrap_or(0).saturating_add(1));
        if Some(generation) <= latest {
            return;
        }
        self.generations.insert(pair, generation);
        let pipes = [Pipe::default(), Pipe::default()];
        for (side, (me, peer)) in [(me, peer), (peer, me)].into_iter().enumerate() {
            let connection =
                Box::new(PipeConnection::new(&pipes[side], &pipes[1 - side], self.step_bytes));
            let (rank, relays) = (&mut self.ranks[me], Vec::new());
            rank.incoming[peer] = pipes[side].clone();
            rank.linked.push_back(Event::Linked {
                peer: peer as u32,
                generation,
                connection,
                relays,
            });
        }
    }

    fn step(&mut self, input: &mut Input<'_>) {
        let size = self.ranks.len();
        let (action, me) = (input.below(10), input.below(size));
        let peer = |input: &mut Input<'_>| (me + 1 + input.below(size - 1)) % size;
        self.meddled |= action >= 6;
        match action {
            0 => self.plan(operations::collective(input, size as u32)),
            1 => self.plan(operations::message(input, size as u32)),
            2 => self.ranks[me].start(1, self.now),
            3 | 4 => drop(self.turn(me)),
            5 => self.link(me, peer(input), None),
            6 => meddle(&mut self.ranks[me].incoming[peer(input)].bytes(), input),
            7 => {
                let notices = &mut self.ranks[me].notices;
                match notices.back_mut().filter(|_| input.flag()) {
                    Some((_, notice)) => overwrite(notice, input),
                    None => notices.push_back((peer(input) as u32, input.chunk().into())),
                }
            }
            8 => {
                let from = peer(input) as u32;
                self.ranks[me].notices.push_back((from, link_notice(input)));
            }
            _ => self.now += Duration::from_millis(10) * input.byte().into(),
        }
    }

    fn plan(&mut self, work: Vec<Work>) {
        self.operations += 1;
        for (rank, operation, buffers) in
            work.into_iter().filter(|_| self.operations <= MAX_OPERATIONS)
        {
            self.ranks[rank as usize].to_do.push_back((operation, buffers));
        }
    }

    /// Whether the rank had anything to do.
    fn turn(&mut self, me: usize) -> bool {
        let (now, Rank { engine, linked, notices, .. }) = (self.now, &mut self.ranks[me]);
        let mut busy = !linked.is_empty() || !notices.is_empty();
        linked.drain(..).for_each(|event| engine.handle(event, now));
        for (from, notice) in notices.drain(..) {
            engine.handle(Event::Notice { from, notice }, now);
        }
        if engine.next_tick().is_some_and(|due| due <= now) {
            engine.tick(now);
        }
        for (peer, _) in engine.links().to_vec() {
            busy |= engine.pump(peer, now);
        }
        busy = busy || engine.idle();
        while let Some(request) = self.ranks[me].engine.request() {
            let (only, notice) = match request {
                Request::Unicast { peer, notice } => (Some(peer as usize), notice),
                Request::Flood { notice, .. } | Request::Reply { notice, .. } => (None, notice),
                Request::Link { peer, generation } => {
                    self.link(me, peer as usize, Some(generation));
                    busy = true;
                    continue;
                }
                _ => continue,
            };
            for (peer, rank) in self.ranks.iter_mut().enumerate() {
                if only.map_or(peer != me, |only| only == peer) {
                    rank.notices.push_back((me as u32, notice.clone()));
                    busy = true;
                }
            }
        }
        busy
    }

    /// Gives the ranks turns until none has anything to do.
    fn settle(&mut self) {
        while (0..self.ranks.len()).filter(|&me| self.turn(me)).count() > 0 {}
    }

    fn finish(mut self) {
        self.ranks.iter_mut().for_each(|rank| rank.start(usize::MAX, self.now));
        let deadline = self.now + TIMEOUT;
        loop {
            self.settle();
            if self.ranks.iter().all(Rank::is_done) {
                break;
            }
            assert!(self.now < deadline, "a call has outlasted its deadline");
            self.now += TIMEOUT / 10;
        }
        for Rank { mut engine, group, op_ids, .. } in self.ranks {
            for op_id in op_ids {
                if let Err(fault) = engine.outcome(op_id).unwrap().result {
                    assert!(self.meddled, "{fault}");
                    assert_printable(fault);
                }
            }
            engine.close(group).into_iter().for_each(assert_printable);
        }
    }
}

impl Rank {
    fn start(&mut self, count: usize, now: Instant) {
        for (operation, buffers) in self.to_do.drain(..count.min(self.to_do.len())) {
            self.op_ids.push(self.engine.submit(self.group, operation, buffers, now));
        }
    }

    fn is_done(&self) -> bool {
        self.op_ids.iter().all(|&op_id| self.engine.has_ended(op_id))
    }
}

/// A notice that a link has stalled or has been closed. The first number is its place in the engine's `Notice`.
fn link_notice(input: &mut Input<'_>) -> Vec<u8> {
    if input.flag() {
        let offsets = Offsets { generation: input.number() as u32, received: input.number() };
        return codec::encode(&(1u32, offsets));
    }
    let fault = Fault::new(FaultKind::Protocol, input.text()).blaming(input.number() as u32);
    codec::encode(&(2u32, input.flag().then_some(fault)))
}

/// Changes, repeats, loses or adds bytes in flight.
fn meddle(pipe: &mut VecDeque<u8>, input: &mut Input<'_>) {
    match input.below(4) {
        0 => overwrite(pipe.make_contiguous(), input),
        1 => {
            let mut copy: Vec<u8> =
                pipe.iter().take(SHORT_HEADER_BYTES + 4 * input.below(256)).copied().collect();
            overwrite(&mut copy, input);
            pipe.extend(copy);
        }
        2 => drop(pipe.drain(..pipe.len().min(4 * input.below(256)))),
        _ => pipe.extend(input.chunk()),
    }
}

fn overwrite(bytes: &mut [u8], input: &mut Input<'_>) {
    let start = input.below(256) + SHORT_HEADER_BYTES * input.below(4);
    let len = input.below(17);
    bytes.iter_mut().skip(start).zip(input.take(len)).for_each(|(to, from)| *to = *from);
}
