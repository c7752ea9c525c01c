//! A file in a shared folder that lasts until its owner is dropped, or the process exits.
//!
//! The folder may hang, so only a thread that nobody joins touches it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{Condvar, Mutex};
use ringway_base::os::{self, fork::PerProcess};

/// How long a process waits for the removal, if the folder has answered before.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(1);

static ALL: PerProcess<Mutex<Vec<Weak<Shared>>>> = PerProcess::new();
static REMOVES_AT_EXIT: AtomicBool = AtomicBool::new(false);

/// What the thread does with the file. Each method may block for ever.
pub trait Upkeep: Send + 'static {
    /// The time before the first update, and between the others.
    const PAUSES: (Duration, Duration);

    /// Puts the file right. It must call `answered` once it has read the folder, and before it writes. That
    /// fails if the file is no longer wanted.
    fn update(&self, answered: &dyn Fn() -> io::Result<()>) -> io::Result<()>;

    /// Removes the file. It is called only if the folder has answered.
    fn remove(&self);
}

/// The hold on a file. Dropping it removes the file.
#[derive(Debug)]
pub struct KeptFile(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    is_stopped: bool,
    /// Whether the file may exist.
    must_remove: bool,
    /// The outcome of the last update.
    outcome: Option<Result<(), String>>,
}

impl KeptFile {
    /// Starts the thread. `exists` says that the file has been written already.
    pub fn start(upkeep: impl Upkeep, exists: bool) -> Self {
        let shared = Arc::<Shared>::default();
        shared.state.lock().must_remove = exists;
        let own = Arc::clone(&shared);
        if let Err(error) =
            thread::Builder::new().name("ringway-file".into()).spawn(move || own.run(upkeep))
        {
            *shared.state.lock() =
                State { outcome: Some(Err(error.to_string())), ..State::default() };
        }
        if !REMOVES_AT_EXIT.swap(true, SeqCst) {
            os::at_exit(remove_all);
        }
        let mut all = ALL.get().lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&shared));
        Self(shared)
    }

    /// Why the file is not as it should be, if it is not.
    pub fn failure(&self) -> Option<String> {
        self.0.state.lock().outcome.clone().unwrap_or(Err("it has not answered".into())).err()
    }
}

impl Drop for KeptFile {
    fn drop(&mut self) {
        stop(&[Arc::clone(&self.0)]);
    }
}

impl Shared {
    fn run<U: Upkeep>(&self, upkeep: U) {
        let mut pause = U::PAUSES.0;
        while self
            .changed
            .wait_while_for(&mut self.state.lock(), |state| !state.is_stopped, pause)
            .timed_out()
        {
            pause = U::PAUSES.1;
            let outcome = upkeep.update(&|| {
                let mut state = self.state.lock();
                state.must_remove |= !state.is_stopped;
                if state.is_stopped { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
            });
            self.state.lock().outcome = Some(outcome.map_err(|error| error.to_string()));
        }
        if self.state.lock().must_remove {
            upkeep.remove();
        }
        self.state.lock().must_remove = false;
        self.changed.notify_all();
    }
}

fn stop(files: &[Arc<Shared>]) {
    let deadline = Instant::now() + REMOVAL_TIMEOUT;
    for file in files {
        file.state.lock().is_stopped = true;
        file.changed.notify_all();
    }
    for file in files {
        file.changed.wait_while_until(&mut file.state.lock(), |state| state.must_remove, deadline);
    }
}

extern "C" fn remove_all() {
    let files = Vec::from_iter(ALL.get().lock().iter().filter_map(Weak::upgrade));
    stop(&files);
}
