//! The report as text. It has a line for each network and finding, and none for a host or a pair.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use ringway_base::text;

use crate::evidence::median;
use crate::names;
use crate::report::{Interface, InterfaceVerdict, Network, Outcome, Report, Verdict};

const HEADINGS: [&str; 7] = ["network", "pairs", "rtt p50/max", "slowest", "worst loss", "mtu", ""];

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.summary)?;
        if !self.networks.is_empty() {
            f.write_str(&text::table(HEADINGS, self.networks.iter().map(row), "   "))?;
        }
        if let ([host], Verdict::Incomplete) = (&self.hosts[..], self.verdict) {
            let addresses = if host.addresses.is_empty() {
                "only loopback".into()
            } else {
                names::list(host.addresses.clone())
            };
            writeln!(f, "{} has {addresses}", host.name)?;
        }
        for finding in &self.findings {
            writeln!(f, "{}{}", if finding.is_fault { "" } else { "advice: " }, finding.text)?;
        }
        self.interface_lines().iter().try_for_each(|line| writeln!(f, "{line}"))?;
        self.untested.iter().try_for_each(|what| writeln!(f, "untested: {what}"))?;
        match self.changes.as_deref() {
            Some([]) => writeln!(f, "nothing has changed since the earlier report")?,
            changes => changes
                .into_iter()
                .flatten()
                .try_for_each(|change| writeln!(f, "changed: {}", change.text))?,
        }
        if self.checked {
            let ranks = match self.ranks {
                1 => "its one rank".into(),
                count => format!("all {count} ranks"),
            };
            let colon = if self.exports.is_empty() { "" } else { ":" };
            writeln!(f, "checked with an allreduce on {ranks}{colon}")?;
        }
        self.exports.iter().try_for_each(|line| writeln!(f, "  {line}"))?;
        self.exports_basis.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

impl Report {
    /// A line for the faulty interfaces, one for the sound ones, and one for each reason why others were not tested.
    fn interface_lines(&self) -> Vec<String> {
        let mut groups = BTreeMap::<_, BTreeMap<&str, Vec<&str>>>::new();
        for Interface { host, name, verdict, why_untested } in &self.interfaces {
            let group = groups.entry((Reverse(*verdict), why_untested)).or_default();
            group.entry(name).or_default().push(&self.hosts[*host].name);
        }
        let line =
            |((Reverse(verdict), why), nics): ((_, &Option<String>), BTreeMap<&str, Vec<&str>>)| {
                let mut by_hosts = BTreeMap::<String, Vec<&str>>::new();
                nics.into_iter().for_each(|(nic, hosts)| {
                    by_hosts.entry(names::hosts(hosts)).or_default().push(nic)
                });
                let places = by_hosts
                    .into_iter()
                    .map(|(hosts, nics)| format!("{} on {hosts}", names::hosts(nics)));
                let label = match verdict {
                    InterfaceVerdict::Faulty => "faulty",
                    InterfaceVerdict::Sound => "sound",
                    InterfaceVerdict::Untested => "untested",
                };
                let why = why.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
                format!("{label}: {}{why}", names::list(places))
            };
        groups.into_iter().map(line).collect()
    }
}

fn row(network: &Network) -> [String; HEADINGS.len()] {
    let Network { name, subnets, paths, is_default, .. } = network;
    let subnets = match &subnets[..] {
        [first, rest @ ..] if !rest.is_empty() => format!("{first} +{}", rest.len()),
        _ => subnets.concat(),
    };
    let trips = || paths.iter().filter_map(|path| path.round_trip_us);
    let trips = median(trips())
        .zip(trips().reduce(f32::max))
        .map(|(usual, most)| format!("{usual:.0}/{most:.0} us"));
    let slowest = paths.iter().filter_map(|path| path.mbps).reduce(f32::min).map(names::speed);
    let mtu = paths.iter().filter_map(|path| path.mtu).min().map(|mtu| mtu.to_string());
    let loss = paths.iter().filter_map(|path| path.loss).reduce(f32::max).map(names::percent);
    let [trips, slowest, loss, mtu] =
        [trips, slowest, loss, mtu].map(|cell| cell.unwrap_or("-".into()));
    let working = paths.iter().filter(|path| path.outcome == Outcome::Works).count();
    let note = if *is_default { "host names resolve here: Gloo would use it" } else { "" };
    let pairs = format!("{working}/{}", paths.len());
    [format!("{name} {subnets}"), pairs, trips, slowest, loss, mtu, note.into()]
}
