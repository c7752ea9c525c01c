//! Reductions whose elements travel in a wider type, and are narrowed once at the end.

use bytemuck::Pod;

use super::float::canonical_f32;
use super::float16::{bf16_to_f32, f16_to_f32, f32_to_bf16, f32_to_f16};
use super::loops::Unaligned;
use super::{IntegerMean, Kernel, ReduceOp, Scalar, in_default_float_mode};

/// The conversions before and after such a reduction.
#[derive(Clone, Copy, Debug)]
pub enum Widening {
    /// An average of integers.
    Mean(IntegerMean),
    /// This kernel's [sum of f16 or bf16](Kernel::is_half_sum), by a schedule that would round it too often.
    Half(Kernel),
}

impl Widening {
    /// The size of an element once it has been widened.
    #[inline]
    pub fn wide_bytes(self) -> usize {
        match self {
            Self::Mean(mean) => mean.wide_bytes(),
            Self::Half(_) => size_of::<f32>(),
        }
    }

    /// The kernel that adds wide elements.
    pub fn kernel(self) -> Kernel {
        let scalar = if let Self::Mean(mean) = self { mean.sum_type() } else { Scalar::F32 };
        Kernel::new(scalar, ReduceOp::Sum).expect("every number has a sum")
    }

    /// Widens as many elements as both slices have, and returns the wide bytes written.
    pub fn widen(self, wide: &mut [u8], values: &[u8]) -> usize {
        let count = match self {
            Self::Mean(mean) => return mean.widen(wide, values),
            Self::Half(Kernel { scalar: Scalar::Bf16, .. }) => map(wide, values, bf16_to_f32),
            Self::Half(_) => in_default_float_mode(|| map(wide, values, f16_to_f32)),
        };
        count * self.wide_bytes()
    }

    /// Finishes as many totals of `ranks` ranks as both slices have, and returns the wide bytes read.
    pub fn narrow(self, results: &mut [u8], totals: &[u8], ranks: u32) -> usize {
        let kernel = match self {
            Self::Mean(mean) => return mean.divide(results, totals, ranks),
            Self::Half(kernel) => kernel,
        };
        let count = in_default_float_mode(|| {
            let finish = kernel.finish(ranks);
            let result = move |total: f32| canonical_f32(finish.f32([total])[0]);
            match kernel.scalar {
                Scalar::Bf16 => map(results, totals, |total| f32_to_bf16(result(total))),
                _ => map(results, totals, |total| f32_to_f16(result(total))),
            }
        });
        count * self.wide_bytes()
    }
}

/// Returns how many elements it has converted.
pub(super) fn map<A: Pod, B: Pod>(to: &mut [u8], from: &[u8], convert: impl Fn(A) -> B) -> usize {
    let to: &mut [Unaligned<B>] = bytemuck::cast_slice_mut(to);
    let from: &[Unaligned<A>] = bytemuck::cast_slice(from);
    to.iter_mut().zip(from).for_each(|(to, from)| to.0 = convert(from.0));
    to.len().min(from.len())
}
