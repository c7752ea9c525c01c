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

    #[inline(always)]
    fn widen(self, halves: __m128i) -> [f32; 8] {
        // SAFETY: only `detect` makes an `Avx2`, and only on a CPU that has F16C.
        cast(unsafe { _mm256_cvtph_ps(halves) })
    }

    #[inline(always)]
    fn narrow(self, values: [f32; 8]) -> __m128i {
        // SAFETY: only `detect` makes an `Avx2`, and only on a CPU that has F16C.
        unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(values)) }
    }
}

impl Loops for Avx2 {
    fn zip<T: Pod>(self, operands: Operands<'_>, combine: impl Fn(T, T) -> T) {
        // SAFETY: only `detect` makes an `Avx2`, and only on a CPU that has AVX2 and F16C.
        unsafe { zip_avx2(operands, combine) }
    }

    fn zip_f16(self, operands: Operands<'_>, combine: impl Fn(f32, f32) -> f32 + Copy) {
        let (vectors, rest) = operands.split_whole::<__m128i>();
        self.zip(
            vectors,
            #[inline(always)]
            move |a, b| {
                let mut lanes = self.widen(a);
                for (a, b) in lanes.iter_mut().zip(self.widen(b)) {
                    *a = combine(*a, b);
                }
                self.narrow(lanes)
            },
        );
        Portable.zip_f16(rest, combine);
    }
}

#[target_feature(enable = "avx2,f16c")]
fn zip_avx2<T: Pod>(operands: Operands<'_>, combine: impl Fn(T, T) -> T) {
    operands.zip(combine);
}
