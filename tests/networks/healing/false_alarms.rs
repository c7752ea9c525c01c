//! Paths that are slow, lossy or long, and peers that are busy, set off no repair and no warning.

use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use ringway::{Group, RailState, Result};

use super::stream::{Stream, sums};
use super::{BEYOND_DEAD_AFTER, RATE_MBPS, SHORT_DEAD_AFTER, on_two_rails};
use crate::checks::{assert_quiet, cluster, nodes, on_lan};
use crate::common::{MIB, assert_same, check_float_sum, words};
use crate::lab::daemons::DelayLine;
use crate::lab::{Host, Lab};

/// In a rank: asserts that none of its links was ever repaired.
fn close_unrepaired(world: Group) -> Result<()> {
    let links = world.counters()?.links;
    assert!(!links.is_empty());
    for link in links {
        let all_up = link.rails.iter().all(|rail| rail.state == RailState::Up);
        assert!(link.repairs == 0 && all_up, "{link:?}");
    }
    world.barrier()?;
    world.close()
}

#[test]
fn a_saturated_link_is_not_repaired() {
    let Some(lab) = cluster(3, |host, n| on_lan(host, n).rate(10)) else { return };
    // Each rank sends 16 MB, which takes longer than the first warning does.
    let job = lab.job("10.0.0.1", &nodes(3)).env("RINGWAY_DEAD_AFTER", SHORT_DEAD_AFTER);
    assert_quiet(&job.run(|world| {
        check_float_sum(&world, 3_000_000)?;
        close_unrepaired(world)
    }));
}

#[test]
fn rails_that_lose_one_packet_in_twenty_are_not_repaired() {
    let equip = |host: Host, n| {
        let host = on_lan(host, n).rate(RATE_MBPS).no_offload();
        host.nic("eth1", "second", format!("10.1.0.{n}/24")).rate(RATE_MBPS).no_offload()
    };
    let Some(lab) = cluster(2, equip) else { return };
    let stream = Stream::start(lab.job("10.0.0.1", &nodes(2)), 0..2, sums);
    nodes(2).iter().for_each(|host| drop(lab.lose_packets(host, 5)));
    stream.endures(Duration::from_secs(3));
    stream.wait_until("many packets are lost", || lab.counted_packets("node0") >= 200);
    stream.goes_on();
    assert_eq!(stream.repairs(), 0);
    assert_quiet(&stream.finish());
}

#[test]
fn a_link_with_a_round_trip_of_600_ms_is_not_repaired() {
    const ROUND_TRIP: Duration = Duration::from_millis(600);
    let Some(lab) = Lab::new([
        Host::new("node0").nic("eth0", "near", "10.0.0.1/24"),
        Host::new("node1").nic("eth0", "far", "10.0.0.2/24"),
        DelayLine::between("near", "far"),
    ]) else {
        return;
    };
    let Some(_line) = DelayLine::start(&lab, ROUND_TRIP) else { return };
    assert_quiet(&lab.job("10.0.0.1", &nodes(2)).run(|world| {
        world.barrier()?;
        let began = Instant::now();
        check_float_sum(&world, 50_000)?;
        check_float_sum(&world, 1)?;
        assert!(began.elapsed() >= ROUND_TRIP / 2, "the path has no delay");
        close_unrepaired(world)
    }));
}

#[test]
fn a_peer_that_stays_outside_any_call_is_not_taken_for_a_dead_path() {
    let Some(lab) = cluster(2, on_two_rails) else { return };
    let job = lab.job("10.0.0.1", &nodes(2)).env("RINGWAY_DEAD_AFTER", SHORT_DEAD_AFTER);
    assert_quiet(&job.run(|world| {
        check_float_sum(&world, MIB / 4)?;
        // Rank 0 has a large send and a large collective pending for all of that time.
        let message = words(0, MIB, 0);
        if world.rank() == 0 {
            let sending = world.start().send(message, 1, 0);
            check_float_sum(&world, MIB)?;
            sending.wait()?;
        } else {
            thread::sleep(BEYOND_DEAD_AFTER);
            check_float_sum(&world, MIB)?;
            let mut received = vec![0u32; MIB];
            world.recv(&mut received, 0, 0)?;
            assert_same(&received, &message, "the message");
        }
        close_unrepaired(world)
    }));
}

#[test]
fn a_peer_that_is_paused_for_a_while_is_not_taken_for_a_dead_path() {
    let Some(lab) = cluster(3, on_two_rails) else { return };
    let stream = Stream::start(lab.job("10.0.0.1", &nodes(3)), 0..3, sums);
    stream.ranks.signal(1, Signal::SIGSTOP);
    // By then its neighbours are dialling it over both rails.
    stream.endures(Duration::from_secs(7));
    stream.ranks.signal(1, Signal::SIGCONT);
    stream.goes_on();
    stream.endures(Duration::from_millis(1500));
    assert_eq!(stream.repairs(), 0);
    assert_quiet(&stream.finish());
}
