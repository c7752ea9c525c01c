//! The hosts, the networks that their addresses suggest, and the pairs to try on each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ringway_control::{Roster, plane};
use ringway_transport::interface::{Class, Endpoint};

use crate::evidence::{Evidence, Facts, Pair};
use crate::names;

/// Up to this many hosts, every pair is probed. `all_pairs` raises the limit to `MOST_ALL_PAIRS`.
const ALL_PAIRS: usize = 64;
const MOST_ALL_PAIRS: usize = 256;
/// The most networks that are tried.
const MAX_NETWORKS: usize = 12;

/// A path from this rank.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    /// The rank at the other end.
    pub peer: u32,
    /// An index into the endpoints of this rank's host, and one into the peer's.
    pub ends: (usize, usize),
    /// Whether to probe verbs. The TCP connection then serves only to set them up.
    pub verbs: bool,
}

/// The hosts and networks of a job. All ranks derive the same value, from the roster and the facts.
#[derive(Debug)]
pub struct Cluster {
    pub(crate) roster: Arc<Roster>,
    /// By rank; `None` for one that never came.
    pub(crate) facts: Vec<Option<Facts>>,
    /// Each host's ranks. The first of them makes the host's probes.
    pub(crate) hosts: Vec<Vec<u32>>,
    pub(crate) networks: Vec<Members>,
    /// Addresses that are not meant to join hosts, in words.
    pub(crate) ignored: BTreeSet<String>,
    pub(crate) sampled: bool,
}

/// The hosts on one network.
#[derive(Debug)]
pub(crate) enum Members {
    /// With the index of each one's endpoint.
    Tcp(BTreeMap<usize, usize>),
    Verbs(BTreeSet<usize>),
}

impl Cluster {
    /// `all_pairs` asks for every pair even in a large cluster.
    pub fn new(roster: Arc<Roster>, facts: Vec<Option<Facts>>, all_pairs: bool) -> Self {
        let facts: Vec<_> = facts.into_iter().map(|facts| facts.map(Facts::sanitized)).collect();
        let mut stacks = BTreeMap::<u64, Vec<u32>>::new();
        for (rank, _) in (0..roster.size()).zip(&facts).filter(|(_, facts)| facts.is_some()) {
            stacks.entry(roster.host(rank).stack).or_default().push(rank);
        }
        let hosts: Vec<_> = stacks.into_values().collect();
        let sampled = hosts.len() > if all_pairs { MOST_ALL_PAIRS } else { ALL_PAIRS };
        let mut cluster =
            Self { roster, facts, hosts, networks: Vec::new(), ignored: BTreeSet::new(), sampled };
        if cluster.hosts.len() > 1 {
            cluster.find_networks();
        }
        cluster
    }

    /// The ranks that never arrived at the rendezvous.
    pub fn absent_ranks(&self) -> BTreeSet<u32> {
        (0..self.roster.size()).filter(|&rank| self.facts[rank as usize].is_none()).collect()
    }

    /// The host whose probes `rank` makes, if there is one.
    pub fn host_probed_by(&self, rank: u32) -> Option<usize> {
        self.hosts.iter().position(|ranks| ranks[0] == rank)
    }

    /// How many networks there are. Verbs, if any, come last.
    pub fn networks(&self) -> usize {
        self.networks.len()
    }

    /// Whether a network is that of the RDMA ports.
    pub fn is_verbs(&self, network: usize) -> bool {
        matches!(self.networks[network], Members::Verbs(_))
    }

    /// Whether both hosts of a pair are on `network`.
    pub fn has(&self, network: usize, (from, to): Pair) -> bool {
        let on = |host: &usize| match self.networks.get(network) {
            Some(Members::Tcp(ends)) => ends.contains_key(host),
            Some(Members::Verbs(hosts)) => hosts.contains(host),
            None => false,
        };
        from != to && on(&from) && on(&to)
    }

