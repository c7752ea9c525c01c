use std::time::Duration;

use proptest::prelude::*;
use ringway_base::{Fault, FaultKind};

use super::simulator::DEAD_AFTER;
use super::*;

fn algorithms() -> impl Strategy<Value = Option<Algorithm>> {
    prop::option::of(prop::sample::select(&Algorithm::ALL[..]))
}

fn start_all(sim: &mut Simulator, groups: &[GroupKey], call: Call) -> Vec<OperationId> {
    (0..).zip(groups).map(|(rank, &group)| start(sim, rank, group, call.clone(), 0)).collect()
}

proptest! {
    #![proptest_config(cases(100))]

    /// A rank dies at any moment. Every other gets the right result or its name, and the survivors'
    /// own group works on the same links, whatever frames were cut short.
    #[test]
    fn a_lost_rank_is_named_and_other_groups_go_on(
        seed: u64, size in 2..=12u32, victim in 0..12u32, algorithm in algorithms(),
        steps in 0..150, silently: bool,
    ) {
        let (mut sim, victim) = (Simulator::new(seed, size, tiny(algorithm), 90), victim % size);
        let (groups, members) = (sim.world(), Vec::from_iter(0..size));
        let first = start_all(&mut sim, &groups, sum(200));
        (0..steps).for_each(|_| sim.step());
        if silently { sim.stop(victim) } else { sim.kill(victim) }
        let since = sim.now;
        let survivors: Vec<u32> = (0..size).filter(|&rank| rank != victim).collect();
        let second: Vec<_> =
            survivors.iter().map(|&rank| start(&mut sim, rank, groups[rank as usize], sum(1), 0)).collect();
        for (&rank, second) in survivors.iter().zip(second) {
            let outcome = sim.wait(rank, first[rank as usize]);
            prop_assert!(outcome.result.is_err() || outcome.memory.output == expected(&sum(200), &members, 0));
            let fault = sim.wait(rank, second).result.unwrap_err();
            prop_assert_eq!((fault.kind, fault.rank), (FaultKind::RankLost, Some(victim)), "{}", fault);
        }
        let limit = Duration::from_secs(1) + if silently { DEAD_AFTER } else { Duration::ZERO };
        prop_assert!(sim.now - since < limit + Duration::from_secs(silently.into()));

        let op_ids: Vec<_> = survivors.iter().map(|&rank| {
            let group = sim.open(rank, &survivors);
            start(&mut sim, rank, group, sum(150), 1)
        }).collect();
        for (&rank, op_id) in survivors.iter().zip(op_ids) {
            let outcome = sim.wait(rank, op_id);
            prop_assert_eq!(outcome.result, Ok(()));
            prop_assert_eq!(outcome.memory.output, expected(&sum(150), &survivors, 1));
        }
    }

    /// One rank makes another call. No rank may get through the call after it.
    #[test]
    fn any_mismatch_is_found(
        seed: u64, size in 2..=9u32, differing in 0..9u32, algorithm in algorithms(),
        pair in prop::sample::subsequence((0..8usize).collect::<Vec<_>>(), 2).prop_shuffle(),
    ) {
        let calls = [
            sum(0), sum(1), sum(900), all_reduce(1, ReduceOp::Max),
            broadcast(1, 0), broadcast(1, 1), broadcast(900, 0), broadcast(900, 1),
        ];
        let mut sim = Simulator::new(seed, size, tiny(algorithm), 500);
        let groups = sim.world();
        let op_ids: Vec<_> = (0..size).map(|rank| {
            let call = calls[pair[usize::from(rank == differing % size)]].clone();
            start(&mut sim, rank, groups[rank as usize], call, 0)
        }).collect();
        let since = sim.now;
        (0..).zip(op_ids).for_each(|(rank, op_id)| drop(sim.wait(rank, op_id)));
        for (rank, op_id) in (0..).zip(start_all(&mut sim, &groups, sum(1))) {
            let fault = sim.wait(rank, op_id).result.unwrap_err();
            prop_assert_eq!(fault.kind, FaultKind::Mismatch, "{}", fault);
            prop_assert!(fault.text.contains("of call #1"), "{}", fault);
        }
        prop_assert!(sim.now - since < Duration::from_secs(3));
    }
}

