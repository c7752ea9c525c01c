//! Running a group's collective calls.
//!
//! Calls are numbered as they are made, and cut into windows. Each window runs the call's plan once.
//! Windows open strictly in order, as far as the limits here allow, and finish in any order.

mod calls;
mod chunks;
mod fan_in;
mod planner;
mod polled;
mod running;
mod short_cut;
mod targets;
mod window;

use std::collections::VecDeque;

pub use calls::Calls;
use planner::Planner;
use ringway_collectives::choice::Shape;
use ringway_collectives::layout::Side;
use ringway_collectives::plan::{Step, Work};
use ringway_collectives::schedule::Collective;
use ringway_transport::link::{Fate, Header, Kind, LEAST_TARGET_BYTES, Position};
use ringway_transport::shm::region::Region;
use running::Running;
use window::{Ready, Window};

use super::arena::Room;
use super::event::{Error, Result, Subject, require_same};
use super::flow_control::{Admission, FlowControl};
use super::links::{Body, Payload, Route};
use super::members::Members;
use super::resources::Io;
use crate::memory::Memory;
use crate::operation::{Call, OperationId, Outcome};
use crate::signature::Signature;

/// The most windows that a group has open.
const MAX_WINDOWS: usize = 32;
/// The most that its open windows can make this rank hold, unless one alone exceeds it.
const MAX_OPEN_BYTES: usize = 6 << 20;

pub struct Collectives<M> {
    /// `None` until this rank makes the group. Peers that were quicker may already be sending.
    planner: Option<Planner>,
    calls: Calls<M>,
    windows: VecDeque<Window>,
    /// Finished windows, for reuse.
    spare: Vec<Window>,
    ready: Ready,
    /// Whether the next window to open waits for its memory.
    fetching: bool,
    /// The ready steps that wait for the region, in order.
    polled: Vec<(Position, u32)>,
    /// Whether the group is in `Resources::polling`.
    is_listed: bool,
    /// Whether a call may have ended without a look at some peer's chunks.
    has_uncompared: bool,
    /// How many steps of the next call the short cut has done before giving up.
    steps_done: u32,
}

impl<M: Memory> Collectives<M> {
    pub fn new() -> Self {
        let (windows, spare, ready, fetching, polled, is_listed, has_uncompared, steps_done) =
            Default::default();
        Self {
            planner: None,
            calls: Calls::new(),
            windows,
            spare,
            ready,
            fetching,
            polled,
            is_listed,
            has_uncompared,
            steps_done,
        }
    }

    pub fn join(&mut self, members: Members, shape: Shape) {
        self.planner = Some(Planner::new(members, shape));
    }

    pub fn members(&self) -> Option<&Members> {
        self.planner.as_ref().map(Planner::members)
    }

    pub fn calls(&self) -> &Calls<M> {
        &self.calls
    }

    /// The steps to start at the next [`advance`](Self::advance).
    pub fn ready(&mut self) -> &mut Ready {
        &mut self.ready
    }

    /// Adds a call. Its first window opens in [`advance`](Self::advance).
    #[inline]
    pub fn submit(&mut self, id: OperationId, call: Call, memory: M, io: &mut Io<M>) -> Result {
        let digest = self.calls.digest();
        let mut call = self.planner().prepare(id, call, memory, digest, io.res);
        self.has_uncompared |= call.plan().stages > 0 && call.collective().has_root();
        call.steps_done = std::mem::take(&mut self.steps_done);
        self.calls.push(call);
        self.compare_held(io.flow)
    }

    /// Compares a call that has been refused with what the peers have sent for it.
    pub fn compare_refused(&mut self, io: &Io<M>) -> Result {
        self.has_uncompared = true;
        self.compare_held(io.flow).and_then(|()| self.compare_published(io))
    }

    /// Numbers a call that will not run, and returns its number from 1.
    pub fn skip(&mut self, call: std::result::Result<&Call, &str>) -> u64 {
        let order = self.planner().members().order();
        match call {
            Ok(call) => self.calls.push_skipped(Signature::of(call, order)),
            Err(refusal) => self.calls.push_refused(refusal),
        }
    }

    /// Gives a deferred call its lengths and its memory.
    pub fn resume(&mut self, id: OperationId, call: Call, memory: M, io: &mut Io<M>) -> Result {
        let resumed = self.planner().prepare(id, call, memory, 0, io.res);
        let number = self.calls.iter().find(|(_, call)| call.id() == id).map(|(number, _)| number);
        if let Some(running) = number.and_then(|number| self.calls.get_mut(number)) {
            running.resume(resumed);
        }
        Ok(())
    }

