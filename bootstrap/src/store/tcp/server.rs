//! Rank 0's end of the TCP store.
//!
//! Connections, keys and bytes are bounded in proportion to the job's size. A connection that
//! breaks a rule is refused or closed, and no other notices. Once [`Server`] has been dropped, its
//! port and all its connections are closed.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::future::select_all;
use parking_lot::Mutex;
use ringway_base::timer::timeout;
use ringway_base::{Log, codec, os};
use ringway_control::acceptor::{Accepted, Acceptor};
use ringway_control::claim::{Answer, Claim};
use ringway_control::handshake;
use ringway_control::hello::ClientHello;
use ringway_control::key::Key;
use ringway_control::reactor::{Reactor, Task};
use ringway_control::status::{Starting, StatusServer};
use ringway_transport::socket::Bound;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::protocol::{
    Action, Credentials, INBOX, MAX_KEY_BYTES, MAX_REQUEST_BYTES, Nonce, Request, Response,
};
use crate::host::literal;
use crate::limits::MAX_RESULT_BYTES;
use crate::store::api::Store;
use crate::store::memory::MemoryStore;
use crate::store::remote::Stream;

/// Connections beyond one for each rank: duplicates, and the losers of a race between addresses.
const SPARE_CONNECTIONS: usize = 64;
/// The descriptors that rank 0 keeps for all else.
const OTHER_DESCRIPTORS: u64 = 192;
const KEYS_PER_CONNECTION: usize = 8;
/// How long clients have to read that the server is closing.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// Binds the port of a rendezvous at `host`: on loopback if `host` is, and otherwise on every
/// address of both families, so that the name need not resolve here.
pub fn listen(host: &str, port: u16) -> io::Result<Bound> {
    match literal(host) {
        Some(ip) if ip.is_loopback() => bind((ip, port).into()),
        _ => bind((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Err(error),
            _ => bind((Ipv4Addr::UNSPECIFIED, port).into()),
        }),
    }
}

/// The most ranks that a server holds at once. A further one is told so, and dials again.
pub fn connection_limit() -> usize {
    usize::try_from(os::descriptor_limit().saturating_sub(OTHER_DESCRIPTORS)).unwrap_or(usize::MAX)
}

fn bind(address: SocketAddr) -> io::Result<Bound> {
    Bound::new(address, None)?.with_small_packets()
}

/// A running server. It must be dropped outside its reactor's thread.
pub struct Server {
    shared: Arc<Shared>,
    /// Hands further listeners to the task.
    more: UnboundedSender<Acceptor>,
    closed: mpsc::Receiver<()>,
    _task: Task,
}

struct Shared {
    store: MemoryStore,
    credentials: Credentials,
    /// Further keys, with which only `ringway status` is answered.
    status_keys: Vec<Key>,
    /// For how many ranks the store has room, and how many of them may be connected at once.
    max_ranks: usize,
    max_connections: usize,
    closing: watch::Sender<bool>,
    departed: Mutex<Vec<Nonce>>,
    /// The last rank of another job that has come, in words.
    turned_away: Mutex<Option<String>>,
    /// For `ringway status`.
    missing: Mutex<Option<String>>,
    log: Log,
}

impl Server {
    pub fn start(
        reactor: &Reactor,
        bound: Bound,
        credentials: &Credentials,
        status_keys: Vec<Key>,
        log: &Log,
    ) -> io::Result<Self> {
        let size = credentials.claim.size;
        let max_ranks = size as usize + SPARE_CONNECTIONS;
        let shared =
            Arc::new(Shared::new(credentials.clone(), status_keys, max_ranks, log.clone()));
        let ((running, closed), (more, added)) = (mpsc::channel(), unbounded_channel());
        let serving = shared.clone().serve(shared.accept(reactor, bound)?, added, size);
        let task = reactor.spawn(async move {
            serving.await;
            drop(running);
        });
        Ok(Self { shared, more, closed, _task: task })
    }

    /// Listens at `address` too.
    pub fn listen_at(&self, reactor: &Reactor, address: SocketAddr) -> io::Result<()> {
        let acceptor = self.shared.accept(reactor, bind(address)?)?;
        self.more.send(acceptor).map_err(|_| io::ErrorKind::NotConnected.into())
    }

    pub fn store(&self) -> &MemoryStore {
        &self.shared.store
    }

