//! Whether a cluster gets the same layout at every start, and what measuring it costs.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{hint, thread};

use ringway::{Group, Result};

use crate::cluster::Shape;
use crate::lab::{Host, Lab};
use crate::samples::verdict;

const STARTS: usize = 50;
/// The most that measuring may add on the flat network of `FLAT_HOSTS`.
const TARGET_MS: f64 = 300.0;
const FLAT_HOSTS: usize = 16;

pub fn run() {
    println!(
        "## Layout\n\n{STARTS} starts of each cluster, every other one with all cores busy.\n"
    );
    println!(
        "| Cluster | Layout | The same every time | Measuring, median ms | With busy cores | Target |"
    );
    println!("|---|---|---|--:|--:|---|");
    for cluster in <Shape as clap::ValueEnum>::value_variants().iter().map(|shape| shape.cluster())
    {
        let Some((lab, _daemons)) = cluster.build() else { return };
        let hosts = Vec::from_iter((0..cluster.ranks).map(|rank| cluster.host_of(rank)));
        print_row(cluster.name, &lab, &hosts);
    }
    for rate in [Some(100), Some(1000), None] {
        let names = Vec::from_iter((0..FLAT_HOSTS).map(|host| format!("node{host}")));
        let host = |(name, n): (&String, usize)| {
            let host = Host::new(name).nic("eth0", "lan", format!("10.0.0.{n}/24"));
            rate.into_iter().fold(host.resolves("node0", "10.0.0.1"), Host::rate)
        };
        let Some(lab) = Lab::new(names.iter().zip(1..).map(host)) else { return };
        let speed = rate.map_or("no limit".into(), |mbps| format!("{mbps} Mbit/s"));
        print_row(&format!("{FLAT_HOSTS} hosts, flat, {speed}"), &lab, &names);
    }
    println!();
}

fn print_row(name: &str, lab: &Lab, hosts: &[String]) {
    let (mut layouts, mut times) = (BTreeMap::<String, usize>::new(), [Vec::new(), Vec::new()]);
    for start in 0..STARTS {
        let job = lab.job("node0", hosts).env("RINGWAY_LOG", "info").quiet();
        let exits = with_busy_cores(start % 2 == 1, || job.run(meet));
        let after =
            |words| exits[0].stderr.lines().find_map(|line| Some(line.split_once(words)?.1));
        *layouts.entry(after(": layout ").unwrap().into()).or_default() += 1;
        times[start % 2]
            .push(ringway_bootstrap::parse_duration(after("measuring took ").unwrap()).flatten());
    }
    let [idle, busy] = times.map(|times| {
        crate::samples::median_ms(
            times.into_iter().map(|time| time.unwrap_or(Duration::ZERO)).collect(),
        )
    });
    let words = layouts
        .iter()
        .map(|(layout, count)| format!("{}: {count}", layout.split_once(": ").unwrap().1));
    let target = if hosts.len() == FLAT_HOSTS { verdict(idle <= TARGET_MS) } else { "" };
    let (words, same) = (Vec::from_iter(words).join("; "), verdict(layouts.len() == 1));
    println!("| {name} | {words} | {same} | {idle:.0} | {busy:.0} | {target} |");
}

fn meet(world: Group) -> Result<()> {
    world.barrier()?;
    world.close()
}

fn with_busy_cores<T>(is_busy: bool, work: impl FnOnce() -> T) -> T {
    /// Ends the spinning, also if `work` panics.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(false, Relaxed);
        }
    }
    let is_busy = AtomicBool::new(is_busy && !crate::common::job::in_a_rank());
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while is_busy.load(Relaxed) {
                    hint::spin_loop();
                }
            });
        }
        let _stop = Stop(&is_busy);
        work()
    })
}
