//! The last step of a sum with a scale factor.

use half::{bf16, f16};

use super::float::canonical_f32;
use super::{Kernel, ReduceOp, Scalar, in_default_float_mode};

impl Kernel {
    /// The kernel that sums for [`scale`](Self::scale), or `None` if `scalar` is not a float. For f16
    /// it makes an average's partial sums instead, since the plain sum may overflow where the scaled
    /// one does not. It stops short of the division, which would round.
    pub fn for_scaling(scalar: Scalar) -> Option<Self> {
        match scalar {
            Scalar::F16 => Some(Self { divides: false, ..Self::new(scalar, ReduceOp::Avg).ok()? }),
            Scalar::F32 | Scalar::F64 | Scalar::Bf16 => Self::new(scalar, ReduceOp::Sum).ok(),
            _ => None,
        }
    }

    /// Turns this kernel's finished result over `ranks` ranks into `factor` times the sum.
    pub fn scale(&self, values: &mut [u8], factor: f64, ranks: u32) {
        in_default_float_mode(|| self.multiply(values, factor, ranks));
    }

    fn multiply(&self, values: &mut [u8], factor: f64, ranks: u32) {
        let factor = match self.scalar {
            Scalar::F16 => factor * f64::from(ranks.next_power_of_two()),
            _ => factor,
        };
        let narrow = factor as f32;
        match self.scalar {
            Scalar::F64 => map(values, |bytes| {
                let product = f64::from_ne_bytes(bytes) * factor;
                if product.is_nan() { f64::NAN } else { product }.to_ne_bytes()
            }),
            _ if narrow.is_normal() => self.map_as_f32(values, |value| value * narrow),
            // The factor is beyond the range of an f32, but the product may be within it.
            _ => self.map_as_f32(values, |value| (f64::from(value) * factor) as f32),
        }
    }

    fn map_as_f32(&self, values: &mut [u8], change: impl Fn(f32) -> f32) {
        let change = |value| canonical_f32(change(value));
        match self.scalar {
            Scalar::F32 => map(values, |bytes| change(f32::from_ne_bytes(bytes)).to_ne_bytes()),
            Scalar::Bf16 => map(values, |bytes| {
                bf16::from_f32(change(bf16::from_ne_bytes(bytes).to_f32())).to_ne_bytes()
            }),
            _ => map(values, |bytes| {
                f16::from_f32(change(f16::from_ne_bytes(bytes).to_f32())).to_ne_bytes()
            }),
        }
    }
}

fn map<const N: usize>(values: &mut [u8], change: impl Fn([u8; N]) -> [u8; N]) {
    for value in values.as_chunks_mut().0 {
        *value = change(*value);
    }
}
