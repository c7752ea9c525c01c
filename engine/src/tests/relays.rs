//! Several hosts, relays, and the limits of the control connections.

use std::time::Duration;

use ringway_base::FaultKind;
use ringway_control::plane::{MAX_MESSAGE_BYTES, MAX_QUEUED, Request};

use super::shrinking::{assert_go_on, call, job, job_on, shrink};
use super::simulator::{Cluster, DEAD_AFTER};
use super::*;

/// Ranks 0 and 3 have no path. Their link runs through rank 2, and rank 1 could relay it too.
fn two_gateways() -> Cluster {
    Cluster { hosts: vec![0, 1, 2, 3], islands: vec![0, 1, 1, 2], slots: None }
}

/// Makes the group of ranks 0 and 3.
fn far_pair(sim: &mut Simulator) -> [(u32, GroupKey); 2] {
    [0, 3].map(|rank| (rank, sim.open(rank, &[0, 3])))
}

#[test]
fn another_relay_takes_the_place_of_a_lost_one() {
    for lose in
        [Simulator::kill, Simulator::stop, |sim: &mut Simulator, rank| sim.partition([rank])]
    {
        let (mut sim, mut ranks) = job_on(1, two_gateways());
        let pair = far_pair(&mut sim);
        call(&mut sim, &pair).into_iter().for_each(Result::unwrap);
        lose(&mut sim, 2);
        let since = sim.now;
        call(&mut sim, &pair).into_iter().for_each(Result::unwrap);
        assert!(sim.now - since < Duration::from_secs(3));
        ranks.remove(2);
        let survivors = shrink(&mut sim, &ranks, None);
        assert_go_on(&mut sim, &survivors, &[0, 1, 3]);
    }
}

#[test]
fn the_loss_of_the_last_relay_is_named() {
    let (mut sim, _) = job_on(1, two_gateways());
    let pair = far_pair(&mut sim);
    [1, 2].into_iter().for_each(|gateway| sim.kill(gateway));
    for fault in call(&mut sim, &pair).into_iter().map(Result::unwrap_err) {
        assert!(matches!((fault.kind, fault.rank), (FaultKind::RankLost, Some(1 | 2))), "{fault}");
    }
}

#[test]
fn paused_relays_only_delay_a_call() {
    let (mut sim, _) = job_on(2, two_gateways());
    let pair = far_pair(&mut sim);
    [1, 2].into_iter().for_each(|gateway| sim.stop(gateway));
    let op_ids = pair.map(|(rank, group)| (rank, start(&mut sim, rank, group, sum(1), 0)));
    sim.run_for(DEAD_AFTER / 3);
    assert!(op_ids.iter().all(|&(rank, op_id)| sim.outcome(rank, op_id).is_none()));
    sim.resume(2);
    op_ids.into_iter().for_each(|(rank, op_id)| sim.wait(rank, op_id).result.unwrap());
}

#[test]
fn a_host_that_is_cut_off_is_named_by_its_own_ranks_too() {
    let (mut sim, ranks) =
        job_on(3, Cluster { hosts: vec![0, 0, 1, 1, 2, 2], islands: vec![0; 3], slots: None });
    sim.partition([2, 3]);
    for fault in call(&mut sim, &ranks).into_iter().map(Result::unwrap_err) {
        assert!(matches!((fault.kind, fault.rank), (FaultKind::RankLost, Some(2 | 3))), "{fault}");
    }
}

/// Rank 0 reaches only the gateways, ranks 1 and 6. Its control connections are one to rank 1, and one to
/// rank 10 that rank 1 relays. Its path to rank 6 stays open.
#[test]
fn one_severed_path_to_a_gateway_costs_no_rank() {
    let hosts = vec![0, 1, 2, 2, 2, 2, 1, 2, 2, 2, 2];
    let mut sim =
        Simulator::on(6, Cluster { hosts, islands: vec![0, 1, 2], slots: None }, tiny(None), 500);
    sim.run_for(DEAD_AFTER);
    sim.sever(0, 1);
    sim.run_for(3 * DEAD_AFTER);
    let gone = Vec::from_iter((0..11).filter(|&rank| sim.rank(6).detector.is_gone(rank)));
    assert_eq!(gone, []);
}

/// Ranks 0 and 6 share a host. Their neighbours on other hosts are ranks 1 and 2, and ranks that those relay for.
#[test]
fn a_rank_whose_neighbours_are_all_stopped_finds_another() {
    let cluster =
        Cluster { hosts: vec![0, 1, 2, 3, 4, 5, 0], islands: vec![0, 0, 1, 1, 2, 2], slots: None };
    let mut sim = Simulator::on(7, cluster, tiny(None), 500);
    [1, 2].into_iter().for_each(|rank| sim.stop(rank));
    sim.run_for(3 * DEAD_AFTER);
    for rank in [0, 3] {
        assert_eq!(
            Vec::from_iter((0..7).filter(|&other| sim.rank(rank).detector.is_gone(other))),
            [1, 2]
        );
    }
}

/// Has rank 0 send rank 1 a notice of `len` bytes, which the engine there will ignore.
fn send_junk(sim: &mut Simulator, len: usize) {
    let now = sim.now;
    sim.rank(0).detector.request(Request::Unicast { peer: 1, notice: vec![0xff; len] }, now);
}

#[test]
fn a_stopped_rank_misses_no_news_behind_a_full_queue() {
    let (mut sim, mut ranks) = job(4, 4);
    sim.stop(1);
    (0..MAX_QUEUED).for_each(|_| send_junk(&mut sim, 1));
    sim.run_for(Duration::from_millis(50));
    sim.kill(3);
    sim.run_for(Duration::from_secs(2));
    assert_eq!(sim.dropped(), 0);
    sim.resume(1);
    ranks.pop();
    let fault = call(&mut sim, &ranks[1..2]).remove(0).unwrap_err();
    assert_eq!((fault.kind, fault.rank), (FaultKind::RankLost, Some(3)), "{fault}");
    let survivors = shrink(&mut sim, &ranks, None);
    assert_go_on(&mut sim, &survivors, &[0, 1, 2]);
}

#[test]
fn a_message_over_the_limit_costs_no_connection() {
    let (mut sim, ranks) = job(5, 2);
    send_junk(&mut sim, MAX_MESSAGE_BYTES);
    sim.run_for(3 * DEAD_AFTER);
    assert_eq!(sim.reconnections(), 0);
    assert_go_on(&mut sim, &ranks, &[0, 1]);
}
