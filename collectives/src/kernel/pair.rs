//! The types, the operations, and which pairs of them make sense.

use std::fmt;

/// The type of a buffer's elements. Its discriminant is its code in frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Scalar {
    /// `f32`.
    F32 = 1,
    /// `f64`.
    F64,
    /// IEEE 754 half precision.
    F16,
    /// bfloat16, the upper half of an `f32`.
    Bf16,
    /// `i8`.
    I8,
    /// `i16`.
    I16,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// `u8`.
    U8,
    /// `u16`.
    U16,
    /// `u32`.
    U32,
    /// `u64`.
    U64,
    /// One byte, 0 or 1.
    Bool,
}

impl Scalar {
    /// Every type, in order of code.
    pub const ALL: [Self; 13] = [
        Self::F32,
        Self::F64,
        Self::F16,
        Self::Bf16,
        Self::I8,
        Self::I16,
        Self::I32,
        Self::I64,
        Self::U8,
        Self::U16,
        Self::U32,
        Self::U64,
        Self::Bool,
    ];

    /// The size of one element, in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// The name as Rust spells it: `"f32"`, `"bool"`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::U16 => "u16",
            Self::U32 => "u32",
            Self::U64 => "u64",
            Self::Bool => "bool",
        }
    }

    /// The inverse of `scalar as u8`.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&scalar| scalar as u8 == code)
    }

    #[inline]
    pub(super) fn operations(self) -> &'static [ReduceOp] {
        use ReduceOp::{And, Avg, Max, Min, Or, Prod, Sum, Xor};
        match self {
            Self::F32 | Self::F64 | Self::F16 | Self::Bf16 => &[Sum, Prod, Min, Max, Avg],
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => &ReduceOp::ALL,
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => &ReduceOp::ALL,
            Self::Bool => &[Min, Max, And, Or, Xor],
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How elements are combined. Its discriminant is its code in frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum = 1,
    /// The product. Integers wrap.
    Prod,
    /// The least. One NaN wins, and -0 is less than +0.
    Min,
    /// The greatest. One NaN wins, and +0 is greater than -0.
    Max,
    /// The sum divided by the size of the group. For integers, the true mean rounded toward zero.
    Avg,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
}

impl ReduceOp {
    /// Every operation, in order of code.
    pub const ALL: [Self; 8] =
        [Self::Sum, Self::Prod, Self::Min, Self::Max, Self::Avg, Self::And, Self::Or, Self::Xor];

    /// The name in lower case: `"sum"`, `"xor"`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Prod => "prod",
            Self::Min => "min",
            Self::Max => "max",
            Self::Avg => "avg",
            Self::And => "and",
            Self::Or => "or",
            Self::Xor => "xor",
        }
    }

    /// The inverse of `operation as u8`.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&operation| operation as u8 == code)
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// An operation that a type does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unsupported {
    /// The type of the elements.
    pub scalar: Scalar,
    /// The operation that was asked of it.
    pub operation: ReduceOp,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scalar, operation } = self;
        let names: Vec<_> = scalar.operations().iter().map(|known| known.name()).collect();
        write!(f, "{scalar} has no `{operation}` operation; it has: {}", names.join(", "))
    }
}

impl std::error::Error for Unsupported {}
