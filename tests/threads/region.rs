//! Collectives in the memory that a host's ranks share.

use ringway::{Element, ErrorKind, Group, Op, OutOfPlace, ScaledSum, bf16, f16};

use crate::common::threads::{config, each, local};
use crate::common::{ALGORITHMS, MIB, assert_mentions, assert_same, noise, only_tcp};

/// Around the sizes at which data leaves a header's line, a slot's own area and one buffer.
const COUNTS: [usize; 9] = [0, 1, 6, 7, 1024, 1025, 32 << 10, (32 << 10) + 1, 100_003];

/// Positive values whose sum depends on the order of adding.
fn floats(rank: usize, count: usize) -> Vec<f32> {
    (0..count).map(|index| (noise(rank, index, 0) % 99_991 + 1) as f32 / 977.0).collect()
}

fn sum_in_order(size: usize, count: usize) -> Vec<f32> {
    let add = |sum: Vec<f32>, next: Vec<f32>| sum.iter().zip(next).map(|(a, b)| a + b).collect();
    (0..size).map(|rank| floats(rank, count)).reduce(add).unwrap()
}

/// Over links, the order of a sum is the schedule's.
fn assert_sum(found: &[f32], expected: &[f32], what: &str) {
    if only_tcp() {
        assert_close(found, expected, what)
    } else {
        assert_same(found, expected, what)
    }
}

fn assert_close(found: &[f32], expected: &[f32], what: &str) {
    assert!(found.iter().zip(expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-5), "{what}");
}

#[test]
fn blocking_and_started_calls_meet_and_give_the_same_bits() {
    for size in [2, 3, 5] {
        each(&local(size), |group| {
            let (rank, root) = (group.rank(), size - 1);
            for (count, turn) in COUNTS.into_iter().flat_map(|count| [(count, 0), (count, 1)]) {
                macro_rules! call {
                    ($name:ident($buffers:expr $(, $argument:expr)*)) => {{
                        let mut buffers = $buffers;
                        if rank % 2 == turn {
                            group.$name(&mut buffers $(, $argument)*).map(|()| buffers).unwrap()
                        } else {
                            group.start().$name(buffers $(, $argument)*).wait().unwrap()
                        }
                    }};
                }
                let (what, sum) =
                    (&format!("{count} on {group:?}"), sum_in_order(size, size * count));
                assert_sum(&call!(all_reduce(floats(rank, count), Op::Sum)), &sum[..count], what);
                let reduced = call!(reduce(floats(rank, count), Op::Sum, root));
                // A large reduce takes the links.
                assert_close(
                    &reduced,
                    &if rank == root { sum[..count].to_vec() } else { floats(rank, count) },
                    what,
                );
                let shard = call!(reduce_scatter(
                    OutOfPlace(floats(rank, size * count), vec![0.0; count]),
                    Op::Sum
                ));
                assert_sum(&shard.1, &sum[rank * count..][..count], what);
                assert_same(
                    &call!(broadcast(floats(rank, count), root)),
                    &floats(root, count),
                    what,
                );
                let all =
                    call!(all_gather(OutOfPlace(floats(rank, count), vec![0.0; size * count])));
                assert_same(
                    &all.1,
                    &Vec::from_iter((0..size).flat_map(|rank| floats(rank, count))),
                    what,
                );
            }
        });
    }
}

/// The later calls find no slot, and take the links.
#[test]
fn more_groups_than_slots_may_start_in_opposite_orders_and_get_the_same_bits() {
    each(&local(3), |world| {
        for (groups, count) in [(100, 5), (12, MIB / 4)] {
            let mut groups =
                Vec::from_iter((0..groups).map(|_| world.subgroup(&[0, 1, 2]).unwrap()));
            if world.rank() == 1 {
                groups.reverse();
            }
            let (values, sum) = (floats(world.rank(), count), sum_in_order(3, count));
            let start = |group: &Group| group.start().all_reduce(values.clone(), Op::Sum);
            for pending in Vec::from_iter(groups.iter().map(start)) {
                assert_sum(&pending.wait().unwrap(), &sum, &format!("{count} on {world:?}"));
            }
        }
    });
}

