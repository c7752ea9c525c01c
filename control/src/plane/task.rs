//! What the service's background tasks share, and what they report to it.

use std::sync::Arc;

use ringway_base::Fault;
use tokio::sync::{mpsc, oneshot};

use super::detector::message::Message;
use crate::dial::{DialLimits, Dialler, Proven, Purpose};
use crate::event::Event;

/// A report from a task to the service.
pub(super) enum TaskEvent {
    Pairing(DialEvent),
    /// A neighbour sent a message. The second number is the generation of the connection that carried it.
    Received(u32, u32, Message),
    /// A control connection has ended. The numbers are as in `Received`.
    Closed(u32, u32),
    /// A peer, the generation of a link to it, and how that link's upgrade ended.
    Upgraded(u32, u32, Event),
}

/// A report from a task that dials, answers or relays. A number and a purpose say which peer and connection it
/// concerns.
pub(super) enum DialEvent {
    /// A connection has passed its handshake, and may be one of several for its purpose.
    Proven(Proven),
    /// The lower rank has chosen this connection.
    Chosen(Proven),
    /// Our dials have not succeeded yet, so the peer should dial too.
    Slow(u32, Purpose),
    /// All our dials have failed.
    Failed(u32, Purpose, Tried),
    /// The time for the peer to dial back, or to choose a connection, is over.
    Expired(u32, Purpose),
    /// This host has no file descriptor for another connection.
    Exhausted(u32, Purpose, Fault),
    /// A relayed connection needs a hop to this peer.
    NeedHop(u32, Purpose, HopReply),
    /// This rank has finished serving a hop.
    HopServed,
}

/// The failed dials of one attempt.
pub(super) struct Tried {
    /// A line of text for each.
    pub(super) failures: Vec<String>,
    /// Whether any of them found the port closed.
    pub(super) refused: bool,
}

pub(super) type HopReply = oneshot::Sender<Result<Proven, Fault>>;

/// What the tasks that dial, answer and relay share.
#[derive(Clone)]
pub(super) struct Context {
    pub(super) dialler: Arc<Dialler>,
    pub(super) limits: DialLimits,
    pub(super) events: mpsc::Sender<TaskEvent>,
}

impl Context {
    pub(super) async fn report(&self, event: DialEvent) {
        let _ = self.events.send(TaskEvent::Pairing(event)).await;
    }
}
