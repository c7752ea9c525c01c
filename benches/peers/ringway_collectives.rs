//! Collectives under ringway, timed as `method.h` says.
//!
//! Usage: `ringway run --ranks N -- ringway_collectives [--bf16] BATCH_MS [COLLECTIVE BYTES]...`
//!
//! With `--bf16`, the elements are bf16 and the only collective is `all_reduce`.
//!
//! At the end, every rank prints `link RANK PEER KIND...` for each of its links, with a kind for each
//! rail. If `RINGWAY_TRANSPORT` names a single kind, a rail of another is an error.

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use half::bf16;
use ringway::{Group, Op, OutOfPlace};

const BATCHES: usize = 5;
const WARM_UPS: usize = 2;
const MAX_CALLS: u32 = 10_000;
const PERIOD: usize = 251;

fn main() -> ExitCode {
    match time_cases() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn time_cases() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1).peekable();
    let is_bf16 = args.next_if_eq("--bf16").is_some();
    let args: Vec<_> = args.collect();
    let (batch_ms, cases) = args.split_first().ok_or("expected BATCH_MS [COLLECTIVE BYTES]...")?;
    let batch_seconds = batch_ms.parse::<f64>()? / 1e3;
    let world = Group::from_env()?;
    for (name, bytes) in cases.iter().zip(cases.iter().skip(1)).step_by(2) {
        let len = bytes.parse::<usize>()?;
        let seconds = match (is_bf16, &**name) {
            (false, _) => time_collective(&world, name, len / size_of::<f32>(), batch_seconds)?,
            (true, "all_reduce") => time_bf16(&world, len / size_of::<bf16>(), batch_seconds)?,
            (true, _) => return Err("bf16 is for all_reduce".into()),
        };
        if world.rank() == 0 {
            println!("{name} {bytes} {:.3}", seconds * 1e6);
        }
    }
    report_links(&world)?;
    Ok(world.close()?)
}

fn report_links(world: &Group) -> Result<(), Box<dyn Error>> {
    let allowed = std::env::var("RINGWAY_TRANSPORT").unwrap_or_default();
    let only = ["shm", "verbs", "tcp"].into_iter().find(|&kind| kind == allowed.trim());
    let (rank, links) = (world.rank(), world.counters()?.links);
    // No rank closes its links before all have looked at theirs.
    world.barrier()?;
    if world.size() > 1 && links.iter().all(|link| link.rails.is_empty()) {
        return Err(format!("rank {rank} reports no rail").into());
    }
    for link in links {
        let kinds: Vec<_> = link.rails.iter().map(|rail| rail.transport.to_string()).collect();
        let (peer, listed) = (link.peer, kinds.join(" "));
        println!("link {rank} {peer} {listed}");
        if let Some(only) = only.filter(|only| kinds.iter().any(|kind| kind != only)) {
            return Err(format!("rank {rank} reaches rank {peer} by {listed}, not {only}").into());
        }
    }
    Ok(())
}

