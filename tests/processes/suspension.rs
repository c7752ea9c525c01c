//! Ranks that are stopped and continued, as by Ctrl-Z or `scontrol suspend`.

use std::process::exit;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use ringway::{ErrorKind, Group, Result};
use ringway_base::clock;

use crate::common::job::{Job, Ranks, pause};
use crate::common::{check_all_reduce, process, wait_until};

const TIMEOUT: Duration = Duration::from_secs(5);
const STOP: Duration = Duration::from_secs(6);
/// How long the last rank stays away after the stop, so that a deadline that has passed can fire.
const LATENESS: Duration = Duration::from_millis(1500);

fn job(size: usize) -> Job {
    let timeout = format!("{}s", TIMEOUT.as_secs());
    Job::new(size).env("RINGWAY_TIMEOUT", &timeout).env("RINGWAY_INIT_TIMEOUT", &timeout)
}

/// Returns when all threads of the rank have stopped.
fn stop(ranks: &Ranks, rank: usize) {
    ranks.signal(rank, Signal::SIGSTOP);
    let status = waitpid(Pid::from_raw(ranks.pid(rank) as i32), Some(WaitPidFlag::WUNTRACED));
    assert!(matches!(status, Ok(WaitStatus::Stopped(..))), "{status:?}");
}

fn suspend(ranks: &Ranks, which: &[usize], length: Duration) {
    which.iter().for_each(|&rank| stop(ranks, rank));
    thread::sleep(length);
    which.iter().for_each(|&rank| ranks.signal(rank, Signal::SIGCONT));
}

/// The last rank pauses before a barrier. The others print how long they spent in it.
fn wait_for_the_last_rank(world: Group) -> Result<()> {
    world.barrier()?;
    if world.rank() + 1 == world.size() {
        println!("ready");
        pause();
    }
    let (began, barrier) = (Instant::now(), world.start().barrier());
    println!("ready");
    let outcome = barrier.wait();
    println!("waited {}", began.elapsed().as_millis());
    outcome?;
    check_all_reduce(&world, 1000, 0)?;
    world.close()
}

#[test]
fn a_job_that_is_stopped_in_a_call_for_longer_than_its_timeout_finishes() {
    let mut ranks = job(3).env("RINGWAY_DEAD_AFTER", "4s").start(wait_for_the_last_rank);
    (0..3).for_each(|rank| ranks.wait_for(rank, "ready"));
    suspend(&ranks, &[0, 1, 2], STOP);
    thread::sleep(LATENESS);
    ranks.resume(2);
    ranks.finish().iter().for_each(|exit| assert_eq!(exit.stderr, "", "rank {}", exit.rank));
}

#[test]
fn a_job_that_is_stopped_in_start_up_for_longer_than_its_timeout_finishes() {
    // It also outlasts the first warning, and the limit on one request to the store.
    const STOP: Duration = Duration::from_secs(11);
    let mut ranks = job(3).prepare(|world| check_all_reduce(&world, 1000, 0));
    (0..2).for_each(|rank| ranks.spawn(rank));
    wait_until("rank 1 has dialled the rendezvous", || {
        process::remote_ports(ranks.pid(1)).contains(&ranks.master_port(1))
    });
    suspend(&ranks, &[0, 1], STOP);
    thread::sleep(LATENESS);
    ranks.spawn(2);
    ranks.finish().iter().for_each(|exit| assert_eq!(exit.stderr, "", "rank {}", exit.rank));
}

#[test]
fn a_call_times_out_after_a_stop_when_it_has_run_for_its_timeout() {
    const MOST_THAT_COUNTS: Duration = Duration::from_millis(400);
    let mut ranks = job(2).start(wait_for_the_last_rank);
    (0..2).for_each(|rank| ranks.wait_for(rank, "ready"));
    suspend(&ranks, &[0, 1], STOP);
    let exit = ranks.wait(0);
    exit.assert_error(ErrorKind::Timeout, &["had not made the call"]).assert_blames(1);
    let waited = exit.stdout.lines().find_map(|line| line.strip_prefix("waited ")).unwrap();
    let waited = Duration::from_millis(waited.parse().unwrap());
    assert!(waited >= TIMEOUT + STOP - MOST_THAT_COUNTS, "{waited:?}");
}

#[test]
fn a_rank_that_runs_meanwhile_times_out_and_names_the_stopped_one() {
    let mut ranks = job(2).env("RINGWAY_DEAD_AFTER", "none").start(wait_for_the_last_rank);
    (0..2).for_each(|rank| ranks.wait_for(rank, "ready"));
    stop(&ranks, 1);
    let named = format!("pid {}): no answer, so stopped", ranks.pid(1));
    ranks.wait(0).assert_error(ErrorKind::Timeout, &["waiting for rank 1", &named]);
}

/// Whether a second that passes with no reading of the clock counts in full.
fn a_second_counts() -> bool {
    let began = clock::now();
    thread::sleep(Duration::from_secs(1));
    clock::since(began) >= Duration::from_secs(1)
}

#[test]
fn the_clock_runs_on_without_a_control_thread_in_a_forked_child_and_after_closing() {
    job(2).run(|world| {
        let Some(child) = process::fork() else { exit(i32::from(!a_second_counts())) };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        world.close()?;
        assert!(a_second_counts());
        Ok(())
    });
}
