//! The supervisor's interface: the life of groups and operations, and the events that it passes to its parts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, RankSet, codec};
use ringway_collectives::choice::Shape;
use ringway_control::Roster;
use ringway_control::plane;
use ringway_transport::link::GroupId;

use super::context::{Context, GRACE, INQUIRY_AFTER};
use super::exit_cause::ExitCause;
use super::group::Health;
use super::groups::GroupMonitors;
use super::links::LinkMonitor;
use super::notice::Notice;
use super::peers::Gone;
use super::shrink::message::Decision;
use super::shrink::shrinks::{self, Shrinks};
use super::silence::SilenceMonitor;
use super::survey::{self, Survey};
use super::timers::{Mode, Timer};
use crate::exec::{ExecEvent, Executor, Found};
use crate::memory::Memory;
use crate::operation::{GroupKey, Operation, OperationId, Origin};
use crate::signature::Signature;
use crate::status::Activity;

pub struct Supervisor {
    pub(crate) cx: Context,
    groups: GroupMonitors,
    links: LinkMonitor,
    silence: SilenceMonitor,
    shrinks: Shrinks,
    survey: Survey,
    cause: ExitCause,
    /// When a peer last said that it is blocked on a message, or on a call that this rank has not made.
    blocked_peer: Option<Instant>,
}

impl Supervisor {
    pub fn new(me: u32, roster: Arc<Roster>, dead_after: Option<Duration>, now: Instant) -> Self {
        let (groups, links, silence, shrinks, survey, cause, blocked_peer) = Default::default();
        let cx = Context::new(me, roster, dead_after, now);
        Self { cx, groups, links, silence, shrinks, survey, cause, blocked_peer }
    }

    pub fn open<M: Memory>(
        &mut self,
        origin: Origin,
        members: Arc<[u32]>,
        rank: u32,
        shape: Shape,
        exec: &mut Executor<M>,
    ) -> GroupKey {
        let key = exec.open(origin, members, rank, shape);
        self.cause.note_new_group(self.cx.now);
        self.shrinks.open(key, exec.view(key).id(), origin);
        self.groups.open(key, exec, &mut self.cx);
        key
    }

    /// Submits an operation and starts its timer. It fails the group if the operation cannot complete.
    #[inline]
    pub fn submit<M: Memory>(
        &mut self,
        key: GroupKey,
        operation: Operation,
        memory: M,
        exec: &mut Executor<M>,
    ) -> OperationId {
        let (timeout, mode) = match &operation {
            Operation::Collective(call) if call.lazy_deadline => {
                (call.timeout, Mode::SinceLastCall)
            }
            Operation::Collective(call) => (call.timeout, Mode::Running),
            Operation::Send(message) | Operation::Receive(message) => (
                message.timeout,
                if message.lazy_deadline { Mode::NotStarted } else { Mode::Running },
            ),
            Operation::Refused(_) => (None, Mode::Running),
        };
        self.shrinks.interrupt(key, &mut self.groups, exec, &mut self.cx);
        if self.cx.is_troubled() {
            self.admit(key, &operation, exec);
        }
        let id = exec.submit(key, operation, memory);
        self.cx.timers.set(id, Timer::new(self.cx.now, timeout, mode));
        self.cx.tick_for(timeout);
        if exec.view(key).cancelled().is_some() {
            self.handle_events(exec);
            self.groups.get_mut(key).end_cancelled(timeout, exec, &self.cx);
        }
        id
    }

    /// Whether a call in this group that succeeds at once would be no concern of the supervisor's.
    #[inline]
    pub fn is_unconcerned(&self, key: GroupKey) -> bool {
        self.shrinks.are_none_under_way()
            && self.cause.get().is_none()
            && (!self.cx.is_troubled() || self.first_cause(key).is_none())
    }

    /// Fails the group if a member's departure would keep `operation` from completing.
    #[cold]
    fn admit(&mut self, key: GroupKey, operation: &Operation, exec: &mut Executor<impl Memory>) {
        let departures = self.groups.get_mut(key).departures();
        let Err(fault) = departures.check_next(operation, &exec.view(key), self.cx.now) else {
            return;
        };
        // If the member made a different call before it went, that is the first cause.
        if let Operation::Collective(call) = operation {
            exec.compare_next(key, call);
        }
        self.handle_events(exec);
        self.groups.get_mut(key).fail_for_departure(fault, exec, &mut self.cx);
    }

