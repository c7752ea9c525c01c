//! Turning the evidence into recommended settings, and then into the report.

mod hosts;
mod reach;
mod speed;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ringway_base::{Fault, FaultKind, text};
use ringway_transport::interface::Endpoint;
use speed::Speeds;

use crate::evidence::{Sample, median};

use crate::cluster::{Cluster, components};
use crate::evidence::{Evidence, Pair};
use crate::names;
use crate::report::{Finding, FindingKind, Host, Network, Outcome, Path, Report, Verdict};

/// The settings that the doctor recommends, provided that an allreduce works with them.
#[derive(Clone, Debug, Default)]
pub struct Recommendation {
    /// The fastest of the networks that join all hosts.
    network: Option<usize>,
    /// The islands of that network, if it has slow uplinks.
    islands: Vec<Vec<usize>>,
}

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

impl Recommendation {
    /// The recommendation that `evidence` supports.
    pub fn new(cluster: &Cluster, evidence: &Evidence) -> Self {
        let speed = |&network: &usize| {
            median(evidence.of(network).filter_map(|(_, sample)| sample.mbps())).unwrap_or(0.0)
        };
        let whole = (0..cluster.networks()).filter(|&network| {
            !cluster.is_verbs(network) && reach::joins_all_hosts(cluster, evidence, network)
        });
        // The recommendation names an interface, and an interface's name stands for its first address.
        let is_first = |&network: &usize| {
            (0..cluster.hosts.len()).all(|host| {
                let end = cluster.endpoint(network, host);
                let same_nic = |first: &&Endpoint| end.is_some_and(|end| end.nic == first.nic);
                cluster.endpoints(host).iter().find(same_nic) == end
            })
        };
        let network = whole.filter(is_first).max_by(|a, b| speed(a).total_cmp(&speed(b)));
        let islands = network.map(|network| Speeds::new(cluster, evidence, network).islands);
        Self { network, islands: islands.unwrap_or_default() }
    }

    /// The pairs to time again, one at a time, before anything is called slow.
    pub fn slow_pairs(cluster: &Cluster, evidence: &Evidence, network: usize) -> Vec<Pair> {
        Speeds::new(cluster, evidence, network).slow_pairs()
    }

    /// The address that `rank` should use, and its island's label.
    pub fn settings(&self, cluster: &Cluster, rank: u32) -> (Option<IpAddr>, Option<String>) {
        let Some(host) = cluster.hosts.iter().position(|ranks| ranks.contains(&rank)) else {
            return (None, None);
        };
        let address =
            self.network.and_then(|network| cluster.endpoint(network, host)).map(|end| end.ip);
        (address, self.islands.iter().position(|island| island.contains(&host)).map(label))
    }

    fn exports(&self, cluster: &Cluster) -> Vec<String> {
        let mut nics = BTreeMap::<&str, Vec<usize>>::new();
        for host in 0..cluster.hosts.len() {
            if let Some(end) = self.network.and_then(|network| cluster.endpoint(network, host)) {
                nics.entry(&end.nic).or_default().push(host);
            }
        }
        let on = |hosts: &[usize], settings: String| {
            let names: Vec<_> =
                hosts.iter().map(|&host| names::quoted(cluster.name(host))).collect();
            match hosts.len() == cluster.hosts.len() {
                true => format!("export {settings}"),
                false => {
                    format!("case $(hostname) in ({}) export {settings};; esac", names.join("|"))
                }
            }
        };
        let nics = nics.iter().map(|(nic, hosts)| {
            let (gloo, nccl) = (names::quoted(nic), names::quoted(&format!("={nic}")));
            on(hosts, format!("GLOO_SOCKET_IFNAME={gloo} NCCL_SOCKET_IFNAME={nccl}"))
        });
        let islands = self.islands.iter().enumerate();
        let islands =
            islands.map(|(index, hosts)| on(hosts, format!("RINGWAY_ISLAND={}", label(index))));
        nics.chain(islands).collect()
    }
}

fn label(island: usize) -> String {
    format!("island{}", island + 1)
}

