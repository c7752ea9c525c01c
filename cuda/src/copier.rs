//! The threads that copy windows: one for each context and direction.

use std::sync::Arc;

use cudarc::driver::sys;
use ringway_base::Fault;

use crate::driver::{Context, Current, Event, Stream, check};
use crate::pool::{MAX_SLABS, SLAB_BYTES};
use crate::traffic::{Pass, Piece, Traffic};
use crate::worker::Workers;

static TO_HOST: Workers<Context, Errand> = Workers::new("ringway-fetch");
static TO_DEVICE: Workers<Context, Errand> = Workers::new("ringway-store");

/// One window's copies in one direction.
pub(crate) struct Errand {
    pub(crate) context: Context,
    pub(crate) traffic: Arc<Traffic>,
    pub(crate) pieces: Vec<Piece>,
    /// The window to fetch, or `None` to store the pieces.
    pub(crate) fetch: Option<u64>,
}

/// What a copier holds in its context.
struct Lane {
    stream: Stream,
    events: Vec<Event>,
    /// The slabs that it has seen to be pinned.
    pinned: [bool; MAX_SLABS],
}

impl Errand {
    pub(crate) fn send(self) -> Result<(), Fault> {
        let workers = if self.fetch.is_some() { &TO_HOST } else { &TO_DEVICE };
        workers.push(self.context, self, run)
    }

    fn check(&self, result: sys::CUresult) -> Result<(), Fault> {
        check(if self.fetch.is_some() { "copy from the GPU" } else { "copy to the GPU" }, result)
    }

    fn end(self, result: Result<(), Fault>) {
        let Self { traffic, pieces, fetch, .. } = self;
        traffic.report(result, |state| match fetch {
            Some(window) => drop(state.fetched.insert(window, pieces)),
            None => state.storing -= pieces.iter().map(|piece| piece.host.len()).sum::<usize>(),
        });
    }
}

/// Starts all the errands, so that the GPU is never idle, and then ends each as soon as it is done.
fn run(kept: &mut Option<Lane>, errands: Vec<Errand>) {
    let admit = |errand: Errand| Some((errand.traffic.pass()?, errand));
    let (passes, errands): (Vec<Pass>, Vec<Errand>) = errands.into_iter().filter_map(admit).unzip();
    let Some(context) = errands.first().map(|errand| errand.context) else { return };
    let entered = context.enter().and_then(|current| {
        let lane = kept.take().map_or_else(|| Lane::new(&current), Ok)?;
        Ok((current, lane))
    });
    let (current, mut lane) = match entered {
        Ok(entered) => entered,
        Err(fault) => return errands.into_iter().for_each(|errand| errand.end(Err(fault.clone()))),
    };
    let started: Vec<_> = errands.iter().map(|errand| lane.start(errand, &current)).collect();
    // A context that may be destroyed keeps all its calls from returning until we have left it.
    let (lasting, mut passes) = (context.is_lasting(), passes.into_iter());
    for (errand, event) in errands.into_iter().zip(started) {
        let result = event.and_then(|event| {
            errand.check(event.wait())?;
            lane.events.push(event);
            Ok(())
        });
        if result.is_err() {
            lane.stream.drain();
        }
        if lasting {
            passes.next();
        }
        errand.end(result);
    }
    *kept = Some(lane).filter(|_| lasting);
    drop((current, passes));
}

impl Lane {
    fn new(current: &Current) -> Result<Self, Fault> {
        Ok(Self { stream: Stream::new(current)?, events: Vec::new(), pinned: [false; MAX_SLABS] })
    }

    /// Queues an errand's copies, and returns the event that follows them.
    fn start(&mut self, errand: &Errand, current: &Current) -> Result<Event, Fault> {
        let event = self.events.pop().map_or_else(|| Event::new(current), Ok)?;
        for Piece { address, host, read, .. } in &errand.pieces {
            if let Some((index, slab)) = host.slab()
                && !std::mem::replace(&mut self.pinned[index], true)
            {
                // Another lane may have pinned it. If it cannot be, the copies are only slower.
                // SAFETY: the slab is that long, and is never freed.
                let _ = unsafe {
                    sys::cuMemHostRegister_v2(
                        slab as *mut _,
                        SLAB_BYTES,
                        sys::CU_MEMHOSTREGISTER_PORTABLE,
                    )
                };
            }
            let (len, start, stream) = (host.len(), host.start().cast(), self.stream.0);
            // SAFETY: the errand holds the host's bytes and its pass the device's, until the event has
            // happened or the stream has been drained. Both ranges are `len` long.
            errand.check(unsafe {
                match errand.fetch {
                    None => sys::cuMemcpyHtoDAsync_v2(*address, start, len, stream),
                    Some(_) if *read => sys::cuMemcpyDtoHAsync_v2(start, *address, len, stream),
                    Some(_) => continue,
                }
            })?;
        }
        // SAFETY: the stream is alive.
        errand.check(unsafe { event.record(self.stream.0) }).map(|()| event)
    }
}
