//! What a failure and a status query cost each rank of a large job. `--nocapture` shows the counts.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use ringway_base::{FaultKind, codec};
use ringway_control::plane::Event;

use super::simulator::{Cluster, DEAD_AFTER};
use super::*;
use crate::status::{RankState, Report};

const RANKS_PER_HOST: u32 = 8;

struct Job {
    sim: Simulator,
    groups: Vec<GroupKey>,
    size: u32,
}

impl Job {
    fn new(size: u32) -> Self {
        let hosts = (0..size).map(|rank| rank / RANKS_PER_HOST).collect();
        let cluster = Cluster {
            hosts,
            islands: vec![0; size.div_ceil(RANKS_PER_HOST) as usize],
            slots: None,
        };
        let mut sim = Simulator::on(2, cluster, tiny(None), 500);
        let groups = sim.world();
        Self { sim, groups, size }
    }

    /// Runs `act`, and asserts that no rank sends and receives more than `factor` times log2(n) messages meanwhile.
    fn count(&mut self, what: &str, factor: u64, act: impl FnOnce(&mut Self)) {
        // A round of heartbeats lets the job settle.
        self.sim.run_for(Duration::from_secs(6));
        self.sim.ranks.iter_mut().flatten().for_each(|rank| rank.messages = 0);
        let began = Instant::now();
        act(self);
        let counts = Vec::from_iter(self.sim.ranks.iter().flatten().map(|rank| rank.messages));
        let (most, mean) =
            (*counts.iter().max().unwrap(), counts.iter().sum::<u64>() / counts.len() as u64);
        let (size, seconds) = (self.size, began.elapsed().as_secs_f32());
        println!(
            "{size} ranks, {what}: {mean} messages a rank, and at most {most} ({seconds:.0} s, {:.2} GB)",
            peak_gigabytes()
        );
        assert!(peak_gigabytes() < 8.0);
        assert!(most <= factor * u64::from(size.ilog2()), "{what}");
        assert_eq!(self.sim.dropped(), 0);
    }

    /// Asserts that each of `ranks` that lives knows of all those that are `lost`, and blames one.
    fn assert_known(&mut self, ranks: impl Iterator<Item = u32>, lost: &[u32]) {
        for (me, rank) in ranks.filter_map(|me| Some((me, self.sim.ranks[me as usize].as_ref()?))) {
            assert!(lost.iter().all(|&other| rank.detector.is_gone(other)), "on rank {me}");
            let fault = rank.engine.failure(self.groups[me as usize]).unwrap();
            assert_eq!(fault.kind, FaultKind::RankLost, "{fault}");
            assert!(
                !self.sim.runs(fault.rank.unwrap()) || lost.contains(&fault.rank.unwrap()),
                "{fault}"
            );
        }
    }

    fn kill(&mut self, ranks: &[u32]) {
        self.sim.kill_all(ranks);
        self.sim.run_for(Duration::from_secs(2));
        self.assert_known(0..self.size, ranks);
    }

    fn ask_for_status(&mut self) {
        let (sender, report) = mpsc::channel();
        let (client, now) = (Box::new(move |bytes| sender.send(bytes).unwrap()), self.sim.now);
        self.sim.rank(1).engine.handle(Event::Status(client), now);
        self.sim.run_for(Duration::from_millis(500));
        let Report { ranks, .. } = codec::decode(&report.try_recv().unwrap()).unwrap();
        for (rank, report) in (0..).zip(ranks) {
            match report.state {
                RankState::Alive(_) => assert!(self.sim.runs(rank)),
                RankState::Lost(_) => assert!(!self.sim.runs(rank)),
                state => panic!("rank {rank} is {state:?}"),
            }
        }
    }

    fn shrink(&mut self) {
        let living = Vec::from_iter((0..self.size).filter(|&rank| self.sim.runs(rank)));
        let ids = Vec::from_iter(
            living.iter().map(|&rank| self.sim.shrink(rank, self.groups[rank as usize], None)),
        );
        living.iter().zip(ids).for_each(|(&rank, id)| self.sim.wait(rank, id).result.unwrap());
        let survivors = self.sim.survivors(living[0], self.groups[living[0] as usize]);
        assert!(survivors.iter().map(|(rank, _)| rank).eq(&living));
    }
}

fn costs(size: u32) {
    let mut job = Job::new(size);
    job.count("one death", 12, |job| job.kill(&[size / 3]));
    let hosts = Vec::from_iter(size / 2..size / 2 + 512);
    job.count("the loss of 512 ranks at once", 80, |job| job.kill(&hosts));
    job.count("a status query", 20, Job::ask_for_status);
    if size > 1024 {
        job.count("a shrink", 50, Job::shrink);
    }
}

/// The most memory that this process has held.
fn peak_gigabytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    peak.unwrap().parse::<f64>().unwrap() * 1024.0 / 1e9
}

#[test]
fn costs_at_1024_ranks() {
    costs(1024);
}

#[test]
#[ignore = "it takes minutes and gigabytes"]
fn costs_at_4096_ranks() {
    costs(4096);
}

#[test]
#[ignore = "it takes minutes and gigabytes"]
fn costs_at_16384_ranks() {
    costs(16_384);
}

#[test]
fn a_job_of_1000_ranks_is_cut_in_two() {
    let mut job = Job::new(1000);
    job.count("a partition", 100, |job| {
        job.sim.partition(0..520);
        job.sim.run_for(2 * DEAD_AFTER);
        job.assert_known(0..520, &Vec::from_iter(520..1000));
    });
}
