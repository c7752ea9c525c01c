//! Scaled sums, and functions of the user's own.

use ringway::{Custom, ErrorKind, OutOfPlace, ScaledSum, bf16, f16};

use crate::assert_error;
use crate::common::threads::{config, each, local};
use crate::common::{ALGORITHMS, assert_same, words};

#[test]
fn a_scaled_sum_is_scaled_once_and_does_not_overflow_on_the_way() {
    for (algorithm, name) in ALGORITHMS {
        for size in [1, 3, 4] {
            each(&config().algorithm(algorithm).build_local(size).unwrap(), |group| {
                for count in [1, 70_001] {
                    let what = format!("{name}, {count} on {group:?}");
                    let (how, sum) = (ScaledSum(0.25), vec![2.0 * size as f32; count]);
                    let (mut all, mut mine) = (vec![8f32; count * size], vec![0f32; count]);
                    group.reduce_scatter(&mut OutOfPlace(&all, &mut mine), how).unwrap();
                    assert_same(&mine, &sum, &format!("reduce_scatter, {what}"));
                    group.reduce(&mut all[..count], how, size - 1).unwrap();
                    let kept = if group.rank() == size - 1 { sum[0] } else { 8.0 };
                    assert_same(&all[..count], &vec![kept; count], &format!("reduce, {what}"));
                    let mut halves = vec![f16::from_f32(32768.0); count];
                    group.all_reduce(&mut halves, how).unwrap();
                    assert_same(&halves, &vec![f16::from_f32(8192.0 * size as f32); count], &what);
                }
            });
        }
    }
}

#[test]
fn a_scaled_f16_sum_is_exact_where_the_plain_sum_is() {
    for (algorithm, name) in ALGORITHMS {
        for size in [3, 5] {
            each(&config().algorithm(algorithm).build_local(size).unwrap(), |group| {
                let mine = |sum: usize| (sum + group.rank()) / size;
                let mut values = Vec::from_iter((0..2048).map(|at| f16::from_f32(mine(at) as f32)));
                group.all_reduce(&mut values, ScaledSum(0.5)).unwrap();
                let due = Vec::from_iter((0..2048).map(|sum| f16::from_f32(sum as f32 / 2.0)));
                assert_same(&values, &due, name);
            });
        }
    }
}

#[test]
fn a_factor_may_be_beyond_the_range_of_the_values() {
    each(&local(2), |group| {
        for sign in [1, -1] {
            let (value, how) = (2f32.powi(100 * sign), ScaledSum(2f64.powi(-160 * sign)));
            let (mut single, mut brain) = ([value], [bf16::from_f32(value)]);
            group.all_reduce(&mut single, how).unwrap();
            group.all_reduce(&mut brain, how).unwrap();
            assert_eq!([single[0], brain[0].to_f32()], [2f32.powi(1 - 60 * sign); 2]);
        }
    });
}

#[test]
fn a_custom_function_gives_all_ranks_the_same_bits() {
    #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C)]
    struct Summary {
        least: u64,
        most: u64,
        total: u64,
    }
    let merge = Custom::new(|a: Summary, b: Summary| Summary {
        least: a.least.min(b.least),
        most: a.most.max(b.most),
        total: a.total + b.total,
    });
    let lopsided = Custom::new(|a: u32, b: u32| a.wrapping_mul(31).wrapping_sub(b));
    for (algorithm, name) in ALGORITHMS {
        for (size, count) in [(2, 3), (7, 3), (4, 500), (3, 100_003)] {
            let results =
                each(&config().algorithm(algorithm).build_local(size).unwrap(), |group| {
                    let (me, n) = (group.rank() as u64, size as u64);
                    let mut all: Vec<_> = (me..)
                        .take(count)
                        .map(|at| Summary { least: at, most: at, total: at })
                        .collect();
                    group.all_reduce(&mut all, &merge).unwrap();
                    let due = |at| Summary {
                        least: at,
                        most: at + n - 1,
                        total: at * n + n * (n - 1) / 2,
                    };
                    assert_same(&all, &(0..count as u64).map(due).collect::<Vec<_>>(), name);
                    let mut values = words(group.rank(), count, 0);
                    group.all_reduce(&mut values, &lopsided).unwrap();
                    values
                });
            results.iter().for_each(|result| assert_same(result, &results[0], name));
        }
    }
}

#[test]
fn a_panic_in_a_custom_function_fails_the_group() {
    each(&local(3), |group| {
        let broken = Custom::new(|_: u32, _: u32| panic!("on purpose"));
        let error = group.all_reduce(&mut [1u32; 9], broken).unwrap_err();
        assert_error(&error, ErrorKind::Aborted, &["panic"]);
        assert_error(&group.barrier().unwrap_err(), ErrorKind::Aborted, &["panic"]);
    });
}

#[test]
fn a_started_function_may_hold_the_last_handle_on_its_group() {
    let [staying, leaving] = local(2).try_into().unwrap();
    let held = leaving.clone();
    let add = Custom::new(move |a: usize, b: usize| (a + b) % (10 * held.size()));
    drop(leaving.start().all_reduce([1], add));
    drop(leaving);
    let mut values = [2];
    staying.all_reduce(&mut values, Custom::new(|a: usize, b: usize| (a + b) % 20)).unwrap();
    assert_eq!(values, [3]);
    assert_error(&staying.barrier().unwrap_err(), ErrorKind::RankLeft, &["rank 1"]);
}
