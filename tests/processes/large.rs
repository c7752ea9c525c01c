//! Start-up over the tree, which has parents other than rank 0 from 66 ranks on.

use nix::sys::signal::Signal;
use ringway::ErrorKind;

use crate::common::check_all_reduce;
use crate::common::job::{JOINING, Job};

#[test]
fn rank_0_needs_fewer_descriptors_than_there_are_ranks() {
    let job = Job::new(300).quiet().env("RINGWAY_DEAD_AFTER", "none");
    let job = job.wrap(0, &["sh", "-c", "ulimit -n 256 && exec \"$@\"", "sh"]);
    job.run(|world| check_all_reduce(&world, 1, 0));
}

#[test]
fn every_rank_names_the_one_that_is_missing_or_has_died_or_differs() {
    const SIZE: usize = 90;
    for (case, kind, words) in [
        ("missing", ErrorKind::Timeout, "waiting for rank 77"),
        ("differs", ErrorKind::Mismatch, "ranks differ on RINGWAY_ALGO"),
        ("dies", ErrorKind::RankLost, "was lost during start-up"),
    ] {
        let mut job = Job::new(SIZE).quiet();
        job = match case {
            "missing" => job.rank_env(88, "RINGWAY_INIT_TIMEOUT", "5s"),
            "differs" => job.rank_env(77, "RINGWAY_ALGO", "ring"),
            _ => job,
        };
        let mut ranks = job.prepare(|_| panic!("the job has started"));
        let mut others = Vec::from_iter((0..SIZE).filter(|&rank| rank != 77));
        others.iter().for_each(|&rank| ranks.spawn(rank));
        others.iter().for_each(|&rank| ranks.wait_for(rank, JOINING));
        match case {
            "differs" => ranks.spawn(77),
            "dies" => {
                // Its warning shows that its parent has passed the coordinator's answer on to it.
                ranks.wait_for_log(89, "for rank 77");
                ranks.signal(others.pop().unwrap(), Signal::SIGKILL);
            }
            _ => {}
        }
        others.into_iter().for_each(|rank| _ = ranks.wait(rank).assert_error(kind, &[words]));
    }
}

#[test]
fn a_rank_below_a_parent_blames_a_stopped_rank_0_and_not_that_parent() {
    let job = Job::new(90).quiet().env("RINGWAY_INIT_TIMEOUT", "20s");
    let mut ranks = job.prepare(|_| panic!("the job has started"));
    (0..88).for_each(|rank| ranks.spawn(rank));
    (0..88).for_each(|rank| ranks.wait_for(rank, JOINING));
    // It comes last, and so gets a place far from rank 0. Rank 89 never comes.
    ranks.spawn(88);
    ranks.wait_for_log(0, "start-up has waited");
    ranks.signal(0, Signal::SIGSTOP);
    ranks.wait(88).assert_error(ErrorKind::Timeout, &["rank 0"]);
}
