//! Building the topology on rank 0, from the probes of all hosts.

use std::collections::BTreeMap;

use ringway_base::{Fault, FaultKind, codec};

use super::graph::{ALL_PAIRS, Probe, Topology, Vertex};
use crate::Roster;

/// Every probe so far, with the host that made it.
#[derive(Debug, Default)]
pub struct TopologyBuilder {
    probes: Vec<(u32, Probe)>,
    rounds: u32,
}

impl TopologyBuilder {
    /// Adds one round's reports, one from each rank, and returns the topology for [`Topology::decode`]. Fails if no
    /// round is left and the hosts are not all joined, even through relays.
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
        let topology = self.build(roster);
        if topology.is_split() && !topology.unsettled {
            return Err(topology.explain_split(&self.probes, roster));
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
        let mut sets: Vec<usize> = (0..nodes.len()).collect();
        let mut joined = BTreeMap::<(u32, u32), bool>::new();
        for (host, Probe { host: peer, candidate, failure }) in &self.probes {
            *joined.entry((*host.min(peer), *host.max(peer))).or_default() |= failure.is_none();
            let (from, to) = (node(*host, candidate.from), node(*peer, candidate.to));
            match failure {
                Some(failure) => drop(nodes[from].failure.get_or_insert_with(|| failure.clone())),
                None => {
                    (nodes[from].network, nodes[to].network, nodes[to].accepts) =
                        (Some(0), Some(0), true);
                    let (a, b) = (find_root(&mut sets, from), find_root(&mut sets, to));
                    sets[a.max(b)] = a.min(b);
                }
            }
        }
        let vertices = topology.vertices.iter_mut().flatten();
        for (index, (vertex, node)) in vertices.zip(nodes).enumerate() {
            let network = node.network.map(|_| find_root(&mut sets, index) as u32);
            *vertex = Vertex { network, ..node };
        }
        topology.cut =
            joined.into_iter().filter(|(_, joined)| !joined).map(|(pair, _)| pair).collect();

        if !all_reach_each_other(&topology, roster) {
            topology.parents = topology.forest(roster);
        }
        // If a sample of the pairs shows any gap, probe again, so that no pair is relayed needlessly.
        let has_gaps = roster.hosts.len() > ALL_PAIRS && !topology.is_flat() && self.rounds < 3;
        topology.unsettled = has_gaps || (topology.is_split() && topology.rounds_left() > 0);
        topology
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

/// Union-find's root of `node`.
fn find_root(sets: &mut [usize], mut node: usize) -> usize {
    while sets[node] != node {
        sets[node] = sets[sets[node]];
        node = sets[node];
    }
    node
}

/// A well-formed report for the fuzz target to start from, with a probe for every four bytes.
#[cfg(fuzzing)]
pub fn fuzz_report(bytes: &[u8]) -> Vec<u8> {
    use crate::path::DialError;
    let probe = |&[host, from, to, failure]: &[u8; 4]| {
        let [from, to] = [from, to].map(|index| usize::from(index % 3).checked_sub(1));
        let failures = [DialError::NoRoute, DialError::Refused, DialError::Other("\x1b".into())];
        Probe {
            host: u32::from(host % 4),
            candidate: crate::path::Candidate { from, to, target: ([10, 0, 0, 1], 1).into() },
            failure: failures.get(usize::from(failure % 6)).cloned(),
        }
    };
    codec::encode(&bytes.as_chunks().0.iter().map(probe).collect::<Vec<_>>())
}
