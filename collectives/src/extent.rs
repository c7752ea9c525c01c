//! What one window of an operation does to its buffers, for memory that has to be staged.

use std::ops::Range;

use crate::layout::{BlockRange, Layout, Side};

/// One window of an operation.
#[derive(Clone, Copy, Debug)]
pub struct Extent<'a> {
    /// Where the blocks lie.
    pub layout: &'a Layout,
    /// The blocks that the plan reads or writes.
    pub uses: &'a [Use],
    /// The window's number in its operation.
    pub window: u64,
}

/// Adjacent bytes of a buffer that a window treats alike. No other window touches them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Touch {
    /// Whole elements, and at least one.
    pub bytes: Range<usize>,
    /// Whether what the bytes held before the operation is needed.
    pub read: bool,
    /// Whether the operation replaces all of them.
    pub written: bool,
}

/// Blocks that every window treats alike.
#[derive(Clone, Debug)]
pub struct Use {
    /// The blocks, in the input or the output.
    pub place: BlockRange,
    /// Whether the plan needs what the blocks held before the operation.
    pub read: bool,
    /// Whether the plan overwrites the blocks.
    pub written: bool,
}

impl Extent<'_> {
    /// How many windows the operation has.
    pub fn windows(&self) -> u64 {
        self.layout.windows()
    }

    /// Another window of the same operation.
    pub fn at(&self, window: u64) -> Self {
        Self { window, ..*self }
    }

    /// What the window does to the input, or to the output. The engine leaves all other bytes alone.
    pub fn touches(&self, output: bool) -> impl Iterator<Item = Touch> {
        let side = if output { Side::Output } else { Side::Input };
        self.uses.iter().filter(move |one| one.place.side == side).flat_map(|one| {
            let Use { read, written, .. } = *one;
            let spans = self.layout.spans(self.window, &one.place);
            spans.map(move |bytes| Touch { bytes, read, written })
        })
    }
}