    pub fn withdraw(&mut self, key: GroupKey, id: OperationId, exec: &mut Executor<impl Memory>) {
        // A receive that has ended is in progress again while its message is saved.
        if exec.completions().get(id).is_some() {
            let timer = self.cx.timers.get_mut(id);
            timer.restart(self.cx.now, timer.mode());
        }
        if !self.groups.get(key).is_retired() {
            exec.withdraw(key, id);
        }
    }

    /// Starts the timer of a message whose deadline is lazy, unless it is running.
    pub fn start_deadline(&mut self, id: OperationId) {
        let timer = self.cx.timers.get_mut(id);
        if timer.mode() == Mode::NotStarted {
            timer.restart(self.cx.now, Mode::Running);
            let timeout = timer.timeout();
            self.cx.tick_for(timeout);
        }
    }

    #[inline]
    pub fn set_awaited(&mut self, id: OperationId, awaited: bool) {
        self.cx.timers.get_mut(id).set_awaited(awaited);
    }

    /// Notes a result that the program is being given.
    #[inline]
    pub fn note_result(&mut self, result: &Result<(), Fault>) {
        self.cause.note_result(result, &mut self.cx);
    }

    pub fn exit_cause(&self) -> Option<&Fault> {
        self.cause.get()
    }

    pub fn first_cause(&self, key: GroupKey) -> Option<&Fault> {
        self.groups.get(key).first_cause()
    }

    pub fn abort(&mut self, key: GroupKey, fault: Fault, exec: &mut Executor<impl Memory>) {
        let monitor = self.groups.get_mut(key);
        monitor.fail_and_announce(fault, exec, &mut self.cx);
        monitor.end_mismatch_check(None, exec, &mut self.cx);
    }

    pub fn shrink<M: Memory>(
        &mut self,
        key: GroupKey,
        timeout: Option<Duration>,
        has_formed: bool,
        memory: M,
        exec: &mut Executor<M>,
    ) -> OperationId {
        self.abort(key, shrinks::cause(key, self.cx.me, &self.groups, &self.cx), exec);
        let id = exec.completions_mut().issue();
        exec.completions_mut().park(id, 0, memory);
        self.cx.timers.set(id, Timer::new(self.cx.now, None, Mode::Running));
        self.cause.recover(self.groups.get(key).failure(), &mut self.cx);
        self.shrinks.join(key, (id, timeout, has_formed), &mut self.groups, exec, &mut self.cx);
        id
    }

    pub fn give_up(&mut self, key: GroupKey) {
        self.groups
            .get(key)
            .failure()
            .inspect(|&fault| self.cause.set(fault.clone(), &mut self.cx));
    }

    pub fn decision(&self, key: GroupKey) -> Option<&Decision> {
        self.shrinks.decision(key)
    }

    /// Other ranks count on the operations that were started, so closing waits for them until their own deadlines.
    pub fn begin_closing(&mut self, key: GroupKey, exec: &Executor<impl Memory>) {
        self.groups.get_mut(key).begin_closing(self.cx.now);
        for (id, _) in exec.view(key).waits().filter(|&(id, _)| !exec.is_unmatched(key, id)) {
            self.set_awaited(id, true);
            self.start_deadline(id);
        }
    }

    /// That wait is likely to be futile if this rank is leaving after a failure, or if a peer is blocked on
    /// something that this rank will never do.
    pub fn should_abandon_closing(
        &self,
        key: GroupKey,
        now: Instant,
        exec: &Executor<impl Memory>,
    ) -> bool {
        let blocks_a_peer = self.blocked_peer.is_some_and(|told| now < told + 3 * INQUIRY_AFTER);
        (blocks_a_peer || self.cause.get().is_some())
            && self.groups.get(key).is_stuck_closing(&exec.view(key), now)
    }

    pub fn retire(
        &mut self,
        key: GroupKey,
        panicking: bool,
        exec: &mut Executor<impl Memory>,
    ) -> Health {
        let closed = Fault::new(FaultKind::Closed, "the group was closed during a call");
        self.shrinks.abandon(key, closed.clone(), exec, &mut self.cx);
        // A panic after a failure is most likely an `unwrap`, and the goodbye passes that failure on.
        let panicked = panicking && self.cause.get().is_none();
        self.groups.get_mut(key).retire(closed, panicked, exec, &mut self.cx)
    }

