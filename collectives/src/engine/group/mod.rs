//! One group's calls, from their submission to their outcome.
//!
//! Calls are numbered as they are made, and cut into windows. Windows open strictly in order, as
//! far as the limits here allow, and finish in any order. A method that returns a fault has found
//! the group's first failure, and its caller then calls [`Group::fail`].

mod receive;
mod steps;
mod trouble;
mod waiting;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

pub(super) use receive::Route;
use ringway_transport::Fault;
use ringway_transport::link::{GroupId, Position};
use rustc_hash::FxHashMap;

use super::Shared;
use super::call::{Call, Outcome, Running, Ticket};
use super::channel::{Budget, Channel};
use super::notice::Absence;
use crate::choice::{self, Choice, Shape};
use crate::layout::Layout;
use crate::plan::Plan;
use crate::schedule::{self, Algorithm, Collective};
use crate::{Memory, Signature};

/// The most windows that a group has open.
const MAX_WINDOWS: usize = 32;
/// The most that its open windows can make this rank hold, unless one alone exceeds it.
const MAX_EXPOSURE_BYTES: usize = 6 << 20;
/// How many past calls are kept, to compare with a peer's.
const HISTORY: usize = 256;
/// How many compiled schedules are kept.
const MAX_PLANS: usize = 256;

pub(super) struct Group<M> {
    pub(super) id: GroupId,
    /// Its place among the engine's groups.
    key: usize,
    /// `None` until this rank makes the group. Peers that were quicker may already be sending.
    seat: Option<Seat>,
    /// A digest of the list of members, whose order `id` does not depend on.
    order: u64,
    budget: Budget,
    pub(super) failure: Option<Fault>,

    /// How many calls have been made.
    made: u64,
    /// The latest of them, from the oldest unfinished one on. `None` is a finished one.
    calls: VecDeque<Option<Running<M>>>,
    /// The signatures of the latest, oldest first.
    history: VecDeque<Signature>,
    /// The last call that was refused, and why.
    refusal: Option<(u64, String)>,
    /// When to compare the oldest call with the peers that it waits for, and which call that is.
    inquiry: Option<(u64, Instant)>,
    /// The last call whose lateness has been looked into.
    hurried: Option<u64>,
    /// Ranks that have said that they have not made a call: which, and why.
    absent: VecDeque<(u32, u64, Absence)>,

    /// The next window to open.
    frontier: Position,
    windows: VecDeque<Window>,
    /// Steps that wait for no other, and have not started.
    ready: VecDeque<(Position, u32)>,
    /// The step tables of finished windows, for reuse.
    spare: Vec<Vec<Progress>>,

    /// By the peer's number in the world.
    channels: FxHashMap<u32, Channel>,
    /// Peers that may be owed an update.
    touched: Vec<u32>,
}

/// What a member knows of its group.
pub(super) struct Seat {
    /// Each rank's number in the world.
    members: Arc<[u32]>,
    rank: u32,
    shape: Shape,
    plans: FxHashMap<PlanKey, Arc<Plan>>,
    /// The last call's collective, size, root and placement, and how it was run.
    last: Option<(Likeness, Choice, Arc<Plan>)>,
}

/// A collective, its algorithm, its root and whether it is in place.
type PlanKey = (Collective, Algorithm, u32, bool);
type Likeness = (Collective, usize, u32, bool);

struct Window {
    position: Position,
    phase: Phase,
    steps: Vec<Progress>,
    unfinished: usize,
    exposure: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Fetching,
    Running,
    Storing,
}

#[derive(Clone, Copy)]
struct Progress {
    /// How many of the steps that it follows are unfinished.
    waits: u32,
    /// How many bytes it has yet to send or receive.
    left: usize,
    done: bool,
}

impl<M: Memory> Group<M> {
    pub(super) fn new(id: GroupId, key: usize) -> Self {
        Self {
            id,
            key,
            seat: None,
            order: 0,
            budget: Budget::LARGEST,
            failure: None,
            made: 0,
            calls: VecDeque::new(),
            history: VecDeque::new(),
            refusal: None,
            inquiry: None,
            hurried: None,
            absent: VecDeque::new(),
            frontier: Position::default(),
            windows: VecDeque::new(),
            ready: VecDeque::new(),
            spare: Vec::new(),
            channels: FxHashMap::default(),
            touched: Vec::new(),
        }
    }

    /// Makes this rank a member.
    pub(super) fn join(
        &mut self,
        members: Arc<[u32]>,
        rank: u32,
        shape: Shape,
        shared: &Shared<M>,
    ) {
        self.budget = Budget::new(members.len(), shared.tuning.segment_bytes);
        self.order = ringway_transport::digest(bytemuck::cast_slice(&members));
        self.history.reserve(HISTORY);
        let plans = FxHashMap::default();
        self.seat = Some(Seat { members, rank, shape, plans, last: None });
    }

    pub(super) fn is_joined(&self) -> bool {
        self.seat.is_some()
    }

    pub(super) fn has_member(&self, peer: u32) -> bool {
        self.seat.as_ref().is_some_and(|seat| seat.members.contains(&peer))
    }

