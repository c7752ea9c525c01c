//! The handles through which other threads use a running control plane.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};

use super::service::{Command, Linger, Service};
use crate::event::{Event, Request};

use ringway_base::Fault;

use crate::claim::Rules;
use crate::dial::Dialler;
use crate::key::Key;
use crate::reactor::{Reactor, Task};
use crate::router::{Route, Router};

/// How often a rank that is connecting to its neighbours looks whether it should give up.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// A running control plane. Dropping it closes its connections with no goodbye.
#[derive(Debug)]
pub struct Control {
    requests: Requests,
    _service: Task,
}

/// Who may ask what of a rank, apart from the other ranks of its job.
#[derive(Clone, Debug, Default)]
pub struct Admission {
    /// The keys with which `ringway status` is answered.
    pub status_keys: Vec<Key>,
    /// On the rank that answers further claims, their keys and how it does.
    pub claims: Option<(Vec<Key>, Rules)>,
}

/// Sends requests to a control plane, from any thread and without blocking.
#[derive(Clone, Debug)]
pub struct Requests {
    commands: mpsc::UnboundedSender<Command>,
    /// Whether a cause has been queued since the last flush.
    unflushed: Arc<AtomicBool>,
}

impl Requests {
    /// Queues `request`. After the control plane has stopped, it is dropped.
    pub fn send(&self, request: Request) {
        let is_cause = matches!(request, Request::Cause(Some(_)));
        let _ = self.commands.send(Command::Request(request));
        if is_cause {
            self.unflushed.store(true, SeqCst);
        }
    }

    /// Waits up to `limit` until a new [cause](Request::Cause), and all requests before it, have been written. The
    /// kernel then delivers them even if the process exits.
    pub fn flush(&self, limit: Duration) {
        if self.unflushed.load(SeqCst) {
            let (done, flushed) = std::sync::mpsc::channel();
            let _ = self.commands.send(Command::Flush(done));
            let _ = flushed.recv_timeout(limit);
            self.unflushed.store(false, SeqCst);
        }
    }
}

impl Control {
    /// Starts answering the job's connections at `router`. Events go to `report`, which must not block.
    pub fn start(
        reactor: &Reactor,
        dialler: Arc<Dialler>,
        (router, admission): (&Router, Admission),
        dead_after: Option<Duration>,
        report: impl Fn(Event) + Send + 'static,
    ) -> Self {
        let (commands, inbox) = mpsc::unbounded_channel();
        let (claim_keys, rules) = admission.claims.unzip();
        let claims =
            Route::Claims(rules.as_ref().filter(|rules| rules.holds_address).map(|_| dialler.job));
        let routes = [
            (Route::Job(dialler.job, dialler.me), vec![dialler.key.clone()]),
            (Route::Status, admission.status_keys),
        ];
        let arrivals =
            router.subscribe(routes.into_iter().chain(claim_keys.map(|keys| (claims, keys))));
        let service = reactor.spawn(async move {
            Service::new(dialler, arrivals, rules, dead_after, Box::new(report)).run(inbox).await;
        });
        Self { requests: Requests { commands, unflushed: Arc::default() }, _service: service }
    }

    /// A handle for sending it requests.
    pub fn requests(&self) -> Requests {
        self.requests.clone()
    }

    /// Connects to this rank's neighbours, and waits until that has succeeded or failed, or until `check` fails.
    pub fn connect(&self, check: impl Fn() -> Result<(), Fault>) -> Result<(), Fault> {
        let (done, outcome) = std::sync::mpsc::channel();
        let _ = self.requests.commands.send(Command::Connect(done));
        loop {
            match outcome.recv_timeout(CHECK_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => check()?,
                outcome => return outcome.expect("the service runs until its handle is dropped"),
            }
        }
    }

    /// Keeps relaying until no connection runs through this rank, or until `deadline`. With `for_neighbours`, also
    /// waits for the neighbours to finish. Returns how many relayed connections are left.
    pub fn linger(&self, reactor: &Reactor, deadline: Instant, for_neighbours: bool) -> usize {
        self.ask(reactor, |done| Command::Linger(Linger { deadline, for_neighbours, done }))
    }

    /// Says goodbye, and waits at most `limit` for the neighbours to have heard it.
    pub fn leave(&self, reactor: &Reactor, limit: Duration) {
        self.ask(reactor, |done| Command::Leave(limit, done));
    }

    fn ask<T: Send + 'static>(
        &self,
        reactor: &Reactor,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> T {
        let (done, answer) = oneshot::channel();
        let _ = self.requests.commands.send(command(done));
        reactor.run(answer).expect("the service runs until its handle is dropped")
    }
}
