//! Admissions and shrinks that race with deaths, pauses and partitions. A group never has two live successors.

use std::collections::BTreeMap;
use std::time::Duration;

use ringway_base::FaultKind;

use super::shrinking::{assert_go_on, job, job_on, shrink};
use super::simulator::{Cluster, DEAD_AFTER, Rng};
use super::*;
use crate::Successor;

#[test]
fn a_minority_goes_on_if_its_hosts_have_seen_the_others_exit() {
    for (size, living) in [(2, vec![1]), (8, vec![0]), (8, vec![3, 6]), (21, vec![20])] {
        let (mut sim, mut ranks) = job(2, size);
        sim.kill_all(&Vec::from_iter((0..size).filter(|rank| !living.contains(rank))));
        ranks.retain(|(rank, _)| living.contains(rank));
        let (began, survivors) = (sim.now, shrink(&mut sim, &ranks, None));
        assert!(sim.now - began < Duration::from_secs(2));
        assert_go_on(&mut sim, &survivors, &living);
    }
}

#[test]
fn a_minority_stops_if_one_of_the_others_is_paused_or_had_a_host_to_itself() {
    let (mut sim, ranks) = job(2, 3);
    sim.kill(0);
    sim.stop(1);
    assert_eq!(shrink(&mut sim, &ranks[2..], None), []);

    let (mut sim, ranks) =
        job_on(2, Cluster { hosts: vec![0, 1, 1], islands: vec![0, 0], slots: None });
    sim.kill_all(&[0, 1]);
    assert_eq!(shrink(&mut sim, &ranks[2..], None), []);
}

/// Runs one race, and returns what each rank was told, whether or not it has died since.
fn race(seed: u64) -> (Simulator, BTreeMap<u32, Successor>) {
    let mut rng = Rng(seed);
    let (size, hosts) = (2 + rng.below(6) as u32, [1, 1, 2, 3][rng.below(4)]);
    let hosts = Vec::from_iter((0..size).map(|rank| rank * hosts.min(size) / size));
    let islands = vec![0; hosts[hosts.len() - 1] as usize + 1];
    let (mut sim, ranks) = job_on(2 * seed, Cluster { hosts: hosts.clone(), islands, slots: None });
    let laggard = rng.below(3 * size as usize) as u32;
    let (mut absent, mut calls, mut told) = (ranks.clone(), BTreeMap::new(), BTreeMap::new());
    let mut faults = rng.below(size as usize + 2);
    // If ranks only die, and on one host, all that are left must go on.
    let only_deaths = rng.below(2) == 0;
    let must_go_on = only_deaths && hosts[hosts.len() - 1] == 0;
    let end = sim.now + 20 * DEAD_AFTER;
    while faults > 0
        || !absent.is_empty()
        || calls.keys().any(|&rank| sim.ranks[rank as usize].is_some())
    {
        assert!(sim.now < end, "seed {seed} hangs");
        let (victim, chance) = (rng.below(size as usize) as u32, rng.below(16));
        if let Some((rank, group)) = absent.pop_if(|_| chance < 8) {
            if sim.ranks[rank as usize].is_some() {
                calls.insert(rank, sim.vote(rank, group, Some(4 * DEAD_AFTER), rank != laggard));
            }
        } else if faults > 0 && chance >= 8 {
            faults -= 1;
            match rng.below(6).max(if only_deaths { 2 } else { 0 }) {
                0 => sim.partition(
                    (0..size).filter(|&rank| hosts[rank as usize] == hosts[victim as usize]),
                ),
                1 => sim.stop(victim),
                // The worst victims are those that know the decision.
                2 | 3 => sim.kill_all(&Vec::from_iter(told.keys().copied())),
                4 => sim.kill_all(&Vec::from_iter(
                    (0..size).filter(|&rank| rank != victim && rng.below(4) > 0),
                )),
                _ => sim.kill(victim),
            }
        } else if faults == 0 && chance == 15 {
            sim.run_for(rng.delay(2 * DEAD_AFTER));
            (0..size).for_each(|rank| sim.resume(rank));
            if rng.below(4) == 0 {
                sim.heal();
            }
        }
        (0..rng.below(6)).for_each(|_| sim.step());
        calls.retain(|&rank, id| {
            let Some(outcome) = sim.outcome(rank, *id) else { return true };
            match outcome.result {
                Ok(()) => {
                    drop(told.insert(rank, sim.rank(rank).engine.successor(ranks[rank as usize].1)))
                }
                Err(fault) if must_go_on => panic!("seed {seed}, rank {rank}: {fault}"),
                Err(fault) => assert!(
                    matches!(fault.kind, FaultKind::Excluded | FaultKind::Timeout),
                    "{fault}"
                ),
            }
            false
        });
    }
    let has_grown = told.values().any(|successor| *successor == Successor::Larger);
    assert!(
        !has_grown || !told.contains_key(&laggard),
        "seed {seed}: a rank goes on in a group that it lacks"
    );
    (sim, told)
}

