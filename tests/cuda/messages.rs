//! Messages between two ranks, from and to device memory.

use ringway::OutOfPlace;
use ringway::cuda::Cuda;

use crate::common::{DEADLINE, MIB, assert_same, words};
use crate::driver::job;
use crate::gpu::Gpu;

const COUNTS: [usize; 5] = [0, 1, 1001, 100_003, 5 * MIB + 1];

#[test]
fn either_end_may_be_on_a_device() {
    job(2).run(|world| {
        let gpu = Gpu::new();
        for count in COUNTS {
            let message = words(0, count, 0);
            if world.rank() == 0 {
                let on_device = gpu.upload(&message);
                world.send(&Cuda(&on_device), 1, 0)?;
                world.send(&Cuda(&on_device), 1, 1)?;
                world.send(&message, 1, 2)?;
                continue;
            }
            let mut on_host = vec![0u32; count];
            let (mut first, mut last) = (gpu.upload(&on_host), gpu.upload(&on_host));
            world.recv(&mut Cuda(&mut first), 0, 0)?;
            world.recv(&mut on_host, 0, 1)?;
            assert_eq!(world.recv_any(&mut Cuda(&mut last), 2)?, 0);
            for found in [gpu.download(&first), on_host, gpu.download(&last)] {
                assert_same(&found, &message, "a message");
            }
        }
        Ok(())
    });
}

/// In a group of one, a rank sends to itself.
#[test]
fn messages_go_round_a_ring() {
    for size in [1, 3] {
        job(size).run(|world| {
            let (gpu, rank, size) = (Gpu::new(), world.rank(), world.size());
            let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
            for count in COUNTS {
                let (mine, mut theirs) = (words(rank, count, 0), vec![0u32; count]);
                let expected = words(previous, count, 0);
                let (from, mut to) = (gpu.upload(&mine), gpu.upload(&theirs));
                world.send_recv(&mut OutOfPlace(Cuda(&from), Cuda(&mut to)), next, previous, 0)?;
                assert_same(&gpu.download(&to), &expected, "device to device");

                gpu.0.memset_zeros(&mut to).unwrap();
                world.send_recv(&mut OutOfPlace(&mine, Cuda(&mut to)), next, previous, 0)?;
                assert_same(&gpu.download(&to), &expected, "host to device");

                let sent = world.start().send(Cuda(from), next, 0);
                world.recv(&mut theirs, previous, 0)?;
                sent.wait()?;
                assert_same(&theirs, &expected, "device to host");
            }
            Ok(())
        });
    }
}

#[test]
fn a_small_message_does_not_overtake_one_that_waits_for_its_stream() {
    job(2).run(|world| {
        let gpu = Gpu::new();
        if world.rank() == 0 {
            let first = gpu.upload(&[1u32]);
            let hold = gpu.hold();
            let first = world.start().send(Cuda(first), 1, 0);
            let second = world.start().send([2u32], 1, 0);
            world.barrier()?;
            drop(hold);
            return first.wait().and(second.wait()).map(drop);
        }
        world.barrier()?;
        for expected in [1u32, 2] {
            let mut found = [0u32];
            world.recv(&mut found, 0, 0)?;
            assert_eq!(found, [expected]);
        }
        Ok(())
    });
}

#[test]
fn a_dropped_receive_gives_its_message_back_from_the_device() {
    job(2).run(|world| {
        let gpu = Gpu::new();
        for count in COUNTS {
            if world.rank() == 0 {
                world.send(&words(0, count, 0), 1, 0)?;
                continue;
            }
            let receive = || world.start().recv(Cuda(gpu.upload(&vec![0u32; count])), 0, 0);
            assert!(receive().wait_for(DEADLINE));
            drop(receive());
            assert_same(&gpu.download(&receive().wait()?.0), &words(0, count, 0), "the message");
        }
        Ok(())
    });
}

#[test]
fn an_average_of_integers_on_a_device_is_the_true_mean() {
    job(3).run(|world| {
        let gpu = Gpu::new();
        let mut values = gpu.upload(&vec![u32::MAX - world.rank() as u32; MIB + 1]);
        world.all_reduce(&mut Cuda(&mut values), ringway::Op::Avg)?;
        assert_same(&gpu.download(&values), &vec![u32::MAX - 1; MIB + 1], "the mean");
        Ok(())
    });
}
