//! A failure on one device fails the call on every rank, and leaves no copy running.

use nix::sys::signal::Signal;
use ringway::cuda::Cuda;
use ringway::{Error, ErrorKind, Op};
use ringway_cuda_mock::{Counter, Failure, count, fail_stream, inject};

use crate::common::job::{parameter, pause};
use crate::common::{MIB, assert_mentions, check_all_reduce, wait_until};
use crate::driver::mock_job;
use crate::gpu::Gpu;

/// So slow that copies are under way whenever the failure comes.
const SLOW_MB_S: usize = 100;

const FAILURES: [(Failure, &str); 4] = [
    (Failure::IssueToHost, "CUDA error 999"),
    (Failure::IssueToDevice, "CUDA error 999"),
    (Failure::CopyToHost, "uncorrectable ECC error"),
    (Failure::CopyToDevice, "uncorrectable ECC error"),
];

#[track_caller]
fn assert_failed(error: &Error, kind: ErrorKind, part: &str) {
    assert_eq!(count(Counter::UnfinishedCopies), 0, "a copy outlived its call");
    assert_eq!((error.kind(), error.rank()), (kind, Some(1)), "{error}");
    assert_mentions(error, &[part]);
}

/// No rank leaves and no deadline is near, so only the failed rank's report can end the other ranks' calls.
#[test]
fn a_failed_copy_fails_every_rank() {
    for index in 0..FAILURES.len() {
        let Some(job) = mock_job(3) else { return };
        job.env("CUDA_MOCK_MB_S", SLOW_MB_S).env("FAILURE", index).run(|world| {
            let (failure, name) = FAILURES[parameter("FAILURE")];
            let (gpu, group) = (Gpu::new(), world.subgroup(&[0, 1, 2])?);
            let mut values = gpu.0.alloc_zeros::<u32>(16 * MIB).unwrap();
            if world.rank() == 1 {
                inject(failure, 2);
            }
            let error = group.all_reduce(&mut Cuda(&mut values), Op::Sum).unwrap_err();
            assert_failed(&error, ErrorKind::Device, name);
            check_all_reduce(&world, 100, 0)
        });
    }
}

#[test]
fn a_failed_copy_of_a_message_fails_its_peer() {
    let Some(job) = mock_job(2) else { return };
    job.run(|world| {
        let (gpu, group) = (Gpu::new(), world.subgroup(&[0, 1])?);
        let mut values = gpu.upload(&[0u32; 10]);
        inject(Failure::IssueToHost, 0);
        let outcome = match world.rank() {
            0 => group.recv(&mut Cuda(&mut values), 1, 0),
            _ => group.send(&Cuda(&values), 0, 0),
        };
        assert_failed(&outcome.unwrap_err(), ErrorKind::Device, "CUDA error 999");
        world.barrier()
    });
}

#[test]
fn a_failure_of_the_work_before_a_call_fails_every_rank() {
    let Some(job) = mock_job(3) else { return };
    job.run(|world| {
        let (gpu, group) = (Gpu::new(), world.subgroup(&[0, 1, 2])?);
        let values = gpu.upload(&[0u32; 1000]);
        let hold = gpu.hold();
        if world.rank() == 1 {
            fail_stream(gpu.0.cu_stream() as usize);
        }
        let pending = group.start().all_reduce(Cuda(values), Op::Sum);
        drop(hold);
        let error = pending.finish().1.unwrap_err();
        assert_failed(&error, ErrorKind::Device, "illegal memory access");
        world.barrier()
    });
}

#[test]
fn a_context_that_had_failed_before_the_call_fails_every_rank() {
    let Some(job) = mock_job(2) else { return };
    job.run(|world| {
        let (gpu, group) = (Gpu::new(), world.subgroup(&[0, 1])?);
        let mut values = gpu.upload(&[0u32; 1000]);
        if world.rank() == 1 {
            fail_stream(gpu.0.cu_stream() as usize);
            gpu.0.synchronize().unwrap_err();
        }
        let error = group.all_reduce(&mut Cuda(&mut values), Op::Sum).unwrap_err();
        assert_eq!(error.rank(), Some(1), "{error}");
        assert_mentions(error, &["illegal memory access"]);
        world.barrier()
    });
}

#[test]
fn a_call_that_loses_a_rank_ends_its_copies_and_the_survivors_go_on() {
    let Some(job) = mock_job(3) else { return };
    let mut ranks = job.env("CUDA_MOCK_MB_S", SLOW_MB_S).start(|world| {
        let gpu = Gpu::new();
        let values = gpu.0.alloc_zeros::<u32>(16 * MIB).unwrap();
        let hold = (world.rank() == 1).then(|| gpu.hold());
        let pending = world.start().all_reduce(Cuda(values), Op::Sum);
        if hold.is_some() {
            pause();
        }
        wait_until("a copy is issued", || count(Counter::Copies) > 0);
        println!("copying");
        assert_failed(&pending.finish().1.unwrap_err(), ErrorKind::RankLost, "rank 1");
        gpu.check_all_reduce(&world.shrink()?.group, 100_000, 0)
    });
    ranks.all_say([0, 2], "copying");
    ranks.signal(1, Signal::SIGKILL);
    ranks.wait(1);
    ranks.finish();
}
