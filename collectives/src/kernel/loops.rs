//! The loop that every kernel shares, written so that the compiler vectorises it.
//!
//! It takes a few vectors from each operand in turn, and keeps their running result in registers. So any number of
//! operands take one pass. The functions of a [`Fold`] must be free of branches on a value (a choice between two
//! values is fine), and be inlined, or the loop falls back to one element at a time.

use bytemuck::{Pod, Zeroable};

use super::Operand;
use super::float16::{f16_to_f32, f32_to_f16};

/// The loops, as compiled for one instruction set.
pub(super) trait Loops: Copy {
    /// Runs [`Operands::fold`].
    fn fold<F: Fold, const N: usize>(self, operands: Operands<'_>, fold: F);

    #[inline(always)]
    fn widen_f16<const N: usize>(self, halves: [u16; N]) -> [f32; N] {
        map(halves, f16_to_f32)
    }

    /// Any NaN must be the canonical one.
    #[inline(always)]
    fn narrow_f16<const N: usize>(self, values: [f32; N]) -> [u16; N] {
        map(values, f32_to_f16)
    }
}

/// The instructions that every CPU of the target has.
#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Loops for Portable {
    #[inline(never)]
    fn fold<F: Fold, const N: usize>(self, operands: Operands<'_>, fold: F) {
        operands.fold::<F, N>(fold);
    }
}

/// How elements become running results, how those are combined, and how they become elements again.
pub(super) trait Fold: Copy {
    type Element: Pod;
    type Lane: Pod;

    /// The lanes may be in any order that [`store`](Self::store) undoes.
    fn load<const N: usize>(self, elements: [Self::Element; N], weight: u32) -> [Self::Lane; N];

    fn combine(self, left: Self::Lane, right: Self::Lane) -> Self::Lane;

    fn store<const N: usize>(self, lanes: [Self::Lane; N]) -> [Self::Element; N];
}

/// Combines elements in their own type, with a function whose results need no further step.
#[derive(Clone, Copy)]
pub(super) struct Exact<T, C>(C, std::marker::PhantomData<T>);

pub(super) fn exact<T: Pod, C: Fn(T, T) -> T + Copy>(combine: C) -> Exact<T, C> {
    Exact(combine, std::marker::PhantomData)
}

impl<T: Pod, C: Fn(T, T) -> T + Copy> Fold for Exact<T, C> {
    type Element = T;
    type Lane = T;

    #[inline(always)]
    fn load<const N: usize>(self, elements: [T; N], _: u32) -> [T; N] {
        elements
    }

    #[inline(always)]
    fn combine(self, left: T, right: T) -> T {
        self.0(left, right)
    }

    #[inline(always)]
    fn store<const N: usize>(self, lanes: [T; N]) -> [T; N] {
        lanes
    }
}

/// The buffers of one reduction: of equal length, and a whole number of elements.
pub(super) struct Operands<'a> {
    out: &'a mut [u8],
    first: &'a Operand<'a>,
    rest: &'a [Operand<'a>],
}

impl<'a> Operands<'a> {
    #[inline]
    pub(super) fn new(out: &'a mut [u8], all: &'a [Operand<'a>], element_bytes: usize) -> Self {
        let is_as_long = |one: &Operand| one.bytes.is_none_or(|bytes| bytes.len() == out.len());
        assert!(all.iter().all(is_as_long), "operands differ in length");
        assert!(out.len() & (element_bytes - 1) == 0, "operands end within an element");
        let (first, rest) = all.split_first().expect("a reduction has an operand");
        Self { out, first, rest }
    }

    /// Combines the operands from left to right, `N` elements at a time as far as that goes.
    ///
    /// Always inlined, so that it is compiled for the instruction set of its caller.
    #[inline(always)]
    pub(super) fn fold<F: Fold, const N: usize>(mut self, fold: F) {
        let done = match *self.rest {
            _ if self.out.len() < size_of::<[F::Element; N]>() => 0,
            [second] => self.fold_pair::<F, N>([*self.first, second], fold),
            _ => self.fold_from::<F, N>(0, fold),
        };
        let done = self.fold_from::<F, 8>(done, fold);
        self.fold_from::<F, 1>(done, fold);
    }

    /// As [`fold_from`](Self::fold_from), for the commonest case. It needs no inner loop and no check of bounds.
    #[inline(always)]
    fn fold_pair<F: Fold, const N: usize>(
        &mut self,
        [left, right]: [Operand<'_>; 2],
        fold: F,
    ) -> usize {
        let (len, out) = (size_of::<[F::Element; N]>(), &mut *self.out);
        // Combining is commutative, so an operand that lies in the output may come first.
        let (own, other) = if right.bytes.is_none() { (right, left) } else { (left, right) };
        let Some(others) = other.bytes else { return 0 };
        let weights = [own.weight, other.weight];
        let pairs = out.chunks_exact_mut(len).zip(others.chunks_exact(len));
        match own.bytes {
            None => {
                for (out, theirs) in pairs {
                    let result = combine_two::<F, N>(fold, [out, theirs], weights);
                    out.copy_from_slice(bytemuck::bytes_of(&result));
                }
            }
            Some(bytes) => {
                for ((out, theirs), ours) in pairs.zip(bytes.chunks_exact(len)) {
                    let result = combine_two::<F, N>(fold, [ours, theirs], weights);
                    out.copy_from_slice(bytemuck::bytes_of(&result));
                }
            }
        }
        others.len() / len * len
    }

    /// Returns the offset of the first byte that it has left.
    #[inline(always)]
    fn fold_from<F: Fold, const N: usize>(&mut self, mut offset: usize, fold: F) -> usize {
        let len = size_of::<[F::Element; N]>();
        while offset + len <= self.out.len() {
            let mut lanes = fold.load(self.read::<_, N>(self.first, offset), self.first.weight);
            for operand in self.rest {
                let next = fold.load(self.read::<_, N>(operand, offset), operand.weight);
                for index in 0..N {
                    lanes[index] = fold.combine(lanes[index], next[index]);
                }
            }
            self.out[offset..offset + len].copy_from_slice(bytemuck::bytes_of(&fold.store(lanes)));
            offset += len;
        }
        offset
    }

    #[inline(always)]
    fn read<T: Pod, const N: usize>(&self, operand: &Operand<'_>, offset: usize) -> [T; N] {
        elements(&operand.bytes.unwrap_or(self.out)[offset..offset + size_of::<[T; N]>()])
    }
}

#[inline(always)]
fn combine_two<F: Fold, const N: usize>(
    fold: F,
    bytes: [&[u8]; 2],
    weights: [u32; 2],
) -> [F::Element; N] {
    let mut lanes = fold.load(elements::<_, N>(bytes[0]), weights[0]);
    let next = fold.load(elements::<_, N>(bytes[1]), weights[1]);
    for index in 0..N {
        lanes[index] = fold.combine(lanes[index], next[index]);
    }
    fold.store(lanes)
}

#[inline(always)]
fn elements<T: Pod, const N: usize>(bytes: &[u8]) -> [T; N] {
    let mut elements = [T::zeroed(); N];
    bytemuck::bytes_of_mut(&mut elements).copy_from_slice(bytes);
    elements
}

/// As `array::map`, which is not always inlined.
#[inline(always)]
pub(super) fn map<A: Copy, B: Pod, const N: usize>(
    from: [A; N],
    change: impl Fn(A) -> B,
) -> [B; N] {
    let mut to = [B::zeroed(); N];
    for index in 0..N {
        to[index] = change(from[index]);
    }
    to
}

/// A `T` at any address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct Unaligned<T>(pub(super) T);
