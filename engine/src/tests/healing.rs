//! Connections that are reset, cut or replaced while their ranks stay joined. No call may fail.

use std::time::Duration;

use proptest::prelude::*;

use super::shrinking::{call, job_on};
use super::simulator::{Cluster, Cut, DEAD_AFTER};
use super::*;

/// Hosts of one rank, on one network.
fn hosts(size: u32) -> Cluster {
    Cluster { hosts: (0..size).collect(), islands: vec![0; size as usize], slots: None }
}

fn repairs(sim: &mut Simulator, rank: u32) -> u64 {
    sim.rank(rank).engine.traffic().iter().map(|(_, link)| link.repairs).sum()
}

/// Makes one call on all ranks, which must succeed, and returns how long it took.
#[track_caller]
fn time_call(sim: &mut Simulator, ranks: &[(u32, GroupKey)]) -> Duration {
    let since = sim.now;
    call(sim, ranks).into_iter().for_each(Result::unwrap);
    sim.now - since
}

proptest! {
    #![proptest_config(cases(300))]

    /// Each connection is cut after a random number of bytes, which may lie within the repair itself.
    #[test]
    fn results_are_exact_wherever_connections_are_cut(
        seed: u64,
        size in 2..=5u32,
        algorithm in prop::option::of(prop::sample::select(&Algorithm::ALL[..])),
        longest in prop::sample::select(&[20, 300, 3000][..]),
        zero_copy: bool,
    ) {
        let mut sim = Simulator::on(seed, hosts(size), tiny(algorithm), 400);
        sim.cut_new_links(12, longest);
        let (groups, members) = (sim.world(), Vec::from_iter(0..size));
        for (salt, call) in (0..).zip([sum(150), broadcast(200, 1), Call { in_place: false, ..sum(3) }]) {
            let op_ids = Vec::from_iter((0..size).map(|rank| start(&mut sim, rank, groups[rank as usize], call.clone(), salt)));
            for (rank, op_id) in (0..).zip(op_ids) {
                let outcome = sim.wait(rank, op_id);
                prop_assert_eq!(outcome.result, Ok(()));
                prop_assert_eq!(outcome.memory.output, expected(&call, &members, salt));
            }
            if zero_copy {
                sim.use_zero_copy();
            }
        }
    }
}

#[test]
fn a_reset_path_costs_a_repair_and_no_call() {
    for size in [2, 3, 8] {
        let (mut sim, ranks) = job_on(1, hosts(size));
        sim.reset(0, 1);
        assert!(time_call(&mut sim, &ranks) < Duration::from_millis(300));
        assert_eq!((repairs(&mut sim, 0), repairs(&mut sim, 1)), (1, 1));
    }
}

#[test]
fn a_silent_rail_is_found_by_a_probe_and_a_forgotten_connection_by_notices() {
    for (cut, seconds) in [(Cut::Rail, 2), (Cut::Connection, 10)] {
        let (mut sim, ranks) = job_on(2, hosts(2));
        sim.cut(0, 1, cut);
        let took = time_call(&mut sim, &ranks);
        assert!(took < Duration::from_secs(seconds), "{cut:?}: {took:?}");
    }
}

#[test]
fn a_pair_that_has_lost_its_path_goes_on_through_a_relay() {
    for size in [3, 4, 9] {
        let (mut sim, ranks) = job_on(3, hosts(size));
        sim.sever(0, 1);
        assert!(time_call(&mut sim, &ranks) < Duration::from_secs(3));
        sim.run_for(3 * DEAD_AFTER);
        assert!(time_call(&mut sim, &ranks) < Duration::from_secs(1));
    }
}

#[test]
fn an_outage_as_long_as_the_limit_fails_no_call_whenever_it_begins() {
    for (size, before) in [(2, 0), (2, 900), (5, 300), (5, 999)] {
        let (mut sim, ranks) = job_on(4, hosts(size));
        sim.run_for(Duration::from_millis(before));
        sim.partition([1]);
        let op_ids = Vec::from_iter(
            ranks.iter().map(|&(rank, group)| start(&mut sim, rank, group, sum(90), 0)),
        );
        sim.run_for(DEAD_AFTER - Duration::from_millis(100));
        sim.heal();
        let since = sim.now;
        (0..).zip(op_ids).for_each(|(rank, op_id)| sim.wait(rank, op_id).result.unwrap());
        assert!(sim.now - since < Duration::from_secs(1));
    }
}

#[test]
fn a_paused_peer_sets_off_no_repair() {
    let (mut sim, ranks) = job_on(5, hosts(2));
    sim.stop(1);
    let first = start(&mut sim, 0, ranks[0].1, sum(90), 0);
    sim.run_for(DEAD_AFTER * 2 / 3);
    sim.resume(1);
    let second = start(&mut sim, 1, ranks[1].1, sum(90), 0);
    (0..).zip([first, second]).for_each(|(rank, op_id)| sim.wait(rank, op_id).result.unwrap());
    sim.run_for(DEAD_AFTER);
    assert_eq!((repairs(&mut sim, 0), repairs(&mut sim, 1)), (0, 0));
}

#[test]
fn a_call_that_has_returned_is_delivered_although_its_connection_is_lost_as_the_rank_leaves() {
    for steps in 0..12 {
        let (mut sim, ranks) = job_on(steps, hosts(2));
        sim.partition([1]);
        let sending = start(&mut sim, 0, ranks[0].1, broadcast(4, 0), 0);
        sim.wait(0, sending).result.unwrap();
        let now = sim.now;
        sim.rank(0).engine.leave(now);
        sim.reset(0, 1);
        sim.run_for(Duration::from_secs(5));
        assert_eq!(Vec::from_iter(sim.rank(0).engine.open_links()), [1]);
        sim.heal();
        (0..2 * steps).for_each(|_| sim.step());
        sim.reset(0, 1);
        sim.run_for(Duration::from_secs(1));
        assert_eq!(sim.rank(0).engine.open_links().count(), 0);
        assert_eq!(sim.rank(0).engine.close(ranks[0].1), None);
        let receiving = start(&mut sim, 1, ranks[1].1, broadcast(4, 0), 0);
        assert_eq!(sim.wait(1, receiving).memory.output, expected(&broadcast(4, 0), &[0, 1], 0));
    }
}

#[test]
fn an_idle_rank_stops_ticking() {
    let (mut sim, _) = job_on(6, hosts(3));
    sim.run_for(Duration::from_secs(3));
    assert_eq!([0, 1, 2].map(|rank| sim.rank(rank).engine.next_tick()), [None; 3]);
}
