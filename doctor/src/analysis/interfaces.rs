//! Faults that show in the interfaces and RDMA ports themselves, and a verdict for each of them.

use std::collections::{BTreeMap, BTreeSet};

use ringway_transport::interface::Endpoint;

use crate::cluster::Cluster;
use crate::evidence::{Evidence, median};
use crate::facts::{Breakage, RdmaPort, UnusedInterface};
use crate::names;
use crate::report::{Finding, FindingKind, Interface, InterfaceVerdict};

/// A host, and the name of an interface or a port there.
type Place<'a> = (usize, &'a str);

pub(super) struct Interfaces<'a> {
    cluster: &'a Cluster,
    evidence: &'a Evidence,
    /// The unused interfaces and the ports that should work, each with what is wrong.
    broken: BTreeMap<Place<'a>, String>,
    /// How many of its tests each port has passed, and how many it has failed.
    port_tests: BTreeMap<Place<'a>, [usize; 2]>,
}

impl<'a> Interfaces<'a> {
    pub(super) fn new(cluster: &'a Cluster, evidence: &'a Evidence) -> Self {
        let mut port_tests = BTreeMap::<_, [usize; 2]>::new();
        let verbs = (0..cluster.networks()).filter(|&network| cluster.is_verbs(network));
        for ((from, to), sample) in verbs.flat_map(|network| evidence.of(network)) {
            for ([near, far], works) in &sample.reach.rails {
                for place in [(from, &**near), (to, &**far)] {
                    port_tests.entry(place).or_default()[usize::from(!works)] += 1;
                }
            }
        }
        let mut interfaces = Self { cluster, evidence, broken: BTreeMap::new(), port_tests };
        interfaces.broken =
            interfaces.broken_nics().into_iter().chain(interfaces.broken_ports()).collect();
        interfaces
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        let (cluster, mut groups) = (self.cluster, BTreeMap::<_, Vec<usize>>::new());
        for (&(host, name), what) in &self.broken {
            groups.entry((name, what)).or_default().push(host);
        }
        let broken = |((name, what), hosts): (_, Vec<usize>)| {
            let text = format!("{name} on {} {what}", cluster.names(&hosts));
            Finding::new(FindingKind::BrokenInterface, None, hosts, text)
        };
        let mut findings = Vec::from_iter(groups.into_iter().map(broken));
        for network in 0..cluster.networks() {
            findings.extend(self.duplicates(network));
            findings.extend(self.flaps(network));
            findings.extend(self.absences(network));
            findings.extend(self.reported_speeds(network));
        }
        findings
    }

