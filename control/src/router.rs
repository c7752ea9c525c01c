//! One port for all that a process does: it hands each proven connection to the job or start-up that it is for.
//!
//! Each route is opened by the keys that its subscriber names, and by no other. A job's key is random and is never used
//! again, so a connection of one job cannot reach another. The port's own secret, which its handles hold, opens the
//! routes of start-ups, newcomers and status.
//!
//! A peer may be a moment ahead of this process. So a connection that nothing has subscribed to yet is parked, with
//! its handshake unanswered, if a subscriber may still come. Any other is refused.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringway_base::timer::{sleep_until, timeout};
use ringway_base::{Fault, Log, clock, os};
use tokio::sync::{mpsc, watch};

use crate::acceptor::{Accepted, Acceptor, Keyring};
use crate::hello::{ClientHello, Membership};
use crate::key::Key;
use crate::port::Port;
use crate::reactor::{Reactor, Task};
use crate::status::StatusServer;
use crate::{claim, handshake};

/// How many connections may be parked, and for how long. The others are closed, and their ranks dial again.
const MAX_PARKED: usize = 256;
const PARKING_TIME: Duration = Duration::from_secs(30);
/// How many connections may wait for one subscriber.
const MAX_QUEUED: usize = 1024;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// This rank of the job with this id.
    Job([u8; 16], u32),
    /// The clients of `ringway status`.
    Status,
    /// Further claims to the ranks of a job that has started: at the rendezvous port of the job with this id, or else at
    /// the rank's own port, where the key says which job is meant.
    Claims(Option<[u8; 16]>),
    /// A parent in a start-up tree.
    Parent([u8; 16]),
    /// The processes that ask to join, with the port's secret or any token. The subscriber tells them apart by their keys.
    Newcomers,
}

/// The routes of one port. Its clones share them, and they outlast a reopening of the port.
#[derive(Clone, Debug)]
pub struct Router(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    secret: Key,
    state: Mutex<State>,
    /// Signalled when the connections that wait should be looked at again.
    changed: watch::Sender<()>,
}

#[derive(Debug, Default)]
struct State {
    /// Oldest first.
    subscribers: Vec<Subscriber>,
    tokens: Vec<Weak<Key>>,
    parked: VecDeque<(Instant, Accepted)>,
    /// The start-ups that are under way.
    starting: Vec<Weak<StartUpState>>,
}

#[derive(Debug)]
struct Subscriber {
    route: Route,
    keys: Vec<Key>,
    sender: mpsc::Sender<Accepted>,
}

/// While this is held, connections for unknown jobs wait.
#[derive(Debug)]
pub struct StartUp(Option<Arc<StartUpState>>, Router);

#[derive(Debug)]
struct StartUpState {
    token: Key,
    is_at_rendezvous: AtomicBool,
}

impl StartUp {
    /// Notes that all ranks have come to the rendezvous.
    pub fn have_all_come(&self) {
        self.0.iter().for_each(|state| state.is_at_rendezvous.store(false, Relaxed));
    }
}

impl Router {
    /// The router of a port that has this secret.
    pub fn new(secret: Key) -> Self {
        Self(Arc::new(Shared { secret, state: Mutex::default(), changed: watch::Sender::new(()) }))
    }

    /// Lets the holders of `token` ask to join, for as long as the result is held.
    pub fn accept_token(&self, token: Key) -> Arc<Key> {
        let (mut state, token) = (self.0.state.lock(), Arc::new(token));
        state.tokens.retain(|known| known.strong_count() > 0);
        state.tokens.push(Arc::downgrade(&token));
        token
    }

    /// Takes over the listeners of `port`, until the task is dropped.
    pub fn serve(&self, reactor: &Reactor, port: Port, log: &Log) -> Result<Task, Fault> {
        let (router, log) = (self.clone(), log.clone());
        let serving = reactor.run(async move {
            let acceptor = Acceptor::new(port.listeners, router.clone(), log);
            acceptor.map(|acceptor| Task::spawn(router.run(acceptor)))
        });
        serving.map_err(|error| os::refused("listen", &error))
    }

