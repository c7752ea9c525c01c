//! Dialling the candidate paths to a peer with staggered starts, as in Happy Eyeballs (RFC 8305).

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ringway_base::clock;
use ringway_base::timer::sleep_until;

use super::{DialLimits, Dialler, Progress, Proven, Purpose, Stage};
use crate::path::{Candidate, DialError};

/// A candidate's head start over the next one, while there is no sign that it works.
const STAGGER: Duration = Duration::from_millis(100);
/// The head start of a candidate that a probe proved, or whose TCP connection is up. A link lasts as long as the job,
/// so one lost packet or a busy moment should not cost it the better network.
const LONG_STAGGER: Duration = Duration::from_millis(1500);

impl Dialler {
    /// Dials the candidates in order, each with a head start, and returns the first to be proven. If all fail, returns
    /// the reason for each.
    pub(crate) async fn race(
        &self,
        peer: u32,
        purpose: Purpose,
        limits: DialLimits,
    ) -> Result<Proven, Vec<(Candidate, DialError)>> {
        let candidates = self.candidates(peer);
        let progress: Vec<_> = candidates.iter().map(|_| Progress::default()).collect();
        let (mut running, mut failures) = (FuturesUnordered::new(), Vec::new());
        for (index, (candidate, progress)) in candidates.iter().zip(&progress).enumerate() {
            running.push(async move {
                (index, self.dial(peer, purpose, candidate, limits, progress).await)
            });
            let (started, last) = (clock::now(), index + 1 == candidates.len());
            let promising =
                || self.is_proven(peer, candidate) || progress.get() != Stage::Connecting;
            loop {
                let stagger = if promising() { LONG_STAGGER } else { STAGGER };
                tokio::select! {
                    biased;
                    finished = running.next() => match finished {
                        Some((_, Ok(proven))) => return Ok(proven),
                        Some((loser, Err(failure))) => {
                            failures.push((candidates[loser], failure));
                            if loser == index && !last {
                                break;
                            }
                        }
                        None => break,
                    },
                    () = sleep_until(started + stagger), if !last => {
                        if stagger == LONG_STAGGER || !promising() {
                            break;
                        }
                    }
                }
            }
        }
        Err(failures)
    }
}
