//! What the wires that cut their own records have in common.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};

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

/// Splits a ring's bytes as [`Connection::read`](super::Connection::read) returns them.
pub(crate) fn place<'a>(bytes: &'a [u8], direct: &mut [u8]) -> (usize, &'a [u8]) {
    let (placed, lent) = bytes.split_at(bytes.len().min(direct.len()));
    copy(&mut direct[..placed.len()], placed);
    (placed.len(), lent)
}

/// A connection beside a ring, which ends when the peer lets go of the ring or dies.
#[derive(Debug)]
pub(crate) struct Lifeline {
    stream: Detached,
    /// Why it ended: `None` within for no error.
    end: Option<Option<Errno>>,
}

impl Lifeline {
    pub(crate) fn new(stream: Detached) -> Self {
        Self { stream, end: None }
    }

    /// Wakes the peer. If that cannot be sent, the peer has gone or has a byte to wake for already.
    pub(crate) fn ring(&self) {
        let _ = net::send(&self.stream, &[0], SendFlags::NOSIGNAL);
    }

    /// Discards what has come, and notes if that is the end.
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

impl AsFd for Lifeline {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
