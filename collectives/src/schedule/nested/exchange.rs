//! Reduce-scatter from the bottom level up, and all-gather back down.
//!
//! At each level every block is dealt to one of the units, and within a unit it is held by the rank that the
//! levels below dealt it to. The units then exchange as single ranks would, each message going from holder
//! to holder. So a unit's uplink carries each block at most once each way in each direction of the exchange.
//!
//! ```text
//!            host A              host B
//! holds    0 1  |  2 3         0 1  |  2 3        after the exchange within each host
//!           └─────────────────────┘               block 0 is reduced on A and block 1 on B, and so on
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Hierarchy, LEVELS, subtrees};
use crate::schedule::circulant::far_halves;
use crate::schedule::{Action, Order, Run, Schedule};

/// An allreduce of a whole buffer, which is shared between `hierarchy` and its complement if it has one.
pub(in crate::schedule) fn all_reduce(hierarchy: &Hierarchy, rank: u32) -> Schedule {
    let through = |hierarchy| {
        let exchange = Exchange::of_buffer(hierarchy, rank);
        let mut schedule = Schedule::new(exchange.blocks());
        exchange.reduce_scatter(&mut schedule);
        exchange.all_gather(&mut schedule);
        schedule
    };
    match &hierarchy.complement {
        Some((complement, parts)) => through(hierarchy).beside(&through(complement), *parts),
        None => through(hierarchy),
    }
}

/// One rank's part.
pub(in crate::schedule) struct Exchange<'a> {
    hierarchy: &'a Hierarchy,
    rank: u32,
    /// Where blocks are not the ranks' own, how often each level's dealing repeats.
    periods: Option<[u32; LEVELS]>,
}

/// Blocks that one unit hands another in a reduce-scatter.
struct Handover {
    /// The unit at the other end.
    unit: u32,
    sends: bool,
    /// The units to which the blocks were dealt, each with the number of ranks that an arriving block holds.
    dealt: Vec<(u32, u32)>,
}

impl<'a> Exchange<'a> {
    /// For blocks that each belong to a rank.
    pub fn of_ranks(hierarchy: &'a Hierarchy, rank: u32) -> Self {
        Self { hierarchy, rank, periods: None }
    }

    /// For a buffer that is cut so that the top level's units get equal shares, and the others' nearly so.
    fn of_buffer(hierarchy: &'a Hierarchy, rank: u32) -> Self {
        let mut widths = hierarchy.widths();
        let top = widths.iter().rposition(|&width| width > 1).unwrap_or(0);
        if hierarchy.is_bridged() {
            widths[top] = 1;
        }
        while widths.iter().map(|&width| u64::from(width)).product::<u64>()
            > 4 * u64::from(hierarchy.size())
        {
            widths[..top].iter_mut().max().into_iter().for_each(|width| *width = width.div_ceil(2));
        }
        let periods = std::array::from_fn(|level| widths[level..].iter().product());
        Self { hierarchy, rank, periods: Some(periods) }
    }

    pub fn blocks(&self) -> u32 {
        self.periods.map_or(self.hierarchy.size(), |periods| periods[0])
    }

    /// Leaves each block fully reduced on the rank that all levels deal it to.
    pub fn reduce_scatter(&self, schedule: &mut Schedule) {
        for level in 0..LEVELS {
            self.run(schedule, level, self.rounds(level).into_iter(), false);
        }
    }

    /// Copies each block from there to all.
    pub fn all_gather(&self, schedule: &mut Schedule) {
        for level in (0..LEVELS).rev() {
            self.run(schedule, level, self.rounds(level).into_iter().rev(), true);
        }
    }

    fn run(
        &self,
        schedule: &mut Schedule,
        level: usize,
        rounds: impl Iterator<Item = Vec<Handover>>,
        backwards: bool,
    ) {
        let (own, units) = self.hierarchy.place(level, self.rank);
        let mut held = BTreeMap::<u32, Vec<u32>>::new();
        for block in (0..self.blocks()).filter(|&block| self.holder(level, own, block) == self.rank)
        {
            held.entry(self.deal(level, &units, block)).or_default().push(block);
        }
        for round in rounds {
            for Handover { unit, sends, dealt } in round {
                let mut messages = BTreeMap::<u32, BTreeMap<u32, u32>>::new();
                for (owner, weight) in dealt {
                    for &block in held.get(&owner).into_iter().flatten() {
                        let peer = self.holder(level, unit, block);
                        messages.entry(peer).or_default().insert(block, weight);
                    }
                }
                let action = match (sends, backwards) {
                    (true, false) | (false, true) => Action::Send,
                    (true, true) => Action::Receive,
                    (false, false) => Action::Reduce(Order::MineFirst),
                };
                for (peer, blocks) in messages {
                    let run = |(block, weight)| Run::single(block).weighing(weight);
                    schedule.push(action, peer, blocks.into_iter().map(run));
                }
            }
            schedule.end_round();
        }
    }

