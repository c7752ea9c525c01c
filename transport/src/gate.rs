//! Accepting connections, and keeping strangers from using up the port.
//!
//! A connection counts for nothing until its handshake has proved it. Unproven ones are bounded in
//! number here, in time here, and in bytes by the handshake.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bincode::Decode;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::Log;
use crate::handshake::{self, Key, Session};
use crate::socket::{Bound, Connection, Listener};

/// The most connections that may be unproven at once. More wait in the kernel's backlog.
pub const MAX_UNPROVEN: usize = 64;
/// How long a connection may stay unproven.
const PATIENCE: Duration = Duration::from_secs(10);
/// The same, while all places are taken. A real rank that loses its place dials again.
const PATIENCE_WHEN_FULL: Duration = Duration::from_millis(250);
/// The pause after the kernel refuses to accept, as it does when descriptors run out.
const PAUSE: Duration = Duration::from_millis(100);

/// A connection that has proved that it knows the key.
#[derive(Debug)]
pub struct Arrival<Hello> {
    /// The connection.
    pub connection: Connection,
    /// What it said.
    pub hello: Hello,
    /// The means to answer it.
    pub session: Session,
}

/// A connection that was dropped.
struct Stranger {
    why: String,
    /// It is ringway, but with another token or version: perhaps a rank that was set up wrongly.
    is_rank: bool,
}

type Proving<Hello> = Pin<Box<dyn Future<Output = Result<Arrival<Hello>, Stranger>> + Send>>;

/// One port's listeners, and the handshakes in progress on them. Dropping it closes them all.
pub struct Gate<Hello> {
    listeners: Vec<Listener>,
    key: Key,
    log: Log,
    /// Oldest first.
    unproven: VecDeque<(Instant, Proving<Hello>)>,
    paused_until: Instant,
    timer: Pin<Box<Sleep>>,
    strangers: u64,
    warned: bool,
}

impl<Hello: Decode<()> + Send + 'static> Gate<Hello> {
    /// Takes over `listeners`. It must be called on a reactor.
    pub fn new(listeners: Vec<Bound>, key: Key, log: Log) -> io::Result<Self> {
        let now = Instant::now();
        Ok(Self {
            listeners: listeners.into_iter().map(Bound::attach).collect::<io::Result<_>>()?,
            key,
            log,
            unproven: VecDeque::new(),
            paused_until: now,
            timer: Box::pin(sleep_until(now)),
            strangers: 0,
            warned: false,
        })
    }

    /// The next proven connection. Dropping the future loses nothing, but handshakes move on only
    /// while one is being awaited.
    pub async fn next(&mut self) -> Arrival<Hello> {
        poll_fn(|context| self.poll_next(context)).await
    }

    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Arrival<Hello>> {
        loop {
            self.admit(context);
            let before = self.unproven.len();
            let mut index = 0;
            while let Some((_, proving)) = self.unproven.get_mut(index) {
                let Poll::Ready(outcome) = proving.as_mut().poll(context) else {
                    index += 1;
                    continue;
                };
                self.unproven.remove(index);
                match outcome {
                    Ok(arrival) => return Poll::Ready(arrival),
                    Err(stranger) => self.count_stranger(&stranger),
                }
            }
            if self.unproven.len() < before {
                continue;
            }
            let now = Instant::now();
            let patience = if before == MAX_UNPROVEN { PATIENCE_WHEN_FULL } else { PATIENCE };
            let expiry = self.unproven.front().map(|(since, _)| *since + patience);
            if expiry.is_some_and(|expiry| expiry <= now) {
                self.unproven.pop_front();
                let why = "that did not finish its handshake in time".into();
                self.count_stranger(&Stranger { why, is_rank: false });
                continue;
            }
            let resume = Some(self.paused_until).filter(|&until| until > now);
            let Some(wake_at) = expiry.into_iter().chain(resume).min() else {
                return Poll::Pending;
            };
            self.timer.as_mut().reset(wake_at);
            if self.timer.as_mut().poll(context).is_pending() {
                return Poll::Pending;
            }
        }
    }

    fn admit(&mut self, context: &mut Context<'_>) {
        let now = Instant::now();
        for listener in &self.listeners {
            while self.unproven.len() < MAX_UNPROVEN && now >= self.paused_until {
                match listener.poll_accept(context) {
                    Poll::Pending => break,
                    Poll::Ready(Ok(connection)) => {
                        self.unproven
                            .push_back((now, Box::pin(prove(connection, self.key.clone()))));
                    }
                    Poll::Ready(Err(error)) if gone_already(&error) => {}
                    Poll::Ready(Err(error)) => {
                        self.log.debug(format_args!("cannot accept a connection: {error}"));
                        self.paused_until = now + PAUSE;
                    }
                }
            }
        }
    }

    fn count_stranger(&mut self, Stranger { why, is_rank }: &Stranger) {
        self.strangers += 1;
        let message = format_args!("dropped a connection {why} ({} so far)", self.strangers);
        // A health check may knock every second for a week.
        if *is_rank && !std::mem::replace(&mut self.warned, true) {
            self.log.warn(message);
        } else if self.strangers <= 8 || self.strangers.is_power_of_two() {
            self.log.info(message);
        }
    }
}

fn gone_already(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::ConnectionAborted | io::ErrorKind::NotConnected)
}

async fn prove<Hello: Decode<()>>(
    mut connection: Connection,
    key: Key,
) -> Result<Arrival<Hello>, Stranger> {
    match handshake::accept(&mut connection, &key).await {
        Ok((hello, session)) => Ok(Arrival { connection, hello, session }),
        Err(error) => {
            let is_rank = matches!(error, handshake::Error::Token | handshake::Error::Version(_));
            let why = match error {
                handshake::Error::Stranger => "it does not speak ringway's protocol".into(),
                error => error.to_string(),
            };
            Err(Stranger { why: format!("from {}: {why}", connection.remote), is_rank })
        }
    }
}
