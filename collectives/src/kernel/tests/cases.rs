//! Whole reductions over many ranks, and the edges of the interface.

use half::f16;

use super::reference::encode;
use super::{Weights, every_pair, last_of, reduce_two, to_bytes, versions};
use crate::kernel::{Kernel, ReduceOp, Scalar};

/// Where to split a run of ranks into two operands.
type Order = fn(usize) -> usize;
const CHAIN: Order = |ranks| ranks - 1;
const TREE: Order = |ranks| ranks / 2;

#[test]
fn the_average_of_f16_60000_on_four_ranks_is_60000() {
    for order in [CHAIN, TREE] {
        assert_eq!(average_f16(&[60000.0; 4], order), 60000.0);
    }
}

#[test]
fn a_nan_on_any_one_rank_wins_min_and_max() {
    for scalar in [Scalar::F32, Scalar::F64, Scalar::F16, Scalar::Bf16] {
        let nan = encode(scalar, f64::NAN);
        for rank in 0..4 {
            let mut values =
                [1.0, f64::INFINITY, f64::NEG_INFINITY, 4.0].map(|v| encode(scalar, v));
            values[rank] = nan + 1;
            for operation in [ReduceOp::Min, ReduceOp::Max] {
                for order in [CHAIN, TREE] {
                    let result = all_reduce(scalar, operation, &values, order);
                    assert_eq!(result, to_bytes(scalar, &[nan]));
                }
            }
        }
    }
}

#[test]
fn large_f16_averages_stay_finite_and_close() {
    for value in [60000.0, 65504.0, -65504.0] {
        for ranks in (2..=64).chain([1000, 1023, 1024, 1025]) {
            let error = |order| (average_f16(&vec![value; ranks], order) / value - 1.0).abs();
            assert!(error(TREE) < 0.002, "{value} on {ranks} ranks: {}", error(TREE));
            // A chain rounds once per rank, and equal inputs keep rounding the same way.
            let bound = if ranks <= 64 { 0.01 } else { 0.08 };
            assert!(error(CHAIN) < bound, "{value} on {ranks} ranks: {}", error(CHAIN));
        }
    }
}

#[test]
fn small_f16_averages_do_not_vanish() {
    let least = f16::MIN_POSITIVE_SUBNORMAL.to_f32();
    assert_eq!(average_f16(&[least; 4], CHAIN), least);
    assert_eq!(average_f16(&[least; 1024], TREE), least);
}

#[test]
fn infinities_and_nans_survive_an_f16_average() {
    for order in [CHAIN, TREE] {
        assert_eq!(average_f16(&[f32::INFINITY, 1.0, 2.0], order), f32::INFINITY);
        assert_eq!(average_f16(&[1.0, f32::NEG_INFINITY, 2.0], order), f32::NEG_INFINITY);
        assert!(average_f16(&[f32::INFINITY, 1.0, f32::NEG_INFINITY], order).is_nan());
        assert!(average_f16(&[1.0, f32::NAN, 2.0], order).is_nan());
    }
}

#[test]
fn a_refusal_names_the_pair_and_the_alternatives() {
    let refusal = |scalar, operation| Kernel::new(scalar, operation).unwrap_err().to_string();
    assert_eq!(
        refusal(Scalar::Bf16, ReduceOp::Xor),
        "bf16 has no `xor` operation; it has: sum, prod, min, max, avg"
    );
    assert_eq!(
        refusal(Scalar::Bool, ReduceOp::Sum),
        "bool has no `sum` operation; it has: min, max, and, or, xor"
    );
    assert_eq!(every_pair().count(), 4 * 5 + 8 * 8 + 5);
}

#[test]
fn codes_count_from_one() {
    for code in 0..=u8::MAX {
        let index = usize::from(code).wrapping_sub(1);
        assert_eq!(Scalar::from_code(code), Scalar::ALL.get(index).copied());
        assert_eq!(ReduceOp::from_code(code), ReduceOp::ALL.get(index).copied());
    }
}

#[test]
#[should_panic(expected = "operands differ in length")]
fn unequal_lengths_are_not_truncated() {
    let kernel = Kernel::new(Scalar::U8, ReduceOp::Sum).unwrap();
    reduce_two(kernel, &mut [0; 4], Some(&[0; 3]), &[0; 4], last_of(2));
}

#[test]
#[should_panic(expected = "operands end within an element")]
fn part_of_an_element_is_not_reduced() {
    let kernel = Kernel::new(Scalar::U32, ReduceOp::Xor).unwrap();
    reduce_two(kernel, &mut [0; 6], None, &[0; 6], last_of(2));
}

fn average_f16(values: &[f32], order: Order) -> f32 {
    let values: Vec<_> = values.iter().map(|&value| encode(Scalar::F16, value.into())).collect();
    let bytes = all_reduce(Scalar::F16, ReduceOp::Avg, &values, order);
    bytemuck::pod_read_unaligned::<f16>(&bytes).to_f32()
}

/// Reduces one value from each rank, and checks that all versions agree at every position.
fn all_reduce(scalar: Scalar, operation: ReduceOp, values: &[u64], order: Order) -> Vec<u8> {
    let results: Vec<u8> = versions(Kernel::new(scalar, operation).unwrap())
        .into_iter()
        .flat_map(|kernel| partial(kernel, values, values.len() as u32, order))
        .collect();
    let first = &results[..scalar.size()];
    assert!(results.chunks(scalar.size()).all(|element| element == first));
    first.to_vec()
}

fn partial(kernel: Kernel, values: &[u64], ranks: u32, order: Order) -> Vec<u8> {
    if let [value] = values {
        // Long enough for both the vector loop and its tail.
        return to_bytes(kernel.scalar, &[*value; 35]);
    }
    let (mine, theirs) = values.split_at(order(values.len()));
    let weights = Weights { mine: mine.len() as u32, theirs: theirs.len() as u32, ranks };
    let mut out = partial(kernel, mine, ranks, order);
    reduce_two(kernel, &mut out, None, &partial(kernel, theirs, ranks, order), weights);
    out
}
