//! Accepting connections, while keeping other programs from exhausting the port.
//!
//! A connection is handed on only after its handshake has proved that it knows the key. This module limits how many
//! connections are unproven and for how long. The handshake limits how many bytes they can send.

use std::fmt::Display;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bincode::Decode;
use ringway_base::{Log, clock};
use ringway_transport::socket::{Bound, Listener, TcpSocket};
use tokio::time::{Sleep, sleep};

use crate::handshake::{self, Greeting, Keyring, Session};

/// The most connections that may be unproven at once. More wait in the kernel's backlog.
pub const MAX_UNPROVEN: usize = 64;
/// How long a connection may stay unproven.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may stay unproven while the acceptor is full. A real rank that is dropped dials again.
const TIMEOUT_WHEN_FULL: Duration = Duration::from_millis(250);
/// How long a connection may go without a greeting while the acceptor is full. A rank greets as soon as it is
/// connected, with no round trip, so this is enough on any network. It lets a port shed thousands of idle connections a
/// second.
const SILENCE_WHEN_FULL: Duration = Duration::from_millis(10);
/// The pause after the kernel refuses to accept, as it does when descriptors run out.
const PAUSE: Duration = Duration::from_millis(100);

/// A connection that has proved that it knows the key.
#[derive(Debug)]
pub struct Accepted<Hello> {
    /// The connection.
    pub connection: TcpSocket,
    /// The hello that the dialler sent.
    pub hello: Hello,
    /// The handshake, which still needs its answer.
    pub session: Session,
}

impl<Hello> Accepted<Hello> {
    /// The same connection with another hello.
    pub fn with_hello<Other>(self, hello: Other) -> Accepted<Other> {
        Accepted { connection: self.connection, hello, session: self.session }
    }
}

type Proving<Hello> =
    Pin<Box<dyn Future<Output = Result<Accepted<Hello>, handshake::Error>> + Send>>;

/// A handshake in progress.
struct Unproven<Hello> {
    remote: SocketAddr,
    since: Instant,
    /// Set by `proving`, once it has read a whole greeting.
    greeted: Arc<AtomicBool>,
    proving: Proving<Hello>,
}

/// One port's listeners, and the handshakes in progress on them. Dropping it closes them all.
pub struct Acceptor<Hello> {
    listeners: Vec<Listener>,
    keys: Keyring,
    log: Log,
    /// Oldest first.
    unproven: Vec<Unproven<Hello>>,
    paused_until: Instant,
    timer: Pin<Box<Sleep>>,
    rejected: u64,
    warned: bool,
}

