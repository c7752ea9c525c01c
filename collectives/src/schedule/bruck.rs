//! Bruck's all-to-all: block d makes one hop for each bit of d, in ceil(log2 n) rounds.
//!
//! ```text
//! block    0 1 2 3 4 5 6
//! hop 1    . > . > . > .      >  sent to rank + hop, and replaced from rank - hop
//! hop 2    . . > > . . >
//! hop 4    . . . . > > >
//! ```

use super::circle::Circle;
use super::{Action, Run, Schedule};

/// Moves block d to the rank d places ahead. All blocks must be of one length.
pub(super) fn all_to_all(schedule: &mut Schedule, circle: Circle) {
    let size = circle.size;
    for hop in (0..u32::BITS).map(|bit| 1 << bit).take_while(|&hop| hop < size) {
        let starts = (hop..size).step_by(2 * hop as usize);
        let runs = starts.map(|start| Run::moved(start..size.min(start + hop)));
        schedule.push(Action::Send, circle.ahead(hop), runs.clone());
        schedule.push(Action::Receive, circle.behind(hop), runs);
        schedule.end_round();
    }
}
