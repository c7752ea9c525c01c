//! The topology in words, for the log and for errors. Every list has a bounded length, whatever the size of the job.

use std::collections::{BTreeMap, BTreeSet};

use ringway_base::{Fault, FaultKind, text};
use ringway_transport::interface::Tie;

use super::graph::{Probe, Split, Topology};
use crate::Roster;
use crate::path::DialError;
use crate::roster::Scope;

/// How many networks, partitions or failed tries are listed.
const MAX_LINES: usize = 8;

impl Topology {
    /// A line for the job, and one for each network and partition.
    pub fn describe(&self, roster: &Roster) -> String {
        let mut networks = BTreeMap::<u32, (BTreeSet<&str>, BTreeSet<u32>)>::new();
        let mut partitions = BTreeMap::<BTreeSet<u32>, Vec<u32>>::new();
        for (host, (vertices, entry)) in (0..).zip(self.vertices.iter().zip(&roster.hosts)) {
            let mut own = BTreeSet::new();
            for (vertex, endpoint) in vertices.iter().zip(&entry.endpoints) {
                if let Some(network) = vertex.network {
                    let (nics, hosts) = networks.entry(network).or_default();
                    nics.insert(endpoint.way());
                    hosts.insert(host);
                    own.insert(network);
                }
            }

            partitions.entry(own).or_default().push(host);
        }
        let mut partitions: Vec<_> = partitions.into_values().collect();
        partitions.sort();
        let hosts: BTreeSet<u64> = roster.hosts.iter().map(|host| host.stack).collect();
        let mut lines = vec![format!(
            "{}, {}, {}, {}",
            count(roster.members.len(), "rank"),
            count(hosts.len(), "host"),
            count(networks.len(), "network"),
            count(partitions.len(), "partition")
        )];
        lines.extend(networks.into_values().take(MAX_LINES).map(|(nics, hosts)| {
            let nics: Vec<_> = nics.into_iter().take(MAX_LINES).collect();
            format!("network {}: {}", nics.join(" or "), names(hosts, roster))
        }));
        if partitions.len() > 1 {
            lines.extend(partitions.iter().take(MAX_LINES).map(|hosts| partition(hosts, roster)));
        }
        lines.join("\n  ")
    }

    /// What the user should know if some ranks need relays.
    pub fn relay_warning(&self, roster: &Roster) -> Option<String> {
        if self.is_flat() {
            return None;
        }
        let mut pairs = self.hosts().flat_map(|b| (0..b).map(move |a| (a, b)));
        let (a, b) = pairs.find(|&(a, b)| !self.direct(a, b, roster))?;
        let (from, to) = (roster.ranks_on(a).next()?, roster.ranks_on(b).next()?);
        let relays: Vec<_> =
            self.relays(from, to, roster, |_| true).into_iter().map(|r| roster.name(r)).collect();
        Some(format!(
            "some hosts have no path between them, so other ranks will relay their data, which is slower\n  \
             for example, {} reaches {} through {}",
            roster.name(from),
            roster.name(to),
            relays.join(" and ")
        ))
    }

