//! Ranks that die, and what is left of a rank that closes.

use nix::sys::signal::Signal;
use ringway::{ErrorKind, Group, Transport};

use crate::common::MIB;
use crate::common::job::pause;
use crate::common::process::{descriptors, status};
use crate::host::{in_guest, job, shell};

#[test]
#[ignore = "needs an RDMA port: see tests/verbs/run.sh"]
fn a_peer_that_is_killed_while_we_only_receive_is_named() {
    let mut ranks = job(2).env("RINGWAY_DEAD_AFTER", "none").start(|world| {
        world.barrier()?;
        println!("ready");
        if world.rank() == 1 {
            pause();
        }
        world.recv(&mut vec![0u8; MIB], 1, 0)
    });
    (0..2).for_each(|rank| ranks.wait_for(rank, "ready"));
    ranks.signal(1, Signal::SIGKILL);
    ranks.wait(0).assert_error(ErrorKind::RankLost, &["rank 1 (", "died"]).assert_blames(1);
}

#[test]
#[ignore = "needs an RDMA port: see tests/verbs/run.sh"]
fn the_survivors_of_a_death_go_on_over_verbs() {
    let mut ranks = job(3).start(crate::common::survival::survive);
    (0..3).for_each(|rank| ranks.wait_for(rank, "ready"));
    ranks.signal(1, Signal::SIGKILL);
    ranks.wait(1);
    for rank in [0, 2] {
        ranks.wait_for(rank, "paused");
        ranks.resume(rank);
    }
    ranks.finish();
}

#[test]
#[ignore = "needs an RDMA port: see tests/verbs/run.sh"]
fn dropping_the_group_releases_everything() {
    // The kernel says which thread made each, and not which process.
    let on_this_host = || {
        ["qp", "mr"]
            .map(|kind| shell(&format!("rdma resource show {kind}")).matches(" pdn ").count())
    };
    let (pid, before) = (std::process::id(), on_this_host());
    let ranks = Group::builder().transports([Transport::Verbs]).build_local(3).unwrap();
    let buffer = ranks[0].register(vec![0u8; MIB]);
    std::thread::scope(|scope| {
        for rank in &ranks {
            scope.spawn(|| rank.all_to_all(&mut vec![0u8; 300_000]).unwrap());
        }
    });
    assert!(status(pid, "VmPin") > 3 << 10, "the links and the buffer are not pinned");
    assert!(!in_guest() || on_this_host()[0] == before[0] + 12, "{before:?}, {:?}", on_this_host());
    drop((ranks, buffer));
    assert_eq!(status(pid, "VmPin"), 0);
    assert!(!descriptors(pid).iter().any(|target| target.contains("infiniband")));
    assert!(!in_guest() || on_this_host() == before, "{before:?}, {:?}", on_this_host());
}
