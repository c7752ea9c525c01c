//! One control connection.

use ringway_base::codec;
use ringway_transport::socket::TcpSocket;
use tokio::io::{AsyncWriteExt, BufReader, BufWriter};
use tokio::sync::mpsc;

use super::detector::message::Message;
use super::task::TaskEvent;

/// The longest control message.
pub const MAX_MESSAGE_BYTES: usize = 256 << 10;
/// How many messages may wait for one neighbour. A neighbour that reads none of them is stopped or cut off, so further
/// messages to it are dropped. Floods reach the other ranks by other routes.
pub const MAX_QUEUED: usize = 4096;

/// Carries messages both ways until the peer closes its end, and then reports that. When `outbox` closes, the queued
/// messages are written and our end is shut down, but reading continues: closing a socket with unread bytes would reset
/// it and lose our last messages.
pub(super) async fn serve(
    (peer, generation): (u32, u32),
    connection: TcpSocket,
    mut outbox: mpsc::Receiver<Message>,
    events: mpsc::Sender<TaskEvent>,
) {
    let (reader, writer) = tokio::io::split(connection);
    let mut reader = BufReader::with_capacity(1024, reader);
    let mut writer = BufWriter::with_capacity(1024, writer);
    let read = async {
        while let Ok(message) = codec::read(&mut reader, MAX_MESSAGE_BYTES).await {
            let _ = events.send(TaskEvent::Received(peer, generation, message)).await;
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
    tokio::select! {
        () = read => {}
        // Keep reading after a failed write, because the peer's goodbye may still be unread.
        () = async { drop(write.await); std::future::pending().await } => {}
    }
    let _ = events.send(TaskEvent::Closed(peer, generation)).await;
}
