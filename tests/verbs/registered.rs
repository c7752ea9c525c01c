//! Buffers that the adapter reads where they lie.

use std::ptr::NonNull;

use nix::sys::mman::{MmapAdvise, madvise};
use nix::sys::wait::{WaitStatus, waitpid};
use ringway::{ErrorKind, Op};

use crate::common::every::check_every_collective;
use crate::common::process::fork;
use crate::common::{MIB, assert_same, check_all_reduce, sum_of_words, words};
use crate::host::{in_guest, job, packets};

#[test]
#[ignore = "needs an RDMA port: see tests/verbs/run.sh"]
fn every_collective_works_on_registered_buffers() {
    job(3).run(|world| {
        for block in [1, 5003, 150_001] {
            check_every_collective(&world, block, |values| {
                let buffer = world.register(values);
                assert_eq!(buffer.is_pinned(), block > 1);
                buffer
            })?;
        }
        world.close()
    });
}

const TAKEN: usize = 64 << 10;

/// Takes some pages of a buffer from the process, which then reads zeroes there. The adapter holds on to the pages that
/// were registered, so this shows who has touched them.
#[allow(unsafe_code, reason = "it takes pages away")]
fn take_pages(buffer: &mut [u8]) {
    // Far from the ends of any frame, whose last few bytes may be copied.
    let start = TAKEN + buffer[TAKEN..].as_ptr().align_offset(TAKEN);
    let pages = NonNull::from(&mut buffer[start..][..TAKEN]).cast();
    // SAFETY: they are whole pages of a buffer of bytes that is ours, and read as zeroes afterwards.
    unsafe { madvise(pages, TAKEN, MmapAdvise::MADV_DONTNEED) }.unwrap();
}

#[test]
#[ignore = "needs an RDMA port: see tests/verbs/run.sh"]
fn the_adapter_writes_a_large_message_into_its_buffer_itself() {
    job(2).run(|world| {
        if world.rank() == 0 {
            world.send(&vec![7u8; MIB], 1, 0)?;
            return world.close();
        }
        let (mut buffer, before) = (world.register(vec![1u8; MIB]), in_guest().then(packets));
        take_pages(&mut buffer);
        world.recv(&mut buffer, 0, 0)?;
        let count = |value| buffer.iter().filter(|&&byte| byte == value).count();
        assert_eq!((count(0), count(7)), (TAKEN, MIB - TAKEN), "the receiver copied the message");
        // Each packet holds 4 KiB, so the message has crossed the wire once.
        assert!(before.is_none_or(|before| (256..400).contains(&(packets() - before))));
        world.close()
    });
}

#[test]
#[ignore = "needs an RDMA port: see tests/verbs/run.sh"]
fn the_adapter_reads_a_buffer_itself_and_forgets_it_with_its_registration() {
    job(2).run(|world| {
        let mut buffer = world.register(vec![7u8; MIB]);
        if world.rank() == 1 {
            world.recv(&mut buffer, 0, 0)?;
            assert!(buffer.iter().all(|&byte| byte == 7), "the sender copied its buffer");
            world.recv(&mut buffer, 0, 0)?;
            assert_eq!(buffer.iter().filter(|&&byte| byte == 0).count(), TAKEN);
            return world.close();
        }
        take_pages(&mut buffer);
        world.send(&buffer, 1, 0)?;
        world.send(&buffer.into_inner(), 1, 0)?;
        world.close()
    });
}

#[test]
#[ignore = "needs an RDMA port: see tests/verbs/run.sh"]
fn a_call_that_fails_half_way_leaves_the_link_whole() {
    job(2).run(|world| {
        for round in 0..5 {
            let group = world.subgroup(&[0, 1])?;
            let sent =
                || world.counters().unwrap().links.first().map_or(0, |link| link.rails[0].sent);
            let (before, buffer) = (sent(), world.register(words(world.rank(), MIB / 2, round)));
            let pending = group.start().all_reduce(buffer, Op::Sum);
            if world.rank() == 0 {
                crate::common::wait_until("some has been sent", || sent() > before + 10_000);
                group.abort("a test");
            }
            match pending.wait() {
                Ok(sum) => {
                    assert_same(&sum, &sum_of_words(2, MIB / 2, round), "a sum that beat the abort")
                }
                Err(error) => assert_eq!(error.kind(), ErrorKind::Aborted),
            }
            check_all_reduce(&world, 50_000, round)?;
        }
        world.close()
    });
}

#[test]
#[ignore = "needs an RDMA port: see tests/verbs/run.sh"]
fn a_fork_harms_neither_links_nor_buffers() {
    job(2).run(|world| {
        let mut buffer = world.register(vec![0u32; 200_000]);
        check_all_reduce(&world, 200_000, 0)?;
        let Some(child) = fork() else {
            let inert = world.barrier().is_err() && !world.register(vec![0u8; MIB]).is_pinned();
            // Before Linux 5.12, which the guest is not, the child would not have the buffer.
            let inert = inert && (!in_guest() || buffer.iter().all(|&value| value == 0));
            drop((buffer, world));
            std::process::exit(if inert { 0 } else { 1 });
        };
        buffer.copy_from_slice(&words(world.rank(), 200_000, 1));
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        world.all_reduce(&mut buffer, Op::Sum)?;
        assert_same(&buffer, &sum_of_words(2, 200_000, 1), "the sum after a fork");
        check_all_reduce(&world, 200_000, 2)?;
        world.close()
    });
}