    /// The pairs to try: all, or from each host to those a power of two away.
    pub fn pairs(&self, network: usize) -> Vec<Pair> {
        let members = self.members(network);
        let count = members.len() as u32;
        let mut pairs = Vec::new();
        for (index, &from) in (0..).zip(&members) {
            let others =
                if self.sampled { plane::neighbours(index, count) } else { (0..count).collect() };
            let others = others.into_iter().filter(|&other| other != index);
            pairs.extend(others.map(|other| (from, members[other as usize])));
        }
        pairs
    }

    /// The probe for a pair. Verbs are set up over a TCP network that works for the pair, so without one there is no
    /// probe.
    pub fn probe(&self, network: usize, pair: Pair, evidence: &Evidence) -> Option<Probe> {
        let works = |&other: &usize| evidence.get(other, pair).is_some_and(|sample| sample.works());
        let verbs = self.is_verbs(network);
        let carrier = if verbs { (0..network).find(works)? } else { network };
        let Members::Tcp(ends) = &self.networks[carrier] else { return None };
        let ends = (*ends.get(&pair.0)?, *ends.get(&pair.1)?);
        Some(Probe { peer: self.hosts[pair.1][0], ends, verbs })
    }

    /// Sorts pairs into rounds in which no host takes part twice.
    pub fn rounds(&self, pairs: impl IntoIterator<Item = Pair>) -> Vec<Vec<Pair>> {
        let mut pairs: Vec<_> = pairs.into_iter().collect();
        // Pairs with the same sum have no host in common, so sorting by sum packs the rounds well.
        pairs.sort_by_key(|&(from, to)| ((from + to) % self.hosts.len(), from > to));
        let mut rounds = Vec::<(Vec<bool>, Vec<Pair>)>::new();
        for (from, to) in pairs {
            let free =
                rounds.iter().position(|(busy, _)| !busy[from] && !busy[to]).unwrap_or_else(|| {
                    rounds.push((vec![false; self.hosts.len()], Vec::new()));
                    rounds.len() - 1
                });
            let (busy, round) = &mut rounds[free];
            (busy[from], busy[to]) = (true, true);
            round.push((from, to));
        }
        rounds.into_iter().map(|(_, round)| round).collect()
    }

    pub(crate) fn members(&self, network: usize) -> Vec<usize> {
        match &self.networks[network] {
            Members::Tcp(ends) => ends.keys().copied().collect(),
            Members::Verbs(hosts) => hosts.iter().copied().collect(),
        }
    }

    pub(crate) fn endpoints(&self, host: usize) -> &[Endpoint] {
        &self.roster.host(self.hosts[host][0]).endpoints
    }

    pub(crate) fn endpoint(&self, network: usize, host: usize) -> Option<&Endpoint> {
        let Members::Tcp(ends) = &self.networks[network] else { return None };
        Some(&self.endpoints(host)[*ends.get(&host)?])
    }

    pub(crate) fn name(&self, host: usize) -> &str {
        &self.roster.host(self.hosts[host][0]).name
    }

