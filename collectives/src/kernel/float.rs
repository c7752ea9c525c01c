//! Kernels for f32 and f64.
//!
//! Which NaN an instruction returns depends on the CPU and on the order of its operands, so every
//! NaN is replaced. Rust never fuses a multiplication with an addition, so all else is exact IEEE 754.

use super::ReduceOp;
use super::finish::Finish;
use super::loops::{Fold, Loops, Operands, exact, map};

// Spelt out because the bits of `f32::NAN` and `f64::NAN` are not guaranteed.
const F32_NAN: f32 = f32::from_bits(0x7fc0_0000);
const F64_NAN: f64 = f64::from_bits(0x7ff8_0000_0000_0000);

macro_rules! float_kernels {
    ($reduce:ident, $canonical:ident, $arithmetic:ident, $float:ident, $lanes:literal, $nan:expr) => {
        pub(super) fn $reduce(
            loops: impl Loops,
            operands: Operands<'_>,
            operation: ReduceOp,
            finish: Finish,
        ) {
            match operation {
                ReduceOp::Sum | ReduceOp::Avg => {
                    loops.fold::<_, $lanes>(operands, $arithmetic::<false>(finish))
                }
                ReduceOp::Prod => loops.fold::<_, $lanes>(operands, $arithmetic::<true>(finish)),
                // The two choices differ only between -0 and +0, where the sign bits settle it.
                ReduceOp::Min => loops.fold::<_, $lanes>(
                    operands,
                    exact(|a: $float, b: $float| {
                        let (x, y) = (if a < b { a } else { b }, if b < a { b } else { a });
                        let least = <$float>::from_bits(x.to_bits() | y.to_bits());
                        if a.is_nan() | b.is_nan() { $nan } else { least }
                    }),
                ),
                ReduceOp::Max => loops.fold::<_, $lanes>(
                    operands,
                    exact(|a: $float, b: $float| {
                        let (x, y) = (if a > b { a } else { b }, if b > a { b } else { a });
                        let greatest = <$float>::from_bits(x.to_bits() & y.to_bits());
                        if a.is_nan() | b.is_nan() { $nan } else { greatest }
                    }),
                ),
                ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => {
                    unreachable!("Kernel::new refuses {operation} on floats")
                }
            }
        }

        /// A sum or a product.
        #[derive(Clone, Copy)]
        struct $arithmetic<const MULTIPLIES: bool>(Finish);

        impl<const MULTIPLIES: bool> Fold for $arithmetic<MULTIPLIES> {
            type Element = $float;
            type Lane = $float;

            #[inline(always)]
            fn load<const N: usize>(self, elements: [$float; N], _: u32) -> [$float; N] {
                elements
            }

            #[inline(always)]
            fn combine(self, left: $float, right: $float) -> $float {
                if MULTIPLIES { left * right } else { left + right }
            }

            #[inline(always)]
            fn store<const N: usize>(self, lanes: [$float; N]) -> [$float; N] {
                map(self.0.$float(lanes), $canonical)
            }
        }

        /// The value itself, or the canonical NaN in place of any other.
        #[inline(always)]
        pub(super) fn $canonical(value: $float) -> $float {
            if value.is_nan() { $nan } else { value }
        }
    };
}

float_kernels!(reduce_f32, canonical_f32, ArithmeticF32, f32, 32, F32_NAN);
float_kernels!(reduce_f64, canonical_f64, ArithmeticF64, f64, 16, F64_NAN);
