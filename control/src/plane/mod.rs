//! The control plane: it makes links, watches over the ranks, and carries news.
//!
//! It runs on the reactor, whatever the caller is doing, over connections of its own: O(log n) a
//! rank, none of them special. [`FailureDetector`] is the protocol, as a state machine with no I/O. The
//! service around it owns the sockets.

mod neighbour;
mod pairing;
mod relay;
mod service;
mod watch;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

pub use neighbour::{MAX_MESSAGE_BYTES, MAX_QUEUED};
use service::{Command, Linger, Service};
use tokio::sync::{mpsc, oneshot};
pub use watch::{FailureDetector, Message, Output};

use ringway_base::{Fault, os};
use ringway_transport::connection::Connection;

use crate::dial::Identity;
use crate::port::Port;
use crate::reactor::{Reactor, Task};

/// What the engine asks of the control plane.
#[derive(Debug)]
pub enum Request {
    /// Make a link.
    Link {
        /// The rank at the other end.
        peer: u32,
        /// How many links to it have broken, or could not be made.
        attempt: u32,
    },
    /// Pass a notice to one rank's engine. It may be lost while ranks are failing.
    Unicast {
        /// The rank.
        peer: u32,
        /// The notice.
        notice: Vec<u8>,
    },
    /// Pass a notice to every other engine. Each hears only the first on a topic.
    Flood {
        /// The topic.
        topic: u64,
        /// The notice.
        notice: Vec<u8>,
    },
    /// Find out whether this rank has left. Only its neighbours are told when it does.
    Inquire(u32),
    /// Find out whether a rank has died, since its link has ended and it does not answer.
    Suspect {
        /// The rank.
        peer: u32,
        /// What the link ran over.
        path: String,
    },
    /// If this rank now leaves or dies, it is because of this failure; or no longer because of any.
    Cause(Option<Fault>),
    /// Have all ranks give this one up, for this reason.
    Quit(Fault),
    /// Pass a notice to the engine that spread a topic.
    Reply {
        /// The topic.
        topic: u64,
        /// The notice.
        notice: Vec<u8>,
    },
}

/// What the control plane tells the engine. Every rank in it is within the world.
pub enum Event {
    /// A link is up, whichever end asked for it.
    Linked {
        /// The rank at the other end.
        peer: u32,
        /// Which attempt it is.
        attempt: u32,
        /// Its wire.
        wire: Box<dyn Connection>,
        /// The ranks that it runs through.
        relays: Vec<u32>,
    },
    /// A link could not be made.
    Unreachable {
        /// The rank at the other end.
        peer: u32,
        /// Which attempt it was.
        attempt: u32,
        /// What was tried.
        fault: Fault,
    },
    /// A rank has said goodbye.
    Left {
        /// The rank.
        peer: u32,
        /// The failure that it left after.
        cause: Option<Fault>,
    },
    /// A rank has been declared dead. It may be this one.
    Lost {
        /// The rank.
        peer: u32,
        /// How that is known.
        fault: Fault,
    },
    /// Another engine's notice.
    Notice {
        /// Its rank.
        from: u32,
        /// The notice, unchecked.
        notice: Vec<u8>,
    },
    /// Somebody wants to know where each rank is. The function takes the encoded report.
    Status(Box<dyn FnOnce(Vec<u8>) + Send>),
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Linked { peer, .. } => write!(f, "Linked({peer})"),
            Self::Unreachable { peer, .. } => write!(f, "Unreachable({peer})"),
            Self::Left { peer, .. } => write!(f, "Left({peer})"),
            Self::Lost { peer, .. } => write!(f, "Lost({peer})"),
            Self::Notice { from, .. } => write!(f, "Notice({from})"),
            Self::Status(_) => f.write_str("Status"),
        }
    }
}

/// A running control plane. Dropping it closes its port and connections with no goodbye.
#[derive(Debug)]
pub struct Control {
    requests: Requests,
    _service: Task,
}

/// Sends requests to a control plane, from any thread and without blocking.
#[derive(Clone, Debug)]
pub struct Requests {
    commands: mpsc::UnboundedSender<Command>,
    /// Whether a cause has been queued since the last flush.
    unflushed: Arc<AtomicBool>,
}

impl Requests {
    /// Queues `request`. After the control plane has stopped, it is dropped.
    pub fn send(&self, request: Request) {
        let is_cause = matches!(request, Request::Cause(Some(_)));
        let _ = self.commands.send(Command::Request(request));
        if is_cause {
            self.unflushed.store(true, SeqCst);
        }
    }

    /// Waits up to `patience` for a new [cause](Request::Cause) to be written, with all that was asked before
    /// it. The kernel then delivers it even if the process exits.
    pub fn flush(&self, patience: Duration) {
        if self.unflushed.load(SeqCst) {
            let (done, flushed) = std::sync::mpsc::channel();
            let _ = self.commands.send(Command::Flush(done));
            let _ = flushed.recv_timeout(patience);
            self.unflushed.store(false, SeqCst);
        }
    }
}

impl Control {
    /// Starts answering at `port`. Events go to `report`, which must not block.
    pub fn start(
        reactor: &Reactor,
        identity: Arc<Identity>,
        port: Port,
        dead_after: Option<Duration>,
        report: impl Fn(Event) + Send + 'static,
    ) -> Result<Self, Fault> {
        let (commands, inbox) = mpsc::unbounded_channel();
        let service = reactor.run(async move {
            Service::new(identity, port, dead_after, Box::new(report))
                .map(|service| Task::spawn(service.run(inbox)))
        });
        let service = service.map_err(|error| os::refused("listen", &error))?;
        Ok(Self { requests: Requests { commands, unflushed: Arc::default() }, _service: service })
    }

    /// The way to send it requests.
    pub fn requests(&self) -> Requests {
        self.requests.clone()
    }

    /// Connects to this rank's neighbours, and waits until that has succeeded or failed.
    pub fn connect(&self, reactor: &Reactor) -> Result<(), Fault> {
        self.ask(reactor, Command::Connect)
    }

    /// Goes on relaying until no connection runs through this rank and, with `for_neighbours`, until
    /// they have all finished too; but not past `deadline`. Returns how many connections are left.
    pub fn linger(&self, reactor: &Reactor, deadline: Instant, for_neighbours: bool) -> usize {
        self.ask(reactor, |done| Command::Linger(Linger { deadline, for_neighbours, done }))
    }

    /// Says goodbye, and waits at most `patience` for the neighbours to have heard it.
    pub fn leave(&self, reactor: &Reactor, patience: Duration) {
        self.ask(reactor, |done| Command::Leave(patience, done));
    }

    fn ask<T: Send + 'static>(
        &self,
        reactor: &Reactor,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> T {
        let (done, answer) = oneshot::channel();
        let _ = self.requests.commands.send(command(done));
        reactor.run(answer).expect("the service runs until its handle is dropped")
    }
}

/// The ranks a power of two away from `rank`, either way round. Where all ranks reach each other,
/// these are its control neighbours.
pub fn neighbours(rank: u32, size: u32) -> Vec<u32> {
    let distances = (0..u32::BITS).map(|bit| 1 << bit).take_while(|&distance| distance <= size / 2);
    let mut ranks: Vec<_> =
        distances.flat_map(|d| [(rank + d) % size, (rank + size - d) % size]).collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}
