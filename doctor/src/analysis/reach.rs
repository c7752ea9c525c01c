//! Findings about which hosts do not reach which, and why.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use ringway_control::path::DialError;

use crate::attribution::attribute;
use crate::cluster::{Cluster, components};
use crate::evidence::{Evidence, Pair, Reach, Sample, Untied};
use crate::names;
use crate::report::{Finding, FindingKind, Outcome};

pub(super) fn outcome(sample: &Sample) -> Outcome {
    match sample.reach.failure {
        None => Outcome::Works,
        Some(DialError::NoRoute) => Outcome::NoRoute,
        Some(DialError::Refused) => Outcome::Refused,
        Some(DialError::NoReply) => Outcome::NoReply,
        Some(DialError::WrongProcess | DialError::NoHandshake | DialError::OwnAddress) => {
            Outcome::WrongProcess
        }
        Some(DialError::LargePacketsStall) => Outcome::LargePacketsStall,
        Some(DialError::Dropped(_) | DialError::OtherInterface | DialError::Other(_)) => {
            Outcome::Failed
        }
    }
}

/// Whether all hosts are on `network`, and every pair that was to be probed works.
pub(super) fn joins_all_hosts(cluster: &Cluster, evidence: &Evidence, network: usize) -> bool {
    cluster.members(network).len() == cluster.hosts.len()
        && cluster.duplicates(network).is_empty()
        && evidence.working(network).count() == cluster.pairs(network).len()
}

/// The findings about one network's paths. Hosts whose probing rank is `missing` are left out, since that explains their
/// failures.
pub(super) fn findings(
    cluster: &Cluster,
    evidence: &Evidence,
    network: usize,
    missing: &BTreeSet<u32>,
) -> Vec<Finding> {
    let (name, is_here) =
        (cluster.network_name(network), |host: usize| !missing.contains(&cluster.hosts[host][0]));
    let probed =
        Vec::from_iter(evidence.of(network).filter(|&((a, b), _)| is_here(a) && is_here(b)));
    let members =
        Vec::from_iter(BTreeSet::from_iter(probed.iter().flat_map(|&((a, b), _)| [a, b])));
    let parts = components(&members, evidence.working(network));
    let part_of = BTreeMap::from_iter(
        parts.iter().flat_map(|part| part.iter().map(move |&host| (host, part))),
    );
    let mut failures = BTreeMap::<(Failure, Outcome), Vec<(Pair, &Sample)>>::new();
    for &((from, to), sample) in probed.iter().filter(|(_, sample)| !sample.works()) {
        let failure = if evidence.get(network, (to, from)).is_some_and(Sample::works) {
            Failure::OneWay
        } else if part_of[&from][0] == part_of[&to][0] {
            Failure::Pair
        } else if part_of[&from].len().min(part_of[&to].len()) > 1 {
            Failure::Partition
        } else if part_of[&from].len() == 1 {
            Failure::Isolated
        } else {
            continue;
        };
        failures.entry((failure, outcome(sample))).or_default().push(((from, to), sample));
    }
    let mut findings = Vec::new();
    for ((failure, _), paths) in failures {
        let mut add = |kind, hosts: Vec<usize>, what: String, paths: &[(Pair, &Sample)]| {
            let text =
                format!("{what}: {}", cause(cluster, network, paths, failure == Failure::OneWay));
            findings.push(Finding::new(kind, Some(network), hosts, text));
        };
        match failure {
            Failure::Isolated => {
                let hosts =
                    Vec::from_iter(BTreeSet::from_iter(paths.iter().map(|(pair, _)| pair.0)));
                let what = match hosts.len() == members.len() {
                    true => format!("{name} joins no two of {}", cluster.names(&hosts)),
                    false => {
                        format!("{} reaches no other host", cluster.interfaces(network, &hosts))
                    }
                };
                add(FindingKind::Unreachable, hosts, what, &paths);
            }
            Failure::Partition => {
                let large = Vec::from_iter(parts.iter().filter(|part| part.len() > 1));
                let apart = BTreeSet::from_iter(large[1..].iter().copied().flatten().copied());
                let what = format!(
                    "{name} splits into {}",
                    names::list(large.iter().map(|&part| cluster.names(part)))
                );
                add(FindingKind::Unreachable, Vec::from_iter(apart), what, &paths);
            }
            Failure::Pair | Failure::OneWay => {
                let working = evidence.working(network).map(|pair| (pair, false));
                for cause in attribute(working.chain(paths.iter().map(|(pair, _)| (*pair, true)))) {
                    let place = cause.describe(|host| cluster.name(host));
                    let (kind, what) = match failure {
                        Failure::Pair => {
                            (FindingKind::Unreachable, format!("{name} fails {place}"))
                        }
                        _ => (
                            FindingKind::OneWay,
                            format!("{name} works one way only, and fails {place}"),
                        ),
                    };
                    let paths = cause
                        .paths
                        .iter()
                        .filter_map(|&pair| Some((pair, evidence.get(network, pair)?)));
                    add(kind, cause.hosts.clone(), what, &Vec::from_iter(paths));
                }
            }
        }
    }
    findings
}

/// What else is known of a path that fails.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Failure {
    /// No path to or from its sender works.
    Isolated,
    /// Its ends are in two sets of hosts that nothing joins.
    Partition,
    /// Its ends are joined through other hosts.
    Pair,
    /// The opposite direction works.
    OneWay,
}

/// Why the first of `paths` fails, and its addresses.
fn cause(cluster: &Cluster, network: usize, paths: &[(Pair, &Sample)], is_one_way: bool) -> String {
    let ((from, to), sample) = paths[0];
    let mtu = paths.iter().filter_map(|(_, sample)| sample.reach.mtu).min();
    let why = match (&sample.reach.failure, mtu) {
        (Some(DialError::LargePacketsStall), Some(mtu)) => {
            format!("packets of {mtu} bytes pass but large ones stall")
        }
        (failure, _) => failure.as_ref().map(DialError::to_string).unwrap_or_default(),
    };
    match cluster.endpoint(network, from).zip(cluster.endpoint(network, to)) {
        Some((near, far)) => {
            let port = cluster.roster.member(cluster.hosts[to][0]).port;
            let hint = match sample.reach {
                Reach { is_silent: true, .. } => {
                    "; the interface receives no packets, so check its cable and switch port"
                }
                Reach { untied: Some(Untied::OtherInterface), .. } => {
                    "; the address is reached through another interface, so check the cabling and rp_filter"
                }
                Reach { failure: Some(DialError::NoReply | DialError::Refused), .. }
                    if is_one_way =>
                {
                    "; if that is a firewall, open a range of ports and name it in RINGWAY_PORTS"
                }
                _ => "",
            };
            format!("{why}, e.g. {} -> {}{hint}", near.ip, SocketAddr::new(far.ip, port))
        }
        None => format!("from {} to {}, {why}", cluster.name(from), cluster.name(to)),
    }
}
