//! Building the topology on rank 0, from the probes of all hosts.

use std::collections::{BTreeMap, BTreeSet};

use ringway_base::{Fault, FaultKind, codec};

use super::graph::{ALL_PAIRS, Place, Probe, Topology, Vertex};
use crate::Roster;
use crate::path::DialError;
use crate::sets::Sets;

/// Every probe so far, with the host that made it.
#[derive(Debug, Default)]
pub struct TopologyBuilder {
    probes: Vec<(u32, Probe)>,
    rounds: u32,
}

impl TopologyBuilder {
    /// Adds one round's reports, one from each rank, and returns the topology for [`Topology::decode`].
    pub fn add(&mut self, reports: &[Vec<u8>], roster: &Roster) -> Result<Vec<u8>, Fault> {
        for (rank, report) in (0..roster.size()).zip(reports) {
            let host = roster.member(rank).host;
            let fits = |index: Option<usize>, host: u32| {
                let endpoints = roster.hosts.get(host as usize).map(|host| host.endpoints.len());
                endpoints.is_some_and(|endpoints| index.is_none_or(|index| index < endpoints))
            };
            let sound = |probe: &Probe| {
                fits(probe.candidate.from, host) && fits(probe.candidate.to, probe.host)
            };
            let probes =
                codec::decode::<Vec<Probe>>(report).ok().filter(|all| all.iter().all(sound));
            let probes = probes.ok_or_else(|| {
                let text = format!("{} sent a malformed report of its probes", roster.name(rank));
                Fault::new(FaultKind::Protocol, text).blaming(rank)
            })?;
            self.probes.extend(probes.into_iter().map(|probe| (host, probe)));
        }
        self.rounds += 1;
        let mut topology = self.build(roster);
        if topology.is_split() && !topology.unsettled {
            topology.split = Some(topology.explain_split(&self.probes, roster));
        }
        Ok(codec::encode(&topology))
    }

    fn build(&self, roster: &Roster) -> Topology {
        let mut topology = Topology { rounds: self.rounds, ..Topology::blank(roster) };
        let mut starts = vec![0];
        for vertices in &topology.vertices {
            starts.push(starts[starts.len() - 1] + vertices.len());
        }
        let node = |host: u32, endpoint: Option<usize>| {
            endpoint.map_or(starts[host as usize + 1] - 1, |index| starts[host as usize] + index)
        };
        let mut nodes = vec![Vertex::default(); starts[starts.len() - 1]];
        let (mut sets, mut tied_sets) = (Sets::new(nodes.len()), Sets::new(nodes.len()));
        let mut joined = BTreeMap::<(u32, u32), bool>::new();
        let mut strays = Vec::new();
        for (host, Probe { host: peer, candidate, failure }) in &self.probes {
            *joined.entry((*host.min(peer), *host.max(peer))).or_default() |= failure.is_none();
            let (from, to) = (node(*host, candidate.from), node(*peer, candidate.to));
            match failure {
                Some(failure) => {
                    nodes[from].failure.get_or_insert_with(|| failure.clone());
                    strays.extend((*failure == DialError::OtherInterface).then_some((from, to)));
                }
                None => {
                    (nodes[from].network, nodes[to].network, nodes[to].accepts) =
                        (Some(0), Some(0), true);
                    sets.join(from, to);
                    if !candidate.is_untied {
                        (nodes[from].tied_network, nodes[to].tied_network) = (Some(0), Some(0));
                        tied_sets.join(from, to);
                    }
                }
            }
        }
        // If ARP leads some of a network's packets for an endpoint to another interface, it may soon lead all there.
        for (from, to) in strays {
            if tied_sets.find(from) == tied_sets.find(to) {
                nodes[to].tied_network = None;
                nodes[to].failure = Some(DialError::OtherInterface);
            }
        }
        let mut segments = tied_sets.clone();
        for (host, Probe { host: peer, candidate, .. }) in self.untied_within_subnets(roster) {
            segments.join(node(*host, candidate.from), node(*peer, candidate.to));
        }
        let vertices = topology.vertices.iter_mut().flatten();
        for (index, (vertex, node)) in vertices.zip(nodes).enumerate() {
            let network = node.network.map(|_| sets.find(index) as u32);
            let tied_network = node.tied_network.map(|_| tied_sets.find(index) as u32);
            let segment = node.network.map(|_| segments.find(index) as u32);
            *vertex = Vertex { network, tied_network, segment, ..node };
        }
        topology.cut =
            joined.into_iter().filter(|(_, joined)| !joined).map(|(pair, _)| pair).collect();
        topology.untied = self.untied_pairs(&topology);

        if !all_reach_each_other(&topology, roster) {
            topology.parents = topology.forest(roster);
        }
        // If a sample of the pairs shows any gap, probe again, so that no pair is relayed needlessly.
        let has_gaps = roster.hosts.len() > ALL_PAIRS && !topology.is_flat() && self.rounds < 3;
        topology.unsettled = has_gaps || (topology.is_split() && topology.rounds_left() > 0);
        topology
    }

