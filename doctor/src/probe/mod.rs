//! Probing and timing the paths from this rank. A path is dialled and proven just as it is for a link.

#[cfg(fuzzing)]
pub mod fuzz;
mod timing;

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bincode::{Decode, Encode};
use futures_util::future::Either;
use futures_util::{StreamExt, future, stream};
use ringway_base::timer::{sleep, timeout, timeout_at};
use ringway_base::{Fault, clock, codec, os};
use ringway_control::acceptor::Acceptor;
use ringway_control::dial::{DialLimits, Dialler, Progress, Proven, Purpose, Stage};
use ringway_control::path::{Candidate, DialError};
use ringway_control::port::Port;
use ringway_control::reactor::{Reactor, Task};
use ringway_transport::connection::Connection;
use ringway_transport::negotiation::Negotiation;
use ringway_transport::tcp::TcpConnection;
use ringway_transport::verbs;
use tokio::task::{JoinSet, spawn_blocking};

use crate::cluster::Probe;
use crate::evidence::{Reach, Timing};

/// Enough time to lose the first packet, and for an answer from a rank that is serving a hundred others.
const LIMITS: DialLimits = DialLimits::new(Duration::from_millis(2500), Duration::from_secs(10));
/// A tied socket's head start over an untied one.
const UNTIED_AFTER: Duration = Duration::from_millis(250);
/// How long full-size packets may take once small ones have been answered.
const STALL: Duration = Duration::from_secs(3);
/// How long one incoming connection may last, and how many are served at once.
const LONGEST: Duration = Duration::from_secs(20);
const MAX_SERVED: usize = 1024;
/// How many paths are tried at once. Verbs lock memory for each.
const AT_ONCE: usize = 64;
const VERBS_AT_ONCE: usize = 4;
/// How many of a rank's stalled paths get a search for their MTU, and the sizes that the search tries.
const MAX_SEARCHES: usize = 4;
const USUAL_MTUS: [u32; 13] =
    [576, 1280, 1400, 1420, 1450, 1460, 1492, 1500, 2044, 4092, 8000, 8900, 9000];

/// A connection that is ready to be timed, and its MTU if it uses verbs.
type Opened = Result<(Box<dyn Connection>, Option<u32>), DialError>;

/// What the dialler asks of a proven connection.
#[derive(Clone, Copy, Encode, Decode)]
struct Request {
    verbs: bool,
    timed_millis: Option<u16>,
}

/// Makes this rank's probes, and answers those of other ranks until it is dropped.
pub struct Prober<'a> {
    reactor: &'a Reactor,
    dialler: Arc<Dialler>,
    _serving: Task,
}

impl<'a> Prober<'a> {
    /// Starts answering at `port`.
    pub fn start(reactor: &'a Reactor, dialler: Arc<Dialler>, port: Port) -> Result<Self, Fault> {
        os::reserve_descriptors(4 * AT_ONCE as u64)?;
        let shared = Arc::clone(&dialler);
        let _serving = reactor.run(async move {
            shared.listen(port).map(|acceptor| Task::spawn(serve(shared, acceptor)))
        })?;
        Ok(Self { reactor, dialler, _serving })
    }

    /// Tries all paths, many at once. Those that `deadline` cuts short have no outcome.
    pub fn reach(&self, probes: Vec<Probe>, deadline: Instant) -> Vec<Option<Reach>> {
        let dialler = Arc::clone(&self.dialler);
        let at_once = if probes.iter().any(|probe| probe.verbs) { VERBS_AT_ONCE } else { AT_ONCE };
        self.reactor.run(async move {
            let tries: Vec<_> =
                probes.iter().map(|&probe| within(deadline, reach(&dialler, probe))).collect();
            let mut outcomes: Vec<_> = stream::iter(tries).buffered(at_once).collect().await;
            let mut searches = Vec::new();
            for (outcome, &probe) in outcomes.iter_mut().zip(&probes) {
                let Some(reach) = outcome else { continue };
                if reach.failure == Some(DialError::LargePacketsStall)
                    && searches.len() < MAX_SEARCHES
                {
                    let search = within(deadline, largest_packet(&dialler, probe));
                    searches.push(async move { reach.mtu = search.await.flatten() });
                }
            }
            future::join_all(searches).await;
            outcomes
        })
    }

    /// Times a path that works, sending for `window`.
    pub fn time(&self, probe: Probe, window: Duration, deadline: Instant) -> Option<Timing> {
        let dialler = Arc::clone(&self.dialler);
        let timed = async move {
            let request =
                Request { verbs: probe.verbs, timed_millis: window.as_millis().try_into().ok() };
            let proven = dial(&dialler, probe, None).await.ok()?;
            // What is still queued when the time is up would disturb the next pair.
            proven.connection.reset_on_close();
            let (mut connection, _) = send_request(&dialler, proven, request).await.ok()?;
            spawn_blocking(move || timing::run_sender(&mut *connection, deadline)).await.ok()?.ok()
        };
        self.reactor.run(within(deadline, timed)).flatten()
    }
}

async fn within<T>(deadline: Instant, work: impl Future<Output = T>) -> Option<T> {
    timeout_at(deadline, work).await.ok()
}

