//! The survivors of a failure agree on a new group.

use nix::sys::signal::Signal;
use ringway::{ErrorKind, Group, Result};

use crate::common::check_all_reduce;
use crate::common::job::{Job, Ranks, pause};
use crate::common::survival::{go_on, report, survive, work_until_failure};

fn kill_when_ready(mut ranks: Ranks, size: usize, victims: &[usize]) -> Ranks {
    ranks.all_say(0..size, "ready");
    victims.iter().for_each(|&victim| ranks.signal(victim, Signal::SIGKILL));
    ranks
}

#[test]
fn the_others_go_on_without_rank_0() {
    let mut ranks = kill_when_ready(Job::new(5).start(survive), 5, &[0]);
    ranks.release(&[1, 2, 3, 4]);
    for exit in ranks.went_on(&[1, 2, 3, 4]) {
        exit.assert_met(ErrorKind::RankLost, Some(0), &["died"]);
    }
}

/// Rank 4 holds the shrink up, until the warning shows that it is well under way.
#[test]
fn a_shrink_names_whom_it_waits_for_and_survives_the_death_of_its_leader() {
    let mut ranks = kill_when_ready(Job::new(6).start(survive), 6, &[5]);
    ranks.release(&[0, 1, 2, 3]);
    (0..4).for_each(|rank| ranks.wait_for_log(rank, "s for rank 4 ("));
    ranks.signal(0, Signal::SIGKILL);
    ranks.release(&[4]);
    ranks.went_on(&[1, 2, 3, 4]);
}

#[test]
fn a_shrink_survives_the_death_of_a_rank_that_it_waits_for() {
    let mut ranks = kill_when_ready(Job::new(5).start(survive), 5, &[1]);
    ranks.release(&[0, 2, 4]);
    ranks.signal(3, Signal::SIGKILL);
    ranks.went_on(&[0, 2, 4]);
}

#[test]
fn any_number_go_on_if_their_host_has_seen_the_others_exit() {
    let cases: [(usize, &[usize]); 4] =
        [(2, &[1]), (2, &[0]), (4, &[0, 3]), (8, &[0, 1, 2, 3, 4, 6, 7])];
    for (size, victims) in cases {
        let mut ranks = kill_when_ready(Job::new(size).start(survive), size, victims);
        let rest: Vec<_> = (0..size).filter(|rank| !victims.contains(rank)).collect();
        ranks.release(&rest);
        ranks.went_on(&rest);
    }
}

#[test]
fn otherwise_it_takes_more_than_half_or_half_with_the_lowest_rank() {
    for (sleeper, is_enough) in [(1, true), (0, false)] {
        let mut ranks =
            kill_when_ready(Job::new(2).env("RINGWAY_DEAD_AFTER", "2s").start(survive), 2, &[]);
        ranks.signal(sleeper, Signal::SIGSTOP);
        ranks.release(&[1 - sleeper]);
        let exit = ranks.wait(1 - sleeper);
        if is_enough {
            assert!(exit.status.success(), "{}", exit.stderr);
        } else {
            exit.assert_error(ErrorKind::Excluded, &["too few", "missing: rank 0"]);
        }
    }
}

#[test]
fn a_stopped_rank_that_wakes_is_excluded_and_disturbs_nobody() {
    // It wakes before the others shrink, or while they use the new group.
    for (sleeper, early) in [(0, false), (2, true)] {
        let mut ranks = Job::new(4).env("RINGWAY_DEAD_AFTER", "2s").start(|world| {
            work_until_failure(&world);
            let group = world.shrink()?.group;
            check_all_reduce(&group, 1000, 0)?;
            println!("shrunk to {}", group.size());
            pause();
            check_all_reduce(&group, 100_000, 1)?;
            group.close()
        });
        let rest: Vec<_> = (0..4).filter(|&rank| rank != sleeper).collect();
        ranks.all_say(0..4, "ready");
        ranks.signal(sleeper, Signal::SIGSTOP);
        ranks.all_say(rest.clone(), "paused");
        let shrink = |ranks: &mut Ranks| {
            ranks.release(&rest);
            ranks.all_say(rest.clone(), "shrunk to 3");
        };
        if !early {
            shrink(&mut ranks);
        }
        ranks.signal(sleeper, Signal::SIGCONT);
        ranks.release(&[sleeper]);
        let woken = ranks.wait(sleeper);
        woken.assert_met(ErrorKind::RankLost, Some(sleeper), &[]);
        woken.assert_error(ErrorKind::Excluded, &["given up for dead"]);
        if early {
            shrink(&mut ranks);
        }
        rest.iter().for_each(|&rank| ranks.resume(rank));
        for exit in ranks.finish() {
            exit.assert_met(ErrorKind::RankLost, Some(sleeper), &["silent for 2s"]);
        }
    }
}

#[test]
fn every_survivor_learns_how_far_each_one_got() {
    /// The root of a small broadcast does not wait, so it gets two calls ahead.
    fn body(world: Group) -> Result<()> {
        world.broadcast(&mut [0u8], 1)?;
        world.barrier()?;
        if world.rank() == 1 {
            (0..2).try_for_each(|_| world.broadcast(&mut [0u8], 1))?;
        }
        println!("ready");
        report(&world.recv(&mut [0u8], (world.rank() + 1) % 4, 0).unwrap_err());
        let survivors = world.shrink()?.survivors;
        let found: Vec<_> = survivors.iter().map(|one| (one.old_rank, one.completed)).collect();
        assert_eq!(found, [(0, 2), (1, 4), (3, 2)]);
        Ok(())
    }
    let mut ranks = kill_when_ready(Job::new(4).start(body), 4, &[2]);
    ranks.wait(2);
    ranks.release(&[0, 1, 3]);
    ranks.finish();
}

#[test]
fn a_subgroup_shrinks_in_its_own_order_while_another_carries_on() {
    let ranks = Job::new(6).start(|world| {
        if [0, 2].contains(&world.rank()) {
            let bystanders = world.subgroup(&[0, 2])?;
            println!("ready");
            pause();
            return check_all_reduce(&bystanders, 1000, 0);
        }
        survive(world.subgroup(&[5, 3, 1, 4])?)
    });
    let mut ranks = kill_when_ready(ranks, 6, &[3]);
    ranks.wait(3);
    ranks.release(&[5, 1, 4]);
    for exit in ranks.went_on(&[5, 1, 4]) {
        exit.assert_met(ErrorKind::RankLost, Some(3), &[]);
    }
    [0, 2].into_iter().for_each(|rank| ranks.resume(rank));
    ranks.finish();
}

#[test]
fn a_group_shrinks_only_once_and_its_successor_can_shrink_in_turn() {
    let ranks = Job::new(4).start(|world| {
        work_until_failure(&world);
        let group = world.shrink()?.group;
        assert_eq!(world.shrink().unwrap_err().kind(), ErrorKind::Argument);
        assert_eq!(world.barrier().unwrap_err().rank(), Some(3));
        check_all_reduce(&group, 1000, 0)?;
        println!("shrunk");
        let error = group.recv(&mut [0u8], (group.rank() + 1) % 3, 0).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::RankLost, Some(0)), "{error}");
        go_on(&group)
    });
    let mut ranks = kill_when_ready(ranks, 4, &[3]);
    ranks.release(&[0, 1, 2]);
    ranks.all_say(0..3, "shrunk");
    ranks.signal(0, Signal::SIGKILL);
    ranks.went_on(&[1, 2]);
}
