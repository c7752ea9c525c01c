//! TCP sockets: every option that we set, and binding to an interface.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt::IpBindAddressNoPort};
use ringway_base::os::fork::CloseInChild;
use rustix::net::sockopt;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};

/// Keepalives only stop routers from forgetting an idle connection. The control plane decides which ranks are dead,
/// so the kernel gets as many retries as it accepts.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(15))
    .with_interval(Duration::from_secs(15))
    .with_retries(127);

/// Fits, with its headers, in the 1,280 bytes that every IPv6 link carries.
pub const SAFE_SEGMENT_BYTES: u32 = 1200;

/// A listening socket that is bound but not yet attached to a reactor.
#[derive(Debug)]
pub struct Bound {
    mark: CloseInChild,
    socket: Socket,
    is_tied: bool,
}

impl Bound {
    /// Listens at `address`, for connections that arrive through `device` if one is given. The
    /// IPv6 wildcard takes IPv4 as well.
    pub fn new(address: SocketAddr, device: Option<&str>) -> io::Result<Self> {
        Self::listen(address, device, false)
    }

    /// A second listener at this one's address, for the connections that arrive through any other interface. The
    /// kernel gives a connection to a tied listener if it can. There is none if this one is not really tied.
    pub fn untied_twin(&self) -> io::Result<Option<Self>> {
        let address = self.socket.local_addr()?.as_socket();
        let (Some(address), Some(_)) = (address, self.socket.device()?) else { return Ok(None) };
        // The first listener was bound without this option, so no other process of ours has the address.
        self.socket.set_reuse_port(true)?;
        let twin = Self::listen(address, None, true)?;
        // While the option is set, the kernel takes the first listener that it finds, and not the best.
        twin.socket.set_reuse_port(false)?;
        Ok(Some(twin))
    }

    fn listen(address: SocketAddr, device: Option<&str>, is_twin: bool) -> io::Result<Self> {
        let socket = open(address, device)?;
        let bound = Self { mark: CloseInChild::mark(&socket), socket, is_tied: device.is_some() };
        if address.is_ipv6() {
            bound.socket.set_only_v6(!address.ip().is_unspecified())?;
        }
        bound.socket.set_reuse_address(true)?;
        if is_twin {
            bound.socket.set_reuse_port(true)?;
        }
        bound.socket.bind(&address.into())?;
        // The kernel lowers this to `net.core.somaxconn`.
        bound.socket.listen(i32::MAX)?;
        Ok(bound)
    }

    /// Keeps the packets of accepted connections small enough for any network, in both directions. Use it for
    /// connections whose path is never probed.
    pub fn with_small_packets(self) -> io::Result<Self> {
        self.socket.set_tcp_mss(SAFE_SEGMENT_BYTES).map(|()| self)
    }

    /// The port that it listens on.
    pub fn port(&self) -> io::Result<u16> {
        let address = self.socket.local_addr()?.as_socket();
        address.map(|address| address.port()).ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    /// Attaches it to the reactor that the calling task runs on.
    pub fn attach(self) -> io::Result<Listener> {
        let inner = TcpListener::from_std(self.socket.into())?;
        Ok(Listener { inner, is_tied: self.is_tied, _mark: self.mark })
    }
}

/// A listening socket on a reactor.
#[derive(Debug)]
pub struct Listener {
    _mark: CloseInChild,
    inner: TcpListener,
    is_tied: bool,
}

impl Listener {
    /// The next connection.
    pub fn poll_accept(&self, context: &mut Context<'_>) -> Poll<io::Result<TcpSocket>> {
        self.inner.poll_accept(context).map(|accepted| TcpSocket::new(accepted?.0, self.is_tied))
    }
}

/// A connection on a reactor.
#[derive(Debug)]
pub struct TcpSocket {
    mark: CloseInChild,
    stream: TcpStream,
    /// This end's address.
    pub local: SocketAddr,
    /// The other end's address, as this end sees it. It does not say who the peer is.
    pub remote: SocketAddr,
    /// Whether this end is tied to an interface.
    pub is_tied: bool,
}

/// The interface and address that a connection leaves from.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    /// The interface, or none to leave that to the routing table.
    pub device: Option<&'a str>,
    /// The address, with port 0.
    pub address: SocketAddr,
    /// The most that a packet may carry, if that is to be less than the interface allows.
    pub mss_bytes: Option<u32>,
}

