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

use super::{Answer, Client, Credentials, MAX_LABEL_BYTES};
use crate::clock::Backoff;
use crate::rendezvous::literal;
use crate::store::agent;

const MAX_ADDRESSES: usize = 16;
/// After one address of a name refuses us, how long the others have to do better.
const SECOND_OPINION: Duration = Duration::from_secs(1);
/// A published address's head start over the next, which spares rank 0 most losers of the race.
const STAGGER: Duration = Duration::from_millis(50);
const MAX_ERROR_BYTES: usize = 400;

/// Attempts to connect, repeated until one is welcomed or refused.
pub struct Dialler<'a> {
    reactor: &'a Reactor,
    outcomes: mpsc::Receiver<Result<TcpSocket, Refusal>>,
    shared: Arc<Shared>,
    _tasks: Vec<Task>,
}

/// Something answered that will never let this rank in.
#[derive(Debug)]
pub struct Refusal {
    /// Whether it is ringway at all.
    pub is_ringway: bool,
    pub why: String,
}

/// What is expected at the other end.
enum Server {
    /// Rank 0, at an address that the user gave.
    Named(Credentials),
    /// Rank 0, at addresses of its own choice. From here, some may lead to another host.
    Published(Credentials),
    /// torchrun's agent.
    Agent,
}

struct Shared {
    server: Server,
    outcomes: mpsc::Sender<Result<TcpSocket, Refusal>>,
    /// The last error for each address, and under `None` the resolver's.
    errors: Mutex<BTreeMap<Option<SocketAddr>, String>>,
}

impl<'a> Dialler<'a> {
    pub fn start(reactor: &'a Reactor, host: &str, port: u16, credentials: &Credentials) -> Self {
        Self::with_resolver(reactor, host, port, credentials, resolve)
    }

    /// Dials torchrun's agent. Its outcome is for [`connection`](Self::connection).
    pub fn agent(reactor: &'a Reactor, host: &str, port: u16) -> Self {
        Self::by_name(reactor, host, port, Server::Agent, resolve)
    }

    /// Dials all of `addresses`, each a little after the one before.
    pub fn race(reactor: &'a Reactor, addresses: &[SocketAddr], credentials: &Credentials) -> Self {
        let (shared, outcomes) = Shared::new(Server::Published(credentials.clone()));
        let start = |(place, &address): (u32, _)| {
            let pursuit = shared.clone().pursue(address, SECOND_OPINION);
            reactor.spawn(async move {
                sleep(STAGGER * place).await;
                pursuit.await;
            })
        };
        let tasks = (0..).zip(addresses).map(start).collect();
        Self { reactor, outcomes, shared, _tasks: tasks }
    }

    pub(super) fn with_resolver(
        reactor: &'a Reactor,
        host: &str,
        port: u16,
        credentials: &Credentials,
        resolve: impl Resolve,
    ) -> Self {
        Self::by_name(reactor, host, port, Server::Named(credentials.clone()), resolve)
    }

    fn by_name(
        reactor: &'a Reactor,
        host: &str,
        port: u16,
        server: Server,
        resolve: impl Resolve,
    ) -> Self {
        let (shared, outcomes) = Shared::new(server);
        let task = match literal(host) {
            Some(ip) => reactor.spawn(shared.clone().pursue((ip, port).into(), Duration::ZERO)),
            None => {
                shared.record(None, "the resolver has not answered".into());
                reactor.spawn(shared.clone().follow(host.into(), port, resolve))
            }
        };
        Self { reactor, outcomes, shared, _tasks: vec![task] }
    }

