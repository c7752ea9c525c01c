use std::collections::VecDeque;
use std::io::{self, IoSlice};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::connection::{Batching, ByteStream, Medium};

/// Moves a varying number of bytes at a time.
struct Trickle {
    bytes: VecDeque<u8>,
    steps: std::iter::Cycle<std::vec::IntoIter<usize>>,
    /// How many of the last bytes it claims to be reading still, and how many it gets through at each write.
    borrowed: usize,
    pace: usize,
}

impl Trickle {
    fn new(steps: Vec<usize>) -> Self {
        Self {
            bytes: VecDeque::new(),
            steps: steps.into_iter().cycle(),
            borrowed: 0,
            pace: usize::MAX,
        }
    }
}

impl ByteStream for Trickle {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let before = self.bytes.len();
        let step = self.steps.next().unwrap();
        self.bytes.extend(parts.iter().flat_map(|part| part.iter()).take(step));
        self.borrowed = (self.borrowed + self.bytes.len() - before).saturating_sub(self.pace);
        Ok(self.bytes.len() - before)
    }

    fn borrowed(&self) -> usize {
        self.borrowed
    }

    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])> {
        let len = self.steps.next().unwrap().min(self.bytes.len()).min(direct.len() + spare.len());
        for (to, from) in direct.iter_mut().chain(&mut *spare).zip(self.bytes.drain(..len)) {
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

/// Places frames with an even ordinal, in pieces, and takes the others.
#[derive(Default)]
struct Collect {
    current: Vec<u8>,
    frames: Vec<(u32, Vec<u8>)>,
}

impl Sink for Collect {
    type Cursor = bool;

    fn begin(&mut self, header: &Header) -> Result<bool, String> {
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
        self.frames.push((header.ordinal, std::mem::take(&mut self.current)));
        Ok(())
    }
}

impl Payloads<usize> for Vec<Vec<u8>> {
    fn bytes<'a>(&'a self, &index: &usize, offset: usize) -> &'a [u8] {
        self[index][offset..].chunks(11).next().unwrap()
    }
}

fn read_all(stream: &mut Trickle) -> Result<Vec<(u32, Vec<u8>)>, ReadError> {
    let (mut reader, mut sink) = (Reader::default(), Collect::default());
    while !stream.bytes.is_empty() {
        reader.read(stream, &mut [0; 300], &mut sink)?;
    }
    Ok(sink.frames)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn frames_survive_any_cutting_and_any_cancellation(
        payloads in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..400), 1..8),
        steps in prop::collection::vec(1..500usize, 1..9),
        cancel_after in 0..12usize,
        pace in prop_oneof![Just(usize::MAX), 1..200usize],
    ) {
        let (mut stream, mut writer) = (Trickle { pace, ..Trickle::new(steps) }, Writer::default());
        let mut finished = 0;
        for (index, payload) in payloads.iter().enumerate() {
            let mut header = Header::new(Kind::Granted);
            (header.len, header.ordinal) = (payload.len() as u32, index as u32);
            writer.push(header, index);
        }
        let bytes = &payloads;
        for turn in 0.. {
            if turn == cancel_after {
                writer.cancel(|header| header.ordinal % 3 == 0, bytes);
            }
            if writer.is_empty() {
                break;
            }
            // SAFETY: nothing is registered.
            #[allow(unsafe_code)]
            unsafe { writer.write(&mut stream, bytes) }.unwrap();
            while let Some((header, _)) = writer.pop_written() {
                finished += header.frame_bytes();
                prop_assert!(finished + stream.borrowed <= stream.bytes.len(), "a borrowed frame was let go");
            }
        }
        let frames = read_all(&mut stream).unwrap();
        for (ordinal, payload) in &frames {
            prop_assert_eq!(payload, &payloads[*ordinal as usize]);
        }
        let kept = |ordinal: &u32| !ordinal.is_multiple_of(3);
        let arrived: Vec<_> = frames.iter().map(|frame| frame.0).filter(kept).collect();
        prop_assert_eq!(arrived, (0..payloads.len() as u32).filter(kept).collect::<Vec<_>>());
    }
}

#[test]
fn an_overlong_frame_is_refused() {
    let mut header = Header::new(Kind::Granted);
    header.len = MAX_PAYLOAD_BYTES as u32 + 1;
    let mut stream = Trickle::new(vec![999]);
    stream.bytes.extend(bytemuck::bytes_of(&header));
    let Err(ReadError::Violation(why)) = read_all(&mut stream) else { panic!("it was accepted") };
    assert!(why.contains("over the limit"), "{why}");
}

/// A link that has been given one frame of 400 bytes, and a connection whose adapter reads 100 bytes a write.
fn link_with_a_frame() -> Link<usize, bool> {
    let (mut link, mut header) = (Link::default(), Header::new(Kind::Granted));
    header.len = 400;
    link.push(header, 0, 0);
    assert!(link.attach(Box::new(Trickle { pace: 100, ..Trickle::new(vec![999]) }), false));
    link
}

#[allow(unsafe_code)]
fn write(link: &mut Link<usize, bool>) {
    // SAFETY: nothing is registered.
    unsafe { link.write(&vec![vec![7; 400]], |_, _| ()) };
}

#[test]
fn a_link_reports_a_cancelled_frame_until_the_adapter_has_read_it() {
    let mut link = link_with_a_frame();
    write(&mut link);
    link.cancel(GroupId::default(), &vec![vec![7; 400]]);
    let (cancelled_at, mut writes) = (link.offsets().sent, 1);
    while link.has_output() {
        assert_eq!(link.reads_cancelled(), Some(cancelled_at));
        write(&mut link);
        writes += 1;
    }
    assert_eq!((writes, link.reads_cancelled()), (cancelled_at.div_ceil(100), None));
    assert_eq!(link.offsets().sent, 504, "the frame is finished from a copy");
}

#[test]
fn a_link_outlives_its_connection_and_counts_each_generation_from_zero() {
    let mut link = link_with_a_frame();
    (0..6).for_each(|_| write(&mut link));
    link.close();
    link.push(Header::new(Kind::Update), 0, 0);
    assert!(link.is_flushed() && !link.attach(Box::new(Trickle::new(vec![999])), false));
    link.reopen(1);
    assert!(link.request() && link.attach(Box::new(Trickle::new(vec![999])), false));
    link.push(Header::new(Kind::Update), 0, 0);
    write(&mut link);
    assert_eq!((link.offsets().generation, link.offsets().sent), (1, HEADER_BYTES as u64));
    assert_eq!(link.traffic().unwrap()[0].sent, 504 + HEADER_BYTES as u64);
}