    /// Sets the missing ranks that `ringway status` shows.
    pub fn set_missing(&self, ranks: Option<String>) {
        *self.shared.missing.lock() = ranks;
    }

    /// What the last rank of another job that has come was, if one has.
    pub fn turned_away(&self) -> Option<String> {
        self.shared.turned_away.lock().clone()
    }

    /// The clients that had set a key and have disconnected since the last call. All that they
    /// wrote is in the store.
    pub fn take_departed(&self) -> Vec<Nonce> {
        std::mem::take(&mut self.shared.departed.lock())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.closing.send_replace(true);
        let _ = self.closed.recv();
    }
}

impl Shared {
    fn new(credentials: Credentials, status_keys: Vec<Key>, max_ranks: usize, log: Log) -> Self {
        Self {
            store: MemoryStore::default(),
            status_keys,
            credentials,
            max_ranks,
            max_connections: max_ranks.min(connection_limit().max(2 * SPARE_CONNECTIONS)),
            closing: watch::Sender::new(false),
            departed: Mutex::default(),
            turned_away: Mutex::default(),
            missing: Mutex::default(),
            log,
        }
    }

    fn accept(&self, reactor: &Reactor, bound: Bound) -> io::Result<Acceptor> {
        let keys =
            Vec::from_iter([&self.credentials.key].into_iter().chain(&self.status_keys).cloned());
        let log = self.log.clone();
        reactor.run(async move { Acceptor::new(vec![bound], keys, log) })
    }

    async fn serve(
        self: Arc<Self>,
        first: Acceptor,
        mut added: UnboundedReceiver<Acceptor>,
        size: u32,
    ) {
        let mut acceptors = vec![first];
        let (mut clients, mut status) = (JoinSet::new(), StatusServer::default());
        loop {
            let accepted = tokio::select! {
                biased;
                () = self.until_closing() => break,
                Some(_) = clients.join_next() => continue,
                Some(acceptor) = added.recv() => {
                    acceptors.push(acceptor);
                    continue;
                }
                accepted = next_connection(&mut acceptors) => accepted,
            };
            // An answer fits in a new socket's buffer, so none of this waits.
            let Accepted { mut connection, hello, session } = accepted;
            match hello {
                ClientHello::Claim(_) if *session.key() != self.credentials.key => {
                    let _ = timeout(CLOSE_TIMEOUT, handshake::refuse(&mut connection)).await;
                }
                ClientHello::Claim(hello) => {
                    match self.refusal(&hello, connection.remote, clients.len()) {
                        None => drop(clients.spawn(self.clone().serve_client(Accepted {
                            connection,
                            hello,
                            session,
                        }))),
                        Some(answer) => drop(
                            timeout(CLOSE_TIMEOUT, session.answer(&mut connection, &answer)).await,
                        ),
                    }
                }
                ClientHello::Status => {
                    let missing = self.missing.lock().clone();
                    status.starting(
                        Accepted { connection, hello, session },
                        Starting { size, missing },
                    );
                }
                // A newcomer tries again, and is answered once the job runs.
                _ => {}
            }
        }
        drop((acceptors, added));
        let _ =
            timeout(CLOSE_TIMEOUT, async { while clients.join_next().await.is_some() {} }).await;
        clients.shutdown().await;
    }

    async fn until_closing(&self) {
        let _ = self.closing.subscribe().wait_for(|&closing| closing).await;
    }

    fn refusal(&self, claim: &Claim, from: SocketAddr, connections: usize) -> Option<Answer> {
        let ours = &self.credentials.claim.job;
        if ours.difference(&claim.job).is_some()
            || claim.ticket.is_some_and(|ticket| ticket != self.credentials.ticket())
        {
            self.log.info(format_args!("turned away a rank of another job, from {from}"));
            if let Some([ours, theirs]) = ours.difference(&claim.job) {
                let rank = claim.rank;
                *self.turned_away.lock() = Some(format!(
                    "rank {rank} came from {}, but as part of {theirs}, and this is {ours}",
                    from.ip()
                ));
            }
            return Some(Answer::OtherJob(Some(ours.clone())));
        }
        (connections >= self.max_connections).then_some(Answer::Full)
    }

