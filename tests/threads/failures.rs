//! Calls that are wrong, that differ between ranks, or that wait for a rank that never comes.

use std::time::Duration;

use ringway::{Error, ErrorKind, Group, Op, OutOfPlace, Result, bf16, f16};

use crate::common::threads::{config, each, local};
use crate::common::{ALGORITHMS, MIB, assert_mentions, assert_same, check_all_reduce, words};

#[track_caller]
fn assert_error(error: &Error, kind: ErrorKind, parts: &[&str]) {
    println!("{error}");
    assert_eq!(error.kind(), kind, "{error}");
    assert_mentions(error, parts);
}

/// A sender may return before it learns of a failure, and then learns at its next call.
fn this_or_next(group: &Group, outcome: Result<()>) -> Error {
    outcome.and_then(|()| group.barrier()).unwrap_err()
}

type Call = fn(&Group) -> Result<()>;

/// Calls that are wrong on their face, and what the error should mention.
const REFUSED: [(Call, &[&str]); 10] = [
    (|group| group.all_reduce(&mut [1.0f32], Op::Xor), &["f32", "xor"]),
    (|group| group.all_reduce(&mut [1.0f64], Op::And), &["f64", "and"]),
    (|group| group.all_reduce(&mut [f16::ONE], Op::Or), &["f16", "or"]),
    (|group| group.all_reduce(&mut [bf16::ONE], Op::Xor), &["bf16", "xor"]),
    (|group| group.all_reduce(&mut [true], Op::Sum), &["bool", "sum"]),
    (|group| group.all_reduce(&mut [true], Op::Prod), &["bool", "prod"]),
    (|group| group.all_reduce(&mut [true], Op::Avg), &["bool"]),
    (
        |group| group.all_reduce(&mut OutOfPlace([1u8; 13], [0; 14]), Op::Sum),
        &["has 13", "output 14"],
    ),
    (|group| group.broadcast(&mut [1u8], 4), &["root 4"]),
    (|group| group.broadcast(&mut [1u8], 1 << 32), &["root 4294967296"]),
];

#[test]
fn a_call_refused_on_all_ranks_leaves_the_group_usable() {
    for groups in [1, 4].map(local) {
        each(&groups, |group| {
            for (iteration, (call, parts)) in REFUSED.into_iter().enumerate() {
                let error = call(group).unwrap_err();
                assert_error(&error, ErrorKind::Argument, parts);
                assert_eq!(error.rank(), Some(group.rank()));
                check_all_reduce(group, 100, iteration).unwrap();
            }
        });
    }
}

#[test]
fn a_call_refused_on_one_rank_fails_the_others_with_its_name() {
    for (call, parts) in [REFUSED[0], REFUSED[7], REFUSED[8]] {
        for goes_on in [false, true] {
            each(&local(4), |group| {
                if group.rank() == 2 {
                    assert_error(&call(group).unwrap_err(), ErrorKind::Argument, parts);
                    // Its next call must not be taken for the one that the others are in.
                    assert!(!goes_on || group.all_reduce(&mut [1.0f32], Op::Sum).is_err());
                    return;
                }
                let error = group.all_reduce(&mut [1.0f32], Op::Sum).unwrap_err();
                assert_error(&error, ErrorKind::Mismatch, &["refused on rank 2"]);
                assert_mentions(&error, parts);
                assert_eq!(error.rank(), Some(2));
            });
        }
    }
}

/// One rank makes the `odd` call and the others the `usual` one, under every algorithm.
fn assert_mismatch(usual: Call, odd: Call, parts: &[&str]) {
    each(ALGORITHMS, |(algorithm, _)| {
        for (size, odd_rank) in [(2, 0), (5, 3)] {
            let groups = config().algorithm(algorithm).build_local(size).unwrap();
            each(&groups, |group| {
                let call = if group.rank() == odd_rank { odd } else { usual };
                let error = this_or_next(group, call(group));
                assert_error(&error, ErrorKind::Mismatch, parts);
                assert_mentions(&error, &[&format!("rank {odd_rank} ")]);
            });
        }
    });
}

fn sum(group: &Group, count: usize) -> Result<()> {
    group.all_reduce(&mut vec![0f32; count], Op::Sum)
}

#[test]
fn ranks_differ_in_count_0_against_1() {
    assert_mismatch(|group| sum(group, 1), |group| sum(group, 0), &["length"]);
    assert_mismatch(|group| sum(group, 0), |group| sum(group, 1), &["length"]);
}

