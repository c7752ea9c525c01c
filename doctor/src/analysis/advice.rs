//! The settings that the doctor recommends.
//!
//! Gloo and NCCL must be told which interfaces to use, and ringway need not be. But ringway obeys Gloo's variable, so
//! wherever that leaves an interface out, the advice also sets `RINGWAY_IFNAME` to what ringway has now.

use std::collections::{BTreeMap, BTreeSet};

use ringway_transport::interface::{Class, Endpoint};

use super::load::Load;
use super::speed::{SLOW, Speeds};
use super::{loss, reach};
use crate::cluster::{Cluster, components};
use crate::evidence::{Evidence, Untied, median};
use crate::names;

/// A network with a slow or lossy part counts as this fraction of its slowest path.
const FAULT_PENALTY: f32 = 0.5;

/// The settings that the doctor recommends, provided that an allreduce works with them.
#[derive(Clone, Debug, Default)]
pub struct Advice {
    /// The best network for Gloo and NCCL, and any others that are as good.
    pub(super) networks: Vec<usize>,
    /// Whether every pair works on those.
    pub(super) is_whole: bool,
    /// A TCP network that joins all hosts and is faster, but that Gloo would not take.
    pub(super) faster: Option<usize>,
    /// The islands of the network that carries most of ringway's data, if it has any.
    islands: Vec<Vec<usize>>,
}

struct Rating {
    network: usize,
    is_whole: bool,
    is_sound: bool,
    mbps: f32,
    islands: Vec<Vec<usize>>,
}

impl Advice {
    /// The advice that `evidence` supports.
    pub fn new(cluster: &Cluster, evidence: &Evidence) -> Self {
        let ratings = Vec::from_iter(
            (0..cluster.networks()).map(|network| Rating::new(cluster, evidence, network)),
        );
        let usual = |network| {
            median(evidence.of(network).filter_map(|(_, sample)| sample.mbps())).unwrap_or(0.0)
        };
        // Labels hold for all networks, so they must not come from one that ringway hardly uses.
        let fastest = (0..cluster.networks()).map(usual).fold(0.0, f32::max);
        let has_all = |rating: &&Rating| rating.islands.concat().len() == cluster.hosts.len();
        let labelled =
            ratings.iter().filter(has_all).find(|rating| usual(rating.network) >= SLOW * fastest);
        let islands = labelled.map(|rating| rating.islands.clone()).unwrap_or_default();

        let (ratings, unsuited): (Vec<_>, Vec<_>) =
            ratings.into_iter().partition(|rating| suits_gloo(cluster, evidence, rating.network));
        let best = ratings
            .iter()
            .rev()
            .max_by(|a, b| a.is_whole.cmp(&b.is_whole).then(a.mbps.total_cmp(&b.mbps)));
        let Some(best) = best else { return Self { islands, ..Self::default() } };
        let is_v4 = |network| cluster.endpoint(network, 0).map(|end| end.ip.is_ipv4());
        let is_as_good = |other: &&Rating| {
            let is_like =
                other.mbps >= SLOW * best.mbps && is_v4(other.network) == is_v4(best.network);
            other.network == best.network || (other.is_whole && other.is_sound && is_like)
        };
        let networks = ratings.iter().filter(is_as_good).map(|rating| rating.network).collect();
        let is_faster = |other: &&Rating| {
            other.is_whole && !cluster.is_verbs(other.network) && SLOW * other.mbps > best.mbps
        };
        let faster = unsuited.iter().find(is_faster).map(|rating| rating.network);
        Self { networks, is_whole: best.is_whole, faster, islands }
    }

    /// The variables that `rank` should have, each with its value.
    pub fn variables(&self, cluster: &Cluster, rank: u32) -> Vec<(String, String)> {
        let host = cluster.hosts.iter().position(|ranks| ranks.contains(&rank));
        host.into_iter()
            .flat_map(|host| [self.interfaces(cluster, host), self.label(host)].concat())
            .collect()
    }

    /// Lines for a shell.
    pub(super) fn exports(&self, cluster: &Cluster) -> Vec<String> {
        let (mut interfaces, mut labels) =
            (BTreeMap::<_, Vec<usize>>::new(), BTreeMap::<_, Vec<usize>>::new());
        for host in 0..cluster.hosts.len() {
            interfaces.entry(self.interfaces(cluster, host)).or_default().push(host);
            labels.entry(self.label(host)).or_default().push(host);
        }
        let line = |(variables, hosts): (Vec<(String, String)>, Vec<usize>)| {
            let settings =
                variables.iter().map(|(name, value)| format!("{name}={}", names::quoted(value)));
            let export = format!("export {}", Vec::from_iter(settings).join(" "));
            let names = Vec::from_iter(hosts.iter().map(|&host| names::quoted(cluster.name(host))));
            match hosts.len() == cluster.hosts.len() {
                true => export,
                false => format!("case $(hostname) in ({}) {export};; esac", names.join("|")),
            }
        };
        interfaces
            .into_iter()
            .chain(labels)
            .filter(|(variables, _)| !variables.is_empty())
            .map(line)
            .collect()
    }

