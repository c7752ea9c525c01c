//! Mixed and broken hosts, made by rearranging the guest's devices.

use std::process::Command;

use ringway::{ErrorKind, Group, Result, Transport};

use crate::common::every::check_every_collective;
use crate::common::job::{Exit, Job, in_a_rank};
use crate::common::{MIB, assert_mentions, check_all_reduce};
use crate::host::{Change, in_guest, job, link, packets_by_device, shell};

/// A job that may fall back to TCP. One that meets on loopback would not even try verbs.
fn mixed(size: usize) -> Job {
    assert!(in_guest(), "this test needs the guest's addresses");
    job(size)
        .env("RINGWAY_TRANSPORT", "verbs,tcp")
        .env("MASTER_ADDR", "10.77.0.1")
        .env("RINGWAY_LOG", "info")
}

/// Runs a rank as an ordinary user, who may lock `kib` KiB of memory.
fn limited(job: Job, rank: usize, kib: usize) -> Job {
    job.wrap(
        rank,
        &["prlimit", &format!("--memlock={}", kib << 10), "setpriv", "--bounding-set=-ipc_lock"],
    )
}

fn warnings(exit: &Exit) -> Vec<&str> {
    exit.stderr.lines().filter(|line| line.contains("WARN")).collect()
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn ends_with_rings_of_different_sizes_work_together() {
    assert!(in_guest());
    limited(job(2), 1, 1024).run(|world| {
        check_every_collective(&world, 300_001, |values| world.register(values))?;
        check_all_reduce(&world, MIB, 0)?;
        world.close()
    });
}

fn show_links(world: Group) -> Result<()> {
    check_every_collective(&world, 70_000, |values| values)?;
    for peer in (0..world.size()).filter(|&peer| peer != world.rank()) {
        let (transport, path) = link(&world, peer);
        println!("{transport} to {peer}: {path}");
    }
    world.close()
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn d1_one_collective_crosses_verbs_and_tcp() {
    let _island = Change::new(
        "ip link add island type dummy; ip addr add 10.88.0.1/24 dev island; ip link set island up
         rdma link add rxe2 type rxe netdev island
         mkdir -p /tmp/bare; : >/tmp/bare/libibverbs.so.1",
        "rdma link delete rxe2; ip link delete island",
    );
    let job =
        mixed(4).rank_env(2, "RINGWAY_HCA", "rxe2").rank_env(3, "LD_LIBRARY_PATH", "/tmp/bare");
    let exits = job.run(show_links);
    for exit in &exits {
        for peer in (0..4).filter(|&peer| peer != exit.rank) {
            let kind = if exit.rank + peer == 1 { "verbs" } else { "tcp" };
            assert_mentions(&exit.stdout, &[&format!("{kind} to {peer}:")]);
        }
        assert_eq!(warnings(exit).len(), usize::from(exit.rank != 2), "rank {}", exit.rank);
    }
    assert_mentions(warnings(&exits[3])[0], &["RINGWAY_HCA is set", "cannot be loaded"]);
    assert_mentions(
        warnings(&exits[0])[0],
        &["using TCP to rank 2 (", "rxe0:1 10.77.0.1 -> rxe2:1 10.88.0.1"],
    );
    assert_mentions(&exits[0].stderr, &["no verbs: on rank 3, libibverbs cannot be loaded"]);
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn d2_the_port_the_gid_and_the_mtu_are_found_for_each_pair() {
    let _others = Change::new(
        "ip link add dead type dummy; rdma link add rxe_a type rxe netdev dead
         ip link add left mtu 4200 type veth peer name right mtu 1500
         ip link set left up; ip link set right up
         rdma link add rxe_b type rxe netdev left; rdma link add rxe_c type rxe netdev right
         ip addr add 192.168.9.1/24 dev left; ip addr add 172.16.9.1/24 dev left
         ip addr add 10.66.0.1/24 dev left; ip addr del 192.168.9.1/24 dev left
         ip addr add 10.66.0.2/24 dev right
         until grep -q 0a42:0002 /sys/class/infiniband/rxe_c/ports/1/gids/?; do sleep 0.1; done",
        "for n in a b c; do rdma link delete rxe_$n; done; ip link delete dead; ip link delete left",
    );
    let job = mixed(2).rank_env(0, "RINGWAY_HCA", "rxe_a,rxe_b").rank_env(
        1,
        "RINGWAY_HCA",
        "rxe_a,rxe_c",
    );
    let exits = job.run(show_links);
    assert_mentions(
        &exits[0].stdout,
        &["verbs to 1: rxe_b:1 10.66.0.1 -> rxe_c:1 10.66.0.2, RoCE v2, MTU 1024"],
    );
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn the_settings_narrow_the_choice() {
    let _six = Change::new(
        "ip addr add fd77::1/64 dev veth0; ip addr add fd77::2/64 dev veth1
         until grep -q fd77 /sys/class/infiniband/rxe1/ports/1/gids/?; do sleep 0.1; done",
        "ip addr del fd77::1/64 dev veth0; ip addr del fd77::2/64 dev veth1",
    );
    // Between two devices of one host, Soft-RoCE carries IPv6 only for link-local addresses.
    let any = || mixed(2).unset("RINGWAY_HCA");
    let cases = [
        (
            mixed(2)
                .env("NCCL_IB_GID_INDEX", 0)
                .unset("RINGWAY_HCA")
                .rank_env(0, "NCCL_IB_HCA", "rxe0")
                .rank_env(1, "NCCL_IB_HCA", "rxe1"),
            "-> rxe1:1 fe80::",
        ),
        (any().env("RINGWAY_IFNAME", "fd77::1"), "verbs to 1: rxe0:1 fd77::1 -> rxe0:1 fd77::1"),
        (
            any().env("NCCL_IB_HCA", "^rxe0").env("NCCL_IB_GID_INDEX", 2),
            "verbs to 1: rxe1:1 fd77::2 -> rxe1:1",
        ),
        (any().env("RINGWAY_IFNAME", "veth1"), "verbs to 1: rxe1:1 10.77.0.2 -> rxe1:1"),
        (mixed(2).env("RINGWAY_IFNAME", "veth0"), "tcp to 1"),
        (mixed(2).env("MASTER_ADDR", "127.0.0.1"), "tcp to 1"),
    ];
    for (job, expected) in cases {
        let exits = job.run(|world| {
            check_all_reduce(&world, 10_000, 0)?;
            let (transport, path) = link(&world, 1 - world.rank());
            println!("{transport} to 1: {path}");
            world.close()
        });
        assert_mentions(&exits[0].stdout, &[expected]);
    }
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn a_link_is_striped_over_the_adapters_of_nccls_list_and_a_list_that_names_none_is_warned_of() {
    let job = mixed(4).unset("RINGWAY_HCA").env("NCCL_IB_HCA", "rxe0,rxe1").env("NCCL_IB_TC", 106);
    let before = (!in_a_rank()).then(packets_by_device).unwrap_or_default();
    let exits =
        job.rank_env(2, "RINGWAY_HCA", "rxe").rank_env(3, "NCCL_IB_HCA", "mlx4").run(|world| {
            if world.rank() < 2 {
                world.subgroup(&[0, 1])?.broadcast(&mut vec![0u8; 4 * MIB], 0)?;
            }
            world.barrier()?;
            world.close()
        });
    // Each packet holds 4 KiB.
    for (after, before) in packets_by_device().into_iter().zip(before) {
        assert!(
            (512..700).contains(&(after - before)),
            "an adapter got {} packets",
            after - before
        );
    }
    assert_mentions(warnings(&exits[2]).concat(), &["RINGWAY_HCA is set", "rxe0:1: not named by"]);
    assert_mentions(warnings(&exits[3]).concat(), &["using TCP", "not named by NCCL_IB_HCA"]);
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn d3_a_low_lock_limit_means_tcp_or_an_error() {
    for (kib, forced) in [(64, false), (0, false), (64, true)] {
        let ranks = limited(if forced { job(3) } else { mixed(3) }, 1, kib).start(show_links);
        let figures = [&*format!("`ulimit -l` allows {kib} KiB"), "about 512 KiB are needed"];
        if forced {
            ranks
                .wait_for_all()
                .iter()
                .for_each(|exit| _ = exit.assert_error(ErrorKind::Config, &figures));
            continue;
        }
        let exits = ranks.finish();
        assert_mentions(&exits[0].stdout, &["tcp to 1", "verbs to 2"]);
        let warned: Vec<_> = exits.iter().flat_map(warnings).collect();
        assert_eq!(warned.len(), 1, "{warned:?}");
        assert_mentions(warned[0], &figures);
    }
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn sixteen_peers_fit_in_the_usual_limit_and_what_does_not_fit_still_works() {
    for (size, kib, all_fit) in [(17, 8192, true), (5, 1024, false)] {
        let exits = limited(mixed(size), 0, kib).run(|world| {
            if world.rank() > 0 {
                world.recv(&mut vec![0u8; 100_000], 0, 0)?;
                return world.barrier();
            }
            // It would fit, but at the cost of links.
            let kib_of_buffer = if world.size() > 5 { 2048 } else { 256 };
            let buffer = world.register(vec![1u8; kib_of_buffer << 10]);
            assert!(!buffer.is_pinned());
            (1..world.size()).try_for_each(|peer| world.send(&buffer[..100_000], peer, 0))?;
            let verbs = (1..world.size()).filter(|&peer| link(&world, peer).0 == Transport::Verbs);
            println!("{} verbs links", verbs.count());
            world.barrier()
        });
        assert_mentions(
            &exits[0].stdout,
            &[if all_fit { "16 verbs links" } else { "2 verbs links" }],
        );
        assert_mentions(
            warnings(&exits[0]).concat(),
            &["a buffer cannot be registered", "`ulimit -l` allows"],
        );
        assert_eq!(warnings(&exits[0]).len(), if all_fit { 1 } else { 2 });
    }
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn a_pair_that_must_use_verbs_and_cannot_is_an_error() {
    assert!(in_guest());
    let job = job(2).rank_env(1, "RINGWAY_TRANSPORT", "tcp");
    for exit in job.start(|world| world.barrier()).wait_for_all() {
        let why = "no verbs: on rank 1, RINGWAY_TRANSPORT leaves verbs out";
        exit.assert_error(
            ErrorKind::Network,
            &["there is no link between", why, "rank 0 leaves it out"],
        );
    }
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn the_commands_show_ports_and_links() {
    assert!(in_guest());
    let run = |line: &str, variables: &[(&str, &str)]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ringway"));
        let output =
            command.args(line.split(' ')).envs(variables.iter().copied()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let table = run("interfaces", &[("NCCL_IB_HCA", "=rxe0")]);
    println!("{table}");
    let lines =
        ["rxe0:1     active  RoCE", "4096", "GID 1: 10.77.0.1, RoCE v2 on veth0", "(ulimit -l): "];
    assert_mentions(&table, &lines);
    assert_mentions(&table, &["unused: not named by NCCL_IB_HCA"]);
    let table =
        run("bench --ranks 2 -b 256K -e 256K -n 2 -w 0 -R 1", &[("RINGWAY_TRANSPORT", "verbs")]);
    assert_mentions(table, &["# Links: 1 verbs\n", "values : 0 OK"]);
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn the_doctor_times_verbs_and_finds_ports_that_do_not_reach_each_other() {
    // A device in a namespace cannot send, so these hosts all use the guest's.
    let _hosts = Change::new(
        "ip link add lan type veth peer name far; ip netns add two; ip link set far netns two
         ip addr add 10.55.0.1/24 dev lan; ip link set lan up
         ip -n two addr add 10.55.0.2/24 dev far; ip -n two link set far up; ip -n two link set lo up",
        "ip link delete lan; ip netns delete two",
    );
    let doctor = |second: &str| {
        shell(&format!(
            "export WORLD_SIZE=2 MASTER_ADDR=10.55.0.1 MASTER_PORT=29500 ringway={}
             RANK=1 {second} nsenter --net=/run/netns/two $ringway doctor &
             RANK=0 RINGWAY_HCA=rxe0:1:1 $ringway doctor || echo exit $?; wait",
            env!("CARGO_BIN_EXE_ringway")
        ))
    };
    let report = doctor("RINGWAY_HCA=rxe1");
    let row = report.lines().find(|line| line.starts_with("verbs")).expect(&report);
    assert_mentions(row, &["2/2", " us", "bit/s", "4096"]);
    assert!(!report.contains("exit"), "{report}");
    let parts = ["verbs joins no two of", "no kind of address in common", "exit 3"];
    assert_mentions(doctor("RINGWAY_HCA=rxe1:1:0"), &parts);
}
