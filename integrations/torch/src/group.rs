//! A group, as Python sees it.

use pyo3::prelude::*;

use crate::call::{Call, Element, Reduce, Reduction, Request};
use crate::duration;
use crate::memory::{Checked, Piece};
use crate::operation::{self, Operation, exception};

#[pyclass(frozen, module = "ringway._native")]
pub(crate) struct Group {
    pub(crate) group: ringway::Group,
    /// Makes an exception of a kind, a rank and a text.
    pub(crate) explain: Py<PyAny>,
}

#[pymethods]
impl Group {
    fn subgroup(&self, py: Python<'_>, ranks: Vec<usize>, explain: Py<PyAny>) -> PyResult<Self> {
        let group =
            self.group.subgroup(&ranks).map_err(|error| exception(explain.bind(py), &error))?;
        Ok(Self { group, explain })
    }

    fn with_timeout(&self, py: Python<'_>, seconds: Option<f64>) -> Self {
        Self {
            group: self.group.with_timeout(duration(seconds)),
            explain: self.explain.clone_ref(py),
        }
    }

    #[pyo3(signature = (call, element, stream, source, target, keep, attended, reduction=None, peer=0, tag=0, counts=None))]
    #[expect(clippy::too_many_arguments, reason = "Python passes these quickest one by one")]
    fn start(
        &self,
        py: Python<'_>,
        call: Call,
        element: Element,
        stream: Option<usize>,
        source: Option<Vec<Piece>>,
        target: Vec<Piece>,
        keep: Py<PyAny>,
        attended: bool,
        reduction: Option<Reduction>,
        peer: usize,
        tag: i64,
        counts: Option<(Vec<usize>, Vec<usize>)>,
    ) -> PyResult<Operation> {
        operation::sweep(py);
        let memory = match Checked::new(source, target, element.size()) {
            Ok(memory) => memory,
            Err(why) => {
                if !matches!(call, Call::Send | Call::Recv | Call::RecvAny) {
                    self.group.refuse(why);
                }
                return Err(PyErr::from_value(self.explain.bind(py).call1((
                    "Argument",
                    py.None(),
                    why,
                ))?));
            }
        };
        let reduction = reduction.unwrap_or(Reduction::Plain(Reduce::Sum));
        let request = Request { call, reduction, peer, tag: tag.cast_unsigned(), counts, stream };
        let flight = request.start(self.starter(attended), element, memory);
        Ok(Operation::new(flight, Some(keep), self.explain.clone_ref(py)))
    }

    fn barrier(&self, py: Python<'_>, attended: bool) -> Operation {
        operation::sweep(py);
        let flight = operation::flight(self.starter(attended).barrier());
        Operation::new(flight, None, self.explain.clone_ref(py))
    }

    fn all_gather_bytes(&self, py: Python<'_>, data: Vec<u8>, attended: bool) -> Operation {
        let flight = operation::gathered(self.starter(attended).all_gather_bytes(data));
        Operation::new(flight, None, self.explain.clone_ref(py))
    }

    fn refuse(&self, reason: &str) {
        self.group.refuse(reason);
    }

    fn abort(&self, reason: &str) {
        self.group.abort(reason);
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let closed = py.detach(|| self.group.clone().close());
        operation::sweep(py);
        closed.map_err(|error| exception(self.explain.bind(py), &error))
    }

    fn links(&self, py: Python<'_>) -> PyResult<Vec<(usize, String, u64)>> {
        let counters =
            self.group.counters().map_err(|error| exception(self.explain.bind(py), &error))?;
        let rails = counters.links.into_iter().flat_map(|link| {
            link.rails
                .into_iter()
                .map(move |rail| (link.peer, rail.transport.to_string(), rail.sent))
        });
        Ok(rails.collect())
    }
}

impl Group {
    fn starter(&self, attended: bool) -> ringway::Start<'_> {
        if attended { self.group.start().attended() } else { self.group.start() }
    }
}
