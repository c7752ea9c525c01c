//! Getting exactly one connection between two ranks for one purpose, from whichever end works.
//!
//! Either rank may dial, and both may. The lower rank keeps the first connection that is proven,
//! says so with one byte, and closes the others; the higher waits for that byte. A rank whose own
//! dials are slow or fail asks the other, over the control plane, to dial too.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::service::Happening;
use super::watch::{Contents, Watch};
use crate::dial::{Hello, Identity, Patience, Proven, Purpose};
use crate::gate::Arrival;
use crate::reactor::Task;
use crate::{Fault, FaultKind, text};

/// How long an address may take to accept a connection: long enough for three lost packets.
const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
/// How long our own dials have before the other end is asked to try.
const CALL_ME_AFTER: Duration = Duration::from_millis(300);
/// How long after they have all failed the other end still has.
const CALL_BACK_PATIENCE: Duration = Duration::from_secs(12);
/// The most proven connections that may be waiting for their proof or to be kept.
const MAX_UNDECIDED: usize = 4096;
const KEEP: u8 = 1;

pub(super) struct Pairing {
    identity: Arc<Identity>,
    patience: Patience,
    happenings: mpsc::Sender<Happening>,
    pairs: FxHashMap<(u32, Purpose), Pair>,
    undecided: JoinSet<()>,
}

enum Pair {
    Dialling { _task: Task, ours: Option<Vec<String>>, theirs: Option<Vec<String>> },
    Decided,
}

/// What the tasks of [`Pairing`] report to it.
pub(super) enum Step {
    Proven(Proven),
    Kept(Proven),
    Slow(u32, Purpose),
    Missed(u32, Purpose, Vec<String>),
    Expired(u32, Purpose),
}

/// How a pairing ended.
pub(super) enum Paired {
    Yes(Proven),
    No(u32, Purpose, Fault),
}

impl Pairing {
    pub(super) fn new(
        identity: Arc<Identity>,
        dead_after: Option<Duration>,
        happenings: mpsc::Sender<Happening>,
    ) -> Self {
        // A rank that accepts but does not answer is paused, and it is for the watch to give it up.
        let slow = dead_after.map_or(Duration::MAX, |limit| limit.saturating_add(CONNECT_PATIENCE));
        let patience = Patience { connect: CONNECT_PATIENCE, handshake: slow, proof: slow };
        Self {
            identity,
            patience,
            happenings,
            pairs: FxHashMap::default(),
            undecided: JoinSet::new(),
        }
    }

