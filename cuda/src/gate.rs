//! Waiting for the work that a caller has queued on its stream.
//!
//! A copy that waited on the GPU for that work would hold up the copies of every other call behind it,
//! and could not be called off. So a thread waits instead, one for each stream that is busy.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUresult, CUstream, CUstreamCaptureStatus};
use ringway_base::Fault;

use crate::driver::{Context, Event, check};
use crate::span::{PER_THREAD_STREAM, Span, refusal};
use crate::traffic::Traffic;
use crate::worker::Workers;

static WAITERS: Workers<(Context, usize, Option<ThreadId>), Gate> = Workers::new("ringway-gate");

struct Gate {
    event: Event,
    context: Context,
    traffic: Arc<Traffic>,
    _owner: Option<Arc<CudaStream>>,
}

/// Holds `traffic` back until all that is now on the span's stream has run.
///
/// # Safety
///
/// The stream is alive, and belongs to `context`.
pub(crate) unsafe fn close(
    span: &Span,
    context: Context,
    traffic: &Arc<Traffic>,
) -> Result<(), Fault> {
    let (current, stream) = (context.enter()?, span.stream as CUstream);
    let mut capture = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the stream is alive, and it writes one value.
    let asked = unsafe { sys::cuStreamIsCapturing(stream, &mut capture) };
    if capture != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
        || asked == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
    {
        return Err(refusal(
            "the buffer's stream is capturing a CUDA graph, which cannot hold a call",
        ));
    }
    let event = Event::new(&current)?;
    // SAFETY: the stream is alive.
    check("mark the buffer's stream", unsafe { event.record(stream) })?;
    if event.has_happened() {
        return Ok(());
    }
    traffic.lock().gates += 1;
    let thread = (span.stream == PER_THREAD_STREAM).then(|| thread::current().id());
    let gate = Gate { event, context, traffic: Arc::clone(traffic), _owner: span.owner.clone() };
    WAITERS.push((context, span.stream, thread), gate, |(), gates| gates.into_iter().for_each(open))
}

fn open(gate: Gate) {
    let result = gate.context.enter().and_then(|_current| {
        let event = gate.event;
        check("finish the work that came before on the buffer's stream", event.wait())
    });
    gate.traffic.report(result, |state| state.gates -= 1);
}