    /// The verdicts, given all of the report's findings.
    pub(super) fn verdicts(&self, findings: &[Finding], missing: &BTreeSet<u32>) -> Vec<Interface> {
        use InterfaceVerdict::{Faulty, Sound, Untested};
        let (&Self { cluster, evidence, .. }, mut known) =
            (self, BTreeMap::<Place<'_>, (_, String)>::new());
        let mut note = |place, verdict, why: &str| {
            let entry = known.entry(place).or_insert((verdict, why.into()));
            if verdict > entry.0 {
                *entry = (verdict, why.into());
            }
        };
        for network in 0..cluster.networks() {
            let own = findings.iter().filter(|finding| {
                finding.network == Some(network) && finding.kind.is_of_interfaces()
            });
            let faulty = BTreeSet::from_iter(own.flat_map(|finding| &finding.hosts));
            let working =
                BTreeSet::from_iter(evidence.working(network).flat_map(|(from, to)| [from, to]));
            for host in cluster.members(network) {
                let (verdict, why) = match faulty.contains(&host) {
                    true => (Faulty, ""),
                    false if missing.contains(&cluster.hosts[host][0]) => {
                        (Untested, "the host's rank was lost")
                    }
                    false if evidence.entangled.contains(&network) => {
                        (Untested, "packets for it arrive on other interfaces")
                    }
                    false if working.contains(&host) => (Sound, ""),
                    false => (Untested, "no path to it could be probed"),
                };
                let Some(end) = cluster.endpoint(network, host) else {
                    let used =
                        cluster.facts(host).ports.iter().filter(|port| port.unused.is_none());
                    used.filter(|_| verdict == Faulty)
                        .for_each(|port| note((host, &*port.name), Faulty, ""));
                    continue;
                };
                note((host, &end.nic), verdict, why);
            }
        }
        for (&(host, index), why) in &cluster.ignored {
            note((host, &cluster.endpoints(host)[index].nic), Untested, why);
        }
        for host in 0..cluster.hosts.len() {
            for end in cluster.endpoints(host) {
                note((host, &end.nic), Untested, "there is no other host");
            }
            for UnusedInterface { nic, why, .. } in &cluster.facts(host).unused {
                note((host, nic), Untested, why);
            }
            for RdmaPort { name, unused, .. } in &cluster.facts(host).ports {
                let has_passed =
                    self.port_tests.get(&(host, &**name)).is_some_and(|[passed, _]| *passed > 0);
                let why = unused.as_deref().unwrap_or("no link has used the port");
                if has_passed {
                    note((host, name), Sound, "")
                } else {
                    note((host, name), Untested, why)
                }
            }
        }
        self.broken.keys().for_each(|&place| note(place, Faulty, ""));
        let interface = |((host, name), (verdict, why)): (Place<'_>, (_, String))| Interface {
            host,
            name: name.into(),
            verdict,
            why_untested: (verdict == Untested).then_some(why),
        };
        known.into_iter().map(interface).collect()
    }

    /// An interface should work if another host uses its subnet, or has plugged nothing in there either.
    fn broken_nics(&self) -> Vec<(Place<'a>, String)> {
        let (cluster, mut broken) = (self.cluster, Vec::new());
        let mut expected = BTreeMap::<_, BTreeSet<_>>::new();
        for host in 0..cluster.hosts.len() {
            let unplugged = self
                .unusable(host)
                .filter(|(.., how)| *how == Breakage::NoCarrier)
                .map(|(_, end, _)| end);
            for end in cluster.endpoints(host).iter().chain(unplugged) {
                expected.entry(end.subnet()).or_default().insert((host, end.ip));
            }
        }
        for host in 0..cluster.hosts.len() {
            for (nic, end, how) in self.unusable(host) {
                let mut others = expected
                    .get(&end.subnet())
                    .into_iter()
                    .flatten()
                    .filter(|(other, _)| *other != host);
                let what = match how {
                    Breakage::Conflict => {
                        let owner = others
                            .find(|(_, ip)| *ip == end.ip)
                            .map(|&(owner, _)| cluster.name(owner));
                        format!(
                            "cannot use {}, which {} has too",
                            end.ip,
                            owner.unwrap_or("a host outside this job")
                        )
                    }
                    _ if others.all(|(_, ip)| *ip == end.ip) => continue,
                    Breakage::Down => "is down".into(),
                    Breakage::NoCarrier => {
                        "has no carrier, so check its cable and switch port".into()
                    }
                };
                broken.push(((host, nic), what));
            }
        }
        broken
    }

    /// A port should be like the ports of its name on most other hosts.
    fn broken_ports(&self) -> Vec<(Place<'a>, String)> {
        let (cluster, mut namesakes) =
            (self.cluster, BTreeMap::<&str, Vec<(usize, &RdmaPort)>>::new());
        for host in 0..cluster.hosts.len() {
            cluster
                .facts(host)
                .ports
                .iter()
                .for_each(|port| namesakes.entry(&port.name).or_default().push((host, port)));
        }
        let mut broken = Vec::new();
        for (name, ports) in namesakes {
            let used = Vec::from_iter(
                ports
                    .iter()
                    .filter(|(_, port)| port.unused.is_none())
                    .map(|(_, port)| port.mbps as f32),
            );
            let usual = median(used.iter().copied()).unwrap_or(0.0);
            for &(host, port) in &ports {
                let what = match (&port.unused, self.port_tests.get(&(host, name))) {
                    (Some(why), _) if port.is_down && 2 * used.len() >= ports.len() => {
                        format!("cannot be used: {why}")
                    }
                    (None, Some([0, _])) => "is active, but reaches no other host's port".into(),
                    (None, _) if port.mbps > 0 && (port.mbps as f32) < usual => {
                        reports(port.mbps as f32, usual)
                    }
                    _ => continue,
                };
                broken.push(((host, name), what));
            }
        }
        broken
    }

    fn unusable(
        &self,
        host: usize,
    ) -> impl Iterator<Item = (&'a str, &'a Endpoint, Breakage)> + use<'a> {
        let unused = self.cluster.facts(host).unused.iter();
        unused.filter_map(|one| one.broken.as_ref().map(|(end, how)| (&*one.nic, end, *how)))
    }

