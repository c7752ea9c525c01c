//! Ranks with no path between them work through ranks that reach both.

use nix::sys::signal::Signal;
use ringway::{ErrorKind, Group, Op, Result};

use crate::checks::{
    BYTES, assert_carried, cluster, nodes, on_lan, only_the_rendezvous, sum, world_and_halves,
};
use crate::common::job::{Job, pause};
use crate::common::{MIB, assert_mentions, check_float_sum, process};
use crate::lab::{Host, Lab};

/// Rank 0 is on `gateway`, which alone has an interface in each partition. Odd ranks are in the west.
fn through_a_gateway(size: usize, east_mbps: Option<u32>) -> Option<(Lab, Job)> {
    let gateway = Host::new("gateway").nic("west", "west", "10.1.0.100/24");
    let gateway = gateway.nic("east", "east", "10.0.0.100/24");
    let mut hosts = vec![east_mbps.into_iter().fold(gateway, Host::rate)];
    let mut names = vec!["gateway".to_owned()];
    for rank in 1..size {
        let partition = ["east", "west"][rank % 2];
        names.push(format!("{partition}{rank}"));
        hosts.push(Host::new(&names[rank]).nic(
            "eth0",
            partition,
            format!("10.{}.0.{rank}/24", rank % 2),
        ));
    }
    let lab = Lab::new(hosts)?;
    let dial_west = |job: Job, rank| job.rank_env(rank, "MASTER_ADDR", "10.1.0.100");
    let job = (1..size).step_by(2).fold(lab.job("10.0.0.100", &names), dial_west);
    Some((lab, job))
}

#[test]
fn partitions_work_through_a_gateway_and_a_warning_says_so() {
    let Some((lab, job)) = through_a_gateway(5, None) else { return };
    let exits = job.run(world_and_halves);
    assert_mentions(&exits[0].stderr, &["WARN", "relay", "through rank 0 (gateway"]);
    assert_carried(&lab, "gateway", "west");
    assert_carried(&lab, "gateway", "east");
}

#[test]
fn a_chain_of_two_relays_joins_its_ends() {
    // node0 - node1 - node2 - node3, and a network for all that passes only the rendezvous.
    let Some(lab) = cluster(4, |host, n| {
        let link = |host: Host, (nic, net)| {
            host.nic(nic, &format!("net{net}"), format!("10.{net}.0.{n}/24"))
        };
        let host = on_lan(host, n).filter("input", only_the_rendezvous("eth0"));
        [("left", n), ("right", n + 1)].into_iter().fold(host, link)
    }) else {
        return;
    };
    let exits = lab.job("10.0.0.1", &nodes(4)).env("RINGWAY_LOG", "info").run(|world| {
        if [0, 3].contains(&world.rank()) {
            sum(&world.subgroup(&[0, 3])?)?;
        }
        world.barrier()?;
        check_float_sum(&world, 1000)
    });
    let logs = [&*exits[0].stderr, &exits[3].stderr].concat();
    let chains = ["through rank 1 and rank 2", "through rank 2 and rank 1"];
    assert!(chains.iter().any(|chain| logs.contains(chain)), "{logs}");
    for relay in ["node1", "node2"] {
        assert_carried(&lab, relay, "left");
        assert_carried(&lab, relay, "right");
    }
}

#[test]
fn a_relay_in_no_call_passes_a_large_transfer_in_bounded_memory() {
    const LARGE: usize = 64 * MIB;
    // The far side is the slower, so a relay that read all it could would have to keep it.
    let Some((lab, job)) = through_a_gateway(3, Some(500)) else { return };
    let mut ranks = job.start(|world| {
        println!("joined");
        pause();
        if world.rank() > 0 {
            check_float_sum(&world.subgroup(&[1, 2])?, LARGE / size_of::<f32>())?;
            println!("summed");
        }
        world.barrier()
    });
    ranks.wait_for(0, "joined");
    let before = process::status(ranks.pid(0), "VmHWM");
    (1..3).for_each(|rank| ranks.resume(rank));
    (1..3).for_each(|rank| ranks.wait_for(rank, "summed"));
    let grown_kib = process::status(ranks.pid(0), "VmHWM").saturating_sub(before);
    assert!(grown_kib < 4 << 10, "the relay grew by {grown_kib} KiB");
    assert!(lab.traffic("gateway", "east").sent >= LARGE);
    ranks.resume(0);
    ranks.finish();
}

