//! Environments that are wrong. Each must give an error that names the cause.

use std::net::TcpListener;

use ringway::ErrorKind;

use crate::common::assert_mentions;
use crate::common::job::{Exit, Job, Ranks};

fn prepare(job: Job) -> Ranks {
    job.prepare(|world| world.barrier())
}

/// Runs the first `count` ranks of `job`.
fn run_first(count: usize, job: Job) -> Vec<Exit> {
    let mut ranks = prepare(job);
    (0..count).for_each(|rank| ranks.spawn(rank));
    (0..count).map(|rank| ranks.wait(rank)).collect()
}

#[test]
fn a_missing_variable_is_named() {
    for name in ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"] {
        run_first(1, Job::new(2).unset(name))[0].assert_error(ErrorKind::Config, &[name]);
    }
    let job = Job::new(2).unset("MASTER_ADDR").unset("MASTER_PORT");
    run_first(1, job)[0].assert_error(ErrorKind::Config, &["MASTER_ADDR", "MASTER_PORT"]);
}

#[test]
fn a_malformed_launcher_variable_is_named_with_its_value() {
    for (name, value) in [
        ("RANK", "first"),
        ("RANK", "-1"),
        ("WORLD_SIZE", "2.5"),
        ("WORLD_SIZE", "0"),
        ("WORLD_SIZE", "99999999999999999999999"),
        ("MASTER_PORT", "http"),
        ("MASTER_PORT", "65536"),
        ("RINGWAY_RENDEZVOUS", "udp://127.0.0.1"),
    ] {
        run_first(1, Job::new(2).env(name, value))[0]
            .assert_error(ErrorKind::Config, &[name, value]);
    }
}

#[test]
fn a_malformed_setting_is_named_with_its_value() {
    for (name, value) in [
        ("RINGWAY_ALGO", "rnig"),
        ("RINGWAY_TIMEOUT", "soon"),
        ("RINGWAY_INIT_TIMEOUT", "-5"),
        ("RINGWAY_DEAD_AFTER", "5 parsecs"),
        ("RINGWAY_TRANSPORT", "tcp,pigeon"),
    ] {
        let exits = run_first(1, Job::new(1).env(name, value));
        exits[0].assert_error(ErrorKind::Config, &[name, value, "accepts"]);
    }
}

#[test]
fn a_rank_outside_the_world_is_refused() {
    let exits = run_first(1, Job::new(2).env("RANK", 2));
    exits[0].assert_error(ErrorKind::Config, &["RANK is 2", "WORLD_SIZE is 2"]);
}

#[test]
fn a_port_in_use_is_named() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port().to_string();
    let exits = run_first(1, Job::new(2).env("MASTER_PORT", &port));
    exits[0].assert_error(ErrorKind::System, &[&port, "in use"]);
}

#[test]
fn a_bad_setting_on_one_rank_is_told_to_the_others() {
    for culprit in [0, 2] {
        for exit in run_first(3, Job::new(3).rank_env(culprit, "RINGWAY_TIMEOUT", "soon")) {
            exit.assert_error(ErrorKind::Config, &["RINGWAY_TIMEOUT", "soon"]);
            if exit.rank != culprit {
                exit.assert_blames(culprit);
            }
        }
    }
}

#[test]
fn ranks_that_differ_on_a_setting_are_shown_both_values() {
    for exit in run_first(2, Job::new(2).rank_env(1, "RINGWAY_ALGO", "tree")) {
        exit.assert_error(ErrorKind::Mismatch, &["RINGWAY_ALGO", "auto", "tree"]);
    }
}

#[test]
fn ranks_that_differ_on_the_size_are_shown_both_sizes() {
    for exit in run_first(2, Job::new(2).rank_env(1, "WORLD_SIZE", 3)) {
        exit.assert_error(ErrorKind::Mismatch, &["has 2", "has 3"]);
    }
}

#[test]
fn a_rank_that_never_starts_is_named() {
    let exits = run_first(1, Job::new(2).env("RINGWAY_INIT_TIMEOUT", "500ms"));
    exits[0].assert_error(ErrorKind::Timeout, &["rank 1", "RINGWAY_INIT_TIMEOUT"]).assert_blames(1);
}

#[test]
fn an_unknown_setting_gets_a_warning_with_the_nearest_name() {
    for exit in Job::new(2).env("RINGWAY_TIMOUT", "5s").run(|world| world.barrier()) {
        assert_mentions(exit.stderr, &["RINGWAY_TIMOUT", "RINGWAY_TIMEOUT"]);
    }
}
