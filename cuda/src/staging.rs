//! One buffer's pipeline: windows are fetched ahead of the engine, and stored behind it.
//!
//! ```text
//! | back on the device | being stored | used by the engine | being fetched | untouched |
//! ```
//!
//! The window that the engine needs next always gets host memory, which is pageable if the pool is used up. Calls
//! hold their windows while they wait for peers, so waiting for the pool could deadlock two groups.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::task::{self, Poll};

use ringway_base::Fault;
use ringway_base::os::fork::Epoch;
use ringway_collectives::{Extent, Touch};
use ringway_engine::Stage;

use crate::copier::CopyRequest;
use crate::driver::{self, Context};
use crate::pool::{self, Buffer, MAX_BUFFER_BYTES};
use crate::shared::{Fence, Piece, Shared, State, total_bytes};
use crate::span::{Span, refusal};
use crate::stream_wait;

/// How far fetching runs ahead, and how far storing may fall behind.
const SLACK_BYTES: usize = 4 << 20;

/// An input or an output on a device.
pub struct Staging {
    /// Each span's byte range within the whole buffer, and its device address.
    spans: Vec<(Range<usize>, u64)>,
    /// The longest piece that holds whole elements.
    piece_bytes: usize,
    output: bool,
    context: Context,
    shared: Arc<Shared>,
    /// How many windows have been requested, have become available to the engine, and have been finished.
    requested: u64,
    available: u64,
    finished: u64,
    /// The bytes of the windows that have been requested, and are not yet available to the engine.
    ahead: usize,
    /// The pieces that are available to the engine, by offset; and those offsets, by window.
    pieces: BTreeMap<usize, Piece>,
    windows: BTreeMap<u64, Vec<usize>>,
}

impl Staging {
    /// Checks `spans`, which together are one buffer that is not empty, and records an event on each of their
    /// streams.
    ///
    /// # Safety
    ///
    /// Until the fence is dropped, the memory, its streams and its context stay alive, and nothing but the
    /// work now on those streams writes the memory or, for an output, reads it.
    pub unsafe fn open(spans: &[Span], output: bool) -> Result<(Self, Fence), Fault> {
        driver::start()?;
        let shared = Arc::<Shared>::default();
        let (mut ranges, mut streams, mut common, mut end) = (Vec::new(), Vec::new(), None, 0);
        for span in spans.iter().filter(|span| span.bytes() > 0) {
            // SAFETY: the driver has been started, and the stream is alive.
            let context = unsafe { span.locate() }?;
            if *common.get_or_insert(context) != context {
                let text = "the joined slices lie on different GPUs, or in different contexts";
                return Err(refusal(text));
            }
            if !streams.contains(&span.stream) {
                streams.push(span.stream);
                // SAFETY: as above, and `locate` has checked its context.
                unsafe { stream_wait::start(span, context, &shared) }?;
            }
            ranges.push((end..end + span.bytes(), span.address));
            end += span.bytes();
        }
        let context = common.ok_or_else(|| refusal("an empty buffer needs no staging"))?;
        pool::pin(context);
        let fence = Fence(Arc::clone(&shared), Epoch::now());
        let staging = Self {
            spans: ranges,
            piece_bytes: MAX_BUFFER_BYTES - MAX_BUFFER_BYTES % spans[0].element_bytes,
            output,
            context,
            shared,
            requested: 0,
            available: 0,
            finished: 0,
            ahead: 0,
            pieces: BTreeMap::new(),
            windows: BTreeMap::new(),
        };
        Ok((staging, fence))
    }

    /// Asks for the window that is `needed`, and for those after it as far as the pool allows.
    fn request(&mut self, needed: Extent<'_>) -> Result<(), Fault> {
        while self.requested < needed.windows()
            && (self.requested <= needed.window || self.ahead < SLACK_BYTES)
        {
            let urgent = self.requested <= needed.window;
            let Some(pieces) = self.allocate(needed.at(self.requested), urgent)? else { break };
            self.ahead += weight(&pieces);
            if pieces.iter().any(|piece| piece.read) {
                self.copy_request(pieces, Some(self.requested)).send()?;
            } else {
                self.shared.lock().fetched.insert(self.requested, pieces);
            }
            self.requested += 1;
        }
        Ok(())
    }

