//! A plan that publishes once, waits once and reads what it has waited for, in a form that needs no window to run.

use super::{Plan, Step, Work};
use crate::layout::{BlockRange, Side};

/// Such a plan. Each of its messages is one block.
#[derive(Debug, Default)]
pub struct OneWait {
    /// The stage of its lanes.
    pub stage: u8,
    /// What it publishes, in order of lane.
    pub lanes: Vec<Block>,
    /// How many of the plan's first steps make that publication.
    pub publishing_steps: u32,
    /// The ranks that it publishes for.
    pub readers: Vec<u32>,
    /// The ranks whose chunks it reads, each with the number of its lane there.
    pub writers: Vec<(u32, u32)>,
    /// All those ranks.
    pub peers: Vec<u32>,
    /// The block of the output that each of those chunks is copied to, unless they are reduced.
    pub targets: Vec<usize>,
    /// If they are reduced, how many of them are to the left of this rank's own value.
    pub own_operand: Option<usize>,
    /// This rank's own value and the block of the output that it is reduced or copied to, unless it stays where it is.
    pub own: Option<(Block, usize)>,
}

/// A block of the caller's memory.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// Whether it lies in the input, and not in the output.
    pub is_input: bool,
    /// How many blocks come before it there.
    pub index: usize,
}

impl OneWait {
    /// `None` if `plan` is not of this kind.
    pub(super) fn of(plan: &Plan) -> Option<Self> {
        let publishes_late = plan.steps.iter().skip(1).any(|step| step.work == Work::Publish);
        if plan.stages != 1 || !plan.peers.is_empty() || plan.needs_scratch || publishes_late {
            return None;
        }
        let block = |BlockRange { side, blocks }: &BlockRange| {
            let index = (blocks.start - plan.held[*side as usize].start) as usize;
            (blocks.len() == 1).then_some(Block { is_input: *side == Side::Input, index })
        };
        let (mut all, mut lanes) = (Self::default(), std::collections::BTreeMap::new());
        for (index, &Step { work, peer, lane, .. }) in
            (0..).zip(&plan.steps).filter(|(_, step)| step.work != Work::Publish)
        {
            let [part] = plan.parts(index) else { return None };
            let (from, to) = (block(&part.from)?, block(&part.to)?.index);
            all.stage = lane.map_or(all.stage, |lane| lane.stage);
            match work {
                Work::Send => {
                    all.readers.push(peer);
                    lanes.insert(lane?.index, from);
                }
                Work::Receive | Work::Input => {
                    all.writers.push((peer, lane?.index));
                    all.targets.extend((work == Work::Receive).then_some(to));
                }
                _ => {
                    all.own_operand =
                        plan.operands(part).iter().position(|operand| operand.member.is_none());
                    all.own = Some((from, to));
                }
            }
        }
        all.peers =
            all.writers.iter().map(|&(peer, _)| peer).chain(all.readers.iter().copied()).collect();
        all.peers.sort_unstable();
        all.peers.dedup();
        all.publishing_steps = if all.readers.is_empty() { 0 } else { plan.steps[0].members.end };
        Some(Self { lanes: lanes.into_values().collect(), ..all })
    }
}
