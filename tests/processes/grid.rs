//! Six ranks in two rows and three columns, of which rank 5 dies. Ranks 0 and 1 share neither with it.

use std::process;

use nix::sys::signal::Signal;
use ringway::{Error, ErrorKind, Group, Op, Result};

use crate::common::job::{Job, Ranks, parameter, pause};
use crate::common::survival::members;
use crate::common::{assert_mentions, check_all_reduce};

const VICTIM: usize = 5;

/// Works in its row and its column until a call fails.
fn work(world: &Group) -> Result<(Error, [Group; 2])> {
    let groups = [world.split(world.rank() / 3, 0)?, world.split(world.rank() % 3, 0)?];
    world.barrier()?;
    println!("ready");
    let mut calls = groups.iter().cycle().map(|group| group.all_reduce(&mut [0f32; 100], Op::Sum));
    Ok((calls.find_map(Result::err).unwrap(), groups))
}

fn kill_the_victim(mut ranks: Ranks) -> Ranks {
    ranks.all_say(0..6, "ready");
    ranks.signal(VICTIM, Signal::SIGKILL);
    ranks.wait(VICTIM);
    ranks
}

#[test]
fn all_name_the_first_cause_however_the_others_leave() {
    for way in ["return", "exit", "panic", "close", "abort"].into_iter().enumerate() {
        println!("{way:?}");
        let ranks = Job::new(6).env("WAY", way.0).start(|world| {
            let (error, groups) = work(&world)?;
            println!("met {:?} of {:?}: {error}", error.kind(), error.rank());
            match parameter("WAY") {
                0 => return Ok(()),
                1 => process::exit(0),
                2 => panic!("on purpose"),
                3 => drop(groups),
                _ => groups.iter().for_each(|group| group.abort(&error)),
            }
            // These stay until all have had their error.
            world.subgroup(&[0, 1, 2, 3, 4]).and_then(|living| living.barrier())
        });
        for exit in kill_the_victim(ranks).wait_for_all() {
            exit.assert_met(ErrorKind::RankLost, Some(VICTIM), &["rank 5 (", "died"]);
        }
    }
}

#[test]
fn shrinking_the_world_wakes_the_ranks_that_wait_in_its_subgroups() {
    let ranks = Job::new(6).start(|world| {
        let idle = (world.rank() < 2).then(|| world.subgroup(&[0, 1])).transpose()?;
        let (error, _groups) = work(&world)?;
        let shrunk = world.shrink()?;
        assert_eq!((error.kind(), error.rank()), (ErrorKind::RankLost, Some(VICTIM)), "{error}");
        assert_eq!((members(&shrunk.group), shrunk.lost), (vec![0, 1, 2, 3, 4], vec![VICTIM]));
        check_all_reduce(&shrunk.group.split(world.rank() / 3, 0)?, 1000, 0)?;
        idle.iter().try_for_each(|idle| check_all_reduce(idle, 1000, 0))?;
        shrunk.group.barrier()
    });
    kill_the_victim(ranks).finish();
}

#[test]
fn a_rank_that_has_recovered_answers_for_its_own_leaving() {
    let ranks = Job::new(6).start(|world| {
        work(&world)?;
        let group = world.shrink()?.group;
        group.barrier()?;
        if group.rank() == 3 { Ok(()) } else { group.barrier() }
    });
    for exit in kill_the_victim(ranks).wait_for_all().iter().filter(|exit| exit.rank != 3) {
        exit.assert_error(ErrorKind::RankLeft, &["left cleanly"]).assert_blames(3);
    }
}

#[test]
fn the_culprit_of_a_second_death_is_found_in_the_shrunk_group() {
    let mut ranks = Job::new(5).start(|world| {
        let mut group = world.clone();
        for victim in [0, 3] {
            group.barrier()?;
            println!("ready for {victim}");
            let error = std::iter::repeat_with(|| group.barrier()).find_map(Result::err).unwrap();
            let culprit = error.culprit().unwrap();
            assert_eq!((Some(culprit), error.rank()), (world.member(victim), Some(victim)));
            assert_eq!(group.world_member(victim), Some(culprit));
            assert_mentions(&error, &[&culprit.to_string()]);
            let (number, shrunk) = (group.rank_of(culprit), group.shrink()?);
            assert_eq!(
                (Vec::from_iter(number), shrunk.group.rank_of(culprit)),
                (shrunk.lost, None)
            );
            group = shrunk.group;
        }
        group.barrier()
    });
    for (victim, first) in [(0, 0), (3, 1)] {
        ranks.all_say(first..5, &format!("ready for {victim}"));
        ranks.signal(victim, Signal::SIGKILL);
        ranks.wait(victim);
    }
    ranks.finish();
}

#[test]
fn shrinking_a_successor_wakes_the_subgroups_of_the_group_before_it() {
    Job::new(3).run(|world| {
        let pair = (world.rank() < 2).then(|| world.subgroup(&[0, 1])).transpose()?;
        let group = world.shrink()?.group;
        // A quicker rank's second shrink may already fail this.
        group.barrier().err().inspect(|error| assert_mentions(error, &["is shrinking the group"]));
        if world.rank() == 0 {
            assert_mentions(pair.as_ref().unwrap().barrier().unwrap_err(), &["being shrunk"]);
        }
        check_all_reduce(&group.shrink()?.group, 1000, 0)
    });
}

#[test]
fn a_peer_in_the_region_is_missed_although_all_its_neighbours_die_with_it() {
    let mut ranks = Job::new(6).start(|world| {
        println!("ready");
        pause();
        world.subgroup(&[1, 4])?.barrier()
    });
    ranks.all_say(0..6, "ready");
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        [0, 2, 3, 5, 4].into_iter().for_each(|rank| ranks.signal(rank, signal));
    }
    ranks.resume(1);
    ranks.wait(1).assert_error(ErrorKind::RankLost, &["rank 4 ("]);
}
