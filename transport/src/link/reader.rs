//! Cutting a connection's bytes into frames.
//!
//! Every byte that is read has somewhere to go at once, so a link needs no buffer of its own beyond
//! an unfinished header or element, and one group's frames never wait behind another's.

use std::io;

use bytemuck::Zeroable;

use super::frame::{Header, MAX_PAYLOAD_BYTES};
use super::wire::{LONG_HEADER_BYTES, SHORT_HEADER_BYTES, WireHeader};
use crate::connection::ByteStream;

/// [`Sink::take`] gets multiples of this, which every built-in element size divides.
const GRANULE_BYTES: usize = 8;
/// How much is read before knowing what it is. A small message takes one read, and little of a
/// large one takes a detour through the spare buffer.
const GLIMPSE_BYTES: usize = 16 << 10;

/// Where frames go. An `Err` says which rule the peer broke.
pub trait Sink {
    /// The sink's note of where one frame is going.
    type Cursor;

    /// A header has arrived.
    fn begin(&mut self, header: &Header) -> Result<Self::Cursor, String>;

    /// A non-empty place for the payload from `offset` on, which may reach past the frame's end; or
    /// `None` to be handed the bytes through [`take`](Self::take). After `None`, always `None`.
    fn place(&mut self, header: &Header, cursor: &Self::Cursor, offset: usize)
    -> Option<&mut [u8]>;

    /// Payload from `offset` on, at any alignment, cut only at multiples of 8 bytes.
    fn take(&mut self, header: &Header, cursor: &Self::Cursor, offset: usize, bytes: &[u8]);

    /// The whole payload has arrived.
    fn end(&mut self, header: &Header, cursor: Self::Cursor) -> Result<(), String>;
}

/// Why a connection can be read no further.
#[derive(Debug)]
pub enum ReadError {
    /// It broke or ended.
    Io(io::Error),
    /// The peer broke this rule.
    Violation(String),
}

/// The reading end of a link. It keeps its place in a frame while connections come and go.
#[derive(Debug)]
pub struct Reader<C> {
    /// The current frame's header. While there is no cursor, `carried` bytes of the next one are in `next`.
    header: Header,
    next: WireHeader,
    cursor: Option<C>,
    /// How much of the payload the sink has.
    delivered: usize,
    /// An unfinished granule, while there is a cursor.
    granule: [u8; GRANULE_BYTES],
    carried: usize,
    /// The lengths of the last two frames, newest first; 0 for one that the sink had a place for.
    taken: [usize; 2],
    streaming: bool,
    /// Whether a frame has ended whose sender waits for it to be acknowledged.
    owes_ack: bool,
}

impl<C> Default for Reader<C> {
    fn default() -> Self {
        Self {
            header: Header::default(),
            next: WireHeader::zeroed(),
            cursor: None,
            delivered: 0,
            granule: [0; GRANULE_BYTES],
            carried: 0,
            taken: [0; 2],
            streaming: false,
            owes_ack: false,
        }
    }
}

impl<C> Reader<C> {
    /// Reads once, hands what came to `sink`, and returns its length. `spare` is only scratch, and
    /// may be shared among readers.
    pub fn read(
        &mut self,
        stream: &mut dyn ByteStream,
        spare: &mut [u8],
        sink: &mut impl Sink<Cursor = C>,
    ) -> Result<usize, ReadError> {
        let (direct, wanted): (&mut [u8], _) = match &self.cursor {
            // After two frames that went through `spare` in any case, the next probably does too.
            None => (&mut [], GLIMPSE_BYTES + self.taken[0].min(self.taken[1])),
            Some(cursor) => {
                let left = self.header.len as usize - self.delivered;
                // Reading the next header along with this payload saves a system call.
                match sink.place(&self.header, cursor, self.delivered) {
                    Some(place) if place.len() >= left => (&mut place[..left], LONG_HEADER_BYTES),
                    Some(place) => (place, GLIMPSE_BYTES),
                    None => (&mut [], left - self.carried + LONG_HEADER_BYTES),
                }
            }
        };
        let wanted = wanted.min(spare.len());
        let (placed, rest) = stream.read(direct, &mut spare[..wanted]).map_err(ReadError::Io)?;
        self.delivered += placed;
        self.feed(rest, sink).map_err(ReadError::Violation)?;
        let len = placed + rest.len();
        if len > 0 {
            stream.recycle();
        }
        Ok(len)
    }

