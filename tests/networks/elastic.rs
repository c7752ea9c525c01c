//! Handles, newcomers and the start-up tree, across hosts.

use std::env;

use nix::sys::signal::Signal;
use ringway::{Endpoint, ErrorKind, Group, Handle, Result};

use crate::checks::{cluster, nodes, on_lan};
use crate::common::job::pause;
use crate::common::{check_all_reduce, wait_until};
use crate::lab::{Host, Lab};

/// Forms a group from handles, which travel through `world`.
fn regroup(world: Group) -> Result<()> {
    let endpoint = Endpoint::open()?;
    let texts = world.all_gather_bytes(endpoint.handle().as_ref().as_bytes())?;
    let parse = |text: &Vec<u8>| str::from_utf8(text).unwrap().parse();
    let handles: Vec<Handle> = texts.iter().rev().map(parse).collect::<Result<_>>()?;
    check_all_reduce(&endpoint.group(1, &handles)?, 100_000, 0)
}

#[test]
fn handles_join_two_partitions_through_a_gateway() {
    // The new rank 0 is in the west, which the east does not reach.
    let hosts = [
        Host::new("gateway").nic("west", "west", "10.1.0.100/24").nic(
            "east",
            "east",
            "10.0.0.100/24",
        ),
        Host::new("east").nic("eth0", "east", "10.0.0.1/24"),
        Host::new("west").nic("eth0", "west", "10.1.0.1/24"),
    ];
    let Some(lab) = Lab::new(hosts) else { return };
    let job = lab.job("10.0.0.100", &["gateway", "east", "west"]);
    job.rank_env(2, "MASTER_ADDR", "10.1.0.100").run(regroup);
}

#[test]
fn a_new_host_replaces_that_of_rank_0_with_the_token_and_one_open_port() {
    let Some(lab) = cluster(4, on_lan) else { return };
    let job = lab.job("10.0.0.1", &nodes(4)).env("WORLD_SIZE", 3).env("RINGWAY_TOKEN", "secret");
    let job = job.env("RINGWAY_PORTS", 40_000).rank_env(3, "RANK", 0);
    let job = job.rank_env(3, "RINGWAY_JOIN", "10.0.0.1:40000,10.0.0.3:40000");
    let mut ranks = job.prepare(|mut group| {
        if env::var_os("RINGWAY_JOIN").is_none() {
            group.barrier()?;
            println!("ready");
            pause();
            assert_eq!(group.barrier().unwrap_err().kind(), ErrorKind::RankLost);
            group = group.shrink()?.group;
            wait_until("the newcomer waits", || group.waiting().unwrap() == 1);
            group = group.admit()?.group;
        }
        assert_eq!((group.rank().to_string(), group.size()), (env::var("RANK").unwrap(), 3));
        assert_eq!(group.member(0).unwrap().host(), "node3");
        check_all_reduce(&group, 100_000, 0)
    });
    (0..3).for_each(|rank| ranks.spawn(rank));
    (0..3).for_each(|rank| ranks.wait_for(rank, "ready"));
    ranks.signal(0, Signal::SIGKILL);
    ranks.wait(0);
    ranks.spawn(3);
    (1..3).for_each(|rank| ranks.resume(rank));
    ranks.finish();
}

#[test]
fn ranks_that_cannot_reach_their_parents_start_through_the_rendezvous() {
    // No connection enters node1, where most of the possible parents are.
    let closed = |host: Host, n| match n {
        2 => on_lan(host, n)
            .filter("input", "iifname eth0 tcp flags syn / syn,ack reject with tcp reset"),
        _ => on_lan(host, n),
    };
    let Some(lab) = cluster(2, closed) else { return };
    let hosts = Vec::from_iter((0..80).map(|rank| if rank % 4 == 0 { "node0" } else { "node1" }));
    lab.job("10.0.0.1", &hosts).env("RINGWAY_DEAD_AFTER", "none").run(|world| world.barrier());
}
