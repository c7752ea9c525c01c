//! Every collective, over verbs alone.

use ringway::{Op, Transport};

use crate::common::every::check_every_collective;
use crate::common::job::in_a_rank;
use crate::common::process::processor_time;
use crate::common::{MIB, assert_same, words};
use crate::host::{in_guest, job, link, packets};

#[test]
#[ignore = "needs an RDMA port: see tests/verbs/run.sh"]
fn every_collective_crosses_verbs_at_any_size() {
    for size in 2..=4 {
        let counting = in_guest() && !in_a_rank();
        let before = counting.then(packets);
        let exits = job(size).run(|world| {
            // Empty, inline, just not inline, more than one write, and eight rings in all.
            for block in [0, 1, 41, 20_011, MIB / world.size() + 3] {
                check_every_collective(&world, block, |values| values)?;
            }
            let rails: Vec<_> =
                world.counters()?.links.into_iter().flat_map(|link| link.rails).collect();
            assert!(rails.iter().all(|rail| rail.transport == Transport::Verbs), "{rails:?}");
            println!("received {}", rails.iter().map(|rail| rail.received).sum::<u64>());
            world.close()
        });
        let received =
            |text: &str| text.split_once("received ").unwrap().1.trim().parse::<u64>().unwrap();
        let bytes: u64 = exits.iter().map(|exit| received(&exit.stdout)).sum();
        assert!(bytes > 32 << 20, "{bytes} bytes");
        if let Some(before) = before {
            assert!(
                (packets() - before) * 4096 >= bytes,
                "the devices saw too few packets for {bytes} bytes"
            );
        }
    }
}

#[test]
#[ignore = "needs an RDMA port: see tests/verbs/run.sh"]
fn a_flood_of_small_messages_waits_for_credit() {
    job(2).run(|world| {
        for index in 0..2000 {
            let (expected, mut found) = (words(0, index % 90, index), vec![0; index % 90]);
            if world.rank() == 0 {
                world.send(&expected, 1, 0)?;
            } else {
                world.recv(&mut found, 0, 0)?;
                assert_same(&found, &expected, "a message");
            }
        }
        world.close()
    });
}

#[test]
#[ignore = "needs an RDMA port: see tests/verbs/run.sh"]
fn what_was_sent_survives_closing() {
    job(2).run(|world| {
        let (expected, mut found) = (words(0, 50_000, 0), vec![0; 50_000]);
        if world.rank() == 0 {
            world.send(&expected, 1, 0)?;
        } else {
            world.recv(&mut found, 0, 0)?;
            assert_same(&found, &expected, "the last message");
        }
        world.close()
    });
}

#[test]
#[ignore = "needs an RDMA port: see tests/verbs/run.sh"]
fn a_rank_sleeps_while_its_peer_is_late() {
    job(2).run(|world| {
        world.all_reduce(&mut [1u8], Op::Sum)?;
        assert_eq!(link(&world, 1 - world.rank()).0, Transport::Verbs);
        let late = std::time::Duration::from_secs(2);
        let before = processor_time();
        if world.rank() == 1 {
            std::thread::sleep(late);
        }
        world.barrier()?;
        let spent = processor_time() - before;
        assert!(spent < late / 2, "it spun for {spent:?}");
        world.close()
    });
}
