//! Reaching a TCP store that may not be there yet, under a name that may not resolve yet.
//!
//! The only lookups are forward ones, of names that the user or the launcher gave, and never of a numeric address.
//! Each address is tried on its own schedule, so a silent one delays no other. All of it runs in the background and
//! stops when the [`Dialler`] is dropped, except that a lookup or a read of the home folder cannot be cancelled: its
//! thread is left to end by itself.

use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fmt, io};

use crate::memberships;
use parking_lot::Mutex;
use ringway_base::Fault;
use ringway_base::timer::{sleep, timeout};
use ringway_control::claim::Answer;
use ringway_control::handshake;
use ringway_control::hello::ClientHello;
use ringway_control::reactor::{Reactor, Task};
use ringway_transport::socket::TcpSocket;
use ringway_transport::tls::TlsSocket;
use tokio::sync::oneshot;

use super::failure::{Failure, Failures, Source};
use super::protocol::Credentials;
use crate::advertisement::own_addresses;
use crate::deadline::Backoff;
use crate::home::{self, AddressFile};
use crate::host::literal;
use crate::store::agent;

const MAX_ADDRESSES: usize = 16;
/// When one of several addresses refuses us, the refusal is held back this long in case another accepts.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);
/// The delay between dialling one address or host and the next. It saves rank 0 most needless connections.
const STAGGER: Duration = Duration::from_millis(50);
/// Rank 0 is usually on the host that the rendezvous address names, so that one gets a head start.
const OTHER_HOSTS_DELAY: Duration = Duration::from_secs(1);

/// Attempts to connect, repeated until one is welcomed or refused.
pub struct Dialler {
    outcomes: mpsc::Receiver<Outcome>,
    shared: Arc<Shared>,
    tasks: Vec<Task>,
}

type Outcome = Result<Reached, Refusal>;

/// A connection to a store.
#[derive(Debug)]
pub enum Reached {
    RankZero(TlsSocket),
    Agent(TcpSocket),
}

/// A server answered, and will never accept this rank.
#[derive(Debug)]
pub enum Refusal {
    /// It is some other program, as the text says.
    Stranger(String),
    /// It is ringway, with another job, token or version.
    OtherJob(String),
    /// Its job has started, and another process has this rank.
    Taken(Fault),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stranger(why) | Self::OtherJob(why) => f.write_str(why),
            Self::Taken(fault) => f.write_str(fault.cause()),
        }
    }
}

/// What is expected at the other end.
#[derive(Clone)]
pub(super) enum Target {
    /// Rank 0, at an address that the user gave.
    Named(Credentials),
    /// Rank 0, at addresses of its own choice. From here, some may lead to another host.
    Published(Credentials),
    /// Rank 0 or anything else, so no answer from there counts as a refusal.
    Possible(Credentials),
    /// torchrun's agent.
    Agent,
}

struct Shared {
    outcomes: mpsc::Sender<Outcome>,
    failures: Mutex<Failures>,
}

/// The dialling of one source's addresses.
#[derive(Clone)]
struct Attempts {
    shared: Arc<Shared>,
    source: Source,
    target: Target,
}

