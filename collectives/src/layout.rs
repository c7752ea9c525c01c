//! Where a schedule's blocks lie in a call's memory, window by window.
//!
//! A collective on a whole buffer cuts it into windows, and each window evenly into blocks:
//!
//! ```text
//! | window 0          | window 1          | window 2        |
//! | b0  | b1   | b2   | b0  | b1   | b2   | b0  | b1  | b2  |
//! ```
//!
//! In a collective where each rank has a block, a window is a slice of every block:
//!
//! ```text
//! | block 0           | block 1           | block 2 |
//! | w0    | w1    | w2| w0    | w1    | w2| w0    |w1
//! ```
//!
//! There is always at least one window, so that ranks with empty buffers still compare their calls.

use std::ops::Range;
use std::sync::Arc;

use crate::Content;

/// One of the memories that blocks lie in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// The caller's input buffer.
    Input,
    /// The caller's output buffer.
    Output,
    /// A window's worth of the engine's memory, for blocks that only pass through this rank.
    Scratch,
}

/// Adjacent blocks on one side, numbered as they would be in a buffer that held them all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockRange {
    /// The memory that holds the blocks.
    pub side: Side,
    /// The blocks' numbers.
    pub blocks: Range<u32>,
}

/// Where uneven blocks begin, in elements, with the total last. The two lists differ only in an all-to-all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edges {
    /// The edges in the input.
    pub input: Arc<[usize]>,
    /// The edges in the output.
    pub output: Arc<[usize]>,
}

/// Maps a window and a range of blocks to bytes of an operation's memory.
#[derive(Clone, Debug)]
pub struct Layout {
    element_bytes: usize,
    blocks: u32,
    windows: u64,
    /// The elements of a window; or, where each rank has a block, of a window's slice of one.
    step: usize,
    cut: Cut,
    /// The blocks that the input and the output hold.
    held: [Range<u32>; 2],
}

/// How a buffer is divided into blocks.
#[derive(Clone, Debug)]
pub enum Cut {
    /// One buffer of this many elements, each window of which is divided evenly.
    Whole(usize),
    /// One block of this many elements for each rank.
    Even(usize),
    /// One block for each rank, of differing lengths.
    Uneven(Edges),
}

impl Layout {
    /// Divides an operation into windows of at most `max_window_bytes`, or of one element a block if
    /// that is more. `held` is the blocks that the input and the output hold.
    #[inline]
    pub fn new(
        content: Content,
        cut: Cut,
        blocks: u32,
        held: [Range<u32>; 2],
        max_window_bytes: usize,
    ) -> Self {
        let (longest, sharers) = match &cut {
            Cut::Whole(count) => (*count, 1),
            Cut::Even(count) => (*count, blocks as usize),
            Cut::Uneven(Edges { input, output }) => {
                let lengths =
                    input.windows(2).chain(output.windows(2)).map(|pair| pair[1] - pair[0]);
                (lengths.max().unwrap_or(0), blocks as usize)
            }
        };
        let element_bytes = content.element_bytes;
        let (windows, step) = if longest.saturating_mul(element_bytes * sharers) <= max_window_bytes
        {
            (1, longest)
        } else {
            let most = (max_window_bytes / sharers / element_bytes).max(1);
            // The ranks of an uneven all-to-all know different lengths, and must not let them matter.
            let even = if let Cut::Uneven(_) = cut {
                most
            } else {
                longest.div_ceil(longest.div_ceil(most))
            };
            (longest.div_ceil(even) as u64, even)
        };
        Self { element_bytes, blocks, windows, step, cut, held }
    }

    /// The size of one element.
    #[inline]
    pub fn element_bytes(&self) -> usize {
        self.element_bytes
    }

    /// The same windows and blocks, of elements of another size.
    pub fn with_element_bytes(&self, element_bytes: usize) -> Self {
        Self { element_bytes, ..self.clone() }
    }

    /// How many windows there are; at least 1.
    #[inline]
    pub fn windows(&self) -> u64 {
        self.windows
    }

    /// The length of the longest window, which is also the scratch that a window needs.
    #[inline]
    pub fn window_bytes(&self) -> usize {
        let slices = if let Cut::Whole(_) = self.cut { 1 } else { self.blocks as usize };
        slices * self.step * self.element_bytes
    }

    /// The length of a whole block, in elements.
    pub fn count(&self, side: Side, block: u32) -> usize {
        self.edge(side, block + 1) - self.edge(side, block)
    }

