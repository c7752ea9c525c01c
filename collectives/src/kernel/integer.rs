//! Kernels for integers, and for `bool` as the integers 0 and 1.

use bytemuck::Pod;

use super::ReduceOp;
use super::loops::{Loops, Operands};

pub(super) fn reduce<T: Integer>(loops: impl Loops, operands: Operands<'_>, operation: ReduceOp) {
    match operation {
        ReduceOp::Sum => loops.zip(operands, T::add),
        ReduceOp::Prod => loops.zip(operands, T::multiply),
        ReduceOp::Min => loops.zip(operands, T::min),
        ReduceOp::Max => loops.zip(operands, T::max),
        // The width makes no difference to these, so all types share the loops over bytes.
        ReduceOp::And => loops.zip(operands, <u8 as std::ops::BitAnd>::bitand),
        ReduceOp::Or => loops.zip(operands, <u8 as std::ops::BitOr>::bitor),
        ReduceOp::Xor => loops.zip(operands, <u8 as std::ops::BitXor>::bitxor),
        ReduceOp::Avg => unreachable!("Kernel::new makes it a sum of wider elements"),
    }
}

/// Arithmetic that wraps.
pub(super) trait Integer: Pod + Ord {
    fn add(self, other: Self) -> Self;

    fn multiply(self, other: Self) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Integer for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
        }
    )*};
}

integers!(u8, i8, u16, i16, u32, i32, u64, i64);
