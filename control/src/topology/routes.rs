//! Routes derived from the topology: a rank's control neighbours, and the relays between two ranks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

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
        let host = roster.member(rank).host;
        // Chain the ranks of each host together, so that every death has a witness that can prove it.
        let local: Vec<u32> = roster.ranks_on(host).collect();
        let pairs = local.windows(2).filter(|pair| pair.contains(&rank));
        ranks.extend(pairs.flatten().filter(|&&peer| peer != rank));
        if self.is_flat() {
            return ranks;
        }
        ranks.retain(|&peer| self.joins(rank, peer, roster));
        // Join the hosts' first ranks along the spanning tree.
        if local[0] == rank {
            let is_parent = |a: u32, b: u32| a != b && self.parents[b as usize] == a;
            let joined =
                self.hosts().filter(|&other| is_parent(host, other) || is_parent(other, host));
            ranks.extend(joined.filter_map(|other| roster.ranks_on(other).next()));
        }
        ranks
    }

    /// Whether two ranks have a path between them, in either direction.
    pub(crate) fn joins(&self, a: u32, b: u32, roster: &Roster) -> bool {
        self.is_flat() || self.direct(roster.member(a).host, roster.member(b).host, roster)
    }

    /// The relays that join `from` to `to` while all is well. There are none if the two reach each other, or if no
    /// chain of `usable` ranks joins them.
    pub(crate) fn relays(
        &self,
        from: u32,
        to: u32,
        roster: &Roster,
        usable: impl Fn(u32) -> bool,
    ) -> Vec<u32> {
        let chain = || self.chain(from, to, roster, usable, &BTreeSet::new());
        (!self.joins(from, to, roster)).then(chain).flatten().unwrap_or_default()
    }

    /// The shortest chain of one or more `usable` ranks that joins `from` to `to`, with no hop that is `ruled_out`.
    /// Different pairs get different relays where there is a choice.
    pub(crate) fn chain(
        &self,
        from: u32,
        to: u32,
        roster: &Roster,
        usable: impl Fn(u32) -> bool,
        ruled_out: &BTreeSet<(u32, u32)>,
    ) -> Option<Vec<u32>> {
        // One rank stands for all of a host's ranks that no hop has ruled out.
        let (salt, tried) =
            (salt(from, to), BTreeSet::from_iter(ruled_out.iter().flat_map(|&(a, b)| [a, b])));
        let relays = (0..roster.size()).filter(|&rank| ![from, to].contains(&rank) && usable(rank));
        let (tried, fresh): (Vec<u32>, Vec<u32>) = relays.partition(|rank| tried.contains(rank));
        let mut by_host = BTreeMap::<u32, Vec<u32>>::new();
        fresh
            .into_iter()
            .for_each(|rank| by_host.entry(roster.member(rank).host).or_default().push(rank));
        let mut unseen =
            Vec::from_iter(by_host.values().map(|ranks| ranks[(salt >> 16) % ranks.len()]));
        let turn = salt % unseen.len().max(1);
        unseen.rotate_left(turn);
        unseen.extend(tried);
        // A rank on either end's own host helps only if a firewall tells the ports of a host apart.
        unseen.sort_by_key(|&rank| {
            [from, to].map(|end| roster.member(end).host).contains(&roster.member(rank).host)
        });
        let is_open = |a, b| self.joins(a, b, roster) && !ruled_out.contains(&(a, b));
        let mut queue = VecDeque::from([vec![from]]);
        while let Some(path) = queue.pop_front() {
            let last = path[path.len() - 1];
            for rank in unseen.extract_if(.., |rank| is_open(last, *rank)) {
                let path = [&path[..], &[rank]].concat();
                if is_open(rank, to) {
                    return Some(path[1..].to_vec());
                }
                queue.push_back(path);
            }
        }
        None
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
