//! Slow hosts and slow uplinks.

use crate::job::{DoctorJob, cluster, node};
use crate::lab::{Lab, Uplink};

#[test]
fn a_host_at_half_speed_is_singled_out() {
    let Some(lab) = cluster(5, |host, n| if n == 3 { host.rate(50) } else { host }) else { return };
    DoctorJob::new(&lab, 1..=5)
        .run()
        .assert(3, &["slow_host 3"])
        .says(&["eth0 on node03 is slow both ways: at best"]);
}

#[test]
fn a_slow_uplink_gives_the_labels_of_its_racks_although_a_pair_is_blocked() {
    let hosts = (1..=6).map(|n| node(n, ["even", "odd"][n % 2]));
    let Some(lab) =
        Lab::with_uplinks(hosts, &[Uplink { switches: ["even", "odd"], rate_mbps: 10 }])
    else {
        return;
    };
    lab.reject("node01", "node03");
    DoctorJob::new(&lab, 1..=6)
        .run()
        .assert(3, &["unreachable 1 3", "slow_uplink 1 3 5 2 4 6"])
        .says(&[
            "export GLOO_SOCKET_IFNAME=eth0",
            "eth0 has a slow uplink between node[01,03,05] and node[02,04,06]",
            "case $(hostname) in (node01|node03|node05) export RINGWAY_ISLAND=island1;; esac\n",
            "case $(hostname) in (node02|node04|node06) export RINGWAY_ISLAND=island2;; esac\n",
        ]);
}

#[test]
fn an_uplink_that_is_only_as_fast_as_one_host_shows_under_load() {
    let hosts = (1..=8).map(|n| node(n, if n <= 4 { "left" } else { "right" }).rate(200));
    let Some(lab) =
        Lab::with_uplinks(hosts, &[Uplink { switches: ["left", "right"], rate_mbps: 200 }])
    else {
        return;
    };
    DoctorJob::new(&lab, 1..=8)
        .at("10.0.0.1")
        .run()
        .assert(3, &["oversubscribed 1 2 3 4 5 6 7 8"])
        .says(&[
            "between the racks node[01-04] and node[05-08]",
            "(node05|node06|node07|node08) export RINGWAY_ISLAND=island2",
        ]);
}

#[test]
fn the_deadline_cuts_the_measuring_short_and_says_so() {
    let Some(lab) = cluster(12, crate::job::with_fabric) else { return };
    let job = DoctorJob::new(&lab, 1..=12)
        .at("10.0.0.1")
        .each(|_, command| command.args(["--timeout", "12"]));
    let outcome = job.run();
    assert_ne!(outcome.code, 0);
    assert!(
        outcome.report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .any(|finding| finding["kind"] == "unfinished")
    );
}

#[test]
#[ignore = "it keeps two cores busy for over a minute; docs/performance.md has its time"]
fn sixty_four_hosts_are_all_paired() {
    let Some(lab) = cluster(64, |host, _| host) else { return };
    let start = std::time::Instant::now();
    DoctorJob::new(&lab, 1..=64).at("10.0.0.1").run().assert(0, &[]).says(&["4032/4032"]);
    println!("it took {:.0?}", start.elapsed());
}
