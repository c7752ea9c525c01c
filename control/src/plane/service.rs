//! The task that owns a rank's port and control connections, and runs its failure detector.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::timer::timeout;
use ringway_base::{Fault, clock};
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep_until;

use super::detector::message::Message;
use super::detector::{FailureDetector, Output};
use super::neighbour;
use super::pairing::{Paired, Pairing};
use super::task::TaskEvent;
use crate::acceptor::Acceptor;
use crate::dial::{Dialler, Hello, Proven, Purpose};
use crate::event::{Event, Request};
use crate::port::Port;
use crate::reactor::Task;
use crate::status::{ClientHello, StatusServer};

/// How long the higher rank of a pair of neighbours leaves the dialling to the lower.
const HIGHER_RANK_WAITS: Duration = Duration::from_millis(200);
/// How long negotiating a link's transport may take, in addition to the handshake timeout.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(30);
/// How many events may be queued for the service before its tasks must wait.
const MAX_TASK_EVENTS: usize = 256;

type ConnectReply = oneshot::Sender<Result<(), Fault>>;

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
    dialler: Arc<Dialler>,
    acceptor: Acceptor<ClientHello<Hello>>,
    status_server: StatusServer,
    detector: FailureDetector,
    pairing: Pairing,
    report: Box<dyn Fn(Event) + Send>,
    events: (mpsc::Sender<TaskEvent>, mpsc::Receiver<TaskEvent>),
    connections: FxHashMap<u32, ControlConnection>,
    /// For each rank, the generation of the control connection that is up or is to be made next.
    generations: FxHashMap<u32, u32>,
    /// The links that are being made, by peer and generation.
    upgrades: FxHashMap<(u32, u32), Task>,
    /// The neighbours that start-up is still waiting for, and whom to tell.
    connecting: Option<(BTreeSet<u32>, ConnectReply)>,
    lingering: Option<Linger>,
    leaving: Option<(Instant, oneshot::Sender<()>)>,
}

struct ControlConnection {
    /// `None` once this end has been closed for writing.
    outbox: Option<mpsc::Sender<Message>>,
    /// Whether the peer has been declared dead, so that nobody waits for its end to close.
    dead: bool,
    _task: Task,
}

impl Service {
    pub(super) fn new(
        dialler: Arc<Dialler>,
        port: Port,
        dead_after: Option<Duration>,
        report: Box<dyn Fn(Event) + Send>,
    ) -> Result<Self, Fault> {
        let events = mpsc::channel(MAX_TASK_EVENTS);
        let roster = Arc::clone(&dialler.roster);
        Ok(Self {
            acceptor: dialler.listen(port)?,
            status_server: StatusServer::default(),
            detector: FailureDetector::new(dialler.me, roster, dead_after, Instant::now()),
            pairing: Pairing::new(Arc::clone(&dialler), dead_after, events.0.clone()),
            dialler,
            report,
            events,
            connections: FxHashMap::default(),
            generations: FxHashMap::default(),
            upgrades: FxHashMap::default(),
            connecting: None,
            lingering: None,
            leaving: None,
        })
    }

