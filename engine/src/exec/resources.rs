//! What the groups of one rank share. Each part guards its own state.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ringway_base::Fault;
use ringway_collectives::choice::Tuning;
use ringway_transport::link::{Header, MAX_PAYLOAD_BYTES};
use ringway_transport::shm::region::Region;
use rustc_hash::FxHashSet;

use super::arena::Arena;
use super::completions::Completions;
use super::event::{Error, ExecEvent, Result};
use super::fan_in_buffers::FanInBuffers;
use super::flow_control::FlowControl;
use super::links::{Body, Links};
use crate::operation::GroupKey;

pub struct Resources<M> {
    /// The links are dropped first, so that no adapter outlasts an operation's memory.
    pub links: Links,
    /// The memory that this rank shares with the others of its host, if it has any.
    pub region: Option<Region>,
    /// The groups that have steps which wait for the region, and are polled on every pass.
    pub polling: Vec<GroupKey>,
    /// Any further such groups. One is polled again when a slot holds a chunk of its own.
    pub parked: FxHashSet<GroupKey>,
    /// Whether such a step has become ready since they were last polled.
    pub must_poll: bool,
    pub fan_in: FanInBuffers,
    pub arena: Arena,
    pub completions: Completions<M>,
    pub events: VecDeque<ExecEvent>,
    /// The scratch buffers of finished calls, for reuse.
    pub scratch: Vec<Vec<u8>>,
    pub reductions: Stopwatch,
    pub me: u32,
    pub tuning: Tuning,
    pub waker: Waker,
    /// The latest time that the executor was given.
    pub now: Instant,
}

impl<M> Resources<M> {
    /// Whether an operation's memory has done what `act` asks of it. If not, it wakes the engine later.
    pub fn poll(
        &self,
        act: impl FnOnce(&mut Context<'_>) -> Poll<std::result::Result<(), Fault>>,
    ) -> Result<bool> {
        Ok(act(&mut Context::from_waker(&self.waker)).map_err(Error::Memory)?.is_ready())
    }

    /// Up to this length, copying a payload costs less than waiting for its acknowledgement.
    #[inline]
    pub fn copied_bytes(&self) -> usize {
        self.tuning.segment_bytes / 4
    }

    /// The longest frame that holds whole elements.
    #[inline]
    pub fn frame_bytes(&self, element_bytes: usize) -> usize {
        let frame = MAX_PAYLOAD_BYTES.min(2 * self.tuning.segment_bytes).max(element_bytes);
        if element_bytes.is_power_of_two() {
            frame & !(element_bytes - 1)
        } else {
            frame - frame % element_bytes
        }
    }
}

/// The region of a rank whose plan has lanes.
#[inline]
pub fn region(region: &mut Option<Region>) -> &mut Region {
    region.as_mut().expect("a group's shape has slots only where its ranks have regions")
}

/// What a group's collectives and messages work with.
pub struct Io<'a, M> {
    pub group: GroupKey,
    pub flow: &'a mut FlowControl,
    pub res: &'a mut Resources<M>,
}

impl<M> Io<'_, M> {
    #[inline]
    pub fn send(&mut self, peer: u32, header: Header, body: Body) {
        self.flow.send(peer, header, body, &mut self.res.links);
    }
}

/// Adds up the time that some work takes, while it has a clock.
#[derive(Default)]
pub struct Stopwatch {
    clock: Option<fn() -> Instant>,
    total: Duration,
}

impl Stopwatch {
    /// Returns the total so far.
    pub fn set_clock(&mut self, clock: Option<fn() -> Instant>) -> Duration {
        self.clock = clock;
        self.total
    }

    #[inline]
    pub fn time<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let start = self.clock.map(|clock| (clock, clock()));
        let result = work();
        if let Some((clock, start)) = start {
            self.total += clock() - start;
        }
        result
    }
}
