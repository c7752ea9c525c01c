//! Ranks that do their part and then exit without closing, as forked workers do.

use std::process;

use nix::sys::signal::Signal;
use ringway::{ErrorKind, Group, Op, OutOfPlace, Result};

use crate::common::job::{Job, parameter, pause};
use crate::common::{ALGORITHMS, assert_same, sum_of_words, words};

/// Returns once this rank knows that `dead` has died, without touching `world`.
fn await_death(world: &Group, dead: usize) -> Result<()> {
    let error = world.subgroup(&[world.rank(), dead])?.barrier().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::RankLost, "{error}");
    Ok(())
}

#[test]
fn a_broadcast_completes_after_its_root_is_known_to_be_dead() {
    for (_, algorithm) in ALGORITHMS {
        let job = Job::new(3).env("RINGWAY_ALGO", algorithm);
        job.run(|world| {
            if world.rank() == 0 {
                await_death(&world, 1)?;
            }
            let mut values = words(world.rank(), 1000, 0);
            world.broadcast(&mut values, 1)?;
            assert_same(&values, &words(1, 1000, 0), "the broadcast");
            process::exit(0)
        });
    }
}

#[test]
fn a_reduce_waits_for_a_late_rank_after_another_has_exited() {
    Job::new(3).env("RINGWAY_ALGO", "star").run(|world| {
        if world.rank() == 2 {
            await_death(&world, 1)?;
        }
        let mut values = words(world.rank(), 1000, 0);
        world.reduce(&mut values, Op::Sum, 0)?;
        if world.rank() == 0 {
            assert_same(&values, &sum_of_words(3, 1000, 0), "the sum");
        }
        process::exit(0)
    });
}

#[test]
fn workers_hand_in_their_results_and_exit_one_after_the_other() {
    for any in [0, 1] {
        Job::new(4).env("ANY", any).run(|world| {
            if world.rank() > 0 {
                (1..world.rank()).try_for_each(|earlier| await_death(&world, earlier))?;
                world.send(&[world.rank()], 0, 0)?;
                process::exit(0);
            }
            for worker in 1..4 {
                let mut result = [0usize];
                match parameter("ANY") {
                    0 => world.recv(&mut result, worker, 0)?,
                    _ => assert_eq!(world.recv_any(&mut result, 0)?, worker),
                }
                assert_eq!(result, [worker]);
            }
            let error = world.recv_any(&mut [0usize], 0).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::RankLost, Some(1)), "{error}");
            Ok(())
        });
    }
}

#[test]
fn data_that_has_arrived_outlives_the_failure_of_a_later_call_on_another_rank() {
    Job::new(3).env("RINGWAY_ALGO", "direct").run(|world| {
        let pair = (world.rank() != 1).then(|| world.subgroup(&[0, 2])).transpose()?;
        let pair_barrier = || pair.as_ref().unwrap().barrier();
        if world.rank() == 0 {
            pair_barrier()?;
        }
        let mut mine = [0u8];
        world.scatter(&mut OutOfPlace([10u8, 11, 12], &mut mine), 1)?;
        assert_eq!(mine, [10 + world.rank() as u8]);
        match world.rank() {
            1 => world.send(&[7u8], 0, 0).map(|()| process::exit(0))?,
            0 => assert_eq!(world.start().recv([0u8], 1, 0).wait()?, [7]),
            _ => {}
        }
        let error = world.barrier().unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::RankLost, Some(1)), "{error}");
        if world.rank() == 2 { pair_barrier() } else { Ok(()) }
    });
}

#[test]
fn a_harmless_exit_is_not_blamed_for_what_goes_wrong_later() {
    for killed in [0, 1] {
        let mut ranks = Job::new(3).env("KILLED", killed).start(|world| {
            if world.rank() == 2 {
                process::exit(0);
            }
            await_death(&world, 2)?;
            world.send_recv(&mut OutOfPlace([0u8], [0]), 1 - world.rank(), 1 - world.rank(), 0)?;
            match (world.rank(), parameter("KILLED")) {
                (0, _) => return world.recv(&mut [0u8], 1, 1),
                (_, 0) => world.abort("the loss is NaN"),
                _ => println!("ready"),
            }
            pause();
            Ok(())
        });
        if killed == 1 {
            ranks.wait_for(1, "ready");
            // Its neighbour has heard by now that it went on, since a later answer took the same way.
            ranks.wait_for_log(0, "has waited");
            ranks.signal(1, Signal::SIGKILL);
        }
        let (kind, cause) =
            [(ErrorKind::Aborted, "the loss is NaN"), (ErrorKind::RankLost, "died")][killed];
        ranks.wait(0).assert_error(kind, &[cause]).assert_blames(1);
    }
}

#[test]
fn ranks_that_wait_for_each_other_across_groups_name_the_dead_sender() {
    let ranks = Job::new(3).start(|world| match world.rank() {
        0 => world.subgroup(&[0, 1]).and_then(|_pair| world.recv_any(&mut [0u8], 0).map(drop)),
        1 => world.subgroup(&[0, 1])?.barrier(),
        _ => process::exit(0),
    });
    for exit in &ranks.wait_for_all()[..2] {
        exit.assert_error(ErrorKind::RankLost, &["died"]).assert_blames(2);
    }
}

#[test]
fn receives_that_nobody_waits_for_are_no_deadlock() {
    Job::new(3).run(|world| {
        if world.rank() == 2 {
            process::exit(0);
        }
        let other = 1 - world.rank();
        let receiving = world.start().recv([0u8], other, 0);
        await_death(&world, 2)?;
        // This is the computation, which must outlast the second after which waiting ranks are stalled.
        std::thread::sleep(std::time::Duration::from_secs(3));
        world.send(&[7u8], other, 0)?;
        assert_eq!(receiving.wait()?, [7]);
        process::exit(0)
    });
}

#[test]
fn an_exit_waits_for_a_group_that_was_dropped_on_a_runtime() {
    const COUNT: usize = 1 << 20;
    let mut ranks = Job::new(2).start(|world| {
        if world.rank() == 1 {
            pause();
            assert_same(&world.recv_vec::<u32>(0, 0)?.0, &words(0, COUNT, 0), "the message");
            return Ok(());
        }
        world.start().send(words(0, COUNT, 0), 1, 0).detach();
        tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap()
            .block_on(async { drop(world) });
        println!("dropped");
        process::exit(0)
    });
    ranks.wait_for(0, "dropped");
    ranks.resume(1);
    ranks.finish();
}
