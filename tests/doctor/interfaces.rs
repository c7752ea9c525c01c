//! Hosts with several interfaces: a verdict for each, and advice that keeps them all in use.

use crate::job::{DoctorJob, cluster, with_fabric};
use crate::lab::{Host, Lab};

/// Three hosts with `count` interfaces in one subnet, each on the switch that `switch` names.
fn rails_in_one_subnet(switch: fn(usize) -> String, count: usize) -> Option<Lab> {
    let host = |n: usize| {
        let name = format!("node{n:02}");
        let host = Host::new(&name).resolves(&name, format!("10.0.0.{n}"));
        (0..count).fold(host, |host, k| {
            host.nic(&format!("rail{k}"), &switch(k), format!("10.0.{k}.{n}/16")).rate(100)
        })
    };
    Lab::new((1..=3).map(host))
}

#[test]
fn a_dead_cable_among_interfaces_of_one_subnet_is_named() {
    let Some(lab) = rails_in_one_subnet(|k| format!("switch{k}"), 4) else { return };
    lab.cut("node02", "rail2");
    let outcome = DoctorJob::new(&lab, 1..=3).run();
    outcome.assert(3, &["unreachable 2"]).says(&[
        "rail2 on node02 reaches no other host",
        "receives no packets",
        "faulty: rail2 on node02\n",
        "sound: rail2 on node[01,03] and rail[0-1,3] on node[01-03]\n",
        // The routing table would take Gloo over the first rail, whichever it were given.
        "export GLOO_SOCKET_IFNAME=rail0 NCCL_SOCKET_IFNAME==rail0 RINGWAY_IFNAME='*'\n",
    ]);
    assert_eq!(outcome.report["interfaces"].as_array().unwrap().len(), 12);
}

#[test]
fn interfaces_that_answer_for_each_other_are_untested_and_not_accused() {
    let Some(lab) = rails_in_one_subnet(|_| "lan".into(), 2) else { return };
    DoctorJob::new(&lab, 1..=3)
        .run()
        .assert(0, &["arp"])
        .says(&["arp_ignore=1", "untested: rail[0-1] on node[01-03]"]);
}

#[test]
fn the_advice_leaves_ringway_all_its_rails() {
    let rail = |host: Host, n, k: usize, mbps| {
        host.nic(&format!("rail{k}"), &format!("s{k}"), format!("10.{k}.0.{n}/24")).rate(mbps)
    };
    let Some(lab) = cluster(2, |host, n| rail(rail(host, n, 1, 300), n, 2, 300)) else { return };
    let outcome = DoctorJob::new(&lab, 1..=2).run();
    outcome.assert(0, &[]).says(&[
        "GLOO_SOCKET_IFNAME=rail1,rail2 ",
        "tried: ringway",
        "inferred: Gloo and NCCL were not run",
    ]);
    let script =
        format!("{}; exec \"$0\" interfaces", outcome.report["exports"][0].as_str().unwrap());
    let mut shell = lab.command("node01", "sh");
    let listing =
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_ringway")]).output().unwrap().stdout;
    assert_eq!(
        String::from_utf8(listing).unwrap().lines().filter(|line| line.ends_with("  used")).count(),
        3
    );
}

#[test]
fn an_unplugged_interface_is_a_fault_even_of_two_hosts_unless_the_user_has_left_it_out() {
    let Some(lab) = cluster(2, with_fabric) else { return };
    lab.unplug("node02", "ib0");
    crate::common::wait_until("the carrier is gone", || {
        lab.shell("node02", "ip link show ib0").contains("state DOWN")
    });
    DoctorJob::new(&lab, 1..=2)
        .run()
        .assert(3, &["broken_interface 2"])
        .says(&["ib0 on node02 has no carrier"]);
    DoctorJob::new(&lab, 1..=2)
        .each(|_, command| command.env("RINGWAY_IFNAME", "eth0"))
        .run()
        .assert(0, &[]);
}

#[test]
fn a_duplicate_address_has_both_owners_and_a_lower_reported_speed_its_host() {
    let equip =
        |host: Host, n: usize| with_fabric(if n == 1 { host.speed(1000) } else { host }, n.min(3));
    let Some(lab) = cluster(4, equip) else { return };
    DoctorJob::new(&lab, 1..=4).run().assert(3, &["duplicate_address 3 4", "slow_host 1"]).says(&[
        "ib0 on node03 and ib0 on node04 have the same address, 10.13.0.3",
        "eth0 on node01 reports 1.0 Gbit/s, where other hosts report 10 Gbit/s",
    ]);
}

#[test]
fn an_rdma_port_that_is_down_is_a_fault_and_every_port_has_a_verdict() {
    let Some(lab) = cluster(2, |host, _| host) else { return };
    let hosts = [1, 2].map(|number| crate::verbs::Host::with_rails(number, 0..2));
    hosts[1].adapter("mlx5_1").set("ports/1/state", "1: DOWN");
    let job = DoctorJob::new(&lab, 1..=2).each(|rank, command| {
        command.env("MOCK_FABRIC", hosts[0].path().to_string());
        command
            .env("LD_LIBRARY_PATH", ringway_verbs_mock::folder())
            .env("SYSFS_PATH", hosts[rank].path().to_string())
    });
    job.run().assert(3, &["broken_interface 2"]).says(&[
        "mlx5_1:1 on node02 cannot be used: the port is down",
        "sound: eth0,mlx5_0:1 on node[01-02]",
        "untested: mlx5_1:1 on node01: no link has used the port",
    ]);
}

#[test]
fn a_carrier_that_drops_for_a_moment_is_a_fault() {
    let Some(lab) = cluster(3, with_fabric) else { return };
    let mut job = DoctorJob::new(&lab, 1..=3).start();
    crate::common::wait_until("the tests have begun", || {
        lab.traffic("node03", "eth0").sent > 200_000
    });
    lab.unplug("node03", "ib0").lift();
    let outcome = job.outcome(0);
    outcome.says(&["ib0 on node03 lost its carrier during the test"]);
    assert_eq!(outcome.code, 3);
}
