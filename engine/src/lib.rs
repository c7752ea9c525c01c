//! The executor: it runs every schedule of every group over every link of one rank.
//!
//! The engine is a state machine. It has no thread and reads no clock, and its only I/O is through
//! the [`Connection`](ringway_transport::link::Connection)s that it is handed. Whoever drives it calls
//! [`pump`](Engine::pump) when a wire may be ready, [`handle`](Engine::handle) with what the
//! control plane reports and [`tick`](Engine::tick) when [`next_tick`](Engine::next_tick) has come,
//! and passes [`request`](Engine::request)s on to the control plane.
//!
//! Invariants:
//!
//! - Every call ends in exactly one [`Outcome`], which gives its memory back. From then on nothing
//!   here refers to that memory, and no adapter reads it.
//! - A call succeeds only once the wires have finished with all that it sent.
//! - A group's first failure is its last. It leaves the links fit for the other groups.
//! - Nothing is allocated for a call that is like an earlier one.

mod arena;
mod breaks;
mod call;
mod cause;
mod channel;
mod group;
mod groups;
mod links;
mod memory;
mod names;
mod notice;
mod outcomes;
mod poll;
mod rails;
mod rank_set;
mod roll;
mod running;
mod shrink;
mod signature;
pub mod status;
#[cfg(test)]
mod tests;
mod timing;
mod work;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use arena::Arena;
use breaks::CUT_GRACE;
pub use call::{
    Call, Check, Combine, CustomKernel, MAX_IN_FLIGHT, Message, Operation, OperationId, Outcome,
    Sizing,
};
use cause::Cause;
use group::Group;
use groups::Groups;
use links::{Gone, Links, Payload};
use outcomes::Outcomes;
pub use rails::LinkKey;
use rails::{CACHE_LINE_BYTES, Rail};
use ringway_base::{Fault, FaultKind, codec};
use ringway_collectives::choice::{Shape, Tuning};
use ringway_control::Roster;
use ringway_control::plane::{Event, Request};
pub use ringway_transport::connection::RailTraffic;
use ringway_transport::link::{GroupId, HEADER_BYTES, Header, Kind, MAX_PAYLOAD_BYTES};
use roll::Standing;
use slab::Slab;
use timing::Timing;
pub use work::BusyKey;
use work::{Declared, Excuse};

pub use memory::{Memory, Stage};
use signature::Signature;

/// How long calls go on after the news that a rank has left. News of an earlier cause may still be on
/// the way: a rank that leaves on an error is not to blame.
const GRACE: Duration = Duration::from_millis(200);

/// How long a call runs before it compares itself with the peers that it waits for, and how often
/// it does so from then on. Ranks that disagree may never send to each other.
const INQUIRY_AFTER: Duration = Duration::from_secs(1);

/// The most warnings that wait to be logged.
const MAX_WARNINGS: usize = 64;

/// One rank's links, groups and calls. `M` is how its calls hold their buffers.
pub struct Engine<M> {
    groups: Groups<M>,
    shared: Shared<M>,
    rails: Slab<Rail>,
    /// What every wire is read into, unless it can be read into place.
    spare: Box<[u8]>,
    /// Scratch for the frames that one write finished.
    written: Vec<(Payload, u32)>,
    /// Ranks that have died, in the order in which that was learnt.
    lost: Vec<u32>,
    /// What the latest closed groups were shrunk to.
    decisions: VecDeque<(GroupId, shrink::Decision)>,
    survey: Option<status::Survey>,
    submitted: u64,
    leaving: bool,
    /// The first link to break where it should have acknowledged our goodbye.
    unconfirmed: Option<Fault>,
}

