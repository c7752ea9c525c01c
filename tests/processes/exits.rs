//! Ranks that do their part and then exit without closing, as forked workers do.

use std::process;

use ringway::{ErrorKind, Group, Op, OutOfPlace, Result};

use crate::common::job::{Job, parameter};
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
        let meet = || pair.as_ref().unwrap().barrier();
        if world.rank() == 0 {
            meet()?;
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
        if world.rank() == 2 { meet() } else { Ok(()) }
    });
}
