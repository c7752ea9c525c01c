//! What the kernel has measured of a TCP connection.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::libc;

/// Totals since the connection was made. What an old kernel does not report is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delivery {
    pub(crate) acknowledged: u64,
    /// For how long the connection has had bytes in flight, excluding waits for the peer to read.
    pub(crate) busy: Duration,
    pub(crate) least_round_trip: Duration,
}

impl Delivery {
    pub(crate) fn of(socket: &impl AsFd) -> Self {
        // `struct tcp_info` as far as Linux 4.10 has it. The C library's stops short of these fields.
        let mut info = [0u64; 24];
        let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        let buffer = info.as_mut_ptr().cast();
        // SAFETY: it writes at most `len` bytes, and then `len`.
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, buffer, &mut len) };
        let (bytes_acked, min_rtt, busy_time, rwnd_limited) =
            (info[15], info[18] >> 32, info[21], info[22]);
        Self {
            acknowledged: bytes_acked,
            busy: Duration::from_micros(busy_time.saturating_sub(rwnd_limited)),
            least_round_trip: Duration::from_micros(min_rtt),
        }
    }
}
