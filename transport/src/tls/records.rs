//! TLS for a link, over a socket that never blocks.
//!
//! Unlike a plain socket, this holds bytes in both directions that `poll` cannot see. The owner must call
//! [`flush`](Records::flush) while it [holds output](Records::holds_output), and must not sleep while it
//! [holds input](Records::holds_input).

use std::io::{self, IoSlice, Read, Write};
use std::ops::Range;

use rustls::Connection;

use super::config::feed;
use crate::connection::ByteStream;
use crate::ring::Gather;

/// The most that is read, or encrypted, for one system call. It stays in the processor's cache.
const BATCH_BYTES: usize = 128 << 10;
const GATHER_BYTES: usize = 2 << 10;
const MAX_PARTS: usize = 33;

#[derive(Debug)]
pub(crate) struct Records {
    session: Box<Connection>,
    /// What has been read from the socket, and the part of it that the session has not had.
    input: Box<[u8]>,
    unfed: Range<usize>,
    plaintext_bytes: usize,
    gathered: Vec<u8>,
    /// Errors that came after some bytes of a call had been moved. The next call returns them.
    read_failure: Option<io::Error>,
    write_failure: Option<io::Error>,
    /// The bytes that have been taken, and those that the socket has been given for them.
    taken: u64,
    sent: u64,
    /// The difference, when nothing was last held.
    overhead: u64,
}

impl Records {
    pub(crate) fn new(mut session: Box<Connection>) -> io::Result<Self> {
        session.set_buffer_limit(Some(BATCH_BYTES));
        let state = session.process_new_packets().map_err(io::Error::other)?;
        Ok(Self {
            plaintext_bytes: state.plaintext_bytes_to_read(),
            session,
            input: vec![0; BATCH_BYTES].into(),
            unfed: 0..0,
            gathered: Vec::with_capacity(GATHER_BYTES),
            read_failure: None,
            write_failure: None,
            taken: 0,
            sent: 0,
            overhead: 0,
        })
    }

    /// As [`ByteStream::write`].
    pub(crate) fn write(
        &mut self,
        socket: &mut impl ByteStream,
        parts: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        self.flush(socket)?;
        let mut rest = Gather::new(parts);
        while !rest.is_empty() && !self.holds_output() {
            let outcome = self.encrypt(&rest).and_then(|len| {
                rest.skip(len);
                self.taken += len as u64;
                if len == 0 { Err(io::ErrorKind::WriteZero.into()) } else { self.flush(socket) }
            });
            self.write_failure = outcome.err();
        }
        Ok(rest.taken())
    }

    /// Gives the socket as much of the held output as it takes.
    pub(crate) fn flush(&mut self, socket: &mut impl ByteStream) -> io::Result<()> {
        self.write_failure.take().map_or(Ok(()), Err)?;
        while self.session.wants_write() {
            match self.session.write_tls(&mut Writer(socket))? {
                0 => return Ok(()),
                len => self.sent += len as u64,
            }
        }
        self.overhead = self.sent - self.taken;
        Ok(())
    }

    /// Fills `direct` and then `spare` as far as it can, and returns how many bytes each has got.
    pub(crate) fn read(
        &mut self,
        socket: &mut impl ByteStream,
        direct: &mut [u8],
        spare: &mut [u8],
    ) -> io::Result<(usize, usize)> {
        if !self.holds_input() {
            self.unfed = 0..socket.read(&mut [], &mut self.input)?.1.len();
            if self.unfed.is_empty() {
                return Ok((0, 0));
            }
        }
        let placed = self.fill(direct);
        let spilled = if placed == direct.len() { self.fill(spare) } else { 0 };
        self.read_failure.take_if(|_| placed + spilled == 0).map_or(Ok((placed, spilled)), Err)
    }

    pub(crate) fn holds_output(&self) -> bool {
        self.session.wants_write() || self.write_failure.is_some()
    }

    pub(crate) fn holds_input(&self) -> bool {
        self.plaintext_bytes > 0 || !self.unfed.is_empty() || self.read_failure.is_some()
    }

    /// How many more bytes the socket has been given than were written.
    pub(crate) fn overhead(&self) -> u64 {
        self.overhead
    }

    /// Has the session change its keys, as it does by itself after 2²⁴ records.
    #[cfg(test)]
    pub(super) fn refresh_keys(&mut self) {
        self.session.refresh_traffic_keys().unwrap();
    }

    /// Has the session take the start of `rest`, and returns how much.
    fn encrypt(&mut self, rest: &Gather<'_>) -> io::Result<usize> {
        // The session allocates a list for several pieces, which shows in a small message's time.
        if rest.pieces().map(<[u8]>::len).sum::<usize>() <= GATHER_BYTES {
            self.gathered.clear();
            rest.pieces().for_each(|piece| self.gathered.extend_from_slice(piece));
            return self.session.writer().write(&self.gathered);
        }
        let (mut pieces, mut count) = ([IoSlice::new(&[]); MAX_PARTS], 0);
        for (slot, piece) in pieces.iter_mut().zip(rest.pieces()) {
            (*slot, count) = (IoSlice::new(piece), count + 1);
        }
        self.session.writer().write_vectored(&pieces[..count])
    }

    fn fill(&mut self, buffer: &mut [u8]) -> usize {
        let mut filled = 0;
        while filled < buffer.len() && self.read_failure.is_none() && self.holds_input() {
            self.read_failure = if self.plaintext_bytes > 0 {
                let read = self.session.reader().read(&mut buffer[filled..]);
                read.map(|len| {
                    (filled, self.plaintext_bytes) = (filled + len, self.plaintext_bytes - len)
                })
                .err()
            } else {
                let mut bytes = &self.input[self.unfed.clone()];
                let fed = feed(&mut self.session, &mut bytes);
                self.unfed.start = self.unfed.end - bytes.len();
                fed.map(|len| self.plaintext_bytes = len).err()
            };
        }
        filled
    }
}

struct Writer<'a, S>(&'a mut S);

impl<S: ByteStream> Write for Writer<'_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.write(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
