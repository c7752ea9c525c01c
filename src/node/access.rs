//! How other processes get to a rank once its job runs: its port, and the newcomers that wait there.

use std::sync::Arc;

use parking_lot::Mutex;
use ringway_base::{Fault, FaultKind, Log};
use ringway_bootstrap::Handle;
use ringway_bootstrap::newcomers::Newcomers;

use super::{Listening, Origin, SharedPort, Token};
use crate::settings::Settings;

/// A rank's port, its handle and its token there, and the newcomers that wait there.
pub(crate) type OpenPort = (SharedPort, Handle, Arc<Token>, Arc<Newcomers>);

/// A rank's access to its port. A job of one opens a port only when it is asked for it.
pub(crate) struct Access {
    pub(crate) settings: Arc<Settings>,
    listening: Listening,
    /// `None` once the rank has left its job.
    state: Mutex<Option<State>>,
}

struct State {
    newcomers: Option<Arc<Newcomers>>,
    /// It is made when it is first asked for.
    handle: Option<Handle>,
    origin: Origin,
}

impl Access {
    pub(super) fn new(settings: Arc<Settings>, listening: Listening, origin: Origin) -> Self {
        let newcomers = match &origin {
            Origin::Endpoint(port, _) => Some(port.newcomers()),
            Origin::Launch(..) => None,
        };
        Self {
            settings,
            listening,
            state: Mutex::new(Some(State { newcomers, handle: None, origin })),
        }
    }

    /// Takes the handle and the settings of the endpoint from which the rank has joined its job.
    pub(crate) fn adopt(&mut self, handle: &Handle, settings: &Arc<Settings>) {
        self.settings = Arc::clone(settings);
        self.state.get_mut().iter_mut().for_each(|state| state.handle = Some(handle.clone()));
    }

    pub(crate) fn open(&self, log: &Log) -> Result<OpenPort, Fault> {
        let mut state = self.state.lock();
        let closed = || Fault::new(FaultKind::Closed, "the group has been closed");
        let State { newcomers, handle, origin } = state.as_mut().ok_or_else(closed)?;
        let (port, token) = match origin {
            Origin::Endpoint(port, token) => (port.clone(), Arc::clone(token)),
            Origin::Launch(key, port) => {
                let port = port.clone().map_or_else(SharedPort::new, Ok)?;
                let token = port.token(key.clone());
                *origin = Origin::Endpoint(port.clone(), Arc::clone(&token));
                (port, token)
            }
        };
        let newcomers = Arc::clone(newcomers.get_or_insert_with(|| port.newcomers()));
        let handle = match handle {
            Some(handle) => handle.clone(),
            None => handle
                .insert(port.new_handle(&port.open(&self.settings, self.listening, log)?))
                .clone(),
        };
        Ok((port, handle, token, newcomers))
    }

    pub(super) fn release(&self) {
        *self.state.lock() = None;
    }
}