    pub fn close(&mut self, key: GroupKey, exec: &mut Executor<impl Memory>) -> Option<Fault> {
        exec.inspect_region();
        self.handle_events(exec);
        let (id, monitor) = (exec.view(key).id(), self.groups.get_mut(key));
        let failure = monitor.first_cause().or(self.links.unacknowledged()).cloned();
        monitor.fail(Fault::new(FaultKind::Closed, "the group was closed"), exec, &self.cx);
        self.cause.note_closing(id);
        self.shrinks.close(key, id);
        self.groups.remove(key);
        exec.close(key);
        failure
    }

    pub fn leave(&mut self, exec: &mut Executor<impl Memory>) {
        self.cause.get().cloned().into_iter().for_each(|cause| self.cause.set(cause, &mut self.cx));
        exec.leave_region();
        self.links.leave(&encode_cause(self.cause.get()), exec, &mut self.cx);
    }

    pub fn hang_up(&mut self, exec: &mut Executor<impl Memory>) {
        for peer in Vec::from_iter(exec.links().open()) {
            self.links.close(peer, Gone::Left, Duration::ZERO, exec, &mut self.cx);
        }
    }

    /// What the peers are told when this rank's engine has panicked.
    pub fn panic_fault(&self) -> Fault {
        let text = format!("{} has stopped after a panic within ringway", self.cx.my_name());
        let fault = Fault::new(FaultKind::RankLost, text).blaming(self.cx.me);
        fault.note("see that rank's own output, and please report it")
    }

    #[inline]
    pub fn next_tick(&self) -> Option<Instant> {
        match (self.cx.next_tick(), self.silence.next_tick()) {
            (Some(one), Some(other)) => Some(one.min(other)),
            (one, other) => one.or(other),
        }
    }

    /// Notes that some link has read bytes, or has some to write.
    #[inline]
    pub fn note_traffic(&mut self) {
        self.silence.note_traffic(self.cx.now);
    }

    pub fn tick(&mut self, exec: &mut Executor<impl Memory>) {
        self.silence.tick(&self.links, exec, &mut self.cx);
        // The rest takes time in proportion to the number of operations, so it keeps its own, slower pace.
        if self.cx.next_tick().is_none_or(|due| self.cx.now < due) {
            return;
        }
        self.cx.begin_tick();
        if exec.inspect_region() {
            self.handle_events(exec);
        }
        // Only a write shows whether an adapter has finished with cancelled frames.
        let reads_cancelled = exec.links().reads_cancelled();
        if reads_cancelled {
            exec.links()
                .connected()
                .to_vec()
                .iter()
                .for_each(|link| exec.links_mut().mark_dirty(link.0));
            self.flush(exec);
        }
        if reads_cancelled || self.cx.is_troubled() {
            self.links.check_overdue(exec, &mut self.cx);
        }
        self.groups.tick(exec, &mut self.cx);
        self.shrinks.tick(exec, &mut self.cx);
        self.survey.tick(&self.cx);
    }

    /// Acts on the executor's events, and has it write. Returns whether any byte moved.
    #[inline]
    pub fn flush(&mut self, exec: &mut Executor<impl Memory>) -> bool {
        let mut moved = false;
        loop {
            if exec.has_events() {
                self.handle_events(exec);
            }
            if exec.links().has_dirty() {
                self.note_traffic();
            }
            moved |= exec.flush();
            if !exec.has_events() {
                return moved;
            }
        }
    }

    /// Acts on all that the executor has reported.
    #[cold]
    fn handle_events(&mut self, exec: &mut Executor<impl Memory>) {
        while let Some(event) = exec.next_event() {
            self.on_event(event, exec);
        }
    }

    fn on_event(&mut self, event: ExecEvent, exec: &mut Executor<impl Memory>) {
        let Self { cx, groups, links, .. } = self;
        let decode_cause =
            |bytes: &[u8], cx: &Context| codec::decode(bytes).ok().map(|fault| trusted(fault, cx));
        match event {
            ExecEvent::Stopped(key, error) => groups.get_mut(key).on_error(error, exec, cx),
            ExecEvent::GroupClosed { peer, group, cause } => {
                if let Some(key) = exec.key(group) {
                    groups.get_mut(key).departures().note_closed(
                        peer,
                        decode_cause(&cause, cx),
                        cx,
                    );
                }
            }
            ExecEvent::Goodbye { peer, cause } => {
                cx.peers.set_cause(peer, decode_cause(&cause, cx));
                links.on_goodbye(peer, exec, cx);
            }
            ExecEvent::GoodbyeAcknowledged(peer) => links.close(peer, Gone::Left, GRACE, exec, cx),
            ExecEvent::LinkFailed(peer, error) => links.failed(peer, error, exec, cx),
        }
    }

