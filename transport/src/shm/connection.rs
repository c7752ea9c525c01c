//! Two queues in one mapping, and the socket beside them.

#![allow(unsafe_code)]

use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{self, Ordering};

use super::queue::{CONTROL_BYTES, Memory, Reader, Writer};
use crate::connection::{Batching, ByteStream, Medium, PathInfo, Readiness};
use crate::ring::{Gather, PeerSocket, place};
use crate::sys::{Interest, Mapping};

pub struct ShmConnection {
    mapping: Mapping,
    /// Where our queue and the peer's begin.
    outgoing: usize,
    incoming: usize,
    writer: Writer,
    reader: Reader,
    socket: PeerSocket,
}

/// One queue's part of the mapping.
struct Half<'a>(&'a mut Mapping, usize);

impl ShmConnection {
    /// The length of the mapping for rings of `ring` bytes.
    pub(super) fn bytes(ring: usize) -> usize {
        2 * (CONTROL_BYTES + ring)
    }

    /// Exactly one of the two ends passes `first` as true.
    pub(super) fn new(mapping: Mapping, ring: usize, first: bool, socket: PeerSocket) -> Self {
        let second = Self::bytes(ring) / 2;
        let (outgoing, incoming) = if first { (0, second) } else { (second, 0) };
        let (writer, reader) = (Writer::new(ring), Reader::new(ring));
        Self { mapping, outgoing, incoming, writer, reader, socket }
    }
}

impl ByteStream for ShmConnection {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (mut rest, half) = (Gather::new(parts), &mut Half(&mut self.mapping, self.outgoing));
        let total: usize = parts.iter().map(|part| part.len()).sum();
        while !rest.is_empty()
            && self.writer.push(half, total - rest.taken(), |to| _ = rest.copy_to(to)) > 0
        {
            if self.writer.must_wake(half) {
                self.socket.wake_peer();
            }
        }
        Ok(rest.taken())
    }

    fn read<'a>(&'a mut self, direct: &mut [u8], _: &'a mut [u8]) -> io::Result<(usize, &'a [u8])> {
        let record = self.reader.peek(&Half(&mut self.mapping, self.incoming));
        let record = record
            .map_err(|len| io::Error::other(format!("the peer wrote a record of {len} bytes")))?;
        if record.is_empty() && self.socket.check().is_err() {
            // As with a socket, the end is clean only if the peer had read everything.
            let drained = self.writer.is_drained(&Half(&mut self.mapping, self.outgoing));
            return Err(if drained { UnexpectedEof } else { ConnectionReset }.into());
        }
        // SAFETY: the writer has published the record, and leaves it alone until `recycle` ends the borrow.
        let bytes =
            unsafe { self.mapping.bytes(self.incoming + record.start..self.incoming + record.end) };
        Ok(place(bytes, direct))
    }

    fn recycle(&mut self) {
        if self.reader.pop(&Half(&mut self.mapping, self.incoming)) {
            self.socket.wake_peer();
        }
    }
}

impl Batching for ShmConnection {}

impl Readiness for ShmConnection {
    fn watch(&self, _: bool, add: &mut dyn FnMut(u8, BorrowedFd<'_>, Interest)) {
        add(0, self.socket.stream.as_fd(), Interest::READ);
    }

    fn arm(&mut self, has_output: bool) -> bool {
        self.reader.arm(&Half(&mut self.mapping, self.incoming))
            || (has_output && self.writer.arm(&Half(&mut self.mapping, self.outgoing)))
    }

    fn woken(&mut self, _: u8) {
        self.socket.drain();
    }
}

impl PathInfo for ShmConnection {
    fn medium(&self) -> Medium {
        Medium::Shm
    }

    fn path(&self) -> &str {
        super::file::PATH
    }
}

impl Drop for ShmConnection {
    fn drop(&mut self) {
        self.reader.close(&Half(&mut self.mapping, self.incoming));
    }
}

impl Memory for Half<'_> {
    #[inline]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.0.word(self.1 + offset).load(order)
    }

    #[inline]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.0.word(self.1 + offset).store(value, order);
    }

    #[inline]
    fn swap(&self, offset: usize, value: u64) -> u64 {
        self.0.word(self.1 + offset).swap(value, Ordering::Relaxed)
    }

    #[inline]
    fn fence(&self) {
        atomic::fence(Ordering::SeqCst);
    }

    #[inline]
    fn fill(&mut self, range: Range<usize>, write: impl FnOnce(&mut [u8])) {
        // SAFETY: the reader has let go of these bytes, and looks at none until their record is published.
        write(unsafe { self.0.bytes_mut(self.1 + range.start..self.1 + range.end) });
    }
}
