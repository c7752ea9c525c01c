//! Kernels for f16 and bf16.
//!
//! The conversions are written here because those of the `half` crate branch, which keeps a loop
//! from being vectorised. The tests hold the two to the same results.

use super::float::canonical_f32;
use super::loops::{Loops, Operands};
use super::{ReduceOp, Weights};

const SIGN: u16 = 0x8000;
const F16_INFINITY: u16 = 0x7c00;
const F16_NAN: u16 = 0x7e00;
const BF16_INFINITY: u16 = 0x7f80;
const BF16_NAN: u16 = 0x7fc0;

const F16_MAX: f32 = half::f16::MAX.to_f32_const();
const F16_MIN_NORMAL: f32 = half::f16::MIN_POSITIVE.to_f32_const();
/// How many more bits of fraction an f32 has than an f16.
const F16_SHIFT: u32 = 13;
/// The difference of the two exponents' biases, in the position of an f32's exponent.
const F16_REBIAS: u32 = (127 - 15) << 23;

pub(super) fn reduce_f16(
    loops: impl Loops,
    operands: Operands<'_>,
    operation: ReduceOp,
    weights: Weights,
) {
    match operation {
        ReduceOp::Sum => loops.zip_f16(operands, |a, b| canonical_f32(a + b)),
        ReduceOp::Prod => loops.zip_f16(operands, |a, b| canonical_f32(a * b)),
        ReduceOp::Min => loops.zip(operands, |a, b| choose(a, b, i16::min, F16_INFINITY, F16_NAN)),
        ReduceOp::Max => loops.zip(operands, |a, b| choose(a, b, i16::max, F16_INFINITY, F16_NAN)),
        ReduceOp::Avg => average_f16(loops, operands, weights),
        ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => {
            unreachable!("Kernel::new refuses {operation} on floats")
        }
    }
}

pub(super) fn reduce_bf16(
    loops: impl Loops,
    operands: Operands<'_>,
    operation: ReduceOp,
    weights: Weights,
) {
    match operation {
        ReduceOp::Avg if weights.is_last() => {
            let ranks = weights.ranks as f32;
            zip_bf16(loops, operands, move |a, b| (a + b) / ranks);
        }
        ReduceOp::Sum | ReduceOp::Avg => zip_bf16(loops, operands, |a, b| a + b),
        ReduceOp::Prod => zip_bf16(loops, operands, |a, b| a * b),
        ReduceOp::Min => {
            loops.zip(operands, |a, b| choose(a, b, i16::min, BF16_INFINITY, BF16_NAN));
        }
        ReduceOp::Max => {
            loops.zip(operands, |a, b| choose(a, b, i16::max, BF16_INFINITY, BF16_NAN));
        }
        ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => {
            unreachable!("Kernel::new refuses {operation} on floats")
        }
    }
}

/// A partial sum of `w` contributions is stored divided by the least power of two that is at least
/// `w`. That is the least exact scaling that rules out overflow, and so loses the least to underflow.
fn average_f16(loops: impl Loops, operands: Operands<'_>, weights: Weights) {
    let scale = |weight: u32| u64::from(weight).next_power_of_two() as f32;
    let (mine, theirs) = (scale(weights.mine), scale(weights.theirs));
    if weights.is_last() {
        let ranks = weights.ranks as f32;
        loops.zip_f16(operands, move |a, b| keep_finite((a * mine + b * theirs) / ranks));
    } else {
        let down = scale(weights.total()).recip();
        let (mine, theirs) = (mine * down, theirs * down);
        loops.zip_f16(operands, move |a, b| keep_finite(a * mine + b * theirs));
    }
}

/// An average of finite values is within their range: only the roundings of earlier steps can take
/// it beyond the greatest f16, and they must not make it infinite.
#[inline(always)]
fn keep_finite(value: f32) -> f32 {
    let capped = if value < F16_MAX { value } else { F16_MAX };
    let capped = if capped > -F16_MAX { capped } else { -F16_MAX };
    if value.abs() < f32::INFINITY { capped } else { canonical_f32(value) }
}

/// Min and max need no conversion. With the magnitude of negative values inverted, floats sort as
/// signed integers do, and -0 comes just below +0.
#[inline(always)]
fn choose(a: u16, b: u16, pick: impl Fn(i16, i16) -> i16, infinity: u16, nan: u16) -> u16 {
    let flip = |bits: i16| bits ^ ((bits >> 15) & i16::MAX);
    let picked = flip(pick(flip(a as i16), flip(b as i16))) as u16;
    if (a & !SIGN).max(b & !SIGN) > infinity { nan } else { picked }
}

/// Takes elements two at a time, as the halves of a `u32`. A shift or a mask then converts each in
/// its place, and no shuffle is spent on widening and narrowing.
fn zip_bf16(loops: impl Loops, operands: Operands<'_>, combine: impl Fn(f32, f32) -> f32) {
    const UPPER: u32 = 0xffff_0000;
    let upper = move |a: u32, b: u32| {
        let bits = canonical_f32(combine(f32::from_bits(a), f32::from_bits(b))).to_bits();
        round_to_even(bits, 16) & UPPER
    };
    let (pairs, last) = operands.split_whole::<u32>();
    last.zip(|a: u16, b: u16| (upper(u32::from(a) << 16, u32::from(b) << 16) >> 16) as u16);
    loops.zip(
        pairs,
        #[inline(always)]
        move |a: u32, b: u32| upper(a & UPPER, b & UPPER) | (upper(a << 16, b << 16) >> 16),
    );
}

#[inline(always)]
pub(super) fn f16_to_f32(bits: u16) -> f32 {
    let rebiased = (u32::from(bits & !SIGN) << F16_SHIFT) + F16_REBIAS;
    // A subnormal is read as if it had the least exponent and a leading one, which is then taken off.
    let subnormal = f32::from_bits(rebiased + (1 << 23)) - F16_MIN_NORMAL;
    let magnitude = match bits & F16_INFINITY {
        0 => subnormal.to_bits(),
        F16_INFINITY => rebiased + F16_REBIAS,
        _ => rebiased,
    };
    f32::from_bits(magnitude | (u32::from(bits & SIGN) << 16))
}

/// Rounds to nearest even. A NaN keeps its sign and loses its payload.
#[inline(always)]
pub(super) fn f32_to_f16(value: f32) -> u16 {
    let magnitude = value.abs();
    // Just above 0.5, f32s are as far apart as f16 subnormals, so the addition does the rounding.
    let subnormal = (magnitude + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
    let normal =
        round_to_even(magnitude.to_bits(), F16_SHIFT).wrapping_sub(F16_REBIAS) >> F16_SHIFT;
    let bits = if magnitude < F16_MIN_NORMAL { subnormal } else { normal.min(F16_INFINITY.into()) };
    let bits = if value.is_nan() { F16_NAN.into() } else { bits };
    (bits | ((value.to_bits() >> 16) & u32::from(SIGN))) as u16
}

/// Adds what turns cutting off the lowest `dropped` bits into rounding to nearest even.
#[inline(always)]
fn round_to_even(bits: u32, dropped: u32) -> u32 {
    let odd = (bits >> dropped) & 1;
    bits.wrapping_add((1 << (dropped - 1)) - 1 + odd)
}
