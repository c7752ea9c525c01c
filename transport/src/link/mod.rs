//! A link: all that joins this rank to one peer.
//!
//! A link is one numbered stream of bytes in each direction, cut into frames. A [`Connection`] only carries the
//! bytes, and the link outlives it:
//!
//! - Every header says how many bytes its sender has read. The link keeps what it has written until the peer has
//!   acknowledged it in that way. It copies a small frame, and retains a large one where it lies.
//! - On a new connection, each end first sends how many bytes it has read, and writes nothing more until it has the
//!   other's count. Each stream then goes on from that byte, even in the middle of a header.
//! - An end stops reading the old connection before it sends its count, so the count is exact. A repair that is cut
//!   short therefore changes nothing.
//!
//! ```text
//! Unused --request--> Connecting --attach--> Resuming --the peer's count--> Open
//!                         ^                   ^    |                          |
//!                         |                   +----+---------attach-----------+
//!                         +------------------------+-------disconnect---------+
//! ```
//!
//! Closing is final. No method blocks or reads a clock.

mod attached;
mod direct;
mod frame;
mod outgoing;
mod reader;
mod replay;
mod resume;
mod retained;
mod targets;
#[cfg(test)]
mod tests;
mod traffic;
mod wire;
mod writer;

use std::time::Instant;

use attached::Attached;
use bincode::{Decode, Encode};
pub use frame::{GroupId, Header, Kind, MAX_PAYLOAD_BYTES, Position};
pub use outgoing::{Body, Payloads};
pub use reader::{ReadError, Reader, Sink};
pub use replay::ReplayPool;
pub use targets::LEAST_TARGET_BYTES;
use targets::Targets;
pub use traffic::Traffic;
pub use wire::{LONG_HEADER_BYTES, SHORT_HEADER_BYTES, WireHeader};
pub use writer::Fate;
use writer::Writer;

use crate::connection::{Connection, PathInfo, Readiness};

/// So many small frames for one peer, with no frame from any rank in between, make a stream. A rank
/// that streams is not waiting for answers, so its frames are worth gathering into fewer packets.
const STREAM_FRAMES: u32 = 4;
const SMALL_FRAME_BYTES: u32 = 16 << 10;

/// One end of a link. `P` says where a queued frame's payload lies, and `C` where an incoming one goes.
pub struct Link<P, C> {
    state: State,
    /// The least generation that its next connection may have.
    generation: u32,
    received: u64,
    /// How many of those bytes the peer wants to have acknowledged.
    wanted: u64,
    writer: Writer<P>,
    /// Whether new frames are dropped, apart from acknowledgements.
    is_draining: bool,
    /// `reader` and `attached` are taken out during a read, so that the sink can queue frames on the link.
    reader: Option<Box<Reader<C>>>,
    attached: Option<Box<Attached>>,
    /// Only a connection with direct writes has them.
    targets: Option<Box<Targets>>,
    /// A connection on which a write has failed is still read to its end, which may hold a goodbye.
    writable: bool,
    /// Whether the connection has to be flushed before anything more is written.
    must_flush: bool,
    /// While an adapter may be reading cancelled frames, the offsets sent by the first cancellation and by the last.
    cancelled: Option<(u64, u64)>,
    batching: BatchState,
    last_read: Option<Instant>,
    /// What the earlier connections carried.
    earlier: Traffic,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unused,
    /// Frames are queued until a connection comes.
    Connecting,
    /// The ends are exchanging their counts. Ours may have yet to be written.
    Resuming {
        must_write: bool,
    },
    Open,
    Closed,
}

/// How far one end of a link has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Offsets {
    /// The least generation that its next connection may have. A pair's connections have ascending generations.
    pub generation: u32,
    /// The bytes that this end has read.
    pub received: u64,
}

#[derive(Default)]
struct BatchState {
    /// A relay would not pass on the prompt acknowledgements that batching needs.
    possible: bool,
    /// How many small frames in a row have been queued, and how many frames the rank had received then.
    run: (u32, u64),
    /// Whether the connection is batching, and whether all the frames queued since then allow that.
    on: bool,
    wanted: bool,
}

impl<P, C> Default for Link<P, C> {
    fn default() -> Self {
        Self {
            state: State::Unused,
            generation: 0,
            received: 0,
            wanted: 0,
            writer: Writer::default(),
            is_draining: false,
            reader: None,
            attached: None,
            targets: None,
            writable: false,
            must_flush: false,
            cancelled: None,
            batching: BatchState::default(),
            last_read: None,
            earlier: Traffic::default(),
        }
    }
}

