//! Scaled sums, and functions of the user's own.

use ringway::{ByteFormat, Custom, ErrorKind, Op, OutOfPlace, ScaledSum, bf16, f16};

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

#[test]
fn integer_averages_are_true_means_in_every_reduction() {
    for (algorithm, name) in ALGORITHMS {
        let groups = config().algorithm(algorithm).build_local(5).unwrap();
        for count in [1, 300_001] {
            let value =
                |rank: usize, at: usize| [127, -128, 127 - rank as i8, -124 - rank as i8][at % 4];
            let mean = |at| ((0..5).map(|rank| i32::from(value(rank, at))).sum::<i32>() / 5) as i8;
            let means: Vec<_> = (0..5 * count).map(mean).collect();
            each(&groups, |group| {
                let (rank, mut block) = (group.rank(), vec![0; count]);
                let input: Vec<_> = (0..5 * count).map(|at| value(rank, at)).collect();
                group.reduce_scatter(&mut OutOfPlace(&input, &mut block), Op::Avg).unwrap();
                assert_same(&block, &means[rank * count..][..count], name);
                let reduced = group.start().reduce(input.clone(), Op::Avg, 2).wait().unwrap();
                assert_same(&reduced, if rank == 2 { &means } else { &input }, name);
                assert_same(
                    &group.start().all_reduce(input, Op::Avg).wait().unwrap(),
                    &means,
                    name,
                );
            });
        }
    }
}

#[test]
fn bytes_that_stand_for_different_types_are_a_mismatch() {
    let formats = [(ByteFormat::Bool, "4 bool"), (ByteFormat::F8E5M2, "4 float8_e5m2")];
    for (format, name) in formats {
        let groups = local(2);
        let _sending = groups[0].start().format(format).broadcast([1u8; 4], 0);
        let error = groups[1].broadcast(&mut [0u8; 4], 0).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &["differ in the type", name, "4 u8"]);
    }
    let groups = local(2);
    let _sending = groups[0].start().format(ByteFormat::Bool).send([1u8], 1, 0);
    assert_eq!(groups[1].start().recv([false], 0, 0).wait().unwrap(), [true]);
}

/// Rank 0 flushes subnormals to zero, and rank 1 rounds up.
#[cfg(target_arch = "x86_64")]
#[test]
#[allow(unsafe_code, deprecated, reason = "it does to a thread what other libraries do")]
fn all_ranks_get_the_same_bits_whatever_mode_their_threads_are_in() {
    use std::arch::x86_64::{_mm_getcsr, _mm_setcsr};
    let (subnormal, small) = (f32::from_bits(3), f32::EPSILON / 4.0);
    let inputs = [[subnormal, 1.0], [subnormal, small]];
    let results = each(local(2), |group| {
        let (rank, mut results) = (group.rank(), [inputs[group.rank()]; 4]);
        let mode = 0x1f80 | [0x8040, 0x4000][rank];
        // SAFETY: this thread computes with floats only within ringway, which is what is under test.
        unsafe { _mm_setcsr(mode) };
        group.all_reduce(&mut results[0], Op::Sum).unwrap();
        group.all_reduce(&mut results[1], Op::Avg).unwrap();
        group.all_reduce(&mut results[2], ScaledSum(2.0)).unwrap();
        group.all_reduce(&mut results[3], Custom::new(|a: f32, b: f32| a + b)).unwrap();
        // SAFETY: it only reads the mode.
        assert_eq!(unsafe { _mm_getcsr() } & 0xffc0, mode);
        results.map(|values| values.map(f32::to_bits))
    });
    let bits = |subnormal: u32, other: f32| [subnormal, other.to_bits()];
    assert_eq!(results, [[bits(6, 1.0), bits(3, 0.5), bits(12, 2.0), bits(6, 1.0)]; 2]);
}
