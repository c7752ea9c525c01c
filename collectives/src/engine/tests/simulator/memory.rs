use std::collections::BTreeMap;
use std::ops::Range;
use std::task::{Context, Poll};

use ringway_transport::Fault;

use crate::{Extent, Memory};

/// Memory in pieces, which like a device's is in reach only between a slow fetch and a slow store.
#[derive(Debug)]
pub struct Awkward {
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    piece_bytes: usize,
    delay: usize,
    polls: usize,
    /// By window, its bytes of the input and of the output. A message has all in reach.
    fetched: Option<BTreeMap<u64, [Vec<Range<usize>>; 2]>>,
}

impl Awkward {
    pub fn new(input: Vec<u8>, output: Vec<u8>, piece_bytes: usize, delay: usize) -> Self {
        Self { input, output, piece_bytes, delay, polls: 0, fetched: None }
    }

    fn reach(&self, side: usize, range: Range<usize>) -> Range<usize> {
        let inside = |window: &Range<usize>| window.start <= range.start && range.end <= window.end;
        let in_reach = |windows: &BTreeMap<_, [Vec<_>; 2]>| {
            windows.values().flat_map(|sides| &sides[side]).any(inside)
        };
        assert!(
            self.fetched.as_ref().is_none_or(in_reach),
            "{range:?} is not in {:?}",
            self.fetched
        );
        range.start..range.end.min((range.start / self.piece_bytes + 1) * self.piece_bytes)
    }

    fn dawdle(&mut self, context: &Context<'_>) -> Poll<()> {
        self.polls += 1;
        context.waker().wake_by_ref();
        if self.polls.is_multiple_of(self.delay + 1) { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Memory for Awkward {
    fn input(&self, range: Range<usize>) -> &[u8] {
        &self.input[self.reach(0, range)]
    }

    fn output(&self, range: Range<usize>) -> &[u8] {
        &self.output[self.reach(1, range)]
    }

    fn output_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        let range = self.reach(1, range);
        &mut self.output[range]
    }

    fn both(&mut self, input: Range<usize>, output: Range<usize>) -> (&[u8], &mut [u8]) {
        let (input, output) = (self.reach(0, input), self.reach(1, output));
        (&self.input[input], &mut self.output[output])
    }

    fn poll_fetch(
        &mut self,
        extent: Extent<'_>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Fault>> {
        let sides = [extent.input().collect(), extent.output().collect()];
        self.dawdle(context)
            .map(|()| drop(self.fetched.get_or_insert_default().insert(extent.window, sides)))
            .map(Ok)
    }

    fn poll_store(
        &mut self,
        extent: Extent<'_>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), Fault>> {
        self.fetched.get_or_insert_default().remove(&extent.window);
        self.dawdle(context).map(Ok)
    }
}
