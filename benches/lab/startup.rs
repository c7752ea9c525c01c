//! What misleading networks add to the start of a job.

use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use ringway::{Group, Op, Result};

use crate::lab::{Host, Lab};
use crate::samples::{largest, median_ms, report, verdict};

const SIZES: [usize; 2] = [4, 16];
const ROUNDS: usize = 5;
/// The most that a shape may add to the clean one.
const TARGET_MS: f64 = 500.0;

/// In a rank: the time just before it calls `Group::from_env`.
static CALLED: OnceLock<Duration> = OnceLock::new();

#[derive(Clone, Copy)]
enum Shape {
    Clean,
    Decoys,
    DeadNetwork,
    Partitions,
}

struct Case {
    shape: Shape,
    names: Vec<String>,
    lab: Lab,
    times: Vec<Duration>,
}

pub fn run() {
    let mut by_size = Vec::new();
    for size in SIZES {
        let cases: Option<Vec<_>> =
            Shape::ALL.iter().map(|&shape| Case::new(shape, size)).collect();
        let Some(mut cases) = cases else { return };
        for _ in 0..ROUNDS {
            cases.iter_mut().for_each(Case::measure);
        }
        let medians = cases.into_iter().map(|case| (case.shape, median_ms(case.times)));
        by_size.push((size, medians.collect()));
    }
    print_table(&by_size);
}

impl Shape {
    const ALL: [Self; 4] = [Self::Clean, Self::Decoys, Self::DeadNetwork, Self::Partitions];

    fn title(self) -> &'static str {
        match self {
            Self::Clean => "one clean network",
            Self::Decoys => "plus docker0 and usb0 decoys",
            Self::DeadNetwork => "plus a faster network that drops everything",
            Self::Partitions => "two eth0 partitions, joined by ib0",
        }
    }

    /// Gives the `n`th host of `size`, from 1, its interfaces. `10.0.0.0/24` always reaches all hosts.
    fn equip(self, host: Host, n: usize, size: usize) -> Host {
        let (whole, other) = (format!("10.0.0.{n}/24"), format!("10.1.0.{n}/24"));
        match self {
            Self::Clean => host.nic("eth0", "lan", whole),
            Self::Decoys => host
                .dead_end("docker0", "172.17.0.1/16")
                .dead_end("usb0", "169.254.3.1/16")
                .nic("eth0", "lan", whole),
            Self::DeadNetwork => host
                .nic("eth0", "lan", whole)
                .nic("ib0", "fabric", other)
                .speed(100_000)
                .filter("input", "iifname ib0 drop"),
            Self::Partitions => {
                let partition = if n <= size / 2 { "west" } else { "east" };
                host.nic("eth0", partition, other).nic("ib0", "fabric", whole)
            }
        }
    }
}

impl Case {
    fn new(shape: Shape, size: usize) -> Option<Self> {
        let names: Vec<_> = (0..size).map(|rank| format!("node{rank}")).collect();
        let hosts = names.iter().zip(1..).map(|(name, n)| shape.equip(Host::new(name), n, size));
        let lab = Lab::new(hosts)?;
        Some(Self { shape, names, lab, times: Vec::new() })
    }

    fn measure(&mut self) {
        // A round must not profit from the neighbours that the last one found, or gave up on.
        for name in &self.names {
            self.lab.shell(name, "ip neigh flush all");
        }
        let job = self.lab.job("10.0.0.1", &self.names).quiet();
        CALLED.get_or_init(now);
        let exits = job.run(first_all_reduce);
        self.times.push(largest(&exits, "finished")[0] - largest(&exits, "called")[0]);
    }
}

fn first_all_reduce(world: Group) -> Result<()> {
    let mut ones = [1u32; 16];
    world.all_reduce(&mut ones, Op::Sum)?;
    let finished = now();
    assert_eq!(ones, [world.size() as u32; 16]);
    // A rank that exits would take a core from those that are still being timed.
    world.barrier()?;
    report("called", *CALLED.get().unwrap());
    report("finished", finished);
    Ok(())
}

/// The hosts of a lab share this clock.
fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

fn print_table(by_size: &[(usize, Vec<(Shape, f64)>)]) {
    println!("## Startup\n");
    println!("From the last call of `Group::from_env` until all ranks have their first sum.");
    println!("Medians of {ROUNDS} rounds.\n");
    println!("| Hosts | Networks | Time (ms) | Added (ms) | Target: at most {TARGET_MS} added |");
    println!("|--:|---|--:|--:|---|");
    for (size, medians) in by_size {
        let [(Shape::Clean, clean), others @ ..] = &medians[..] else {
            unreachable!("the clean shape comes first")
        };
        println!("| {size} | {} | {clean:.1} | | |", Shape::Clean.title());
        for (shape, time) in others {
            let (title, added) = (shape.title(), time - clean);
            let verdict = verdict(added <= TARGET_MS);
            println!("| {size} | {title} | {time:.1} | {added:+.1} | {verdict} |");
        }
    }
    println!();
}