    /// Opens the windows and starts the steps that need not wait for a peer.
    #[inline]
    pub fn advance(&mut self, io: &mut Io<M>) -> Result {
        loop {
            // Opening comes first, so that the frames queued below carry the newest grant.
            while io.flow.frontier().call < self.calls.made() && self.open_window(io)? {}
            let Some((position, step)) = self.ready.pop_front() else { break };
            self.start_step(position, step, io)?;
        }
        self.calls.trim();
        Ok(())
    }

    /// Looks again at the windows that wait for their memory.
    pub fn poll_memory(&mut self, io: &mut Io<M>) -> Result {
        (0..self.windows.len()).rev().try_for_each(|index| self.close_window(index, io))
    }

    /// Takes the header of a data frame, and says where its payload goes. Nothing in it is trusted.
    #[inline]
    pub fn begin_frame(&mut self, peer: u32, header: &Header, io: &mut Io<M>) -> Result<Route> {
        if header.kind() == Some(Kind::Granted) && header.position >= io.flow.frontier() {
            return Err(Error::Violation(peer, "data that had not been granted"));
        }
        let ready = self.ready_step(peer, header, io.flow)?;
        Ok(match ready.filter(|(step, call)| !call.needs_whole_frames(*step)) {
            Some((step, call)) if call.step(step).work == Work::Receive => Route::Place(step),
            Some((step, _)) => Route::Reduce(step),
            None => Route::Hold(io.res.arena.reserve(header.len as usize)),
        })
    }

    /// Where bytes on [`Route::Place`] go, unless the call has ended meanwhile.
    pub fn place(&mut self, header: &Header, step: u32, offset: usize) -> Option<&mut [u8]> {
        let Position { call, window } = header.position;
        Some(self.calls.get_mut(call)?.place(window, step, header.offset as usize + offset))
    }

    /// Copies or reduces bytes into a step's blocks. Returns false if the user's function panicked.
    pub fn absorb(&mut self, header: &Header, step: u32, offset: usize, bytes: &[u8]) -> bool {
        let (Position { call, window }, offset) =
            (header.position, header.offset as usize + offset);
        self.calls.get_mut(call).is_none_or(|call| call.absorb(window, step, offset, bytes))
    }

    /// Takes the end of a data frame that went into the arena.
    pub fn hold(&mut self, peer: u32, header: &Header, room: Room, io: &mut Io<M>) -> Result {
        // It is held first, so that stopping the group releases the room.
        io.flow.hold(peer, *header, room);
        match self.ready_step(peer, header, io.flow)? {
            Some(_) => self.take_held(peer, (header.position, header.ordinal), io),
            None => {
                self.ready.extend(self.ready_fan_in(peer, header));
                Ok(())
            }
        }
    }

    /// The fan-in that a held frame is an input of, if that waits for nothing but its inputs.
    fn ready_fan_in(&self, peer: u32, header: &Header) -> Option<(Position, u32)> {
        let (window, call) = self.window(header.position)?;
        let input = call.step(call.plan().receiver(peer, header.ordinal)?);
        (input.work == Work::Input && window.is_ready(input.leader))
            .then_some((header.position, input.leader))
    }

    /// Notes what has become of a frame that a step sends.
    #[inline]
    pub fn sent(
        &mut self,
        position: Position,
        step: u32,
        len: usize,
        fate: Fate,
        io: &mut Io<M>,
    ) -> Result {
        let Some(index) = self.window_index(position) else { return Ok(()) };
        self.windows[index].note_sent(step, len, fate);
        if fate == Fate::Retained { Ok(()) } else { self.count(index, step, len, io) }
    }

    /// Counts `len` bytes of a step as sent or received.
    #[inline]
    pub fn moved(&mut self, position: Position, step: u32, len: usize, io: &mut Io<M>) -> Result {
        self.window_index(position).map_or(Ok(()), |index| self.count(index, step, len, io))
    }

    #[inline]
    fn window_index(&self, position: Position) -> Option<usize> {
        self.windows.iter().position(|window| window.position() == position)
    }

