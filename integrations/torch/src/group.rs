//! A group, as Python sees it.

use pyo3::prelude::*;
use ringway::{LinkCounters, RailCounters, RailState};

use crate::call::{Call, Reduce, Reduction, Request};
use crate::duration;
use crate::element::{Element, with_type};
use crate::joining::Endpoint;
use crate::memory::{Checked, Piece, Unchecked};
use crate::operation::{Operation, exception};
use crate::started::{Output, Started, erase};

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Group {
    pub(crate) group: ringway::Group,
    /// A Python function that makes an exception from an error's kind, rank, text and culprit.
    pub(crate) explain: Py<PyAny>,
}

#[pyclass(module = "ringway._native")]
pub(crate) struct Busy(Option<ringway::Busy>);

/// A link's peer and repairs, and its rails' path, transport, whether they are up, and bytes sent and received.
type Link = (usize, u64, Vec<(String, String, bool, u64, u64)>);

#[pymethods]
impl Group {
    fn subgroup(&self, py: Python<'_>, ranks: Vec<usize>, explain: Py<PyAny>) -> PyResult<Self> {
        let group =
            self.group.subgroup(&ranks).map_err(|error| exception(explain.bind(py), &error))?;
        Ok(Self { group, explain })
    }

    fn with_timeout(&self, py: Python<'_>, seconds: Option<f64>) -> Self {
        let group = self.group.with_timeout(duration(seconds));
        Self { group, explain: self.explain.clone_ref(py) }
    }

    /// # Safety
    ///
    /// As for [`Checked::new`]. The Python side takes its pieces from `storages`, and holds back a collective
    /// whose memory another is using. PyTorch never destroys a stream or a primary context, and its rule for
    /// every back end is that the program leaves the tensors of a call alone until it has ended.
    #[allow(unsafe_code)]
    #[pyo3(signature = (call, element, stream, source, target, storages, attended, reduction=None, peer=0, tag=0, counts=None))]
    #[expect(clippy::too_many_arguments, reason = "Python passes these quickest one by one")]
    unsafe fn start(
        &self,
        py: Python<'_>,
        call: Call,
        element: Element,
        stream: Option<usize>,
        source: Option<Vec<Piece>>,
        target: Vec<Piece>,
        storages: Py<PyAny>,
        attended: bool,
        reduction: Option<Reduction>,
        peer: usize,
        tag: i64,
        counts: Option<(Vec<usize>, Vec<usize>)>,
    ) -> PyResult<Operation> {
        let reduction = reduction.unwrap_or(Reduction::Plain(Reduce::Sum));
        let request = Request { call, reduction, peer, tag: tag.cast_unsigned(), counts };
        let memory = Unchecked { source, target, stream, storages };
        let start = self.starter(attended);
        let start = element.format().map_or(start, |format| start.format(format));
        let started = with_type!(element, T => {
            // SAFETY: the caller has promised the same, and `Request::start` keeps a device's storages.
            unsafe { Checked::<T>::new(memory) }.map(|memory| request.start(start, memory))
        });
        match started {
            Ok(started) => Ok(Operation::new(started, self.explain.clone_ref(py))),
            Err(why) => {
                if !matches!(call, Call::Send | Call::Recv | Call::RecvAny) {
                    self.group.refuse(why);
                }
                Err(PyErr::from_value(self.explain.bind(py).call1(("Argument", py.None(), why))?))
            }
        }
    }

    /// As `start` with an attended call on the host, and then a wait. A signal handler that raises aborts the group,
    /// since the call would otherwise go on writing into tensors that the program reuses.
    ///
    /// # Safety
    ///
    /// As for `start`.
    #[allow(unsafe_code)]
    #[pyo3(signature = (call, element, source, target, storages, reduction=None, peer=0, tag=0))]
    #[expect(clippy::too_many_arguments, reason = "Python passes these quickest one by one")]
    unsafe fn run(
        &self,
        py: Python<'_>,
        call: Call,
        element: Element,
        source: Option<Vec<Piece>>,
        target: Vec<Piece>,
        storages: Py<PyAny>,
        reduction: Option<Reduction>,
        peer: usize,
        tag: i64,
    ) -> PyResult<()> {
        // SAFETY: the caller has promised the same.
        let operation = unsafe {
            self.start(
                py, call, element, None, source, target, storages, true, reduction, peer, tag, None,
            )
        }?;
        match operation.wait(py) {
            Ok(true) => Ok(()),
            Ok(false) => operation.result(py).map(drop),
            Err(interruption) => {
                let reason =
                    format!("its wait was interrupted by {}", interruption.get_type(py).name()?);
                self.group.abort(&reason);
                operation.wait_for(py, f64::INFINITY);
                // The Python side notes a failure as it explains it.
                self.explain.call1(py, ("Aborted", py.None(), reason))?;
                Err(interruption)
            }
        }
    }

    fn barrier(&self, py: Python<'_>, attended: bool) -> Operation {
        Operation::new(erase(self.starter(attended).barrier()), self.explain.clone_ref(py))
    }

    fn all_gather_bytes(&self, py: Python<'_>, data: Vec<u8>, attended: bool) -> Operation {
        let started = Started::new(self.starter(attended).all_gather_bytes(data), Output::Parts);
        Operation::new(started, self.explain.clone_ref(py))
    }

    fn refuse(&self, reason: &str) {
        self.group.refuse(reason);
    }

    fn abort(&self, reason: &str) {
        self.group.abort(reason);
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let closed = py.detach(|| self.group.clone().close());
        closed.map_err(|error| exception(self.explain.bind(py), &error))
    }

    fn in_progress(&self, py: Python<'_>) -> usize {
        py.detach(|| self.group.in_progress())
    }

    fn rank(&self) -> usize {
        self.group.rank()
    }

    fn endpoint(&self, py: Python<'_>) -> PyResult<Endpoint> {
        self.group
            .endpoint()
            .map(Endpoint)
            .map_err(|error| exception(self.explain.bind(py), &error))
    }

    fn layout_fingerprint(&self) -> u64 {
        self.group.layout_fingerprint()
    }

    fn failure(&self) -> Option<(String, Option<usize>)> {
        self.group.check().err().map(|error| (format!("{:?}", error.kind()), error.rank()))
    }

    fn busy(&self, label: &str) -> Busy {
        Busy(Some(self.group.busy(label)))
    }

    fn counters(&self, py: Python<'_>) -> PyResult<(u64, f64, Vec<Link>)> {
        let counters =
            self.group.counters().map_err(|error| exception(self.explain.bind(py), &error))?;
        let rail = |RailCounters { path, transport, state, sent, received, .. }| {
            (path, transport.to_string(), state == RailState::Up, sent, received)
        };
        let link = |LinkCounters { peer, repairs, rails, .. }| {
            (peer, repairs, rails.into_iter().map(rail).collect())
        };
        let links = counters.links.into_iter().map(link).collect();
        Ok((counters.calls, counters.waiting.as_secs_f64(), links))
    }
}

#[pymethods]
impl Busy {
    fn end(&mut self) {
        self.0 = None;
    }
}

impl Group {
    fn starter(&self, attended: bool) -> ringway::Start<'_> {
        let start = self.group.start().lazy_deadline().take_shorter();
        if attended { start.attended() } else { start }
    }
}
