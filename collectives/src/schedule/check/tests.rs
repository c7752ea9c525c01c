//! The checker against small schedules, each broken in one way.

use super::*;
use crate::schedule::{Algorithm, Order, Run, build};

/// Action, peer, blocks and weight.
type Line = (Action, u32, Range<u32>, u32);

fn send(peer: u32, blocks: Range<u32>) -> Line {
    (Action::Send, peer, blocks, 0)
}

fn receive(peer: u32, blocks: Range<u32>) -> Line {
    (Action::Receive, peer, blocks, 0)
}

fn append(peer: u32, blocks: Range<u32>, weight: u32) -> Line {
    (Action::Reduce(Order::MineFirst), peer, blocks, weight)
}

fn prepend(peer: u32, blocks: Range<u32>, weight: u32) -> Line {
    (Action::Reduce(Order::TheirsFirst), peer, blocks, weight)
}

fn schedule(blocks: u32, rounds: &[&[Line]]) -> Schedule {
    let mut schedule = Schedule::new(blocks);
    for round in rounds {
        for (action, peer, blocks, weight) in round.iter().cloned() {
            schedule.push(action, peer, [Run { blocks, weight }]);
        }
        schedule.end_round();
    }
    schedule
}

fn all_reduce(schedules: &[Schedule]) -> Result<(), Violation> {
    check(schedules, &Contract::of(Collective::AllReduce, schedules.len() as u32, 0))
}

fn broadcast(schedules: &[Schedule]) -> Result<(), Violation> {
    check(schedules, &Contract::of(Collective::Broadcast, schedules.len() as u32, 0))
}

fn at(rank: u32, round: usize, block: u32, fault: Fault) -> Result<(), Violation> {
    Err(Violation { rank, round, block, fault })
}

/// Rank 0 of a right allreduce of two blocks between two ranks, beside a rank 1 to be judged.
fn exchange_with(rounds: &[&[Line]]) -> Result<(), Violation> {
    all_reduce(&[schedule(2, &[&[send(1, 0..2), append(1, 0..2, 1)]]), schedule(2, rounds)])
}

#[test]
fn sends_carry_what_was_held_before_the_round() {
    assert_eq!(exchange_with(&[&[send(0, 0..2), prepend(0, 0..2, 1)]]), Ok(()));
    assert_eq!(exchange_with(&[&[prepend(0, 0..2, 1), send(0, 0..2)]]), Ok(()));
}

#[test]
fn the_ends_of_a_message_may_cut_it_differently() {
    let mut cut = Schedule::new(2);
    cut.push(Action::Receive, 0, [Run::single(0), Run::single(1)]);
    cut.end_round();
    assert_eq!(broadcast(&[schedule(2, &[&[send(1, 0..2)]]), cut]), Ok(()));
}

#[test]
fn receives_take_effect_as_listed_and_not_as_they_arrive() {
    let result = all_reduce(&[
        schedule(1, &[&[append(2, 0..1, 1), append(1, 0..1, 1), send(2, 0..1)]]),
        schedule(1, &[&[send(0, 0..1), send(2, 0..1)], &[receive(2, 0..1)]]),
        schedule(1, &[&[send(0, 0..1), prepend(0, 0..1, 1), append(1, 0..1, 1)], &[send(1, 0..1)]]),
    ]);
    assert_eq!(result, Ok(()));
}

#[test]
fn rejects_a_deadlock_that_buffering_would_hide() {
    let result = all_reduce(&[
        schedule(1, &[&[send(1, 0..1)], &[append(1, 0..1, 1)]]),
        schedule(1, &[&[send(0, 0..1)], &[prepend(0, 0..1, 1)]]),
    ]);
    assert_eq!(result, at(0, 0, 0, Fault::Deadlock { peer: 1 }));
}

#[test]
fn rejects_a_lost_contribution() {
    let result = exchange_with(&[&[send(0, 0..2), receive(0, 0..2)]]);
    assert_eq!(result, at(1, 0, 0, Fault::LostContribution { of: 1 }));
}

#[test]
fn rejects_a_doubled_contribution() {
    let result = all_reduce(&[
        schedule(1, &[&[append(1, 0..1, 1)], &[send(1, 0..1)]]),
        schedule(1, &[&[send(0, 0..1)], &[prepend(0, 0..1, 2)]]),
    ]);
    assert_eq!(result, at(1, 1, 0, Fault::DoubledContribution { of: 1 }));
}

#[test]
fn rejects_a_doubled_contribution_that_makes_up_the_weight_of_a_lost_one() {
    let twice = [append(1, 0..1, 1), append(1, 0..1, 1)];
    let result = all_reduce(&[
        schedule(1, &[&twice, &[send(1, 0..1), send(2, 0..1)]]),
        schedule(1, &[&[send(0, 0..1), send(0, 0..1)], &[receive(0, 0..1)]]),
        schedule(1, &[&[receive(0, 0..1)]]),
    ]);
    assert_eq!(result, at(0, 0, 0, Fault::DoubledContribution { of: 1 }));
}

#[test]
fn rejects_a_stray_contribution() {
    let schedules = [schedule(1, &[&[send(1, 0..1)]]), schedule(1, &[&[append(0, 0..1, 1)]])];
    let result = check(&schedules, &Contract::new(|_, _| true, |_, _| Some(0..1)));
    assert_eq!(result, at(1, 0, 0, Fault::StrayContribution { of: 1 }));
}

