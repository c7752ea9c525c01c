//! Reduction kernels: `out[i] = a[i] ∘ b[i] ∘ …` from left to right, over bytes of any alignment.
//!
//! Ranks with different CPUs compute the same element redundantly and must end with the same bits. So a result depends
//! neither on the order of the first two operands, nor on whether it is computed in place, nor on the instruction set:
//!
//! - A NaN result is always the positive quiet NaN with no payload. One NaN wins in min and max,
//!   and -0 is less than +0.
//! - f16 and bf16 are computed in f32, and rounded to nearest even once, however many operands there are.
//! - Integer sums and products wrap. An average of integers is a sum of wider ones: see [`IntegerMean`].
//! - An average or a scaled sum of floats is a sum until a block's last reduction, which also divides or multiplies.
//!   Its partial sums of f16 are stored scaled down, so that they cannot overflow, and mean nothing without their
//!   [weights](Operand::weight).
//! - The kernels run in the default floating-point mode, whatever the thread's own is.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod finish;
mod float;
mod float16;
mod float_mode;
mod integer;
mod loops;
mod mean;
mod pair;
#[cfg(test)]
mod tests;
mod widening;

use finish::Finish;
pub use float_mode::in_default_float_mode;
use float16::F16Sum;
use loops::{Loops, Operands, Portable};
pub use mean::IntegerMean;
pub use pair::{ReduceOp, Scalar, Unsupported};
pub use widening::Widening;

/// One operation on one type, with the fastest instructions that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    scalar: Scalar,
    operation: ReduceOp,
    /// What a whole sum is multiplied by.
    factor: Option<f64>,
    #[cfg(target_arch = "x86_64")]
    avx2: Option<avx2::Avx2>,
}

/// One input of a reduction.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    /// Its elements, or `None` if they are those that the output holds.
    pub bytes: Option<&'a [u8]>,
    /// How many ranks' contributions it holds; at least 1.
    pub weight: u32,
}

impl Kernel {
    /// Chooses the kernel for a pair. It is cheap enough for every call, and does not allocate. For an
    /// average of integers, it is the kernel that adds their [widened](IntegerMean::widen) forms.
    ///
    /// # Errors
    ///
    /// If the pair makes no sense: a bitwise operation on floats, or arithmetic on `bool`.
    #[inline]
    pub fn new(scalar: Scalar, operation: ReduceOp) -> Result<Self, Unsupported> {
        if !scalar.operations().contains(&operation) {
            return Err(Unsupported { scalar, operation });
        }
        let (scalar, operation) = IntegerMean::of(scalar, operation)
            .map_or((scalar, operation), |mean| (mean.sum_type(), ReduceOp::Sum));
        Ok(Self {
            scalar,
            operation,
            factor: None,
            #[cfg(target_arch = "x86_64")]
            avx2: avx2::Avx2::detect(),
        })
    }

    /// The kernel for `factor` times the sum, or `None` if `scalar` is not a float.
    pub fn scaled(scalar: Scalar, factor: f64) -> Option<Self> {
        let is_float = matches!(scalar, Scalar::F32 | Scalar::F64 | Scalar::F16 | Scalar::Bf16);
        Some(Self {
            factor: Some(factor),
            ..Self::new(scalar, ReduceOp::Sum).ok().filter(|_| is_float)?
        })
    }

    /// What it multiplies a whole sum by, if it is [scaled](Self::scaled).
    #[inline]
    pub fn factor(&self) -> Option<f64> {
        self.factor
    }

    /// Whether it adds f16 or bf16, so that each reduction on a block's way costs precision.
    #[inline]
    pub fn is_half_sum(&self) -> bool {
        matches!(self.scalar, Scalar::F16 | Scalar::Bf16)
            && matches!(self.operation, ReduceOp::Sum | ReduceOp::Avg)
    }

    /// Sets `out` to the combination of `operands`, whose weights add up to at most `ranks`, the size of the group.
    ///
    /// The slices may have any alignment. Every byte of a `bool` operand must already have been checked to be 0 or 1.
    ///
    /// # Panics
    ///
    /// If there is no operand, or the lengths differ, or are not a whole number of elements.
    pub fn reduce(&self, out: &mut [u8], operands: &[Operand<'_>], ranks: u32) {
        let weight = operands.iter().map(|operand| operand.weight).sum();
        debug_assert!(weight <= ranks, "{weight} contributions of {ranks}");
        let operands = Operands::new(out, operands, self.scalar.size());
        in_default_float_mode(|| {
            #[cfg(target_arch = "x86_64")]
            if let Some(avx2) = self.avx2 {
                return self.dispatch(avx2, operands, weight, ranks);
            }
            self.dispatch(Portable, operands, weight, ranks);
        });
    }

    /// `weight` is that of the result.
    #[inline]
    fn dispatch(&self, loops: impl Loops, operands: Operands<'_>, weight: u32, ranks: u32) {
        let (operation, is_last) = (self.operation, weight == ranks);
        let finish = if is_last { self.finish(ranks) } else { Finish::Keep };
        match self.scalar {
            Scalar::F32 => float::reduce_f32(loops, operands, operation, finish),
            Scalar::F64 => float::reduce_f64(loops, operands, operation, finish),
            Scalar::F16 => {
                let is_scaled = operation == ReduceOp::Avg || self.factor.is_some();
                let is_partial = is_scaled && !is_last;
                let sum = F16Sum {
                    is_scaled,
                    is_bounded: is_partial || operation == ReduceOp::Avg,
                    finish: if is_partial {
                        Finish::divide(float16::partial_scale(weight))
                    } else {
                        finish
                    },
                };
                float16::reduce_f16(loops, operands, operation, sum);
            }
            Scalar::Bf16 => float16::reduce_bf16(loops, operands, operation, finish),
            Scalar::I8 => integer::reduce::<i8, 64>(loops, operands, operation),
            Scalar::I16 => integer::reduce::<i16, 64>(loops, operands, operation),
            Scalar::I32 => integer::reduce::<i32, 32>(loops, operands, operation),
            Scalar::I64 => integer::reduce::<i64, 16>(loops, operands, operation),
            Scalar::U8 | Scalar::Bool => integer::reduce::<u8, 64>(loops, operands, operation),
            Scalar::U16 => integer::reduce::<u16, 64>(loops, operands, operation),
            Scalar::U32 => integer::reduce::<u32, 32>(loops, operands, operation),
            Scalar::U64 => integer::reduce::<u64, 16>(loops, operands, operation),
        }
    }

    /// What is done to the sum of all `ranks` ranks.
    #[inline]
    fn finish(&self, ranks: u32) -> Finish {
        match (self.operation, self.factor) {
            (ReduceOp::Avg, _) => Finish::divide(ranks),
            (_, factor) => factor.map_or(Finish::Keep, Finish::Multiply),
        }
    }
}
