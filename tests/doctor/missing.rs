//! Ranks that never come, die, or cannot find the others.

use crate::common::wait_until;
use crate::job::{DoctorJob, cluster};

#[test]
fn ranks_that_never_arrive_are_named_and_a_lone_one_gives_its_own_view() {
    let Some(lab) = cluster(4, |host, _| host) else { return };
    let job = DoctorJob::new(&lab, [1, 2, 3, 4, 4])
        .at("10.0.0.1")
        .each(|_, command| command.args(["--timeout", "21"]));
    let mut job = job.each(|rank, command| {
        if rank == 3 { command.env("RINGWAY_RENDEZVOUS", "tcp://10.0.0.99:1") } else { command }
    });
    job.commands.pop();
    let mut job = job.start();
    let outcome = job.outcome(0);
    outcome.assert(5, &["missing"]).says(&["2 of 5 ranks", "ranks 3-4 never arrived", "6/6"]);
    assert!(!outcome.text.contains("export"));
    let lone = job.outcome(3);
    lone.says(&["This rank met none of the other 4", "node04 has eth0 10.0.0.4/24", "10.0.0.99"]);
    assert_eq!(lone.code, 5);
}

#[test]
fn a_rank_that_dies_midway_is_named_even_if_it_is_rank_0() {
    for (victim, spokesman, words) in [(2, 0, "rank 2 (node03"), (0, 1, "rank 0 (node01")] {
        let Some(lab) = cluster(4, |host, _| host) else { return };
        let mut job = DoctorJob::new(&lab, 1..=4).at("10.0.0.1").start();
        wait_until("the timing has begun", || lab.traffic("node03", "eth0").sent > 1 << 20);
        job.children[victim].kill().unwrap();
        job.outcome(spokesman)
            .assert(5, &[&format!("missing {}", victim + 1)])
            .says(&[words, "12/12"]);
    }
}

#[test]
fn the_others_report_when_the_first_host_takes_two_ranks_with_it() {
    let Some(lab) = cluster(3, |host, _| host) else { return };
    let mut job = DoctorJob::new(&lab, [1, 1, 2, 3]).at("10.0.0.1").start();
    wait_until("the timing has begun", || lab.traffic("node03", "eth0").sent > 1 << 20);
    job.children[..2].iter_mut().rev().for_each(|child| child.kill().unwrap());
    job.outcome(2).assert(5, &["missing 1"]).says(&["rank 0 (node01"]);
}

#[test]
fn the_timeout_that_errors_recommend_is_obeyed_and_slurm_names_the_missing_host() {
    let Some(lab) = cluster(2, |host, _| host) else { return };
    let mut job = DoctorJob::new(&lab, [1, 2, 2]).at("10.0.0.1").each(|rank, command| {
        let step = [("SLURM_STEP_NODELIST", "node[01-03]"), ("SLURM_STEP_TASKS_PER_NODE", "1(x3)")];
        command
            .envs(step)
            .envs(["SLURM_PROCID", "SLURM_NODEID"].map(|name| (name, rank.to_string())));
        // The ranks would otherwise have eight hours to arrive.
        command.args(["--timeout", "24h"]).env("RINGWAY_INIT_TIMEOUT", "5s")
    });
    job.commands.pop();
    job.start().outcome(0).assert(5, &["missing"]).says(&["rank 2 (on node03) never arrived"]);
}
