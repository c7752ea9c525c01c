//! The stream that a link sends: the frames that wait for a connection, and those that wait to be acknowledged.
//!
//! ```text
//!   forgotten |      retained      |        queue
//!  -----------+--------------------+------+-------------->
//!        acknowledged                    sent
//! ```
//!
//! Invariants:
//!
//! - A byte that the peer may have read never changes, so any connection can take the stream up at any offset that the
//!   peer has not acknowledged. `sent` then moves back, possibly into the retained frames.
//! - A lent payload is released once: when it has been acknowledged, or has been copied and no adapter is reading it.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use super::frame::{Header, Kind};
use super::outgoing::{Body, Frame, Payloads};
use super::replay::ReplayPool;
use super::retained::Retained;
use super::targets::Targets;
use super::wire::WireHeader;
use crate::connection::ByteStream;

/// The most pieces in one write.
const MAX_PARTS: usize = 32;
/// A write takes no further frame once it has this much, so that reading gets its turn.
const ENOUGH_BYTES: usize = 256 << 10;
/// About how many frames a busy link retains.
const USUAL_RUNS: usize = 64;
/// A peer that leaves this many frames unacknowledged gets no more acknowledgements, which would add to them.
const MAX_RUNS: usize = 1 << 18;

/// What has become of a frame whose payload was lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It has been written, but the link needs the payload until the peer acknowledges it.
    Retained,
    /// It has been written, and the link is done with the payload.
    Released,
    /// It was retained, and the link is done with the payload.
    Acknowledged,
}

#[derive(Debug)]
pub(super) struct Writer<P> {
    retained: Retained<P>,
    /// The frames after the retained ones. The first few may be written in part or in whole.
    queue: VecDeque<Frame<P>>,
    /// The offset of the next byte to write.
    sent: u64,
    /// How many bytes the peer is known to have read.
    acknowledged: u64,
    /// The offset after the last written frame that is not a mere acknowledgement.
    data_end: u64,
    /// How many of the last bytes that the connection took it may still be reading.
    borrowed: usize,
    /// How many bytes the last frame that was written acknowledges.
    told: u64,
    /// Whether the connection can lose nothing, so that no frame need be retained.
    lossless: bool,
}

impl<P> Default for Writer<P> {
    fn default() -> Self {
        Self {
            retained: Retained::default(),
            queue: VecDeque::with_capacity(16),
            sent: 0,
            acknowledged: 0,
            data_end: 0,
            borrowed: 0,
            told: 0,
            lossless: false,
        }
    }
}

impl<P: Copy> Writer<P> {
    #[inline]
    pub fn push(&mut self, header: Header, body: Body<P>) {
        self.queue.push_back(Frame { header: WireHeader::new(&header), body });
    }

    /// Makes sure that a frame will tell the peer how much has been read by the time that it is written.
    pub fn push_acknowledgement(&mut self) {
        let mut ahead = self.written();
        let has_fresh_frame = self.queue.iter().any(|frame| {
            let is_fresh = ahead == 0;
            ahead = ahead.saturating_sub(len(frame));
            is_fresh
        });
        if !has_fresh_frame && self.retained.runs() < MAX_RUNS {
            self.push(Header::new(Kind::Ack), Body::EMPTY);
        }
    }