    /// The connections for these routes that prove one of a route's keys, until the receiver is dropped. A later
    /// subscriber comes before an earlier one.
    pub fn subscribe(
        &self,
        routes: impl IntoIterator<Item = (Route, Vec<Key>)>,
    ) -> mpsc::Receiver<Accepted> {
        let (sender, arrivals) = mpsc::channel(MAX_QUEUED);
        let mut state = self.0.state.lock();
        state.subscribers.retain(|subscriber| !subscriber.sender.is_closed());
        let subscriber = |(route, keys)| Subscriber { route, keys, sender: sender.clone() };
        state.subscribers.extend(routes.into_iter().map(subscriber));
        self.0.changed.send_replace(());
        arrivals
    }

    /// Notes that a job with `token` is starting, whose key this rank may learn after its peers do. If it `is_launched`,
    /// its ranks are still to meet at their rendezvous.
    pub fn begin_start_up(&self, token: Key, is_launched: bool) -> StartUp {
        let start_up =
            Arc::new(StartUpState { token, is_at_rendezvous: AtomicBool::new(is_launched) });
        let mut state = self.0.state.lock();
        state.starting.retain(|other| other.strong_count() > 0);
        state.starting.push(Arc::downgrade(&start_up));
        StartUp(Some(start_up), self.clone())
    }

    /// Takes a connection that has come to the rendezvous port of `job`. It must be called on the reactor.
    pub fn route(&self, job: [u8; 16], arrival: Accepted) {
        if self.route_until(clock::now() + PARKING_TIME, Some(job), arrival) {
            self.0.changed.send_replace(());
        }
    }

    async fn run(self, mut acceptor: Acceptor) {
        let mut changes = self.0.changed.subscribe();
        loop {
            let expiry = self.0.state.lock().parked.front().map(|(until, _)| *until);
            tokio::select! {
                arrival = acceptor.next() => {
                    self.route_until(clock::now() + PARKING_TIME, None, arrival);
                    continue;
                }
                _ = changes.changed() => {}
                () = sleep_until(expiry.unwrap_or_else(clock::now)), if expiry.is_some() => {}
            }
            let parked = std::mem::take(&mut self.0.state.lock().parked);
            for (until, arrival) in parked.into_iter().filter(|(until, _)| clock::now() < *until) {
                self.route_until(until, None, arrival);
            }
        }
    }

    /// Returns whether the connection has been parked.
    fn route_until(&self, until: Instant, port_of: Option<[u8; 16]>, arrival: Accepted) -> bool {
        let mut state = self.0.state.lock();
        let key = arrival.session.key();
        let has_secret = *key == self.0.secret;
        let is_trusted = has_secret || state.tokens().any(|token| token == *key);
        let starting = state.starting.iter().filter_map(Weak::upgrade);
        let starting =
            Vec::from_iter(starting.filter(|start_up| has_secret || start_up.token == *key));
        let is_at_rendezvous =
            starting.iter().any(|start_up| start_up.is_at_rendezvous.load(Relaxed));
        let (route, is_open, may_wait) = match &arrival.hello {
            ClientHello::Rank(hello) => {
                (Route::Job(hello.job, hello.to), false, state.is_starting())
            }
            ClientHello::Status => (Route::Status, has_secret, false),
            ClientHello::Claim(_) => (Route::Claims(port_of), false, false),
            &ClientHello::Child { parent, may_be_early } => {
                (Route::Parent(parent), has_secret, may_be_early && has_secret)
            }
            ClientHello::Newcomer => (
                Route::Newcomers,
                is_trusted,
                is_trusted && !starting.is_empty() && !is_at_rendezvous,
            ),
        };
        let takes = |one: &&Subscriber| one.route == route && (is_open || one.keys.contains(key));
        if let Some(subscriber) = state.subscribers().find(takes) {
            drop(subscriber.sender.try_send(arrival));
            return false;
        }
        if may_wait && (is_open || state.keys().any(|known| known == *key)) {
            if state.parked.len() == MAX_PARKED {
                state.parked.pop_front();
            }
            state.parked.push_back((until, arrival));
            return true;
        }
        refuse(
            arrival,
            is_trusted,
            if is_at_rendezvous { Membership::AtRendezvous } else { Membership::None },
        );
        false
    }
}

