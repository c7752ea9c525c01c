//! The cost model: which algorithm runs a call, and in what windows.
//!
//! It sees only facts that all ranks share, and does only arithmetic that IEEE 754 defines exactly,
//! so every rank makes the same choice, and the same inputs and layout give the same bits on every run.

mod nested;
mod region;
mod traffic;

use std::sync::Arc;

use traffic::traffic;

use crate::schedule::{Algorithm, Collective, Hierarchy};

/// What the model knows of the ranks of one group.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    /// How many ranks there are.
    pub ranks: u32,
    /// The most of them that have to share one core; at least 1.
    pub ranks_per_core: f64,
    /// The slowest of their interfaces in Mbit/s, or `None` if they are all on one host.
    pub network_mbps: Option<u32>,
    /// Whether those of one host share memory.
    pub shared_memory: bool,
    /// The ranks' hosts and islands.
    pub hierarchy: Arc<Hierarchy>,
}

impl Shape {
    /// So many ranks on one host, with a core each, over sockets.
    pub fn flat(ranks: u32) -> Self {
        let hierarchy = Arc::new(Hierarchy::flat(ranks));
        Self { ranks, ranks_per_core: 1.0, network_mbps: None, shared_memory: false, hierarchy }
    }

    /// Whether it matters which ranks talk to which.
    fn is_nested(&self) -> bool {
        let hierarchy = &self.hierarchy;
        hierarchy.hosts() > 1
            && (hierarchy.sharers() > 1 || hierarchy.is_bridged() || hierarchy.is_cabled())
    }

    /// A digest of all that the model knows, which is equal on all ranks and platforms.
    pub fn fingerprint(&self) -> u64 {
        let Self { ranks, ranks_per_core, network_mbps, shared_memory, hierarchy } = self;
        let own = [
            (*ranks).into(),
            ranks_per_core.to_bits(),
            network_mbps.unwrap_or(0).into(),
            (*shared_memory).into(),
        ];
        let words = own.into_iter().chain(hierarchy.words().map(u64::from));
        // FNV-1a.
        words.flat_map(u64::to_le_bytes).fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        })
    }
}

/// Settings that must be the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Used by every collective that has it.
    pub algorithm: Option<Algorithm>,
    /// The unit of pipelining. The default leaves a segment, its copy in the kernel and the block
    /// that it is added to in a core's own cache. Tests shrink it to reach edge cases.
    pub segment_bytes: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { algorithm: None, segment_bytes: 256 << 10 }
    }
}

/// How a call is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The schedule.
    pub algorithm: Algorithm,
    /// The longest window.
    pub window_bytes: usize,
    /// How many of the call's windows may be open at once.
    pub depth: u64,
    /// Whether a sum of f16 or bf16 travels as f32, because the schedule would round it too often.
    pub widens: bool,
}

/// CPU time to send or to receive one message, in microseconds.
const MESSAGE_US: f64 = 2.0;
/// CPU time to send or to receive one byte.
const BYTE_US: f64 = 0.000_1;
/// A message's time between two hosts, beyond the CPU's.
const HOP_US: f64 = 15.0;
/// A message's time within one host: the time until the receiver looks.
const LOCAL_HOP_US: f64 = 1.0;
/// The costs of a message, a byte and a hop in shared memory, where ranks have their own cores.
const SHARED_MESSAGE_US: f64 = 0.2;
const SHARED_BYTE_US: f64 = 0.000_04;
const SHARED_HOP_US: f64 = 0.2;
/// What an interface loses when flows from several peers meet at it, as they never do in a ring.
const SEVERAL_FLOWS: f64 = 1.03;
/// How many times as long a byte takes between two hosts that no cable joins. It is at least three.
const UNCABLED: f64 = 8.0;
/// How many direct hops take as long as one hop through a relay.
const RELAYED_HOPS: f64 = 3.0;
/// How much of a rank's waiting is still lost when another rank can use its core meanwhile.
const UNHIDDEN: f64 = 0.3;
/// How many times as long an element takes when it is widened: twice the bytes, and two conversions.
const WIDENED: f64 = 2.2;
/// The most times that a sum of f16 or bf16 is rounded where cables or bridges add a rounding with each hop.
const MOST_CHAINED_ROUNDINGS: u32 = 4;