    #[inline]
    fn count(&mut self, index: usize, step: u32, len: usize, io: &mut Io<M>) -> Result {
        let Some(call) = self.calls.get(self.windows[index].position().call) else { return Ok(()) };
        match self.windows[index].count(step, len, call.plan(), &mut self.ready) {
            true => self.close_window(index, io),
            false => Ok(()),
        }
    }

    /// Some bytes of the data that a step sends, from `offset` on.
    #[inline]
    pub fn source(&self, position: Position, step: u32, offset: usize) -> &[u8] {
        let call =
            self.calls.get(position.call).expect("a call's frames leave the queue before it ends");
        call.source(position.window, step, offset)
    }

    /// Compares a peer's call with ours of the same number, if we have made it.
    #[inline]
    pub fn compare(&self, peer: u32, call: u64, theirs: Signature) -> Result {
        let ours = match self.calls.get(call) {
            Some(running) => running.signature_with(peer, Side::Output, self.members()),
            // A finished call has had this peer's block, and compared its length then.
            None => self.calls.signature(call).map_or(theirs, |ours| ours.against(theirs)),
        };
        require_same(peer, Subject::Call(call), ours, theirs)
    }

    /// Compares the latest call with the frames that came ahead of it. The frames of a rank that disagrees
    /// may be for no step of ours, and would otherwise never be looked at.
    #[inline]
    fn compare_held(&self, flow: &FlowControl) -> Result {
        let call = self.calls.made() - 1;
        let compare =
            |(peer, h): (_, &Header)| self.compare(peer, call, Signature::from_words(h.signature));
        flow.held_for(call).try_for_each(compare)
    }

    /// Compares a call that has not been submitted with those frames and with the peers' chunks, apart from the lengths
    /// of uneven blocks.
    pub fn compare_next(&self, call: &Call, flow: &FlowControl, region: Option<&Region>) -> Result {
        let (number, ours) =
            (self.calls.made(), Signature::of(call, self.members().map_or(0, Members::order)));
        self.sent_ahead(flow, region).try_for_each(|(peer, theirs)| {
            require_same(peer, Subject::Call(number), ours.against(theirs), theirs)
        })
    }

    /// The peers that have sent data for the next call, and their signatures.
    pub fn sent_ahead(
        &self,
        flow: &FlowControl,
        region: Option<&Region>,
    ) -> impl Iterator<Item = (u32, Signature)> {
        let next = (flow.group(), self.calls.made());
        let chunks = region
            .into_iter()
            .flat_map(Region::published)
            .filter(move |one| (one.group, one.call) == next);
        let frames = flow.held_for(next.1).map(|(peer, header)| (peer, header.signature));
        frames
            .chain(chunks.map(|one| (one.peer, one.signature)))
            .map(|(peer, words)| (peer, Signature::from_words(words)))
    }

    /// The calls in progress, with their numbers.
    pub fn in_progress(&self) -> impl Iterator<Item = (OperationId, u64, Collective)> {
        self.calls.iter().map(|(number, call)| (call.id(), number, call.collective()))
    }

    /// For each open window, its call and the peers that it [needs](Window::needed_peers).
    pub fn needs(
        &self,
        flow: &FlowControl,
        region: Option<&Region>,
        ready_only: bool,
    ) -> impl Iterator<Item = (u64, Vec<u32>)> {
        self.windows.iter().filter_map(move |window| {
            let call = window.position().call;
            Some((call, window.needed_peers(self.calls.get(call)?, flow, region, ready_only)))
        })
    }

    /// The signature that a call in progress has in its frames to `peer`.
    pub fn signature_to(&self, call: u64, peer: u32) -> Option<Signature> {
        Some(self.calls.get(call)?.signature_with(peer, Side::Input, self.members()))
    }

    /// Whether no window is open, and the next one waits for this rank's own memory.
    pub fn awaits_memory(&self) -> bool {
        self.fetching && self.windows.is_empty()
    }

    pub fn is_in_progress(&self, call: u64) -> bool {
        self.calls.get(call).is_some()
    }

    /// Drops the windows, and returns the calls in progress with their numbers from 1.
    pub fn stop(&mut self) -> impl Iterator<Item = (OperationId, u64, M)> {
        self.fetching = false;
        self.windows.clear();
        self.ready.clear();
        self.polled.clear();
        self.calls.stop().map(|(number, call)| (call.id(), number + 1, call.into_memory().0))
    }

