//! The native part of the PyTorch back end. It knows addresses and lengths, and nothing of PyTorch, so one
//! build serves every release of that. `python/ringway/_native.pyi` describes it.

mod accesses;
mod call;
mod completions;
mod element;
mod group;
mod joining;
mod memory;
mod operation;
mod sparse;
mod started;

use std::time::Duration;

use pyo3::prelude::*;

/// How long a wait goes on before Python's signal handlers are run.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

#[pymodule]
#[pyo3(name = "_native")]
mod native {
    use std::ffi::OsString;

    use pyo3::prelude::*;
    use ringway::command::{self, Invocation};

    #[pymodule_export]
    use crate::{
        accesses::Accesses, call::Call, call::Reduce, completions::Completions, element::Element,
        group::Busy, group::Group, joining::Endpoint, joining::join, operation::Operation,
        sparse::sum_rows,
    };

    #[pyfunction]
    fn run_command(py: Python<'_>, interpreter: Vec<OsString>, args: Vec<OsString>) -> u8 {
        py.detach(|| command::main(Invocation { interpreter, args }))
    }
}

/// Python's seconds. No limit, or one too long to count, is `None`.
fn duration(seconds: Option<f64>) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds?.max(0.0)).ok()
}
