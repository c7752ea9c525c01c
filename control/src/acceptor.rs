//! Accepting connections, while keeping other programs from exhausting the port.
//!
//! A connection is handed on only after its handshake has proved that it knows the key. This module limits how many
//! connections are unproven and for how long. The handshake limits how many bytes they can send.

use std::fmt::Display;
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ringway_base::{Log, clock};
use ringway_transport::socket::{Bound, Listener, TcpSocket};
use ringway_transport::tls::TlsSocket;
use rustc_hash::FxHashMap;
use tokio::sync::watch;
use tokio::time::{Sleep, sleep};

use crate::handshake::{self, Request, Session};
use crate::hello::ClientHello;
use crate::key::Key;

/// The most connections that may be unproven at once. More wait in the kernel's backlog.
pub const MAX_UNPROVEN: usize = 64;
/// How long a connection may stay unproven.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may stay unproven while the acceptor is full. A real rank that is dropped dials again.
const TIMEOUT_WHEN_FULL: Duration = Duration::from_millis(250);
/// How long a connection may go without sending a byte while the acceptor is full. A rank greets as soon as it is
/// connected, with no round trip, so this is enough on any network. The time in the backlog counts, so a port sheds
/// idle connections as fast as it can accept them.
const SILENCE_WHEN_FULL: Duration = Duration::from_millis(10);
/// An address from which so many handshakes in a row have stalled may hold only so many places. Its further connections
/// displace its own oldest, so those of other addresses do not wait behind them.
const MAX_STALLS: usize = 48;
/// How many connections are accepted before the handshakes get a turn.
const MAX_ADMITTED: usize = 8;
/// How many addresses have their stalls counted.
const MAX_SOURCES: usize = 1024;
/// The pause after the kernel refuses to accept, as it does when descriptors run out.
const PAUSE: Duration = Duration::from_millis(100);

/// The keys that a listener accepts.
pub trait Keyring: Send + Sync + 'static {
    /// The keys, best first.
    fn keys(&self) -> Vec<Key>;

    /// Whether claims are made here with a token. At a rank's own port they are made with a key of its job.
    fn is_rendezvous(&self) -> bool {
        true
    }

    /// If a job's key may be about to come, what changes when it has, or when it no longer may.
    fn changes(&self) -> Option<watch::Receiver<()>> {
        None
    }
}

impl Keyring for Vec<Key> {
    fn keys(&self) -> Vec<Key> {
        self.clone()
    }
}

/// A connection that has proved that it knows a key.
#[derive(Debug)]
pub struct Accepted<Hello = ClientHello> {
    /// The connection.
    pub connection: TlsSocket,
    /// The hello that the dialler sent.
    pub hello: Hello,
    /// The handshake, which still needs its answer.
    pub session: Session,
}

impl Accepted {
    /// The connection with its rank's hello, if it is that of a rank.
    pub fn into_rank(self) -> Option<Accepted<crate::hello::Hello>> {
        let Self { connection, hello: ClientHello::Rank(hello), session } = self else {
            return None;
        };
        Some(Accepted { connection, hello, session })
    }
}

type Proving = Pin<Box<dyn Future<Output = Result<Accepted, handshake::Error>> + Send>>;

/// A connection that has yet to prove a key.
struct Unproven {
    remote: SocketAddr,
    since: Instant,
    stage: Stage,
}

enum Stage {
    /// No byte has come. The socket is taken when one does.
    Silent(Option<TcpSocket>),
    Proving(Proving),
}

/// One port's listeners, and the handshakes in progress on them. Dropping it closes them all.
pub struct Acceptor {
    listeners: Vec<Listener>,
    keys: Arc<dyn Keyring>,
    log: Log,
    /// Oldest first.
    unproven: Vec<Unproven>,
    /// For each address, how many of its handshakes have stalled since one passed.
    stalls: FxHashMap<IpAddr, usize>,
    paused_until: Instant,
    timer: Pin<Box<Sleep>>,
    rejected: u64,
    warned: bool,
}

impl Acceptor {
    /// Takes over `listeners`. It must be called on a reactor.
    pub fn new(listeners: Vec<Bound>, keys: impl Keyring, log: Log) -> io::Result<Self> {
        let now = clock::now();
        Ok(Self {
            listeners: listeners.into_iter().map(Bound::attach).collect::<io::Result<_>>()?,
            keys: Arc::new(keys),
            log,
            unproven: Vec::new(),
            stalls: FxHashMap::default(),
            paused_until: now,
            timer: Box::pin(sleep(Duration::ZERO)),
            rejected: 0,
            warned: false,
        })
    }

