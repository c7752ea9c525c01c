//! A link: all that joins this rank to one peer.
//!
//! A link is one numbered stream of bytes in each direction, cut into frames. It owns the frames that
//! wait to be written, the frame that is being read, and the offset of each stream. A [`Connection`] only
//! carries the bytes, and the link outlives it.
//!
//! ```text
//! Unused --request--> Connecting --attach--> Open --stop_sending--> Draining
//!    ^                                         |                       |
//!    +------reopen------ Closed <----close-----+-----------------------+
//! ```
//!
//! Closing discards both streams, so the next connection begins a new generation at offset 0. No method
//! blocks or reads a clock.

mod frame;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::time::Instant;

use bincode::{Decode, Encode};
pub use frame::{GroupId, HEADER_BYTES, Header, Kind, MAX_PAYLOAD_BYTES, Position};
pub use reader::{ReadError, Reader, Sink};
pub use writer::Payloads;
use writer::Writer;

use crate::connection::{Connection, PathInfo, RailTraffic, Readiness};

/// So many small frames for one peer, with no frame from any rank in between, make a stream. A rank
/// that streams is not waiting for answers, so its frames are worth gathering into fewer packets.
const STREAM_FRAMES: u32 = 4;
const SMALL_FRAME_BYTES: u32 = 16 << 10;

/// One end of a link. `P` says where a queued frame's payload lies, and `C` where an incoming one goes.
pub struct Link<P, C> {
    state: State,
    offsets: Offsets,
    writer: Writer<P>,
    /// `reader` and `connection` are taken out during a read, so that the sink can queue frames on the link.
    reader: Option<Box<Reader<C>>>,
    connection: Option<Box<dyn Connection>>,
    /// A connection on which a write has failed is still read to its end, which may hold a goodbye.
    writable: bool,
    /// While an adapter may be reading cancelled frames, the offsets sent by the first cancellation and by the last.
    cancelled: Option<(u64, u64)>,
    batching: BatchState,
    last_read: Option<Instant>,
    /// The latest connection's path, and what the earlier generations carried.
    earlier: Option<RailTraffic>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unused,
    /// Frames are queued until a connection comes.
    Connecting,
    Open,
    /// The connection is only read, and new frames are dropped.
    Draining,
    /// There is no connection, and new frames are dropped.
    Closed,
}

/// How far one end of a link has got in the two streams.
#[derive(Clone, Copy, Debug, Default, Encode, Decode)]
pub struct Offsets {
    /// How many earlier connections have broken, or could not be made.
    pub generation: u32,
    /// The bytes that this end has written.
    pub sent: u64,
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
            offsets: Offsets::default(),
            writer: Writer::default(),
            reader: None,
            connection: None,
            writable: false,
            cancelled: None,
            batching: BatchState::default(),
            last_read: None,
            earlier: None,
        }
    }
}

impl<P, C> Link<P, C> {
    /// Notes that the link is needed. Returns true if a connection should now be asked for.
    #[inline]
    pub fn request(&mut self) -> bool {
        let unused = self.state == State::Unused;
        if unused {
            self.state = State::Connecting;
        }
        unused
    }

    /// Takes a connection, and returns true. A link that has one or is closed drops it instead.
    pub fn attach(&mut self, connection: Box<dyn Connection>, relayed: bool) -> bool {
        if !matches!(self.state, State::Unused | State::Connecting) {
            return false;
        }
        let (sent, received) = self.earlier.as_ref().map_or((0, 0), |t| (t.sent, t.received));
        let (path, medium) = (connection.path().into(), connection.medium());
        self.earlier = Some(RailTraffic { path, medium, sent, received });
        self.batching = BatchState { possible: !relayed, ..BatchState::default() };
        (self.state, self.connection, self.writable) = (State::Open, Some(connection), true);
        true
    }

    /// Writes no more to the connection, which can still be read.
    pub fn stop_sending(&mut self) {
        (self.state, self.writable) = (State::Draining, false);
    }

    /// Drops the connection and the queued frames. Returns the cursor of a frame that was half read.
    pub fn close(&mut self) -> Option<C> {
        let Self { offsets, reader, earlier, last_read, .. } = std::mem::take(self);
        let Offsets { generation, sent, received } = offsets;
        let add = |t: RailTraffic| RailTraffic {
            sent: t.sent + sent,
            received: t.received + received,
            ..t
        };
        (self.state, self.offsets.generation) = (State::Closed, generation);
        (self.earlier, self.last_read) = (earlier.map(add), last_read);
        reader?.abandon()
    }

    /// Lets a link that has no connection take one of `generation`.
    pub fn reopen(&mut self, generation: u32) {
        debug_assert!(!self.is_connected());
        (self.state, self.offsets.generation) = (State::Unused, generation);
    }

    /// Queues a frame, unless the link is closed or draining. `frames_received` counts those from all peers.
    #[inline]
    pub fn push(&mut self, mut header: Header, payload: P, frames_received: u64) {
        if matches!(self.state, State::Draining | State::Closed) {
            return;
        }
        let BatchState { run: (frames, since), .. } = self.batching;
        let goes_on = since == frames_received && header.len <= SMALL_FRAME_BYTES;
        self.batching.run = (if goes_on { frames.saturating_add(1) } else { 1 }, frames_received);
        header.streaming = self.is_streaming().into();
        self.batching.wanted &= header.streaming != 0;
        self.writer.push(header, payload);
    }

