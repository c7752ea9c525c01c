//! The loops compiled for AVX2 and F16C. All of the kernels' `unsafe` is here.

#![allow(unsafe_code)]

use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

use bytemuck::cast;

use super::loops::{Fold, Loops, Operands};

/// Proof that this CPU has AVX2 and F16C.
#[derive(Clone, Copy, Debug)]
pub(super) struct Avx2(());

impl Avx2 {
    #[inline]
    pub(super) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")).then_some(Self(()))
    }
}

impl Loops for Avx2 {
    #[inline]
    fn fold<F: Fold, const N: usize>(self, operands: Operands<'_>, fold: F) {
        // SAFETY: only `detect` makes an `Avx2`, and only on a CPU that has AVX2 and F16C.
        unsafe { fold_avx2::<F, N>(operands, fold) }
    }

    #[inline(always)]
    fn widen_f16<const N: usize>(self, halves: [u16; N]) -> [f32; N] {
        // SAFETY: as above.
        by_eights(
            halves,
            #[inline(always)]
            |eight| cast(unsafe { _mm256_cvtph_ps(cast(eight)) }),
        )
    }

    #[inline(always)]
    fn narrow_f16<const N: usize>(self, values: [f32; N]) -> [u16; N] {
        by_eights(
            values,
            #[inline(always)]
            |eight| {
                // SAFETY: as above.
                cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(eight)) })
            },
        )
    }
}

#[target_feature(enable = "avx2,f16c")]
fn fold_avx2<F: Fold, const N: usize>(operands: Operands<'_>, fold: F) {
    operands.fold::<F, N>(fold);
}

/// `N` is a multiple of 8, or less than 8.
#[inline(always)]
fn by_eights<A: Copy + Default, B: Copy + Default, const N: usize>(
    from: [A; N],
    convert: impl Fn([A; 8]) -> [B; 8],
) -> [B; N] {
    let (mut to, len) = ([B::default(); N], N.min(8));
    for index in 0..N.div_ceil(8) {
        let mut eight = [A::default(); 8];
        eight[..len].copy_from_slice(&from[8 * index..][..len]);
        to[8 * index..][..len].copy_from_slice(&convert(eight)[..len]);
    }
    to
}
