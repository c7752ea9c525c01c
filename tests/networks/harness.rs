//! The lab itself: the other tests prove nothing unless its hosts are really apart.

use std::fs;

use crate::checks::{BYTES, cluster, nodes, on_lan, works};
use crate::common::assert_mentions;
use crate::lab::{Host, Lab, Uplink};

#[test]
fn a_host_has_its_own_name_files_and_nics_and_no_way_out() {
    let first = on_lan(Host::new("first"), 1).mtu(9000).speed(25).resolves("peer", "10.0.0.2");
    let Some(lab) = Lab::new([first, Host::new("second")]) else { return };
    let facts = "hostname; ls /sys/class/net; cd /sys/class/net/eth0; cat mtu speed";
    assert_eq!(lab.shell("first", facts), "first\neth0\nlo\n9000\n25\n");
    assert_mentions(lab.shell("first", "touch /dev/shm/mine; getent hosts peer"), &["10.0.0.2"]);
    assert_eq!(lab.shell("first", "ls /dev/shm; ip route show default"), "mine\n");
    let facts = "hostname; ls /sys/class/net; ls /dev/shm; getent hosts peer || echo unknown";
    assert_eq!(lab.shell("second", facts), "second\nlo\nunknown\n");
}

#[test]
fn a_dropped_lab_leaves_no_process() {
    let Some(lab) = cluster(1, on_lan) else { return };
    let prefix = lab.prefix("node0");
    let holder = format!("/proc/{}", prefix.iter().find(|w| w.parse::<u32>().is_ok()).unwrap());
    assert!(fs::exists(&holder).unwrap());
    drop(lab);
    assert!(!fs::exists(&holder).unwrap());
}

#[test]
fn an_uplink_joins_two_switches_and_a_rate_shapes_a_nic() {
    let hosts = [
        Host::new("node0").nic("eth0", "left", "10.0.0.1/24").rate(500),
        Host::new("node1").nic("eth0", "right", "10.0.0.2/24"),
    ];
    let uplink = Uplink { switches: ["left", "right"], rate_mbps: 1000 };
    let Some(lab) = Lab::with_uplinks(hosts, &[uplink]) else { return };
    works(lab.job("10.0.0.1", &nodes(2)));
    let queue = lab.shell("node0", "tc -s qdisc show dev eth0");
    assert_mentions(&queue, &["tbf", "rate 500Mbit"]);
    let sent = queue.split_whitespace().skip_while(|&word| word != "Sent").nth(1).unwrap();
    assert!(sent.parse::<usize>().unwrap() >= BYTES, "{queue}");
}
