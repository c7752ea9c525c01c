//! Where a schedule's blocks lie in a buffer.
//!
//! ```text
//! | window 0          | window 1          | window 2        |
//! | b0  | b1   | b2   | b0  | b1   | b2   | b0  | b1  | b2  |
//! ```
//!
//! Windows are as even as whole elements allow, and so are a window's blocks. There is always at
//! least one window, so that ranks with empty buffers still compare their calls.

use std::ops::Range;

use crate::Content;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    element_bytes: usize,
    count: usize,
    windows: u64,
    window_count: usize,
    blocks: usize,
}

impl Layout {
    #[inline]
    pub(crate) fn new(content: Content, blocks: u32, max_window_bytes: usize) -> Self {
        let Content { element_bytes, count, .. } = content;
        let (windows, window_count) = if content.bytes() <= max_window_bytes {
            (1, count)
        } else {
            let even = count.div_ceil(count.div_ceil((max_window_bytes / element_bytes).max(1)));
            (count.div_ceil(even) as u64, even)
        };
        Self { element_bytes, count, windows, window_count, blocks: blocks as usize }
    }

    #[inline]
    pub(crate) fn element_bytes(&self) -> usize {
        self.element_bytes
    }

    #[inline]
    pub(crate) fn windows(&self) -> u64 {
        self.windows
    }

    /// The bytes of a whole window.
    #[inline]
    pub(crate) fn window(&self, window: u64) -> Range<usize> {
        self.blocks(window, &(0..self.blocks as u32))
    }

    /// The bytes of adjacent blocks of a window.
    #[inline]
    pub(crate) fn blocks(&self, window: u64, blocks: &Range<u32>) -> Range<usize> {
        let first = window as usize * self.window_count;
        let count = self.window_count.min(self.count - first);
        // A small call has one block, and is short enough for divisions to show.
        let edge = |block: u32| match block as usize {
            0 => first,
            last if last == self.blocks => first + count,
            block => first + count * block / self.blocks,
        };
        edge(blocks.start) * self.element_bytes..edge(blocks.end) * self.element_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_tile_the_buffer() {
        for (count, blocks, max_window_bytes) in (0..60)
            .flat_map(|count| [(count, 1, 1), (count, 3, 40), (count, 7, 20), (count, 5, 999)])
        {
            let content = Content { scalar: None, element_bytes: 4, count };
            let layout = Layout::new(content, blocks, max_window_bytes);
            let mut end = 0;
            for window in 0..layout.windows() {
                assert!(layout.window(window).len() <= max_window_bytes.max(4));
                assert!(count == 0 || !layout.window(window).is_empty());
                for block in 0..blocks {
                    let bytes = layout.blocks(window, &(block..block + 1));
                    assert_eq!((bytes.start, bytes.end % 4), (end, 0));
                    end = bytes.end;
                }
            }
            assert_eq!(end, count * 4);
        }
    }
}