    /// The outcome, if there is one within `wait`.
    pub fn wait(&self, wait: Duration) -> Option<Result<Client<'a>, Refusal>> {
        Some(self.connection(wait)?.map(|connection| Client::new(self.reactor, connection)))
    }

    /// As [`wait`](Self::wait), but gives the bare connection.
    pub fn connection(&self, wait: Duration) -> Option<Result<TcpSocket, Refusal>> {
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
pub(super) trait Resolve:
    Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Clone + Send + Sync + 'static
{
}

impl<F> Resolve for F where
    F: Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Clone + Send + Sync + 'static
{
}

impl Shared {
    fn new(server: Server) -> (Arc<Self>, mpsc::Receiver<Result<TcpSocket, Refusal>>) {
        let (outcomes, receiver) = mpsc::channel();
        (Arc::new(Self { server, outcomes, errors: Mutex::default() }), receiver)
    }

    /// Pursues whatever `host` resolves to. That can change: a restarted pod gets a new address.
    async fn follow(self: Arc<Self>, host: String, port: u16, resolve: impl Resolve) {
        let mut pursued: BTreeMap<SocketAddr, Task> = BTreeMap::new();
        let mut pause = Backoff::millis(100, 2_000);
        loop {
            match look_up(host.clone(), port, resolve.clone()).await {
                Ok(mut addresses) => {
                    addresses.truncate(MAX_ADDRESSES);
                    if pursued.len() >= MAX_ADDRESSES {
                        pursued.retain(|address, _| addresses.contains(address));
                    }
                    let hold = if addresses.len() > 1 { SECOND_OPINION } else { Duration::ZERO };
                    for address in addresses {
                        let start = || Task::spawn(self.clone().pursue(address, hold));
                        pursued.entry(address).or_insert_with(start);
                    }
                    self.errors.lock().retain(|at, _| at.is_some_and(|a| pursued.contains_key(&a)));
                    pause = Backoff::millis(2_000, 2_000);
                }
                Err(error) => self.record(None, format!("the name does not resolve: {error}")),
            }
            sleep(pause.step()).await;
        }
    }

    /// Tries `address` until it has an outcome. A refusal is reported after `hold`.
    async fn pursue(self: Arc<Self>, address: SocketAddr, hold: Duration) {
        let mut pause = Backoff::millis(1, 500);
        let mut patience = Backoff::millis(3_000, 15_000);
        self.record(Some(address), "no answer".into());
        let outcome = loop {
            match timeout(patience.step(), self.attempt(address)).await {
                Ok(Ok(outcome)) => break outcome,
                Ok(Err(error)) => self.record(Some(address), error),
                Err(_) => self.record(Some(address), "no answer".into()),
            }
            sleep(pause.step()).await;
        };
        if let Err(refusal) = &outcome {
            self.record(Some(address), refusal.why.clone());
            sleep(hold).await;
        }
        let _ = self.outcomes.send(outcome);
    }

    /// The outer error is one that may pass.
    async fn attempt(&self, address: SocketAddr) -> Result<Result<TcpSocket, Refusal>, String> {
        let mut connection = TcpSocket::open(address, None).await.map_err(|e| e.to_string())?;
        let (Server::Named(credentials) | Server::Published(credentials)) = &self.server else {
            let greeted = agent::greet(&mut connection).await;
            return Ok(greeted
                .map(|()| connection)
                .map_err(|why| Refusal { is_ringway: false, why }));
        };
        let Credentials { key, hello } = credentials;
        let visitor = ClientHello::Rank(hello);
        let (is_ringway, why) = match handshake::dial(&mut connection, key, &visitor).await {
            Ok(Answer::Welcome) => return Ok(Ok(connection)),
            Ok(Answer::Full) => return Err("it has too many connections".into()),
            Err(error @ handshake::Error::Io(_)) => return Err(error.to_string()),
            Ok(Answer::OtherJob { .. }) | Err(handshake::Error::Stranger)
                if matches!(self.server, Server::Published(_)) =>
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

/// Not on tokio's blocking pool, whose shutdown would wait for a resolver that hangs.
async fn look_up(host: String, port: u16, resolve: impl Resolve) -> io::Result<Vec<SocketAddr>> {
    let (done, outcome) = oneshot::channel();
    let thread = std::thread::Builder::new().name("ringway-resolve".into());
    thread.spawn(move || drop(done.send(resolve(&host, port))))?;
    outcome.await.map_err(io::Error::other)?
}