impl<Hello: Decode<()> + Send + 'static> Acceptor<Hello> {
    /// Takes over `listeners`. It must be called on a reactor.
    pub fn new(listeners: Vec<Bound>, keys: impl Into<Keyring>, log: Log) -> io::Result<Self> {
        let now = clock::now();
        Ok(Self {
            listeners: listeners.into_iter().map(Bound::attach).collect::<io::Result<_>>()?,
            keys: keys.into(),
            log,
            unproven: Vec::new(),
            paused_until: now,
            timer: Box::pin(sleep(Duration::ZERO)),
            rejected: 0,
            warned: false,
        })
    }

    /// The next proven connection. Dropping the future loses nothing, but handshakes move on only
    /// while one is being awaited.
    pub async fn next(&mut self) -> Accepted<Hello> {
        poll_fn(|context| self.poll_next(context)).await
    }

    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Accepted<Hello>> {
        loop {
            let now = clock::now();
            self.admit(context, now);
            let before = self.unproven.len();
            let mut index = 0;
            while let Some(unproven) = self.unproven.get_mut(index) {
                let Poll::Ready(outcome) = unproven.proving.as_mut().poll(context) else {
                    index += 1;
                    continue;
                };
                let remote = self.unproven.remove(index).remote;
                match outcome {
                    Ok(arrival) => return Poll::Ready(arrival),
                    Err(error) => self.log_rejection(remote, Some(error)),
                }
            }
            if self.unproven.len() < before {
                continue;
            }
            let first = self.next_expiry(now);
            let resume = Some(self.paused_until).filter(|&until| until > now);
            let Some(wake_at) = first.map(|(expiry, _)| expiry).into_iter().chain(resume).min()
            else {
                return Poll::Pending;
            };
            // Expire connections by the timer and not by the clock. The timer fires only after the reactor has polled
            // the sockets, so a greeting that arrived while this thread was held up still counts.
            self.timer.as_mut().reset(clock::to_monotonic(wake_at).into());
            ready!(self.timer.as_mut().poll(context));
            if clock::now() < wake_at {
                // The process was stopped meanwhile.
                continue;
            }
            if let Some((_, index)) = first.filter(|&(expiry, _)| expiry == wake_at) {
                let remote = self.unproven.remove(index).remote;
                self.log_rejection(remote, None);
            }
        }
    }

    /// Accepts from the listeners in turn, so that a flood at one address does not starve the others.
    fn admit(&mut self, context: &mut Context<'_>, now: Instant) {
        let mut idle = 0;
        while idle < self.listeners.len() && !self.is_full(now) {
            self.listeners.rotate_left(1);
            let Poll::Ready(accepted) = self.listeners[0].poll_accept(context) else {
                idle += 1;
                continue;
            };
            idle = 0;
            match accepted {
                Ok(connection) => self.unproven.push(Unproven::new(connection, &self.keys, now)),
                Err(error) if gone_already(&error) => {}
                Err(error) => {
                    self.log.debug(format_args!("cannot accept a connection: {error}"));
                    self.paused_until = now + PAUSE;
                }
            }
        }
    }

    /// Whether there is no slot, or no file descriptor, for another connection.
    fn is_full(&self, now: Instant) -> bool {
        self.unproven.len() == MAX_UNPROVEN || now < self.paused_until
    }

    /// When the next unproven connection expires, and its index.
    fn next_expiry(&self, now: Instant) -> Option<(Instant, usize)> {
        let limit = |unproven: &Unproven<Hello>| match self.is_full(now) {
            false => HANDSHAKE_TIMEOUT,
            true if unproven.greeted.load(Ordering::Relaxed) => TIMEOUT_WHEN_FULL,
            true => SILENCE_WHEN_FULL,
        };
        self.unproven.iter().map(|unproven| unproven.since + limit(unproven)).zip(0..).min()
    }

    /// Counts and logs a dropped connection. `None` means that its handshake timed out.
    fn log_rejection(&mut self, remote: SocketAddr, error: Option<handshake::Error>) {
        // The dialler is ringway with another token or version, so it may be a misconfigured rank.
        let is_rank = matches!(error, Some(handshake::Error::Token | handshake::Error::Version(_)));
        let why: &dyn Display = match &error {
            None => &"it did not finish its handshake in time",
            Some(handshake::Error::Stranger) => &"it does not speak ringway's protocol",
            Some(error) => error,
        };
        self.rejected += 1;
        let count = self.rejected;
        let message = format_args!("dropped a connection from {remote}: {why} ({count} so far)");
        // A health check may connect every second for a week, so log only a few.
        if is_rank && !std::mem::replace(&mut self.warned, true) {
            self.log.warn(message);
        } else if count <= 8 || count.is_power_of_two() {
            self.log.info(message);
        }
    }
}

impl<Hello: Decode<()> + Send + 'static> Unproven<Hello> {
    fn new(mut connection: TcpSocket, keys: &Keyring, since: Instant) -> Self {
        let (remote, greeted) = (connection.remote, Arc::new(AtomicBool::new(false)));
        let (keys, flag) = (keys.clone(), Arc::clone(&greeted));
        let proving = Box::pin(async move {
            let greeting = Greeting::read(&mut connection).await?;
            flag.store(true, Ordering::Relaxed);
            let (hello, session) = greeting.accept(&mut connection, &keys).await?;
            Ok(Accepted { connection, hello, session })
        });
        Self { remote, since, greeted, proving }
    }
}

