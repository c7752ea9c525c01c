//! Two ledgers, joined by a model of an adapter that delivers and completes whenever it likes.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::verbs::ledger::{Entry, Ledger, News, RECEIVE_DEPTH, SEND_DEPTH, Source};

const RING: usize = 4096;
const STAGING: usize = 2048;

struct End {
    ledger: Ledger,
    /// Writes that have not arrived, each with the place in the stream of its first byte.
    flying: VecDeque<(Entry, usize, usize)>,
    news: News,
    /// The place in the peer's stream of each byte of the ring.
    ring: Vec<usize>,
    sent: usize,
    read: usize,
}

impl End {
    fn new() -> Self {
        let (ledger, flying) = (Ledger::new(RING, RING, STAGING), VecDeque::new());
        Self { ledger, flying, news: News::default(), ring: vec![0; RING], sent: 0, read: 0 }
    }

    fn post(&mut self, source: Source, len: usize) {
        self.flying.push_back((self.ledger.post(source, len), self.sent, len));
        self.sent += len;
        assert!(self.flying.len() <= SEND_DEPTH as usize, "the send queue overflowed");
    }

    fn write(&mut self, source: Source, wanted: usize) {
        match wanted.min(self.ledger.room(source)) {
            0 => {}
            len => self.post(source, len),
        }
    }

    fn deliver(&mut self, peer: &mut Self) {
        let Some((entry, first, len)) = self.flying.pop_front() else { return };
        peer.ring[entry.ring_offset..][..len]
            .iter_mut()
            .zip(first..)
            .for_each(|(byte, at)| *byte = at);
        peer.news.arrived(len as u32, entry.immediate);
        assert!(peer.news.writes <= RECEIVE_DEPTH, "no receive was posted");
        self.news.completions += u32::from(entry.signalled);
    }

    fn listen(&mut self) {
        self.ledger.hear(std::mem::take(&mut self.news)).unwrap();
        self.refund();
    }

    fn read(&mut self) {
        let unread = &self.ring[self.ledger.unread()];
        assert!(
            unread.iter().copied().eq(self.read..self.read + unread.len()),
            "the ring was overwritten"
        );
        self.read += unread.len();
        self.ledger.consume(unread.len());
        self.refund();
    }

    fn refund(&mut self) {
        if self.ledger.should_refund() {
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
                    4 => near.listen(),
                    _ => near.read(),
                }
            }
        }
        for _ in 0..1000 {
            ends.rotate_left(1);
            let [near, far] = &mut ends;
            near.listen();
            near.read();
            near.deliver(far);
        }
        for (near, far) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
            prop_assert!(near.flying.is_empty(), "refunds go back and forth for ever");
            prop_assert_eq!((near.sent, near.ledger.borrowed()), (far.read, 0));
            prop_assert!(near.ledger.room(Source::Staging) > 0);
        }
    }
}

#[test]
fn a_peer_that_breaks_the_rules_is_caught() {
    let heard = |bytes, immediate| {
        let mut news = News::default();
        news.arrived(bytes, immediate);
        Ledger::new(RING, RING, STAGING).hear(news)
    };
    assert_eq!(heard(RING as u32, 0), Ok(()));
    assert_eq!(heard(RING as u32 + 1, 0), Err("the peer wrote more than it had credit for"));
    for immediate in [1, u32::MAX, 1 << 31] {
        assert_eq!(heard(0, immediate), Err("the peer gave back more credit than it owed"));
    }
}
