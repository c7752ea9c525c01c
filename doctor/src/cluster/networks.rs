//! Sorting the hosts' addresses into networks: sets of interfaces, one for each host, that are meant to reach each other.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use ringway_transport::interface::{Class, Endpoint, MAX_ENDPOINTS};

use super::Cluster;

/// Why each endpoint that is on no network is not, by its host and its index.
pub(crate) type Ignored = BTreeMap<(usize, usize), String>;
/// Hosts, each with the index of an endpoint.
type Ends = BTreeMap<usize, usize>;

#[derive(Debug)]
pub(super) struct Network {
    /// Over verbs, only the hosts mean anything.
    pub(super) ends: Ends,
    pub(super) is_verbs: bool,
    /// A number for its subnet, if some host has several interfaces in that.
    pub(super) shared_subnet: Option<usize>,
}

/// The networks, with verbs last, and the endpoints that are left over.
pub(super) fn find(cluster: &Cluster) -> (Vec<Network>, Ignored) {
    let (mut subnets, mut ignored) =
        (BTreeMap::<_, BTreeMap<usize, Vec<usize>>>::new(), Ignored::new());
    for host in 0..cluster.hosts.len() {
        let endpoints = cluster.endpoints(host);
        let best = endpoints.iter().map(|end| end.class).min().unwrap_or(Class::Plain);
        for (index, end) in endpoints.iter().enumerate() {
            if end.class != best {
                let why = match end.class {
                    Class::LinkLocal => "the address is link-local",
                    _ => "the interface serves containers or guests",
                };
                ignored.insert((host, index), why.into());
                continue;
            }
            let known = subnets.entry(end.subnet()).or_default().entry(host).or_default();
            if known.iter().all(|&other| endpoints[other].nic != end.nic) {
                known.push(index);
            }
        }
    }
    let mut networks = Vec::new();
    for (number, hosts) in subnets.into_values().enumerate() {
        let rails = rails(cluster, hosts);
        let shared_subnet = (rails.len() > 1).then_some(number);
        networks.extend(rails.into_iter().map(|ends| Network {
            ends,
            is_verbs: false,
            shared_subnet,
        }));
    }
    let mut ignore = |network: Network, why: String| {
        ignored.extend(network.ends.into_iter().map(|end| (end, why.clone())));
    };
    // One address on several hosts joins none of them.
    let is_private = |Network { ends, .. }: &mut Network| {
        let ips = ends.iter().map(|(&host, &index)| cluster.endpoints(host)[index].ip);
        ends.len() > 1 && BTreeSet::from_iter(ips).len() == 1
    };
    for network in networks.extract_if(.., is_private) {
        let why = format!("each of these hosts has the address {}", first(cluster, &network).1.ip);
        ignore(network, why);
    }
    let mut networks = merge_routed(cluster, networks);
    networks.sort_by_key(|network| Reverse(network.ends.len()));
    let kept = networks.iter().take(MAX_ENDPOINTS).filter(|network| network.ends.len() > 1).count();
    for network in networks.drain(kept..) {
        let why = match network.ends.len() {
            1 => "no other host has an interface to match".into(),
            _ => format!("only {MAX_ENDPOINTS} networks are tested"),
        };
        ignore(network, why);
    }
    let has_ports =
        |&host: &usize| cluster.roster.member(cluster.hosts[host][0]).media.verbs.is_ok();
    let ends = Ends::from_iter((0..cluster.hosts.len()).filter(has_ports).map(|host| (host, 0)));
    networks.extend((ends.len() > 1).then_some(Network {
        ends,
        is_verbs: true,
        shared_subnet: None,
    }));
    (networks, ignored)
}

/// Divides the interfaces that hosts have in one subnet into networks. They are matched by name with those of a host that
/// has the most, and otherwise in order of address.
fn rails(cluster: &Cluster, mut hosts: BTreeMap<usize, Vec<usize>>) -> Vec<Ends> {
    let nic = |host: usize, index: usize| &*cluster.endpoints(host)[index].nic;
    for (&host, indexes) in &mut hosts {
        indexes.sort_by_key(|&index| cluster.endpoints(host)[index].ip);
    }
    let fullest = hosts.iter().rev().max_by_key(|(_, indexes)| indexes.len());
    let names = Vec::from_iter(
        fullest
            .into_iter()
            .flat_map(|(&host, indexes)| indexes.iter().map(move |&index| nic(host, index))),
    );
    let mut rails = vec![Ends::new(); names.len()];
    for (host, mut indexes) in hosts {
        indexes.sort_by_key(|&index| !names.contains(&nic(host, index)));
        for index in indexes {
            let named = names.iter().position(|&name| name == nic(host, index));
            let rail = named.or_else(|| rails.iter().position(|rail| !rail.contains_key(&host)));
            rails[rail.expect("no host has more than the fullest")].insert(host, index);
        }
    }
    rails
}

/// Merges subnets that have no host in common if their interfaces have the same name, or if each is its hosts' best
/// interface.
fn merge_routed(cluster: &Cluster, mut networks: Vec<Network>) -> Vec<Network> {
    // A subnet of one address, such as a service's, says nothing of its interface.
    let is_lone = |end: &Endpoint| end.prefix == end.subnet().max_prefix_len();
    for by_name in [true, false] {
        let mut merged = Vec::<Network>::new();
        for network in networks {
            let (a_index, a) = first(cluster, &network);
            let alike = |other: &&mut Network| {
                let (b_index, b) = first(cluster, other);
                let is_like = if by_name {
                    a.nic == b.nic && !is_lone(a) && !is_lone(b)
                } else {
                    a_index + b_index == 0
                };
                is_like
                    && a.ip.is_ipv4() == b.ip.is_ipv4()
                    && network.ends.keys().all(|host| !other.ends.contains_key(host))
            };
            match merged.iter_mut().find(alike) {
                Some(other) => {
                    other.ends.extend(network.ends);
                    other.shared_subnet = other.shared_subnet.or(network.shared_subnet);
                }
                None => merged.push(network),
            }
        }
        networks = merged;
    }
    networks
}

/// The endpoint of a network's first host, and its index.
fn first<'a>(cluster: &'a Cluster, network: &Network) -> (usize, &'a Endpoint) {
    let (&host, &index) = network.ends.first_key_value().expect("a network has a host");
    (index, &cluster.endpoints(host)[index])
}