proptest! {
    #![proptest_config(cases(1500))]

    /// Corrupt payload goes unnoticed, but nothing may panic, and every call must end.
    #[test]
    fn no_bytes_from_a_peer_cause_a_panic_or_a_hang(
        seed: u64, algorithm in algorithms(), count in 0..120usize, rooted: bool,
        hits in prop::collection::vec((0..20, 0..400usize, 0..8u8), 1..4),
    ) {
        let mut sim = Simulator::new(seed, 3, tiny(algorithm), 400);
        let groups = sim.world();
        let call = if rooted { broadcast(count, 1) } else { sum(count) };
        let op_ids = start_all(&mut sim, &groups, Call { timeout: Some(Duration::from_secs(2)), ..call });
        sim.corrupt(&hits);
        for (rank, op_id) in (0..).zip(op_ids) {
            prop_assert_eq!(sim.wait(rank, op_id).memory.output.len(), 4 * count);
        }
    }
}

#[test]
fn a_peers_bytes_are_checked_before_they_reach_the_output() {
    let mut sim = Simulator::new(3, 2, tiny(None), 500);
    let groups = sim.world();
    let call = Call { check: Some(|bytes| bytes.iter().all(|&byte| byte < 2)), ..broadcast(2, 0) };
    sim.submit(
        0,
        groups[0],
        Operation::Collective(call.clone()),
        SimMemory::new(Vec::new(), vec![1, 1, 1, 1, 1, 2, 1, 1], 8, 0),
    );
    let op_id = sim.submit(
        1,
        groups[1],
        Operation::Collective(call),
        SimMemory::new(Vec::new(), vec![0; 8], 8, 0),
    );
    let outcome = sim.wait(1, op_id);
    let fault = outcome.result.unwrap_err();
    assert_eq!((fault.kind, fault.rank), (FaultKind::Protocol, Some(0)));
    assert_eq!(outcome.memory.output, [0; 8]);
}

#[test]
fn a_late_rank_is_not_dead_but_the_deadline_holds() {
    let mut sim = Simulator::new(4, 2, tiny(None), 500);
    let groups = sim.world();
    let (since, timeout) = (sim.now, 3 * DEAD_AFTER);
    let op_id = start(&mut sim, 0, groups[0], Call { timeout: Some(timeout), ..sum(1) }, 0);
    let fault = sim.wait(0, op_id).result.unwrap_err();
    assert_eq!((fault.kind, fault.rank), (FaultKind::Timeout, Some(1)), "{fault}");
    assert_eq!((sim.now - since).as_secs(), timeout.as_secs());
}

#[test]
fn a_job_that_is_suspended_as_a_whole_loses_no_rank() {
    let mut sim = Simulator::new(5, 5, tiny(None), 500);
    let groups = sim.world();
    sim.now += 100 * DEAD_AFTER;
    sim.run_for(2 * DEAD_AFTER);
    for (rank, op_id) in (0..).zip(start_all(&mut sim, &groups, sum(1))) {
        assert_eq!(sim.wait(rank, op_id).result, Ok(()));
    }
}

#[test]
fn a_rank_that_closed_its_group_is_named_by_those_that_only_receive() {
    let mut sim = Simulator::new(6, 6, tiny(None), 500);
    let groups = sim.world();
    sim.rank(3).engine.close(groups[3]);
    let waiting = [0, 1, 2, 4, 5]
        .map(|rank| (rank, start(&mut sim, rank, groups[rank as usize], broadcast(1, 3), 0)));
    for (rank, op_id) in waiting {
        let fault = sim.wait(rank, op_id).result.unwrap_err();
        assert_eq!((fault.kind, fault.rank), (FaultKind::RankLeft, Some(3)), "{fault}");
    }
}

