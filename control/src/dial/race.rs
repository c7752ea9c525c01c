//! Dialling the candidate paths to a peer with staggered starts, as in Happy Eyeballs (RFC 8305). A candidate that
//! fails is dialled again, for as long as the race runs.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use ringway_base::clock;
use ringway_base::timer::{sleep, sleep_until};

use super::{DialLimits, Dialler, Progress, Proven, Purpose, Stage};
use crate::path::{Candidate, DialError};

/// A candidate's head start over the next one, while there is no sign that it works.
const STAGGER: Duration = Duration::from_millis(100);
/// The head start of a candidate whose TCP connection is up, and of a proven one for a pair's first connection. A
/// busy moment should not cost a link the better network.
const LONG_STAGGER: Duration = Duration::from_millis(1500);
/// The head start of a proven candidate in a repair, for which calls are waiting.
const REPAIR_STAGGER: Duration = Duration::from_millis(350);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a handshake may take at first, in a repair and otherwise. Each timeout doubles the limit, since the
/// peer may be paused.
const REPAIR_HANDSHAKE: Duration = Duration::from_secs(3);
const FIRST_HANDSHAKE: Duration = Duration::from_secs(10);
/// How long a candidate rests after a failure: a proven one, and one that has never been seen to work.
const REST: Duration = Duration::from_millis(250);
const UNPROVEN_REST: Duration = Duration::from_secs(3);
/// How many failures an error lists.
const MAX_FAILURES: usize = 8;

/// The dials of one rank to another, and how each has fared.
pub(crate) struct Race<'a> {
    dialler: &'a Dialler,
    peer: u32,
    purpose: Purpose,
    lanes: Vec<Lane>,
}

struct Lane {
    candidate: Candidate,
    /// Whether the candidate is known to have worked, as a probed one has and loopback does.
    is_proven: bool,
    is_down: bool,
    progress: Progress,
    failure: Mutex<Option<DialError>>,
}

impl Lane {
    /// Why it has not got through so far.
    fn latest_failure(&self) -> DialError {
        match (self.progress.get(), &*self.failure.lock()) {
            (Stage::Connecting, Some(failure)) => failure.clone(),
            (Stage::Connecting, None) => DialError::NoReply,
            (_, Some(DialError::LargePacketsStall)) => DialError::LargePacketsStall,
            (Stage::Greeting | Stage::Proving, _) => DialError::NoHandshake,
        }
    }
}

impl<'a> Race<'a> {
    pub(crate) fn new(dialler: &'a Dialler, peer: u32, purpose: Purpose) -> Self {
        let lane = |candidate| Lane {
            is_proven: dialler.is_local(peer) || dialler.is_proven(peer, &candidate),
            is_down: dialler.is_down(peer, &candidate),
            candidate,
            progress: Progress::default(),
            failure: Mutex::default(),
        };
        let mut lanes = Vec::from_iter(dialler.candidates(peer).into_iter().map(lane));
        lanes.sort_by_key(|lane| (!lane.is_proven, lane.is_down));
        Self { dialler, peer, purpose, lanes }
    }

