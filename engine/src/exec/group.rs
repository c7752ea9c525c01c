//! One group: its collective calls, its messages, and the flow control that the two share.
//!
//! A method that returns an error has found that the group cannot go on. Its caller then stops the group.

use std::sync::Arc;
use std::time::Instant;

use ringway_collectives::choice::Shape;
use ringway_transport::link::{GroupId, Header, Kind};
use ringway_transport::shm::region::Region;

use super::collectives::Collectives;
use super::event::{Error, Result};
use super::flow_control::FlowControl;
use super::links::Route;
use super::members::Members;
use super::messages::Messages;
use super::resources::{Io, Resources};
use crate::memory::Memory;
use crate::operation::{GroupKey, MAX_IN_FLIGHT, Operation, OperationId, Outcome, PlainCall};
use crate::signature::Signature;

pub struct GroupState<M> {
    key: GroupKey,
    collectives: Collectives<M>,
    messages: Messages<M>,
    flow: FlowControl,
    /// When one of its frames last began to arrive, or a chunk or a part of a message moved.
    moved_at: Option<Instant>,
    /// Once it has stopped, the operations that wait to be given its fault.
    cancelled: Option<Vec<OperationId>>,
}

impl<M: Memory> GroupState<M> {
    pub fn new(id: GroupId, key: GroupKey) -> Self {
        let (collectives, messages, flow) =
            (Collectives::new(), Messages::new(), FlowControl::new(id));
        Self { key, collectives, messages, flow, moved_at: None, cancelled: None }
    }

    /// Makes this rank a member.
    pub fn join(&mut self, ranks: Arc<[u32]>, rank: u32, shape: Shape, segment_bytes: usize) {
        self.flow.set_size(ranks.len(), segment_bytes);
        let members = Members::new(ranks, rank);
        self.messages.join(members.order());
        self.collectives.join(members, shape);
    }

    pub fn id(&self) -> GroupId {
        self.flow.group()
    }

    pub fn collectives(&self) -> &Collectives<M> {
        &self.collectives
    }

    pub fn collectives_mut(&mut self) -> &mut Collectives<M> {
        &mut self.collectives
    }

    pub fn messages(&self) -> &Messages<M> {
        &self.messages
    }

    pub fn messages_mut(&mut self) -> &mut Messages<M> {
        &mut self.messages
    }

    pub fn flow(&self) -> &FlowControl {
        &self.flow
    }

    #[inline]
    pub fn check_limit(&self) -> Result {
        let in_progress = self.collectives.calls().in_progress() + self.messages.len();
        if in_progress < MAX_IN_FLIGHT { Ok(()) } else { Err(Error::TooManyOperations) }
    }

    pub fn moved_at(&self) -> Option<Instant> {
        self.moved_at
    }

    /// `None` unless the group has stopped.
    pub fn cancelled(&self) -> Option<&[OperationId]> {
        self.cancelled.as_deref()
    }

