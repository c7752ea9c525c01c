//! Counting the packets that a path loses in one direction.
//!
//! TCP loses packets by itself when it fills a queue. So the sender keeps only a few in flight, and then what TCP has to
//! send again was lost by the path. The counts leave lost acknowledgements out, which gives the direction.

use std::time::Duration;

use ringway_base::clock;
use ringway_base::timer::{timeout, timeout_at};
use ringway_transport::socket::TcpSocket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::evidence::Loss;

/// Nearly a full packet on most networks, since a bad cable hits long packets more often.
const PACKET_BYTES: usize = 1200;
const IN_FLIGHT_BYTES: usize = 64 << 10;
/// The most packets for each millisecond of a test.
const PACKETS_PER_MILLI: u128 = 20;
/// How long the last packets have to be acknowledged.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(300);

/// The sender's part. It gives nothing if the kernel has no counters.
pub(super) async fn run_sender(mut socket: TcpSocket, window: Duration) -> Option<Loss> {
    let (before, end) = (socket.sending(), clock::now() + window);
    socket.limit_sending(IN_FLIGHT_BYTES);
    let send = async {
        for _ in 0..window.as_millis() * PACKETS_PER_MILLI {
            if clock::now() >= end || socket.send_packet(&[0; PACKET_BYTES]).await.is_err() {
                break;
            }
        }
    };
    let _ = timeout_at(end, send).await;
    socket.shutdown().await.ok()?;
    let _ = timeout(DRAIN_TIMEOUT, socket.read(&mut [0])).await;
    let after = socket.sending();
    let (sent, lost) =
        (after.packets.saturating_sub(before.packets), after.lost.saturating_sub(before.lost));
    let round_trip_us = socket.least_round_trip().as_micros().try_into().unwrap_or(u32::MAX);
    (sent > 0).then_some(Loss { sent, lost, round_trip_us })
}

/// The receiver's part. Its closing tells the sender that all has come.
pub(super) async fn run_receiver(mut socket: TcpSocket) {
    let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
}