/// What the groups have in common.
struct Shared<M> {
    me: u32,
    roster: Arc<Roster>,
    tuning: Tuning,
    dead_after: Option<Duration>,
    waker: Waker,
    links: Links,
    arena: Arena,
    /// The scratch of finished calls, for reuse.
    scratch: Vec<Vec<u8>>,
    outcomes: Outcomes<M>,
    cause: Cause,
    /// When a peer last said that it is blocked on a message, or on a call that this rank has not made.
    blocked_peer: Option<Instant>,
    /// The last time that we were told.
    now: Instant,
    next_tick: Option<Instant>,
    /// Whether any peer is gone or has closed a group, so that a new call should be looked at soon.
    troubled: bool,
    work: Declared,
    warnings: Vec<String>,
    /// How many topics of its own this rank has spread.
    topics: u64,
    /// The clock by which reductions are timed, while they are; and their time so far.
    stopwatch: Option<fn() -> Instant>,
    reducing: Duration,
}

/// Identifies a group from [`Engine::open`] until [`Engine::close`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupKey(usize);

/// Where a group comes from.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    /// It is made from nothing.
    World,
    /// It is a subgroup of this one.
    Subgroup(GroupKey),
    /// It is a part of a split of this one.
    Split(GroupKey),
    /// It is what this one was shrunk to.
    After(GroupKey),
}

/// How a group has fared on this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Nothing is known to be wrong.
    Sound,
    /// It has lost a member, but none of this rank's operations needed that one.
    MemberGone,
    /// It has failed.
    Failed,
}

impl<M: Memory> Engine<M> {
    /// The engine of rank `me`. Memory that was not ready wakes `waker`, whose owner then calls
    /// [`poll_memory`](Self::poll_memory). A link that lets nothing through for `dead_after` is broken.
    pub fn new(
        me: u32,
        roster: Arc<Roster>,
        tuning: Tuning,
        dead_after: Option<Duration>,
        waker: Waker,
        now: Instant,
    ) -> Self {
        Self {
            groups: Groups::new(),
            shared: Shared {
                me,
                roster,
                tuning,
                dead_after,
                waker,
                links: Links::default(),
                arena: Arena::default(),
                scratch: Vec::new(),
                outcomes: Outcomes::new(),
                cause: Cause::default(),
                blocked_peer: None,
                now,
                next_tick: None,
                troubled: false,
                work: Declared::default(),
                warnings: Vec::new(),
                topics: 0,
                stopwatch: None,
                reducing: Duration::ZERO,
            },
            rails: Slab::new(),
            spare: vec![0; tuning.segment_bytes + HEADER_BYTES + CACHE_LINE_BYTES].into(),
            written: Vec::new(),
            lost: Vec::new(),
            decisions: VecDeque::new(),
            survey: None,
            submitted: 0,
            leaving: false,
            unconfirmed: None,
        }
    }

    /// Makes a group of `members`, in which this rank is number `rank`. Its n-th group of the same
    /// origin and members is the other members' n-th.
    pub fn open(
        &mut self,
        origin: Origin,
        members: Arc<[u32]>,
        rank: u32,
        shape: Shape,
    ) -> GroupKey {
        if matches!(origin, Origin::After(_)) {
            self.renew_links_to(&members);
        }
        self.shared.cause.note_new_group(self.shared.now);
        let key = self.groups.make(origin, &members, &mut self.shared);
        let group = &mut self.groups.by_key[key];
        group.join(members, rank, shape, &self.shared);
        for &peer in &self.lost {
            Self::tell_of_death(group, peer, &mut self.shared);
        }
        GroupKey(key)
    }

    /// Tells a group that this rank is waiting for its operations to end, in order to close it.
    pub fn begin_closing(&mut self, GroupKey(key): GroupKey, now: Instant) {
        self.shared.now = now;
        self.groups.by_key[key].begin_closing(&mut self.shared);
    }

    /// Whether such a wait should be given up.
    pub fn should_abandon_closing(&self, GroupKey(key): GroupKey, now: Instant) -> bool {
        self.groups.by_key[key].should_abandon_closing(now, &self.shared)
    }

