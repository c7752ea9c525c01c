//! What has changed between two reports. Hosts and interfaces are matched by name.

use std::collections::{BTreeMap, BTreeSet};

use ringway_base::text::printable;

use crate::attribution::attribute;
use crate::evidence::{Pair, median};
use crate::names;
use crate::report::{Change, InterfaceVerdict, Network, Outcome, Path, Report, Verdict};

/// A path has changed if one of its two speeds is below this fraction of the other.
const SLOWER: f32 = 0.65;
/// A path has begun to lose packets if it loses this fraction, and used to lose less than half as much.
const LOSSY: f32 = 0.002;

/// One path in the earlier report and in the later one, under its hosts' indexes in the later.
type Both<'a> = (Pair, &'a Path, &'a Path);

impl Report {
    /// Fills in [`changes`](Self::changes) with what differs from `earlier`, the worse ones first.
    pub fn compare(&mut self, earlier: &Self) {
        let mut changes = Changes { old: earlier, new: self, list: Vec::new() };
        changes.of_hosts();
        changes.of_interfaces();
        for network in &self.networks {
            let name = |other: &&Network| other.name == network.name;
            let subnets = |other: &&Network| other.subnets == network.subnets;
            let olds = || earlier.networks.iter();
            let old = olds().filter(name).find(subnets).or_else(|| olds().find(name));
            // A network is renamed with any of its interfaces.
            let is_unique = self.networks.iter().filter(subnets).count() == 1;
            if let Some(old) = old.or_else(|| olds().find(subnets).filter(|_| is_unique)) {
                changes.of_paths(old, network);
            }
        }
        if earlier.verdict != self.verdict {
            let word = |verdict: Verdict| format!("{verdict:?}").to_lowercase();
            let is_worse = self.verdict.exit_code() > earlier.verdict.exit_code();
            changes.add(
                is_worse,
                format!("the verdict was {}, and is {}", word(earlier.verdict), word(self.verdict)),
            );
        }
        let mut list = changes.list;
        list.sort_by_key(|change| !change.is_worse);
        self.changes = Some(list);
    }

    fn host_names(&self) -> BTreeSet<&str> {
        self.hosts.iter().map(|host| &*host.name).collect()
    }

    /// The addresses of each interface, and the RDMA ports that work, by their hosts' names and their own.
    fn addresses(&self, with_ports: bool) -> BTreeMap<(&str, &str), BTreeSet<&str>> {
        let mut all = BTreeMap::<_, BTreeSet<_>>::new();
        for host in &self.hosts {
            for (nic, address) in host.addresses.iter().filter_map(|text| text.rsplit_once(' ')) {
                all.entry((&*host.name, nic)).or_default().insert(address);
            }
        }
        for port in self
            .interfaces
            .iter()
            .filter(|one| with_ports && one.verdict == InterfaceVerdict::Sound)
        {
            all.entry((&*self.hosts[port.host].name, &*port.name)).or_default();
        }
        all
    }
}

struct Changes<'a> {
    old: &'a Report,
    new: &'a Report,
    list: Vec<Change>,
}

