//! The port and the control thread that all the jobs of an endpoint share.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use ringway_base::os::fork::Epoch;
use ringway_base::{Fault, FaultKind, Log, os};
use ringway_bootstrap::newcomers::Newcomers;
use ringway_bootstrap::{Handle, Location};
use ringway_control::key::Key;
use ringway_control::port::Port;
use ringway_control::reactor::{Reactor, Task};
use ringway_control::roster::Profile;
use ringway_control::router::Router;
use ringway_transport::interface::Endpoint;
use ringway_transport::verbs::Adapters;

use super::listen::{Listening, Local, listen, listen_with};
use crate::settings::Settings;

/// How many of its latest groups a port remembers, to refuse their epochs.
const MAX_FORMED: usize = 256;

/// A share in a port. The port closes, and its thread ends, when the last share is dropped.
#[derive(Clone)]
pub(crate) struct SharedPort(Arc<Shared>);

struct Shared {
    router: Router,
    secret: [u8; 16],
    /// How many endpoints have been given a handle.
    serials: AtomicU32,
    state: Mutex<State>,
    newcomers: Mutex<Weak<Newcomers>>,
    formed: Mutex<VecDeque<u64>>,
    process: Epoch,
    reactor: Reactor,
}

#[derive(Default)]
struct State {
    opened: Option<Opened>,
    number: u16,
    /// Every address that has a listener, and the tasks that accept there.
    endpoints: Vec<Endpoint>,
    serving: Vec<Task>,
}

/// A job's token at a port. The job's successors and its endpoint share it.
pub(crate) struct Token {
    pub(crate) key: Arc<Key>,
    /// On the job's first rank 0, what answers at the rendezvous address.
    pub(super) kept_port: OnceLock<Task>,
}

/// A port as it is open now.
#[derive(Clone)]
pub(crate) struct Opened {
    pub(crate) how: Listening,
    pub(crate) location: Location,
    pub(crate) profile: Profile,
    pub(crate) adapters: Option<Arc<Adapters>>,
}

impl SharedPort {
    /// Starts the thread. Nothing listens yet.
    pub(crate) fn new() -> Result<Self, Fault> {
        let secret = os::random_or_fault()?;
        let (router, (serials, state, newcomers, formed)) =
            (Router::new(Key::of_secret(&secret)), Default::default());
        let (process, reactor) = (Epoch::now(), Reactor::start()?);
        Ok(Self(Arc::new(Shared {
            router,
            secret,
            serials,
            state,
            newcomers,
            formed,
            process,
            reactor,
        })))
    }

    /// Lets the holders of the token `key` ask to join, unless it is the empty one.
    pub(crate) fn token(&self, key: Key) -> Arc<Token> {
        Arc::new(Token { key: self.router().accept_token(key), kept_port: OnceLock::new() })
    }

    /// Whether an endpoint has lately formed the group with this digest.
    pub(crate) fn has_formed(&self, group: u64) -> bool {
        self.0.formed.lock().contains(&group)
    }

    pub(crate) fn note_formed(&self, group: u64) {
        let mut formed = self.0.formed.lock();
        formed.push_front(group);
        formed.truncate(MAX_FORMED);
    }

    pub(crate) fn reactor(&self) -> &Reactor {
        &self.0.reactor
    }

    pub(crate) fn router(&self) -> &Router {
        &self.0.router
    }

    /// Fails in a forked child, where the port and its thread do not exist.
    pub(crate) fn check_process(&self) -> Result<(), Fault> {
        let text = "the endpoint belongs to the process that this one was forked from";
        self.0.process.is_current().then_some(()).ok_or_else(|| Fault::new(FaultKind::Closed, text))
    }

    /// Listens as `how` says, unless the port is open already and reaches at least as far.
    pub(crate) fn open(
        &self,
        settings: &Settings,
        how: Listening,
        log: &Log,
    ) -> Result<Opened, Fault> {
        let mut state = self.0.state.lock();
        match &state.opened {
            Some(opened) if how.loopback_only || !opened.how.loopback_only => Ok(opened.clone()),
            Some(_) => self.add_listeners(&mut state, settings, how, log),
            None => self.serve(&mut state, listen(settings, how, log)?, how, log),
        }
    }

    /// Listens on the addresses that the host has gained too. This disturbs no other user of the port.
    pub(crate) fn extend(
        &self,
        settings: &Settings,
        how: Listening,
        log: &Log,
    ) -> Result<Opened, Fault> {
        self.add_listeners(&mut self.0.state.lock(), settings, how, log)
    }

    /// Closes the listeners, and makes new ones. Only a job that has the port to itself may do that.
    pub(crate) fn reopen(
        &self,
        settings: &Settings,
        how: Listening,
        log: &Log,
    ) -> Result<Opened, Fault> {
        let mut state = self.0.state.lock();
        let how = Listening { preferred: Some(std::mem::take(&mut *state).number), ..how };
        // The reactor has closed the port by the time that it gets to this.
        self.reactor().run(async {});
        self.serve(&mut state, listen(settings, how, log)?, how, log)
    }

    /// The handle of a further endpoint at this port, as it was `opened`.
    pub(crate) fn new_handle(&self, opened: &Opened) -> Handle {
        let serial = self.0.serials.fetch_add(1, Relaxed);
        Handle { location: opened.location.clone(), secret: self.0.secret, serial }
    }

    /// Has the port take newcomers, for as long as the result is held.
    pub(crate) fn newcomers(&self) -> Arc<Newcomers> {
        let mut known = self.0.newcomers.lock();
        known.upgrade().unwrap_or_else(|| {
            let newcomers = Arc::new(Newcomers::accept(self.reactor(), self.router()));
            *known = Arc::downgrade(&newcomers);
            newcomers
        })
    }

    fn add_listeners(
        &self,
        state: &mut State,
        settings: &Settings,
        how: Listening,
        log: &Log,
    ) -> Result<Opened, Fault> {
        let how = Listening {
            is_untied: state.opened.as_ref().is_some_and(|opened| opened.how.is_untied),
            ..how
        };
        let extend =
            |endpoints: &[Endpoint]| Ok(Port::extend(state.number, &state.endpoints, endpoints));
        let local = listen_with(settings, how, log, extend)?;
        self.serve(state, local, how, log)
    }

    fn serve(
        &self,
        state: &mut State,
        (port, profile, adapters): Local,
        how: Listening,
        log: &Log,
    ) -> Result<Opened, Fault> {
        let location = Location::here(port.number, &port.endpoints, profile.advertised());
        let (number, mut endpoints) = (port.number, port.endpoints.clone());
        if port.has_listeners() {
            state.serving.push(self.router().serve(self.reactor(), port, log)?);
        }
        endpoints.retain(|endpoint| !state.endpoints.contains(endpoint));
        state.endpoints.extend(endpoints);
        state.number = number;
        Ok(state.opened.insert(Opened { how, location, profile, adapters }).clone())
    }
}

impl Drop for SharedPort {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            std::mem::forget(Arc::clone(&self.0));
        }
    }
}
