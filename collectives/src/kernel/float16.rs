//! Kernels for f16 and bf16.
//!
//! The conversions are written here because those of the `half` crate branch, which keeps a loop
//! from being vectorised. The tests hold the two to the same results.

use super::ReduceOp;
use super::finish::Finish;
use super::float::canonical_f32;
use super::loops::{Fold, Loops, Operands, Unaligned, exact, map};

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

/// The bits of a bf16 within an f32.
const UPPER: u32 = 0xffff_0000;

/// A sum that `is_scaled` has its partial sums stored divided by their [`partial_scale`].
#[derive(Clone, Copy)]
pub(super) struct F16Sum {
    pub(super) is_scaled: bool,
    /// Whether the result of finite operands must be finite.
    pub(super) is_bounded: bool,
    pub(super) finish: Finish,
}

pub(super) fn reduce_f16(
    loops: impl Loops,
    operands: Operands<'_>,
    operation: ReduceOp,
    sum: F16Sum,
) {
    match operation {
        ReduceOp::Sum | ReduceOp::Avg => loops.fold::<_, 32>(operands, F16::<_, false>(loops, sum)),
        ReduceOp::Prod => loops.fold::<_, 32>(operands, F16::<_, true>(loops, sum)),
        _ => reduce_by_order(loops, operands, operation, F16_INFINITY, F16_NAN),
    }
}

pub(super) fn reduce_bf16(
    loops: impl Loops,
    operands: Operands<'_>,
    operation: ReduceOp,
    finish: Finish,
) {
    match operation {
        ReduceOp::Sum | ReduceOp::Avg => loops.fold::<_, 32>(operands, Bf16::<false>(finish)),
        ReduceOp::Prod => loops.fold::<_, 32>(operands, Bf16::<true>(finish)),
        _ => reduce_by_order(loops, operands, operation, BF16_INFINITY, BF16_NAN),
    }
}

fn reduce_by_order(
    loops: impl Loops,
    operands: Operands<'_>,
    operation: ReduceOp,
    infinity: u16,
    nan: u16,
) {
    match operation {
        ReduceOp::Min => {
            loops.fold::<_, 64>(operands, exact(move |a, b| choose(a, b, i16::min, infinity, nan)))
        }
        ReduceOp::Max => {
            loops.fold::<_, 64>(operands, exact(move |a, b| choose(a, b, i16::max, infinity, nan)))
        }
        _ => unreachable!("Kernel::new refuses {operation} on floats"),
    }
}

/// The least power of two that is at least the number of contributions. That is the least exact scaling that rules out
/// overflow, and so loses the least to underflow.
#[inline(always)]
pub(super) fn partial_scale(weight: u32) -> u32 {
    weight.next_power_of_two()
}

#[derive(Clone, Copy)]
struct F16<L, const MULTIPLIES: bool>(L, F16Sum);

impl<L: Loops, const MULTIPLIES: bool> Fold for F16<L, MULTIPLIES> {
    type Element = u16;
    type Lane = f32;

    #[inline(always)]
    fn load<const N: usize>(self, elements: [u16; N], weight: u32) -> [f32; N] {
        let lanes = self.0.widen_f16(elements);
        if weight == 1 || !self.1.is_scaled {
            return lanes;
        }
        let scale = partial_scale(weight) as f32;
        map(lanes, |lane| lane * scale)
    }

    #[inline(always)]
    fn combine(self, left: f32, right: f32) -> f32 {
        if MULTIPLIES { left * right } else { left + right }
    }

    #[inline(always)]
    fn store<const N: usize>(self, lanes: [f32; N]) -> [u16; N] {
        let lanes = self.1.finish.f32(lanes);
        self.0.narrow_f16(if self.1.is_bounded {
            map(lanes, keep_finite)
        } else {
            map(lanes, canonical_f32)
        })
    }
}

/// Takes elements two at a time, as the halves of a `u32`. A shift or a mask then converts each in its place, and no
/// shuffle is spent on widening and narrowing. So the lanes hold the even elements, and then the odd ones.
#[derive(Clone, Copy)]
struct Bf16<const MULTIPLIES: bool>(Finish);

impl<const MULTIPLIES: bool> Fold for Bf16<MULTIPLIES> {
    type Element = u16;
    type Lane = f32;

    #[inline(always)]
    fn load<const N: usize>(self, elements: [u16; N], _: u32) -> [f32; N] {
        let mut lanes = [bf16_to_f32(elements[0]); N];
        let pairs: &[Unaligned<u32>] = bytemuck::cast_slice(&elements[..N / 2 * 2]);
        for index in 0..N / 2 {
            lanes[index] = f32::from_bits(pairs[index].0 << 16);
            lanes[N / 2 + index] = f32::from_bits(pairs[index].0 & UPPER);
        }
        lanes
    }

    #[inline(always)]
    fn combine(self, left: f32, right: f32) -> f32 {
        if MULTIPLIES { left * right } else { left + right }
    }

    #[inline(always)]
    fn store<const N: usize>(self, lanes: [f32; N]) -> [u16; N] {
        let rounded =
            map(self.0.f32(lanes), |lane| round_to_even(canonical_f32(lane).to_bits(), 16));
        let mut elements = [(rounded[0] >> 16) as u16; N];
        let pairs: &mut [Unaligned<u32>] = bytemuck::cast_slice_mut(&mut elements[..N / 2 * 2]);
        for index in 0..N / 2 {
            pairs[index].0 = rounded[index] >> 16 | rounded[N / 2 + index] & UPPER;
        }
        elements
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

#[inline(always)]
pub(super) fn bf16_to_f32(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds to nearest even. Any NaN must be the canonical one.
#[inline(always)]
pub(super) fn f32_to_bf16(value: f32) -> u16 {
    (round_to_even(value.to_bits(), 16) >> 16) as u16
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