/// The quickest way to run `collective` over `bytes`, by the model.
///
/// Where each rank has a block, `bytes` is that of all blocks together. It is `None` for an uneven
/// all-to-all, whose lengths no rank knows in full, and which therefore always goes directly. `is_half_sum` is that of the
/// call's [kernel](crate::kernel::Kernel::is_half_sum).
pub fn choose(
    collective: Collective,
    bytes: Option<usize>,
    is_half_sum: bool,
    shape: &Shape,
    tuning: &Tuning,
) -> Choice {
    let offered = if bytes.is_some() { collective.algorithms() } else { &[Algorithm::Direct] };
    let (bytes, must_round_little) = (bytes.unwrap_or(0), is_half_sum && shape.ranks > 2);
    let with_windows = |algorithm| {
        let (window_bytes, depth) =
            region::windows(collective, algorithm, shape, tuning.segment_bytes)
                .unwrap_or_else(|| windows(collective, algorithm, shape, tuning.segment_bytes));
        let widens = must_round_little && !rounds_little(collective, algorithm, &shape.hierarchy);
        Choice { algorithm, window_bytes, depth, widens }
    };
    let forced = tuning.algorithm.filter(|algorithm| offered.contains(algorithm));
    forced
        .or_else(|| region::algorithm(collective, bytes, is_half_sum, shape))
        .map(with_windows)
        .unwrap_or_else(|| {
            let is_useful = |algorithm: &&Algorithm| match algorithm {
                Algorithm::Radix => {
                    must_round_little
                        && !(shape.hierarchy.is_one_region() && shape.hierarchy.has_short_lanes())
                        && rounds_little(collective, Algorithm::Radix, &shape.hierarchy)
                }
                other => shape.is_nested() || !other.follows_the_hierarchy(),
            };
            let costs = offered.iter().filter(is_useful).map(|&algorithm| {
                let choice = with_windows(algorithm);
                let bytes = bytes as f64 * if choice.widens { WIDENED } else { 1.0 };
                (cost_us(collective, choice, bytes, shape), choice)
            });
            costs.min_by(|a, b| a.0.total_cmp(&b.0)).expect("every collective has an algorithm").1
        })
}

/// Whether a block meets one reduction on one host, and a few across hosts.
fn rounds_little(collective: Collective, algorithm: Algorithm, hierarchy: &Hierarchy) -> bool {
    let is_constrained = hierarchy.is_bridged() || hierarchy.is_cabled();
    match algorithm {
        _ if hierarchy.is_one_region() => {
            algorithm.follows_the_hierarchy() && hierarchy.uses_regions(collective, algorithm)
        }
        Algorithm::Radix if hierarchy.hosts() == 1 => hierarchy.most_roundings(collective) == 1,
        // The last step of a reduce needs a fast path from every rank to the root.
        Algorithm::Radix if is_constrained => {
            collective != Collective::Reduce
                && hierarchy.most_roundings(collective) <= MOST_CHAINED_ROUNDINGS
        }
        other => other == Algorithm::Radix,
    }
}

