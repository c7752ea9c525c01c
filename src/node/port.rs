//! The port and the control thread that all the jobs of an endpoint share.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringway_base::os::fork::Epoch;
use ringway_base::{Fault, FaultKind, Log, os};
use ringway_bootstrap::newcomers::Newcomers;
use ringway_bootstrap::{Handle, Location};
use ringway_control::handshake::Key;
use ringway_control::reactor::{Reactor, Task};
use ringway_control::roster::Profile;
use ringway_control::router::Router;
use ringway_transport::verbs::Adapters;

use super::listen::{Listening, listen};
use crate::settings::Settings;

/// A share in a port. The port closes, and its thread ends, when the last share is dropped.
#[derive(Clone)]
pub(crate) struct SharedPort(Arc<Shared>);

struct Shared {
    router: Router,
    secret: [u8; 16],
    /// How many endpoints have been given a handle.
    serials: AtomicU32,
    open: Mutex<Option<(Opened, Task)>>,
    newcomers: Mutex<Weak<Newcomers>>,
    /// On a job's rank 0, what answers at the rendezvous address.
    kept_ports: Mutex<Vec<Task>>,
    process: Epoch,
    reactor: Reactor,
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
        let secret = os::random().map_err(|error| os::refused("draw a random number", &error))?;
        let (router, serials, open, newcomers, kept_ports): (Router, _, _, _, _) =
            Default::default();
        router.accept_key(&Key::of_secret(&secret));
        let (process, reactor) = (Epoch::now(), Reactor::start()?);
        Ok(Self(Arc::new(Shared {
            router,
            secret,
            serials,
            open,
            newcomers,
            kept_ports,
            process,
            reactor,
        })))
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
        let mut open = self.0.open.lock();
        match &*open {
            Some((opened, _)) if how.loopback_only || !opened.how.loopback_only => {
                Ok(opened.clone())
            }
            _ => self.listen(&mut open, settings, how, log),
        }
    }

    /// Listens afresh, on the addresses that the host has now. The connections that the port has taken go on.
    pub(crate) fn reopen(
        &self,
        settings: &Settings,
        how: Listening,
        log: &Log,
    ) -> Result<Opened, Fault> {
        self.listen(&mut self.0.open.lock(), settings, how, log)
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

    pub(crate) fn keep(&self, port: Option<Task>) {
        self.0.kept_ports.lock().extend(port);
    }

    fn listen(
        &self,
        open: &mut Option<(Opened, Task)>,
        settings: &Settings,
        mut how: Listening,
        log: &Log,
    ) -> Result<Opened, Fault> {
        if let Some((last, task)) = open.take() {
            how.preferred = last.how.preferred;
            drop(task);
            // The reactor has closed the port by the time that it gets to this.
            self.reactor().run(async {});
        }
        let (port, profile, adapters) = listen(settings, how, log)?;
        let location = Location::here(port.number, &port.endpoints, profile.advertised());
        let how = Listening { preferred: Some(port.number), ..how };
        let serving = self.router().serve(self.reactor(), port, log)?;
        Ok(open.insert((Opened { how, location, profile, adapters }, serving)).0.clone())
    }
}

impl Drop for SharedPort {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            std::mem::forget(Arc::clone(&self.0));
        }
    }
}
