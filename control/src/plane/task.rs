//! What the service's background tasks share, and what they report to it.

use std::sync::Arc;

use ringway_base::Fault;
use tokio::sync::{mpsc, oneshot};

use super::detector::message::Message;
use crate::dial::{Identity, Limits, Proven, Purpose};
use crate::event::Event;

/// A report from a task to the service.
pub(super) enum Happening {
    Pairing(Step),
    /// A neighbour sent a message. The second number says which of its control connections carried it.
    Heard(u32, u32, Message),
    /// A control connection has ended. The numbers are as in `Heard`.
    Closed(u32, u32),
    /// A peer, which attempt at a link it was, and how the attempt ended.
    Upgraded(u32, u32, Event),
}

/// A report from a task that dials, answers or relays. A number and a purpose say which peer and connection it concerns.
pub(super) enum Step {
    /// A connection has passed its handshake, and may be one of several for its purpose.
    Proven(Proven),
    /// The lower rank has chosen this connection.
    Kept(Proven),
    /// Our dials have not succeeded yet, so the peer should dial too.
    Slow(u32, Purpose),
    /// All our dials have failed.
    Missed(u32, Purpose, Tried),
    /// The time for the peer to dial back, or to choose a connection, is over.
    Expired(u32, Purpose),
    /// This host has no file descriptor for another connection.
    Exhausted(u32, Purpose, Fault),
    /// A relayed connection needs a hop to this peer.
    WantHop(u32, Purpose, HopReply),
    /// This rank has finished serving a hop.
    HopServed,
}

/// The failed dials of one attempt.
pub(super) struct Tried {
    /// A line of text for each.
    pub(super) misses: Vec<String>,
    /// Whether any of them found the port closed.
    pub(super) refused: bool,
}

pub(super) type HopReply = oneshot::Sender<Result<Proven, Fault>>;

/// What the tasks that dial, answer and relay share.
#[derive(Clone)]
pub(super) struct Context {
    pub(super) identity: Arc<Identity>,
    pub(super) limits: Limits,
    pub(super) happenings: mpsc::Sender<Happening>,
}

impl Context {
    pub(super) async fn report(&self, step: Step) {
        let _ = self.happenings.send(Happening::Pairing(step)).await;
    }
}
