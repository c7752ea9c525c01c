//! The choice of probes and the topology builder, on clusters that exist only as tables.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringway_base::{Fault, FaultKind, codec};
use ringway_transport::interface::{Class, Endpoint};

use super::graph::ALL_PAIRS;
use super::*;
use crate::Roster;
use crate::path::{Candidate, DialError};
use crate::roster::{Host, Member};

/// For each host, the switch that each of its interfaces is plugged into.
struct Cluster {
    switches: Vec<Vec<u32>>,
    /// Hosts that can only dial out.
    hidden: Vec<u32>,
    roster: Roster,
}

impl Cluster {
    /// Two ranks a host, dealt round-robin. Every interface claims to be in one subnet.
    fn new(switches: Vec<Vec<u32>>) -> Self {
        let endpoint = |host: usize, nic: usize| Endpoint {
            nic: format!("eth{nic}"),
            ip: IpAddr::from([10, nic as u8, (host >> 8) as u8, host as u8]),
            prefix: 8,
            mbps: 0,
            mtu: 1500,
            class: Class::Plain,
            preference: 0,
            tie: Default::default(),
            is_tunnel: false,
        };
        let hosts = switches.iter().enumerate().map(|(host, nics)| Host {
            island: 0,
            name: format!("node{host}"),
            stack: host as u64,
            endpoints: (0..nics.len()).map(|nic| endpoint(host, nic)).collect(),
        });
        let count = switches.len() as u32;
        let members = (0..2 * count).map(|rank| Member { host: rank % count, ..Member::default() });
        let roster =
            Roster { hosts: hosts.collect(), members: members.collect(), heartbeat: Duration::MAX };
        Self { switches, hidden: Vec::new(), roster }
    }

    fn probes(&self, from: u32, host: u32) -> Vec<Probe> {
        let mut probes = Vec::new();
        for (near, a) in self.switches[from as usize].iter().enumerate() {
            for (far, b) in self.switches[host as usize].iter().enumerate() {
                let target = (self.roster.hosts[host as usize].endpoints[far].ip, 4000).into();
                let candidate =
                    Candidate { from: Some(near), to: Some(far), target, is_untied: false };
                let failure = (a != b || self.hidden.contains(&host)).then_some(DialError::NoReply);
                probes.push(Probe { host, candidate, failure });
            }
        }
        probes
    }

    fn joined(&self, a: u32, b: u32) -> bool {
        let works = |a, b| self.probes(a, b).iter().any(|probe| probe.failure.is_none());
        a == b || works(a, b) || works(b, a)
    }

    fn discover(&self) -> Result<Topology, Fault> {
        let (mut topology, mut builder) =
            (Topology::blank(&self.roster), TopologyBuilder::default());
        while topology.is_unsettled() {
            let report = |rank: u32| {
                let first = topology.hosts().contains(&rank);
                let targets = if first { topology.targets(rank, &self.roster) } else { Vec::new() };
                assert!(targets.len() <= ALL_PAIRS);
                codec::encode(
                    &targets.iter().flat_map(|&to| self.probes(rank, to)).collect::<Vec<_>>(),
                )
            };
            let reports: Vec<_> = (0..self.roster.size()).map(report).collect();
            topology = Topology::decode(&builder.add(&reports, &self.roster)?, &self.roster)?;
        }
        topology.split.take().map_or(Ok(topology), |split| Err(split.fault))
    }

