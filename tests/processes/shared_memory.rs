//! The links between ranks of one host, and their region.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use ringway::{ErrorKind, Group, Op, Result, Transport};

use crate::common::every::check_every_collective;
use crate::common::job::{Job, in_a_rank, pause};
use crate::common::{MIB, assert_mentions, process};

fn job(size: usize) -> Job {
    Job::new(size).unset("RINGWAY_TRANSPORT")
}

fn work(world: &Group) -> Result<()> {
    for block in [0, 1, 7, 20_011, MIB + 1] {
        check_every_collective(world, block, |values| values)?;
    }
    for link in world.counters()?.links {
        println!("{} to {}", link.rails[0].transport, link.peer);
    }
    Ok(())
}

#[test]
fn it_is_the_default_unless_either_rank_leaves_it_out() {
    let exits = job(3).rank_env(2, "RINGWAY_TRANSPORT", "tcp").run(|world| work(&world));
    assert_mentions(&exits[0].stdout, &["shm to 1", "tcp to 2"]);
    assert_eq!(exits.iter().map(|exit| &*exit.stderr).collect::<String>(), "");
}

/// Each rank is a container's only process, with no rights over the other and a `/dev/shm` of one page.
#[test]
fn it_needs_neither_dev_shm_nor_the_right_to_trace() {
    let script = "mount -t tmpfs -o size=4k,ro none /dev/shm && exec \"$@\"";
    let jail =
        ["unshare", "--user", "--map-root-user", "--mount", "--ipc", "sh", "-c", script, "-"];
    if !in_a_rank()
        && !Command::new(jail[0]).args(&jail[1..]).arg("true").status().is_ok_and(|s| s.success())
    {
        assert!(std::env::var_os("CI").is_none(), "CI is set, but there are no user namespaces");
        return drop(std::io::Write::write_all(
            &mut std::io::stderr(),
            b"SKIPPED: no user namespaces\n",
        ));
    }
    let exits = job(2).wrap(0, &jail).wrap(1, &jail).run(|world| {
        nix::sys::prctl::set_dumpable(false).unwrap();
        work(&world)
    });
    assert_mentions(&exits[0].stdout, &["shm to 1"]);
}

#[test]
fn it_has_no_name_to_open_and_goes_with_a_killed_peer() {
    let mapped = |pid: u32| {
        fs::read_to_string(format!("/proc/{pid}/maps"))
            .unwrap()
            .matches("/memfd:ringway (deleted)")
            .count()
    };
    let mut ranks = job(2).env("RINGWAY_DEAD_AFTER", "none").start(|world| {
        world.all_to_all(&mut [0; 2])?;
        assert_eq!(world.counters()?.links[0].rails[0].transport, Transport::Shm);
        println!("ready");
        if world.rank() == 1 {
            pause();
        }
        let outcome = world.recv(&mut [0u8], 1, 0);
        println!("failed");
        pause();
        outcome
    });
    (0..2).for_each(|rank| ranks.wait_for(rank, "ready"));
    for pid in [0, 1].map(|rank| ranks.pid(rank)) {
        assert_eq!(mapped(pid), 2);
        assert!(
            !process::descriptors(pid)
                .iter()
                .any(|target| target.contains("memfd:ringway ") || target.contains("/dev/shm"))
        );
    }
    ranks.signal(1, Signal::SIGKILL);
    ranks.wait_for(0, "failed");
    assert_eq!(mapped(ranks.pid(0)), 1, "only the region stays");
    ranks.resume(0);
    ranks.wait(0).assert_error(ErrorKind::RankLost, &["rank 1 (", "died"]);
}

#[test]
fn a_rank_that_cannot_make_it_uses_tcp_and_warns_once() {
    let small_files = ["sh", "-c", "ulimit -f 8; exec \"$@\"", "-"];
    let exits = job(3).wrap(0, &small_files).run(|world| work(&world));
    assert_mentions(&exits[1].stdout, &["tcp to 0", "shm to 2"]);
    assert_mentions(&exits[0].stderr, &["using TCP to rank", "no shared memory: on rank 0"]);
    assert_eq!(exits.iter().map(|exit| exit.stderr.lines().count()).sum::<usize>(), 1);
}

/// The sizes of this process's shared mappings.
fn mappings() -> Vec<usize> {
    let size = |line: &str| {
        let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
        usize::from_str_radix(end, 16).unwrap() - usize::from_str_radix(start, 16).unwrap()
    };
    fs::read_to_string("/proc/self/maps")
        .unwrap()
        .lines()
        .filter(|line| line.contains("memfd:ringway"))
        .map(size)
        .collect()
}

#[test]
fn ten_thousand_groups_map_no_more_than_one() {
    job(3).run(|world| {
        let (before, mut groups) = (mappings(), Vec::new());
        for number in 0..10_000 {
            let (group, mut values) = (
                world.subgroup(&[0, 1, 2])?,
                vec![1u32; if number % 100 == 0 { MIB / 4 } else { 1 }],
            );
            group.all_reduce(&mut values, Op::Sum)?;
            assert_eq!(values[0], 3);
            groups.push(group);
        }
        assert!(mappings() == before && before.iter().sum::<usize>() < 4 * MIB, "{:?}", mappings());
        world.barrier()
    });
}

/// Slots that stayed taken would send the last calls over links, which are mapped too.
#[test]
fn the_slots_of_groups_that_failed_or_were_never_read_come_back() {
    job(2).run(|world| {
        for _ in 0..100 {
            let [failed, unread] = [(); 2].map(|()| world.subgroup(&[0, 1]).unwrap());
            let pending =
                (world.rank() == 0).then(|| failed.start().all_reduce(vec![0u32; MIB], Op::Sum));
            if world.rank() == 0 {
                unread.broadcast(&mut [0u32; 5000], 0)?;
            }
            world.barrier()?;
            failed.abort("to see what becomes of its slots");
            assert!(pending.is_none_or(|pending| pending.wait().is_err()));
            drop(unread);
            world.barrier()?;
        }
        assert_eq!(mappings().len(), 1);
        world.barrier()
    });
}

#[test]
#[ignore = "starts 260 processes; .ci/slow runs it"]
fn an_all_to_all_of_260_ranks_maps_little() {
    // With over a hundred ranks to a core, making 33,670 links can starve a rank's heartbeats.
    let mut ranks = job(260).env("RINGWAY_DEAD_AFTER", "none").start(|world| {
        let mut values = vec![world.rank(); 2048 * world.size()];
        world.all_to_all(&mut values)?;
        assert!(values.iter().enumerate().all(|(index, &value)| value == index / 2048));
        world.all_reduce(&mut values[..20_000], Op::Max)?;
        assert!(mappings().iter().sum::<usize>() < 16 * MIB, "{:?}", mappings());
        println!("{} bytes in {} mappings", mappings().iter().sum::<usize>(), mappings().len());
        world.barrier()
    });
    ranks.allow(3 * crate::common::DEADLINE);
    println!("{}", ranks.finish()[0].stdout);
}