#[test]
fn a_timeout_blames_the_late_rank_and_not_those_that_wait_for_it() {
    for algorithm in Algorithm::ALL {
        let mut sim = Simulator::new(8, 10, tiny(Some(algorithm)), 500);
        let groups = sim.world();
        // Only rank 2 has a deadline, so the others must ask on its behalf.
        let timeout = |rank| (rank == 2).then_some(Duration::from_secs(20));
        let start = |rank| {
            start(
                &mut sim,
                rank,
                groups[rank as usize],
                Call { timeout: timeout(rank), ..sum(50) },
                0,
            )
        };
        for (rank, op_id) in (0..).zip((0..9).map(start).collect::<Vec<_>>()) {
            let fault = sim.wait(rank, op_id).result.unwrap_err();
            assert_eq!(
                (fault.kind, fault.rank),
                (FaultKind::Timeout, Some(9)),
                "{algorithm:?}: {fault}"
            );
        }
    }
}

/// Of six ranks, 2 and 5 are not control neighbours.
#[test]
fn a_death_is_found_although_the_neighbours_die_before_their_verdict() {
    for neighbours_die_after in [0, 200] {
        let mut sim = Simulator::new(1, 6, tiny(None), 500);
        let pair = [2, 5].map(|rank| (rank, sim.open(rank, &[2, 5])));
        let op_ids = pair.map(|(rank, group)| (rank, start(&mut sim, rank, group, sum(1), 0)));
        op_ids.into_iter().for_each(|(rank, op_id)| sim.wait(rank, op_id).result.unwrap());
        let (since, waiting) = (sim.now, start(&mut sim, 2, pair[0].1, sum(1), 0));
        sim.kill(5);
        sim.run_for(Duration::from_millis(neighbours_die_after));
        [0, 1, 3, 4].into_iter().for_each(|rank| sim.kill(rank));
        let fault = sim.wait(2, waiting).result.unwrap_err();
        assert_eq!((fault.kind, fault.rank), (FaultKind::RankLost, Some(5)), "{fault}");
        assert!(sim.now - since < Duration::from_secs(3));
    }
}

/// Rank 5 exits because rank 4 has died, and so do all the ranks that it told why.
#[test]
fn a_rank_that_exits_with_all_its_neighbours_is_not_blamed_for_an_earlier_death() {
    let mut sim = Simulator::new(1, 6, tiny(None), 500);
    let pair = [2, 5].map(|rank| (rank, sim.open(rank, &[2, 5])));
    let op_ids = pair.map(|(rank, group)| (rank, start(&mut sim, rank, group, sum(1), 0)));
    op_ids.into_iter().for_each(|(rank, op_id)| sim.wait(rank, op_id).result.unwrap());
    let waiting = start(&mut sim, 2, pair[0].1, sum(1), 0);
    sim.kill(4);
    for rank in [3, 5] {
        let row = sim.open(rank, &[3, 4, 5]);
        let failing = start(&mut sim, rank, row, sum(1), 0);
        sim.wait(rank, failing).result.unwrap_err();
    }
    sim.run_for(Duration::from_millis(100));
    [0, 1, 3, 5].into_iter().for_each(|rank| sim.kill(rank));
    let fault = sim.wait(2, waiting).result.unwrap_err();
    assert_eq!((fault.kind, fault.rank), (FaultKind::RankLost, Some(4)), "{fault}");
    assert!(fault.text.contains("after that failure, rank 5 ("), "{fault}");
}

