//! Warnings, declared work and deadlines.

use std::time::Duration;

use ringway_base::FaultKind;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn within(seconds: u32) -> Call {
    Call { timeout: Some(seconds * SECOND), ..sum(1) }
}

fn start_some(
    sim: &mut Simulator,
    groups: &[GroupKey],
    ranks: &[u32],
    call: &Call,
) -> Vec<(u32, OperationId)> {
    ranks
        .iter()
        .map(|&rank| (rank, start(sim, rank, groups[rank as usize], call.clone(), 0)))
        .collect()
}

#[test]
fn every_waiting_rank_warns_of_the_late_ones_at_growing_intervals() {
    let mut sim = Simulator::new(1, 9, tiny(None), 500);
    let groups = sim.world();
    for (rank, op_id) in start_some(&mut sim, &groups, &Vec::from_iter(0..9), &broadcast(3, 0)) {
        sim.wait(rank, op_id);
    }
    let (since, early) = (sim.now, [0, 1, 2, 3, 5, 6, 7]);
    sim.rank(4).engine.begin_busy("building \x1b[2J datasets");
    let mut op_ids = start_some(&mut sim, &groups, &early, &sum(1));
    sim.run_for(100 * SECOND);
    op_ids.extend(start_some(&mut sim, &groups, &[4, 8], &sum(1)));
    op_ids.into_iter().for_each(|(rank, op_id)| assert_eq!(sim.wait(rank, op_id).result, Ok(())));
    for rank in early {
        let warnings = &sim.rank(rank).warnings;
        assert_eq!(
            Vec::from_iter(warnings.iter().map(|(when, _)| (*when - since).as_secs())),
            [10, 20, 40, 80]
        );
        assert_eq!(
            warnings[1].1,
            "all_reduce #2 has waited 20s for ranks 4 and 8\n  \
             rank 4 (sim, pid 104): busy with \"building \\u{1b}[2J datasets\"; last call #1, broadcast of 3 u32 with root 0\n  \
             rank 8 (sim, pid 108): last call #1, broadcast of 3 u32 with root 0\n  \
             `ringway status 127.0.0.1:0` shows where every rank is"
        );
    }
}

#[test]
fn a_stopped_rank_is_warned_of_before_it_is_given_up() {
    let mut sim = Simulator::new(2, 5, tiny(None), 500);
    let groups = sim.world();
    sim.stop(2);
    start_some(&mut sim, &groups, &[0, 1, 3, 4], &sum(1));
    sim.run_for(13 * SECOND);
    for rank in [0, 1, 3, 4] {
        let [(_, warning)] = &sim.rank(rank).warnings[..] else {
            panic!("rank {rank} did not warn once")
        };
        assert!(warning.contains("rank 2 (sim, pid 102): no answer"), "{warning}");
    }
}

#[test]
fn a_deadline_runs_from_the_end_of_declared_work() {
    let mut sim = Simulator::new(3, 4, tiny(None), 500);
    let groups = sim.world();
    let work = sim.rank(3).engine.begin_busy("work");
    let op_ids = start_some(&mut sim, &groups, &[0, 1, 2], &within(4));
    sim.run_for(61 * SECOND);
    let ended = sim.now;
    sim.rank(3).engine.end_busy(work, ended);
    for (rank, op_id) in op_ids {
        let fault = sim.wait(rank, op_id).result.unwrap_err();
        assert_eq!((fault.kind, fault.rank), (FaultKind::Timeout, Some(3)), "{fault}");
        assert_eq!((sim.now - ended).as_secs(), 4);
    }
}

#[test]
fn declared_work_suspends_the_deadlines_of_a_receive_and_of_a_rank_behind_it() {
    let mut sim = Simulator::new(4, 3, tiny(None), 500);
    let (pair, others) =
        ([1, 2].map(|rank| sim.open(rank, &[1, 2])), [0, 1].map(|rank| sim.open(rank, &[0, 1])));
    sim.rank(2).engine.begin_busy("work");
    let message = Message {
        peer: Some(2),
        tag: 7,
        content: sum(1).content,
        check: None,
        timeout: Some(20 * SECOND),
        lazy_deadline: false,
        takes_shorter: false,
    };
    let memory = random_memory(&mut sim, Vec::new(), vec![0; 4]);
    let op_ids = [
        start(&mut sim, 0, others[0], within(20), 0),
        sim.submit(1, pair[0], Operation::Receive(message), memory),
    ];
    sim.run_for(300 * SECOND);
    (0..).zip(op_ids).for_each(|(rank, op_id)| assert!(sim.outcome(rank, op_id).is_none()));
    let last = |sim: &mut Simulator, rank| sim.rank(rank).warnings.pop().unwrap().1;
    assert!(
        last(&mut sim, 0)
            .contains("rank 1 (sim, pid 101): waiting in another group for a rank that is busy")
    );
    assert!(last(&mut sim, 1).starts_with("recv with tag 7 has waited 2m"));
}

