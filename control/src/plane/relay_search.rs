//! Finding a chain of relays that works now. The topology says only which paths worked at start-up.
//!
//! The shortest chain is dialled first. When it fails or is slow, the hop at which it stands is ruled out, and the
//! shortest chain without that hop is dialled as well. Once every chain is ruled out, the search begins again.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use ringway_base::timer::{sleep, timeout};
use tokio::sync::mpsc;

use super::relay;
use super::task::{Context, Hop};
use crate::dial::{Dialler, Proven, Purpose};
use crate::reactor::Task;

/// A chain's head start over the next one.
const STAGGER: Duration = Duration::from_secs(1);
/// The pause after a chain has failed.
const REST: Duration = Duration::from_millis(200);
/// The most chains that are dialled at once.
const MAX_RUNNING: usize = 4;
/// How many failures an error lists.
const MAX_FAILURES: usize = 3;

pub(super) struct RelaySearch<'a> {
    context: &'a Context,
    peer: u32,
    purpose: Purpose,
    failed_hop: Option<Hop>,
    failures: Mutex<VecDeque<String>>,
    has_no_route: AtomicBool,
}

/// A chain that is being dialled.
struct Running {
    relays: Vec<u32>,
    /// How many of its hops are up.
    reached: Arc<AtomicUsize>,
    _task: Task,
}

type Outcome = (Vec<u32>, Result<Proven, String>);

impl<'a> RelaySearch<'a> {
    pub(super) fn new(
        context: &'a Context,
        peer: u32,
        purpose: Purpose,
        failed_hop: Option<Hop>,
    ) -> Self {
        let (failures, has_no_route) = Default::default();
        Self { context, peer, purpose, failed_hop, failures, has_no_route }
    }

    /// Returns the first connection to be proven.
    pub(super) async fn run(&self) -> Proven {
        let (done, mut outcomes) = mpsc::channel(MAX_RUNNING);
        let (mut running, mut ruled_out) =
            (Vec::<Running>::new(), BTreeSet::from_iter(self.failed_hop));
        loop {
            let relays = self.chain(&ruled_out).or_else(|| {
                ruled_out.clear();
                self.chain(&ruled_out)
            });
            self.has_no_route.store(relays.is_none(), Relaxed);
            if let Some(relays) = relays.filter(|new| running.iter().all(|one| one.relays != *new))
            {
                // The oldest is kept, since its round trips may just be long.
                if running.len() == MAX_RUNNING {
                    running.remove(1);
                }
                running.push(self.start(relays, done.clone()));
            }
            let outcome = timeout(STAGGER, outcomes.recv()).await.ok().flatten();
            let me = self.context.dialler.me;
            let stands_at =
                |one: &Running| hop(me, &one.relays, self.peer, one.reached.load(Relaxed));
            ruled_out.extend(running.iter().map(stands_at));
            match outcome {
                Some((_, Ok(proven))) => return proven,
                Some((relays, Err(failure))) => {
                    running.retain(|one| one.relays != relays);
                    self.note_failure(failure);
                    sleep(REST).await;
                }
                None => {}
            }
        }
    }

    /// Whether any chain has failed.
    pub(super) fn has_failed(&self) -> bool {
        !self.failures.lock().is_empty()
    }

    /// Whether every chain has a rank that has died or left.
    pub(super) fn has_no_route(&self) -> bool {
        self.has_no_route.load(Relaxed)
    }

    /// A line of text for each of the latest failures.
    pub(super) fn failures(&self) -> Vec<String> {
        self.failures.lock().iter().cloned().collect()
    }

    fn note_failure(&self, failure: String) {
        let mut failures = self.failures.lock();
        failures.retain(|earlier| *earlier != failure);
        failures.push_front(failure);
        failures.truncate(MAX_FAILURES);
    }

    fn chain(&self, ruled_out: &BTreeSet<Hop>) -> Option<Vec<u32>> {
        let Dialler { me, roster, topology, .. } = &*self.context.dialler;
        let gone = self.context.gone.lock();
        topology.get()?.chain(*me, self.peer, roster, |rank| !gone.contains_key(&rank), ruled_out)
    }

    fn start(&self, relays: Vec<u32>, done: mpsc::Sender<Outcome>) -> Running {
        let (context, peer, purpose) = (self.context.clone(), self.peer, self.purpose);
        let reached = Arc::new(AtomicUsize::new(0));
        let (chain, progress) = (relays.clone(), Arc::clone(&reached));
        let _task = Task::spawn(async move {
            let outcome = relay::dial(&context, peer, purpose, &chain, &progress).await;
            let _ = done.send((chain, outcome)).await;
        });
        Running { relays, reached, _task }
    }
}

/// The first hop of a chain that is not up, or its last hop.
pub(super) fn hop(me: u32, relays: &[u32], peer: u32, reached: usize) -> Hop {
    let ranks = [&[me], relays, &[peer]].concat();
    let index = reached.min(relays.len());
    (ranks[index], ranks[index + 1])
}
