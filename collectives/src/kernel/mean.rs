//! The average of integers, whose sum does not fit their own type.
//!
//! Each element is widened before it is sent, the wide sums are added up, and each total is divided
//! once. An element of up to 16 bits becomes a sum of 32 bits, and one of 32 bits a sum of 64. One of
//! 64 bits becomes two sums of 64, for its low and its high half, so that no carry joins them.

use super::float_mode::in_default_float_mode;
use super::widening::map;
use super::{ReduceOp, Scalar};

/// The conversions before and after the sum of an integer average. The sums have room for 32,768 ranks.
#[derive(Clone, Copy, Debug)]
pub struct IntegerMean(Scalar);

impl IntegerMean {
    /// `None` unless the pair is an average of integers.
    #[inline]
    pub fn of(scalar: Scalar, operation: ReduceOp) -> Option<Self> {
        use Scalar::{Bf16, Bool, F16, F32, F64};
        let is_integer = !matches!(scalar, F32 | F64 | F16 | Bf16 | Bool);
        (is_integer && operation == ReduceOp::Avg).then_some(Self(scalar))
    }

    /// The size of an element once it has been widened.
    pub fn wide_bytes(self) -> usize {
        (2 * self.0.size()).max(4)
    }

    /// The type as which wide elements are added.
    pub(super) fn sum_type(self) -> Scalar {
        if self.0.size() <= 2 { Scalar::U32 } else { Scalar::U64 }
    }

    /// Widens as many elements as both slices have, and returns the wide bytes written.
    pub fn widen(self, wide: &mut [u8], values: &[u8]) -> usize {
        let count = match self.0 {
            Scalar::I8 => map::<i8, i32>(wide, values, i32::from),
            Scalar::U8 => map::<u8, i32>(wide, values, i32::from),
            Scalar::I16 => map::<i16, i32>(wide, values, i32::from),
            Scalar::U16 => map::<u16, i32>(wide, values, i32::from),
            Scalar::I32 => map::<i32, i64>(wide, values, i64::from),
            Scalar::U32 => map::<u32, i64>(wide, values, i64::from),
            Scalar::I64 => map(wide, values, |value: i64| [value & 0xffff_ffff, value >> 32]),
            _ => map(wide, values, |value: u64| [value & 0xffff_ffff, value >> 32]),
        };
        count * self.wide_bytes()
    }

    /// Divides as many totals by `ranks` as both slices have, toward zero, and returns the wide bytes read.
    pub fn divide(self, means: &mut [u8], totals: &[u8], ranks: u32) -> usize {
        // Vector instructions divide only floats. A total is below 2^47, so an `f64` holds it exactly,
        // and no quotient is near enough to the next integer to be rounded to it.
        let mean = |total: f64| total / f64::from(ranks);
        let long_mean = |[low, high]: [i64; 2]| {
            ((i128::from(high) << 32) + i128::from(low)) / i128::from(ranks)
        };
        let count = in_default_float_mode(|| match self.0 {
            Scalar::I8 => map(means, totals, |total: i32| mean(total.into()) as i8),
            Scalar::U8 => map(means, totals, |total: i32| mean(total.into()) as u8),
            Scalar::I16 => map(means, totals, |total: i32| mean(total.into()) as i16),
            Scalar::U16 => map(means, totals, |total: i32| mean(total.into()) as u16),
            Scalar::I32 => map(means, totals, |total: i64| mean(total as f64) as i32),
            Scalar::U32 => map(means, totals, |total: i64| mean(total as f64) as u32),
            _ => map(means, totals, |total| long_mean(total) as u64),
        });
        count * self.wide_bytes()
    }
}
