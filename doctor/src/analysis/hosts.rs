//! Advice on the hosts themselves: names, settings, MTUs, GPUs and limits.

use std::collections::{BTreeMap, BTreeSet};

use ringway_base::text;
use ringway_transport::verbs::Unavailable;

use super::advice::Advice;
use super::reach;
use crate::cluster::Cluster;
use crate::evidence::Evidence;
use crate::facts::Facts;
use crate::names;
use crate::report::{Finding, FindingKind};

/// Gloo opens a socket to every other rank for each group, and a data loader takes hundreds.
const LEAST_DESCRIPTORS: u64 = 4096;
/// What ringway needs for 16 peers. NCCL needs more.
const LEAST_LOCKED_BYTES: u64 = 8 << 20;

/// The hosts on which each value of some property occurs.
type HostsByValue = BTreeMap<String, BTreeSet<usize>>;

/// The network that a host's name resolves to there, which is the one that Gloo would use.
pub(super) fn default_network(cluster: &Cluster, host: usize) -> Option<usize> {
    let address = *cluster.facts(host).resolved.first()?;
    (0..cluster.networks())
        .find(|&network| cluster.endpoint(network, host).is_some_and(|end| end.ip == address))
}

/// Whether the user's choice of interfaces may have left the host's default network out.
pub(super) fn default_is_untried(cluster: &Cluster, host: usize) -> bool {
    ["GLOO_SOCKET_IFNAME", "RINGWAY_IFNAME"]
        .iter()
        .any(|name| cluster.facts(host).settings.contains_key(*name))
        && default_network(cluster, host).is_none()
}

pub(super) fn findings(cluster: &Cluster, evidence: &Evidence, advice: &Advice) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut add = |kind, groups: HostsByValue, describe: &dyn Fn(&str, String) -> String| {
        for (what, hosts) in groups.into_iter().take(8) {
            let text = describe(&what, cluster.names(&hosts));
            findings.push(Finding::new(kind, None, hosts, text));
        }
    };
    let joins_all_hosts = |network| reach::joins_all_hosts(cluster, evidence, network);
    let whole: Vec<_> = (0..cluster.networks()).map(joins_all_hosts).collect();
    let resolved = group(cluster, |host, _, facts| {
        match (facts.resolved.first(), default_network(cluster, host)) {
            _ if cluster.hosts.len() == 1 || facts.settings.contains_key("GLOO_SOCKET_IFNAME") => {
                None
            }
            (None, _) => Some("nothing".into()),
            (Some(address), _) if address.is_loopback() => Some("loopback".into()),
            (_, None) if default_is_untried(cluster, host) => None,
            (_, None) => Some("an address that is on none of these networks".into()),
            (_, Some(network)) => (!whole[network]
                && advice.is_whole
                && !evidence.entangled.contains(&network))
            .then(|| format!("{}, which does not join all hosts", cluster.network_name(network))),
        }
    });
    add(FindingKind::HostName, resolved, &|what, hosts| {
        format!(
            "on {hosts} the host's name resolves to {what}; Gloo needs GLOO_SOCKET_IFNAME there"
        )
    });
    let need = LEAST_DESCRIPTORS.max(2 * cluster.facts.len() as u64);
    let descriptors = group(cluster, |_, _, facts| {
        (facts.descriptors < need).then(|| facts.descriptors.to_string())
    });
    add(FindingKind::Limit, descriptors, &|limit, hosts| {
        format!("`ulimit -Hn` is {limit} on {hosts}; raise it to {need} or more")
    });
    let verbs = |rank| cluster.roster.member(rank).media.verbs;
    let locked = group(cluster, |_, rank, facts| {
        let matters = matches!(verbs(rank), Ok(_) | Err(Unavailable::LockedMemory));
        let bytes = facts.locked_bytes?;
        (matters && bytes < LEAST_LOCKED_BYTES).then(|| (bytes >> 10).to_string())
    });
    add(FindingKind::Limit, locked, &|limit, hosts| {
        format!("`ulimit -l` is {limit} KiB on {hosts}; RDMA wants it unlimited")
    });
    let unusable = group(cluster, |_, rank, _| {
        let lack = verbs(rank).err()?;
        matches!(lack, Unavailable::Library | Unavailable::Driver | Unavailable::Port)
            .then(|| lack.to_string())
    });
    add(FindingKind::NoVerbs, unusable, &|why, hosts| {
        format!("there are RDMA devices on {hosts}, but {why}")
    });

    let names = cluster.facts.iter().flatten().flat_map(|facts| facts.settings.keys());
    for name in BTreeSet::from_iter(names) {
        let values = group(cluster, |_, _, facts| {
            Some(facts.settings.get(name).map_or("unset".into(), |value| format!("\"{value}\"")))
        });
        findings.extend(differences(cluster, FindingKind::Settings, None, name, values));
    }
    for network in 0..cluster.networks() {
        let mtus = group(cluster, |host, _, _| {
            cluster.endpoint(network, host).map(|end| end.mtu.to_string())
        });
        let what = format!("the MTU of {}", cluster.network_name(network));
        findings.extend(differences(cluster, FindingKind::Mtu, Some(network), &what, mtus));
    }
    for networks in
        cluster.shared_subnets().iter().filter(|networks| evidence.entangled.contains(&networks[0]))
    {
        let text = format!(
            "packets for {} arrive on other interfaces in {}, so a host uses them as one; if they share a switch, set the \
             sysctls net.ipv4.conf.all.arp_ignore=1, arp_announce=2 and rp_filter=2, and if not, check the cabling",
            names::list(networks.iter().map(|&network| cluster.network_name(network))),
            names::list(cluster.subnets(networks[0]))
        );
        findings.push(Finding::new(FindingKind::Arp, Some(networks[0]), Vec::new(), text));
    }
    if let Some(network) = advice.faster {
        let text = format!(
            "{} in {} is faster, and ringway uses it; Gloo would not, since it takes an interface's first address and the routing table's way",
            cluster.network_name(network),
            names::list(cluster.subnets(network))
        );
        findings.push(Finding::new(FindingKind::Settings, Some(network), Vec::new(), text));
    }
    findings.extend(shared_gpus(cluster));
    findings
}

