use std::time::Duration;

use proptest::prelude::*;

use super::simulator::{Cluster, Rng};
use super::*;

proptest! {
    #![proptest_config(cases(400))]

    /// Ranks start the same calls at different moments, with many in flight.
    #[test]
    fn every_call_gives_the_reference_result(
        seed: u64,
        size in 1..=9u32,
        algorithm in prop::option::of(prop::sample::select(&Algorithm::ALL[..])),
        capacity in prop::sample::select(&[7usize, 150, 5000][..]),
        calls in prop::collection::vec((0..3u8, prop_oneof![0..10usize, 0..300usize], 0..9u32, any::<bool>()), 1..7),
    ) {
        let mut sim = Simulator::on(seed, Cluster::one_host(size).maybe_sharing_memory(&mut Rng(!seed)), tiny(algorithm), capacity);
        let (groups, members) = (sim.world(), Vec::from_iter(0..size));
        let calls: Vec<Call> = calls.into_iter().map(|(kind, count, root, in_place)| {
            let choices = [sum(count), all_reduce(count, ReduceOp::Avg), broadcast(count, root % size)];
            Call { in_place, ..choices[kind as usize].clone() }
        }).collect();
        let mut op_ids = vec![Vec::new(); size as usize];
        while op_ids.iter().any(|made| made.len() < calls.len()) {
            let rank = sim.rng.below(size as usize);
            let index = op_ids[rank].len();
            if let Some(call) = calls.get(index).cloned() {
                op_ids[rank].push(start(&mut sim, rank as u32, groups[rank], call, index as u32));
            }
            (0..sim.rng.below(4)).for_each(|_| sim.step());
        }
        for (rank, op_ids) in (0..).zip(op_ids) {
            for ((salt, call), op_id) in (0..).zip(&calls).zip(op_ids) {
                let outcome = sim.wait(rank, op_id);
                prop_assert_eq!(outcome.result, Ok(()));
                prop_assert_eq!(outcome.memory.output, expected(call, &members, salt));
            }
        }
    }
}

#[test]
fn a_fast_sender_is_held_back_and_blocks_no_other_group() {
    let mut sim = Simulator::new(1, 3, tiny(None), 5000);
    let stalled = sim.open(0, &[0, 1]);
    let sent: Vec<_> =
        (0..500).map(|salt| start(&mut sim, 0, stalled, broadcast(4, 0), salt)).collect();
    sim.run_for(Duration::from_secs(5));
    let ended = sent.iter().filter(|&&op_id| sim.rank(0).engine.has_ended(op_id)).count();
    assert_eq!(ended, 2, "the budget pays for two messages");

    let other: Vec<_> = (0..3).map(|rank| sim.open(rank, &[1, 0, 2])).collect();
    let op_ids: Vec<_> =
        (0..3).map(|rank| start(&mut sim, rank, other[rank as usize], sum(999), 0)).collect();
    assert_eq!(sim.wait(1, op_ids[1]).memory.output, expected(&sum(999), &[1, 0, 2], 0));

    // Rank 1 makes the first group only now, long after its frames began to arrive.
    let late = sim.open(1, &[0, 1]);
    for salt in 0..500 {
        let op_id = start(&mut sim, 1, late, broadcast(4, 0), salt);
        assert_eq!(sim.wait(1, op_id).memory.output, expected(&broadcast(4, 0), &[0, 1], salt));
    }
}

#[test]
fn what_was_sent_survives_leaving() {
    let mut sim = Simulator::new(2, 2, tiny(None), 5000);
    let groups = sim.world();
    let op_id = start(&mut sim, 0, groups[0], broadcast(9, 0), 0);
    assert_eq!(sim.wait(0, op_id).result, Ok(()));
    sim.rank(0).engine.close(groups[0]);
    let now = sim.now;
    sim.rank(0).engine.leave(now);
    sim.run_for(Duration::from_secs(1));
    assert_eq!(sim.rank(0).engine.links(), [], "the goodbye is acknowledged outside any call");
    sim.say_goodbye(0);
    sim.run_for(Duration::from_secs(60));

    let op_id = start(&mut sim, 1, groups[1], broadcast(9, 0), 0);
    assert_eq!(sim.wait(1, op_id).memory.output, expected(&broadcast(9, 0), &[0, 1], 0));
    let op_id = start(&mut sim, 1, groups[1], broadcast(9, 0), 1);
    let fault = sim.wait(1, op_id).result.unwrap_err();
    assert!(
        fault.text.starts_with("rank 0 (sim, pid 100) left cleanly without making call #2"),
        "{fault}"
    );
}

proptest! {
    #![proptest_config(cases(60))]

    /// A stream's frames are held back for acknowledgements and for credit, and must all arrive.
    #[test]
    fn streams_of_small_calls_one_way_reach_their_end(seed: u64, size in 2..=5u32, capacity in 100..3000usize) {
        let tuning = Tuning { algorithm: None, segment_bytes: 16 << 10 };
        let mut sim = Simulator::on(seed, Cluster::one_host(size).maybe_sharing_memory(&mut Rng(!seed)), tuning, capacity);
        let (groups, members) = (sim.world(), Vec::from_iter(0..size));
        for burst in 0..6 {
            let call = broadcast(sim.rng.below(40), burst / 3);
            let mut op_ids = Vec::new();
            for salt in 0..sim.rng.below(30) as u32 {
                op_ids.extend((0..size).map(|rank| (rank, salt, start(&mut sim, rank, groups[rank as usize], call.clone(), salt))));
                (0..sim.rng.below(8)).for_each(|_| sim.step());
            }
            let since = sim.now;
            for (rank, salt, op_id) in op_ids {
                prop_assert_eq!(sim.wait(rank, op_id).memory.output, expected(&call, &members, salt));
            }
            prop_assert!(sim.now - since < Duration::from_secs(1));
        }
    }
}