    /// Opens the window at the frontier, and returns whether the frontier has moved.
    fn open_window(&mut self, io: &mut Io<M>) -> Result<bool> {
        let position = io.flow.frontier();
        let next_call = Position { call: position.call + 1, window: 0 };
        let Some(call) = self.calls.get(position.call) else {
            io.flow.grant(next_call);
            return Ok(true);
        };
        // A window that waits only for acknowledgements holds no other back, unless it has this rank's own memory.
        let is_active = |open: &&Window| {
            !open.is_written()
                || call.collective() == Collective::Barrier
                || self.calls.get(open.position().call).is_some_and(Running::has_own_memory)
        };
        let active = || self.windows.iter().filter(is_active);
        let open_bytes: usize = active().map(Window::max_held_bytes).sum();
        if call.is_deferred()
            || self.windows.len() == MAX_WINDOWS
            || active().any(|open| call.must_wait_for(position, open.position()))
            || (open_bytes > 0 && open_bytes + call.max_held_bytes() > MAX_OPEN_BYTES)
        {
            return Ok(false);
        }
        let call = self.calls.get_mut(position.call).expect("it was just found");
        // Opening a window grants it, so its memory comes first.
        self.fetching = !call.fetch(position.window, io.res)?;
        if self.fetching {
            return Ok(false);
        }
        io.flow.grant(if position.window + 1 == call.layout().windows() {
            next_call
        } else {
            position.next()
        });
        let mut window = self.spare.pop().unwrap_or_default();
        window.open(position, call, &mut self.ready, io.flow);
        self.windows.push_back(window);
        self.close_window(self.windows.len() - 1, io).map(|()| true)
    }

    /// Closes a window if its steps are done and its output has been stored. A call ends with its last one.
    fn close_window(&mut self, index: usize, io: &mut Io<M>) -> Result {
        if !self.windows[index].is_finished() {
            return Ok(());
        }
        let position = self.windows[index].position();
        let call = self.calls.get_mut(position.call).expect("an open window has a call");
        if !call.store(position.window, io.res)? {
            return Ok(());
        }
        let (is_finished, used_only_links) = (call.is_finished(), call.plan().stages == 0);
        // Chunks carry a digest of all earlier calls, but frames do not.
        if is_finished && used_only_links && std::mem::take(&mut self.has_uncompared) {
            self.compare_published(io)?;
        }
        self.spare.extend(self.windows.remove(index));
        // Frames may have finished the steps for which the group was parked.
        if self.is_polling() && !self.is_listed {
            self.unpark(io);
        }
        if is_finished && let Some(call) = self.calls.finish(position.call, io.res.now) {
            let (id, (memory, scratch)) = (call.id(), call.into_memory());
            let kept: usize = io.res.scratch.iter().map(Vec::len).sum();
            if !scratch.is_empty() && (kept == 0 || kept + scratch.len() <= MAX_OPEN_BYTES) {
                io.res.scratch.push(scratch);
            }
            io.res
                .completions
                .end(id, Outcome { number: position.call + 1, result: Ok(()), memory });
        }
        Ok(())
    }

    fn start_step(&mut self, position: Position, step: u32, io: &mut Io<M>) -> Result {
        // A receive may have finished, and its window with it, while it was listed as ready.
        let Some((window, call)) = self.window(position) else { return Ok(()) };
        let (len, &Step { work, peer, ordinal, lane, .. }) =
            (window.bytes_left(step), call.step(step));
        let may_have_targets = len >= LEAST_TARGET_BYTES && io.res.links.take_targets(peer);
        match work {
            // The first window's empty frames are sent, since they carry the signature.
            _ if (len == 0 && position.window > 0) || step < call.steps_done => {
                self.moved(position, step, len, io)
            }
            Work::Send if lane.is_some_and(|lane| window.published & 1 << lane.stage != 0) => {
                self.moved(position, step, len, io)
            }
            Work::FanIn if lane.is_none() => self.run_step(position, step, io).map(drop),
            Work::Publish | Work::FanIn => {
                self.begin_polling(position, step, io);
                Ok(())
            }
            Work::Receive | Work::Reduce(_) => {
                if lane.is_some() {
                    self.begin_polling(position, step, io);
                }
                self.take_held(peer, (position, ordinal), io)?;
                if may_have_targets {
                    self.offer_targets(position, step, io);
                }
                Ok(())
            }
            Work::Input => {
                while let Some((header, room)) = io.flow.unhold(peer, (position, ordinal)) {
                    io.res.arena.release(room);
                    io.flow.consumed(peer, &header);
                }
                self.moved(position, step, len, io)
            }
            Work::Copy => {
                let call = self.calls.get_mut(position.call).expect("an open window has a call");
                call.copy(position.window, step, len);
                self.moved(position, step, len, io)
            }
            Work::Send => {
                if may_have_targets {
                    self.offer_targets(position, step, io);
                }
                let call = self.calls.get(position.call).expect("an open window has a call");
                let mut header = Header::new(Kind::RequestGrant);
                (header.position, header.ordinal) = (position, ordinal);
                header.signature =
                    call.signature_with(peer, Side::Input, self.members()).to_words();
                let frame_bytes = io.res.frame_bytes(call.layout().element_bytes());
                send(peer, header, (step, len), frame_bytes, call, io);
                Ok(())
            }
        }
    }

