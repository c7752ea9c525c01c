//! Memory that has no name, and passing it to another process.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use nix::sys::resource::{Resource, getrlimit};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use socket2::SockAddr;

use crate::sys::Mapping;

/// The path of a rail that runs through such memory.
pub(super) const PATH: &str = "shared memory";

/// Random bytes: the name of a socket, or what the memory comes with to prove who sent it.
pub type Secret = [u8; 16];

/// A file of `len` zeroes.
pub(super) fn create(len: usize) -> io::Result<OwnedFd> {
    // The limit on file sizes applies to a `memfd` too, and exceeding it raises `SIGXFSZ`.
    if getrlimit(Resource::RLIMIT_FSIZE)?.0 < len as u64 {
        return Err(io::Error::other(format!("`ulimit -f` does not allow {len} bytes")));
    }
    let file = fs::memfd_create("ringway", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    // Allocate every page now and seal the size: touching a page that is missing would raise `SIGBUS`.
    fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Maps a file that [`create`] should have made.
pub(super) fn map(file: &OwnedFd, len: usize) -> io::Result<Mapping> {
    if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK)
        || fs::fstat(file)?.st_size != len as i64
    {
        return Err(io::Error::other("the peer's memory is not sealed at the right size"));
    }
    Mapping::shared(file, len)
}

/// Sends a file on a connected socket.
pub(super) fn send(socket: &impl AsFd, file: &OwnedFd, secret: Secret) -> io::Result<()> {
    let (files, mut room) =
        ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut attached = SendAncillaryBuffer::new(&mut room);
    attached.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(socket, &[IoSlice::new(&secret)], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Takes one message off a socket that does not block, and returns its file if it has one and the right secret.
pub(super) fn receive(socket: &impl AsFd, secret: Secret) -> Option<OwnedFd> {
    let (mut said, mut room) =
        (Secret::default(), [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut attached = RecvAncillaryBuffer::new(&mut room);
    let _ = net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut said)],
        &mut attached,
        RecvFlags::CMSG_CLOEXEC,
    );
    let file = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.filter(|_| said == secret)
}

/// The abstract address of the socket with this name.
pub(super) fn address(name: Secret) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0ringway-{:032x}", u128::from_le_bytes(name)))
}
