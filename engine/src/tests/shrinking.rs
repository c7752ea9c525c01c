//! Broken paths, partitions, and who goes on after them.

use std::time::Duration;

use ringway_base::{Fault, FaultKind};

use super::simulator::{Cluster, DEAD_AFTER};
use super::*;
use crate::Origin;

/// Makes one call on each of `ranks`, and returns how each ended.
pub fn call(sim: &mut Simulator, ranks: &[(u32, GroupKey)]) -> Vec<Result<(), Fault>> {
    let op_ids: Vec<_> =
        ranks.iter().map(|&(rank, group)| (rank, start(sim, rank, group, sum(90), 0))).collect();
    op_ids.into_iter().map(|(rank, op_id)| sim.wait(rank, op_id).result).collect()
}

pub fn job(seed: u64, size: u32) -> (Simulator, Vec<(u32, GroupKey)>) {
    job_on(seed, Cluster::one_host(size))
}

/// A job that has made one call, round a ring.
pub fn job_on(seed: u64, cluster: Cluster) -> (Simulator, Vec<(u32, GroupKey)>) {
    let mut sim = Simulator::on(seed, cluster, tiny(Some(Algorithm::Ring)), 500);
    let ranks: Vec<_> = (0..).zip(sim.world()).collect();
    call(&mut sim, &ranks).into_iter().for_each(Result::unwrap);
    (sim, ranks)
}

/// Shrinks the world on each of `ranks`, and returns those that go on with their new group.
pub fn shrink(
    sim: &mut Simulator,
    ranks: &[(u32, GroupKey)],
    timeout: Option<Duration>,
) -> Vec<(u32, GroupKey)> {
    let op_ids: Vec<_> =
        ranks.iter().map(|&(rank, group)| sim.shrink(rank, group, timeout)).collect();
    let mut survivors = Vec::new();
    for (&(rank, group), op_id) in ranks.iter().zip(op_ids) {
        match sim.wait(rank, op_id).result {
            Ok(()) => {
                let members =
                    Vec::from_iter(sim.survivors(rank, group).iter().map(|(old, _)| *old));
                survivors.push((rank, sim.open_from(Origin::After(group), rank, &members)));
            }
            Err(fault) => assert_eq!(fault.kind, FaultKind::Excluded, "{fault}"),
        }
    }
    survivors
}

#[track_caller]
pub fn assert_go_on(sim: &mut Simulator, survivors: &[(u32, GroupKey)], ranks: &[u32]) {
    assert_eq!(Vec::from_iter(survivors.iter().map(|(rank, _)| *rank)), ranks);
    call(sim, survivors).into_iter().for_each(Result::unwrap);
}

#[test]
fn a_rank_that_is_cut_off_is_named_by_all_and_by_itself() {
    let (mut sim, ranks) = job(3, 8);
    sim.partition([5]);
    for fault in call(&mut sim, &ranks).into_iter().map(Result::unwrap_err) {
        assert_eq!((fault.kind, fault.rank), (FaultKind::RankLost, Some(5)), "{fault}");
    }
}

#[test]
fn one_side_of_a_partition_goes_on() {
    for (size, partition, winners) in [
        (2, vec![1], vec![0]),
        (4, vec![1, 2], vec![0, 3]),
        (5, vec![0, 1], vec![2, 3, 4]),
        (12, vec![0, 1, 2, 3, 4, 5], vec![0, 1, 2, 3, 4, 5]),
    ] {
        let (mut sim, ranks) = job(4, size);
        sim.partition(partition);
        call(&mut sim, &ranks).into_iter().for_each(|result| drop(result.unwrap_err()));
        let survivors = shrink(&mut sim, &ranks, None);
        sim.heal();
        assert_go_on(&mut sim, &survivors, &winners);
    }
}

#[test]
fn a_rank_that_wakes_after_it_was_given_up_disturbs_nobody() {
    let (mut sim, ranks) = job(5, 5);
    sim.stop(0);
    call(&mut sim, &ranks[1..]).into_iter().for_each(|result| drop(result.unwrap_err()));
    let survivors = shrink(&mut sim, &ranks[1..], None);
    sim.resume(0);
    assert_eq!(call(&mut sim, &ranks[..1])[0].as_ref().unwrap_err().rank, Some(0));
    assert_eq!(shrink(&mut sim, &ranks[..1], None), []);
    sim.run_for(3 * DEAD_AFTER);
    assert_go_on(&mut sim, &survivors, &[1, 2, 3, 4]);
}

#[test]
fn a_rank_that_never_calls_is_left_out_before_the_deadline_and_is_told_so() {
    let (mut sim, ranks) = job(6, 4);
    let survivors = shrink(&mut sim, &ranks[1..], Some(Duration::from_secs(60)));
    assert_go_on(&mut sim, &survivors, &[1, 2, 3]);
    assert!(sim.rank(2).warnings[0].1.starts_with("shrink has waited 10s for rank 0 ("));
    assert_eq!(shrink(&mut sim, &ranks[..1], None), []);
}

