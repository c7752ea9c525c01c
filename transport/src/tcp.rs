//! A connection over one TCP socket, with or without TLS.
//!
//! It makes its system calls directly. In a threaded process the C library's wrappers handle
//! cancellation around each one, which shows in a small message's time.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::connection::{Batching, ByteStream, Medium, PathHealth, PathInfo, Readiness};
use crate::socket::{Detached, TcpSocket};
use crate::sys::{self, Delivery, Interest, Sending};
use crate::tls::{Records, TlsSocket};

/// A write up to this long is gathered into one piece first: `send` is quicker than `sendmsg`.
const GATHER_BYTES: usize = 2 << 10;

/// An authenticated TCP connection. The thread that holds it does its I/O.
#[derive(Debug)]
pub struct TcpConnection {
    socket: Socket,
    tls: Option<Box<Records>>,
    path: String,
    batching: bool,
}

#[derive(Debug)]
struct Socket {
    stream: Detached,
    gathered: Vec<u8>,
    /// The kernel reports a reset only once. If a write has taken that report, reads must not see an orderly end,
    /// which counts as evidence that the peer has exited.
    was_reset: bool,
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
        let socket =
            Socket { stream, gathered: Vec::with_capacity(GATHER_BYTES), was_reset: false };
        Ok(Self { socket, tls: None, path, batching: false })
    }

    /// The same for a connection that stays encrypted, which its path then says.
    pub fn encrypted(connection: TlsSocket, path: &str) -> io::Result<Self> {
        let (connection, session) = connection.into_parts();
        let tls = Some(Box::new(Records::new(session)?));
        Ok(Self { tls, ..Self::new(connection, format!("{path}, encrypted"))? })
    }

    /// What the kernel has measured, without the bytes that TLS has added.
    pub(crate) fn delivery(&self) -> Delivery {
        let (delivery, overhead) =
            (Delivery::of(&self.socket.stream), self.tls.as_ref().map_or(0, |tls| tls.overhead()));
        Delivery { acknowledged: delivery.acknowledged.saturating_sub(overhead), ..delivery }
    }
}

impl ByteStream for TcpConnection {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match &mut self.tls {
            None => self.socket.write(parts),
            Some(tls) => tls.write(&mut self.socket, parts),
        }
    }

    fn holds_output(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.holds_output())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.tls.as_mut().map_or(Ok(()), |tls| tls.flush(&mut self.socket))
    }

    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])> {
        let Some(tls) = &mut self.tls else { return self.socket.read(direct, spare) };
        tls.read(&mut self.socket, direct, spare)
            .map(|(placed, spilled)| (placed, &spare[..spilled]))
    }

    fn abort(&mut self) {
        self.socket.stream.reset_on_close();
    }
}

impl ByteStream for Socket {
    #[inline]
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket = &self.stream.socket;
        let outcome = if let [part] = parts {
            net::send(socket, part, SendFlags::NOSIGNAL)
        } else if parts.iter().map(|part| part.len()).sum::<usize>() <= GATHER_BYTES {
            self.gathered.clear();
            parts.iter().for_each(|part| self.gathered.extend_from_slice(part));
            net::send(socket, &self.gathered, SendFlags::NOSIGNAL)
        } else {
            net::sendmsg(socket, parts, &mut Default::default(), SendFlags::NOSIGNAL)
        };
        self.was_reset |= outcome == Err(Errno::CONNRESET);
        outcome.or_else(nothing_yet)
    }

    #[inline]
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
            Ok(0) if self.was_reset => return Err(Errno::CONNRESET.into()),
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            outcome => outcome.or_else(nothing_yet)?,
        };
        let placed = len.min(direct.len());
        Ok((placed, &spare[..len - placed]))
    }
}

impl Batching for TcpConnection {
    /// Batching is Nagle's algorithm, which is safe here because the peer does not delay its acknowledgements. The
    /// kernel sends the delayed bytes, so the writer need not call again.
    fn batch(&mut self, on: bool) {
        if on != self.batching && self.socket.stream.socket.set_tcp_nodelay(!on).is_ok() {
            self.batching = on;
        }
    }

    fn acknowledge(&mut self) {
        let _ = self.socket.stream.socket.set_tcp_quickack(true);
    }
}

impl Readiness for TcpConnection {
    fn watch(&self, has_output: bool, add: &mut dyn FnMut(u8, BorrowedFd<'_>, Interest)) {
        add(0, self.socket.stream.as_fd(), Interest { read: true, write: has_output });
    }

    fn arm(&mut self, _: bool) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.holds_input())
    }
}

impl PathInfo for TcpConnection {
    fn medium(&self) -> Medium {
        Medium::Tcp
    }

    fn health(&self) -> PathHealth {
        sys::path_health(&self.socket.stream)
    }

    fn sending(&self) -> Option<Sending> {
        Some(Sending::of(&self.socket.stream))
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

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

    use super::*;

    /// TLS and striping both report a failed write later than it happened, so the read may come first.
    #[test]
    fn a_reset_that_a_write_has_seen_is_not_read_as_an_orderly_end() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream =
            Detached::new(TcpStream::connect(listener.local_addr().unwrap()).unwrap().into());
        socket2::Socket::from(listener.accept().unwrap().0)
            .set_linger(Some(Duration::ZERO))
            .unwrap();
        poll(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).unwrap();
        let mut socket = Socket { stream, gathered: Vec::new(), was_reset: false };
        let reset = io::ErrorKind::ConnectionReset;
        assert_eq!(socket.write(&[IoSlice::new(&[1])]).unwrap_err().kind(), reset);
        assert_eq!(socket.read(&mut [], &mut [0]).unwrap_err().kind(), reset);
    }
}
