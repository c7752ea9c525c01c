//! Every schedule against the checker, and against what it should cost.

use std::collections::BTreeSet;

use super::check::{Contract, blocks, check, steps};
use super::*;

const LARGE_SIZES: [u32; 4] = [127, 255, 1000, 4096];

#[derive(Clone, Copy, Debug)]
struct Case {
    collective: Collective,
    algorithm: Algorithm,
    size: u32,
    root: u32,
}

impl Case {
    fn all_reduce(algorithm: Algorithm, size: u32) -> Self {
        Self { collective: Collective::AllReduce, algorithm, size, root: 0 }
    }

    fn broadcast(algorithm: Algorithm, size: u32, root: u32) -> Self {
        Self { collective: Collective::Broadcast, algorithm, size, root }
    }

    /// Every collective and algorithm, with each of `roots` where there is a root.
    fn all(size: u32, roots: &[u32]) -> impl Iterator<Item = Self> {
        Collective::ALL.into_iter().flat_map(move |collective| {
            let roots = if collective.has_root() { roots } else { &[0] };
            // The algorithms that follow the hierarchy have tests of their own.
            let flat = collective.algorithms().iter().filter(|one| !one.follows_the_hierarchy());
            flat.flat_map(move |&algorithm| {
                roots.iter().map(move |&root| Self { collective, algorithm, size, root })
            })
        })
    }

    fn schedules(self) -> impl Iterator<Item = Schedule> {
        let Self { collective, algorithm, size, root } = self;
        let hierarchy = Hierarchy::flat(size);
        (0..size).map(move |rank| build(collective, algorithm, rank, &hierarchy, root).unwrap())
    }

    /// These have tens of millions of steps, or move as many blocks.
    fn is_heavy(self) -> bool {
        let chain = matches!(self.collective, Collective::Broadcast | Collective::Reduce);
        let quadratic = self.collective == Collective::AllToAll
            || (self.algorithm == Algorithm::Ring && !chain);
        self.size == 4096 && quadratic
    }

    fn prove(self) {
        let schedules: Vec<_> = self.schedules().collect();
        if let Err(violation) =
            check(&schedules, &Contract::of(self.collective, self.size, self.root))
        {
            panic!("{self:?}: {violation}");
        }
        for (rank, schedule) in (0..).zip(&schedules) {
            let peers = peers(schedule).len() as u32;
            assert!(peers <= self.peer_limit(), "{self:?}: rank {rank} has {peers} peers");
            if self.collective == Collective::Broadcast {
                // It ends with every block, so this many leaves no room for a repeat.
                let needed = if rank == self.root { 0 } else { schedule.blocks() };
                assert_eq!(volume(schedule, Action::Receive), needed, "{self:?}: rank {rank}");
            }
        }
    }

    fn peer_limit(self) -> u32 {
        match self.algorithm {
            Algorithm::Ring => 2,
            Algorithm::Tree => 4,
            Algorithm::Direct | Algorithm::Nested | Algorithm::Leaders | Algorithm::Radix => {
                self.size - 1
            }
            Algorithm::Doubling | Algorithm::Circulant => 2 * ceil_log2(self.size),
            Algorithm::Star => 7 * ceil_log2(self.size).div_ceil(3),
        }
    }
}

fn ceil_log2(size: u32) -> u32 {
    size.next_power_of_two().ilog2()
}

fn peers(schedule: &Schedule) -> BTreeSet<u32> {
    steps(schedule).map(|(_, step)| step.peer).collect()
}

fn sends(schedule: &Schedule) -> impl Iterator<Item = Step<'_>> {
    steps(schedule).map(|(_, step)| step).filter(|step| step.action == Action::Send)
}

/// How many blocks the steps with this action move.
fn volume(schedule: &Schedule, action: Action) -> u32 {
    let steps = steps(schedule).filter(|(_, step)| step.action == action);
    steps.flat_map(|(_, step)| step.runs).map(|run| run.blocks.len() as u32).sum()
}

fn sizes() -> impl Iterator<Item = u32> {
    (1..=64).chain([127, 255])
}

#[test]
fn every_schedule_is_right_up_to_64_ranks() {
    for size in 1..=64 {
        let roots = if size <= 16 { (0..size).collect() } else { vec![0, 1, size / 2, size - 1] };
        Case::all(size, &roots).for_each(Case::prove);
    }
}

#[test]
fn every_schedule_is_right_for_large_groups() {
    for size in LARGE_SIZES {
        Case::all(size, &[0, size * 2 / 3]).filter(|case| !case.is_heavy()).for_each(Case::prove);
    }
}

#[test]
#[ignore = "needs 3 GiB, a release build and minutes: see docs/architecture.md"]
fn the_heaviest_schedules_are_right() {
    for size in LARGE_SIZES {
        Case::all(size, &[0]).filter(|case| case.is_heavy()).for_each(Case::prove);
    }
}

#[test]
fn a_group_of_one_has_no_steps() {
    for case in Case::all(1, &[0]) {
        assert!(case.schedules().all(|schedule| schedule.rounds() == 0), "{case:?}");
    }
}