    /// Whether nothing is left to write.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.sent == self.retained.end()
    }

    /// Whether the peer has read every frame, apart from mere acknowledgements.
    pub fn is_delivered(&self) -> bool {
        self.data_end <= self.acknowledged && self.queue.iter().all(is_acknowledgement)
    }

    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    #[inline]
    pub fn told(&self) -> u64 {
        self.told
    }

    /// Takes the stream up on a new connection, at the offset that the peer asks for.
    pub fn resume(&mut self, offset: u64, lossless: bool) -> Result<(), String> {
        let first = self.acknowledged.max(self.retained.start());
        if !(first..=self.sent).contains(&offset) {
            return Err(format!(
                "a request to resume at byte {offset}, not in {first}-{}",
                self.sent
            ));
        }
        self.lossless = lossless && self.retained.end() == 0;
        self.retained.reserve(if self.lossless { 0 } else { USUAL_RUNS });
        (self.sent, self.acknowledged, self.borrowed) = (offset, offset, 0);
        Ok(())
    }

    /// Takes the peer's count of the bytes that it has read. A frame that is sent again has an old count.
    #[inline]
    pub fn note_acknowledged(&mut self, offset: u64) -> Result<(), String> {
        if offset > self.sent {
            return Err(format!("an acknowledgement of {offset} bytes, of {} sent", self.sent));
        }
        self.acknowledged = self.acknowledged.max(offset);
        Ok(())
    }

    /// Whether the peer has acknowledged bytes that are still retained.
    #[inline]
    pub fn can_forget(&self) -> bool {
        self.retained.start() < self.acknowledged
    }

    /// The next retained payload that has been acknowledged, and its length.
    #[inline]
    pub fn pop_acknowledged(&mut self, pool: &mut ReplayPool) -> Option<(P, usize)> {
        loop {
            let Frame { header, body } = self.retained.pop(self.acknowledged, pool)?;
            if let Some(payload) = body.token() {
                return Some((payload, header.len as usize));
            }
        }
    }

    /// The next payload in the queue that has been acknowledged, and its length. An adapter that has lost its own
    /// acknowledgement may read those bytes again, but only for a duplicate that the peer's adapter drops.
    #[inline]
    pub fn pop_borrowed(&mut self) -> Option<(P, usize)> {
        loop {
            let end = self.retained.end() + len(self.queue.front()?) as u64;
            if end > self.acknowledged || self.retained.runs() > 0 {
                return None;
            }
            let Frame { header, body } = self.queue.pop_front()?;
            self.retained.skip(&header);
            self.told = header.acknowledged;
            if let Some(payload) = body.token() {
                return Some((payload, header.len as usize));
            }
        }
    }

    /// Writes once, and returns how many bytes went and whether that was all that it offered. Each frame that it
    /// begins acknowledges `received` bytes. Call [`retire`](Self::retire) before any other method.
    ///
    /// # Safety
    ///
    /// A payload in registered memory must stay unchanged until it has been released; or has been
    /// [cancelled](Self::cancel), and `stream` no longer borrows it; or `stream` has been dropped.
    #[allow(unsafe_code)]
    #[inline]
    pub unsafe fn write(
        &mut self,
        stream: &mut dyn ByteStream,
        received: u64,
        payloads: &impl Payloads<P>,
        pool: &ReplayPool,
        targets: Option<&Targets>,
    ) -> io::Result<(usize, bool)> {
        if self.sent < self.retained.end() {
            let bytes = self.retained.bytes(self.sent, payloads, pool);
            let taken = stream.write(&[IoSlice::new(bytes)])?;
            self.sent += taken as u64;
            return Ok((taken, taken == bytes.len()));
        }
        let mut parts = [IoSlice::new(&[]); MAX_PARTS];
        let (mut count, mut offered, mut skip) = (0, 0, self.written());
        let (targets, mut direct) = (targets.filter(|targets| targets.has_theirs()), None);
        'frames: for frame in &mut self.queue {
            if let Some(beyond) = skip.checked_sub(len(frame)) {
                skip = beyond;
                continue;
            }
            if skip == 0 {
                frame.header.acknowledged = received;
                if !self.lossless && !is_acknowledgement(frame) {
                    let is_copied =
                        may_copy(frame) && pool.has_plenty_for(frame.header.len as usize);
                    frame.header.wants_ack |= u8::from(!is_copied);
                }
            }
            let (frame, start) = (&*frame, self.sent + offered as u64 - skip as u64);
            for piece in frame.pieces(skip, payloads).take(MAX_PARTS - count) {
                let found = targets.and_then(|targets| {
                    let offset = skip.checked_sub(frame.header.header_bytes())?;
                    targets.find(&frame.header.decode(), start, offset..offset + piece.len())
                });
                // Bytes that have a target go in a write of their own.
                let before = found.as_ref().map_or(piece.len(), |(run, _)| run.start);
                parts[count] = IoSlice::new(&piece[..before]);
                (count, offered, skip) = (count + 1, offered + before, skip + before);
                if let Some((run, to)) = found {
                    direct = (offered == 0).then(|| (&piece[run], to));
                    break 'frames;
                }
            }
            skip = 0;
            if count == MAX_PARTS || offered >= ENOUGH_BYTES {
                break;
            }
        }
        // SAFETY: the headers and the owned payloads are not registered. The caller keeps each lent payload until
        // `retire` releases it, which waits for `borrowed`, or until `cancel` reports what is still borrowed.
        let (taken, offered) = unsafe {
            match direct {
                Some((bytes, to)) => (stream.write_direct(bytes, to)?, bytes.len()),
                None => (stream.write_zero_copy(&parts[..count])?, offered),
            }
        };
        (self.sent, self.borrowed) = (self.sent + taken as u64, stream.borrowed());
        Ok((taken, taken == offered && taken > 0))
    }

    /// Takes the frames that the connection has finished with off the queue, and reports their payloads. Returns
    /// whether the last of them was streaming, if there was any.
    #[inline]
    pub fn retire(
        &mut self,
        payloads: &impl Payloads<P>,
        pool: &mut ReplayPool,
        mut report: impl FnMut(P, usize, Fate),
    ) -> Option<bool> {
        let mut streaming = None;
        while let Some(frame) = self.queue.front()
            && len(frame) + self.borrowed <= self.written()
        {
            let (header, end) = (&frame.header, self.retained.end() + len(frame) as u64);
            let (payload_len, is_data) = (header.len as usize, !is_acknowledgement(frame));
            self.told = header.acknowledged;
            streaming = Some(header.streaming != 0);
            self.data_end = if is_data { end } else { self.data_end };
            let is_known = end <= self.acknowledged && self.retained.runs() == 0;
            let fate = if self.lossless || is_known {
                self.retained.skip(header);
                Fate::Released
            } else if may_copy(frame) && (header.wants_ack == 0 || pool.has_room_for(payload_len)) {
                self.retained.copy(frame, payloads, pool);
                Fate::Released
            } else {
                Fate::Retained
            };
            if let Some(payload) = frame.body.token() {
                report(payload, payload_len, fate);
            }
            match fate {
                Fate::Retained => {
                    self.queue.pop_front().into_iter().for_each(|f| self.retained.keep_in_place(f))
                }
                _ => drop(self.queue.pop_front()),
            }
        }
        streaming
    }

    /// Lets go of the payloads of the frames that `doomed` picks. A frame that has begun to be written stays in
    /// the stream as a copy, and any other is dropped. Returns whether an adapter may still be reading one of them.
    pub fn cancel(
        &mut self,
        doomed: impl Fn(&WireHeader) -> bool,
        payloads: &impl Payloads<P>,
    ) -> bool {
        for frame in self.retained.in_place().filter(|frame| doomed(&frame.header)) {
            frame.copy_payload(payloads);
        }
        let (mut ahead, mut was_begun, queued) = (self.written(), false, self.queue.len());
        self.queue.retain_mut(|frame| {
            let is_begun = ahead > 0;
            ahead = ahead.saturating_sub(len(frame));
            if is_begun && doomed(&frame.header) {
                was_begun |= frame.copy_payload(payloads).is_some();
            }
            is_begun || !doomed(&frame.header)
        });
        // The peer may be waiting for the acknowledgement that a dropped frame would have carried.
        if self.queue.len() < queued && !self.lossless {
            self.push_acknowledgement();
        }
        self.borrowed > 0 && was_begun
    }

    /// Forgets every frame. Reports the retained payloads as acknowledged, since no answer can come any more.
    pub fn clear(&mut self, pool: &mut ReplayPool, mut report: impl FnMut(P, usize, Fate)) {
        for Frame { header, body } in self.retained.in_place() {
            if let Some(payload) = body.token() {
                report(payload, header.len as usize, Fate::Acknowledged);
            }
        }
        self.retained.clear(pool);
        self.queue.clear();
        (self.sent, self.borrowed) = (self.retained.end(), 0);
    }

    /// How much of the queue the connection has taken.
    #[inline]
    fn written(&self) -> usize {
        self.sent.saturating_sub(self.retained.end()) as usize
    }
}

#[inline]
fn len<P>(frame: &Frame<P>) -> usize {
    frame.header.frame_bytes()
}

#[inline]
fn is_acknowledgement<P>(frame: &Frame<P>) -> bool {
    frame.header.is(Kind::Ack)
}

/// A copy of an acknowledgement could keep a chunk of the pool for as long as the link is idle.
#[inline]
fn may_copy<P>(frame: &Frame<P>) -> bool {
    !matches!(frame.body, Body::Retained(_)) && !is_acknowledgement(frame)
}
