//! Turning the evidence into the report.

mod advice;
mod hosts;
mod interfaces;
pub(crate) mod load;
pub(crate) mod loss;
mod reach;
pub(crate) mod speed;
mod untested;

use std::collections::BTreeSet;

use ringway_base::{Fault, FaultKind};
use ringway_transport::interface::Endpoint;

pub use self::advice::Advice;
use self::interfaces::Interfaces;
use self::load::Load;
use self::speed::Speeds;
use crate::cluster::{Cluster, components};
use crate::evidence::{Evidence, Pair, Sample, Trial};
use crate::names;
use crate::report::{
    Finding, FindingKind, Host, InterfaceVerdict, Network, Outcome, Path, Report, VERSION, Verdict,
};

/// How the job ended.
#[derive(Clone, Debug)]
pub enum Check {
    /// The allreduce gave the right result.
    Passed,
    /// The allreduce failed, or gave a wrong result.
    Failed(Fault),
    /// These ranks were missing, so no allreduce was run.
    Missing(BTreeSet<u32>),
    /// This rank could not meet the others, or lost rank 0.
    CutOff(Fault),
}

/// The report that rank `me` makes.
pub fn report(cluster: &Cluster, evidence: &Evidence, check: &Check, me: u32) -> Report {
    let (advice, interfaces) = (Advice::new(cluster, evidence), Interfaces::new(cluster, evidence));
    let (missing, finding) = explain_check(cluster, check);
    let (mut findings, mut networks, mut untested) =
        (Vec::from_iter(finding), Vec::new(), Vec::new());
    if cluster.sampled {
        untested.push(format!(
            "most pairs: each of the {} hosts was tried against a sample of the others",
            cluster.hosts.len()
        ));
    }
    for network in 0..cluster.networks() {
        let speeds = Speeds::new(cluster, evidence, network);
        let load = Load::new(&speeds);
        findings.extend(reach::findings(cluster, evidence, network, &missing));
        findings.extend(loss::findings(cluster, evidence, network));
        findings.extend(speeds.findings());
        findings.extend(load.findings());
        untested.extend(untested::of_network(&speeds, &load));
        let islands = if speeds.islands.is_empty() { load.racks() } else { &speeds.islands };
        networks.push(describe(cluster, evidence, network, islands.to_vec()));
    }
    // An interface's IPv4 and IPv6 networks have one name.
    let mut seen = BTreeSet::new();
    untested.retain(|line| seen.insert(line.clone()));
    findings.extend(interfaces.findings());
    findings.extend(hosts::findings(cluster, evidence, &advice));
    if evidence.cut_short {
        let text = "the deadline came before all was measured; give a longer --timeout";
        findings.push(Finding::new(FindingKind::Unfinished, None, Vec::new(), text.into()));
    }
    findings.sort_by_key(|finding| finding.kind);
    let interfaces = interfaces.verdicts(&findings, &missing);
    let untried = interfaces.iter().filter(|interface| {
        interface.verdict == InterfaceVerdict::Untested
            && cluster.hosts.len() > 1
            && cluster.endpoints(interface.host).iter().any(|end| end.nic == interface.name)
    });
    let ignored_cards =
        Vec::from_iter(BTreeSet::from_iter(untried.map(|interface| interface.name.clone())));
    let verdict =
        match findings.first().filter(|finding| finding.is_fault).map(|finding| finding.kind) {
            None if evidence.cut_short => Verdict::Incomplete,
            None => Verdict::Sound,
            Some(FindingKind::Missing) => Verdict::Incomplete,
            Some(FindingKind::CannotJoin) => Verdict::Split,
            Some(_) => Verdict::Flawed,
        };
    let address = |end: &Endpoint| format!("{} {}/{}", end.nic, end.ip, end.prefix);
    let host = |(index, ranks): (usize, &Vec<u32>)| Host {
        name: cluster.name(index).into(),
        ranks: ranks.iter().map(|&rank| rank as usize).collect(),
        addresses: cluster.endpoints(index).iter().map(address).collect(),
    };
    let checked = matches!(check, Check::Passed);
    let exports = if checked { advice.exports(cluster) } else { Vec::new() };
    Report {
        version: VERSION,
        ringway: env!("CARGO_PKG_VERSION").into(),
        verdict,
        summary: summary(cluster, evidence, &advice, &networks, verdict, &missing),
        ranks: cluster.facts.len(),
        missing_ranks: missing.iter().map(|&rank| rank as usize).collect(),
        sampled: cluster.sampled,
        hosts: cluster.hosts.iter().enumerate().map(host).collect(),
        networks,
        ignored_cards,
        interfaces,
        untested,
        unreached_hosts: Vec::new(),
        changes: None,
        findings,
        checked,
        exports_basis: if checked { advice.basis(&exports) } else { Vec::new() },
        exports,
        is_spokesman: me == 0 || missing.contains(&0) || matches!(check, Check::CutOff(_)),
    }
}

