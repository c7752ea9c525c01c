//! What the kernel has measured of a TCP connection.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::libc;

/// So many timeouts in a row take at least three seconds.
const STALLED_RETRANSMITS: u8 = 4;
const STALLED_MILLIS: u32 = 3000;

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
        let info = read(socket);
        let (bytes_acked, min_rtt, busy_time, rwnd_limited) =
            (info[15], info[18] >> 32, info[21], info[22]);
        Self {
            acknowledged: bytes_acked,
            busy: Duration::from_micros(busy_time.saturating_sub(rwnd_limited)),
            least_round_trip: Duration::from_micros(min_rtt),
        }
    }
}

/// What has become of the packets that a connection has sent. What an old kernel does not report is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sending {
    /// The packets with data, repeated ones included.
    pub packets: u32,
    /// Those that were sent again, less those that the peer then said it had got twice.
    pub lost: u32,
    /// For how long the network, and neither end's program, has set the pace.
    pub network_limited: Duration,
}

impl Sending {
    pub(crate) fn of(socket: &impl AsFd) -> Self {
        let info = read(socket);
        let words: &[u32] = bytemuck::cast_slice(&info);
        let (total_retrans, data_segs_out, dsack_dups) = (words[25], words[39], words[54]);
        let (busy_time, rwnd_limited, sndbuf_limited) = (info[21], info[22], info[23]);
        Self {
            packets: data_segs_out,
            lost: total_retrans.saturating_sub(dsack_dups),
            network_limited: Duration::from_micros(
                busy_time.saturating_sub(rwnd_limited + sndbuf_limited),
            ),
        }
    }
}

/// What the kernel knows of a connection's path, or of the worst of its rails.
#[derive(Clone, Copy, Debug, Default)]
pub struct PathHealth {
    /// Whether packets are unanswered. They are not if the peer has merely stopped reading.
    pub is_waiting: bool,
    /// A bit for each rail on which TCP has sent the same bytes several times in vain, although the peer has room.
    pub stalled_rails: u16,
    /// The usual time for an answer, or zero if that is not known.
    pub round_trip: Duration,
}

pub(crate) fn path_health(socket: &impl AsFd) -> PathHealth {
    let info = read(socket);
    let (bytes, words): (&[u8], &[u32]) =
        (bytemuck::cast_slice(&info), bytemuck::cast_slice(&info));
    // Probes go out in place of data while the peer's window is shut, and while the host has no route.
    let (retransmits, probes, unacked, rtt, window) =
        (bytes[2], bytes[3], words[6], words[17], words[57]);
    // A packet that this host's own interface drops stays unsent, and counts as no retransmission.
    let (mss, last_ack_millis, unsent) = (words[4], words[14], words[36]);
    let is_stuck = unacked == 0 && unsent > 0 && window >= mss && last_ack_millis >= STALLED_MILLIS;
    PathHealth {
        is_waiting: unacked > 0 || probes > 0 || is_stuck,
        stalled_rails: u16::from((retransmits >= STALLED_RETRANSMITS && window > 0) || is_stuck),
        round_trip: Duration::from_micros(rtt.into()),
    }
}

pub(crate) fn silent_for(socket: &impl AsFd) -> Option<Duration> {
    let info = read(socket);
    let words: &[u32] = bytemuck::cast_slice(&info);
    let (last_data_millis, bytes_received) = (words[13], info[16]);
    (bytes_received == 0).then(|| Duration::from_millis(last_data_millis.into()))
}

fn read(socket: &impl AsFd) -> [u64; 29] {
    // `struct tcp_info` as far as Linux 5.4 has it. The C library's stops short of these fields.
    let mut info = [0u64; 29];
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    let buffer = info.as_mut_ptr().cast();
    // SAFETY: it writes at most `len` bytes, and then `len`.
    unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, buffer, &mut len) };
    info
}
