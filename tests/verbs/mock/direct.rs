//! Data that the peer's adapter writes straight into a registered buffer.

use ringway::{ErrorKind, Op, OutOfPlace};

use super::hosts::{Host, job, lacks_locked_memory};
use crate::common::every::check_every_collective;
use crate::common::job::{parameter, pause};
use crate::common::{MIB, assert_same, check_all_reduce, sum_of_words, wait_until, words};

/// A buffer of this many words is longer than any link's own, and can be locked on two adapters.
const COUNT: usize = 500_000;

fn hosts<const N: usize>(rails: u16) -> [Host; N] {
    std::array::from_fn(|index| Host::with_rails(index as u16 + 1, 0..rails))
}

/// The share of the bytes that have come to `host` that went to a buffer of [`COUNT`] words, in percent.
fn direct_percent(host: &Host) -> usize {
    100 * host.received(|_, region| region > 7 * MIB / 4) / host.received(|_, _| true)
}

#[test]
fn large_transfers_land_in_a_registered_buffer() {
    if lacks_locked_memory() {
        return;
    }
    // Half of an allreduce is reduced as it is read from the ring, which is no copy either.
    for (case, least_percent) in [95, 80, 40, 40].into_iter().enumerate() {
        let hosts = hosts::<2>(2);
        job(&hosts.each_ref()).env("CASE", case).run(|world| {
            let (me, mut buffer) = (world.rank(), world.register(vec![0u32; COUNT]));
            assert!(buffer.is_pinned());
            for round in 0..8 {
                let (mine, mut expected) = (words(me, COUNT, round), words(0, COUNT, round));
                world.barrier()?;
                match (parameter("CASE"), me) {
                    (0, 0) => world.send(&mine, 1, 0)?,
                    (0, _) => world.recv(&mut buffer, 0, 0)?,
                    (1, _) => {
                        buffer.copy_from_slice(&mine);
                        world.broadcast(&mut buffer, 0)?;
                    }
                    (2, _) => {
                        buffer.copy_from_slice(&mine);
                        world.all_reduce(&mut buffer, Op::Sum)?;
                        expected = sum_of_words(2, COUNT, round);
                    }
                    _ => {
                        world.all_reduce(&mut OutOfPlace(&mine, &mut buffer), Op::Sum)?;
                        expected = sum_of_words(2, COUNT, round);
                    }
                }
                if me == 1 {
                    assert_same(&buffer, &expected, "what has landed");
                }
            }
            world.close()
        });
        let percent = direct_percent(&hosts[1]);
        assert!(percent >= least_percent, "in case {case}, {percent}% came directly");
    }
}

#[test]
fn every_collective_works_on_registered_buffers() {
    if lacks_locked_memory() {
        return;
    }
    for rails in [1, 2] {
        let hosts = hosts::<3>(rails);
        job(&hosts.each_ref()).run(|world| {
            for block in [1, 9001, 50_001] {
                check_every_collective(&world, block, |values| world.register(values))?;
            }
            world.close()
        });
    }
}

/// A direct write that its receiver does not expect breaks the connection, and a repair would hide that.
#[test]
fn every_algorithm_expects_the_results_that_land_in_place() {
    if lacks_locked_memory() {
        return;
    }
    for algorithm in ["ring", "circulant", "tree", "star", "nested"] {
        let hosts = hosts::<5>(1);
        job(&hosts.each_ref()).env("RINGWAY_ALGO", algorithm).run(|world| {
            let mut buffer = world.register(vec![0u32; COUNT]);
            for round in 0..3 {
                buffer.copy_from_slice(&words(world.rank(), COUNT, round));
                world.all_reduce(&mut buffer, Op::Sum)?;
                assert_same(&buffer, &sum_of_words(5, COUNT, round), "the sum");
            }
            assert!(world.counters()?.links.iter().all(|link| link.repairs == 0));
            world.close()
        });
        let percent = hosts.each_ref().map(direct_percent);
        assert!(algorithm != "circulant" || percent.iter().all(|&one| one >= 25), "{percent:?}");
    }
}

#[test]
fn no_adapter_writes_to_the_buffer_of_a_receive_that_has_failed() {
    if lacks_locked_memory() {
        return;
    }
    let hosts = hosts::<2>(1);
    let mut ranks = job(&hosts.each_ref()).env("RINGWAY_DEAD_AFTER", "none").start(|world| {
        let group = world.subgroup(&[0, 1])?;
        check_all_reduce(&group, 1, 0)?;
        if world.rank() == 0 {
            println!("ready");
            let error = group.broadcast(&mut vec![7u32; COUNT], 0).err();
            assert!(error.is_none_or(|error| error.kind() == ErrorKind::Aborted));
        } else {
            let sent = || world.counters().unwrap().links[0].rails[0].sent;
            let (mut buffer, before) = (world.register(vec![0u32; COUNT]), sent());
            pause();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    wait_until("targets have been sent", || sent() >= before + 256);
                    group.abort("a test");
                });
                assert_eq!(group.broadcast(&mut buffer, 0).unwrap_err().kind(), ErrorKind::Aborted);
            });
            buffer.fill(1);
            println!("failed");
            check_all_reduce(&world, COUNT, 1)?;
            assert!(
                buffer.iter().all(|&word| word == 1),
                "the buffer was written after its call had returned"
            );
            assert!(
                world.counters()?.links[0].repairs > 0,
                "the peer can still write to the buffer"
            );
            return world.close();
        }
        check_all_reduce(&world, COUNT, 1)?;
        world.close()
    });
    ranks.wait_for(0, "ready");
    ranks.signal(0, nix::sys::signal::Signal::SIGSTOP);
    ranks.resume(1);
    ranks.wait_for(1, "failed");
    ranks.signal(0, nix::sys::signal::Signal::SIGCONT);
    ranks.finish();
}
