//! The topology in words, for the log and for errors. Every list has a bounded length, whatever the size of the job.

use std::collections::{BTreeMap, BTreeSet};

use ringway_base::{Fault, FaultKind, text};

use super::graph::{Probe, Topology};
use crate::Roster;
use crate::path::DialError;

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

    /// The fault of a job that no chain of hosts joins.
    pub(super) fn explain_split(&self, probes: &[(u32, Probe)], roster: &Roster) -> Fault {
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
        let mut tries = BTreeMap::new();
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
            let is_vague = matches!(failure, DialError::NoRoute | DialError::OwnAddress);
            tries.entry((is_vague, root, nic, failure.to_string())).or_insert_with(|| {
                format!("{} to {}: tried {way}: {failure}", near.name, far.name)
            });
        }
        let without_nics =
            self.hosts().filter(|&host| roster.hosts[host as usize].endpoints.is_empty());
        let without_nics = names(without_nics, roster);
        if !without_nics.is_empty() {
            fault = fault.note(format_args!(
                "no interface is usable on {without_nics}: is it up, with an address and a carrier?"
            ));
        }
        tries.values().take(MAX_LINES).fold(fault, Fault::note).note(
            "`ringway interfaces` shows a host's interfaces; check RINGWAY_IFNAME, \
             set RINGWAY_PORTS behind a firewall, or RINGWAY_ADVERTISE behind NAT",
        )
    }
}

/// `partition: node1, node2 (ranks 0-3)`. The hosts must ascend.
fn partition(hosts: &[u32], roster: &Roster) -> String {
    let ranks =
        (0..roster.size()).filter(|&rank| hosts.binary_search(&roster.member(rank).host).is_ok());
    format!("partition: {} ({})", names(hosts.iter().copied(), roster), text::ranks(ranks))
}

fn names(hosts: impl IntoIterator<Item = u32>, roster: &Roster) -> String {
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
