//! One open window of a call: how far each step of the plan has got.

use std::collections::VecDeque;

use ringway_collectives::plan::{Plan, Work};
use ringway_transport::link::{Fate, Header, Position};
use ringway_transport::shm::region::Region;

use super::running::Running;
use crate::exec::flow_control::FlowControl;
use crate::memory::Memory;

/// Steps that wait for no other step, and have not started.
pub type Ready = VecDeque<(Position, u32)>;

#[derive(Default)]
pub struct Window {
    position: Position,
    steps: Vec<Progress>,
    unfinished: usize,
    /// How many of the unfinished steps are sends that wait only to be acknowledged.
    written: usize,
    /// The most of this rank's own memory that the window can take up.
    max_held_bytes: usize,
    /// A bit for each stage that has been published, so that its sends have nothing left to do.
    pub published: u8,
}

#[derive(Clone, Copy)]
struct Progress {
    /// How many of the steps that it follows are unfinished.
    waits: u32,
    /// How many bytes it has yet to send or receive.
    left: usize,
    /// How many of those have been written, and wait to be acknowledged.
    retained: usize,
    done: bool,
    /// For a publication, where its next chunk starts. For a fan-in, the member that it last waited for.
    cursor: usize,
}

impl Window {
    /// Begins the window at `position`, in the table of one that has finished.
    #[inline]
    pub fn open(
        &mut self,
        position: Position,
        call: &Running<impl Memory>,
        ready: &mut Ready,
        flow: &mut FlowControl,
    ) {
        let needs_grant =
            call.layout().windows() > 1 || call.layout().window_bytes() > flow.eager_bytes();
        self.steps.clear();
        for (index, step) in (0..).zip(&call.plan().steps) {
            let left = call.len(position.window, index);
            self.steps.push(Progress {
                waits: step.waits,
                left,
                retained: 0,
                done: false,
                cursor: 0,
            });
            if step.waits == 0 {
                ready.push_back((position, index));
            }
            if step.work.takes_a_message() && (left > 0 || position.window == 0) {
                match step.lane {
                    Some(_) => flow.expect_none(step.peer),
                    None => flow.expect(step.peer, position, needs_grant),
                }
            }
        }
        (self.written, self.published) = (0, 0);
        (self.position, self.unfinished, self.max_held_bytes) =
            (position, self.steps.len(), call.max_held_bytes());
    }

    pub fn position(&self) -> Position {
        self.position
    }

    /// Whether it waits for nothing but acknowledgements.
    pub fn is_written(&self) -> bool {
        self.written > 0 && self.written == self.unfinished
    }

    pub fn max_held_bytes(&self) -> usize {
        self.max_held_bytes
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    pub fn bytes_left(&self, step: u32) -> usize {
        self.steps[step as usize].left
    }

    pub fn is_ready(&self, step: u32) -> bool {
        self.steps[step as usize].waits == 0
    }

    /// How many unfinished steps a step follows.
    pub fn waits(&self, step: u32) -> u32 {
        self.steps[step as usize].waits
    }

    pub fn is_done(&self, step: u32) -> bool {
        self.steps[step as usize].done
    }

    pub fn cursor(&self, step: u32) -> usize {
        self.steps[step as usize].cursor
    }

    pub fn set_cursor(&mut self, step: u32, cursor: usize) {
        self.steps[step as usize].cursor = cursor;
    }

    /// Notes what has become of `len` bytes that a step sends. Unless they are retained, [`count`](Self::count) follows.
    #[inline]
    pub fn note_sent(&mut self, step: u32, len: usize, fate: Fate) {
        let Progress { left, retained, .. } = &mut self.steps[step as usize];
        self.written -= usize::from(*retained > 0 && retained == left);
        let left = match fate {
            Fate::Retained => *left,
            Fate::Released | Fate::Acknowledged => *left - len,
        };
        match fate {
            Fate::Retained => *retained += len,
            Fate::Acknowledged => *retained -= len,
            Fate::Released => {}
        }
        self.written += usize::from(*retained > 0 && *retained == left);
    }

    /// Counts `len` bytes of a step as moved. Returns whether that finished the step.
    #[inline]
    pub fn count(&mut self, step: u32, len: usize, plan: &Plan, ready: &mut Ready) -> bool {
        let progress = &mut self.steps[step as usize];
        progress.left = progress.left.saturating_sub(len);
        if progress.left > 0 || std::mem::replace(&mut progress.done, true) {
            return false;
        }
        for &follower in plan.followers(step) {
            let waits = &mut self.steps[follower as usize].waits;
            *waits -= 1;
            if *waits == 0 {
                ready.push_back((self.position, follower));
            }
        }
        self.unfinished -= 1;
        true
    }

    /// The step that a peer's frame is for, if there is one and the frame fits within it.
    #[inline]
    pub fn step_for(&self, peer: u32, header: &Header, call: &Running<impl Memory>) -> Option<u32> {
        let step = call.plan().receiver(peer, header.ordinal)?;
        let Progress { left, done, .. } = self.steps[step as usize];
        let (len, element) = (u64::from(header.len), call.layout().element_bytes() as u64);
        let total = call.len(self.position.window, step) as u64;
        let fits = !done
            && len <= left as u64
            && header.offset <= total - len
            && (len == total
                || header.offset.is_multiple_of(element) && len.is_multiple_of(element));
        fits.then_some(step)
    }

    /// The peers that still have to send or read something for the window to finish, in order. With
    /// `ready_only`, only those that it is waiting for at present.
    pub fn needed_peers(
        &self,
        call: &Running<impl Memory>,
        flow: &FlowControl,
        region: Option<&Region>,
        ready_only: bool,
    ) -> Vec<u32> {
        let steps = (0..).zip(&call.plan().steps).zip(&self.steps);
        let mut peers: Vec<u32> = steps
            .filter(|((_, step), progress)| {
                !progress.done && (self.is_ready(step.leader) || !ready_only)
            })
            .filter(|(_, progress)| progress.left > 0 || self.position.window == 0)
            .filter(|&((index, step), progress)| match step.work {
                Work::Send => true,
                Work::Copy | Work::Publish | Work::FanIn => false,
                Work::Receive | Work::Reduce(_) | Work::Input => {
                    let end = || {
                        call.label(
                            (flow.group(), self.position),
                            index,
                            call.len(self.position.window, index),
                        )
                    };
                    let is_published = step
                        .lane
                        .and(region)
                        .is_some_and(|region| region.reaches(step.peer, &end()));
                    !is_published
                        && !flow.holds_all(step.peer, (self.position, step.ordinal), progress.left)
                }
            })
            .map(|((_, step), _)| step.peer)
            .collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }
}
