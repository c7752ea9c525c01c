//! What every part of the supervisor works with: the time, the way to the control plane, and the rank's tables.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bincode::Encode;
use ringway_base::{Fault, codec, digest};
use ringway_control::Roster;
use ringway_control::plane::Request;

use super::busy::{Busy, BusyReason};
use super::notice::Notice;
use super::peers::{Gone, Peers};
use super::progress::RankProgress;
use super::timers::Timers;
use crate::exec::GroupView;
use crate::memory::Memory;

/// How long operations go on after the news that a rank has left. News of an earlier cause may still be on
/// its way, and a rank that leaves on an error is not to blame.
pub const GRACE: Duration = Duration::from_millis(200);
/// How long an operation runs before the peers that it waits for are told so, and how often they are told
/// from then on. Ranks that disagree on a call may never send each other a frame.
pub const INQUIRY_AFTER: Duration = Duration::from_secs(1);
const FIRST_CHECK: Duration = Duration::from_millis(10);
/// The most warnings that wait to be logged.
const MAX_WARNINGS: usize = 64;

pub struct Context {
    pub(super) me: u32,
    pub(super) roster: Arc<Roster>,
    pub(super) dead_after: Option<Duration>,
    pub(super) now: Instant,
    pub(super) peers: Peers,
    pub(super) timers: Timers,
    pub(super) busy: Busy,
    next_tick: Cell<Option<Instant>>,
    /// When a peer was last found to be gone or to have closed a group. Until one is, operations need no check.
    troubled: Option<Instant>,
    requests: VecDeque<Request>,
    /// How many topics of its own this rank has flooded.
    topics: u64,
    warnings: Vec<String>,
}

impl Context {
    pub fn new(me: u32, roster: Arc<Roster>, dead_after: Option<Duration>, now: Instant) -> Self {
        let (peers, timers, busy, next_tick, troubled, requests, topics, warnings) =
            Default::default();
        Self {
            me,
            roster,
            dead_after,
            now,
            peers,
            timers,
            busy,
            next_tick,
            troubled,
            requests,
            topics,
            warnings,
        }
    }

    #[inline]
    pub fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    pub fn busy(&mut self) -> &mut Busy {
        &mut self.busy
    }

    /// `rank 6 (node247, pid 9114)`, for this rank.
    pub fn my_name(&self) -> String {
        self.roster.name(self.me)
    }

    /// Why nothing more will come from a rank, and when the operations that need it should fail.
    pub fn gone(&self, rank: u32) -> Option<(Gone, Instant)> {
        self.peers.gone(rank, &self.roster)
    }

    /// Why a rank, which may be this one, has been declared dead.
    pub fn death(&self, rank: u32) -> Option<Fault> {
        match self.gone(rank)? {
            (Gone::Dead(fault), _) => Some(fault),
            _ => None,
        }
    }

    pub fn next_tick(&self) -> Option<Instant> {
        self.next_tick.get()
    }

    pub fn begin_tick(&mut self) {
        self.next_tick.set(None);
    }

    /// Asks for a tick by `when`.
    #[inline]
    pub fn tick_at(&self, when: Instant) {
        self.next_tick.set(Some(self.next_tick().map_or(when, |next| next.min(when))));
    }

    pub fn tick_soon(&self) {
        self.tick_at(self.now);
    }

    /// Asks for the first tick of an operation that begins now.
    #[inline]
    pub fn tick_for(&self, timeout: Option<Duration>) {
        let usual = self.check_interval().map_or(INQUIRY_AFTER, |interval| interval.min(GRACE));
        self.tick_at(self.now + timeout.map_or(usual, |timeout| usual.min(timeout / 4)));
    }

    /// Whether `when` has come. If it has not, this asks for a tick then.
    pub fn is_due(&self, when: Instant) -> bool {
        if when > self.now {
            self.tick_at(when);
        }
        when <= self.now
    }

    pub fn is_troubled(&self) -> bool {
        self.troubled.is_some()
    }

    /// How soon operations should be checked again for a need of a peer that is gone. Those that were running at the
    /// time may come to need it a moment later, so the checks are frequent at first.
    #[inline]
    pub fn check_interval(&self) -> Option<Duration> {
        self.troubled.map(|since| ((self.now - since) / 2).clamp(FIRST_CHECK, INQUIRY_AFTER))
    }

    /// Notes that a peer is gone, or that a group is closed or has failed elsewhere. From now on, each tick
    /// and each new operation checks for operations that cannot complete.
    pub fn note_trouble(&mut self) {
        self.troubled = Some(self.now);
        self.tick_soon();
    }

    pub fn warn(&mut self, warning: String) {
        self.warnings.extend((self.warnings.len() < MAX_WARNINGS).then_some(warning));
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    pub fn request(&mut self, request: Request) {
        self.requests.push_back(request);
    }

    #[inline]
    pub fn next_request(&mut self) -> Option<Request> {
        self.requests.pop_front()
    }

    pub fn tell(&mut self, peer: u32, notice: &Notice) {
        self.request(Request::Unicast { peer, notice: codec::encode(notice) });
    }

    /// Tells all ranks, unless they have heard another notice on the same topic.
    pub fn flood(&mut self, topic: u64, notice: &Notice) {
        self.request(Request::Flood { topic, notice: codec::encode(notice) });
    }

    /// Answers the rank that flooded `topic`.
    pub fn reply(&mut self, topic: u64, notice: &Notice) {
        self.request(Request::Reply { topic, notice: codec::encode(notice) });
    }

    /// A topic that no other flood has.
    pub fn fresh_topic(&mut self) -> u64 {
        self.topics += 1;
        topic(&("engine", self.me, self.topics))
    }

    /// This rank's progress in a group, with the signature of `call` or else of its last call.
    pub fn progress(
        &self,
        group: Option<&GroupView<impl Memory>>,
        call: Option<u64>,
        reason: Option<&BusyReason>,
        stalled: bool,
    ) -> RankProgress {
        let calls = group.map(GroupView::calls);
        let in_call = calls.is_some_and(|calls| calls.in_progress() > 0);
        let (busy, busy_ago) = self.busy.report(reason, in_call, self.now);
        RankProgress {
            made: group.and_then(|group| group.members().map(|_| group.calls().made())),
            call: calls.and_then(|calls| calls.signature(call.or(calls.made().checked_sub(1))?)),
            awaits_memory: group.and_then(GroupView::call_awaiting_memory),
            stalled,
            busy,
            busy_ago,
        }
    }
}

/// The topic that every rank gives to one subject.
pub fn topic(subject: &impl Encode) -> u64 {
    digest(&codec::encode(subject))
}
