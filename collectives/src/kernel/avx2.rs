//! The loops compiled for AVX2 and F16C. All of the kernels' `unsafe` is here.

#![allow(unsafe_code)]

use std::arch::x86_64::{__m128i, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

use bytemuck::{Pod, cast};

use super::loops::{Loops, Operands, Portable};

/// Proof that this CPU has AVX2 and F16C.
#[derive(Clone, Copy, Debug)]
pub(super) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")).then_some(Self(()))
    }
}

impl Loops for Avx2 {
    fn zip<T: Pod>(self, operands: Operands<'_>, combine: impl Fn(T, T) -> T) {
        // SAFETY: only `detect` makes an `Avx2`, and only on a CPU that has AVX2.
        unsafe { zip_avx2(operands, combine) }
    }

    fn zip_f16(self, operands: Operands<'_>, combine: impl Fn(f32, f32) -> f32) {
        // SAFETY: only `detect` makes an `Avx2`, and only on a CPU that has AVX2 and F16C.
        unsafe { zip_f16c(operands, combine) }
    }
}

#[target_feature(enable = "avx2")]
fn zip_avx2<T: Pod>(operands: Operands<'_>, combine: impl Fn(T, T) -> T) {
    operands.zip(combine);
}

#[target_feature(enable = "avx2,f16c")]
fn zip_f16c(operands: Operands<'_>, combine: impl Fn(f32, f32) -> f32) {
    let (vectors, rest) = operands.split_whole::<__m128i>();
    vectors.zip(|a: __m128i, b: __m128i| {
        let mut a: [f32; 8] = cast(_mm256_cvtph_ps(a));
        let b: [f32; 8] = cast(_mm256_cvtph_ps(b));
        for (a, b) in a.iter_mut().zip(b) {
            *a = combine(*a, b);
        }
        _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(a))
    });
    Portable.zip_f16(rest, combine);
}
