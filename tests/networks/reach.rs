//! Wherever two ordinary sockets can connect, a job can. Sockets that are tied to an interface often cannot.

use ringway::ErrorKind;

use crate::checks::{
    SHORT_WAIT, assert_carried, assert_spared, cluster, fails, nodes, on_lan, works, works_quietly,
};
use crate::lab::daemons::Daemon;
use crate::lab::{Host, Lab, MASTER_PORT};

#[test]
fn a_job_works_behind_sidecar_proxies() {
    for (has_decoy, variable, name) in [
        (false, "RINGWAY_IFNAME", ""),
        (false, "RINGWAY_IFNAME", "eth0"),
        (true, "GLOO_SOCKET_IFNAME", "eth0"),
    ] {
        let Some(lab) = cluster(3, |host, n| match on_lan(host, n).ipv4_only() {
            host if has_decoy => host.dead_end("net1", format!("10.1.0.{n}/24")),
            host => host,
        }) else {
            return;
        };
        let sidecars: Option<Vec<_>> =
            nodes(3).iter().map(|pod| Daemon::sidecar(&lab, pod)).collect();
        let Some(_sidecars) = sidecars else { return };
        let exits = works(lab.job("10.0.0.1", &nodes(3)).env(variable, name));
        assert!(!exits[0].stderr.contains("relay"), "{}", exits[0].stderr);
    }
}

/// Two interfaces on one switch, of which the host's `n`th alone answers ARP, for both addresses.
pub fn with_one_that_answers(host: Host, n: usize) -> Host {
    let host = host.nic("eth0", "lan", format!("10.77.1.{n}/24"));
    let host = host.nic("eth1", "lan", format!("10.77.2.{n}/24")).ipv4_only();
    host.sysctl(&format!("net.ipv4.conf.eth{}.arp_ignore", n % 2), 8)
}

#[test]
fn hosts_may_differ_in_which_interface_answers_arp() {
    for name in ["", "eth0", "eth1"] {
        let Some(lab) = cluster(4, with_one_that_answers) else { return };
        for _ in 0..3 {
            works_quietly(lab.job("10.77.1.1", &nodes(4)).env("GLOO_SOCKET_IFNAME", name));
        }
    }
}

/// Each host is known by an address on an interface that leads nowhere, and is routed over `eth0`.
fn with_dummy(host: Host, n: usize) -> Host {
    let other = 3 - n;
    let host = on_lan(host, n).route(format!("10.200.0.{other} via 10.0.0.{other}"));
    host.dead_end("dummy0", format!("10.200.0.{n}/32"))
}

#[test]
fn naming_an_interface_that_no_packet_crosses_selects_its_address() {
    for variable in ["GLOO_SOCKET_IFNAME", "RINGWAY_IFNAME"] {
        let Some(lab) = cluster(2, with_dummy) else { return };
        // A bridge with no port has no carrier, which Gloo does not mind.
        lab.shell(
            "node1",
            "ip link delete dummy0; ip link add dummy0 up type bridge; ip link add port master dummy0 type veth
             ip address add 10.200.0.2/32 dev dummy0",
        );
        works_quietly(lab.job("10.0.0.1", &nodes(2)).env(variable, "dummy0"));
        assert_carried(&lab, "node0", "eth0");
    }
}

#[test]
fn an_address_that_nobody_named_does_not_lead_data_over_an_excluded_interface() {
    let equip =
        |host, n| with_dummy(host, n).nic("ib0", "fabric", format!("10.13.0.{n}/24")).rate(200);
    let Some(lab) = cluster(2, equip) else { return };
    works_quietly(lab.job("10.0.0.1", &nodes(2)).env("RINGWAY_IFNAME", "^eth0"));
    assert_spared(&lab, "node0", "eth0");
}