    /// Whether the latest frame asked to be acknowledged at once.
    pub(super) fn is_streaming(&self) -> bool {
        self.streaming
    }

    /// Whether the sender is waiting for the frame that is half read.
    pub(super) fn is_in_awaited_frame(&self) -> bool {
        self.cursor.is_some() && self.header.wants_ack != 0
    }

    /// Whether a frame that wants an acknowledgement has ended since the last call.
    #[inline]
    pub(super) fn take_owed_ack(&mut self) -> bool {
        std::mem::take(&mut self.owes_ack)
    }

    /// The cursor of a frame that will never be finished.
    pub fn abandon(self) -> Option<C> {
        self.cursor
    }

    /// Takes bytes that have been read already.
    pub(super) fn feed(
        &mut self,
        mut bytes: &[u8],
        sink: &mut impl Sink<Cursor = C>,
    ) -> Result<(), String> {
        loop {
            let len = self.header.len as usize;
            if let Some(cursor) = self.cursor.take_if(|_| self.delivered == len) {
                self.owes_ack |= self.header.wants_ack != 0;
                sink.end(&self.header, cursor)?;
            }
            if bytes.is_empty() {
                return Ok(());
            }
            let used = match self.cursor {
                None => self.feed_header(bytes, sink)?,
                Some(_) => self.feed_payload(bytes, sink),
            };
            bytes = &bytes[used..];
        }
    }

    fn feed_header(
        &mut self,
        bytes: &[u8],
        sink: &mut impl Sink<Cursor = C>,
    ) -> Result<usize, String> {
        let end =
            if self.carried < SHORT_HEADER_BYTES { SHORT_HEADER_BYTES } else { LONG_HEADER_BYTES };
        let used = copy(&mut bytemuck::bytes_of_mut(&mut self.next)[self.carried..end], bytes);
        self.carried += used;
        if self.carried == self.next.header_bytes() {
            self.header = self.next.decode();
            let len = self.header.len;
            if len as usize > MAX_PAYLOAD_BYTES {
                return Err(format!(
                    "a frame of {len} bytes, over the limit of {MAX_PAYLOAD_BYTES}"
                ));
            }
            (self.carried, self.delivered) = (0, 0);
            (self.taken, self.streaming) = ([0, self.taken[0]], self.header.streaming != 0);
            self.cursor = Some(sink.begin(&self.header)?);
        }
        Ok(used)
    }

    fn feed_payload(&mut self, bytes: &[u8], sink: &mut impl Sink<Cursor = C>) -> usize {
        let Self { header, cursor: Some(cursor), delivered, granule, carried, taken, .. } = self
        else {
            return 0;
        };
        let left = header.len as usize - *delivered;
        let bytes = &bytes[..bytes.len().min(left - *carried)];
        if let Some(place) = sink.place(header, cursor, *delivered) {
            let used = copy(place, bytes);
            *delivered += used;
            return used;
        }
        taken[0] = header.len as usize;
        let whole = if bytes.len() == left { left } else { bytes.len() & !(GRANULE_BYTES - 1) };
        if *carried == 0 && whole > 0 {
            sink.take(header, cursor, *delivered, &bytes[..whole]);
            *delivered += whole;
            return whole;
        }
        let granule = &mut granule[..left.min(GRANULE_BYTES)];
        let used = copy(&mut granule[*carried..], bytes);
        *carried += used;
        if *carried == granule.len() {
            sink.take(header, cursor, *delivered, granule);
            *delivered += std::mem::take(carried);
        }
        used
    }
}

fn copy(to: &mut [u8], from: &[u8]) -> usize {
    let len = to.len().min(from.len());
    to[..len].copy_from_slice(&from[..len]);
    len
}