    /// Acts on what the control plane reports.
    pub fn on_control_event(&mut self, event: plane::Event, exec: &mut Executor<impl Memory>) {
        let Self { cx, links, .. } = self;
        match event {
            plane::Event::Linked { peer, generation, connection, relays } => {
                if links.connected((peer, generation), connection, relays, exec, cx) {
                    self.silence.connected(peer, cx.now);
                    if links.is_leaving() {
                        exec.links_mut().send_goodbye(peer, encode_cause(self.cause.get()));
                    }
                }
            }
            plane::Event::Unreachable { peer, generation, fault } => links.unreachable(
                (peer, generation),
                fault,
                self.silence.is_long_silent(peer),
                exec,
                cx,
            ),
            // An open link still holds data to read, and ends in a goodbye of its own.
            plane::Event::Left { peer, .. } if exec.links().is_connected(peer) => {
                cx.peers.set_ended_at(peer, cx.now);
                cx.note_trouble();
            }
            plane::Event::Left { peer, cause } => {
                cx.peers.set_cause(peer, cx.peers.cause(peer).cloned().or(cause));
                links.close(peer, Gone::Left, GRACE, exec, cx);
            }
            plane::Event::Lost { peer, fault } => self.on_death(peer, fault, exec),
            plane::Event::LostTogether { ranks, cause } => {
                self.on_lost_together(ranks, cause, exec)
            }
            plane::Event::JobFailed(fault) => {
                let topic = cx.fresh_topic();
                cx.flood(topic, &Notice::JobFailed(fault.clone()));
                self.on_death(self.cx.me, fault, exec);
            }
            plane::Event::Exited(ranks) => {
                cx.peers.note_exits(&ranks);
                self.shrinks.on_exits(exec, cx);
            }
            plane::Event::Status(client) => {
                let own = self.activity(exec);
                self.survey.serve(client, own, &mut self.cx);
            }
            plane::Event::Notice { from, notice } => {
                codec::decode(&notice)
                    .into_iter()
                    .for_each(|notice| self.on_notice(from, notice, exec));
            }
        }
    }

    /// Nothing more is sent to a rank that has died, but what it sent is read for as long as that arrives.
    fn on_death(&mut self, rank: u32, death: Fault, exec: &mut Executor<impl Memory>) {
        self.links.avoid_relay(rank, exec, &mut self.cx);
        // The last bytes may have come while this rank was not looking.
        exec.read(rank);
        self.flush(exec);
        let cx = &mut self.cx;
        if exec.links().is_connected(rank) {
            exec.links_mut().stop_sending(rank);
            cx.peers.set_gone(rank, Gone::Dead(death), cx.now);
            cx.peers.set_ended_at(rank, cx.now);
            cx.note_trouble();
        } else {
            self.links.close(rank, Gone::Dead(death), Duration::ZERO, exec, cx);
        }
        self.groups.on_death(rank, exec, cx);
    }

    /// This takes no time or memory for a rank that this one has had no dealings with.
    fn on_lost_together(&mut self, ranks: RankSet, cause: Fault, exec: &mut Executor<impl Memory>) {
        let peers = exec.links().iter().map(|(peer, _)| peer).chain(self.links.relays());
        let roster = Arc::clone(&self.cx.roster);
        let locals =
            ranks.iter().filter(|&rank| roster.are_local(rank, self.cx.me)).collect::<Vec<_>>();
        let known: RankSet = peers.chain(locals).filter(|&peer| ranks.contains(peer)).collect();
        known.iter().for_each(|peer| self.on_death(peer, roster.lost_with(peer, &cause), exec));
        self.cx.peers.set_lost_together(ranks, cause, self.cx.now);
        self.cx.note_trouble();
        self.groups.on_lost_together(exec, &mut self.cx);
    }

