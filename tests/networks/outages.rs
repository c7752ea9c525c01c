//! Networks that fail, or are merely slow, under a running job.

use nix::sys::signal::Signal;
use ringway::ErrorKind;

use crate::checks::{assert_quiet, cluster, nodes, on_lan};
use crate::common::job::Ranks;
use crate::common::survival::survive;
use crate::common::{assert_mentions, check_float_sum};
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

/// Makes the hosts of `near` apply `verdict` to all TCP between them and those of `far`.
fn sever(lab: &Lab, near: &[usize], far: &[usize], verdict: &str) {
    let set = |address: fn(usize) -> String| {
        far.iter().map(|rank| address(rank + 1)).collect::<Vec<_>>().join(", ")
    };
    let (v4, v6) = (set(|n| format!("10.0.0.{n}")), set(|n| format!("fe80::{n:x}")));
    let rules = format!(
        "nft -f - <<END
        table inet outage {{
            chain arriving {{
                type filter hook input priority 0
                ip saddr {{ {v4} }} meta l4proto tcp {verdict}
                ip6 saddr {{ {v6} }} meta l4proto tcp {verdict}
            }}
        }}\nEND"
    );
    near.iter().for_each(|rank| drop(lab.shell(&format!("node{rank}"), &rules)));
}

fn part(lab: &Lab, one: &[usize], other: &[usize]) {
    sever(lab, one, other, "drop");
    sever(lab, other, one, "drop");
}

#[test]
fn a_saturated_link_raises_no_alarm_and_no_warning() {
    let Some(lab) = cluster(3, |host, n| on_lan(host, n).rate(10)) else { return };
    // Each rank sends 16 MB, which takes longer than the first warning does.
    let job = lab.job("10.0.0.1", &nodes(3)).env("RINGWAY_DEAD_AFTER", "3s");
    assert_quiet(&job.run(|world| {
        check_float_sum(&world, 3_000_000)?;
        world.close()
    }));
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
    part(&lab, &[1], &[0, 2]);
    ranks.all_say(0..9, "paused");
    nodes(3).iter().for_each(|host| drop(lab.shell(host, "nft delete table inet outage")));
    ranks.release(&Vec::from_iter(0..9));
    for exit in ranks.went_on(&[0, 1, 2, 6, 7, 8]) {
        assert_mentions(exit.stdout, &["met RankLost", "(node1, pid", "silent for 3s"]);
    }
    for rank in 3..6 {
        ranks.wait(rank).assert_error(ErrorKind::Excluded, &[]);
    }
}

fn assert_all_go_on_after_a_broken_path(mut ranks: Ranks) {
    ranks.release(&[0, 1, 2, 3]);
    for exit in ranks.went_on(&[0, 1, 2, 3]) {
        exit.assert_met(ErrorKind::Network, None, &["rank 1 (node1", "rank 2 (node2"]);
    }
}

#[test]
fn a_path_that_is_reset_for_a_while_costs_no_rank() {
    let Some((lab, mut ranks)) = on_one_lan(4) else { return };
    sever(&lab, &[1], &[2], "reject with tcp reset");
    ranks.all_say(0..4, "paused");
    lab.shell("node1", "nft delete table inet outage");
    assert_all_go_on_after_a_broken_path(ranks);
}

#[test]
fn a_path_that_is_reset_for_good_costs_no_rank() {
    let Some((lab, ranks)) = on_one_lan(4) else { return };
    sever(&lab, &[1], &[2], "reject with tcp reset");
    assert_all_go_on_after_a_broken_path(ranks);
}

#[test]
fn a_path_that_drops_every_packet_costs_no_rank() {
    let Some((lab, ranks)) = on_one_lan(4) else { return };
    part(&lab, &[1], &[2]);
    assert_all_go_on_after_a_broken_path(ranks);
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
