use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::attached::COUNT_BYTES;
use super::*;
use crate::connection::{Batching, ByteStream, Medium};

type Pipe = Arc<Mutex<VecDeque<u8>>>;

/// One end of a connection that moves a varying number of bytes at a time.
struct Trickle {
    incoming: Pipe,
    outgoing: Pipe,
    steps: std::iter::Cycle<std::vec::IntoIter<usize>>,
    /// How many of the last bytes it claims to be reading still, and how many it gets through at each write.
    borrowed: usize,
    pace: usize,
}

impl ByteStream for Trickle {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut bytes = self.outgoing.lock().unwrap();
        let before = bytes.len();
        bytes.extend(parts.iter().flat_map(|part| part.iter()).take(self.steps.next().unwrap()));
        self.borrowed = (self.borrowed + bytes.len() - before).saturating_sub(self.pace);
        Ok(bytes.len() - before)
    }

    fn borrowed(&self) -> usize {
        self.borrowed
    }

    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])> {
        let mut bytes = self.incoming.lock().unwrap();
        let len = self.steps.next().unwrap().min(bytes.len()).min(direct.len() + spare.len());
        for (to, from) in direct.iter_mut().chain(&mut *spare).zip(bytes.drain(..len)) {
            *to = from;
        }
        let placed = len.min(direct.len());
        Ok((placed, &spare[..len - placed]))
    }
}

impl Batching for Trickle {}
impl Readiness for Trickle {}
impl PathInfo for Trickle {
    fn medium(&self) -> Medium {
        Medium::Tcp
    }

    fn path(&self) -> &str {
        "trickle"
    }
}

/// One end of a link. It overwrites each payload as soon as the link lets go of it, as a schedule may.
struct End {
    link: Link<usize, bool>,
    pool: ReplayPool,
    payloads: Vec<Vec<u8>>,
    released: Vec<usize>,
    current: Vec<u8>,
    frames: Vec<(u32, Vec<u8>)>,
}

/// It places frames with an even ordinal, in pieces, and takes the others.
impl Sink for End {
    type Cursor = bool;

    fn begin(&mut self, header: &Header) -> Result<bool, String> {
        self.link.note_acknowledged(header)?;
        self.current = vec![0; header.len as usize];
        Ok(header.ordinal.is_multiple_of(2))
    }

    fn place(&mut self, _: &Header, placed: &bool, offset: usize) -> Option<&mut [u8]> {
        let end = self.current.len().min(offset + 37);
        placed.then(|| &mut self.current[offset..end])
    }

    fn take(&mut self, _: &Header, _: &bool, offset: usize, bytes: &[u8]) {
        assert_eq!(offset % 8, 0);
        self.current[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn end(&mut self, header: &Header, _: bool) -> Result<(), String> {
        if header.kind() != Some(Kind::Ack) {
            self.frames.push((header.ordinal, std::mem::take(&mut self.current)));
        }
        Ok(())
    }
}

impl Payloads<usize> for Vec<Vec<u8>> {
    fn bytes<'a>(&'a self, &index: &usize, offset: usize) -> &'a [u8] {
        self[index][offset..].chunks(11).next().unwrap()
    }
}

/// Every third frame is in the group that gets cancelled.
fn group(index: usize) -> GroupId {
    GroupId { family: 1, serial: index as u64 % 3 }
}

impl End {
    /// An end that copies payloads of up to 200 bytes, with `payloads` queued.
    fn new(payloads: &[Vec<u8>]) -> Self {
        let (mut link, pool) = (Link::default(), ReplayPool::new(1024, 200));
        for (index, payload) in payloads.iter().enumerate() {
            let mut header = Header::new(Kind::Granted);
            (header.len, header.ordinal, header.group) =
                (payload.len() as u32, index as u32, group(index));
            link.push(header, Body::Lent(index), 0);
        }
        let (released, current, frames) = Default::default();
        Self { link, pool, payloads: payloads.to_vec(), released, current, frames }
    }

    #[allow(unsafe_code)]
    fn write(&mut self) {
        let mut released = Vec::new();
        let note = |index, _, fate| released.extend((fate != Fate::Retained).then_some(index));
        // SAFETY: nothing is registered.
        unsafe { self.link.write(&self.payloads, &mut self.pool, note) };
        released.into_iter().for_each(|index| self.release(index));
    }

    fn read(&mut self) -> Result<usize, ReadError> {
        let len = Link::read(self, |end| &mut end.link, &mut [0; 300], Instant::now())?;
        while let Some((index, _)) = self.link.pop_acknowledged(&mut self.pool) {
            self.release(index);
        }
        if self.link.owes_acknowledgement() {
            self.link.acknowledge();
        }
        Ok(len)
    }

    fn release(&mut self, index: usize) {
        self.payloads[index].fill(0xdd);
        self.released.push(index);
    }

    fn cancel(&mut self) {
        self.link.cancel(group(0), &self.payloads);
        self.payloads.iter_mut().step_by(3).for_each(|payload| payload.fill(0xcc));
    }
}

/// Gives both ends a new connection, and returns the pipe that leads to the first.
fn connect(ends: &mut [End; 2], steps: &[usize], pace: usize) -> Pipe {
    let pipes: [Pipe; 2] = Default::default();
    for (index, end) in ends.iter_mut().enumerate() {
        let (incoming, outgoing) = (pipes[index].clone(), pipes[1 - index].clone());
        let steps = Vec::from(steps).into_iter().cycle();
        let connection = Box::new(Trickle { incoming, outgoing, steps, borrowed: 0, pace });
        assert!(end.link.attach(connection, end.link.offsets().generation, false));
    }
    pipes[0].clone()
}