fn gone_already(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::ConnectionAborted | io::ErrorKind::NotConnected)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{Ipv4Addr, TcpStream};

    use ringway_base::log::Filter;
    use tokio::task::yield_now;

    use super::*;
    use crate::handshake::Key;

    /// An acceptor with one listener for each list. Each entry is a waiting connection that has sent those bytes.
    fn acceptor(lists: &[&[&[u8]]]) -> (Acceptor<()>, Vec<TcpStream>) {
        let (mut listeners, mut streams) = (Vec::new(), Vec::new());
        for list in lists {
            let bound = Bound::new((Ipv4Addr::LOCALHOST, 0).into(), None).unwrap();
            let address = (Ipv4Addr::LOCALHOST, bound.port().unwrap());
            for bytes in *list {
                let mut stream = TcpStream::connect(address).unwrap();
                stream.write_all(bytes).unwrap();
                streams.push(stream);
            }
            listeners.push(bound);
        }
        (
            Acceptor::new(listeners, Key::new(None), Log::new(&Filter::default(), 0)).unwrap(),
            streams,
        )
    }

    /// Admits connections and reads from them until `done`. The clock stays at `now` meanwhile.
    async fn run(
        acceptor: &mut Acceptor<()>,
        now: Instant,
        done: impl Fn(&[Unproven<()>]) -> bool,
    ) {
        let mut context = Context::from_waker(std::task::Waker::noop());
        while !done(&acceptor.unproven) {
            assert!(clock::since(now) < Duration::from_secs(60), "the acceptor hangs");
            yield_now().await;
            acceptor.admit(&mut context, now);
            for unproven in &mut acceptor.unproven {
                assert!(unproven.proving.as_mut().poll(&mut context).is_pending());
            }
        }
    }

    #[tokio::test]
    async fn when_it_is_full_those_that_have_not_greeted_go_first_and_soon() {
        let greeting =
            &[&b"ringway\0"[..], &handshake::VERSION.to_le_bytes(), &[0; 16]].concat()[..];
        let mut list = [greeting; MAX_UNPROVEN];
        (list[7], list[9]) = (b"", &greeting[..20]);
        let ((mut acceptor, _streams), now) = (acceptor(&[&list]), clock::now());
        let greeted = |one: &&Unproven<()>| one.greeted.load(Ordering::Relaxed);
        run(&mut acceptor, now, |all| all.iter().filter(greeted).count() == MAX_UNPROVEN - 2).await;
        assert_eq!(acceptor.next_expiry(now), Some((now + SILENCE_WHEN_FULL, 7)));
        acceptor.unproven.remove(7);
        assert_eq!(acceptor.next_expiry(now), Some((now + HANDSHAKE_TIMEOUT, 0)));

        // An acceptor that is out of descriptors behaves as if it were full.
        acceptor.paused_until = now + PAUSE;
        assert_eq!(acceptor.next_expiry(now), Some((now + SILENCE_WHEN_FULL, 8)));
        acceptor.unproven.remove(8);
        assert_eq!(acceptor.next_expiry(now), Some((now + TIMEOUT_WHEN_FULL, 0)));
    }

    #[tokio::test]
    async fn a_flood_at_one_address_does_not_starve_another() {
        let crowd = [&b""[..]; MAX_UNPROVEN];
        let (mut acceptor, streams) = acceptor(&[&crowd, &crowd, &[b""]]);
        run(&mut acceptor, clock::now(), |all| all.len() >= MAX_UNPROVEN).await;
        assert_eq!(acceptor.unproven.len(), MAX_UNPROVEN);
        let lone = streams.last().unwrap().local_addr().unwrap();
        assert!(acceptor.unproven.iter().any(|unproven| unproven.remote == lone));
    }
}
