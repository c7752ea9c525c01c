//! One port for all that a process does: it hands each proven connection to the job or start-up that it is for.
//!
//! A peer may be a moment ahead of this process. So a connection that nothing has subscribed to yet is parked, with
//! its handshake unanswered, if a subscriber may still come. Any other is refused. A job's id is random and is never
//! used again, so a connection of one job cannot reach another.
//!
//! The port's own secret opens every route. A job's token opens only the routes that were subscribed to with its [`Grant`].

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringway_base::timer::{sleep_until, timeout};
use ringway_base::{Fault, Log, clock, os};
use tokio::sync::{Notify, mpsc};

use crate::acceptor::{Accepted, Acceptor};
use crate::dial::{Hello, Welcome};
use crate::handshake::{Key, Keyring};
use crate::hello::{ClientHello, Membership};
use crate::port::Port;
use crate::reactor::{Reactor, Task};
use crate::status::StatusServer;

/// How many connections may be parked, and for how long. The others are closed, and their ranks dial again.
const MAX_PARKED: usize = 256;
const PARKING_TIME: Duration = Duration::from_secs(30);
/// How many connections may wait for one subscriber.
const MAX_QUEUED: usize = 1024;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);

/// A proven connection at a rank's port.
pub type Arrival = Accepted<ClientHello<Hello>>;

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// This rank of the job with this id. The newest job also gets the clients of `ringway status`.
    Job([u8; 16], u32),
    /// A parent in a start-up tree.
    Parent([u8; 16]),
    /// The processes that ask to join, with any secret key. The subscriber tells them apart by their keys.
    Newcomers,
}

/// The routes of one port. Its clones share them, and they outlast a reopening of the port.
#[derive(Clone, Debug)]
pub struct Router(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    secret: Key,
    keys: Keyring,
    state: Mutex<State>,
    /// Signalled when the parked connections should be looked at again.
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// Oldest first.
    subscribers: Vec<Subscriber>,
    parked: VecDeque<(Instant, Arrival)>,
    /// The start-ups that are under way.
    starting: Vec<Weak<StartUpState>>,
}

#[derive(Debug)]
struct Subscriber {
    route: Route,
    grant: Option<Weak<GrantState>>,
    sender: mpsc::Sender<Arrival>,
}

/// Lets the holders of a job's token connect, for as long as it or a clone is held.
#[derive(Clone, Debug)]
pub struct Grant(Arc<GrantState>);

#[derive(Debug)]
struct GrantState {
    key: Arc<Key>,
    /// Everybody has the key of a job without a token. If that job is on loopback, a port that it shares with
    /// others must not open it to the network.
    is_only_for_loopback: AtomicBool,
}

/// While this is held, connections for unknown jobs are parked.
#[derive(Debug)]
pub struct StartUp(Option<Arc<StartUpState>>, Router);

#[derive(Debug)]
struct StartUpState {
    grant: Option<Grant>,
    is_at_rendezvous: AtomicBool,
}

impl Grant {
    /// Lets connections from other hosts in too.
    pub fn leave_loopback(&self) {
        self.0.is_only_for_loopback.store(false, Relaxed);
    }
}

