//! The types of element that can be measured.

use crate::{Element, bf16, f16};

/// A type seen as a range of integers, in which arithmetic is exact in any order.
pub trait Number: Element + bytemuck::Pod {
    /// Every integer from zero to this one has an exact value, as has its negation if `SIGNED`.
    const LIMIT: i64;
    const SIGNED: bool;
    const FLOAT: bool;

    fn from_i64(value: i64) -> Self;
}

/// Code that is generic over the type, to be run for one that is chosen at run time.
pub trait ForType {
    type Output;

    fn run<T: Number>(self) -> Self::Output;
}

macro_rules! data_types {
    ($($name:ident: $kind:ident $type:ty,)*) => {
        #[derive(Clone, Copy, clap::ValueEnum)]
        pub enum DataType {
            $($name,)*
        }

        impl DataType {
            pub fn bytes(self) -> usize {
                match self {
                    $(Self::$name => size_of::<$type>(),)*
                }
            }

            pub fn dispatch<F: ForType>(self, code: F) -> F::Output {
                match self {
                    $(Self::$name => code.run::<$type>(),)*
                }
            }
        }

        $(impl Number for $type {
            number!($kind);
        })*
    };
}

macro_rules! number {
    (integer) => {
        const LIMIT: i64 = i64::MAX >> (64 - Self::BITS).saturating_sub(!Self::SIGNED as u32);
        const SIGNED: bool = Self::MIN != 0;
        const FLOAT: bool = false;

        fn from_i64(value: i64) -> Self {
            value as Self
        }
    };
    (float) => {
        number!(float, |value| value as Self);
    };
    (half) => {
        number!(float, |value| Self::from_f32(value as f32));
    };
    (float, |$value:ident| $convert:expr) => {
        const LIMIT: i64 = 1 << Self::MANTISSA_DIGITS;
        const SIGNED: bool = true;
        const FLOAT: bool = true;

        fn from_i64($value: i64) -> Self {
            $convert
        }
    };
}

data_types! {
    Int8: integer i8,
    Uint8: integer u8,
    Int32: integer i32,
    Uint32: integer u32,
    Int64: integer i64,
    Uint64: integer u64,
    Half: half f16,
    Bfloat16: half bf16,
    Float: float f32,
    Double: float f64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_those_of_the_types() {
        assert_eq!([i8::LIMIT, u8::LIMIT, f16::LIMIT, bf16::LIMIT], [127, 255, 2048, 256]);
        assert_eq!([i64::LIMIT, u64::LIMIT, f32::LIMIT], [i64::MAX, i64::MAX, 1 << 24]);
    }
}