#[test]
fn only_gloos_variable_lets_data_leave_a_real_interface_that_is_named() {
    let Some(lab) = cluster(2, |host, n| {
        let other = 3 - n;
        let host = on_lan(host, n).dead_end("ib0", format!("10.13.0.{n}/24"));
        host.route(format!("10.13.0.{other} via 10.0.0.{other}"))
    }) else {
        return;
    };
    let job = lab.job("10.0.0.1", &nodes(2)).env("RINGWAY_INIT_TIMEOUT", SHORT_WAIT);
    for exit in fails(job.env("RINGWAY_IFNAME", "ib0")) {
        exit.assert_error(ErrorKind::Network, &["tried ib0", "RINGWAY_IFNAME allows only"]);
    }
    assert_spared(&lab, "node0", "eth0");
    works_quietly(lab.job("10.0.0.1", &nodes(2)).env("GLOO_SOCKET_IFNAME", "ib0"));
    lab.shell("node1", "ip link set ib0 down");
    works_quietly(lab.job("10.0.0.1", &nodes(2)).env("GLOO_SOCKET_IFNAME", "ib0"));
}

#[test]
fn replies_may_have_to_leave_by_another_interface() {
    // Each host receives on `in0`, which has its name's address, and can send only through `out0`.
    let host = |n: usize| {
        Host::new(format!("node{}", n - 1))
            .nic("in0", &format!("down{n}"), format!("10.{n}.0.1/24"))
            .nic("out0", &format!("up{n}"), format!("10.{n}.1.1/24"))
            .route(format!("10.{}.0.0/24 via 10.{n}.1.254 src 10.{n}.0.1", 3 - n))
            .ipv4_only()
    };
    let router = [1, 2].into_iter().fold(Host::new("router").router(), |router, n| {
        let router =
            router.nic(&format!("down{n}"), &format!("down{n}"), format!("10.{n}.0.254/24"));
        router.nic(&format!("up{n}"), &format!("up{n}"), format!("10.{n}.1.254/24"))
    });
    let Some(lab) = Lab::new([host(1), host(2), router]) else { return };
    works(lab.job("10.1.0.1", &nodes(2)));
}

/// Makes the rendezvous on `node0`'s loopback appear on `node1`'s, as `ssh -L` or `kubectl port-forward` would.
fn forward_the_rendezvous(lab: &Lab) {
    let port = format!("tcp dport {MASTER_PORT}");
    let chain =
        |hook, rule| format!("chain {hook} {{ type nat hook {hook} priority 0; {port} {rule}; }};");
    for (host, chains) in [
        ("node0", chain("prerouting", "dnat to 127.0.0.1")),
        ("node1", chain("output", "dnat to 10.0.0.1") + &chain("postrouting", "masquerade")),
    ] {
        let sysctl = "echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet";
        lab.shell(host, &format!("{sysctl}; echo 'table ip forward {{ {chains} }}' | nft -f -"));
    }
}

#[test]
fn ranks_that_meet_through_a_forwarded_port_leave_loopback_only_for_a_named_interface() {
    let Some(lab) = cluster(2, on_lan) else { return };
    forward_the_rendezvous(&lab);
    for exit in fails(lab.job("127.0.0.1", &nodes(2))) {
        exit.assert_error(ErrorKind::Network, &["node0, node1 listen on loopback only"]);
    }
    for variable in ["GLOO_SOCKET_IFNAME", "RINGWAY_IFNAME"] {
        works_quietly(lab.job("127.0.0.1", &nodes(2)).env(variable, "eth0"));
    }
    assert_carried(&lab, "node1", "eth0");
}

#[test]
fn a_rank_beside_rank_0_may_be_given_localhost_and_needs_no_relay() {
    let Some(lab) = cluster(2, on_lan) else { return };
    let job = lab.job("10.0.0.1", &["node0", "node0", "node1"]);
    works_quietly(job.rank_env(1, "MASTER_ADDR", "localhost").env("RINGWAY_PORTS", "20000-20001"));
}
