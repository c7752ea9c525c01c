//! One end of a link. The input is a script: it queues and cancels frames, replaces the connection, and plays a
//! peer that resumes and acknowledges at any offset.
//!
//! - The link refuses an offset exactly if it has not written that far, or the peer has acknowledged more.
//! - After a resume it writes what it wrote there before. Only a frame of which the peer has no byte may change: it
//!   may carry a later acknowledgement, or be cancelled.
//! - Every frame that is not cancelled is in the stream once, and its payload is released once and never read again.

use std::mem::offset_of;
use std::time::Instant;

use ringway_fuzz::pipe::{Pipe, PipeConnection};
use ringway_fuzz::{Input, assert_printable};
use ringway_transport::connection::Medium;
use ringway_transport::link::{
    Body, Fate, GroupId, Header, Kind, Link, Payloads, ReadError, ReplayPool, SHORT_HEADER_BYTES,
    Sink, WireHeader,
};

const MAX_STEPS: usize = 200;
const COUNT_BYTES: usize = 8;
const GROUPS: usize = 3;
/// The pool copies payloads of up to this length, and is full after a few.
const LONGEST_COPIED_BYTES: usize = 200;
const POOL_BYTES: usize = 2 << 10;

pub fn run(input: &mut Input<'_>) {
    let pool = ReplayPool::new(POOL_BYTES, LONGEST_COPIED_BYTES);
    let mut end = End { pool, ..End::default() };
    let script =
        (0..MAX_STEPS).try_for_each(|_| if input.is_empty() { Ok(()) } else { end.step(input) });
    if let Err(rule) = script.and_then(|()| end.finish()) {
        assert_printable(rule);
    }
    end.link.close(&mut end.pool, |index, _, _| end.queued.release(index));
}

#[derive(Default)]
struct End {
    link: Link<usize, ()>,
    pool: ReplayPool,
    queued: Queued,
    peer: Option<Peer>,
    /// The link's stream, as far as it is written, and how much of it the peer has acknowledged.
    written: Vec<u8>,
    acknowledged: u64,
    /// Whether the link has run over shared memory, for which it keeps nothing.
    was_lossless: bool,
    /// The stream as it was before the last resume, with `None` for the bytes that may change.
    earlier: Vec<Option<u8>>,
    /// Where its frames start.
    earlier_starts: Vec<usize>,
    /// The peer's stream, how many frames that has, and how many of them have arrived.
    theirs: Vec<u8>,
    their_frames: u32,
    arrived_frames: u32,
    /// Whether the last read met an acknowledgement of bytes that were not written.
    was_overacknowledged: bool,
}

/// The peer's end of the present connection.
struct Peer {
    to_link: Pipe,
    from_link: Pipe,
    /// The count that the peer began with.
    count: u64,
    /// The count that the link should begin with, and as much as it has written of that.
    expected_count: u64,
    heard_count: Vec<u8>,
    /// How much of the peer's stream has been put on a connection, and how many bytes the link has read from this one.
    fed: usize,
    read: usize,
    /// Whether the peer sends frames before it has the link's count.
    is_hasty: bool,
}

/// The frames that have been queued, by their ordinals.
#[derive(Default)]
struct Queued(Vec<Frame>);

struct Frame {
    payload: Vec<u8>,
    group: GroupId,
    is_lent: bool,
    is_cancelled: bool,
}

impl End {
    fn step(&mut self, input: &mut Input<'_>) -> Result<(), String> {
        match input.below(12) {
            0 | 1 => self.queue(input),
            2..=4 => (0..=input.below(16)).for_each(|_| self.write()),
            5 | 6 => (0..=input.below(16)).try_for_each(|_| self.read().map(drop))?,
            7 => self.send(self.offset(input), input.flag(), input.below(20)),
            8 => {
                let step_bytes = input.pick(&[usize::MAX, 1, 5, 37, SHORT_HEADER_BYTES + 4]);
                let mut connection =
                    PipeConnection::new(&Pipe::default(), &Pipe::default(), step_bytes);
                connection.medium =
                    input.pick(&[Medium::Tcp, Medium::Verbs, Medium::Tcp, Medium::Shm]);
                if connection.medium == Medium::Verbs {
                    connection.pace_bytes = 1 + input.below(256);
                }
                self.connect(connection, self.offset(input), input.byte() == 1);
            }
            9 => self.cancel(group(input)),
            10 => {
                self.link.disconnect();
                self.peer = None;
            }
            _ if input.flag() => self.link.acknowledge(),
            _ => self.link.request_acknowledgement(),
        }
        Ok(())
    }

