//! The executor's interface: starting operations, moving their bytes, and stopping groups.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use ringway_base::Fault;
use ringway_collectives::choice::{Shape, Tuning};
use ringway_transport::connection::{Connection, Medium};
use ringway_transport::link::{Fate, GroupId, LONG_HEADER_BYTES, Traffic};

use super::completions::Completions;
use super::event::ExecEvent;
use super::groups::{Found, Groups};
use super::inbox;
use super::links::{Links, Payload};
use super::resources::{Resources, Stopwatch};
use super::view::GroupView;
use crate::memory::Memory;
use crate::operation::{Call, GroupKey, Operation, OperationId, Origin};
use crate::signature::Signature;

const CACHE_LINE_BYTES: usize = 64;
/// How long a rank that keeps moving bytes may put an acknowledgement off.
const LONGEST_ACK_DELAY: Duration = Duration::from_millis(2);

pub struct Executor<M> {
    pub(super) res: Resources<M>,
    pub(super) groups: Groups<M>,
    /// The region's activity when its slots were last searched for parked groups.
    pub(super) activity: u64,
    /// What every link is read into, unless it can be read into place.
    spare: Box<[u8]>,
    /// Scratch for the frames that one write finished, with their lengths.
    written: Vec<(Payload, usize, Fate)>,
    /// Operations that have failed, but whose memory an adapter may still be reading.
    quarantined: Vec<(OperationId, Fault)>,
    /// How many operations had ended at the last flush.
    ended: u64,
}

impl<M: Memory> Executor<M> {
    pub fn new(me: u32, ranks: u32, tuning: Tuning, waker: Waker, now: Instant) -> Self {
        let (links, completions) = (Links::new(ranks, tuning.segment_bytes), Completions::new());
        let (region, polling, parked, must_poll, fan_in, arena, events, scratch, reductions) =
            Default::default();
        Self {
            res: Resources {
                links,
                region,
                polling,
                parked,
                must_poll,
                fan_in,
                arena,
                completions,
                events,
                scratch,
                reductions,
                me,
                tuning,
                waker,
                now,
            },
            groups: Groups::new(),
            activity: 0,
            spare: vec![0; tuning.segment_bytes + LONG_HEADER_BYTES + CACHE_LINE_BYTES].into(),
            written: Vec::new(),
            quarantined: Vec::new(),
            ended: 0,
        }
    }

    pub fn set_time(&mut self, now: Instant) {
        self.res.now = now;
    }

    pub fn has_events(&self) -> bool {
        !self.res.events.is_empty()
    }

    pub fn next_event(&mut self) -> Option<ExecEvent> {
        self.res.events.pop_front()
    }

    pub fn links(&self) -> &Links {
        &self.res.links
    }

    pub fn links_mut(&mut self) -> &mut Links {
        &mut self.res.links
    }

    /// What has been exchanged with each peer, in order. What went through the region counts as a rail of the link.
    pub fn traffic(&self) -> Vec<(u32, Traffic)> {
        let mut all = BTreeMap::from_iter(
            self.res.links.iter().filter_map(|(peer, link)| Some((peer, link.traffic()?))),
        );
        for (peer, shared) in self.res.region.iter().flat_map(|region| region.traffic()) {
            let rails = &mut all.entry(peer).or_default().rails;
            match rails.iter_mut().find(|rail| rail.medium == Medium::Shm) {
                Some(rail) => {
                    (rail.sent, rail.received) =
                        (rail.sent + shared.sent, rail.received + shared.received)
                }
                None => rails.push(shared),
            }
        }
        all.into_iter().collect()
    }

    pub fn completions(&self) -> &Completions<M> {
        &self.res.completions
    }

    pub fn completions_mut(&mut self) -> &mut Completions<M> {
        &mut self.res.completions
    }

    pub fn reductions(&mut self) -> &mut Stopwatch {
        &mut self.res.reductions
    }

