//! The threads that copy windows: one for each context and direction.

use std::sync::Arc;

use cudarc::driver::sys;
use ringway_base::Fault;

use crate::api;
use crate::driver::{Context, Current, Event, Stream, check};
use crate::shared::{Piece, Shared, total_bytes};
use crate::worker::Workers;

static TO_HOST: Workers<Context, CopyRequest> = Workers::new("ringway-fetch");
static TO_DEVICE: Workers<Context, CopyRequest> = Workers::new("ringway-store");

/// One window's copies in one direction.
pub(crate) struct CopyRequest {
    pub(crate) context: Context,
    pub(crate) shared: Arc<Shared>,
    pub(crate) pieces: Vec<Piece>,
    /// The window to fetch, or `None` to store the pieces.
    pub(crate) fetch: Option<u64>,
}

/// The stream and the spare events that a copier thread keeps in its context.
struct Copier {
    stream: Stream,
    events: Vec<Event>,
}

impl CopyRequest {
    pub(crate) fn send(self) -> Result<(), Fault> {
        let workers = if self.fetch.is_some() { &TO_HOST } else { &TO_DEVICE };
        workers.push(self.context, self, run)
    }

    fn check(&self, result: sys::CUresult) -> Result<(), Fault> {
        check(if self.fetch.is_some() { "copy from the GPU" } else { "copy to the GPU" }, result)
    }

    fn end(self, result: Result<(), Fault>) {
        let Self { shared, pieces, fetch, .. } = self;
        shared.report(result, |state| match fetch {
            Some(window) => drop(state.fetched.insert(window, pieces)),
            None => state.storing -= total_bytes(&pieces),
        });
    }
}

/// Starts all the requests, so that the GPU is never idle, and then completes each as soon as it is done.
fn run(kept: &mut Option<Copier>, requests: Vec<CopyRequest>) {
    let admit = |request: CopyRequest| Some((request.shared.begin_copy()?, request));
    let (guards, requests): (Vec<_>, Vec<_>) = requests.into_iter().filter_map(admit).unzip();
    let Some(context) = requests.first().map(|request| request.context) else { return };
    let entered = context.enter().and_then(|current| {
        let copier = kept.take().map_or_else(|| Copier::new(&current), Ok)?;
        Ok((current, copier))
    });
    let (current, mut copier) = match entered {
        Ok(entered) => entered,
        Err(fault) => {
            return requests.into_iter().for_each(|request| request.end(Err(fault.clone())));
        }
    };
    let started: Vec<_> = requests.iter().map(|request| copier.start(request, &current)).collect();
    // The program may destroy a non-primary context once its calls return. So in such a context, keep all the
    // guards until this thread has left it.
    let (is_primary, mut guards) = (context.is_primary(), guards.into_iter());
    for (request, event) in requests.into_iter().zip(started) {
        let result = event.and_then(|event| {
            request.check(event.wait())?;
            copier.events.push(event);
            Ok(())
        });
        if result.is_err() {
            let _ = copier.stream.drain();
        }
        if is_primary {
            guards.next();
        }
        request.end(result);
    }
    *kept = Some(copier).filter(|_| is_primary);
    drop((current, guards));
}

impl Copier {
    fn new(current: &Current) -> Result<Self, Fault> {
        Ok(Self { stream: Stream::new(current)?, events: Vec::new() })
    }

    /// Queues a request's copies, and returns the event that follows them.
    fn start(&mut self, request: &CopyRequest, current: &Current) -> Result<Event, Fault> {
        let event = self.events.pop().map_or_else(|| Event::new(current), Ok)?;
        for Piece { address, host, read, .. } in &request.pieces {
            let (len, start, stream) = (host.len(), host.start().cast(), self.stream.0);
            // SAFETY: the request holds the host's bytes and its guard the device's, until the event has
            // happened or the stream has been drained. Both ranges are `len` long.
            request.check(unsafe {
                match request.fetch {
                    None => api::cuMemcpyHtoDAsync_v2(*address, start, len, stream),
                    Some(_) if *read => api::cuMemcpyDtoHAsync_v2(start, *address, len, stream),
                    Some(_) => continue,
                }
            })?;
        }
        // SAFETY: the stream is alive.
        request.check(unsafe { event.record(self.stream.0) }).map(|()| event)
    }
}
