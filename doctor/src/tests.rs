//! Clusters that are too large for the lab, with made-up measurements.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ringway_control::Roster;
use ringway_control::path::DialError;
use ringway_control::roster::{Host, Member};
use ringway_transport::interface::{Class, Endpoint};

use crate::analysis::{Check, report};
use crate::cluster::Cluster;
use crate::evidence::{Evidence, Facts, Pair, Reach, Sample, Timing};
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

fn report_of(cluster: &Cluster, mbps: impl Fn(Pair) -> Option<f32>) -> Report {
    let mut evidence = Evidence::default();
    for pair in cluster.pairs(0) {
        let timing = mbps(pair).map(|mbps| Timing { round_trip_us: 30.0, mbps });
        let reach = Reach {
            failure: timing.is_none().then_some(DialError::NoReply),
            mtu: timing.map(|_| 1500),
        };
        evidence.add(0, pair, Sample { reach, timing });
    }
    report(cluster, &evidence, &Check::Passed, 0)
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
    for all_pairs in [false, true] {
        let report = report_of(&cluster(256, all_pairs), |(from, to)| match (from, to) {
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
                (FindingKind::SlowUplink, 256, 0),
                (FindingKind::HostName, 256, 0)
            ]
        );
        assert_eq!(report.networks[0].islands.iter().map(Vec::len).collect::<Vec<_>>(), [64; 4]);
        let text = report.to_string();
        assert!(text.lines().count() <= 10 && text.lines().all(|line| line.len() < 200), "{text}");
        // For a look at the page of a large cluster.
        if let Ok(path) = std::env::var("DOCTOR_PAGE") {
            std::fs::write(path, report.to_html()).unwrap();
        }
    }
}

#[test]
fn an_uplink_that_is_slow_one_way_and_a_slow_majority_are_found() {
    let kinds = |mbps: fn(Pair) -> f32| {
        let report = report_of(&cluster(5, false), |pair| Some(mbps(pair)));
        report.findings.into_iter().map(|finding| (finding.kind, finding.hosts)).collect::<Vec<_>>()
    };
    let one_way = kinds(|(from, to)| if from < 2 && to >= 2 { 10.0 } else { 200.0 });
    assert_eq!(one_way, [(FindingKind::SlowUplink, vec![0, 1, 2, 3, 4])]);
    let most = kinds(|(from, to)| if from.max(to) >= 2 { 10.0 } else { 200.0 });
    assert_eq!(most, [(FindingKind::SlowHost, vec![2, 3, 4])]);
}