fn exchange(ends: &mut [End; 2], turns: usize) {
    for turn in 0..2 * turns {
        ends[turn % 2].write();
        ends[turn % 2].read().unwrap();
    }
}

fn payloads() -> impl Strategy<Value = Vec<Vec<u8>>> {
    prop::collection::vec(prop::collection::vec(any::<u8>(), 0..400), 0..8)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn frames_arrive_once_through_any_cutting_cancellation_and_loss_of_connections(
        sent in [payloads(), payloads()],
        steps in prop::collection::vec(1..500usize, 1..9),
        lifetimes in prop::collection::vec(0..12usize, 0..8),
        cancel_at in 0..10usize,
        pace in prop_oneof![Just(usize::MAX), 1..200usize],
    ) {
        let mut ends = [End::new(&sent[0]), End::new(&sent[1])];
        for (number, turns) in lifetimes.iter().enumerate() {
            connect(&mut ends, &steps, pace);
            exchange(&mut ends, *turns);
            if number == cancel_at {
                ends[0].cancel();
            }
        }
        connect(&mut ends, &steps, pace);
        exchange(&mut ends, 12_000 / steps.iter().min().unwrap().min(&pace).min(&11));
        for (side, end) in ends.iter().enumerate() {
            let arrived = &ends[1 - side].frames;
            for (ordinal, payload) in arrived {
                prop_assert_eq!(payload, &sent[side][*ordinal as usize]);
            }
            let is_kept = |index: &usize| side == 1 || cancel_at >= lifetimes.len() || !index.is_multiple_of(3);
            let kept = Vec::from_iter((0..sent[side].len()).filter(is_kept));
            prop_assert_eq!(&Vec::from_iter(arrived.iter().map(|frame| frame.0 as usize).filter(is_kept)), &kept);
            let mut released = Vec::from_iter(end.released.iter().copied().filter(is_kept));
            released.sort_unstable();
            prop_assert_eq!(released, kept);
        }
    }
}

#[test]
fn a_small_payload_is_released_when_it_is_written_and_a_large_one_when_it_has_been_read() {
    let mut ends = [End::new(&[vec![1; 400], vec![2; 200]]), End::new(&[])];
    connect(&mut ends, &[999], usize::MAX);
    ends[1].write();
    ends[0].read().unwrap();
    (0..9).for_each(|_| ends[0].write());
    assert_eq!(ends[0].released, [1]);
    exchange(&mut ends, 30);
    assert_eq!(ends[0].released, [1, 0]);
}

#[test]
fn a_link_reports_a_cancelled_frame_until_the_adapter_has_read_it() {
    let mut ends = [End::new(&[vec![7; 400]]), End::new(&[])];
    connect(&mut ends, &[999], 100);
    exchange(&mut ends, 3);
    ends[0].cancel();
    let mut writes = 0;
    while ends[0].link.reads_cancelled().is_some() {
        ends[0].write();
        writes += 1;
    }
    assert_eq!((writes, &ends[0].released[..]), (4, &[][..]));
    exchange(&mut ends, 30);
    assert_eq!(ends[1].frames, [(0, vec![7; 400])], "the frame is finished from a copy");
}

#[test]
fn a_link_refuses_an_earlier_generation_and_counts_its_repairs() {
    let mut ends = [End::new(&[vec![7; 100]]), End::new(&[])];
    for _ in 0..3 {
        connect(&mut ends, &[999], usize::MAX);
        exchange(&mut ends, 5);
    }
    let (incoming, outgoing) = Default::default();
    let stale =
        Trickle { incoming, outgoing, steps: vec![1].into_iter().cycle(), borrowed: 0, pace: 0 };
    assert!(!ends[0].link.attach(Box::new(stale), 2, false));
    let Traffic { rails, repairs } = ends[0].link.traffic().unwrap();
    assert_eq!((repairs, rails.len(), rails[0].is_up), (2, 1, true));
    assert_eq!(rails[0].sent as usize, 3 * COUNT_BYTES + SHORT_HEADER_BYTES + 100);
}

#[test]
fn a_peer_that_breaks_the_rules_is_refused() {
    let (mut overlong, mut too_far) = (Header::new(Kind::Granted), Header::new(Kind::Ack));
    (overlong.len, too_far.acknowledged) = (MAX_PAYLOAD_BYTES as u32 + 1, 1);
    let cases = [
        (0u64, overlong, "over the limit"),
        (0, too_far, "an acknowledgement of 1 bytes"),
        (1, Header::new(Kind::Ack), "resume at byte 1"),
    ];
    for (count, header, rule) in cases {
        let mut ends = [End::new(&[]), End::new(&[])];
        let pipe = connect(&mut ends, &[999], usize::MAX);
        pipe.lock()
            .unwrap()
            .extend(count.to_le_bytes().iter().chain(WireHeader::new(&header).as_bytes()));
        ends[0].write();
        let Err(ReadError::Violation(why)) = ends[0].read().and_then(|_| ends[0].read()) else {
            panic!("it was accepted")
        };
        assert!(why.contains(rule), "{why}");
    }
}