/// A blocking forward lookup.
pub(super) type Resolver = Arc<dyn Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync>;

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
        let mut dialler = Self::new();
        let attempts = dialler.attempts(Source::Given, Target::Published(credentials.clone()));
        dialler.tasks.extend(attempts.staggered(addresses).map(|task| reactor.spawn(task)));
        dialler
    }

    /// Dials every address of `host`.
    pub(super) fn by_name(
        reactor: &Reactor,
        host: &str,
        port: u16,
        target: Target,
        resolve: Resolver,
    ) -> Self {
        let mut dialler = Self::new();
        let attempts = dialler.attempts(Source::Given, target);
        dialler.tasks.push(reactor.spawn(attempts.dial_host(host.into(), port, resolve)));
        dialler
    }

    /// Also dials `hosts`, any of which may hold rank 0.
    pub fn add_hosts(
        &mut self,
        reactor: &Reactor,
        hosts: &[String],
        port: u16,
        credentials: &Credentials,
    ) {
        for (place, host) in (0..).zip(hosts) {
            let target = Target::Possible(credentials.clone());
            let attempts = self.attempts(Source::OtherHost(host.clone()), target);
            let dialling = attempts.dial_host(host.clone(), port, Arc::new(resolve));
            self.tasks.push(reactor.spawn(after(OTHER_HOSTS_DELAY + STAGGER * place, dialling)));
        }
    }

    /// Also dials the addresses in `file`, whenever it appears or changes.
    pub fn add_file(&mut self, reactor: &Reactor, file: &AddressFile, credentials: &Credentials) {
        let attempts = self.attempts(Source::Home, Target::Possible(credentials.clone()));
        attempts.record(None, Failure::Unpublished("it has not answered".into()));
        let following = attempts.follow(file.clone(), credentials.clone());
        self.tasks.push(reactor.spawn(after(home::DELAY, following)));
    }

    /// The outcome, if there is one within `wait`.
    pub fn wait(&self, wait: Duration) -> Option<Outcome> {
        self.outcomes.recv_timeout(wait).ok()
    }

    /// Why there is no connection yet.
    pub fn failures(&self) -> Failures {
        self.shared.failures.lock().clone()
    }

    fn new() -> Self {
        let (sender, outcomes) = mpsc::channel();
        let shared = Arc::new(Shared { outcomes: sender, failures: Mutex::default() });
        Self { outcomes, shared, tasks: Vec::new() }
    }

    fn attempts(&self, source: Source, target: Target) -> Attempts {
        Attempts { shared: self.shared.clone(), source, target }
    }
}

