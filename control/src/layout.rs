//! The layout: a coarse class for each pair of hosts, which decides the order of every reduction.
//!
//! A pair is in one island or in two, and is joined directly or only by relays. Where no fast network joins all hosts,
//! but a chain of fast ones does, a pair is also either **cabled**, by one of those, or slow. All ranks work the layout
//! out from the same samples. It holds no measured figure, so it is the same on every run unless the speeds of two paths
//! are about threefold apart.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use ringway_base::Fault;

use crate::Roster;
use crate::sets::Sets;
use crate::speeds::{CLEARLY, MOST_MBPS, Measure, Speeds, racks};
use crate::topology::{Islands, Topology, names};

/// How many islands the log lists.
const MAX_LINES: usize = 8;

/// The layout of a job. Hosts are numbered as in [`Roster::hosts`].
#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// The islands.
    pub islands: Islands,
    /// For each host, the fast networks that it is on. It is empty if no pair is slow.
    cables: Vec<BTreeSet<usize>>,
    is_measured: bool,
}

/// Interfaces of one speed on one network.
struct Plugs {
    mbps: u32,
    network: usize,
    /// Their hosts, by their places in the list of network stacks.
    places: Vec<usize>,
}

impl Layout {
    /// The layout that labels and partitions give, with nothing measured.
    pub fn unmeasured(roster: &Roster, topology: &Topology) -> Self {
        Self { islands: topology.islands(roster), ..Self::default() }
    }

    /// Finds the layout. If any host has a label, the labels decide the islands. If the user has labelled every host, no
    /// measurement has a say in the cables either, and the user's order of interfaces stands in for their speeds.
    pub fn find(
        roster: &Roster,
        topology: &Topology,
        speeds: &Speeds,
        measure: &mut Measure<'_>,
    ) -> Result<Self, Fault> {
        let given = Self::unmeasured(roster, topology);
        let (hosts, places) = stacks(roster);
        if !topology.is_flat() || hosts.len() < 3 {
            return Ok(given);
        }
        let is_measured = !roster.members.iter().all(|member| member.pins_layout);
        let plugs = plugs(roster, speeds, &places, is_measured);
        let needed = needed_mbps(&plugs, hosts.len());
        let cables = networks(plugs.iter().filter(|one| CLEARLY * one.mbps > needed), hosts.len());
        if needed > 0 && given.islands.count() == 1 && !have_one_in_common(cables.iter()) {
            let cables = places.iter().map(|&place| cables[place].clone()).collect();
            return Ok(Self { cables, is_measured, ..given });
        }
        if !is_measured || roster.hosts.iter().any(|host| host.island != 0) {
            return Ok(given);
        }
        let mut sets = Sets::new(hosts.len());
        join(plugs.iter().filter(|one| needed > 0 && one.mbps >= CLEARLY * needed), &mut sets);
        if sets.count() == hosts.len() {
            sets = racks::find(&hosts, measure)?.unwrap_or(sets);
        }
        let is_split = sets.count() < hosts.len();
        let islands =
            Islands::numbered(places.iter().map(|&at| if is_split { sets.find(at) } else { 0 }));
        Ok(Self { islands, cables: Vec::new(), is_measured })
    }

    /// Whether no one fast network joins all of `hosts`.
    pub fn has_slow_pairs(&self, hosts: &[u32]) -> bool {
        !self.cables.is_empty()
            && !have_one_in_common(hosts.iter().map(|&host| &self.cables[host as usize]))
    }

    /// Whether a fast network joins two hosts.
    pub fn is_cabled(&self, a: u32, b: u32) -> bool {
        !self.has_slow_pairs(&[a, b])
    }

    /// The layout in words, for the log.
    pub fn describe(&self, roster: &Roster) -> String {
        let source = if self.is_measured { "measurements" } else { "labels and partitions" };
        let mut sets = BTreeMap::<usize, Vec<u32>>::new();
        for host in 0..roster.hosts.len() as u32 {
            match self.cables.get(host as usize) {
                Some(cables) => {
                    cables.iter().for_each(|&one| sets.entry(one).or_default().push(host))
                }
                None => sets.entry(self.islands.of(host) as usize).or_default().push(host),
            }
        }
        let noun = if self.cables.is_empty() { "island" } else { "cable" };
        if sets.len() == 1 {
            return "all pairs of hosts are alike".into();
        }
        let mut lines = vec![format!("collectives follow {} {noun}s, by {source}", sets.len())];
        lines.extend(
            sets.into_values()
                .take(MAX_LINES)
                .map(|hosts| format!("{noun}: {}", names(hosts, roster))),
        );
        lines.join("\n  ")
    }
}

/// The first host of each network stack, and for every host the place of its stack in that list.
fn stacks(roster: &Roster) -> (Vec<u32>, Vec<usize>) {
    let (mut firsts, mut known) = (Vec::new(), BTreeMap::new());
    let place = |(host, entry): (u32, &crate::roster::Host)| {
        *known.entry(entry.stack).or_insert_with(|| {
            firsts.push(host);
            firsts.len() - 1
        })
    };
    let places = (0..).zip(&roster.hosts).map(place).collect();
    (firsts, places)
}

/// The kinds of interface whose speeds are known, fastest first.
fn plugs(roster: &Roster, speeds: &Speeds, places: &[usize], is_measured: bool) -> Vec<Plugs> {
    let mut all = Vec::new();
    for kind in &speeds.kinds {
        let preference =
            |&(host, end): &(u32, usize)| roster.hosts[host as usize].endpoints[end].preference;
        let preferred = || {
            let position = kind.members.iter().map(preference).max().unwrap_or(0);
            (MOST_MBPS >> (2 * position.min(6))).max(1)
        };
        let mbps = if is_measured { kind.speed.map(|speed| speed.mbps) } else { Some(preferred()) };
        let places = kind.members.iter().map(|&(host, _)| places[host as usize]).collect();
        all.extend(mbps.map(|mbps| Plugs { mbps, network: kind.network, places }));
    }
    all.sort_by_key(|plugs| Reverse(plugs.mbps));
    all
}

/// The speed of the slowest of `plugs` that are needed to join all hosts, or 0 if they do not.
fn needed_mbps(plugs: &[Plugs], hosts: usize) -> u32 {
    let is_too_few = |count: &usize| {
        let mut sets = Sets::new(hosts);
        join(plugs[..=*count].iter(), &mut sets);
        sets.count() > 1
    };
    let last = Vec::from_iter(0..plugs.len()).partition_point(is_too_few);
    plugs.get(last).map_or(0, |plugs| plugs.mbps)
}

/// Joins the hosts that share a network.
fn join<'a>(plugs: impl Iterator<Item = &'a Plugs>, sets: &mut Sets) {
    let mut firsts = BTreeMap::new();
    for Plugs { network, places, .. } in plugs {
        for &place in places {
            sets.join(*firsts.entry(network).or_insert(place), place);
        }
    }
}

/// For each host, its networks.
fn networks<'a>(plugs: impl Iterator<Item = &'a Plugs>, hosts: usize) -> Vec<BTreeSet<usize>> {
    let mut networks = vec![BTreeSet::new(); hosts];
    for Plugs { network, places, .. } in plugs {
        places.iter().for_each(|&place| _ = networks[place].insert(*network));
    }
    networks
}

fn have_one_in_common<'a>(mut sets: impl Iterator<Item = &'a BTreeSet<usize>> + Clone) -> bool {
    let Some(first) = sets.next() else { return true };
    first.iter().any(|network| sets.clone().all(|others| others.contains(network)))
}
