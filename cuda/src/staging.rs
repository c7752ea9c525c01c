//! One buffer's pipeline: windows are fetched ahead of the engine, and stored behind it.
//!
//! ```text
//! | back on the device | being stored | in the engine's reach | being fetched | untouched |
//! ```
//!
//! The window that the engine needs next always gets memory, pageable if the pool is used up. Calls
//! hold their windows while they wait for peers, so waiting for the pool could deadlock two groups.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::task::{self, Poll};

use ringway_base::Fault;
use ringway_base::os::fork::Epoch;
use ringway_collectives::{Extent, Touch};
use ringway_engine::Stage;

use crate::copier::Errand;
use crate::driver::{self, Context};
use crate::gate;
use crate::pool::{Buffer, MAX_BUFFER_BYTES};
use crate::span::{Span, refusal};
use crate::traffic::{Fence, Piece, State, Traffic};

/// How far fetching runs ahead, and how far storing may fall behind.
const SLACK_BYTES: usize = 4 << 20;

/// An input or an output on a device.
pub struct Staging {
    /// Each span's bytes in the whole, and its address.
    spans: Vec<(Range<usize>, u64)>,
    /// The longest piece that holds whole elements.
    piece_bytes: usize,
    output: bool,
    context: Context,
    traffic: Arc<Traffic>,
    /// How many windows have been asked for, have come in reach, and have been finished.
    asked: u64,
    reached: u64,
    finished: u64,
    /// The bytes of those that have been asked for and are not in reach.
    ahead: usize,
    /// The pieces in reach, by offset; and those offsets, by window.
    pieces: BTreeMap<usize, Piece>,
    windows: BTreeMap<u64, Vec<usize>>,
}

impl Staging {
    /// Checks `spans`, which count as one buffer that is not empty, and marks their streams.
    ///
    /// # Safety
    ///
    /// Until the fence is dropped, the memory, its streams and its context stay alive, and nothing but the
    /// work now on those streams writes the memory or, for an output, reads it.
    pub unsafe fn open(spans: &[Span], output: bool) -> Result<(Self, Fence), Fault> {
        driver::start()?;
        let traffic = Arc::<Traffic>::default();
        let (mut ranges, mut streams, mut shared, mut end) = (Vec::new(), Vec::new(), None, 0);
        for span in spans.iter().filter(|span| span.bytes() > 0) {
            // SAFETY: the driver has been started, and the stream is alive.
            let context = unsafe { span.locate() }?;
            if *shared.get_or_insert(context) != context {
                return Err(refusal(
                    "the joined slices lie on different GPUs, or in different contexts",
                ));
            }
            if !streams.contains(&span.stream) {
                streams.push(span.stream);
                // SAFETY: as above, and `locate` has checked its context.
                unsafe { gate::close(span, context, &traffic) }?;
            }
            ranges.push((end..end + span.bytes(), span.address));
            end += span.bytes();
        }
        let context = shared.ok_or_else(|| refusal("an empty buffer needs no staging"))?;
        let fence = Fence(Arc::clone(&traffic), Epoch::now());
        let staging = Self {
            spans: ranges,
            piece_bytes: MAX_BUFFER_BYTES - MAX_BUFFER_BYTES % spans[0].element_bytes(),
            output,
            context,
            traffic,
            asked: 0,
            reached: 0,
            finished: 0,
            ahead: 0,
            pieces: BTreeMap::new(),
            windows: BTreeMap::new(),
        };
        Ok((staging, fence))
    }

    /// Asks for the window that is `needed`, and for those after it as far as the pool allows.
    fn ask(&mut self, needed: Extent<'_>) -> Result<(), Fault> {
        while self.asked < needed.windows()
            && (self.asked <= needed.window || self.ahead < SLACK_BYTES)
        {
            let urgent = self.asked <= needed.window;
            let Some(pieces) = self.cut(needed.at(self.asked), urgent)? else { break };
            self.ahead += weight(&pieces);
            if pieces.iter().any(|piece| piece.read) {
                self.errand(pieces, Some(self.asked)).send()?;
            } else {
                self.traffic.lock().fetched.insert(self.asked, pieces);
            }
            self.asked += 1;
        }
        Ok(())
    }

