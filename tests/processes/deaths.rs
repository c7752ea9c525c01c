//! Ranks that are killed, stopped or forked.

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use ringway::{ErrorKind, Group, Op, Result};

use crate::common::job::{Job, Ranks, parameter, pause};
use crate::common::process::fork;
use crate::common::{MIB, check_all_reduce};

const READY: &str = "ready";

/// Signals `victim` once all ranks are ready, and asserts that all the others name it.
fn assert_named_after(signal: Signal, mut ranks: Ranks, size: usize, victim: usize, cause: &str) {
    (0..size).for_each(|rank| ranks.wait_for(rank, READY));
    ranks.signal(victim, signal);
    let (name, pid) = (format!("rank {victim} ("), format!("pid {})", ranks.pid(victim)));
    for rank in (0..size).filter(|&rank| rank != victim) {
        let exit = ranks.wait(rank);
        exit.assert_error(ErrorKind::RankLost, &[&name, &pid, cause]).assert_blames(victim);
    }
}

fn reduce_for_ever(world: Group) -> Result<()> {
    let mut values = vec![0f32; parameter("COUNT")];
    world.all_reduce(&mut values, Op::Sum)?;
    println!("{READY}");
    loop {
        world.all_reduce(&mut values, Op::Sum)?;
    }
}

#[test]
fn a_rank_killed_in_a_large_call_is_named_by_all() {
    for (size, victim) in [(2, 1), (4, 0), (4, 2), (8, 0), (8, 5)] {
        let ranks = Job::new(size).env("COUNT", 4 * MIB).start(reduce_for_ever);
        assert_named_after(Signal::SIGKILL, ranks, size, victim, "died");
    }
}

#[test]
fn a_rank_killed_among_small_calls_is_named_by_all() {
    for (size, victim) in [(2, 0), (3, 1), (8, 7)] {
        let ranks = Job::new(size).env("COUNT", 2).start(reduce_for_ever);
        assert_named_after(Signal::SIGKILL, ranks, size, victim, "died");
    }
}

#[test]
fn a_rank_killed_between_calls_is_named_by_all() {
    for (size, victim, calls) in [(2, 0, 1), (4, 3, 1), (8, 0, 1), (8, 6, 0)] {
        let ranks = Job::new(size).env("VICTIM", victim).env("CALLS", calls).start(|world| {
            (0..parameter("CALLS")).try_for_each(|_| world.barrier())?;
            println!("{READY}");
            if world.rank() == parameter("VICTIM") {
                pause();
            }
            world.barrier()
        });
        assert_named_after(Signal::SIGKILL, ranks, size, victim, "died");
    }
}

/// With no limit on silence, only the end of its connections can give the rank away.
#[test]
fn a_killed_rank_is_named_although_its_child_lives_on() {
    let ranks = Job::new(4).env("RINGWAY_DEAD_AFTER", "none").start(|world| {
        check_all_reduce(&world, MIB, 0)?;
        if world.rank() == 1 && fork().is_none() {
            pause();
            std::process::exit(0);
        }
        println!("{READY}");
        loop {
            world.barrier()?;
        }
    });
    assert_named_after(Signal::SIGKILL, ranks, 4, 1, "died");
}

#[test]
fn a_stopped_rank_is_named_by_all() {
    let job = Job::new(4).env("RINGWAY_DEAD_AFTER", "3s").env("COUNT", MIB);
    assert_named_after(Signal::SIGSTOP, job.start(reduce_for_ever), 4, 2, "silent for 3s");
}

#[test]
fn a_rank_that_exits_without_closing_is_named() {
    let mut ranks = Job::new(3).start(|world| {
        world.barrier()?;
        println!("{READY}");
        if world.rank() == 1 {
            pause();
            std::process::exit(0);
        }
        world.barrier()
    });
    (0..3).for_each(|rank| ranks.wait_for(rank, READY));
    ranks.resume(1);
    for rank in [0, 2] {
        ranks.wait(rank).assert_error(ErrorKind::RankLost, &["without closing"]).assert_blames(1);
    }
}

