//! The executor: it runs every schedule of every group over every link of one rank.
//!
//! The engine is a state machine. It has no thread and reads no clock, and its only I/O is through
//! the [`Wire`](ringway_transport::link::Wire)s that it is handed. Whoever drives it calls
//! [`pump`](Engine::pump) when a wire may be ready, [`handle`](Engine::handle) with what the
//! control plane reports and [`tick`](Engine::tick) when [`next_tick`](Engine::next_tick) has come,
//! and passes [`request`](Engine::request)s on to the control plane.
//!
//! Invariants:
//!
//! - Every call ends in exactly one [`Outcome`], which gives its memory back. From then on nothing
//!   here refers to that memory.
//! - A call succeeds only once the wires have taken all that it sent.
//! - A group's first failure is its last. It leaves the links fit for the other groups.
//! - Nothing is allocated for a call that is like an earlier one.

mod arena;
mod call;
mod channel;
mod group;
mod groups;
mod links;
mod notice;
mod rails;
mod running;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use arena::Arena;
pub use call::{
    Call, Check, Combine, CustomKernel, MAX_IN_FLIGHT, Message, Outcome, Sizing, Task, Ticket,
};
use group::Group;
use groups::Groups;
pub use links::RailTraffic;
use links::{Gone, Links, Payload};
pub use rails::RailKey;
use rails::{CACHE_LINE_BYTES, CUT_GRACE, Rail};
use ringway_transport::control::{Event, Request};
use ringway_transport::link::{HEADER_BYTES, Header, Kind, MAX_PAYLOAD_BYTES};
use ringway_transport::{Fault, FaultKind, Roster, codec};
use slab::Slab;

use crate::Memory;
use crate::choice::{Shape, Tuning};

/// How long calls go on after the news that a rank has died or left. Its last data may still be on
/// the way, and news of an earlier cause too: a rank that exits on an error is not to blame.
const GRACE: Duration = Duration::from_millis(200);

/// How long a call runs before it compares itself with the peers that it waits for, and how often
/// it does so from then on. Ranks that disagree may never send to each other.
const INQUIRY_AFTER: Duration = Duration::from_secs(1);

/// One rank's links, groups and calls. `M` is how its calls hold their buffers.
pub struct Engine<M> {
    groups: Groups<M>,
    shared: Shared<M>,
    rails: Slab<Rail>,
    /// What every wire is read into, unless it can be read into place.
    spare: Box<[u8]>,
    /// Scratch for the frames that one write finished.
    written: Vec<(Payload, u32)>,
    /// Ranks that have died, why, and when their groups fail.
    lost: Vec<(u32, Fault, Instant)>,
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
    waker: Waker,
    links: Links,
    arena: Arena,
    /// The scratch of finished calls, for reuse.
    scratch: Vec<Vec<u8>>,
    outcomes: Slab<Option<Outcome<M>>>,
    /// How many outcomes have been filed.
    filed: u64,
    /// The last time that we were told.
    now: Instant,
    next_tick: Option<Instant>,
    /// Whether any peer is gone or has closed a group, so that a new call should be looked at soon.
    troubled: bool,
}

/// Identifies a group from [`Engine::open`] until [`Engine::close`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupKey(usize);

impl<M: Memory> Engine<M> {
    /// The engine of rank `me`. Memory that was not ready wakes `waker`, whose owner then calls
    /// [`poll_memory`](Self::poll_memory).
    pub fn new(me: u32, roster: Arc<Roster>, tuning: Tuning, waker: Waker, now: Instant) -> Self {
        Self {
            groups: Groups::new(),
            shared: Shared {
                me,
                roster,
                tuning,
                waker,
                links: Links::default(),
                arena: Arena::default(),
                scratch: Vec::new(),
                outcomes: Slab::new(),
                filed: 0,
                now,
                next_tick: None,
                troubled: false,
            },
            rails: Slab::new(),
            spare: vec![0; tuning.segment_bytes + HEADER_BYTES + CACHE_LINE_BYTES].into(),
            written: Vec::new(),
            lost: Vec::new(),
            submitted: 0,
            leaving: false,
            unconfirmed: None,
        }
    }

    /// Makes a group of `members`, in which this rank is number `rank`. Its n-th group of the same
    /// members is the other members' n-th.
    pub fn open(&mut self, members: Arc<[u32]>, rank: u32, shape: Shape) -> GroupKey {
        let key = self.groups.make(&members, &mut self.shared);
        self.groups.by_key[key].join(members, rank, shape, &self.shared);
        if !self.lost.is_empty() {
            self.shared.look_soon();
        }
        GroupKey(key)
    }

    /// Tells a group that this rank will make no more calls, and ends any that it still has. The
    /// group goes on comparing what arrives with what it did, until it is closed. Returns whether it
    /// has failed.
    pub fn retire(&mut self, GroupKey(key): GroupKey, panicking: bool) -> bool {
        let group = &mut self.groups.by_key[key];
        group.retire(panicking, &mut self.shared);
        group.failure.is_some()
    }

