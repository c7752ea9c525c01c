//! Racks and cables that no setting names are found, and are the same at every start.

use ringway::{Group, Result};

use crate::checks::{BYTES, cluster, nodes, on_lan, sum};
use crate::common::assert_mentions;
use crate::common::every::check_every_collective;
use crate::common::job::{Exit, Job};
use crate::lab::{Host, Lab, Uplink};
use crate::reach::with_one_that_answers;

/// Prints the fingerprint, and the peers that got a share of a large sum.
fn show_layout(world: Group) -> Result<()> {
    sum(&world)?;
    let links = world.counters()?.links;
    let busy = links
        .iter()
        .filter(|link| link.rails.iter().map(|rail| rail.sent).sum::<u64>() > BYTES as u64 / 20);
    println!("peers {:?}", Vec::from_iter(busy.map(|link| link.peer)));
    println!("fingerprint {:016x}", world.layout_fingerprint());
    check_every_collective(&world, 30_001, |values| values)?;
    let some = Vec::from_iter(1..world.size());
    if world.rank() > 0 {
        check_every_collective(&world.subgroup(&some)?, 30_001, |values| values)?;
    }
    world.close()
}

/// Runs `job`, and returns the fingerprint that all ranks and the log agree on.
fn layout(job: Job) -> (String, Vec<Exit>) {
    let exits = job.env("RINGWAY_LOG", "info").run(show_layout);
    let printed = exits[0].stdout.lines().find_map(|line| line.strip_prefix("fingerprint "));
    let fingerprint = printed.unwrap().to_owned();
    exits.iter().for_each(|exit| assert_mentions(&exit.stdout, &[&fingerprint]));
    assert_mentions(&exits[0].stderr, &[&format!("layout {fingerprint}")]);
    (fingerprint, exits)
}

#[test]
fn racks_are_found_with_no_labels_and_labels_overrule_what_is_measured() {
    let racks = ["a", "b", "b", "a", "b"];
    let host = |n: usize| {
        Host::new(format!("node{n}")).nic("eth0", racks[n], format!("10.0.0.{}/24", n + 1))
    };
    let uplink = Uplink { switches: ["a", "b"], rate_mbps: 100 };
    let Some(lab) = Lab::with_uplinks((0..5).map(host), &[uplink]) else { return };
    // This is what Slurm sets when it knows no topology.
    let job = || lab.job("10.0.0.1", &nodes(5)).env("SLURM_TOPOLOGY_ADDR", "node");
    let (measured, exits) = layout(job());
    assert_mentions(&exits[0].stderr, &["2 islands, by measurements", "island: node0, node3\n"]);

    let labelled =
        (0..5).fold(job(), |job, rank| job.rank_env(rank, "RINGWAY_ISLAND", racks[rank]));
    assert_eq!(layout(labelled).0, measured);
    let (pinned, exits) = layout(job().env("RINGWAY_ISLAND", "all"));
    assert_mentions(&exits[0].stderr, &["all pairs of hosts are alike"]);
    assert_ne!(pinned, measured);
}

#[test]
fn a_flat_network_is_not_split() {
    let Some(lab) = cluster(6, |host, n| on_lan(host, n).rate(500)) else { return };
    let (first, exits) = layout(lab.job("10.0.0.1", &nodes(6)));
    assert_mentions(&exits[0].stderr, &["all pairs of hosts are alike"]);
    assert_eq!(layout(lab.job("10.0.0.1", &nodes(6))).0, first);
}

#[test]
fn which_interface_answers_arp_does_not_change_the_layout() {
    let Some(lab) = cluster(4, |host, n| {
        with_one_that_answers(host, n).nic("mgmt", "office", format!("192.168.0.{n}/24")).rate(50)
    }) else {
        return;
    };
    for _ in 0..3 {
        nodes(4).iter().for_each(|host| drop(lab.shell(host, "ip neigh flush nud all")));
        let (_, exits) = layout(lab.job("192.168.0.1", &nodes(4)));
        assert_mentions(&exits[0].stderr, &["all pairs of hosts are alike"]);
    }
}

#[test]
fn a_fast_network_within_each_half_makes_two_islands() {
    let Some(lab) = cluster(4, |host, n| {
        on_lan(host, n).rate(100).nic("ib0", ["even", "odd"][n % 2], format!("10.13.0.{n}/24"))
    }) else {
        return;
    };
    let (_, exits) = layout(lab.job("10.0.0.1", &nodes(4)));
    assert_mentions(&exits[0].stderr, &["2 islands, by measurements", "island: node0, node2\n"]);
}

#[test]
fn a_ring_of_cables_carries_the_data_whatever_the_order_of_the_ranks() {
    let Some(lab) = cluster(4, |host, n| {
        let (own, before) = (n % 4, n - 1);
        let host =
            on_lan(host, n).rate(50).nic("cable0", &format!("c{own}"), format!("10.1.{own}.1/30"));
        host.nic("cable1", &format!("c{before}"), format!("10.1.{before}.2/30"))
    }) else {
        return;
    };
    let job = || lab.job("10.0.0.1", &["node0", "node2", "node1", "node3"]);
    let (measured, exits) = layout(job());
    assert_mentions(&exits[0].stderr, &["collectives follow 4 cables"]);
    for (exit, peers) in exits.iter().zip(["[2, 3]", "[2, 3]", "[0, 1]", "[0, 1]"]) {
        assert_mentions(&exit.stdout, &[&format!("peers {peers}")]);
    }
    let pinned = job().env("RINGWAY_ISLAND", "all").env("RINGWAY_IFNAME", "cable*,eth0");
    let under_one_switch = job().env("SLURM_TOPOLOGY_ADDR", "switch.node");
    for job in [pinned, under_one_switch, job().env("RINGWAY_IFNAME", "cable*")] {
        assert_eq!(layout(job).0, measured);
    }
}
