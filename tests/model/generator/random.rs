//! Random choices, lengths and data.

use std::ops::Range;

use crate::program::{Scalar, Shape};

/// The longest message that goes without waiting for its receiver, and the length of a segment.
const EAGER_BYTES: usize = 256 << 10;

/// SplitMix64. All data of a program comes from one stream, so no two buffers have the same values.
pub struct Rng(pub u64);

impl Rng {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.next() as usize % end
    }

    pub fn within(&mut self, range: Range<usize>) -> usize {
        range.start + self.below(range.len())
    }

    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    pub fn shuffled<T>(&mut self, items: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut items = Vec::from_iter(items);
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
        items
    }

    /// Mostly small; otherwise empty, eager, just around the eager limit, or of several windows.
    pub fn shape(&mut self) -> Shape {
        match self.below(40) {
            0 => self.shape_of(0..1),
            1 => self.large_shape(),
            2 => self.shape_of(EAGER_BYTES - 8..EAGER_BYTES + 16),
            3..8 => self.shape_of(1 << 10..EAGER_BYTES / 2),
            _ => self.small_shape(),
        }
    }

    /// At least 8 bytes, which another message's are most unlikely to equal.
    pub fn small_shape(&mut self) -> Shape {
        self.shape_of(8..100)
    }

    pub fn large_shape(&mut self) -> Shape {
        self.shape_of(EAGER_BYTES + 8..6 * EAGER_BYTES)
    }

    fn shape_of(&mut self, bytes: Range<usize>) -> Shape {
        let scalar = self.pick(&Scalar::ALL);
        Shape { scalar, count: self.within(bytes) / scalar.bytes() }
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut words = vec![0; len.div_ceil(8)];
        words.fill_with(|| self.next());
        bytemuck::cast_slice(&words)[..len].to_vec()
    }

    /// Values that are mostly at or near the type's limits.
    pub fn extreme_values(&mut self, Shape { scalar, count }: Shape) -> Vec<u8> {
        let (least, greatest) = scalar.limits();
        self.values(scalar, count, |bits| match bits >> 61 {
            0..3 => greatest - i128::from(bits % 4),
            3..6 => least + i128::from(bits % 4),
            _ => bits.into(),
        })
    }

    /// Values of which any eight add up to one that the type can hold.
    pub fn moderate_values(&mut self, Shape { scalar, count }: Shape) -> Vec<u8> {
        self.values(scalar, count, |bits| scalar.read(&bits.to_le_bytes(), 0) >> 3)
    }

    fn values(&mut self, scalar: Scalar, count: usize, value: impl Fn(u64) -> i128) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(count * scalar.bytes());
        (0..count).for_each(|_| scalar.push(&mut bytes, value(self.next())));
        bytes
    }
}
