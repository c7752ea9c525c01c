//! The topology itself: a graph whose vertices are the hosts' endpoints, grouped into networks.

use std::collections::BTreeSet;

use bincode::{Decode, Encode};

use crate::roster::Host;

use ringway_base::{Fault, FaultKind, codec};

use crate::Roster;
use crate::path::{Candidate, DialError};

/// Up to this many hosts, every pair is probed. Beyond, a host probes at most this many a round.
pub(super) const ALL_PAIRS: usize = 32;
/// The most rounds of probes.
const MAX_ROUNDS: u32 = 4;

/// A host, and one of its endpoints or else its advertised addresses.
pub(super) type Place = (u32, Option<usize>);

/// The outcome of trying one candidate path to `host`.
#[derive(Clone, Debug, Encode, Decode)]
pub(crate) struct Probe {
    pub(crate) host: u32,
    pub(crate) candidate: Candidate,
    pub(crate) failure: Option<DialError>,
}

/// Which hosts reach which. Hosts are numbered as in [`Roster::hosts`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Topology {
    /// For each host, a vertex for each endpoint, and a last vertex for its advertised addresses.
    pub(super) vertices: Vec<Vec<Vertex>>,
    /// Pairs, lower host first, that were probed and have no path either way.
    pub(super) cut: BTreeSet<(u32, u32)>,
    /// Pairs of endpoints, lower first, that are on one tied network but were probed and have no tied path either way.
    /// ARP leads each host's packets for an address to the interface that happened to answer it first.
    pub(super) untied: BTreeSet<[Place; 2]>,
    /// A spanning forest of the pairs that reach each other: each host's parent, or the host itself for a root. It is
    /// empty if all hosts reach each other. The control plane includes these pairs, so it needs no relays.
    pub(super) parents: Vec<u32>,
    /// How many rounds of probes it was built from.
    pub(super) rounds: u32,
    /// Whether another round of probes is needed.
    pub(super) unsettled: bool,
    /// Why no chain of hosts joins the job, if probing has ended so.
    pub(super) split: Option<Split>,
}

/// A job that no chain of hosts joins.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Split {
    /// The partitions, and what was tried.
    pub fault: Fault,
    /// Whether the cause is one that waiting does not cure.
    pub is_lasting: bool,
}

/// What is known of one endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub(super) struct Vertex {
    pub(super) network: Option<u32>,
    /// The part of that network which it reaches with tied sockets, by a number of another series.
    pub(super) tied_network: Option<u32>,
    /// The part of that network which it is wired to. That is its tied network, but does not depend on ARP's luck.
    pub(super) segment: Option<u32>,
    /// Whether a probe has reached this endpoint. An endpoint behind NAT can only dial out.
    pub(super) accepts: bool,
    /// Why a probe from it failed, if one did.
    pub(super) failure: Option<DialError>,
}

impl Topology {
    /// The topology before any probe. It is already settled if all ranks are on one host.
    pub fn blank(roster: &Roster) -> Self {
        let vertices =
            roster.hosts.iter().map(|host| vec![Vertex::default(); host.endpoints.len() + 1]);
        Self { vertices: vertices.collect(), unsettled: roster.spans_hosts(), ..Self::default() }
    }

    /// Decodes the topology of `roster`, and makes it safe to use.
    pub fn decode(bytes: &[u8], roster: &Roster) -> Result<Self, Fault> {
        let hosts = &roster.hosts;
        let fits =
            |(vertices, host): (&Vec<Vertex>, &Host)| vertices.len() == host.endpoints.len() + 1;
        let sound = |topology: &Self| {
            topology.vertices.len() == hosts.len()
                && topology.vertices.iter().zip(hosts).all(fits)
                && [0, hosts.len()].contains(&topology.parents.len())
                && topology.parents.iter().all(|&parent| (parent as usize) < hosts.len())
                && !(topology.unsettled && topology.rounds >= MAX_ROUNDS)
        };
        let malformed = || Fault::new(FaultKind::Protocol, "the topology is malformed");
        let mut topology = codec::decode(bytes).ok().filter(sound).ok_or_else(malformed)?;
        for vertex in topology.vertices.iter_mut().flatten() {
            vertex.failure = vertex.failure.take().map(DialError::sanitized);
        }
        if let Some(split) = &mut topology.split {
            split.fault = split.fault.clone().sanitized().within(roster.size());
        }
        Ok(topology)
    }

