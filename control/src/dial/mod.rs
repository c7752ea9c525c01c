//! Dialling a rank, and proving the path.
//!
//! A path is *proven* once the right rank of the right job has answered on it, and full-size packets have crossed it in
//! both directions. A peer is identified by its handshake, never by its source address.

mod candidate;
mod race;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bincode::{Decode, Encode};
use parking_lot::Mutex;
use ringway_base::timer::{sleep, timeout};
use ringway_base::{Fault, Log, os};
use ringway_transport::interface::Endpoint;
use ringway_transport::rails::MAX_RAILS;
use ringway_transport::socket::{Source, TcpSocket};
use ringway_transport::verbs::Adapters;
use rustc_hash::FxHashMap;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::Roster;
use crate::acceptor::{Accepted, Acceptor};
use crate::handshake::{self, Key};
use crate::path::{Candidate, DialError};
use crate::port::Port;
use crate::status::ClientHello;
use crate::topology::Topology;

/// How often to dial again when a connection is closed during the handshake. A port that is flooded with connections
/// drops its oldest unproven ones.
const REDIALS: u32 = 4;
/// The most padding that proves a path, each way.
const MAX_PROOF_BYTES: u32 = 128 << 10;

/// What a rank needs to dial and to answer.
pub struct Dialler {
    /// This rank.
    pub me: u32,
    /// The id that the rendezvous gave this run of the job.
    pub job: [u8; 16],
    /// The job's secret.
    pub key: Key,
    /// The job's members.
    pub roster: Arc<Roster>,
    /// This rank's log.
    pub log: Log,
    /// Which hosts reach which. It is set when probing has finished.
    pub topology: OnceLock<Topology>,
    /// This rank's RDMA devices, if it offers verbs.
    pub adapters: Option<Arc<Adapters>>,
    /// Where further rails arrive.
    pub(crate) pending_rails: PendingRails,
}

/// Hands incoming rails to the links that are being set up, by peer and nonce.
#[derive(Debug, Default)]
pub(crate) struct PendingRails(Mutex<FxHashMap<(u32, u64), mpsc::Sender<Proven>>>);

impl PendingRails {
    /// How many links are registered. Some of them may have finished.
    pub(crate) fn count(&self) -> usize {
        self.0.lock().len()
    }

    /// Returns the queue on which `peer`'s rails with this nonce will arrive.
    pub(crate) fn register(&self, peer: u32, nonce: u64) -> mpsc::Receiver<Proven> {
        let (sender, arrivals) = mpsc::channel(MAX_RAILS);
        let mut links = self.0.lock();
        links.retain(|_, link| !link.is_closed());
        links.insert((peer, nonce), sender);
        arrivals
    }

    pub(crate) fn deliver(&self, nonce: u64, rail: Proven) {
        if let Some(link) = self.0.lock().get(&(rail.peer, nonce)) {
            let _ = link.try_send(rail);
        }
    }
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Purpose {
    /// The control plane. The number is the generation: it counts the pair's earlier control connections.
    Control(u32),
    /// A link for data. The number is the generation: it counts the pair's earlier links, made or not.
    Link(u32),
    /// Only to see that the path works.
    Probe,
    /// One leg of a relayed connection, with a random number to tell it from the others.
    Hop(u64),
    /// A further rail of a link: the nonce that the other end gave, and its number.
    Rail(u64, u8),
}

/// What a rank sends in the handshake when it dials another rank.
#[derive(Debug, Encode, Decode)]
pub struct Hello {
    job: [u8; 16],
    from: u32,
    to: u32,
    purpose: Purpose,
    proof_bytes: u32,
}

/// A proven connection.
#[derive(Debug)]
pub struct Proven {
    /// The rank at the other end.
    pub peer: u32,
    pub(crate) purpose: Purpose,
    /// The socket.
    pub connection: TcpSocket,
    /// `ib0, 10.13.0.1 -> 10.13.0.247:40002`
    pub path: String,
    /// The ranks that relay this connection.
    pub(crate) relays: Vec<u32>,
    /// Whether this end dialled it.
    pub(crate) dialled: bool,
}

/// How far a dial has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// The TCP connection is not up yet.
    #[default]
    Connecting,
    /// The handshake is under way.
    Greeting,
    /// Full-size packets are being exchanged.
    Proving,
}

/// A dial's [`Stage`], for whoever decides how long to wait for it.
#[derive(Debug, Default)]
pub struct Progress(Mutex<Stage>);

impl Progress {
    /// The current stage.
    pub fn get(&self) -> Stage {
        *self.0.lock()
    }

    /// The error to report if the dial times out at its current stage.
    pub(crate) fn timeout_error(&self) -> DialError {
        match self.get() {
            Stage::Connecting => DialError::NoReply,
            Stage::Greeting => DialError::NoHandshake,
            Stage::Proving => DialError::LargePacketsStall,
        }
    }

    fn reach(&self, stage: Stage) {
        *self.0.lock() = stage;
    }
}

/// The limits of one dial.
#[derive(Clone, Copy, Debug)]
pub struct DialLimits {
    /// How long the TCP connection may take.
    pub connect: Duration,
    /// How long the handshake and the proof may take after that.
    pub handshake: Duration,
    /// The most payload that a packet may carry, in either direction.
    pub mss_bytes: Option<u32>,
}

