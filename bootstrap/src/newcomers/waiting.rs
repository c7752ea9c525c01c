//! A member's end: the newcomers that wait at its port.

use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringway_base::timer::{sleep, timeout};
use ringway_base::{Fault, MAX_WORLD, codec};
use ringway_control::acceptor::Accepted;
use ringway_control::hello::Membership;
use ringway_control::key::Key;
use ringway_control::reactor::{Reactor, Task};
use ringway_control::router::{Route, Router};
use ringway_transport::tls::TlsSocket;
use tokio::io::AsyncReadExt;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::message::{Answer, Invitation, PING_INTERVAL, Request, SILENCE_LIMIT};
use crate::handle::Handle;

type Queue = Mutex<Vec<Newcomer>>;

/// The newcomers at one port, oldest first. Dropping it closes their connections, and further ones are refused.
#[derive(Debug)]
pub struct Newcomers {
    queue: Arc<Queue>,
    _accepting: Task,
}

/// A process that waits to be admitted.
#[derive(Debug)]
pub struct Newcomer {
    /// What it asks for.
    pub request: Request,
    /// The key that it has proved, and the serial number in the handle that it was given, if any.
    key: Key,
    serial: Option<u32>,
    answer: Option<oneshot::Sender<Answer>>,
    /// Its task closes this when the connection ends, and ends the connection when this is dropped.
    connected: oneshot::Sender<()>,
}

/// One of the endpoints at a port. A newcomer asks it with its handle or its token.
pub struct Addressee<'a> {
    /// Its handle.
    pub handle: &'a Handle,
    /// Its token.
    pub token: &'a Key,
}

impl Addressee<'_> {
    fn is_asked_by(&self, newcomer: &Newcomer) -> bool {
        let has_handle =
            || newcomer.serial == Some(self.handle.serial) && newcomer.key == self.handle.key();
        !newcomer.is_gone() && (newcomer.key == *self.token || has_handle())
    }
}

impl Newcomers {
    /// Takes the newcomers that come to `router`.
    pub fn accept(reactor: &Reactor, router: &Router) -> Self {
        let (mut arrivals, queue) =
            (router.subscribe([(Route::Newcomers, Vec::new())]), Arc::default());
        let shared = Arc::downgrade(&queue);
        let accepting = reactor.spawn(async move {
            let mut serving = JoinSet::new();
            while let Some(arrival) = arrivals.recv().await {
                while serving.try_join_next().is_some() {}
                if serving.len() < MAX_WORLD as usize {
                    serving.spawn(serve(arrival, Weak::clone(&shared)));
                }
            }
        });
        Self { queue, _accepting: accepting }
    }

    /// How many are waiting for `addressee`.
    pub fn count(&self, addressee: &Addressee<'_>) -> usize {
        self.queue.lock().iter().filter(|one| addressee.is_asked_by(one)).count()
    }

    /// Takes those.
    pub fn take(&self, addressee: &Addressee<'_>) -> Vec<Newcomer> {
        self.queue.lock().extract_if(.., |one| addressee.is_asked_by(one)).collect()
    }

    /// Lets newcomers that have had no answer go on waiting.
    pub fn put_back(&self, newcomers: Vec<Newcomer>) {
        self.queue.lock().splice(..0, newcomers);
    }
}

impl Newcomer {
    /// Tells it which group to form, or why it is not admitted.
    pub fn answer(&mut self, answer: Result<Invitation, Fault>) {
        let answer = answer.map_or_else(Answer::Refused, Answer::Invited);
        let _ = self.answer.take().map(|sender| sender.send(answer));
    }

    /// Whether its connection has ended.
    pub fn is_gone(&self) -> bool {
        self.connected.is_closed()
    }
}

async fn serve(arrival: Accepted, queue: Weak<Queue>) -> io::Result<()> {
    let Accepted { mut connection, session, .. } = arrival;
    let key = session.key().clone();
    session.answer(&mut connection, &Membership::Member).await?;
    let (request, serial) =
        timeout(SILENCE_LIMIT, codec::read(&mut connection, codec::SHORT_BYTES)).await??;
    let ((answer, mut answered), (connected, dropped)) = (oneshot::channel(), oneshot::channel());
    if let Some(queue) = queue.upgrade() {
        let mut queue = queue.lock();
        queue.retain(|one| !one.is_gone());
        queue.push(Newcomer { request, key, serial, answer: Some(answer), connected });
    }
    let answer = loop {
        tokio::select! {
            answer = &mut answered => break answer.map_err(io::Error::other)?,
            () = sleep(PING_INTERVAL) => timeout(SILENCE_LIMIT, ping(&mut connection)).await??,
            _ = connection.read_u8() => return Ok(()),
        }
    };
    timeout(SILENCE_LIMIT, codec::write(&mut connection, &answer)).await??;
    tokio::select! {
        _ = dropped => {}
        _ = connection.read_u8() => {}
    }
    Ok(())
}

async fn ping(connection: &mut TlsSocket) -> io::Result<()> {
    codec::write(connection, &Answer::Wait).await?;
    connection.read_u8().await.map(drop)
}