    pub(crate) fn names<'a>(&self, hosts: impl IntoIterator<Item = &'a usize>) -> String {
        names::hosts(hosts.into_iter().map(|&host| self.name(host)))
    }

    fn endpoints_on(&self, network: usize) -> impl Iterator<Item = &Endpoint> {
        (0..self.hosts.len()).filter_map(move |host| self.endpoint(network, host))
    }

    /// The names of a network's interfaces, or `verbs`.
    pub(crate) fn network_name(&self, network: usize) -> String {
        let nics = BTreeSet::from_iter(self.endpoints_on(network).map(|end| &*end.nic));
        let nics = Vec::from_iter(nics.into_iter().take(3));
        if nics.is_empty() { "verbs".into() } else { nics.join("/") }
    }

    pub(crate) fn subnets(&self, network: usize) -> Vec<String> {
        let subnets = BTreeSet::from_iter(self.endpoints_on(network).map(Endpoint::subnet));
        subnets.iter().map(ToString::to_string).collect()
    }

    /// Each subnet is a network. Routed subnets with no host in common are merged if their interfaces have the same
    /// name, or if each is its hosts' best interface.
    fn find_networks(&mut self) {
        let mut subnets = BTreeMap::<_, BTreeMap<usize, usize>>::new();
        let mut ignored = BTreeSet::new();
        for host in 0..self.hosts.len() {
            let endpoints = self.endpoints(host);
            let best = endpoints.iter().map(|end| end.class).min().unwrap_or(Class::Plain);
            for (index, end) in endpoints.iter().enumerate() {
                if end.class == best {
                    subnets.entry(end.subnet()).or_default().entry(host).or_insert(index);
                } else {
                    ignored.insert(end.nic.clone());
                }
            }
        }
        let mut networks: Vec<_> = subnets.into_values().collect();
        let first = |ends: &BTreeMap<usize, usize>| {
            ends.iter().next().map(|(&host, &index)| (index, self.endpoints(host)[index].clone()))
        };
        // One address on several hosts joins none of them.
        let is_private = |ends: &mut BTreeMap<usize, usize>| {
            let ips = ends.iter().map(|(&host, &index)| self.endpoints(host)[index].ip);
            ends.len() > 1 && BTreeSet::from_iter(ips).len() == 1
        };
        let nic = |ends| Some(first(&ends)?.1.nic);
        ignored.extend(networks.extract_if(.., is_private).filter_map(nic));
        // A subnet of one address, such as a service's, says nothing of its interface.
        let is_lone = |end: &Endpoint| end.prefix == end.subnet().max_prefix_len();
        for by_name in [true, false] {
            let mut merged = Vec::<BTreeMap<usize, usize>>::new();
            for ends in networks {
                let alike = |other: &&mut BTreeMap<usize, usize>| {
                    first(&ends).zip(first(other)).is_some_and(|((a_index, a), (b_index, b))| {
                        a.ip.is_ipv4() == b.ip.is_ipv4()
                            && if by_name {
                                a.nic == b.nic && !is_lone(&a) && !is_lone(&b)
                            } else {
                                a_index + b_index == 0
                            }
                    }) && ends.keys().all(|host| !other.contains_key(host))
                };
                match merged.iter_mut().find(alike) {
                    Some(other) => other.extend(ends),
                    None => merged.push(ends),
                }
            }
            networks = merged;
        }
        networks.sort_by_key(|ends| std::cmp::Reverse(ends.len()));
        let kept = networks.iter().take(MAX_NETWORKS).filter(|ends| ends.len() > 1).count();
        ignored.extend(networks.drain(kept..).filter_map(nic));
        let has_ports = |&host: &usize| self.roster.member(self.hosts[host][0]).media.verbs.is_ok();
        let verbs = Some(BTreeSet::from_iter((0..self.hosts.len()).filter(has_ports)))
            .filter(|hosts| hosts.len() > 1);
        self.networks =
            networks.into_iter().map(Members::Tcp).chain(verbs.map(Members::Verbs)).collect();
        self.ignored = ignored;
    }
}

/// The sets of `hosts` that `pairs` join, largest first.
pub(crate) fn components(
    hosts: &[usize],
    pairs: impl IntoIterator<Item = Pair>,
) -> Vec<Vec<usize>> {
    let mut neighbours = BTreeMap::<usize, Vec<usize>>::new();
    for (a, b) in pairs {
        neighbours.entry(a).or_default().push(b);
        neighbours.entry(b).or_default().push(a);
    }
    let (mut unseen, mut parts) = (BTreeSet::from_iter(hosts.iter().copied()), Vec::new());
    while let Some(start) = unseen.pop_first() {
        let (mut part, mut next) = (vec![start], 0);
        while let Some(host) = part.get(next) {
            let others = neighbours.remove(host).into_iter().flatten();
            part.extend(others.filter(|other| unseen.remove(other)));
            next += 1;
        }
        part.sort_unstable();
        parts.push(part);
    }
    parts.sort_by_key(|part| std::cmp::Reverse(part.len()));
    parts
}