    #[inline]
    pub fn view(&self, key: GroupKey) -> GroupView<'_, M> {
        GroupView::new(self.groups.get(key), &self.res.links, self.res.region.as_ref())
    }

    /// The key of a group that this rank or a peer has begun to use, and that is not closed.
    pub fn key(&self, id: GroupId) -> Option<GroupKey> {
        self.groups.key(id)
    }

    /// Looks a group up, and gives it a key if this rank has yet to make it.
    pub fn find(&mut self, id: GroupId) -> Found {
        self.groups.find(id)
    }

    pub fn open(
        &mut self,
        origin: Origin,
        members: Arc<[u32]>,
        rank: u32,
        shape: Shape,
    ) -> GroupKey {
        let key = self.groups.make(origin, &members);
        self.groups.get_mut(key).join(members, rank, shape, self.res.tuning.segment_bytes);
        key
    }

    /// Forgets a group that has stopped and has no operations left.
    pub fn close(&mut self, key: GroupKey) {
        self.groups.remove(key);
        self.res.polling.retain(|&polling| polling != key);
        self.res.parked.remove(&key);
    }

    /// Starts an operation. Its frames are only queued, until [`flush`](Self::flush).
    #[inline]
    pub fn submit(&mut self, key: GroupKey, operation: Operation, memory: M) -> OperationId {
        let id = self.res.completions.issue();
        self.groups.check(key, self.groups.get(key).check_limit(), &mut self.res);
        let result = self.groups.get_mut(key).submit(id, operation, memory, &mut self.res);
        self.groups.check(key, result, &mut self.res);
        id
    }

    /// Gives a deferred call its lengths and its memory.
    pub fn resume(&mut self, key: GroupKey, id: OperationId, call: Call, memory: M) {
        self.groups.run(key, &mut self.res, |group, res| {
            group.act(res, |collectives, _, io| collectives.resume(id, call, memory, io))
        });
    }

    pub fn withdraw(&mut self, key: GroupKey, id: OperationId) {
        self.groups.run(key, &mut self.res, |group, res| {
            group.act(res, |_, messages, io| messages.withdraw(id, io))
        });
    }

    /// Goes on with the operations that were waiting for their memory.
    pub fn poll_memory(&mut self) {
        for key in self.groups.keys() {
            self.groups.run(key, &mut self.res, |group, res| {
                group.act(res, |collectives, messages, io| {
                    collectives.poll_memory(io).and_then(|()| messages.poll_memory(io))
                })
            });
        }
    }

    /// Compares a peer's call with this rank's of the same number, and stops the group if they differ.
    pub fn compare(&mut self, key: GroupKey, peer: u32, call: u64, theirs: Signature) -> bool {
        let result = self.groups.get(key).collectives().compare(peer, call, theirs);
        self.groups.check(key, result, &mut self.res).is_some()
    }

    /// Compares a call that is about to be submitted with the frames that have come ahead of it.
    pub fn compare_next(&mut self, key: GroupKey, call: &Call) {
        let group = self.groups.get(key);
        self.groups.check(
            key,
            group.collectives().compare_next(call, group.flow(), self.res.region.as_ref()),
            &mut self.res,
        );
    }

    /// Whether no other rank is counting on an operation. It is then a receive that no message has matched,
    /// or a message to this rank itself that no receive has.
    pub fn is_unmatched(&self, key: GroupKey, id: OperationId) -> bool {
        let transfer = self.res.completions.transfer(id);
        let message = transfer.and_then(|transfer| self.groups.get(key).messages().get(transfer));
        message.is_some_and(|one| !one.matched && (one.receiving || one.peer == Some(self.res.me)))
    }

    /// Ends a receive that no message has matched. The group goes on.
    pub fn fail_receive(&mut self, key: GroupKey, id: OperationId, fault: Fault) {
        if let Some(transfer) = self.res.completions.transfer(id) {
            self.groups.get_mut(key).messages_mut().end(
                transfer,
                Err(fault),
                &mut self.res.completions,
            );
        }
    }

    /// Stops a group: its queued frames are cancelled, and later ones for it are discarded. Its operations,
    /// and any later ones, wait for [`fail_cancelled`](Self::fail_cancelled).
    pub fn stop(&mut self, key: GroupKey) {
        self.groups.stop(key, &mut self.res);
    }

    /// Ends the operations of a group that has stopped, as soon as no adapter can be reading their memory.
    pub fn fail_cancelled(&mut self, key: GroupKey, fault: &Fault) {
        let cancelled = self.groups.get_mut(key).take_cancelled();
        self.quarantined.extend(cancelled.into_iter().map(|id| (id, fault.clone())));
        self.release_quarantined();
    }

    /// Moves the link to `peer` to a new connection, and returns whether the link took it.
    pub fn attach(
        &mut self,
        peer: u32,
        connection: Box<dyn Connection>,
        generation: u32,
        relayed: bool,
    ) -> bool {
        let attached = self.res.links.attach(peer, connection, generation, relayed);
        self.release_quarantined();
        attached
    }

    /// Drops the connection to `peer`. The link's frames wait for the next.
    pub fn disconnect(&mut self, peer: u32) {
        self.res.links.disconnect(peer);
        self.release_quarantined();
    }

    /// Closes the link to `peer` for good. If the peer `has_ended`, the frames that were written count as sent: it
    /// may have read them and exited before its acknowledgement got out.
    pub fn close_link(&mut self, peer: u32, has_ended: bool) {
        let note =
            |payload, len, fate| self.written.extend(has_ended.then_some((payload, len, fate)));
        self.res.links.close(peer, &mut self.res.arena, note);
        self.res.region.iter_mut().for_each(|region| region.forget(peer));
        self.count_written();
        self.release_quarantined();
    }

    /// Reads the link to `peer` once, and returns whether anything came of that.
    #[inline]
    pub fn read(&mut self, peer: u32) -> bool {
        let aligned = self.spare.as_ptr().align_offset(CACHE_LINE_BYTES).min(CACHE_LINE_BYTES);
        // The length must not depend on the address, or a simulated job could not be replayed.
        let end = self.spare.len() - CACHE_LINE_BYTES + aligned;
        inbox::read(peer, &mut self.groups, &mut self.res, &mut self.spare[aligned..end])
    }

    /// Writes to the links that have frames, until each is empty or full, or there is an event. Returns
    /// whether anything moved.
    ///
    /// An acknowledgement costs both ranks a system call unless it rides on another frame, so it is put off while
    /// the rank is busy. It goes once an operation ends, since the program may then stay away or exit.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let moved = self.write();
        let ended = self.res.completions.ended();
        let has_ended = std::mem::replace(&mut self.ended, ended) != ended;
        if self
            .res
            .links
            .owing_since()
            .is_some_and(|since| has_ended || self.res.now >= since + LONGEST_ACK_DELAY)
        {
            self.res.links.acknowledge_owed();
            return self.write() | moved;
        }
        moved
    }

    #[inline]
    fn write(&mut self) -> bool {
        let mut moved = false;
        while self.res.events.is_empty()
            && let Some(peer) = self.res.links.pop_dirty()
        {
            let (link, pool) = self.res.links.with_pool(peer);
            // All frames leave the queue before any is acted on, since acting may change the queue.
            let note = |payload, len, fate| self.written.push((payload, len, fate));
            // SAFETY: only an operation's memory can be registered, and `Memory` keeps its bytes in place. A
            // step that overwrites them waits until the link has let go of them. If the group stops instead,
            // its frames are cancelled, and its operations stay quarantined while a link reads cancelled frames.
            #[allow(unsafe_code)]
            let (changed, has_room) = unsafe { link.write(&self.groups, pool, note) };
            if has_room {
                self.res.links.mark_dirty(peer);
            }
            moved |= changed;
            self.count_written();
            self.release_quarantined();
        }
        moved
    }

    #[inline]
    fn count_written(&mut self) {
        self.written.drain(..).for_each(|frame| self.groups.sent(frame, &mut self.res));
    }

    #[inline]
    fn release_quarantined(&mut self) {
        if !self.quarantined.is_empty() && !self.res.links.reads_cancelled() {
            self.quarantined
                .drain(..)
                .for_each(|(id, fault)| self.res.completions.unpark(id, Err(fault)));
        }
    }
}
