//! The frames that have been written, and are kept until the peer acknowledges them.

use std::collections::VecDeque;

use super::outgoing::{Frame, Payloads};
use super::replay::{Copies, ReplayPool};
use super::wire::WireHeader;

/// A stretch of the stream that ends with a whole frame.
#[derive(Debug)]
pub(super) struct Retained<P> {
    /// The offset of its first byte, and of the byte after its last.
    start: u64,
    end: u64,
    runs: VecDeque<Run<P>>,
    copies: Copies,
}

#[derive(Debug)]
enum Run<P> {
    /// So many bytes of `copies`.
    Copied(usize),
    /// A frame whose payload stays where it is.
    InPlace(Frame<P>),
}

impl<P> Default for Retained<P> {
    fn default() -> Self {
        Self { start: 0, end: 0, runs: VecDeque::new(), copies: Copies::default() }
    }
}

impl<P: Copy> Retained<P> {
    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.end
    }

    #[inline]
    pub(super) fn start(&self) -> u64 {
        self.start
    }

    pub(super) fn runs(&self) -> usize {
        self.runs.len()
    }

    pub(super) fn reserve(&mut self, runs: usize) {
        self.runs.reserve(runs.saturating_sub(self.runs.len()));
    }

    /// Passes over a frame that need not be kept. Nothing may be retained.
    #[inline]
    pub(super) fn skip(&mut self, header: &WireHeader) {
        self.end += header.frame_bytes() as u64;
        self.start = self.end;
    }

    #[inline]
    pub(super) fn copy(
        &mut self,
        frame: &Frame<P>,
        payloads: &impl Payloads<P>,
        pool: &mut ReplayPool,
    ) {
        frame.pieces(0, payloads).for_each(|piece| self.copies.append(piece, pool));
        let len = frame.header.frame_bytes();
        self.end += len as u64;
        match self.runs.back_mut() {
            Some(Run::Copied(run)) => *run += len,
            _ => self.runs.push_back(Run::Copied(len)),
        }
    }

    pub(super) fn keep_in_place(&mut self, frame: Frame<P>) {
        self.end += frame.header.frame_bytes() as u64;
        self.runs.push_back(Run::InPlace(frame));
    }

    /// Forgets the bytes before `offset`, as far as the first frame among them that is kept in place, which it returns.
    #[inline]
    pub(super) fn pop(&mut self, offset: u64, pool: &mut ReplayPool) -> Option<Frame<P>> {
        while self.start < offset {
            let known = offset - self.start;
            match self.runs.front_mut()? {
                Run::Copied(run) => {
                    let len = known.min(*run as u64) as usize;
                    self.copies.discard(len, pool);
                    (self.start, *run) = (self.start + len as u64, *run - len);
                    if *run > 0 {
                        break;
                    }
                }
                Run::InPlace(frame) if known < frame.header.frame_bytes() as u64 => break,
                Run::InPlace(frame) => self.start += frame.header.frame_bytes() as u64,
            }
            if let Some(Run::InPlace(frame)) = self.runs.pop_front() {
                return Some(frame);
            }
        }
        None
    }

    /// A non-empty run of the bytes that starts at `offset`, which lies within the stretch.
    pub(super) fn bytes<'a>(
        &'a self,
        offset: u64,
        payloads: &'a impl Payloads<P>,
        pool: &'a ReplayPool,
    ) -> &'a [u8] {
        let (mut skip, mut copied) = ((offset - self.start) as usize, 0);
        for run in &self.runs {
            match run {
                &Run::Copied(len) if skip < len => {
                    let bytes = self.copies.bytes(copied + skip, pool);
                    return &bytes[..bytes.len().min(len - skip)];
                }
                Run::Copied(len) => (skip, copied) = (skip - len, copied + len),
                Run::InPlace(frame) => match skip.checked_sub(frame.header.frame_bytes()) {
                    Some(beyond) => skip = beyond,
                    None => return frame.pieces(skip, payloads).next().unwrap_or_default(),
                },
            }
        }
        unreachable!("an offset is checked against the stretch before the stream resumes from it")
    }

    pub(super) fn in_place(&mut self) -> impl Iterator<Item = &mut Frame<P>> {
        self.runs.iter_mut().filter_map(|run| match run {
            Run::InPlace(frame) => Some(frame),
            Run::Copied(_) => None,
        })
    }

    pub(super) fn clear(&mut self, pool: &mut ReplayPool) {
        self.copies.clear(pool);
        self.runs.clear();
        self.start = self.end;
    }
}
