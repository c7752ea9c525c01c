//! A connection over one TCP socket.
//!
//! It makes its system calls directly. In a threaded process the C library's wrappers handle
//! cancellation around each one, which shows in a small message's time.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::connection::{Batching, ByteStream, Medium, PathHealth, PathInfo, Readiness};
use crate::socket::{Detached, TcpSocket};
use crate::sys::{self, Interest};

/// A write up to this long is gathered into one piece first: `send` is quicker than `sendmsg`.
const GATHER_BYTES: usize = 2 << 10;

/// An authenticated TCP connection. The thread that holds it does its I/O.
#[derive(Debug)]
pub struct TcpConnection {
    pub(crate) stream: Detached,
    path: String,
    gathered: Vec<u8>,
    batching: bool,
}

impl TcpConnection {
    /// Takes `connection` off its reactor.
    pub fn new(connection: TcpSocket, path: String) -> io::Result<Self> {
        let local = connection.local.ip().is_loopback();
        let stream = connection.detach()?;
        if local {
            // Loopback has no congestion to control, and a host's default may pace it all the same.
            // Every process may ask for Reno.
            let _ = stream.socket.set_tcp_congestion(b"reno");
        }
        Ok(Self { stream, path, gathered: Vec::with_capacity(GATHER_BYTES), batching: false })
    }
}

impl ByteStream for TcpConnection {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket = &self.stream.socket;
        let outcome = if parts.iter().map(|part| part.len()).sum::<usize>() <= GATHER_BYTES {
            self.gathered.clear();
            parts.iter().for_each(|part| self.gathered.extend_from_slice(part));
            net::send(socket, &self.gathered, SendFlags::NOSIGNAL)
        } else {
            net::sendmsg(socket, parts, &mut Default::default(), SendFlags::NOSIGNAL)
        };
        outcome.or_else(nothing_yet)
    }

    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])> {
        let (socket, flags) = (&self.stream.socket, RecvFlags::empty());
        let outcome = if direct.is_empty() {
            net::recv(socket, &mut *spare, flags).map(|(len, _)| len)
        } else {
            let parts = &mut [IoSliceMut::new(direct), IoSliceMut::new(spare)];
            net::recvmsg(socket, parts, &mut Default::default(), flags).map(|message| message.bytes)
        };
        let len = match outcome {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            outcome => outcome.or_else(nothing_yet)?,
        };
        let placed = len.min(direct.len());
        Ok((placed, &spare[..len - placed]))
    }

    fn abort(&mut self) {
        self.stream.reset_on_close();
    }
}

impl Batching for TcpConnection {
    /// Batching is Nagle's algorithm, which is safe here because the peer does not delay its acknowledgements. The
    /// kernel sends the delayed bytes, so the writer need not call again.
    fn batch(&mut self, on: bool) {
        if on != self.batching && self.stream.socket.set_tcp_nodelay(!on).is_ok() {
            self.batching = on;
        }
    }

    fn acknowledge(&mut self) {
        let _ = self.stream.socket.set_tcp_quickack(true);
    }
}

impl Readiness for TcpConnection {
    fn watch(&self, has_output: bool, add: &mut dyn FnMut(u8, BorrowedFd<'_>, Interest)) {
        add(0, self.stream.as_fd(), Interest { read: true, write: has_output });
    }
}

impl PathInfo for TcpConnection {
    fn medium(&self) -> Medium {
        Medium::Tcp
    }

    fn health(&self) -> PathHealth {
        sys::path_health(&self.stream)
    }

    fn path(&self) -> &str {
        &self.path
    }
}

fn nothing_yet(error: Errno) -> io::Result<usize> {
    match error {
        Errno::AGAIN | Errno::INTR => Ok(0),
        _ => Err(error.into()),
    }
}