#[test]
fn a_relay_that_finishes_first_stays_for_the_others() {
    let Some((_lab, job)) = through_a_gateway(3, None) else { return };
    let mut ranks = job.start(|world| {
        if world.rank() == 0 {
            println!("closing");
            return world.close();
        }
        pause();
        sum(&world.subgroup(&[1, 2])?)
    });
    ranks.wait_for(0, "closing");
    (1..3).for_each(|rank| ranks.resume(rank));
    ranks.finish();
}

#[test]
fn a_killed_relay_is_named_by_all() {
    fn reduce_without_the_relay(world: Group) -> Result<()> {
        if world.rank() == 0 {
            pause();
            return Ok(());
        }
        let rest = world.subgroup(&[1, 2, 3, 4])?;
        sum(&rest)?;
        println!("ready");
        let mut values = vec![0u8; BYTES];
        loop {
            rest.all_reduce(&mut values, Op::Sum)?;
        }
    }
    let Some((_lab, job)) = through_a_gateway(5, None) else { return };
    let mut ranks = job.start(reduce_without_the_relay);
    (1..5).for_each(|rank| ranks.wait_for(rank, "ready"));
    ranks.signal(0, Signal::SIGKILL);
    for exit in &ranks.wait_for_all()[1..] {
        exit.assert_error(ErrorKind::RankLost, &["rank 0 (gateway"]).assert_blames(0);
    }
}

#[test]
fn a_killed_relay_that_is_in_the_call_is_named_by_all() {
    let Some((_lab, job)) = through_a_gateway(5, None) else { return };
    let mut ranks = job.start(|world| {
        loop {
            sum(&world)?;
            println!("ready");
        }
    });
    (0..5).for_each(|rank| ranks.wait_for(rank, "ready"));
    ranks.signal(0, Signal::SIGKILL);
    for exit in &ranks.wait_for_all()[1..] {
        exit.assert_error(ErrorKind::RankLost, &["rank 0 (gateway"]).assert_blames(0);
    }
}

/// Runs the world, and then the group of ranks 1 and 6, whose hosts drop each other's packets.
/// Returns the logs of those two.
fn with_a_blocked_pair(size: usize) -> Option<String> {
    let lab = cluster(size, |host, n| match n {
        2 => on_lan(host, n).filter("input", "ip saddr 10.0.0.7 drop"),
        7 => on_lan(host, n).filter("input", "ip saddr 10.0.0.2 drop"),
        _ => on_lan(host, n),
    })?;
    let exits = lab.job("10.0.0.1", &nodes(size)).env("RINGWAY_LOG", "info").run(|world| {
        sum(&world)?;
        if [1, 6].contains(&world.rank()) {
            sum(&world.subgroup(&[1, 6])?)?;
        }
        world.barrier()
    });
    for exit in exits.iter().filter(|exit| ![1, 6].contains(&exit.rank)) {
        let relayed = |line: &&str| line.contains("link to rank") && line.contains("through");
        assert_eq!(exit.stderr.lines().find(relayed), None);
    }
    Some([&*exits[1].stderr, &exits[6].stderr].concat())
}

#[test]
fn only_a_blocked_pair_is_relayed_in_a_network_that_is_otherwise_whole() {
    let Some(logs) = with_a_blocked_pair(7) else { return };
    assert_mentions(logs, &["through rank"]);
}

#[test]
fn a_blocked_pair_that_the_probing_of_a_large_job_misses_finds_a_relay() {
    let Some(logs) = with_a_blocked_pair(34) else { return };
    assert_mentions(logs, &["WARN", "rail over eth0 has failed", "through rank"]);
}