#[test]
fn rejects_a_different_operand_order() {
    let result = exchange_with(&[&[send(0, 0..2), append(0, 0..2, 1)]]);
    assert_eq!(result, at(1, 0, 0, Fault::DifferentExpression { from: 0 }));
}

#[test]
fn rejects_a_different_grouping_of_the_same_order() {
    // Rank 0 computes (0 ∘ 1) ∘ 2, and rank 2 computes 0 ∘ (1 ∘ 2).
    let result = all_reduce(&[
        schedule(1, &[&[send(2, 0..1), append(1, 0..1, 1), append(2, 0..1, 1)], &[send(1, 0..1)]]),
        schedule(1, &[&[send(0, 0..1), send(2, 0..1)], &[receive(0, 0..1)]]),
        schedule(1, &[&[send(0, 0..1), prepend(1, 0..1, 1), prepend(0, 0..1, 1)]]),
    ]);
    assert_eq!(result, at(2, 0, 0, Fault::DifferentExpression { from: 0 }));
}

#[test]
fn rejects_a_wrong_weight() {
    let result = exchange_with(&[&[send(0, 0..2), prepend(0, 0..2, 2)]]);
    assert_eq!(result, at(1, 0, 0, Fault::WrongWeight { stated: 2, actual: 1 }));
}

#[test]
fn rejects_mismatched_blocks() {
    let mismatch = |sent, expected| Fault::MismatchedBlocks { peer: 0, sent, expected };
    let receiving = |blocks| exchange_with(&[&[send(0, 0..2), prepend(0, blocks, 1)]]);
    assert_eq!(receiving(1..2), at(1, 0, 1, mismatch(Some(0), Some(1))));
    assert_eq!(receiving(0..1), at(1, 0, 1, mismatch(Some(1), None)));
}

#[test]
fn messages_between_two_ranks_meet_in_order() {
    let result = broadcast(&[
        schedule(2, &[&[send(1, 0..1), send(1, 1..2)]]),
        schedule(2, &[&[receive(0, 1..2), receive(0, 0..1)]]),
    ]);
    let fault = Fault::MismatchedBlocks { peer: 0, sent: Some(0), expected: Some(1) };
    assert_eq!(result, at(1, 0, 1, fault));
}

#[test]
fn rejects_unmatched_steps() {
    assert_eq!(exchange_with(&[&[send(0, 0..2)]]), at(0, 0, 0, Fault::Unmatched { peer: 1 }));
    let result = exchange_with(&[&[send(0, 0..2), prepend(0, 0..2, 1)], &[receive(0, 1..2)]]);
    assert_eq!(result, at(1, 1, 1, Fault::Unmatched { peer: 0 }));
}

#[test]
fn rejects_malformed_steps() {
    assert_eq!(exchange_with(&[&[send(0, 1..3)]]), at(1, 0, 2, Fault::BlockOutOfRange));
    assert_eq!(exchange_with(&[&[send(2, 1..2)]]), at(1, 0, 1, Fault::PeerOutOfRange { peer: 2 }));
    assert_eq!(exchange_with(&[&[send(1, 1..2)]]), at(1, 0, 1, Fault::TalksToItself));
    assert_eq!(exchange_with(&[&[send(0, 1..1)]]), at(1, 0, 0, Fault::EmptyMessage { peer: 0 }));
    let result = all_reduce(&[schedule(2, &[]), schedule(1, &[])]);
    assert_eq!(result, at(1, 0, 1, Fault::BlockCount { blocks: 1 }));
}

#[test]
fn rejects_the_use_of_a_block_that_has_not_arrived() {
    let root = || schedule(1, &[&[send(1, 0..1)]]);
    let forwards_too_soon = schedule(1, &[&[receive(0, 0..1), send(2, 0..1)]]);
    let result = broadcast(&[root(), forwards_too_soon, schedule(1, &[&[receive(1, 0..1)]])]);
    assert_eq!(result, at(1, 0, 0, Fault::NotHeld));

    let reduces = schedule(1, &[&[append(0, 0..1, 1)]]);
    assert_eq!(broadcast(&[root(), reduces]), at(1, 0, 0, Fault::NotHeld));

    let left_out = [root(), schedule(1, &[&[receive(0, 0..1)]]), schedule(1, &[])];
    assert_eq!(broadcast(&left_out), at(2, 0, 0, Fault::NotHeld));
}

#[test]
fn a_contract_may_have_a_block_for_each_pair() {
    // An all-to-all, whose block 2a + b goes from rank a to rank b.
    let contract = Contract::new(
        |rank, block| block / 2 == rank,
        |rank, block| (block % 2 == rank).then(|| block / 2..block / 2 + 1),
    );
    let schedules = [
        schedule(4, &[&[send(1, 1..2), receive(1, 2..3)]]),
        schedule(4, &[&[send(0, 2..3), receive(0, 1..2)]]),
    ];
    assert_eq!(check(&schedules, &contract), Ok(()));
}

#[test]
fn a_violation_names_its_rank_round_and_block() {
    let ring = |rank| {
        build(Collective::AllReduce, Algorithm::Ring, rank, &crate::schedule::Hierarchy::flat(5), 0)
            .unwrap()
    };
    let mut schedules: Vec<_> = (0..5).map(ring).collect();
    let third_reduction = schedules[3].runs.iter_mut().find(|run| run.weight == 3).unwrap();
    third_reduction.weight = 2;
    assert_eq!(
        all_reduce(&schedules).unwrap_err().to_string(),
        "rank 3, round 2, block 4: WrongWeight { stated: 2, actual: 3 }"
    );
}
