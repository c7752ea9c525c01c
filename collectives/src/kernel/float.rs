//! Kernels for f32 and f64.
//!
//! Which NaN an instruction returns depends on the CPU and on the order of its operands, so every
//! NaN is replaced. Rust never fuses a multiplication with an addition, so all else is exact IEEE 754.

use super::loops::{Loops, Operands};
use super::{ReduceOp, Weights};

// Spelt out because the bits of `f32::NAN` and `f64::NAN` are not guaranteed.
const F32_NAN: f32 = f32::from_bits(0x7fc0_0000);
const F64_NAN: f64 = f64::from_bits(0x7ff8_0000_0000_0000);

macro_rules! float_kernels {
    ($reduce:ident, $canonical:ident, $float:ty, $nan:expr) => {
        pub(super) fn $reduce(
            loops: impl Loops,
            operands: Operands<'_>,
            operation: ReduceOp,
            weights: Weights,
        ) {
            match operation {
                ReduceOp::Avg if weights.is_last() => {
                    let ranks = weights.ranks as $float;
                    loops.zip(operands, move |a, b| $canonical((a + b) / ranks));
                }
                ReduceOp::Sum | ReduceOp::Avg => loops.zip(operands, |a, b| $canonical(a + b)),
                ReduceOp::Prod => loops.zip(operands, |a, b| $canonical(a * b)),
                // The two choices differ only between -0 and +0, where the sign bits settle it.
                ReduceOp::Min => loops.zip(operands, |a: $float, b: $float| {
                    let (x, y) = (if a < b { a } else { b }, if b < a { b } else { a });
                    let least = <$float>::from_bits(x.to_bits() | y.to_bits());
                    if a.is_nan() | b.is_nan() { $nan } else { least }
                }),
                ReduceOp::Max => loops.zip(operands, |a: $float, b: $float| {
                    let (x, y) = (if a > b { a } else { b }, if b > a { b } else { a });
                    let greatest = <$float>::from_bits(x.to_bits() & y.to_bits());
                    if a.is_nan() | b.is_nan() { $nan } else { greatest }
                }),
                ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => {
                    unreachable!("Kernel::new refuses {operation} on floats")
                }
            }
        }

        /// The value itself, or the canonical NaN in place of any other.
        #[inline(always)]
        pub(super) fn $canonical(value: $float) -> $float {
            if value.is_nan() { $nan } else { value }
        }
    };
}

float_kernels!(reduce_f32, canonical_f32, f32, F32_NAN);
float_kernels!(reduce_f64, canonical_f64, f64, F64_NAN);
