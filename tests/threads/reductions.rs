//! Every type under every operation, against plain arithmetic.

use std::any::type_name;
use std::fmt::Debug;

use ringway::{Element, Group, Op, OutOfPlace, bf16, f16};

use crate::common::threads::{config, each, local};
use crate::common::{ALGORITHMS, assert_same, noise};

/// Checks `op` in place and out of place. `value` makes an element from random bits, and `reference`
/// combines all ranks' elements.
fn check<T: Element + PartialEq + Debug>(
    groups: &[Group],
    op: Op,
    value: fn(u64) -> T,
    reference: impl Fn(&[T]) -> T,
) {
    for (iteration, count) in [1, 67, 9001].into_iter().enumerate() {
        let what = format!("{op:?} of {count} {} on {} ranks", type_name::<T>(), groups.len());
        let element = |rank, at| value(noise(rank, at, iteration));
        let input = |rank| -> Vec<_> { (0..count).map(|at| element(rank, at)).collect() };
        let column = |at| -> Vec<_> { (0..groups.len()).map(|rank| element(rank, at)).collect() };
        let expected: Vec<_> = (0..count).map(|at| reference(&column(at))).collect();
        each(groups, |group| {
            let mut values = input(group.rank());
            group.all_reduce(&mut values, op).unwrap();
            assert_same(&values, &expected, &what);

            let (mut lent, mut output) = (input(group.rank()), input(group.size()));
            group.all_reduce(&mut OutOfPlace(&mut lent, &mut output), op).unwrap();
            assert_same(&output, &expected, &format!("out-of-place {what}"));
            assert_same(&lent, &input(group.rank()), &format!("the input of {what}"));
        });
    }
}

fn fold<T: Copy>(combine: fn(T, T) -> T) -> impl Fn(&[T]) -> T {
    move |column| column.iter().copied().reduce(combine).unwrap()
}

macro_rules! integers {
    ($($name:ident: $type:ty),*) => {$(
        #[test]
        fn $name() {
            for groups in [1, 2, 3, 5].map(local) {
                let value = |bits| bits as $type;
                check(&groups, Op::Sum, value, fold(<$type>::wrapping_add));
                let total = |column: &[$type]| column.iter().map(|&one| one as i128).sum::<i128>();
                let mean = |column: &[$type]| (total(column) / column.len() as i128) as $type;
                check(&groups, Op::Avg, value, mean);
                check(&groups, Op::Avg, |_| <$type>::MAX, |_| <$type>::MAX);
                check(&groups, Op::Avg, |_| <$type>::MIN, |_| <$type>::MIN);
                check(&groups, Op::Prod, value, fold(<$type>::wrapping_mul));
                check(&groups, Op::Min, value, fold(<$type>::min));
                check(&groups, Op::Max, value, fold(<$type>::max));
                check(&groups, Op::And, value, fold(|a, b| a & b));
                check(&groups, Op::Or, value, fold(|a, b| a | b));
                check(&groups, Op::Xor, value, fold(|a, b| a ^ b));
            }
        }
    )*};
}

integers! {
    every_op_on_i8: i8, every_op_on_i16: i16, every_op_on_i32: i32, every_op_on_i64: i64,
    every_op_on_u8: u8, every_op_on_u16: u16, every_op_on_u32: u32, every_op_on_u64: u64,
    every_op_on_isize: isize, every_op_on_usize: usize
}

// The values are whole numbers from -3 to 3, so that no order of combining them rounds, even in bf16.
macro_rules! floats {
    ($($name:ident: $type:ty = $from_f64:expr),*) => {$(
        #[test]
        fn $name() {
            for groups in [1, 2, 3, 4, 5].map(local) {
                let value = |bits| $from_f64((bits % 7) as f64 - 3.0);
                let sum = fold::<$type>(|a, b| a + b);
                check(&groups, Op::Sum, value, &sum);
                check(&groups, Op::Prod, value, fold(|a, b| a * b));
                check(&groups, Op::Min, value, fold(<$type>::min));
                check(&groups, Op::Max, value, fold(<$type>::max));
                if groups.len().is_power_of_two() {
                    let mean = |column: &[$type]| sum(column) / $from_f64(column.len() as f64);
                    check(&groups, Op::Avg, value, mean);
                }
            }
        }
    )*};
}

