//! The rounds of a reduce-scatter among the units of one level.

use std::ops::Range;

use super::subtrees;

/// The most values that meet in one reduction across a network. Each is a link, and a flow into one interface.
/// With 32, any 64 ranks that are spread evenly over the hosts of one island meet in two reductions.
const MAX_RADIX: u32 = 32;

/// Blocks that one unit hands another.
pub(super) struct Handover {
    /// The unit at the other end.
    pub unit: u32,
    pub sends: bool,
    /// The units to which the blocks were dealt, each with the number of ranks that an arriving block holds.
    pub dealt: Vec<(u32, u32)>,
}

/// The least radix that joins `count` units in as few rounds as [`MAX_RADIX`] does, and the number of those rounds.
pub(crate) fn radix_rounds(count: u32) -> (u32, u32) {
    let rounds = (0..).find(|&rounds| MAX_RADIX.saturating_pow(rounds) >= count).unwrap_or(0);
    (
        (2..MAX_RADIX).find(|radix| radix.saturating_pow(rounds) >= count).unwrap_or(MAX_RADIX),
        rounds,
    )
}

/// What every unit of a circle does, round by round: it hands the blocks of the units at some distances ahead of its
/// own to the unit that is a `skip` ahead.
pub(super) struct Moves(Vec<Vec<(u32, Range<u32>)>>);

impl Moves {
    pub fn round_a_ring(count: u32) -> Self {
        Self((1..count).rev().map(|distance| vec![(1, distance..distance + 1)]).collect())
    }

    /// Each block takes the shorter way round a ring, and so meets half as many reductions.
    pub fn from_both_sides(count: u32) -> Self {
        let round = |hops: u32| {
            let backwards =
                (2 * hops < count).then_some((count - 1, count - hops..count - hops + 1));
            [(1, hops..hops + 1)].into_iter().chain(backwards).collect()
        };
        Self((1..=count / 2).rev().map(round).collect())
    }

    /// In each round a unit cuts the distances that it answers for into `radix` parts, and keeps the nearest. Radix 2
    /// gives the circulant schedule.
    pub fn by_radix(mut count: u32, radix: u32) -> Self {
        let mut rounds = Vec::new();
        while count > 1 {
            let kept = count.div_ceil(radix);
            let skips = (kept..count).step_by(kept as usize);
            rounds.push(skips.map(|skip| (skip, skip..count.min(skip + kept))).collect());
            count = kept;
        }
        Self(rounds)
    }

    /// The part of the unit `own`. `weight` is the number of ranks in a unit.
    pub fn handovers(
        self,
        units: Range<u32>,
        own: u32,
        weight: impl Fn(u32) -> u32,
    ) -> Vec<Vec<Handover>> {
        let count = units.len() as u32;
        let ahead = |distance: u32| units.start + (own - units.start + distance) % count;
        // By distance, how far behind its holder the units are whose contributions a block has.
        let mut contributors = vec![vec![0]; count as usize];
        let mut both_ends = |(skip, distances): (u32, Range<u32>)| {
            let given = distances.clone().map(|distance| (ahead(distance), 0)).collect();
            let taken = distances.map(|distance| {
                let mut arriving = std::mem::take(&mut contributors[distance as usize]);
                arriving.iter_mut().for_each(|behind| *behind = (*behind + skip) % count);
                let ranks = arriving.iter().map(|behind| weight(ahead(count - behind))).sum();
                let left = (distance + count - skip) % count;
                contributors[left as usize].extend(arriving);
                (ahead(left), ranks)
            });
            [
                Handover { unit: ahead(skip), sends: true, dealt: given },
                Handover { unit: ahead(count - skip), sends: false, dealt: taken.collect() },
            ]
        };
        self.0
            .into_iter()
            .map(|round| round.into_iter().flat_map(&mut both_ends).collect())
            .collect()
    }
}

/// Blocks go up the tree until their island is below, and then down to it. If it `fans_in`, an island takes from
/// all those below it in one round.
pub(super) fn along_bridges(
    parents: &[u32],
    own: u32,
    weight: impl Fn(u32) -> u32,
    fans_in: bool,
) -> Vec<Vec<Handover>> {
    let (islands, totals) = (0..parents.len() as u32, subtrees(parents, &weight));
    let all: u32 = islands.clone().map(weight).sum();
    let up = |island: &u32| Some(parents[*island as usize]).filter(|parent| parent != island);
    // An edge goes by the island at its lower end.
    let mut edges: Vec<_> = islands
        .clone()
        .filter(|lower| up(lower).is_some_and(|upper| own == *lower || own == upper))
        .collect();
    edges.sort_by_key(|&lower| (totals[lower as usize].1, lower));
    let cross = |lower: u32, upwards: bool| {
        let is_below =
            |island: &u32| std::iter::successors(Some(*island), up).any(|one| one == lower);
        let ranks = if upwards { totals[lower as usize].0 } else { all - totals[lower as usize].0 };
        let dealt = islands
            .clone()
            .filter(|island| is_below(island) != upwards)
            .map(|island| (island, ranks));
        let unit = if own == lower { parents[lower as usize] } else { lower };
        vec![Handover { unit, sends: (own == lower) == upwards, dealt: dealt.collect() }]
    };
    let together = edges.chunk_by(|&a, &b| fans_in && a != own && b != own);
    let rising = together.map(|edges| edges.iter().flat_map(|&lower| cross(lower, true)).collect());
    rising.chain(edges.iter().rev().map(|&lower| cross(lower, false))).collect()
}
