//! Connections that are reset are replaced, without a warning and without a wrong bit.

use ringway::{Group, Op, Result};

use super::stream::{Stream, repeat, sums};
use super::{BEYOND_DEAD_AFTER, SHORT_DEAD_AFTER, on_one_rail, on_two_rails};
use crate::checks::{assert_quiet, cluster, nodes};
use crate::common::job::Body;
use crate::common::{MIB, assert_same, noise, words};
use crate::lab::Lab;
use crate::lab::faults::Connection;

/// The words of a buffer that is far larger than what a link may copy aside.
const LARGE: usize = 2 * MIB + 3;

#[track_caller]
fn reset(lab: &Lab, host: &str, connections: &[Connection]) {
    assert!(lab.reset(host, connections) > 0, "`ss --kill` reset none of {connections:?}");
}

#[test]
fn a_data_connection_that_is_reset_at_either_end_is_replaced() {
    let Some(lab) = cluster(2, on_one_rail) else { return };
    let stream = Stream::start(lab.job("10.0.0.1", &nodes(2)), 0..2, sums);
    for host in nodes(2) {
        let before = stream.repairs();
        reset(&lab, &host, &lab.connections(&host)[..1]);
        stream.goes_on();
        assert!(stream.repairs() > before, "a reset on {host} led to no repair");
    }
    stream.wait_for_all("the rail is up", |report| report.all_up() && report.repairs >= 2);
    assert_quiet(&stream.finish());
}

#[test]
fn a_control_connection_that_is_reset_is_replaced_although_the_first_syns_are_lost() {
    let Some(lab) = cluster(2, on_one_rail) else { return };
    let job = lab.job("10.0.0.1", &nodes(2)).env("RINGWAY_DEAD_AFTER", SHORT_DEAD_AFTER);
    let stream = Stream::start(job, 0..2, sums);
    nodes(2).iter().for_each(|host| drop(lab.lose_next_syn(host)));
    // The data connection has carried most.
    reset(&lab, "node0", &lab.connections("node0")[1..]);
    stream.endures(BEYOND_DEAD_AFTER);
    assert!(nodes(2).iter().any(|host| lab.counted_packets(host) > 0), "no SYN was lost");
    assert_quiet(&stream.finish());
}

/// Resets all of `node1`'s connections several times, each time at another place in a transfer.
fn assert_resets_change_nothing(size: usize, body: Body) {
    const RESETS: usize = 6;
    let Some(lab) = cluster(size, on_two_rails) else { return };
    let stream = Stream::start(lab.job("10.0.0.1", &nodes(size)), 0..size, body);
    assert_eq!(stream.repairs(), 0, "the first rounds were disturbed");
    let received =
        || ["eth0", "eth1"].map(|nic| lab.traffic("node1", nic).received).iter().sum::<usize>();
    for turn in 0..RESETS {
        let place = received() + MIB + noise(0, turn, 0) as usize % (2 * MIB);
        stream.wait_until("the transfer has advanced", || received() > place);
        assert!(lab.reset_all("node1") > 0, "`ss --kill` reset nothing");
        if turn % 2 == 1 {
            // This one is likely to cut the repair itself.
            lab.reset_all("node1");
        }
    }
    stream.wait_for(1, "the repairs are counted", |report| report.repairs > 0);
    stream.finish();
}

#[test]
fn resets_in_large_in_place_allreduces_leave_the_bits_of_an_undisturbed_run() {
    /// The sum of these floats depends on the order of the additions. Rounds take turns with two inputs, so that a
    /// stale block cannot pass, and the first two rounds give the bits to expect.
    fn body(world: Group) -> Result<()> {
        let input = |salt| -> Vec<f32> {
            words(world.rank(), LARGE, salt).iter().map(|&word| word as i32 as f32 / 7.0).collect()
        };
        let (inputs, mut undisturbed) = ([input(0), input(1)], [None, None]);
        repeat(world, |world, round| {
            let mut values = inputs[round % 2].clone();
            world.all_reduce(&mut values, Op::Sum)?;
            let bits: Vec<_> = values.into_iter().map(f32::to_bits).collect();
            let expected = undisturbed[round % 2].get_or_insert_with(|| bits.clone());
            assert_same(&bits, expected, &format!("round {round}"));
            Ok(())
        })
    }
    assert_resets_change_nothing(3, body);
}

#[test]
fn resets_in_large_sends_lose_nothing_although_the_sender_reuses_its_buffer() {
    const PARTS: usize = 4;
    fn body(world: Group) -> Result<()> {
        let mut buffer = vec![0u32; LARGE / PARTS];
        repeat(world, |world, round| {
            for salt in round * PARTS..(round + 1) * PARTS {
                let message = words(0, buffer.len(), salt);
                if world.rank() == 0 {
                    buffer.copy_from_slice(&message);
                    world.send(&buffer, 1, 0)?;
                    buffer.fill(0xdead_beef);
                } else {
                    world.recv(&mut buffer, 0, 0)?;
                    assert_same(&buffer, &message, &format!("message {salt}"));
                }
            }
            Ok(())
        })
    }
    assert_resets_change_nothing(2, body);
}
