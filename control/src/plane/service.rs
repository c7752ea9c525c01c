//! The task that owns a rank's control connections, and runs its failure detector.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, clock};
use ringway_transport::connection::MAX_VERBS_RAILS;
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep_until;

use super::claims::Claims;
use super::connections::Connections;
use super::detector::message::Unicast;
use super::detector::{FailureDetector, Output};
use super::links::Links;
use super::pairing::{Paired, Pairing};
use super::task::{Context, TaskEvent};
use super::{death, path_probes};
use crate::acceptor::Accepted;
use crate::claim::Rules;
use crate::dial::{Dialler, Path, Proven, Purpose};
use crate::event::{Event, Request};
use crate::hello::ClientHello;
use crate::reactor::Task;
use crate::speeds::timing;
use crate::status::StatusServer;

/// How long the higher rank of a pair of neighbours leaves the dialling to the lower. Within a host no dial is blocked, and a
/// second one would only add to the load that has delayed the first.
const HIGHER_RANK_WAITS: Duration = Duration::from_millis(200);
const HIGHER_LOCAL_RANK_WAITS: Duration = Duration::from_secs(2);
/// How much longer than `dead_after` a peer may be out of reach, so that its death is reported first if it has died.
const VERDICT_TIME: Duration = Duration::from_secs(6);
/// How many events may be queued for the service before its tasks must wait.
const MAX_TASK_EVENTS: usize = 256;

type ConnectReply = std::sync::mpsc::Sender<Result<(), Fault>>;

/// What other threads ask of the service.
#[derive(Debug)]
pub(super) enum Command {
    Request(Request),
    Flush(std::sync::mpsc::Sender<()>),
    Connect(ConnectReply),
    Linger(Linger),
    Leave(Duration, oneshot::Sender<()>),
}

#[derive(Debug)]
pub(super) struct Linger {
    pub(super) deadline: Instant,
    pub(super) for_neighbours: bool,
    pub(super) done: oneshot::Sender<usize>,
}

pub(super) struct Service {
    pub(super) context: Context,
    arrivals: mpsc::Receiver<Accepted>,
    status_server: StatusServer,
    claims: Claims,
    detector: FailureDetector,
    pub(super) pairing: Pairing,
    pub(super) connections: Connections,
    pub(super) links: Links,
    /// For each path that is down, the task that probes it.
    pub(super) awaited_paths: FxHashMap<Path, Task>,
    /// For each peer, this end of its latest timing of a path, and of its latest trials of RDMA routes.
    timings: FxHashMap<u32, Task>,
    verbs_trials: FxHashMap<u32, Vec<Task>>,
    _interfaces: Option<Task>,
    report: Box<dyn Fn(Event) + Send>,
    events: mpsc::Receiver<TaskEvent>,
    /// The neighbours that start-up is still waiting for, and whom to tell.
    connecting: Option<(BTreeSet<u32>, ConnectReply)>,
    lingering: Option<Linger>,
    leaving: Option<(Instant, oneshot::Sender<()>)>,
}

impl Service {
    pub(super) fn new(
        dialler: Arc<Dialler>,
        arrivals: mpsc::Receiver<Accepted>,
        rules: Option<Rules>,
        dead_after: Option<Duration>,
        report: Box<dyn Fn(Event) + Send>,
    ) -> Self {
        let (sender, events) = mpsc::channel(MAX_TASK_EVENTS);
        let patience = dead_after.map(|limit| limit.saturating_add(VERDICT_TIME));
        let context = Context { dialler, patience, gone: Arc::default(), events: sender };
        let Dialler { me, roster, .. } = &*context.dialler;
        let has_remote_peers = (0..roster.size()).any(|peer| !context.dialler.is_local(peer));
        Self {
            arrivals,
            status_server: StatusServer::default(),
            claims: Claims::new(Arc::clone(&context.dialler), rules),
            detector: FailureDetector::new(*me, Arc::clone(roster), dead_after, Instant::now()),
            pairing: Pairing::new(context.clone()),
            connections: Connections::new(context.clone()),
            links: Links::new(context.clone()),
            awaited_paths: FxHashMap::default(),
            timings: FxHashMap::default(),
            verbs_trials: FxHashMap::default(),
            _interfaces: has_remote_peers
                .then(|| Task::spawn(path_probes::watch_interfaces(context.clone()))),
            context,
            report,
            events,
            connecting: None,
            lingering: None,
            leaving: None,
        }
    }

