//! The mock driver catches the mistakes that the other tests rely on it to catch.

use std::os::unix::process::ExitStatusExt;
use std::ptr;

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use ringway::cuda::cudarc::driver::sys::CUresult;
use ringway::cuda::cudarc::driver::{CudaContext, result, sys};

use crate::driver::{job, mock_job};
use crate::gpu::Gpu;

#[test]
fn the_host_cannot_read_device_memory() {
    let Some(job) = mock_job(1) else { return };
    let ranks = job.start(|_| {
        setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
        let gpu = Gpu::new();
        let values = gpu.upload(&[1u32]);
        // SAFETY: the page is mapped with no access, so the process ends here.
        unsafe { ptr::read_volatile(gpu.address(&values) as *const u32) };
        Ok(())
    });
    assert_eq!(ranks.wait_for_all()[0].status.signal(), Some(Signal::SIGSEGV as i32));
}

/// On the real driver, this shows that the mock driver has these rules right.
#[test]
fn only_blocking_streams_wait_for_the_legacy_stream() {
    job(1).run(|_| {
        let context = CudaContext::new(0).unwrap();
        let (legacy, blocking) = (Gpu(context.default_stream()), Gpu(context.per_thread_stream()));
        let apart = Gpu::of(&context);
        let (values, mut other) = (apart.upload(&[7u32]), blocking.upload(&[7u32]));
        let hold = legacy.hold();
        blocking.0.memset_zeros(&mut other).unwrap();
        let behind = blocking.0.record_event(None).unwrap();
        assert_eq!(apart.download(&values), [7]);
        assert!(!behind.is_complete());
        drop(hold);
        assert_eq!(blocking.download(&other), [0]);
        Ok(())
    });
}

#[test]
fn a_thread_with_no_context_is_refused() {
    job(1).run(|_| {
        result::init().unwrap();
        // SAFETY: it is given a place for the handle.
        let status = unsafe { sys::cuEventCreate(&mut ptr::null_mut(), 0) };
        assert_eq!(status, CUresult::CUDA_ERROR_INVALID_CONTEXT);
        Ok(())
    });
}