/// Only the later frames of a stream ask the receiver to acknowledge at once. Here a failure cancels all of
/// those, so the last frame that is written does not ask, and Nagle's algorithm must stay off.
#[test]
fn frames_do_not_wait_behind_a_stream_that_a_failure_has_cancelled() {
    // The link buffers less than a header, so every frame stays queued until the simulator runs.
    let mut sim = Simulator::new(9, 2, Tuning { algorithm: None, segment_bytes: 16 << 10 }, 7);
    let (kept, failed) = (sim.world(), sim.world());
    for (rank, op_id) in (0..).zip(start_all(&mut sim, &kept, sum(1))) {
        sim.wait(rank, op_id).result.unwrap();
    }
    let submit = |sim: &mut Simulator, rank, group| {
        let memory = SimMemory::new(Vec::new(), vec![0; 4], 4, 0);
        sim.submit(rank, group, Operation::Collective(broadcast(1, 0)), memory)
    };
    submit(&mut sim, 0, kept[0]);
    for _ in 0..8 {
        submit(&mut sim, 0, failed[0]);
    }
    sim.rank(0).engine.abort(failed[0], Fault::new(FaultKind::Aborted, "rank 0 gave up"));
    for _ in 0..2 {
        let (since, op_id) = (sim.now, submit(&mut sim, 1, kept[1]));
        sim.wait(1, op_id).result.unwrap();
        assert!(sim.now - since < Duration::from_millis(200));
        submit(&mut sim, 0, kept[0]);
    }
}

/// Rank 0 aborts a call whose frames its adapter has yet to deliver to the stopped rank 1. A second group of
/// the two has used the same link. Returns that group's keys, and the aborted call.
fn abort_while_an_adapter_reads(sim: &mut Simulator) -> (Vec<GroupKey>, OperationId) {
    let (doomed, other) = (sim.world(), sim.world());
    for (rank, call) in (0..).zip(start_all(sim, &other, sum(1))) {
        sim.wait(rank, call).result.unwrap();
    }
    sim.use_zero_copy();
    sim.stop(1);
    let call = start(sim, 0, doomed[0], sum(4), 0);
    sim.run_for(Duration::from_millis(100));
    sim.rank(0).engine.abort(doomed[0], Fault::new(FaultKind::Aborted, "enough"));
    sim.run_for(Duration::from_secs(1));
    assert!(sim.outcome(0, call).is_none(), "the buffer came back while it was being read");
    (other, call)
}

#[test]
fn a_failed_call_ends_when_the_adapter_lets_go_however_long_its_rank_was_paused() {
    let mut sim = Simulator::new(1, 2, tiny(None), 5000);
    let (other, call) = abort_while_an_adapter_reads(&mut sim);
    sim.stop(0);
    sim.resume(1);
    sim.run_for(Duration::from_secs(5));
    sim.resume(0);
    assert_eq!(sim.wait(0, call).result.unwrap_err().kind, FaultKind::Aborted);
    for (rank, call) in (0..).zip(start_all(&mut sim, &other, sum(1))) {
        sim.wait(rank, call).result.unwrap();
    }
}

#[test]
fn an_adapter_that_does_not_let_go_loses_its_link_after_two_seconds() {
    let mut sim = Simulator::new(1, 2, tiny(None), 5000);
    let (_, call) = abort_while_an_adapter_reads(&mut sim);
    sim.run_for(Duration::from_millis(1100));
    assert_eq!(sim.outcome(0, call).unwrap().result.unwrap_err().kind, FaultKind::Aborted);
    assert_eq!(sim.rank(0).engine.links(), []);
}

#[test]
fn a_send_that_the_adapter_delivered_succeeds_although_the_receiver_then_died() {
    let mut sim = Simulator::new(1, 2, tiny(None), 5000);
    let groups = sim.world();
    for (rank, call) in (0..).zip(start_all(&mut sim, &groups, sum(1))) {
        sim.wait(rank, call).result.unwrap();
    }
    sim.use_zero_copy();
    sim.stop(1);
    let sending = start(&mut sim, 0, groups[0], broadcast(4, 0), 0);
    sim.run_for(Duration::from_millis(100));
    sim.stop(0);
    sim.resume(1);
    let receiving = start(&mut sim, 1, groups[1], broadcast(4, 0), 0);
    sim.wait(1, receiving).result.unwrap();
    assert!(sim.outcome(0, sending).is_none());
    let (fault, now) = (Fault::new(FaultKind::RankLost, "it died"), sim.now);
    sim.rank(0).engine.handle(ringway_control::plane::Event::Lost { peer: 1, fault }, now);
    sim.resume(0);
    sim.wait(0, sending).result.unwrap();
}
