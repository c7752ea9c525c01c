//! Recursive doubling, in ceil(log2 n) rounds for any n.
//!
//! The group is halved, and the halves again, down to single ranks. Going back up, two halves
//! exchange what they have, rank by rank. All ranks of a half hold the same value, so when the
//! lower half has one rank more, any rank of the upper half can serve it as well. That saves a
//! round over folding the ranks beyond a power of two in and out.
//!
//! ```text
//! five ranks    0<->1   3<->4           {0} + {1},  {3} + {4}
//!               0<->2   2-->1           {0 1} + {2}
//!               0<->3   1<->4   4-->2   {0 1 2} + {3 4}
//! ```
//!
//! The lower half is always the left operand, so every rank computes the same expression.

use std::ops::Range;

use super::{Action, Order, Run, Schedule};

/// Leaves every rank with block 0 fully reduced.
pub(super) fn all_reduce(schedule: &mut Schedule, rank: u32, size: u32) {
    reduce_among(schedule, rank, 0..size, &|rank| rank, &|ranks| ranks.len() as u32);
}

/// An allreduce among leaders, given each leader's rank and how many ranks a range of leaders represents.
pub(super) fn reduce_among(
    schedule: &mut Schedule,
    rank: u32,
    ranks: Range<u32>,
    real: &dyn Fn(u32) -> u32,
    weigh: &dyn Fn(Range<u32>) -> u32,
) {
    let upper_size = (ranks.end - ranks.start) / 2;
    if upper_size == 0 {
        return;
    }
    let middle = ranks.end - upper_size;
    let lower_size = middle - ranks.start;
    let last = ranks.end - 1;
    let block = || Run::single(0);

    if rank < middle {
        reduce_among(schedule, rank, ranks.start..middle, real, weigh);
        let partner = rank + lower_size;
        if partner <= last {
            schedule.push(Action::Send, real(partner), [block()]);
        }
        let arriving = block().weighing(weigh(middle..ranks.end));
        schedule.push(Action::Reduce(Order::MineFirst), real(partner.min(last)), [arriving]);
    } else {
        reduce_among(schedule, rank, middle..ranks.end, real, weigh);
        let partner = rank - lower_size;
        schedule.push(Action::Send, real(partner), [block()]);
        if rank == last && lower_size > upper_size {
            schedule.push(Action::Send, real(middle - 1), [block()]);
        }
        schedule.push(
            Action::Reduce(Order::TheirsFirst),
            real(partner),
            [block().weighing(weigh(ranks.start..middle))],
        );
    }
    schedule.end_round();
}
