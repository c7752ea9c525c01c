//! The credits of two ends, connected by a model of an adapter that delivers and completes writes at any time.

use std::collections::VecDeque;
use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::verbs::credits::{
    Arrival, Credits, Destination, Entry, Input, RECEIVE_DEPTH, SEND_DEPTH, Source,
};

const RING: usize = 4096;
const STAGING: usize = 2048;

struct End {
    credits: Credits,
    /// Writes that have not arrived, each with the places of its bytes in the stream.
    in_flight: VecDeque<(Entry, Destination, Range<usize>)>,
    arrivals: Vec<Arrival>,
    completions: u32,
    /// The place in the peer's stream of each byte of the ring, and of each unread byte that came directly.
    ring: Vec<usize>,
    direct: VecDeque<usize>,
    sent: usize,
    read: usize,
}

impl End {
    fn new() -> Self {
        let (in_flight, arrivals, completions, direct, sent, read) = Default::default();
        let (credits, ring) = (Credits::new(RING, RING, STAGING), vec![0; RING]);
        Self { credits, in_flight, arrivals, completions, ring, direct, sent, read }
    }

    fn post(&mut self, source: Source, to: Destination, len: usize) {
        let entry = self.credits.post(source, to, len, false);
        self.in_flight.push_back((entry, to, self.sent..self.sent + len));
        self.sent += len;
        assert!(self.in_flight.len() <= SEND_DEPTH as usize, "the send queue overflowed");
    }

    fn write(&mut self, source: Source, to: Destination, wanted: usize) {
        match wanted.min(self.credits.room(source, to)) {
            0 => {}
            len => self.post(source, to, len),
        }
    }

    fn deliver(&mut self, peer: &mut Self) {
        let Some((entry, to, bytes)) = self.in_flight.pop_front() else { return };
        peer.arrivals.push(Arrival { len: bytes.len() as u32, immediate: entry.immediate });
        assert!(peer.arrivals.len() <= RECEIVE_DEPTH as usize, "no receive was posted");
        match to {
            Destination::Ring => {
                let place = &mut peer.ring[entry.ring_offset..][..bytes.len()];
                place.iter_mut().zip(bytes).for_each(|(byte, at)| *byte = at);
            }
            Destination::Direct => peer.direct.extend(bytes),
        }
        self.completions += u32::from(entry.signalled);
    }

    fn poll(&mut self) {
        self.arrivals.drain(..).for_each(|arrival| self.credits.arrive(arrival).unwrap());
        self.credits.complete(std::mem::take(&mut self.completions));
        self.refund();
    }

    fn read(&mut self) {
        let bytes = match self.credits.input() {
            Some(Input::Ring(range)) => self.ring[range].to_vec(),
            Some(Input::Direct(len)) => self.direct.drain(..len.min(300)).collect(),
            None => return,
        };
        let expected = self.read..self.read + bytes.len();
        assert!(bytes.iter().copied().eq(expected), "bytes were overwritten, or are out of order");
        self.read += bytes.len();
        self.credits.consume(bytes.len());
        self.refund();
    }

    fn refund(&mut self) {
        if self.credits.should_refund() {
            self.post(Source::Inline, Destination::Ring, 0);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn no_order_of_events_loses_a_byte_or_leaves_an_end_without_credit(
        bursts in prop::collection::vec((any::<bool>(), 0..8u8, 1..150usize, 0..11u32), 1..200),
    ) {
        let mut ends = [End::new(), End::new()];
        for (swap, action, times, magnitude) in bursts {
            ends.rotate_left(swap.into());
            let [near, far] = &mut ends;
            for _ in 0..times {
                match action {
                    0 => near.write(Source::Inline, Destination::Ring, 1 + magnitude as usize),
                    1 => near.write(Source::Staging, Destination::Ring, 3 << magnitude),
                    2 => near.write(Source::Caller(0), Destination::Ring, 5 << magnitude),
 5 => near.write(Source::Staging, Destination::Direct, 1 << magnitude),
 6 => near.write(Source::Caller(0), Destination::Direct, 1 << magnitude),
                    3 => near.deliver(far),
                    4 => near.poll(),
                    _ => near.read(),
                }
            }
        }
        for _ in 0..2000 {
            ends.rotate_left(1);
            let [near, far] = &mut ends;
            near.poll();
            near.read();
            near.deliver(far);
        }
        for (near, far) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
            prop_assert!(near.in_flight.is_empty(), "refunds go back and forth for ever");
            prop_assert_eq!((near.sent, near.credits.borrowed_from()), (far.read, None));
            prop_assert!(near.credits.room(Source::Staging, Destination::Ring) > 0);
        }
    }
}

#[test]
fn a_peer_that_breaks_the_rules_is_caught() {
    let update =
        |len, immediate| Credits::new(RING, RING, STAGING).arrive(Arrival { len, immediate });
    assert_eq!(update(RING as u32, 0), Ok(()));
    assert_eq!(update(RING as u32 + 1, 0), Err("the peer wrote more than it had credit for"));
    for immediate in [1, u32::MAX, 1 << 30] {
        assert_eq!(update(0, immediate), Err("the peer gave back more credit than it owed"));
    }
    let mut credits = Credits::new(RING, RING, STAGING);
    let direct =
        (0..).take_while(|_| credits.arrive(Arrival { len: u32::MAX, immediate: 1 << 31 }).is_ok());
    assert_eq!(direct.count(), RECEIVE_DEPTH as usize);
}
