//! A TCP connection as a wire.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsFd, BorrowedFd};

use nix::libc::MSG_NOSIGNAL;

use super::Wire;
use crate::socket::{Connection, Detached};

/// A write up to this long is gathered into one piece first: `send` is quicker than `sendmsg`.
const GATHER_BYTES: usize = 2 << 10;

/// A proven connection, driven by whoever holds it.
#[derive(Debug)]
pub struct TcpWire {
    stream: Detached,
    path: String,
    gathered: Vec<u8>,
}

impl TcpWire {
    /// Takes `connection` off its reactor.
    pub fn new(connection: Connection, path: String) -> io::Result<Self> {
        Ok(Self { stream: connection.detach()?, path, gathered: Vec::with_capacity(GATHER_BYTES) })
    }
}

impl Wire for TcpWire {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket = &self.stream.socket;
        let outcome = if parts.iter().map(|part| part.len()).sum::<usize>() <= GATHER_BYTES {
            self.gathered.clear();
            parts.iter().for_each(|part| self.gathered.extend_from_slice(part));
            socket.send_with_flags(&self.gathered, MSG_NOSIGNAL)
        } else {
            socket.send_vectored_with_flags(parts, MSG_NOSIGNAL)
        };
        outcome.or_else(nothing_yet)
    }

    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])> {
        let mut socket = &self.stream.socket;
        let outcome = if direct.is_empty() {
            socket.read(spare)
        } else {
            socket.read_vectored(&mut [IoSliceMut::new(direct), IoSliceMut::new(spare)])
        };
        let len = match outcome {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            outcome => outcome.or_else(nothing_yet)?,
        };
        let placed = len.min(direct.len());
        Ok((placed, &spare[..len - placed]))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.stream.as_fd())
    }

    fn path(&self) -> &str {
        &self.path
    }
}

fn nothing_yet(error: io::Error) -> io::Result<usize> {
    match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => Ok(0),
        _ => Err(error),
    }
}
