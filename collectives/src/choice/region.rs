//! The choices for a group whose ranks are all on one host, and share its region of memory.

use super::Shape;
use crate::schedule::{Algorithm, Collective, Lane};

/// A second wait takes about as long as reading this many more bytes, where each rank has a core and where not.
const WAIT_BYTES: f64 = (8 << 10) as f64;
const CROWDED_WAIT_BYTES: f64 = (64 << 10) as f64;

/// With more, all ranks' work together decides a middling call's time. Lanes take n² steps, and a star of links n.
const MOST_RANKS_PER_CORE: f64 = 4.0;
/// The most that the root of a reduce reads beyond one buffer. Otherwise a chain of links spreads that work.
const ROOT_BYTES: usize = 256 << 10;
/// The most chunks that a rank publishes with short lanes. Otherwise the links are quicker.
const SHORT_LANED_CHUNKS: usize = 4;

/// The algorithm that runs a call through the region, unless it should take the links.
pub(super) fn algorithm(
    collective: Collective,
    bytes: usize,
    is_half_sum: bool,
    shape: &Shape,
) -> Option<Algorithm> {
    let slot_bytes = shape.hierarchy.slot_bytes_of_all()?;
    let in_lanes = match shape.hierarchy.has_short_lanes() {
        false => Some(Algorithm::Nested),
        true => (bytes <= SHORT_LANED_CHUNKS * slot_bytes).then_some(Algorithm::Radix),
    };
    match collective {
        Collective::AllReduce => {
            // With one wait each rank reduces all the others' buffers, and with two only its share of each.
            let n = f64::from(shape.ranks);
            let saved = bytes as f64 * (n - 1.0) * (n - if is_half_sum { 1.0 } else { 2.0 }) / n;
            let wait = if shape.ranks_per_core > 1.0 { CROWDED_WAIT_BYTES } else { WAIT_BYTES };
            // Two ranks that reduce quickly save nothing at any size.
            if saved == 0.0 || (saved <= wait && bytes <= slot_bytes) {
                Some(Algorithm::Leaders)
            } else if shape.ranks_per_core > MOST_RANKS_PER_CORE
                && bytes <= slot_bytes
                && !is_half_sum
            {
                None
            } else {
                in_lanes
            }
        }
        Collective::Reduce
            if bytes.saturating_mul((shape.ranks as usize).saturating_sub(2)) > ROOT_BYTES =>
        {
            None
        }
        Collective::Barrier | Collective::Broadcast | Collective::Reduce => {
            Some(Algorithm::Leaders)
        }
        Collective::AllGather => Some(Algorithm::Nested),
        Collective::ReduceScatter => in_lanes,
        Collective::Gather | Collective::Scatter | Collective::AllToAll => None,
    }
}

/// The longest window and how many may be open, if `algorithm` runs through the region.
pub(super) fn windows(
    collective: Collective,
    algorithm: Algorithm,
    shape: &Shape,
    segment_bytes: usize,
) -> Option<(usize, u64)> {
    let slot_bytes = shape.hierarchy.slot_bytes_of_all().filter(|_| {
        algorithm.follows_the_hierarchy() && shape.hierarchy.uses_regions(collective, algorithm)
    })?;
    let ranks = shape.ranks as usize;
    Some(match (collective, algorithm) {
        // In place, a rank publishes all of a window before it reads any. So that must take only one slot.
        (Collective::AllReduce | Collective::Barrier, Algorithm::Leaders) => (slot_bytes, 2),
        (Collective::Broadcast, _) | (Collective::Reduce, Algorithm::Leaders) => (segment_bytes, 2),
        (Collective::AllGather, _) => (ranks * slot_bytes, 2),
        // Whole chunks, and few enough that a rank's share is still in its cache when it publishes the result.
        _ => {
            let round_bytes = (ranks * Lane::bytes(slot_bytes, shape.ranks.max(2) - 1, 1)).max(1);
            ((segment_bytes / round_bytes).max(1) * round_bytes, 2)
        }
    })
}
