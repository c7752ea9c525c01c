//! A peer's frames, from their header to their step. Nothing in them is trusted.

use ringway_base::{Fault, FaultKind};
use ringway_collectives::plan::Work;
use ringway_transport::link::{Header, Kind, Position};

use super::Group;
use crate::arena::Room;
use crate::channel::{Channel, Held};
use crate::{Combine, Memory, Shared, Signature};

/// Where a frame's payload goes.
pub(crate) enum Route {
    /// Nowhere.
    Discard,
    /// Straight from the wire into this step's blocks.
    Place(u32),
    /// Into this step's blocks as it arrives, through the reduction kernel.
    Reduce(u32),
    /// Straight from the wire into the buffer of this receive.
    Deliver(usize),
    /// Into the arena: its step is not ready, or it must be checked whole first.
    Hold(Room),
}

impl<M: Memory> Group<M> {
    /// Takes a header, and says where its payload goes.
    pub(crate) fn begin(
        &mut self,
        peer: u32,
        header: &Header,
        shared: &mut Shared<M>,
    ) -> Result<Route, Fault> {
        self.moved_at = Some(shared.now);
        let budget = self.budget;
        let channel = self.channels.entry(peer).or_insert_with(|| Channel::new(budget));
        channel.hear(header, budget).map_err(|what| violation(peer, what, shared))?;
        if !channel.parked.is_empty() {
            self.ready.extend(channel.parked.drain(..));
        }
        if channel.owes_update(self.frontier, budget) {
            self.touched.push(peer);
        }
        match header.kind() {
            Some(Kind::Granted) if header.position >= self.frontier => {
                Err(violation(peer, "data that had not been granted", shared))
            }
            Some(Kind::Granted | Kind::Eager) => {
                Ok(match self.ready_step(peer, header, shared)? {
                    Some((step, Work::Receive, false)) => Route::Place(step),
                    Some((step, _, false)) => Route::Reduce(step),
                    _ => Route::Hold(shared.arena.reserve(header.len as usize)),
                })
            }
            Some(
                kind @ (Kind::EagerMessage
                | Kind::RequestToSend
                | Kind::ClearToSend
                | Kind::MessageData),
            ) => self.begin_post(peer, header, kind, shared),
            Some(Kind::Ask) => {
                let theirs = Signature::from_words(header.signature);
                self.compare(peer, header.position.call, theirs, shared)?;
                Ok(Route::Discard)
            }
            _ => Ok(Route::Discard),
        }
    }

    /// Takes a peer's word that it has closed the group.
    pub(crate) fn closed_by(&mut self, peer: u32, cause: Option<Fault>, shared: &mut Shared<M>) {
        self.channel(peer).closed.get_or_insert((shared.now, cause));
        shared.troubled = true;
        shared.look_soon();
    }

    /// Where bytes on [`Route::Place`] go, unless the call has ended meanwhile.
    pub(crate) fn place(&mut self, header: &Header, step: u32, offset: usize) -> Option<&mut [u8]> {
        let Position { call, window } = header.position;
        Some(self.running_mut(call)?.place(window, step, header.offset as usize + offset))
    }

    /// Takes bytes on [`Route::Reduce`]. Returns false if the user's function panicked.
    pub(crate) fn absorb(
        &mut self,
        header: &Header,
        step: u32,
        offset: usize,
        bytes: &[u8],
    ) -> bool {
        let Position { call, window } = header.position;
        let offset = header.offset as usize + offset;
        self.running_mut(call).is_none_or(|running| running.absorb(window, step, offset, bytes))
    }

    /// Takes the end of a frame.
    pub(crate) fn end(
        &mut self,
        peer: u32,
        header: &Header,
        route: Route,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        match route {
            Route::Discard => Ok(()),
            Route::Place(step) | Route::Reduce(step) => self.consumed(peer, header, step, shared),
            Route::Deliver(key) => {
                self.credit(peer, header);
                self.transferred(key, header.len as usize, shared)
            }
            Route::Hold(room)
                if matches!(header.kind(), Some(Kind::EagerMessage | Kind::MessageData)) =>
            {
                self.end_held_post(peer, header, room, shared)
            }
            Route::Hold(room) => {
                // Held first, so that failing the group releases the room.
                self.channel(peer).hold(Held { header: *header, room });
                match self.ready_step(peer, header, shared)? {
                    Some(_) => self.take_held(peer, header.position, header.ordinal, shared),
                    None => Ok(()),
                }
            }
        }
    }

