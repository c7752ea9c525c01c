//! Newcomers that are lost on their way in, or that come early.

use nix::sys::signal::Signal;

use crate::common::job::{JOINING, Job, pause};
use crate::common::{check_all_reduce, wait_until};

#[test]
fn a_newcomer_that_stops_or_dies_once_it_is_counted_costs_only_the_attempt() {
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        let job = Job::new(3).env("WORLD_SIZE", 2).env("RINGWAY_TOKEN", "secret");
        let job = job.rank_env(2, "WORLD_SIZE", 3);
        let contact = format!("localhost:{}", job.port());
        let mut ranks = job.rank_env(2, "RINGWAY_JOIN", contact).prepare(|group| {
            println!("started");
            wait_until("the newcomer waits", || group.waiting().unwrap() == 1);
            println!("counted");
            pause();
            let grown = group.admit()?;
            assert_eq!((grown.group.size(), grown.newcomers, grown.lost), (2, vec![], vec![]));
            check_all_reduce(&grown.group, 1000, 0)
        });
        (0..2).for_each(|rank| ranks.spawn(rank));
        ranks.wait_for(0, "started");
        ranks.spawn(2);
        (0..2).for_each(|rank| ranks.wait_for(rank, "counted"));
        ranks.signal(2, signal);
        (0..2).for_each(|rank| ranks.resume(rank));
        (0..2).for_each(|rank| assert!(ranks.wait(rank).status.success()));
    }
}

#[test]
fn a_rank_that_is_restarted_before_the_job_has_met_goes_to_the_rendezvous() {
    let free = Job::new(1);
    let job =
        Job::new(2).env("RINGWAY_TOKEN", "secret").rank_env(0, "RINGWAY_OWN_PORT", free.port());
    let mut ranks = job
        .rank_env(1, "RINGWAY_JOIN", format!("localhost:{}", free.port()))
        .prepare(|world| world.barrier());
    ranks.spawn(0);
    ranks.wait_for(0, JOINING);
    ranks.spawn(1);
    ranks.finish();
}
