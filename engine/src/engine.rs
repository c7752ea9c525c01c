//! The engine's interface. Each method passes its call to the executor or to the supervisor.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use ringway_base::Fault;
use ringway_collectives::choice::{Shape, Tuning};
use ringway_control::Roster;
use ringway_control::plane::{Event, Request};
use ringway_transport::connection::{Medium, Readiness};
use ringway_transport::link::Traffic;
use ringway_transport::shm::region::{Doorbell, Region};

use crate::exec::Executor;
use crate::memory::Memory;
use crate::operation::{Call, GroupKey, Operation, OperationId, Origin, Outcome, PlainCall};
use crate::supervise::{BusyKey, Health, Supervisor};

/// The one group that follows another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Successor {
    /// These members in their old order: each one's number in the old group, and how many of its calls it has completed.
    Survivors(Vec<(u32, u64)>),
    /// The group that the members have formed with newcomers.
    Larger,
}

/// One rank's links, groups and operations. `M` is how the operations hold their buffers.
pub struct Engine<M> {
    exec: Executor<M>,
    supervisor: Supervisor,
    submitted: u64,
}

impl<M: Memory> Engine<M> {
    /// The engine of rank `me`. Memory that was not ready wakes `waker`, whose owner then calls
    /// [`poll_memory`](Self::poll_memory). A shrink goes on without a rank that is silent for `dead_after`.
    pub fn new(
        me: u32,
        roster: Arc<Roster>,
        tuning: Tuning,
        dead_after: Option<Duration>,
        waker: Waker,
        now: Instant,
    ) -> Self {
        let exec = Executor::new(me, roster.size(), tuning, waker, now);
        Self { exec, supervisor: Supervisor::new(me, roster, dead_after, now), submitted: 0 }
    }

    /// Gives the rank its host's region. A group's shape may have slots only if all its members of that host have it.
    pub fn set_region(&mut self, region: Region) {
        self.exec.set_region(region);
    }

    // Groups

    /// Makes a group of `members`, in which this rank is number `rank`. Its n-th group of the same
    /// origin and members is the other members' n-th.
    pub fn open(
        &mut self,
        origin: Origin,
        members: Arc<[u32]>,
        rank: u32,
        shape: Shape,
    ) -> GroupKey {
        self.supervisor.open(origin, members, rank, shape, &mut self.exec)
    }

    /// The group's failure; or else what its next call that needs all members would fail with.
    pub fn failure(&self, key: GroupKey) -> Option<&Fault> {
        self.supervisor.first_cause(key)
    }

    /// Fails a group on every rank.
    pub fn abort(&mut self, key: GroupKey, fault: Fault) {
        self.supervisor.abort(key, fault, &mut self.exec);
    }

    /// Fails a group, if it has not failed, and joins the others in deciding on its successor. If this rank `has_formed`
    /// a larger group with newcomers, it votes for that. When the operation has ended well,
    /// [`successor`](Self::successor) has the decision. `memory` is only given back.
    pub fn shrink(
        &mut self,
        key: GroupKey,
        timeout: Option<Duration>,
        has_formed: bool,
        memory: M,
        now: Instant,
    ) -> OperationId {
        self.set_time(now);
        self.supervisor.shrink(key, timeout, has_formed, memory, &mut self.exec)
    }

    /// What a group's members have decided on.
    pub fn successor(&self, key: GroupKey) -> Successor {
        let decision = self.supervisor.decision(key);
        if decision.is_some_and(|decision| decision.grows) {
            return Successor::Larger;
        }
        let in_group =
            |(rank, completed)| Some((self.exec.view(key).members()?.rank_of(rank)?, completed));
        let survivors = decision.into_iter().flat_map(|decision| decision.survivors());
        let mut survivors: Vec<_> = survivors.filter_map(in_group).collect();
        survivors.sort_unstable();
        Successor::Survivors(survivors)
    }

    /// Notes that a shrink has failed. If the rank now leaves, that is because of the group's failure.
    pub fn give_up(&mut self, key: GroupKey) {
        self.supervisor.give_up(key);
    }

    /// Notes that this rank is waiting for a group's operations to end, in order to close it.
    pub fn begin_closing(&mut self, key: GroupKey, now: Instant) {
        self.set_time(now);
        self.supervisor.begin_closing(key, &self.exec);
    }

    /// Whether that wait should be given up.
    pub fn should_abandon_closing(&self, key: GroupKey, now: Instant) -> bool {
        self.supervisor.should_abandon_closing(key, now, &self.exec)
    }

    /// Notes that this rank will make no more calls in a group, and ends any that it still has. The
    /// group goes on comparing what arrives with what it did, until it is closed.
    pub fn retire(&mut self, key: GroupKey, panicking: bool) -> Health {
        self.supervisor.retire(key, panicking, &mut self.exec)
    }

