//! Memory on a GPU, for the benchmark command.

use cudarc::driver::sys::CUresult;
use ringway_base::{Fault, FaultKind};

use crate::api;
use crate::driver::{self, Context, Stream, check};

/// An allocation in a GPU's primary context. No work on it is pending between calls.
pub struct DeviceBuffer {
    context: Context,
    stream: Stream,
    address: u64,
    len: usize,
}

impl DeviceBuffer {
    /// Allocates `len` bytes, of any value, on the GPU with this ordinal.
    pub fn new(ordinal: usize, len: usize) -> Result<Self, Fault> {
        driver::start()?;
        let (mut device, mut address) = (0, 0);
        // SAFETY: it writes one value.
        check("find the GPU", unsafe { api::cuDeviceGet(&mut device, ordinal as i32) })?;
        let context = Context::primary(device, true)?;
        let context =
            context.ok_or_else(|| Fault::new(FaultKind::Device, "the GPU has no context"))?;
        let current = context.enter()?;
        let stream = Stream::new(&current)?;
        // SAFETY: it writes one value.
        check(&format!("allocate {len} bytes"), unsafe {
            api::cuMemAlloc_v2(&mut address, len.max(1))
        })?;
        Ok(Self { context, stream, address, len })
    }

    /// The address of its first `len` bytes, and its stream.
    pub fn raw_parts(&self, len: usize) -> (u64, usize) {
        assert!(len <= self.len);
        (self.address, self.stream.0 as usize)
    }

    /// Copies `bytes` to its start.
    pub fn write(&self, bytes: &[u8]) -> Result<(), Fault> {
        let (from, len) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: both ranges are that long, and outlast the copy.
        self.copy(len, || unsafe {
            api::cuMemcpyHtoDAsync_v2(self.address, from, len, self.stream.0)
        })
    }

    /// Fills `bytes` from its start.
    pub fn read(&self, bytes: &mut [u8]) -> Result<(), Fault> {
        let (to, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: as above.
        self.copy(len, || unsafe {
            api::cuMemcpyDtoHAsync_v2(to, self.address, len, self.stream.0)
        })
    }

    /// Starts a copy of `len` bytes, and waits for it.
    fn copy(&self, len: usize, start: impl FnOnce() -> CUresult) -> Result<(), Fault> {
        assert!(len <= self.len);
        let _current = self.context.enter()?;
        [start(), self.stream.drain()]
            .into_iter()
            .try_for_each(|result| check("copy to or from the GPU", result))
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: the memory is ours, and is not used again.
        let _ = unsafe { api::cuMemFree_v2(self.address) };
    }
}
