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

use super::rounds::{self, Handover, Moves};
use super::{Hierarchy, LEVELS};
use crate::schedule::{Action, Lane, Order, REDUCING, Run, SPREADING, Schedule};

/// An allreduce of a whole buffer, which is shared between `hierarchy` and its complement if it has one.
pub(in crate::schedule) fn all_reduce(hierarchy: &Hierarchy, rank: u32, fans_in: bool) -> Schedule {
    let through = |hierarchy| {
        let exchange = Exchange::of_buffer(hierarchy, rank, fans_in);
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

/// A reduce-scatter of a whole buffer that fans in, after which each block goes straight to `root`.
pub(in crate::schedule) fn reduce(hierarchy: &Hierarchy, rank: u32, root: u32) -> Schedule {
    let exchange = Exchange::of_buffer(hierarchy, rank, true);
    let mut schedule = Schedule::new(exchange.blocks());
    exchange.reduce_scatter(&mut schedule);
    let mut held = BTreeMap::<u32, Vec<Run>>::new();
    for block in 0..exchange.blocks() {
        held.entry(exchange.holder(LEVELS, 0, block)).or_default().push(Run::single(block));
    }
    for (holder, runs) in held.into_iter().filter(|&(holder, _)| holder != root) {
        if rank == root {
            schedule.push(Action::Receive, holder, runs);
        } else if rank == holder {
            schedule.push(Action::Send, root, runs);
        }
    }
    schedule.end_round();
    schedule
}

/// One rank's part.
pub(in crate::schedule) struct Exchange<'a> {
    hierarchy: &'a Hierarchy,
    rank: u32,
    /// Where blocks are not the ranks' own, how often each level's dealing repeats.
    periods: Option<[u32; LEVELS]>,
    /// Whether as many values as possible meet in each reduction.
    fans_in: bool,
}

impl<'a> Exchange<'a> {
    /// For blocks that each belong to a rank.
    pub fn of_ranks(hierarchy: &'a Hierarchy, rank: u32, fans_in: bool) -> Self {
        Self { hierarchy, rank, periods: None, fans_in }
    }

    /// For a buffer that is cut so that the top level's units get equal shares, and the others' nearly so.
    fn of_buffer(hierarchy: &'a Hierarchy, rank: u32, fans_in: bool) -> Self {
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
        Self { hierarchy, rank, periods: Some(periods), fans_in }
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
            let arrivals = round.iter().filter(|handover| !handover.sends).count();
            let is_shared = self.is_shared(level);
            for Handover { unit, sends, dealt } in round {
                let (from, to) = if sends { (own, unit) } else { (unit, own) };
                let count = units.len() as u32;
                let lane = is_shared.then(|| match backwards {
                    true => Lane::common(SPREADING),
                    false => Lane {
                        stage: REDUCING,
                        index: (to + count - from) % count - 1,
                        count: count - 1,
                    },
                });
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
                    (false, false) if is_shared || arrivals > 1 => Action::FanIn,
                    (false, false) => Action::Reduce(Order::MineFirst),
                };
                for (peer, blocks) in messages {
                    let run = |(block, weight)| Run::single(block).weighing(weight);
                    schedule.push_in(lane, action, peer, blocks.into_iter().map(run));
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

    fn is_shared(&self, level: usize) -> bool {
        level == 0 && self.hierarchy.slot_bytes.is_some()
    }

    /// The reduce-scatter among the units of a level, for this rank's.
    fn rounds(&self, level: usize) -> Vec<Vec<Handover>> {
        let (own, units) = self.hierarchy.place(level, self.rank);
        let weight = |unit: u32| self.hierarchy.positions_of(level, unit).len() as u32;
        if let Some(parents) = self.hierarchy.bridges.as_ref().filter(|_| level == LEVELS - 1) {
            return rounds::along_bridges(parents, own, weight, self.fans_in);
        }
        let count = units.len() as u32;
        let moves = match self.fans_in {
            _ if self.is_shared(level) => Moves::by_radix(count, count),
            true if self.hierarchy.is_cabled && level == 1 => Moves::from_both_sides(count),
            true => Moves::by_radix(count, rounds::radix_rounds(count).0),
            false if self.hierarchy.is_ring(level, count) => Moves::round_a_ring(count),
            false => Moves::by_radix(count, 2),
        };
        moves.handovers(units, own, weight)
    }
}