/// The ranks that are missing, and the finding about that or about the allreduce.
fn explain_check(cluster: &Cluster, check: &Check) -> (BTreeSet<u32>, Option<Finding>) {
    let absent = cluster.absent_ranks();
    let (kind, missing, text) = match check {
        Check::Passed => return (absent, None),
        Check::Missing(missing) => {
            let gone: Vec<_> =
                missing.difference(&absent).map(|&rank| cluster.roster.name(rank)).collect();
            let parts = [
                (!absent.is_empty()).then(|| {
                    format!("{} never arrived", cluster.placement.name(absent.iter().copied()))
                }),
                (!gone.is_empty())
                    .then(|| format!("{} died or fell silent midway", names::list(gone))),
            ];
            let text = Vec::from_iter(parts.into_iter().flatten()).join("; ");
            (FindingKind::Missing, missing.clone(), text)
        }
        Check::Failed(fault)
            if !matches!(fault.kind, FaultKind::RankLost | FaultKind::RankLeft) =>
        {
            (FindingKind::CannotJoin, absent, fault.clone().sanitized().text)
        }
        Check::CutOff(fault)
            if fault.rank == Some(0) && cluster.facts[0].is_some() && cluster.hosts.len() > 1 =>
        {
            let text = format!("{} died or fell silent midway", cluster.roster.name(0));
            (FindingKind::Missing, absent.into_iter().chain([0]).collect(), text)
        }
        Check::Failed(fault) | Check::CutOff(fault) => {
            let blamed = fault.rank.filter(|&rank| rank < cluster.roster.size());
            let missing = absent.into_iter().chain(blamed).collect();
            (FindingKind::Missing, missing, fault.clone().sanitized().text)
        }
    };
    let hosts = (0..cluster.hosts.len())
        .filter(|&host| cluster.hosts[host].iter().any(|rank| missing.contains(rank)));
    let finding = Finding::new(kind, None, hosts, text);
    (missing, Some(finding))
}

fn describe(
    cluster: &Cluster,
    evidence: &Evidence,
    network: usize,
    mut islands: Vec<Vec<usize>>,
) -> Network {
    let path = |((from, to), sample): (Pair, &Sample)| Path {
        from,
        to,
        outcome: reach::outcome(sample),
        round_trip_us: sample.timing().map(|timing| timing.round_trip_us),
        mbps: sample.mbps(),
        mtu: sample.reach.mtu,
        loss: sample.loss.map(loss::share),
        loaded_mbps: sample.of(Trial::Loaded).map(|timing| timing.mbps),
        is_cpu_bound: sample.timing().is_some_and(|timing| timing.is_cpu_bound),
    };
    let members = cluster.members(network);
    let placed = BTreeSet::from_iter(islands.concat());
    let rest = Vec::from_iter(members.iter().copied().filter(|host| !placed.contains(host)));
    islands.extend(components(&rest, evidence.working(network)));
    let is_default = |&host: &usize| hosts::default_network(cluster, host) == Some(network);
    Network {
        name: cluster.network_name(network),
        subnets: cluster.subnets(network),
        is_default: members.iter().any(is_default),
        islands,
        paths: evidence.of(network).map(path).collect(),
    }
}

fn summary(
    cluster: &Cluster,
    evidence: &Evidence,
    advice: &Advice,
    networks: &[Network],
    verdict: Verdict,
    missing: &BTreeSet<u32>,
) -> String {
    let (hosts, ranks) = (cluster.hosts.len(), cluster.facts.len());
    let has_failure =
        |network: usize| networks[network].paths.iter().any(|path| path.outcome != Outcome::Works);
    let defaults_fail =
        (0..hosts).filter_map(|host| hosts::default_network(cluster, host)).any(has_failure);
    let is_whole = |&network: &usize| {
        !cluster.is_verbs(network) && reach::joins_all_hosts(cluster, evidence, network)
    };
    let whole = (0..networks.len()).find(is_whole).map(|network| &networks[network].name);
    let best = names::list(advice.networks.iter().map(|&network| networks[network].name.clone()));
    let best = advice.is_whole.then_some(best);
    match (verdict, best, whole) {
        (Verdict::Incomplete, ..) if missing.is_empty() && evidence.cut_short => {
            format!("The deadline came before the {hosts} hosts had been tested.")
        }
        (Verdict::Incomplete, ..) if missing.len() + 1 == ranks && hosts == 1 => {
            format!("This rank met none of the other {}. What follows is its own view.", ranks - 1)
        }
        (Verdict::Incomplete, ..) => {
            format!("{} of {ranks} ranks went missing or never arrived.", missing.len().max(1))
        }
        (Verdict::Split, ..) => format!("ringway cannot join all {ranks} ranks."),
        _ if hosts == 1 => {
            format!("There is one host, {}, and so no network to test.", cluster.name(0))
        }
        (Verdict::Sound, Some(name), _) => {
            let name = advice.faster.map_or(name, |network| networks[network].name.clone());
            format!(
                "All {hosts} hosts reach each other, fastest over {name}, and no fault was found."
            )
        }
        (Verdict::Sound, ..) => format!(
            "ringway joins all {hosts} hosts, and no fault was found in what could be tested."
        ),
        (_, Some(name), _) if defaults_fail => {
            let verb = if advice.networks.len() == 1 { "does" } else { "do" };
            format!("The default addresses do not join all {hosts} hosts; {name} {verb}.")
        }
        (_, Some(name), _) => {
            format!("All {hosts} hosts reach each other over {name}, but there are faults.")
        }
        (_, None, Some(name)) => {
            format!("{name} joins all {hosts} hosts in a way that ringway can use and Gloo cannot.")
        }
        (_, None, None) => {
            format!("No network joins all {hosts} hosts both ways, though ringway finds a way.")
        }
    }
}
