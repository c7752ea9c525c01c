//! How much of a started allreduce is hidden behind what the caller does meanwhile.

use std::thread;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use ringway::{Group, Op, Result};

use crate::common::job::Exit;
use crate::common::{MIB, assert_same, noise};
use crate::lab::{Host, Lab};
use crate::samples::{largest, median_ms, report, verdict};
use crate::work::Work;

const BYTES: usize = 32 * MIB;
const RATE_MBPS: u32 = 1000;
const ROUNDS: usize = 7;
const TARGET_PERCENT: f64 = 90.0;

/// What the caller does between start and wait.
#[derive(Clone, Copy)]
enum Workload {
    Computes,
    /// As when a GPU computes.
    Sleeps,
}

/// One rank's side of the allreduce.
struct Sum {
    world: Group,
    input: Vec<f32>,
    expected: Vec<f32>,
}

/// What a stretch of a rank's code took.
struct Cost {
    wall: Duration,
    /// Of all the rank's threads, in user and kernel mode.
    cpu: Duration,
}

pub fn run() {
    let names = ["node0", "node1"];
    let hosts = names.iter().zip(1..).map(|(&name, n)| {
        Host::new(name).nic("eth0", "lan", format!("10.0.0.{n}/24")).rate(RATE_MBPS)
    });
    let Some(lab) = Lab::new(hosts) else { return };
    print_table(&lab.job("10.0.0.1", &names).quiet().run(measure_all));
}

fn measure_all(world: Group) -> Result<()> {
    let sum = Sum::new(world);
    // The first one opens the links and their congestion windows.
    sum.blocking()?;
    let time =
        (0..3).try_fold(Duration::MAX, |best, _| sum.blocking().map(|c| c.wall.min(best)))?;
    let work = Work::lasting(time);
    for _ in 0..ROUNDS {
        let Cost { wall, cpu } = sum.blocking()?;
        report("blocking", wall);
        report("cpu", cpu);
        for workload in Workload::ALL {
            let pass = || match workload {
                Workload::Computes => work.run(),
                Workload::Sleeps => thread::sleep(time),
            };
            report(&workload.alone(), measure(&sum.world, pass)?.1.wall);
            report(&workload.overlapped(), sum.started(pass)?.wall);
        }
    }
    Ok(())
}

impl Workload {
    const ALL: [Self; 2] = [Self::Computes, Self::Sleeps];

    fn title(self) -> &'static str {
        match self {
            Self::Computes => "computes",
            Self::Sleeps => "sleeps",
        }
    }

    fn alone(self) -> String {
        format!("{} alone", self.title())
    }

    fn overlapped(self) -> String {
        format!("{} overlapped", self.title())
    }
}

impl Sum {
    /// The values are small whole numbers, so their sum is exact.
    fn new(world: Group) -> Self {
        let times = |factor: usize| -> Vec<f32> {
            let value = |index| ((noise(0, index, 0) % 251 + 1) * factor as u64) as f32;
            (0..BYTES / size_of::<f32>()).map(value).collect()
        };
        Self { input: times(world.rank() + 1), expected: times((1..=world.size()).sum()), world }
    }

    fn blocking(&self) -> Result<Cost> {
        self.checked(|mut values| self.world.all_reduce(&mut values, Op::Sum).map(|()| values))
    }

    fn started(&self, meanwhile: impl FnOnce()) -> Result<Cost> {
        self.checked(|values| {
            let pending = self.world.start().all_reduce(values, Op::Sum);
            meanwhile();
            pending.wait()
        })
    }

    fn checked(&self, all_reduce: impl FnOnce(Vec<f32>) -> Result<Vec<f32>>) -> Result<Cost> {
        let values = self.input.clone();
        let (sums, cost) = measure(&self.world, || all_reduce(values))?;
        assert_same(&sums?, &self.expected, "the sums");
        Ok(cost)
    }
}

/// Runs `body` between barriers, so that no rank prepares or checks while another is timed.
fn measure<T>(world: &Group, body: impl FnOnce() -> T) -> Result<(T, Cost)> {
    world.barrier()?;
    let (cpu_before, began) = (cpu_time(), Instant::now());
    let output = body();
    let cost = Cost { wall: began.elapsed(), cpu: cpu_time() - cpu_before };
    world.barrier()?;
    Ok((output, cost))
}

fn cpu_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
    Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
}

fn print_table(exits: &[Exit]) {
    let median = |name: &str| median_ms(largest(exits, name));
    let (blocking, cpu) = (median("blocking"), median("cpu"));
    let (ranks, cores) = (exits.len(), thread::available_parallelism().unwrap());
    println!("## Overlap\n");
    println!("An allreduce of {} MiB of f32 on {ranks} hosts at {RATE_MBPS} Mbit/s.", BYTES / MIB);
    println!("T is the allreduce alone, C the caller alone, and B start, caller and wait.");
    println!("Hidden is (T + C - B) / T. Medians of {ROUNDS} rounds, each of its slower rank.\n");
    println!("| The caller | T (ms) | C (ms) | B (ms) | Hidden | Target: {TARGET_PERCENT}% |");
    println!("|---|--:|--:|--:|--:|---|");
    for workload in Workload::ALL {
        let (alone, both) = (median(&workload.alone()), median(&workload.overlapped()));
        let hidden = 100.0 * (blocking + alone - both) / blocking;
        let (title, verdict) = (workload.title(), verdict(hidden >= TARGET_PERCENT));
        println!("| {title} | {blocking:.1} | {alone:.1} | {both:.1} | {hidden:.1}% | {verdict} |");
    }
    let share = 100.0 * cpu / blocking;
    println!("\nThe blocking allreduce uses {cpu:.1} ms of a rank's CPU time, {share:.0}% of T.");
    println!("The {ranks} ranks, their progress threads and the kernel share {cores} cores.\n");
}