impl DialLimits {
    /// These timeouts, and no limit on the size of packets.
    pub const fn new(connect: Duration, handshake: Duration) -> Self {
        Self { connect, handshake, mss_bytes: None }
    }
}

impl Dialler {
    /// The dialler of rank `me`, whose topology is not known yet.
    pub fn new(
        me: u32,
        job: [u8; 16],
        key: Key,
        roster: Arc<Roster>,
        log: Log,
        adapters: Option<Arc<Adapters>>,
    ) -> Self {
        let (topology, pending_rails) = Default::default();
        Self { me, job, key, roster, log, topology, adapters, pending_rails }
    }

    /// Starts accepting connections at `port`. It must be called on a reactor.
    pub fn listen(&self, port: Port) -> Result<Acceptor<ClientHello<Hello>>, Fault> {
        Acceptor::new(port.listeners, self.key.clone(), self.log.clone())
            .map_err(|error| os::refused("listen", &error))
    }

    /// Whether `peer` shares this rank's network stack, and so is reached over loopback.
    pub(crate) fn is_local(&self, peer: u32) -> bool {
        self.roster.host(self.me).stack == self.roster.host(peer).stack
    }

    /// The endpoints of this rank's host.
    pub fn endpoints(&self) -> &[Endpoint] {
        &self.roster.host(self.me).endpoints
    }

    /// Tries one candidate.
    pub async fn dial(
        &self,
        peer: u32,
        purpose: Purpose,
        candidate: &Candidate,
        limits: DialLimits,
        progress: &Progress,
    ) -> Result<Proven, DialError> {
        let target = candidate.target;
        let near = candidate.from.map(|from| &self.endpoints()[from]);
        if near.is_none() && !self.is_local(peer) {
            return Err(DialError::NoRoute);
        }
        if near.is_some_and(|near| near.ip == target.ip()) {
            return Err(DialError::OwnAddress);
        }
        let source = near.map(|near| Source {
            device: near.device(),
            address: SocketAddr::new(near.ip, 0),
            mss_bytes: limits.mss_bytes,
        });
        // Two packets of the largest size that either interface is likely to send.
        let proof_bytes = near.map_or(0, |near| near.mtu.clamp(9000, MAX_PROOF_BYTES / 2) * 2);
        let mut redials = 0;
        loop {
            let opened = timeout(limits.connect, TcpSocket::open(target, source)).await;
            let mut connection =
                opened.map_err(|_| DialError::NoReply)?.map_err(DialError::from_connect)?;
            let proof = self.prove(&mut connection, peer, purpose, proof_bytes, progress);
            match timeout(limits.handshake, proof).await.map_err(|_| progress.timeout_error())? {
                Ok(true) => {
                    let (path, relays) = (candidate.describe(self.endpoints()), Vec::new());
                    return Ok(Proven { peer, purpose, connection, path, relays, dialled: true });
                }
                Ok(false) => return Err(DialError::WrongProcess),
                Err(error) if redials == REDIALS => return Err(DialError::other(error)),
                Err(_) => sleep(Duration::from_millis(10 << redials)).await,
            }
            redials += 1;
        }
    }

    /// Runs the dialler's handshake and proof, and returns whether `peer` is at the other end. The caller must set a
    /// deadline.
    pub(crate) async fn prove(
        &self,
        connection: &mut TcpSocket,
        peer: u32,
        purpose: Purpose,
        proof_bytes: u32,
        progress: &Progress,
    ) -> Result<bool, handshake::Error> {
        progress.reach(Stage::Greeting);
        let hello = Hello { job: self.job, from: self.me, to: peer, purpose, proof_bytes };
        match handshake::dial(connection, &self.key, &ClientHello::Rank(hello)).await {
            Ok(true) => progress.reach(Stage::Proving),
            Err(handshake::Error::Io(error)) if error.kind() != io::ErrorKind::InvalidData => {
                return Err(error.into());
            }
            Ok(false) | Err(_) => return Ok(false),
        }
        pad(connection, proof_bytes).await?;
        skip(connection, proof_bytes).await?;
        Ok(true)
    }

    /// The listener's half of [`dial`](Self::dial). The caller must set a deadline.
    pub async fn answer(&self, arrival: Accepted<Hello>) -> Option<Proven> {
        let Accepted { mut connection, hello, session } = arrival;
        let Hello { job, from, to, purpose, proof_bytes } = hello;
        let accepted = (job, to) == (self.job, self.me)
            && from < self.roster.size()
            && from != self.me
            && proof_bytes <= MAX_PROOF_BYTES;
        session.answer(&mut connection, &accepted).await.ok().filter(|()| accepted)?;
        skip(&mut connection, proof_bytes).await.ok()?;
        pad(&mut connection, proof_bytes).await.ok()?;
        let (local, remote) = (connection.local, connection.remote.ip());
        let near = self.endpoints().iter().find(|endpoint| endpoint.ip == local.ip());
        let nic = near.map_or("lo", Endpoint::way);
        let path = format!("{nic}, {local} <- {remote}");
        Some(Proven { peer: from, purpose, connection, path, relays: Vec::new(), dialled: false })
    }
}

async fn pad(connection: &mut TcpSocket, bytes: u32) -> io::Result<()> {
    connection.write_all(&vec![0; bytes as usize]).await
}

async fn skip(connection: &mut TcpSocket, bytes: u32) -> io::Result<()> {
    connection.read_exact(&mut vec![0; bytes as usize]).await.map(drop)
}
