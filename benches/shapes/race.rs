//! Running the contenders on one cluster, and their samples.

use std::collections::BTreeSet;
use std::time::Duration;

use tempfile::TempDir;

use crate::checks;
use crate::cluster::Cluster;
use crate::contender::{Contender, Library};
use crate::lab::Lab;
use crate::lab::processes;
use crate::launch::{CALLS, Launch};
use crate::programs::Programs;

const TURN_LIMIT: Duration = Duration::from_secs(90);
/// For a peer on a split cluster, which may wait for ever for a host that it cannot reach.
const SPLIT_LIMIT: Duration = Duration::from_secs(20);
/// A peer that takes this many times the wire limit is too far behind to need another sample.
const FAR_BEHIND: f64 = 2.0;

pub struct Race {
    pub cluster: Cluster,
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub contender: Contender,
    pub samples: Vec<Sample>,
    /// What to show in place of a time.
    no_time: Option<&'static str>,
    faults: BTreeSet<String>,
}

pub struct Sample {
    pub ms: f64,
    /// Per call, on each rail of the busiest of the tightest links, the busier way.
    pub rail_bytes: Vec<usize>,
}

impl Race {
    pub fn run(
        cluster: Cluster,
        libraries: &[Library],
        programs: &Programs,
        rounds: u8,
    ) -> Result<Self, String> {
        let (lab, _daemons) = cluster.build().ok_or("this machine cannot build a cluster")?;
        let field = Contender::ALL.into_iter().filter(|one| one.runs_on(cluster.shape));
        let field = field.filter(|one| libraries.contains(&one.library));
        let mut entries: Vec<_> = field.map(Entry::new).collect();
        let (count, rounds) = (entries.len(), usize::from(rounds));
        for round in 0..rounds {
            // The order rotates, so that no contender always has the same place in a round.
            for place in 0..count {
                let entry = &mut entries[(place + round * count / rounds) % count];
                if entry.goes_on(&cluster) {
                    eprintln!(
                        "{}, round {}/{rounds}: {}",
                        cluster.name,
                        round + 1,
                        entry.contender
                    );
                    entry.take_sample(&cluster, &lab, programs);
                }
            }
        }
        Ok(Self { cluster, entries })
    }

    pub fn entry(&self, contender: Contender) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.contender == contender)
    }

    pub fn ms(&self, contender: Contender) -> Option<f64> {
        Some(self.entry(contender)?.median().ok()?.ms)
    }

    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.entries.iter().flat_map(move |Entry { contender, faults, .. }| {
            faults.iter().map(move |why| format!("{contender} on {}: {why}", self.cluster.name))
        })
    }
}

impl Entry {
    /// The sample with the median time, or the slower of two. The error is the word for having none.
    pub fn median(&self) -> Result<&Sample, &'static str> {
        self.no_time.map_or_else(|| Ok(&self.samples[self.samples.len() / 2]), Err)
    }

    fn new(contender: Contender) -> Self {
        Self { contender, samples: Vec::new(), no_time: None, faults: BTreeSet::new() }
    }

    fn is_peer(&self) -> bool {
        self.contender.library != Library::Ringway
    }

    fn goes_on(&self, cluster: &Cluster) -> bool {
        let far_behind = |best: &Sample| best.ms > FAR_BEHIND * cluster.wire_limit_ms();
        self.no_time.is_none() && !(self.is_peer() && self.samples.first().is_some_and(far_behind))
    }

    fn take_sample(&mut self, cluster: &Cluster, lab: &Lab, programs: &Programs) {
        let folder = TempDir::new().unwrap();
        let (contender, scratch) = (self.contender, folder.path());
        let commands = Launch { contender, cluster, lab, programs, scratch }.commands();
        let cut_off = self.is_peer() && cluster.is_split();
        let limit = if cut_off { SPLIT_LIMIT } else { TURN_LIMIT };
        let before = cluster.counters(lab);
        let timed = processes::run(commands, limit, scratch)
            .and_then(|stdout| Ok((milliseconds(&stdout, cluster.bytes)?, stdout)));
        let rail_bytes = busiest(&before, &cluster.counters(lab));
        let bytes = rail_bytes.iter().sum();
        match timed {
            Ok((ms, stdout)) => {
                self.faults.extend(checks::traffic(cluster, bytes));
                if !self.is_peer() {
                    self.faults.extend(checks::links(cluster, &stdout));
                }
                self.samples.push(Sample { ms, rail_bytes });
                self.samples.sort_by(|a, b| a.ms.total_cmp(&b.ms));
            }
            // With the bytes of two calls sent, the first had ended, so it had connected.
            Err(why) if cut_off && bytes * CALLS < 2 * cluster.least_bytes() => {
                eprintln!("{why}");
                self.no_time = Some("cannot connect");
            }
            Err(why) => {
                self.faults.insert(why);
                self.no_time = Some("failed");
            }
        }
    }
}

fn milliseconds(stdout: &str, bytes: usize) -> Result<f64, String> {
    let start = format!("all_reduce {bytes} ");
    let micros = stdout.lines().find_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok());
    micros.map(|micros| micros / 1e3).ok_or_else(|| format!("expected a time, got {stdout:?}"))
}

fn busiest(before: &[Vec<usize>], after: &[Vec<usize>]) -> Vec<usize> {
    let per_call = |(before, after): (&Vec<usize>, &Vec<usize>)| -> Vec<_> {
        before.iter().zip(after).map(|(before, after)| (after - before) / CALLS).collect()
    };
    before.iter().zip(after).map(per_call).max_by_key(|rails| rails.iter().sum::<usize>()).unwrap()
}
