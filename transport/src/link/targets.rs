//! Letting the peer's adapter write a payload straight into a registered buffer.
//!
//! A receiver that knows where some data will go sends a **target**: a frame that names the data and its place. The
//! sender does not wait for one. If it has a target when it begins a frame, it writes the payload there, and the
//! bytes still count as part of the stream. So acknowledgements and repairs work as they always do.
//!
//! Invariants:
//!
//! - A target is good only on the connection for which it was made.
//! - A frame uses only a target that came before the frame was begun. So its header finds the receiver ready, and
//!   the receiver expects the payload in that very place.
//! - A target is open until the frame that reaches its end has arrived. If its group stops before that, the
//!   connection is revoked, since nothing else keeps the peer's adapter out of the buffer.

use std::collections::VecDeque;
use std::ops::Range;

use super::frame::{GroupId, Header, Kind, Position};
use crate::connection::{Registry, RemoteMemory};

/// Copying fewer bytes costs less than a target does.
pub const LEAST_TARGET_BYTES: usize = 32 << 10;
/// The most open targets of a link. Further data goes through the ring.
const MAX_OPEN: usize = 64;

/// Both ends' targets on one connection.
pub(super) struct Targets {
    registry: Box<dyn Registry>,
    generation: u32,
    /// Our open targets, each with the offset of its end in its data.
    open: Vec<(DataId, u64)>,
    /// The peer's latest targets. One that is forgotten or left over does no harm, since ids are never reused.
    theirs: VecDeque<Target>,
    pub(super) must_revoke: bool,
}

/// Names one step's data or one message.
#[derive(Clone, Copy, PartialEq, Eq)]
struct DataId {
    group: GroupId,
    position: Position,
    ordinal: u32,
    is_message: bool,
}

struct Target {
    id: DataId,
    /// The bytes of the data that it is for, and the place of the first.
    bytes: Range<u64>,
    memory: RemoteMemory,
    /// How much of our stream had been written when it came.
    since: u64,
}

impl DataId {
    /// The data that a frame belongs to or has a target for.
    fn of(header: &Header) -> Option<Self> {
        let is_message = match header.kind()? {
            Kind::Granted | Kind::Eager | Kind::StepTarget => false,
            Kind::MessageData | Kind::MessageTarget => true,
            _ => return None,
        };
        Some(Self {
            group: header.group,
            position: header.position,
            ordinal: header.ordinal,
            is_message,
        })
    }
}

impl Targets {
    pub(super) fn new(registry: Box<dyn Registry>, generation: u32) -> Self {
        let (open, theirs) = (Vec::with_capacity(MAX_OPEN), VecDeque::with_capacity(MAX_OPEN));
        Self { registry, generation, open, theirs, must_revoke: false }
    }

    pub(super) fn has_room(&self) -> bool {
        self.open.len() < MAX_OPEN && !self.registry.is_empty()
    }

    /// Opens a target on the registered part of `place`, unless it has one, and completes `header` to say so.
    pub(super) fn open(&mut self, mut header: Header, place: &[u8]) -> Option<Header> {
        let (range, keys) = self.registry.find(place)?;
        let entry = (DataId::of(&header)?, header.offset + range.end as u64);
        if range.len() < LEAST_TARGET_BYTES
            || self.open.len() == MAX_OPEN
            || self.open.contains(&entry)
        {
            return None;
        }
        self.open.push(entry);
        header.offset += range.start as u64;
        let address = place[range.start..].as_ptr() as u64;
        header.grant = Position { call: address, window: range.len() as u64 };
        (header.signature, header.credit) = (bytemuck::cast(keys), self.generation);
        Some(header)
    }

    /// Closes the targets that a frame which has arrived reaches the end of.
    #[inline]
    pub(super) fn close(&mut self, header: &Header) {
        if self.open.is_empty() || header.len == 0 {
            return;
        }
        let (id, end) = (DataId::of(header), header.offset.saturating_add(header.len.into()));
        self.open.retain(|&(open, its_end)| Some(open) != id || its_end > end);
    }

    pub(super) fn cancel(&mut self, group: GroupId) {
        self.must_revoke |= self.open.iter().any(|(id, _)| id.group == group);
    }

    /// Takes one of the peer's targets, when `sent` bytes of our stream have been written.
    pub(super) fn accept(&mut self, header: &Header, sent: u64) {
        let Some(id) = DataId::of(header).filter(|_| header.credit == self.generation) else {
            return;
        };
        let Position { call: address, window: len } = header.grant;
        let memory = RemoteMemory { address, keys: bytemuck::cast(header.signature) };
        if self.theirs.len() == MAX_OPEN {
            self.theirs.pop_front();
        }
        let bytes = header.offset..header.offset.saturating_add(len);
        self.theirs.push_back(Target { id, bytes, memory, since: sent });
    }

    #[inline]
    pub(super) fn has_theirs(&self) -> bool {
        !self.theirs.is_empty()
    }

    /// Of the `payload` bytes of a frame that begins at `start` in our stream, finds the first run that has a target.
    /// Returns that run, counted from the first of those bytes, and its place.
    pub(super) fn find(
        &self,
        header: &Header,
        start: u64,
        payload: Range<usize>,
    ) -> Option<(Range<usize>, RemoteMemory)> {
        let id = DataId::of(header)?;
        let (first, last) =
            (header.offset + payload.start as u64, header.offset + payload.end as u64);
        let Target { bytes, memory, .. } = self.theirs.iter().find(|target| {
            let Range { start: from, end: to } = target.bytes;
            target.id == id && target.since <= start && from.max(first) < to.min(last)
        })?;
        let (from, to) = (bytes.start.max(first), bytes.end.min(last));
        let address = memory.address.wrapping_add(from - bytes.start);
        Some(((from - first) as usize..(to - first) as usize, RemoteMemory { address, ..*memory }))
    }
}
