//! The frames that wait for a connection.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use super::frame::{HEADER_BYTES, Header};
use crate::connection::ByteStream;

/// The most pieces in one write.
const MAX_PARTS: usize = 32;
/// A write takes no further frame once it has this much, so that reading gets its turn.
const ENOUGH_BYTES: usize = 256 << 10;

/// Finds the bytes of queued frames, whose payloads are tokens of type `P`.
pub trait Payloads<P> {
    /// A non-empty run of a payload's bytes that starts at `offset`. It may reach past the frame's end.
    fn bytes<'a>(&'a self, payload: &'a P, offset: usize) -> &'a [u8];
}

/// A queue of frames whose payloads stay where they are until they are written.
#[derive(Debug)]
pub(super) struct Writer<P> {
    queue: VecDeque<(Header, P)>,
    /// How much of the queue the connection has taken.
    written: usize,
    /// How many of the last bytes that it took it may still be reading.
    borrowed: usize,
    /// The rest of a frame that was cancelled half-way. It goes before the queue.
    leftover: VecDeque<u8>,
}

impl<P> Default for Writer<P> {
    fn default() -> Self {
        Self {
            queue: VecDeque::with_capacity(16),
            written: 0,
            borrowed: 0,
            leftover: VecDeque::new(),
        }
    }
}

impl<P> Writer<P> {
    /// Adds a frame.
    pub fn push(&mut self, header: Header, payload: P) {
        self.queue.push_back((header, payload));
    }

    /// Whether nothing is left to write.
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.leftover.is_empty()
    }

    /// Writes once, and returns how many bytes went and whether that was all that it offered. Call
    /// [`pop_written`](Self::pop_written) until it returns nothing before any other method.
    ///
    /// # Safety
    ///
    /// A payload in registered memory must stay unchanged until its frame has been popped; or has been
    /// [cancelled](Self::cancel), and `stream` no longer borrows it; or `stream` has been dropped.
    #[allow(unsafe_code)]
    pub unsafe fn write(
        &mut self,
        stream: &mut dyn ByteStream,
        payloads: &impl Payloads<P>,
    ) -> io::Result<(usize, bool)> {
        if !self.leftover.is_empty() {
            let taken = stream.write(&[IoSlice::new(self.leftover.make_contiguous())])?;
            self.leftover.drain(..taken);
            self.borrowed = stream.borrowed();
            return Ok((taken, self.leftover.is_empty()));
        }
        let mut parts = [IoSlice::new(&[]); MAX_PARTS];
        let (mut count, mut offered, mut skip) = (0, 0, self.written);
        for (header, payload) in &self.queue {
            if let Some(beyond) = skip.checked_sub(header.frame_bytes()) {
                skip = beyond;
                continue;
            }
            for piece in
                pieces(header, skip, |at| payloads.bytes(payload, at)).take(MAX_PARTS - count)
            {
                parts[count] = IoSlice::new(piece);
                count += 1;
                offered += piece.len();
            }
            skip = 0;
            if count == MAX_PARTS || offered >= ENOUGH_BYTES {
                break;
            }
        }
        // SAFETY: the headers are not registered. The caller keeps each payload until it is popped, which
        // waits for `borrowed`, or cancelled, which reports what is still borrowed.
        let taken = unsafe { stream.write_zero_copy(&parts[..count]) }?;
        (self.written, self.borrowed) = (self.written + taken, stream.borrowed());
        Ok((taken, taken == offered && taken > 0))
    }

    /// The oldest frame, if the connection has finished with all of it.
    pub fn pop_written(&mut self) -> Option<(Header, P)> {
        let (header, _) = self.queue.front()?;
        self.written =
            self.written.checked_sub(header.frame_bytes()).filter(|&rest| rest >= self.borrowed)?;
        self.queue.pop_front()
    }

    /// Forgets the frames that `doomed` picks. One that is half written is finished from a copy, which
    /// keeps the stream whole for the others. Returns whether an adapter may still be
    /// reading one of their payloads.
    pub fn cancel(
        &mut self,
        doomed: impl Fn(&Header) -> bool,
        payloads: &impl Payloads<P>,
    ) -> bool {
        let (before, mut ahead) = (self.written, self.written);
        self.queue.retain(|(header, payload)| {
            let taken = ahead.min(header.frame_bytes());
            ahead -= taken;
            if doomed(header) && taken > 0 {
                for piece in pieces(header, taken, |at| payloads.bytes(payload, at)) {
                    self.leftover.extend(piece);
                }
                self.written -= taken;
            }
            !doomed(header)
        });
        self.borrowed > 0 && self.written < before
    }
}

/// The bytes of one frame, after the first `skip`.
fn pieces<'a>(
    header: &'a Header,
    mut skip: usize,
    payload: impl Fn(usize) -> &'a [u8],
) -> impl Iterator<Item = &'a [u8]> {
    let total = header.frame_bytes();
    std::iter::from_fn(move || {
        let run = match skip.checked_sub(HEADER_BYTES) {
            None => &bytemuck::bytes_of(header)[skip..],
            Some(_) if skip == total => return None,
            Some(offset) => payload(offset),
        };
        let piece = &run[..run.len().min(total - skip)];
        skip += piece.len();
        Some(piece)
    })
}
