//! Kernels for integers, and for `bool` as the integers 0 and 1.

use bytemuck::Pod;

use super::ReduceOp;
use super::loops::{Loops, Operands, exact};

/// `N` elements fill a few vectors.
pub(super) fn reduce<T: Integer, const N: usize>(
    loops: impl Loops,
    operands: Operands<'_>,
    operation: ReduceOp,
) {
    match operation {
        ReduceOp::Sum => loops.fold::<_, N>(operands, exact(T::add)),
        ReduceOp::Prod => loops.fold::<_, N>(operands, exact(T::multiply)),
        ReduceOp::Min => loops.fold::<_, N>(operands, exact(T::min)),
        ReduceOp::Max => loops.fold::<_, N>(operands, exact(T::max)),
        // The width makes no difference to these, so all types share the loops over bytes.
        ReduceOp::And => loops.fold::<_, 64>(operands, exact(<u8 as std::ops::BitAnd>::bitand)),
        ReduceOp::Or => loops.fold::<_, 64>(operands, exact(<u8 as std::ops::BitOr>::bitor)),
        ReduceOp::Xor => loops.fold::<_, 64>(operands, exact(<u8 as std::ops::BitXor>::bitxor)),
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
