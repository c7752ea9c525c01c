//! Invalid buffers. The call is refused on all ranks, so the group stays usable.

use std::ptr;

use ringway::cuda::cudarc::driver::{CudaContext, result, sys};
use ringway::cuda::{Cuda, Raw};
use ringway::{ErrorKind, Group, Op, Result};

use crate::common::job::Job;
use crate::common::{assert_mentions, check_all_reduce};
use crate::driver::{job, skip};
use crate::gpu::Gpu;

#[track_caller]
fn assert_refused(world: &Group, mut buffer: Cuda<Raw<u32>>, parts: &[&str]) {
    let error = world.all_reduce(&mut buffer, Op::Sum).unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::Argument, Some(world.rank())), "{error}");
    assert_mentions(error, parts);
}

#[test]
fn a_host_pointer_is_refused() {
    job(2).run(|world| {
        let (gpu, mut on_host) = (Gpu::new(), vec![0u32; 1 << 16]);
        let address = on_host.as_mut_ptr();
        // SAFETY: the vector outlives the calls, and nothing else uses it.
        unsafe {
            assert_refused(&world, gpu.raw(address as u64, 100), &["host"]);
            sys::cuMemHostRegister_v2(address.cast(), 1 << 18, 0).result().unwrap();
            assert_refused(&world, gpu.raw(address as u64, 100), &["host"]);
            sys::cuMemHostUnregister(address.cast()).result().unwrap();
        }
        gpu.check_all_reduce(&world, 100, 0)
    });
}

#[test]
fn a_range_past_its_allocation_is_refused() {
    // The driver may round an allocation up, but not one of this size.
    const COUNT: usize = 1 << 19;
    job(2).run(|world| {
        let gpu = Gpu::new();
        // SAFETY: the memory is never freed, and the calls that would overrun it are refused.
        unsafe {
            let address = result::malloc_sync(4 * COUNT).unwrap();
            assert_refused(&world, gpu.raw(address, COUNT + 1), &["allocation"]);
            assert_refused(&world, gpu.raw(address + 4, COUNT), &["allocation"]);
            assert_refused(&world, gpu.raw(address, usize::MAX / 4 + 2), &[]);
            world.all_reduce(&mut gpu.raw(address + 4, COUNT - 1), Op::Sum)
        }
    });
}

#[test]
fn a_stream_of_another_context_is_refused() {
    job(2).run(|world| {
        let gpu = Gpu::new();
        // SAFETY: the memory is never freed.
        let address = unsafe { result::malloc_sync(400) }.unwrap();
        let other = Gpu::of(&CudaContext::new_non_primary(0, 0).unwrap());
        // SAFETY: the memory and the stream outlive the call.
        assert_refused(&world, unsafe { other.raw(address, 100) }, &["stream", "context"]);
        gpu.check_all_reduce(&world, 100, 0)
    });
}

#[test]
fn a_capturing_stream_is_refused_and_its_capture_survives() {
    job(2).run(|world| {
        let gpu = Gpu::new();
        let values = gpu.upload(&[0u32; 100]);
        let (address, stream) = (gpu.address(&values), gpu.0.cu_stream());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the slice and the stream outlive these calls.
        unsafe {
            sys::cuStreamBeginCapture_v2(stream, mode).result().unwrap();
            assert_refused(&world, gpu.raw(address, 100), &["captur"]);
            sys::cuStreamEndCapture(stream, &mut ptr::null_mut()).result().unwrap();
        }
        gpu.check_all_reduce(&world, 100, 0)
    });
}

#[test]
fn without_a_driver_only_device_buffers_fail() {
    fn body(world: Group) -> Result<()> {
        // SAFETY: with no driver, the call is refused before it uses the address.
        let mut raw = unsafe { Cuda::from_raw_parts(0x1000, 1, 0) };
        let error = world.all_reduce::<u32>(&mut raw, Op::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device, "{error}");
        assert_mentions(error, &["libcuda"]);
        check_all_reduce(&world, 100, 0)
    }
    // SAFETY: loading the driver runs nothing but its own initialisers.
    if unsafe { sys::is_culib_present() } {
        return skip("this machine has a driver");
    }
    Job::new(2).run(body);
}
