//! Every version and form of every kernel gives the bits of the reference.

use half::f16;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::reference::{self, encode, mask};
use super::{Weights, every_pair, last_of, reduce_two, to_bytes, versions};
use crate::kernel::float16::{f16_to_f32, f32_to_f16};
use crate::kernel::{IntegerMean, Kernel, ReduceOp, Scalar};

const MOST_RANKS: u32 = 1 << 20;
const LINE_BYTES: usize = 64;

#[test]
fn any_values_weights_and_alignments() {
    for kernel in every_pair() {
        let elements = vec((element(kernel.scalar), element(kernel.scalar)), 0..300);
        let offsets = [0..LINE_BYTES, 0..LINE_BYTES, 0..LINE_BYTES];
        for_all(24, (elements, weights(), offsets), |(elements, weights, offsets)| {
            check(kernel, &elements, weights, offsets);
        });
    }
}

#[test]
fn every_two_special_values() {
    for kernel in every_pair() {
        let values = special(kernel.scalar);
        let elements: Vec<_> =
            values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))).collect();
        for weights in [last_of(2), last_of(3), Weights { mine: 5, theirs: 2, ranks: 9 }] {
            check(kernel, &elements, weights, [0; 3]);
        }
    }
}

#[test]
fn every_short_length_and_every_misalignment() {
    for kernel in every_pair() {
        let elements = scattered(kernel.scalar, 5000);
        for len in 0..=160 / kernel.scalar.size() {
            check(kernel, &elements[..len], last_of(3), [len, 3 * len, 5 * len]);
        }
        for offset in 0..LINE_BYTES {
            let elements = &elements[..264 / kernel.scalar.size()];
            check(kernel, elements, last_of(3), [offset, 3 * offset + 1, 5 * offset + 2]);
        }
        for offset in [0, 1, 8, 16, 63] {
            check(kernel, &elements, last_of(3), [offset, 0, 7]);
        }
    }
}

#[test]
fn integer_averages_are_exact_at_the_extremes_and_on_both_sides_of_a_multiple() {
    let integers = Scalar::ALL.into_iter().filter(|scalar| scalar.name().starts_with(['i', 'u']));
    for scalar in integers {
        let mean = IntegerMean::of(scalar, ReduceOp::Avg).unwrap();
        let kernel = Kernel::new(scalar, ReduceOp::Avg).unwrap();
        let modulus = i128::from(mask(scalar)) + 1;
        let least = if scalar.name().starts_with('i') { -modulus / 2 } else { 0 };
        let values = [least, least + 1, 0, 1, least + modulus - 2, least + modulus - 1];
        let pairs = || values.iter().flat_map(|&a| values.map(|b| (a, b)));
        let bytes = |of: &dyn Fn((i128, i128)) -> i128| {
            to_bytes(scalar, &Vec::from_iter(pairs().map(|pair| of(pair) as u64)))
        };
        let wide = |values: Vec<u8>| {
            let mut wide = vec![0; values.len() / scalar.size() * mean.wide_bytes()];
            assert_eq!(mean.widen(&mut wide, &values), wide.len());
            wide
        };
        // One rank holds the first of a pair, and all others the second.
        let (mut totals, others) = (wide(bytes(&|(a, _)| a)), wide(bytes(&|(_, b)| b)));
        for ranks in 2..=ringway_base::MAX_WORLD {
            reduce_two(kernel, &mut totals, None, &others, last_of(ranks));
            let expected = bytes(&|(a, b)| (a + b * i128::from(ranks - 1)) / i128::from(ranks));
            let mut means = vec![0; expected.len()];
            mean.divide(&mut means, &totals, ranks);
            assert_eq!(means, expected, "{scalar} over {ranks} ranks");
        }
    }
}

#[test]
fn every_16_bit_float() {
    for kernel in every_pair().filter(|k| matches!(k.scalar, Scalar::F16 | Scalar::Bf16)) {
        // Partners of like magnitude make sums that round, often from a tie.
        let elements: Vec<_> = (0..=0xffff).map(|a| (a, a ^ ((a * 40503) >> 4 & 0x8fff))).collect();
        check(kernel, &elements, last_of(3), [0; 3]);
    }
}

#[test]
fn f16_conversions_agree_with_the_half_crate() {
    for bits in (0..=u16::MAX).filter(|&bits| !f16::from_bits(bits).is_nan()) {
        assert_eq!(f16_to_f32(bits).to_bits(), f16::from_bits(bits).to_f32().to_bits());
    }
    // Every tie is a multiple of 2^12 in the bits of an f32.
    for tie in (0..=u32::MAX).step_by(1 << 12) {
        for value in [tie.wrapping_sub(1), tie, tie + 1].map(f32::from_bits) {
            if !value.is_nan() {
                assert_eq!(f32_to_f16(value), f16::from_f32(value).to_bits(), "{value:e}");
            }
        }
    }
}