    /// Tells a group that this rank will make no more calls, and ends any that it still has. The
    /// group goes on comparing what arrives with what it did, until it is closed.
    pub fn retire(&mut self, GroupKey(key): GroupKey, panicking: bool) -> Health {
        let group = &mut self.groups.by_key[key];
        group.retire(panicking, &mut self.shared);
        match (&group.failure, group.first_cause()) {
            (Some(_), _) => Health::Failed,
            (None, Some(_)) => Health::MemberGone,
            (None, None) => Health::Sound,
        }
    }

    /// Ends a group. Returns its failure, or else why what it sent may not have arrived.
    pub fn close(&mut self, GroupKey(key): GroupKey) -> Option<Fault> {
        let group = &mut self.groups.by_key[key];
        let failure = group.first_cause().or(self.unconfirmed.as_ref()).cloned();
        group.fail(Fault::new(FaultKind::Closed, "the group was closed"), &mut self.shared);
        self.shared.cause.note_closing(group.id);
        self.keep_decision(key);
        self.groups.remove(key);
        failure
    }

    /// Starts a task, and writes what can be written of it at once.
    pub fn submit(
        &mut self,
        GroupKey(key): GroupKey,
        task: Operation,
        memory: M,
        now: Instant,
    ) -> OperationId {
        self.shared.now = now;
        let op_id = self.shared.outcomes.issue();
        self.submitted += 1;
        self.groups.yield_to_shrink(key, &mut self.shared);
        self.groups
            .with(key, &mut self.shared, |group, shared| group.submit(task, memory, op_id, shared));
        self.flush();
        op_id
    }

    /// Gives a [deferred](Sizing::Deferred) call that has not ended its lengths and its memory.
    pub fn resume(&mut self, GroupKey(key): GroupKey, op_id: OperationId, call: Call, memory: M) {
        self.groups
            .with(key, &mut self.shared, |group, shared| group.resume(op_id, call, memory, shared));
        self.flush();
    }

    /// Withdraws a receive, even one that has ended. A message that it has taken goes to the next receive,
    /// and the task ends once that no longer needs its memory. Any other task is left as it is.
    pub fn withdraw(&mut self, GroupKey(key): GroupKey, op_id: OperationId) {
        self.groups.with(key, &mut self.shared, |group, shared| group.withdraw(op_id, shared));
        self.flush();
    }

    /// Starts the clock of a message whose deadline is [lazy](Message::lazy_deadline).
    pub fn start_deadline(&mut self, GroupKey(key): GroupKey, op_id: OperationId, now: Instant) {
        self.shared.now = now;
        self.groups.by_key[key].start_deadline(op_id, &mut self.shared);
    }

    /// The failure that this rank's program was told of, unless it has gone on since.
    pub fn cause(&self) -> Option<&Fault> {
        self.shared.cause.get()
    }

    /// Fails a group on every rank.
    pub fn abort(&mut self, GroupKey(key): GroupKey, fault: Fault) {
        self.groups.with(key, &mut self.shared, |_, _| Err::<(), _>(fault));
        self.groups.by_key[key].close_inquest(None, &mut self.shared);
    }

    /// Whether a task is a message that no other rank is counting on.
    pub fn is_unmatched(&self, GroupKey(key): GroupKey, op_id: OperationId) -> bool {
        self.groups.by_key[key].is_unmatched(op_id, &self.shared)
    }

    /// How many tasks have been started.
    pub fn submitted(&self) -> u64 {
        self.submitted
    }

    /// Whether a call has ended.
    pub fn has_ended(&self, op_id: OperationId) -> bool {
        self.peek(op_id).is_some()
    }

    /// A call's outcome, if it has ended.
    pub fn peek(&self, op_id: OperationId) -> Option<&Outcome<M>> {
        self.shared.outcomes.get(op_id)
    }

    /// A call's outcome, if it has ended, for the program. The ticket is then spent.
    pub fn outcome(&mut self, op_id: OperationId) -> Option<Outcome<M>> {
        self.discard(op_id).inspect(|outcome| self.shared.note_result(&outcome.result))
    }

