//! Paths that work, and each way in which one fails.

use std::process::Command;

use crate::job::{DoctorJob, cluster, node, with_fabric};
use crate::lab::{Host, Lab};

#[test]
fn a_healthy_cluster_has_no_finding_and_a_decoy_is_none() {
    let equip = |host, n| {
        with_fabric(host, n).dead_end("docker0", "172.17.0.1/16").dead_end("usb0", "192.168.7.2/24")
    };
    let Some(lab) = cluster(4, equip) else { return };
    let outcome = DoctorJob::new(&lab, [1, 2, 3, 4, 2]).at("10.0.0.1").run();
    outcome.assert(0, &[]).says(&[
        "All 4 hosts reach each other",
        "eth0 10.0.0.0/24   12/12",
        "1500   host names resolve here",
        "untested: docker0 on node[01-04]: the interface serves containers",
        "untested: usb0 on node[01-04]: each of these hosts has the address 192.168.7.2",
        "checked with an allreduce on all 5 ranks:\n  export GLOO_SOCKET_IFNAME=",
    ]);
    assert_eq!(outcome.report["version"], 1);
    for path in outcome.report["networks"][0]["paths"].as_array().unwrap() {
        assert!(
            path["mbps"].as_f64() > Some(0.0) && path["round_trip_us"].as_f64() > Some(0.0),
            "{path}"
        );
    }
}

#[test]
fn partitions_in_one_subnet_are_told_from_the_network_that_joins_them() {
    let Some(lab) =
        Lab::new((1..=5).map(|n| with_fabric(node(n, if n <= 3 { "left" } else { "right" }), n)))
    else {
        return;
    };
    DoctorJob::new(&lab, 1..=5)
        .at("10.13.0.1")
        .run()
        .assert(3, &["unreachable 4 5", "host_name 1 2 3 4 5"])
        .says(&[
            "The default addresses do not join all 5 hosts; ib0 does.\n",
            "8/20",
            "eth0 splits into node[01-03] and node[04-05]: no reply, e.g. 10.0.0.1 -> 10.0.0.4:",
            "  export GLOO_SOCKET_IFNAME=ib0 NCCL_SOCKET_IFNAME==ib0 RINGWAY_IFNAME='*'\n",
        ]);
}

#[test]
fn hosts_that_nothing_joins_are_split_and_get_no_recommendation() {
    let host = |n: usize| {
        Host::new(format!("node{n:02}")).nic("eth0", "lan", format!("10.{}.0.{n}/24", n / 3))
    };
    let Some(lab) = Lab::new((1..=3).map(host)) else { return };
    let outcome = DoctorJob::new(&lab, 1..=3).run();
    outcome.assert(4, &["cannot_join", "unreachable 3", "host_name 1 2 3"]);
    outcome.says(&[
        "ringway cannot join all 3 ranks.",
        "eth0 on node03 reaches no other host: no route",
        "resolves to nothing",
    ]);
    assert!(!outcome.text.contains("export"));
}

#[test]
fn a_gateway_joins_ringway_but_no_network_does() {
    let side = |host: Host, name: &str, n: usize| {
        host.nic(name, name, format!("10.{}.0.{n}/24", name.len()))
    };
    let named =
        |n: usize| Host::new(format!("node{n:02}")).resolves(format!("node{n:02}"), "127.0.1.1");
    let hosts = [
        side(side(named(1), "east", 1), "north", 1),
        side(named(2), "east", 2),
        side(named(3), "north", 3),
    ];
    let Some(lab) = Lab::new(hosts) else { return };
    let outcome = DoctorJob::new(&lab, 1..=3).run();
    outcome
        .assert(3, &["partial 3", "partial 2", "host_name 1 2 3"])
        .says(&["No network joins all 3", "resolves to loopback"]);
    assert!(outcome.text.ends_with("checked with an allreduce on all 3 ranks\n"));
}

#[test]
fn refusals_and_silence_are_told_apart_and_so_is_one_way() {
    let new = "iifname ib0 ct state new";
    let Some(lab) = cluster(5, |host, n| match n {
        2 => with_fabric(host, n).filter("input", format!("{new} drop")),
        4 | 5 => with_fabric(host, n).filter(
            "input",
            format!("{new} ip saddr 10.13.0.{} meta l4proto tcp reject with tcp reset", 9 - n),
        ),
        _ => with_fabric(host, n),
    }) else {
        return;
    };
    DoctorJob::new(&lab, 1..=5).run().assert(3, &["unreachable 4 5", "one_way 2"]).says(&[
        "ib0 fails between node04 and node05: connection refused, e.g. 10.13.0.4 -> 10.13.0.5:",
        "ib0 works one way only, and fails to node02: no reply",
        "export GLOO_SOCKET_IFNAME=eth0",
    ]);
}