    pub fn take_cancelled(&mut self) -> Vec<OperationId> {
        self.cancelled.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Lets `act` work on the collectives or the messages, and then does all that needs no peer.
    #[inline]
    pub fn act(
        &mut self,
        res: &mut Resources<M>,
        act: impl FnOnce(&mut Collectives<M>, &mut Messages<M>, &mut Io<M>) -> Result,
    ) -> Result {
        let io = &mut Io { group: self.key, flow: &mut self.flow, res };
        act(&mut self.collectives, &mut self.messages, io)?;
        self.collectives.advance(io)?;
        io.flow.send_updates(&mut io.res.links);
        Ok(())
    }

    #[inline]
    pub fn submit(
        &mut self,
        id: OperationId,
        operation: Operation,
        memory: M,
        res: &mut Resources<M>,
    ) -> Result {
        match (operation, &mut self.cancelled) {
            (Operation::Refused(why), cancelled) => {
                let number = self.collectives.skip(Err(why.cause()));
                res.completions.end(id, Outcome { number, result: Err(why), memory });
                if cancelled.is_some() {
                    return Ok(());
                }
                self.act(res, |collectives, _, io| collectives.compare_refused(io))
            }
            (operation, Some(cancelled)) => {
                let number = match operation {
                    Operation::Collective(call) => self.collectives.skip(Ok(&call)),
                    _ => 0,
                };
                res.completions.park(id, number, memory);
                cancelled.push(id);
                Ok(())
            }
            (Operation::Collective(call), None) => {
                self.act(res, |collectives, _, io| collectives.submit(id, call, memory, io))?;
                if self.collectives.is_polling() { self.poll(res) } else { Ok(()) }
            }
            (Operation::Send(send), None) => {
                self.act(res, |_, messages, io| messages.send(id, send, memory, io))
            }
            (Operation::Receive(receive), None) => {
                self.act(res, |_, messages, io| messages.receive(id, receive, memory, io))
            }
        }
    }

    /// As [`Collectives::take_short_cut`].
    #[inline]
    pub fn take_short_cut(
        &mut self,
        call: &mut PlainCall<'_>,
        keep_waiting: impl FnMut() -> bool,
        res: &mut Resources<M>,
    ) -> bool {
        self.collectives.take_short_cut(
            call,
            keep_waiting,
            &mut Io { group: self.key, flow: &mut self.flow, res },
        )
    }

    /// Moves the chunks that can be moved.
    pub fn poll(&mut self, res: &mut Resources<M>) -> Result {
        let moves = |res: &Resources<M>| res.region.as_ref().map(Region::moves);
        let before = moves(res);
        self.act(res, |collectives, _, io| collectives.poll(io))?;
        if moves(res) != before {
            self.note_movement(res.now);
        }
        Ok(())
    }

    /// Takes a header, and says where its payload goes.
    #[inline]
    pub fn begin_frame(
        &mut self,
        peer: u32,
        header: &Header,
        res: &mut Resources<M>,
    ) -> Result<Route> {
        self.moved_at = Some(res.now);
        self.flow.receive(peer, header, self.collectives.ready())?;
        let io = &mut Io { group: self.key, flow: &mut self.flow, res };
        match header.kind() {
            Some(Kind::Granted | Kind::Eager) => self.collectives.begin_frame(peer, header, io),
            Some(Kind::RequestGrant) => {
                let theirs = Signature::from_words(header.signature);
                self.collectives
                    .compare(peer, header.position.call, theirs)
                    .map(|()| Route::Discard)
            }
            Some(Kind::Update) => Ok(Route::Discard),
            _ => self.messages.begin_frame(peer, header, io),
        }
    }

    /// Takes the end of a frame.
    #[inline]
    pub fn end_frame(
        &mut self,
        peer: u32,
        header: &Header,
        route: Route,
        res: &mut Resources<M>,
    ) -> Result {
        let (len, is_collective) =
            (header.len as usize, matches!(header.kind(), Some(Kind::Granted | Kind::Eager)));
        if !is_collective {
            self.note_movement(res.now);
        }
        self.act(res, |collectives, messages, io| match route {
            Route::Discard => Ok(()),
            Route::Hold(room) if is_collective => collectives.hold(peer, header, room, io),
            Route::Hold(room) => messages.hold(peer, header, room, io),
            Route::Place(step) | Route::Reduce(step) => {
                io.flow.consumed(peer, header);
                collectives.moved(header.position, step, len, io)
            }
            Route::Deliver(key) => {
                io.flow.consumed(peer, header);
                messages.moved(key, len, io)
            }
        })
    }

    pub fn note_movement(&mut self, now: Instant) {
        self.moved_at = Some(now);
    }

    /// Lets go of all that the group holds, and parks its operations. Its frames must have been cancelled.
    pub fn stop(&mut self, res: &mut Resources<M>) {
        self.flow.clear(&mut res.arena);
        res.region.iter_mut().for_each(|region| {
            region.abandon(self.flow.group(), |call| self.collectives.is_in_progress(call))
        });
        let operations = self.collectives.stop().chain(self.messages.stop(&mut res.arena));
        let park = |(id, number, memory)| {
            res.completions.park(id, number, memory);
            id
        };
        self.cancelled = Some(operations.map(park).collect());
    }
}