impl<P: Copy, C> Link<P, C> {
    /// Notes that the link is needed. Returns true if a connection should now be asked for.
    #[inline]
    pub fn request(&mut self) -> bool {
        let unused = self.state == State::Unused;
        if unused {
            self.state = State::Connecting;
        }
        unused
    }

    /// Moves to `connection`, and returns true. A link that is closed or has had a later one drops it instead.
    pub fn attach(
        &mut self,
        mut connection: Box<dyn Connection>,
        generation: u32,
        relayed: bool,
    ) -> bool {
        if self.state == State::Closed || generation < self.generation {
            connection.abort();
            return false;
        }
        self.disconnect();
        self.earlier.repairs += u64::from(self.has_been_connected());
        self.targets =
            connection.registry().map(|registry| Box::new(Targets::new(registry, generation)));
        self.attached = Some(Box::new(Attached::new(connection, self.received, relayed)));
        self.batching = BatchState { possible: !relayed, ..BatchState::default() };
        (self.state, self.writable) = (State::Resuming { must_write: true }, true);
        self.generation = generation.saturating_add(1);
        true
    }

    /// Resets the connection, if there is one. Both streams wait for the next.
    pub fn disconnect(&mut self) {
        if let Some(mut attached) = self.attached.take() {
            attached.connection.abort();
            self.earlier.add(attached.rails(), false);
            (self.state, self.writable, self.cancelled) = (State::Connecting, false, None);
            (self.must_flush, self.targets) = (false, None);
        }
    }

    /// Drops the frames that are queued from now on. The link still reads, and acknowledges what it reads.
    pub fn drain(&mut self) {
        self.is_draining = true;
    }

    /// Writes nothing more. A byte that reached the socket of a process that has exited would make its kernel reset
    /// the connection, and discard what it has yet to send.
    pub fn stop_sending(&mut self) {
        (self.is_draining, self.writable) = (true, false);
    }

    /// Ends the connection in good order, and drops both streams. Each retained payload goes to `report`. Returns the
    /// cursor of a frame that was half read.
    pub fn close(
        &mut self,
        pool: &mut ReplayPool,
        report: impl FnMut(P, usize, Fate),
    ) -> Option<C> {
        self.attached.take().inspect(|attached| self.earlier.add(attached.rails(), true));
        self.writer.clear(pool, report);
        (self.state, self.is_draining, self.targets) = (State::Closed, true, None);
        (self.writable, self.must_flush, self.cancelled) = (false, false, None);
        self.reader.take()?.abandon()
    }

    /// Queues a frame, unless the link is closed or draining. `frames_received` counts those from all peers.
    #[inline]
    pub fn push(&mut self, mut header: Header, body: Body<P>, frames_received: u64) {
        if self.is_draining {
            return;
        }
        let BatchState { run: (frames, since), .. } = self.batching;
        let goes_on = since == frames_received && header.len <= SMALL_FRAME_BYTES;
        self.batching.run = (if goes_on { frames.saturating_add(1) } else { 1 }, frames_received);
        header.streaming = self.is_streaming().into();
        self.batching.wanted &= header.streaming != 0;
        self.writer.push(header, body);
    }

    /// Whether the peer wants an acknowledgement that no frame has carried yet. The owner must then call
    /// [`acknowledge`](Self::acknowledge) soon.
    #[inline]
    pub fn owes_acknowledgement(&self) -> bool {
        self.writer.told() < self.wanted
    }

    /// Whether the peer is waiting for a frame that has arrived only in part.
    pub fn is_in_awaited_frame(&self) -> bool {
        self.reader.as_ref().is_some_and(|reader| reader.is_in_awaited_frame())
    }

    /// Has the link tell the peer how much it has read.
    pub fn acknowledge(&mut self) {
        if self.state != State::Closed {
            (self.wanted, self.batching.wanted) = (0, false);
            self.writer.push_acknowledgement();
        }
    }

    /// Has the link ask the peer how much that has read.
    pub fn request_acknowledgement(&mut self) {
        if self.state != State::Closed {
            let mut header = Header::new(Kind::Ack);
            (header.wants_ack, self.batching.wanted) = (1, false);
            self.writer.push(header, Body::EMPTY);
        }
    }

