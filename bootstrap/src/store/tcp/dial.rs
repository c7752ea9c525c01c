//! Reaching a TCP store that may not be there yet, under a name that may not resolve yet.
//!
//! The only lookup is a forward one, of the name that the user gave, and never of a numeric
//! address. Each address is tried on its own schedule, so a silent one delays no other. All of it
//! runs in the background and stops when the [`Dialler`] is dropped, except that a lookup cannot be
//! cancelled: its thread is left to end by itself.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use ringway_base::text;
use ringway_base::timer::{sleep, timeout};
use ringway_control::handshake;
use ringway_control::reactor::{Reactor, Task};
use ringway_control::status::ClientHello;
use ringway_transport::socket::TcpSocket;
use tokio::sync::oneshot;

use super::protocol::{Answer, Credentials, MAX_LABEL_BYTES};
use crate::address::literal;
use crate::deadline::Backoff;
use crate::store::agent;

const MAX_ADDRESSES: usize = 16;
/// When one of several addresses refuses us, the refusal is held back this long in case another accepts.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);
/// The delay between dialling one published address and the next. It saves rank 0 most needless connections.
const STAGGER: Duration = Duration::from_millis(50);
const MAX_ERROR_BYTES: usize = 400;

/// Attempts to connect, repeated until one is welcomed or refused.
pub struct Dialler {
    outcomes: mpsc::Receiver<Result<TcpSocket, Refusal>>,
    shared: Arc<Shared>,
    _tasks: Vec<Task>,
}

/// A server answered, and will never accept this rank.
#[derive(Debug)]
pub struct Refusal {
    /// Whether it is ringway at all.
    pub is_ringway: bool,
    pub why: String,
}

/// What is expected at the other end.
pub(super) enum Target {
    /// Rank 0, at an address that the user gave.
    Named(Credentials),
    /// Rank 0, at addresses of its own choice. From here, some may lead to another host.
    Published(Credentials),
    /// torchrun's agent.
    Agent,
}

struct Shared {
    target: Target,
    outcomes: mpsc::Sender<Result<TcpSocket, Refusal>>,
    /// The last error for each address, and under `None` the resolver's.
    errors: Mutex<BTreeMap<Option<SocketAddr>, String>>,
}

impl Dialler {
    /// Dials rank 0 at the address that the user gave.
    pub fn start(reactor: &Reactor, host: &str, port: u16, credentials: &Credentials) -> Self {
        Self::by_name(reactor, host, port, Target::Named(credentials.clone()), Arc::new(resolve))
    }

    /// Dials torchrun's agent.
    pub fn agent(reactor: &Reactor, host: &str, port: u16) -> Self {
        Self::by_name(reactor, host, port, Target::Agent, Arc::new(resolve))
    }

    /// Dials all of `addresses`, each a little after the one before.
    pub fn race(reactor: &Reactor, addresses: &[SocketAddr], credentials: &Credentials) -> Self {
        let (shared, outcomes) = Shared::new(Target::Published(credentials.clone()));
        let start = |(index, &address): (u32, _)| {
            let dialling = shared.clone().dial(address, REFUSAL_DELAY);
            reactor.spawn(async move {
                sleep(STAGGER * index).await;
                dialling.await;
            })
        };
        let tasks = (0..).zip(addresses).map(start).collect();
        Self { outcomes, shared, _tasks: tasks }
    }

    /// Dials every address of `host`.
    pub(super) fn by_name(
        reactor: &Reactor,
        host: &str,
        port: u16,
        target: Target,
        resolve: Resolver,
    ) -> Self {
        let (shared, outcomes) = Shared::new(target);
        let task = match literal(host) {
            Some(ip) => reactor.spawn(shared.clone().dial((ip, port).into(), Duration::ZERO)),
            None => {
                shared.record(None, "the resolver has not answered".into());
                reactor.spawn(shared.clone().resolve_and_dial(host.into(), port, resolve))
            }
        };
        Self { outcomes, shared, _tasks: vec![task] }
    }

    /// The outcome, if there is one within `wait`.
    pub fn wait(&self, wait: Duration) -> Option<Result<TcpSocket, Refusal>> {
        self.outcomes.recv_timeout(wait).ok()
    }

    /// Why there is no connection yet.
    pub fn last_errors(&self) -> String {
        let describe = |(address, error): (&Option<SocketAddr>, &String)| match address {
            Some(address) => format!("{address}: {error}"),
            None => error.clone(),
        };
        self.shared.errors.lock().iter().map(describe).collect::<Vec<_>>().join("; ")
    }
}

/// A blocking forward lookup.
pub(super) type Resolver = Arc<dyn Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync>;

