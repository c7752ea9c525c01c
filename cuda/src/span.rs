//! A range of device memory, and the checks that it must pass.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUpointer_attribute as Attribute, CUresult, CUstream};
use ringway_base::{Fault, FaultKind};

use crate::api;
use crate::driver::{Context, check};

/// Stream handles up to this one stand for a default stream of whatever context is current.
pub(crate) const PER_THREAD_STREAM: usize = 2;

/// Elements that the caller says are on a device, and the stream that orders their use.
#[derive(Clone, Debug)]
pub struct Span {
    pub(crate) address: u64,
    len: usize,
    pub(crate) element_bytes: usize,
    pub(crate) stream: usize,
    /// Keeps the context alive for a wait on the stream that outlasts its call.
    pub(crate) owner: Option<Arc<CudaStream>>,
}

impl Span {
    /// A span of memory that the caller keeps alive.
    pub fn raw<T>(address: u64, len: usize, stream: usize) -> Self {
        Self { address, len, element_bytes: size_of::<T>(), stream, owner: None }
    }

    /// A span of memory that cudarc owns. Asking cudarc for the `address` makes its context current, which this
    /// undoes.
    pub fn of<T>(stream: &Arc<CudaStream>, len: usize, address: impl FnOnce() -> u64) -> Self {
        // If this fails, so does the check of the span.
        let _current = Context::of(stream.context().cu_ctx()).map(Context::enter);
        let span = Self::raw::<T>(address(), len, stream.cu_stream() as usize);
        Self { owner: Some(Arc::clone(stream)), ..span }
    }

    /// How many elements it has.
    #[expect(clippy::len_without_is_empty, reason = "only the number is ever wanted")]
    pub fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len.saturating_mul(self.element_bytes)
    }

    /// Checks that the span and its stream are valid and belong together, and returns their context.
    ///
    /// # Safety
    ///
    /// The driver has been started, and the stream is alive.
    pub(crate) unsafe fn locate(&self) -> Result<Context, Fault> {
        let (address, bytes) = (self.address, self.bytes());
        let on_device = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u64;
        if self.attribute(Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE)? != Some(on_device) {
            let text = format!("{address:#x} was given as device memory, but is not on any GPU");
            return Err(refusal(text).note("pass host memory as a slice"));
        }
        let start = self.attribute(Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)?;
        let size = self.attribute(Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE)?;
        let room = start.zip(size).map(|(start, size)| (start + size).saturating_sub(address));
        if let Some(room) = room.filter(|&room| room < bytes as u64) {
            return Err(refusal(format!(
                "the buffer at {address:#x} has {bytes} bytes, but its allocation on the GPU ends after {room}"
            )));
        }

        let ordinal = self.attribute(Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)?;
        let mut device = 0;
        // SAFETY: it writes one value.
        check("find the buffer's GPU", unsafe {
            api::cuDeviceGet(&mut device, ordinal.unwrap_or(0) as i32)
        })?;
        let mut streams = self.owner.as_ref().map_or(null_mut(), |owner| owner.context().cu_ctx());
        if self.stream > PER_THREAD_STREAM {
            // SAFETY: the stream is alive, and it writes one value.
            let found = unsafe { api::cuStreamGetCtx(self.stream as CUstream, &mut streams) };
            check("find the stream's context", found)?;
        }
        // Memory from a pool, or mapped by hand, belongs to a device and to no context.
        let own = self.attribute(Attribute::CU_POINTER_ATTRIBUTE_CONTEXT)?.unwrap_or(0);
        let (own, streams) = (Context::of(own as _), Context::of(streams));
        let context = own.or(streams).or_else(|| Context::current_on(device));
        let context = context.or(Context::primary(device, context.is_none())?);
        let _current = context.map(Context::enter).transpose()?;
        let agree = streams.is_none_or(|streams| Some(streams) == context);
        Context::current_on(device).filter(|_| agree).ok_or_else(|| {
            refusal(format!(
                "the buffer at {address:#x} and its stream belong to different GPUs or contexts"
            ))
        })
    }

    /// Queries an attribute of the address, or returns `None` if the driver does not know the address. A value of
    /// four bytes fills the low half of the result.
    fn attribute(&self, which: Attribute) -> Result<Option<u64>, Fault> {
        let mut value = 0u64;
        // SAFETY: it writes one value of at most eight bytes, and only looks the address up.
        match unsafe { api::cuPointerGetAttribute((&raw mut value).cast(), which, self.address) } {
            CUresult::CUDA_ERROR_INVALID_VALUE | CUresult::CUDA_ERROR_INVALID_CONTEXT => Ok(None),
            result => check("look up the buffer", result).map(|()| Some(value)),
        }
    }
}

pub(crate) fn refusal(text: impl Into<String>) -> Fault {
    Fault::new(FaultKind::Argument, text)
}
