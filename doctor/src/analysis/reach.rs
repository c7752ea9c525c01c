//! Findings about which hosts do not reach which, and why.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use ringway_control::path::DialError;

use crate::cluster::{Cluster, components};
use crate::evidence::{Evidence, Pair, Sample};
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
        && evidence.working(network).count() == cluster.pairs(network).len()
}

/// The findings about one network. Hosts whose probing rank is `missing` are left out, since that explains their
/// failures.
pub(super) fn findings(
    cluster: &Cluster,
    evidence: &Evidence,
    network: usize,
    missing: &BTreeSet<u32>,
) -> Vec<Finding> {
    let (name, mut members) = (cluster.network_name(network), cluster.members(network));
    let mut findings = Vec::new();
    let absent: Vec<_> =
        (0..cluster.hosts.len()).filter(|host| members.binary_search(host).is_err()).collect();
    if !absent.is_empty() {
        let (on, off) = (cluster.names(&members), cluster.names(&absent));
        let text = format!("{name} joins only {on}, and not {off}");
        findings.push(Finding::new(FindingKind::Partial, Some(network), absent, text));
    }
    let is_here = |host: &usize| !missing.contains(&cluster.hosts[*host][0]);
    members.retain(is_here);
    let mut failures = BTreeMap::<(bool, Outcome), Vec<(Pair, &Sample)>>::new();
    for ((from, to), sample) in
        evidence.of(network).filter(|((a, b), sample)| !sample.works() && is_here(a) && is_here(b))
    {
        let one_way = evidence.get(network, (to, from)).is_some_and(Sample::works);
        failures.entry((one_way, outcome(sample))).or_default().push(((from, to), sample));
    }
    let parts = components(&members, evidence.working(network));
    for ((one_way, _), paths) in failures {
        let (senders, receivers): (BTreeSet<_>, BTreeSet<_>) =
            paths.iter().map(|(pair, _)| *pair).unzip();
        let splits = parts.len() > 1 && !one_way;
        let (what, hosts) = if splits && parts.len() == members.len() {
            (format!("joins no two of {}", cluster.names(&members)), members.clone())
        } else if splits {
            let involved = |host: &usize| senders.contains(host) || receivers.contains(host);
            let mut apart: Vec<_> = parts[1..].concat().into_iter().filter(involved).collect();
            apart.sort_unstable();
            let parts = names::list(parts.iter().map(|part| cluster.names(part)));
            (format!("splits into {parts}"), apart)
        } else if one_way {
            let (from, to) = (cluster.names(&senders), cluster.names(&receivers));
            let fewer = if senders.len() < receivers.len() { senders } else { receivers };
            let what = format!("works one way only, and fails from {from} to {to}");
            (what, Vec::from_iter(fewer))
        } else {
            let among = Vec::from_iter(&senders | &receivers);
            (format!("fails on {} paths among {}", paths.len(), cluster.names(&among)), among)
        };
        let kind = if one_way { FindingKind::OneWay } else { FindingKind::Unreachable };
        let text = format!("{name} {what}: {}", cause(cluster, network, &paths));
        findings.push(Finding::new(kind, Some(network), hosts, text));
    }
    findings
}

/// Why the first of `paths` fails, and its addresses.
fn cause(cluster: &Cluster, network: usize, paths: &[(Pair, &Sample)]) -> String {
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
            format!("{why}, e.g. {} -> {}", near.ip, SocketAddr::new(far.ip, port))
        }
        None => format!("from {} to {}, {why}", cluster.name(from), cluster.name(to)),
    }
}