/// The longest window, and how many may be open.
fn windows(
    collective: Collective,
    algorithm: Algorithm,
    shape: &Shape,
    segment: usize,
) -> (usize, u64) {
    let ranks = shape.ranks as usize;
    let levels = u64::from(shape.ranks.next_power_of_two().ilog2());
    // A deep schedule needs more windows in flight to keep all of its levels busy.
    let (segments, depth) = match (collective, algorithm) {
        (_, Algorithm::Leaders)
        | (Collective::Broadcast | Collective::Reduce, Algorithm::Nested) => (1, 4),
        // Every level has to be busy at once, so there are as many windows as a rank may hold.
        (_, Algorithm::Nested | Algorithm::Radix) => {
            // Behind a gateway, interfaces are idle while the first window goes up the tree and the last comes down.
            let segments = (ranks / 4).clamp(if shape.hierarchy.is_bridged() { 1 } else { 2 }, 8);
            return (segments * segment, (24 / segments as u64).min(8));
        }
        // With no rank to pass a window on, its length delays nobody.
        (Collective::Broadcast | Collective::Reduce, Algorithm::Ring) if ranks == 2 => (2, 4),
        (Collective::Broadcast | Collective::Reduce, Algorithm::Ring) => (1, 4),
        // These hold nothing, so every message may be a whole segment or two.
        (Collective::Gather | Collective::Scatter, Algorithm::Direct) => (2 * ranks, 4),
        (Collective::AllGather, Algorithm::Ring) => (ranks, 2),
        // In place, a whole window may have to be held.
        (_, Algorithm::Direct) => (ranks.min(8).max(ranks / 32), 2),
        (Collective::AllToAll, _) => (2, 2),
        // Its longest message is half a window. On one host the cache matters more than the hops.
        (_, Algorithm::Circulant) if shape.network_mbps.is_none() => (2, 2),
        (_, Algorithm::Ring | Algorithm::Circulant) => (ranks.min(8), 2),
        (_, Algorithm::Tree) => (2, 2 * levels),
        (_, Algorithm::Doubling | Algorithm::Star) => (1, 2),
    };
    let in_transit = if shape.network_mbps.is_some() { 2 } else { 0 };
    (segments * segment, depth.max(2) + in_transit)
}

