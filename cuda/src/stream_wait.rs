//! Waiting for the work that a caller has queued on its stream.
//!
//! A copy that waited for that work on the GPU would delay every other call's copies behind it, and could not be
//! cancelled. So a host thread waits instead, one for each stream that is busy.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUresult, CUstream, CUstreamCaptureStatus};
use ringway_base::Fault;

use crate::api;
use crate::driver::{Context, Event, check};
use crate::shared::Shared;
use crate::span::{PER_THREAD_STREAM, Span, refusal};
use crate::worker::Workers;

static WAITERS: Workers<(Context, usize, Option<ThreadId>), StreamWait> =
    Workers::new("ringway-wait");

struct StreamWait {
    event: Event,
    context: Context,
    shared: Arc<Shared>,
    _owner: Option<Arc<CudaStream>>,
}

/// Holds back the buffer's copies until all the work that is now on the span's stream has run.
///
/// # Safety
///
/// The stream is alive, and belongs to `context`.
pub(crate) unsafe fn start(
    span: &Span,
    context: Context,
    shared: &Arc<Shared>,
) -> Result<(), Fault> {
    let (current, stream) = (context.enter()?, span.stream as CUstream);
    let mut capture = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the stream is alive, and it writes one value.
    let asked = unsafe { api::cuStreamIsCapturing(stream, &mut capture) };
    if capture != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
        || asked == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
    {
        let text = "the buffer's stream is capturing a CUDA graph, which cannot hold a call";
        return Err(refusal(text));
    }
    let event = Event::new(&current)?;
    // SAFETY: the stream is alive.
    check("mark the buffer's stream", unsafe { event.record(stream) })?;
    if event.is_complete() {
        return Ok(());
    }
    shared.lock().busy_streams += 1;
    let thread = (span.stream == PER_THREAD_STREAM).then(|| thread::current().id());
    let wait =
        StreamWait { event, context, shared: Arc::clone(shared), _owner: span.owner.clone() };
    WAITERS
        .push((context, span.stream, thread), wait, |(), waits| waits.into_iter().for_each(finish))
}

fn finish(wait: StreamWait) {
    let result = wait.context.enter().and_then(|_current| {
        let event = wait.event;
        check("finish the work that came before on the buffer's stream", event.wait())
    });
    wait.shared.report(result, |state| state.busy_streams -= 1);
}
