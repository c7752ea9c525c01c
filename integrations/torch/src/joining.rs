//! Joining a job: through a store that is a Python object, or by handles.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::group::Group;
use crate::operation::exception;
use crate::{SIGNAL_INTERVAL, duration};

struct Store {
    object: Py<PyAny>,
    loopback: bool,
    /// Once set, every request fails, which ends the start-up.
    given_up: AtomicBool,
}

/// A port that jobs can share, and a handle for it.
#[pyclass(frozen, weakref, module = "ringway._native")]
pub(crate) struct Endpoint(pub(crate) ringway::Endpoint);

#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they are all that a job is made from")]
pub(crate) fn join(
    py: Python<'_>,
    store: Py<PyAny>,
    loopback: bool,
    rank: usize,
    size: usize,
    seconds: Option<f64>,
    dead_after: Option<f64>,
    port_of: Option<&Endpoint>,
    explain: Py<PyAny>,
) -> PyResult<Group> {
    let store = Arc::new(Store { object: store, loopback, given_up: AtomicBool::new(false) });
    let config = config(dead_after, port_of).rank(rank, size).store(store.clone());
    let config = config.init_timeout(duration(seconds));
    start(py, explain, move || config.build()).inspect_err(|_| store.given_up.store(true, Relaxed))
}

#[pymethods]
impl Endpoint {
    #[new]
    fn new(
        py: Python<'_>,
        dead_after: Option<f64>,
        port_of: Option<&Self>,
        explain: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let config = config(dead_after, port_of);
        py.detach(|| config.open()).map(Self).map_err(|error| exception(explain, &error))
    }

    fn handle(&self) -> String {
        self.0.handle().to_string()
    }

    fn group(
        &self,
        py: Python<'_>,
        epoch: i64,
        handles: Vec<String>,
        seconds: Option<f64>,
        explain: Py<PyAny>,
    ) -> PyResult<Group> {
        let endpoint = self.0.with_init_timeout(duration(seconds));
        start(py, explain, move || {
            let members =
                handles.iter().map(|handle| handle.parse()).collect::<Result<Vec<_>, _>>()?;
            endpoint.group(epoch.cast_unsigned(), &members)
        })
    }
}

fn config(dead_after: Option<f64>, port_of: Option<&Endpoint>) -> ringway::Config {
    let config = ringway::Group::builder();
    let config = port_of.into_iter().fold(config, |config, other| config.share_port(&other.0));
    dead_after
        .into_iter()
        .fold(config, |config, seconds| config.dead_after(duration(Some(seconds))))
}

/// Start-up runs on a thread of its own, so that this one can run signal handlers.
fn start(
    py: Python<'_>,
    explain: Py<PyAny>,
    start_up: impl FnOnce() -> ringway::Result<ringway::Group> + Send + 'static,
) -> PyResult<Group> {
    let (report, outcome) = channel();
    std::thread::Builder::new()
        .name("ringway-join".into())
        .spawn(move || report.send(start_up()))?;
    let outcome = Mutex::new(outcome);
    loop {
        match py.detach(|| outcome.lock().recv_timeout(SIGNAL_INTERVAL)) {
            Ok(Ok(group)) => return Ok(Group { group, explain }),
            Ok(Err(error)) => return Err(exception(explain.bind(py), &error)),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err(
                    "ringway panicked as it started; please report it",
                ));
            }
        }
    }
}

impl Store {
    fn call<T>(&self, method: &str, args: impl for<'py> PyCallArgs<'py>) -> io::Result<T>
    where
        T: for<'py> FromPyObjectOwned<'py>,
    {
        let attempt = |py: Python<'_>| {
            let answer = self.object.bind(py).call_method1(method, args);
            let answer = answer.and_then(|answer| answer.extract().map_err(Into::into));
            answer.map_err(|error| io::Error::other(error.to_string()))
        };
        let answer = if self.given_up.load(Relaxed) { None } else { Python::try_attach(attempt) };
        answer.unwrap_or_else(|| Err(io::Error::other("the program was interrupted")))
    }
}

impl ringway::Store for Store {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.call::<Option<bool>>("set", (key, value)).map(drop)
    }

    fn get(&self, key: &str, _wait: Duration) -> io::Result<Option<Vec<u8>>> {
        self.call("get", (key,))
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        self.call("add", (key, amount))
    }

    fn is_loopback(&self) -> bool {
        self.loopback
    }
}
