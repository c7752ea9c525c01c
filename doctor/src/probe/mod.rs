//! Probing and testing the paths from this rank, and answering the probes of other ranks.

mod counters;
mod dial;
#[cfg(fuzzing)]
pub mod fuzz;
mod loss;
mod timing;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bincode::{Decode, Encode};
use futures_util::{StreamExt, future, stream};
use ringway_base::timer::{timeout, timeout_at};
use ringway_base::{Fault, clock, codec, os};
use ringway_control::acceptor::Acceptor;
use ringway_control::dial::{Dialler, Proven};
use ringway_control::path::DialError;
use ringway_control::port::Port;
use ringway_control::reactor::{Reactor, Task};
use ringway_transport::connection::Connection;
use ringway_transport::negotiation::Negotiation;
use ringway_transport::tcp::TcpConnection;
use ringway_transport::verbs;
use tokio::task::{JoinSet, spawn_blocking};

use self::counters::{carrier_losses, received_packets};
use self::dial::dial;
use crate::cluster::{Probe, Socket};
use crate::evidence::{Loss, Reach, Timing, Untied};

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

/// A connection that is ready to be timed. If it uses verbs, setting it up has been its probe.
type Opened = Result<(Box<dyn Connection>, Reach), DialError>;

/// What the dialler asks of a proven connection.
#[derive(Clone, Copy, Encode, Decode)]
struct Request {
    verbs: bool,
    test: Test,
}

#[derive(Clone, Copy, Encode, Decode)]
enum Test {
    None,
    Loss,
    Timing { millis: u16 },
}

/// Makes this rank's probes, and answers those of other ranks until it is dropped.
pub struct Prober<'a> {
    reactor: &'a Reactor,
    dialler: Arc<Dialler>,
    _serving: Task,
    carrier_losses: Vec<Option<u64>>,
}

impl<'a> Prober<'a> {
    /// Starts answering at `port`.
    pub fn start(reactor: &'a Reactor, dialler: Arc<Dialler>, port: Port) -> Result<Self, Fault> {
        // A path that does not answer holds several sockets at once, and one that does holds few.
        os::reserve_descriptors(16 * AT_ONCE as u64)
            .or_else(|_| os::reserve_descriptors(4 * AT_ONCE as u64))?;
        let shared = Arc::clone(&dialler);
        let _serving = reactor.run(async move {
            shared.listen(port).map(|acceptor| Task::spawn(serve(shared, acceptor)))
        })?;
        Ok(Self { reactor, carrier_losses: carrier_losses(&dialler), dialler, _serving })
    }

    /// The interfaces that have lost their carriers since the start.
    pub fn flapped(&self) -> Vec<&str> {
        let counts = self.carrier_losses.iter().zip(carrier_losses(&self.dialler));
        let endpoints = self.dialler.endpoints().iter().zip(counts);
        endpoints
            .filter(|(_, (before, now))| before.is_some() && *before != now)
            .map(|(end, _)| &*end.nic)
            .collect()
    }