    /// Why the job cannot run on these paths, if it cannot.
    pub fn split(&self) -> Option<&Split> {
        self.split.as_ref()
    }

    /// Whether another round of probes is needed.
    pub fn is_unsettled(&self) -> bool {
        self.unsettled
    }

    /// Whether every host reaches every other.
    pub fn is_flat(&self) -> bool {
        self.parents.is_empty()
    }

    /// Whether some hosts are not joined even by a chain of relays.
    pub(crate) fn is_split(&self) -> bool {
        (0..).zip(&self.parents).filter(|&(host, &parent)| host == parent).count() > 1
    }

    /// How many more rounds of probes are allowed. A small job needs a second round only to confirm that it is split.
    pub(crate) fn rounds_left(&self) -> u32 {
        let most = if self.vertices.len() <= ALL_PAIRS { 2 } else { MAX_ROUNDS };
        most.saturating_sub(self.rounds)
    }

    /// Whether one network joins two endpoints of `hosts`, so that the first can dial the second. An untied socket
    /// counts only where neither endpoint has a tied path to the other host, since it may take any interface.
    pub(crate) fn connects(
        &self,
        (near, far): (u32, u32),
        (from, to): (usize, Option<usize>),
        is_untied: bool,
    ) -> bool {
        let (from, to) = ((near, Some(from)), (far, to));
        let vertex = |(host, endpoint): Place| self.vertex(host, endpoint);
        let is_tied = |a: Place, b: Place| {
            vertex(a).tied_network.is_some()
                && vertex(a).tied_network == vertex(b).tied_network
                && !self.untied.contains(&[a.min(b), a.max(b)])
        };
        let ties = |end, host: u32| {
            let endpoints = (0..self.vertices[host as usize].len() - 1).map(Some);
            endpoints.chain([None]).any(|other| is_tied(end, (host, other)))
        };
        vertex(to).accepts
            && vertex(from).network == vertex(to).network
            && !self.cut.contains(&(near.min(far), near.max(far)))
            && if is_untied { !ties(from, far) && !ties(to, near) } else { is_tied(from, to) }
    }

    /// A number for the switches or the cable that a host's endpoint is wired to.
    pub(crate) fn segment(&self, host: u32, endpoint: usize) -> Option<u32> {
        self.vertex(host, Some(endpoint)).segment
    }

    /// Why a probe from a host's endpoint failed, if one did.
    pub(crate) fn failure(&self, host: u32, endpoint: usize) -> Option<&DialError> {
        self.vertex(host, Some(endpoint)).failure.as_ref()
    }

    pub(super) fn vertex(&self, host: u32, endpoint: Option<usize>) -> &Vertex {
        let vertices = &self.vertices[host as usize];
        &vertices[endpoint.unwrap_or(vertices.len() - 1)]
    }

    /// Whether two hosts have a path between them, in either direction.
    pub(super) fn direct(&self, a: u32, b: u32, roster: &Roster) -> bool {
        let joins = |near: &Vertex| {
            let same = |far: &Vertex| far.network == near.network && (near.accepts || far.accepts);
            near.network.is_some() && self.vertices[b as usize].iter().any(same)
        };
        roster.hosts[a as usize].stack == roster.hosts[b as usize].stack
            || (self.vertices[a as usize].iter().any(joins)
                && !self.cut.contains(&(a.min(b), a.max(b))))
    }

    pub(super) fn hosts(&self) -> std::ops::Range<u32> {
        0..self.vertices.len() as u32
    }
}
