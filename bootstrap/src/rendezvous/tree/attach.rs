//! Taking a place in the start-up tree, and connecting to the parent.

use std::collections::HashSet;
use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use ringway_base::timer::{sleep, timeout};
use ringway_base::{Fault, FaultKind, codec};
use ringway_control::hello::ClientHello;
use ringway_control::key::Key;
use ringway_control::reactor::Task;
use ringway_transport::tls::TlsSocket;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;

use super::children::{Children, Input};
use super::places::{has_inner_parents, parent, subtree_size};
use crate::deadline::{Backoff, WaitTimer};
use crate::handle::Handle;
use crate::limits::MAX_RESULT_BYTES;
use crate::location::{Failure, Location};
use crate::rendezvous::context::Context;
use crate::rendezvous::faults;
use crate::rendezvous::message::{Batch, Identity};
use crate::rendezvous::store::{Key as StoreKey, TypedStore};

/// How long a parent that has taken its place at a store has to give its address, and then to answer.
const PARENT_TIMEOUT: Duration = Duration::from_secs(4);
/// On how many other hosts a rank with handles looks for a parent, if it cannot reach its own.
const MAX_OTHER_PARENTS: usize = 64;
/// How long closing waits until the last batch has been written.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// The connection to a rank's parent, whose replies come as the [`Children`]'s inputs.
pub struct Parent {
    pub who: Identity,
    outbox: Option<UnboundedSender<Batch>>,
    written: mpsc::Receiver<()>,
    _task: Task,
}

impl Parent {
    fn new(
        context: &Context<'_>,
        (socket, who): (TlsSocket, Identity),
        children: &Children,
    ) -> Self {
        let ((outbox, mut queued), inputs) = (unbounded_channel(), children.sender.clone());
        let (writing, written) = mpsc::channel();
        let task = context.reactor.spawn(async move {
            let (mut reader, mut writer) = tokio::io::split(socket);
            let read = async {
                let mut is_open = true;
                while is_open {
                    let reply =
                        codec::read(&mut reader, MAX_RESULT_BYTES + codec::SHORT_BYTES).await;
                    is_open = reply.is_ok();
                    let _ = inputs.send(Input::Parent(reply));
                }
            };
            let write = async {
                while let Some(batch) = queued.recv().await {
                    let _ = codec::write(&mut writer, &batch).await;
                }
                drop(writing);
            };
            tokio::join!(read, write);
        });
        Self { who, outbox: Some(outbox), written, _task: task }
    }

    /// A failure shows as the end of the replies.
    pub fn send(&self, batch: Batch) {
        let _ = self.outbox.as_ref().map(|outbox| outbox.send(batch));
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        self.outbox = None;
        let _ = self.written.recv_timeout(CLOSE_TIMEOUT);
    }
}

/// Takes the next place in the tree of a job that meets at `store`. Returns the size of the subtree there, and the
/// parent, unless this rank is to talk to the coordinator through the store.
pub fn attach_at_store(
    context: &Context<'_>,
    store: &TypedStore<'_>,
    children: &mut Children,
) -> io::Result<(usize, Option<Parent>)> {
    if !has_inner_parents(context.size) || context.port.is_none() || context.allow_missing {
        return Ok((1, None));
    }
    let key = context.attempt_key(store.id);
    let id = |place| parent_id(&key, place);
    let place = store.take_place()?.max(1);
    let size = subtree_size(place, context.size);
    if size > 1 {
        children.accept(context, id(place), vec![key.clone()]);
        let location = context.port.as_ref().map(|port| &port.location);
        store.set(StoreKey::Parent(place), &codec::encode(&location))?;
    }
    // A place beyond the last is that of a rank too many, or of a stale attempt.
    if parent(place) == 0 || place >= context.size {
        return Ok((size, None));
    }
    let Some(location) = store.parent(parent(place), PARENT_TIMEOUT)? else {
        return Ok((size, None));
    };
    let hello = ClientHello::Child { parent: id(parent(place)), may_be_early: false };
    let dial = async move { timeout(PARENT_TIMEOUT, location.dial(&key, &hello)).await };
    Ok(match context.reactor.run(dial) {
        Ok(Ok((socket, Some(who)))) => (size, Some(Parent::new(context, (socket, who), children))),
        _ => (size, None),
    })
}

