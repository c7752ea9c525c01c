//! Every collective, under every algorithm and on every size of group.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ringway::{Algorithm, Group, Op};

use crate::common::threads::{config, each, local};
use crate::common::{ALGORITHMS, MIB, assert_same, check_all_reduce, check_broadcast, noise};

/// Runs `check` on a job for each algorithm and size.
fn for_every_algorithm(sizes: &[usize], check: impl Fn(Algorithm, &[Group])) {
    for (algorithm, name) in ALGORITHMS {
        for &size in sizes {
            println!("{name} on {size} ranks");
            check(algorithm, &config().algorithm(algorithm).build_local(size).unwrap());
        }
    }
}

const ONE_TO_NINE: &[usize] = &[1, 2, 3, 4, 5, 6, 7, 8, 9];

#[test]
fn all_reduce_is_right_for_every_count() {
    for_every_algorithm(ONE_TO_NINE, |_, groups| {
        let n = groups.len();
        each(groups, |group| {
            let counts = [0, 1, n - 1, n, n + 1, 97, 4099, 65_537, 3 * MIB / 4 + 5, 2];
            for (iteration, count) in counts.into_iter().enumerate() {
                check_all_reduce(group, count, iteration).unwrap();
            }
        });
    });
}

#[test]
fn all_reduce_is_right_over_many_windows() {
    for_every_algorithm(&[2, 3], |_, groups| {
        each(groups, |group| check_all_reduce(group, 6 * MIB + 3, 0).unwrap());
    });
}

#[test]
fn broadcast_is_right_from_every_root() {
    for_every_algorithm(ONE_TO_NINE, |_, groups| {
        let n = groups.len();
        each(groups, |group| {
            for root in 0..n {
                for count in [0, 1, n - 1, n, 20_011] {
                    check_broadcast(group, count, root).unwrap();
                }
            }
            check_broadcast(group, 3 * MIB / 4 + 5, n / 2).unwrap();
        });
    });
}

#[test]
fn broadcast_carries_bools_and_a_users_struct() {
    /// Its size divides no power of two, so windows and segments have to be cut to fit it.
    #[repr(C)]
    #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    struct Sample {
        id: u32,
        label: [u8; 8],
    }
    let flags =
        |rank, count| -> Vec<_> { (0..count).map(|at| noise(rank, at, 0) & 1 == 1).collect() };
    let samples = |rank, count| -> Vec<_> {
        (0..count)
            .map(|at| Sample { id: at as u32, label: noise(rank, at, 0).to_le_bytes() })
            .collect()
    };
    for_every_algorithm(&[3], |_, groups| {
        each(groups, |group| {
            for (root, count) in [(0, 1), (1, 1001), (2, 700_001)] {
                let mut values = flags(group.rank(), count);
                group.broadcast(&mut values, root).unwrap();
                assert_same(&values, &flags(root, count), "bools");
                let mut values = samples(group.rank(), count);
                group.broadcast(&mut values, root).unwrap();
                assert_same(&values, &samples(root, count), "structs");
            }
        });
    });
}

#[test]
fn a_root_may_run_far_ahead_of_the_others() {
    each(&local(4), |group| {
        for step in 0..5000 {
            let mut values = [noise(group.rank(), 0, step); 200];
            group.broadcast(&mut values, 0).unwrap();
            assert_eq!(values, [noise(0, 0, step); 200]);
        }
    });
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_entered() {
    for_every_algorithm(ONE_TO_NINE, |_, groups| {
        let entered = AtomicUsize::new(0);
        each(groups, |group| {
            for round in 1..=30 {
                entered.fetch_add(1, SeqCst);
                group.barrier().unwrap();
                assert!(entered.load(SeqCst) >= round * group.size());
            }
        });
    });
}

#[test]
fn sums_that_round_give_the_same_bits_on_every_rank_and_run() {
    let sum = |group: &Group| {
        let value = |at| 1.0 / noise(group.rank(), at, 0) as i32 as f32;
        let mut bits = Vec::new();
        for (count, op) in [(61, Op::Sum), (5003, Op::Avg), (400_009, Op::Sum)] {
            let mut values: Vec<f32> = (0..count).map(value).collect();
            group.all_reduce(&mut values, op).unwrap();
            bits.extend(values.into_iter().map(f32::to_bits));
        }
        bits
    };
    for_every_algorithm(&[3, 4, 7], |algorithm, groups| {
        let another_job = config().algorithm(algorithm).build_local(groups.len()).unwrap();
        let runs = [each(groups, sum), each(groups, sum), each(&another_job, sum)];
        for bits in runs.iter().flatten() {
            assert_same(bits, &runs[0][0], "bits");
        }
    });
}

/// Which payload survives depends on the order of the operands, so ranks must agree on that too.
#[test]
fn nans_with_different_payloads_give_the_same_bits_on_every_rank() {
    for_every_algorithm(&[2, 3, 4, 7], |_, groups| {
        for op in [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg] {
            let results = each(groups, |group| {
                let nan = |at| f32::from_bits(noise(group.rank(), at, 0) as u32 | 0x7f80_0001);
                let mut values: Vec<_> = (0..77).map(nan).collect();
                group.all_reduce(&mut values, op).unwrap();
                assert!(values.iter().all(|value| value.is_nan()), "{op:?}");
                values.into_iter().map(f32::to_bits).collect::<Vec<_>>()
            });
            results.iter().for_each(|bits| assert_same(bits, &results[0], &format!("{op:?}")));
        }
    });
}
