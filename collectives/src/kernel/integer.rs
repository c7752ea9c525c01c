//! Kernels for integers, and for `bool` as the integers 0 and 1.

use bytemuck::Pod;

use super::loops::{Loops, Operands};
use super::{Operation, Weights};

pub(super) fn reduce<T: Integer>(
    loops: impl Loops,
    operands: Operands<'_>,
    operation: Operation,
    weights: Weights,
) {
    match operation {
        Operation::Avg if weights.is_last() => {
            let divide = T::divider(weights.ranks);
            loops.zip(operands, move |a: T, b: T| divide(a.add(b)));
        }
        Operation::Sum | Operation::Avg => loops.zip(operands, T::add),
        Operation::Prod => loops.zip(operands, T::multiply),
        Operation::Min => loops.zip(operands, T::min),
        Operation::Max => loops.zip(operands, T::max),
        // The width makes no difference to these, so all types share the loops over bytes.
        Operation::And => loops.zip(operands, <u8 as std::ops::BitAnd>::bitand),
        Operation::Or => loops.zip(operands, <u8 as std::ops::BitOr>::bitor),
        Operation::Xor => loops.zip(operands, <u8 as std::ops::BitXor>::bitxor),
    }
}

/// Arithmetic that wraps.
pub(super) trait Integer: Pod + Ord {
    fn add(self, other: Self) -> Self;

    fn multiply(self, other: Self) -> Self;

    /// Division toward zero by `divisor`, which is at least 2 and may be beyond the type's range.
    fn divider(divisor: u32) -> impl Fn(Self) -> Self;
}

macro_rules! wrapping {
    () => {
        #[inline(always)]
        fn add(self, other: Self) -> Self {
            self.wrapping_add(other)
        }

        #[inline(always)]
        fn multiply(self, other: Self) -> Self {
            self.wrapping_mul(other)
        }
    };
}

macro_rules! integers {
    ($unsigned:ty, $signed:ty, $double:ty) => {
        impl Integer for $unsigned {
            wrapping!();

            // No vector instruction divides integers, so this is Granlund and Montgomery's exact
            // division by a multiplication and shifts. The multiplier has one bit more than the
            // type: `low` leaves that bit out, and adding the value itself makes up for it.
            fn divider(divisor: u32) -> impl Fn(Self) -> Self {
                let (low, shift) = match Self::try_from(u64::from(divisor)).ok() {
                    Some(divisor) => {
                        let log = (divisor - 1).ilog2() + 1;
                        let divisor = <$double>::from(divisor);
                        let low = (((1 << log) - divisor) << Self::BITS) / divisor + 1;
                        (low as Self, log - 1)
                    }
                    // Every quotient is zero.
                    None => (0, Self::BITS - 1),
                };
                move |value| {
                    let high = ((value as $double * low as $double) >> Self::BITS) as Self;
                    (high + ((value - high) >> 1)) >> shift
                }
            }
        }

        impl Integer for $signed {
            wrapping!();

            fn divider(divisor: u32) -> impl Fn(Self) -> Self {
                let divide = <$unsigned>::divider(divisor);
                move |value| {
                    let quotient = divide(value.unsigned_abs()) as Self;
                    if value < 0 { -quotient } else { quotient }
                }
            }
        }
    };
}

integers!(u8, i8, u16);
integers!(u16, i16, u32);
integers!(u32, i32, u64);
integers!(u64, i64, u128);
