//! A client of the store in torchrun's agent: PyTorch's `TCPStore`.
//!
//! A request is a command byte and its arguments; a string is a `u64` length and its bytes. The
//! server handles one connection's requests in order, so a write or a removal is sent without
//! waiting: whatever this rank does in the store afterwards comes after it. That leaves rank 0 one
//! round trip for each letter that is waiting, and none for a reply.
//!
//! Every request has a deadline. One that fails closes the connection.

use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use ringway_base::timer::timeout;
use ringway_control::reactor::Reactor;
use ringway_transport::socket::TcpSocket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Stream;
use crate::clock::Deadline;
use crate::{MAX_RESULT_BYTES, Store};

const VALIDATE: [u8; 5] = [0x00, 0xce, 0xf7, 0x85, 0x3c];
const SET: u8 = 0x01;
const COMPARE_AND_SET: u8 = 0x02;
const ADD: u8 = 0x04;
const CHECK: u8 = 0x05;
const WAIT: u8 = 0x06;
const DELETE: u8 = 0x08;
const CANCEL_WAIT: u8 = 0x0c;

const READY: u8 = 0x00;
const NOT_READY: u8 = 0x01;
const WAIT_CANCELLED: u8 = 0x01;

/// Both a key and a value that nobody sets.
const ABSENT: &str = "ringway/absent/5f0c9d1e7b3a";
/// Few enough for their replies to fit in a socket's buffer.
const MAX_UNREAD_REMOVALS: usize = 256;
/// How long a reply may take beyond the deadline, or beyond the wait that was asked for.
const GRACE: Duration = Duration::from_secs(2);

/// A connection to the agent.
pub struct Agent<'a> {
    reactor: &'a Reactor,
    wire: Mutex<Option<Wire>>,
    deadline: Deadline,
}

struct Wire<S = TcpSocket> {
    connection: S,
    unread_removals: usize,
}

/// Opens the conversation, and makes sure that it is understood. The caller sets the deadline.
pub async fn greet(connection: &mut impl Stream) -> Result<(), String> {
    let greeting = [&VALIDATE[..], &about_keys(CHECK, ABSENT)].concat();
    let answer = async {
        connection.write_all(&greeting).await?;
        connection.read_u8().await
    };
    match answer.await {
        Ok(NOT_READY) => Ok(()),
        Ok(_) => Err("what answers there does not speak its protocol".into()),
        Err(_) => Err("it hung up at the first request, as an old PyTorch's does".into()),
    }
}

impl<'a> Agent<'a> {
    /// Takes over a connection that has been through [`greet`].
    pub fn new(reactor: &'a Reactor, connection: TcpSocket, deadline: Deadline) -> Self {
        Self { reactor, wire: Mutex::new(Some(Wire { connection, unread_removals: 0 })), deadline }
    }

    /// Puts up with a slow server until `deadline`.
    pub fn bear_until(&mut self, deadline: Deadline) {
        self.deadline = deadline;
    }

    fn talk<T: Send + 'static, F: Future<Output = io::Result<(Wire, T)>> + Send + 'static>(
        &self,
        wait: Duration,
        turn: impl FnOnce(Wire) -> F,
    ) -> io::Result<T> {
        let mut slot = self.wire.lock();
        let turn = turn(slot.take().ok_or(io::ErrorKind::NotConnected)?);
        let limit = self.deadline.left().max(wait) + GRACE;
        let outcome = self.reactor.run(async move { timeout(limit, turn).await });
        let (wire, value) = outcome.map_err(|_| io::ErrorKind::TimedOut)??;
        *slot = Some(wire);
        Ok(value)
    }
}