    /// Why no chain of hosts joins the job.
    pub(super) fn explain_split(&self, probes: &[(u32, Probe)], roster: &Roster) -> Split {
        let mut roots = self.parents.clone();
        while let Some(host) = (0..roots.len()).find(|&h| roots[roots[h] as usize] != roots[h]) {
            (host..roots.len()).for_each(|h| roots[h] = roots[roots[h] as usize]);
        }
        let mut parts = BTreeMap::<u32, Vec<u32>>::new();
        self.hosts().for_each(|host| parts.entry(roots[host as usize]).or_default().push(host));
        let text =
            format!("the hosts fall into {} partitions with no path between them", parts.len());
        let mut fault = Fault::new(FaultKind::Network, text);
        for hosts in parts.values().take(MAX_LINES) {
            fault = fault.note(partition(hosts, roster));
        }

        // List one failed probe for each partition, interface and kind of failure. Those with no route say the least,
        // so they come last.
        let (mut tries, mut is_lasting) = (BTreeMap::new(), false);
        for (host, probe) in probes {
            let root = roots[*host as usize];
            let Some(failure) =
                probe.failure.clone().filter(|_| root != roots[probe.host as usize])
            else {
                continue;
            };
            let (near, far) = (&roster.hosts[*host as usize], &roster.hosts[probe.host as usize]);
            let nic = probe.candidate.from.map(|from| &near.endpoints[from].nic);
            let way = probe.candidate.describe(&near.endpoints);
            let failure = failure.sanitized();
            is_lasting |= failure == DialError::LargePacketsStall;
            let is_vague = matches!(failure, DialError::NoRoute | DialError::OwnAddress);
            tries.entry((is_vague, root, nic, failure.to_string())).or_insert_with(|| {
                format!("{} to {}: tried {way}: {failure}", near.name, far.name)
            });
        }
        let first_ranks = roster.first_ranks();
        let (offline, on_loopback): (Vec<_>, Vec<_>) = (self.hosts())
            .filter(|&host| roster.hosts[host as usize].endpoints.is_empty())
            .partition(|&host| roster.member(first_ranks[host as usize]).scope == Scope::Network);
        if !offline.is_empty() {
            fault = fault.note(format_args!(
                "no interface is usable on {}: is it up, with an address and a carrier?",
                names(offline, roster)
            ));
        }
        if !on_loopback.is_empty() {
            is_lasting = true;
            fault = fault.note(format_args!(
                "the ranks on {} listen on loopback only, since they met there or were given only lo; \
                 name an interface in RINGWAY_IFNAME",
                names(on_loopback, roster)
            ));
        }
        fault = tries.values().take(MAX_LINES).fold(fault, Fault::note);
        if roster.hosts.iter().flat_map(|host| &host.endpoints).any(|one| one.tie == Tie::Required)
        {
            fault = fault.note(
                "RINGWAY_IFNAME allows only sockets that are tied to its interfaces, which a proxy, \
                 rp_filter=1, or ARP answers from another interface can defeat",
            );
        }
        let fault = fault.note(
            "`ringway interfaces` shows a host's interfaces; check RINGWAY_IFNAME, \
             set RINGWAY_PORTS behind a firewall, or RINGWAY_ADVERTISE behind NAT",
        );
        Split { fault, is_lasting }
    }

    /// What the user should know if interfaces that share a subnet are not all rails.
    pub fn subnet_warning(&self, roster: &Roster) -> Option<String> {
        let held_back = self.hosts().filter(|_| roster.spans_hosts()).filter_map(|host| {
            let ends =
                || roster.hosts[host as usize].endpoints.iter().zip(&self.vertices[host as usize]);
            let is_rail =
                |nic: &str| ends().any(|(end, at)| end.nic == nic && at.tied_network.is_some());
            ends().filter(|(end, _)| end.device().is_some() && !is_rail(&end.nic)).find_map(
                |(end, at)| {
                    let (other, _) = ends()
                        .find(|(other, at)| end.shares_subnet(other) && at.network.is_some())?;
                    Some((host, end, other, at.failure.clone().unwrap_or(DialError::NoReply)))
                },
            )
        });
        let held_back = Vec::from_iter(held_back);
        let (host, end, other, failure) = held_back.first()?;
        Some(format!(
            "{} and {} of {} are both in {}, but {0} is not a rail of its own; a probe over it found: {failure}\n  \
             an interface is held back in this way on {}\n  \
             check its cable; if both are on one switch, set the sysctls net.ipv4.conf.all.arp_ignore=1 and \
             arp_announce=2; and set rp_filter to 0 or 2",
            end.nic,
            other.nic,
            roster.hosts[*host as usize].name,
            end.subnet(),
            names(held_back.iter().map(|(host, ..)| *host), roster),
        ))
    }
}

/// `partition: node1, node2 (ranks 0-3)`. The hosts must ascend.
fn partition(hosts: &[u32], roster: &Roster) -> String {
    let ranks =
        (0..roster.size()).filter(|&rank| hosts.binary_search(&roster.member(rank).host).is_ok());
    format!("partition: {} ({})", names(hosts.iter().copied(), roster), text::ranks(ranks))
}

pub(crate) fn names(hosts: impl IntoIterator<Item = u32>, roster: &Roster) -> String {
    let mut seen = BTreeSet::new();
    let all = hosts.into_iter().map(|host| &roster.hosts[host as usize]);
    let names: Vec<&str> =
        all.filter(|host| seen.insert(host.stack)).map(|host| &*host.name).collect();
    match names.split_at_checked(MAX_LINES).filter(|(_, rest)| !rest.is_empty()) {
        Some((first, rest)) => format!("{} and {} more", first.join(", "), rest.len()),
        None => names.join(", "),
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