    /// Gives a ready step the frames that have been waiting for it.
    fn take_held(&mut self, peer: u32, transfer: (Position, u32), io: &mut Io<M>) -> Result {
        while let Some((header, room)) = io.flow.unhold(peer, transfer) {
            let step = self.absorb_held(peer, &header, &room, io);
            io.res.arena.release(room);
            io.flow.consumed(peer, &header);
            self.moved(header.position, step?, header.len as usize, io)?;
        }
        Ok(())
    }

    fn absorb_held(
        &mut self,
        peer: u32,
        header: &Header,
        room: &Room,
        io: &mut Io<M>,
    ) -> Result<u32> {
        let (step, call) = self.ready_step(peer, header, io.flow)?.expect("the step was ready");
        let (bytes, reduces) = (io.res.arena.bytes(room), call.step(step).work != Work::Receive);
        if !call.is_valid(bytes) {
            return Err(Error::Violation(peer, chunks::NOT_VALUES));
        }
        let mut absorb = || self.absorb(header, step, 0, bytes);
        let absorbed = if reduces { io.res.reductions.time(absorb) } else { absorb() };
        absorbed.then_some(step).ok_or(Error::ReductionPanicked)
    }

    /// The step that a data frame is for, if that can take the frame now. The frame then fits the step.
    #[inline]
    fn ready_step(
        &self,
        peer: u32,
        header: &Header,
        flow: &FlowControl,
    ) -> Result<Option<(u32, &Running<M>)>> {
        self.compare(peer, header.position.call, Signature::from_words(header.signature))?;
        if header.position >= flow.frontier() {
            return Ok(None);
        }
        let stray = || Error::Violation(peer, "data that is no part of the call");
        let (window, call) = self.window(header.position).ok_or_else(stray)?;
        let step = window.step_for(peer, header, call).ok_or_else(stray)?;
        Ok(window.is_ready(step).then_some((step, call)))
    }

    #[inline]
    fn window(&self, position: Position) -> Option<(&Window, &Running<M>)> {
        let window = self.windows.iter().find(|window| window.position() == position)?;
        Some((window, self.calls.get(position.call)?))
    }

    fn planner(&mut self) -> &mut Planner {
        self.planner.as_mut().expect("only a member has the group's key")
    }
}

/// Queues a step's `len` bytes in frames of `frame_bytes`, if flow control lets them go. `request` is the
/// frame that would ask for their grant, and the data frames are copies of it with another kind.
#[inline]
fn send<M: Memory>(
    peer: u32,
    request: Header,
    (step, len): (u32, usize),
    frame_bytes: usize,
    call: &Running<M>,
    io: &mut Io<M>,
) {
    let (group, position) = (io.group, request.position);
    let kind = match io.flow.admit(peer, position, (step, len), call.step(step).lane.is_none()) {
        Admission::Send(kind) => kind,
        Admission::RequestGrant => return io.send(peer, request, Body::EMPTY),
        Admission::Wait => return,
    };
    // A call that waits for its receiver in any case loses little by waiting for the acknowledgement too.
    let is_retained =
        len > io.res.copied_bytes() && (kind == Kind::Granted || call.waits_for_all());
    let mut offset = 0;
    loop {
        let mut header = request.with_kind(kind);
        (header.offset, header.len) = (offset as u64, frame_bytes.min(len - offset) as u32);
        let payload = Payload::Step { group, position, step, offset };
        io.send(
            peer,
            header,
            if is_retained { Body::Retained(payload) } else { Body::Lent(payload) },
        );
        offset += frame_bytes;
        if offset >= len {
            return;
        }
    }
}
