//! Every block straight to where it is going, in one round: the least volume, on the most links.

use super::circle::Circle;
use super::{Action, Run, Schedule};

/// Moves block r between rank r and `root`, which does `at_root` with it.
pub(super) fn fan(schedule: &mut Schedule, circle: Circle, root: u32, at_root: Action) {
    if circle.rank == root {
        for peer in (1..circle.size).map(|distance| circle.ahead(distance)) {
            schedule.push(at_root, peer, [Run::single(peer)]);
        }
    } else {
        let action = if at_root == Action::Send { Action::Receive } else { Action::Send };
        schedule.push(action, root, [Run::single(circle.rank)]);
    }
    schedule.end_round();
}

/// Moves block d to the rank d places ahead. No two ranks begin with the same peer.
pub(super) fn all_to_all(schedule: &mut Schedule, circle: Circle) {
    for distance in 1..circle.size {
        schedule.push(Action::Send, circle.ahead(distance), [Run::single(distance)]);
        schedule.push(Action::Receive, circle.behind(distance), [Run::single(distance)]);
    }
    schedule.end_round();
}
