//! Waiting for a path to return must not hide the death of a rank that is alone on its host.

use std::time::Duration;

use nix::sys::signal::Signal;
use ringway::ErrorKind;

use super::on_one_rail;
use super::stream::{Stream, sums};
use crate::checks::{cluster, nodes};
use crate::lab::processes::is_stopped;

const VICTIM: usize = 1;

fn assert_named_as_died(before_the_kill: fn(&Stream)) {
    for size in [2, 3] {
        let Some(lab) = cluster(size, on_one_rail) else { return };
        // The limit outlasts the test's deadline, so it cannot be what ends the calls.
        let job = lab.job("10.0.0.1", &nodes(size)).env("RINGWAY_DEAD_AFTER", "10m");
        let stream = Stream::start(job, 0..size, sums);
        before_the_kill(&stream);
        stream.ranks.signal(VICTIM, Signal::SIGKILL);
        for exit in stream.ranks.wait_for_all().iter().filter(|exit| exit.rank != VICTIM) {
            exit.assert_error(ErrorKind::RankLost, &["rank 1 (node1", "died"])
                .assert_blames(VICTIM);
        }
    }
}

#[test]
fn a_killed_rank_is_named_without_waiting_for_the_limit() {
    assert_named_as_died(|_| ());
}

#[test]
fn a_rank_that_is_stopped_and_then_killed_is_named_without_waiting_for_the_limit() {
    assert_named_as_died(|stream| {
        stream.ranks.signal(VICTIM, Signal::SIGSTOP);
        stream.wait_until("the rank has stopped", || is_stopped(stream.ranks.pid(VICTIM)));
        // Its peers have time to notice the silence, and its sockets to fill with unread bytes.
        stream.endures(Duration::from_millis(1500));
    });
}
