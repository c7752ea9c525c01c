//! Träff's circulant schedules: n - 1 blocks a rank in ceil(log2 n) rounds, for any n.
//!
//! A rank numbers the blocks by their distance ahead of its own. In each round of a reduce-scatter
//! it hands the far half of those it still answers for to the rank where that half begins, and
//! takes as many for the near half. An all-gather is the same, backwards.
//!
//! ```text
//! distance   0 1 2 3 4 5 6
//! skip 4     + + + . > > >      >  sent to rank + skip
//! skip 2     + + > >            +  reduced with what rank - skip sends
//! skip 1     + >                .  waits, as the count was odd
//! ```

use std::iter::successors;
use std::ops::Range;

use super::circle::Circle;
use super::{Action, Order, Schedule};

/// Leaves rank r with block r fully reduced.
pub(super) fn reduce_scatter(schedule: &mut Schedule, circle: Circle) {
    // By distance, and so the same on every rank. Blocks that waited a round weigh less.
    let mut weights = vec![1; circle.size as usize];
    for far in far_halves(circle.size) {
        let (kept, arriving) = weights[..far.end as usize].split_at_mut(far.start as usize);
        let mut end = 0;
        let runs = arriving.chunk_by(u32::eq).flat_map(|alike| {
            let start = end;
            end += alike.len() as u32;
            circle.blocks_ahead(start..end).map(|run| run.weighing(alike[0]))
        });
        schedule.push(Action::Send, circle.ahead(far.start), circle.blocks_ahead(far.clone()));
        schedule.push(Action::Reduce(Order::MineFirst), circle.behind(far.start), runs);
        schedule.end_round();
        kept.iter_mut().zip(arriving).for_each(|(mine, theirs)| *mine += *theirs);
    }
}

/// Copies block r from rank r to all.
pub(super) fn all_gather(schedule: &mut Schedule, circle: Circle) {
    gather_missing(schedule, circle, |_| 1);
}

/// Copies block r from `root` to rank r, which also keeps the blocks that it passed on.
pub(super) fn scatter(schedule: &mut Schedule, circle: Circle, root: u32) {
    let share = Share::of(circle, root);
    if let Some(skip) = share.skip {
        schedule.push(Action::Receive, circle.behind(skip), circle.blocks_ahead(0..share.blocks));
        schedule.end_round();
    }
    for far in far_halves(circle.size).filter(|far| far.start < share.blocks) {
        let passed_on = circle.blocks_ahead(far.start..far.end.min(share.blocks));
        schedule.push(Action::Send, circle.ahead(far.start), passed_on);
        schedule.end_round();
    }
}

/// Copies block r from rank r to `root`: a [`scatter`], backwards.
pub(super) fn gather(schedule: &mut Schedule, circle: Circle, root: u32) {
    let share = Share::of(circle, root);
    let halves: Vec<_> = far_halves(circle.size).filter(|far| far.start < share.blocks).collect();
    for far in halves.into_iter().rev() {
        let collected = circle.blocks_ahead(far.start..far.end.min(share.blocks));
        schedule.push(Action::Receive, circle.ahead(far.start), collected);
    }
    schedule.end_round();
    if let Some(skip) = share.skip {
        schedule.push(Action::Send, circle.behind(skip), circle.blocks_ahead(0..share.blocks));
        schedule.end_round();
    }
}

/// An all-gather that leaves out what [`scatter`] has already brought to each rank.
pub(super) fn all_gather_after_scatter(schedule: &mut Schedule, circle: Circle, root: u32) {
    gather_missing(schedule, circle, |rank| Share::of(Circle { rank, ..circle }, root).blocks);
}

/// An all-gather among ranks that each start with `held(rank)` blocks, from their own onwards.
fn gather_missing(schedule: &mut Schedule, circle: Circle, held: impl Fn(u32) -> u32) {
    let halves: Vec<_> = far_halves(circle.size).collect();
    for far in halves.into_iter().rev() {
        let skip = far.start;
        let missing_at = |rank| held(rank).max(skip)..far.end;
        let (theirs, mine) = (missing_at(circle.behind(skip)), missing_at(circle.rank));
        if !theirs.is_empty() {
            let blocks = circle.blocks_ahead(theirs.start - skip..theirs.end - skip);
            schedule.push(Action::Send, circle.behind(skip), blocks);
        }
        if !mine.is_empty() {
            schedule.push(Action::Receive, circle.ahead(skip), circle.blocks_ahead(mine));
        }
        schedule.end_round();
    }
}

/// For each round, farthest first, the distances that change hands. They start at its skip.
fn far_halves(size: u32) -> impl Iterator<Item = Range<u32>> {
    let far_half = |count: u32| (count > 1).then(|| count.div_ceil(2)..count);
    successors(far_half(size), move |far| far_half(far.start))
}

/// What a scatter brings to one rank.
struct Share {
    /// How many blocks, from its own onwards.
    blocks: u32,
    /// How far behind it the sender is. The root has none.
    skip: Option<u32>,
}

impl Share {
    fn of(circle: Circle, root: u32) -> Self {
        let mut share = Self { blocks: circle.size, skip: None };
        let mut to_go = circle.distance_from(root);
        for far in far_halves(circle.size) {
            if to_go >= far.start {
                to_go -= far.start;
                share =
                    Self { blocks: share.blocks.min(far.end) - far.start, skip: Some(far.start) };
            }
        }
        share
    }
}
