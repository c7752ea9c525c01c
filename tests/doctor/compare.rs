//! `--compare`, with a report that the first release has written of the cluster of four healthy hosts.

use std::fs;
use std::process::Command;

use crate::common::assert_mentions;
use crate::job::{DoctorJob, cluster, with_fabric};

const FIRST_RELEASE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doctor/report-0.1.0.json");

#[test]
fn what_has_changed_since_a_report_of_the_first_release_is_listed() {
    let equip = |host: crate::lab::Host, n| match n {
        2 => host,
        3 => with_fabric(host.rates(30, 100), n),
        _ => with_fabric(host, n),
    };
    let Some(lab) = cluster(4, equip) else { return };
    let outcome = DoctorJob::new(&lab, 1..=4)
        .each(|_, command| command.args(["--compare", FIRST_RELEASE]))
        .run();
    outcome.assert(3, &["partial 2", "slow_host 3"]).says(&[
        "eth0 on node03 is slow when it sends",
        "changed: ib0 on node02 is gone",
        "changed: eth0 is slower from node03: it was 9",
        "changed: the verdict was sound, and is flawed",
    ]);
    assert_eq!(outcome.report["changes"][0]["is_worse"], true);
}

#[test]
fn a_file_that_is_no_report_is_refused_before_anything_is_measured() {
    let folder = tempfile::tempdir().unwrap();
    let (file, old) = (folder.path().join("old.json"), fs::read_to_string(FIRST_RELEASE).unwrap());
    for (text, code, words) in [
        (format!("\u{feff}{}", old.replace("node04", "\\u001b[2J")), 0, "\\u{1b}[2J"),
        (old.replacen("\"version\":1", "\"version\":2", 1), 1, "its version is 2"),
        (old.replace("\"to\":3", "\"to\":9"), 1, "it refers to host 9"),
        (old[..100].to_owned(), 1, "EOF while parsing"),
        ("{\"version\":1}".into(), 1, "is not a report of `ringway doctor --json`"),
    ] {
        fs::write(&file, text).unwrap();
        let mut doctor = Command::new(env!("CARGO_BIN_EXE_ringway"));
        let output = doctor.env_clear().args(["doctor", "--compare"]).arg(&file).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        assert_mentions(
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
            &[words],
        );
    }
}