    /// Writes once, and gives `written` each frame that the connection has finished with. Returns whether
    /// anything changed, and whether the connection may have room for more.
    ///
    /// # Safety
    ///
    /// A payload in registered memory must stay unchanged until its frame has been given to `written`; or
    /// has been [cancelled](Self::cancel), and the link no longer [reads it](Self::reads_cancelled); or the
    /// link has been closed or dropped.
    #[allow(unsafe_code)]
    #[inline]
    pub unsafe fn write(
        &mut self,
        payloads: &impl Payloads<P>,
        mut written: impl FnMut(&Header, P),
    ) -> (bool, bool) {
        let has_output = self.has_output();
        let Some(connection) = self.connection.as_mut().filter(|_| has_output) else {
            return (false, false);
        };
        if self.batching.on && !self.batching.wanted {
            self.batching.on = false;
            connection.batch(false);
        }
        // SAFETY: the caller keeps the payloads as the writer requires.
        let Ok((taken, had_room)) = (unsafe { self.writer.write(&mut **connection, payloads) })
        else {
            self.writable = false;
            return (true, false);
        };
        self.offsets.sent += taken as u64;
        let is_read =
            |(_, until): &mut (_, u64)| *until + connection.borrowed() as u64 <= self.offsets.sent;
        let mut changed = self.cancelled.take_if(is_read).is_some() || taken > 0;
        let mut asked_for_ack = false;
        while let Some((header, payload)) = self.writer.pop_written() {
            (changed, asked_for_ack) = (true, header.streaming != 0);
            written(&header, payload);
        }
        // Later frames may wait only behind one that asks to be acknowledged. The last frame that was
        // queued may have been cancelled, so this looks at the last that was written.
        if asked_for_ack && !self.batching.on && self.is_streaming() && self.writer.is_empty() {
            (self.batching.on, self.batching.wanted) = (true, true);
            self.connection.iter_mut().for_each(|connection| connection.batch(true));
        }
        (changed, had_room)
    }

    /// Reads once from the link that `link` finds in `sink`, and returns how many bytes came. The sink owns
    /// the link so that it can queue frames as it takes others. `spare` is only scratch.
    #[inline]
    pub fn read<S: Sink<Cursor = C>>(
        sink: &mut S,
        link: impl Fn(&mut S) -> &mut Self,
        spare: &mut [u8],
        now: Instant,
    ) -> Result<usize, ReadError> {
        let this = link(sink);
        let Some(mut connection) = this.connection.take() else { return Ok(0) };
        let mut reader = this.reader.take().unwrap_or_default();
        let result = reader.read(&mut *connection, spare, sink);
        let this = link(sink);
        if let Ok(len @ 1..) = result {
            this.offsets.received += len as u64;
            this.last_read = Some(now);
            if reader.is_streaming() {
                connection.acknowledge();
            }
        }
        (this.connection, this.reader) = (Some(connection), Some(reader));
        result
    }

    /// Forgets a group's queued frames. One that is half written is finished from a copy.
    pub fn cancel(&mut self, group: GroupId, payloads: &impl Payloads<P>) {
        if self.writer.cancel(|header| header.group == group, payloads) {
            self.cancelled =
                Some((self.reads_cancelled().unwrap_or(self.offsets.sent), self.offsets.sent));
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
        self.writable && (!self.writer.is_empty() || self.cancelled.is_some())
    }

    /// Whether every queued frame has been written.
    pub fn is_flushed(&self) -> bool {
        self.writer.is_empty()
    }

    /// Whether it has a connection.
    pub fn is_connected(&self) -> bool {
        matches!(self.state, State::Open | State::Draining)
    }

    /// How far this end has got.
    pub fn offsets(&self) -> Offsets {
        self.offsets
    }

    /// When a byte last arrived.
    pub fn last_read(&self) -> Option<Instant> {
        self.last_read
    }

    /// Its connection, to sleep on.
    pub fn readiness(&mut self) -> Option<&mut dyn Readiness> {
        Some(&mut **self.connection.as_mut()?)
    }

    /// The path of its latest connection, if it has had one.
    pub fn path(&self) -> Option<&str> {
        self.earlier.as_ref().map(|traffic| &*traffic.path)
    }

    /// As [`PathInfo::outage`].
    pub fn outage(&self) -> Option<String> {
        self.connection.as_deref().and_then(PathInfo::outage)
    }

    /// What each rail has carried. The first rail's figures include all earlier connections.
    pub fn traffic(&self) -> Option<Vec<RailTraffic>> {
        let (earlier, Offsets { sent, received, .. }) = (self.earlier.as_ref()?, self.offsets);
        let mut rails = self.connection.as_deref().map_or(&[][..], PathInfo::rails).to_vec();
        rails.extend(rails.is_empty().then(|| RailTraffic { sent, received, ..earlier.clone() }));
        rails[0].sent += earlier.sent;
        rails[0].received += earlier.received;
        Some(rails)
    }

    fn is_streaming(&self) -> bool {
        self.batching.possible && self.batching.run.0 >= STREAM_FRAMES
    }
}
