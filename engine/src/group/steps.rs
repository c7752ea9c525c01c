//! Opening windows, running their steps, and sending.

use ringway_base::Fault;
use ringway_collectives::layout::Side;
use ringway_collectives::plan::Work;
use ringway_collectives::schedule::Collective;
use ringway_transport::link::{Header, Kind, Position};

use super::{Group, MAX_EXPOSURE_BYTES, MAX_WINDOWS, Progress, Window};
use crate::call::Outcome;
use crate::channel::Channel;
use crate::links::Payload;
use crate::running::Running;
use crate::{Memory, Shared, Signature};

impl<M: Memory> Group<M> {
    /// Does all that can be done without waiting for a peer.
    pub(crate) fn advance(&mut self, shared: &mut Shared<M>) -> Result<(), Fault> {
        loop {
            // Opening comes first, so that the frames queued below carry the newest grant.
            while self.frontier.call < self.made && self.open_next(shared)? {}
            let Some((position, step)) = self.ready.pop_front() else { break };
            self.start(position, step, shared)?;
        }
        while let Some(peer) = self.touched.pop() {
            let (frontier, budget) = (self.frontier, self.budget);
            if self.channels.get(&peer).is_some_and(|c| c.owes_update(frontier, budget)) {
                self.send(peer, Header::new(Kind::Update), Payload::default(), shared);
            }
        }
        while self.calls.front().is_some_and(Option::is_none) {
            self.calls.pop_front();
        }
        Ok(())
    }

    /// Looks again at the windows and messages that wait for their memory.
    pub(crate) fn poll_memory(&mut self, shared: &mut Shared<M>) -> Result<(), Fault> {
        for index in (0..self.windows.len()).rev() {
            self.poll_window(index, shared)?;
        }
        self.poll_transfers(shared)?;
        self.advance(shared)
    }

    /// Some bytes of a queued frame's payload, from `offset` on.
    pub(crate) fn source(&self, payload: &Payload, offset: usize) -> &[u8] {
        let offset = payload.offset + offset;
        let Some(Position { call, window }) = payload.position else {
            return self.post_source(payload.step as usize, offset);
        };
        let running = self.running(call).expect("a call's frames leave the queue before it ends");
        running.source(window, payload.step, offset)
    }

    /// A call's signature in a frame to `peer`, or for [`Side::Output`] in one from it.
    pub(super) fn signature(&self, running: &Running<M>, peer: u32, side: Side) -> Signature {
        let pair = self.seat.as_ref().filter(|_| running.signature.is_pairwise());
        match pair.and_then(|seat| seat.rank_of(peer)) {
            Some(rank) => running.signature.with_count(running.layout.count(side, rank) as u64),
            None => running.signature,
        }
    }

    /// Counts `len` bytes of a step as sent or received.
    pub(crate) fn moved(
        &mut self,
        position: Position,
        step: u32,
        len: usize,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        let first = self.first();
        let Some(index) = self.windows.iter().position(|window| window.position == position) else {
            return Ok(());
        };
        let window = &mut self.windows[index];
        let progress = &mut window.steps[step as usize];
        progress.left = progress.left.saturating_sub(len);
        if progress.left > 0 || std::mem::replace(&mut progress.done, true) {
            return Ok(());
        }
        let running = self.calls[(position.call - first) as usize].as_ref();
        for &follower in running.expect("an open window has a call").plan.followers(step) {
            let waits = &mut window.steps[follower as usize].waits;
            *waits -= 1;
            if *waits == 0 {
                self.ready.push_back((position, follower));
            }
        }
        window.unfinished -= 1;
        self.poll_window(index, shared)
    }

    fn open_next(&mut self, shared: &mut Shared<M>) -> Result<bool, Fault> {
        let position = self.frontier;
        let next_call = Position { call: position.call + 1, window: 0 };
        let first = self.first();
        let Some(running) = &mut self.calls[(position.call - first) as usize] else {
            self.frontier = next_call;
            return Ok(true);
        };
        let in_the_way = |window: &Window| {
            // A barrier completes the calls before it, so it begins only once they have ended here.
            running.call.collective == Collective::Barrier
                || (window.position.call == position.call
                    && window.position.window + running.depth <= position.window)
        };
        if running.deferred
            || self.windows.len() == MAX_WINDOWS
            || self.windows.iter().any(in_the_way)
        {
            return Ok(false);
        }
        let exposure = running.exposure();
        let exposed: usize = self.windows.iter().map(|window| window.exposure).sum();
        if exposed > 0 && exposed + exposure > MAX_EXPOSURE_BYTES {
            return Ok(false);
        }
        // Opening a window grants it, so its memory comes first.
        if running.memory.is_staged() {
            self.fetching = !running.stage(position.window, |memory, extent| {
                shared.poll(|context| memory.poll_fetch(extent, context))
            })?;
            if self.fetching {
                return Ok(false);
            }
        }
        if running.plan.needs_scratch && position.window == 0 {
            running.scratch = shared.scratch.pop().unwrap_or_default();
            let needed = running.depth as usize * running.layout.window_bytes();
            running.scratch.resize(needed.max(running.scratch.len()), 0);
        }
        let windows = running.layout.windows();
        self.frontier = if position.window + 1 == windows { next_call } else { position.next() };

        let bulk = windows > 1 || running.layout.window_bytes() > self.budget.eager_bytes;
        let mut steps = self.spare.pop().unwrap_or_default();
        for (index, step) in running.plan.steps.iter().enumerate() {
            let left = running.len(position.window, index as u32);
            steps.push(Progress { waits: step.waits, left, done: false });
            if step.waits == 0 {
                self.ready.push_back((position, index as u32));
            }
            if step.work.takes_a_message() && (left > 0 || position.window == 0) {
                let channel =
                    self.channels.entry(step.peer).or_insert_with(|| Channel::new(self.budget));
                if bulk {
                    channel.want(position);
                }
                if channel.owes_update(self.frontier, self.budget)
                    && self.touched.last() != Some(&step.peer)
                {
                    self.touched.push(step.peer);
                }
            }
        }
        let unfinished = steps.len();
        self.windows.push_back(Window { position, steps, unfinished, exposure });
        self.poll_window(self.windows.len() - 1, shared)?;
        Ok(true)
    }

