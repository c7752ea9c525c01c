//! Hearing from the kernel when an interface or an address comes or goes.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::libc::{RTMGRP_IPV4_IFADDR, RTMGRP_IPV6_IFADDR, RTMGRP_LINK};
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType,
};
use ringway_base::os::fork::CloseInChild;
use tokio::io::unix::AsyncFd;

/// A subscription to the changes in this thread's network namespace.
#[derive(Debug)]
pub struct Changes {
    _mark: CloseInChild,
    socket: AsyncFd<OwnedFd>,
}

impl Changes {
    /// Subscribes. It must be called on a reactor.
    pub fn subscribe() -> io::Result<Self> {
        let (flags, route) =
            (SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, SockProtocol::NetlinkRoute);
        let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, route)?;
        let groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups as u32))?;
        let socket = crate::sys::attach(socket)?;
        Ok(Self { _mark: CloseInChild::mark(socket.get_ref()), socket })
    }

    /// Waits until something has changed since the last call. The messages themselves are discarded, because the
    /// kernel drops some when there are many. Read [`working_addresses`](super::working_addresses) instead.
    pub async fn next(&self) -> io::Result<()> {
        let mut ready = self.socket.readable().await?;
        loop {
            match socket::recv(self.socket.as_raw_fd(), &mut [0; 64], MsgFlags::empty()) {
                Ok(_) | Err(nix::Error::ENOBUFS | nix::Error::EINTR) => {}
                Err(nix::Error::EAGAIN) => break,
                Err(error) => return Err(error.into()),
            }
        }
        ready.clear_ready();
        Ok(())
    }
}
