//! The driver's contexts, streams and events, as types that clean up after themselves.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::{null, null_mut};

use cudarc::driver::sys::{self, CUcontext, CUevent, CUresult, CUstream, CUstreamCaptureMode};
use parking_lot::Mutex;
use ringway_base::{Fault, FaultKind, text};

use crate::api::{self, LIBRARY, LoadError};

/// The primary context of each device that has been used. They are never released.
static PRIMARIES: Mutex<Vec<(i32, Context)>> = Mutex::new(Vec::new());

/// Loads and initialises the driver, if that has not been done. It must come before any other call to the driver.
pub(crate) fn start() -> Result<(), Fault> {
    api::load().map_err(|error| {
        let host = ringway_base::os::host_name();
        let text = match error {
            LoadError::Library(why) => format!("there is no CUDA driver on {host}: {}", text::printable(why, 200)),
            LoadError::Function(name) => {
                format!("the {LIBRARY} on {host} lacks {name}; the driver must be for CUDA 11.4 or later")
            }
        };
        Fault::new(FaultKind::Device, text)
    })?;
    // SAFETY: it takes no pointer, and may be called any number of times.
    match unsafe { api::cuInit(0) } {
        CUresult::CUDA_ERROR_STUB_LIBRARY => Err(Fault::new(
            FaultKind::Device,
            format!(
                "{LIBRARY} is the CUDA toolkit's stub; take its `stubs` folder out of LD_LIBRARY_PATH"
            ),
        )),
        result => check("start the CUDA driver", result),
    }
}

/// Turns the driver's `result` into a fault. `action` follows the word "cannot".
pub(crate) fn check(action: &str, result: CUresult) -> Result<(), Fault> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut words = null();
    // SAFETY: the driver leaves the pointer null, or points it at a constant string.
    let words = unsafe {
        let _ = api::cuGetErrorString(result, &mut words);
        if words.is_null() { c"unknown error" } else { CStr::from_ptr(words) }
    };
    let words = text::printable(&words.to_string_lossy(), 200);
    let text = format!("cannot {action}: {words} (CUDA error {})", result as u32);
    Err(Fault::new(FaultKind::Device, text))
}

/// The handle of a context. The caller that supplied the buffer keeps the context alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Context(usize);

/// While this lives, its context is current on this thread. Its capture mode is relaxed too: otherwise
/// waiting for an event would invalidate a graph that the program is capturing on any other stream.
pub(crate) struct Current(CUstreamCaptureMode, PhantomData<*const ()>);

impl Context {
    pub(crate) fn of(handle: CUcontext) -> Option<Self> {
        (!handle.is_null()).then_some(Self(handle as usize))
    }

    /// This thread's current context, if it is on `device`.
    pub(crate) fn current_on(device: i32) -> Option<Self> {
        let (mut handle, mut its) = (null_mut(), -1);
        // SAFETY: each writes one value. With no context they fail, and write nothing.
        let _ = unsafe { (api::cuCtxGetCurrent(&mut handle), api::cuCtxGetDevice(&mut its)) };
        Self::of(handle).filter(|_| its == device)
    }

    /// The primary context of a device. With `create` off, only if the program has made it already.
    pub(crate) fn primary(device: i32, create: bool) -> Result<Option<Self>, Fault> {
        let mut primaries = PRIMARIES.lock();
        if let Some((_, context)) = primaries.iter().find(|(known, _)| *known == device) {
            return Ok(Some(*context));
        }
        let (mut flags, mut active, mut handle) = (0, 0, null_mut());
        // SAFETY: each writes only the values that it is given.
        unsafe {
            let state = api::cuDevicePrimaryCtxGetState(device, &mut flags, &mut active);
            check("look at a GPU's context", state)?;
            if active != 0 || create {
                check("open a GPU", api::cuDevicePrimaryCtxRetain(&mut handle, device))?;
            }
        }
        primaries.extend(Self::of(handle).map(|context| (device, context)));
        Ok(Self::of(handle))
    }

    /// Whether this is a primary context that we retain. Any other may be destroyed as soon as its call has ended.
    pub(crate) fn is_primary(self) -> bool {
        PRIMARIES.lock().iter().any(|(_, primary)| *primary == self)
    }

    pub(crate) fn enter(self) -> Result<Current, Fault> {
        // SAFETY: the context is alive.
        let pushed = unsafe { api::cuCtxPushCurrent_v2(self.0 as CUcontext) };
        check("enter the buffer's context", pushed)?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it reads and writes one value.
        let _ = unsafe { api::cuThreadExchangeStreamCaptureMode(&mut mode) };
        Ok(Current(mode, PhantomData))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: they restore what this thread has changed, and each writes one value.
        unsafe {
            let _ = api::cuThreadExchangeStreamCaptureMode(&mut self.0);
            let _ = api::cuCtxPopCurrent_v2(&mut null_mut());
        }
    }
}

/// An event that a thread waits for by sleeping, and not by spinning.
pub(crate) struct Event(usize);

impl Event {
    pub(crate) fn new(_: &Current) -> Result<Self, Fault> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        let (mut handle, flags) =
            (null_mut(), CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: it writes one value.
        check("make a CUDA event", unsafe { api::cuEventCreate(&mut handle, flags) })?;
        Ok(Self(handle as usize))
    }

    /// # Safety
    ///
    /// `stream` is alive.
    pub(crate) unsafe fn record(&self, stream: CUstream) -> CUresult {
        // SAFETY: both handles are alive.
        unsafe { api::cuEventRecord(self.0 as CUevent, stream) }
    }

    pub(crate) fn is_complete(&self) -> bool {
        // SAFETY: the event is alive.
        unsafe { api::cuEventQuery(self.0 as CUevent) == CUresult::CUDA_SUCCESS }
    }

    pub(crate) fn wait(&self) -> CUresult {
        // SAFETY: the event is alive.
        unsafe { api::cuEventSynchronize(self.0 as CUevent) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and is not used again.
        let _ = unsafe { api::cuEventDestroy_v2(self.0 as CUevent) };
    }
}

/// A stream of our own, which does not wait for the default stream.
pub(crate) struct Stream(pub(crate) CUstream);

impl Stream {
    pub(crate) fn new(_: &Current) -> Result<Self, Fault> {
        let (mut handle, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes one value.
        check("make a CUDA stream", unsafe { api::cuStreamCreate(&mut handle, flags) })?;
        Ok(Self(handle))
    }

    /// Waits until the stream is idle. It may spin, so staging uses it only after a failure.
    pub(crate) fn drain(&self) -> CUresult {
        // SAFETY: the stream is alive.
        unsafe { api::cuStreamSynchronize(self.0) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and is not used again.
        let _ = unsafe { api::cuStreamDestroy_v2(self.0) };
    }
}
