//! TLS on a reactor.
//!
//! This differs from `tokio-rustls` in two ways. Unless told otherwise, it reads no byte beyond the record that it needs,
//! so the socket can go on without TLS. And a write ends only when the socket has taken it, so nothing has to be flushed.

use std::future::poll_fn;
use std::io::{self, IoSlice, Read, Write};
use std::ops::Deref;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustls::Connection;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::config::{client, feed, server};
use crate::socket::TcpSocket;

/// A record's type, a version, and its length in two bytes.
const HEADER_BYTES: usize = 5;
const READ_BYTES: usize = 4 << 10;
/// A session takes no bytes while it has more plaintext than this.
const MAX_PLAINTEXT_BYTES: usize = 16 << 10;

/// A TCP socket with TLS.
pub type TlsSocket = Tls<TcpSocket>;

/// A stream with TLS. A write that is pending must be repeated with the same bytes, as `write_all` does.
#[derive(Debug)]
pub struct Tls<S> {
    socket: S,
    session: Box<Connection>,
    position: Position,
    reads_ahead: bool,
    /// What has been read ahead while the session had no room.
    unfed: Vec<u8>,
    /// How many bytes of the pending write have been encrypted.
    taken: usize,
}

/// Where the bytes that have been read end, within their record.
#[derive(Debug, Default)]
struct Position {
    header: [u8; HEADER_BYTES],
    header_read: usize,
    body_left: usize,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Tls<S> {
    /// The dialler's end, and its first bytes, which the caller must send.
    pub fn client(socket: S) -> io::Result<(Self, Vec<u8>)> {
        let (mut tls, mut first) = (Self::new(socket, client()?), Vec::new());
        tls.session.write_tls(&mut first)?;
        Ok((tls, first))
    }

    /// The listener's end.
    pub fn server(socket: S) -> io::Result<Self> {
        Ok(Self::new(socket, server()?))
    }

    /// Runs the handshake. The dialler's last flight goes with its first write.
    pub async fn shake_hands(&mut self) -> io::Result<()> {
        while self.session.is_handshaking() {
            poll_fn(|context| self.poll_send(context)).await?;
            if !poll_fn(|context| self.poll_receive(context)).await? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    /// A value that both ends of this TLS connection have, and no other connection has (RFC 9266).
    pub fn binding(&self) -> io::Result<[u8; 32]> {
        let label = b"EXPORTER-Channel-Binding";
        self.session.export_keying_material([0; 32], label, None).map_err(io::Error::other)
    }

    /// The socket, for what comes before the handshake.
    pub fn socket_mut(&mut self) -> &mut S {
        &mut self.socket
    }

    /// Saves system calls on a stream that will never go on without TLS.
    pub fn read_ahead(&mut self) {
        self.reads_ahead = true;
    }

    /// Goes on without TLS. Both ends must do so at the same point of their protocol.
    pub fn into_plain(self) -> S {
        debug_assert!(!self.reads_ahead, "plain bytes may have been read as records");
        self.socket
    }

    pub(crate) fn into_parts(self) -> (S, Box<Connection>) {
        (self.socket, self.session)
    }

    fn new(socket: S, session: Connection) -> Self {
        Self {
            socket,
            session: Box::new(session),
            position: Position::default(),
            reads_ahead: false,
            unfed: Vec::new(),
            taken: 0,
        }
    }

    /// Reads once, and returns false at the end of the stream.
    fn poll_receive(&mut self, context: &mut Context<'_>) -> Poll<io::Result<bool>> {
        if !self.unfed.is_empty() {
            let unfed = std::mem::take(&mut self.unfed);
            return Poll::Ready(self.feed(&unfed).map(|()| true));
        }
        // During the handshake the peer waits for an answer, so nothing but records can have come.
        let wanted = if self.reads_ahead || self.session.is_handshaking() {
            READ_BYTES
        } else {
            self.position.wanted()
        };
        let mut buffer = [0; READ_BYTES];
        let mut buffer = ReadBuf::new(&mut buffer[..wanted.min(READ_BYTES)]);
        ready!(Pin::new(&mut self.socket).poll_read(context, &mut buffer))?;
        self.position.advance(buffer.filled());
        self.feed(buffer.filled())?;
        Poll::Ready(Ok(!buffer.filled().is_empty()))
    }

    fn feed(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() && feed(&mut self.session, &mut bytes)? <= MAX_PLAINTEXT_BYTES {}
        self.unfed.extend(bytes);
        Ok(())
    }

    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.session.wants_write() {
            match self.session.write_tls(&mut Polled(Pin::new(&mut self.socket), context)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Poll::Pending,
                Ok(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                outcome => drop(outcome?),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S> Deref for Tls<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.socket
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Tls<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            match self.session.reader().read(buffer.initialize_unfilled()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome.map(|len| buffer.advance(len))),
            }
            if !ready!(self.poll_receive(context))? {
                return Poll::Ready(Ok(()));
            }
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Tls<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.taken == 0 {
            self.taken = self.session.writer().write(bytes)?;
        }
        let sent = ready!(self.poll_send(context));
        let taken = std::mem::take(&mut self.taken);
        Poll::Ready(sent.map(|()| taken.min(bytes.len())))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_send(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

impl Position {
    /// How many further bytes are sure to belong to a record.
    fn wanted(&self) -> usize {
        if self.body_left > 0 { self.body_left } else { HEADER_BYTES - self.header_read }
    }

    fn advance(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (piece, rest) = bytes.split_at(self.wanted().min(bytes.len()));
            if self.body_left > 0 {
                self.body_left -= piece.len();
            } else {
                self.header[self.header_read..][..piece.len()].copy_from_slice(piece);
                self.header_read = (self.header_read + piece.len()) % HEADER_BYTES;
                let [.., high, low] = self.header;
                self.body_left =
                    if self.header_read == 0 { u16::from_be_bytes([high, low]).into() } else { 0 };
            }
            bytes = rest;
        }
    }
}

/// An asynchronous writer as a non-blocking one.
struct Polled<'a, 'b, S>(Pin<&'a mut S>, &'a mut Context<'b>);

impl<S: AsyncWrite> Write for Polled<'_, '_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.0.as_mut().poll_write_vectored(self.1, parts) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
