//! What the cost model and the schedules need to know of where a group's ranks are.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringway_collectives::choice::Shape;
use ringway_collectives::schedule::Hierarchy;
use ringway_control::Roster;
use ringway_control::layout::Layout;

use super::region::Regions;

/// The speed assumed for an interface that reports none.
const ASSUMED_MBPS: u32 = 10_000;

/// The shape of a group. It depends only on what all ranks have agreed on, so they compute the same one.
pub(super) fn shape(members: &[u32], roster: &Roster, layout: &Layout, regions: &Regions) -> Shape {
    let entries = || members.iter().map(|&rank| roster.member(rank));
    let hierarchy = regions
        .slot_bytes(members, roster)
        .into_iter()
        .fold(hierarchy(members, roster, layout), Hierarchy::sharing_memory);
    let all_verbs = entries().all(|member| member.media.verbs.is_ok());
    let speeds = members.iter().filter_map(|&rank| {
        let nic = || roster.host(rank).endpoints.first().map(|best| best.mbps);
        roster.member(rank).media.verbs.ok().filter(|_| all_verbs).or_else(nic)
    });
    Shape {
        ranks: members.len() as u32,
        ranks_per_core: entries().map(|member| member.ranks_per_core).fold(1.0, f32::max).into(),
        network_mbps: (hierarchy.hosts() > 1)
            .then(|| speeds.filter(|&mbps| mbps > 0).min().unwrap_or(ASSUMED_MBPS)),
        shared_memory: entries().all(|member| member.media.shm),
        hierarchy: Arc::new(hierarchy),
    }
}

fn hierarchy(members: &[u32], roster: &Roster, layout: &Layout) -> Hierarchy {
    let (mut hosts, mut numbers) = (Vec::new(), BTreeMap::new());
    let locate = |&rank: &u32| {
        let number = *numbers.entry(roster.host(rank).stack).or_insert_with(|| {
            hosts.push(roster.member(rank).host);
            hosts.len() - 1
        });
        (layout.islands.of(hosts[number]), number as u32)
    };
    let places = Vec::from_iter(members.iter().map(locate));
    let numbers = Vec::from_iter(places.iter().map(|place| place.1));
    if layout.has_slow_pairs(&hosts) && places.iter().all(|place| place.0 == places[0].0) {
        let is_cabled = |a: u32, b: u32| layout.is_cabled(hosts[a as usize], hosts[b as usize]);
        return Hierarchy::along_cables(&numbers, is_cabled);
    }
    let hierarchy = Hierarchy::new(&places, |a, b| layout.islands.joined(a, b));
    // Hosts that have nothing but cables are an island each.
    let island = |number: u32| layout.islands.of(hosts[number as usize]);
    let is_cabled = |a, b| layout.islands.joined(island(a), island(b));
    let ring =
        hierarchy.bridges_single_hosts().then(|| Hierarchy::ring_of_cables(&numbers, is_cabled));
    ring.flatten().unwrap_or(hierarchy)
}