#[test]
fn subgroups_are_counted_afresh_after_a_shrink() {
    let (mut sim, ranks) = job(7, 3);
    sim.open_from(Origin::Subgroup(ranks[0].1), 0, &[0, 1]);
    let survivors = shrink(&mut sim, &ranks, None);
    let pair = [0, 1].map(|rank| {
        (rank, sim.open_from(Origin::Subgroup(survivors[rank as usize].1), rank, &[0, 1]))
    });
    assert_go_on(&mut sim, &pair, &[0, 1]);
}

#[test]
fn a_rank_that_left_is_not_waited_for_by_a_leader_that_was_not_its_neighbour() {
    let (mut sim, mut ranks) = job(8, 8);
    sim.say_goodbye(3);
    sim.run_for(Duration::from_millis(50));
    sim.kill(3);
    ranks.remove(3);
    let since = sim.now;
    let survivors = shrink(&mut sim, &ranks, None);
    assert!(sim.now - since < Duration::from_secs(2));
    assert_go_on(&mut sim, &survivors, &[0, 1, 2, 4, 5, 6, 7]);
}

#[test]
fn a_rank_that_left_behind_a_dead_link_is_named() {
    let (mut sim, ranks) = job(9, 4);
    sim.sever(0, 1);
    sim.say_goodbye(0);
    sim.run_for(Duration::from_millis(50));
    sim.kill(0);
    let fault = call(&mut sim, &ranks[1..2]).remove(0).unwrap_err();
    assert_eq!((fault.kind, fault.rank), (FaultKind::RankLeft, Some(0)), "{fault}");
}

#[test]
fn the_earliest_deadline_ends_the_wait_for_a_hung_rank() {
    let (mut sim, ranks) = job(10, 4);
    let op_ids = [(0, None), (1, Some(Duration::from_secs(20))), (2, None)]
        .map(|(rank, timeout)| (rank, sim.shrink(rank, ranks[rank as usize].1, timeout)));
    op_ids.into_iter().for_each(|(rank, op_id)| assert_eq!(sim.wait(rank, op_id).result, Ok(())));
}

#[test]
fn a_suspicion_that_went_unheard_does_not_silence_a_later_one() {
    let mut sim = Simulator::new(11, 4, tiny(None), 500);
    (1..4).for_each(|peer| sim.reset(0, peer));
    sim.run_for(DEAD_AFTER);
    sim.sever(0, 1);
    sim.run_for(3 * DEAD_AFTER);
    assert!((0..4).all(|rank| (0..4).all(|peer| !sim.rank(rank).detector.is_gone(peer))));
}

#[test]
fn ranks_that_leave_as_soon_as_they_have_shrunk_exclude_nobody() {
    for seed in 0..200 {
        let (mut sim, ranks) = job(seed, 2 + seed as u32 % 3);
        let mut waiting: Vec<_> =
            ranks.iter().map(|&(rank, group)| (rank, sim.shrink(rank, group, None))).collect();
        let limit = sim.now + DEAD_AFTER;
        while !waiting.is_empty() {
            assert!(sim.now < limit, "seed {seed} hangs");
            let Some(rank) = sim.advance(limit) else { continue };
            let Some(at) = waiting.iter().position(|&(waiter, _)| waiter == rank) else { continue };
            if let Some(outcome) = sim.outcome(rank, waiting[at].1) {
                outcome.result.unwrap_or_else(|fault| panic!("seed {seed}, rank {rank}: {fault}"));
                let now = sim.now;
                sim.rank(rank).engine.leave(now);
                waiting.remove(at);
            }
        }
    }
}

/// Rank 2 is given up between the end of its shrink and the opening of its new group. When it wakes, it
/// finds its links closed before its control plane has told it why.
#[test]
fn a_rank_that_wakes_to_closed_links_does_not_blame_the_network() {
    let (mut sim, ranks) = job(12, 3);
    let op_id = sim.shrink(2, ranks[2].1, None);
    let survivors = shrink(&mut sim, &ranks[..2], None);
    sim.wait(2, op_id).result.unwrap();
    sim.stop(2);
    call(&mut sim, &survivors).into_iter().for_each(|result| drop(result.unwrap_err()));
    sim.run_for(Duration::from_secs(2));

    sim.rank(2).control_stalled = true;
    sim.resume(2);
    sim.run_for(Duration::from_millis(100));
    assert_ne!(sim.rank(2).engine.traffic()[0].1.repairs, 0);
    let group = sim.open_from(Origin::After(ranks[2].1), 2, &[0, 1, 2]);
    sim.rank(2).control_stalled = false;
    let fault = call(&mut sim, &[(2, group)]).remove(0).unwrap_err();
    assert_eq!((fault.kind, fault.rank), (FaultKind::RankLost, Some(2)), "{fault}");
}
