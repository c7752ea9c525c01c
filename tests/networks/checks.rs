//! What the tests here mean by "works", and by "this interface carried the data".

use ringway::{Group, Result};

use crate::common::check_float_sum;
use crate::common::job::{Exit, Job, Ranks};
use crate::lab::{Host, Lab, MASTER_PORT, Traffic};

/// A prime, so that no group divides it evenly.
pub const COUNT: usize = 1_000_003;
/// The least that a rank sends, and receives, in an allreduce of [`COUNT`] floats.
pub const BYTES: usize = COUNT * size_of::<f32>();

/// A start-up timeout for a job whose network never comes up. It leaves a busy machine time to start the ranks.
pub const SHORT_WAIT: &str = "8s";

pub fn sum(group: &Group) -> Result<()> {
    check_float_sum(group, COUNT)
}

pub fn sum_and_close(world: Group) -> Result<()> {
    sum(&world)?;
    world.close()
}

/// The world, and then the groups of even and of odd ranks.
pub fn world_and_halves(world: Group) -> Result<()> {
    sum(&world)?;
    let half: Vec<usize> = (world.rank() % 2..world.size()).step_by(2).collect();
    sum(&world.subgroup(&half)?)?;
    world.close()
}

/// The single call site that starts the jobs of [`works`] and [`fails`], so that a test can use both.
fn start(job: Job) -> Ranks {
    job.start(sum_and_close)
}

/// Asserts that every rank gets the exact sum.
pub fn works(job: Job) -> Vec<Exit> {
    start(job).finish()
}

/// The same, and that no rank has anything to warn of, such as a relay or a long wait.
pub fn works_quietly(job: Job) {
    assert_quiet(&works(job));
}

/// Runs a job that should fail, and returns how each of its ranks ended.
pub fn fails(job: Job) -> Vec<Exit> {
    start(job).wait_for_all()
}

#[track_caller]
pub fn assert_quiet(exits: &[Exit]) {
    exits.iter().for_each(|exit| assert_eq!(exit.stderr, "", "rank {}", exit.rank));
}

/// Which of two interfaces in one subnet are rails depends on which answered ARP first.
#[track_caller]
pub fn assert_at_most_a_subnet_warning(exits: &[Exit]) {
    let mut warnings = exits[0].stderr.lines().filter(|line| line.contains("WARN"));
    assert!(warnings.all(|line| line.contains("are both in")), "{}", exits[0].stderr);
    assert_quiet(&exits[1..]);
}

/// Asserts that the data of a [`sum`] crossed `nic` both ways.
#[track_caller]
pub fn assert_carried(lab: &Lab, host: &str, nic: &str) {
    let traffic @ Traffic { sent, received } = lab.traffic(host, nic);
    assert!(sent.min(received) >= BYTES, "{nic} of {host} did not carry the data: {traffic:?}");
}

/// Asserts that no more than probes and control messages crossed `nic`.
#[track_caller]
pub fn assert_spared(lab: &Lab, host: &str, nic: &str) {
    let traffic @ Traffic { sent, received } = lab.traffic(host, nic);
    assert!(sent.max(received) < BYTES / 8, "{nic} of {host} carried data: {traffic:?}");
}

/// `node0`, `node1` and so on.
pub fn nodes(count: usize) -> Vec<String> {
    (0..count).map(|index| format!("node{index}")).collect()
}

/// A cluster of [`nodes`]. `equip` is given each with its number plus one, for its addresses.
pub fn cluster(count: usize, equip: impl Fn(Host, usize) -> Host) -> Option<Lab> {
    Lab::new(nodes(count).into_iter().zip(1..).map(|(name, n)| equip(Host::new(name), n)))
}

/// Puts a host on the plainest network, where `node0` is 10.0.0.1.
pub fn on_lan(host: Host, n: usize) -> Host {
    host.nic("eth0", "lan", format!("10.0.0.{n}/24"))
}

/// A firewall rule that makes `nic` useless for all but the rendezvous.
pub fn only_the_rendezvous(nic: &str) -> String {
    format!("iifname {nic} ct state new tcp dport != {MASTER_PORT} drop")
}

/// Asserts, from a log at the level `info`, that every link has these rails, and began on the first.
#[track_caller]
pub fn assert_rails(exits: &[Exit], first: &str, second: &str) {
    for exit in exits {
        let links: Vec<_> =
            exit.stderr.lines().filter(|line| line.contains("link to rank")).collect();
        let parts = [format!(" over {first}, "), format!(" and {second}, ")];
        let right = links.iter().all(|link| parts.iter().all(|part| link.contains(part)));
        assert!(right && !links.is_empty() && !exit.stderr.contains("WARN"), "{}", exit.stderr);
    }
}
