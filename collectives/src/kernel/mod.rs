//! Reduction kernels: `out[i] = mine[i] ∘ theirs[i]` over bytes of any alignment.
//!
//! Ranks with different CPUs compute the same element redundantly and must end with the same bits.
//! So a result depends neither on the order of the two operands, nor on whether it is computed in
//! place, nor on the instruction set:
//!
//! - A NaN result is always the positive quiet NaN with no payload. One NaN wins in min and max,
//!   and -0 is less than +0.
//! - f16 and bf16 are computed in f32, and rounded to nearest even once per reduction.
//! - Integer sums and products wrap. An average of integers is a sum of wider ones: see [`IntegerMean`].
//! - An average of floats is a sum until a block's last reduction, which also divides by the size of
//!   the group. The partial sums of an f16 average are stored scaled down, so that they cannot
//!   overflow, and mean nothing without their [`Weights`].
//! - The kernels run in the default floating-point mode, whatever the thread's own is.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod float;
mod float16;
mod float_mode;
mod integer;
mod loops;
mod mean;
mod pair;
mod scale;
#[cfg(test)]
mod tests;

pub use float_mode::in_default_float_mode;
use loops::{Loops, Operands, Portable};
pub use mean::IntegerMean;
pub use pair::{ReduceOp, Scalar, Unsupported};

/// One operation on one type, with the fastest instructions that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    scalar: Scalar,
    operation: ReduceOp,
    /// Whether an average's last reduction divides. If not, its result is a partial sum too.
    divides: bool,
    #[cfg(target_arch = "x86_64")]
    avx2: Option<avx2::Avx2>,
}

impl Kernel {
    /// Chooses the kernel for a pair. It is cheap enough for every call, and does not allocate. For an
    /// average of integers, it is the kernel that adds their [widened](IntegerMean::widen) forms.
    ///
    /// # Errors
    ///
    /// If the pair makes no sense: a bitwise operation on floats, or arithmetic on `bool`.
    pub fn new(scalar: Scalar, operation: ReduceOp) -> Result<Self, Unsupported> {
        if !scalar.operations().contains(&operation) {
            return Err(Unsupported { scalar, operation });
        }
        let (scalar, operation) = IntegerMean::of(scalar, operation)
            .map_or((scalar, operation), |mean| (mean.sum_type(), ReduceOp::Sum));
        Ok(Self {
            scalar,
            operation,
            divides: true,
            #[cfg(target_arch = "x86_64")]
            avx2: avx2::Avx2::detect(),
        })
    }

    /// Sets `out[i] = mine[i] ∘ theirs[i]`. With `mine: None`, `out` is also the left operand.
    ///
    /// The slices may have any alignment. Only an average reads `weights`. Every byte of a `bool`
    /// operand must already have been checked to be 0 or 1.
    ///
    /// # Panics
    ///
    /// If the lengths differ, or are not a whole number of elements.
    pub fn reduce(&self, out: &mut [u8], mine: Option<&[u8]>, theirs: &[u8], weights: Weights) {
        let operands = Operands::new(out, mine, theirs, self.scalar.size());
        let weights = if self.divides { weights } else { Weights { ranks: u32::MAX, ..weights } };
        in_default_float_mode(|| {
            #[cfg(target_arch = "x86_64")]
            if let Some(avx2) = self.avx2 {
                return self.dispatch(avx2, operands, weights);
            }
            self.dispatch(Portable, operands, weights);
        });
    }

    fn dispatch(&self, loops: impl Loops, operands: Operands<'_>, weights: Weights) {
        let operation = self.operation;
        match self.scalar {
            Scalar::F32 => float::reduce_f32(loops, operands, operation, weights),
            Scalar::F64 => float::reduce_f64(loops, operands, operation, weights),
            Scalar::F16 => float16::reduce_f16(loops, operands, operation, weights),
            Scalar::Bf16 => float16::reduce_bf16(loops, operands, operation, weights),
            Scalar::I8 => integer::reduce::<i8>(loops, operands, operation),
            Scalar::I16 => integer::reduce::<i16>(loops, operands, operation),
            Scalar::I32 => integer::reduce::<i32>(loops, operands, operation),
            Scalar::I64 => integer::reduce::<i64>(loops, operands, operation),
            Scalar::U8 | Scalar::Bool => integer::reduce::<u8>(loops, operands, operation),
            Scalar::U16 => integer::reduce::<u16>(loops, operands, operation),
            Scalar::U32 => integer::reduce::<u32>(loops, operands, operation),
            Scalar::U64 => integer::reduce::<u64>(loops, operands, operation),
        }
    }
}

/// How many ranks' contributions each operand holds, and the size of the group.
///
/// Each operand holds at least one, and together they hold at most `ranks`.
#[derive(Clone, Copy, Debug)]
pub struct Weights {
    /// The contributions in the left operand.
    pub mine: u32,
    /// The contributions in the right operand.
    pub theirs: u32,
    /// The size of the group.
    pub ranks: u32,
}

impl Weights {
    /// Whether the result holds every rank's contribution. Whatever is applied once to a whole
    /// sum, as the average's division is, belongs to this reduction.
    fn is_last(self) -> bool {
        debug_assert!(self.mine > 0 && self.theirs > 0 && self.total() <= self.ranks, "{self:?}");
        self.total() == self.ranks
    }

    fn total(self) -> u32 {
        self.mine + self.theirs
    }
}
