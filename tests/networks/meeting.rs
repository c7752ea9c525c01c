//! Ranks that do not find rank 0, and what each side gives as the cause.

use ringway::ErrorKind;

use crate::checks::{cluster, fails, nodes, on_lan, works};
use crate::common::assert_mentions;
use crate::common::job::Job;
use crate::lab::MASTER_PORT;

/// Asserts that both ranks time out, each with its words.
#[track_caller]
fn assert_causes(job: Job, seconds: u32, words: [&[&str]; 2]) {
    for (exit, words) in fails(job.env("RINGWAY_INIT_TIMEOUT", seconds)).iter().zip(words) {
        exit.assert_error(ErrorKind::Timeout, words);
    }
}

#[test]
fn rank_0_leaves_loopback_only_in_a_pod() {
    let Some(lab) = cluster(2, on_lan) else { return };
    let job = || lab.job("10.0.0.1", &nodes(2)).rank_env(0, "MASTER_ADDR", "localhost");
    let exits = works(job().env("KUBERNETES_SERVICE_HOST", "10.0.0.99"));
    assert_mentions(&exits[0].stderr, &["rank 1 did not come", "this pod's 10.0.0.1"]);
    assert_causes(job(), 7, [&["rank 0 listens on loopback only"], &["listens on loopback only"]]);
}

#[test]
fn a_name_that_leads_to_loopback_or_to_another_host_is_named() {
    let equip = |host, n| on_lan(host, n).resolves("own", "127.0.1.1").resolves("far", "10.0.0.3");
    let Some(lab) = cluster(3, equip) else { return };
    let job = |master| lab.job(master, &nodes(2));
    assert_causes(job("own"), 3, [&["has 10.0.0.1"], &["resolves to loopback on this host"]]);
    let elsewhere = "far resolves to 10.0.0.3, which is not an address of rank 0's host";
    assert_causes(job("far"), 3, [&[elsewhere], &["the host answers, but nothing listens"]]);
}

#[test]
fn a_firewall_is_told_from_a_missing_route() {
    let rule = format!("iifname eth0 tcp dport {MASTER_PORT} drop");
    let Some(lab) = cluster(2, |host, n| on_lan(host, n).filter("input", &rule)) else { return };
    let job = |master| lab.job(master, &nodes(2));
    assert_causes(job("10.0.0.1"), 2, [&["a firewall"], &["no answer", "a firewall drops"]]);
    let elsewhere = "10.7.0.1 is not an address of rank 0's host";
    assert_causes(job("10.7.0.1"), 1, [&[elsewhere], &["no route leads there"]]);
}
