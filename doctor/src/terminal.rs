//! The report as text. It has a line for each network and finding, and none for a host or a pair.

use std::fmt;

use ringway_base::text;

use crate::evidence::median;
use crate::names;
use crate::report::{Network, Outcome, Report, Verdict};

const HEADINGS: [&str; 6] = ["network", "pairs", "rtt p50/max", "slowest", "mtu", ""];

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
        if self.sampled {
            let count = self.hosts.len();
            writeln!(f, "each of the {count} hosts was tried against a sample of the others")?;
        }
        if !self.ignored_cards.is_empty() {
            let nics = names::list(self.ignored_cards.clone());
            writeln!(f, "not meant to join hosts, and not tried: {nics}")?;
        }
        for finding in &self.findings {
            writeln!(f, "{}{}", if finding.is_fault { "" } else { "advice: " }, finding.text)?;
        }
        if self.checked {
            let ranks = match self.ranks {
                1 => "its one rank".into(),
                count => format!("all {count} ranks"),
            };
            let colon = if self.exports.is_empty() { "" } else { ":" };
            writeln!(f, "checked with an allreduce on {ranks}{colon}")?;
        }
        self.exports.iter().try_for_each(|line| writeln!(f, "  {line}"))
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
    let [trips, slowest, mtu] = [trips, slowest, mtu].map(|cell| cell.unwrap_or("-".into()));
    let working = paths.iter().filter(|path| path.outcome == Outcome::Works).count();
    let note = if *is_default { "host names resolve here: Gloo would use it" } else { "" };
    let pairs = format!("{working}/{}", paths.len());
    [format!("{name} {subnets}"), pairs, trips, slowest, mtu, note.into()]
}