    pub(super) async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        loop {
            let deadlines =
                [self.lingering.as_ref().map(|l| l.deadline), self.leaving.as_ref().map(|l| l.0)];
            // The failure detector uses the monotonic clock, and discounts by itself any time that it overslept.
            let deadlines = deadlines.into_iter().flatten().map(clock::to_monotonic);
            let wake = deadlines.fold(self.detector.next_tick(), Instant::min);
            tokio::select! {
                arrival = self.acceptor.next() => match arrival.into_rank() {
                    Ok(arrival) => self.pairing.answer(arrival),
                    Err(client) => self.status_server.report(client, &self.report),
                },
                Some(command) = commands.recv() => self.on_command(command),
                Some(event) = self.events.1.recv() => self.on_task_event(event),
                () = sleep_until(wake.into()) => self.detector.tick(Instant::now()),
            }
            while let Some(output) = self.detector.output() {
                self.on_output(output);
            }
            self.answer_waiters();
        }
    }

    fn answer_waiters(&mut self) {
        let now = clock::now();
        if let Some((_, done)) = self.connecting.take_if(|(missing, _)| missing.is_empty()) {
            self.detector.started();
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
        let all_closed = || self.connections.values().all(|connection| connection.dead);
        if let Some((_, done)) = self.leaving.take_if(|(by, _)| all_closed() || *by <= now) {
            let _ = done.send(());
        }
    }

    fn on_command(&mut self, command: Command) {
        match command {
            Command::Request(request) => {
                let link = self.detector.request(request, Instant::now());
                if let Some((peer, generation)) =
                    link.filter(|(peer, _)| !self.detector.is_gone(*peer))
                {
                    self.pairing.start(peer, Purpose::Link(generation), Duration::ZERO);
                }
            }
            // The runtime has one queue, so this task runs after those that were woken to write.
            Command::Flush(done) => drop(tokio::spawn(async move { done.send(()) })),
            Command::Connect(done) => {
                let Dialler { me, roster, topology, .. } = &*self.dialler;
                let me = *me;
                let mut missing =
                    topology.get().map(|t| t.neighbours(me, roster)).unwrap_or_default();
                missing.retain(|peer| {
                    !self.connections.contains_key(peer) && !self.detector.is_gone(*peer)
                });
                for &peer in &missing {
                    let delay = if me < peer { Duration::ZERO } else { HIGHER_RANK_WAITS };
                    self.pairing.start(peer, Purpose::Control(self.generation(peer)), delay);
                }
                self.connecting = Some((missing, done));
            }
            Command::Linger(linger) => {
                if linger.for_neighbours || self.pairing.circuits() > 0 {
                    self.detector.linger();
                }
                self.lingering = Some(linger);
            }
            Command::Leave(limit, done) => {
                self.detector.leave();
                self.leaving = Some((clock::now() + limit, done));
            }
        }
    }

    fn on_task_event(&mut self, event: TaskEvent) {
        match event {
            TaskEvent::Pairing(event) => {
                let paired = self.pairing.on_event(event, &mut self.detector);
                self.on_paired(paired);
            }
            TaskEvent::Received(peer, generation, message)
                if generation == self.generation(peer) =>
            {
                self.detector.received(peer, message, Instant::now());
            }
            TaskEvent::Closed(peer, generation) if generation == self.generation(peer) => {
                self.connections.remove(&peer);
                self.generations.insert(peer, generation.saturating_add(1));
                self.detector.disconnected(peer, Instant::now());
            }
            TaskEvent::Upgraded(peer, generation, event) => {
                self.upgrades.remove(&(peer, generation));
                (self.report)(event);
            }
            // The other end saw that connection end before we did, and has replaced it.
            TaskEvent::Received(..) | TaskEvent::Closed(..) => {}
        }
    }

    fn generation(&self, peer: u32) -> u32 {
        self.generations.get(&peer).copied().unwrap_or(0)
    }

    fn on_output(&mut self, output: Output) {
        match output {
            Output::Send(peer, message) => {
                let outbox = self.connections.get(&peer).and_then(|c| c.outbox.as_ref());
                let _ = outbox.map(|outbox| outbox.try_send(message));
            }
            Output::Close(peer) => {
                if let Some(connection) = self.connections.get_mut(&peer) {
                    connection.outbox = None;
                }
            }
            Output::Connect(peer) => {
                self.pairing.reconnect(peer, Purpose::Control(self.generation(peer)))
            }
            Output::Unicast(from, unicast) => {
                let paired = self.pairing.on_unicast(from, unicast, &mut self.detector);
                self.on_paired(paired);
            }
            Output::Event(event) => {
                if let Event::Left { peer, .. } | Event::Lost { peer, .. } = event {
                    self.pairing.forget(peer);
                    self.no_longer_missing(peer);
                }
                if let Event::Lost { peer, fault } = &event {
                    self.upgrades.retain(|(rank, _), _| rank != peer);
                    self.connections.entry(*peer).and_modify(|connection| connection.dead = true);
                    self.fail_start_up(fault);
                }
                (self.report)(event);
            }
        }
    }

    fn on_paired(&mut self, paired: Option<Paired>) {
        let Some((peer, purpose, outcome)) = paired else { return };
        match (purpose, outcome) {
            (Purpose::Control(generation), _) if generation < self.generation(peer) => {}
            (Purpose::Control(generation), Ok(Proven { connection, path, relays, .. })) => {
                self.generations.insert(peer, generation);
                let (outbox, queued) = mpsc::channel(neighbour::MAX_QUEUED);
                let events = self.events.0.clone();
                let _task =
                    Task::spawn(neighbour::serve((peer, generation), connection, queued, events));
                let connection = ControlConnection { outbox: Some(outbox), dead: false, _task };
                self.connections.insert(peer, connection);
                let log = &self.dialler.log;
                log.debug(format_args!("control connection to rank {peer} over {path}"));
                self.detector.connected(peer, path, !relays.is_empty(), Instant::now());
                self.no_longer_missing(peer);
            }
            (Purpose::Control(_), Err(fault)) => {
                if self.connecting.as_ref().is_some_and(|(missing, _)| missing.contains(&peer)) {
                    self.fail_start_up(&fault);
                }
                self.detector.unreachable(peer);
            }
            (Purpose::Link(generation), Ok(proven)) => self.link(peer, generation, proven),
            (Purpose::Link(generation), Err(fault)) => {
                (self.report)(Event::Unreachable { peer, generation, fault });
            }
            _ => {}
        }
    }

    /// Upgrades a proven connection to a link, and reports the link to the engine.
    fn link(&mut self, peer: u32, generation: u32, proven: Proven) {
        let relays = proven.relays.clone();
        let event = move |outcome| match outcome {
            Ok(connection) => Event::Linked { peer, generation, connection, relays },
            Err(fault) => Event::Unreachable { peer, generation, fault },
        };
        if !self.dialler.may_upgrade(&proven) {
            return (self.report)(event(self.dialler.plain(proven)));
        }
        let (dialler, events) = (Arc::clone(&self.dialler), self.events.0.clone());
        let limit = self.pairing.handshake_timeout().saturating_add(UPGRADE_TIMEOUT);
        let task = Task::spawn(async move {
            let late = dialler.broken(peer, &proven.path, &"the peer stopped answering");
            let outcome = timeout(limit, dialler.upgrade(proven)).await.unwrap_or(Err(late));
            let _ = events.send(TaskEvent::Upgraded(peer, generation, event(outcome))).await;
        });
        self.upgrades.insert((peer, generation), task);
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
