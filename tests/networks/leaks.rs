//! Groups that come and go leave nothing behind.

use std::process::id;

use ringway::{Group, Result};

use crate::common::job::Job;
use crate::common::{check_float_sum, process, wait_until};

const ROUNDS: usize = 1000;
/// Enough for the allocator's arenas and the cache of thread stacks to fill.
const WARM_UP: usize = 50;
/// A leak of half a KiB a round exceeds this.
const SLACK_KIB: usize = 400;

#[test]
fn a_thousand_worlds_leave_nothing_behind() {
    // Otherwise glibc raises the threshold, and keeps or returns a freed block of 2 MiB as chance has it.
    Job::new(3).env("MALLOC_MMAP_THRESHOLD_", 128 << 10).run(|first| {
        drop(first);
        assert_no_leak(|| check_float_sum(&Group::from_env()?, 100))
    });
}

#[test]
fn a_thousand_subgroups_leave_nothing_behind() {
    Job::new(3).run(|world| {
        // Links are made late. Otherwise the first rank to reach the last barrier would add one.
        world.barrier()?;
        let before = process::status(id(), "Threads");
        assert_no_leak(|| check_float_sum(&world.subgroup(&[2, 0, 1])?, 100))?;
        let _held = world.subgroup(&[2, 0, 1])?;
        assert_eq!(process::status(id(), "Threads"), before, "a subgroup has a thread");
        // A rank that left would close connections that the others are counting.
        world.barrier()
    });
}

fn assert_no_leak(round: impl Fn() -> Result<()>) -> Result<()> {
    (0..WARM_UP).try_for_each(|_| round())?;
    let (descriptors, threads) = (process::descriptors(id()), process::status(id(), "Threads"));
    let memory_kib = process::status(id(), "RssAnon");
    (0..ROUNDS).try_for_each(|_| round())?;
    let now = process::descriptors(id());
    assert_eq!(now.len(), descriptors.len(), "{descriptors:?} became {now:?}");
    // The kernel counts a thread for a moment after it has been joined.
    wait_until("the threads have ended", || process::status(id(), "Threads") <= threads);
    let grown_kib = process::status(id(), "RssAnon").saturating_sub(memory_kib);
    println!("grew by {grown_kib} KiB");
    assert!(grown_kib <= SLACK_KIB, "{ROUNDS} groups left {grown_kib} KiB behind");
    Ok(())
}
