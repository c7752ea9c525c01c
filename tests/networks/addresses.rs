//! Interfaces and addresses of every sort, with no setting to say which to use.

use crate::checks::{
    assert_at_most_a_subnet_warning, assert_carried, assert_rails, assert_spared, cluster, nodes,
    on_lan, only_the_rendezvous, works, works_quietly,
};
use crate::common::assert_mentions;
use crate::lab::{Host, Lab};

#[test]
fn decoys_with_the_same_address_on_every_host_are_passed_over() {
    let Some(lab) = cluster(3, |host, n| {
        let host = host.dead_end("docker0", "172.17.0.1/16").dead_end("usb0", "169.254.3.1/16");
        on_lan(host, n).speed(1000)
    }) else {
        return;
    };
    works_quietly(lab.job("10.0.0.1", &nodes(3)));
    nodes(3).iter().for_each(|host| assert_carried(&lab, host, "eth0"));
}

#[test]
fn a_dual_stack_host_joins_an_ipv4_host_to_an_ipv6_host() {
    let Some(lab) = Lab::new([
        Host::new("both").nic("eth0", "lan", "10.0.0.1/24 fd00::1/64"),
        Host::new("four").nic("eth0", "lan", "10.0.0.2/24").ip("address flush dev eth0 scope link"),
        Host::new("six").nic("eth0", "lan", "fd00::3/64"),
    ]) else {
        return;
    };
    let job = lab.job("10.0.0.1", &["both", "four", "six"]).rank_env(2, "MASTER_ADDR", "fd00::1");
    assert_mentions(&works(job)[0].stderr, &["relay", "through rank 0 (both"]);
}

#[test]
fn routed_subnets_with_no_prefix_in_common_need_no_relay() {
    let subnets = ["10.1.0", "172.20.5", "192.168.7", "100.64.9"];
    let (mut hosts, mut router) = (Vec::new(), Host::new("router").router());
    for (name, subnet) in nodes(4).iter().zip(subnets) {
        router = router.nic(&format!("to-{name}"), subnet, format!("{subnet}.1/24"));
        let host = Host::new(name).nic("eth0", subnet, format!("{subnet}.2/24"));
        hosts.push(host.route(format!("default via {subnet}.1")));
    }
    let Some(lab) = Lab::new(hosts.into_iter().chain([router])) else { return };
    for exit in works(lab.job("10.1.0.2", &nodes(4)).env("RINGWAY_LOG", "info")) {
        assert_mentions(&exit.stderr, &["link to rank"]);
        assert!(!exit.stderr.contains("through") && !exit.stderr.contains("WARN"));
    }
}

#[test]
fn the_only_shared_subnet_may_be_on_an_alias() {
    let Some(lab) = cluster(3, |host, n| {
        let alias = format!("address add 10.9.0.{n}/24 dev eth0 label eth0:1");
        host.nic("eth0", "lan", format!("192.168.{n}.1/24")).ip(alias)
    }) else {
        return;
    };
    works_quietly(lab.job("10.9.0.1", &nodes(3)));
}

#[test]
fn two_nics_may_be_in_one_subnet() {
    // Linux answers ARP for either address on both interfaces, so a packet may come in by the wrong one.
    let Some(lab) =
        cluster(3, |host, n| on_lan(host, n).nic("eth1", "lan", format!("10.0.0.10{n}/24")))
    else {
        return;
    };
    assert_at_most_a_subnet_warning(&works(lab.job("10.0.0.1", &nodes(3))));
}

#[test]
fn nics_with_only_an_ipv6_link_local_address_carry_the_data() {
    // The first network lets only the rendezvous through, and the second interface is a decoy.
    let Some(lab) = cluster(3, |host, n| {
        let host = on_lan(host, n).dead_end("eth1", "").nic("ib0", "fabric", "");
        host.filter("input", only_the_rendezvous("eth0"))
    }) else {
        return;
    };
    works_quietly(lab.job("10.0.0.1", &nodes(3)));
    for host in nodes(3) {
        assert_carried(&lab, &host, "ib0");
        assert_spared(&lab, &host, "eth0");
    }
}

#[test]
fn a_link_begins_on_the_faster_of_two_networks() {
    // Each in turn, so that neither name, address nor order can be what decides.
    for (speeds, fast, slow) in [([1000, 25_000], "eth1", "eth0"), ([25_000, 1000], "eth0", "eth1")]
    {
        let Some(lab) = cluster(3, |host, n| {
            let host = on_lan(host, n).speed(speeds[0]);
            host.nic("eth1", "second", format!("10.1.0.{n}/24")).speed(speeds[1])
        }) else {
            return;
        };
        assert_rails(&works(lab.job("10.0.0.1", &nodes(3)).env("RINGWAY_LOG", "info")), fast, slow);
    }
}