#[test]
fn a_group_never_has_two_live_successors() {
    let (mut grown, mut shrunk, mut by_minority) = (0, 0, 0);
    for seed in 0..3000 {
        let (sim, told) = race(seed);
        // A larger group lives on in its newcomers, even if every member that was told of it has died.
        let is_live = |&(&rank, successor): &(&u32, &Successor)| {
            sim.ranks[rank as usize].is_some() || *successor == Successor::Larger
        };
        let live = Vec::from_iter(told.iter().filter(is_live).map(|(_, successor)| successor));
        assert!(live.iter().all(|successor| *successor == live[0]), "seed {seed}: {told:?}");
        match live.first() {
            Some(Successor::Larger) => grown += 1,
            Some(Successor::Survivors(few)) if 2 * few.len() < sim.ranks.len() => by_minority += 1,
            Some(Successor::Survivors(_)) => shrunk += 1,
            None => {}
        }
    }
    assert!(grown.min(shrunk).min(by_minority) >= 20, "{grown}, {shrunk} and {by_minority}");
}

#[test]
fn a_minority_chooses_the_larger_group_that_the_dead_had_chosen() {
    let mut chosen = 0;
    // Rank 2 is cut off at each moment of the vote in turn, so it may never hear the result.
    for steps in 0..60 {
        let (mut sim, ranks) = job(2, 3);
        let votes =
            Vec::from_iter(ranks.iter().map(|&(rank, group)| sim.vote(rank, group, None, true)));
        (0..steps).for_each(|_| sim.step());
        (0..2).for_each(|rank| sim.sever(rank, 2));
        sim.run_for(Duration::from_millis(100));
        if sim.outcome(0, votes[0]).is_none() {
            continue;
        }
        assert_eq!(sim.rank(0).engine.successor(ranks[0].1), Successor::Larger);
        chosen += 1;
        sim.lose_held();
        sim.kill_all(&[0, 1]);
        sim.heal();
        sim.wait(2, votes[2]).result.unwrap();
        let successor = sim.rank(2).engine.successor(ranks[2].1);
        assert_eq!(successor, Successor::Larger, "cut off after {steps} steps");
    }
    assert!(chosen > 0);
}

#[test]
fn a_rank_that_wakes_alone_does_not_go_on_since_the_others_may_have() {
    let (mut sim, ranks) = job(2, 3);
    sim.stop(2);
    sim.kill_all(&[0, 1]);
    sim.run_for(DEAD_AFTER);
    sim.resume(2);
    assert_eq!(shrink(&mut sim, &ranks[2..], None), []);
}

#[test]
fn members_whose_admission_has_timed_out_can_still_shrink() {
    let (mut sim, ranks) =
        job_on(2, Cluster { hosts: vec![0, 1, 2], islands: vec![0; 3], slots: None });
    [(0, 1), (1, 2), (0, 2)].into_iter().for_each(|(a, b)| sim.sever(a, b));
    let votes = Vec::from_iter(
        ranks
            .iter()
            .map(|&(rank, group)| (rank, sim.vote(rank, group, Some(DEAD_AFTER / 10), true))),
    );
    for (rank, id) in votes {
        assert_eq!(sim.wait(rank, id).result.unwrap_err().kind, FaultKind::Timeout);
    }
    sim.heal();
    let survivors = shrink(&mut sim, &ranks, None);
    assert_go_on(&mut sim, &survivors, &[0, 1, 2]);
}