    /// Ends a group. Returns its failure, or else why what it sent may not have arrived.
    pub fn close(&mut self, GroupKey(key): GroupKey) -> Option<Fault> {
        let group = &mut self.groups.by_key[key];
        let lost = self.lost.iter().find(|(peer, ..)| group.has_member(*peer));
        let doubt = lost.map(|(_, fault, _)| fault).or(self.unconfirmed.as_ref());
        let failure = group.failure.as_ref().or(doubt).cloned();
        group.fail(Fault::new(FaultKind::Closed, "the group was closed"), &mut self.shared);
        self.groups.remove(key);
        failure
    }

    /// Starts a task, and writes what can be written of it at once.
    pub fn submit(
        &mut self,
        GroupKey(key): GroupKey,
        task: Task,
        memory: M,
        now: Instant,
    ) -> Ticket {
        self.shared.now = now;
        let ticket = Ticket(self.shared.outcomes.insert(None));
        self.submitted += 1;
        self.groups.with(key, &mut self.shared, |group, shared| {
            group.submit(task, memory, ticket, shared)
        });
        self.flush();
        ticket
    }

    /// Gives a [deferred](Sizing::Deferred) call that has not ended its lengths and its memory.
    pub fn resume(&mut self, GroupKey(key): GroupKey, ticket: Ticket, call: Call, memory: M) {
        self.groups.with(key, &mut self.shared, |group, shared| {
            group.resume(ticket, call, memory, shared)
        });
        self.flush();
    }

    /// Fails a group on every rank.
    pub fn abort(&mut self, GroupKey(key): GroupKey, fault: Fault) {
        self.groups.with(key, &mut self.shared, |_, _| Err::<(), _>(fault));
    }

    /// Whether a task is a receive that no message has met.
    pub fn is_unmet(&self, GroupKey(key): GroupKey, ticket: Ticket) -> bool {
        self.groups.by_key[key].is_unmet(ticket)
    }

    /// How many tasks have been started.
    pub fn submitted(&self) -> u64 {
        self.submitted
    }

    /// Whether a call has ended.
    pub fn has_ended(&self, Ticket(key): Ticket) -> bool {
        self.shared.outcomes[key].is_some()
    }

    /// A call's outcome, if it has ended. The ticket is then spent.
    pub fn outcome(&mut self, ticket: Ticket) -> Option<Outcome<M>> {
        if self.has_ended(ticket) { self.shared.outcomes.remove(ticket.0) } else { None }
    }

    /// How many calls have ended so far.
    pub fn ended(&self) -> u64 {
        self.shared.filed
    }

    /// Takes what the control plane reports.
    pub fn handle(&mut self, event: Event, now: Instant) {
        self.shared.now = now;
        let linked = |peer| self.shared.links.by_peer.get(&peer).is_some_and(|l| l.rail.is_some());
        match event {
            Event::Linked { peer, wire, relays } => self.attach(peer, wire, relays),
            // An open link still holds data to read, and ends in a goodbye of its own.
            Event::Left { peer } | Event::Unreachable { peer, .. } if linked(peer) => {}
            Event::Left { peer } => self.cut(peer, Gone::Left, GRACE),
            Event::Unreachable { peer, fault } => self.cut(peer, Gone::Cut(fault), CUT_GRACE),
            Event::Lost { peer, fault } => {
                self.lost.push((peer, fault, now + GRACE));
                self.shared.look_at(now + GRACE);
            }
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

    /// Goes on with the windows that were waiting for their memory.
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
        for index in 0..self.lost.len() {
            let (peer, fault, due) = self.lost[index].clone();
            if due > now {
                self.shared.look_at(due);
                continue;
            }
            for (_, group) in &mut self.groups.by_key {
                if group.failure.is_none() && group.has_member(peer) {
                    group.fail(fault.clone(), &mut self.shared);
                }
            }
            self.cut_behind(peer, &fault);
            self.cut(peer, Gone::Cut(fault), Duration::ZERO);
        }
        self.shared.next_tick = self.lost.iter().map(|lost| lost.2).filter(|&due| due > now).min();
        self.groups.with_each(&mut self.shared, Group::look);
        self.flush();
    }

    /// Says goodbye on every link, now and as they arrive. A peer that has read all that came
    /// before closes its end, so the goodbyes are acknowledged when no rail is left.
    pub fn leave(&mut self) {
        self.leaving = true;
        for peer in self.linked() {
            self.shared.links.send(peer, Header::new(Kind::Goodbye), Payload::default());
        }
        self.flush();
    }

    /// Closes the links that are left, with no more waiting.
    pub fn hang_up(&mut self) {
        for peer in self.linked() {
            self.cut(peer, Gone::Left, Duration::ZERO);
        }
    }
}

impl<M> Shared<M> {
    fn file(&mut self, Ticket(key): Ticket, outcome: Outcome<M>) {
        self.outcomes[key] = Some(outcome);
        self.filed += 1;
    }

    fn look_at(&mut self, when: Instant) {
        self.next_tick = Some(self.next_tick.map_or(when, |next| next.min(when)));
    }

    /// Makes sure that a task that begins now is looked at in time.
    fn look_after(&mut self, timeout: Option<Duration>) {
        let soon = if self.troubled { GRACE } else { INQUIRY_AFTER };
        self.look_at(self.now + timeout.map_or(soon, |timeout| soon.min(timeout / 2)));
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