/// The hosts on which some rank has each value.
fn group(cluster: &Cluster, value: impl Fn(usize, u32, &Facts) -> Option<String>) -> HostsByValue {
    let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
    for (host, ranks) in cluster.hosts.iter().enumerate() {
        let of_rank = |&rank: &u32| value(host, rank, cluster.facts[rank as usize].as_ref()?);
        for value in ranks.iter().filter_map(of_rank) {
            groups.entry(value).or_default().insert(host);
        }
    }
    groups
}

/// A finding, if `what` has several values. It points at the hosts that do not have the most common one.
fn differences(
    cluster: &Cluster,
    kind: FindingKind,
    network: Option<usize>,
    what: &str,
    values: HostsByValue,
) -> Option<Finding> {
    let mut values = Some(Vec::from_iter(values)).filter(|values| values.len() > 1)?;
    values.sort_by_key(|(_, hosts)| std::cmp::Reverse(hosts.len()));
    let odd = BTreeSet::from_iter(values[1..].iter().flat_map(|(_, hosts)| hosts).copied());
    let values = values.iter().map(|(value, hosts)| format!("{value} on {}", cluster.names(hosts)));
    Some(Finding::new(kind, network, odd, format!("{what} differs: {}", names::list(values))))
}

/// Frameworks give a host's n-th rank the n-th GPU that it can see.
fn shared_gpus(cluster: &Cluster) -> Option<Finding> {
    let mut users = BTreeMap::<(usize, u64), Vec<u32>>::new();
    for (host, ranks) in cluster.hosts.iter().enumerate() {
        for (local_rank, &rank) in ranks.iter().enumerate() {
            let gpus = cluster.facts[rank as usize].iter().flat_map(|facts| &facts.gpus);
            if let Some(&gpu) = gpus.cycle().nth(local_rank) {
                users.entry((host, gpu)).or_default().push(rank);
            }
        }
    }
    users.retain(|_, ranks| ranks.len() > 1);
    let hosts = BTreeSet::from_iter(users.keys().map(|(host, _)| *host));
    let example = text::ranks(users.into_values().next()?);
    let names = cluster.names(&hosts);
    let text = format!("ranks share a GPU on {names}, which NCCL refuses: for example {example}");
    Some(Finding::new(FindingKind::SharedGpu, None, hosts, text))
}