    pub(super) async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        loop {
            let deadlines = [
                self.lingering.as_ref().map(|l| l.deadline),
                self.leaving.as_ref().map(|l| l.0),
                self.claims.deadline(),
            ];
            // The failure detector uses the monotonic clock, and discounts by itself any time that it overslept.
            let deadlines = deadlines.into_iter().flatten().map(clock::to_monotonic);
            let wake = deadlines.fold(self.detector.next_tick(), Instant::min);
            tokio::select! {
                Some(arrival) = self.arrivals.recv() => self.on_arrival(arrival),
                Some(command) = commands.recv() => self.on_command(command),
                Some(event) = self.events.recv() => self.on_task_event(event),
                failed = self.context.dialler.failed_paths.news() => {
                    failed.into_iter().for_each(|outage| self.on_path_down(outage));
                }
                () = sleep_until(wake.into()) => self.detector.tick(Instant::now()),
            }
            while let Some(output) = self.detector.output(Instant::now()) {
                self.on_output(output);
            }
            self.answer_waiters();
        }
    }

    fn on_arrival(&mut self, Accepted { connection, hello, session }: Accepted) {
        match hello {
            ClientHello::Rank(hello) => {
                self.pairing.answer(Accepted { connection, hello, session })
            }
            ClientHello::Claim(hello) => {
                let fault = self
                    .claims
                    .on_claim(Accepted { connection, hello, session }, &mut self.detector);
                self.fail_job(fault);
            }
            hello => {
                self.status_server.report(Accepted { connection, hello, session }, &self.report)
            }
        }
    }

    /// The task that answers the claim runs first, since this process may exit as soon as its job has failed.
    fn fail_job(&mut self, fault: Option<Fault>) {
        if let Some(fault) = fault {
            let context = self.context.clone();
            tokio::spawn(async move { context.send(TaskEvent::JobFailed(fault)).await });
        }
    }

    fn answer_waiters(&mut self) {
        let now = clock::now();
        self.claims.expire();
        if let Some((_, done)) = self.connecting.take_if(|(missing, _)| missing.is_empty()) {
            self.detector.started();
            self.claims.started();
            let _ = done.send(Ok(()));
        }
        let circuits = self.pairing.circuits();
        let over = |linger: &mut Linger| {
            let needed = circuits > 0 || (linger.for_neighbours && !self.detector.is_last());
            !needed || linger.deadline <= now
        };
        if let Some(linger) = self.lingering.take_if(over) {
            let _ = linger.done.send(circuits);
        }
        let all_closed = || self.connections.have_ended();
        if let Some((_, done)) = self.leaving.take_if(|(by, _)| all_closed() || *by <= now) {
            let _ = done.send(());
        }
    }

    fn on_command(&mut self, command: Command) {
        match command {
            Command::Request(request) => self.on_request(request),
            // The runtime has one queue, so this task runs after those that were woken to write.
            Command::Flush(done) => drop(tokio::spawn(async move { done.send(()) })),
            Command::Connect(done) => {
                let Dialler { me, roster, topology, .. } = &*self.context.dialler;
                let me = *me;
                let mut missing =
                    topology.get().map(|t| t.neighbours(me, roster)).unwrap_or_default();
                missing
                    .retain(|peer| !self.connections.has(*peer) && !self.detector.is_gone(*peer));
                for &peer in &missing {
                    let delay = match self.context.dialler.is_local(peer) {
                        _ if me < peer => Duration::ZERO,
                        true => HIGHER_LOCAL_RANK_WAITS,
                        false => HIGHER_RANK_WAITS,
                    };
                    self.connections.renew(peer, delay, &mut self.pairing);
                }
                self.connections.ensure_sentinel();
                self.connecting = Some((missing, done));
            }
            Command::Linger(linger) => {
                if linger.for_neighbours || self.pairing.circuits() > 0 {
                    self.detector.linger();
                }
                if !linger.for_neighbours {
                    self.pairing.stop_relaying();
                }
                self.lingering = Some(linger);
            }
            Command::Leave(limit, done) => {
                self.detector.leave(Instant::now());
                self.leaving = Some((clock::now() + limit, done));
            }
        }
    }

    fn on_request(&mut self, request: Request) {
        match self.detector.request(request, Instant::now()) {
            Some(Request::Link { peer, generation }) => {
                self.pairing.start(peer, Purpose::Link(generation), Duration::ZERO, None)
            }
            Some(Request::ProbeLink { peer, generation, round_trip, stalled_rails }) => {
                self.links.fail_rails((peer, generation), stalled_rails);
                self.links.probe((peer, generation), round_trip)
            }
            // A connection that is still open may hold a rank's last word on a shrink.
            Some(Request::FindExits) => {
                let mut exited = death::find_exits(&self.context.dialler);
                exited.retain(|peer| !self.connections.has(peer));
                (self.report)(Event::Exited(exited));
            }
            Some(Request::Unlink(peer)) => {
                self.links.remove(peer, &mut self.pairing);
                if !self.connections.has(peer) {
                    self.forget_paths(peer);
                }
            }
            _ => {}
        }
    }

    fn on_task_event(&mut self, event: TaskEvent) {
        match event {
            TaskEvent::Pairing(event) => {
                let paired = self.pairing.on_event(event, &mut self.detector);
                paired.into_iter().for_each(|paired| self.on_paired(paired));
            }
            // What the replaced connection did not deliver comes again on the new one.
            TaskEvent::Received(peer, generation, _) | TaskEvent::Ended(peer, generation, _)
                if !self.connections.is_current(peer, generation) => {}
            TaskEvent::Received(peer, _, message) => {
                self.detector.received(peer, message, Instant::now())
            }
            TaskEvent::Ended(peer, _, is_orderly) => {
                self.connections.remove(peer);
                self.detector.disconnected(peer, is_orderly);
            }
            TaskEvent::SentinelClosed(peer, path) => {
                self.detector.closed(peer, path, Instant::now())
            }
            TaskEvent::Exited(peer) => self.detector.exited(peer, Instant::now()),
            TaskEvent::Upgraded(peer, generation, outcome) => {
                if let Some((event, paths)) =
                    self.links.upgraded((peer, generation), outcome, &mut self.pairing)
                {
                    (self.report)(event);
                    paths.iter().for_each(|path| self.take_back(path));
                }
            }
            TaskEvent::Probed(peer, generation, failed_hop) => {
                self.links.probed((peer, generation), failed_hop, &mut self.pairing)
            }
            TaskEvent::JobFailed(fault) => (self.report)(Event::JobFailed(fault)),
            TaskEvent::PathBack(path) => self.on_path_back(&path),
            TaskEvent::Addresses(working) => self.on_addresses(&working),
        }
    }

    fn on_output(&mut self, output: Output) {
        match output {
            Output::Send(peer, message) => self.connections.send(peer, message),
            Output::Close(peer) => self.connections.close(peer),
            Output::Connect(peer) => {
                self.connections.renew(peer, Duration::ZERO, &mut self.pairing)
            }
            Output::GiveUp(peer) => self.pairing.cancel(peer, Purpose::Control(0)),
            Output::Overflow(peer) => self.context.dialler.log.warn(format_args!(
                "{} has read no control message for so long that further ones are dropped; it may miss news of a failure",
                self.context.dialler.roster.name(peer)
            )),
            Output::Unicast(from, Unicast::Ping(number)) => self.detector.unicast(from, Unicast::Pong(number)),
            Output::Unicast(from, Unicast::Pong(number)) => {
                let fault = self.claims.on_pong(from, number);
                self.fail_job(fault);
            }
            Output::Unicast(from, unicast) => self.pairing.on_unicast(from, unicast),
            Output::Event(event) => {
                match &event {
                    Event::Left { peer, .. } => self.forget(*peer, None),
                    Event::Lost { peer, fault } => {
                        self.forget(*peer, Some(fault.clone()));
                        self.fail_start_up(fault);
                    }
                    Event::LostTogether { ranks, cause } => {
                        let roster = Arc::clone(&self.context.dialler.roster);
                        ranks.iter().for_each(|peer| self.forget(peer, Some(roster.lost_with(peer, cause))));
                        self.fail_start_up(cause);
                    }
                    _ => {}
                }
                (self.report)(event);
            }
        }
    }

    fn on_paired(&mut self, paired: Paired) {
        let now = Instant::now();
        match paired {
            Paired::Connected(proven) => self.on_connected(proven),
            // A peer that cannot be linked may have died together with all its neighbours.
            Paired::Failing(peer, Purpose::Link(_)) => {
                self.detector.monitor(peer, !self.context.dialler.is_direct(peer), now)
            }
            Paired::Refused(peer, Purpose::Control(_)) if !self.is_awaited(peer) => {
                self.detector.refused(peer, now)
            }
            Paired::Refused(peer, Purpose::Link(_)) => self.detector.link_refused(peer, now),
            Paired::Overdue(peer, Purpose::Control(_), fault) => {
                self.on_unreachable(peer, &fault, false)
            }
            Paired::Hopeless(peer, Purpose::Control(_), fault) => {
                self.on_unreachable(peer, &fault, true)
            }
            // Descriptors may be free again by the time that an outage would be over.
            Paired::Hopeless(peer, _, fault)
                if fault.kind == FaultKind::System && self.links.has_worked(peer) =>
            {
                self.context.dialler.log.warn_once(("links", "descriptors"), fault)
            }
            Paired::Overdue(peer, purpose, fault) | Paired::Hopeless(peer, purpose, fault) => {
                (self.report)(Event::Unreachable { peer, generation: purpose.generation(), fault })
            }
            Paired::Failing(..) | Paired::Refused(..) => {}
        }
    }

    fn on_connected(&mut self, proven: Proven) {
        let (peer, dialler) = (proven.peer, Arc::clone(&self.context.dialler));
        if proven.purpose.is_paired() && !proven.relays.is_empty() {
            self.on_relayed(peer);
        }
        match proven.purpose {
            Purpose::Control(generation) => {
                let (path, is_relayed) = (proven.path.clone(), !proven.relays.is_empty());
                dialler.log.debug(format_args!("control connection to rank {peer} over {path}"));
                let round_trip = proven.round_trip;
                self.connections.insert(generation, proven);
                self.detector.connected(peer, path, is_relayed, Instant::now());
                self.detector.set_round_trip(peer, round_trip);
                self.no_longer_missing(peer);
            }
            Purpose::Link(generation) => {
                self.detector.linked(peer, Instant::now());
                self.links.upgrade(generation, proven);
            }
            Purpose::Rail(nonce, _) => dialler.pending_rails.deliver(nonce, proven),
            Purpose::Sentinel => self.connections.insert_sentinel(proven),
            Purpose::VerbsTrial => {
                let trial =
                    async move { _ = path_probes::run_verbs_trial(&dialler, proven, None).await };
                // The peer may be waiting for several rails at once.
                let trials = self.verbs_trials.entry(peer).or_default();
                trials.retain(|trial| !trial.is_finished());
                trials.insert(0, Task::spawn(trial));
                trials.truncate(MAX_VERBS_RAILS);
            }
            Purpose::Timing(is_rough) => {
                self.timings.insert(
                    peer,
                    Task::spawn(timing::send(proven.connection.into_plain(), is_rough)),
                );
            }
            Purpose::Probe | Purpose::Hop(_) => {}
        }
    }

    fn on_unreachable(&mut self, peer: u32, fault: &Fault, is_hopeless: bool) {
        if self.is_awaited(peer) {
            self.fail_start_up(fault);
        }
        self.detector.unreachable(peer, is_hopeless);
    }

    /// Stops all work for a rank that has died or left.
    fn forget(&mut self, rank: u32, death: Option<Fault>) {
        self.pairing.forget(rank, death);
        self.links.remove(rank, &mut self.pairing);
        self.connections.forget(rank);
        self.forget_paths(rank);
        self.no_longer_missing(rank);
    }

    /// Whether start-up is waiting for a connection to `peer`.
    fn is_awaited(&self, peer: u32) -> bool {
        self.connecting.as_ref().is_some_and(|(missing, _)| missing.contains(&peer))
    }

    fn no_longer_missing(&mut self, peer: u32) {
        if let Some((missing, _)) = &mut self.connecting {
            missing.remove(&peer);
        }
    }

    fn fail_start_up(&mut self, fault: &Fault) {
        if let Some((_, done)) = self.connecting.take() {
            let _ = done.send(Err(fault.clone()));
        }
    }
}
