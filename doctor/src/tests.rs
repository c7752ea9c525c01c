//! Clusters that are too large for the lab, with made-up measurements.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ringway_base::Fault;
use ringway_control::Roster;
use ringway_control::path::DialError;
use ringway_control::roster::{Host, Member};
use ringway_transport::interface::{Class, Endpoint};

use crate::analysis::{Check, report};
use crate::cluster::Cluster;
use crate::evidence::{Evidence, Loss, Observation, Pair, Reach, Timing};
use crate::facts::Facts;
use crate::measure::sequence::{self, Measure, Round, Test};
use crate::report::{FindingKind, Report};

/// Each rack of 32 has a subnet of its own.
fn cluster(hosts: usize, all_pairs: bool) -> Cluster {
    let endpoint = |n: usize| Endpoint {
        nic: "eth0".into(),
        ip: [10, 0, (n / 32) as u8, (n % 32 + 1) as u8].into(),
        prefix: 24,
        mbps: 0,
        mtu: 1500,
        class: Class::Plain,
        preference: 0,
        tie: Default::default(),
        is_tunnel: false,
    };
    let host = |n| Host {
        name: format!("node{n:04}"),
        stack: n as u64,
        endpoints: vec![endpoint(n)],
        island: 0,
    };
    let members = (0..hosts as u32).map(|host| Member { host, ..Member::default() }).collect();
    let roster =
        Roster { hosts: (0..hosts).map(host).collect(), members, heartbeat: Duration::ZERO };
    let facts = |n| {
        Some(Facts { resolved: vec![endpoint(n).ip], descriptors: 1 << 20, ..Facts::default() })
    };
    Cluster::new(Arc::new(roster), (0..hosts).map(facts).collect(), all_pairs)
}

/// Measures a model, which gives the speed of a path while the paths of its round are busy. A path with none is dead.
struct Model<'a, F> {
    cluster: &'a Cluster,
    evidence: Evidence,
    mbps: F,
}

impl<F: Fn(Pair, &[Pair]) -> Option<f32>> Measure for Model<'_, F> {
    fn evidence(&mut self) -> &mut Evidence {
        &mut self.evidence
    }

    fn has_all_ranks(&self) -> bool {
        true
    }

    fn probe(&mut self, _: &[usize]) -> Result<(), Fault> {
        for pair in self.cluster.pairs(0) {
            let failure = (self.mbps)(pair, &[pair]).is_none().then_some(DialError::NoReply);
            self.evidence.add(0, pair, Observation::Reach(Reach { failure, ..Reach::default() }));
        }
        Ok(())
    }

    fn test(&mut self, test: Test, _: Duration, rounds: Vec<Round>) -> Result<(), Fault> {
        for (_, round) in rounds {
            for &pair in &round {
                let timing = |mbps| Timing { round_trip_us: 30.0, mbps, is_cpu_bound: false };
                let observation = match test {
                    Test::Loss => {
                        Observation::Loss(Loss { sent: 1000, lost: 0, round_trip_us: 30 })
                    }
                    Test::Timing(trial) => {
                        Observation::Timing(trial, (self.mbps)(pair, &round).map(timing))
                    }
                };
                self.evidence.add(0, pair, observation);
            }
        }
        Ok(())
    }
}

fn report_of(cluster: &Cluster, mbps: impl Fn(Pair, &[Pair]) -> Option<f32>) -> Report {
    let mut model = Model { cluster, evidence: Evidence::default(), mbps };
    sequence::run(cluster, &mut model).unwrap();
    report(cluster, &model.evidence, &Check::Passed, 0)
}

fn faults(report: &Report) -> Vec<(FindingKind, Vec<usize>)> {
    report.findings.iter().map(|finding| (finding.kind, finding.hosts.clone())).collect()
}

#[test]
fn rounds_have_every_pair_once_and_no_host_twice() {
    for (hosts, pairs, most_rounds) in
        [(2, 2, 2), (7, 42, 14), (64, 4032, 128), (65, 65 * 12, 48), (1000, 18_000, 72)]
    {
        let cluster = cluster(hosts, false);
        let rounds = cluster.rounds(cluster.pairs(0));
        assert_eq!((cluster.networks(), BTreeSet::from_iter(rounds.concat()).len()), (1, pairs));
        assert_eq!(BTreeSet::from_iter(rounds.concat().iter().map(|pair| pair.0)).len(), hosts);
        assert!(rounds.len() <= most_rounds, "{} rounds for {hosts}", rounds.len());
        for round in rounds {
            assert_eq!(
                BTreeSet::from_iter(round.iter().flat_map(|&(a, b)| [a, b])).len(),
                2 * round.len()
            );
        }
    }
}

