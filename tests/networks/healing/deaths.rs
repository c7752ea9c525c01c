//! Waiting for a path to return must not hide the death of a rank that is alone on its host.

use std::time::Duration;

use nix::sys::signal::Signal;
use ringway::ErrorKind;

use super::on_one_rail;
use super::stream::{Stream, sums};
use crate::checks::{cluster, nodes, on_lan};
use crate::common::job::parameter;
use crate::common::{assert_same, check_all_reduce, words};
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

/// The first length is sent eagerly, so its sender exits with most of it in the kernel.
#[test]
fn a_message_arrives_over_a_slow_path_although_its_sender_exits_at_once() {
    for count in [60_000, 75_000, 250_000] {
        let Some(lab) = cluster(2, |host, n| on_lan(host, n).rate(10)) else { return };
        lab.job("10.0.0.1", &nodes(2)).env("COUNT", count).run(|world| {
            let count = parameter("COUNT");
            // This uses up the burst that the interface allows.
            check_all_reduce(&world, 100_000, 0)?;
            if world.rank() == 1 {
                world.send(&words(1, count, 0), 0, 0)?;
                std::process::exit(0);
            }
            let mut message = vec![0u32; count];
            world.recv(&mut message, 1, 0)?;
            assert_same(&message, &words(1, count, 0), "the message");
            Ok(())
        });
    }
}