    /// Ends a group. Returns its failure, or else why what it sent may not have arrived.
    pub fn close(&mut self, key: GroupKey) -> Option<Fault> {
        self.supervisor.close(key, &mut self.exec)
    }

    // Operations

    /// Starts an operation, and writes what can be written of it at once.
    pub fn submit(
        &mut self,
        key: GroupKey,
        operation: Operation,
        memory: M,
        now: Instant,
    ) -> OperationId {
        self.set_time(now);
        self.submitted += 1;
        let id = self.supervisor.submit(key, operation, memory, &mut self.exec);
        self.flush();
        id
    }

    /// Tries to run a whole call here and now, which a small one within the host allows. Whenever it has looked for its
    /// peers in vain it asks `keep_waiting`, which may pause. It gives the driver nothing to do if it succeeds.
    ///
    /// If it returns false, the call must be [submitted](Self::submit) before any other of its group.
    #[inline]
    pub fn take_short_cut(
        &mut self,
        key: GroupKey,
        call: &mut PlainCall<'_>,
        keep_waiting: impl FnMut() -> bool,
    ) -> bool {
        let has_succeeded = self.supervisor.is_unconcerned(key)
            && self.exec.take_short_cut(key, call, keep_waiting);
        self.submitted += u64::from(has_succeeded);
        has_succeeded
    }

    /// Gives a [deferred](crate::Sizing::Deferred) call that has not ended its lengths and its memory.
    pub fn resume(&mut self, key: GroupKey, id: OperationId, call: Call, memory: M) {
        self.exec.resume(key, id, call, memory);
        self.flush();
    }

    /// Withdraws a receive, even one that has ended. A message that it has taken goes to the next receive,
    /// and the operation ends once that no longer needs its memory. Any other operation is left as it is.
    pub fn withdraw(&mut self, key: GroupKey, id: OperationId) {
        self.supervisor.withdraw(key, id, &mut self.exec);
        self.flush();
    }

    /// Starts the timer of a message whose deadline is [lazy](crate::Message::lazy_deadline).
    pub fn start_deadline(&mut self, id: OperationId, now: Instant) {
        self.set_time(now);
        self.supervisor.start_deadline(id);
    }

    /// Whether an operation is a message that no other rank is counting on.
    pub fn is_unmatched(&self, key: GroupKey, id: OperationId) -> bool {
        self.exec.is_unmatched(key, id)
    }

    /// Has [`next_report`](Self::next_report) return `report_as` once, when an operation has ended.
    pub fn watch(&mut self, id: OperationId, report_as: OperationId) {
        self.supervisor.set_awaited(id, false);
        self.exec.completions_mut().watch(id, report_as);
    }

    /// Notes that the program is waiting for an operation that is being watched. One that is not watched
    /// counts as waited for from its start.
    pub fn note_waiting(&mut self, id: OperationId) {
        self.supervisor.set_awaited(id, true);
    }

    /// The next watched operation to have ended.
    pub fn next_report(&mut self) -> Option<OperationId> {
        self.exec.completions_mut().next_report()
    }

    /// An operation's outcome, if it has ended.
    pub fn peek(&self, id: OperationId) -> Option<&Outcome<M>> {
        self.exec.completions().get(id)
    }

    /// Whether an operation has ended.
    pub fn has_ended(&self, id: OperationId) -> bool {
        self.peek(id).is_some()
    }

    /// Claims an operation's outcome for the program, if it has ended. The id may then be given out again.
    pub fn outcome(&mut self, id: OperationId) -> Option<Outcome<M>> {
        self.discard(id).inspect(|outcome| self.supervisor.note_result(&outcome.result))
    }

    /// Claims the outcome of an operation whose result nobody will read.
    pub fn discard(&mut self, id: OperationId) -> Option<Outcome<M>> {
        self.exec.completions_mut().claim(id)
    }

    /// Declares long work, in all of this rank's groups. Nothing is sent until a rank asks.
    pub fn begin_busy(&mut self, label: &str) -> BusyKey {
        self.supervisor.cx.busy().begin(label)
    }

    /// Ends that work. The deadlines of the ranks that wait for this one run from now.
    pub fn end_busy(&mut self, key: BusyKey, now: Instant) {
        self.supervisor.cx.busy().end(key, now);
    }

    // Driving

    /// The peers whose links have a connection, and what each connection is made of.
    pub fn links(&self) -> &[(u32, Medium)] {
        self.exec.links().connected()
    }

    /// A link's connection to sleep on, and whether the link has anything to write.
    pub fn readiness(&mut self, peer: u32) -> Option<(&mut dyn Readiness, bool)> {
        self.exec.links_mut().readiness(peer)
    }

