//! The compiler vectorises only optimised builds, so run these with `--release` as well.

mod cases;
mod many;
mod properties;
mod reference;

use super::{Kernel, Operand, ReduceOp, Scalar};

/// How many ranks' contributions each of two operands holds, and the size of the group.
#[derive(Clone, Copy, Debug)]
struct Weights {
    mine: u32,
    theirs: u32,
    ranks: u32,
}

fn reduce_two(
    kernel: Kernel,
    out: &mut [u8],
    mine: Option<&[u8]>,
    theirs: &[u8],
    weights: Weights,
) {
    let operands = [(mine, weights.mine), (Some(theirs), weights.theirs)];
    kernel.reduce(out, &operands.map(|(bytes, weight)| Operand { bytes, weight }), weights.ranks);
}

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
