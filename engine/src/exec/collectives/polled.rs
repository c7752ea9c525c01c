//! The steps of a group that wait for the host's region. No frame announces a chunk, so they are polled.

use ringway_collectives::plan::Work;
use ringway_transport::link::Position;
use ringway_transport::shm::region::Unpublished;

use super::Collectives;
use super::chunks::{self, Source};
use super::fan_in::{self, Wait};
use crate::exec::event::Result;
use crate::exec::resources::{Io, region};
use crate::memory::Memory;
use crate::operation::GroupKey;
use crate::signature::Signature;

impl<M: Memory> Collectives<M> {
    /// Whether any step waits for the region.
    pub fn is_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    /// The peers that those steps exchange chunks with.
    pub fn polled_peers(&self) -> impl Iterator<Item = u32> {
        let steps = self
            .polled
            .iter()
            .filter_map(|&(position, step)| Some((self.calls.get(position.call)?, step)));
        steps.flat_map(|(call, step)| {
            let members = call.step(step).members.clone();
            let messages = if members.is_empty() { step..step + 1 } else { members };
            messages.map(|message| call.step(message).peer)
        })
    }

    /// A peer without which none of those steps can go on, if one is known.
    pub fn awaited_peer(&self) -> Option<u32> {
        let &[(position, step)] = &self.polled[..] else { return None };
        let (window, call) = self.window(position)?;
        let member = Some(window.cursor(step) as u32)
            .filter(|member| call.step(step).members.contains(member));
        member.filter(|_| call.step(step).work == Work::FanIn).map(|member| call.step(member).peer)
    }

    /// Moves the chunks that can be moved.
    #[inline]
    pub fn poll(&mut self, io: &mut Io<M>) -> Result {
        let mut index = 0;
        while let Some(&(position, step)) = self.polled.get(index) {
            if self.run_step(position, step, io)? {
                self.polled.remove(index);
            } else {
                index += 1;
            }
        }
        Ok(())
    }

    /// Stops being listed in `Resources::polling`, unless it has steps to poll. Returns whether it is still listed.
    pub fn stays_listed(&mut self) -> bool {
        self.is_listed = self.is_polling();
        self.is_listed
    }

    /// Has a ready step polled. Earlier windows come first, so that they get the slots.
    pub(super) fn begin_polling(&mut self, position: Position, step: u32, io: &mut Io<M>) {
        if let Err(index) = self.polled.binary_search(&(position, step)) {
            self.polled.insert(index, (position, step));
        }
        self.unpark(io);
    }

    /// Has the group polled on the next pass.
    #[inline]
    pub(super) fn unpark(&mut self, io: &mut Io<M>) {
        if !self.is_listed && !io.res.parked.is_empty() {
            io.res.parked.remove(&io.group);
        }
        self.list(io.group, &mut io.res.polling);
        io.res.must_poll = true;
    }

    /// Adds the group's key to `Resources::polling`, unless it is there.
    #[inline]
    pub fn list(&mut self, key: GroupKey, polling: &mut Vec<GroupKey>) {
        if !std::mem::replace(&mut self.is_listed, true) {
            polling.push(key);
        }
    }

    /// Notes that its key has moved from there to `Resources::parked`.
    pub fn park(&mut self) {
        self.is_listed = false;
    }

    /// Takes a publication, a fan-in or a receive with a lane as far as it can go, and returns whether it is done.
    pub(super) fn run_step(
        &mut self,
        position: Position,
        step: u32,
        io: &mut Io<M>,
    ) -> Result<bool> {
        loop {
            let index =
                self.window_index(position).filter(|&index| !self.windows[index].is_done(step));
            let (Some(index), Some(call)) = (index, self.calls.get(position.call)) else {
                return Ok(true);
            };
            let has_moved = match call.step(step).work {
                Work::Publish => self.publish(index, step, io)?,
                Work::FanIn => self.fan_in(index, step, io)?,
                _ => self.receive(index, step, io)?,
            };
            if !has_moved {
                return Ok(false);
            }
        }
    }

    /// Compares this rank's calls with the chunks that its peers have published for them.
    #[cold]
    pub(super) fn compare_published(&self, io: &Io<M>) -> Result {
        let published = io.res.region.iter().flat_map(|region| region.published());
        let mut ours = Vec::from_iter(published.filter(|chunk| chunk.group == io.flow.group()));
        ours.sort_by_key(|chunk| chunk.call);
        ours.iter().try_for_each(|chunk| {
            self.compare(chunk.peer, chunk.call, Signature::from_words(chunk.signature))
        })
    }

    fn publish(&mut self, index: usize, step: u32, io: &mut Io<M>) -> Result<bool> {
        let (window, region) = (&mut self.windows[index], region(&mut io.res.region));
        let (position, offset) = (window.position(), window.cursor(step));
        let call = self.calls.get(position.call).expect("an open window has a call");
        let (longest, most) = chunks::measure(call, position.window, step, region);
        let stride = most.min(longest - offset);
        let outcome = match most {
            0 => Err(Unpublished::NoRoom),
            _ => chunks::publish(
                call,
                (io.flow.group(), position, step),
                (offset, stride, longest),
                region,
            ),
        };
        match outcome {
            Ok(()) => {
                region.wake(call.step(step).members.clone().map(|member| call.step(member).peer));
                window.set_cursor(step, offset + stride);
                if offset + stride < longest {
                    return Ok(true);
                }
                window.published |= 1 << call.step(step).lane.map_or(0, |lane| lane.stage);
            }
            Err(Unpublished::Later) => return Ok(false),
            Err(Unpublished::NoRoom) => {}
        }
        self.count(index, step, usize::MAX, io).map(|()| true)
    }

    fn fan_in(&mut self, index: usize, step: u32, io: &mut Io<M>) -> Result<bool> {
        let window = &mut self.windows[index];
        let (position, left) = (window.position(), window.bytes_left(step));
        let call = self.calls.get_mut(position.call).expect("an open window has a call");
        let offset = call.len(position.window, step) - left;
        let len = match fan_in::gather(
            call,
            (position, step),
            (offset, left),
            window.cursor(step) as u32,
            io,
        )? {
            Ok(len) => len,
            Err(Wait::Member(member)) => {
                window.set_cursor(step, member as usize);
                return Ok(false);
            }
            Err(Wait::Differing) => return self.compare_published(io).map(|()| false),
        };
        if !fan_in::reduce(call, (position, step), (offset, len), io)? {
            return Ok(false);
        }
        if call.step(step).lane.is_some() {
            region(&mut io.res.region)
                .wake(call.step(step).members.clone().map(|member| call.step(member).peer));
        }
        self.count(index, step, len, io).map(|()| true)
    }

    fn receive(&mut self, index: usize, step: u32, io: &mut Io<M>) -> Result<bool> {
        let (position, left) =
            (self.windows[index].position(), self.windows[index].bytes_left(step));
        let call = self.calls.get_mut(position.call).expect("an open window has a call");
        let offset = call.len(position.window, step) - left;
        let (chunk, len) = match chunks::find(
            call,
            (io.flow.group(), position),
            (step, offset, left),
            region(&mut io.res.region),
        )? {
            Source::Chunk(chunk, len) => (chunk, len),
            Source::Absent => return Ok(false),
            Source::Differing => return self.compare_published(io).map(|()| false),
        };
        if !chunks::receive(call, (position.window, step, offset), (&chunk, len), io.res)? {
            return Ok(false);
        }
        region(&mut io.res.region).wake([call.step(step).peer]);
        self.count(index, step, len, io).map(|()| true)
    }
}
