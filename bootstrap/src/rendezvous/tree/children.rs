//! A rank's connections to its children, which run on the reactor.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use ringway_base::codec;
use ringway_control::acceptor::Accepted;
use ringway_control::key::Key;
use ringway_control::reactor::Task;
use ringway_control::router::Route;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;

use crate::deadline::Deadline;
use crate::limits::MAX_BATCH_BYTES;
use crate::rendezvous::context::Context;
use crate::rendezvous::events::Event;
use crate::rendezvous::message::{Batch, Body, Identity, Message, Reply};
use crate::store::tcp::Nonce;

/// A rank takes more children than its place gives it, since others may not reach their own parents.
const MAX_CHILDREN: usize = 512;
/// How long the children have to read their last reply.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// A connection that has sent nothing ends with no input.
const CLOSE_POLL: Duration = Duration::from_millis(10);

/// What the connections of the tree bring.
pub enum Input {
    Child(Event),
    Parent(io::Result<Reply>),
}

#[derive(Default)]
struct Connections {
    /// By a serial number: the child once it has sent a batch, and the queue of what is written to it.
    outboxes: HashMap<u64, (Option<Nonce>, Outbox)>,
    accepted: u64,
    /// The reply that has ended the start-up, for children that come late.
    last_reply: Option<Arc<[u8]>>,
}

type Outbox = UnboundedSender<Arc<[u8]>>;
type Outboxes = Arc<Mutex<Connections>>;

/// A rank's children, and the queue of its inputs. Dropping it closes their connections.
pub struct Children {
    inputs: mpsc::Receiver<Input>,
    pub(super) sender: mpsc::Sender<Input>,
    outboxes: Outboxes,
    accepting: Option<Task>,
}

impl Children {
    /// None, until [`accept`](Self::accept) is called.
    pub fn new() -> Self {
        let (sender, inputs) = mpsc::channel();
        Self { inputs, sender, outboxes: Arc::default(), accepting: None }
    }

    /// Takes the children that ask for the parent `id` with one of `keys` or the port's secret, if this rank has a port.
    pub(super) fn accept(&mut self, context: &Context<'_>, id: [u8; 16], keys: Vec<Key>) {
        let Some(port) = &context.port else { return };
        let mut arrivals = port.router.subscribe([(Route::Parent(id), keys)]);
        let (me, inputs, outboxes) =
            (context.me.clone(), self.sender.clone(), self.outboxes.clone());
        self.accepting = Some(context.reactor.spawn(async move {
            let mut children = JoinSet::new();
            while let Some(arrival) = arrivals.recv().await {
                while children.try_join_next().is_some() {}
                if children.len() < MAX_CHILDREN {
                    children.spawn(serve(arrival, me.clone(), inputs.clone(), outboxes.clone()));
                }
            }
        }));
    }

    pub fn is_accepting(&self) -> bool {
        self.accepting.is_some()
    }

    /// The next input, if one comes within `wait`.
    pub fn next(&self, wait: Duration) -> Option<Input> {
        self.inputs.recv_timeout(wait).ok()
    }

    /// Sends `reply` to one child, or else to all.
    pub fn reply(&self, to: Option<Nonce>, reply: &Reply) {
        let mut connections = self.outboxes.lock();
        let is_last = to.is_none() && matches!(reply, Reply::Failed(_) | Reply::StartAgain);
        if is_last || !connections.outboxes.is_empty() {
            let bytes = Arc::<[u8]>::from(codec::frame(reply));
            let is_for = |child: Option<Nonce>| {
                is_last || child.is_some_and(|child| to.is_none_or(|to| to == child))
            };
            let chosen = connections.outboxes.values().filter(|(child, _)| is_for(*child));
            chosen.for_each(|(_, outbox)| drop(outbox.send(Arc::clone(&bytes))));
            connections.last_reply = connections.last_reply.take().or(is_last.then_some(bytes));
        }
    }

    /// Waits until the children have closed their connections, which shows that they have had their last reply.
    pub fn await_departures(&self) {
        let deadline = Deadline::after(CLOSE_TIMEOUT);
        while !self.outboxes.lock().outboxes.is_empty() && !deadline.has_passed() {
            self.next(deadline.left().min(CLOSE_POLL));
        }
    }
}

/// A child that dials several parents leaves all but one unused, which is not a departure.
async fn serve(arrival: Accepted, me: Identity, inputs: mpsc::Sender<Input>, outboxes: Outboxes) {
    let Accepted { mut connection, session, .. } = arrival;
    if session.answer(&mut connection, &Some(me)).await.is_err() {
        return;
    }
    let (mut reader, mut writer) = tokio::io::split(connection);
    let (outbox, mut queued) = unbounded_channel::<Arc<[u8]>>();
    let serial = {
        let Connections { outboxes, accepted, last_reply } = &mut *outboxes.lock();
        last_reply.iter().for_each(|reply| drop(outbox.send(Arc::clone(reply))));
        *accepted += 1;
        outboxes.insert(*accepted, (None, outbox));
        *accepted
    };
    let mut child = None;
    let read = async {
        while let Ok(batch) = codec::read::<Batch>(&mut reader, MAX_BATCH_BYTES).await {
            // A child gets the job's secret, so it must claim a rank like any other.
            let joins = |message: &Message| {
                message.from == batch.sender && matches!(message.body, Body::Join(_))
            };
            child = child.or(batch.messages.iter().any(joins).then_some(batch.sender));
            let Some(sender) = child else { break };
            outboxes.lock().outboxes.entry(serial).and_modify(|(known, _)| *known = child);
            let _ = inputs.send(Input::Child(Event::Batch(Ok(Batch { sender, ..batch }))));
        }
    };
    // After a failed write the child's last messages may still be unread.
    let write = async {
        while let Some(bytes) = queued.recv().await {
            let _ = writer.write_all(&bytes).await;
        }
    };
    tokio::select! {
        () = read => {}
        () = write => {}
    }
    outboxes.lock().outboxes.remove(&serial);
    if let Some(child) = child {
        let _ = inputs.send(Input::Child(Event::Departed(child)));
    }
}