    /// The next proven connection. Dropping the future loses nothing, but handshakes move on only
    /// while one is being awaited.
    pub async fn next(&mut self) -> Accepted {
        poll_fn(|context| self.poll_next(context)).await
    }

    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Accepted> {
        loop {
            let now = clock::now();
            self.admit(context, now);
            let before = self.unproven.len();
            let mut index = 0;
            while let Some(unproven) = self.unproven.get_mut(index) {
                let Poll::Ready(outcome) = unproven.poll(context, &self.keys) else {
                    index += 1;
                    continue;
                };
                let remote = self.unproven.remove(index).remote;
                match outcome {
                    Ok(arrival) => {
                        self.stalls.remove(&remote.ip());
                        return Poll::Ready(arrival);
                    }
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
                self.expire(index);
            }
        }
    }

    /// Drops a connection whose time is up, unless its first bytes have only just come.
    fn expire(&mut self, index: usize) {
        let Unproven { remote, stage, .. } = &mut self.unproven[index];
        match stage {
            Stage::Silent(socket) => {
                if let Some(socket) = socket.take_if(|socket| socket.silent_for().is_none()) {
                    self.unproven[index].begin(socket, &self.keys);
                    return;
                }
            }
            Stage::Proving(_) => {
                if self.stalls.len() == MAX_SOURCES {
                    self.stalls.clear();
                }
                *self.stalls.entry(remote.ip()).or_default() += 1;
            }
        }
        let remote = self.unproven.remove(index).remote;
        self.log_rejection(remote, None);
    }

    /// Makes room for a connection from an address that keeps stalling, at that address's own cost.
    fn displace(&mut self, source: IpAddr) {
        if self.stalls.get(&source).is_some_and(|&stalls| stalls >= MAX_STALLS) {
            let its = (0..self.unproven.len())
                .filter(|&index| self.unproven[index].remote.ip() == source);
            let its = Vec::from_iter(its);
            if its.len() >= MAX_STALLS {
                let remote = self.unproven.remove(its[0]).remote;
                self.log_rejection(remote, None);
            }
        }
    }

    /// Accepts from the listeners in turn, so that a flood at one address does not starve the others.
    fn admit(&mut self, context: &mut Context<'_>, now: Instant) {
        let (mut idle, mut admitted) = (0, 0);
        while idle < self.listeners.len() && !self.is_full(now) {
            if admitted == MAX_ADMITTED {
                return context.waker().wake_by_ref();
            }
            self.listeners.rotate_left(1);
            let Poll::Ready(accepted) = self.listeners[0].poll_accept(context) else {
                idle += 1;
                continue;
            };
            (idle, admitted) = (0, admitted + 1);
            match accepted {
                Ok(connection) => {
                    self.displace(connection.remote.ip());
                    self.unproven.push(Unproven::new(connection, now));
                }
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
        let limit = |unproven: &Unproven| match self.is_full(now) {
            false => HANDSHAKE_TIMEOUT,
            true if matches!(unproven.stage, Stage::Proving(_)) => TIMEOUT_WHEN_FULL,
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

impl Unproven {
    fn new(connection: TcpSocket, now: Instant) -> Self {
        let since =
            connection.silent_for().and_then(|silence| now.checked_sub(silence)).unwrap_or(now);
        Self { remote: connection.remote, since, stage: Stage::Silent(Some(connection)) }
    }

    fn poll(
        &mut self,
        context: &mut Context<'_>,
        keys: &Arc<dyn Keyring>,
    ) -> Poll<Result<Accepted, handshake::Error>> {
        loop {
            match &mut self.stage {
                Stage::Proving(proving) => return proving.as_mut().poll(context),
                Stage::Silent(socket) => {
                    match socket.take_if(|socket| socket.poll_readable(context).is_ready()) {
                        Some(socket) => self.begin(socket, keys),
                        None => return Poll::Pending,
                    }
                }
            }
        }
    }

    fn begin(&mut self, socket: TcpSocket, keys: &Arc<dyn Keyring>) {
        (self.since, self.stage) =
            (clock::now(), Stage::Proving(Box::pin(prove(socket, Arc::clone(keys)))));
    }
}

async fn prove(socket: TcpSocket, keys: Arc<dyn Keyring>) -> Result<Accepted, handshake::Error> {
    let request = Request::read(socket).await?;
    loop {
        // A peer may have learned the job's key a moment before this rank.
        let changes = keys.changes().filter(|_| matches!(request.hello, ClientHello::Rank(_)));
        match (request.check(keys.keys()), changes) {
            (Some(session), _) => {
                return Ok(Accepted { connection: request.stream, hello: request.hello, session });
            }
            (None, Some(mut changes)) => drop(changes.changed().await),
            (None, None) => return Err(request.refuse(keys.is_rendezvous()).await),
        }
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

    /// An acceptor with one listener for each list. Each entry is a waiting connection that has sent those bytes.
    fn acceptor(lists: &[&[&[u8]]]) -> (Acceptor, Vec<TcpStream>) {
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
        let log = Log::new(&Filter::default(), 0);
        (Acceptor::new(listeners, vec![Key::new(None)], log).unwrap(), streams)
    }

    /// Admits connections and reads from them until `done`. None expires meanwhile.
    async fn run(acceptor: &mut Acceptor, done: impl Fn(&Acceptor) -> bool) {
        let (mut context, began) = (Context::from_waker(std::task::Waker::noop()), clock::now());
        while !done(acceptor) {
            assert!(clock::since(began) < Duration::from_secs(60), "the acceptor hangs");
            yield_now().await;
            acceptor.admit(&mut context, clock::now());
            for unproven in &mut acceptor.unproven {
                assert!(unproven.poll(&mut context, &acceptor.keys).is_pending());
            }
        }
    }

    fn proving(acceptor: &Acceptor) -> usize {
        acceptor.unproven.iter().filter(|one| matches!(one.stage, Stage::Proving(_))).count()
    }

    #[tokio::test]
    async fn when_it_is_full_those_that_are_silent_go_first_and_soon() {
        let mut list = [&b"ring"[..]; MAX_UNPROVEN];
        (list[7], list[9]) = (b"", b"");
        let (mut acceptor, _streams) = acceptor(&[&list]);
        run(&mut acceptor, |acceptor| proving(acceptor) == MAX_UNPROVEN - 2).await;
        let now = clock::now();
        acceptor.unproven.iter_mut().for_each(|one| one.since = now);
        assert_eq!(acceptor.next_expiry(now), Some((now + SILENCE_WHEN_FULL, 7)));
        acceptor.expire(7);
        assert_eq!(acceptor.next_expiry(now), Some((now + HANDSHAKE_TIMEOUT, 0)));

        // An acceptor that is out of descriptors behaves as if it were full.
        acceptor.paused_until = now + PAUSE;
        assert_eq!(acceptor.next_expiry(now), Some((now + SILENCE_WHEN_FULL, 8)));
        acceptor.expire(8);
        assert_eq!(acceptor.next_expiry(now), Some((now + TIMEOUT_WHEN_FULL, 0)));
    }

    #[tokio::test]
    async fn an_address_that_keeps_stalling_leaves_room_for_others() {
        let (mut acceptor, streams) = acceptor(&[&[&b"ring"[..]; MAX_STALLS + 2 * MAX_UNPROVEN]]);
        run(&mut acceptor, |acceptor| proving(acceptor) == MAX_UNPROVEN).await;
        (0..MAX_STALLS).for_each(|_| acceptor.expire(0));
        let last = streams.last().unwrap().local_addr().unwrap();
        run(&mut acceptor, |acceptor| acceptor.unproven.iter().any(|one| one.remote == last)).await;
        assert!(acceptor.unproven.len() < MAX_UNPROVEN);
    }

    #[tokio::test]
    async fn a_flood_at_one_address_does_not_starve_another() {
        let crowd = [&b""[..]; MAX_UNPROVEN];
        let (mut acceptor, streams) = acceptor(&[&crowd, &crowd, &[b""]]);
        run(&mut acceptor, |acceptor| acceptor.unproven.len() >= MAX_UNPROVEN).await;
        assert_eq!(acceptor.unproven.len(), MAX_UNPROVEN);
        let lone = streams.last().unwrap().local_addr().unwrap();
        assert!(acceptor.unproven.iter().any(|unproven| unproven.remote == lone));
    }
}
