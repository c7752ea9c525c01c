//! Opening windows, running their steps, and sending.

use std::task::{Context, Poll};

use ringway_transport::Fault;
use ringway_transport::link::{Header, Kind, MAX_PAYLOAD_BYTES, Position};

use super::{Group, MAX_EXPOSURE_BYTES, MAX_WINDOWS, Phase, Progress, Window};
use crate::Memory;
use crate::engine::Shared;
use crate::engine::call::{Outcome, Running};
use crate::engine::channel::Channel;
use crate::engine::links::Payload;
use crate::plan::Work;

impl<M: Memory> Group<M> {
    /// Does all that can be done without waiting for a peer.
    pub(in crate::engine) fn advance(&mut self, shared: &mut Shared<M>) -> Result<(), Fault> {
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

    /// Looks again at the windows that wait for their memory.
    pub(in crate::engine) fn poll_memory(&mut self, shared: &mut Shared<M>) -> Result<(), Fault> {
        for index in (0..self.windows.len()).rev() {
            self.poll_window(index, shared)?;
        }
        self.advance(shared)
    }

    /// Some bytes of a queued frame's payload, from `offset` on.
    pub(in crate::engine) fn source(&self, payload: &Payload, offset: usize) -> &[u8] {
        let running = self.running(payload.position.call);
        let running = running.expect("a call's frames leave the queue before it ends");
        running.source(payload.position.window, payload.step, payload.offset + offset)
    }

    /// Counts `len` bytes of a step as sent or received.
    pub(in crate::engine) fn moved(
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
        if running.open == running.depth || self.windows.len() == MAX_WINDOWS {
            return Ok(false);
        }
        let exposure = running.exposure(position.window);
        let exposed: usize = self.windows.iter().map(|window| window.exposure).sum();
        if exposed > 0 && exposed + exposure > MAX_EXPOSURE_BYTES {
            return Ok(false);
        }
        running.open += 1;
        let windows = running.layout.windows();
        self.frontier = if position.window + 1 == windows { next_call } else { position.next() };

        let bulk = windows > 1 || running.layout.window(0).len() > self.budget.eager_bytes;
        let mut steps = self.spare.pop().unwrap_or_default();
        for (index, step) in running.plan.steps.iter().enumerate() {
            let left = running.len(position.window, index as u32);
            steps.push(Progress { waits: step.waits, left, done: false });
            if matches!(step.work, Work::Receive | Work::Reduce) {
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
        let phase = Phase::Fetching;
        self.windows.push_back(Window { position, phase, steps, unfinished, exposure });
        self.poll_window(self.windows.len() - 1, shared)?;
        Ok(true)
    }

    /// Moves a window on through its phases, and after the last removes it.
    fn poll_window(&mut self, index: usize, shared: &mut Shared<M>) -> Result<(), Fault> {
        let first = self.first();
        let window = &mut self.windows[index];
        if window.phase == Phase::Running && window.unfinished > 0 {
            return Ok(());
        }
        let position = window.position;
        let entry = &mut self.calls[(position.call - first) as usize];
        let running = entry.as_mut().expect("an open window has a call");
        let bytes = running.layout.window(position.window);
        let context = &mut Context::from_waker(&shared.waker);
        if window.phase == Phase::Fetching {
            let Poll::Ready(()) = running.memory.poll_fetch(bytes.clone(), context)? else {
                return Ok(());
            };
            window.phase = Phase::Running;
            let free = (0..).zip(&window.steps).filter(|(_, progress)| progress.waits == 0);
            self.ready.extend(free.map(|(step, _)| (position, step)));
            if window.unfinished > 0 {
                return Ok(());
            }
        }
        window.phase = Phase::Storing;
        let Poll::Ready(()) = running.memory.poll_store(bytes, context)? else { return Ok(()) };
        window.steps.clear();
        self.spare.push(std::mem::take(&mut window.steps));
        self.windows.remove(index);
        running.open -= 1;
        running.unfinished -= 1;
        if let Some(Running { ticket, memory, .. }) = entry.take_if(|call| call.unfinished == 0) {
            shared.file(ticket, Outcome { number: position.call + 1, result: Ok(()), memory });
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
        let &crate::plan::Step { work, peer, ordinal, .. } = &running.plan.steps[step as usize];
        match work {
            // The first window's empty messages are sent, since they carry the signature.
            _ if len == 0 && position.window > 0 => self.moved(position, step, 0, shared),
            Work::Send => {
                let mut header = Header::new(Kind::Ask);
                (header.position, header.ordinal) = (position, ordinal);
                header.signature = running.signature.to_words();
                let element = running.layout.element_bytes();
                let frame = MAX_PAYLOAD_BYTES.min(2 * shared.tuning.segment_bytes).max(element);
                let frame = if len <= frame { frame } else { frame - frame % element };
                self.send_message(peer, header, step, len, frame, shared);
                Ok(())
            }
            Work::Receive | Work::Reduce => self.take_held(peer, position, ordinal, shared),
            Work::Copy => {
                let running = self.running_mut(position.call).expect("an open window has a call");
                running.copy(position.window, step);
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
            self.send(peer, header, Payload { group: self.key, position, step, offset }, shared);
            offset += frame_bytes;
            if offset >= len {
                return;
            }
        }
    }

    fn send(&mut self, peer: u32, mut header: Header, payload: Payload, shared: &mut Shared<M>) {
        header.group = self.id;
        let frontier = self.frontier;
        self.channel(peer).stamp(&mut header, frontier);
        shared.links.send(peer, header, payload);
    }
}
