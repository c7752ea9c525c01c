//! What is done to a sum of floats before it is rounded to its own type.

use super::loops::map;

/// The last step of a reduction.
#[derive(Clone, Copy, Debug)]
pub(super) enum Finish {
    Keep,
    Divide(u32),
    Multiply(f64),
}

impl Finish {
    /// Multiplying is quicker, and gives the same result if the divisor is a power of two.
    #[inline]
    pub(super) fn divide(divisor: u32) -> Self {
        match divisor.is_power_of_two() {
            true => Self::Multiply(f64::from(divisor).recip()),
            false => Self::Divide(divisor),
        }
    }

    #[inline(always)]
    pub(super) fn f32<const N: usize>(self, sums: [f32; N]) -> [f32; N] {
        match self {
            Self::Keep => sums,
            Self::Divide(divisor) => map(sums, |sum| sum / divisor as f32),
            Self::Multiply(factor) if (factor as f32).is_normal() => {
                map(sums, |sum| sum * factor as f32)
            }
            // The factor is beyond the range of an f32, but the product may be within it.
            Self::Multiply(factor) => map(sums, |sum| (f64::from(sum) * factor) as f32),
        }
    }

    #[inline(always)]
    pub(super) fn f64<const N: usize>(self, sums: [f64; N]) -> [f64; N] {
        match self {
            Self::Keep => sums,
            Self::Divide(divisor) => map(sums, |sum| sum / f64::from(divisor)),
            Self::Multiply(factor) => map(sums, |sum| sum * factor),
        }
    }
}
