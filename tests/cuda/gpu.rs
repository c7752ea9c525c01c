//! A rank's use of its GPU, apart from the calls under test.

use std::ffi::c_void;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use ringway::cuda::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtr, DeviceRepr, result, sys,
};
use ringway::cuda::{Cuda, Raw};
use ringway::{Group, Op, Result};

use crate::common::{assert_same, sum_of_words, words};

/// A non-blocking stream, and through it a context.
pub struct Gpu(pub Arc<CudaStream>);

impl Gpu {
    /// In the primary context of the first device.
    pub fn new() -> Self {
        Self::of(&CudaContext::new(0).unwrap())
    }

    pub fn of(context: &Arc<CudaContext>) -> Self {
        Self(context.new_stream().unwrap())
    }

    pub fn upload<T: DeviceRepr>(&self, values: &[T]) -> CudaSlice<T> {
        let slice = self.0.clone_htod(values).unwrap();
        self.0.synchronize().unwrap();
        slice
    }

    pub fn download<T: DeviceRepr>(&self, slice: &impl DevicePtr<T>) -> Vec<T> {
        let values = self.0.clone_dtoh(slice).unwrap();
        self.0.synchronize().unwrap();
        values
    }

    pub fn address<T>(&self, slice: &CudaSlice<T>) -> u64 {
        slice.device_ptr(&self.0).0
    }

    /// `count` words at `address`, on this stream.
    ///
    /// # Safety
    /// As for [`Cuda::from_raw_parts`].
    pub unsafe fn raw(&self, address: u64, count: usize) -> Cuda<Raw<u32>> {
        // SAFETY: the caller's promise.
        unsafe { Cuda::from_raw_parts(address, count, self.0.cu_stream() as usize) }
    }

    /// Keeps the stream busy, as a long kernel would.
    pub fn work_for(&self, time: Duration) {
        self.queue(Box::new(move || thread::sleep(time)));
    }

    /// Keeps the stream busy until the result is dropped.
    pub fn hold(&self) -> mpsc::Sender<()> {
        let (hold, released) = mpsc::channel();
        self.queue(Box::new(move || released.recv().unwrap_or(())));
        hold
    }

    /// Sums `count` words in device memory, and checks every element.
    pub fn check_all_reduce(&self, group: &Group, count: usize, iteration: usize) -> Result<()> {
        let mut values = self.upload(&words(group.rank(), count, iteration));
        group.all_reduce(&mut Cuda(&mut values), Op::Sum)?;
        self.assert_sum(group, &values, iteration);
        Ok(())
    }

    #[track_caller]
    pub fn assert_sum(&self, group: &Group, values: &CudaSlice<u32>, iteration: usize) {
        let expected = sum_of_words(group.size(), values.len(), iteration);
        assert_same(&self.download(values), &expected, "a wrong sum on the device");
    }

    fn queue(&self, work: Work) {
        unsafe extern "C" fn run(work: *mut c_void) {
            // SAFETY: it is the box from below, and the driver calls this once.
            unsafe { Box::from_raw(work.cast::<Work>())() }
        }
        self.0.context().bind_to_thread().unwrap();
        let work = Box::into_raw(Box::new(work)).cast();
        // SAFETY: the stream is alive, and the work makes no CUDA call.
        unsafe { sys::cuLaunchHostFunc(self.0.cu_stream(), Some(run), work) }.result().unwrap();
    }
}

type Work = Box<dyn FnOnce() + Send>;

pub fn current_context() -> Option<sys::CUcontext> {
    result::ctx::get_current().unwrap()
}