    /// Starts dialling after `delay`, unless this pair is already being made or has been.
    pub(super) fn start(&mut self, peer: u32, purpose: Purpose, delay: Duration) {
        let (identity, patience) = (Arc::clone(&self.identity), self.patience);
        let happenings = self.happenings.clone();
        let dial = async move {
            let report = async |step| drop(happenings.send(Happening::Pairing(step)).await);
            if !delay.is_zero() {
                sleep(delay).await;
            }
            let candidates = identity.candidates(peer);
            let mut race = std::pin::pin!(identity.race(peer, purpose, &candidates, patience));
            let (proven, misses) = match timeout(CALL_ME_AFTER, &mut race).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    report(Step::Slow(peer, purpose)).await;
                    race.await
                }
            };
            let wait = match proven {
                Some(proven) => {
                    for miss in misses.iter().filter(|_| purpose == Purpose::Link) {
                        identity.log.info(format_args!("no path to rank {peer} over {miss}"));
                    }
                    report(Step::Proven(proven)).await;
                    patience.handshake
                }
                None => {
                    report(Step::Missed(peer, purpose, misses)).await;
                    CALL_BACK_PATIENCE
                }
            };
            sleep(wait).await;
            report(Step::Expired(peer, purpose)).await;
        };
        self.pairs.entry((peer, purpose)).or_insert_with(|| Pair::Dialling {
            _task: Task::spawn(dial),
            ours: None,
            theirs: None,
        });
    }

    /// Stops dialling a rank that is gone.
    pub(super) fn forget(&mut self, peer: u32) {
        for (_, pair) in self.pairs.iter_mut().filter(|((rank, _), _)| *rank == peer) {
            *pair = Pair::Decided;
        }
    }

    /// Answers a rank that has dialled us.
    pub(super) fn answer(&mut self, arrival: Arrival<Hello>) {
        let identity = Arc::clone(&self.identity);
        self.await_step(async move { identity.answer(arrival).await.map(Step::Proven) });
    }

    pub(super) fn letter(
        &mut self,
        from: u32,
        contents: Contents,
        watch: &mut Watch,
    ) -> Option<Paired> {
        match contents {
            Contents::CallMe(purpose) => {
                self.start(from, purpose, Duration::ZERO);
                if let Some(Pair::Dialling { ours: Some(misses), .. }) =
                    self.pairs.get(&(from, purpose))
                {
                    watch.write(from, Contents::CannotCall(purpose, misses.clone()));
                }
                None
            }
            Contents::CannotCall(purpose, misses) => {
                let Pair::Dialling { ours, theirs, .. } = self.pairs.get_mut(&(from, purpose))?
                else {
                    return None;
                };
                *theirs =
                    Some(misses.iter().take(64).map(|miss| text::printable(miss, 256)).collect());
                ours.is_some().then(|| self.give_up(from, purpose))?
            }
            Contents::Notice(_) => None,
        }
    }

    pub(super) fn step(&mut self, step: Step, watch: &mut Watch) -> Option<Paired> {
        match step {
            Step::Proven(proven) => self.decide(proven),
            Step::Kept(proven) => {
                self.pairs.insert((proven.peer, proven.purpose), Pair::Decided);
                return Some(Paired::Yes(proven));
            }
            Step::Slow(peer, purpose) => watch.write(peer, Contents::CallMe(purpose)),
            Step::Missed(peer, purpose, misses) => {
                let Pair::Dialling { ours, theirs, .. } = self.pairs.get_mut(&(peer, purpose))?
                else {
                    return None;
                };
                watch.inquire(peer);
                watch.write(peer, Contents::CallMe(purpose));
                watch.write(peer, Contents::CannotCall(purpose, misses.clone()));
                *ours = Some(misses);
                return theirs.is_some().then(|| self.give_up(peer, purpose))?;
            }
            Step::Expired(peer, purpose) => return self.give_up(peer, purpose),
        }
        None
    }

    fn decide(&mut self, mut proven: Proven) {
        if self.identity.me > proven.peer {
            self.await_step(async move {
                let kept = proven.connection.read_u8().await.ok()? == KEEP;
                kept.then_some(Step::Kept(proven))
            });
        } else if !matches!(
            self.pairs.insert((proven.peer, proven.purpose), Pair::Decided),
            Some(Pair::Decided)
        ) {
            self.await_step(async move {
                // If this fails, the connection's user finds it broken.
                let _ = proven.connection.write_u8(KEEP).await;
                Some(Step::Kept(proven))
            });
        }
    }

    fn await_step(&mut self, work: impl Future<Output = Option<Step>> + Send + 'static) {
        while self.undecided.try_join_next().is_some() {}
        let (happenings, patience) = (self.happenings.clone(), self.patience.handshake);
        if self.undecided.len() < MAX_UNDECIDED {
            self.undecided.spawn(async move {
                if let Ok(Some(step)) = timeout(patience, work).await {
                    let _ = happenings.send(Happening::Pairing(step)).await;
                }
            });
        }
    }

    fn give_up(&mut self, peer: u32, purpose: Purpose) -> Option<Paired> {
        let Pair::Dialling { ours, theirs, .. } =
            self.pairs.insert((peer, purpose), Pair::Decided)?
        else {
            return None;
        };
        let Identity { me, roster, .. } = &*self.identity;
        let text = format!("there is no path from {} to {}", roster.name(*me), roster.name(peer));
        let mut fault = Fault::new(FaultKind::Network, text).blaming(peer);
        for (rank, misses) in [(*me, ours), (peer, theirs)] {
            for miss in misses.iter().flatten().take(8) {
                fault = fault.note(format_args!("rank {rank} tried {miss}"));
            }
        }
        Some(Paired::No(
            peer,
            purpose,
            fault.note("check that the rank is running, and the firewalls"),
        ))
    }
}
