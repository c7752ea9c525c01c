//! What the cost model and the schedules need to know of where a group's ranks are.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringway_collectives::choice::Shape;
use ringway_collectives::schedule::Hierarchy;
use ringway_control::Roster;
use ringway_control::topology::Islands;

/// The speed assumed for an interface that reports none.
const ASSUMED_MBPS: u32 = 10_000;

/// The shape of a group. It depends only on the roster and the islands, so all ranks compute the same one.
pub(super) fn shape(members: &[u32], roster: &Roster, islands: &Islands) -> Shape {
    let entries = || members.iter().map(|&rank| roster.member(rank));
    let mut hosts = BTreeMap::new();
    let locate = |&rank: &u32| {
        let new = (islands.of(roster.member(rank).host), hosts.len() as u32);
        *hosts.entry(roster.host(rank).stack).or_insert(new)
    };
    let layout = Vec::from_iter(members.iter().map(locate));
    let hierarchy = Hierarchy::new(&layout, |a, b| islands.joined(a, b));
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
