//! Ranks that are late, busy or slow, which is not the same as dead.

use std::time::{Duration, Instant};
use std::{hint, thread};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use ringway::{ErrorKind, Group, Result};

use crate::common::job::{Job, pause};
use crate::common::survival::{go_on, report};
use crate::common::{assert_mentions, check_all_reduce};

#[test]
fn a_warning_names_the_late_ranks_with_their_last_call_and_their_work() {
    let mut ranks = Job::new(5).start(|world| {
        world.barrier()?;
        world.broadcast(&mut [0f32; 1000], 0)?;
        let busy = (world.rank() == 2).then(|| world.busy("building datasets"));
        if [2, 3].contains(&world.rank()) {
            pause();
        }
        drop(busy);
        world.barrier()
    });
    [0, 1, 4].into_iter().for_each(|rank| ranks.wait_for_log(rank, "ringway status"));
    let last = "last call #2, broadcast of 1000 f32 with root 0";
    let busy = format!("pid {}): busy with \"building datasets\"; {last}", ranks.pid(2));
    let idle = format!("pid {}): {last}", ranks.pid(3));
    [2, 3].into_iter().for_each(|rank| ranks.resume(rank));
    for exit in ranks.finish() {
        match exit.rank {
            2 | 3 => assert_eq!(exit.stderr, ""),
            _ => assert_mentions(
                exit.stderr,
                &["WARN", "barrier #3 has waited", "for ranks 2-3", &busy, &idle],
            ),
        }
    }
}

/// Rank 1 is busy for more than twice the limit, and then pauses. Rank 2 waits for it, and rank 0
/// for rank 2 in another group.
fn wait_for_a_busy_rank(world: Group) -> Result<()> {
    const LIMIT: Duration = Duration::from_secs(2);
    let pair = |ranks: [usize; 2]| world.subgroup(&ranks);
    let busy = (world.rank() == 1).then(|| world.busy("saving"));
    world.with_timeout(None).barrier()?;
    if busy.is_some() {
        thread::sleep(LIMIT * 5 / 2);
        println!("still busy");
        pause();
    }
    drop(busy);
    if world.rank() > 0 {
        pair([1, 2])?.barrier()?;
    }
    if world.rank() != 1 {
        pair([0, 2])?.barrier()?;
    }
    world.barrier()
}

#[test]
fn busy_outlasts_the_timeout_also_for_a_rank_that_waits_at_second_hand() {
    let mut ranks = Job::new(3).env("RINGWAY_TIMEOUT", "2s").start(wait_for_a_busy_rank);
    ranks.wait_for(1, "still busy");
    ranks.resume(1);
    ranks.finish();
}

#[test]
fn a_busy_rank_that_is_killed_is_named() {
    let mut ranks = Job::new(3).env("RINGWAY_TIMEOUT", "2s").start(wait_for_a_busy_rank);
    ranks.wait_for(1, "still busy");
    ranks.signal(1, Signal::SIGKILL);
    ranks.wait(2).assert_error(ErrorKind::RankLost, &["died"]).assert_blames(1);
}

#[test]
fn a_rank_that_hangs_after_its_work_is_named_and_left_out() {
    let mut ranks = Job::new(4).start(|world| {
        drop(world.busy("loading"));
        world.barrier()?;
        if world.rank() == 2 {
            pause();
            return go_on(&world);
        }
        let hurried = world.with_timeout(Duration::from_secs(3));
        report(&hurried.barrier().unwrap_err());
        go_on(&hurried)
    });
    ranks.release(&[0, 1, 3]);
    ranks.all_say([0, 1, 3], "went on");
    ranks.resume(2);
    for exit in ranks.went_on(&[0, 1, 3]) {
        exit.assert_met(ErrorKind::Timeout, Some(2), &["had not made the call", "last call #1"]);
    }
    ranks.wait(2).assert_error(ErrorKind::Excluded, &["went on without rank 2"]);
}

#[test]
fn overloaded_cores_raise_no_alarm() {
    const LENGTH: Duration = Duration::from_secs(5);
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let core = (0..CpuSet::count()).find(|&core| allowed.is_set(core).unwrap()).unwrap();
    let pin = |job: Job, rank| job.wrap(rank, &["taskset", "--cpu-list", &core.to_string()]);
    let exits = (0..8).fold(Job::new(8), pin).env("RINGWAY_DEAD_AFTER", "2s").run(|world| {
        let began = Instant::now();
        for _ in 0..3 {
            thread::spawn(move || {
                while began.elapsed() < LENGTH {
                    hint::spin_loop();
                }
            });
        }
        let mut over = [0u8];
        while over == [0] {
            check_all_reduce(&world, 100_000, 0)?;
            over = [u8::from(began.elapsed() >= LENGTH)];
            world.broadcast(&mut over, 0)?;
        }
        world.close()
    });
    exits.iter().for_each(|exit| assert_eq!(exit.stderr, "", "rank {}", exit.rank));
}
