//! The types of other frameworks that travel as bytes.

use crate::kernel::Scalar;

/// What a buffer of `u8` stands for. Ranks whose formats differ in a call get the error of ranks whose
/// types differ. The format changes nothing else: the bytes are moved and reduced as `u8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum ByteFormat {
    /// Truth values. It matches Rust's `bool`, but the bytes are not checked to be 0 or 1.
    Bool = Scalar::Bool as u8,
    /// PyTorch's `float8_e4m3fn`.
    F8E4M3Fn = 64,
    /// PyTorch's `float8_e4m3fnuz`.
    F8E4M3Fnuz,
    /// PyTorch's `float8_e5m2`.
    F8E5M2,
    /// PyTorch's `float8_e5m2fnuz`.
    F8E5M2Fnuz,
    /// PyTorch's `float8_e8m0fnu`.
    F8E8M0Fnu,
    /// PyTorch's `float4_e2m1fn_x2`, which has two values in a byte.
    F4E2M1FnX2,
    /// Any other type that is not `u8`.
    Other,
}

impl ByteFormat {
    /// The name of the format with this code, unless it is that of a [`Scalar`].
    pub fn name_of(code: u8) -> Option<&'static str> {
        let names = [
            (Self::F8E4M3Fn, "float8_e4m3fn"),
            (Self::F8E4M3Fnuz, "float8_e4m3fnuz"),
            (Self::F8E5M2, "float8_e5m2"),
            (Self::F8E5M2Fnuz, "float8_e5m2fnuz"),
            (Self::F8E8M0Fnu, "float8_e8m0fnu"),
            (Self::F4E2M1FnX2, "float4_e2m1fn_x2"),
            (Self::Other, "bytes of another type"),
        ];
        names.into_iter().find(|(format, _)| *format as u8 == code).map(|(_, name)| name)
    }
}