#[test]
fn ranks_differ_in_count_8_bytes_against_64_mib() {
    assert_mismatch(|group| sum(group, 2), |group| sum(group, 16 * MIB), &["length", "16777216"]);
    assert_mismatch(|group| sum(group, 16 * MIB), |group| sum(group, 2), &["length", "16777216"]);
}

#[test]
fn ranks_differ_in_type() {
    let odd: Call = |group| group.all_reduce(&mut [0i32; 8], Op::Sum);
    assert_mismatch(|group| sum(group, 8), odd, &["type", "f32", "i32"]);
}

#[test]
fn ranks_differ_in_operation() {
    let odd: Call = |group| group.all_reduce(&mut [0f32; 8], Op::Max);
    assert_mismatch(|group| sum(group, 8), odd, &["operation", "sum", "max"]);
}

#[test]
fn ranks_differ_in_root_and_two_send() {
    let odd: Call = |group| group.broadcast(&mut [0u8], group.rank());
    assert_mismatch(|group| group.broadcast(&mut [0u8], 1), odd, &["root"]);
}

#[test]
fn ranks_differ_in_root_and_nobody_sends() {
    each(&local(2), |group| {
        let error = group.broadcast(&mut [0u8], 1 - group.rank()).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &["root", "rank 0", "rank 1"]);
    });
}

#[test]
fn ranks_differ_in_collective() {
    assert_mismatch(|group| sum(group, 8), Group::barrier, &["all_reduce", "barrier"]);
    let odd: Call = |group| group.broadcast(&mut [0f32; 8], 1);
    assert_mismatch(|group| sum(group, 8), odd, &["all_reduce", "broadcast"]);
}

#[test]
fn a_failed_group_stays_failed_with_the_first_cause() {
    let cause = |error: Error| error.to_string().split_once("failed: ").unwrap().1.to_owned();
    each(local(3), |group| {
        let first = sum(&group, 10 + group.rank()).unwrap_err();
        assert_error(&first, ErrorKind::Mismatch, &["length"]);
        let later =
            [sum(&group, 1), group.broadcast(&mut [0u8], 0), group.barrier(), group.close()];
        for error in later.map(Result::unwrap_err) {
            assert_eq!(error.kind(), first.kind());
            assert_eq!(cause(error), cause(first.clone()));
        }
    });
}

#[test]
fn a_failed_call_leaves_its_input_alone() {
    each(&local(3), |group| {
        let count = MIB + group.rank() / 2;
        let mut input = words(group.rank(), count, 0);
        group.all_reduce(&mut OutOfPlace(&mut input, vec![0; count]), Op::Sum).unwrap_err();
        assert_same(&input, &words(group.rank(), count, 0), "the input");
    });
}

#[test]
fn a_barrier_times_out_and_names_the_rank_that_never_came() {
    let groups = config().timeout(Duration::from_millis(300)).build_local(2).unwrap();
    each(&groups[..1], |group| {
        let error = group.barrier().unwrap_err();
        assert_error(&error, ErrorKind::Timeout, &["barrier", "rank 1", "RINGWAY_TIMEOUT"]);
        assert_eq!(error.rank(), Some(1));
    });
}

#[test]
fn a_timeout_fails_the_group_for_the_late_rank_too() {
    let groups = config().timeout(Duration::from_millis(300)).build_local(4).unwrap();
    for ranks in [&groups[..3], &groups[3..]] {
        each(ranks, |group| {
            let error = this_or_next(group, sum(group, MIB));
            assert_error(&error, ErrorKind::Timeout, &["RINGWAY_TIMEOUT"]);
        });
    }
}

#[test]
fn a_rank_that_drops_its_group_is_named_as_having_left() {
    for (size, leaver) in [(2, 0), (2, 1), (4, 0), (5, 3), (9, 8)] {
        for (calls_before, count) in [(0, 1), (3, 1), (3, MIB)] {
            println!("rank {leaver} of {size} leaves after {calls_before} calls of {count}");
            each(local(size), |group| {
                (0..calls_before).for_each(|_| sum(&group, count).unwrap());
                if group.rank() != leaver {
                    let error = sum(&group, count).unwrap_err();
                    assert_error(&error, ErrorKind::RankLeft, &[&format!("rank {leaver} ")]);
                    assert_eq!(error.rank(), Some(leaver));
                }
            });
        }
    }
}
