//! What the tests here mean by "works", and by "this card carried the data".

use ringway::{Group, Result};

use crate::common::check_float_sum;
use crate::common::job::{Exit, Job};
use crate::lab::{Host, Lab, Traffic};

/// A prime, so that no group divides it evenly.
pub const COUNT: usize = 1_000_003;
/// The least that a rank sends, and receives, in an allreduce of [`COUNT`] floats.
pub const BYTES: usize = COUNT * size_of::<f32>();

pub fn sum(group: &Group) -> Result<()> {
    check_float_sum(group, COUNT)
}

pub fn sum_and_close(world: Group) -> Result<()> {
    sum(&world)?;
    world.close()
}

/// Asserts that every rank gets the exact sum.
pub fn works(job: Job) -> Vec<Exit> {
    job.run(sum_and_close)
}

/// The same, and that no rank has anything to warn of, such as a relay or a long wait.
pub fn works_quietly(job: Job) {
    assert_quiet(&works(job));
}

#[track_caller]
pub fn assert_quiet(exits: &[Exit]) {
    exits.iter().for_each(|exit| assert_eq!(exit.stderr, "", "rank {}", exit.rank));
}

/// Asserts that the data of a [`sum`] crossed `card` both ways.
#[track_caller]
pub fn assert_carried(lab: &Lab, host: &str, card: &str) {
    let traffic @ Traffic { sent, received } = lab.traffic(host, card);
    assert!(sent.min(received) >= BYTES, "{card} of {host} did not carry the data: {traffic:?}");
}

/// Asserts that no more than probes and control messages crossed `card`.
#[track_caller]
pub fn assert_spared(lab: &Lab, host: &str, card: &str) {
    let traffic @ Traffic { sent, received } = lab.traffic(host, card);
    assert!(sent.max(received) < BYTES / 8, "{card} of {host} carried data: {traffic:?}");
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
    host.card("eth0", "lan", format!("10.0.0.{n}/24"))
}
