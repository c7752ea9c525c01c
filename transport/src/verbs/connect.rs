//! Making a stream over a proven connection, and proving that too.
//!
//! Both ends take the same steps and tell each other how each went, so they agree on the outcome. No step's
//! outcome depends on how promptly the peer's software runs.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::Duration;

use ringway_base::{clock, text};

use super::adapters::Adapters;
use super::connection::VerbsConnection;
use super::ledger::SIGNAL_BYTES;
use super::port::Port;
use super::route::{Route, routes};
use super::stream::Stream;
use crate::negotiation::{Negotiation, SetupError};
use crate::ring::Lifeline;
use crate::socket::TcpSocket;

/// How long the proof may take to be acknowledged: time for one packet to be lost.
const PROOF_PATIENCE: Duration = Duration::from_millis(1500);
/// Many packets of the largest MTU, and enough that the adapter reports their completion.
const PROOF_BYTES: usize = SIGNAL_BYTES as usize;
/// The most ports that a rank offers a peer, and GIDs of each.
const MAX_PORTS: usize = 32;
const MAX_GIDS: usize = 32;

/// A stream that has been proven.
pub struct Joined(Stream, Route);

impl Joined {
    /// The MTU of its route.
    pub fn mtu(&self) -> u32 {
        self.1.mtu
    }

    /// The socket stays open beside the stream, and ends when the peer does.
    pub fn into_connection(self, connection: TcpSocket) -> io::Result<VerbsConnection> {
        Ok(VerbsConnection::new(self.0, Lifeline::new(connection.detach()?), self.1))
    }
}

/// Tries the routes between the two ranks until one is proven.
pub async fn connect(
    adapters: &Arc<Adapters>,
    talk: &mut Negotiation<'_>,
) -> Result<Joined, SetupError> {
    let shared = Arc::clone(adapters);
    let ours = bounded(blocking(move || shared.ports()).await?);
    let theirs = bounded(talk.swap(&ours).await?);
    // The pairs of a ring, and those of any one distance, take all adapters in turn.
    let turn = (talk.me.min(talk.peer) + talk.me.abs_diff(talk.peer).ilog2()) as usize;
    let routes = match talk.me < talk.peer {
        true => routes(&ours, &theirs, turn),
        false => routes(&theirs, &ours, turn).into_iter().map(Route::reversed).collect(),
    };
    let mut failures = Vec::new();
    for route in routes {
        match attempt(adapters, talk, &route).await {
            Ok(stream) => return Ok(Joined(stream, route)),
            Err(SetupError::Path(why)) => failures.push(format!("{route}: {why}")),
            Err(setback) => return Err(setback),
        }
    }
    if failures.is_empty() {
        let list = |ports: &[Port]| {
            let names: Vec<_> = ports
                .iter()
                .take(4)
                .map(|port| format!("{} {}", port.name(), port.layer))
                .collect();
            if names.is_empty() { "none".into() } else { names.join(", ") }
        };
        let (ours, theirs) = (list(&ours), list(&theirs));
        failures
            .push(format!("their ports have no kind of address in common ({ours}; and {theirs})"));
    }
    Err(SetupError::Path(failures.join("; ")))
}

async fn attempt(
    adapters: &Arc<Adapters>,
    talk: &mut Negotiation<'_>,
    route: &Route,
) -> Result<Stream, SetupError> {
    let (shared, near) = (Arc::clone(adapters), route.near.clone());
    let made = blocking(move || shared.stream(&near.device, near.port)).await?;
    let (mut stream, peer) = talk.offer(made.map_err(|(_, why)| why)).await?;

    let (route, priority) = (route.clone(), adapters.filter.priority);
    let (connected, mut stream) =
        blocking(move || (stream.connect(&route, priority, peer), stream)).await?;
    talk.agree(connected.map_err(|error| format!("cannot address the peer: {error}"))).await?;

    let sent = send_proof(&mut stream, talk.me).await;
    talk.agree(sent.map_err(|error| error.to_string())).await?;
    let read = read_proof(&mut stream, talk.peer).await;
    talk.agree(read.map_err(|error| error.to_string())).await.map(|()| stream)
}

async fn send_proof(stream: &mut Stream, me: u32) -> io::Result<()> {
    let (proof, mut sent) = (proof(me), 0);
    until(|| {
        sent += stream.write(&[IoSlice::new(&proof[sent..])])?;
        Ok(stream.poll_settled()? && sent == proof.len())
    })
    .await
}

async fn read_proof(stream: &mut Stream, peer: u32) -> io::Result<()> {
    let mut arrived = Vec::new();
    until(|| {
        // What follows the proof is not written until both ends have read it.
        while stream.has_input() && arrived.len() < PROOF_BYTES {
            arrived.extend_from_slice(stream.read());
            stream.recycle();
        }
        stream.check().map(|()| arrived.len() >= PROOF_BYTES)
    })
    .await?;
    if arrived == proof(peer) { Ok(()) } else { Err(io::Error::other("the wrong bytes arrived")) }
}

fn proof(rank: u32) -> Vec<u8> {
    (0..PROOF_BYTES as u32 / 4).flat_map(|index| (index << 16 ^ rank).to_le_bytes()).collect()
}

/// Polls by the clock: the completion channel is the engine's to sleep on.
async fn until(mut done: impl FnMut() -> io::Result<bool>) -> io::Result<()> {
    let deadline = clock::now() + PROOF_PATIENCE;
    loop {
        let late = clock::now() >= deadline;
        if done()? {
            return Ok(());
        } else if late {
            return Err(io::Error::other(format!(
                "no reply within {}",
                text::duration(PROOF_PATIENCE)
            )));
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Runs a call into the kernel that may take long, away from the heartbeats.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)
}

/// Within our limits, and fit to print.
fn bounded(mut ports: Vec<Port>) -> Vec<Port> {
    ports.truncate(MAX_PORTS);
    for port in &mut ports {
        port.device = text::printable(&port.device, 64);
        port.gids.truncate(MAX_GIDS);
    }
    ports
}
