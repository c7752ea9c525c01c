//! Paths are chosen by what they deliver, and not by what their interfaces are or claim.

use std::collections::BTreeMap;

use ringway::{Group, Result};

use crate::checks::{assert_quiet, cluster, nodes, on_lan, sum};
use crate::common::assert_mentions;
use crate::common::job::{Exit, Job};
use crate::lab::Host;
use crate::lab::daemons::Daemon;

/// Prints, for each rail in order, its interface and the bytes that it has sent.
fn show_rails(world: Group) -> Result<()> {
    (0..4).try_for_each(|_| sum(&world))?;
    for rail in world.counters()?.links.iter().flat_map(|link| &link.rails) {
        println!("rail {} {}", rail.path.split(',').next().unwrap(), rail.sent);
    }
    world.barrier()?;
    world.close()
}

/// The most that a slow rail may carry, in percent. Beyond its share by speed, it takes the 256 KiB that the lab's shaper
/// lets through at once, and then more until ringway has learnt that this was only a burst.
const SLOW_SHARE: u64 = 10;

/// How the job ended, rank 0's first rail, and each interface's share of its bytes in percent.
fn shares(job: Job) -> (Vec<Exit>, String, BTreeMap<String, u64>) {
    let exits = job.run(show_rails);
    let rails =
        exits[0].stdout.lines().filter_map(|line| line.strip_prefix("rail ")?.split_once(' '));
    let rails =
        Vec::from_iter(rails.map(|(nic, sent)| (nic.to_owned(), sent.parse::<u64>().unwrap())));
    let (first, total) = (rails[0].0.clone(), rails.iter().map(|rail| rail.1).sum::<u64>());
    (exits, first, rails.into_iter().map(|(nic, sent)| (nic, 100 * sent / total)).collect())
}

#[test]
fn a_link_local_cable_comes_before_wifi_that_claims_as_much() {
    for cable in ["169.254.7.N/16", ""] {
        let Some(lab) = cluster(2, |host, n| {
            let host = host.nic("wlan0", "air", format!("192.168.1.{n}/24")).rate(20);
            host.nic("tb0", "cable", cable.replace('N', &n.to_string()))
        }) else {
            return;
        };
        let (exits, first, shares) = shares(lab.job("192.168.1.1", &nodes(2)));
        assert!(first == "tb0" && shares["tb0"] >= 100 - SLOW_SHARE, "{first} {shares:?}");
        assert_quiet(&exits);
    }
}

#[test]
fn a_vpn_over_the_lan_is_a_spare_that_takes_over_when_the_lan_bars_the_job() {
    let Some(lab) = cluster(2, |host, n| on_lan(host, n).speed(1000).rate(200)) else { return };
    let vpn = |n: usize| {
        Daemon::vpn(&lab, &nodes(2)[n - 1], &format!("10.8.0.{n}/24"), &format!("10.0.0.{}", 3 - n))
    };
    let Some(_ends) = vpn(1).zip(vpn(2)) else { return };
    let (exits, _, beside) = shares(lab.job("10.8.0.1", &nodes(2)).env("RINGWAY_LOG", "info"));
    assert_eq!(beside, BTreeMap::from([("eth0".into(), 100)]));
    assert_mentions(&exits[0].stderr, &["tun0 is a tunnel, and kept as a spare"]);

    let bar = "table ip bar { chain in { type filter hook input priority 0; iifname eth0 meta l4proto tcp drop; }; }";
    lab.shell("node1", &format!("echo '{bar}' | nft -f -"));
    assert_eq!(shares(lab.job("10.8.0.1", &nodes(2))).2, BTreeMap::from([("tun0".into(), 100)]));
}

/// Four interfaces in one subnet, each on the switch that `switch` names.
fn with_four_in_a_subnet(host: Host, n: usize, switch: fn(usize) -> String) -> Host {
    (0..4).fold(host, |host, i| {
        host.nic(&format!("eth{i}"), &switch(i), format!("10.0.{i}.{n}/16")).rate(200)
    })
}

#[test]
fn four_interfaces_in_one_subnet_all_carry_data_and_the_management_network_hardly_any() {
    let Some(lab) = cluster(2, |host, n| {
        let host = host.nic("mgmt", "office", format!("192.168.0.{n}/24")).rate(10);
        with_four_in_a_subnet(host, n, |i| format!("rail{i}"))
    }) else {
        return;
    };
    let (exits, first, shares) = shares(lab.job("192.168.0.1", &nodes(2)));
    let is_even = (0..4).all(|i| shares[&format!("eth{i}")] >= SLOW_SHARE);
    assert!(is_even && first != "mgmt" && shares["mgmt"] <= SLOW_SHARE, "{first} {shares:?}");
    assert_quiet(&exits);
}

#[test]
fn one_warning_says_what_holds_back_interfaces_that_share_a_subnet() {
    let Some(lab) = cluster(3, |host, n| {
        let host = with_four_in_a_subnet(host, n, |_| "lan".into());
        (1..4).fold(host, |host, i| host.sysctl(&format!("net.ipv4.conf.eth{i}.arp_ignore"), 8))
    }) else {
        return;
    };
    // A switch with so many ports gets permanent entries, which would hide what ARP does.
    nodes(3).iter().for_each(|host| drop(lab.shell(host, "ip -4 neigh flush nud permanent")));
    let (exits, ..) = shares(lab.job("10.0.0.1", &nodes(3)));
    assert_mentions(
        &exits[0].stderr,
        &["are both in 10.0.0.0/16", "on node0, node1, node2", "arp_ignore=1"],
    );
    assert_eq!(exits[0].stderr.matches("WARN").count(), 1, "{}", exits[0].stderr);
    assert_quiet(&exits[1..]);
}
