//! The calls under test, on buffers in a GPU's memory. Patterns are still made and checked on the host, and are
//! copied outside the timed calls.

use std::cell::RefCell;
use std::sync::Arc;

use crate::cuda::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError};
use crate::cuda::{Cuda, Raw};
use crate::{Error, Group};
use bytemuck::{cast_slice, cast_slice_mut};

use super::collective::{Calls, Case};
use super::number::Number;
use crate::command::failure::Failure;

pub struct OnGpu<'a> {
    world: &'a Group,
    stream: Arc<CudaStream>,
    /// The input and the output, each as long as the largest size.
    buffers: RefCell<[CudaSlice<u8>; 2]>,
    addresses: [u64; 2],
}

impl<'a> OnGpu<'a> {
    pub fn new(world: &'a Group, ordinal: usize, bytes: usize) -> Result<Self, Failure> {
        let stream = CudaContext::new(ordinal).and_then(|context| context.new_stream());
        let stream =
            stream.map_err(|why| Failure::new(format!("cannot use GPU {ordinal}: {why}")))?;
        let allocate = || {
            stream.alloc_zeros(bytes.max(1)).map_err(|why| {
                Failure::new(format!(
                    "cannot allocate two buffers of {bytes} bytes on GPU {ordinal}: {why}; lower -e"
                ))
            })
        };
        let buffers = [allocate()?, allocate()?];
        let addresses = buffers.each_ref().map(|buffer| buffer.device_ptr(&stream).0);
        Ok(Self { world, stream, buffers: buffers.into(), addresses })
    }

    /// The GPU's counterpart of the host buffer `of`. It is raw memory, since cudarc has no safe way to cast
    /// bytes.
    #[allow(unsafe_code)]
    fn on_device<T: Number>(&self, index: usize, of: &[T]) -> Cuda<Raw<T>> {
        assert!(size_of_val(of) <= self.buffers.borrow()[index].len());
        let stream = self.stream.cu_stream() as usize;
        // SAFETY: the range lies in a buffer that `self` keeps alive, as it does the stream. It goes
        // to one blocking call, during which nothing else uses the buffer.
        unsafe { Cuda::from_raw_parts(self.addresses[index], of.len(), stream) }
    }

    fn finish(&self, copies: Result<(), DriverError>) -> Result<(), Failure> {
        let outcome = copies.and_then(|()| self.stream.synchronize());
        outcome.map_err(|why| Failure::new(format!("cannot copy to or from the GPU: {why}")))
    }
}

impl Calls for OnGpu<'_> {
    fn call<T: Number>(&self, case: &Case, from: Option<&[T]>, to: &mut [T]) -> Result<(), Error> {
        case.call(self.world, from.map(|from| self.on_device(0, from)), self.on_device(1, to))
    }

    fn load<T: Number>(&self, buffers: [&[T]; 2]) -> Result<(), Failure> {
        let mut on_gpu = self.buffers.borrow_mut();
        self.finish(buffers.into_iter().zip(&mut *on_gpu).try_for_each(|(buffer, copy)| {
            self.stream.memcpy_htod(cast_slice::<T, u8>(buffer), copy)
        }))
    }

    fn store<T: Number>(&self, buffers: [&mut [T]; 2]) -> Result<(), Failure> {
        let on_gpu = self.buffers.borrow();
        self.finish(buffers.into_iter().zip(&*on_gpu).try_for_each(|(buffer, copy)| {
            let bytes = cast_slice_mut::<T, u8>(buffer);
            self.stream.memcpy_dtoh(&copy.slice(..bytes.len()), bytes)
        }))
    }
}
