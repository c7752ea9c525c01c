//! Which device and context a call uses, and when CUDA is first touched.

use std::{env, fs, thread};

use ringway::cuda::Cuda;
use ringway::cuda::cudarc::driver::{CudaContext, result};
use ringway::{ErrorKind, Op, OutOfPlace};
use ringway_cuda_mock::{Counter, count};

use crate::common::{assert_mentions, assert_same, check_all_reduce, sum_of_words, words};
use crate::driver::{is_real, job, mock_job};
use crate::gpu::{Gpu, current_context};

const COUNT: usize = 100_000;

#[test]
fn the_driver_is_not_even_loaded_before_the_first_device_buffer() {
    job(2).run(|world| {
        check_all_reduce(&world, COUNT, 0)?;
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains("libcuda") && !maps.contains("cuda_mock.so"), "{maps}");

        // SAFETY: the other threads are ringway's and the harness's, and they run no C code that
        // reads the environment.
        unsafe { env::set_var("CUDA_VISIBLE_DEVICES", "") };
        // SAFETY: with no device, the call is refused before it uses the address.
        let mut raw = unsafe { Cuda::from_raw_parts(0x1000, 1, 0) };
        let error = world.all_reduce::<u32>(&mut raw, Op::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device, "{error}");
        assert_mentions(error, &["no CUDA-capable device"]);
        Ok(())
    });
}

#[test]
fn devices_may_be_chosen_after_the_group_is_made() {
    let Some(job) = mock_job(2) else { return };
    job.run(|world| {
        check_all_reduce(&world, COUNT, 0)?;
        assert_eq!(count(Counter::Inits), 0);
        // SAFETY: as above.
        unsafe { env::set_var("CUDA_VISIBLE_DEVICES", world.rank().to_string()) };
        let gpu = Gpu::new();
        assert_eq!(gpu.0.context().name().unwrap(), format!("Example GPU {}", world.rank()));
        gpu.check_all_reduce(&world, COUNT, 1)
    });
}

#[test]
fn no_context_is_made_on_a_device_that_holds_no_buffer() {
    let Some(job) = mock_job(2) else { return };
    job.run(|world| {
        Gpu::of(&CudaContext::new(1).unwrap()).check_all_reduce(&world, COUNT, 0)?;
        assert_eq!(count(Counter::Contexts), 1);
        Ok(())
    });
}

#[test]
fn the_current_context_is_left_as_it_was() {
    job(2).run(|world| {
        let gpu = Gpu::new();
        let last = CudaContext::device_count().unwrap() as usize - 1;
        let other = CudaContext::new_non_primary(last, 0).unwrap();
        for context in [0, other.cu_ctx() as usize] {
            let mut values = gpu.upload(&words(world.rank(), COUNT, 0));
            let mut total = gpu.upload(&vec![0u32; COUNT]);
            // A new thread's stack is empty, so that setting no context leaves none.
            let call = || {
                // SAFETY: the context outlives the thread.
                unsafe { result::ctx::set_current(context as _) }.unwrap();
                let before = current_context();
                world.all_reduce(&mut OutOfPlace(Cuda(&values), Cuda(&mut total)), Op::Sum)?;
                assert_eq!(current_context(), before);
                let Cuda(values) = world.start().all_reduce(Cuda(values), Op::Sum).wait()?;
                assert_eq!(current_context(), before);
                Ok::<_, ringway::Error>(values)
            };
            values = thread::scope(|scope| scope.spawn(call).join().unwrap())?;
            gpu.assert_sum(&world, &values, 0);
            gpu.assert_sum(&world, &total, 0);
        }
        Ok(())
    });
}

#[test]
fn memory_that_belongs_to_a_context_is_used_in_that_context() {
    job(2).run(|world| {
        for context in [CudaContext::new(0).unwrap(), CudaContext::new_non_primary(0, 0).unwrap()] {
            let gpu = Gpu::of(&context);
            // SAFETY: it is written before it is read, and the slice alone owns it.
            let mut values = unsafe {
                gpu.0.upgrade_device_ptr::<u32>(result::malloc_sync(4 * COUNT).unwrap(), COUNT)
            };
            gpu.0.memcpy_htod(&words(world.rank(), COUNT, 0), &mut values).unwrap();
            // SAFETY: the slice outlives the call.
            world.all_reduce(&mut unsafe { gpu.raw(gpu.address(&values), COUNT) }, Op::Sum)?;
            gpu.assert_sum(&world, &values, 0);
            gpu.check_all_reduce(&world, COUNT, 1)?;
        }
        Ok(())
    });
}

/// Destroying a context takes its streams and events with it, and unpins what was pinned under it.
#[test]
fn a_context_may_be_destroyed_between_calls() {
    job(2).run(|world| {
        for iteration in 0..3 {
            let context = CudaContext::new_non_primary(0, 0).unwrap();
            Gpu::of(&context).check_all_reduce(&world, COUNT, iteration)?;
        }
        (0..2).try_for_each(|iteration| Gpu::new().check_all_reduce(&world, COUNT, iteration))
    });
}

#[test]
fn ranks_share_a_gpu_or_have_their_own() {
    job(4).run(|world| {
        let devices = CudaContext::device_count().unwrap() as usize;
        assert!(is_real() || devices == 2);
        for ordinal in [0, world.rank() % devices] {
            let gpu = Gpu::of(&CudaContext::new(ordinal).unwrap());
            let mut values = gpu.upload(&words(world.rank(), COUNT, 0));
            world.all_reduce(&mut Cuda(&mut values), Op::Sum)?;
            assert_same(&gpu.download(&values), &sum_of_words(4, COUNT, 0), "a shared GPU");
        }
        Ok(())
    });
}
