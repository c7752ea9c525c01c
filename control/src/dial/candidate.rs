//! Listing and ordering the candidate paths to a rank. They lead only to addresses that the rank published.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};

use ringway_transport::interface::{Class, Endpoint};

use super::{Dialler, Path};
use crate::path::Candidate;
use crate::speeds::{Best, Speed};

/// The most pairs of addresses that are tried between two hosts. It allows for ten interfaces in one subnet.
const MAX_CANDIDATES: usize = 128;

impl Dialler {
    /// The candidate paths to `peer`, best first. Paths that a probe proved come first. Ties go by the user's
    /// preference, then by what was measured, and last by what the interfaces claim.
    pub(crate) fn candidates(&self, peer: u32) -> Vec<Candidate> {
        let (member, theirs) = (self.roster.member(peer), self.roster.host(peer));
        if self.is_local(peer) {
            let target = (Ipv4Addr::LOCALHOST, member.port).into();
            return vec![Candidate { from: None, to: None, target, is_untied: false }];
        }
        let own = theirs.endpoints.iter().enumerate();
        let targets = own
            .map(|(to, endpoint)| (Some(to), SocketAddr::new(endpoint.ip, member.port)))
            .chain(member.advertised.iter().map(|&target| (None, target)));
        let mut candidates = Vec::new();
        for (to, target) in targets {
            for from in self.sources(target) {
                let tied = Candidate { from, to, target, is_untied: false };
                let may_untie = from.is_some() && self.ends(peer, &tied).any(Endpoint::may_untie);
                candidates.push(tied);
                candidates.extend(may_untie.then_some(Candidate { is_untied: true, ..tied }));
            }
        }
        let best = self.best_speeds(peer, &candidates);
        candidates.sort_by_cached_key(|candidate| {
            let (near, ends) = (self.near(candidate), || self.ends(peer, candidate));
            let is_proven = self.is_proven(peer, candidate);
            (
                (!is_proven, near.is_none(), !is_proven && candidate.is_untied),
                self.preference(peer, candidate),
                self.is_spare(peer, candidate, &best),
                self.speed(peer, candidate).map(|speed| best.shortfall(speed)).unwrap_or_default(),
                candidate.is_untied,
                ends().map(|end| end.class).max().unwrap_or(Class::Plain),
                Reverse(ends().map(|end| end.mbps).min()),
                !near.is_some_and(|near| near.subnet().contains(&candidate.target.ip())),
                candidate.target.is_ipv6(),
                near.is_some_and(|near| ends().any(|end| end.nic != near.nic)),
                // Where all else is equal, both ends of a pair should try the same network first.
                near.map(|near| near.ip.min(candidate.target.ip())),
            )
        });
        candidates.truncate(2 * MAX_CANDIDATES);
        candidates
    }

    /// The candidates that probing has proven, best first.
    pub(crate) fn proven_candidates(&self, peer: u32) -> Vec<Candidate> {
        let mut candidates = self.candidates(peer);
        candidates.retain(|candidate| self.is_proven(peer, candidate));
        candidates
    }

    /// The endpoints of `candidate`, this host's first. An advertised address has none.
    pub(crate) fn ends(&self, peer: u32, candidate: &Candidate) -> impl Iterator<Item = &Endpoint> {
        let far = candidate.to.map(|to| &self.roster.host(peer).endpoints[to]);
        self.near(candidate).into_iter().chain(far)
    }

    /// The measured speed of `candidate`, which is that of its slower end.
    pub(crate) fn speed(&self, peer: u32, candidate: &Candidate) -> Option<Speed> {
        let (speeds, hosts) = (self.speeds.get()?, [self.me, peer]);
        let ends = hosts.into_iter().zip([candidate.from, candidate.to]);
        ends.filter_map(|(rank, end)| speeds.of(self.roster.member(rank).host, end?))
            .reduce(Speed::in_series)
    }

    /// The best that the proven ones of `candidates` offer, apart from tunnels.
    pub(crate) fn best_speeds(&self, peer: u32, candidates: &[Candidate]) -> Best {
        let counts = |way: &&Candidate| self.is_proven(peer, way) && !self.is_tunnel(peer, way);
        candidates.iter().filter(counts).filter_map(|way| self.speed(peer, way)).collect()
    }

    /// Whether `candidate` is a tunnel that may run over another path, and so would add nothing to it.
    pub(crate) fn is_spare(&self, peer: u32, candidate: &Candidate, best: &Best) -> bool {
        self.is_tunnel(peer, candidate)
            && !self.speed(peer, candidate).is_some_and(|speed| best.cannot_carry(speed))
    }

    pub(crate) fn is_tunnel(&self, peer: u32, candidate: &Candidate) -> bool {
        self.ends(peer, candidate).any(|end| end.is_tunnel)
    }

    /// Whether probing found a network that joins the two ends of `candidate`, in its direction.
    pub(crate) fn is_proven(&self, peer: u32, candidate: &Candidate) -> bool {
        let hosts = (self.roster.member(self.me).host, self.roster.member(peer).host);
        self.topology.get().zip(candidate.from).is_some_and(|(topology, from)| {
            topology.connects(hosts, (from, candidate.to), candidate.is_untied)
        })
    }

    /// Whether the path that `candidate` takes has failed, and is not back yet.
    pub(crate) fn is_down(&self, peer: u32, candidate: &Candidate) -> bool {
        self.near(candidate)
            .is_some_and(|near| self.failed_paths.is_down(&Path::new(peer, &near.nic)))
    }

    /// Where `candidate` stands in the user's order of interfaces. 0 is best.
    pub(crate) fn preference(&self, peer: u32, candidate: &Candidate) -> u32 {
        self.ends(peer, candidate).map(|end| u32::from(end.preference)).sum()
    }

    /// Why the link to `peer` does not use this host's other interfaces, for the log.
    pub(crate) fn unused_nics(&self, peer: u32, used: &[IpAddr]) -> Vec<String> {
        let used = self.endpoints().iter().filter(|endpoint| used.contains(&endpoint.ip));
        let mut nics: Vec<_> = used.map(|endpoint| &endpoint.nic).collect();
        if nics.is_empty() {
            return Vec::new();
        }
        let (candidates, host) = (self.proven_candidates(peer), self.roster.member(self.me).host);
        let mut reasons = Vec::new();
        for (index, endpoint) in self.endpoints().iter().enumerate() {
            if nics.contains(&&endpoint.nic) {
                continue;
            }
            nics.push(&endpoint.nic);
            let works = |way: &Candidate| way.from == Some(index);
            let failure = self.topology.get().and_then(|topology| topology.failure(host, index));
            let reason = match failure {
                _ if self.failed_paths.is_down(&Path::new(peer, &endpoint.nic)) => {
                    "has failed".into()
                }
                _ if candidates.iter().any(works) && endpoint.is_tunnel => {
                    "is a tunnel, and kept as a spare".into()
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