    /// Which of the exports were tried, and which are inferred.
    pub(super) fn basis(&self, exports: &[String]) -> Vec<String> {
        let tried = "tried: ringway ran an allreduce with these lines";
        let inferred = match self.is_whole {
            true => {
                "inferred: Gloo and NCCL were not run, but sockets joined every pair that was probed on these interfaces"
            }
            false => {
                "inferred: Gloo and NCCL were not run, and they will fail until the paths above are mended"
            }
        };
        let each_host = "these lines must run on each host: save them in a file, and start each rank as sh -c '. ./FILE; exec PROGRAM'";
        let lines = [
            exports.iter().any(|line| line.starts_with("case")).then_some(each_host),
            (!exports.is_empty()).then_some(tried),
            (!self.networks.is_empty()).then_some(inferred),
        ];
        lines.into_iter().flatten().map(String::from).collect()
    }

    fn interfaces(&self, cluster: &Cluster, host: usize) -> Vec<(String, String)> {
        let nic = |network| Some(&*cluster.endpoint(network, host)?.nic);
        let listed = Vec::from_iter(self.networks.iter().copied().filter_map(nic));
        if listed.is_empty() {
            return Vec::new();
        }
        let (list, settings) = (listed.join(","), &cluster.facts(host).settings);
        let mut variables = vec![
            ("GLOO_SOCKET_IFNAME".into(), list.clone()),
            ("NCCL_SOCKET_IFNAME".into(), format!("={list}")),
        ];
        let mut used = offered(cluster, host);
        // All hosts get it if any needs it, so that one line can serve them all.
        let loses_some =
            (0..cluster.hosts.len()).any(|host| offered(cluster, host).len() > listed.len());
        if loses_some && !settings.contains_key("RINGWAY_IFNAME") {
            // Unlike Gloo's variable, ringway's own also limits RoCE.
            let ports = cluster.facts(host).ports.iter().filter(|port| port.unused.is_none());
            used.extend(ports.flat_map(|port| &port.nics).map(String::as_str));
            let is_narrowed = settings.contains_key("GLOO_SOCKET_IFNAME");
            variables.push((
                "RINGWAY_IFNAME".into(),
                if is_narrowed { Vec::from_iter(used).join(",") } else { "*".into() },
            ));
        }
        variables
    }

    fn label(&self, host: usize) -> Vec<(String, String)> {
        let island = self.islands.iter().position(|island| island.contains(&host));
        Vec::from_iter(
            island.map(|index| ("RINGWAY_ISLAND".into(), format!("island{}", index + 1))),
        )
    }
}

/// The interfaces of `host` that may lead to other hosts.
fn offered(cluster: &Cluster, host: usize) -> BTreeSet<&str> {
    cluster
        .endpoints(host)
        .iter()
        .filter(|end| end.class != Class::Internal)
        .map(|end| &*end.nic)
        .collect()
}

impl Rating {
    fn new(cluster: &Cluster, evidence: &Evidence, network: usize) -> Self {
        let speeds = Speeds::new(cluster, evidence, network);
        let load = Load::new(&speeds);
        let is_sound =
            [speeds.findings(), load.findings(), loss::findings(cluster, evidence, network)]
                .iter()
                .all(Vec::is_empty);
        let all = || evidence.of(network).filter_map(|(_, sample)| sample.mbps());
        let mbps = if is_sound {
            median(all())
        } else {
            all().reduce(f32::min).map(|slowest| FAULT_PENALTY * slowest)
        };
        let islands =
            if speeds.islands.is_empty() { load.racks().to_vec() } else { speeds.islands.clone() };
        let is_whole = reach::joins_all_hosts(cluster, evidence, network);
        Self { network, is_whole, is_sound, mbps: mbps.unwrap_or(0.0), islands }
    }
}

/// Whether naming the interfaces of `network` would put Gloo on it, and that network has every host. Gloo takes an
/// interface's first address, and leaves the way to the routing table.
fn suits_gloo(cluster: &Cluster, evidence: &Evidence, network: usize) -> bool {
    let hosts = Vec::from_iter(0..cluster.hosts.len());
    // Other characters mean something in a list of interfaces.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_first = |&host: &usize| {
        let Some(end) = cluster.endpoint(network, host) else { return false };
        cluster.endpoints(host).iter().find(|first: &&Endpoint| first.nic == end.nic) == Some(end)
            && end.nic.chars().all(is_plain)
    };
    let is_entangled = evidence.entangled.contains(&network);
    let is_routed = |untied| {
        untied == Untied::SameInterface || (is_entangled && untied == Untied::OtherInterface)
    };
    hosts.iter().all(is_first)
        && evidence
            .of(network)
            .all(|(_, sample)| !sample.works() || sample.reach.untied.is_none_or(is_routed))
        && components(&hosts, evidence.working(network)).len() == 1
}