    /// The same, for a call whose result nobody will read.
    pub fn discard(&mut self, op_id: OperationId) -> Option<Outcome<M>> {
        self.recall();
        self.shared.outcomes.claim(op_id)
    }

    /// Has [`next_report`](Self::next_report) return `report_as` once, when a call has ended.
    pub fn watch(&mut self, op_id: OperationId, report_as: OperationId) {
        self.shared.outcomes.watch(op_id, report_as);
    }

    /// Notes that the program is waiting for a call that is being watched. One that is not watched counts
    /// as waited for from its start.
    pub fn note_waiting(&mut self, op_id: OperationId) {
        self.shared.outcomes.note_waiting(op_id);
    }

    /// The next watched call to have ended.
    pub fn next_report(&mut self) -> Option<OperationId> {
        self.shared.outcomes.next_report()
    }

    /// How many calls have ended so far.
    pub fn ended(&self) -> u64 {
        self.shared.outcomes.filed()
    }

    /// Takes what the control plane reports.
    pub fn handle(&mut self, event: Event, now: Instant) {
        self.shared.now = now;
        let link = |peer| self.shared.links.by_peer.get(&peer);
        let linked = |peer| link(peer).is_some_and(|link| link.rail.is_some());
        match event {
            Event::Linked { peer, attempt, wire, relays } => {
                self.attach(peer, attempt, wire, relays)
            }
            // An open link still holds data to read, and ends in a goodbye of its own.
            Event::Left { peer, .. } if linked(peer) => self.await_goodbye(peer),
            Event::Unreachable { peer, .. } if linked(peer) => {}
            Event::Left { peer, cause } => {
                self.cut(peer, Gone::Left, GRACE);
                let link = self.shared.links.need(peer);
                link.cause = link.cause.take().or(cause);
            }
            Event::Unreachable { peer, attempt, .. }
                if link(peer).is_some_and(|l| l.attempt > attempt) => {}
            Event::Unreachable { peer, fault, .. } => self.cut(peer, Gone::Cut(fault), CUT_GRACE),
            Event::Lost { peer, fault } => self.lose(peer, fault),
            Event::Status(asker) => self.survey(asker),
            Event::Notice { from, notice } => {
                if let Ok(notice) = codec::decode(&notice) {
                    self.notice(from, notice);
                }
            }
        }
        self.flush();
    }

    /// The next thing that the control plane should do.
    pub fn request(&mut self) -> Option<Request> {
        self.shared.links.requests.pop_front()
    }

    /// Goes on with the tasks that were waiting for their memory.
    pub fn poll_memory(&mut self) {
        self.groups.with_each(&mut self.shared, Group::poll_memory);
        self.flush();
    }

    /// When [`tick`](Self::tick) should next be called.
    pub fn next_tick(&self) -> Option<Instant> {
        self.shared.next_tick
    }

    /// Acts on the passing of time.
    pub fn tick(&mut self, now: Instant) {
        (self.shared.now, self.shared.next_tick) = (now, None);
        if self.shared.troubled {
            self.close_forsaken_links();
        }
        self.groups.look(&mut self.shared);
        if self.shared.troubled {
            self.renew_links();
        }
        self.look_at_survey();
        self.flush();
    }

