//! How often the doctor names the faults that the generator has planted, and how often it accuses a healthy cluster.
//!
//! `TEST_SEEDS=7,9` runs only those clusters.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

use serde_json::Value;

use crate::generator::{Cluster, Fault, Kind, Way};
use crate::job::{DoctorJob, Outcome};

/// A cluster mostly waits, so several run at once.
const AT_ONCE: usize = 4;

#[test]
fn a_sample_of_planted_faults_is_named() {
    assert_eq!(failures(4, |seed| names_the_faults(&Cluster::new(seed, true))), [0; 0]);
}

#[test]
fn a_sample_of_healthy_clusters_passes() {
    assert_eq!(failures(2, |seed| accuses_nobody(&Cluster::new(seed, false))), [0; 0]);
}

#[test]
#[ignore = "it takes about 20 minutes; docs/doctor.md has its rates"]
fn of_200_faulty_clusters_it_names_the_faults_of_95_percent() {
    let missed = failures(200, |seed| names_the_faults(&Cluster::new(seed, true)));
    assert!(missed.len() <= 10, "{missed:?}");
}

#[test]
#[ignore = "it takes minutes, and keeps the cores busy"]
fn of_50_healthy_clusters_it_accuses_none() {
    let (passes, is_done) =
        (|seed| accuses_nobody(&Cluster::new(seed, false)), AtomicBool::new(false));
    let mut accused = failures(25, passes);
    thread::scope(|scope| {
        for _ in 0..2 * thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let outcome = scope.spawn(|| failures(25, |seed| passes(25 + seed))).join();
        is_done.store(true, Relaxed);
        accused.extend(outcome.unwrap().into_iter().map(|seed| 25 + seed));
    });
    assert_eq!(accused, [0; 0]);
}

/// The seeds below `count` that fail.
fn failures(count: usize, passes: impl Fn(usize) -> bool + Sync) -> Vec<usize> {
    let chosen = std::env::var("TEST_SEEDS")
        .map(|list| list.split(',').map(|seed| seed.parse().unwrap()).collect());
    let (seeds, next): (Vec<usize>, _) =
        (chosen.unwrap_or_else(|_| (0..count).collect()), AtomicUsize::new(0));
    let work = || {
        let seeds = std::iter::from_fn(|| seeds.get(next.fetch_add(1, Relaxed)).copied());
        Vec::from_iter(
            seeds.filter(|&seed| !passes(seed)).inspect(|seed| println!("FAILED: seed {seed}")),
        )
    };
    let failed = thread::scope(|scope| {
        [(); AT_ONCE].map(|()| scope.spawn(work)).map(|thread| thread.join().unwrap()).concat()
    });
    println!("{} of {} clusters failed: {failed:?}", failed.len(), seeds.len());
    failed
}

fn examine(cluster: &Cluster) -> Option<Outcome> {
    let lab = cluster.build()?;
    let outcome = DoctorJob::new(&lab, 1..=cluster.hosts).start().outcome(0);
    println!("{cluster:?}");
    Some(outcome)
}

fn accuses_nobody(cluster: &Cluster) -> bool {
    examine(cluster).is_none_or(|outcome| {
        outcome.code == 0 && outcome.report["findings"] == Value::Array(Vec::new())
    })
}

/// Whether every fault is named with its interface, its host and its direction, and no other interface is called faulty.
fn names_the_faults(cluster: &Cluster) -> bool {
    let Some(Outcome { code, report, .. }) = examine(cluster) else { return true };
    let numbers = |hosts: &Value| {
        Vec::from_iter(
            hosts.as_array().unwrap().iter().map(|host| host.as_u64().unwrap() as usize + 1),
        )
    };
    let is_named = |fault: &Fault| {
        let (kind, words) = expected(fault.kind);
        report["findings"].as_array().unwrap().iter().any(|finding| {
            let (text, hosts) = (finding["text"].as_str().unwrap(), numbers(&finding["hosts"]));
            let has_hosts = match fault.kind {
                Kind::Oversubscribed | Kind::SlowUplink => {
                    let islands = &report["networks"]
                        [finding["network"].as_u64().unwrap_or(0) as usize]["islands"];
                    has_racks(cluster, islands.as_array().unwrap().iter().map(numbers).collect())
                }
                _ => culprits(fault).iter().all(|host| hosts.contains(host)),
            };
            finding["kind"] == kind
                && has_hosts
                && text.contains(&format!("rail{}", fault.rail))
                && text.contains(words)
        })
    };
    let is_guilty = |interface: &Value| {
        let host = interface["host"].as_u64().unwrap() as usize + 1;
        cluster.faults.iter().any(|fault| {
            culprits(fault).contains(&host) && interface["name"] == format!("rail{}", fault.rail)
        })
    };
    let mut accused = report["interfaces"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|interface| interface["verdict"] == "faulty");
    code != 0 && cluster.faults.iter().all(is_named) && accused.all(is_guilty)
}

/// Whether `islands` are the racks, as far as the hosts without faults of their own go.
fn has_racks(cluster: &Cluster, islands: Vec<Vec<usize>>) -> bool {
    let sound = |mut hosts: Vec<usize>| {
        hosts.retain(|host| cluster.faults.iter().all(|fault| !culprits(fault).contains(host)));
        hosts
    };
    let islands = Vec::from_iter(islands.into_iter().map(sound));
    cluster.racks().map(sound).iter().all(|rack| islands.contains(rack))
}

fn culprits(fault: &Fault) -> Vec<usize> {
    match fault.kind {
        Kind::BlockedPair { other } | Kind::Duplicate { other } => vec![fault.host, other],
        _ => vec![fault.host],
    }
}

/// The kind of the finding, and words that its text must have.
fn expected(kind: Kind) -> (&'static str, &'static str) {
    match kind {
        Kind::Loss { way: Way::Sending, .. } => ("loss", "packets from node"),
        Kind::Loss { way: Way::Receiving, .. } => ("loss", "packets to node"),
        Kind::Loss { way: Way::Both, .. } => ("loss", "packets to and from node"),
        Kind::Slow { way: Way::Sending, .. } => ("slow_host", "when it sends"),
        Kind::Slow { way: Way::Receiving, .. } => ("slow_host", "when it receives"),
        Kind::Slow { way: Way::Both, .. } => ("slow_host", "both ways"),
        Kind::DeadCable => ("unreachable", "reaches no other host"),
        Kind::Unplugged => ("broken_interface", "no carrier"),
        Kind::NarrowPort => ("unreachable", "large ones stall"),
        Kind::Firewall => ("one_way", "fails to node"),
        Kind::BlockedPair { .. } => ("unreachable", "fails "),
        Kind::Duplicate { .. } => ("duplicate_address", "the same address"),
        Kind::Oversubscribed => ("oversubscribed", "racks"),
        Kind::SlowUplink => ("slow_uplink", "uplink"),
    }
}