    /// How many bytes of `place` belong to `window`.
    #[inline]
    pub fn len(&self, window: u64, place: &BlockRange) -> usize {
        match self.cut {
            Cut::Even(_) => {
                self.slice(window, place.side, 0).len() * place.blocks.len() * self.element_bytes
            }
            Cut::Uneven(_) if self.windows > 1 => {
                let slices =
                    place.blocks.clone().map(|block| self.slice(window, place.side, block).len());
                slices.sum::<usize>() * self.element_bytes
            }
            _ => self.span(window, place, 0).len(),
        }
    }

    /// The bytes of `place` in `window` from `offset` on, as far as they are adjacent.
    #[inline]
    pub fn span(&self, window: u64, place: &BlockRange, offset: usize) -> Range<usize> {
        let BlockRange { side, blocks } = place;
        let (elements, offset) = match self.cut {
            Cut::Whole(count) => {
                let first = window as usize * self.step;
                let count = self.step.min(count - first);
                // A small call has one block, and is so quick that a division would slow it measurably.
                let edge = |block: u32| match block {
                    0 => 0,
                    last if last == self.blocks => count,
                    block => count * block as usize / self.blocks as usize,
                };
                let first = if *side == Side::Scratch { 0 } else { first };
                (first + edge(blocks.start)..first + edge(blocks.end), offset)
            }
            _ if self.windows == 1 => {
                (self.start(*side, blocks.start)..self.start(*side, blocks.end), offset)
            }
            _ => self.find_slice(window, place, offset),
        };
        elements.start * self.element_bytes + offset..elements.end * self.element_bytes
    }

    /// All the bytes of `place` that belong to `window`, in order.
    pub(crate) fn spans(
        &self,
        window: u64,
        place: &BlockRange,
    ) -> impl Iterator<Item = Range<usize>> {
        let BlockRange { side, blocks } = place.clone();
        let adjacent = self.windows == 1 || matches!(self.cut, Cut::Whole(_));
        let step = if adjacent { blocks.len().max(1) } else { 1 };
        let span = move |first| BlockRange { side, blocks: first..first + step as u32 };
        let spans = blocks.step_by(step).map(move |first| self.span(window, &span(first), 0));
        spans.filter(|span| !span.is_empty())
    }

    /// The slice that holds byte `offset` of `place`, and the offset within it.
    fn find_slice(
        &self,
        window: u64,
        place: &BlockRange,
        mut offset: usize,
    ) -> (Range<usize>, usize) {
        for block in place.blocks.clone() {
            let slice = self.slice(window, place.side, block);
            match offset.checked_sub(slice.len() * self.element_bytes) {
                Some(further) => offset = further,
                None if place.side == Side::Scratch => {
                    let start = block as usize * self.step;
                    return (start..start + slice.len(), offset);
                }
                None => {
                    let start = self.start(place.side, block);
                    return (start + slice.start..start + slice.end, offset);
                }
            }
        }
        (0..0, 0)
    }

    /// The elements of a block that belong to `window`.
    fn slice(&self, window: u64, side: Side, block: u32) -> Range<usize> {
        let (count, start) = (self.count(side, block), window as usize * self.step);
        count.min(start)..count.min(start + self.step)
    }

    /// Where a block begins in the memory of its side, in elements.
    fn start(&self, side: Side, block: u32) -> usize {
        let first = self.held.get(side as usize).map_or(0, |held| held.start);
        self.edge(side, block) - self.edge(side, first)
    }

    fn edge(&self, side: Side, block: u32) -> usize {
        match (&self.cut, side) {
            (Cut::Whole(count) | Cut::Even(count), _) => count * block as usize,
            (Cut::Uneven(edges), Side::Input) => edges.input[block as usize],
            (Cut::Uneven(edges), _) => edges.output[block as usize],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_tile_the_buffer() {
        let edges: Arc<[usize]> = [0, 0, 1, 30, 35].into();
        let uneven = (Cut::Uneven(Edges { input: edges.clone(), output: edges }), 35);
        let even =
            (0..40).flat_map(|count| [(Cut::Whole(count), count), (Cut::Even(count), 4 * count)]);
        for (cut, total) in even.chain([uneven]) {
            for max_window_bytes in [1, 20, 70, 999] {
                let content = Content { element_bytes: 4, ..Content::NOTHING };
                let layout = Layout::new(content, cut.clone(), 4, [0..0, 0..4], max_window_bytes);
                assert!(layout.window_bytes() <= max_window_bytes.max(16));
                let all = BlockRange { side: Side::Output, blocks: 0..4 };
                let spans = (0..layout.windows()).flat_map(|window| layout.spans(window, &all));
                let mut bytes: Vec<_> = spans.flatten().collect();
                bytes.sort_unstable();
                assert_eq!(bytes, Vec::from_iter(0..4 * total), "{layout:?}");
            }
        }
    }
}