    /// Which of `units`, which are joined at `level`, a block is dealt to.
    fn deal(&self, level: usize, units: &Range<u32>, block: u32) -> u32 {
        let (hierarchy, count) = (self.hierarchy, units.len() as u32);
        let index = match (self.periods, &hierarchy.bridges) {
            // Reducing anywhere but at the centre would load its interfaces no less, and the others more.
            (Some(_), Some(parents)) if level == LEVELS - 1 => {
                (0..count).find(|&island| parents[island as usize] == island).unwrap_or(0)
            }
            (Some(periods), _) => {
                (u64::from(block % periods[level]) * u64::from(count) / u64::from(periods[level]))
                    as u32
            }
            (None, _) => match hierarchy.place(level, block) {
                (unit, theirs) if theirs.len() == units.len() => unit - theirs.start,
                _ => hierarchy.positions[block as usize] % count,
            },
        };
        units.start + index
    }

    /// The rank that holds a block for a unit that is joined at `level`.
    fn holder(&self, level: usize, unit: u32, block: u32) -> u32 {
        let below = |unit: u32, level: usize| {
            self.deal(level, &self.hierarchy.levels[level][unit as usize], block)
        };
        self.hierarchy.ranks[(0..level).rev().fold(unit, below) as usize]
    }

    /// The reduce-scatter among the units of a level, for this rank's.
    fn rounds(&self, level: usize) -> Vec<Vec<Handover>> {
        let (own, units) = self.hierarchy.place(level, self.rank);
        let weight = |unit: u32| self.hierarchy.positions_of(level, unit).len() as u32;
        match self.hierarchy.bridges.as_ref().filter(|_| level == LEVELS - 1) {
            Some(parents) => along_bridges(parents, own, weight),
            None => {
                let is_ring = self.hierarchy.is_ring(level, units.len() as u32);
                round_a_circle(units, own, weight, is_ring)
            }
        }
    }
}

/// In each round a unit hands those at some distances ahead of its own to the unit `skip` ahead.
fn round_a_circle(
    units: Range<u32>,
    own: u32,
    weight: impl Fn(u32) -> u32,
    is_ring: bool,
) -> Vec<Vec<Handover>> {
    let count = units.len() as u32;
    let ahead = |distance: u32| units.start + (own - units.start + distance) % count;
    let steps: Vec<_> = match is_ring {
        true => (1..count).rev().map(|distance| (1, distance..distance + 1)).collect(),
        false => far_halves(count).map(|far| (far.start, far)).collect(),
    };
    // By distance, how far behind its holder the units are whose contributions a block has.
    let mut contributors = vec![vec![0]; count as usize];
    let round = |(skip, distances): (u32, Range<u32>)| {
        let given = distances.clone().map(|distance| (ahead(distance), 0)).collect();
        let taken = distances.map(|distance| {
            let mut arriving = std::mem::take(&mut contributors[distance as usize]);
            arriving.iter_mut().for_each(|behind| *behind += skip);
            let ranks = arriving.iter().map(|behind| weight(ahead(count - behind))).sum();
            contributors[(distance - skip) as usize].extend(arriving);
            (ahead(distance - skip), ranks)
        });
        vec![
            Handover { unit: ahead(skip), sends: true, dealt: given },
            Handover { unit: ahead(count - skip), sends: false, dealt: taken.collect() },
        ]
    };
    steps.into_iter().map(round).collect()
}

/// Blocks go up the tree until their island is below, and then down to it.
fn along_bridges(parents: &[u32], own: u32, weight: impl Fn(u32) -> u32) -> Vec<Vec<Handover>> {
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
    let rising = edges.iter().map(|&lower| cross(lower, true));
    rising.chain(edges.iter().rev().map(|&lower| cross(lower, false))).collect()
}