impl TcpSocket {
    /// Connects to `target`, from `source` if one is given. It has no deadline of its own; dropping
    /// the future closes the socket.
    pub async fn open(target: SocketAddr, source: Option<Source<'_>>) -> io::Result<Self> {
        let device = source.and_then(|source| source.device);
        let socket = open(target, device)?;
        if let Some(source) = source {
            // Otherwise `bind` takes a port for itself alone, and a host with many ranks runs out.
            setsockopt(&socket, IpBindAddressNoPort, &true)?;
            socket.bind(&source.address.into())?;
            source.mss_bytes.map(|bytes| socket.set_tcp_mss(bytes)).transpose()?;
        }
        // Lets a listener take this port later, while it lingers in TIME_WAIT.
        socket.set_reuse_address(true)?;
        // Unmarked until it is connected, since a failed `connect` closes the descriptor. A child
        // forked just now keeps a copy, and then it takes the heartbeats to notice our death.
        let stream = tokio::net::TcpSocket::from_std_stream(socket.into()).connect(target).await?;
        let connection = Self::new(stream, device.is_some())?;
        if connection.local == connection.remote {
            // With nobody listening, TCP connects a socket to itself if it draws the target's port.
            connection.reset_on_close();
            return Err(io::Error::from_raw_os_error(nix::libc::ECONNREFUSED));
        }
        Ok(connection)
    }

    fn new(stream: TcpStream, is_tied: bool) -> io::Result<Self> {
        // On an error, this local is dropped before the parameter closes the descriptor.
        let mark = CloseInChild::mark(&stream);
        let plain = |mut address: SocketAddr| {
            address.set_ip(address.ip().to_canonical());
            address
        };
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        let (local, remote) = (plain(stream.local_addr()?), plain(stream.peer_addr()?));
        Ok(Self { mark, stream, local, remote, is_tied })
    }

    /// The largest packet that the kernel believes its path to carry.
    pub fn path_mtu(&self) -> Option<u32> {
        let mtu = if self.remote.is_ipv4() { sockopt::ip_mtu } else { sockopt::ipv6_mtu };
        mtu(&self.stream).ok()
    }

    /// The time that the kernel has measured for a round trip.
    pub fn round_trip(&self) -> Duration {
        crate::sys::path_health(&self.stream).round_trip
    }

    /// The shortest round trip that the kernel has seen, which no queue has lengthened.
    pub fn least_round_trip(&self) -> Duration {
        crate::sys::Delivery::of(&self.stream).least_round_trip
    }

    /// What the kernel has counted of this end's packets.
    pub fn sending(&self) -> crate::sys::Sending {
        crate::sys::Sending::of(&self.stream)
    }

    /// Sends `bytes` in a packet that no later bytes are added to.
    pub async fn send_packet(&self, bytes: &[u8]) -> io::Result<usize> {
        let flags = nix::libc::MSG_EOR | nix::libc::MSG_NOSIGNAL;
        let send = || SockRef::from(&self.stream).send_with_flags(bytes, flags);
        self.stream.async_io(tokio::io::Interest::WRITABLE, send).await
    }

    /// Whether a byte has come, or the connection has ended.
    pub fn poll_readable(&self, context: &mut Context<'_>) -> Poll<()> {
        // tokio takes a new connection to be ready until a read has shown otherwise.
        self.stream.poll_peek(context, &mut ReadBuf::new(&mut [0])).map(drop)
    }

    /// For how long the connection has been up, if the peer has sent no byte. That includes its time in the backlog.
    pub fn silent_for(&self) -> Option<Duration> {
        crate::sys::silent_for(&self.stream)
    }

    /// Limits the bytes that are queued or in flight to about `bytes`.
    pub fn limit_sending(&self, bytes: usize) {
        // The kernel doubles it, to allow for its own records.
        let _ = SockRef::from(&self.stream).set_send_buffer_size(bytes / 2);
    }

    /// Makes closing the socket reset the connection, and discard unsent bytes.
    pub fn reset_on_close(&self) {
        let _ = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
    }

    /// Takes the socket off the reactor. It stays non-blocking.
    pub fn detach(self) -> io::Result<Detached> {
        Ok(Detached { socket: self.stream.into_std()?.into(), _mark: self.mark })
    }
}

impl AsyncRead for TcpSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for TcpSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// A connected, non-blocking socket that no reactor watches.
#[derive(Debug)]
pub struct Detached {
    _mark: CloseInChild,
    /// The socket.
    pub socket: Socket,
}

impl Detached {
    pub(crate) fn new(socket: Socket) -> Self {
        Self { _mark: CloseInChild::mark(&socket), socket }
    }

    /// As [`TcpSocket::reset_on_close`].
    pub fn reset_on_close(&self) {
        let _ = self.socket.set_linger(Some(Duration::ZERO));
    }
}

impl AsFd for Detached {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn open(address: SocketAddr, device: Option<&str>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if let Some(device) = device {
        match socket.bind_device(Some(device.as_bytes())) {
            // Before Linux 5.7 this takes a privilege. The address alone then ties the socket.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            outcome => outcome?,
        }
    }
    Ok(socket)
}