    /// Writes once, and tells `report` of each lent payload that the connection has finished with. Returns whether
    /// anything changed, and whether the connection may have room for more.
    ///
    /// # Safety
    ///
    /// A payload in registered memory must stay unchanged until it has been released or acknowledged; or has been
    /// [cancelled](Self::cancel), and the link no longer [reads it](Self::reads_cancelled); or the link has dropped
    /// the connection.
    #[allow(unsafe_code)]
    #[inline]
    pub unsafe fn write(
        &mut self,
        payloads: &impl Payloads<P>,
        pool: &mut ReplayPool,
        report: impl FnMut(P, usize, Fate),
    ) -> (bool, bool) {
        let has_output = self.has_output();
        let Some(attached) = self.attached.as_mut().filter(|_| has_output) else {
            return (false, false);
        };
        if self.must_flush {
            self.writable = attached.connection.flush().is_ok();
            self.must_flush = attached.connection.holds_output();
            return (!self.must_flush || !self.writable, !self.must_flush && self.writable);
        } else if !attached.has_sent_count() {
            return self.write_count();
        }
        let connection = &mut *attached.connection;
        if self.batching.on && !self.batching.wanted {
            self.batching.on = false;
            connection.batch(false);
        }
        let targets = self.targets.as_deref();
        // SAFETY: the caller keeps the payloads as the writer requires.
        let written =
            unsafe { self.writer.write(connection, self.received, payloads, pool, targets) };
        let Ok((taken, had_room)) = written else {
            self.writable = false;
            return (true, false);
        };
        attached.sent += taken as u64;
        self.must_flush = connection.holds_output();
        let is_read =
            |(_, until): &mut (_, u64)| *until + connection.borrowed() as u64 <= self.writer.sent();
        let changed = self.cancelled.take_if(is_read).is_some() || taken > 0;
        let streaming = self.writer.retire(payloads, pool, report);
        // Later frames may wait only behind one that asks TCP to acknowledge it. The last frame that was
        // queued may have been cancelled, so this looks at the last that was written.
        let may_batch = self.batching.possible && self.batching.run.0 >= STREAM_FRAMES;
        if streaming == Some(true) && !self.batching.on && may_batch && self.writer.is_empty() {
            (self.batching.on, self.batching.wanted) = (true, true);
            connection.batch(true);
        }
        (changed || streaming.is_some(), had_room)
    }

    /// Reads once from the link that `link` finds in `sink`, and returns how many bytes came. The sink owns
    /// the link so that it can queue frames as it takes others. `spare` is only scratch.
    ///
    /// The sink must pass each header to [`note_acknowledged`](Self::note_acknowledged).
    #[inline]
    pub fn read<S: Sink<Cursor = C>>(
        sink: &mut S,
        link: impl Fn(&mut S) -> &mut Self,
        spare: &mut [u8],
        now: Instant,
    ) -> Result<usize, ReadError> {
        let this = link(sink);
        let Some(mut attached) = this.attached.take() else { return Ok(0) };
        let mut reader = this.reader.take().unwrap_or_default();
        let result = match this.state {
            State::Open => reader.read(&mut *attached.connection, spare, sink).map(|len| (0, len)),
            _ => Self::read_count(&mut attached, &mut reader, sink, &link),
        };
        let this = link(sink);
        let result = result.map(|(count, stream)| {
            this.received += stream as u64;
            count + stream
        });
        if let Ok(len @ 1..) = result {
            attached.received += len as u64;
            this.last_read = Some(now);
            if reader.is_streaming() {
                attached.connection.acknowledge();
            }
            if reader.take_owed_ack() {
                this.wanted = this.received;
            }
        }
        (this.attached, this.reader) = (Some(attached), Some(reader));
        this.revoke_if_due();
        result
    }

    /// Takes the acknowledgement in a header from the peer. An error says which rule the peer broke.
    #[inline]
    pub fn note_acknowledged(&mut self, header: &Header) -> Result<(), String> {
        self.writer.note_acknowledged(header.acknowledged)
    }

    /// Whether [`pop_acknowledged`](Self::pop_acknowledged) has anything to do.
    #[inline]
    pub fn has_acknowledged(&self) -> bool {
        self.writer.can_forget()
    }

