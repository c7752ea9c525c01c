//! The hosts, the networks that their addresses suggest, and the pairs to try on each.

mod networks;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ringway_bootstrap::Placement;
use ringway_control::{Roster, plane};
use ringway_transport::interface::Endpoint;

use self::networks::{Ignored, Network};
use crate::evidence::{Evidence, Pair};
use crate::facts::Facts;
use crate::names;

/// Up to this many hosts, every pair is probed. `all_pairs` raises the limit to `MOST_ALL_PAIRS`.
const ALL_PAIRS: usize = 64;
const MOST_ALL_PAIRS: usize = 256;

/// A path from this rank.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    /// The rank at the other end.
    pub peer: u32,
    /// An index into the endpoints of this rank's host, and one into the peer's.
    pub(crate) ends: (usize, usize),
    /// Whether to probe verbs. The TCP connection then serves only to set them up.
    pub(crate) verbs: bool,
    pub(crate) socket: Socket,
}

/// Whether a probe's socket is tied to its interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Socket {
    /// Tied if that works, as in a job.
    Either,
    /// Where interfaces share a subnet, an untied socket would pass a dead one by way of another.
    Tied,
    Untied,
}

/// The hosts and networks of a job. All ranks derive the same value, from the roster and the facts.
#[derive(Debug)]
pub struct Cluster {
    pub(crate) roster: Arc<Roster>,
    /// By rank; `None` for one that never came.
    pub(crate) facts: Vec<Option<Facts>>,
    /// Each host's ranks. The first of them makes the host's probes.
    pub(crate) hosts: Vec<Vec<u32>>,
    /// Where this rank's launcher has put the ranks.
    pub(crate) placement: Placement,
    networks: Vec<Network>,
    /// The endpoints that are on no network.
    pub(crate) ignored: Ignored,
    pub(crate) sampled: bool,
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
        let (placement, networks, ignored) = Default::default();
        let mut cluster = Self { roster, facts, hosts, placement, networks, ignored, sampled };
        if cluster.hosts.len() > 1 {
            (cluster.networks, cluster.ignored) = networks::find(&cluster);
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
        self.networks[network].is_verbs
    }

    /// Whether both hosts of a pair are on `network`.
    pub fn has(&self, network: usize, (from, to): Pair) -> bool {
        let on = |host: &usize| {
            self.networks.get(network).is_some_and(|network| network.ends.contains_key(host))
        };
        from != to && on(&from) && on(&to)
    }

    /// The pairs to try: all, or from each host to those a power of two away. Hosts that have the same address
    /// are left out, since either of them may answer.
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
        let owners =
            self.duplicates(network).into_values().flatten().filter(|owner| owner.0 == network);
        let owners = BTreeSet::from_iter(owners.map(|(_, host)| host));
        pairs.retain(|(from, to)| !owners.contains(from) && !owners.contains(to));
        pairs
    }

    /// The probe for a pair. Verbs are set up over a TCP network that works for the pair, so without one there is no
    /// probe.
    pub fn probe(&self, network: usize, pair: Pair, evidence: &Evidence) -> Option<Probe> {
        let works = |&other: &usize| evidence.get(other, pair).is_some_and(|sample| sample.works());
        let verbs = self.is_verbs(network);
        let carrier = if verbs { (0..network).find(works)? } else { network };
        let Network { ends, shared_subnet, .. } = &self.networks[carrier];
        let socket = match shared_subnet {
            None => Socket::Either,
            Some(_) if evidence.entangled.contains(&carrier) => Socket::Untied,
            Some(_) => Socket::Tied,
        };
        let ends = (*ends.get(&pair.0)?, *ends.get(&pair.1)?);
        Some(Probe { peer: self.hosts[pair.1][0], ends, verbs, socket })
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
        self.networks[network].ends.keys().copied().collect()
    }

    pub(crate) fn endpoints(&self, host: usize) -> &[Endpoint] {
        &self.roster.host(self.hosts[host][0]).endpoints
    }

    pub(crate) fn endpoint(&self, network: usize, host: usize) -> Option<&Endpoint> {
        let Network { ends, is_verbs, .. } = &self.networks[network];
        ends.get(&host).filter(|_| !is_verbs).map(|&index| &self.endpoints(host)[index])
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
        name_of(self.endpoints_on(network).map(|end| &*end.nic).collect())
    }

    pub(crate) fn subnets(&self, network: usize) -> Vec<String> {
        let subnets = BTreeSet::from_iter(self.endpoints_on(network).map(Endpoint::subnet));
        subnets.iter().map(ToString::to_string).collect()
    }

    pub(crate) fn facts(&self, host: usize) -> &Facts {
        self.facts[self.hosts[host][0] as usize].as_ref().expect("a host has only ranks that came")
    }

    /// `rail2 on node03`. Over verbs, the network's name stands for the host's ports.
    pub(crate) fn interfaces(&self, network: usize, hosts: &[usize]) -> String {
        let nics = BTreeSet::from_iter(
            hosts.iter().filter_map(|&host| Some(&*self.endpoint(network, host)?.nic)),
        );
        format!("{} on {}", name_of(nics), self.names(hosts))
    }

    /// The sets of networks that share a subnet.
    pub(crate) fn shared_subnets(&self) -> Vec<Vec<usize>> {
        let mut sets = BTreeMap::<_, Vec<usize>>::new();
        for (index, network) in self.networks.iter().enumerate() {
            sets.entry(network.shared_subnet).or_default().push(index);
        }
        sets.remove(&None);
        sets.into_values().collect()
    }

    /// Each address on `network` that several hosts have, with the network and the host of each owner. An owner may be on
    /// another network of the same subnet.
    pub(crate) fn duplicates(&self, network: usize) -> BTreeMap<IpAddr, Vec<(usize, usize)>> {
        let (subnet, mut owners) =
            (self.networks[network].shared_subnet, BTreeMap::<_, Vec<(usize, usize)>>::new());
        for (index, other) in self.networks.iter().enumerate() {
            let is_relevant =
                index == network || (subnet.is_some() && other.shared_subnet == subnet);
            for &host in other.ends.keys().filter(|_| is_relevant) {
                self.endpoint(index, host)
                    .inspect(|end| owners.entry(end.ip).or_default().push((index, host)));
            }
        }
        owners.retain(|_, all| {
            all.iter().any(|owner| owner.0 == network)
                && all.iter().any(|owner| owner.1 != all[0].1)
        });
        owners
    }
}

fn name_of(nics: BTreeSet<&str>) -> String {
    if nics.is_empty() {
        "verbs".into()
    } else {
        Vec::from_iter(nics.into_iter().take(3)).join("/")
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
