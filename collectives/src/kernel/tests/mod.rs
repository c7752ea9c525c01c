//! The compiler vectorises only optimised builds, so run these with `--release` as well.

mod cases;
mod properties;
mod reference;

use super::{Kernel, ReduceOp, Scalar, Weights};

/// The portable kernel, and the AVX2 one where the CPU has it.
fn versions(kernel: Kernel) -> Vec<Kernel> {
    #[cfg(target_arch = "x86_64")]
    if kernel.avx2.is_some() {
        return vec![Kernel { avx2: None, ..kernel }, kernel];
    }
    vec![kernel]
}

fn every_pair() -> impl Iterator<Item = Kernel> {
    Scalar::ALL.into_iter().flat_map(|scalar| {
        ReduceOp::ALL.into_iter().filter_map(move |operation| Kernel::new(scalar, operation).ok())
    })
}

fn last_of(ranks: u32) -> Weights {
    Weights { mine: ranks - 1, theirs: 1, ranks }
}

fn to_bytes(scalar: Scalar, elements: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(elements.len() * scalar.size());
    for &bits in elements {
        match scalar.size() {
            1 => bytes.push(bits as u8),
            2 => bytes.extend((bits as u16).to_ne_bytes()),
            4 => bytes.extend((bits as u32).to_ne_bytes()),
            _ => bytes.extend(bits.to_ne_bytes()),
        }
    }
    bytes
}
