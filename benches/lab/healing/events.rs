//! The events that the benchmark measures. Each runs a fresh job on a fresh cluster.

use std::thread;
use std::time::Duration;

use super::stream::{Plan, Stream, Timeline, now};
use crate::lab::{Host, Lab};

pub const HOSTS: [&str; 4] = ["node0", "node1", "node2", "node3"];
pub const RATE_MBPS: u32 = 500;
pub const OUTAGES: [Duration; 3] =
    [Duration::from_secs(5), Duration::from_secs(15), Duration::from_secs(25)];

const LAST_CALLS: usize = 3;
/// These take long enough to include several probes of a rail that was dropped.
const THROUGHPUT_CALLS: usize = 20;

pub fn reset(turn: usize) -> Option<Duration> {
    pause_on_two_rails(turn, |lab, host| {
        assert_eq!(lab.reset(host, &lab.connections(host)[..1]), 1, "`ss --kill` reset nothing");
    })
}

pub fn carrier_loss(turn: usize) -> Option<Duration> {
    pause_on_two_rails(turn, |lab, host| drop(lab.unplug(host, ["eth0", "eth1"][turn % 2])))
}

pub fn silent_rail(nic: &str, turn: usize) -> Option<Duration> {
    pause_on_two_rails(turn, |lab, host| drop(lab.cut(host, nic)))
}

pub fn killed_gateway(turn: usize) -> Option<Duration> {
    pause_behind_gateways(turn, |_, stream, gateway| {
        stream.kill(gateway);
        Some(gateway)
    })
}

pub fn silent_gateway(turn: usize) -> Option<Duration> {
    pause_behind_gateways(turn, |lab, _, gateway| {
        for nic in ["eth0", "eth1"] {
            lab.cut(&format!("node{gateway}"), nic);
        }
        None
    })
}

pub fn outage(turn: usize) -> Option<Duration> {
    let lab = cluster(2)?;
    let stream = start(&lab, LAST_CALLS);
    let host = HOSTS[turn % HOSTS.len()];
    let fault = lab.cut(host, "eth0").and(lab.cut(host, "eth1"));
    thread::sleep(OUTAGES[turn]);
    let returned = now();
    fault.lift();
    stream.finish(None).iter().map(|timeline| timeline.pause_from(returned)).max()
}

/// Kills one of the ranks that `hosts` places.
pub fn kill(hosts: &[&str], turn: usize) -> Option<Duration> {
    let lab = cluster(2)?;
    let victim = turn % hosts.len();
    let plan = Plan { members: 0..hosts.len(), mortal: victim..victim + 1, last_calls: 0 };
    let mut stream = Stream::start(&lab, lab.job("10.0.0.1", hosts), hosts, plan);
    stagger(turn);
    let killed = stream.kill(victim);
    Some(stream.last_error(victim) - killed)
}

/// The mean time of a call after every host's second rail went silent, and in a job that never had one.
pub fn call_times_on_one_rail() -> Option<[Duration; 2]> {
    let measure = |rails| {
        let lab = cluster(rails)?;
        let stream = start(&lab, THROUGHPUT_CALLS);
        if rails == 2 {
            HOSTS.iter().for_each(|host| drop(lab.cut(host, "eth1")));
        }
        stream.finish(None).iter().map(Timeline::mean_call).max()
    };
    Some([measure(2)?, measure(1)?])
}

/// `fail` is given a different host in each turn.
fn pause_on_two_rails(turn: usize, fail: impl FnOnce(&Lab, &str)) -> Option<Duration> {
    let lab = cluster(2)?;
    let stream = start(&lab, LAST_CALLS);
    stagger(turn);
    let event = now();
    fail(&lab, HOSTS[turn % HOSTS.len()]);
    stream.finish(None).iter().map(|timeline| timeline.pause_around(event)).max()
}

/// Ranks 0 and 1 are gateways, and the group has two ranks in each partition. `lose` is given the busier gateway,
/// and returns it if its process has ended.
fn pause_behind_gateways(
    turn: usize,
    lose: impl FnOnce(&Lab, &mut Stream, usize) -> Option<usize>,
) -> Option<Duration> {
    let hosts = ["node0", "node1", "node2", "node3", "node4", "node5"];
    let lab = Lab::new(hosts.into_iter().enumerate().map(|(rank, name)| match rank {
        0 | 1 => plug(plug(Host::new(name), 0, rank), 1, rank),
        _ => plug(Host::new(name), rank / 4, rank),
    }))?;
    let job = lab.job("10.0.0.1", &hosts);
    let job = (4..6).fold(job, |job, rank| job.rank_env(rank, "MASTER_ADDR", "10.1.0.1"));
    let plan = Plan { members: 2..6, mortal: 0..2, last_calls: LAST_CALLS };
    let mut stream = Stream::start(&lab, job, &hosts, plan);
    let busier = (0..2).max_by_key(|&gateway| lab.traffic(hosts[gateway], "eth0").sent)?;
    stagger(turn);
    let event = now();
    let gone = lose(&lab, &mut stream, busier);
    stream.finish(gone).iter().map(|timeline| timeline.pause_around(event)).max()
}

/// Makes the event of each turn fall at another point of a call.
fn stagger(turn: usize) {
    thread::sleep(Duration::from_millis(20 + 45 * turn as u64));
}

fn start(lab: &Lab, last_calls: usize) -> Stream {
    let plan = Plan { members: 0..HOSTS.len(), mortal: 0..0, last_calls };
    Stream::start(lab, lab.job("10.0.0.1", &HOSTS), &HOSTS, plan)
}

fn cluster(rails: usize) -> Option<Lab> {
    let host = |(index, name)| (0..rails).fold(Host::new(name), |host, net| plug(host, net, index));
    Lab::new(HOSTS.into_iter().enumerate().map(host))
}

/// Puts the host of that index on network `net`.
fn plug(host: Host, net: usize, index: usize) -> Host {
    let nic = format!("eth{net}");
    host.nic(&nic, &nic, format!("10.{net}.0.{}/24", index + 1)).rate(RATE_MBPS)
}