    /// Host memory for what a window touches, or `None` if it can wait for the pool.
    fn cut(&self, window: Extent<'_>, urgent: bool) -> Result<Option<Vec<Piece>>, Fault> {
        let mut pieces = Vec::new();
        for Touch { mut bytes, read, written } in window.touches(self.output) {
            while !bytes.is_empty() {
                let offset = bytes.start;
                // Past the last span this panics, rather than copy outside the buffer.
                let (span, address) =
                    &self.spans[self.spans.partition_point(|(span, _)| span.end <= offset)];
                let len = bytes.len().min(span.end - offset).min(self.piece_bytes);
                let host = match Buffer::pinned(len) {
                    Some(host) => host,
                    None if urgent => Buffer::pageable(len)?,
                    None => return Ok(None),
                };
                let address = address + (offset - span.start) as u64;
                pieces.push(Piece { offset, address, host, read, written: written && self.output });
                bytes.start += len;
            }
        }
        Ok(Some(pieces))
    }

    fn errand(&self, pieces: Vec<Piece>, fetch: Option<u64>) -> Errand {
        Errand { context: self.context, traffic: Arc::clone(&self.traffic), pieces, fetch }
    }

    /// What `look` finds; or if nothing, a wake-up when that may have changed.
    fn poll<T>(
        &self,
        context: &task::Context<'_>,
        look: impl FnOnce(&mut State) -> Option<T>,
    ) -> Poll<Result<T, Fault>> {
        let mut state = self.traffic.lock();
        if let Some(fault) = &state.failure {
            return Poll::Ready(Err(fault.clone()));
        }
        look(&mut state).map(Ok).map_or_else(
            || {
                state.waker = Some(context.waker().clone());
                Poll::Pending
            },
            Poll::Ready,
        )
    }
}

impl Stage for Staging {
    fn bytes(&self, range: Range<usize>) -> &[u8] {
        let (offset, piece) = self.pieces.range(..=range.start).next_back().expect(IN_REACH);
        &piece.host[within(range, *offset, piece)]
    }

    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        let (offset, piece) = self.pieces.range_mut(..=range.start).next_back().expect(IN_REACH);
        let range = within(range, *offset, piece);
        &mut piece.host[range]
    }

    fn rewind(&mut self) {
        (self.asked, self.reached, self.finished) = (0, 0, 0);
    }

    fn poll_fetch(
        &mut self,
        extent: Extent<'_>,
        context: &mut task::Context<'_>,
    ) -> Poll<Result<(), Fault>> {
        if extent.window < self.reached {
            return Poll::Ready(Ok(()));
        }
        let may_go_on =
            |state: &mut State| (state.gates == 0 && state.storing <= SLACK_BYTES).then_some(());
        task::ready!(self.poll(context, may_go_on))?;
        self.ask(extent)?;
        let pieces =
            task::ready!(self.poll(context, |state| state.fetched.remove(&extent.window)))?;
        (self.reached, self.ahead) = (extent.window + 1, self.ahead - weight(&pieces));
        self.windows.insert(extent.window, pieces.iter().map(|piece| piece.offset).collect());
        self.pieces.extend(pieces.into_iter().map(|piece| (piece.offset, piece)));
        Poll::Ready(Ok(()))
    }

    fn poll_store(
        &mut self,
        extent: Extent<'_>,
        context: &mut task::Context<'_>,
    ) -> Poll<Result<(), Fault>> {
        if let Some(offsets) = self.windows.remove(&extent.window) {
            self.finished += 1;
            let pieces = offsets.iter().filter_map(|offset| self.pieces.remove(offset));
            let pieces: Vec<_> = pieces.filter(|piece| piece.written).collect();
            if !pieces.is_empty() {
                self.traffic.lock().storing +=
                    pieces.iter().map(|piece| piece.host.len()).sum::<usize>();
                self.errand(pieces, None).send()?;
            }
        }
        let last = self.finished == extent.windows();
        self.poll(context, |state| (!last || state.storing == 0).then_some(()))
    }
}

const IN_REACH: &str = "the engine touches only the windows that it has fetched";

/// The part of `range` that lies in a piece that begins at `offset`.
fn within(range: Range<usize>, offset: usize, piece: &Piece) -> Range<usize> {
    assert!(range.start - offset < piece.host.len(), "{IN_REACH}");
    range.start - offset..piece.host.len().min(range.end - offset)
}

/// What a window counts for against [`SLACK_BYTES`]. A short one counts for more, to bound their number.
fn weight(pieces: &[Piece]) -> usize {
    pieces.iter().map(|piece| piece.host.len()).sum::<usize>().max(SLACK_BYTES / 64)
}