/// The report that rank `me` makes.
pub fn report(cluster: &Cluster, evidence: &Evidence, check: &Check, me: u32) -> Report {
    let recommended = Recommendation::new(cluster, evidence);
    let (missing, finding) = explain_check(cluster, check);
    let (mut findings, mut networks) = (Vec::from_iter(finding), Vec::new());
    for network in 0..cluster.networks() {
        let speeds = Speeds::new(cluster, evidence, network);
        findings.extend(reach::findings(cluster, evidence, network, &missing));
        findings.extend(speeds.findings());
        networks.push(describe(cluster, evidence, network, speeds.islands));
    }
    findings.extend(hosts::findings(cluster, evidence));
    if evidence.cut_short {
        let text = "the deadline came before every path was measured; give a longer --timeout";
        findings.push(Finding::new(FindingKind::Unfinished, None, Vec::new(), text.into()));
    }
    findings.sort_by_key(|finding| finding.kind);
    let verdict =
        match findings.first().filter(|finding| finding.is_fault).map(|finding| finding.kind) {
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
    Report {
        version: 1,
        ringway: env!("CARGO_PKG_VERSION"),
        verdict,
        summary: summary(cluster, &recommended, &networks, verdict, &missing),
        ranks: cluster.facts.len(),
        missing_ranks: missing.iter().map(|&rank| rank as usize).collect(),
        sampled: cluster.sampled,
        hosts: cluster.hosts.iter().enumerate().map(host).collect(),
        networks,
        ignored_cards: cluster.ignored.iter().cloned().collect(),
        findings,
        checked,
        exports: if checked { recommended.exports(cluster) } else { Vec::new() },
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
                (!absent.is_empty())
                    .then(|| format!("{} never arrived", text::ranks(absent.iter().copied()))),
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
    slow_islands: Vec<Vec<usize>>,
) -> Network {
    let path = |((from, to), sample): (Pair, &Sample)| Path {
        from,
        to,
        outcome: reach::outcome(sample),
        round_trip_us: sample.timing.map(|timing| timing.round_trip_us),
        mbps: sample.mbps(),
        mtu: sample.reach.mtu,
    };
    let members = cluster.members(network);
    let is_default = |&host: &usize| hosts::default_network(cluster, host) == Some(network);
    Network {
        name: cluster.network_name(network),
        subnets: cluster.subnets(network),
        is_default: members.iter().any(is_default),
        islands: if slow_islands.is_empty() {
            components(&members, evidence.working(network))
        } else {
            slow_islands
        },
        paths: evidence.of(network).map(path).collect(),
    }
}

fn summary(
    cluster: &Cluster,
    recommended: &Recommendation,
    networks: &[Network],
    verdict: Verdict,
    missing: &BTreeSet<u32>,
) -> String {
    let (hosts, ranks) = (cluster.hosts.len(), cluster.facts.len());
    let works = |network: &Network| network.paths.iter().all(|path| path.outcome == Outcome::Works);
    let defaults =
        BTreeSet::from_iter((0..hosts).map(|host| hosts::default_network(cluster, host)));
    let defaults_work = defaults.len() == 1
        && defaults.first().copied().flatten().is_some_and(|index| works(&networks[index]));
    let joins_all = |network: &Network| {
        !network.subnets.is_empty() && network.islands.concat().len() == hosts && works(network)
    };
    let defaults_untried = (0..hosts).any(|host| hosts::default_is_untried(cluster, host));
    match (verdict, recommended.network.map(|network| &networks[network].name)) {
        (Verdict::Incomplete, _) if missing.len() + 1 == ranks && hosts == 1 => {
            format!("This rank met none of the other {}. What follows is its own view.", ranks - 1)
        }
        (Verdict::Incomplete, _) => {
            format!("{} of {ranks} ranks went missing or never arrived.", missing.len().max(1))
        }
        (Verdict::Split, _) => format!("ringway cannot join all {ranks} ranks."),
        _ if hosts == 1 => {
            format!("There is one host, {}, and so no network to test.", cluster.name(0))
        }
        (_, None) if networks.iter().any(joins_all) => {
            format!(
                "Only an interface's second address joins all {hosts} hosts, which ringway can use and Gloo cannot."
            )
        }
        (_, None) => {
            format!("No network joins all {hosts} hosts both ways, though ringway finds a way.")
        }
        (_, Some(name)) if !defaults_work && !defaults_untried => {
            format!("The default addresses do not join all {hosts} hosts; {name} does.")
        }
        (Verdict::Sound, Some(name)) => format!(
            "All {hosts} hosts reach each other, fastest over {name}, and no fault was found."
        ),
        (_, Some(name)) => format!("{name} joins all {hosts} hosts, but there are faults."),
    }
}
