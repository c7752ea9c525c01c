//! A program that was written for Gloo, on two partitions, without and with `RINGWAY_REPLACE_GLOO`.

use std::env;
use std::time::Duration;

use tempfile::TempDir;

use crate::checks::{assert_carried, nodes};
use crate::common::assert_mentions;
use crate::lab::{Lab, MASTER_PORT, processes};
use crate::partitions::two_partitions_and_a_fabric;

const PROGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/integrations/torch/tests/islands.py");

/// The outcome, and what the ranks printed.
fn run(lab: &Lab, switch: &str, timeout_s: &str) -> (Result<String, String>, String) {
    let python = env::var("TEST_PYTHON").expect("TEST_PYTHON names a Python with the wheel");
    let rank = |(rank, host): (usize, &String)| {
        let mut command = lab.command(host, &python);
        command.args([PROGRAM, timeout_s]).env_clear().env("RINGWAY_REPLACE_GLOO", switch);
        command.envs(env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", "4");
        command.env("MASTER_ADDR", "node0-ib").env("MASTER_PORT", MASTER_PORT.to_string());
        command
    };
    let (commands, scratch) =
        (nodes(4).iter().enumerate().map(rank).collect(), TempDir::new().unwrap());
    let outcome = processes::run(commands, Duration::from_secs(180), scratch.path());
    (outcome, std::fs::read_to_string(scratch.path().join("stdout")).unwrap())
}

#[test]
#[ignore = "needs the wheel: see integrations/torch/tests/run.sh"]
fn groups_of_the_even_and_the_odd_ranks_fail_on_gloo_and_work_on_ringway() {
    let Some(lab) = two_partitions_and_a_fabric() else { return };
    let printed = run(&lab, "1", "60").0.unwrap();
    assert_mentions(
        printed,
        &["rank 0 has [2]", "rank 1 has [4]", "rank 2 has [2]", "rank 3 has [4]"],
    );
    nodes(4).iter().for_each(|host| assert_carried(&lab, host, "ib0"));

    let (outcome, printed) = run(&lab, "0", "1");
    assert_mentions(outcome.unwrap_err(), &["Gloo connectFullMesh failed", "10.11.0."]);
    assert!(printed.contains("has met the others") && !printed.contains('['), "{printed}");
}
