//! A newcomer that is lost on its way in.

use nix::sys::signal::Signal;

use crate::common::job::{Job, pause};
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