    /// Every pair is joined as the topology says, and so is the control plane.
    fn check(&self, topology: &Topology) {
        let (roster, hosts) = (&self.roster, topology.hosts().end);
        for (a, b) in
            topology.hosts().flat_map(|a| (0..a).step_by(1 + a as usize / 20).map(move |b| (a, b)))
        {
            let relays = topology.relays(a, b, roster, |_| true);
            assert_eq!(relays.is_empty(), self.joined(a, b), "hosts {a} and {b}");
            let chain: Vec<u32> = [&[a], &relays[..], &[b]].concat();
            assert!(
                chain.windows(2).all(|hop| self.joined(hop[0] % hosts, hop[1] % hosts)),
                "{chain:?}"
            );
            assert!(relays.iter().all(|&relay| topology.may_relay(relay, roster)));
        }
        let neighbours: Vec<_> =
            (0..roster.size()).map(|rank| topology.neighbours(rank, roster)).collect();
        let (mut reached, mut queue) = (BTreeSet::from([0]), vec![0]);
        while let Some(rank) = queue.pop() {
            for &peer in &neighbours[rank as usize] {
                assert!(
                    neighbours[peer as usize].contains(&rank)
                        && self.joined(rank % hosts, peer % hosts)
                );
                queue.extend(reached.insert(peer).then_some(peer));
            }
        }
        assert_eq!(reached.len(), neighbours.len());
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// Hosts fall into partitions in any order, and one gateway, anywhere, has an interface in each.
    #[test]
    fn partitions_in_any_order_are_found_and_joined(
        partitions in prop::collection::vec(prop_oneof![8 => 0..2u32, 1 => 2..5u32], 2..150),
        gateway: prop::sample::Index,
    ) {
        let mut switches: Vec<_> = partitions.iter().map(|&partition| vec![partition]).collect();
        *gateway.get_mut(&mut switches) = (0..5).collect();
        let cluster = Cluster::new(switches);
        cluster.check(&cluster.discover().unwrap());
    }

    /// A small job is probed pair by pair, so any cluster at all is drawn exactly.
    #[test]
    fn any_small_cluster_is_mapped_exactly(
        switches in prop::collection::vec(prop::collection::vec(0..5u32, 1..4), 2..12),
        hidden in prop::collection::vec(0..12u32, 0..4),
    ) {
        let cluster = Cluster { hidden, ..Cluster::new(switches) };
        let hosts = 0..cluster.switches.len() as u32;
        let mut reached = BTreeSet::from([0]);
        for host in hosts.clone().cycle().take(144) {
            if reached.iter().any(|&other| cluster.joined(host, other)) {
                reached.insert(host);
            }
        }
        match cluster.discover() {
            Ok(topology) => cluster.check(&topology),
            Err(fault) => prop_assert!(reached.len() < hosts.len(), "{}", fault),
        }
    }
}

#[test]
fn a_whole_network_takes_one_round_whatever_else_there_is() {
    let cluster = Cluster::new((0..300).map(|host| vec![1 + host / 150, 0, 10 + host]).collect());
    let topology = cluster.discover().unwrap();
    assert!(
        topology.is_flat()
            && topology.rounds == 1
            && topology.relay_warning(&cluster.roster).is_none()
    );
    let text = topology.describe(&cluster.roster);
    assert!(text.starts_with("600 ranks, 300 hosts, 3 networks, 2 partitions\n"), "{text}");
    assert_eq!(text.lines().count(), 6);
}

#[test]
fn a_split_job_is_shown_its_partitions_and_what_was_tried() {
    let fault = Cluster::new(vec![vec![0], vec![1], vec![0], vec![1]]).discover().unwrap_err();
    let lines: Vec<_> = fault.text.lines().map(str::trim).collect();
    assert_eq!(
        lines[..4],
        [
            "the hosts fall into 2 partitions with no path between them",
            "partition: node0, node2 (ranks 0, 2, 4 and 6)",
            "partition: node1, node3 (ranks 1, 3, 5 and 7)",
            "node0 to node1: tried eth0, 10.0.0.0 -> 10.0.0.1:4000: no reply",
        ]
    );
}

#[test]
fn a_report_or_topology_that_does_not_fit_the_job_is_refused() {
    let (small, large) = (Cluster::new(vec![vec![0]; 2]), Cluster::new(vec![vec![0, 1]; 3]));
    let reports = vec![codec::encode(&large.probes(0, 2)); 4];
    assert_eq!(
        TopologyBuilder::default().add(&reports, &small.roster).unwrap_err().kind,
        FaultKind::Protocol
    );
    assert!(Topology::decode(&codec::encode(&large.discover().unwrap()), &small.roster).is_err());
}

#[test]
fn a_relay_that_is_gone_is_passed_over() {
    let cluster = Cluster::new(vec![vec![0], vec![1], vec![0, 1], vec![0, 1]]);
    let topology = cluster.discover().unwrap();
    for survivor in [2, 3, 6, 7] {
        assert_eq!(topology.relays(0, 1, &cluster.roster, |rank| rank == survivor), [survivor]);
    }
}
