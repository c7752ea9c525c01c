//! The calls under test, on buffers in a GPU's memory. Patterns are still made and checked on the host, and are
//! copied outside the timed calls.

use bytemuck::{cast_slice, cast_slice_mut};
use ringway_cuda::DeviceBuffer;

use super::collective::{Calls, Case};
use super::number::Number;
use crate::command::failure::Failure;
use crate::cuda::{Cuda, Raw};
use crate::{Error, Group};

pub struct OnGpu<'a> {
    world: &'a Group,
    /// The input and the output.
    buffers: [DeviceBuffer; 2],
}

impl<'a> OnGpu<'a> {
    pub fn new(world: &'a Group, ordinal: usize, bytes: usize) -> Result<Self, Failure> {
        let allocate = || {
            let explain =
                |why| format!("cannot put two buffers of -e bytes on GPU {ordinal}: {why}");
            DeviceBuffer::new(ordinal, bytes).map_err(|fault| Failure::new(explain(fault.text)))
        };
        Ok(Self { world, buffers: [allocate()?, allocate()?] })
    }

    /// The GPU's counterpart of the host buffer `of`. It is raw memory, since cudarc has no safe way to cast
    /// bytes.
    #[allow(unsafe_code)]
    fn on_device<T: Number>(&self, index: usize, of: &[T]) -> Cuda<Raw<T>> {
        let (address, stream) = self.buffers[index].raw_parts(size_of_val(of));
        // SAFETY: the range lies in a buffer that `self` keeps alive, as it does the stream. It goes
        // to one blocking call, during which nothing else uses the buffer.
        unsafe { Cuda::from_raw_parts(address, of.len(), stream) }
    }
}

impl Calls for OnGpu<'_> {
    fn call<T: Number>(&self, case: &Case, from: Option<&[T]>, to: &mut [T]) -> Result<(), Error> {
        case.call(self.world, from.map(|from| self.on_device(0, from)), self.on_device(1, to))
    }

    fn load<T: Number>(&self, buffers: [&[T]; 2]) -> Result<(), Failure> {
        let mut pairs = buffers.into_iter().zip(&self.buffers);
        pairs.try_for_each(|(buffer, copy)| copy.write(cast_slice(buffer))).map_err(Failure::new)
    }

    fn store<T: Number>(&self, buffers: [&mut [T]; 2]) -> Result<(), Failure> {
        let mut pairs = buffers.into_iter().zip(&self.buffers);
        pairs.try_for_each(|(buffer, copy)| copy.read(cast_slice_mut(buffer))).map_err(Failure::new)
    }
}
