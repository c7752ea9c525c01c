//! What the service's background tasks share, and what they report to it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringway_base::Fault;
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, oneshot};

use super::detector::message::Message;
use crate::dial::{Dialler, Path, Proven, Purpose};
use crate::upgrade::{UpgradeError, Upgraded};

/// A report from a task to the service. The first number is a peer, and the second a connection's generation.
#[expect(clippy::large_enum_variant, reason = "its queue is short")]
pub(super) enum TaskEvent {
    Pairing(DialEvent),
    /// A neighbour sent a message.
    Received(u32, u32, Message),
    /// A control connection has ended, in good order or not.
    Ended(u32, u32, bool),
    /// The peer's end of a sentinel connection over this path has been closed.
    SentinelClosed(u32, String),
    /// The kernel says that the peer's process has exited.
    Exited(u32),
    Upgraded(u32, u32, Result<Upgraded, UpgradeError>),
    /// A silent link's paths have been probed. If it is relayed, this hop did not work.
    Probed(u32, u32, Option<Hop>),
    /// A second claim to a rank has failed the job.
    JobFailed(Fault),
    /// A path that was down has worked.
    PathBack(Path),
    /// This host's interfaces have changed, and these are the addresses that still work.
    Addresses(Vec<IpAddr>),
}

/// A report from a task that dials, answers or relays. A number and a purpose say which peer and connection it
/// concerns.
pub(super) enum DialEvent {
    /// A connection has passed its handshake, and may be one of several for its purpose.
    Proven(Proven),
    /// The lower rank has chosen this connection.
    Chosen(Proven),
    Setback(u32, Purpose, Setback),
    /// A relayed connection needs a hop to this peer.
    NeedHop(u32, Purpose, HopReply),
    /// This rank has finished serving a hop.
    HopServed,
}

/// How an attempt to connect is faring. A list has a line of text for each failed dial.
pub(super) enum Setback {
    /// Our dials have not succeeded yet, so the peer should dial too.
    Slow,
    /// The peer's port has turned a connection away.
    Refused,
    /// Each of our dials has failed at least once.
    Failed(Vec<String>),
    /// It has gone on for longer than an outage may last.
    Overdue(Vec<String>),
    /// The pair needs relays, and every chain of them has lost a rank.
    NoRoute(Fault),
    /// This host has no file descriptor for another connection.
    Exhausted(Fault),
}

/// Two ranks that are next to each other in a chain, in the direction of the dial.
pub(super) type Hop = (u32, u32);

pub(super) type HopReply = oneshot::Sender<Result<Proven, Fault>>;

/// What the service and its tasks share.
#[derive(Clone)]
pub(super) struct Context {
    pub(super) dialler: Arc<Dialler>,
    /// How long a peer may be out of reach before that is reported.
    pub(super) patience: Option<Duration>,
    /// The ranks that have left, and those that have died, with how that is known.
    pub(super) gone: Arc<Mutex<FxHashMap<u32, Option<Fault>>>>,
    pub(super) events: mpsc::Sender<TaskEvent>,
}

impl Context {
    pub(super) async fn send(&self, event: TaskEvent) {
        let _ = self.events.send(event).await;
    }

    pub(super) async fn report(&self, event: DialEvent) {
        self.send(TaskEvent::Pairing(event)).await;
    }

    pub(super) async fn proven(&self, proven: Proven) {
        self.report(DialEvent::Proven(proven)).await;
    }

    pub(super) async fn setback(&self, peer: u32, purpose: Purpose, setback: Setback) {
        self.report(DialEvent::Setback(peer, purpose, setback)).await;
    }

    pub(super) fn is_gone(&self, rank: u32) -> bool {
        self.gone.lock().contains_key(&rank)
    }

    pub(super) fn no_path(&self, peer: u32) -> String {
        let Dialler { me, roster, .. } = &*self.dialler;
        format!("there is no path from {} to {}", roster.name(*me), roster.name(peer))
    }
}
