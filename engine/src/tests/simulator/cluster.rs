//! Where the ranks are, and the control neighbours and relays that follow from that.

use std::collections::BTreeSet;
use std::time::Duration;

use ringway_collectives::schedule::Hierarchy;
use ringway_control::roster::{Host, Member};
use ringway_control::{Roster, plane};

use super::Rng;

/// Hosts in a chain of islands. A host reaches its own island and the two beside it, so a connection
/// to any other island runs through one relay in each island between.
#[derive(Clone, Debug)]
pub struct Cluster {
    /// Each rank's host. Hosts are numbered in order of their lowest rank.
    pub hosts: Vec<u32>,
    /// Each host's island. The numbers ascend from 0 with no gap.
    pub islands: Vec<u32>,
    /// If each host has a region, how many slots a rank has in it, and their size.
    pub slots: Option<(usize, usize)>,
}

impl Cluster {
    /// Gives its hosts regions, half of the time.
    pub fn maybe_sharing_memory(self, rng: &mut Rng) -> Self {
        let slots = (1 << rng.below(4), 8 << rng.below(6));
        Self { slots: (rng.below(2) == 0).then_some(slots), ..self }
    }

    pub fn one_host(size: u32) -> Self {
        Self { hosts: vec![0; size as usize], islands: vec![0], slots: None }
    }

    pub fn size(&self) -> u32 {
        self.hosts.len() as u32
    }

    pub fn ranks_on(&self, host: u32) -> impl Iterator<Item = u32> {
        (0..self.size()).filter(move |&rank| self.hosts[rank as usize] == host)
    }

    pub fn has_relays(&self) -> bool {
        self.islands.last() > Some(&1)
    }

    /// Whether two ranks reach each other with no relay.
    pub fn is_direct(&self, a: u32, b: u32) -> bool {
        self.island(a).abs_diff(self.island(b)) <= 1
    }

    /// The ranks that a connection passes, both ends included; or `None` if an island between them has no
    /// `usable` rank.
    pub(super) fn route(
        &self,
        from: u32,
        to: u32,
        usable: impl Fn(u32) -> bool,
    ) -> Option<Vec<u32>> {
        let (first, last) = (self.island(from), self.island(to));
        let mut route = vec![from];
        for distance in 1..first.abs_diff(last) {
            let island = if first < last { first + distance } else { first - distance };
            let ranks =
                (0..self.size()).filter(|&rank| self.island(rank) == island && usable(rank));
            let ranks = Vec::from_iter(ranks);
            route.push(*ranks.get((from + to) as usize % ranks.len().max(1))?);
        }
        route.push(to);
        Some(route)
    }

    /// A rank's control neighbours at start-up, by the rule of `Topology::neighbours`.
    pub(super) fn neighbours(&self, me: u32) -> BTreeSet<u32> {
        let mut ranks = BTreeSet::from_iter(plane::neighbours(me, self.size()));
        ranks.retain(|&peer| self.is_direct(me, peer));
        let hosts = (0..self.islands.len() as u32).filter(|_| self.has_relays());
        let firsts = Vec::from_iter(hosts.filter_map(|host| self.ranks_on(host).next()));
        let local = Vec::from_iter(self.ranks_on(self.hosts[me as usize]));
        let pairs = firsts.windows(2).chain(local.windows(2)).filter(|pair| pair.contains(&me));
        ranks.extend(pairs.flatten().filter(|&&peer| peer != me));
        ranks
    }

    pub(super) fn roster(&self) -> Roster {
        let name = |host| if host == 0 { "sim".into() } else { format!("sim{host}") };
        let host = |stack| Host { name: name(stack), stack, ..Host::default() };
        let member =
            |(pid, &host)| Member { pid, host, pid_namespace: Some(1), ..Member::default() };
        Roster {
            hosts: (0..self.islands.len() as u64).map(host).collect(),
            members: (100..).zip(&self.hosts).map(member).collect(),
            // The heartbeats of a large job would take most of the simulator's time.
            heartbeat: Duration::from_secs(if self.size() <= 16 { 1 } else { 5 }),
        }
    }

    pub(super) fn hierarchy(&self, members: &[u32]) -> Hierarchy {
        // One host would make the nested schedules trivial, so its ranks are given made-up places: uneven
        // hosts and islands, dealt out of order.
        let is_made_up =
            self.islands.len() == 1 && self.slots.is_none_or(|_| members.len() % 3 == 2);
        let place = |&rank: &u32| match is_made_up {
            true => (rank % 4 % 3 + rank / 8 % 2, rank % 4 + 4 * (rank / 8)),
            false => (self.island(rank), self.hosts[rank as usize]),
        };
        let all_joined = is_made_up && members.len().is_multiple_of(2);
        let places = Vec::from_iter(members.iter().map(place));
        let hierarchy = Hierarchy::new(&places, |a, b| all_joined || a.abs_diff(b) == 1);
        self.slots
            .into_iter()
            .fold(hierarchy, |hierarchy, (_, bytes)| hierarchy.sharing_memory(bytes))
    }

    fn island(&self, rank: u32) -> u32 {
        self.islands[self.hosts[rank as usize] as usize]
    }
}