async fn reach(dialler: &Dialler, probe: Probe) -> Reach {
    let mtu = async {
        let proven = dial(dialler, probe, None).await?;
        if probe.verbs {
            return Ok(send_request(dialler, proven, Request { verbs: true, timed_millis: None })
                .await?
                .1);
        }
        let theirs = dialler.roster.host(probe.peer).endpoints[probe.ends.1].mtu;
        Ok(proven.connection.path_mtu().map(|mtu| mtu.min(theirs)))
    };
    match mtu.await {
        Ok(mtu) => Reach { failure: None, mtu },
        Err(failure) => Reach { failure: Some(DialError::sanitized(failure)), mtu: None },
    }
}

async fn largest_packet(dialler: &Dialler, probe: Probe) -> Option<u32> {
    let near = &dialler.endpoints()[probe.ends.0];
    let headers = if near.ip.is_ipv4() { 40 } else { 60 };
    let mut tries = Vec::new();
    for mtu in USUAL_MTUS.into_iter().filter(|&mtu| mtu < near.mtu) {
        let dialled = dial(dialler, probe, Some(mtu - headers));
        tries.push(async move { dialled.await.ok().map(|_| mtu) });
    }
    future::join_all(tries).await.into_iter().flatten().max()
}

async fn dial(
    dialler: &Dialler,
    probe: Probe,
    mss_bytes: Option<u32>,
) -> Result<Proven, DialError> {
    let (Probe { peer, ends: (from, to), .. }, roster) = (probe, &dialler.roster);
    let target = SocketAddr::new(roster.host(peer).endpoints[to].ip, roster.member(peer).port);
    let routed = dialler.endpoints()[from].subnet().contains(&target.ip())
        || dialler.sources(target).contains(&Some(from));
    let (progress, limits) = (Progress::default(), DialLimits { mss_bytes, ..LIMITS });
    let attempt = async |is_untied| {
        let candidate = Candidate { from: routed.then_some(from), to: Some(to), target, is_untied };
        dialler.dial(peer, Purpose::Probe, &candidate, limits, &progress).await
    };
    // As in a job, an ordinary socket stands in where a tied one does not connect.
    let either = async {
        let mut tied = pin!(attempt(false));
        let early = timeout(UNTIED_AFTER, &mut tied).await.ok();
        let has_connected = progress.get() != Stage::Connecting;
        match early {
            early if has_connected || !dialler.endpoints()[from].may_untie() => match early {
                Some(outcome) => outcome,
                None => tied.await,
            },
            Some(failure) => attempt(true).await.or(failure),
            None => future::select_ok([Either::Left(tied), Either::Right(pin!(attempt(true)))])
                .await
                .map(|won| won.0),
        }
    };
    let stalled = async {
        while progress.get() != Stage::Proving {
            sleep(STALL / 10).await;
        }
        sleep(STALL).await;
    };
    tokio::select! {
        biased;
        outcome = either => outcome,
        () = stalled => Err(DialError::LargePacketsStall),
    }
}

async fn send_request(dialler: &Dialler, mut proven: Proven, request: Request) -> Opened {
    codec::write(&mut proven.connection, &request).await.map_err(DialError::other)?;
    timeout(LONGEST, open(dialler, proven, request)).await.unwrap_or(Err(DialError::NoReply))
}

/// Turns a proven socket into the kind of connection that `request` asks for.
async fn open(dialler: &Dialler, mut proven: Proven, request: Request) -> Opened {
    let Some(adapters) = dialler.adapters.as_ref().filter(|_| request.verbs) else {
        let tcp = TcpConnection::new(proven.connection.into_plain(), proven.path)
            .map_err(DialError::other)?;
        return Ok((Box::new(tcp), None));
    };
    let mut negotiation = Negotiation::new(&mut proven.connection, dialler.me, proven.peer);
    // The doctor has few links at a time.
    let share = adapters.share(4);
    let joined =
        verbs::connect(adapters, &mut negotiation, &share).await.map_err(DialError::other)?;
    let mtu = joined.mtu();
    Ok((
        Box::new(joined.into_connection(proven.connection.into_plain()).map_err(DialError::other)?),
        Some(mtu),
    ))
}

async fn serve(dialler: Arc<Dialler>, mut acceptor: Acceptor) {
    let mut served = JoinSet::new();
    loop {
        let Some(arrival) = acceptor.next().await.into_rank() else { continue };
        while served.try_join_next().is_some() {}
        let (dialler, deadline) = (Arc::clone(&dialler), clock::now() + LONGEST);
        let answer = async move {
            let mut proven = dialler.answer(arrival).await?;
            let request: Request = codec::read(&mut proven.connection, 16).await.ok()?;
            let (mut connection, _) = open(&dialler, proven, request).await.ok()?;
            let window = Duration::from_millis(request.timed_millis?.into());
            spawn_blocking(move || timing::run_receiver(&mut *connection, window)).await.ok()?.ok()
        };
        if served.len() < MAX_SERVED {
            served.spawn(within(deadline, answer));
        }
    }
}
