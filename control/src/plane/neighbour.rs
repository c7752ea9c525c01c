//! One control connection.

use std::future::pending;
use std::io::ErrorKind;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ringway_base::codec;
use ringway_transport::tls::TlsSocket;
use tokio::io::{AsyncWriteExt, BufReader, BufWriter};
use tokio::sync::mpsc;

use super::detector::message::{MAX_MESSAGE_BYTES, Message};
use super::task::TaskEvent;

/// Carries messages both ways until the peer closes its end, and then reports that. When `outbox` closes, the queued
/// messages are written and our end is shut down, but reading continues: closing a socket with unread bytes would reset
/// it and lose our last messages.
pub(super) async fn serve(
    (peer, generation): (u32, u32),
    connection: TlsSocket,
    mut outbox: mpsc::Receiver<Message>,
    events: mpsc::Sender<TaskEvent>,
) {
    let (reader, writer) = tokio::io::split(connection);
    let mut reader = BufReader::with_capacity(1024, reader);
    let mut writer = BufWriter::with_capacity(1024, writer);
    let was_reset = AtomicBool::new(false);
    let read = async {
        loop {
            match codec::read(&mut reader, MAX_MESSAGE_BYTES).await {
                Ok(message) => {
                    drop(events.send(TaskEvent::Received(peer, generation, message)).await)
                }
                Err(error) => break error.kind() == ErrorKind::UnexpectedEof,
            }
        }
    };
    let write = async {
        while let Some(message) = outbox.recv().await {
            codec::write(&mut writer, &message).await?;
            if outbox.is_empty() {
                writer.flush().await?;
            }
        }
        writer.shutdown().await
    };
    let is_orderly = tokio::select! {
        is_orderly = read => is_orderly,
        // Keep reading after a failed write, because the peer's goodbye may still be unread.
        never = async { was_reset.store(write.await.is_err(), Relaxed); pending().await } => never,
    };
    // The kernel reports a reset only once. If a write has taken that report, the read sees an orderly end.
    let _ = events
        .send(TaskEvent::Ended(peer, generation, is_orderly && !was_reset.into_inner()))
        .await;
}
