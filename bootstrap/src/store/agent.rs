//! A client of the store in torchrun's agent: PyTorch's `TCPStore`.
//!
//! A request is a command byte and its arguments; a string is a `u64` length and its bytes. The server handles one
//! connection's requests in order, so a write or a removal is sent without waiting for a reply. Rank 0 therefore
//! needs one round trip for each message that it reads, and none for a reply that it writes.

use std::io;
use std::time::Duration;

use ringway_base::codec::{check_len, invalid};
use ringway_base::timer::timeout;
use ringway_control::reactor::Reactor;
use ringway_transport::socket::TcpSocket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::remote::{Remote, Stream};
use crate::deadline::Deadline;
use crate::limits::MAX_RESULT_BYTES;
use crate::store::api::Store;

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

/// A string that nobody sets, as a key or as a value.
const ABSENT: &str = "ringway/absent/5f0c9d1e7b3a";
/// Few enough for their replies to fit in a socket's buffer.
const MAX_UNREAD_REMOVALS: usize = 256;

/// A connection to the agent.
pub struct Agent<'a>(pub Remote<'a, Session>);

/// The state of the protocol on one connection.
pub struct Session<S = TcpSocket> {
    connection: S,
    unread_removals: usize,
}

/// Sends the opening request, and checks that the server speaks this protocol. The caller sets the deadline.
pub async fn greet(connection: &mut impl Stream) -> Result<(), String> {
    let greeting = [&VALIDATE[..], &key_list_request(CHECK, ABSENT)].concat();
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
        Self(Remote::new(reactor, Session { connection, unread_removals: 0 }, deadline))
    }
}

impl Store for Agent<'_> {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let request = request(&[SET], key, &[value]);
        self.0.run(Duration::ZERO, |mut session| async move {
            session.connection.write_all(&request).await.map(|()| (session, ()))
        })
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        let key = key.to_owned();
        self.0.run(wait, |mut session| async move {
            let mut value = session.read(&key).await?;
            if value.is_none() && !wait.is_zero() && session.wait(&key, wait).await? {
                value = session.read(&key).await?;
            }
            Ok((session, value))
        })
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        let request = [&request(&[ADD], key, &[])[..], &amount.to_le_bytes()].concat();
        self.0.run(Duration::ZERO, |mut session| async move {
            session.ask(&request).await?;
            session.connection.read_i64_le().await.map(|sum| (session, sum))
        })
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        let request = request(&[DELETE], key, &[]);
        self.0.run(Duration::ZERO, |mut session| async move {
            match session.unread_removals {
                MAX_UNREAD_REMOVALS => session.ask(&request).await?,
                _ => session.connection.write_all(&request).await?,
            }
            session.unread_removals += 1;
            Ok((session, ()))
        })
    }
}

impl Drop for Agent<'_> {
    /// Makes a round trip, since the server drops what it has not handled when a client goes.
    fn drop(&mut self) {
        self.0.deadline = Deadline::now();
        let _ = self.get(ABSENT, Duration::ZERO);
    }
}

impl<S: Stream> Session<S> {
    /// Sends `request`, and reads up to its reply.
    async fn ask(&mut self, request: &[u8]) -> io::Result<()> {
        self.connection.write_all(request).await?;
        for _ in 0..std::mem::take(&mut self.unread_removals) {
            self.connection.read_i64_le().await?;
        }
        Ok(())
    }

    /// Reads `key` with a compare-and-set that never matches. That returns the value, or `ABSENT` for a missing
    /// key. A plain get cannot tell a missing key from an empty value.
    async fn read(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.ask(&request(&[COMPARE_AND_SET], key, &[ABSENT.as_bytes(); 2])).await?;
        let length = self.connection.read_u64_le().await? as usize;
        check_len("a value", length, MAX_RESULT_BYTES)?;
        let mut value = vec![0; length];
        self.connection.read_exact(&mut value).await?;
        Ok((value != ABSENT.as_bytes()).then_some(value))
    }

    /// Whether `key` came to exist within `wait`.
    async fn wait(&mut self, key: &str, wait: Duration) -> io::Result<bool> {
        self.ask(&key_list_request(WAIT, key)).await?;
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

/// Encodes a command that takes a list of keys, with a list of one.
fn key_list_request(command: u8, key: &str) -> Vec<u8> {
    request(&[&[command][..], &1u64.to_le_bytes()].concat(), key, &[])
}

fn expect(reply: u8, expected: u8) -> io::Result<()> {
    (reply == expected).then_some(()).ok_or_else(|| invalid("a reply that fits no request"))
}

/// Reads replies from `stream` until one fails.
#[cfg(fuzzing)]
pub async fn fuzz_replies(mut stream: impl Stream) -> Vec<io::Error> {
    if let Err(why) = greet(&mut stream).await {
        return vec![io::Error::other(why)];
    }
    let mut session = Session { connection: stream, unread_removals: 0 };
    loop {
        let outcome = match session.read("key").await {
            // An empty value stands in for `ABSENT`, which a fuzzer would not guess.
            Ok(Some(value)) if !value.is_empty() => Ok(value.len()),
            Ok(_) => session.wait("key", super::remote::GRACE).await.map(usize::from),
            Err(error) => Err(error),
        };
        match outcome {
            Ok(number) => session.unread_removals = number % 3,
            Err(error) => return vec![error],
        }
    }
}