fn time_collective(
    world: &Group,
    name: &str,
    count: usize,
    batch_seconds: f64,
) -> Result<f64, Box<dyn Error>> {
    let (rank, ranks) = (world.rank(), world.size());
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    let block = count / ranks;
    let (blocks, own) = (block * ranks, rank * block);
    let at_root = |count| if rank == 0 { count } else { 0 };
    let sum = |i| (i % PERIOD * ranks + ranks * (ranks - 1) / 2) as f32;
    let gathered = |i| input(i / block, i % block);
    let case = |inputs, outputs| Case { world, batch_seconds, inputs, outputs };
    match name {
        "all_reduce" => case(count, None).time(sum, |b| world.all_reduce(&mut b.0, Op::Sum)),
        "barrier" => case(0, None).time(sum, |_| world.barrier()),
        "broadcast" => case(count, None).time(|i| input(0, i), |b| world.broadcast(&mut b.0, 0)),
        "reduce" => case(count, Some(at_root(count))).time(sum, |b| world.reduce(b, Op::Sum, 0)),
        "all_gather" => case(block, Some(blocks)).time(gathered, |b| world.all_gather(b)),
        "reduce_scatter" => {
            case(blocks, Some(block)).time(|i| sum(own + i), |b| world.reduce_scatter(b, Op::Sum))
        }
        "gather" => case(block, Some(at_root(blocks))).time(gathered, |b| world.gather(b, 0)),
        "scatter" => {
            case(at_root(blocks), Some(block)).time(|i| input(0, own + i), |b| world.scatter(b, 0))
        }
        "all_to_all" => case(blocks, Some(blocks))
            .time(|i| input(i / block, own + i % block), |b| world.all_to_all(b)),
        "sendrecv" => case(count, Some(count))
            .time(|i| input(previous, i), |b| world.send_recv(b, next, previous, 0)),
        _ => Err("no such collective".into()),
    }
}

fn time_bf16(world: &Group, count: usize, batch_seconds: f64) -> Result<f64, Box<dyn Error>> {
    let mut values = Vec::from_iter((0..count).map(|i| bf16::from_f32(input(world.rank(), i))));
    world.all_reduce(&mut values, Op::Sum)?;
    let sum = |i| (0..world.size()).map(|rank| bf16::from_f32(input(rank, i)).to_f32()).sum();
    if !(0..count).map(|i| bf16::from_f32(sum(i))).eq(values.iter().copied()) {
        return Err("wrong result".into());
    }
    values.fill(bf16::ZERO);
    Ok(median_batch(world, batch_seconds, || world.all_reduce(&mut values, Op::Sum))?)
}

fn input(rank: usize, i: usize) -> f32 {
    (i % PERIOD + rank) as f32
}

struct Case<'a> {
    world: &'a Group,
    batch_seconds: f64,
    inputs: usize,
    /// `None` for a call in place.
    outputs: Option<usize>,
}

impl Case<'_> {
    fn time(
        &self,
        expected: impl Fn(usize) -> f32,
        call: impl Fn(&mut OutOfPlace<Vec<f32>, Vec<f32>>) -> ringway::Result<()>,
    ) -> Result<f64, Box<dyn Error>> {
        let inputs = (0..self.inputs).map(|i| input(self.world.rank(), i)).collect();
        let mut buffers = OutOfPlace(inputs, vec![-1.0; self.outputs.unwrap_or(0)]);
        call(&mut buffers)?;
        let result = if self.outputs.is_some() { &buffers.1 } else { &buffers.0 };
        if !(0..result.len()).map(expected).eq(result.iter().copied()) {
            return Err("wrong result".into());
        }
        buffers.0.fill(0.0);
        Ok(median_batch(self.world, self.batch_seconds, || call(&mut buffers))?)
    }
}

fn median_batch(
    world: &Group,
    batch_seconds: f64,
    mut call: impl FnMut() -> ringway::Result<()>,
) -> ringway::Result<f64> {
    let mut calls = 1;
    for _ in 0..WARM_UPS {
        calls = ((batch_seconds / batch(world, calls, &mut call)?) as u32).clamp(1, MAX_CALLS);
    }
    let mut times = [0.0; BATCHES];
    for time in &mut times {
        *time = batch(world, calls, &mut call)?;
    }
    times.sort_by(f64::total_cmp);
    Ok(times[BATCHES / 2])
}

fn batch(
    world: &Group,
    calls: u32,
    mut call: impl FnMut() -> ringway::Result<()>,
) -> ringway::Result<f64> {
    world.barrier()?;
    let start = Instant::now();
    for _ in 0..calls {
        call()?;
    }
    let mut seconds = [start.elapsed().as_secs_f64() / f64::from(calls)];
    world.all_reduce(&mut seconds[..], Op::Max)?;
    Ok(seconds[0])
}
