//! What the algorithms that follow the hierarchy do with one window, in round figures.

use super::traffic::Traffic;
use crate::schedule::{Algorithm, Collective, Hierarchy, radix_rounds};

/// Hops and bytes are those of the network. The last argument is the cost of a hop and of a byte within
/// a host, as fractions of their cost on the network.
pub(super) fn traffic(
    collective: Collective,
    algorithm: Algorithm,
    hierarchy: &Hierarchy,
    (local_hop, local_byte): (f64, f64),
) -> Traffic {
    let [ranks, hosts, islands] = hierarchy.widths();
    let (n, all_hosts) = (f64::from(hierarchy.size()), f64::from(hierarchy.hosts()));
    let log = |units: u32| f64::from(units.next_power_of_two().ilog2());
    let share = |units: f64| (units - 1.0) / units;
    let fans_in = algorithm == Algorithm::Radix;
    let rooted = !fans_in && matches!(collective, Collective::Broadcast | Collective::Reduce);
    let twice = if rooted || collective.has_blocks() { 1.0 } else { 2.0 };
    // Hops across the network and within hosts; the bytes of each on the longest chain; the busiest uplink's.
    let [far, near, far_bytes, near_bytes, peak_bytes] = match algorithm {
        Algorithm::Leaders if rooted && hierarchy.is_wide() => {
            let depth = |units: u32| f64::from(units.ilog2());
            let far = depth(islands) + (depth(islands) + 1.0) * depth(hosts);
            let near = (far + 1.0) * depth(ranks);
            [far, near, 2.0 * far, 2.0 * near, 2.0]
        }
        Algorithm::Leaders => {
            // The top level's leaders use recursive doubling, which takes one pass and not two.
            let top = if islands > 1 { log(islands) } else { log(hosts) };
            let saved = if hierarchy.is_bridged() { 0.0 } else { (twice - 1.0) * top };
            let (far, near) = (twice * (log(hosts) + log(islands)) - saved, twice * log(ranks));
            [far, near, far, near, log(hosts) + log(islands)]
        }
        _ if rooted => [all_hosts - 1.0, n - all_hosts, all_hosts - 1.0, n - all_hosts, 1.0],
        _ => {
            let rounds = |level, units: u32| match fans_in {
                true => f64::from(radix_rounds(units).1),
                false if hierarchy.is_ring(level, units) => f64::from(units - 1),
                false => log(units),
            };
            let far_bytes = share(hosts.into()) + share(islands.into());
            [
                rounds(1, hosts) + rounds(2, islands),
                rounds(0, ranks),
                far_bytes,
                share(ranks.into()),
                share(all_hosts),
            ]
            .map(|figure| twice * figure)
        }
    };
    // In a region, one rank reads the buffers of all the others, after a single wait.
    let is_star = algorithm == Algorithm::Leaders
        && collective.reduces()
        && hierarchy.uses_regions(collective, algorithm);
    let (near, near_bytes) = if is_star && ranks > 1 {
        (twice, f64::from(ranks) + twice - 2.0)
    } else {
        (near, near_bytes)
    };
    let peak_bytes = if is_star { peak_bytes.max(near_bytes * local_byte) } else { peak_bytes };
    let peers =
        hierarchy.widths().map(radix_rounds).map(|(radix, rounds)| f64::from((radix - 1) * rounds));
    let messages = match fans_in {
        // Every rank ends by sending its share to the root.
        true if collective == Collective::Reduce => peers.iter().sum::<f64>() + n - 1.0,
        true => twice * peers.iter().sum::<f64>(),
        false => far + near,
    };
    Traffic {
        hops: far + near * local_hop,
        chain_messages: 2.0 * messages,
        chain_bytes: far_bytes + near_bytes * local_byte,
        peak_bytes,
        mean_messages: if rooted || algorithm == Algorithm::Leaders {
            twice * share(n)
        } else {
            messages
        },
        mean_bytes: twice * share(n),
    }
}
