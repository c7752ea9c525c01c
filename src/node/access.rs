//! How other processes get to a rank once its job runs: its port, and the newcomers that wait there.

use std::sync::Arc;

use parking_lot::Mutex;
use ringway_base::{Fault, FaultKind, Log};
use ringway_bootstrap::Handle;
use ringway_bootstrap::newcomers::Newcomers;
use ringway_control::handshake::Key;

use super::{Listening, SharedPort};
use crate::settings::Settings;

/// A rank's access to its port. A job of one opens a port only when it is asked for it.
pub(crate) struct Access {
    pub(crate) settings: Arc<Settings>,
    pub(crate) token: Key,
    listening: Listening,
    state: Mutex<State>,
}

enum State {
    Unopened,
    /// The handle is made when it is first asked for.
    Open(Arc<Newcomers>, SharedPort, Option<Handle>),
    Released,
}

impl Access {
    pub(super) fn new(
        settings: Arc<Settings>,
        token: Key,
        listening: Listening,
        port: Option<SharedPort>,
    ) -> Self {
        let state = port.map_or(State::Unopened, |port| State::Open(port.newcomers(), port, None));
        Self { settings, token, listening, state: Mutex::new(state) }
    }

    /// Takes the handle and the settings of the endpoint from which the rank has joined its job.
    pub(crate) fn adopt(&mut self, handle: &Handle, settings: &Arc<Settings>) {
        self.settings = Arc::clone(settings);
        if let State::Open(.., known) = self.state.get_mut() {
            *known = Some(handle.clone());
        }
    }

    pub(crate) fn open(&self, log: &Log) -> Result<(SharedPort, Handle, Arc<Newcomers>), Fault> {
        let mut state = self.state.lock();
        if let State::Unopened = *state {
            let port = SharedPort::new()?;
            *state = State::Open(port.newcomers(), port, None);
        }
        let State::Open(newcomers, port, handle) = &mut *state else {
            return Err(Fault::new(FaultKind::Closed, "the group has been closed"));
        };
        let handle = match handle {
            Some(handle) => handle,
            None => {
                if self.token.is_secret() {
                    port.router().accept_key(&self.token);
                }
                handle.insert(port.new_handle(&port.open(&self.settings, self.listening, log)?))
            }
        };
        Ok((port.clone(), handle.clone(), Arc::clone(newcomers)))
    }

    pub(super) fn release(&self) {
        *self.state.lock() = State::Released;
    }
}
