//! Routes derived from the topology: a rank's control neighbours, and the relays between two ranks.

use std::collections::{BTreeSet, VecDeque};

use ringway_base::{codec, digest};

use super::graph::Topology;
use crate::Roster;

/// The ranks a power of two away from `rank`, either way round. Where all ranks reach each other,
/// these are its control neighbours.
pub fn neighbours(rank: u32, size: u32) -> Vec<u32> {
    let distances = (0..u32::BITS).map(|bit| 1 << bit).take_while(|&distance| distance <= size / 2);
    let mut ranks: Vec<_> =
        distances.flat_map(|d| [(rank + d) % size, (rank + size - d) % size]).collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

impl Topology {
    /// The ranks that `rank` connects to at start-up. The relation is symmetric.
    pub fn neighbours(&self, rank: u32, roster: &Roster) -> BTreeSet<u32> {
        let mut ranks = BTreeSet::from_iter(neighbours(rank, roster.size()));
        if self.is_flat() {
            return ranks;
        }
        let host = roster.member(rank).host;
        ranks.retain(|&peer| self.direct(host, roster.member(peer).host, roster));
        // Chain the ranks of each host together, and join the hosts' first ranks along the spanning tree.
        let local: Vec<u32> = roster.ranks_on(host).collect();
        let pairs = local.windows(2).filter(|pair| pair.contains(&rank));
        ranks.extend(pairs.flatten().filter(|&&peer| peer != rank));
        if local[0] == rank {
            let is_parent = |a: u32, b: u32| a != b && self.parents[b as usize] == a;
            let joined =
                self.hosts().filter(|&other| is_parent(host, other) || is_parent(other, host));
            ranks.extend(joined.filter_map(|other| roster.ranks_on(other).next()));
        }
        ranks
    }

    /// The shortest chain of `usable` ranks that joins `from` to `to`. It is empty if the two reach each other, or if
    /// there is no such chain. Different pairs get different relays where there is a choice.
    pub(crate) fn relays(
        &self,
        from: u32,
        to: u32,
        roster: &Roster,
        usable: impl Fn(u32) -> bool,
    ) -> Vec<u32> {
        let (start, goal) = (roster.member(from).host, roster.member(to).host);
        if self.is_flat() || self.direct(start, goal, roster) {
            return Vec::new();
        }
        let salt = salt(from, to);
        let ranks = (0..roster.size()).filter(|&rank| usable(rank));
        let usable_hosts = BTreeSet::from_iter(ranks.map(|rank| roster.member(rank).host));
        let mut unseen: Vec<u32> =
            usable_hosts.into_iter().filter(|&host| host != start && host != goal).collect();
        let turn = salt % unseen.len().max(1);
        unseen.rotate_left(turn);
        let relay_on =
            |&host: &u32| pick(roster.ranks_on(host).filter(|&rank| usable(rank)), salt >> 16);
        let mut queue = VecDeque::from([vec![start]]);
        while let Some(path) = queue.pop_front() {
            let last = path[path.len() - 1];
            for host in unseen.extract_if(.., |host| self.direct(last, *host, roster)) {
                let path = [&path[..], &[host]].concat();
                if self.direct(host, goal, roster) {
                    return path[1..].iter().filter_map(relay_on).collect();
                }
                queue.push_back(path);
            }
        }
        Vec::new()
    }

    /// A relay for a pair that the topology shows as joined, but that failed to connect. A rank on a third host is
    /// preferred. Otherwise it is the first rank of either host, since that is the rank that was probed.
    pub(crate) fn detour(
        &self,
        from: u32,
        to: u32,
        roster: &Roster,
        usable: impl Fn(u32) -> bool,
    ) -> Option<u32> {
        let (a, b) = (roster.member(from).host, roster.member(to).host);
        let between = |&host: &u32| self.direct(a, host, roster) && self.direct(host, b, roster);
        let is_third = |rank: &u32| ![from, to].contains(rank);
        let first = |host| roster.ranks_on(host).find(|&rank| usable(rank)).filter(is_third);
        let third = self.hosts().filter(|host| ![a, b].contains(host)).filter(between);
        pick(third.filter_map(first), salt(from, to)).or_else(|| first(b)).or_else(|| first(a))
    }

    /// Whether other ranks may need `rank` as a relay: its host reaches two that do not reach each other.
    pub fn may_relay(&self, rank: u32, roster: &Roster) -> bool {
        if self.is_flat() {
            return false;
        }
        let host = roster.member(rank).host;
        let near: Vec<u32> =
            self.hosts().filter(|&other| self.direct(host, other, roster)).collect();
        near.iter().any(|&a| near.iter().rev().any(|&b| !self.direct(a, b, roster)))
    }

    /// A depth-first forest of pairs that reach each other, which keeps every host's degree low.
    pub(super) fn forest(&self, roster: &Roster) -> Vec<u32> {
        let mut parents: Vec<u32> = self.hosts().collect();
        let mut unseen: BTreeSet<u32> = self.hosts().collect();
        while let Some(root) = unseen.pop_first() {
            let mut stack = vec![root];
            while let Some(&host) = stack.last() {
                match unseen.iter().copied().find(|&other| self.direct(host, other, roster)) {
                    Some(child) => {
                        unseen.remove(&child);
                        parents[child as usize] = host;
                        stack.push(child);
                    }
                    None => drop(stack.pop()),
                }
            }
        }
        parents
    }
}

/// The same number at both ends of a pair.
fn salt(a: u32, b: u32) -> usize {
    digest(&codec::encode(&(a.min(b), a.max(b)))) as usize
}

fn pick(choices: impl Iterator<Item = u32>, salt: usize) -> Option<u32> {
    let choices: Vec<u32> = choices.collect();
    choices.get(salt % choices.len().max(1)).copied()
}