#[test]
fn groups_that_wait_for_a_late_rank_stall_no_other() {
    each(&local(3), |world| {
        let groups = Vec::from_iter((0..40).map(|_| world.subgroup(&[0, 1, 2]).unwrap()));
        let start = |group: &Group| group.start().all_reduce(vec![1u32; MIB / 8], Op::Sum);
        let early = (world.rank() < 2).then(|| Vec::from_iter(groups.iter().map(start)));
        for count in [1, 5000, MIB] {
            let mut values = vec![2u32; count];
            world.all_reduce(&mut values, Op::Sum).unwrap();
            assert_eq!(values, vec![6; count]);
        }
        for pending in early.unwrap_or_else(|| groups.iter().map(start).collect()) {
            assert_eq!(pending.wait().unwrap(), vec![3; MIB / 8]);
        }
    });
}

/// Neither rank reads a chunk in such a broadcast.
#[test]
fn two_roots_of_one_broadcast_are_found_out_by_whatever_comes_next() {
    let next: [fn(&Group) -> ringway::Result<()>; 3] =
        [Group::barrier, |group| group.all_to_all(&mut [0; 2]), |group| group.clone().close()];
    for next in next {
        let ranks = local(2);
        let first = each(&ranks, |group| group.broadcast(&mut [7], group.rank()));
        for outcome in
            each(ranks.iter().zip(first), |(group, first)| first.and_then(|()| next(group)))
        {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            assert_mentions(error, &["differ in the root of call #1"]);
        }
    }
}

#[test]
fn sums_of_halves_are_rounded_once_under_every_algorithm() {
    fn check<T: Element + PartialEq + std::fmt::Debug + Into<f32>>(
        group: &Group,
        narrow: fn(f32) -> T,
        what: &str,
    ) {
        for count in [3, 70_001] {
            // Multiples of 1/8 below 16, so that f32 adds them exactly in any order.
            let value = |rank, index| narrow((noise(rank, index, 1) % 127 + 1) as f32 / 8.0);
            let sums = Vec::from_iter(
                (0..count)
                    .map(|at| (0..group.size()).map(|rank| value(rank, at).into()).sum::<f32>()),
            );
            let own = Vec::from_iter((0..count).map(|index| value(group.rank(), index)));
            let rounded = |finish: &dyn Fn(f32) -> f32| {
                Vec::from_iter(sums.iter().map(|&sum| narrow(finish(sum))))
            };
            let [mut sum, mut mean, mut scaled] = [(); 3].map(|()| own.clone());
            group.reduce(&mut sum, Op::Sum, 1).unwrap();
            group.all_reduce(&mut mean, Op::Avg).unwrap();
            group.all_reduce(&mut scaled, ScaledSum(0.3)).unwrap();
            assert_same(&sum, &if group.rank() == 1 { rounded(&|sum| sum) } else { own }, what);
            assert_same(&mean, &rounded(&|sum| sum / group.size() as f32), what);
            assert_same(&scaled, &rounded(&|sum| sum * 0.3), what);
        }
    }
    for (algorithm, name) in ALGORITHMS {
        each(&config().algorithm(algorithm).build_local(7).unwrap(), |group| {
            check(group, f16::from_f32, name);
            check(group, bf16::from_f32, name);
        });
    }
}

#[test]
fn a_call_that_was_refused_before_its_root_published_fails_the_next() {
    let worlds = local(2);
    worlds[1].refuse("no such tensor");
    worlds[0].broadcast(&mut [1u8], 0).ok();
    let results = each(&worlds, |world| world.all_to_all(&mut [0u8; 2]));
    assert_eq!(results[1].as_ref().unwrap_err().kind(), ErrorKind::Mismatch);
}