    async fn serve_client(self: Arc<Self>, accepted: Accepted<Claim>) {
        let Accepted { mut connection, hello, session } = accepted;
        // A rank that dials several addresses closes the spare connections unused, which is not a departure.
        let mut wrote = false;
        if session.answer(&mut connection, &Answer::Welcome).await.is_ok()
            && let Err(error) = self.serve_requests(&mut connection, &mut wrote).await
            && error.kind() != io::ErrorKind::UnexpectedEof
        {
            let from = connection.remote;
            self.log.debug(format_args!("the rendezvous dropped {from}: {error}"));
        }
        let mut departed = self.departed.lock();
        if wrote && departed.len() < 2 * self.max_ranks {
            departed.push(hello.nonce);
        }
    }

    async fn serve_requests(
        &self,
        connection: &mut impl Stream,
        wrote: &mut bool,
    ) -> io::Result<()> {
        loop {
            let Request { key, action } = codec::read(connection, MAX_REQUEST_BYTES).await?;
            *wrote |= matches!(action, Action::Set(_) | Action::Append { .. });
            let mut value = None;
            let outcome = match action {
                _ if *self.closing.borrow() => Ok(Response::Closing),
                _ if key.len() > MAX_KEY_BYTES => Err(io::Error::other("the key is too long")),
                Action::Get { .. } if key.split('/').any(|part| part == INBOX) => {
                    Err(io::Error::other("only rank 0 may read that key"))
                }
                Action::Append { counter, .. } if counter.len() > MAX_KEY_BYTES => {
                    Err(io::Error::other("the key is too long"))
                }
                Action::Set(_) | Action::Add(_) | Action::Append { .. } if self.is_full() => {
                    Err(io::Error::other("the store is full"))
                }
                Action::Set(bytes) => self.store.set(&key, &bytes).map(|()| Response::Nothing),
                Action::Add(amount) => self.store.add(&key, amount).map(Response::Sum),
                Action::Append { counter, value } => self.store.add(&counter, 1).and_then(|sum| {
                    self.store.set(&format!("{key}/{sum}"), &value).map(|()| Response::Sum(sum))
                }),
                Action::Remove => self.store.remove(&key).map(|()| Response::Nothing),
                Action::Get { wait_millis, remove } => Ok(tokio::select! {
                    biased;
                    found = self.store.watch(&key) => {
                        remove.then(|| self.store.remove(&key)).transpose()?;
                        Response::Value(value.insert(found).len() as u32)
                    }
                    () = self.until_closing() => Response::Closing,
                    () = tokio::time::sleep(Duration::from_millis(wait_millis.into())) => {
                        Response::Nothing
                    }
                    // A client sends nothing while it waits, so this read ends only if the client dies or breaks
                    // the protocol.
                    byte = connection.read_u8() => {
                        return byte.and(Err(io::Error::other("it sent a request before its last was answered")));
                    }
                }),
            };
            let response = outcome.unwrap_or_else(|error| Response::Refused(error.to_string()));
            codec::write(connection, &response).await?;
            if let Some(value) = value {
                connection.write_all(&value).await?;
            }
        }
    }

    fn is_full(&self) -> bool {
        let (keys, bytes) = self.store.usage();
        keys >= self.max_ranks * KEYS_PER_CONNECTION
            || bytes >= self.max_ranks * MAX_REQUEST_BYTES + MAX_RESULT_BYTES
    }
}

/// The next proven connection at any of `acceptors`, of which there is at least one. It is cancel-safe.
async fn next_connection(acceptors: &mut [Acceptor]) -> Accepted {
    select_all(acceptors.iter_mut().map(|acceptor| Box::pin(acceptor.next()))).await.0
}

/// Serves the requests of `stream` from a store that is nearly full, until one fails.
#[cfg(fuzzing)]
pub async fn fuzz_requests(mut stream: impl Stream) -> Vec<io::Error> {
    static LOG: std::sync::LazyLock<Log> =
        std::sync::LazyLock::new(|| Log::new(&Default::default(), 0));
    let claim = Claim {
        job: Default::default(),
        rank: 0,
        size: 1,
        process: Default::default(),
        nonce: [0; 16],
        ticket: None,
    };
    let shared =
        Shared::new(Credentials { key: Key::new(None), claim }, Vec::new(), 1, LOG.clone());
    (2..KEYS_PER_CONNECTION).for_each(|key| drop(shared.store.set(&key.to_string(), &[0; 8])));
    let outcome = shared.serve_requests(&mut stream, &mut false).await;
    assert!(shared.store.usage().0 <= KEYS_PER_CONNECTION + 1);
    outcome.err().into_iter().collect()
}
