use std::collections::BTreeMap;
use std::ops::Range;
use std::task::{Context, Poll};

use ringway_base::Fault;
use ringway_collectives::{Extent, Touch};

use crate::Memory;

/// Buffers that are handed out in pieces. With a delay they are staged, as device memory is: bytes may be
/// used only between their window's fetch and store, and only as the window's [`Extent`] declares.
#[derive(Debug)]
pub struct SimMemory {
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    piece_bytes: usize,
    delay: usize,
    polls: usize,
    /// By window, what the window does to the input and to the output.
    fetched: BTreeMap<u64, [Vec<Touch>; 2]>,
}

impl SimMemory {
    pub fn new(input: Vec<u8>, output: Vec<u8>, piece_bytes: usize, delay: usize) -> Self {
        Self { input, output, piece_bytes, delay, polls: 0, fetched: BTreeMap::new() }
    }

    fn reach(&self, side: usize, range: Range<usize>, writing: bool) -> Range<usize> {
        let mut end = range.end.min((range.start / self.piece_bytes + 1) * self.piece_bytes);
        if self.is_staged() {
            let mut touches = self.fetched.values().flat_map(|sides| &sides[side]);
            let touch = touches.find(|touch| touch.bytes.contains(&range.start));
            let touch = touch.filter(|touch| touch.written || !writing);
            end = end.min(
                touch.unwrap_or_else(|| panic!("{range:?} is not in {:?}", self.fetched)).bytes.end,
            );
        }
        range.start..end
    }

    fn poll_delay(&mut self, context: &Context<'_>) -> Poll<()> {
        self.polls += 1;
        context.waker().wake_by_ref();
        if self.polls.is_multiple_of(self.delay) { Poll::Ready(()) } else { Poll::Pending }
    }
}

// SAFETY: the bytes are on the heap, and the tests touch them only before and after an operation.
#[allow(unsafe_code)]
unsafe impl Memory for SimMemory {
    fn input(&self, range: Range<usize>) -> &[u8] {
        &self.input[self.reach(0, range, false)]
    }

    fn output(&self, range: Range<usize>) -> &[u8] {
        &self.output[self.reach(1, range, false)]
    }

    fn output_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        let range = self.reach(1, range, true);
        &mut self.output[range]
    }

    fn both(&mut self, input: Range<usize>, output: Range<usize>) -> (&[u8], &mut [u8]) {
        let (input, output) = (self.reach(0, input, false), self.reach(1, output, true));
        (&self.input[input], &mut self.output[output])
    }

    fn is_staged(&self) -> bool {
        self.delay > 0
    }

    fn poll_fetch(
        &mut self,
        extent: Extent<'_>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Fault>> {
        std::task::ready!(self.poll_delay(context));
        let sides = [false, true].map(|output| Vec::from_iter(extent.touches(output)));
        for touch in sides[1].iter().filter(|touch| !touch.read) {
            self.output[touch.bytes.clone()].fill(0xa5);
        }
        assert!(self.fetched.insert(extent.window, sides).is_none());
        Poll::Ready(Ok(()))
    }

    fn poll_store(
        &mut self,
        extent: Extent<'_>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Fault>> {
        self.fetched.remove(&extent.window);
        self.poll_delay(context).map(Ok)
    }
}
