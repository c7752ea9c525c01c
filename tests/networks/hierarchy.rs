//! What crosses the uplinks of hosts and islands, by the kernel's counters.

use ringway::{Group, Op, OutOfPlace, Result, Transport};

use crate::checks::{BYTES, cluster, on_lan, sum};
use crate::common::every::check_every_collective;
use crate::common::job::parameter;
use crate::lab::{Host, Lab, Uplink};

/// Headers and acknowledgements may add a tenth, and start-up `slack` buffers.
#[track_caller]
fn assert_near(bytes: usize, buffers: f64, slack: f64, what: &str) {
    let found = bytes as f64 / BYTES as f64;
    assert!(
        (0.99 * buffers..1.1 * buffers + slack).contains(&found),
        "{what}: {found:.2} buffers, not {buffers:.2}"
    );
}

#[test]
fn each_of_three_uneven_hosts_sends_four_thirds_of_the_buffer() {
    let Some(lab) = cluster(3, on_lan) else { return };
    // With a label, start-up sends nothing to look for racks.
    let job = lab.job("10.0.0.1", &["node0", "node1", "node2", "node1", "node0", "node1"]);
    job.env("RINGWAY_ISLAND", "all").run(|world| {
        sum(&world)?;
        for link in world.counters()?.links {
            let near = world.member(link.peer).unwrap().host()
                == world.member(world.rank()).unwrap().host();
            assert_eq!(link.rails[0].transport, if near { Transport::Shm } else { Transport::Tcp });
        }
        world.close()
    });
    for host in ["node0", "node1", "node2"] {
        assert_near(lab.traffic(host, "eth0").sent, 4.0 / 3.0, 0.1, host);
    }
}

/// Odd and even hosts are on either side of one uplink.
fn racks() -> Option<Lab> {
    let host = |n: usize| {
        Host::new(format!("node{n}")).nic(
            "eth0",
            ["even", "odd"][n % 2],
            format!("10.0.0.{}/24", n + 1),
        )
    };
    Lab::with_uplinks((0..5).map(host), &[Uplink { switches: ["even", "odd"], rate_mbps: 5000 }])
}

fn one_call(world: Group) -> Result<()> {
    let (mut whole, mut block) = (vec![1u8; BYTES - BYTES % 6], vec![1u8; BYTES / 6]);
    match parameter("CALL") {
        0 => sum(&world),
        1 => world.broadcast(&mut whole, 3),
        2 => world.reduce(&mut whole, Op::Sum, 2),
        3 => world.all_gather(&mut OutOfPlace(&block, &mut whole)),
        4 => world.reduce_scatter(&mut OutOfPlace(&whole, &mut block), Op::Sum),
        _ if world.rank() == 2 => Ok(()),
        _ => sum(&world.subgroup(&[5, 0, 3, 4, 1])?),
    }?;
    world.barrier()?;
    world.close()
}

#[test]
fn an_islands_uplink_carries_the_least_that_each_collective_can() {
    // Both directions together, in buffers.
    for (call, buffers) in [2.0, 1.0, 1.0, 1.0, 1.0, 2.0].into_iter().enumerate() {
        let Some(lab) = racks() else { return };
        let hosts = [0, 1, 2, 3, 4, 0];
        let job = lab.job("10.0.0.1", &hosts.map(|n| format!("node{n}"))).env("CALL", call);
        let job = hosts.iter().enumerate().fold(job, |job, (rank, n)| match call % 2 {
            0 => job.rank_env(rank, "RINGWAY_ISLAND", n % 2),
            _ => job.rank_env(rank, "SLURM_TOPOLOGY_ADDR", format!("spine.leaf{}.node{n}", n % 2)),
        });
        job.run(one_call);
        let traffic = lab.uplink_traffic(0);
        assert_near(traffic.sent + traffic.received, buffers, 0.3, &format!("call {call}"));
    }
}

#[test]
fn a_gateway_and_the_hosts_that_it_joins_each_send_four_thirds_of_the_buffer() {
    let leaf = |name: &str, n: usize| {
        Host::new(name).nic("eth0", &name[..4], format!("10.{}.0.{n}/24", n % 2))
    };
    let gateway = Host::new("gateway").nic("east", "east", "10.0.0.100/24").nic(
        "west",
        "west",
        "10.1.0.100/24",
    );
    let Some(lab) =
        Lab::new([gateway, leaf("west1", 1), leaf("east2", 2), leaf("west3", 3), leaf("east4", 4)])
    else {
        return;
    };
    for every in [0, 1] {
        let job = lab
            .job("10.0.0.100", &["gateway", "west1", "east2", "west3", "east4"])
            .env("EVERY", every);
        let job = [1, 3]
            .into_iter()
            .fold(job, |job, rank| job.rank_env(rank, "MASTER_ADDR", "10.1.0.100"));
        job.run(|world| {
            match parameter("EVERY") {
                0 => sum(&world)?,
                _ => check_every_collective(&world, 200_003, |values| values)?,
            }
            world.close()
        });
        let nics = [("gateway", "east"), ("gateway", "west"), ("west1", "eth0"), ("east4", "eth0")];
        for (host, nic) in nics.into_iter().filter(|_| every == 0) {
            assert_near(lab.traffic(host, nic).sent, 4.0 / 3.0, 0.03, nic);
        }
    }
}

#[test]
fn each_rank_knows_the_ranks_of_its_host() {
    let host = |(name, n)| crate::lab::Host::new(name).nic("eth0", "lan", format!("10.0.0.{n}/24"));
    let Some(lab) = crate::lab::Lab::new([("a", 1), ("b", 2)].map(host)) else { return };
    lab.job("10.0.0.1", &["a", "b", "a", "b", "b"]).run(|world| {
        let (rank, mut total) = (world.rank(), [world.rank()]);
        assert_eq!(
            (world.local_rank(), world.local_size()),
            [(0, 2), (0, 3), (1, 2), (1, 3), (2, 3)][rank]
        );
        let host = world.host_group()?;
        host.all_reduce(&mut total, ringway::Op::Sum)?;
        assert_eq!((host.rank(), total[0]), (world.local_rank(), [2, 8, 2, 8, 8][rank]));
        world.barrier()
    });
}
