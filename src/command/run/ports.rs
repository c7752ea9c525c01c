//! Keeping ports for a job's ranks.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, sockopt};

use crate::command::failure::{Context, Failure};

/// A socket that is bound with SO_REUSEADDR and never listens. The kernel hands its port to nobody who asks for a free
/// one, yet a rank can bind it by number.
pub struct Reservation {
    pub port: u16,
    _socket: OwnedFd,
}

impl Reservation {
    /// Reserves `port`, or any port if that is 0.
    pub fn new(ip: Ipv4Addr, port: u16) -> Result<Self, Failure> {
        let bind = || -> nix::Result<Self> {
            let fd = socket::socket(
                AddressFamily::Inet,
                SockType::Stream,
                SockFlag::SOCK_CLOEXEC,
                None,
            )?;
            socket::setsockopt(&fd, sockopt::ReuseAddr, &true)?;
            socket::bind(fd.as_raw_fd(), &SockaddrIn::from(std::net::SocketAddrV4::new(ip, port)))?;
            Ok(Self {
                port: socket::getsockname::<SockaddrIn>(fd.as_raw_fd())?.port(),
                _socket: fd,
            })
        };
        let which = if port == 0 { "a port".into() } else { format!("port {port}") };
        bind().context(format_args!("cannot reserve {which} on {ip}"))
    }

    pub fn several(ip: Ipv4Addr, count: usize) -> Result<Vec<Self>, Failure> {
        (0..count).map(|_| Self::new(ip, 0)).collect()
    }
}
