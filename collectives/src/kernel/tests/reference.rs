//! What each kernel must compute, one element at a time, sharing no code with the kernels.

use half::{bf16, f16};

use super::Weights;
use crate::kernel::{ReduceOp, Scalar};

/// Elements travel through the tests as their bits, in the low end of a `u64`.
pub(super) fn reduce(scalar: Scalar, operation: ReduceOp, a: u64, b: u64, w: Weights) -> u64 {
    match scalar {
        Scalar::F32 | Scalar::F64 | Scalar::F16 | Scalar::Bf16 => {
            encode(scalar, float(scalar, operation, decode(scalar, a), decode(scalar, b), w))
        }
        Scalar::Bool => u64::from(boolean(operation, a == 1, b == 1)),
        _ => integer(scalar, operation, a, b),
    }
}

pub(super) fn mask(scalar: Scalar) -> u64 {
    if scalar == Scalar::Bool { 1 } else { u64::MAX >> (64 - 8 * scalar.size()) }
}

pub(super) fn decode(scalar: Scalar, bits: u64) -> f64 {
    match scalar {
        Scalar::F64 => f64::from_bits(bits),
        Scalar::F32 => f32::from_bits(bits as u32).into(),
        Scalar::F16 => f16::from_bits(bits as u16).into(),
        Scalar::Bf16 => bf16::from_bits(bits as u16).into(),
        _ => panic!("{scalar} is not a float"),
    }
}

pub(super) fn encode(scalar: Scalar, value: f64) -> u64 {
    let (nan, bits) = match scalar {
        Scalar::F64 => (0x7ff8 << 48, value.to_bits()),
        Scalar::F32 => (0x7fc0 << 16, (value as f32).to_bits().into()),
        Scalar::F16 => (0x7e00, f16::from_f32(value as f32).to_bits().into()),
        Scalar::Bf16 => (0x7fc0, bf16::from_f32(value as f32).to_bits().into()),
        _ => panic!("{scalar} is not a float"),
    };
    if value.is_nan() { nan } else { bits }
}

fn float(scalar: Scalar, operation: ReduceOp, a: f64, b: f64, w: Weights) -> f64 {
    // An f64 has over twice the digits of an f32, so rounding its result gives that of f32 arithmetic.
    let round = |value: f64| if scalar == Scalar::F64 { value } else { f64::from(value as f32) };
    let scale = |weight: u32| f64::from(weight).log2().ceil().exp2();
    let last = w.mine + w.theirs == w.ranks;
    match operation {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        ReduceOp::Avg if scalar == Scalar::F16 => {
            let sum = round(a * scale(w.mine) + b * scale(w.theirs));
            let value = sum / if last { f64::from(w.ranks) } else { scale(w.mine + w.theirs) };
            if value.is_finite() { value.clamp(-65504.0, 65504.0) } else { value }
        }
        ReduceOp::Avg if last => round(a + b) / f64::from(w.ranks),
        ReduceOp::Sum | ReduceOp::Avg => a + b,
        ReduceOp::Prod => a * b,
        ReduceOp::Min => std::cmp::min_by(a, b, f64::total_cmp),
        ReduceOp::Max => std::cmp::max_by(a, b, f64::total_cmp),
        _ => panic!("{scalar} has no {operation}"),
    }
}

fn integer(scalar: Scalar, operation: ReduceOp, a: u64, b: u64) -> u64 {
    let modulus = i128::from(mask(scalar)) + 1;
    let least = if scalar.name().starts_with('i') { -modulus / 2 } else { 0 };
    let wrap = |value: i128| (value - least).rem_euclid(modulus) + least;
    let (a, b) = (wrap(a.into()), wrap(b.into()));
    let value = match operation {
        ReduceOp::Avg => panic!("an average of integers has no kernel of its own"),
        ReduceOp::Sum => a + b,
        ReduceOp::Prod => a.wrapping_mul(b),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        ReduceOp::And => a & b,
        ReduceOp::Or => a | b,
        ReduceOp::Xor => a ^ b,
    };
    value as u64 & mask(scalar)
}

fn boolean(operation: ReduceOp, a: bool, b: bool) -> bool {
    match operation {
        ReduceOp::Min | ReduceOp::And => a && b,
        ReduceOp::Max | ReduceOp::Or => a || b,
        ReduceOp::Xor => a != b,
        _ => panic!("bool has no {operation}"),
    }
}
