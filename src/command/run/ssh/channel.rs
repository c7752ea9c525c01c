//! Messages between the launcher and an agent, which arrive once and in order however often ssh is reset.
//!
//! Each end keeps a message until the other has acknowledged it, and sends what it has kept again on a new connection.
//! Acknowledgements serve as heartbeats too. Sending never blocks, so bulk data must wait for a [`Window`] first.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bincode::{Decode, Encode};
use parking_lot::{Condvar, Mutex};
use ringway_base::codec;

use crate::command::failure::Failure;
use crate::command::run::processes::start_thread;

/// Enough for the longest value of a store, or a command line and its environment.
const MAX_FRAME_BYTES: usize = 32 << 20;
const SLOWEST_HEARTBEAT: Duration = Duration::from_secs(1);
/// How many bytes of output, or of input, may be on their way.
const WINDOW_BYTES: usize = 1 << 20;

/// One end, which sends messages of type `Out`.
pub struct Channel<Out> {
    shared: Arc<(Mutex<State>, Condvar)>,
    sends: PhantomData<fn(Out)>,
}

struct State {
    /// The frames that are not acknowledged yet, and how many came before them.
    kept: VecDeque<Arc<[u8]>>,
    acknowledged: u64,
    received: u64,
    /// Tells the threads of the current connection from those of earlier ones.
    connection: u64,
    heartbeat: Duration,
    heard_at: Instant,
}

#[derive(Encode, Decode)]
enum Frame {
    Message(u64, Vec<u8>),
    Received(u64),
}

impl<Out: Encode + 'static> Channel<Out> {
    pub fn new() -> Self {
        let (kept, acknowledged, received, connection) = Default::default();
        let state = State {
            kept,
            acknowledged,
            received,
            connection,
            heartbeat: SLOWEST_HEARTBEAT,
            heard_at: Instant::now(),
        };
        Self { shared: Arc::new((Mutex::new(state), Condvar::new())), sends: PhantomData }
    }

    /// Makes the heartbeats suit another end that allows this much silence.
    pub fn expect_patience(&self, patience: Option<Duration>) {
        self.shared.0.lock().heartbeat =
            patience.map_or(SLOWEST_HEARTBEAT, |limit| (limit / 16).min(SLOWEST_HEARTBEAT));
    }

    pub fn send(&self, message: &Out) {
        let (bytes, mut state) = (codec::encode(message), self.shared.0.lock());
        let frame =
            codec::frame(&Frame::Message(state.acknowledged + state.kept.len() as u64, bytes));
        state.kept.push_back(frame.into());
        self.shared.1.notify_all();
    }

    /// How long ago the other end was last heard.
    pub fn silence(&self) -> Duration {
        self.shared.0.lock().heard_at.elapsed()
    }

    /// Moves to a new connection. `deliver` gets each message, and `None` if the connection ends while it is the current
    /// one. It must neither block nor use this channel.
    pub fn connect<In: Decode<()>>(
        &self,
        mut reader: impl Read + Send + 'static,
        mut writer: impl Write + Send + 'static,
        deliver: impl Fn(Option<In>) + Send + 'static,
    ) -> Result<(), Failure> {
        let connection = {
            let mut state = self.shared.0.lock();
            (state.connection, state.heard_at) = (state.connection + 1, Instant::now());
            state.connection
        };
        let (sender, receiver) = (self.clone(), self.clone());
        start_thread(move || drop(sender.write_frames(&mut writer, connection)))?;
        start_thread(move || {
            let _ = receiver.read_frames(&mut reader, connection, &deliver);
            let mut state = receiver.shared.0.lock();
            if state.connection == connection {
                state.connection += 1;
                deliver(None);
            }
        })
    }

    fn write_frames(&self, writer: &mut impl Write, connection: u64) -> io::Result<()> {
        let ((state, changed), mut sent, mut reported) = (&*self.shared, 0, 0);
        loop {
            let mut state = state.lock();
            let heartbeat = state.heartbeat;
            let is_idle = |state: &mut State| {
                sent >= state.acknowledged + state.kept.len() as u64 && reported == state.received
            };
            changed.wait_while_for(&mut state, is_idle, heartbeat);
            if state.connection != connection {
                return Ok(());
            }
            let frames = Vec::from_iter(
                state.kept.iter().skip(sent.saturating_sub(state.acknowledged) as usize).cloned(),
            );
            (sent, reported) = (state.acknowledged + state.kept.len() as u64, state.received);
            drop(state);
            writer.write_all(&codec::frame(&Frame::Received(reported)))?;
            frames.iter().try_for_each(|frame| writer.write_all(frame))?;
        }
    }

    fn read_frames<In: Decode<()>>(
        &self,
        reader: &mut impl Read,
        connection: u64,
        deliver: &impl Fn(Option<In>),
    ) -> io::Result<()> {
        loop {
            let frame = codec::decode(&read_frame(reader, || {
                self.shared.0.lock().heard_at = Instant::now()
            })?)?;
            let mut state = self.shared.0.lock();
            match frame {
                _ if state.connection != connection => return Ok(()),
                Frame::Message(number, bytes) if number == state.received => {
                    deliver(Some(codec::decode(&bytes)?));
                    state.received += 1;
                    self.shared.1.notify_all();
                }
                Frame::Message(..) => {}
                Frame::Received(count) => {
                    let newly =
                        (count.saturating_sub(state.acknowledged) as usize).min(state.kept.len());
                    state.kept.drain(..newly);
                    state.acknowledged += newly as u64;
                }
            }
        }
    }
}

impl<Out> Clone for Channel<Out> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), sends: PhantomData }
    }
}

/// Reads the body of what [`codec::frame`] has made. It calls `progress` for each part that arrives.
pub fn read_frame(reader: &mut impl Read, progress: impl Fn()) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    reader.read_exact(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    codec::check_len("a message", len, MAX_FRAME_BYTES)?;
    let mut body = vec![0; len];
    for part in body.chunks_mut(4 << 10) {
        reader.read_exact(part)?;
        progress();
    }
    Ok(body)
}

/// The bytes that have been sent, and that the other end has not passed on yet.
#[derive(Default)]
pub struct Window {
    bytes: Mutex<usize>,
    opened: Condvar,
}

impl Window {
    /// Waits for room, and counts `bytes` as sent.
    pub fn fill(&self, bytes: usize) {
        let mut sent = self.bytes.lock();
        self.opened.wait_while(&mut sent, |sent| *sent >= WINDOW_BYTES);
        *sent += bytes;
    }

    pub fn release(&self, bytes: usize) {
        let mut sent = self.bytes.lock();
        *sent = sent.saturating_sub(bytes);
        self.opened.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn messages_arrive_once_and_in_order_across_resets() {
        let (near, far, (sender, arrivals)) =
            (Channel::<u32>::new(), Channel::<u32>::new(), mpsc::channel());
        (0..20_000).for_each(|number| near.send(&number));
        for round in 0..20 {
            let ((ours, theirs), sender) = (UnixStream::pair().unwrap(), sender.clone());
            let copy = |socket: &UnixStream| socket.try_clone().unwrap();
            near.connect(copy(&ours), copy(&ours), |_: Option<u32>| ()).unwrap();
            far.connect(copy(&theirs), theirs, move |number: Option<u32>| {
                _ = number.map(|n| sender.send(n))
            })
            .unwrap();
            assert!(arrivals.iter().take(1000).eq(1000 * round..1000 * (round + 1)));
            ours.shutdown(Shutdown::Both).unwrap();
        }
    }
}