    /// Removes a window once its steps are done and its output has been stored.
    fn poll_window(&mut self, index: usize, shared: &mut Shared<M>) -> Result<(), Fault> {
        let first = self.first();
        let window = &mut self.windows[index];
        if window.unfinished > 0 {
            return Ok(());
        }
        let position = window.position;
        let entry = &mut self.calls[(position.call - first) as usize];
        let running = entry.as_mut().expect("an open window has a call");
        if running.memory.is_staged() {
            let stored = running.stage(position.window, |memory, extent| {
                shared.poll(|context| memory.poll_store(extent, context))
            })?;
            if !stored {
                return Ok(());
            }
        }
        window.steps.clear();
        self.spare.push(std::mem::take(&mut window.steps));
        self.windows.remove(index);
        running.unfinished -= 1;
        if let Some(Running { op_id, memory, scratch, .. }) =
            entry.take_if(|call| call.unfinished == 0)
        {
            let kept: usize = shared.scratch.iter().map(Vec::len).sum();
            if !scratch.is_empty() && (kept == 0 || kept + scratch.len() <= MAX_EXPOSURE_BYTES) {
                shared.scratch.push(scratch);
            }
            self.last_ended = Some(shared.now);
            shared
                .outcomes
                .file(op_id, Outcome { number: position.call + 1, result: Ok(()), memory });
        }
        Ok(())
    }

    fn start(
        &mut self,
        position: Position,
        step: u32,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        // A receive may have finished, and its window with it, while it was listed as ready.
        let Some((window, running)) = self.window(position) else { return Ok(()) };
        let len = window.steps[step as usize].left;
        let &ringway_collectives::plan::Step { work, peer, ordinal, .. } =
            &running.plan.steps[step as usize];
        match work {
            // The first window's empty messages are sent, since they carry the signature.
            _ if len == 0 && position.window > 0 => self.moved(position, step, 0, shared),
            Work::Send => {
                let mut header = Header::new(Kind::Ask);
                (header.position, header.ordinal) = (position, ordinal);
                header.signature = self.signature(running, peer, Side::Input).to_words();
                let frame = shared.frame_bytes(running.layout.element_bytes());
                self.send_message(peer, header, step, len, frame, shared);
                Ok(())
            }
            Work::Receive | Work::Reduce(_) => self.take_held(peer, position, ordinal, shared),
            Work::Copy => {
                let running = self.running_mut(position.call).expect("an open window has a call");
                running.copy(position.window, step, len);
                self.moved(position, step, len, shared)
            }
        }
    }

    /// Queues a message in frames of `frame_bytes`, or parks it. `ask` is the frame that would ask
    /// for its grant.
    fn send_message(
        &mut self,
        peer: u32,
        ask: Header,
        step: u32,
        len: usize,
        frame_bytes: usize,
        shared: &mut Shared<M>,
    ) {
        let (position, budget) = (ask.position, self.budget);
        let channel = self.channel(peer);
        let Some(kind) = channel.admit(position, len, budget) else {
            channel.parked.push_back((position, step));
            if channel.must_ask(position, len, budget) {
                self.send(peer, ask, Payload::default(), shared);
            }
            return;
        };
        let mut offset = 0;
        loop {
            let mut header = ask.with_kind(kind);
            (header.offset, header.len) = (offset as u64, frame_bytes.min(len - offset) as u32);
            self.send(
                peer,
                header,
                Payload { group: self.key, position: Some(position), step, offset },
                shared,
            );
            offset += frame_bytes;
            if offset >= len {
                return;
            }
        }
    }

    pub(super) fn send(
        &mut self,
        peer: u32,
        mut header: Header,
        payload: Payload,
        shared: &mut Shared<M>,
    ) {
        header.group = self.id;
        let frontier = self.frontier;
        self.channel(peer).stamp(&mut header, frontier);
        shared.links.send(peer, header, payload);
    }
}
