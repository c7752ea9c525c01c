//! Network failures that cost a running job some of its ranks.

use nix::sys::signal::Signal;
use ringway::ErrorKind;

use crate::checks::{cluster, nodes, on_lan};
use crate::common::assert_mentions;
use crate::common::job::Ranks;
use crate::common::survival::survive;
use crate::lab::faults::Fault;
use crate::lab::{Host, Lab};

/// The single call site that starts these jobs. All ranks are at work when it returns.
fn at_work(lab: &Lab, hosts: &[String], masters: impl Fn(usize) -> &'static str) -> Ranks {
    let job = lab.job(masters(0), hosts).env("RINGWAY_DEAD_AFTER", "3s");
    let job = (0..hosts.len()).fold(job, |job, at| job.rank_env(at, "MASTER_ADDR", masters(at)));
    let mut ranks = job.start(survive);
    ranks.all_say(0..hosts.len(), "ready");
    ranks
}

fn on_one_lan(size: usize) -> Option<(Lab, Ranks)> {
    let lab = cluster(size, on_lan)?;
    let ranks = at_work(&lab, &nodes(size), |_| "10.0.0.1");
    Some((lab, ranks))
}

/// Splits the cluster in two. Each of its hosts must be in `near` or in `far`.
fn part<'a>(lab: &'a Lab, near: &[usize], far: &[usize]) -> Fault<'a> {
    let hosts = nodes(near.len() + far.len());
    let names = |side: &[usize]| side.iter().map(|&at| hosts[at].as_str()).collect::<Vec<_>>();
    lab.partition(&names(near), &names(far))
}

#[test]
fn a_host_that_is_cut_off_is_named_by_all_and_by_itself() {
    let Some((lab, mut ranks)) = on_one_lan(4) else { return };
    part(&lab, &[0], &[1, 2, 3]);
    ranks.release(&[0, 1, 2, 3]);
    for exit in ranks.went_on(&[1, 2, 3]) {
        exit.assert_met(ErrorKind::RankLost, Some(0), &["rank 0 (node0", "silent for 3s"]);
    }
    let alone = ranks.wait(0);
    alone.assert_met(ErrorKind::RankLost, Some(0), &["cut off"]);
    alone.assert_error(ErrorKind::Excluded, &[]);
}

#[test]
fn a_host_of_several_ranks_that_comes_back_too_late_disturbs_nobody() {
    let Some(lab) = cluster(3, on_lan) else { return };
    let hosts: Vec<_> = (0..9).map(|rank| format!("node{}", rank / 3)).collect();
    let mut ranks = at_work(&lab, &hosts, |_| "10.0.0.1");
    let outage = part(&lab, &[1], &[0, 2]);
    ranks.all_say(0..9, "paused");
    outage.lift();
    ranks.release(&Vec::from_iter(0..9));
    for exit in ranks.went_on(&[0, 1, 2, 6, 7, 8]) {
        assert_mentions(exit.stdout, &["met RankLost", "(node1, pid", "silent for 3s"]);
    }
    for rank in 3..6 {
        ranks.wait(rank).assert_error(ErrorKind::Excluded, &[]);
    }
}

fn assert_only_one_side_goes_on(winners: &[usize], losers: &[usize]) {
    let Some((lab, mut ranks)) = on_one_lan(winners.len() + losers.len()) else { return };
    part(&lab, winners, losers);
    ranks.release(&[winners, losers].concat());
    ranks.went_on(winners);
    for &rank in losers {
        ranks.wait(rank).assert_error(ErrorKind::Excluded, &["too few"]);
    }
}

#[test]
fn only_the_larger_side_of_a_partition_goes_on() {
    assert_only_one_side_goes_on(&[1, 2, 4], &[0, 3]);
}

#[test]
fn only_the_side_with_rank_0_goes_on_after_an_even_split() {
    assert_only_one_side_goes_on(&[0, 3], &[1, 2]);
}

/// Ranks 0 and 1 have an interface in both partitions. Of the four others, the odd ones are in the west.
fn with_two_gateways() -> Option<(Lab, Ranks)> {
    let nic = |host: Host, side: usize, n| {
        let partition = ["east", "west"][side];
        host.nic(partition, partition, format!("10.{side}.0.{n}/24"))
    };
    let lab = cluster(6, |host, n| match n {
        1 | 2 => nic(nic(host, 0, n), 1, n),
        _ => nic(host, (n - 1) % 2, n),
    })?;
    let ranks = at_work(&lab, &nodes(6), |rank| ["10.0.0.1", "10.1.0.1"][rank % 2]);
    Some((lab, ranks))
}

fn assert_partitions_go_on_without(victim: usize, signal: Signal) {
    let Some((_lab, mut ranks)) = with_two_gateways() else { return };
    ranks.signal(victim, signal);
    let rest: Vec<_> = (0..6).filter(|&rank| rank != victim).collect();
    ranks.release(&rest);
    for exit in ranks.went_on(&rest) {
        exit.assert_met(ErrorKind::RankLost, Some(victim), &[]);
    }
}

#[test]
fn partitions_go_on_through_the_other_relay_when_one_is_killed() {
    (0..2).for_each(|relay| assert_partitions_go_on_without(relay, Signal::SIGKILL));
}

#[test]
fn partitions_go_on_through_the_other_relay_when_one_is_stopped() {
    assert_partitions_go_on_without(1, Signal::SIGSTOP);
}

#[test]
fn a_rank_killed_behind_a_relay_is_named_and_not_the_relay() {
    assert_partitions_go_on_without(3, Signal::SIGKILL);
}
