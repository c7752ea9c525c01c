//! The last step of a sum with a scale factor.

use half::{bf16, f16};

use super::{Kernel, Operation, Scalar};

impl Kernel {
    /// The kernel that sums for [`scale`](Self::scale), or `None` if `scalar` is not a float. For f16
    /// it averages instead, since the plain sum may overflow where the scaled one does not.
    pub fn for_scaling(scalar: Scalar) -> Option<Self> {
        match scalar {
            Scalar::F16 => Self::new(scalar, Operation::Avg).ok(),
            Scalar::F32 | Scalar::F64 | Scalar::Bf16 => Self::new(scalar, Operation::Sum).ok(),
            _ => None,
        }
    }

    /// Turns this kernel's finished result over `ranks` ranks into `factor` times the sum.
    pub fn scale(&self, values: &mut [u8], factor: f64, ranks: u32) {
        let single = |value: f32, factor: f32| {
            Some(value * factor).filter(|x| !x.is_nan()).unwrap_or(f32::NAN)
        };
        match self.scalar {
            Scalar::F64 => map(values, |bytes| {
                let product = f64::from_ne_bytes(bytes) * factor;
                if product.is_nan() { f64::NAN } else { product }.to_ne_bytes()
            }),
            Scalar::F32 => {
                map(values, |bytes| single(f32::from_ne_bytes(bytes), factor as f32).to_ne_bytes())
            }
            Scalar::Bf16 => map(values, |bytes| {
                bf16::from_f32(single(bf16::from_ne_bytes(bytes).to_f32(), factor as f32))
                    .to_ne_bytes()
            }),
            _ => {
                let factor = (factor * f64::from(ranks)) as f32;
                map(values, |bytes| {
                    f16::from_f32(single(f16::from_ne_bytes(bytes).to_f32(), factor)).to_ne_bytes()
                });
            }
        }
    }
}

fn map<const N: usize>(values: &mut [u8], change: impl Fn([u8; N]) -> [u8; N]) {
    for value in values.as_chunks_mut().0 {
        *value = change(*value);
    }
}
