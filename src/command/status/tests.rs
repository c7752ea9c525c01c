//! Reports that real processes cannot easily be made to give.

use std::time::Duration;

use ringway_base::{MAX_WORLD, codec, text};
use ringway_engine::status::{Activity, GroupReport, RankReport, RankState, Report, Waiting};
use ringway_transport::connection::{Medium, RailTraffic};
use ringway_transport::link::{GroupId, Traffic};

use super::*;

/// A member of group `family` that has made `made` barriers, and may have waited 20 s in the last.
fn view(family: u64, members: &[u32], made: u64, peer: Option<u32>) -> GroupReport {
    GroupReport {
        id: GroupId { family, serial: 0 },
        size: members.len() as u32,
        members: text::ranks(members.iter().copied()),
        made,
        completed: made - u64::from(peer.is_some()),
        calls: Vec::from_iter((made > 0).then(|| (made, "barrier".into()))),
        waiting: peer.map(|peer| Waiting {
            operation: format!("barrier #{made}"),
            call: Some(made),
            elapsed: Duration::from_secs(20),
            peers: vec![peer],
        }),
        failure: None,
    }
}

fn alive(groups: impl Into<Vec<GroupReport>>) -> RankState {
    RankState::Alive(Activity { work: None, groups: groups.into(), ..Activity::default() })
}

fn shown(states: impl IntoIterator<Item = RankState>) -> String {
    let address = ([127, 0, 0, 1], 1).into();
    let rank = |state| RankReport { host: "node".into(), pid: 7, address, state };
    let report = Report { asked: 0, ranks: states.into_iter().map(rank).collect() };
    summary::running(&Diagnosis::of(&decode(&codec::encode(&report)).unwrap()))
}

#[test]
fn one_late_rank_of_the_largest_job_stands_out() {
    let world = view(0, &Vec::from_iter(0..MAX_WORLD), 5, Some(0));
    let late =
        GroupReport { members: world.members.clone(), size: MAX_WORLD, ..view(0, &[], 4, None) };
    let states =
        (0..MAX_WORLD).map(|rank| alive([if rank == 9000 { &late } else { &world }.clone()]));
    let expected = "\
16384 ranks, as rank 0 sees them: 16384 alive
HELD UP for 20s by rank 9000
  rank 9000 (node, pid 7): alive, but not waiting and with no declared work

group of ranks 0-16383
  rank 9000 (node, pid 7): behind, after
      #4 barrier
  ranks 0-8999 and 9001-16383: waiting 20s in barrier #5
";
    assert_eq!(shown(states), expected);
}

#[test]
fn ranks_that_all_differ_still_fit_on_a_page_with_the_culprit_first() {
    let text = shown((0..4000).map(|rank| {
        let pair = [rank / 2 * 2, rank / 2 * 2 + 1];
        let peer = (rank == 3998).then_some(3999);
        let groups = vec![view(pair[0].into(), &pair, 1 + u64::from(peer.is_some()), peer)];
        RankState::Alive(Activity {
            work: Some(format!("shard {rank}")),
            groups,
            ..Activity::default()
        })
    }));
    assert!(text.contains("by rank 3999\n  rank 3999 (node, pid 7): busy with"), "{text}");
    assert!(text.contains("--json\n\ngroup of ranks 3998-3999\n"), "{text}");
    assert!(text.lines().count() < 60 && text.contains("1988 more groups"), "{text}");
}

#[test]
fn ranks_that_each_report_a_world_of_their_own_take_little_memory() {
    let address = ([127, 0, 0, 1], 1).into();
    let rank = |family| {
        let state = alive([GroupReport { size: 1000, ..view(family, &[], 0, None) }]);
        RankReport { host: "node".into(), pid: 7, address, state }
    };
    let report = Report { asked: 0, ranks: (0..1000).map(rank).collect() };
    let absent: usize = Diagnosis::of(&report).groups.iter().map(|group| group.absent.len()).sum();
    assert!(absent < 100_000, "{absent}");
}

#[test]
fn a_wait_is_traced_through_other_groups() {
    let first = alive([view(1, &[0, 1], 2, Some(1))]);
    let second = alive([view(1, &[0, 1], 1, None), view(2, &[1, 2], 1, Some(2))]);
    for last in [alive([view(2, &[1, 2], 0, None)]), alive([]), RankState::Silent] {
        let text = shown([first.clone(), second.clone(), last]);
        assert!(text.contains("HELD UP for 20s by rank 2\n"), "{text}");
    }
}

#[test]
fn a_cycle_is_told_from_a_slow_call() {
    let crossed = |me: u32| {
        alive([view(me.into(), &[0, 1], 1, Some(1 - me)), view((1 - me).into(), &[0, 1], 0, None)])
    };
    assert!(shown([0, 1].map(crossed)).contains("it may be a deadlock"));
    let slow = |me: u32| alive([view(0, &[0, 1], 1, Some(1 - me))]);
    assert!(shown([0, 1].map(slow)).contains("no rank is behind"));
}

#[test]
fn no_field_of_a_report_can_reach_the_terminal_or_a_rank_that_is_not_there() {
    let evil = || "\x1b[2J".to_owned();
    let behind = GroupReport { calls: vec![(1, evil())], ..view(0, &[0, 1, 2], 1, None) };
    let mut ahead = view(0, &[0, 1, 2], 2, Some(u32::MAX));
    (ahead.members, ahead.failure) = (evil(), Some(evil()));
    ahead.waiting.as_mut().unwrap().operation = evil();
    let busy = RankState::Alive(Activity {
        work: Some(evil()),
        groups: vec![behind],
        ..Activity::default()
    });
    let text = shown([alive([ahead]), busy, RankState::Lost(evil())]);
    assert_eq!((text.matches("\\u{1b}[2J").count(), text.find('\x1b')), (6, None), "{text}");
}

#[test]
fn rails_that_are_down_come_before_links_that_have_healed() {
    let rank = |peer, second_is_up, repairs| {
        let rail = |path: &str, is_up| RailTraffic {
            path: path.into(),
            medium: Medium::Tcp,
            sent: 0,
            received: 0,
            is_up,
            is_relayed: false,
        };
        let rails =
            vec![rail("eth0, here -> there", true), rail("eth1\x1b, here -> there", second_is_up)];
        RankState::Alive(Activity {
            links: vec![(peer, Traffic { rails, repairs })],
            repairs,
            ..Activity::default()
        })
    };
    let text = shown([rank(1, true, 2), rank(0, true, 2), rank(3, false, 1), rank(2, true, 0)]);
    let expected = r"
rails
  rank 2 (node, pid 7): eth0 up, eth1\u{1b} DOWN to rank 3; 1 repair
  ranks 0-1: eth0 up, eth1\u{1b} up; 2 repairs
";
    assert!(text.ends_with(expected), "{text}");
}
