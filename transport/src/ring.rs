//! What the shared-memory, verbs and striped connections have in common.

use std::io::{self, IoSlice};

use ringway_base::copy::copy;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::socket::Detached;

/// The parts of a write, as they are taken from the front.
pub(crate) struct Gather<'a> {
    first: &'a [u8],
    rest: &'a [IoSlice<'a>],
    taken: usize,
}

impl<'a> Gather<'a> {
    pub(crate) fn new(parts: &'a [IoSlice<'a>]) -> Self {
        let mut gather = Self { first: &[], rest: parts, taken: 0 };
        gather.skip(0);
        gather
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.first.is_empty()
    }

    pub(crate) fn taken(&self) -> usize {
        self.taken
    }

    /// What is left.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        std::iter::once(self.first).chain(self.rest.iter().map(|part| &**part))
    }

    /// Takes `len` bytes, of which there must be as many.
    pub(crate) fn skip(&mut self, mut len: usize) {
        self.taken += len;
        while let (true, [next, rest @ ..]) = (len >= self.first.len(), self.rest) {
            (len, self.first, self.rest) = (len - self.first.len(), next, rest);
        }
        self.first = &self.first[len..];
    }

    /// Takes as much as is left and `to` holds, and returns its length.
    pub(crate) fn copy_to(&mut self, to: &mut [u8]) -> usize {
        let mut filled = 0;
        while filled < to.len() && !self.is_empty() {
            let len = self.first.len().min(to.len() - filled);
            copy(&mut to[filled..filled + len], &self.first[..len]);
            filled += len;
            self.skip(len);
        }
        filled
    }
}

/// Copies the start of a ring's `bytes` to `direct`, and splits them as
/// [`ByteStream::read`](crate::connection::ByteStream::read) returns them.
pub(crate) fn place<'a>(bytes: &'a [u8], direct: &mut [u8]) -> (usize, &'a [u8]) {
    let (placed, lent) = bytes.split_at(bytes.len().min(direct.len()));
    copy(&mut direct[..placed.len()], placed);
    (placed.len(), lent)
}

/// A socket that stays open beside a ring. It carries wake-ups, and closes when the peer drops the ring or dies.
#[derive(Debug)]
pub(crate) struct PeerSocket {
    pub(crate) stream: Detached,
    /// Set once the socket has closed: to `Some(None)` for a clean end, or else to the error.
    end: Option<Option<Errno>>,
}

impl PeerSocket {
    pub(crate) fn new(stream: Detached) -> Self {
        Self { stream, end: None }
    }

    /// Wakes the peer. If the byte cannot be sent, the peer has gone or already has a wake-up pending.
    pub(crate) fn wake_peer(&self) {
        let _ = net::send(&self.stream, &[0], SendFlags::NOSIGNAL);
    }

    /// Discards pending wake-ups, and records whether the socket has closed.
    pub(crate) fn drain(&mut self) {
        let end = match net::recv(&self.stream, &mut [0; 64], RecvFlags::empty()) {
            Ok((0, _)) => None,
            Ok(_) | Err(Errno::AGAIN | Errno::INTR) => return,
            Err(error) => Some(error),
        };
        self.end.get_or_insert(end);
    }

    /// Fails as a read would, if [`drain`](Self::drain) has found the end.
    pub(crate) fn check(&self) -> io::Result<()> {
        match self.end {
            None => Ok(()),
            Some(error) => Err(error.map_or(io::ErrorKind::UnexpectedEof.into(), Into::into)),
        }
    }
}
