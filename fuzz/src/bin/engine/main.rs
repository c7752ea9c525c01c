//! Engines that read a peer's bytes. The input is a script: it has real engines make sound calls, and
//! meddles with their frames and notices in flight. Every call must end by its deadline, and succeed
//! if nothing was meddled with.

#![no_main]

mod operations;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use libfuzzer_sys::fuzz_target;
use operations::{Buffers, TIMEOUT, Work};
use ringway_collectives::choice::{Shape, Tuning};
use ringway_collectives::schedule::Algorithm;
use ringway_control::Roster;
use ringway_control::plane::{Event, Request};
use ringway_control::roster::{Host, Member};
use ringway_engine::{Engine, GroupKey, Operation, OperationId, Origin};
use ringway_fuzz::pipe::{Pipe, PipeConnection};
use ringway_fuzz::{Input, assert_printable};
use ringway_transport::link::HEADER_BYTES;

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
    now: Instant,
    operations: usize,
    meddled: bool,
}

struct Rank {
    engine: Engine<Buffers>,
    group: GroupKey,
    /// By sender.
    incoming: Vec<Pipe>,
    notices: VecDeque<(u32, Vec<u8>)>,
    to_do: VecDeque<(Operation, Buffers)>,
    op_ids: Vec<OperationId>,
}

impl Job {
    fn new(input: &mut Input<'_>) -> Self {
        let size = 2 + input.below(3);
        let algorithm = Algorithm::ALL.get(input.below(Algorithm::ALL.len() + 1)).copied();
        let tuning = Tuning { algorithm, segment_bytes: input.pick(&[64, 256, 8 << 10]) };
        let step_bytes = input.pick(&[usize::MAX, HEADER_BYTES + 4, 37]);
        let roster = Arc::new(Roster {
            hosts: vec![Host::default()],
            members: vec![Member::default(); size],
            heartbeat: TIMEOUT,
        });
        let pipes: Vec<Vec<Pipe>> =
            (0..size).map(|_| (0..size).map(|_| Pipe::default()).collect()).collect();
        let now = Instant::now();
        let rank = |me: usize| {
            let waker = Waker::noop().clone();
            let mut engine = Engine::new(me as u32, Arc::clone(&roster), tuning, None, waker, now);
            for peer in (0..size).filter(|&peer| peer != me) {
                let (incoming, outgoing) = (pipes[me][peer].clone(), pipes[peer][me].clone());
                let connection = Box::new(PipeConnection { incoming, outgoing, step_bytes });
                engine.handle(
                    Event::Linked {
                        peer: peer as u32,
                        generation: 0,
                        connection,
                        relays: Vec::new(),
                    },
                    now,
                );
            }
            let shape = Shape::flat(size as u32);
            Rank {
                group: engine.open(Origin::World, (0..size as u32).collect(), me as u32, shape),
                engine,
                incoming: pipes[me].clone(),
                notices: VecDeque::new(),
                to_do: VecDeque::new(),
                op_ids: Vec::new(),
            }
        };
        Self { ranks: (0..size).map(rank).collect(), now, operations: 0, meddled: false }
    }

    fn step(&mut self, input: &mut Input<'_>) {
        let size = self.ranks.len();
        let (action, me) = (input.below(8), input.below(size));
        let peer = |input: &mut Input<'_>| (me + 1 + input.below(size - 1)) % size;
        self.meddled |= action >= 5;
        match action {
            0 => self.plan(operations::collective(input, size as u32)),
            1 => self.plan(operations::message(input, size as u32)),
            2 => self.ranks[me].start(1, self.now),
            3 | 4 => drop(self.turn(me)),
            5 => meddle(&mut self.ranks[me].incoming[peer(input)].bytes(), input),
            6 => {
                let notices = &mut self.ranks[me].notices;
                match notices.back_mut().filter(|_| input.flag()) {
                    Some((_, notice)) => overwrite(notice, input),
                    None => notices.push_back((peer(input) as u32, input.chunk().into())),
                }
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
        let (now, Rank { engine, notices, .. }) = (self.now, &mut self.ranks[me]);
        let mut busy = !notices.is_empty();
        for (from, notice) in notices.drain(..) {
            engine.handle(Event::Notice { from, notice }, now);
        }
        if engine.next_tick().is_some_and(|due| due <= now) {
            engine.tick(now);
        }
        for (peer, _) in engine.links().to_vec() {
            busy |= engine.pump(peer, now);
        }
        while let Some(request) = self.ranks[me].engine.request() {
            let (only, notice) = match request {
                Request::Unicast { peer, notice } => (Some(peer as usize), notice),
                Request::Flood { notice, .. } | Request::Reply { notice, .. } => (None, notice),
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

    fn finish(mut self) {
        self.ranks.iter_mut().for_each(|rank| rank.start(usize::MAX, self.now));
        let deadline = self.now + TIMEOUT;
        loop {
            while (0..self.ranks.len()).filter(|&me| self.turn(me)).count() > 0 {}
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

/// Changes, repeats, loses or adds bytes in flight.
fn meddle(pipe: &mut VecDeque<u8>, input: &mut Input<'_>) {
    match input.below(4) {
        0 => overwrite(pipe.make_contiguous(), input),
        1 => {
            let mut copy: Vec<u8> =
                pipe.iter().take(HEADER_BYTES + 4 * input.below(256)).copied().collect();
            overwrite(&mut copy, input);
            pipe.extend(copy);
        }
        2 => drop(pipe.drain(..pipe.len().min(4 * input.below(256)))),
        _ => pipe.extend(input.chunk()),
    }
}

fn overwrite(bytes: &mut [u8], input: &mut Input<'_>) {
    let start = input.below(256) + HEADER_BYTES * input.below(4);
    let len = input.below(17);
    bytes.iter_mut().skip(start).zip(input.take(len)).for_each(|(to, from)| *to = *from);
}