    /// The untied successes within a subnet in which their two hosts have no tied path.
    fn untied_within_subnets(&self, roster: &Roster) -> Vec<&(u32, Probe)> {
        let within = |(host, Probe { host: peer, candidate, failure }): &(u32, Probe)| {
            let subnet = roster.hosts[*host as usize].endpoints[candidate.from?].subnet();
            let pair = (*host.min(peer), *host.max(peer));
            (failure.is_none() && subnet.contains(&candidate.target.ip())).then_some((pair, subnet))
        };
        let (mut untied, tied): (Vec<_>, Vec<_>) =
            self.probes.iter().partition(|(_, probe)| probe.candidate.is_untied);
        let tied = BTreeSet::from_iter(tied.into_iter().filter_map(within));
        untied.retain(|probe| within(probe).is_some_and(|key| !tied.contains(&key)));
        untied
    }

    fn untied_pairs(&self, topology: &Topology) -> BTreeSet<[Place; 2]> {
        let mut works = BTreeMap::<[Place; 2], bool>::new();
        for (host, probe) in self.probes.iter().filter(|(_, probe)| !probe.candidate.is_untied) {
            let (a, b) = ((*host, probe.candidate.from), (probe.host, probe.candidate.to));
            *works.entry([a.min(b), a.max(b)]).or_default() |= probe.failure.is_none();
        }
        let is_exception = |ends @ [a, b]: &[Place; 2]| {
            let [one, other] =
                ends.map(|(host, endpoint)| topology.vertex(host, endpoint).tied_network);
            one.is_some() && one == other && !topology.cut.contains(&(a.0, b.0))
        };
        works
            .into_iter()
            .filter(|(ends, works)| !works && is_exception(ends))
            .map(|(ends, _)| ends)
            .collect()
    }
}

fn all_reach_each_other(topology: &Topology, roster: &Roster) -> bool {
    // Usually one network joins all hosts. That takes one pass to check, and the general test is quadratic.
    let whole = |network| {
        let on = |vertices: &Vec<Vertex>| {
            vertices.iter().any(|p| p.accepts && p.network == Some(network))
        };
        topology.vertices.iter().all(on)
    };
    topology.cut.is_empty()
        && (topology.vertices[0].iter().filter_map(|vertex| vertex.network).any(whole)
            || topology.hosts().all(|a| (0..a).all(|b| topology.direct(a, b, roster))))
}

/// A well-formed report for the fuzz target to start from, with a probe for every four bytes.
#[cfg(fuzzing)]
pub fn fuzz_report(bytes: &[u8]) -> Vec<u8> {
    let probe = |&[host, from, to, failure]: &[u8; 4]| {
        let [from, to] = [from, to].map(|index| usize::from(index % 3).checked_sub(1));
        let failures =
            [DialError::NoRoute, DialError::OtherInterface, DialError::Other("\x1b".into())];
        Probe {
            host: u32::from(host % 4),
            candidate: crate::path::Candidate {
                from,
                to,
                target: ([10, 0, 0, 1], 1).into(),
                is_untied: host >= 128,
            },
            failure: failures.get(usize::from(failure % 6)).cloned(),
        }
    };
    codec::encode(&bytes.as_chunks().0.iter().map(probe).collect::<Vec<_>>())
}