    /// An offset in the link's stream. Most are ones that a peer may name.
    fn offset(&self, input: &mut Input<'_>) -> u64 {
        let (first, last, distance) =
            (self.acknowledged, self.written.len() as u64, input.number());
        match input.below(8) {
            0..=2 => last.saturating_sub(distance).max(first),
            3..=5 => first.saturating_add(distance).min(last),
            6 => last.wrapping_add(distance),
            _ => first.wrapping_sub(distance),
        }
    }

    fn queue(&mut self, input: &mut Input<'_>) {
        let (index, len, is_lent) = (self.queued.0.len(), 2 * input.below(256), input.below(4) > 0);
        let mut header = Header::new(Kind::Granted);
        (header.len, header.ordinal, header.group) = (len as u32, index as u32, group(input));
        let payload = pattern(header.ordinal, len);
        let body = if is_lent { Body::Lent(index) } else { Body::Owned(payload.clone()) };
        self.queued.0.push(Frame { payload, group: header.group, is_lent, is_cancelled: false });
        self.link.push(header, body, self.arrived_frames.into());
    }

    fn cancel(&mut self, group: GroupId) {
        self.link.cancel(group, &self.queued);
        for frame in self.queued.0.iter_mut().filter(|frame| frame.group == group) {
            (frame.is_lent, frame.is_cancelled) = (false, true);
        }
        if let Some(&start) = self.earlier_starts.iter().find(|&&start| start >= self.written.len())
        {
            self.earlier.truncate(start);
        }
    }

    fn connect(&mut self, connection: PipeConnection, count: u64, is_hasty: bool) {
        let (to_link, from_link) = (connection.incoming.clone(), connection.outgoing.clone());
        to_link.bytes().extend(count.to_le_bytes());
        self.was_lossless |= connection.medium == Medium::Shm;
        let offsets = self.link.offsets();
        assert!(self.link.attach(Box::new(connection), offsets.generation, false));
        self.peer = Some(Peer {
            to_link,
            from_link,
            count,
            expected_count: offsets.received,
            heard_count: Vec::new(),
            fed: offsets.received as usize,
            read: 0,
            is_hasty,
        });
    }

    /// Adds a frame to the peer's stream.
    fn send(&mut self, acknowledged: u64, wants_ack: bool, len: usize) {
        let mut header = Header::new(Kind::Granted);
        (header.len, header.ordinal) = (len as u32, self.their_frames);
        (header.acknowledged, header.wants_ack) = (acknowledged, wants_ack.into());
        self.theirs.extend(WireHeader::new(&header).as_bytes());
        self.theirs.extend(pattern(header.ordinal, len));
        self.their_frames += 1;
    }

    #[allow(unsafe_code)]
    fn write(&mut self) {
        let mut released = Vec::new();
        let report = |index, _, fate| released.extend((fate != Fate::Retained).then_some(index));
        // SAFETY: no payload is in registered memory.
        unsafe { self.link.write(&self.queued, &mut self.pool, report) };
        released.into_iter().for_each(|index| self.queued.release(index));

        let Some(peer) = &mut self.peer else { return };
        for byte in peer.from_link.bytes().drain(..) {
            if peer.heard_count.len() < COUNT_BYTES {
                peer.heard_count.push(byte);
                assert!(peer.expected_count.to_le_bytes().starts_with(&peer.heard_count));
                continue;
            }
            assert!(peer.read >= COUNT_BYTES, "the link wrote before it knew where to resume");
            let (offset, before) = (self.written.len(), self.earlier.get(self.written.len()));
            assert_eq!(
                before.copied().flatten().unwrap_or(byte),
                byte,
                "byte {offset} has changed"
            );
            self.written.push(byte);
        }
    }

    fn read(&mut self) -> Result<usize, String> {
        let Some(peer) = &mut self.peer else { return Ok(0) };
        let has_heard_count = peer.heard_count.len() == COUNT_BYTES;
        if has_heard_count || peer.is_hasty {
            peer.to_link.bytes().extend(&self.theirs[peer.fed..]);
            peer.fed = self.theirs.len();
        }
        let (pipe, count, before) = (peer.to_link.clone(), peer.count, peer.read);
        let unread = pipe.bytes().len();
        let outcome = Link::read(self, |end| &mut end.link, &mut [0; 300], Instant::now());
        let after = before + unread - pipe.bytes().len();
        self.peer.iter_mut().for_each(|peer| peer.read = after);

        if before < COUNT_BYTES && after >= COUNT_BYTES {
            let is_sound = (self.acknowledged..=self.written.len() as u64).contains(&count);
            assert!(outcome.is_ok() == is_sound || (is_sound && self.was_lossless), "{outcome:?}");
            if outcome.is_ok() {
                self.resume(count as usize);
            }
        } else {
            let is_early = after > COUNT_BYTES && !has_heard_count;
            assert_eq!(outcome.is_err(), is_early || self.was_overacknowledged, "{outcome:?}");
        }
        while let Some((index, _)) = self.link.pop_acknowledged(&mut self.pool) {
            self.queued.release(index);
        }
        outcome.map_err(|error| match error {
            ReadError::Violation(rule) => rule,
            ReadError::Io(error) => panic!("a pipe cannot fail: {error}"),
        })
    }