    /// Starts a call, whose outcome will be filed under `ticket`.
    pub(super) fn submit(
        &mut self,
        call: Call,
        memory: M,
        ticket: Ticket,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let signature = call.signature(self.order);
        let number = self.record(signature);
        if let Some(failure) = &self.failure {
            shared.file(ticket, Outcome { number, result: Err(failure.clone()), memory });
            return Ok(());
        }
        let seat = self.seat.as_mut().expect("only a member has the group's key");
        let (choice, plan) = seat.plan(&call, shared);
        let layout = Layout::new(call.content, plan.blocks, choice.window_bytes);
        self.calls.push_back(Some(Running {
            call,
            signature,
            ticket,
            memory,
            plan,
            layout,
            ranks: seat.shape.ranks,
            depth: choice.depth,
            open: 0,
            unfinished: layout.windows(),
            started: shared.now,
        }));
        self.compare_held(shared)?;
        self.advance(shared)
    }

    /// Gives a call that was refused its number all the same, and returns that. If every rank
    /// refuses it the group goes on, and if one does not the mismatch is found like any other.
    pub(super) fn refuse(
        &mut self,
        why: &Fault,
        shared: &mut Shared<M>,
    ) -> (u64, Result<(), Fault>) {
        let number = self.record(Signature::REFUSED);
        self.refusal = Some((number - 1, why.text.lines().next().unwrap_or_default().into()));
        if self.failure.is_some() {
            return (number, Ok(()));
        }
        self.calls.push_back(None);
        (number, self.compare_held(shared).and_then(|()| self.advance(shared)))
    }

    /// Ends every call with `fault`, and lets go of all that the group holds. A group fails once.
    pub(super) fn fail(&mut self, fault: Fault, shared: &mut Shared<M>) {
        if self.failure.is_some() {
            return;
        }
        for link in shared.links.by_peer.values_mut() {
            link.writer.cancel(|header| header.group == self.id, |at, by| self.source(at, by));
        }
        let first = self.first();
        for (index, running) in self.calls.drain(..).enumerate() {
            if let Some(Running { ticket, memory, .. }) = running {
                let number = first + index as u64 + 1;
                shared.file(ticket, Outcome { number, result: Err(fault.clone()), memory });
            }
        }
        for (_, mut channel) in self.channels.drain() {
            while let Some(held) = channel.unhold(|_| true) {
                shared.arena.release(held.room);
            }
        }
        self.windows.clear();
        self.ready.clear();
        self.touched.clear();
        self.failure = Some(fault);
    }

    /// Returns the new call's number, from 1.
    fn record(&mut self, signature: Signature) -> u64 {
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(signature);
        self.made += 1;
        self.made
    }

    /// The number, from 0, of the first entry of `calls`.
    fn first(&self) -> u64 {
        self.made - self.calls.len() as u64
    }

    fn running(&self, call: u64) -> Option<&Running<M>> {
        self.calls.get(call.checked_sub(self.first())? as usize)?.as_ref()
    }

    fn running_mut(&mut self, call: u64) -> Option<&mut Running<M>> {
        let index = call.checked_sub(self.first())?;
        self.calls.get_mut(index as usize)?.as_mut()
    }

    /// An open window and its call.
    fn window(&self, position: Position) -> Option<(&Window, &Running<M>)> {
        let window = self.windows.iter().find(|window| window.position == position)?;
        Some((window, self.running(position.call)?))
    }

    fn channel(&mut self, peer: u32) -> &mut Channel {
        self.channels.entry(peer).or_insert_with(|| Channel::new(self.budget))
    }
}

impl Seat {
    fn plan<M>(&mut self, call: &Call, shared: &mut Shared<M>) -> (Choice, Arc<Plan>) {
        let (collective, bytes, root) =
            (call.collective, call.content.bytes(), call.root.unwrap_or(0));
        let likeness = (collective, bytes, root, call.in_place);
        if let Some((last, choice, plan)) = &self.last
            && *last == likeness
        {
            return (*choice, Arc::clone(plan));
        }
        let choice = choice::choose(collective, bytes, &self.shape, &shared.tuning);
        let plan = self.compile((collective, choice.algorithm, root, call.in_place), shared);
        self.last = Some((likeness, choice, Arc::clone(&plan)));
        (choice, plan)
    }

    fn compile<M>(&mut self, key: PlanKey, shared: &mut Shared<M>) -> Arc<Plan> {
        if let Some(plan) = self.plans.get(&key) {
            return Arc::clone(plan);
        }
        let (collective, algorithm, root, in_place) = key;
        let schedule = schedule::build(collective, algorithm, self.rank, self.shape.ranks, root)
            .expect("the model chooses among the collective's own algorithms");
        let plan = Arc::new(Plan::new(&schedule, &self.members, in_place));
        for &peer in &plan.peers {
            shared.links.need(peer);
        }
        if self.plans.len() == MAX_PLANS {
            self.plans.clear();
        }
        self.plans.insert(key, Arc::clone(&plan));
        plan
    }
}
