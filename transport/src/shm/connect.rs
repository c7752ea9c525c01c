//! Handing the memory from the lower rank to the higher.
//!
//! The higher rank listens under a random abstract name, and sends that name and a secret to the lower rank over
//! their authenticated socket. Any process may connect to the name, but it is sent nothing, and is ignored unless
//! it has the secret. Each step completes before the peer is told of it, so no system call here has to wait.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use nix::sys::resource::{Resource, getrlimit};
use ringway_base::os;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use socket2::{Domain, SockAddr, Socket, Type};

use super::connection::ShmConnection;
use crate::negotiation::{Negotiation, SetupError};
use crate::ring::PeerSocket;
use crate::socket::Detached;
use crate::sys::Mapping;

/// The total size of a rank's rings to the other ranks of its host, unless that makes each smaller than the
/// minimum.
const BUDGET_BYTES: usize = 2 << 20;
const LEAST_RING_BYTES: usize = 64 << 10;
const MOST_RING_BYTES: usize = 1 << 20;
const BACKLOG: i32 = 64;

pub(super) type Secret = [u8; 16];

/// Sets up a connection to a rank of this host. `ranks` is the number of ranks on the host.
pub async fn connect(
    negotiation: &mut Negotiation<'_>,
    ranks: usize,
) -> Result<ShmConnection, SetupError> {
    let share =
        (BUDGET_BYTES / ranks.saturating_sub(1).max(1)).clamp(LEAST_RING_BYTES, MOST_RING_BYTES);
    let (ring, first) = (1 << share.ilog2(), negotiation.me < negotiation.peer);
    let why = |error: io::Error| error.to_string();
    let (socket, mapping) = if first {
        let made = create(ring).map(|made| (made, <(Secret, Secret)>::default()));
        let ((file, mapping), (name, secret)) = negotiation.offer(made.map_err(why)).await?;
        let given = give(&file, name, secret).map(|socket| (socket, ()));
        let (socket, ()) = negotiation.offer(given.map_err(why)).await?;
        negotiation.offer(Ok(((), ()))).await?;
        (socket, mapping)
    } else {
        let ((listener, secret), _) = negotiation.offer(listen().map_err(why)).await?;
        negotiation.offer(Ok(((), ()))).await?;
        let taken = take(&listener, secret, ring).map(|taken| (taken, ()));
        negotiation.offer(taken.map_err(why)).await?.0
    };
    Ok(ShmConnection::new(mapping, ring, first, PeerSocket::new(socket)))
}

pub(super) fn create(ring: usize) -> io::Result<(OwnedFd, Mapping)> {
    let len = ShmConnection::bytes(ring);
    // The limit on file sizes applies to a `memfd` too, and exceeding it raises `SIGXFSZ`.
    if getrlimit(Resource::RLIMIT_FSIZE)?.0 < len as u64 {
        return Err(io::Error::other(format!("`ulimit -f` does not allow {len} bytes")));
    }
    let file = fs::memfd_create("ringway", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    // Allocate every page now and seal the size: touching a page that is missing would raise `SIGBUS`.
    fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    let mapping = Mapping::shared(&file, len)?;
    Ok((file, mapping))
}

fn listen() -> io::Result<((Socket, Secret), (Secret, Secret))> {
    let (listener, name, secret) = (open()?, os::random()?, os::random()?);
    listener.bind(&address(name)?)?;
    listener.listen(BACKLOG)?;
    Ok(((listener, secret), (name, secret)))
}

fn give(file: &OwnedFd, name: Secret, secret: Secret) -> io::Result<Detached> {
    let socket = Detached::new(open()?);
    socket.socket.connect(&address(name)?)?;
    let (files, mut room) =
        ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut attached = SendAncillaryBuffer::new(&mut room);
    attached.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(&socket, &[IoSlice::new(&secret)], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(socket)
}

fn take(listener: &Socket, secret: Secret, ring: usize) -> io::Result<(Detached, Mapping)> {
    for _ in 0..=BACKLOG {
        let socket = Detached::new(listener.accept()?.0);
        socket.socket.set_nonblocking(true)?;
        let (mut said, mut room) =
            (Secret::default(), [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut attached = RecvAncillaryBuffer::new(&mut room);
        let parts = &mut [IoSliceMut::new(&mut said)];
        let _ = net::recvmsg(&socket, parts, &mut attached, RecvFlags::CMSG_CLOEXEC);
        let file = attached.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let Some(file) = file.filter(|_| said == secret) else { continue };
        let len = ShmConnection::bytes(ring);
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            || fs::fstat(&file)?.st_size != len as i64
        {
            return Err(io::Error::other("the peer's memory is not sealed at the right size"));
        }
        return Ok((socket, Mapping::shared(&file, len)?));
    }
    Err(io::Error::other("only strangers connected"))
}

fn open() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

pub(super) fn address(name: Secret) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0ringway-{:032x}", u128::from_le_bytes(name)))
}

#[test]
fn a_stranger_who_connects_first_is_passed_over_and_given_nothing() {
    let ((listener, secret), (name, _)) = listen().unwrap();
    let [(theirs, _), (ours, mapping)] = [(); 2].map(|()| create(LEAST_RING_BYTES).unwrap());
    let stranger = give(&theirs, name, Secret::default()).unwrap();
    let _peer = give(&ours, name, secret).unwrap();
    let (_, taken) = take(&listener, secret, LEAST_RING_BYTES).unwrap();
    mapping.word(0).store(7, std::sync::atomic::Ordering::SeqCst);
    assert_eq!(taken.word(0).load(std::sync::atomic::Ordering::SeqCst), 7);
    assert_eq!(net::recv(&stranger, &mut [0], RecvFlags::empty()).unwrap().0, 0);
}
