//! Which routes have passed their latest test. A route names both its ports by their addresses, so what one link
//! has learnt serves every later link to the same host.

use std::time::{Duration, Instant};

use bincode::{Decode, Encode};
use rustc_hash::FxHashMap;

use super::route::Route;

/// After this long, a route that failed is worth another try.
const FAILURE_TTL: Duration = Duration::from_secs(60);
const MAX_ROUTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Verdicts(FxHashMap<Route, (bool, Instant)>);

/// The outcome of a test, as one rank tells the other. The least is the one that counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub(super) struct Verdict {
    age_millis: u64,
    pub(super) works: bool,
}

impl Verdicts {
    pub(super) fn get(&self, route: &Route, now: Instant) -> Option<Verdict> {
        let &(works, when) = self.0.get(route)?;
        let age = now.saturating_duration_since(when);
        (works || age < FAILURE_TTL)
            .then_some(Verdict { age_millis: age.as_millis() as u64, works })
    }

    pub(super) fn record(&mut self, route: Route, works: bool, now: Instant) {
        if self.0.len() == MAX_ROUTES {
            self.0.clear();
        }
        self.0.insert(route, (works, now));
    }
}