impl Keyring for Router {
    fn keys(&self) -> Vec<Key> {
        let state = self.0.state.lock();
        let mut keys = Vec::new();
        for key in state.keys().chain(state.tokens()).chain([self.0.secret.clone()]) {
            keys.extend((!keys.contains(&key)).then_some(key));
        }
        keys
    }

    fn is_rendezvous(&self) -> bool {
        false
    }

    fn changes(&self) -> Option<watch::Receiver<()>> {
        let changes = self.0.changed.subscribe();
        self.0.state.lock().is_starting().then_some(changes)
    }
}

impl State {
    /// Newest first.
    fn subscribers(&self) -> impl Iterator<Item = &Subscriber> {
        self.subscribers.iter().rev().filter(|subscriber| !subscriber.sender.is_closed())
    }

    /// The subscribers' keys, but for the one that everybody knows.
    fn keys(&self) -> impl Iterator<Item = Key> {
        self.subscribers()
            .flat_map(|subscriber| &subscriber.keys)
            .filter(|key| key.is_secret())
            .cloned()
    }

    fn tokens(&self) -> impl Iterator<Item = Key> {
        self.tokens
            .iter()
            .filter_map(|token| Some(Key::clone(&*token.upgrade()?)))
            .filter(Key::is_secret)
    }

    fn is_starting(&self) -> bool {
        self.starting.iter().any(|start_up| start_up.strong_count() > 0)
    }
}

impl Drop for StartUp {
    fn drop(&mut self) {
        self.0 = None;
        self.1.0.changed.send_replace(());
    }
}

/// Only a dialler that `is_trusted` is told why. An answer fits in a new socket's buffer, so these tasks do not pile up.
fn refuse(arrival: Accepted, is_trusted: bool, membership: Membership) {
    let Accepted { mut connection, hello, session } = arrival;
    tokio::spawn(timeout(REFUSAL_TIMEOUT, async move {
        match hello {
            ClientHello::Claim(_) => session.answer(&mut connection, &claim::Answer::Running).await,
            ClientHello::Status if is_trusted => {
                let mut server = StatusServer::default();
                server.report(Accepted { connection, hello, session }, drop);
                server.close().await;
                Ok(())
            }
            ClientHello::Child { .. } if is_trusted => {
                session.answer(&mut connection, &None::<()>).await
            }
            ClientHello::Newcomer if is_trusted => {
                session.answer(&mut connection, &membership).await
            }
            _ => handshake::refuse(&mut connection).await,
        }
    }));
}

#[test]
fn a_jobs_route_opens_only_to_its_key() {
    use std::net::Ipv4Addr;

    use ringway_transport::socket::TcpSocket;

    use crate::hello::Hello;

    let [secret, token, job, status, other] =
        ["secret", "token", "job", "status", "other"].map(|name| Key::new(Some(name)));
    let (reactor, router, port) = (
        Reactor::start().unwrap(),
        Router::new(secret.clone()),
        Port::open(&[], None, None, None).unwrap(),
    );
    let (address, _token) =
        ((Ipv4Addr::LOCALHOST, port.number).into(), router.accept_token(token.clone()));
    let mut arrivals = router.subscribe([
        (Route::Job([1; 16], 0), vec![job.clone()]),
        (Route::Job([2; 16], 0), vec![other.clone()]),
        (Route::Status, vec![status.clone()]),
    ]);
    let _serving = router.serve(&reactor, port, &Log::new(&Default::default(), 0)).unwrap();
    let _answering = reactor.spawn(async move {
        while let Some(Accepted { mut connection, session, .. }) = arrivals.recv().await {
            session.answer(&mut connection, &()).await.unwrap();
        }
    });
    let opens = |key| {
        reactor.run(async move {
            let (purpose, exposure) = (crate::purpose::Purpose::Probe, Default::default());
            let hello = ClientHello::Rank(Hello {
                job: [1; 16],
                from: 1,
                to: 0,
                purpose,
                proof_bytes: 0,
                exposure,
            });
            let socket = TcpSocket::open(address, None).await.unwrap();
            handshake::dial::<_, ()>(socket, &[key], &hello).await.is_ok()
        })
    };
    assert_eq!(
        [job, secret, token, status, other, Key::new(None)].map(opens),
        [true, false, false, false, false, false]
    );
}
