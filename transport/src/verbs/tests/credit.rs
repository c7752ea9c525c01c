//! The credits of two ends, connected by a model of an adapter that delivers and completes writes at any time.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::verbs::credits::{Credits, Entry, Progress, RECEIVE_DEPTH, SEND_DEPTH, Source};

const RING: usize = 4096;
const STAGING: usize = 2048;

struct End {
    credits: Credits,
    /// Writes that have not arrived, each with the place in the stream of its first byte.
    in_flight: VecDeque<(Entry, usize, usize)>,
    progress: Progress,
    /// The place in the peer's stream of each byte of the ring.
    ring: Vec<usize>,
    sent: usize,
    read: usize,
}

impl End {
    fn new() -> Self {
        let (credits, in_flight) = (Credits::new(RING, RING, STAGING), VecDeque::new());
        Self {
            credits,
            in_flight,
            progress: Progress::default(),
            ring: vec![0; RING],
            sent: 0,
            read: 0,
        }
    }

    fn post(&mut self, source: Source, len: usize) {
        self.in_flight.push_back((self.credits.post(source, len), self.sent, len));
        self.sent += len;
        assert!(self.in_flight.len() <= SEND_DEPTH as usize, "the send queue overflowed");
    }

    fn write(&mut self, source: Source, wanted: usize) {
        match wanted.min(self.credits.room(source)) {
            0 => {}
            len => self.post(source, len),
        }
    }

    fn deliver(&mut self, peer: &mut Self) {
        let Some((entry, first, len)) = self.in_flight.pop_front() else { return };
        peer.ring[entry.ring_offset..][..len]
            .iter_mut()
            .zip(first..)
            .for_each(|(byte, at)| *byte = at);
        peer.progress.arrived(len as u32, entry.immediate);
        assert!(peer.progress.writes <= RECEIVE_DEPTH, "no receive was posted");
        self.progress.completions += u32::from(entry.signalled);
    }

    fn poll(&mut self) {
        self.credits.update(std::mem::take(&mut self.progress)).unwrap();
        self.refund();
    }

    fn read(&mut self) {
        let unread = &self.ring[self.credits.unread()];
        assert!(
            unread.iter().copied().eq(self.read..self.read + unread.len()),
            "the ring was overwritten"
        );
        self.read += unread.len();
        self.credits.consume(unread.len());
        self.refund();
    }

    fn refund(&mut self) {
        if self.credits.should_refund() {
            self.post(Source::Inline, 0);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn no_order_of_events_loses_a_byte_or_leaves_an_end_without_credit(
        bursts in prop::collection::vec((any::<bool>(), 0..6u8, 1..150usize, 0..11u32), 1..200),
    ) {
        let mut ends = [End::new(), End::new()];
        for (swap, action, times, magnitude) in bursts {
            ends.rotate_left(swap.into());
            let [near, far] = &mut ends;
            for _ in 0..times {
                match action {
                    0 => near.write(Source::Inline, 1 + magnitude as usize),
                    1 => near.write(Source::Staging, 3 << magnitude),
                    2 => near.write(Source::Caller, 5 << magnitude),
                    3 => near.deliver(far),
                    4 => near.poll(),
                    _ => near.read(),
                }
            }
        }
        for _ in 0..1000 {
            ends.rotate_left(1);
            let [near, far] = &mut ends;
            near.poll();
            near.read();
            near.deliver(far);
        }
        for (near, far) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
            prop_assert!(near.in_flight.is_empty(), "refunds go back and forth for ever");
            prop_assert_eq!((near.sent, near.credits.borrowed()), (far.read, 0));
            prop_assert!(near.credits.room(Source::Staging) > 0);
        }
    }
}

#[test]
fn a_peer_that_breaks_the_rules_is_caught() {
    let update = |bytes, immediate| {
        let mut progress = Progress::default();
        progress.arrived(bytes, immediate);
        Credits::new(RING, RING, STAGING).update(progress)
    };
    assert_eq!(update(RING as u32, 0), Ok(()));
    assert_eq!(update(RING as u32 + 1, 0), Err("the peer wrote more than it had credit for"));
    for immediate in [1, u32::MAX, 1 << 31] {
        assert_eq!(update(0, immediate), Err("the peer gave back more credit than it owed"));
    }
}
