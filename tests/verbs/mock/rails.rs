//! Links over several ports.

use ringway::{Group, Op, OutOfPlace, Result};

use super::hosts::{Host, job, lacks_locked_memory, rails, shown, sum_and_show};
use crate::common::every::check_every_collective;
use crate::common::job::pause;
use crate::common::{assert_mentions, assert_same, sum_of_words, words};

#[test]
fn eight_separate_rails_whose_names_are_shifted_share_the_data_evenly() {
    if lacks_locked_memory() {
        return;
    }
    let hosts = [Host::with_rails(1, 0..8), Host::with_rails(2, (1..8).chain([0]))];
    let exits = job(&hosts.each_ref()).run(sum_and_show);
    let rail =
        |slot| format!("mlx5_{slot}:1 LID 10{slot} -> mlx5_{}:1 LID 20{slot}", (slot + 1) % 8);
    assert_eq!(shown(&exits[0].stdout), Vec::from_iter((0..8).map(rail)));
    assert_eq!(hosts[0].log("connect").len(), 8, "a pair of ports was tried in vain");
    for slot in 0..8 {
        let bytes = hosts[1].received(|device, _| device == format!("mlx5_{slot}"));
        let percent = 100 * bytes / hosts[1].received(|_, _| true);
        assert!((11..=13).contains(&percent), "{percent}% came to mlx5_{slot}");
    }
}

#[test]
fn every_collective_works_over_three_rails() {
    if lacks_locked_memory() {
        return;
    }
    let hosts = [1, 2, 3].map(|number| Host::with_rails(number, 0..3));
    job(&hosts.each_ref()).run(|world| {
        for block in [1, 5003, 60_001] {
            check_every_collective(&world, block, |values| values)?;
        }
        assert_eq!(rails(&world, (world.rank() + 1) % 3)?.len(), 3);
        world.barrier()?;
        world.close()
    });
}

#[test]
fn crossed_cables_are_searched_once_for_a_pair_of_hosts_and_no_device_is_opened_again() {
    if lacks_locked_memory() {
        return;
    }
    let (near, far) = (Host::with_rails(1, 0..2), Host::with_rails(2, 0..2));
    (0..2).for_each(|slot| _ = far.adapter(&format!("mlx5_{slot}")).set("switch", 1 - slot));
    let mut ranks = job(&[&near, &far, &far]).start(|world| {
        for peer in (1..3).filter(|&peer| [0, peer].contains(&world.rank())) {
            pause();
            let other = peer - world.rank();
            world.send(&[1u8], other, 0)?;
            world.recv(&mut [0u8], other, 0)?;
            println!("linked to {other} over {:?}", rails(&world, other)?);
        }
        pause();
        world.close()
    });
    let connections = [1, 2].map(|peer| {
        [0, peer].into_iter().for_each(|rank| ranks.resume(rank));
        ranks
            .wait_for(0, &format!("linked to {peer} over [\"mlx5_0:1 LID 100 -> mlx5_1:1 LID 201"));
        near.log("connect").len()
    });
    assert_eq!(connections, [6, 8], "two guesses, a search of two and two rails; then two rails");
    assert_eq!(near.log("open").len(), 2);
    (0..3).for_each(|rank| ranks.resume(rank));
    ranks.finish();
}

#[test]
fn hosts_on_different_fabrics_use_the_network_that_they_share() {
    let hosts = [1, 2].map(|number| {
        let host = Host::new(number);
        (0..8).for_each(|slot| {
            _ = host.infiniband(&format!("mlx5_{slot}"), slot).set("switch", number)
        });
        host.roce("mlx5_8", 8).set("ports/1/rate", "25 Gb/sec (1X EDR)");
        host
    });
    let exits = job(&hosts.each_ref()).run(sum_and_show);
    assert_eq!(shown(&exits[0].stdout), ["mlx5_8:1 127.0.0.1 -> mlx5_8:1 127.0.0.1"]);
}

/// Checks sums into registered memory, and says whenever the number of rails changes. It ends once it has had fewer
/// than four, and has four again.
fn sum_until_the_rails_are_back(world: Group) -> Result<()> {
    const COUNT: usize = 150_000;
    let (mut sum, mut counts) = (world.register(vec![0u32; COUNT]), vec![]);
    for round in 0.. {
        let values = words(world.rank(), COUNT, round);
        world.all_reduce(&mut OutOfPlace(&values, &mut sum), Op::Sum)?;
        assert_same(&sum, &sum_of_words(2, COUNT, round), "the sum");
        let count = rails(&world, 1 - world.rank())?.len();
        if count > 0 && counts.last() != Some(&count) {
            println!("{count} rails");
            counts.push(count);
        }
        let mut is_back = [u8::from(counts.len() > 1 && count == 4)];
        world.all_reduce(&mut is_back, Op::Min)?;
        if is_back == [1] {
            break;
        }
    }
    world.close()
}

#[test]
fn a_link_does_without_ports_that_go_down_and_takes_them_back() {
    if lacks_locked_memory() {
        return;
    }
    let hosts = [1, 2].map(|number| Host::with_rails(number, 0..4));
    let set_state =
        |state| ["mlx5_1", "mlx5_2"].map(|name| hosts[1].adapter(name).set("ports/1/state", state));
    let mut ranks = job(&hosts.each_ref()).start(sum_until_the_rails_are_back);
    ranks.wait_for(0, "4 rails");
    set_state("1: DOWN");
    (0..2).for_each(|rank| ranks.wait_for(rank, "2 rails"));
    set_state("4: ACTIVE");
    let warnings = ["rail over mlx5_1:1 has failed", "rail over mlx5_2:1 has failed"];
    assert_mentions(&ranks.finish()[0].stderr, &warnings);
}

#[test]
fn a_rail_that_is_dead_from_the_start_is_warned_of_and_taken_up_once_it_works() {
    if lacks_locked_memory() {
        return;
    }
    let hosts = [1, 2].map(|number| Host::with_rails(number, 0..4));
    hosts[1].adapter("mlx5_1").set("switch", "none");
    let mut ranks = job(&hosts.each_ref()).start(sum_until_the_rails_are_back);
    (0..2).for_each(|rank| ranks.wait_for(rank, "3 rails"));
    hosts[1].adapter("mlx5_1").set("switch", 1);
    assert_mentions(
        &ranks.finish()[0].stderr,
        &["mlx5_1:1 LID 101 -> mlx5_1:1 LID 201", "does not work"],
    );
}
