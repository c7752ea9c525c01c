//! Networks that come up after the ranks have met.

use ringway::ErrorKind;

use crate::checks::{
    SHORT_WAIT, assert_carried, assert_rails, cluster, fails, nodes, on_lan, only_the_rendezvous,
    sum_and_close,
};
use crate::common::job::{Exit, Job};
use crate::common::{assert_mentions, process, wait_until};
use crate::lab::{Lab, MASTER_PORT};

/// Starts `job`, waits until it says that it is waiting for `awaited`, and runs `script` on every host.
fn works_after(lab: &Lab, job: Job, awaited: &str, script: impl Fn(usize) -> String) -> Vec<Exit> {
    let mut ranks = job.start(sum_and_close);
    (0..3).for_each(|rank| ranks.wait_for_log(rank, awaited));
    nodes(3).iter().zip(1..).for_each(|(host, n)| drop(lab.shell(host, &script(n))));
    let exits = ranks.finish();
    assert!(!exits[0].stderr.contains("will relay"), "{}", exits[0].stderr);
    exits
}

fn without_the_wait(log: &str) -> String {
    Vec::from_iter(log.lines().filter(|line| !line.contains("start-up has waited"))).join("\n")
}

#[test]
fn a_firewall_that_opens_late_costs_no_rail() {
    let Some(lab) = cluster(3, |host, n| {
        let host = on_lan(host, n).nic("eth1", "second", format!("10.1.0.{n}/24")).speed(100);
        host.filter("input", only_the_rendezvous("\"eth*\""))
    }) else {
        return;
    };
    let job = lab
        .job("10.0.0.1", &nodes(3))
        .env("RINGWAY_LOG", "info")
        .env("RINGWAY_IFNAME", "eth0,eth1");
    let awaited = "for the network: the hosts fall into 3 partitions";
    let mut exits = works_after(&lab, job, awaited, |_| "nft flush ruleset".into());
    exits.iter_mut().for_each(|exit| exit.stderr = without_the_wait(&exit.stderr));
    assert_rails(&exits, "eth0", "eth1");
}

#[test]
fn a_named_interface_may_get_its_carrier_and_its_address_late() {
    let Some(lab) = cluster(3, |host, n| on_lan(host, n).nic("ib0", "fabric", "").ipv4_only())
    else {
        return;
    };
    nodes(3).iter().for_each(|host| drop(lab.shell(host, "ip link set ib0 down")));
    let job = lab.job("10.0.0.1", &nodes(3)).env("RINGWAY_IFNAME", "ib0");
    let bring_up = |n| format!("ip link set ib0 up; ip address add 10.13.0.{n}/24 dev ib0");
    works_after(&lab, job, "no interface is usable on node0, node1, node2", bring_up);
    assert_carried(&lab, "node1", "ib0");
}

#[test]
fn a_network_that_comes_up_while_rank_0_waits_for_the_others_is_used() {
    let Some(lab) = cluster(2, |host, n| on_lan(host, n).nic("ib0", "fabric", "").ipv4_only())
    else {
        return;
    };
    let mut ranks =
        lab.job("10.13.0.1", &nodes(2)).env("RINGWAY_LOG", "info").prepare(sum_and_close);
    ranks.spawn(0);
    wait_until("the rendezvous is open", || process::ports(ranks.pid(0)).contains(&MASTER_PORT));
    for (host, n) in nodes(2).iter().zip(1..) {
        lab.shell(host, &format!("ip address add 10.13.0.{n}/24 dev ib0"));
    }
    ranks.spawn(1);
    assert_mentions(&ranks.finish()[0].stderr, &["network ib0: node0, node1"]);
}

#[test]
fn all_ranks_give_up_at_the_first_ones_timeout() {
    let Some(lab) =
        cluster(2, |host, n| on_lan(host, n).filter("input", only_the_rendezvous("eth0")))
    else {
        return;
    };
    for exit in
        fails(lab.job("10.0.0.1", &nodes(2)).rank_env(1, "RINGWAY_INIT_TIMEOUT", SHORT_WAIT))
    {
        exit.assert_error(
            ErrorKind::Network,
            &["2 partitions", "no reply", "start-up timed out after"],
        );
    }
}