#[test]
fn the_wrong_process_is_recognised() {
    // Rank 2's address on the fabric leads to the port of rank 3, on the same host.
    let Some(lab) = cluster(3, |host, n| {
        let host = with_fabric(host, n);
        if n == 3 { host.forward_port("ib0", 40002, "10.13.0.3:40003") } else { host }
    }) else {
        return;
    };
    let job = DoctorJob::new(&lab, [1, 2, 3, 3])
        .each(|rank, command| command.env("RINGWAY_PORTS", (40000 + rank).to_string()));
    job.run()
        .assert(3, &["one_way 3"])
        .says(&["to node03: the wrong process answered, e.g. 10.13.0.1 -> 10.13.0.3:40002"]);
}

#[test]
fn a_narrow_port_is_found_with_the_size_that_passes() {
    let equip = |host, n| {
        if n == 2 {
            with_fabric(host, n).mtu(9000).port_mtu(1500)
        } else {
            with_fabric(host, n).mtu(9000)
        }
    };
    let Some(lab) = cluster(3, equip) else { return };
    let outcome = DoctorJob::new(&lab, 1..=3).run();
    outcome.assert(3, &["unreachable 2"]).says(&[
        "node02 reaches no other host: packets of 1500 bytes pass but large ones stall",
        "IFNAME=eth0",
    ]);
}

#[test]
fn ranks_on_this_host_need_no_launcher_and_bad_flags_are_refused() {
    let run = |line: &str| {
        Command::new(env!("CARGO_BIN_EXE_ringway"))
            .args(line.split(' '))
            .env_clear()
            .output()
            .unwrap()
    };
    let output = run("doctor --ranks 3");
    assert!(output.status.success(), "{output:?}");
    crate::common::assert_mentions(
        String::from_utf8_lossy(&output.stdout),
        &["There is one host", "on all 3 ranks", "ringway doctor --hosts"],
    );
    for (line, code, words) in [
        ("doctor --timeout 1", 2, "from 10s"),
        ("doctor --ranks 2 --html /none/x", 1, "cannot write"),
    ] {
        let output = run(line);
        assert_eq!(output.status.code(), Some(code));
        crate::common::assert_mentions(String::from_utf8_lossy(&output.stderr), &[words]);
    }
}

#[test]
fn a_nic_is_recommended_only_for_its_first_address_and_a_services_address_is_no_network() {
    let Some(lab) = cluster(3, |host, n| {
        let host = host.nic("ib0", "fabric", format!("10.13.0.{n}/24 fd00::{n}/64")).rate(1000);
        let host = host.filter("input", "iifname ib0 meta nfproto ipv4 drop");
        if n < 3 { host.ip(format!("address add 192.0.2.{n}/32 dev eth0")) } else { host }
    }) else {
        return;
    };
    DoctorJob::new(&lab, 1..=3)
        .run()
        .assert(3, &["unreachable 1 2 3", "settings"])
        .says(&["ib0 in fd00::/64 is faster", "GLOO_SOCKET_IFNAME=eth0"]);
}

#[test]
fn a_path_that_stalls_under_load_has_failed() {
    let stall = "iifname ib0 meta length > 1000 quota over 1 mbytes drop";
    let Some(lab) = cluster(2, |host, n| {
        if n == 2 { with_fabric(host, n).filter("input", stall) } else { with_fabric(host, n) }
    }) else {
        return;
    };
    let outcome = DoctorJob::new(&lab, 1..=2).run();
    outcome.says(&["stalls under load", "GLOO_SOCKET_IFNAME=eth0"]);
    assert_eq!(outcome.code, 3);
}

#[test]
fn nothing_is_claimed_of_a_nic_that_the_user_has_left_out() {
    let Some(lab) = cluster(2, with_fabric) else { return };
    let job =
        DoctorJob::new(&lab, 1..=2).each(|_, command| command.env("GLOO_SOCKET_IFNAME", "ib0"));
    job.run().assert(0, &[]).says(&["All 2 hosts reach each other, fastest over ib0"]);
}

#[test]
fn lost_packets_are_named_with_their_host_and_direction() {
    let Some(lab) = cluster(5, |host, _| host.rate(300)) else { return };
    lab.lose_packets("node04", 2);
    let outcome = DoctorJob::new(&lab, 1..=5).at("10.0.0.1").run();
    outcome
        .assert(3, &["loss 4"])
        .says(&["% of the packets to node04: ", "faulty: eth0 on node04\n"]);
}