/// Checks each version, in place and out of place, with the operands in either order, and with
/// `out`, `mine` and `theirs` at the given offsets from a cache line.
fn check(kernel: Kernel, elements: &[(u64, u64)], weights: Weights, offsets: [usize; 3]) {
    let Kernel { scalar, operation, .. } = kernel;
    let reduce = |&(a, b)| reference::reduce(scalar, operation, a, b, weights);
    let expected = to_bytes(scalar, &elements.iter().map(reduce).collect::<Vec<_>>());
    let (a, b): (Vec<_>, Vec<_>) = elements.iter().copied().unzip();
    let (a, b) = (to_bytes(scalar, &a), to_bytes(scalar, &b));
    let swapped = Weights { mine: weights.theirs, theirs: weights.mine, ..weights };

    for (left, right, weights) in [(&a, &b, weights), (&b, &a, swapped)] {
        let (mut mine, mut theirs) =
            (Placed::new(left, offsets[1]), Placed::new(right, offsets[2]));
        for version in versions(kernel) {
            for in_place in [true, false] {
                let mut out = Placed::new(left, offsets[0]);
                if !in_place {
                    out.bytes().fill(0xa5);
                }
                let mine = (!in_place).then_some(&*mine.bytes());
                reduce_two(version, out.bytes(), mine, theirs.bytes(), weights);
                if let Some(byte) = out.bytes().iter().zip(&expected).position(|(x, y)| x != y) {
                    let index = byte / scalar.size();
                    let got = &out.bytes()[index * scalar.size()..][..scalar.size()];
                    panic!(
                        "{version:?}, {weights:?}, in place: {in_place}: element {index} of {}, \
                         {:x?}, gave the bytes {got:02x?} and not {:#x}",
                        elements.len(),
                        elements[index],
                        reduce(&elements[index]),
                    );
                }
            }
        }
    }
}

/// A copy of some bytes at a chosen offset from a cache line.
struct Placed {
    storage: Vec<u8>,
    start: usize,
}

impl Placed {
    fn new(bytes: &[u8], offset: usize) -> Self {
        let mut storage: Vec<u8> = Vec::with_capacity(bytes.len() + LINE_BYTES);
        let start = offset.wrapping_sub(storage.as_ptr().addr()) % LINE_BYTES;
        storage.resize(start, 0);
        storage.extend(bytes);
        Self { storage, start }
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..]
    }
}

fn for_all<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let outcome = runner.run(&strategy, |value| {
        test(value);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

fn weights() -> impl Strategy<Value = Weights> {
    let weight = || prop_oneof![1..=5_u32, 1..=300_u32, 1..=MOST_RANKS / 2];
    let others = prop_oneof![Just(0), 1..=9_u32];
    (weight(), weight(), others).prop_map(|(mine, theirs, others)| Weights {
        mine,
        theirs,
        ranks: mine + theirs + others,
    })
}

fn element(scalar: Scalar) -> impl Strategy<Value = u64> {
    // Two floats of random bits are mostly too far apart for both to count in a sum.
    let moderate = (-100.0..100.0_f64).prop_map(move |value| match float_limits(scalar) {
        Some(_) => encode(scalar, value),
        None => value as i64 as u64,
    });
    prop_oneof![any::<u64>(), moderate, select(special(scalar))]
        .prop_map(move |bits| bits & mask(scalar))
}

fn scattered(scalar: Scalar, len: u64) -> Vec<(u64, u64)> {
    let bits = |n: u64| n.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29) & mask(scalar);
    (0..len).map(|index| (bits(2 * index + 1), bits(2 * index + 2))).collect()
}

/// Zeros, subnormals, extremes, infinities, and quiet and signalling NaNs, with either sign.
fn special(scalar: Scalar) -> Vec<u64> {
    let sign = mask(scalar) / 2 + 1;
    let mut magnitudes = vec![0, 1, 2, 3, sign.wrapping_sub(2), sign - 1];
    if let Some((least_normal, infinity)) = float_limits(scalar) {
        let quiet = infinity + least_normal / 2;
        magnitudes.extend([least_normal - 1, least_normal, infinity - 1, infinity, infinity + 1]);
        magnitudes.extend([quiet - 1, quiet, quiet + 1, encode(scalar, 0.5), encode(scalar, 1.0)]);
    }
    magnitudes.into_iter().flat_map(|m| [m, m | sign]).map(|bits| bits & mask(scalar)).collect()
}

/// The bits of the least normal value and of infinity.
fn float_limits(scalar: Scalar) -> Option<(u64, u64)> {
    matches!(scalar, Scalar::F32 | Scalar::F64 | Scalar::F16 | Scalar::Bf16).then(|| {
        let infinity = encode(scalar, f64::INFINITY);
        (1 << infinity.trailing_zeros(), infinity)
    })
}
