//! Networks that reach only some hosts, and the topology that the ranks build from their probes.

use ringway::ErrorKind;

use crate::checks::{
    SHORT_WAIT, assert_carried, assert_quiet, cluster, fails, nodes, works, world_and_halves,
};
use crate::common::assert_mentions;
use crate::common::job::Exit;
use crate::lab::{Host, Lab};

/// `eth0` is one subnet, but stops at each partition's edge, and the host names lead to it.
pub fn two_partitions_and_a_fabric() -> Option<Lab> {
    cluster(4, |host, n| {
        let partition = if n <= 2 { "west" } else { "east" };
        let host = host.nic("eth0", partition, format!("10.11.0.{n}/16"));
        let host = host.nic("ib0", "fabric", format!("10.13.0.{n}/16"));
        let host = host.resolves("node0-ib", "10.13.0.1");
        (0..4).fold(host, |host, i| host.resolves(format!("node{i}"), format!("10.11.0.{}", i + 1)))
    })
}

#[test]
fn a_fabric_joins_partitions_whose_ethernet_stops_at_their_edge() {
    let Some(lab) = two_partitions_and_a_fabric() else { return };
    assert_quiet(&lab.job("node0-ib", &nodes(4)).run(world_and_halves));
    nodes(4).iter().for_each(|host| assert_carried(&lab, host, "ib0"));
}

#[test]
fn forcing_the_partial_network_gives_an_error_that_lists_the_partitions() {
    let Some(lab) = two_partitions_and_a_fabric() else { return };
    let job = lab.job("node0-ib", &nodes(4)).env("RINGWAY_INIT_TIMEOUT", SHORT_WAIT);
    for exit in fails(job.env("RINGWAY_IFNAME", "eth0")) {
        let partitions = ["2 partitions", "partition: node0, node1 (", "partition: node2, node3 ("];
        exit.assert_error(ErrorKind::Network, &partitions);
        exit.assert_error(ErrorKind::Network, &["tried eth0, 10.11.0.", "RINGWAY_IFNAME"]);
    }
}

#[test]
fn all_ranks_log_the_same_topology() {
    let Some(lab) = two_partitions_and_a_fabric() else { return };
    let job = lab.job("node0-ib", &nodes(4)).env("RINGWAY_LOG", "debug");
    let exits = works(job.rank_env(0, "RINGWAY_LOG", "info"));
    let first = topology(&exits[0]);
    assert_mentions(
        &first,
        &[
            "4 hosts, 3 networks, 2 partitions",
            "network ib0: node0, node1, node2, node3",
            "network eth0: node2, node3",
            "partition: node0, node1 (",
            "partition: node2, node3 (",
        ],
    );
    exits.iter().for_each(|exit| assert_eq!(topology(exit), first, "rank {}", exit.rank));
}

#[test]
fn the_log_names_each_path_and_why_the_others_lost() {
    let Some(lab) = cluster(2, |host, n| {
        let host = host.nic("eth0", "lan", format!("10.0.0.{n}/24")).speed(1000);
        let host = host.nic("ib0", "fabric", format!("10.13.0.{n}/24")).speed(100_000);
        host.dead_end("ib1", format!("10.14.0.{n}/24")).speed(200_000)
    }) else {
        return;
    };
    for exit in works(lab.job("10.0.0.1", &nodes(2)).env("RINGWAY_LOG", "info")) {
        let link = format!("link to rank {} over ib0", 1 - exit.rank);
        let losers = [" and eth0, ", "ib1 does not reach it: no reply"];
        assert_mentions(&exit.stderr, &[&link, "10.13.0.1", "10.13.0.2", losers[0], losers[1]]);
        assert!(exit.stderr.lines().count() <= 8, "{}", exit.stderr);
    }
}

/// Too many hosts for start-up to probe every pair.
const MANY: usize = 40;

/// Odd and even hosts are in different partitions, so most of a sample by powers of two stays in one.
fn in_an_interleaved_partition(host: Host, n: usize) -> Host {
    host.nic("eth0", ["odd", "even"][n % 2], format!("10.{}.0.{n}/24", n % 2))
}

#[test]
fn forty_hosts_in_interleaved_partitions_work_through_a_gateway() {
    let Some(lab) = cluster(MANY, |host, n| match n {
        1 => in_an_interleaved_partition(host, n).nic("eth1", "odd", "10.0.0.1/24"),
        _ => in_an_interleaved_partition(host, n),
    }) else {
        return;
    };
    let job = lab.job("10.1.0.1", &nodes(MANY)).env("RINGWAY_LOG", "debug");
    let job = (1..MANY).step_by(2).fold(job, |job, r| job.rank_env(r, "MASTER_ADDR", "10.0.0.1"));
    let exits = works(job);
    assert_mentions(topology(&exits[0]), &["40 hosts, 2 networks"]);
    for exit in &exits {
        assert_eq!(topology(exit), topology(&exits[0]), "rank {}", exit.rank);
        for line in exit.stderr.lines() {
            let Some((_, link)) = line.split_once("link to rank ") else { continue };
            let peer: usize = link.split(' ').next().unwrap().parse().unwrap();
            let apart = peer % 2 != exit.rank % 2 && peer != 0 && exit.rank != 0;
            assert_eq!(link.contains("through"), apart, "{line}");
        }
    }
}

#[test]
fn forty_hosts_in_interleaved_partitions_need_no_relay_if_a_second_network_is_whole() {
    let Some(lab) = cluster(MANY, |host, n| {
        in_an_interleaved_partition(host, n).nic("ib0", "fabric", format!("10.13.0.{n}/24"))
    }) else {
        return;
    };
    let exits = works(lab.job("10.13.0.1", &nodes(MANY)).env("RINGWAY_LOG", "info"));
    assert_mentions(topology(&exits[0]), &["40 hosts, 3 networks, 2 partitions"]);
    for Exit { stderr, .. } in exits {
        assert!(!stderr.contains("through"), "{stderr}");
    }
}

/// The entry of a rank's log that describes the networks, without its time, level and rank.
fn topology(exit: &Exit) -> String {
    let (_, rest) = exit.stderr.split_once(" ranks, ").expect("the log has no topology");
    let lines = rest.lines().enumerate().take_while(|(at, line)| *at == 0 || line.starts_with(' '));
    lines.map(|(_, line)| line).collect::<Vec<_>>().join("\n")
}
