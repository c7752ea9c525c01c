//! How well staging overlaps with the network: `cargo bench --bench cuda`.
//!
//! The mock driver's copies are slowed to the speed of a shaped network. Copying out, exchanging and
//! copying back, one after the other, would then take two ranks three times as long as the network
//! alone.

#[path = "../../tests/common/mod.rs"]
mod common;
#[path = "../../tests/lab/mod.rs"]
mod lab;
#[path = "../lab/samples.rs"]
mod samples;

use std::process::ExitCode;
use std::time::Instant;
use std::{env, thread};

use ringway::cuda::Cuda;
use ringway::cuda::cudarc::driver::CudaContext;
use ringway::{Group, Op, Result};

use common::job::{in_a_rank, parameter};
use common::{MIB, assert_same, sum_of_words, words};
use lab::{Host, Lab};
use samples::{largest, median_ms, report, verdict};

const RATE_MBPS: u32 = 1000;
/// What TCP carries at that rate, in frames of 1,500 bytes.
const COPY_MB_S: u32 = 120;
/// Ranks, and MiB.
const CASES: [(usize, usize); 4] = [(2, 16), (2, 64), (2, 256), (4, 64)];
const ROUNDS: usize = 3;
const TARGET: f64 = 1.3;

fn main() -> ExitCode {
    // `cargo bench` passes this flag, and `cargo test` does not.
    if !env::args().any(|flag| flag == "--bench") && !in_a_rank() {
        return ExitCode::SUCCESS;
    }
    // A job wants a thread with a name.
    let outcome = thread::Builder::new().name("staging".into()).spawn(run).unwrap().join();
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() {
    let names = ["node0", "node1", "node2", "node3"];
    let hosts = names.iter().zip(1..).map(|(&name, n)| {
        Host::new(name).nic("eth0", "lan", format!("10.0.0.{n}/24")).rate(RATE_MBPS)
    });
    let Some(lab) = Lab::new(hosts) else { return };
    println!("Allreduce at {RATE_MBPS} Mbit/s, copies at {COPY_MB_S} MB/s; median of {ROUNDS}\n");
    println!("| Ranks | MiB | Network alone, ms | Staged, ms | Ratio | At most {TARGET} |");
    println!("|---|---|---|---|---|---|");
    for (ranks, mib) in CASES {
        let job = lab
            .job("10.0.0.1", &names[..ranks])
            .env("LD_LIBRARY_PATH", ringway_cuda_mock::folder().display())
            .env("CUDA_MOCK_MB_S", COPY_MB_S)
            .env("BYTES", mib * MIB);
        let exits = job.quiet().run(alternate);
        let [alone, staged] = ["host", "device"].map(|name| median_ms(largest(&exits, name)));
        let (ratio, met) = (staged / alone, verdict(staged <= TARGET * alone));
        println!("| {ranks} | {mib} | {alone:.0} | {staged:.0} | {ratio:.2} | {met} |");
    }
}

fn alternate(world: Group) -> Result<()> {
    let count = parameter("BYTES") / size_of::<u32>();
    let stream = CudaContext::new(0).unwrap().default_stream();
    let mut on_host = words(world.rank(), count, 0);
    let mut on_device = stream.clone_htod(&on_host).unwrap();
    // The first calls open the links and pin the pool.
    world.all_reduce(&mut on_host, Op::Sum)?;
    assert_same(&on_host, &sum_of_words(world.size(), count, 0), "the sum on the host");
    world.all_reduce(&mut Cuda(&mut on_device), Op::Sum)?;
    for _ in 0..ROUNDS {
        time(&world, "host", || world.all_reduce(&mut on_host, Op::Sum))?;
        time(&world, "device", || world.all_reduce(&mut Cuda(&mut on_device), Op::Sum))?;
    }
    assert_same(&stream.clone_dtoh(&on_device).unwrap(), &on_host, "the sum on the device");
    Ok(())
}

fn time(world: &Group, name: &str, call: impl FnOnce() -> Result<()>) -> Result<()> {
    world.barrier()?;
    let start = Instant::now();
    call()?;
    report(name, start.elapsed());
    Ok(())
}