impl Shared {
    fn new(target: Target) -> (Arc<Self>, mpsc::Receiver<Result<TcpSocket, Refusal>>) {
        let (outcomes, receiver) = mpsc::channel();
        (Arc::new(Self { target, outcomes, errors: Mutex::default() }), receiver)
    }

    /// Dials every address that `host` resolves to, and keeps resolving: a restarted pod gets a new address.
    async fn resolve_and_dial(self: Arc<Self>, host: String, port: u16, resolve: Resolver) {
        let mut tasks: BTreeMap<SocketAddr, Task> = BTreeMap::new();
        let mut pause = Backoff::millis(100, 2_000);
        loop {
            match look_up(host.clone(), port, resolve.clone()).await {
                Ok(mut addresses) => {
                    addresses.truncate(MAX_ADDRESSES);
                    if tasks.len() >= MAX_ADDRESSES {
                        tasks.retain(|address, _| addresses.contains(address));
                    }
                    let delay = if addresses.len() > 1 { REFUSAL_DELAY } else { Duration::ZERO };
                    for address in addresses {
                        let start = || Task::spawn(self.clone().dial(address, delay));
                        tasks.entry(address).or_insert_with(start);
                    }
                    self.errors.lock().retain(|at, _| at.is_some_and(|a| tasks.contains_key(&a)));
                    pause = Backoff::millis(2_000, 2_000);
                }
                Err(error) => self.record(None, format!("the name does not resolve: {error}")),
            }
            sleep(pause.step()).await;
        }
    }

    /// Tries `address` until it has an outcome. A refusal is reported after `delay`.
    async fn dial(self: Arc<Self>, address: SocketAddr, delay: Duration) {
        let mut pause = Backoff::millis(1, 500);
        let mut limit = Backoff::millis(3_000, 15_000);
        self.record(Some(address), "no answer".into());
        let outcome = loop {
            match timeout(limit.step(), self.attempt(address)).await {
                Ok(Ok(outcome)) => break outcome,
                Ok(Err(error)) => self.record(Some(address), error),
                Err(_) => self.record(Some(address), "no answer".into()),
            }
            sleep(pause.step()).await;
        };
        if let Err(refusal) = &outcome {
            self.record(Some(address), refusal.why.clone());
            sleep(delay).await;
        }
        let _ = self.outcomes.send(outcome);
    }

    /// Connects once. The outer error is temporary, so the caller tries again.
    async fn attempt(&self, address: SocketAddr) -> Result<Result<TcpSocket, Refusal>, String> {
        let mut connection = TcpSocket::open(address, None).await.map_err(|e| e.to_string())?;
        let (Target::Named(credentials) | Target::Published(credentials)) = &self.target else {
            let refusal = |why| Refusal { is_ringway: false, why };
            return Ok(agent::greet(&mut connection).await.map(|()| connection).map_err(refusal));
        };
        let Credentials { key, hello } = credentials;
        let client_hello = ClientHello::Rank(hello);
        let (is_ringway, why) = match handshake::dial(&mut connection, key, &client_hello).await {
            Ok(Answer::Welcome) => return Ok(Ok(connection)),
            Ok(Answer::Full) => return Err("it has too many connections".into()),
            Err(error @ handshake::Error::Io(_)) => return Err(error.to_string()),
            Ok(Answer::OtherJob { .. }) | Err(handshake::Error::Stranger)
                if matches!(self.target, Target::Published(_)) =>
            {
                return Err("something other than rank 0 answers there".into());
            }
            Ok(Answer::OtherJob { label }) => {
                let (theirs, ours) = (text::printable(&label, MAX_LABEL_BYTES), &hello.label);
                (true, format!("it belongs to job \"{theirs}\", and this rank to job \"{ours}\""))
            }
            Err(error) => (!matches!(error, handshake::Error::Stranger), error.to_string()),
        };
        Ok(Err(Refusal { is_ringway, why }))
    }

    fn record(&self, address: Option<SocketAddr>, error: String) {
        self.errors.lock().insert(address, text::printable(&error, MAX_ERROR_BYTES));
    }
}

fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    Ok((host, port).to_socket_addrs()?.collect())
}

/// Resolves on a thread of its own. tokio's blocking pool would wait at shutdown for a resolver that hangs.
async fn look_up(host: String, port: u16, resolve: Resolver) -> io::Result<Vec<SocketAddr>> {
    let (done, outcome) = oneshot::channel();
    let thread = std::thread::Builder::new().name("ringway-resolve".into());
    thread.spawn(move || drop(done.send(resolve(&host, port))))?;
    outcome.await.map_err(io::Error::other)?
}
