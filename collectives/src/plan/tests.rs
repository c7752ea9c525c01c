//! Every plan against the checker, and the checker against plans that are damaged in one way each.

use super::check::{Defect, check};
use super::*;
use crate::layout::Side;
use crate::schedule::check::Fault;
use crate::schedule::{Algorithm, Hierarchy, build};

/// All ranks' plans for `call`, and their numbers in the world, which differ from those in the group.
/// Bit `rank % 2` of `in_place` says whether a rank works in place.
fn compile(
    call: Role,
    algorithm: Algorithm,
    hierarchy: &Hierarchy,
    in_place: u32,
) -> (Vec<(Role, Plan)>, Vec<u32>) {
    let members = Vec::from_iter((0..hierarchy.size()).rev().map(|rank| 3 * rank + 1));
    let compile = |rank| {
        let role = Role { rank, in_place: in_place >> (rank % 2) & 1 == 1, ..call };
        let schedule = build(call.collective, algorithm, rank, hierarchy, call.root).unwrap();
        (role, Plan::new(&schedule, &members, role))
    };
    ((0..hierarchy.size()).map(compile).collect(), members)
}

/// One host; uneven hosts in islands that all reach each other; and the same with islands in a chain. Then the
/// three with shared memory.
fn hierarchies(size: u32) -> Vec<Hierarchy> {
    let places = Vec::from_iter((0..size).map(|rank| (rank % 7 % 4, rank % 7)));
    let chain = Hierarchy::new(&places, |a, b| a.abs_diff(b) == 1);
    let all = [Hierarchy::flat(size), Hierarchy::new(&places, |_, _| true), chain];
    all.clone().into_iter().chain(all.map(|one| one.sharing_memory(64))).collect()
}

#[test]
fn every_plan_is_right() {
    use Collective::{AllReduce, Reduce, ReduceScatter};

    for (size, collective) in
        (1..=17).chain([24, 33, 64]).flat_map(|size| Collective::ALL.map(|one| (size, one)))
    {
        let is_root = |root: &u32| size <= 9 || [0, size / 2, size - 1].contains(root);
        let roots = (0..if collective.has_root() { size } else { 1 }).filter(is_root);
        let reduces = matches!(collective, AllReduce | Reduce | ReduceScatter);
        let calls = roots.flat_map(|root| {
            [false, true].map(|widened| Role {
                collective,
                rank: 0,
                root,
                in_place: false,
                widened,
            })
        });
        let hierarchies = hierarchies(size);
        for call in calls.filter(|call| reduces || !call.widened) {
            for &algorithm in collective.algorithms() {
                let count = if algorithm.follows_the_hierarchy() { hierarchies.len() } else { 1 };
                for (hierarchy, in_place) in
                    hierarchies[..count].iter().flat_map(|one| [0, 1, 3].map(|bits| (one, bits)))
                {
                    let (ranks, members) = compile(call, algorithm, hierarchy, in_place);
                    if let Err((rank, defect)) = check(&ranks, &members) {
                        let role = ranks[rank as usize].0;
                        panic!("{defect:?} in {role:?} by {algorithm:?} on {hierarchy:?}");
                    }
                }
            }
        }
    }
}

/// What the checker finds in an out-of-place allreduce on a ring of three, once rank 0's plan is damaged.
/// Its steps are: send, reduce, send, reduce, send, receive, send, receive; within two copies if `widened`.
fn find(widened: bool, damage: impl FnOnce(&mut Plan)) -> Defect {
    let call =
        Role { collective: Collective::AllReduce, rank: 0, root: 0, in_place: false, widened };
    let (mut ranks, members) = compile(call, Algorithm::Ring, &Hierarchy::flat(3), 0);
    damage(&mut ranks[0].1);
    check(&ranks, &members).unwrap_err().1
}

#[test]
fn wrong_dependencies_are_found() {
    assert_eq!(find(false, |plan| plan.steps[2].waits = 0), Defect::WrongWaits);
    let drop_wait = |leader: usize, follower: u32| {
        move |plan: &mut Plan| {
            plan.followers[leader].retain(|&step| step != follower);
            plan.steps[follower as usize].waits -= 1;
        }
    };
    assert_eq!(find(false, drop_wait(1, 2)), Defect::Race, "a send before its block is reduced");
    assert_eq!(find(false, drop_wait(2, 7)), Defect::Race, "a receive over a block being sent");
    // Rank 0's last send becomes its first message, so every rank waits for the one before it.
    let swap = |plan: &mut Plan| (plan.steps[0].ordinal, plan.steps[6].ordinal) = (3, 0);
    assert_eq!(find(false, swap), Defect::Deadlock);
}

#[test]
fn wrong_cells_are_found() {
    assert_eq!(find(false, |plan| plan.held[0] = 0..2), Defect::OutsideBuffer);
    assert_eq!(find(false, |plan| plan.parts[1].to.side = Side::Input), Defect::ForbiddenWrite);
    let stale = |plan: &mut Plan| {
        plan.parts[4] = StepPart { to: plan.parts[3].from.clone(), ..plan.parts[3].clone() }
    };
    assert!(matches!(find(false, stale), Defect::Data(Fault::LostContribution { .. })));
    assert_eq!(find(false, |plan| plan.parts[1].from.blocks = 0..1), Defect::WrongBlock);
    let unwritten = |plan: &mut Plan| plan.parts[1].from.side = Side::Scratch;
    assert_eq!(find(false, unwritten), Defect::Data(Fault::NotHeld));
    assert_eq!(find(true, |plan| plan.parts[2].from.side = Side::Input), Defect::Unsupported);
    assert_eq!(find(true, |plan| plan.steps[9].parts = 0..0), Defect::Data(Fault::NotHeld));
}

#[test]
fn wrong_messages_and_weights_are_found() {
    assert_eq!(find(false, |plan| plan.receives.clear()), Defect::Unmatched);
    assert_eq!(find(false, |plan| plan.steps[0].parts = 0..0), Defect::Unmatched);
    for (weights, stated, actual) in [((2, 2), 2, 1), ((1, 1), 1, 2)] {
        let found = find(false, |plan| plan.parts[3].weights = weights);
        assert_eq!(found, Defect::Data(Fault::WrongWeight { stated, actual }));
    }
}

#[test]
fn wrong_summaries_are_found() {
    let wrong = Defect::WrongSummary;
    assert_eq!(find(false, |plan| plan.uses[0].read = false), wrong("uses"));
    assert_eq!(find(false, |plan| plan.uses[1].written = false), wrong("uses"));
    assert_eq!(find(true, |plan| plan.needs_scratch = false), wrong("needs_scratch"));
    assert_eq!(find(true, |plan| plan.exposed_blocks -= 1), wrong("exposed_blocks"));
    assert_eq!(find(false, |plan| plan.peers.truncate(1)), wrong("peers"));
}