    /// Gives a ready step the frames that have been waiting for it.
    pub(super) fn take_held(
        &mut self,
        peer: u32,
        position: Position,
        ordinal: u32,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let belongs = |header: &Header| (header.position, header.ordinal) == (position, ordinal);
        while let Some(Held { header, room }) = self.channel(peer).unhold(belongs) {
            let step = self.absorb_held(peer, &header, &room, shared);
            shared.arena.release(room);
            self.consumed(peer, &header, step?, shared)?;
        }
        Ok(())
    }

    fn absorb_held(
        &mut self,
        peer: u32,
        header: &Header,
        room: &Room,
        shared: &mut Shared<M>,
    ) -> Result<u32, Fault> {
        let (step, work, _) = self.ready_step(peer, header, shared)?.expect("the step was ready");
        let check = self.running(header.position.call).and_then(|running| running.call.check);
        let bytes = shared.arena.bytes(room);
        if check.is_some_and(|valid| !valid(bytes)) {
            return Err(violation(peer, "bytes that are not values of the call's type", shared));
        }
        let mut absorb =
            |shared: &mut Shared<M>| self.absorb(header, step, 0, shared.arena.bytes(room));
        if !(if work == Work::Receive { absorb(shared) } else { shared.reduce(absorb) }) {
            let text =
                format!("the reduction's function panicked on {}", shared.roster.name(shared.me));
            return Err(Fault::new(FaultKind::Aborted, text).blaming(shared.me));
        }
        Ok(step)
    }

    fn consumed(
        &mut self,
        peer: u32,
        header: &Header,
        step: u32,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        self.credit(peer, header);
        self.moved(header.position, step, header.len as usize, shared)
    }

    /// Frees the credit that a frame took, now that its payload has reached its place.
    pub(super) fn credit(&mut self, peer: u32, header: &Header) {
        let (frontier, budget) = (self.frontier, self.budget);
        let channel = self.channel(peer);
        channel.consumed(header);
        if channel.owes_update(frontier, budget) {
            self.touched.push(peer);
        }
    }

    /// The step that a data frame is for, if it can take the frame now: its index, its work, and
    /// whether it needs the frame whole. Once this has said so, the frame fits the step.
    fn ready_step(
        &self,
        peer: u32,
        header: &Header,
        shared: &Shared<M>,
    ) -> Result<Option<(u32, Work, bool)>, Fault> {
        let position = header.position;
        self.compare(peer, position.call, Signature::from_words(header.signature), shared)?;
        if position >= self.frontier {
            return Ok(None);
        }
        let stray = || violation(peer, "data that is no part of the call", shared);
        let (window, running) = self.window(position).ok_or_else(stray)?;
        let step = running.plan.receiver(peer, header.ordinal).ok_or_else(stray)?;
        let progress = window.steps[step as usize];
        let (len, element) = (u64::from(header.len), running.layout.element_bytes() as u64);
        let total = running.len(position.window, step) as u64;
        let fits = !progress.done
            && len <= progress.left as u64
            && header.offset <= total - len
            && (len == total
                || header.offset.is_multiple_of(element) && len.is_multiple_of(element));
        if !fits {
            return Err(stray());
        }
        let ready = progress.waits == 0;
        let work = running.plan.steps[step as usize].work;
        // A user's elements may be longer than the pieces in which a frame arrives.
        let whole = running.call.check.is_some()
            || (work != Work::Receive && matches!(running.call.combine, Some(Combine::Custom(_))));
        Ok(ready.then_some((step, work, whole)))
    }
}

pub(super) fn violation<M>(peer: u32, what: &str, shared: &Shared<M>) -> Fault {
    let text = format!("{} sent {what}", shared.roster.name(peer));
    Fault::new(FaultKind::Protocol, text).blaming(peer)
}
