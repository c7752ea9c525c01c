//! The types of tensors' elements.

use pyo3::prelude::*;
use ringway::ByteFormat;

/// The types from `Bool` on travel as bytes. `Bool` does because an uninitialised tensor of bools holds bytes
/// other than 0 and 1.
#[pyclass(frozen, from_py_object, rename_all = "UPPERCASE")]
#[derive(Clone, Copy)]
pub(crate) enum Element {
    F16,
    Bf16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Bool,
    F8E4M3Fn,
    F8E4M3Fnuz,
    F8E5M2,
    F8E5M2Fnuz,
    F8E8M0Fnu,
    F4E2M1FnX2,
    Other,
}

impl Element {
    /// What its bytes stand for, if it travels as bytes.
    pub(crate) fn format(self) -> Option<ByteFormat> {
        Some(match self {
            Self::Bool => ByteFormat::Bool,
            Self::F8E4M3Fn => ByteFormat::F8E4M3Fn,
            Self::F8E4M3Fnuz => ByteFormat::F8E4M3Fnuz,
            Self::F8E5M2 => ByteFormat::F8E5M2,
            Self::F8E5M2Fnuz => ByteFormat::F8E5M2Fnuz,
            Self::F8E8M0Fnu => ByteFormat::F8E8M0Fnu,
            Self::F4E2M1FnX2 => ByteFormat::F4E2M1FnX2,
            Self::Other => ByteFormat::Other,
            _ => return None,
        })
    }
}

/// Evaluates `$body` with `$T` as the type that `$element` travels as.
macro_rules! with_type {
    ($element:expr, $T:ident => $body:expr) => {
        with_type!(
            $element, $T => $body; F16: ringway::f16, Bf16: ringway::bf16, F32: f32, F64: f64,
            I8: i8, I16: i16, I32: i32, I64: i64, U16: u16, U32: u32, U64: u64
        )
    };
    ($element:expr, $T:ident => $body:expr; $($name:ident: $type:ty),*) => {
        match $element {
            $(Element::$name => {
                type $T = $type;
                $body
            })*
            _ => {
                type $T = u8;
                $body
            }
        }
    };
}

pub(crate) use with_type;