    fn on_notice(&mut self, from: u32, notice: Notice, exec: &mut Executor<impl Memory>) {
        let Self { cx, groups, links, .. } = self;
        match notice {
            Notice::Waiting { group, call, blocked } => {
                self.on_waiting(from, group, call, blocked, exec)
            }
            Notice::Stalled(offsets) => {
                // The bytes that the peer is waiting on may have come while this rank was not looking.
                exec.read(from);
                self.flush(exec);
                self.silence.on_stalled(from, offsets, exec, &mut self.cx);
            }
            Notice::LinkClosed(fault) => {
                links.on_closed(from, fault.map(|fault| trusted(fault, cx)), exec, cx)
            }
            Notice::ClosedEarly { group, call, why } => {
                exec.key(group).inspect(|&key| {
                    groups.get_mut(key).departures().note_closed_early(from, call, &why)
                });
            }
            Notice::Failed { group, fault, completed } => {
                match (exec.key(group), trusted(fault, cx)) {
                    (Some(key), fault) => {
                        groups.get_mut(key).on_failure(fault, completed, exec, cx)
                    }
                    (None, fault) => groups.keep_foreign_failure(group, fault, completed),
                }
            }
            Notice::JobFailed(fault) => {
                let (me, fault) = (cx.me, trusted(fault, cx));
                self.on_death(me, fault, exec);
            }
            Notice::AskProgress { topic, whom, group, call } if whom.contains(cx.me) => {
                let progress = groups.progress(exec.key(group), call, exec, cx);
                cx.reply(topic, &Notice::Progress { topic, group, progress });
                exec.key(group).inspect(|&key| groups.get_mut(key).note_asked(call, cx.now));
            }
            Notice::AskProgress { .. } => {}
            Notice::Progress { topic, group, progress } => {
                exec.key(group)
                    .inspect(|&key| groups.get_mut(key).on_progress(from, topic, progress, cx));
            }
            Notice::Report { group, report } => {
                let report = report.sanitized(cx.roster.size());
                exec.key(group)
                    .inspect(|&key| groups.get_mut(key).on_report(report, &exec.view(key), cx));
            }
            Notice::AskActivity { topic } => {
                let activity = self.activity(exec);
                self.cx.reply(topic, &Notice::Activity { topic, activity });
            }
            Notice::Activity { topic, activity } => {
                self.survey.on_answer(from, topic, activity, cx)
            }
            Notice::Shrink { group, message, cause } => {
                let cause = cause.map(|cause| trusted(cause, cx));
                self.shrinks.on_message(from, group, (message, cause), groups, exec, cx)
            }
        }
    }

    /// Takes a peer's word that it waits for this rank in a group: in `call`, or for a message.
    fn on_waiting(
        &mut self,
        peer: u32,
        id: GroupId,
        call: Option<(u64, Signature)>,
        blocked: bool,
        exec: &mut Executor<impl Memory>,
    ) {
        let made = exec.key(id).map_or(0, |key| exec.view(key).calls().made());
        if blocked && call.is_none_or(|(call, _)| call >= made) {
            self.blocked_peer = Some(self.cx.now);
        }
        match exec.find(id) {
            Found::Key(key) => {
                call.inspect(|&call| {
                    self.groups.get_mut(key).on_waiting(peer, call, exec, &mut self.cx)
                });
                self.handle_events(exec);
                // The flood of a failure can miss ranks while others are coming and going.
                let notice = self.groups.get_mut(key).failure_notice(&exec.view(key));
                notice.inspect(|notice| self.cx.tell(peer, notice));
            }
            // The answer goes over the link, so that it cannot overtake this rank's last data.
            Found::Closed if !self.links.is_leaving() => {
                exec.links_mut().send_closed(peer, id, encode_cause(self.cause.of_closing(id)));
            }
            Found::Closed | Found::TooMany => {}
        }
    }

    fn activity(&self, exec: &Executor<impl Memory>) -> Activity {
        let reports = self.groups.iter().filter_map(|(key, monitor)| {
            survey::report(
                &exec.view(key),
                monitor.first_cause(),
                self.shrinks.waiting(key),
                &self.cx,
            )
        });
        survey::activity(reports.collect(), exec.traffic(), &self.cx)
    }
}

/// A peer's fault, made safe to use and to print.
fn trusted(fault: Fault, cx: &Context) -> Fault {
    fault.sanitized().within(cx.roster.size())
}

/// The payload of a frame that closes a group or a link after a failure.
fn encode_cause(cause: Option<&Fault>) -> Vec<u8> {
    cause.map(|fault| codec::encode(&fault.clone().sanitized())).unwrap_or_default()
}