    fn duplicates(&self, network: usize) -> impl Iterator<Item = Finding> {
        self.cluster.duplicates(network).into_iter().map(move |(ip, mut all)| {
            all.sort_by_key(|owner| owner.0 != network);
            let owners = names::list(
                all.iter().map(|&(network, host)| self.cluster.interfaces(network, &[host])),
            );
            let hosts = all.iter().filter(|owner| owner.0 == network).map(|owner| owner.1);
            Finding::new(
                FindingKind::DuplicateAddress,
                Some(network),
                hosts,
                format!("{owners} have the same address, {ip}"),
            )
        })
    }

    fn flaps(&self, network: usize) -> Option<Finding> {
        let hosts = Vec::from_iter(self.evidence.flapped.get(&network)?.iter().copied());
        let text = format!(
            "{} lost its carrier during the test, so check its cable and switch port",
            self.cluster.interfaces(network, &hosts)
        );
        Some(Finding::new(FindingKind::BrokenInterface, Some(network), hosts, text))
    }

    /// The hosts that are not on `network`, unless a broken interface says why.
    fn absences(&self, network: usize) -> Option<Finding> {
        let (cluster, members) = (self.cluster, self.cluster.members(network));
        let subnets = cluster.subnets(network);
        let is_explained = |host: usize| match cluster.is_verbs(network) {
            true => cluster
                .facts(host)
                .ports
                .iter()
                .any(|port| self.broken.contains_key(&(host, &*port.name))),
            false => self.unusable(host).any(|(nic, end, _)| {
                self.broken.contains_key(&(host, nic))
                    && subnets.contains(&end.subnet().to_string())
            }),
        };
        let is_absent =
            |&host: &usize| members.binary_search(&host).is_err() && !is_explained(host);
        let absent = Some(Vec::from_iter((0..cluster.hosts.len()).filter(is_absent)))
            .filter(|hosts| !hosts.is_empty())?;
        let (name, on, off) =
            (cluster.network_name(network), cluster.names(&members), cluster.names(&absent));
        Some(Finding::new(
            FindingKind::Partial,
            Some(network),
            absent,
            format!("{name} joins only {on}, and not {off}"),
        ))
    }

    /// One connection cannot fill a fast interface, so a timing may miss that it has negotiated a lower speed.
    fn reported_speeds(&self, network: usize) -> Option<Finding> {
        let cluster = self.cluster;
        let speed = |host| {
            Some((host, cluster.endpoint(network, host).filter(|end| end.mbps > 0)?.mbps as f32))
        };
        let speeds = Vec::from_iter(cluster.members(network).into_iter().filter_map(speed));
        let usual = median(speeds.iter().map(|(_, mbps)| *mbps))?;
        let (hosts, lower): (Vec<_>, Vec<_>) =
            speeds.into_iter().filter(|(_, mbps)| *mbps < usual).unzip();
        let text = format!(
            "{} {}",
            cluster.interfaces(network, &hosts),
            reports(lower.into_iter().reduce(f32::max)?, usual)
        );
        Some(Finding::new(FindingKind::SlowHost, Some(network), hosts, text))
    }
}

fn reports(mbps: f32, usual: f32) -> String {
    format!("reports {}, where other hosts report {}", names::speed(mbps), names::speed(usual))
}