/// The first window pays for the whole chain, and each later one for the busiest rank. When ranks
/// share cores, the work that they all do together counts as well, and the larger of the two most.
fn cost_us(collective: Collective, choice: Choice, bytes: f64, shape: &Shape) -> f64 {
    let windows = (bytes / choice.window_bytes as f64).ceil().max(1.0);
    let window = bytes / windows;
    let in_memory = shape.shared_memory && shape.network_mbps.is_none();
    let (message_us, copy_us) =
        if in_memory { (SHARED_MESSAGE_US, SHARED_BYTE_US) } else { (MESSAGE_US, BYTE_US) };
    let local_hop_us =
        if in_memory && shape.ranks_per_core <= 1.0 { SHARED_HOP_US } else { LOCAL_HOP_US };
    let (mut hop_us, network_byte_us) =
        shape.network_mbps.map_or((local_hop_us, 0.0), |m| (HOP_US, 8.0 / f64::from(m)));
    let mut byte_us = network_byte_us.max(2.0 * copy_us);
    if shape.hierarchy.is_cabled()
        && !matches!(choice.algorithm, Algorithm::Nested | Algorithm::Radix)
    {
        byte_us *= UNCABLED;
    }
    let traffic = if choice.algorithm.follows_the_hierarchy() {
        let local = (LOCAL_HOP_US / hop_us, 2.0 * copy_us / byte_us);
        nested::traffic(collective, choice.algorithm, &shape.hierarchy, local)
    } else {
        // Any message may then cross an uplink, which is taken to be as fast as one interface, or a relay. An
        // island's is a bottleneck however fast the interfaces are, or nobody would have named it.
        let shared_us = if shape.hierarchy.widths()[2] > 1 { byte_us } else { network_byte_us };
        byte_us = byte_us.max(shared_us * f64::from(shape.hierarchy.sharers()));
        if network_byte_us > 0.0 && choice.algorithm != Algorithm::Ring {
            byte_us *= SEVERAL_FLOWS;
        }
        hop_us *= if shape.hierarchy.is_bridged() { RELAYED_HOPS } else { 1.0 };
        traffic(collective, choice.algorithm, shape.ranks)
    };
    let chain = traffic.hops * hop_us
        + traffic.chain_messages * message_us
        + traffic.chain_bytes * window * byte_us;
    let messages = 2.0 * traffic.mean_messages * message_us;
    // A rank is done with a window of a one-way tree as soon as it has passed it on.
    let one_way = matches!(choice.algorithm, Algorithm::Nested | Algorithm::Leaders)
        && matches!(collective, Collective::Broadcast | Collective::Reduce);
    let round_trip = if one_way { 0.0 } else { chain / choice.depth as f64 };
    let per_window = (messages + traffic.peak_bytes * window * byte_us).max(round_trip);
    let work = messages + 2.0 * traffic.mean_bytes * window * copy_us;
    let (path, work) =
        (chain + (windows - 1.0) * per_window, windows * work * shape.ranks_per_core);
    if shape.ranks_per_core <= 1.0 {
        return path;
    }
    // Sharing a core hides neither time on the network nor the busiest rank's steady load.
    let waiting = if shape.network_mbps.is_some() { path } else { path - (1.0 - UNHIDDEN) * chain };
    (waiting * waiting + work * work).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(ranks: u32, each: u32) -> Arc<Hierarchy> {
        Arc::new(Hierarchy::new(
            &Vec::from_iter((0..ranks).map(|rank| (0, rank / each))),
            |_, _| true,
        ))
    }

    #[test]
    fn ranks_that_share_a_nic_follow_the_hierarchy() {
        for (ranks, each) in [(6, 2), (64, 8), (1024, 8)] {
            let shape = Shape {
                network_mbps: Some(10_000),
                hierarchy: hosts(ranks, each),
                ..Shape::flat(ranks)
            };
            let chosen = |collective, bytes| {
                choose(collective, Some(bytes), false, &shape, &Tuning::default()).algorithm
            };
            for collective in Collective::ALL
                .into_iter()
                .filter(|one| one.algorithms().contains(&Algorithm::Nested))
            {
                assert_eq!(
                    chosen(collective, 1 << 30),
                    Algorithm::Nested,
                    "{collective:?} on {ranks}"
                );
            }
            assert_eq!(chosen(Collective::AllReduce, 8), Algorithm::Leaders, "{ranks}");
        }
    }

    #[test]
    fn islands_count_however_fast_the_nics_are_and_a_large_broadcast_is_no_long_chain() {
        let chosen = |ranks: u32, each, collective, bytes| {
            let places = Vec::from_iter((0..ranks).map(|rank| (rank / each, rank)));
            let hierarchy = Arc::new(Hierarchy::new(&places, |_, _| true));
            let shape = Shape { network_mbps: Some(200_000), hierarchy, ..Shape::flat(ranks) };
            choose(collective, Some(bytes), false, &shape, &Tuning::default()).algorithm
        };
        assert_eq!(chosen(4, 2, Collective::AllReduce, 16 << 20), Algorithm::Nested);
        assert_eq!(chosen(8, 4, Collective::AllReduce, 16 << 20), Algorithm::Nested);
        assert_eq!(chosen(1024, 32, Collective::Broadcast, 64 << 20), Algorithm::Leaders);
    }

    fn chosen(
        ranks: u32,
        ranks_per_core: f64,
        network_mbps: Option<u32>,
        bytes: usize,
    ) -> Algorithm {
        let shape = Shape {
            ranks_per_core,
            network_mbps,
            hierarchy: hosts(ranks, if network_mbps.is_some() { 1 } else { ranks }),
            ..Shape::flat(ranks)
        };
        choose(Collective::AllReduce, Some(bytes), false, &shape, &Tuning::default()).algorithm
    }

    #[test]
    fn small_calls_take_few_rounds_or_when_crowded_few_messages() {
        assert_eq!(chosen(2, 1.0, None, 8), Algorithm::Doubling);
        assert_eq!(chosen(64, 1.0, Some(100_000), 8), Algorithm::Doubling);
        assert_eq!(chosen(64, 32.0, None, 8), Algorithm::Star);
    }

    #[test]
    fn large_calls_take_the_least_volume() {
        assert_eq!(chosen(2, 1.0, None, 1 << 20), Algorithm::Ring);
        assert_eq!(chosen(4, 2.0, None, 1 << 30), Algorithm::Ring);
        let across_hosts = chosen(4, 1.0, Some(1000), 1 << 30);
        assert!(matches!(across_hosts, Algorithm::Ring | Algorithm::Circulant), "{across_hosts:?}");
        assert_eq!(chosen(1000, 1.0, Some(10_000), 1 << 30), Algorithm::Circulant);
    }

    #[test]
    fn a_forced_algorithm_yields_where_a_collective_lacks_it() {
        let shape = Shape::flat(4);
        let tuning = Tuning { algorithm: Some(Algorithm::Ring), ..Tuning::default() };
        assert_eq!(
            choose(Collective::AllReduce, Some(8), false, &shape, &tuning).algorithm,
            Algorithm::Ring
        );
        assert_eq!(
            choose(Collective::Barrier, Some(0), false, &shape, &tuning).algorithm,
            Algorithm::Doubling
        );
    }

    #[test]
    fn a_region_is_used_only_where_it_spreads_the_work_in_long_enough_pieces() {
        let chosen = |ranks, collective, bytes| {
            let hierarchy = Arc::new(Hierarchy::flat(ranks).sharing_memory(32 << 10));
            let shape = Shape { hierarchy, shared_memory: true, ..Shape::flat(ranks) };
            choose(collective, Some(bytes), false, &shape, &Tuning::default()).algorithm
        };
        assert_eq!(chosen(2, Collective::Reduce, 64 << 20), Algorithm::Leaders);
        assert_eq!(chosen(16, Collective::Reduce, 1024), Algorithm::Leaders);
        assert!(!chosen(16, Collective::Reduce, 64 << 20).follows_the_hierarchy());
        assert_eq!(chosen(32, Collective::AllReduce, 64 << 20), Algorithm::Nested);
        assert_eq!(chosen(64, Collective::AllReduce, 64 << 10), Algorithm::Radix);
        assert!(!chosen(64, Collective::AllReduce, 64 << 20).follows_the_hierarchy());
    }

    #[test]
    fn a_half_sum_is_widened_along_a_long_chain_of_cables() {
        let widens = |hosts: u32, collective| {
            let places = Vec::from_iter((0..2 * hosts).map(|rank| rank / 2));
            let hierarchy = Arc::new(Hierarchy::along_cables(&places, |a, b| a.abs_diff(b) == 1));
            let shape = Shape { network_mbps: Some(1000), hierarchy, ..Shape::flat(2 * hosts) };
            choose(collective, Some(64 << 20), true, &shape, &Tuning::default()).widens
        };
        assert!(!widens(3, Collective::ReduceScatter) && !widens(5, Collective::AllReduce));
        assert!(widens(5, Collective::ReduceScatter) && widens(9, Collective::AllReduce));
    }

    #[test]
    fn large_half_sums_keep_their_width_and_the_others_are_widened() {
        for (ranks, each) in [(3, 1), (8, 1), (64, 1), (64, 8), (61, 2), (1024, 1), (1024, 8)] {
            for mbps in [1000, 25_000, 400_000] {
                let shape = Shape {
                    network_mbps: Some(mbps),
                    hierarchy: hosts(ranks, each),
                    ..Shape::flat(ranks)
                };
                let chosen = |collective, bytes, algorithm| {
                    choose(
                        collective,
                        Some(bytes),
                        true,
                        &shape,
                        &Tuning { algorithm, ..Tuning::default() },
                    )
                };
                for collective in [Collective::AllReduce, Collective::ReduceScatter] {
                    let large = chosen(collective, 64 << 20, None);
                    assert_eq!(
                        (large.algorithm, large.widens),
                        (Algorithm::Radix, false),
                        "{shape:?}"
                    );
                    assert!(chosen(collective, 64 << 20, Some(Algorithm::Ring)).widens);
                }
                assert!(ranks < 64 || chosen(Collective::AllReduce, 8, None).widens, "{shape:?}");
            }
        }
    }
}
