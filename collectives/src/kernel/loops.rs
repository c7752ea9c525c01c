//! The loop that every kernel shares, written so that the compiler vectorises it.
//!
//! The function that combines two elements must be free of branches (a choice between two values
//! is fine) and small enough to be inlined, or the loop falls back to one element at a time.

use bytemuck::{Pod, Zeroable};

use super::float16::{f16_to_f32, f32_to_f16};

/// The loops, as compiled for one instruction set.
pub(super) trait Loops: Copy {
    /// Sets `out[i] = combine(mine[i], theirs[i])`.
    fn zip<T: Pod>(self, operands: Operands<'_>, combine: impl Fn(T, T) -> T);

    /// The same for f16 elements, combined as f32. Any NaN from `combine` must be the canonical one.
    fn zip_f16(self, operands: Operands<'_>, combine: impl Fn(f32, f32) -> f32 + Copy);
}

/// The instructions that every CPU of the target has.
#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Loops for Portable {
    fn zip<T: Pod>(self, operands: Operands<'_>, combine: impl Fn(T, T) -> T) {
        operands.zip(combine);
    }

    fn zip_f16(self, operands: Operands<'_>, combine: impl Fn(f32, f32) -> f32 + Copy) {
        operands.zip(
            #[inline(always)]
            move |a, b| f32_to_f16(combine(f16_to_f32(a), f16_to_f32(b))),
        );
    }
}

/// The buffers of one reduction: of equal length, and a whole number of elements.
pub(super) struct Operands<'a> {
    out: &'a mut [u8],
    mine: Option<&'a [u8]>,
    theirs: &'a [u8],
}

impl<'a> Operands<'a> {
    pub(super) fn new(
        out: &'a mut [u8],
        mine: Option<&'a [u8]>,
        theirs: &'a [u8],
        element_bytes: usize,
    ) -> Self {
        assert_eq!(out.len(), theirs.len(), "operands differ in length");
        assert_eq!(out.len(), mine.map_or(out.len(), <[u8]>::len), "operands differ in length");
        assert!(out.len().is_multiple_of(element_bytes), "operands end within an element");
        Self { out, mine, theirs }
    }

    /// Sets `out[i] = combine(mine[i], theirs[i])`.
    ///
    /// Always inlined, so that it is compiled for the instruction set of its caller.
    #[inline(always)]
    pub(super) fn zip<T: Pod>(self, combine: impl Fn(T, T) -> T) {
        let out: &mut [Unaligned<T>] = bytemuck::cast_slice_mut(self.out);
        let theirs: &[Unaligned<T>] = bytemuck::cast_slice(self.theirs);
        match self.mine.map(bytemuck::cast_slice::<u8, Unaligned<T>>) {
            None => {
                for (out, theirs) in out.iter_mut().zip(theirs) {
                    out.0 = combine(out.0, theirs.0);
                }
            }
            Some(mine) => {
                for ((out, mine), theirs) in out.iter_mut().zip(mine).zip(theirs) {
                    out.0 = combine(mine.0, theirs.0);
                }
            }
        }
    }

    /// As many whole `T`s as there are, and the bytes that are left.
    #[inline(always)]
    pub(super) fn split_whole<T>(self) -> (Self, Self) {
        let len = self.out.len();
        self.split_at(len - len % size_of::<T>())
    }

    #[inline(always)]
    fn split_at(self, bytes: usize) -> (Self, Self) {
        let out = self.out.split_at_mut(bytes);
        let mine = self.mine.map(|mine| mine.split_at(bytes)).unzip();
        let theirs = self.theirs.split_at(bytes);
        (
            Self { out: out.0, mine: mine.0, theirs: theirs.0 },
            Self { out: out.1, mine: mine.1, theirs: theirs.1 },
        )
    }
}

/// A `T` at any address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct Unaligned<T>(pub(super) T);