    /// Reads the link to `peer` once, then writes what there is to write. Returns whether any byte moved.
    pub fn pump(&mut self, peer: u32, now: Instant) -> bool {
        self.set_time(now);
        let has_read = self.exec.read(peer);
        if has_read {
            self.supervisor.note_traffic();
        }
        has_read | self.flush()
    }

    /// Moves the chunks that can be moved in the region, and returns whether another call may get further.
    #[inline]
    pub fn pump_region(&mut self, now: Instant) -> bool {
        self.exec.is_polling() && {
            self.set_time(now);
            self.exec.poll_region() | self.flush()
        }
    }

    /// Must be called before sleeping. Returns true if there is work to do in the region instead.
    pub fn arm_region(&mut self) -> bool {
        self.exec.is_polling() && self.exec.arm_region() | self.flush()
    }

    /// What the ranks of this host ring to wake this one.
    pub fn doorbell(&self) -> Option<&dyn Doorbell> {
        self.exec.doorbell()
    }

    /// Sends the acknowledgements that were put off. The driver calls this when it has pumped every link, and no
    /// byte has moved. Returns whether any has now.
    #[inline]
    pub fn idle(&mut self) -> bool {
        self.exec.links_mut().acknowledge_owed();
        self.exec.links().has_dirty() && self.flush()
    }

    /// Goes on with the operations that were waiting for their memory.
    pub fn poll_memory(&mut self) {
        self.exec.poll_memory();
        self.flush();
    }

    /// Takes what the control plane reports.
    pub fn handle(&mut self, event: Event, now: Instant) {
        self.set_time(now);
        self.supervisor.on_control_event(event, &mut self.exec);
        self.flush();
    }

    /// The next thing that the control plane should do.
    #[inline]
    pub fn request(&mut self) -> Option<Request> {
        let link = self.exec.links_mut().next_wanted();
        link.map(|peer| Request::Link { peer, generation: 0 })
            .or_else(|| self.supervisor.cx.next_request())
    }

    /// When [`tick`](Self::tick) should next be called.
    pub fn next_tick(&self) -> Option<Instant> {
        self.supervisor.next_tick()
    }

    /// Acts on the passing of time.
    pub fn tick(&mut self, now: Instant) {
        self.set_time(now);
        self.supervisor.tick(&mut self.exec);
        self.flush();
    }

    /// What should be logged as warnings. They arise in [`tick`](Self::tick).
    pub fn take_warnings(&mut self) -> Vec<String> {
        self.supervisor.cx.take_warnings()
    }

    // Leaving

    /// The failure that this rank's program was told of, unless it has gone on since.
    pub fn cause(&self) -> Option<&Fault> {
        self.supervisor.exit_cause()
    }

    /// Says goodbye on every link, now and as connections arrive. A link closes once its goodbye has been
    /// acknowledged, and until then it is among the [open ones](Self::open_links).
    pub fn leave(&mut self, now: Instant) {
        self.set_time(now);
        self.supervisor.leave(&mut self.exec);
        self.flush();
    }

    /// The peers whose links have had a connection, and are not closed.
    pub fn open_links(&self) -> impl Iterator<Item = u32> {
        self.exec.links().open()
    }

    /// Closes the links that are left, with no more waiting.
    pub fn hang_up(&mut self) {
        self.supervisor.hang_up(&mut self.exec);
    }

    /// Drops every connection, so that no adapter touches an operation's memory and the peers see the links
    /// end. It relies on no other state, and so may follow a panic. The engine must not be used afterwards.
    /// Returns what the peers should be told.
    pub fn halt(&mut self) -> Fault {
        std::mem::take(self.exec.links_mut());
        self.supervisor.panic_fault()
    }

    // Counters

    /// How many operations have been started.
    pub fn submitted(&self) -> u64 {
        self.submitted
    }

    /// How many of a group's operations have not ended.
    pub fn in_progress(&self, key: GroupKey) -> usize {
        self.exec.view(key).waits().count()
    }

    /// Whether every operation has ended and been claimed.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.exec.completions().is_empty()
    }

    /// How many operations have ended.
    pub fn ended(&self) -> u64 {
        self.exec.completions().ended()
    }

    /// What each link's rails have carried, in order of peer.
    pub fn traffic(&self) -> Vec<(u32, Traffic)> {
        self.exec.traffic()
    }

    /// Has reductions timed by this clock, or not at all. Returns how long the timed ones have taken so far.
    pub fn time_reductions(&mut self, clock: Option<fn() -> Instant>) -> Duration {
        self.exec.reductions().set_clock(clock)
    }

    #[inline]
    fn set_time(&mut self, now: Instant) {
        self.exec.set_time(now);
        self.supervisor.cx.set_time(now);
    }

    #[inline]
    fn flush(&mut self) -> bool {
        self.supervisor.flush(&mut self.exec)
    }
}
