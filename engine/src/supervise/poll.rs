//! A question put to many ranks over the control plane, and their answers.

use std::time::{Duration, Instant};

use super::context::Context;
use super::notice::Notice;
use ringway_base::RankSet;

pub struct Poll<A> {
    topic: u64,
    until: Instant,
    missing: RankSet,
    answers: Vec<(u32, A)>,
}

impl<A> Poll<A> {
    /// Floods the notice that `ask` makes of a fresh topic and of the ranks that are to answer.
    pub fn open(
        mut whom: RankSet,
        own: A,
        patience: Duration,
        cx: &mut Context,
        ask: impl FnOnce(u64, RankSet) -> Notice,
    ) -> Self {
        whom = whom.without(cx.peers.ended());
        whom.remove(cx.me);
        let topic = cx.fresh_topic();
        cx.flood(topic, &ask(topic, whom.clone()));
        Self { topic, until: cx.now + patience, missing: whom, answers: vec![(cx.me, own)] }
    }

    /// Takes a rank's answer, if it is to this poll.
    pub fn answer(&mut self, from: u32, topic: u64, answer: A, cx: &Context) {
        if topic == self.topic && self.missing.remove(from) {
            self.answers.push((from, answer));
            if self.missing.is_empty() {
                cx.tick_soon();
            }
        }
    }

    /// Whether all have answered or the time is up. Otherwise this asks for a tick.
    pub fn is_over(&self, cx: &Context) -> bool {
        self.missing.is_empty() || cx.is_due(self.until)
    }

    /// The answers, and the ranks that have given none.
    pub fn result(&self) -> (&[(u32, A)], &RankSet) {
        (&self.answers, &self.missing)
    }
}

/// How long the rank at `index` of `size` holds back, so that usually only one of them acts. It is less
/// than `most`.
pub fn stagger(index: u32, size: u32, most: Duration) -> Duration {
    (most / size).min(Duration::from_millis(20)) * index
}