    fn resume(&mut self, offset: usize) {
        self.earlier = self.written.iter().copied().map(Some).collect();
        self.earlier_starts = starts(&self.written);
        let fields = offset_of!(WireHeader, wants_ack)..offset_of!(WireHeader, acknowledged) + 8;
        for start in self.earlier_starts.iter().filter(|&&start| start >= offset) {
            let bytes = self.earlier.iter_mut().skip(start + fields.start).take(fields.len());
            bytes.for_each(|byte| *byte = None);
        }
        self.written.truncate(offset);
        self.acknowledged = offset as u64;
    }

    /// Has a sound peer take the rest of the stream, and checks the whole of it.
    fn finish(&mut self) -> Result<(), String> {
        let connection = PipeConnection::new(&Pipe::default(), &Pipe::default(), usize::MAX);
        self.connect(connection, self.acknowledged, false);
        self.settle()?;
        self.send(self.written.len() as u64, false, 0);
        self.settle()?;
        assert!(self.link.is_delivered() && self.arrived_frames == self.their_frames);
        assert!(self.queued.0.iter().all(|frame| !frame.is_lent), "a payload was never released");

        let mut queued = self.queued.0.iter().enumerate();
        for start in starts(&self.written) {
            let wire = WireHeader::read(&self.written[start..]).unwrap();
            let header = wire.decode();
            if header.kind() != Some(Kind::Ack) {
                let found = queued.find(|(index, frame)| {
                    *index == header.ordinal as usize || !frame.is_cancelled
                });
                let (index, frame) = found.expect("a frame was repeated");
                assert_eq!(index, header.ordinal as usize, "a frame was lost or repeated");
                assert_eq!(
                    self.written[start + wire.header_bytes()..start + wire.frame_bytes()],
                    frame.payload
                );
            }
        }
        assert!(queued.all(|(_, frame)| frame.is_cancelled), "a frame was lost");
        Ok(())
    }

    fn settle(&mut self) -> Result<(), String> {
        while self.read()? > 0 || self.link.has_output() {
            self.write();
        }
        Ok(())
    }
}

impl Sink for End {
    type Cursor = ();

    fn begin(&mut self, header: &Header) -> Result<(), String> {
        assert_eq!(header.ordinal, self.arrived_frames);
        self.was_overacknowledged = header.acknowledged > self.written.len() as u64;
        self.link.note_acknowledged(header)?;
        assert!(!self.was_overacknowledged);
        self.acknowledged = self.acknowledged.max(header.acknowledged);
        Ok(())
    }

    fn place(&mut self, _: &Header, (): &(), _: usize) -> Option<&mut [u8]> {
        None
    }

    fn take(&mut self, header: &Header, (): &(), offset: usize, bytes: &[u8]) {
        assert_eq!(*bytes, pattern(header.ordinal, offset + bytes.len())[offset..]);
    }

    fn end(&mut self, _: &Header, (): ()) -> Result<(), String> {
        self.arrived_frames += 1;
        Ok(())
    }
}

impl Queued {
    fn release(&mut self, index: usize) {
        assert!(std::mem::take(&mut self.0[index].is_lent), "a payload was released twice");
    }
}

impl Payloads<usize> for Queued {
    fn bytes<'a>(&'a self, &index: &usize, offset: usize) -> &'a [u8] {
        let Frame { payload, is_lent, .. } = &self.0[index];
        assert!(is_lent, "the link read a payload that it had let go of");
        &payload[offset..payload.len().min(offset + 97)]
    }
}

fn group(input: &mut Input<'_>) -> GroupId {
    GroupId { family: 1, serial: input.below(GROUPS) as u64 }
}

fn pattern(ordinal: u32, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 ^ ordinal as u8).collect()
}

/// The offsets at which the frames of `stream` start. The last frame may be cut short.
fn starts(stream: &[u8]) -> Vec<usize> {
    let next = |&start: &usize| Some(start + WireHeader::read(stream.get(start..)?)?.frame_bytes());
    std::iter::successors(Some(0), next).take_while(|&start| start < stream.len()).collect()
}
