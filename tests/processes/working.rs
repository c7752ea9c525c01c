//! Jobs in which nothing goes wrong.

use ringway::{Group, Result};

use crate::common::job::{JOINING, Job};
use crate::common::{ALGORITHMS, check_all_reduce, check_broadcast};

fn every_collective(world: Group) -> Result<()> {
    assert_eq!(world.member(world.rank()).unwrap().pid(), std::process::id());
    for (iteration, count) in [0, 1, world.size() - 1, 4099, 1_000_003].into_iter().enumerate() {
        check_all_reduce(&world, count, iteration)?;
        check_broadcast(&world, count, iteration % world.size())?;
        world.barrier()?;
    }
    world.close()
}

#[test]
fn worlds_of_several_sizes_work_without_a_warning() {
    for size in [1, 2, 3, 4, 8] {
        for exit in Job::new(size).run(every_collective) {
            assert_eq!(exit.stderr, "");
        }
    }
}

#[test]
fn every_algorithm_can_be_chosen_by_name() {
    for (_, name) in ALGORITHMS {
        Job::new(3).env("RINGWAY_ALGO", name).run(every_collective);
    }
}

#[test]
fn ranks_start_in_any_order() {
    for order in [[3, 2, 1, 0], [2, 0, 3, 1]] {
        let mut ranks = Job::new(4).prepare(every_collective);
        for rank in order {
            ranks.spawn(rank);
            ranks.wait_for(rank, JOINING);
        }
        ranks.finish();
    }
}

#[test]
fn what_a_root_sent_survives_its_exit() {
    Job::new(5).run(|world| check_broadcast(&world, 1_000_003, 0));
}

#[test]
fn values_are_taken_as_people_type_them() {
    Job::new(2)
        .rank_env(0, "RINGWAY_ALGO", " Ring\r")
        .wrap(1, &["env", "RINGWAY_ALGO=\"ring\""])
        .env("RINGWAY_TIMEOUT", "NONE")
        .env("RINGWAY_DEAD_AFTER", "60")
        .env("RINGWAY_TRANSPORT", "shm, TCP,")
        .env("RINGWAY_INIT_TIMEOUT", "")
        .run(|world| world.barrier());
}
