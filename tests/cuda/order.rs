//! A call comes after the work on its stream, and before what follows its return.

use std::time::Duration;

use ringway::cuda::Cuda;
use ringway::cuda::cudarc::driver::{CudaContext, result, sys};
use ringway::{ErrorKind, Op, OutOfPlace};
use ringway_cuda_mock::{Counter, count};

use crate::common::{MIB, assert_same, sum_of_words, words};
use crate::driver::{is_real, job};
use crate::gpu::Gpu;

/// Long enough that a call which did not wait would read what was there before.
const KERNEL: Duration = Duration::from_millis(200);
const COUNT: usize = 100_000;

#[test]
fn a_call_waits_for_the_work_on_its_stream() {
    job(2).run(|world| {
        let context = CudaContext::new(0).unwrap();
        let streams = [Gpu::of(&context).0, context.default_stream(), context.per_thread_stream()];
        for (iteration, gpu) in streams.map(Gpu).into_iter().enumerate() {
            let input = gpu.upload(&words(world.rank(), COUNT, iteration));
            let mut values = gpu.upload(&vec![0u32; COUNT]);
            world.barrier()?;
            gpu.work_for(KERNEL);
            gpu.0.memcpy_dtod(&input, &mut values).unwrap();
            world.all_reduce(&mut Cuda(&mut values), Op::Sum)?;
            gpu.assert_sum(&world, &values, iteration);
        }
        Ok(())
    });
}

#[test]
fn an_output_is_not_written_under_work_on_its_own_stream() {
    job(2).run(|world| {
        let (reader, writer) = (Gpu::new(), Gpu::new());
        let input = reader.upload(&words(world.rank(), COUNT, 0));
        let mut output = writer.upload(&vec![1u32; COUNT]);
        writer.work_for(KERNEL);
        writer.0.memset_zeros(&mut output).unwrap();
        world.all_reduce(&mut OutOfPlace(Cuda(&input), Cuda(&mut output)), Op::Sum)?;
        writer.assert_sum(&world, &output, 0);
        Ok(())
    });
}

/// cudarc lets a slice be used on any stream, and keeps the order itself.
#[test]
fn a_call_waits_for_what_cudarc_queued_on_another_stream() {
    job(2).run(|world| {
        let context = CudaContext::new(0).unwrap();
        let (own, other) = (Gpu::of(&context), Gpu::of(&context));
        let input = own.upload(&words(world.rank(), COUNT, 0));
        let mut values = own.upload(&vec![0u32; COUNT]);
        other.work_for(KERNEL);
        other.0.memcpy_dtod(&input, &mut values).unwrap();
        world.all_reduce(&mut Cuda(&mut values), Op::Sum)?;
        own.assert_sum(&world, &values, 0);
        Ok(())
    });
}

#[test]
fn any_stream_sees_the_result_once_the_call_has_returned() {
    job(2).env("CUDA_MOCK_MB_S", 100).run(|world| {
        let (gpu, other) = (Gpu::new(), Gpu::new());
        for started in [false, true] {
            let (values, copy) = (gpu.upload(&words(world.rank(), MIB, 0)), gpu.upload(&[0u32; 9]));
            let (address, to) = (gpu.address(&values), gpu.address(&copy));
            // SAFETY: the slice outlives the call, and nothing else uses it meanwhile.
            let mut raw = unsafe { gpu.raw(address, MIB) };
            if started {
                world.start().all_reduce(raw, Op::Sum).wait()?;
            } else {
                world.all_reduce(&mut raw, Op::Sum)?;
            }
            assert!(is_real() || count(Counter::UnfinishedCopies) == 0);
            let last = address + 4 * (MIB as u64 - 9);
            // SAFETY: both ranges lie in slices that outlive the wait below.
            unsafe { result::memcpy_dtod_async(to, last, 4 * 9, other.0.cu_stream()) }.unwrap();
            other.0.synchronize().unwrap();
            assert_same(&gpu.download(&copy), &sum_of_words(2, MIB, 0)[MIB - 9..], "the end");
        }
        Ok(())
    });
}

#[test]
fn a_graph_may_be_captured_on_another_stream_meanwhile() {
    job(2).run(|world| {
        let (gpu, other) = (Gpu::new(), Gpu::new());
        let values = gpu.upload(&words(world.rank(), MIB, 0));
        let (address, stream) = (gpu.address(&values), other.0.cu_stream());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the slice and the streams outlive these calls.
        unsafe {
            sys::cuStreamBeginCapture_v2(stream, mode).result().unwrap();
            world.all_reduce(&mut gpu.raw(address, MIB), Op::Sum)?;
            sys::cuStreamEndCapture(stream, &mut std::ptr::null_mut()).result().unwrap();
        }
        gpu.assert_sum(&world, &values, 0);
        Ok(())
    });
}

#[test]
fn a_stuck_stream_holds_up_no_other_group() {
    job(2).run(|world| {
        let (stuck, free, other) = (Gpu::new(), Gpu::new(), world.subgroup(&[0, 1])?);
        free.check_all_reduce(&other, MIB, 0)?;
        let values = stuck.upload(&words(world.rank(), MIB, 1));
        let hold = stuck.hold();
        let pending = world.start().all_reduce(Cuda(values), Op::Sum);
        free.check_all_reduce(&other, MIB, 2)?;
        assert!(!pending.is_finished());
        drop(hold);
        stuck.assert_sum(&world, &pending.wait()?.0, 1);
        Ok(())
    });
}

#[test]
fn a_call_behind_a_stuck_stream_times_out_and_names_the_rank() {
    job(3).run(|world| {
        let (gpu, group) = (Gpu::new(), world.subgroup(&[0, 1, 2])?);
        gpu.check_all_reduce(&group, COUNT, 0)?;
        let input = words(world.rank(), COUNT, 1);
        let mut values = gpu.upload(&input);
        world.barrier()?;
        let hold = (world.rank() == 1).then(|| gpu.hold());
        let hurried = group.with_timeout(Duration::from_secs(2));
        let error = hurried.all_reduce(&mut Cuda(&mut values), Op::Sum).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Timeout, Some(1)), "{error}");

        // The call has returned, so nothing of it may run when the stream comes free.
        drop(hold);
        gpu.check_all_reduce(&world, COUNT, 2)?;
        if world.rank() == 1 {
            assert_same(&gpu.download(&values), &input, "the buffer of a call that never began");
        }
        Ok(())
    });
}

/// A profiler that replays kernels runs one rank's at a time, and nothing else on its device. NCCL's
/// kernels wait for each other, and so never end.
#[test]
fn nothing_on_a_device_waits_for_another_rank() {
    job(2).run(|world| {
        let (gpu, turns) = (Gpu::new(), world.subgroup(&[0, 1])?);
        let values = gpu.upload(&words(world.rank(), MIB, 0));
        if world.rank() == 1 {
            turns.barrier()?;
            gpu.work_for(KERNEL);
        }
        let pending = world.start().all_reduce(Cuda(values), Op::Sum);
        if world.rank() == 0 {
            gpu.0.context().synchronize().unwrap();
            turns.barrier()?;
        }
        gpu.assert_sum(&world, &pending.wait()?.0, 0);
        assert!(is_real() || count(Counter::KernelLaunches) == 0);
        Ok(())
    });
}
