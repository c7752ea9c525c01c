//! Listing and ordering the candidate paths to a rank. They lead only to addresses that the rank published.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};

use ringway_transport::interface::{Class, Endpoint};

use super::{Dialler, Path};
use crate::path::Candidate;

/// The most candidates that are tried for one pair.
const MAX_CANDIDATES: usize = 32;

impl Dialler {
    /// The candidate paths to `peer`, best first. Paths that a probe proved come first. Ties go by the user's
    /// preference, and then by the speed that the interfaces report.
    pub(crate) fn candidates(&self, peer: u32) -> Vec<Candidate> {
        let (member, theirs) = (self.roster.member(peer), self.roster.host(peer));
        if self.is_local(peer) {
            let target = (Ipv4Addr::LOCALHOST, member.port).into();
            return vec![Candidate { from: None, to: None, target }];
        }
        let own = theirs.endpoints.iter().enumerate();
        let targets = own
            .map(|(to, endpoint)| (Some(to), SocketAddr::new(endpoint.ip, member.port)))
            .chain(member.advertised.iter().map(|&target| (None, target)));
        let mut candidates: Vec<_> = targets
            .flat_map(|(to, target)| {
                let sources = self.sources(target).into_iter();
                sources.map(move |from| Candidate { from, to, target })
            })
            .collect();
        candidates.sort_by_key(|candidate| {
            let near = candidate.from.map(|from| &self.endpoints()[from]);
            let ends = || near.into_iter().chain(candidate.to.map(|to| &theirs.endpoints[to]));
            (
                !self.is_proven(peer, candidate),
                near.is_none(),
                self.preference(peer, candidate),
                ends().map(|end| end.class).max().unwrap_or(Class::Plain),
                Reverse(ends().map(|end| end.mbps).min()),
                !near.is_some_and(|near| near.subnet().contains(&candidate.target.ip())),
                candidate.target.is_ipv6(),
                // Where all else is equal, both ends of a pair should try the same network first.
                near.map(|near| near.ip.min(candidate.target.ip())),
            )
        });
        candidates.truncate(MAX_CANDIDATES);
        candidates
    }

    /// Whether probing found a network that joins the two ends of `candidate`, in its direction.
    pub(crate) fn is_proven(&self, peer: u32, candidate: &Candidate) -> bool {
        let hosts = (self.roster.member(self.me).host, self.roster.member(peer).host);
        self.topology.get().is_some_and(|topology| topology.connects(hosts, candidate))
    }

    /// Whether the path that `candidate` takes has failed, and is not back yet.
    pub(crate) fn is_down(&self, peer: u32, candidate: &Candidate) -> bool {
        self.near(candidate)
            .is_some_and(|near| self.failed_paths.is_down(&Path::new(peer, &near.nic)))
    }

    /// Where `candidate` stands in the user's order of interfaces. 0 is best.
    pub(crate) fn preference(&self, peer: u32, candidate: &Candidate) -> u32 {
        let near = candidate.from.map(|from| &self.endpoints()[from]);
        let far = candidate.to.map(|to| &self.roster.host(peer).endpoints[to]);
        near.into_iter().chain(far).map(|end| u32::from(end.preference)).sum()
    }

    /// Why the link to `peer` does not use this host's other interfaces, for the log.
    pub(crate) fn unused_nics(&self, peer: u32, used: &[IpAddr]) -> Vec<String> {
        let used = self.endpoints().iter().filter(|endpoint| used.contains(&endpoint.ip));
        let mut nics: Vec<_> = used.map(|endpoint| &endpoint.nic).collect();
        if nics.is_empty() {
            return Vec::new();
        }
        let (candidates, host) = (self.candidates(peer), self.roster.member(self.me).host);
        let mut reasons = Vec::new();
        for (index, endpoint) in self.endpoints().iter().enumerate() {
            if nics.contains(&&endpoint.nic) {
                continue;
            }
            nics.push(&endpoint.nic);
            let works = |way: &Candidate| way.from == Some(index) && self.is_proven(peer, way);
            let failure = self.topology.get().and_then(|topology| topology.failure(host, index));
            let reason = match failure {
                _ if self.failed_paths.is_down(&Path::new(peer, &endpoint.nic)) => {
                    "has failed".into()
                }
                _ if candidates.iter().any(works) => "is not known to be a path of its own".into(),
                Some(failure) => format!("does not reach it: {failure}"),
                None => "does not reach it".into(),
            };
            reasons.push(format!("{} {reason}", endpoint.nic));
        }
        reasons
    }

    /// The endpoints to dial `target` from, at most one for each interface: those in the target's subnet, and the one
    /// that the routing table picks. If the target is outside our subnets, routes may depend on the source address, so
    /// other endpoints that have a route are included too.
    pub fn sources(&self, target: SocketAddr) -> Vec<Option<usize>> {
        let endpoints = self.endpoints();
        let mut found: Vec<usize> = Vec::new();
        let mut add = |test: &dyn Fn(&Endpoint) -> bool| {
            for (index, endpoint) in endpoints.iter().enumerate() {
                let new_nic = found.iter().all(|&seen| endpoints[seen].nic != endpoint.nic);
                if new_nic && endpoint.ip.is_ipv4() == target.is_ipv4() && test(endpoint) {
                    found.push(index);
                }
            }
            !found.is_empty()
        };
        let (picked, routed) =
            (route(None, target), |end: &Endpoint| route(Some(end.ip), target).is_some());
        let near = |endpoint: &Endpoint| endpoint.subnet().contains(&target.ip());
        add(&near);
        add(&|endpoint| Some(endpoint.ip) == picked);
        let local = endpoints
            .iter()
            .any(|end| end.ip == target.ip() || (end.class != Class::Internal && near(end)));
        if !local && !add(&|endpoint| endpoint.class == Class::Plain && routed(endpoint)) {
            add(&routed);
        }
        if found.is_empty() { vec![None] } else { found.into_iter().map(Some).collect() }
    }
}

/// The source address that the routing table gives packets to `target`, if it has a route.
/// Connecting a datagram socket sends nothing.
fn route(source: Option<IpAddr>, target: SocketAddr) -> Option<IpAddr> {
    let any = if target.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
    let socket = UdpSocket::bind((source.unwrap_or(any), 0)).ok()?;
    socket.connect(target).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