impl Attempts {
    /// Dials every address that `host` resolves to, and keeps resolving: a restarted pod gets a new address.
    async fn dial_host(self, host: String, port: u16, resolve: Resolver) {
        if let Some(ip) = literal(&host) {
            return self.dial((ip, port).into(), Duration::ZERO).await;
        }
        self.record(None, Failure::Resolving);
        let mut tasks: BTreeMap<SocketAddr, Task> = BTreeMap::new();
        let mut pause = Backoff::millis(100, 2_000);
        loop {
            let (host, resolve) = (host.clone(), resolve.clone());
            match on_a_thread("ringway-resolve", move || resolve(&host, port)).await {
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
                    self.keep_records(|address| tasks.contains_key(&address));
                    pause = Backoff::millis(2_000, 2_000);
                }
                Err(error) => self.record(None, Failure::Unresolved(error.to_string())),
            }
            sleep(pause.step()).await;
        }
    }

    /// Dials the addresses in `file`, and keeps reading it: the first version may be an earlier attempt's.
    async fn follow(mut self, file: AddressFile, credentials: Credentials) {
        let (mut current, mut tasks) = (None, Vec::new());
        let mut pause = Backoff::millis(20, 1_000);
        loop {
            let file = file.clone();
            let read = on_a_thread("ringway-home", move || {
                let Some(found) = file.read()? else { return Ok(None) };
                // Without this host's addresses, some of the targets are merely useless.
                Ok(Some((found.label, found.targets(&own_addresses().unwrap_or_default()))))
            });
            match read.await {
                Ok(found) if found.is_some() && found == current => {}
                Ok(Some((ticket, addresses))) => {
                    self.target = Target::Possible(credentials.with_ticket(ticket));
                    tasks.clear();
                    self.keep_records(|_| false);
                    tasks.extend(self.staggered(&addresses).map(Task::spawn));
                    current = Some((ticket, addresses));
                }
                _ if current.is_some() => {}
                Ok(None) => self.record(None, Failure::Unpublished("no addresses yet".into())),
                Err(error) => self.record(None, Failure::Unpublished(error.to_string())),
            }
            sleep(pause.step()).await;
        }
    }

    /// A task for each of `addresses`, which starts a little after the one before.
    fn staggered(
        &self,
        addresses: &[SocketAddr],
    ) -> impl Iterator<Item = impl Future<Output = ()> + use<>> {
        let dial =
            |(place, &at): (u32, _)| after(STAGGER * place, self.clone().dial(at, REFUSAL_DELAY));
        (0..).zip(addresses).map(dial)
    }

    /// Tries `address` until it has an outcome. A refusal is reported after `delay`.
    async fn dial(self, address: SocketAddr, delay: Duration) {
        let mut pause = Backoff::millis(1, 500);
        // Only silence lengthens the limit, so that a socket which a late network has left stuck is soon replaced.
        let mut limits = Backoff::millis(3_000, 15_000);
        let mut limit = limits.step();
        self.record(Some(address), Failure::Silent);
        let outcome = loop {
            let mut silence = Failure::Silent;
            let attempt = async {
                let opened = TcpSocket::open(address, None).await;
                let connection = opened.map_err(|error| Failure::of_connect(&error))?;
                silence = Failure::Stalled;
                self.record(Some(address), Failure::Stalled);
                self.greet(connection).await
            };
            match timeout(limit, attempt).await {
                Ok(Ok(Err(refusal))) if matches!(self.target, Target::Possible(_)) => {
                    self.record(Some(address), Failure::Rejected(refusal.to_string()));
                }
                Ok(Ok(outcome)) => break outcome,
                Ok(Err(failure)) => self.record(Some(address), failure),
                Err(_) => {
                    limit = limits.step();
                    self.record(Some(address), silence);
                }
            }
            sleep(pause.step()).await;
        };
        if let Err(refusal) = &outcome {
            self.record(Some(address), Failure::Rejected(refusal.to_string()));
            sleep(delay).await;
        }
        let _ = self.shared.outcomes.send(outcome);
    }

    /// Shakes hands once. The outer error is temporary, so the caller tries again.
    async fn greet(&self, mut connection: TcpSocket) -> Result<Outcome, Failure> {
        use Target::{Named, Possible, Published};
        let (Named(credentials) | Published(credentials) | Possible(credentials)) = &self.target
        else {
            let greeted = agent::greet(&mut connection).await;
            return Ok(greeted.map(|()| Reached::Agent(connection)).map_err(Refusal::Stranger));
        };
        let Credentials { key, claim } = credentials;
        let (keys, hello) = (
            [vec![key.clone()], memberships::keys(connection.remote.port())].concat(),
            ClientHello::Claim(claim.clone()),
        );
        let answer = match handshake::dial(connection, &keys, &hello).await {
            Ok((connection, Answer::Welcome)) => return Ok(Ok(Reached::RankZero(connection))),
            outcome => outcome.map(|(_, answer)| answer),
        };
        let again = |why: &str| Err(Failure::Rejected(why.into()));
        Ok(Err(match answer {
            Ok(Answer::Full | Answer::Welcome) => return again("it has too many connections"),
            Ok(Answer::Running | Answer::Undecided) => return Err(Failure::Occupied),
            Err(error @ handshake::Error::Io(_)) => return again(&error.to_string()),
            Ok(Answer::OtherJob(_)) | Err(handshake::Error::Stranger)
                if !matches!(self.target, Named(_)) =>
            {
                return again("something other than rank 0 answers there");
            }
            Ok(Answer::OtherJob(theirs)) => {
                Refusal::OtherJob(match theirs.and_then(|theirs| theirs.difference(&claim.job)) {
                    Some([theirs, ours]) => {
                        format!("it belongs to {theirs}, and this rank to {ours}")
                    }
                    None => "it belongs to another job, which has started".into(),
                })
            }
            Ok(Answer::Taken(fault)) => Refusal::Taken(fault.sanitized()),
            Err(error @ handshake::Error::Stranger) => Refusal::Stranger(error.to_string()),
            Err(error) => Refusal::OtherJob(error.to_string()),
        }))
    }

    fn record(&self, address: Option<SocketAddr>, failure: Failure) {
        self.shared.failures.lock().0.insert((self.source.clone(), address), failure);
    }

    /// Forgets this source's failures, except at the addresses that are still dialled.
    fn keep_records(&self, is_dialled: impl Fn(SocketAddr) -> bool) {
        let failures = &mut self.shared.failures.lock().0;
        failures.retain(|(source, at), _| *source != self.source || at.is_some_and(&is_dialled));
    }
}

fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    Ok((host, port).to_socket_addrs()?.collect())
}

async fn after(delay: Duration, task: impl Future<Output = ()>) {
    sleep(delay).await;
    task.await;
}

/// Runs `call` on a thread of its own. tokio's blocking pool would wait at shutdown for a call that hangs.
async fn on_a_thread<T: Send + 'static>(
    name: &str,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (done, outcome) = oneshot::channel();
    std::thread::Builder::new().name(name.into()).spawn(move || drop(done.send(call())))?;
    outcome.await.map_err(io::Error::other)?
}