#[test]
fn ring_and_circulant_send_the_least_volume_in_one_message_a_round() {
    for size in sizes() {
        for (algorithm, rounds) in
            [(Algorithm::Ring, size - 1), (Algorithm::Circulant, ceil_log2(size))]
        {
            let case = Case::all_reduce(algorithm, size);
            for schedule in case.schedules() {
                assert_eq!(schedule.blocks(), size, "{case:?}");
                assert_eq!(volume(&schedule, Action::Send), 2 * (size - 1), "{case:?}");
                assert_eq!(volume(&schedule, Action::Receive), size - 1, "{case:?}");
                assert_eq!(schedule.rounds(), 2 * rounds as usize, "{case:?}");
                assert_eq!(sends(&schedule).count(), schedule.rounds(), "{case:?}");
            }
        }
    }
}

#[test]
fn doubling_takes_the_fewest_rounds() {
    for size in sizes() {
        let schedules = Case::all_reduce(Algorithm::Doubling, size).schedules();
        let rounds = schedules.map(|schedule| schedule.rounds()).max();
        assert_eq!(rounds, Some(ceil_log2(size) as usize), "{size} ranks");
    }
}

#[test]
fn star_sends_the_fewest_messages() {
    for size in sizes() {
        let schedules = Case::all_reduce(Algorithm::Star, size).schedules();
        let messages: usize = schedules.map(|schedule| sends(&schedule).count()).sum();
        assert_eq!(messages, 2 * (size as usize - 1));
    }
}

#[test]
fn no_rank_is_inner_in_both_trees() {
    for size in sizes().skip(1) {
        for schedule in Case::all_reduce(Algorithm::Tree, size).schedules() {
            let reductions =
                steps(&schedule).filter(|(_, step)| matches!(step.action, Action::Reduce(_)));
            let trees: BTreeSet<_> = reductions.flat_map(|(_, step)| blocks(step)).collect();
            assert!(trees.len() <= 1, "{size} ranks");
            assert!(volume(&schedule, Action::Send) <= 4, "{size} ranks");
        }
        for schedule in Case::broadcast(Algorithm::Tree, size, size / 2).schedules() {
            assert!(volume(&schedule, Action::Send) <= 2, "{size} ranks");
        }
    }
}

#[test]
fn the_two_trees_run_side_by_side() {
    for schedule in Case::all_reduce(Algorithm::Tree, 64).schedules() {
        // A leaf's edge is at the lowest level, so it never waits for the rank's other tree.
        assert!(schedule.round(0).any(|step| step.action == Action::Send));
    }
}

#[test]
fn a_binomial_broadcast_serves_the_farthest_subtree_first() {
    let root =
        build(Collective::Broadcast, Algorithm::Doubling, 3, &Hierarchy::flat(11), 3).unwrap();
    assert_eq!(sends(&root).map(|step| step.peer).collect::<Vec<_>>(), [0, 7, 5, 4]);
}

#[test]
fn broadcasts_from_all_roots_together_need_few_peers() {
    for size in sizes().chain([1000]) {
        for &algorithm in
            Collective::Broadcast.algorithms().iter().filter(|one| !one.follows_the_hierarchy())
        {
            let from = |root| {
                build(Collective::Broadcast, algorithm, size / 3, &Hierarchy::flat(size), root)
                    .unwrap()
            };
            let peers: BTreeSet<_> = (0..size).flat_map(|root| peers(&from(root))).collect();
            let distances = match algorithm {
                Algorithm::Ring => 1,
                Algorithm::Tree => ceil_log2(size) + 1,
                Algorithm::Doubling | Algorithm::Circulant => ceil_log2(size),
                Algorithm::Direct => size,
                _ => 7 * ceil_log2(size).div_ceil(3),
            };
            assert!(peers.len() as u32 <= 2 * distances, "{algorithm:?} of {size}: {peers:?}");
        }
    }
}

#[test]
fn rank_arithmetic_does_not_overflow() {
    let size = u32::MAX;
    for case in Case::all(size, &[0, size - 1]) {
        let circles = matches!(case.algorithm, Algorithm::Ring | Algorithm::Circulant);
        let is_linear =
            case.collective.has_blocks() || (circles && case.collective != Collective::Broadcast);
        for rank in [0, size / 2, size - 1].into_iter().filter(|_| !is_linear) {
            let schedule = catalog::build_flat(
                case.collective,
                case.algorithm,
                circle::Circle::new(rank, size),
                case.root,
            );
            assert!(peers(&schedule).iter().all(|&peer| peer < size && peer != rank), "{case:?}");
        }
    }
}

#[test]
fn only_listed_algorithms_are_built() {
    for collective in Collective::ALL {
        for algorithm in Algorithm::ALL {
            let listed = collective.algorithms().contains(&algorithm);
            assert_eq!(build(collective, algorithm, 0, &Hierarchy::flat(4), 0).is_some(), listed);
        }
    }
    assert_eq!(
        Collective::Barrier.algorithms(),
        [Algorithm::Doubling, Algorithm::Star, Algorithm::Leaders]
    );
}

#[test]
fn codes_and_names_are_fixed() {
    let names = |name: fn(u8) -> Option<&'static str>| {
        (0..=255).map_while(|code| name(code + 1)).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        names(|code| Collective::from_code(code).map(Collective::name)),
        "all_reduce broadcast barrier reduce all_gather reduce_scatter gather scatter all_to_all"
    );
    assert_eq!(
        Algorithm::ALL.map(Algorithm::name).join(" "),
        "ring tree doubling circulant star direct nested leaders radix"
    );
    assert_eq!(Collective::from_code(0), None);
}