impl GrantState {
    fn admits(&self, arrival: &Arrival) -> bool {
        let is_in_scope =
            arrival.connection.local.ip().is_loopback() || !self.is_only_for_loopback.load(Relaxed);
        is_in_scope && *self.key == *arrival.session.key()
    }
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
        let (keys, state, changed) = (secret.clone().into(), Mutex::default(), Notify::new());
        Self(Arc::new(Shared { secret, keys, state, changed }))
    }

    /// Accepts the `token` of a job that may be `on_loopback`.
    pub fn grant(&self, token: &Key, on_loopback: bool) -> Grant {
        let is_only_for_loopback = AtomicBool::new(on_loopback && !token.is_secret());
        Grant(Arc::new(GrantState { key: self.0.keys.add(token), is_only_for_loopback }))
    }

    /// Takes over the listeners of `port`, until the task is dropped.
    pub fn serve(&self, reactor: &Reactor, port: Port, log: &Log) -> Result<Task, Fault> {
        let (router, log) = (self.clone(), log.clone());
        let serving = reactor.run(async move {
            let acceptor = Acceptor::new(port.listeners, router.0.keys.clone(), log);
            acceptor.map(|acceptor| Task::spawn(router.run(acceptor)))
        });
        serving.map_err(|error| os::refused("listen", &error))
    }

    /// The connections for `route`, until the receiver is dropped. A later subscriber comes before an earlier one.
    pub fn subscribe(&self, route: Route, grant: Option<&Grant>) -> mpsc::Receiver<Arrival> {
        let (sender, arrivals) = mpsc::channel(MAX_QUEUED);
        let mut state = self.0.state.lock();
        state.subscribers.retain(|subscriber| !subscriber.sender.is_closed());
        state.subscribers.push(Subscriber {
            route,
            grant: grant.map(|grant| Arc::downgrade(&grant.0)),
            sender,
        });
        self.0.changed.notify_one();
        arrivals
    }

    /// Notes that a job is starting, whose id this rank may learn after its peers do. If it `is_launched`, its ranks
    /// are still to meet at their rendezvous.
    pub fn begin_start_up(&self, grant: Option<Grant>, is_launched: bool) -> StartUp {
        let start_up =
            Arc::new(StartUpState { grant, is_at_rendezvous: AtomicBool::new(is_launched) });
        let mut state = self.0.state.lock();
        state.starting.retain(|other| other.strong_count() > 0);
        state.starting.push(Arc::downgrade(&start_up));
        StartUp(Some(start_up), self.clone())
    }

    /// Takes a connection that has come to another port of this process. It must be called on the reactor.
    pub fn route(&self, arrival: Arrival) {
        self.route_until(clock::now() + PARKING_TIME, arrival);
        self.0.changed.notify_one();
    }

    async fn run(self, mut acceptor: Acceptor<ClientHello<Hello>>) {
        loop {
            let expiry = self.0.state.lock().parked.front().map(|(until, _)| *until);
            tokio::select! {
                arrival = acceptor.next() => {
                    self.route_until(clock::now() + PARKING_TIME, arrival);
                    continue;
                }
                () = self.0.changed.notified() => {}
                () = sleep_until(expiry.unwrap_or_else(clock::now)), if expiry.is_some() => {}
            }
            let parked = std::mem::take(&mut self.0.state.lock().parked);
            for (until, arrival) in parked.into_iter().filter(|(until, _)| clock::now() < *until) {
                self.route_until(until, arrival);
            }
        }
    }

    fn route_until(&self, until: Instant, arrival: Arrival) {
        let mut state = self.0.state.lock();
        let key = arrival.session.key();
        let has_secret = *key == self.0.secret;
        let is_open = |start_up: &Arc<StartUpState>| {
            has_secret || start_up.grant.iter().any(|grant| grant.0.admits(&arrival))
        };
        let starting =
            Vec::from_iter(state.starting.iter().filter_map(Weak::upgrade).filter(is_open));
        let is_at_rendezvous =
            starting.iter().any(|start_up| start_up.is_at_rendezvous.load(Relaxed));
        let (route, may_wait) = match &arrival.hello {
            ClientHello::Status => (None, false),
            ClientHello::Rank(hello) => {
                let (job, rank) = hello.addressee();
                (Some(Route::Job(job, rank)), !starting.is_empty())
            }
            &ClientHello::Child { parent, may_be_early } => {
                (Some(Route::Parent(parent)), may_be_early && has_secret)
            }
            // Anybody can prove the key of a job without a token.
            ClientHello::Newcomer if !key.is_secret() => return refuse(arrival, Membership::None),
            ClientHello::Newcomer => {
                (Some(Route::Newcomers), !starting.is_empty() && !is_at_rendezvous)
            }
        };
        let takes = |subscriber: &&Subscriber| {
            let is_granted = || {
                subscriber
                    .grant
                    .iter()
                    .filter_map(Weak::upgrade)
                    .any(|grant| grant.admits(&arrival))
            };
            route.map_or(matches!(subscriber.route, Route::Job(..)), |route| {
                route == subscriber.route
            }) && !subscriber.sender.is_closed()
                && (has_secret || subscriber.route == Route::Newcomers || is_granted())
        };
        match state.subscribers.iter().rev().find(takes) {
            Some(subscriber) => drop(subscriber.sender.try_send(arrival)),
            None if may_wait => {
                if state.parked.len() == MAX_PARKED {
                    state.parked.pop_front();
                }
                state.parked.push_back((until, arrival));
            }
            None => refuse(
                arrival,
                if is_at_rendezvous { Membership::AtRendezvous } else { Membership::None },
            ),
        }
    }
}

impl Drop for StartUp {
    fn drop(&mut self) {
        self.0 = None;
        self.1.0.changed.notify_one();
    }
}

/// An answer fits in a new socket's buffer, so these tasks do not pile up.
fn refuse(arrival: Arrival, membership: Membership) {
    let Accepted { mut connection, hello, session } = arrival;
    tokio::spawn(timeout(REFUSAL_TIMEOUT, async move {
        match hello {
            ClientHello::Status => {
                let mut server = StatusServer::default();
                server.report(Accepted { connection, hello: (), session }, drop);
                server.close().await;
                Ok(())
            }
            ClientHello::Rank(_) => session.answer(&mut connection, &Welcome::Refused).await,
            ClientHello::Child { .. } => session.answer(&mut connection, &None::<()>).await,
            ClientHello::Newcomer => session.answer(&mut connection, &membership).await,
        }
    }));
}
