//! What staging may cost: pinned memory, processor time, and waits in the driver.

use std::thread;
use std::time::Duration;

use ringway::cuda::Cuda;
use ringway::{Op, Result};
use ringway_cuda_mock::{Counter, Failure, count, inject};

use crate::common::process::processor_time;
use crate::common::{MIB, wait_until, words};
use crate::driver::{is_real, job, mock_job};
use crate::gpu::Gpu;

const MOST_PINNED: usize = 64 * MIB;

#[test]
fn a_buffer_larger_than_the_pool_goes_through_pinned_memory() {
    job(2).run(|world| {
        let gpu = Gpu::new();
        gpu.check_all_reduce(&world, 1, 0)?;
        wait_until("the pool is pinned", || is_real() || count(Counter::PeakPinnedBytes) > 0);
        let mut values = gpu.upload(&words(world.rank(), 17 * MIB + 1, 0));
        let counters =
            [Counter::PageableCopies, Counter::ContextSynchronizations, Counter::SpinningWaits];
        let read = || (!is_real()).then(|| counters.map(count));
        let before = read();
        world.all_reduce(&mut Cuda(&mut values), Op::Sum)?;
        assert_eq!(read(), before, "{counters:?}");
        assert!(is_real() || (1..=MOST_PINNED).contains(&count(Counter::PeakPinnedBytes)));
        gpu.assert_sum(&world, &values, 0);
        Ok(())
    });
}

/// The ranks start their groups in opposite orders, so each rank's pool goes to the calls that the other starts
/// last.
#[test]
fn calls_that_find_the_pool_empty_do_not_starve() {
    const GROUPS: usize = 10;
    job(2).run(|world| {
        let gpu = Gpu::new();
        let groups = (0..GROUPS).map(|_| world.subgroup(&[0, 1])).collect::<Result<Vec<_>>>()?;
        let place = |turn| if world.rank() == 0 { turn } else { GROUPS - 1 - turn };
        let upload = |index| (index, gpu.upload(&words(world.rank(), MIB, index)));
        let buffers: Vec<_> = (0..GROUPS).map(place).map(upload).collect();
        let mut pending = Vec::new();
        for (index, values) in buffers {
            pending.push((index, groups[index].start().all_reduce(Cuda(values), Op::Sum)));
            world.barrier()?;
        }
        for (index, pending) in pending {
            gpu.assert_sum(&world, &pending.wait()?.0, index);
        }
        assert!(is_real() || count(Counter::PeakPinnedBytes) <= MOST_PINNED);
        Ok(())
    });
}

/// The other stream stands for NCCL's, with a kernel that waits for a peer. On the real driver, this shows whether
/// pinning holds up other threads' copies.
#[test]
fn the_first_call_ends_while_another_stream_is_stuck() {
    job(2).run(|world| {
        let (gpu, other) = (Gpu::new(), Gpu::new());
        let mut values = gpu.upload(&words(world.rank(), 5 * MIB, 0));
        let hold = other.hold();
        world.all_reduce(&mut Cuda(&mut values), Op::Sum)?;
        drop(hold);
        gpu.assert_sum(&world, &values, 0);
        Ok(())
    });
}

#[test]
fn a_host_that_will_not_pin_memory_is_no_obstacle() {
    let Some(job) = mock_job(2) else { return };
    job.run(|world| {
        let gpu = Gpu::new();
        inject(Failure::Pinning, 0);
        gpu.check_all_reduce(&world, MIB, 0)?;
        gpu.check_all_reduce(&world, MIB, 1)
    });
}

#[test]
fn a_rank_sleeps_while_a_peer_or_its_own_stream_is_late() {
    const LATE: Duration = Duration::from_secs(1);
    job(3).run(|world| {
        let gpu = Gpu::new();
        gpu.check_all_reduce(&world, 100_000, 0)?;
        let mut values = gpu.upload(&words(world.rank(), 100_000, 1));
        world.barrier()?;
        let before = processor_time();
        match world.rank() {
            1 => thread::sleep(LATE),
            2 => gpu.work_for(LATE),
            _ => {}
        }
        world.all_reduce(&mut Cuda(&mut values), Op::Sum)?;
        let spent = processor_time() - before;
        assert!(spent < LATE / 5, "{spent:?} of processor time");
        gpu.assert_sum(&world, &values, 1);
        Ok(())
    });
}