impl Store for Agent<'_> {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let request = request(&[SET], key, &[value]);
        self.talk(Duration::ZERO, |mut wire| async move {
            wire.connection.write_all(&request).await.map(|()| (wire, ()))
        })
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        let key = key.to_owned();
        self.talk(wait, |mut wire| async move {
            let mut value = wire.read(&key).await?;
            if value.is_none() && !wait.is_zero() && wire.wait(&key, wait).await? {
                value = wire.read(&key).await?;
            }
            Ok((wire, value))
        })
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        let request = [&request(&[ADD], key, &[])[..], &amount.to_le_bytes()].concat();
        self.talk(Duration::ZERO, |mut wire| async move {
            wire.ask(&request).await?;
            wire.connection.read_i64_le().await.map(|sum| (wire, sum))
        })
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        let request = request(&[DELETE], key, &[]);
        self.talk(Duration::ZERO, |mut wire| async move {
            match wire.unread_removals {
                MAX_UNREAD_REMOVALS => wire.ask(&request).await?,
                _ => wire.connection.write_all(&request).await?,
            }
            wire.unread_removals += 1;
            Ok((wire, ()))
        })
    }
}

impl Drop for Agent<'_> {
    /// Makes a round trip, since the server drops what it has not handled when a client goes.
    fn drop(&mut self) {
        self.deadline = Deadline::after(Duration::ZERO);
        let _ = self.get(ABSENT, Duration::ZERO);
    }
}

impl<S: Stream> Wire<S> {
    /// Sends `request`, and reads up to its reply.
    async fn ask(&mut self, request: &[u8]) -> io::Result<()> {
        self.connection.write_all(request).await?;
        for _ in 0..std::mem::take(&mut self.unread_removals) {
            self.connection.read_i64_le().await?;
        }
        Ok(())
    }

    /// A comparison that never holds returns the value, or for a missing key what was expected. A
    /// plain get cannot tell a missing key from an empty value.
    async fn read(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.ask(&request(&[COMPARE_AND_SET], key, &[ABSENT.as_bytes(); 2])).await?;
        let length = self.connection.read_u64_le().await?;
        if length > MAX_RESULT_BYTES as u64 {
            let text = format!("a value of {length} bytes, where the limit is {MAX_RESULT_BYTES}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, text));
        }
        let mut value = vec![0; length as usize];
        self.connection.read_exact(&mut value).await?;
        Ok((value != ABSENT.as_bytes()).then_some(value))
    }

    /// Whether `key` came to exist within `wait`.
    async fn wait(&mut self, key: &str, wait: Duration) -> io::Result<bool> {
        self.ask(&about_keys(WAIT, key)).await?;
        if let Ok(reply) = timeout(wait, self.connection.read_u8()).await {
            return expect(reply?, READY).map(|()| true);
        }
        self.ask(&[CANCEL_WAIT]).await?;
        let first = self.connection.read_u8().await?;
        let last = if first == READY { self.connection.read_u8().await? } else { first };
        expect(last, WAIT_CANCELLED).map(|()| first == READY)
    }
}

fn request(head: &[u8], key: &str, values: &[&[u8]]) -> Vec<u8> {
    let (mut bytes, key) = (head.to_vec(), format!("/{key}"));
    for string in [key.as_bytes()].iter().chain(values) {
        bytes.extend((string.len() as u64).to_le_bytes());
        bytes.extend(*string);
    }
    bytes
}

/// A request that takes a list of keys, for just one.
fn about_keys(command: u8, key: &str) -> Vec<u8> {
    request(&[&[command][..], &1u64.to_le_bytes()].concat(), key, &[])
}

fn expect(reply: u8, expected: u8) -> io::Result<()> {
    let misfit = || io::Error::new(io::ErrorKind::InvalidData, "a reply that fits no request");
    (reply == expected).then_some(()).ok_or_else(misfit)
}

/// Reads replies from `stream` until one fails.
#[cfg(fuzzing)]
pub async fn fuzz_replies(mut stream: impl Stream) -> Vec<io::Error> {
    if let Err(why) = greet(&mut stream).await {
        return vec![io::Error::other(why)];
    }
    let mut wire = Wire { connection: stream, unread_removals: 0 };
    loop {
        let outcome = match wire.read("key").await {
            // An empty value stands in for `ABSENT`, which a fuzzer would not guess.
            Ok(Some(value)) if !value.is_empty() => Ok(value.len()),
            Ok(_) => wire.wait("key", GRACE).await.map(usize::from),
            Err(error) => Err(error),
        };
        match outcome {
            Ok(number) => wire.unread_removals = number % 3,
            Err(error) => return vec![error],
        }
    }
}
