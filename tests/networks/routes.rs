//! Routing tables and ARP that subnet masks alone would get wrong.

use crate::checks::{
    assert_at_most_a_subnet_warning, assert_carried, assert_rails, assert_spared, cluster, nodes,
    on_lan, works, works_quietly,
};
use crate::common::assert_mentions;
use crate::lab::{Host, Lab};

fn router(first: &str, second: &str) -> Host {
    Host::new("router").router().nic("e0", "near", first).nic("e1", "far", second)
}

#[test]
fn a_routed_peer_may_lie_within_the_mask_of_a_container_bridge() {
    let Some(lab) = Lab::new([
        Host::new("a")
            .nic("eth0", "near", "10.0.0.1/24")
            .dead_end("docker0", "172.17.0.1/16")
            .route("172.17.5.0/24 via 10.0.0.254"),
        Host::new("b")
            .nic("eth0", "far", "172.17.5.2/24")
            .dead_end("cni0", "10.0.9.1/16")
            .route("10.0.0.0/24 via 172.17.5.254"),
        router("10.0.0.254/24", "172.17.5.254/24"),
    ]) else {
        return;
    };
    works_quietly(lab.job("10.0.0.1", &["a", "b"]));
}

#[test]
fn a_fabric_that_is_routed_by_source_is_found() {
    let host = |name, n, switch| {
        Host::new(name)
            .nic("eth0", "lan", format!("192.168.0.{n}/24"))
            .nic("ib0", switch, format!("10.{n}.0.1/24"))
            .route("default via 192.168.0.254")
            .route(format!("default via 10.{n}.0.254 table 7"))
            .ip(format!("rule add from 10.{n}.0.1 table 7"))
    };
    let hosts =
        [host("a", 1, "near"), host("b", 2, "far"), router("10.1.0.254/24", "10.2.0.254/24")];
    let Some(lab) = Lab::new(hosts) else { return };
    works_quietly(lab.job("192.168.0.1", &["a", "b"]).env("RINGWAY_IFNAME", "ib0"));
    assert_carried(&lab, "a", "ib0");
    assert_spared(&lab, "a", "eth0");
    let job = lab.job("192.168.0.1", &["a", "b"]).env("RINGWAY_IFNAME", "ib0,eth0");
    assert_rails(&works(job.env("RINGWAY_LOG", "info")), "ib0", "eth0");
}

#[test]
fn hosts_may_be_known_by_addresses_on_loopback_alone() {
    let host = |name, n: u8, switch| {
        Host::new(name)
            .nic("eth0", switch, format!("10.9.{n}.0/31"))
            .ip(format!("address add 10.1.0.{n}/32 dev lo"))
            .route(format!("10.1.0.0/24 via 10.9.{n}.1"))
    };
    let router = router("10.9.1.1/31", "10.9.2.1/31")
        .route("10.1.0.1 via 10.9.1.0")
        .route("10.1.0.2 via 10.9.2.0");
    // The rendezvous takes whatever source the routing table gives it.
    let first = host("a", 1, "near").route("10.9.2.0/31 via 10.9.1.1");
    let Some(lab) = Lab::new([first, host("b", 2, "far"), router]) else { return };
    works_quietly(lab.job("10.1.0.1", &["a", "b"]).env("RINGWAY_IFNAME", "10.1.0.0/24"));
}

#[test]
fn two_nics_in_one_subnet_work_when_arp_offers_the_wrong_one() {
    let Some(lab) = cluster(2, |host, n| {
        // Only eth1 answers ARP, and it does so for both addresses.
        let host = on_lan(host, n).nic("eth1", "lan", format!("10.0.0.10{n}/24"));
        host.sysctl("net.ipv4.conf.eth0.arp_ignore", 8)
    }) else {
        return;
    };
    assert_at_most_a_subnet_warning(&works(lab.job("10.0.0.1", &nodes(2))));
}

#[test]
fn choosing_between_two_nics_in_one_subnet_warns_about_arp() {
    let equip = |host, n| on_lan(host, n).nic("eth1", "elsewhere", format!("10.0.0.10{n}/24"));
    let Some(lab) = cluster(1, equip) else { return };
    let exits = works(lab.job("10.0.0.1", &["node0", "node0"]).env("RINGWAY_IFNAME", "eth0"));
    assert_mentions(&exits[0].stderr, &["eth0 and eth1 are both in 10.0.0.0/24", "arp_ignore=1"]);
}