    /// Allocates host memory for what a window touches. It returns `None` if the pool is used up and the window can
    /// wait.
    fn allocate(&self, window: Extent<'_>, urgent: bool) -> Result<Option<Vec<Piece>>, Fault> {
        let mut pieces = Vec::new();
        for Touch { mut bytes, read, written } in window.touches(self.output) {
            while !bytes.is_empty() {
                let offset = bytes.start;
                // Past the last span this panics, rather than copy outside the buffer.
                let (span, address) =
                    &self.spans[self.spans.partition_point(|(span, _)| span.end <= offset)];
                let len = bytes.len().min(span.end - offset).min(self.piece_bytes);
                let host = match Buffer::pooled(len) {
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

    fn copy_request(&self, pieces: Vec<Piece>, fetch: Option<u64>) -> CopyRequest {
        CopyRequest { context: self.context, shared: Arc::clone(&self.shared), pieces, fetch }
    }

    /// Returns what `look` finds in the state. If it finds nothing, the task is woken when the state changes.
    fn poll<T>(
        &self,
        context: &task::Context<'_>,
        look: impl FnOnce(&mut State) -> Option<T>,
    ) -> Poll<Result<T, Fault>> {
        let mut state = self.shared.lock();
        if let Some(fault) = &state.failure {
            return Poll::Ready(Err(fault.clone()));
        }
        if let Some(found) = look(&mut state) {
            return Poll::Ready(Ok(found));
        }
        state.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl Stage for Staging {
    fn bytes(&self, range: Range<usize>) -> &[u8] {
        let (offset, piece) = self.pieces.range(..=range.start).next_back().expect(NOT_FETCHED);
        &piece.host[within(range, *offset, piece)]
    }

    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        let (offset, piece) = self.pieces.range_mut(..=range.start).next_back().expect(NOT_FETCHED);
        let range = within(range, *offset, piece);
        &mut piece.host[range]
    }

    fn rewind(&mut self) {
        (self.requested, self.available, self.finished) = (0, 0, 0);
    }

    fn poll_fetch(
        &mut self,
        extent: Extent<'_>,
        context: &mut task::Context<'_>,
    ) -> Poll<Result<(), Fault>> {
        if extent.window < self.available {
            return Poll::Ready(Ok(()));
        }
        let may_go_on = |state: &mut State| {
            (state.busy_streams == 0 && state.storing <= SLACK_BYTES).then_some(())
        };
        task::ready!(self.poll(context, may_go_on))?;
        self.request(extent)?;
        let pieces =
            task::ready!(self.poll(context, |state| state.fetched.remove(&extent.window)))?;
        (self.available, self.ahead) = (extent.window + 1, self.ahead - weight(&pieces));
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
                self.shared.lock().storing += total_bytes(&pieces);
                self.copy_request(pieces, None).send()?;
            }
        }
        let last = self.finished == extent.windows();
        self.poll(context, |state| (!last || state.storing == 0).then_some(()))
    }
}

const NOT_FETCHED: &str = "the engine touches only the windows that it has fetched";

/// The part of `range` that lies in a piece that begins at `offset`.
fn within(range: Range<usize>, offset: usize, piece: &Piece) -> Range<usize> {
    assert!(range.start - offset < piece.host.len(), "{NOT_FETCHED}");
    range.start - offset..piece.host.len().min(range.end - offset)
}

/// A window's cost against [`SLACK_BYTES`]. There is a minimum, to limit the number of short windows.
fn weight(pieces: &[Piece]) -> usize {
    total_bytes(pieces).max(SLACK_BYTES / 64)
}