#[test]
fn a_forked_child_that_drops_the_group_leaves_the_parent_unharmed() {
    Job::new(3).run(|world| {
        check_all_reduce(&world, 100_000, 0)?;
        let Some(child) = fork() else {
            let inert = world.barrier().is_err_and(|error| error.kind() == ErrorKind::Closed);
            drop(world);
            std::process::exit(if inert { 0 } else { 1 });
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        check_all_reduce(&world, 100_000, 1)?;
        world.close()
    });
}

#[test]
fn the_survivors_of_a_death_can_go_on_in_a_subgroup() {
    let mut ranks = Job::new(5).start(|world| {
        println!("{READY}");
        let mut values = vec![0f32; MIB];
        let error = loop {
            if let Err(error) = world.all_reduce(&mut values, Op::Sum) {
                break error;
            }
        };
        let rest: Vec<_> = (0..5).filter(|&rank| Some(rank) != error.rank()).collect();
        check_all_reduce(&world.subgroup(&rest)?, MIB, 0)
    });
    (0..5).for_each(|rank| ranks.wait_for(rank, READY));
    ranks.signal(0, Signal::SIGKILL);
    for rank in 1..5 {
        let exit = ranks.wait(rank);
        assert!(exit.status.success(), "{}", exit.stderr);
    }
}

/// Ranks 0 and 3 of 8 are not control neighbours, and all that lie between them leave.
#[test]
fn a_stopped_rank_is_named_after_all_its_neighbours_have_left() {
    let mut ranks =
        Job::new(8).env("RINGWAY_DEAD_AFTER", 3).env("RINGWAY_LOG", "debug").start(|world| {
            let pair =
                [0, 3].contains(&world.rank()).then(|| world.subgroup(&[0, 3])).transpose()?;
            world.close()?;
            pair.map_or(Ok(()), |pair| {
                loop {
                    pair.barrier()?;
                }
            })
        });
    ranks.wait_for_log(0, "control connection to rank 3");
    ranks.signal(3, Signal::SIGSTOP);
    ranks.wait(0).assert_error(ErrorKind::RankLost, &["silent"]).assert_blames(3);
}

#[test]
fn close_fails_if_a_peer_never_confirms() {
    let mut ranks = Job::new(2).env("RINGWAY_DEAD_AFTER", 3).start(|world| {
        world.all_to_all(&mut [0u8; 2])?;
        println!("{READY}");
        pause();
        world.send(&[1], 1, 0)?;
        world.close()
    });
    (0..2).for_each(|rank| ranks.wait_for(rank, READY));
    ranks.signal(1, Signal::SIGSTOP);
    waitpid(Pid::from_raw(ranks.pid(1) as i32), Some(WaitPidFlag::WUNTRACED)).unwrap();
    ranks.resume(0);
    ranks.wait(0).assert_error(ErrorKind::RankLost, &["silent"]).assert_blames(1);
}

#[test]
fn a_rank_that_runs_out_of_descriptors_is_the_one_blamed() {
    let mut ranks = Job::new(2).start(|world| {
        let mut hoard = Vec::new();
        if world.rank() == 1 {
            setrlimit(Resource::RLIMIT_NOFILE, 64, 64).unwrap();
            hoard.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
            println!("{READY}");
        } else {
            pause();
        }
        // This needs a link, and so a descriptor.
        world.all_to_all(&mut [0u8; 2])
    });
    ranks.wait_for(1, READY);
    ranks.resume(0);
    for rank in 0..2 {
        ranks.wait(rank).assert_error(ErrorKind::System, &["the limit is 64"]).assert_blames(1);
    }
}

/// Every rank waits for a message from a living rank, and no call has made a link.
#[test]
fn a_killed_rank_is_named_by_ranks_that_have_no_link_to_it() {
    for victim in [0, 5] {
        let ranks = Job::new(12).env("VICTIM", victim).start(|world| {
            println!("{READY}");
            if world.rank() == parameter("VICTIM") {
                pause();
            }
            world.recv(&mut [0u8], if world.rank() == 1 { 2 } else { 1 }, 0)
        });
        assert_named_after(Signal::SIGKILL, ranks, 12, victim, "died");
    }
}

#[test]
fn a_rank_that_leaves_while_it_is_needed_is_said_to_have_left_cleanly() {
    for (leaver, closes) in [(0, 0), (0, 1), (5, 0), (5, 1)] {
        let ranks = Job::new(8).env("LEAVER", leaver).env("CLOSES", closes).start(|world| {
            world.barrier()?;
            match (world.rank() == parameter("LEAVER"), parameter("CLOSES")) {
                (true, 0) => Ok(()),
                (true, _) => world.close(),
                (false, _) => check_all_reduce(&world, 1000, 0),
            }
        });
        let pid = format!("pid {})", ranks.pid(leaver));
        for exit in ranks.wait_for_all().iter().filter(|exit| exit.rank != leaver) {
            exit.assert_error(ErrorKind::RankLeft, &[&pid, "cleanly"]).assert_blames(leaver);
        }
    }
}