impl Changes<'_> {
    fn add(&mut self, is_worse: bool, text: String) {
        self.list.push(Change { is_worse, text: printable(&text, 1000) });
    }

    fn of_hosts(&mut self) {
        let (old, new) = (self.old.host_names(), self.new.host_names());
        for (is_worse, hosts, what) in [(true, &old - &new, "gone"), (false, &new - &old, "new")] {
            if !hosts.is_empty() {
                let verb = if hosts.len() == 1 { "is" } else { "are" };
                self.add(is_worse, format!("{} {verb} {what}", names::hosts(hosts)));
            }
        }
    }

    fn of_interfaces(&mut self) {
        // The first release's reports list no ports.
        let with_ports = !self.old.interfaces.is_empty();
        let (old, new) = (self.old.addresses(with_ports), self.new.addresses(with_ports));
        let common = &self.old.host_names() & &self.new.host_names();
        let list = |addresses: &BTreeSet<&str>| {
            names::list(addresses.iter().map(|&address| address.into()))
        };
        let mut groups = BTreeMap::<_, Vec<&str>>::new();
        for place @ (host, nic) in BTreeSet::from_iter(old.keys().chain(new.keys())) {
            let (is_worse, what) = match (old.get(place), new.get(place)) {
                _ if !common.contains(host) => continue,
                (Some(_), None) => (true, "is gone, or has stopped working".into()),
                (None, Some(_)) => (false, "is new, or works again".into()),
                (Some(was), Some(is)) if was != is => {
                    (false, format!("had {}, and has {}", list(was), list(is)))
                }
                _ => continue,
            };
            groups.entry((is_worse, nic, what)).or_default().push(host);
        }
        for ((is_worse, nic, what), hosts) in groups {
            self.add(is_worse, format!("{nic} on {} {what}", names::hosts(hosts)));
        }
    }

    fn of_paths(&mut self, old: &Network, new: &Network) {
        let key = |report: &'_ Report, path: &Path| {
            [path.from, path.to].map(|host| report.hosts[host].name.clone())
        };
        let olds = BTreeMap::from_iter(old.paths.iter().map(|path| (key(self.old, path), path)));
        let both = new.paths.iter().filter_map(|path| {
            Some(((path.from, path.to), *olds.get(&key(self.new, path))?, path))
        });
        let paths = Vec::from_iter(both);
        let works = |path: &Path| path.outcome == Outcome::Works;
        let is_slower = |a: &Path, b: &Path| {
            !a.is_cpu_bound && a.mbps.zip(b.mbps).is_some_and(|(a, b)| a < SLOWER * b)
        };
        let loses = |a: &Path, b: &Path| {
            a.loss.zip(b.loss).is_some_and(|(a, b)| a >= LOSSY && b < a.min(LOSSY) / 2.0)
        };
        let is_narrower = |a: &Path, b: &Path| a.mtu.zip(b.mtu).is_some_and(|(a, b)| a < b);
        let speed =
            |paths: Vec<&Path>| median(paths.iter().filter_map(|path| path.mbps)).map(names::speed);
        let loss = |paths: Vec<&Path>| {
            median(paths.iter().filter_map(|path| path.loss)).map(names::percent)
        };
        let mtu = |paths: Vec<&Path>| {
            paths.iter().filter_map(|path| path.mtu).min().map(|mtu| mtu.to_string())
        };
        let (name, paths) = (&new.name, &paths[..]);
        self.of_measure(
            name,
            paths,
            ["no longer works", "works again"],
            |a, b| !works(a) && works(b),
            |_| None,
        );
        self.of_measure(name, paths, ["is slower", "is faster"], is_slower, speed);
        self.of_measure(
            name,
            paths,
            ["has begun to lose packets", "no longer loses packets"],
            loses,
            loss,
        );
        self.of_measure(name, paths, ["has a smaller MTU", "has a larger MTU"], is_narrower, mtu);
    }

    /// Lists the paths that have become worse by one measure, and those that have become better.
    fn of_measure(
        &mut self,
        network: &str,
        paths: &[Both<'_>],
        [worse, better]: [&str; 2],
        is_worse: impl Fn(&Path, &Path) -> bool,
        figure: impl Fn(Vec<&Path>) -> Option<String>,
    ) {
        let hosts = &self.new.hosts;
        for (for_worse, what) in [(true, worse), (false, better)] {
            let has_changed =
                |old, new| if for_worse { is_worse(new, old) } else { is_worse(old, new) };
            for cause in
                attribute(paths.iter().map(|&(pair, old, new)| (pair, has_changed(old, new))))
            {
                let changed = BTreeSet::from_iter(&cause.paths);
                let (olds, news) = paths
                    .iter()
                    .filter(|(pair, ..)| changed.contains(pair))
                    .map(|&(_, old, new)| (old, new))
                    .unzip();
                let figures = figure(olds)
                    .zip(figure(news))
                    .map(|(was, is)| format!(": it was {was}, and is {is}"));
                let place = cause.describe(|host| &hosts[host].name);
                self.add(
                    for_worse,
                    format!("{network} {what} {place}{}", figures.unwrap_or_default()),
                );
            }
        }
    }
}
