//! One group's calls, from their submission to their outcome.
//!
//! Calls are numbered as they are made, and cut into windows. Windows open strictly in order, as
//! far as the limits here allow, and finish in any order. A method that returns a fault has found
//! the group's first failure, and its caller then calls [`Group::fail`].

mod post;
mod receive;
mod seat;
mod steps;
mod trouble;
mod waiting;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use post::{Post, State};
pub(super) use receive::Route;
use ringway_transport::link::{GroupId, Position};
use ringway_transport::{Fault, FaultKind};
use rustc_hash::FxHashMap;
use seat::Seat;

use super::Shared;
use super::call::{Call, MAX_IN_FLIGHT, Outcome, Sizing, Task, Ticket};
use super::channel::{Budget, Channel};
use super::notice::Absence;
use super::running::Running;
use crate::choice::Shape;
use crate::{Memory, Signature};

/// The most windows that a group has open.
const MAX_WINDOWS: usize = 32;
/// The most that its open windows can make this rank hold, unless one alone exceeds it.
const MAX_EXPOSURE_BYTES: usize = 6 << 20;
/// How many past calls are kept, to compare with a peer's.
const HISTORY: usize = 256;

pub(super) struct Group<M> {
    pub(super) id: GroupId,
    /// Its place among the engine's groups.
    key: usize,
    /// `None` until this rank makes the group. Peers that were quicker may already be sending.
    seat: Option<Seat>,
    /// A digest of the list of members, whose order `id` does not depend on.
    order: u32,
    budget: Budget,
    pub(super) failure: Option<Fault>,

    /// How many calls have been made.
    made: u64,
    /// The latest of them, from the oldest unfinished one on. `None` is a finished one.
    calls: VecDeque<Option<Running<M>>>,
    /// The signatures of the latest, oldest first.
    history: VecDeque<Signature>,
    /// Those of them that were refused, and why.
    refusals: VecDeque<(u64, String)>,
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

    post: Post<M>,

    /// By the peer's number in the world.
    channels: FxHashMap<u32, Channel>,
    /// Peers that may be owed an update.
    touched: Vec<u32>,
}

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
            refusals: VecDeque::new(),
            inquiry: None,
            hurried: None,
            absent: VecDeque::new(),
            frontier: Position::default(),
            windows: VecDeque::new(),
            ready: VecDeque::new(),
            spare: Vec::new(),
            post: Post::new(),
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
        self.order = ringway_transport::digest(bytemuck::cast_slice(&members)) as u32;
        self.history.reserve(HISTORY);
        self.seat = Some(Seat::new(members, rank, shape));
    }

    pub(super) fn is_joined(&self) -> bool {
        self.seat.is_some()
    }

    pub(super) fn has_member(&self, peer: u32) -> bool {
        self.seat.as_ref().is_some_and(|seat| seat.rank_of(peer).is_some())
    }

    /// Starts a task, whose outcome will be filed under `ticket`.
    pub(super) fn submit(
        &mut self,
        task: Task,
        memory: M,
        ticket: Ticket,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let full = self.calls.len() + self.post.transfers.len() >= MAX_IN_FLIGHT;
        let too_many = || {
            let text = format!(
                "the group already has {MAX_IN_FLIGHT} operations in progress, which is the limit"
            );
            Fault::new(FaultKind::Argument, text).blaming(shared.me)
        };
        let (number, fault) = match (task, &self.failure) {
            (Task::Refused(why), _) => (self.refuse(&why), why),
            (Task::Collective(_), Some(failure)) => {
                let failure = failure.clone();
                (self.record(Signature::refused()), failure)
            }
            (_, Some(failure)) => (0, failure.clone()),
            (Task::Collective(_), None) if full => (self.refuse(&too_many()), too_many()),
            (_, None) if full => (0, too_many()),
            (Task::Collective(call), None) => {
                shared.look_after(call.timeout);
                let running = self.prepare(call, memory, ticket, shared);
                self.record(running.signature);
                self.calls.push_back(Some(running));
                self.compare_held(shared)?;
                return self.advance(shared);
            }
            (Task::Send(message), None) => {
                shared.look_after(message.timeout);
                self.start_send(message, memory, ticket, shared)?;
                return self.advance(shared);
            }
            (Task::Receive(message), None) => {
                shared.look_after(message.timeout);
                self.start_receive(message, memory, ticket, shared)?;
                return self.advance(shared);
            }
        };
        shared.file(ticket, Outcome { number, result: Err(fault), memory });
        if self.failure.is_some() || number == 0 {
            return Ok(());
        }
        self.compare_held(shared)?;
        self.advance(shared)
    }

    /// Gives a deferred call its lengths and its memory.
    pub(super) fn resume(
        &mut self,
        ticket: Ticket,
        call: Call,
        memory: M,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let resumed = self.prepare(call, memory, ticket, shared);
        if let Some(running) =
            self.calls.iter_mut().flatten().find(|running| running.ticket == ticket)
        {
            *running = Running { deferred: false, started: running.started, ..resumed };
        }
        self.advance(shared)
    }

    pub(super) fn is_unmet(&self, ticket: Ticket) -> bool {
        let mut transfers = self.post.transfers.iter();
        transfers.any(|(_, transfer)| transfer.ticket == ticket && transfer.state == State::Posted)
    }

    fn prepare(
        &mut self,
        call: Call,
        memory: M,
        ticket: Ticket,
        shared: &mut Shared<M>,
    ) -> Running<M> {
        let seat = self.seat.as_mut().expect("only a member has the group's key");
        let (depth, plan, layout) = seat.arrange(&call, shared);
        Running {
            signature: Signature::of(&call, self.order),
            ticket,
            memory,
            scratch: Vec::new(),
            plan,
            ranks: seat.size(),
            depth: depth.min(layout.windows()),
            unfinished: layout.windows(),
            layout,
            deferred: call.sizing == Sizing::Deferred,
            started: shared.now,
            call,
        }
    }

    /// Gives a call that was refused its number, and returns that.
    fn refuse(&mut self, why: &Fault) -> u64 {
        self.refusals.retain(|(call, _)| self.made - call < HISTORY as u64);
        self.refusals.push_back((self.made, why.text.lines().next().unwrap_or_default().into()));
        if self.failure.is_none() {
            self.calls.push_back(None);
        }
        self.record(Signature::refused())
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
        self.post.fail(&fault, shared);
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
