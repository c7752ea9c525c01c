//! A question put to many ranks over the control plane, and their answers.

use std::time::{Duration, Instant};

use super::Shared;
use super::notice::Notice;
use super::rank_set::RankSet;

/// How long ranks have to answer.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Poll<A> {
    topic: u64,
    until: Instant,
    pub(super) missing: RankSet,
    pub(super) answers: Vec<(u32, A)>,
}

impl<A> Poll<A> {
    /// Spreads the notice that `ask` makes of a fresh topic and the ranks that are to answer.
    pub(super) fn open<M>(
        mut whom: RankSet,
        own: A,
        patience: Duration,
        shared: &mut Shared<M>,
        ask: impl FnOnce(u64, RankSet) -> Notice,
    ) -> Self {
        whom.retain(|rank| rank != shared.me && !shared.links.has_ended(rank));
        let topic = shared.fresh_topic();
        shared.links.spread_on(topic, &ask(topic, whom.clone()));
        Self { topic, until: shared.now + patience, missing: whom, answers: vec![(shared.me, own)] }
    }

    pub(super) fn has_topic(&self, topic: u64) -> bool {
        self.topic == topic
    }

    pub(super) fn answer<M>(&mut self, from: u32, topic: u64, answer: A, shared: &mut Shared<M>) {
        if topic == self.topic && self.missing.remove(from) {
            self.answers.push((from, answer));
            if self.missing.is_empty() {
                shared.look_soon();
            }
        }
    }

    /// If it is not, the engine looks again in time.
    pub(super) fn is_over<M>(&self, shared: &mut Shared<M>) -> bool {
        self.missing.is_empty() || shared.is_due(self.until)
    }
}

/// How long rank number `place` of `size` holds back, so that usually only one of them acts. It is
/// less than `most`.
pub(super) fn stagger(place: u32, size: u32, most: Duration) -> Duration {
    (most / size).min(Duration::from_millis(20)) * place
}