    /// What should be logged as warnings. They arise in [`tick`](Self::tick).
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.shared.warnings)
    }

    /// Has reductions timed by this clock, or not at all.
    pub fn time_reductions(&mut self, clock: Option<fn() -> Instant>) {
        self.shared.stopwatch = clock;
    }

    /// How long the reductions that were timed have taken.
    pub fn reducing(&self) -> Duration {
        self.shared.reducing
    }

    /// Says goodbye on every link, now and as they arrive. A peer that has read all that came
    /// before closes its end, so the goodbyes are acknowledged when no rail is left.
    pub fn leave(&mut self) {
        self.leaving = true;
        self.shared.cause.get().cloned().into_iter().for_each(|cause| self.shared.set_cause(cause));
        for peer in self.linked() {
            self.say_goodbye(peer);
        }
        self.flush();
    }

    /// Closes the links that are left, with no more waiting.
    pub fn hang_up(&mut self) {
        for peer in self.linked() {
            self.cut(peer, Gone::Left, Duration::ZERO);
        }
    }

    fn say_goodbye(&mut self, peer: u32) {
        self.shared.links.send_with_cause(
            peer,
            Header::new(Kind::Goodbye),
            self.shared.cause.get(),
        );
    }

    fn lose(&mut self, peer: u32, death: Fault) {
        self.lost.push(peer);
        self.cut_behind(peer, &death);
        self.drain(peer, death);
        for (_, group) in &mut self.groups.by_key {
            Self::tell_of_death(group, peer, &mut self.shared);
        }
    }

    fn tell_of_death(group: &mut Group<M>, peer: u32, shared: &mut Shared<M>) {
        match shared.links.death(peer).filter(|_| group.has_member(peer)).cloned() {
            // Every rank has heard that this one is given up, so the failure need not be spread.
            Some(death) if peer == shared.me => {
                group.fail(group.first_cause().cloned().unwrap_or(death), shared)
            }
            Some(death) => group.note_death(&death, shared),
            None => {}
        }
    }
}

impl<M> Shared<M> {
    /// Whether a task's memory has done what `act` asks of it. If not, it wakes the engine later.
    fn poll(
        &self,
        act: impl FnOnce(&mut Context<'_>) -> Poll<Result<(), Fault>>,
    ) -> Result<bool, Fault> {
        let own = |fault: Fault| {
            let text = format!("on {}, {fault}", self.roster.name(self.me));
            Fault::new(fault.kind, text).blaming(self.me)
        };
        Ok(act(&mut Context::from_waker(&self.waker)).map_err(own)?.is_ready())
    }

    fn look_at(&mut self, when: Instant) {
        self.next_tick = Some(self.next_tick.map_or(when, |next| next.min(when)));
    }

    /// Whether `when` has come. If not, the engine looks again then.
    fn is_due(&mut self, when: Instant) -> bool {
        if when > self.now {
            self.look_at(when);
        }
        when <= self.now
    }

    fn warn(&mut self, warning: String) {
        self.warnings.extend((self.warnings.len() < MAX_WARNINGS).then_some(warning));
    }

    fn fresh_topic(&mut self) -> u64 {
        self.topics += 1;
        notice::topic(&("engine", self.me, self.topics))
    }

    /// This rank's standing, apart from any group. In a group where it is `waiting` in a call too, it has no
    /// excuse but the work that made it late.
    fn standing(&self, excuse: Option<&Excuse>, waiting: bool) -> Standing {
        let excuse = excuse.filter(|excuse| !waiting || excuse.hops == 0).cloned();
        let past = if waiting { self.work.ended } else { self.work.until };
        let until = excuse.as_ref().map(|_| self.now).or(past);
        Standing { excuse, rested: until.map(|until| self.now - until), ..Standing::default() }
    }

    /// Runs a reduction, and times it if that is wanted.
    #[inline]
    fn reduce<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.stopwatch.map(|clock| (clock, clock()));
        let outcome = work(self);
        if let Some((clock, start)) = start {
            self.reducing += clock() - start;
        }
        outcome
    }

    /// Makes sure that a task that begins now is looked at in time.
    fn look_after(&mut self, timeout: Option<Duration>) {
        let soon = if self.troubled { GRACE } else { INQUIRY_AFTER };
        self.look_at(self.now + Timing::first_look(timeout, soon));
    }

    /// The longest frame that holds whole elements.
    fn frame_bytes(&self, element_bytes: usize) -> usize {
        let frame = MAX_PAYLOAD_BYTES.min(2 * self.tuning.segment_bytes).max(element_bytes);
        if element_bytes.is_power_of_two() {
            frame & !(element_bytes - 1)
        } else {
            frame - frame % element_bytes
        }
    }

    fn look_soon(&mut self) {
        self.look_at(self.now);
    }
}
