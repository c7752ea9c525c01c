//! Allreduce under ringway, timed as `method.h` says.
//!
//! Usage: `ringway run --ranks N -- ringway_allreduce BYTES...`

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use ringway::{Group, Op};

const BATCHES: usize = 5;
const WARM_UPS: usize = 2;
const BATCH_SECONDS: f64 = 0.1;
const MAX_CALLS: u32 = 10_000;
const PERIOD: usize = 251;

fn main() -> ExitCode {
    match time_sizes() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn time_sizes() -> Result<(), Box<dyn Error>> {
    let world = Group::from_env()?;
    for size in std::env::args().skip(1) {
        let bytes: usize = size.parse()?;
        let seconds = time_size(&world, bytes / size_of::<f32>())?;
        if world.rank() == 0 {
            println!("{bytes} {:.3}", seconds * 1e6);
        }
    }
    Ok(world.close()?)
}

fn time_size(world: &Group, count: usize) -> Result<f64, Box<dyn Error>> {
    let (rank, ranks) = (world.rank(), world.size());
    let mut x: Vec<f32> = (0..count).map(|i| (i % PERIOD + rank) as f32).collect();
    world.all_reduce(&mut x, Op::Sum)?;
    let sums = (0..count).map(|i| (i % PERIOD * ranks + ranks * (ranks - 1) / 2) as f32);
    if !sums.eq(x.iter().copied()) {
        return Err("wrong sum".into());
    }
    x.fill(0.0);

    let mut calls = 1;
    for _ in 0..WARM_UPS {
        calls = ((BATCH_SECONDS / batch(world, &mut x, calls)?) as u32).clamp(1, MAX_CALLS);
    }
    let mut times = [0.0; BATCHES];
    for time in &mut times {
        *time = batch(world, &mut x, calls)?;
    }
    times.sort_by(f64::total_cmp);
    Ok(times[BATCHES / 2])
}

fn batch(world: &Group, x: &mut [f32], calls: u32) -> Result<f64, ringway::Error> {
    world.barrier()?;
    let start = Instant::now();
    for _ in 0..calls {
        world.all_reduce(&mut *x, Op::Sum)?;
    }
    let mut seconds = [start.elapsed().as_secs_f64() / f64::from(calls)];
    world.all_reduce(&mut seconds[..], Op::Max)?;
    Ok(seconds[0])
}