#[test]
fn ranks_that_wait_for_each_other_time_out_once_declared_work_ends() {
    let mut sim = Simulator::new(5, 3, tiny(None), 500);
    let (first, second) = (sim.world(), sim.world());
    let work = sim.rank(2).engine.begin_busy("work");
    let op_ids =
        [start(&mut sim, 0, first[0], within(10), 0), start(&mut sim, 1, second[1], within(10), 0)];
    sim.run_for(50 * SECOND);
    let now = sim.now;
    sim.rank(2).engine.end_busy(work, now);
    for (rank, op_id) in (0..).zip(op_ids) {
        assert_eq!(sim.wait(rank, op_id).result.unwrap_err().kind, FaultKind::Timeout);
    }
}

#[test]
fn a_mismatch_lists_every_rank_under_its_call() {
    let mut sim = Simulator::new(6, 9, tiny(None), 500);
    let groups = sim.world();
    let all = Vec::from_iter(0..9);
    start_some(&mut sim, &groups, &all, &sum(2))
        .into_iter()
        .for_each(|(rank, op_id)| drop(sim.wait(rank, op_id)));
    let mut op_ids = start_some(&mut sim, &groups, &[0, 1, 2, 3, 6], &sum(8));
    op_ids.extend(start_some(&mut sim, &groups, &[4, 7], &sum(9)));
    op_ids.extend(start_some(&mut sim, &groups, &[5], &all_reduce(8, ReduceOp::Max)));
    for (rank, op_id) in op_ids {
        let text = sim.wait(rank, op_id).result.unwrap_err().text;
        let table = "the ranks differ in the buffer length of call #2\n  \
             ranks 0-3 and 6       called all_reduce of 8 u32 with sum\n  \
             ranks 4 and 7         called all_reduce of 9 u32 with sum\n  \
             rank 5 (sim, pid 105) called all_reduce of 8 u32 with max\n  \
             rank 8 (sim, pid 108) had not made the call\n  before it, rank ";
        assert!(text.starts_with(table) && text.contains("made #1 all_reduce of 2 u32"), "{text}");
    }
}

#[test]
fn a_deadline_runs_from_the_end_of_the_work_of_a_rank_that_has_come() {
    let mut sim = Simulator::new(7, 3, tiny(None), 500);
    let groups = sim.world();
    let work = sim.rank(1).engine.begin_busy("work");
    let op_id = start(&mut sim, 0, groups[0], within(60), 0);
    sim.run_for(125 * SECOND);
    let ended = sim.now;
    sim.rank(1).engine.end_busy(work, ended);
    start(&mut sim, 1, groups[1], sum(1), 0);
    assert_eq!(sim.wait(0, op_id).result.unwrap_err().rank, Some(2));
    assert_eq!((sim.now - ended).as_secs(), 60);
}

#[test]
fn closing_waits_for_a_peer_that_is_late_but_not_for_one_that_is_itself_waiting() {
    let mut sim = Simulator::new(5, 2, tiny(None), 500);
    let (groups, others) = (sim.world(), sim.world());
    start(&mut sim, 0, groups[0], within(1000), 0);
    let now = sim.now;
    sim.rank(0).engine.begin_closing(groups[0], now);
    let gives_up_after = |sim: &mut Simulator, seconds| {
        sim.run_for(seconds * SECOND);
        let now = sim.now;
        sim.rank(0).engine.should_abandon_closing(groups[0], now)
    };
    assert!(!gives_up_after(&mut sim, 100));
    start(&mut sim, 1, others[1], within(1000), 0);
    assert!(gives_up_after(&mut sim, 3));
}