#[test]
fn a_large_cluster_with_several_faults_fits_on_a_screen() {
    let report = report_of(&cluster(256, false), |(from, to), _| match (from, to) {
        (_, 200) => None,
        (77, _) => Some(900.0),
        _ if from / 64 != to / 64 => Some(2000.0),
        _ => Some(20_000.0 + (from * 31 + to * 17) as f32 % 5000.0),
    });
    let findings: Vec<_> = report
        .findings
        .iter()
        .map(|finding| (finding.kind, finding.hosts.len(), finding.hosts[0]))
        .collect();
    assert_eq!(
        findings,
        [
            (FindingKind::OneWay, 1, 200),
            (FindingKind::SlowHost, 1, 77),
            (FindingKind::SlowUplink, 256, 0)
        ]
    );
    assert_eq!(report.networks[0].islands.iter().map(Vec::len).collect::<Vec<_>>(), [64; 4]);
    let text = report.to_string();
    assert!(
        text.lines().count() <= 20
            && text.lines().filter(|line| !line.contains("export")).all(|line| line.len() < 200),
        "{text}"
    );
    // For a look at the page of a large cluster.
    if let Ok(path) = std::env::var("DOCTOR_PAGE") {
        std::fs::write(path, report.to_html()).unwrap();
    }
}

#[test]
fn an_uplink_that_is_slow_one_way_and_a_slow_majority_are_found() {
    let kinds =
        |mbps: fn(Pair) -> f32| faults(&report_of(&cluster(5, false), |pair, _| Some(mbps(pair))));
    let one_way = kinds(|(from, to)| if from < 2 && to >= 2 { 10.0 } else { 200.0 });
    assert_eq!(one_way, [(FindingKind::SlowUplink, vec![0, 1, 2, 3, 4])]);
    let most = kinds(|(from, to)| if from.max(to) >= 2 { 10.0 } else { 200.0 });
    assert_eq!(most, [(FindingKind::SlowHost, vec![2, 3, 4])]);
    let one_path = kinds(|pair| if pair == (3, 1) { 90.0 } else { 200.0 });
    assert_eq!(one_path, [(FindingKind::SlowPath, vec![1, 3])]);
}

#[test]
fn an_uplink_with_a_fast_path_each_way_is_not_called_slow() {
    let report = report_of(&cluster(8, false), |(from, to), _| {
        let is_fast = from / 4 == to / 4 || [(0, 4), (5, 1)].contains(&(from, to));
        Some(if is_fast { 200.0 } else { 50.0 })
    });
    let kinds = Vec::from_iter(faults(&report).into_iter().map(|(kind, _)| kind));
    assert_eq!(kinds, [FindingKind::SlowPath, FindingKind::Oversubscribed]);
}

#[test]
fn racks_are_found_however_their_hosts_are_numbered() {
    let in_order: fn(usize) -> usize = |host| host / 8;
    for (hosts, rack, uplink_in_hosts) in [
        (16, in_order, 2.0),
        (32, |host| host % 4, 2.0),
        (24, |host| host * host / 5 % 2, 3.0),
        (128, |host| host / 32, 8.0),
    ] {
        let mbps = |(from, to): Pair, round: &[Pair]| {
            let crossing = || round.iter().filter(|&&(a, b)| rack(a) != rack(b));
            let sharing = [
                crossing().filter(|pair| rack(pair.0) == rack(from)).count(),
                crossing().filter(|pair| rack(pair.1) == rack(to)).count(),
            ];
            let share = if rack(from) == rack(to) {
                1.0
            } else {
                uplink_in_hosts / sharing[0].max(sharing[1]) as f32
            };
            Some(1000.0 * share.min(1.0))
        };
        let report = report_of(&cluster(hosts, false), mbps);
        assert_eq!(
            Vec::from_iter(faults(&report).into_iter().map(|fault| fault.0)),
            [FindingKind::Oversubscribed],
            "{report}"
        );
        let racks = report.networks[0]
            .islands
            .iter()
            .map(|island| BTreeSet::from_iter(island.iter().map(|&host| rack(host))));
        assert!(
            racks
                .map(|racks| racks.len())
                .eq(BTreeSet::from_iter((0..hosts).map(rack)).iter().map(|_| 1)),
            "{report}"
        );
    }
}

#[test]
fn a_switch_that_cannot_carry_all_its_ports_is_a_fault_without_racks() {
    let report =
        report_of(&cluster(6, false), |_, round| Some((2100.0 / round.len() as f32).min(1000.0)));
    assert_eq!(faults(&report), [(FindingKind::Congested, Vec::from_iter(0..6))], "{report}");
}

#[test]
fn a_loss_too_light_for_any_one_path_is_put_down_to_its_host() {
    let (cluster, mut evidence) = (cluster(64, false), Evidence::default());
    for (from, to) in cluster.pairs(0) {
        let lost = if to == 9 { from as u32 % 4 } else { 0 };
        evidence.add(0, (from, to), Observation::Reach(Reach::default()));
        evidence.add(0, (from, to), Observation::Loss(Loss { sent: 400, lost, round_trip_us: 30 }));
    }
    assert_eq!(
        faults(&report(&cluster, &evidence, &Check::Passed, 0)),
        [(FindingKind::Loss, vec![9])]
    );
}

#[test]
fn a_path_that_stalls_only_under_load_is_a_fault() {
    let report = report_of(&cluster(6, false), |pair, round| {
        (pair != (1, 2) || round.len() < 4).then_some(1000.0)
    });
    assert_eq!(faults(&report), [(FindingKind::Congested, vec![1, 2])], "{report}");
}
