//! One port for all that a process does: it hands each proven connection to the job or start-up that it is for.
//!
//! A peer may be a moment ahead of this process. So a connection that nothing has subscribed to yet is parked, with
//! its handshake unanswered, if a subscriber may still come. Any other is refused. A job's id is random and is never
//! used again, so a connection of one job cannot reach another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringway_base::timer::{sleep_until, timeout};
use ringway_base::{Fault, Log, clock, os};
use tokio::sync::{Notify, mpsc};

use crate::acceptor::{Accepted, Acceptor};
use crate::dial::{Hello, Welcome};
use crate::handshake::{Key, Keyring};
use crate::hello::ClientHello;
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
    /// The processes that ask to join.
    Newcomers,
}

/// The routes of one port. Its clones share them, and they outlast a reopening of the port.
#[derive(Clone, Debug, Default)]
pub struct Router(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    keys: Keyring,
    state: Mutex<State>,
    /// Signalled when the parked connections should be looked at again.
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// Oldest first.
    subscribers: Vec<(Route, mpsc::Sender<Arrival>)>,
    parked: VecDeque<(Instant, Arrival)>,
    /// How many start-ups are under way.
    starting: usize,
}

/// While this is held, connections for unknown jobs are parked.
#[derive(Debug)]
pub struct StartUp(Router);

impl Router {
    /// Accepts diallers that prove `key`, from now on.
    pub fn accept_key(&self, key: &Key) {
        self.0.keys.add(key);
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
    pub fn subscribe(&self, route: Route) -> mpsc::Receiver<Arrival> {
        let (sender, arrivals) = mpsc::channel(MAX_QUEUED);
        let mut state = self.0.state.lock();
        state.subscribers.retain(|(_, subscriber)| !subscriber.is_closed());
        state.subscribers.push((route, sender));
        self.0.changed.notify_one();
        arrivals
    }

    /// Notes that a job is starting, whose id this rank may learn after its peers do.
    pub fn begin_start_up(&self) -> StartUp {
        self.0.state.lock().starting += 1;
        StartUp(self.clone())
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
        let is_starting = state.starting > 0;
        let (route, may_wait) = match &arrival.hello {
            ClientHello::Status => (None, false),
            ClientHello::Rank(hello) => {
                let (job, rank) = hello.addressee();
                (Some(Route::Job(job, rank)), is_starting)
            }
            &ClientHello::Child { parent, may_be_early } => {
                (Some(Route::Parent(parent)), may_be_early)
            }
            // Anybody can prove the key of a job without a token.
            ClientHello::Newcomer if !arrival.session.key().is_secret() => return refuse(arrival),
            ClientHello::Newcomer => (Some(Route::Newcomers), is_starting),
        };
        let takes =
            |other: Route| route.map_or(matches!(other, Route::Job(..)), |one| one == other);
        let mut subscribers = state.subscribers.iter().rev();
        match subscribers.find(|(other, sender)| takes(*other) && !sender.is_closed()) {
            Some((_, subscriber)) => drop(subscriber.try_send(arrival)),
            None if may_wait => {
                if state.parked.len() == MAX_PARKED {
                    state.parked.pop_front();
                }
                state.parked.push_back((until, arrival));
            }
            None => refuse(arrival),
        }
    }
}

impl Drop for StartUp {
    fn drop(&mut self) {
        let shared = &self.0.0;
        shared.state.lock().starting -= 1;
        shared.changed.notify_one();
    }
}

/// An answer fits in a new socket's buffer, so these tasks do not pile up.
fn refuse(arrival: Arrival) {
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
            ClientHello::Newcomer => session.answer(&mut connection, &false).await,
        }
    }));
}