    /// The next retained payload that the peer has acknowledged, and its length. Call this until it returns nothing
    /// after [`note_acknowledged`](Self::note_acknowledged), and after each read.
    #[inline]
    pub fn pop_acknowledged(&mut self, pool: &mut ReplayPool) -> Option<(P, usize)> {
        self.writer.pop_acknowledged(pool)
    }

    /// The next payload that the peer has acknowledged before the adapter has reported it as sent, and its length. It
    /// is then released. Call this until it returns nothing, once [`pop_acknowledged`](Self::pop_acknowledged) does.
    #[inline]
    pub fn pop_borrowed(&mut self) -> Option<(P, usize)> {
        self.writer.pop_borrowed()
    }

    /// Lets go of a group's payloads. Its frames that have begun to be written stay in the stream as copies. If the
    /// group has an open target, the connection is revoked: at once, or as soon as the read in progress has ended.
    pub fn cancel(&mut self, group: GroupId, payloads: &impl Payloads<P>) {
        self.targets.iter_mut().for_each(|targets| targets.cancel(group));
        self.revoke_if_due();
        let doomed = |header: &WireHeader| header.decode().group == group && !header.is(Kind::Ack);
        if self.writer.cancel(doomed, payloads) && self.state == State::Open {
            let sent = self.writer.sent();
            self.cancelled = Some((self.reads_cancelled().unwrap_or(sent), sent));
        }
    }

    /// If an adapter may still be reading the payload of a cancelled frame, the offset at which frames were
    /// first cancelled. Each write finds out anew.
    pub fn reads_cancelled(&self) -> Option<u64> {
        self.cancelled.map(|(first, _)| first)
    }

    /// Whether a write could get anything done.
    #[inline]
    pub fn has_output(&self) -> bool {
        self.writable
            && match self.state {
                _ if self.must_flush => true,
                State::Open => !self.writer.is_empty() || self.cancelled.is_some(),
                state => state == State::Resuming { must_write: true },
            }
    }

    /// Whether a write on its connection has failed. The kernel reports a reset only once, so the read after such a
    /// write may see what looks like an orderly end.
    pub fn has_failed_to_write(&self) -> bool {
        self.is_connected() && !self.writable
    }

    /// Whether every queued frame has been written.
    pub fn is_flushed(&self) -> bool {
        self.writer.is_empty() && !self.must_flush
    }

    /// Whether the peer has acknowledged every frame that was queued.
    pub fn is_delivered(&self) -> bool {
        self.writer.is_delivered()
    }

    /// Whether the peer owes this end an answer: an acknowledgement, or the count that begins a connection.
    pub fn awaits_answer(&self) -> bool {
        matches!(self.state, State::Resuming { .. }) || !self.is_delivered()
    }

    /// Whether it has a connection.
    pub fn is_connected(&self) -> bool {
        matches!(self.state, State::Resuming { .. } | State::Open)
    }

    /// Whether it drops new frames.
    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    /// Whether it has been closed.
    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    /// Whether it has ever had a connection.
    pub fn has_been_connected(&self) -> bool {
        self.generation > 0
    }

    /// How far this end has got.
    pub fn offsets(&self) -> Offsets {
        Offsets { generation: self.generation, received: self.received }
    }

    /// When a byte last arrived.
    pub fn last_read(&self) -> Option<Instant> {
        self.last_read
    }

    /// Its connection, to sleep on.
    pub fn readiness(&mut self) -> Option<&mut dyn Readiness> {
        Some(&mut *self.attached.as_mut()?.connection)
    }

    /// Facts about its connection.
    pub fn path_info(&self) -> Option<&dyn PathInfo> {
        Some(&*self.attached.as_ref()?.connection)
    }

    /// The path of its latest connection, if it has had one.
    pub fn path(&self) -> Option<&str> {
        let earlier = || self.earlier.rails.first().map(|rail| &*rail.path);
        self.path_info().map(PathInfo::path).or_else(earlier)
    }

    /// What it has carried, if it has had a connection.
    pub fn traffic(&self) -> Option<Traffic> {
        let mut traffic = self.earlier.clone();
        self.attached.iter().for_each(|attached| traffic.add(attached.rails(), true));
        self.has_been_connected().then_some(traffic)
    }

    fn is_streaming(&self) -> bool {
        self.batching.possible && self.batching.run.0 >= STREAM_FRAMES
    }
}