/// The children of rank 0 in a group of handles.
pub fn children_by_handles(context: &Context<'_>) -> Children {
    let mut children = Children::new();
    children.accept(context, parent_id(&context.credentials.key, 0), Vec::new());
    children
}

/// Connects to this rank's parent among `members`, or else to any member that will have it. A rank takes children
/// only once it has a parent, so the edges always form a tree.
pub fn attach_by_handles(
    context: &Context<'_>,
    members: &[Handle],
    children: &mut Children,
    timer: &mut WaitTimer,
) -> Result<Parent, Fault> {
    let (me, own) = (context.me.rank, parent(context.me.rank));
    let mut stacks = HashSet::from([members[own as usize].location.stack()]);
    let is_on_new_host = |&rank: &u32| stacks.insert(members[rank as usize].location.stack());
    let others = (0..context.size).filter(|&rank| rank != me).filter(is_on_new_host);
    let ranks = [own].into_iter().chain(others.take(MAX_OTHER_PARENTS));
    let candidate =
        |rank| (members[rank as usize].clone(), parent_id(&context.credentials.key, rank));
    let (failure, (found, outcome)) = (Arc::new(Mutex::new(None)), mpsc::channel());
    let search = find_parent(ranks.map(candidate).collect(), Arc::clone(&failure));
    let _search = context.reactor.spawn(async move { drop(found.send(search.await)) });
    let location = &members[own as usize].location;
    loop {
        match outcome.recv_timeout(context.slice(timer.until_due())) {
            Ok(Some(connection)) => {
                children.accept(context, parent_id(&context.credentials.key, me), Vec::new());
                return Ok(Parent::new(context, connection, children));
            }
            Ok(None) => {
                let text =
                    format!("rank {own} of {} is gone: {}", context.rendezvous, Failure::Gone);
                return Err(Fault::new(FaultKind::RankLost, text).blaming(own));
            }
            Err(_) => context.check_interrupt()?,
        }
        let why = match &*failure.lock() {
            Some(failure) => format!("last tried: {failure}"),
            None => format!("it listens at {location}, but has not come to this group"),
        };
        if timer.deadline.has_passed() {
            return Err(faults::no_parent(context, timer, own, why));
        }
        if timer.should_warn() {
            timer.warn(context.log, format_args!("rank {own} of {} ({why})", context.rendezvous));
        }
    }
}

/// Dials the first of `candidates`, and the others too once that has failed. It returns `None` if the first is gone.
/// `failure` gets the reason for which the first cannot be reached.
async fn find_parent(
    candidates: Vec<(Handle, [u8; 16])>,
    failure: Arc<Mutex<Option<Failure>>>,
) -> Option<(TlsSocket, Identity)> {
    let has_failed = watch::Sender::new(false);
    let dial = async |(index, (handle, parent)): (usize, (Handle, [u8; 16]))| {
        if index > 0 {
            let _ = has_failed.subscribe().wait_for(|&has_failed| has_failed).await;
        }
        let hello = ClientHello::Child { parent, may_be_early: true };
        let mut pause = Backoff::millis(10, 2_000);
        loop {
            match Location::dial(&handle.location, &handle.key(), &hello).await {
                Ok((socket, Some(who))) => return Some((socket, who)),
                Err(Failure::Gone) if index == 0 => return None,
                Err(Failure::Closed) | Ok((_, None)) => {}
                Err(why) if index == 0 => {
                    *failure.lock() = Some(why);
                    has_failed.send_replace(true);
                }
                Err(_) => {}
            }
            sleep(pause.step()).await;
        }
    };
    let mut dials = FuturesUnordered::from_iter(candidates.into_iter().enumerate().map(dial));
    dials.next().await.flatten()
}

fn parent_id(key: &Key, place: u32) -> [u8; 16] {
    let digest = key.digest(&[b"parent", &place.to_le_bytes()]);
    std::array::from_fn(|index| digest[index])
}
