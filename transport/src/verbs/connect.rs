//! Setting up a stream over an authenticated socket, and testing it with a transfer in each direction.
//!
//! Both ends take the same steps and exchange the result of each, so they agree on the outcome. No step's result
//! depends on how promptly the peer's software runs.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::Duration;

use ringway_base::{clock, text};

use super::adapters::Adapters;
use super::connection::VerbsConnection;
use super::credits::SIGNAL_BYTES;
use super::port::Port;
use super::route::{Route, routes};
use super::stream::Stream;
use crate::negotiation::{Negotiation, SetupError};
use crate::ring::PeerSocket;
use crate::socket::TcpSocket;

/// How long the test pattern may take to be acknowledged. It allows for one lost packet.
const TEST_TIMEOUT: Duration = Duration::from_millis(1500);
/// The test pattern is many packets of the largest MTU, and long enough that its write is signalled.
const PATTERN_BYTES: usize = SIGNAL_BYTES as usize;
/// The most ports that a rank offers a peer, and GIDs of each.
const MAX_PORTS: usize = 32;
const MAX_GIDS: usize = 32;

/// A stream that has passed its test, and its route.
pub struct Tested(Stream, Route);

impl Tested {
    /// The MTU of its route.
    pub fn mtu(&self) -> u32 {
        self.1.mtu
    }

    /// Its route, as the connection would describe it.
    pub fn path(&self) -> String {
        self.1.to_string()
    }

    /// Makes the connection. The socket stays open beside the stream, so that the peer's exit is noticed.
    pub fn into_connection(self, connection: TcpSocket) -> io::Result<VerbsConnection> {
        Ok(VerbsConnection::new(self.0, PeerSocket::new(connection.detach()?), self.1))
    }
}

/// Tries the routes between the two ranks until one passes the test.
pub async fn connect(
    adapters: &Arc<Adapters>,
    negotiation: &mut Negotiation<'_>,
) -> Result<Tested, SetupError> {
    let shared = Arc::clone(adapters);
    let ours = bounded(blocking(move || shared.ports()).await?);
    let (theirs, routes) = swap_ports(&ours, negotiation).await?;
    let mut failures = Vec::new();
    for route in routes {
        match attempt(adapters, negotiation, &route).await {
            Ok(stream) => return Ok(Tested(stream, route)),
            Err(SetupError::Path(why)) => failures.push(format!("{route}: {why}")),
            Err(error) => return Err(error),
        }
    }
    if failures.is_empty() {
        failures.push(no_route(&ours, &theirs));
    }
    Err(SetupError::Path(failures.join("; ")))
}

/// Returns the peer's ports, and the routes to try.
pub(super) async fn swap_ports(
    ours: &Vec<Port>,
    negotiation: &mut Negotiation<'_>,
) -> io::Result<(Vec<Port>, Vec<Route>)> {
    let theirs = bounded(negotiation.swap(ours).await?);
    let Negotiation { me, peer, .. } = *negotiation;
    // This spreads the pairs of ranks at any one distance, such as a ring's, over all adapters.
    let rotation = (me.min(peer) + me.abs_diff(peer).ilog2()) as usize;
    let routes = match me < peer {
        true => routes(ours, &theirs, rotation),
        false => routes(&theirs, ours, rotation).into_iter().map(Route::reversed).collect(),
    };
    Ok((theirs, routes))
}

pub(super) fn no_route(ours: &[Port], theirs: &[Port]) -> String {
    let list = |ports: &[Port]| {
        let name = |port: &Port| format!("{} {}", port.name(), port.layer);
        let names: Vec<_> = ports.iter().take(4).map(name).collect();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    };
    format!("their ports have no kind of address in common ({}; and {})", list(ours), list(theirs))
}

async fn attempt(
    adapters: &Arc<Adapters>,
    negotiation: &mut Negotiation<'_>,
    route: &Route,
) -> Result<Stream, SetupError> {
    let (shared, near) = (Arc::clone(adapters), route.near.clone());
    let made = blocking(move || shared.stream(&near.device, near.port)).await?;
    let (mut stream, peer) = negotiation.offer(made.map_err(|(_, why)| why)).await?;

    let (route, priority) = (route.clone(), adapters.filter.priority);
    let (connected, mut stream) =
        blocking(move || (stream.connect(&route, priority, peer), stream)).await?;
    negotiation
        .agree(connected.map_err(|error| format!("cannot address the peer: {error}")))
        .await?;

    let sent = send_pattern(&mut stream, negotiation.me).await;
    negotiation.agree(sent.map_err(|error| error.to_string())).await?;
    let read = read_pattern(&mut stream, negotiation.peer).await;
    negotiation.agree(read.map_err(|error| error.to_string())).await.map(|()| stream)
}

async fn send_pattern(stream: &mut Stream, me: u32) -> io::Result<()> {
    let (pattern, mut sent) = (pattern(me), 0);
    until(|| {
        sent += stream.write(&[IoSlice::new(&pattern[sent..])])?;
        Ok(stream.poll_settled()? && sent == pattern.len())
    })
    .await
}

async fn read_pattern(stream: &mut Stream, peer: u32) -> io::Result<()> {
    let mut arrived = Vec::new();
    until(|| {
        // Neither end writes anything else until both have read the pattern.
        while stream.has_input() && arrived.len() < PATTERN_BYTES {
            arrived.extend_from_slice(stream.read());
            stream.recycle();
        }
        stream.check().map(|()| arrived.len() >= PATTERN_BYTES)
    })
    .await?;
    if arrived == pattern(peer) { Ok(()) } else { Err(io::Error::other("the wrong bytes arrived")) }
}

fn pattern(rank: u32) -> Vec<u8> {
    (0..PATTERN_BYTES as u32 / 4).flat_map(|index| (index << 16 ^ rank).to_le_bytes()).collect()
}

/// Polls `done` on a timer, because only the engine may sleep on the completion channel.
async fn until(mut done: impl FnMut() -> io::Result<bool>) -> io::Result<()> {
    let deadline = clock::now() + TEST_TIMEOUT;
    loop {
        let late = clock::now() >= deadline;
        if done()? {
            return Ok(());
        } else if late {
            let limit = text::duration(TEST_TIMEOUT);
            return Err(io::Error::other(format!("no reply within {limit}")));
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Runs a slow system call on another thread, so that it does not delay the heartbeats.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)
}

/// Cuts a list of ports to our limits, and makes its names safe to print.
fn bounded(mut ports: Vec<Port>) -> Vec<Port> {
    ports.truncate(MAX_PORTS);
    for port in &mut ports {
        port.device = text::printable(&port.device, 64);
        port.gids.truncate(MAX_GIDS);
    }
    ports
}
