//! Random hierarchies against the checker, and against what their uplinks should carry.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::schedule::check::{Contract, blocks, check, steps};
use crate::schedule::{Action, Algorithm, Collective, Hierarchy, Schedule, build};

/// A rank's island and host.
type Place = (u32, u32);

fn schedules(
    collective: Collective,
    algorithm: Algorithm,
    hierarchy: &Hierarchy,
    root: u32,
) -> Vec<Schedule> {
    (0..hierarchy.size())
        .map(|rank| build(collective, algorithm, rank, hierarchy, root).unwrap())
        .collect()
}

/// The blocks that leave the ranks `inside`, and that enter them.
fn crossing(schedules: &[Schedule], inside: impl Fn(usize) -> bool) -> [u32; 2] {
    let mut counts = [0; 2];
    for (_, schedule) in schedules.iter().enumerate().filter(|(rank, _)| inside(*rank)) {
        for (_, step) in steps(schedule).filter(|(_, step)| !inside(step.peer as usize)) {
            counts[usize::from(step.action != Action::Send)] += blocks(step).count() as u32;
        }
    }
    counts
}

fn places() -> impl Strategy<Value = Vec<Place>> {
    (1..12u32, 1..12u32)
        .prop_flat_map(|(islands, hosts)| prop::collection::vec((0..islands, 0..hosts), 1..40))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn every_schedule_is_right_on_any_hierarchy(places in places(), gaps: Option<u64>, root: u32, shares: bool) {
        let joined = |a: u32, b: u32| gaps.is_none_or(|gaps| gaps >> ((a * b + a + b) % 64) & 1 == 1);
        let (hierarchy, size) = (Hierarchy::new(&places, joined), places.len() as u32);
        let hierarchy = if shares { hierarchy.sharing_memory(64) } else { hierarchy };
        for collective in Collective::ALL {
            for &algorithm in collective.algorithms().iter().filter(|one| one.follows_the_hierarchy()) {
                let all = schedules(collective, algorithm, &hierarchy, root % size);
                let outcome = check(&all, &Contract::of(collective, size, root % size));
                prop_assert_eq!(outcome, Ok(()), "{:?} by {:?}", collective, algorithm);
            }
        }
    }

    /// With one island, the uplinks are the hosts'.
    #[test]
    fn an_uplink_carries_the_least_that_it_can(places in places(), root: u32) {
        let (hierarchy, size) = (Hierarchy::new(&places, |_, _| true), places.len() as u32);
        let unit = |rank: usize| if hierarchy.widths()[2] > 1 { places[rank].0 } else { places[rank].1 };
        let units = std::collections::BTreeSet::from_iter((0..places.len()).map(unit));
        let of = |collective| schedules(collective, Algorithm::Nested, &hierarchy, root % size);
        let (k, all_reduce) = (units.len() as u32, of(Collective::AllReduce));
        let by_radix = schedules(Collective::AllReduce, Algorithm::Radix, &hierarchy, 0);
        let (all_gather, reduce_scatter) = (of(Collective::AllGather), of(Collective::ReduceScatter));
        let (broadcast, reduce) = (of(Collective::Broadcast), of(Collective::Reduce));
        for one in units {
            let inside = |rank| unit(rank) == one;
            let others = (0..places.len()).filter(|&rank| !inside(rank)).count() as u32;
            prop_assert_eq!(crossing(&all_reduce, inside).map(|count| count * k), [2 * (k - 1) * all_reduce[0].blocks(); 2]);
            prop_assert_eq!(crossing(&by_radix, inside), crossing(&all_reduce, inside));
            prop_assert_eq!((crossing(&all_gather, inside)[1], crossing(&reduce_scatter, inside)[0]), (others, others));
            prop_assert!([&broadcast, &reduce].iter().flat_map(|all| crossing(all, inside)).all(|count| count <= 1));
        }
    }
}

#[test]
fn even_hosts_in_islands_carry_the_least_too_and_a_rank_has_few_peers() {
    for (islands, hosts, ranks) in [(2, 3, 2), (3, 10, 4), (16, 8, 8)] {
        let (all_hosts, size) = (islands * hosts, islands * hosts * ranks);
        let places = Vec::from_iter((0..size).map(|rank| (rank % islands, rank % all_hosts)));
        let all = schedules(
            Collective::AllReduce,
            Algorithm::Nested,
            &Hierarchy::new(&places, |_, _| true),
            0,
        );
        assert_eq!(check(&all, &Contract::of(Collective::AllReduce, size, 0)), Ok(()));
        assert_eq!(crossing(&all, |rank| places[rank].1 == 1), [2 * (all_hosts - 1) * ranks; 2]);
        let peers =
            std::collections::BTreeSet::from_iter(steps(&all[5]).map(|(_, step)| step.peer));
        assert!(peers.len() <= 12, "{peers:?}");
    }
}

