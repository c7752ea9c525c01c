//! The types that buffers can hold.

use std::any::TypeId;

use bytemuck::{CheckedBitPattern, NoUninit};
use half::{bf16, f16};
use ringway_collectives::Content;
use ringway_collectives::kernel::Scalar;
use ringway_engine::Check;

/// A type that can be sent as its bytes: every [`Element`], and any type of up to 64 KiB that has
/// [`bytemuck`]'s `Pod`, or else its `NoUninit` and `CheckedBitPattern`. A peer's bytes are checked
/// before they become a value of the latter sort, such as a `bool`.
///
/// ```
/// use ringway::bytemuck::{Pod, Zeroable};
///
/// #[repr(C)]
/// #[derive(Clone, Copy, Pod, Zeroable)]
/// #[bytemuck(crate = "ringway::bytemuck")] // unless you depend on bytemuck yourself
/// struct Progress {
///     step: u64,
///     loss: f64,
/// }
///
/// let world = ringway::Group::from_env()?;
/// world.broadcast(&mut [Progress { step: 7, loss: 0.25 }], 0)?;
/// # Ok::<(), ringway::Error>(())
/// ```
pub trait Plain: NoUninit + CheckedBitPattern + Send + Sync {}

impl<T: NoUninit + CheckedBitPattern + Send + Sync> Plain for T {}

/// A type that can be reduced: the floats with [`f16`](struct@f16) and [`bf16`], the integers of 8
/// to 64 bits, and `bool`. It cannot be implemented elsewhere.
///
/// ```
/// use ringway::{Element, Group, Op};
///
/// fn largest<T: Element>(group: &Group, value: T) -> ringway::Result<T> {
///     let mut values = [value];
///     group.all_reduce(&mut values, Op::Max)?;
///     Ok(values[0])
/// }
///
/// assert_eq!(largest(&Group::from_env()?, 3u8)?, 3);
/// # Ok::<(), ringway::Error>(())
/// ```
pub trait Element: Plain + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $scalar:ident),*) => {
        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {}
        )*

        /// The name of `T`, if it is an element. The comparisons fold away at compile time.
        fn scalar<T: 'static>() -> Option<Scalar> {
            $(if TypeId::of::<T>() == TypeId::of::<$type>() {
                return Some(Scalar::$scalar);
            })*
            None
        }
    };
}

elements! {
    f32 => F32, f64 => F64, f16 => F16, bf16 => Bf16,
    i8 => I8, i16 => I16, i32 => I32, i64 => I64, isize => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64, usize => U64,
    bool => Bool
}

/// Describes `count` values of `T` to the engine.
pub(crate) fn content<T: Plain>(count: usize) -> Content {
    match size_of::<T>() {
        0 => Content::NOTHING,
        element_bytes => Content { scalar: scalar::<T>(), format: None, element_bytes, count },
    }
}

/// The check that a peer's bytes must pass to become values of `T`, or `None` if any bytes are valid.
pub(crate) fn check<T: Plain>() -> Option<Check> {
    // `Bits` accepts any bit pattern, so a type that is its own `Bits` does too.
    (TypeId::of::<T>() != TypeId::of::<T::Bits>()).then_some(|bytes| {
        let valid = |value| bytemuck::checked::try_pod_read_unaligned::<T>(value).is_ok();
        bytes.chunks_exact(size_of::<T>().max(1)).all(valid)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_types_with_invalid_values_are_checked() {
        assert!(check::<f32>().is_none() && check::<[u8; 3]>().is_none());
        let (bools, chars) = (check::<bool>().unwrap(), check::<char>().unwrap());
        assert!(bools(&[0, 1, 1]) && !bools(&[0, 2, 1]));
        assert!(chars(&0x41u32.to_le_bytes()) && !chars(&0xd800u32.to_le_bytes()));
    }
}
