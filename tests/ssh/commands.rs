//! `doctor` and `bench` on hosts that have nothing installed.

use std::fs;

use serde_json::Value;

use crate::{cluster, finish, ringway, start_ssh, wait_until_nothing_is_left};

#[test]
fn the_doctor_names_a_host_that_ssh_cannot_reach_and_reports_on_the_rest() {
    let Some(lab) = cluster() else { return };
    let Some(ssh) = start_ssh(&lab) else { return };
    // No host reaches another at first, so only the launcher can bring them together.
    let (blocked, json) = (lab.reject("node1", "node2"), ssh.home().join("report.json"));
    let doctor = |words: &str| ringway(&ssh, words).arg("--json").arg(&json).output().unwrap();
    finish(
        doctor("doctor --hosts node[1-2]:4"),
        4,
        &["cannot join all 2 ranks", "eth0 joins no two of node[1-2]"],
    );
    blocked.lift();

    let text = finish(
        doctor(&format!(
            "doctor --hosts node4,node[1-3] --env RINGWAY_IFNAME=eth0 --compare {}",
            json.display()
        )),
        5,
        &[
            "node4 could not be reached. Of the rest: All 3 hosts reach each other",
            "node4 cannot be reached: ssh: Could not resolve hostname node4",
            "changed: eth0 works again between node1 and node2",
        ],
    );
    assert!(!text.contains("Welcome"), "{text}");
    let report: Value = serde_json::from_slice(&fs::read(&json).unwrap()).unwrap();
    assert_eq!(
        (&report["verdict"], &report["unreached_hosts"][0]),
        (&"incomplete".into(), &"node4".into())
    );
    wait_until_nothing_is_left(&ssh);
}

#[test]
fn bench_takes_a_hostfile_as_windows_saves_it_and_names_its_interfaces() {
    let Some(lab) = cluster() else { return };
    let Some(ssh) = start_ssh(&lab) else { return };
    let (hostfile, json) = (ssh.home().join("hostfile"), ssh.home().join("bench.json"));
    let text = "\u{feff}# ours\r\nnode1 slots=2\r\n\r\ntester@node2\tslots=1 max_slots=8";
    fs::write(&hostfile, Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    let mut bench = ringway(&ssh, "bench -b 8 -e 512K -f 256 -n 2 -w 1 --hostfile");
    let output = bench.arg(&hostfile).arg("--json").arg(&json).output().unwrap();
    let text = finish(output, 0, &["nRanks 3", "# Interfaces of rank", ": eth0\n", "0 OK"]);
    assert!(!text.contains(" 0.00 "), "{text}");
    let report: Value = serde_json::from_slice(&fs::read(&json).unwrap()).unwrap();
    assert_eq!(
        (&report["ranks"][2]["host"], &report["ranks"][2]["interfaces"][0]),
        (&"node2".into(), &"eth0".into())
    );
}

#[test]
fn bench_starts_nothing_if_a_host_refuses_the_login() {
    let Some(lab) = cluster() else { return };
    let Some(ssh) = start_ssh(&lab) else { return };
    let output = ringway(&ssh, "bench --hosts node1,stranger@node2").output().unwrap();
    let text =
        finish(output, 1, &["node2 cannot be reached: stranger@10.9.0.2: Permission denied"]);
    assert!(!text.contains("nRanks"), "{text}");
    wait_until_nothing_is_left(&ssh);
}
