//! Jobs that were launched wrongly.

use ringway::ErrorKind;

use crate::checks::{cluster, fails, nodes, on_lan, sum_and_close, works};
use crate::common::job::Job;
use crate::common::{assert_mentions, process, wait_until};

#[test]
fn a_rank_that_never_starts_is_named_by_all_while_waiting_and_at_the_timeout() {
    // The first warning is due after 10 s.
    let mut ranks = Job::new(4).env("RINGWAY_INIT_TIMEOUT", "15s").prepare(sum_and_close);
    [0, 1, 3].into_iter().for_each(|rank| ranks.spawn(rank));
    for exit in ranks.wait_for_all() {
        assert_mentions(&exit.stderr, &["has waited", "for rank 2"]);
        exit.assert_error(ErrorKind::Timeout, &["waiting for rank 2"]).assert_blames(2);
    }
}

#[test]
fn two_claims_to_one_rank_name_both_hosts_and_pids() {
    let Some(lab) = cluster(3, on_lan) else { return };
    // Rank 2 is left unclaimed. The start-up timeout outlasts the test's deadline.
    let ranks = lab.job("10.0.0.1", &nodes(3)).rank_env(2, "RANK", 1).start(sum_and_close);
    let [first, second] = [1, 2].map(|index| format!("node{index}, pid {}", ranks.pid(index)));
    for exit in ranks.wait_for_all() {
        exit.assert_error(ErrorKind::Mismatch, &["rank 1", &first, &second]);
    }
}

#[test]
fn two_claims_to_rank_0_on_different_hosts_name_both_hosts_and_pids() {
    let Some(lab) = cluster(2, on_lan) else { return };
    let ranks = lab.job("10.0.0.1", &nodes(2)).env("RANK", 0).env("RINGWAY_INIT_TIMEOUT", "30s");
    let ranks = ranks.start(sum_and_close);
    let [first, second] = [0, 1].map(|index| format!("node{index}, pid {}", ranks.pid(index)));
    for exit in ranks.wait_for_all() {
        exit.assert_error(ErrorKind::Mismatch, &["rank 0", &first, &second]);
    }
}

#[test]
fn two_jobs_on_one_port_never_mix() {
    for variable in ["RINGWAY_TOKEN", "TORCHELASTIC_RUN_ID"] {
        // Processes 0 and 1 are one job, and 2 and 3 are ranks 0 and 1 of another.
        let job = Job::new(4).env("WORLD_SIZE", 2).env(variable, "first");
        let second =
            |job: Job, at| job.rank_env(at, "RANK", at - 2).rank_env(at, variable, "second");
        let mut ranks = (2..4).fold(job, second).prepare(sum_and_close);
        let port = ranks.master_port(0);
        ranks.spawn(0);
        wait_until("the rendezvous is open", || process::ports(ranks.pid(0)).contains(&port));
        ranks.spawn(3);
        ranks.wait(3).assert_error(ErrorKind::Mismatch, &[&port.to_string(), "a port of its own"]);
        ranks.spawn(2);
        ranks.wait(2).assert_error(ErrorKind::System, &[&port.to_string(), "in use"]);
        ranks.spawn(1);
        ranks.finish();
    }
}

#[test]
fn too_few_descriptors_give_the_limit_and_the_need() {
    let limited = |flag: &str, limit: usize| {
        Job::new(4).wrap(2, &["sh", "-c", &format!("ulimit {flag} {limit}; exec \"$@\""), "sh"])
    };
    let exits = fails(limited("-n", 16));
    for exit in &exits {
        exit.assert_error(ErrorKind::System, &["the limit is 16", "are needed", "ulimit -n"]);
    }
    exits[0].assert_blames(2);

    let (before, _) = exits[2].stdout.split_once(" are needed").unwrap();
    works(limited("-n", before.rsplit(' ').next().unwrap().parse().unwrap()));
    // A soft limit is the process's own to raise.
    works(limited("-Sn", 16));
}