#[test]
fn islands_that_a_gateway_joins_need_no_relay() {
    let places = [(0, 0), (2, 1), (1, 2), (0, 3), (2, 4)];
    let hierarchy = Hierarchy::new(&places, |a, b| a == 1 || b == 1);
    for collective in Collective::ALL {
        let is_chosen =
            |one: &&Algorithm| (collective, **one) != (Collective::Reduce, Algorithm::Radix);
        for &algorithm in collective
            .algorithms()
            .iter()
            .filter(|one| one.follows_the_hierarchy())
            .filter(is_chosen)
        {
            for root in 0..5 {
                for (schedule, (island, _)) in
                    schedules(collective, algorithm, &hierarchy, root).iter().zip(places)
                {
                    let near = |peer: u32| places[peer as usize].0.abs_diff(island) < 2;
                    assert!(
                        steps(schedule).all(|(_, step)| near(step.peer)),
                        "{collective:?} by {algorithm:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_gateway_and_its_hosts_send_equally_much() {
    for hosts in 2..=8 {
        let places = Vec::from_iter((0..=2 * hosts).map(|rank| (rank.min(1) + rank % 2, rank)));
        let hierarchy = Hierarchy::new(&places, |a, b| a * b == 0);
        let all = schedules(Collective::AllReduce, Algorithm::Nested, &hierarchy, 0);
        assert_eq!(check(&all, &Contract::of(Collective::AllReduce, hierarchy.size(), 0)), Ok(()));
        let least = 2 * hosts * all[0].blocks() / (hosts + 1);
        assert_eq!(crossing(&all, |rank| rank == 0), [2 * least; 2]);
        assert!((1..all.len()).all(|one| crossing(&all, |rank| rank == one) == [least; 2]));
    }
}

/// Checks every nested collective, and that it crosses only cables. Returns the schedules of an allreduce.
fn follow_cables(hosts: &[u32], is_cabled: impl Fn(u32, u32) -> bool) -> Vec<Schedule> {
    let hierarchy = Hierarchy::along_cables(hosts, &is_cabled);
    let nested =
        Collective::ALL.into_iter().filter(|one| one.algorithms().contains(&Algorithm::Nested));
    let by_radix =
        [Collective::AllReduce, Collective::ReduceScatter].map(|one| (one, Algorithm::Radix));
    for (collective, algorithm) in nested.map(|one| (one, Algorithm::Nested)).chain(by_radix) {
        let all = schedules(collective, algorithm, &hierarchy, 1);
        assert_eq!(check(&all, &Contract::of(collective, hierarchy.size(), 1)), Ok(()));
        for (schedule, &host) in all.iter().zip(hosts) {
            let mut peers = steps(schedule).map(|(_, step)| hosts[step.peer as usize]);
            assert!(peers.all(|peer| peer == host || is_cabled(host, peer)), "{collective:?}");
        }
    }
    schedules(Collective::AllReduce, Algorithm::Nested, &hierarchy, 0)
}

#[test]
fn a_ring_of_cables_carries_half_each_way_whatever_the_order_of_the_ranks() {
    for (count, stride, each) in [(3, 1, 1), (4, 3, 1), (5, 2, 2), (12, 5, 1)] {
        let hosts = Vec::from_iter((0..count * each).map(|rank| rank % count));
        let all =
            follow_cables(&hosts, |a, b| (a + stride) % count == b || (b + stride) % count == a);
        let sends = all.iter().step_by(count as usize).flat_map(steps).map(|(_, step)| step);
        let onwards =
            sends.filter(|step| step.action == Action::Send && hosts[step.peer as usize] == stride);
        let sent: usize = onwards.map(|step| blocks(step).count()).sum();
        assert_eq!(sent as u32 * count, (count - 1) * all[0].blocks());
    }
}

#[test]
fn a_torus_a_cube_a_line_and_a_star_of_cables_are_followed() {
    let hosts = |count| Vec::from_iter((0..count).rev());
    let is_next = |a: u32, b: u32| [1, 4].contains(&a.abs_diff(b));
    follow_cables(&hosts(25), |a, b| {
        (a / 5 == b / 5 && is_next(a % 5, b % 5)) || (a % 5 == b % 5 && is_next(a / 5, b / 5))
    });
    follow_cables(&hosts(32), |a, b| (a ^ b).is_power_of_two());
    follow_cables(&hosts(6), |a, b| a.abs_diff(b) == 1);
    follow_cables(&hosts(5), |a, b| a == 2 || b == 2);
}

#[test]
fn racks_behind_a_gateway_cross_it_once_for_each_side() {
    // Rank 0 is the gateway, and the others are racks on its odd and its even side.
    let hierarchy =
        Hierarchy::new(&[0, 1, 2, 3, 4, 5, 6].map(|n| (n, n)), |a, b| a * b == 0 || a % 2 == b % 2);
    let all = schedules(Collective::AllReduce, Algorithm::Nested, &hierarchy, 0);
    assert_eq!(crossing(&all, |rank| rank == 0), [2 * all[0].blocks(); 2]);
}

#[test]
fn by_radix_64_ranks_reduce_in_two_rounds_and_send_the_least() {
    for (each, rounds) in [(64, 1), (8, 2), (4, 2), (2, 2), (1, 2)] {
        let places = Vec::from_iter((0..64).map(|rank| (0, rank / each)));
        let hierarchy = Hierarchy::new(&places, |_, _| true).sharing_memory(64);
        let all = schedules(Collective::AllReduce, Algorithm::Radix, &hierarchy, 0);
        assert_eq!(check(&all, &Contract::of(Collective::AllReduce, 64, 0)), Ok(()));
        assert!(all.iter().all(|schedule| schedule.rounds() == 2 * rounds), "{each} a host");
        assert_eq!(crossing(&all, |rank| rank == 9), [2 * 63; 2]);
    }
}
