//! Rings and chains: a rank hears only from the one before it and talks only to the one after.
//!
//! ```text
//! ┌─> 0 ──> 1 ──> 2 ──> 3 ─┐      block 0 is reduced along 1, 2, 3, 0
//! └────────────────────────┘      and then copied along 0, 1, 2, 3
//! ```

use super::circle::Circle;
use super::{Action, Order, Run, Schedule};

/// Leaves rank r with block r fully reduced.
pub(super) fn reduce_scatter(schedule: &mut Schedule, circle: Circle) {
    for hops in 1..circle.size {
        let arriving = Run::single(circle.behind(hops + 1)).weighing(hops);
        schedule.push(Action::Send, circle.ahead(1), [Run::single(circle.behind(hops))]);
        schedule.push(Action::Reduce(Order::MineFirst), circle.behind(1), [arriving]);
        schedule.end_round();
    }
}

/// Copies block r from rank r to all.
pub(super) fn all_gather(schedule: &mut Schedule, circle: Circle) {
    for hops in 1..circle.size {
        schedule.push(Action::Send, circle.ahead(1), [Run::single(circle.behind(hops - 1))]);
        schedule.push(Action::Receive, circle.behind(1), [Run::single(circle.behind(hops))]);
        schedule.end_round();
    }
}

/// Copies block 0 from `root` to all, along the ring cut just before `root`.
pub(super) fn chain(schedule: &mut Schedule, circle: Circle, root: u32) {
    if circle.rank != root {
        schedule.push(Action::Receive, circle.behind(1), [Run::single(0)]);
        schedule.end_round();
    }
    if circle.ahead(1) != root {
        schedule.push(Action::Send, circle.ahead(1), [Run::single(0)]);
        schedule.end_round();
    }
}

/// Leaves `root` with block 0 fully reduced, along the ring cut just after `root`.
pub(super) fn reduce_chain(schedule: &mut Schedule, circle: Circle, root: u32) {
    let upstream = Circle { rank: circle.behind(1), ..circle }.distance_from(root);
    if upstream > 0 {
        let arriving = Run::single(0).weighing(upstream);
        schedule.push(Action::Reduce(Order::MineFirst), circle.behind(1), [arriving]);
        schedule.end_round();
    }
    if circle.rank != root {
        schedule.push(Action::Send, circle.ahead(1), [Run::single(0)]);
        schedule.end_round();
    }
}
