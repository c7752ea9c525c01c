//! Which routes a pair of ranks tries. It is a pure function of their two tables of ports and of their verdicts, so
//! both ends choose the same.
//!
//! Routes fall into classes of equal merit, and a link's rails are all of one class. In a rail-optimised fabric each
//! adapter of a host has a switch of its own, so within a class only certain pairs of ports are **expected** to reach
//! each other: those whose addresses are nearest, and then those in the same place on the PCI bus. Device names are
//! no guide, since they differ between hosts.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::port::Port;
use super::route::{Route, Scope, Way, pairs, ways};
use crate::connection::MAX_VERBS_RAILS;

/// The most routes that a search tests.
pub(super) const MAX_SEARCHED: usize = 4 * MAX_VERBS_RAILS;

/// A route from the lower rank to the higher.
#[derive(Debug)]
pub(super) struct Candidate {
    pub(super) route: Route,
    /// Whether it has passed its latest test, if that is known.
    pub(super) works: Option<bool>,
    class: Class,
    /// Its ports' places in the two tables.
    ports: [usize; 2],
    /// How many of its ends are on another NUMA node than their rank.
    remote_ends: u8,
    nearness: usize,
    is_expected: bool,
}

/// The merit of a route. Lower is better, and the fields are in order of weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    /// Another address of the same two ports is tried only after the other ports.
    way: usize,
    /// The user's order: the later of the two ports' places, and the distance between them.
    preference: (u8, u8),
    /// Whether an address is foreign or cannot be routed, as on a port that nobody has set up for this rank.
    is_doubtful: bool,
    mbps: Reverse<u32>,
    speeds_differ: bool,
    scope: Scope,
}

/// All routes from the lower rank's ports to the higher's, by class. Both tables are in PCI order.
pub(super) fn candidates(lower: &[Port], higher: &[Port]) -> Vec<Candidate> {
    let usable = |ports: &[Port]| {
        Vec::from_iter((0..ports.len()).filter(|&index| ports[index].unused.is_none()))
    };
    let mut all = Vec::new();
    for (&a, &b) in pairs(&usable(lower), &usable(higher)) {
        let (near, far) = (&lower[a], &higher[b]);
        for (way, Way { route, scope, foreign, nearness }) in
            ways(near, far).into_iter().enumerate()
        {
            let class = Class {
                way,
                preference: (
                    near.preference.max(far.preference),
                    near.preference.abs_diff(far.preference),
                ),
                is_doubtful: foreign > 0 || scope > Scope::Routed,
                mbps: Reverse(near.mbps.min(far.mbps)),
                speeds_differ: near.mbps != far.mbps,
                scope,
            };
            let remote_ends = u8::from(near.is_on_other_node) + u8::from(far.is_on_other_node);
            let (works, ports, is_expected) = (None, [a, b], false);
            all.push(Candidate { route, works, class, ports, remote_ends, nearness, is_expected });
        }
    }
    all.sort_by_key(|one| one.class);
    // Hosts of one model have the same addresses, which pair their ports even if some are down or have left the bus.
    let bus = |ports: &[Port]| BTreeSet::from_iter(ports.iter().map(|port| port.pci.clone()));
    let is_same_model = bus(lower).is_subset(&bus(higher)) || bus(higher).is_subset(&bus(lower));
    let is_same_slot = |[a, b]: [usize; 2]| {
        is_same_model && (&lower[a].pci, lower[a].number) == (&higher[b].pci, higher[b].number)
    };
    for class in all.chunk_by_mut(|a, b| a.class == b.class) {
        let members = [0, 1].map(|end| BTreeSet::from_iter(class.iter().map(|one| one.ports[end])));
        let place = |one: &Candidate, end: usize| members[end].range(..one.ports[end]).count();
        class.sort_by_cached_key(|one| {
            (Reverse(one.nearness), !is_same_slot(one.ports), place(one, 0).abs_diff(place(one, 1)))
        });
        for index in matching(class, 0..class.len()) {
            class[index].is_expected = true;
        }
    }
    all
}

/// The routes for a link of up to `rails` rails: those of the best class that work or are expected to. Where it has
/// more, `rotation` picks the first, which spreads a host's links over its adapters. If `only_proven`, they
/// must be known to work.
pub(super) fn select(
    all: &[Candidate],
    rails: usize,
    rotation: usize,
    only_proven: bool,
) -> Vec<usize> {
    for mut class in classes(all) {
        class.retain(|&index| all[index].works.unwrap_or(all[index].is_expected && !only_proven));
        class.sort_by_key(|&index| (all[index].works.is_none(), !all[index].is_expected));
        if class.is_empty() {
            continue;
        }
        let mut chosen = matching(all, class);
        let nearest = chosen.iter().map(|&index| all[index].remote_ends).min();
        chosen.retain(|&index| Some(all[index].remote_ends) == nearest);
        chosen.sort_by_key(|&index| all[index].ports);
        let first = rotation.wrapping_mul(rails) % chosen.len();
        chosen.rotate_left(first);
        chosen.truncate(rails);
        return chosen;
    }
    Vec::new()
}

/// The expected routes that could be further rails beside those `in_use`, whatever is known of them.
pub(super) fn beside(all: &[Candidate], in_use: &[usize]) -> Vec<usize> {
    let fits = |one: &Candidate, used: &Candidate| {
        (one.class, one.remote_ends) == (used.class, used.remote_ends) && !share_a_port(one, used)
    };
    let is_beside = |&index: &usize| {
        all[index].is_expected && in_use.iter().all(|&used| fits(&all[index], &all[used]))
    };
    (0..all.len()).filter(is_beside).collect()
}

/// The routes to test at once when the first choice has failed, leaving out those that have just been `tried`. They
/// cover a dead rail, a fabric that the peer is not on, a wrong address, and cables that do not follow the bus.
pub(super) fn search(all: &[Candidate], tried: &[usize]) -> Vec<usize> {
    let is_open = |index: &usize| !tried.contains(index);
    let classes = Vec::from_iter(classes(all));
    let is_likely = |index: &usize| all[*index].is_expected || all[*index].works == Some(true);
    let likely = |class: &Vec<usize>| {
        Vec::from_iter(class.iter().copied().filter(is_likely).filter(is_open))
    };
    let likely = Vec::from_iter(classes.iter().map(likely));
    // The classes take turns, so that none is crowded out.
    let turns = (0..MAX_VERBS_RAILS)
        .flat_map(|turn| likely.iter().filter_map(move |class| class.get(turn)));
    let mut chosen = Vec::from_iter(turns.copied().take(MAX_SEARCHED / 2));
    let crossed = classes.first().into_iter().flatten().copied().filter(|&index| {
        share_a_port(&all[index], &all[0]) && !is_likely(&index) && is_open(&index)
    });
    chosen.extend(crossed.take(MAX_SEARCHED - chosen.len()));
    chosen
}

/// The indexes of each class's routes.
fn classes(all: &[Candidate]) -> impl Iterator<Item = Vec<usize>> {
    all.chunk_by(|a, b| a.class == b.class).scan(0, |next, class| {
        *next += class.len();
        Some(Vec::from_iter(*next - class.len()..*next))
    })
}

/// Takes, in order, each route that shares no port with one before it.
fn matching(all: &[Candidate], order: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut taken: Vec<usize> = Vec::new();
    for index in order {
        if taken.iter().all(|&other| !share_a_port(&all[index], &all[other])) {
            taken.push(index);
        }
    }
    taken
}

fn share_a_port(a: &Candidate, b: &Candidate) -> bool {
    a.ports[0] == b.ports[0] || a.ports[1] == b.ports[1]
}
