//! One group's calls, from their submission to their outcome.
//!
//! Calls are numbered as they are made, and cut into windows. Windows open strictly in order, as
//! far as the limits here allow, and finish in any order. A method that returns a fault has found
//! the group's first failure, and its caller then calls [`Group::fail`].

mod closing;
mod comparison;
mod departure;
mod inquest;
mod matching;
mod post;
mod receive;
mod seat;
mod steps;
mod transfer;
mod vigil;
mod waiting;
mod withdrawal;

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use departure::Departures;
use inquest::Inquest;
use post::Post;
pub(super) use receive::Route;
use ringway_base::{Fault, FaultKind};
use ringway_collectives::choice::Shape;
use ringway_collectives::kernel::IntegerMean;
use ringway_transport::link::{GroupId, Position};
use rustc_hash::FxHashMap;
use seat::Seat;
use transfer::State;
use vigil::Vigil;

use super::Shared;
use super::call::{Call, Combine, MAX_IN_FLIGHT, Operation, OperationId, Outcome, Sizing};
use super::channel::{Budget, Channel};
use super::poll::Poll;
use super::roll::Standing;
use super::running::Running;
use super::shrink::{Chamber, Council};
use super::timing::Timing;
use crate::{Memory, Signature};

/// The most windows that a group has open.
const MAX_WINDOWS: usize = 32;
/// The most that its open windows can make this rank hold, unless one alone exceeds it.
const MAX_EXPOSURE_BYTES: usize = 6 << 20;
/// How many calls before the oldest unfinished one are kept, to compare with a peer's.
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
    /// Its own name; or that of the first of the groups that were shrunk, one after the other, to give it.
    pub(super) lineage: GroupId,
    /// The lineages of the groups that it was made from, from the world down.
    pub(super) ancestors: Vec<GroupId>,
    /// When this rank began to close it, and whether its operations have been ended since.
    closing: Option<Instant>,
    retired: bool,

    pub(super) failure: Option<Fault>,
    /// How many calls it had completed by then.
    completed_at_failure: u64,
    /// The call in which a peer has just been found to differ.
    disputed: Cell<Option<u64>>,
    inquest: Option<Inquest<M>>,
    pub(super) council: Council<M>,

    /// How many calls have been made.
    made: u64,
    /// The latest of them, from the oldest unfinished one on. `None` is a finished one.
    calls: VecDeque<Option<Running<M>>>,
    /// When one of them last ended.
    last_ended: Option<Instant>,
    /// The signatures of the latest, oldest first.
    history: VecDeque<Signature>,
    /// Those of them that were refused, and why.
    refusals: VecDeque<(u64, String)>,
    /// When the peers that it waits for were last told so.
    inquired: Option<Instant>,
    vigil: Vigil,
    departures: Departures,
    /// When one of its frames last began to arrive, or a part of a message was written.
    moved_at: Option<Instant>,

    /// The next window to open.
    frontier: Position,
    /// Whether that window waits for its memory.
    fetching: bool,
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
    steps: Vec<Progress>,
    unfinished: usize,
    exposure: usize,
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
            lineage: id,
            ancestors: Vec::new(),
            closing: None,
            retired: false,
            failure: None,
            completed_at_failure: 0,
            disputed: Cell::new(None),
            inquest: None,
            council: Council::default(),
            made: 0,
            calls: VecDeque::new(),
            last_ended: None,
            moved_at: None,
            history: VecDeque::new(),
            refusals: VecDeque::new(),
            inquired: None,
            vigil: Vigil::default(),
            departures: Departures::default(),
            frontier: Position::default(),
            fetching: false,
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
        self.order = ringway_base::digest(bytemuck::cast_slice(&members)) as u32;
        self.history.reserve(2 * HISTORY);
        self.seat = Some(Seat::new(members, rank, shape));
    }

    pub(super) fn is_joined(&self) -> bool {
        self.seat.is_some()
    }

    pub(super) fn has_member(&self, peer: u32) -> bool {
        self.rank_of(peer).is_some()
    }

    /// The number in this group of a rank of the world.
    pub(super) fn rank_of(&self, peer: u32) -> Option<u32> {
        self.seat.as_ref()?.rank_of(peer)
    }

    /// Whether anything has passed between this rank and `peer`, or is expected to.
    pub(super) fn has_used(&self, peer: u32) -> bool {
        self.channels.contains_key(&peer)
    }

    /// Whether this rank has made a call, numbered from 0.
    pub(super) fn has_made(&self, call: u64) -> bool {
        call < self.made
    }

    pub(super) fn is_in_call(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Whether any call or message is in progress.
    pub(super) fn is_in_use(&self) -> bool {
        self.is_in_call() || !self.post.transfers.is_empty()
    }

    /// The number of the last call that succeeded, with none unfinished before it.
    pub(super) fn completed(&self) -> u64 {
        if self.failure.is_some() {
            return self.completed_at_failure;
        }
        let refusals = self.refusals.iter().rev();
        refusals.fold(self.ended(), |last, (refused, _)| last - u64::from(refused + 1 == last))
    }

    /// How many calls have ended, with none unfinished before them.
    fn ended(&self) -> u64 {
        self.first() + self.calls.iter().take_while(|call| call.is_none()).count() as u64
    }

    /// Adds this rank's place in the group to `standing`, with `call` or else its last.
    pub(super) fn standing(&self, call: Option<u64>, standing: Standing) -> Standing {
        let call = call.or(self.made.checked_sub(1)).and_then(|call| self.remembered(call));
        let made = self.is_joined().then_some(self.made);
        Standing { made, call, held_up: self.held_up(), ..standing }
    }

    /// The call, from 0, that waits for nothing but this rank's own memory.
    fn held_up(&self) -> Option<u64> {
        (self.fetching && self.windows.is_empty()).then_some(self.frontier.call)
    }

    /// Another rank is asking the members where they stand, or what they made of a call.
    pub(super) fn hear_ask(&mut self, call: Option<u64>, now: Instant) {
        match (call, &mut self.inquest) {
            (None, _) => self.vigil.asked = Some(now),
            (Some(_), Some(inquest)) if inquest.poll.is_none() => inquest.ask_at = None,
            (Some(_), _) => {}
        }
    }

    /// This rank's own such question.
    pub(super) fn poll(&mut self, topic: u64) -> Option<&mut Poll<Standing>> {
        let inquest = self.inquest.as_mut().and_then(|inquest| inquest.poll.as_mut());
        self.vigil.poll.iter_mut().chain(inquest).find(|poll| poll.has_topic(topic))
    }

    /// All that shrinking the group involves.
    pub(super) fn convene<'a>(
        &mut self,
        shared: &'a mut Shared<M>,
    ) -> (&mut Council<M>, Chamber<'a, M>) {
        let members = self.seat.as_ref().map(|seat| &seat.member_set).cloned().unwrap_or_default();
        (&mut self.council, Chamber { id: self.id, members, shared })
    }

    /// Starts a task, whose outcome will be filed under `op_id`.
    pub(super) fn submit(
        &mut self,
        task: Operation,
        memory: M,
        op_id: OperationId,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let receiving = matches!(task, Operation::Receive(_));
        match (task, &self.failure) {
            (Operation::Refused(why), _) => {
                let number = self.refuse(&why);
                shared.outcomes.file(op_id, Outcome { number, result: Err(why), memory });
                if self.failure.is_some() {
                    return Ok(());
                }
                self.compare_held(shared)?;
            }
            (Operation::Collective(call), Some(_)) => {
                let number = self.record(Signature::of(&call, self.order));
                self.hasten_inquest(call.timeout, shared);
                self.turn_down(op_id, number, memory, shared);
                return Ok(());
            }
            (Operation::Send(message) | Operation::Receive(message), Some(_)) => {
                self.hasten_inquest(message.timeout, shared);
                self.turn_down(op_id, 0, memory, shared);
                return Ok(());
            }
            (Operation::Collective(call), None) => {
                shared.look_after(call.timeout);
                let (collective, running) =
                    (call.collective, self.prepare(call, memory, op_id, shared));
                self.record(running.signature);
                self.calls.push_back(Some(running));
                self.check_limit(shared)?;
                self.compare_held(shared)?;
                if shared.troubled {
                    self.admit_call(collective, shared)?;
                }
            }
            (Operation::Send(message) | Operation::Receive(message), None) => {
                shared.look_after(message.timeout);
                let key = self.post.insert(message, State::New, memory, op_id, shared);
                self.check_limit(shared)?;
                if shared.troubled {
                    self.admit_message(key, receiving, shared)?;
                }
                if receiving {
                    self.start_receive(key, shared)
                } else {
                    self.start_send(key, shared)
                }?;
            }
        }
        self.advance(shared)
    }

    #[inline]
    fn check_limit(&self, shared: &Shared<M>) -> Result<(), Fault> {
        if self.calls.len() + self.post.transfers.len() <= MAX_IN_FLIGHT {
            return Ok(());
        }
        let me = shared.roster.name(shared.me);
        let text = format!(
            "{me} has over {MAX_IN_FLIGHT} operations in progress in the group, which is the limit"
        );
        let fault = Fault::new(FaultKind::System, text).blaming(shared.me);
        Err(fault.note("wait for some before starting more"))
    }

    /// Starts the clock of a message whose deadline is lazy, unless it is running.
    pub(super) fn start_deadline(&mut self, op_id: OperationId, shared: &mut Shared<M>) {
        let transfer =
            shared.outcomes.transfer(op_id).and_then(|key| self.post.transfers.get_mut(key));
        if let Some(transfer) = transfer.filter(|transfer| transfer.message.lazy_deadline) {
            transfer.message.lazy_deadline = false;
            transfer.timing = Timing::new(shared.now, transfer.message.timeout);
            shared.look_after(transfer.message.timeout);
        }
    }

    /// Gives a deferred call its lengths and its memory.
    pub(super) fn resume(
        &mut self,
        op_id: OperationId,
        call: Call,
        memory: M,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        if self.failure.is_some() {
            return Ok(());
        }
        let mut resumed = self.prepare(call, memory, op_id, shared);
        if let Some(running) =
            self.calls.iter_mut().flatten().find(|running| running.op_id == op_id)
        {
            resumed.call.lazy_deadline = running.call.lazy_deadline;
            *running = Running { deferred: false, timing: running.timing, ..resumed };
        }
        self.advance(shared)
    }

    /// The calls and messages in progress.
    fn tasks(&self) -> impl Iterator<Item = (OperationId, Timing)> {
        let calls = self.calls.iter().flatten().map(|running| (running.op_id, running.timing));
        calls.chain(self.post.transfers.iter().map(|(_, one)| (one.op_id, one.timing)))
    }

    fn prepare(
        &mut self,
        call: Call,
        memory: M,
        op_id: OperationId,
        shared: &mut Shared<M>,
    ) -> Running<M> {
        let seat = self.seat.as_mut().expect("only a member has the group's key");
        let mean = match (&call.combine, call.content.scalar) {
            (Some(Combine::Kernel(operation, _)), Some(scalar)) => {
                IntegerMean::of(scalar, *operation)
            }
            _ => None,
        };
        let (depth, plan, layout) = seat.arrange(&call, mean, shared);
        Running {
            signature: Signature::of(&call, self.order),
            op_id,
            memory,
            scratch: Vec::new(),
            plan,
            ranks: seat.size(),
            depth: depth.min(layout.windows()),
            unfinished: layout.windows(),
            layout,
            mean,
            deferred: call.sizing == Sizing::Deferred,
            timing: Timing::new(shared.now, call.timeout),
            call,
        }
    }

    /// Gives a call that was refused its number, and returns that.
    fn refuse(&mut self, why: &Fault) -> u64 {
        let forgotten = self.made - self.history.len() as u64;
        self.refusals.drain(..self.refusals.partition_point(|(call, _)| *call < forgotten));
        self.refusals.push_back((self.made, why.cause().into()));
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
        for (&peer, link) in &mut shared.links.by_peer {
            if link.writer.cancel(|header| header.group == self.id, |at, by| self.source(at, by)) {
                shared.links.recalls.push(peer);
            }
        }
        (self.completed_at_failure, self.failure) = (self.completed(), Some(fault));
        for (number, running) in (self.first() + 1..).zip(std::mem::take(&mut self.calls)) {
            if let Some(Running { op_id, memory, .. }) = running {
                self.turn_down(op_id, number, memory, shared);
            }
        }
        for (op_id, memory) in self.post.clear(shared) {
            self.turn_down(op_id, 0, memory, shared);
        }
        for (_, mut channel) in self.channels.drain() {
            while let Some(held) = channel.unhold(|_| true) {
                shared.arena.release(held.room);
            }
        }
        self.fetching = false;
        self.windows.clear();
        self.ready.clear();
        self.touched.clear();
        self.vigil = Vigil::default();
    }

    /// Returns the new call's number, from 1.
    fn record(&mut self, signature: Signature) -> u64 {
        while self.history.len() >= HISTORY + self.calls.len() {
            self.history.pop_front();
        }
        self.history.push_back(signature);
        self.made += 1;
        self.made
    }

    /// The signature of a call, numbered from 0, if it has been made and not too long ago.
    fn remembered(&self, call: u64) -> Option<Signature> {
        let index = call.checked_sub(self.made - self.history.len() as u64)?;
        self.history.get(index as usize).copied()
    }

    /// The last `count` of the first `calls` calls, with their numbers from 1.
    fn recent(&self, calls: u64, count: usize) -> impl Iterator<Item = (u64, Signature)> {
        (calls.saturating_sub(count as u64)..calls)
            .filter_map(|call| Some((call + 1, self.remembered(call)?)))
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