    /// Tries all paths, many at once. Those that `deadline` cuts short have no outcome.
    pub fn reach(&self, probes: Vec<Probe>, deadline: Instant) -> Vec<Option<Reach>> {
        let dialler = Arc::clone(&self.dialler);
        let at_once = if probes.iter().any(|probe| probe.verbs) { VERBS_AT_ONCE } else { AT_ONCE };
        let before = received_packets(&dialler);
        self.reactor.run(async move {
            let tries: Vec<_> =
                probes.iter().map(|&probe| within(deadline, reach(&dialler, probe))).collect();
            let mut outcomes: Vec<_> = stream::iter(tries).buffered(at_once).collect().await;
            let (mut searches, after) = (Vec::new(), received_packets(&dialler));
            for (outcome, &probe) in outcomes.iter_mut().zip(&probes) {
                let Some(reach) = outcome else { continue };
                let near = probe.ends.0;
                reach.is_silent = reach.failure.is_some()
                    && !probe.verbs
                    && before[near].is_some()
                    && before[near] == after[near];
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

    /// Counts the packets that a TCP path loses, sending for at most `window`.
    pub fn count_loss(&self, probe: Probe, window: Duration, deadline: Instant) -> Option<Loss> {
        let dialler = Arc::clone(&self.dialler);
        let counted = async move {
            let mut connection = dial(&dialler, probe, None).await.ok()?.connection;
            connection.reset_on_close();
            codec::write(&mut connection, &Request { verbs: false, test: Test::Loss })
                .await
                .ok()?;
            loss::run_sender(connection.into_plain(), window).await
        };
        self.reactor.run(within(deadline, counted)).flatten()
    }

    /// Times a path that works, sending for `window`.
    pub fn time(&self, probe: Probe, window: Duration, deadline: Instant) -> Option<Timing> {
        let dialler = Arc::clone(&self.dialler);
        let timed = async move {
            let request = Request {
                verbs: probe.verbs,
                test: Test::Timing { millis: window.as_millis().try_into().ok()? },
            };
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
    let far = &dialler.roster.host(probe.peer).endpoints[probe.ends.1];
    let is_misdirected = |proven: &Proven| far.device().is_some() && !proven.is_tied_there;
    let own = async {
        let proven = dial(dialler, probe, None).await?;
        if probe.verbs {
            return Ok(send_request(dialler, proven, Request { verbs: true, test: Test::None })
                .await?
                .1);
        }
        let mtu = proven.connection.path_mtu().map(|mtu| mtu.min(far.mtu));
        Ok(Reach { mtu, is_misdirected: is_misdirected(&proven), ..Reach::default() })
    };
    let untied = async {
        if probe.socket != Socket::Tied || probe.verbs {
            return None;
        }
        Some(match dial(dialler, Probe { socket: Socket::Untied, ..probe }, None).await {
            Ok(proven) if is_misdirected(&proven) => Untied::OtherInterface,
            Ok(_) => Untied::SameInterface,
            Err(_) => Untied::Fails,
        })
    };
    let (own, untied) = future::join(own, untied).await;
    let failed =
        |failure| Reach { failure: Some(DialError::sanitized(failure)), ..Reach::default() };
    Reach { untied, ..own.unwrap_or_else(failed) }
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

async fn send_request(dialler: &Dialler, mut proven: Proven, request: Request) -> Opened {
    codec::write(&mut proven.connection, &request).await.map_err(DialError::other)?;
    timeout(LONGEST, open(dialler, proven, request)).await.unwrap_or(Err(DialError::NoReply))
}

/// Turns a proven socket into the kind of connection that `request` asks for.
async fn open(dialler: &Dialler, mut proven: Proven, request: Request) -> Opened {
    let Some(adapters) = dialler.adapters.as_ref().filter(|_| request.verbs) else {
        let tcp = TcpConnection::new(proven.connection.into_plain(), proven.path)
            .map_err(DialError::other)?;
        return Ok((Box::new(tcp), Reach::default()));
    };
    let mut negotiation = Negotiation::new(&mut proven.connection, dialler.me, proven.peer);
    // The doctor has few links at a time.
    let share = adapters.share(4);
    let joined =
        verbs::connect(adapters, &mut negotiation, &share).await.map_err(DialError::other)?;
    let verbs::Routes { used, missing, .. } = joined.routes();
    let rails =
        used.iter().map(|route| (route, true)).chain(missing.iter().map(|route| (route, false)));
    let rails =
        rails.map(|(route, works)| ([route.port_name(), route.far_port_name()], works)).collect();
    let reach = Reach { mtu: Some(joined.mtu()), rails, ..Reach::default() };
    let connection =
        joined.into_connection(proven.connection.into_plain()).map_err(DialError::other)?;
    Ok((Box::new(connection), reach))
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
            if let Test::Loss = request.test {
                loss::run_receiver(proven.connection.into_plain()).await;
                return None;
            }
            let (mut connection, _) = open(&dialler, proven, request).await.ok()?;
            let Test::Timing { millis } = request.test else { return None };
            let window = Duration::from_millis(millis.into());
            spawn_blocking(move || timing::run_receiver(&mut *connection, window)).await.ok()?.ok()
        };
        if served.len() < MAX_SERVED {
            served.spawn(within(deadline, answer));
        }
    }
}
