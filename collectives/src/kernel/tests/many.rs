//! Reductions of more than two operands, and of widened elements.

use super::reference::{self, decode, encode, mask};
use super::{Weights, every_pair, to_bytes, versions};
use crate::kernel::{Kernel, Operand, ReduceOp, Scalar, Widening};

/// Enough for each of the loops over many, eight and single elements.
const COUNT: u64 = 64 + 8 + 3;

fn inputs(scalar: Scalar, ranks: u32) -> Vec<Vec<u64>> {
    let value = |rank: u32, index: u64| {
        let bits = (u64::from(rank) * COUNT + index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
        match scalar {
            Scalar::F32 | Scalar::F64 | Scalar::F16 | Scalar::Bf16 => {
                encode(scalar, 0.5 + (bits % 1000) as f64 / 999.0)
            }
            _ => bits & mask(scalar),
        }
    };
    (0..ranks).map(|rank| (0..COUNT).map(|index| value(rank, index)).collect()).collect()
}

/// Checks every version, with each operand in turn lying in the output.
fn check(kernel: Kernel, inputs: &[Vec<u64>], expected: impl Fn(Vec<u64>) -> u64) {
    let column = |index| expected(inputs.iter().map(|input| input[index]).collect());
    let expected = to_bytes(kernel.scalar, &Vec::from_iter((0..COUNT as usize).map(column)));
    let inputs = Vec::from_iter(inputs.iter().map(|input| to_bytes(kernel.scalar, input)));
    for version in versions(kernel) {
        for own in 0..inputs.len() {
            let mut operands = Vec::from_iter(
                inputs.iter().map(|bytes| Operand { bytes: Some(bytes), weight: 1 }),
            );
            let mut out = operands[own].bytes.take().unwrap().to_vec();
            version.reduce(&mut out, &operands, inputs.len() as u32);
            assert_eq!(out, expected, "{version:?} of {} with {own} in place", inputs.len());
        }
    }
    if kernel.is_half_sum() {
        let widening = Widening::Half(kernel);
        let widen = |input: &Vec<u8>| {
            let mut wide = vec![0; 2 * input.len()];
            assert_eq!(widening.widen(&mut wide, input), wide.len());
            wide
        };
        let wide = Vec::from_iter(inputs.iter().map(widen));
        let operands =
            Vec::from_iter(wide.iter().map(|bytes| Operand { bytes: Some(bytes), weight: 1 }));
        let (mut totals, mut out) = (wide[0].clone(), inputs[0].clone());
        widening.kernel().reduce(&mut totals, &operands, wide.len() as u32);
        widening.narrow(&mut out, &totals, wide.len() as u32);
        assert_eq!(out, expected, "{kernel:?} of {} widened", wide.len());
    }
}

#[test]
fn many_operands_combine_from_left_to_right_and_halves_are_rounded_once() {
    for (kernel, ranks) in every_pair().flat_map(|kernel| [3, 4, 17].map(|ranks| (kernel, ranks))) {
        let Kernel { scalar, operation, .. } = kernel;
        let wide = if matches!(scalar, Scalar::F16 | Scalar::Bf16) { Scalar::F32 } else { scalar };
        let convert =
            |from, to, bits| if from == to { bits } else { encode(to, decode(from, bits)) };
        check(kernel, &inputs(scalar, ranks), |values| {
            let fold = |left, (mine, &right)| {
                let weights = Weights { mine, theirs: 1, ranks };
                reference::reduce(wide, operation, left, convert(scalar, wide, right), weights)
            };
            convert(
                wide,
                scalar,
                (1..).zip(&values[1..]).fold(convert(scalar, wide, values[0]), fold),
            )
        });
    }
}

#[test]
fn a_scaled_sum_of_halves_is_multiplied_before_it_is_rounded() {
    for (scalar, ranks) in [(Scalar::F16, 1), (Scalar::F16, 9), (Scalar::Bf16, 9)] {
        check(Kernel::scaled(scalar, 0.3).unwrap(), &inputs(scalar, ranks), |values| {
            let sum: f32 = values.iter().map(|&bits| decode(scalar, bits) as f32).sum();
            encode(scalar, (sum * 0.3).into())
        });
    }
    assert!(Kernel::scaled(Scalar::I32, 2.0).is_none());
    assert!(!Kernel::new(Scalar::F16, ReduceOp::Max).unwrap().is_half_sum());
}