    /// Returns the first connection to be proven. Each time that the peer's own port turns a connection
    /// away, it calls `refused`.
    pub(crate) async fn run(&self, refused: impl Fn()) -> Proven {
        let dial = async |index: usize, rest, handshake| {
            let Lane { candidate, is_proven, progress, .. } = &self.lanes[index];
            if rest {
                sleep(if *is_proven { REST } else { UNPROVEN_REST }).await;
            }
            let limits =
                DialLimits { hedged: *is_proven, ..DialLimits::new(CONNECT_TIMEOUT, handshake) };
            let outcome =
                self.dialler.dial(self.peer, self.purpose, candidate, limits, progress).await;
            progress.reach(Stage::Connecting);
            (index, handshake, outcome)
        };
        let (mut running, mut started, mut since) = (FuturesUnordered::new(), 0, clock::now());
        let mut may_start = true;
        loop {
            if std::mem::take(&mut may_start) && started < self.lanes.len() {
                running.push(dial(started, false, self.first_handshake()));
                (started, since) = (started + 1, clock::now());
            }
            let due =
                || since + self.lanes[..started].last().map_or(STAGGER, |last| self.stagger(last));
            let (index, handshake, outcome) = tokio::select! {
                biased;
                Some(finished) = running.next() => finished,
                () = sleep_until(due()), if started < self.lanes.len() => {
                    may_start = due() <= clock::now();
                    continue;
                }
                // The peer has no address.
                else => std::future::pending().await,
            };
            let failure = match outcome {
                Ok(proven) => {
                    self.fail_paths_before(index, proven.rail.nic.as_deref());
                    return proven;
                }
                Err(failure) => failure,
            };
            // An advertised address may be a proxy's, whose refusal says nothing of the peer.
            let Lane { candidate, is_proven, .. } = &self.lanes[index];
            let is_own_port = candidate.to.is_some() || self.dialler.is_local(self.peer);
            if *is_proven && is_own_port && failure.is_refusal() {
                refused();
            }
            let was_slow = matches!(failure, DialError::NoHandshake | DialError::LargePacketsStall);
            running.push(dial(index, true, handshake.saturating_mul(1 + u32::from(was_slow))));
            *self.lanes[index].failure.lock() = Some(failure);
            may_start = index + 1 == started;
        }
    }

    /// Whether any candidate is known to have worked.
    pub(crate) fn has_proven_candidate(&self) -> bool {
        self.lanes.iter().any(|lane| lane.is_proven)
    }

    /// Whether the peer's host has taken a connection, on which the peer has yet to answer.
    pub(crate) fn is_greeting(&self) -> bool {
        self.lanes.iter().any(|lane| lane.latest_failure() == DialError::NoHandshake)
    }

    /// Whether every proven candidate has failed at least once; or every candidate, if none is proven.
    pub(crate) fn has_failed(&self) -> bool {
        let matters = |lane: &&Lane| lane.is_proven || !self.has_proven_candidate();
        self.lanes.iter().filter(matters).all(|lane| lane.failure.lock().is_some())
    }

    /// A line of text for each candidate's latest failure.
    pub(crate) fn failures(&self) -> Vec<String> {
        let describe = |lane: &Lane| {
            format!(
                "{}: {}",
                lane.candidate.describe(self.dialler.endpoints()),
                lane.latest_failure()
            )
        };
        let is_telling = |lane: &&Lane| lane.is_proven || !lane.candidate.is_untied;
        self.lanes.iter().filter(is_telling).take(MAX_FAILURES).map(describe).collect()
    }

    /// Marks every proven path as down, because a relay has got through first.
    pub(crate) fn fail_paths(&self) {
        self.fail_paths_before(self.lanes.len(), None);
    }

    /// Marks as down the proven paths that had a head start and did not use it, so that they are taken back later.
    fn fail_paths_before(&self, winner: usize, its_nic: Option<&str>) {
        for lane in self.lanes[..winner].iter().filter(|lane| lane.is_proven) {
            if self.dialler.near(&lane.candidate).map(|near| &*near.nic) != its_nic {
                self.dialler.fail_dial(self.peer, &lane.candidate, &lane.latest_failure());
            }
        }
    }

    fn stagger(&self, lane: &Lane) -> Duration {
        match lane.progress.get() {
            Stage::Connecting if !lane.is_proven || lane.is_down => STAGGER,
            Stage::Connecting if !self.purpose.is_first() => REPAIR_STAGGER,
            _ => LONG_STAGGER,
        }
    }

    fn first_handshake(&self) -> Duration {
        match self.purpose.is_first() {
            // Loopback loses nothing, so a rank that does not answer there is paused or short of a core.
            _ if self.dialler.is_local(self.peer) => Duration::MAX,
            true => FIRST_HANDSHAKE,
            false => REPAIR_HANDSHAKE,
        }
    }
}
