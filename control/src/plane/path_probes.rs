//! Finding out whether a path works: when a link over it has fallen silent, and until a failed one is back.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use ringway_base::clock;
use ringway_base::timer::{sleep, timeout};
use ringway_transport::interface::{Changes, working_addresses};
use ringway_transport::negotiation::Negotiation;
use ringway_transport::verbs::{self, Route};

use super::relay;
use super::relay_search;
use super::task::{Context, Hop, TaskEvent};
use crate::dial::{DialLimits, Dialler, Path, Progress, Proven, Purpose, Race, Rail};
use crate::path::{Candidate, DialError};

/// How long a silent link's path has to answer, beyond a few round trips. Six connections are tried in this time,
/// so a path that merely loses packets passes.
const PATIENCE: Duration = Duration::from_millis(700);
/// A new connection through relays takes about this many round trips.
const RELAYED_ROUND_TRIPS: u32 = 8;
const TRIAL_LIMITS: DialLimits =
    DialLimits { hedged: true, ..DialLimits::new(Duration::from_secs(2), Duration::from_secs(10)) };
const VERBS_TRIAL_TIMEOUT: Duration = Duration::from_secs(60);
/// The pause between two trials of a failed path is a tenth of the time for which it has been down, within these.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The least time between two looks at the interfaces, of which a host of containers changes many.
const INTERFACES_PAUSE: Duration = Duration::from_millis(50);

/// Marks as down each of a direct link's rails on which the peer's host does not answer.
pub(super) async fn probe_rails(
    dialler: &Dialler,
    peer: u32,
    rails: &[Rail],
    round_trip: Duration,
) {
    let limits = DialLimits { connect: PATIENCE + 3 * round_trip, ..TRIAL_LIMITS };
    let probe = async |rail: &Rail| {
        let nic = rail.nic.as_ref()?;
        let ways = candidates(dialler, peer, nic);
        let way = ways.iter().find(|way| way.target.ip() == rail.remote).or(ways.first())?;
        // A refusal is an answer. If it comes from a firewall, that resets the link's connection too.
        let failure =
            dialler.connect(peer, way, limits).await.err().filter(|e| *e != DialError::Refused)?;
        dialler.fail_dial(peer, way, &failure);
        Some(())
    };
    join_all(rails.iter().map(probe)).await;
}

/// Returns the first hop of a relayed link that does not work, if there is one.
pub(super) async fn probe_relays(
    context: &Context,
    peer: u32,
    relays: &[u32],
    round_trip: Duration,
) -> Option<Hop> {
    let reached = AtomicUsize::new(0);
    let dial = relay::dial(context, peer, Purpose::Probe, relays, &reached);
    match timeout(PATIENCE + RELAYED_ROUND_TRIPS * round_trip, dial).await {
        Ok(Ok(_)) => None,
        _ => Some(relay_search::hop(context.dialler.me, relays, peer, reached.load(Relaxed))),
    }
}

/// Tries a failed path after `hold_off`, and then again until it works. If the path is an RDMA port's, `verbs` is
/// the route that must work.
pub(super) async fn await_return(
    context: Context,
    path: Path,
    hold_off: Duration,
    verbs: Option<Route>,
) {
    sleep(hold_off).await;
    let since = clock::now();
    loop {
        let works = match &verbs {
            Some(route) => try_verbs(&context.dialler, path.peer, route).await,
            None => try_interface(&context.dialler, &path).await,
        };
        if works {
            return context.send(TaskEvent::PathBack(path)).await;
        }
        sleep((clock::since(since) / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}

/// Tests an RDMA route with the rank at the other end of `proven`. The end that has dialled names the route.
pub(super) async fn run_verbs_trial(
    dialler: &Dialler,
    mut proven: Proven,
    route: Option<&Route>,
) -> bool {
    let Some(adapters) = &dialler.adapters else { return false };
    let mut negotiation = Negotiation::new(&mut proven.connection, dialler.me, proven.peer);
    let trial = timeout(VERBS_TRIAL_TIMEOUT, verbs::retest(adapters, &mut negotiation, route));
    matches!(trial.await, Ok(Ok(true)))
}

/// Reports the host's working addresses whenever its interfaces change. The kernel knows of a lost carrier at once.
/// Where it does not tell, links find out by their silence.
pub(super) async fn watch_interfaces(context: Context) {
    let Ok(changes) = Changes::subscribe() else { return };
    while changes.next().await.is_ok() {
        // The kernel may keep a reader of its tables waiting, and this thread must go on sending heartbeats.
        if let Ok(Ok(addresses)) = tokio::task::spawn_blocking(working_addresses).await {
            context.send(TaskEvent::Addresses(addresses)).await;
        }
        sleep(INTERFACES_PAUSE).await;
    }
}

async fn try_verbs(dialler: &Dialler, peer: u32, route: &Route) -> bool {
    let race = Race::new(dialler, peer, Purpose::VerbsTrial);
    match timeout(TRIAL_LIMITS.handshake, race.run(|| ())).await {
        Ok(proven) => run_verbs_trial(dialler, proven, Some(route)).await,
        Err(_) => false,
    }
}

async fn try_interface(dialler: &Dialler, path: &Path) -> bool {
    let peer = path.peer;
    let dial = async |way: Candidate| {
        dialler.dial(peer, Purpose::Probe, &way, TRIAL_LIMITS, &Progress::default()).await.is_ok()
    };
    let dials =
        FuturesUnordered::from_iter(candidates(dialler, peer, &path.nic).into_iter().map(dial));
    dials.any(std::future::ready).await
}

/// The proven candidates that leave from `nic`.
fn candidates(dialler: &Dialler, peer: u32, nic: &str) -> Vec<Candidate> {
    let mut ways = dialler.proven_candidates(peer);
    ways.retain(|way| dialler.near(way).is_some_and(|near| near.nic == nic));
    ways
}