floats! {
    every_op_on_f32: f32 = |value| value as f32,
    every_op_on_f64: f64 = std::convert::identity,
    every_op_on_f16: f16 = f16::from_f64,
    every_op_on_bf16: bf16 = bf16::from_f64
}

#[test]
fn every_op_on_bool() {
    for groups in [1, 2, 3, 5].map(local) {
        let value = |bits| bits & 1 == 1;
        check(&groups, Op::Min, value, fold(bool::min));
        check(&groups, Op::Max, value, fold(bool::max));
        check(&groups, Op::And, value, fold(|a, b| a & b));
        check(&groups, Op::Or, value, fold(|a, b| a | b));
        check(&groups, Op::Xor, value, fold(|a, b| a ^ b));
    }
}

/// An average is the one operation that depends on how many ranks each partial result stands for.
#[test]
fn averages_are_right_under_every_algorithm() {
    fn near<T: Element + Into<f64>>(group: &Group, from_f64: fn(f64) -> T, epsilon: f64) {
        let value = |rank, at| (noise(rank, at, 0) % 128) as f64 * 256.0;
        for count in [5, 3001] {
            let mut values: Vec<_> =
                (0..count).map(|at| from_f64(value(group.rank(), at))).collect();
            group.all_reduce(&mut values, Op::Avg).unwrap();
            let size = group.size() as f64;
            for (at, found) in values.into_iter().map(Into::into).enumerate() {
                let mean = (0..group.size()).map(|rank| value(rank, at)).sum::<f64>() / size;
                assert!((found - mean).abs() <= mean * epsilon * size, "{found} for {mean}");
            }
        }
    }
    for (algorithm, name) in ALGORITHMS {
        for size in [2, 3, 4, 6, 9] {
            println!("{name} on {size} ranks");
            let groups = config().algorithm(algorithm).build_local(size).unwrap();
            let total = |column: &[i32]| column.iter().copied().map(i64::from).sum::<i64>();
            let mean = |column: &[i32]| (total(column) / size as i64) as i32;
            check(&groups, Op::Avg, |bits| bits as i32, mean);
            each(&groups, |group| {
                near(group, f16::from_f64, f16::EPSILON.into());
                near(group, bf16::from_f64, bf16::EPSILON.into());
                near(group, |value| value as f32, f32::EPSILON.into());
                near(group, |value| value, f64::EPSILON);
            });
        }
    }
}

#[test]
fn an_f16_average_does_not_overflow_and_an_integer_one_truncates() {
    for (algorithm, name) in ALGORITHMS {
        each(&config().algorithm(algorithm).build_local(4).unwrap(), |group| {
            let mut large = [f16::from_f32(60000.0); 37];
            group.all_reduce(&mut large, Op::Avg).unwrap();
            assert_eq!(large, [f16::from_f32(60000.0); 37], "{name}");

            let mine = group.rank() as i32 + 1;
            let mut whole = [mine, -mine];
            group.all_reduce(&mut whole, Op::Avg).unwrap();
            assert_eq!(whole, [2, -2], "{name}");
        });
    }
}

#[test]
fn one_nan_wins_in_min_and_max() {
    fn wins<T: Element + Into<f64>>(group: &Group, nan: T, number: T) {
        for op in [Op::Min, Op::Max] {
            let value = |at| if at % group.size() == group.rank() { nan } else { number };
            let mut values: Vec<_> = (0..67).map(value).collect();
            group.all_reduce(&mut values, op).unwrap();
            let all_nan = values.into_iter().all(|value| value.into().is_nan());
            assert!(all_nan, "{op:?} of {}", type_name::<T>());
        }
    }
    for (algorithm, _) in ALGORITHMS {
        each(&config().algorithm(algorithm).build_local(4).unwrap(), |group| {
            wins(group, f32::NAN, f32::INFINITY);
            wins(group, -f64::NAN, f64::NEG_INFINITY);
            wins(group, f16::NAN, f16::ONE);
            wins(group, bf16::NAN, bf16::ONE);
        });
    }
}
