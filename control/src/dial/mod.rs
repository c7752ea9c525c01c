//! Dialling a rank, and proving the path.
//!
//! A path is *proven* once the right rank of the right job has answered on it, and full-size packets have crossed it in
//! both directions. A peer is identified by its handshake, never by its source address.

mod candidate;
mod connect;
mod failed_paths;
mod race;

use std::io;
use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bincode::{Decode, Encode};
use parking_lot::Mutex;
use ringway_base::timer::{sleep, timeout};
use ringway_base::{Fault, Log, os};
use ringway_transport::interface::Endpoint;
use ringway_transport::rails::MAX_RAILS;
use ringway_transport::socket::TcpSocket;
use ringway_transport::tcp::TcpConnection;
use ringway_transport::tls::TlsSocket;
use ringway_transport::verbs::Adapters;
use rustc_hash::FxHashMap;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use self::failed_paths::FailedPaths;
pub(crate) use self::failed_paths::{Outage, Path};
pub(crate) use self::race::Race;
use crate::Roster;
use crate::acceptor::{Accepted, Acceptor};
use crate::encryption::{Exposure, Policy};
use crate::handshake;
pub use crate::hello::Hello;
use crate::hello::{ClientHello, MAX_PROOF_BYTES};
use crate::key::Key;
use crate::path::{Candidate, DialError, UNTIED};
use crate::port::Port;
pub use crate::purpose::Purpose;
use crate::speeds::Speeds;
use crate::topology::Topology;

/// How often to dial again when a connection is closed during the handshake. A port that is flooded with connections
/// drops its oldest unproven ones.
const REDIALS: u32 = 4;

/// What a rank needs to dial and to answer.
pub struct Dialler {
    /// This rank.
    pub me: u32,
    /// The id that the rendezvous gave this run of the job.
    pub job: [u8; 16],
    /// The job's key, which only its ranks know.
    pub key: Key,
    /// Which of its links are encrypted.
    pub encryption: Policy,
    /// The job's members.
    pub roster: Arc<Roster>,
    /// This rank's log.
    pub log: Log,
    /// Which hosts reach which. It is set when probing has finished.
    pub topology: OnceLock<Topology>,
    /// How fast the interfaces are. It is set when measuring has finished.
    pub speeds: OnceLock<Speeds>,
    /// This rank's RDMA devices, if it offers verbs.
    pub adapters: Option<Arc<Adapters>>,
    /// Where further rails arrive.
    pub(crate) pending_rails: PendingRails,
    pub(crate) failed_paths: FailedPaths,
    /// How many connections through shared memory this rank has begun to set up.
    pub(crate) shm_connections: AtomicUsize,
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

/// The listener's reply to a [`Hello`] that it accepts.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(crate) struct Welcome {
    is_tied: bool,
    /// What the two ends know together.
    pub(crate) exposure: Exposure,
}

/// A proven connection.
#[derive(Debug)]
pub struct Proven {
    /// The rank at the other end.
    pub peer: u32,
    pub(crate) purpose: Purpose,
    /// The socket.
    pub connection: TlsSocket,
    /// `ib0, 10.13.0.1 -> 10.13.0.247:40002`
    pub path: String,
    /// The ranks that relay this connection.
    pub(crate) relays: Vec<u32>,
    /// Whether this end dialled it.
    pub(crate) dialled: bool,
    pub(crate) rail: Rail,
    /// About how long a round trip to the peer takes.
    pub(crate) round_trip: Duration,
    /// Whether the listener's end is tied to an interface. Only the dialling end knows.
    pub is_tied_there: bool,
    pub(crate) exposure: Exposure,
}

/// The two ends of a socket.
#[derive(Clone, Debug)]
pub(crate) struct Rail {
    /// The interface that it leaves from, unless it is on loopback.
    pub(crate) nic: Option<String>,
    pub(crate) local: IpAddr,
    pub(crate) remote: IpAddr,
}

impl Rail {
    pub(crate) fn leaves_from(&self, nic: &str) -> bool {
        self.nic.as_deref() == Some(nic)
    }
}

impl Proven {
    fn direct(
        peer: u32,
        purpose: Purpose,
        (connection, welcome): (TlsSocket, Welcome),
        near: Option<&Endpoint>,
        dialled: bool,
    ) -> Self {
        let (local, remote, way) =
            (connection.local, connection.remote, near.map_or("lo", Endpoint::way));
        let is_untied = near.is_some_and(|near| near.device().is_some()) && !connection.is_tied;
        let note = if is_untied { UNTIED } else { "" };
        let path = match dialled {
            true => format!("{way}, {} -> {remote}{note}", local.ip()),
            false => format!("{way}, {local} <- {}{note}", remote.ip()),
        };
        let rail =
            Rail { nic: near.map(|near| near.nic.clone()), local: local.ip(), remote: remote.ip() };
        let (round_trip, relays) = (connection.round_trip(), Vec::new());
        let Welcome { is_tied: is_tied_there, exposure } = welcome;
        Self {
            peer,
            purpose,
            connection,
            path,
            relays,
            dialled,
            rail,
            round_trip,
            is_tied_there,
            exposure,
        }
    }

    /// Makes it a connection for data, which stays encrypted if `policy` says so.
    pub(crate) fn into_data(self, policy: Policy) -> io::Result<TcpConnection> {
        match policy.encrypts(self.exposure) {
            true => TcpConnection::encrypted(self.connection, &self.path),
            false => TcpConnection::new(self.connection.into_plain(), self.path),
        }
    }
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
    /// Whether further sockets are tried while the first has had no answer.
    pub hedged: bool,
}

impl DialLimits {
    /// These timeouts, and no limit on the size of packets.
    pub const fn new(connect: Duration, handshake: Duration) -> Self {
        Self { connect, handshake, mss_bytes: None, hedged: false }
    }
}

impl Dialler {
    /// The dialler of rank `me`, whose topology is not known yet.
    pub fn new(
        me: u32,
        (job, key): ([u8; 16], Key),
        encryption: Policy,
        roster: Arc<Roster>,
        log: Log,
        adapters: Option<Arc<Adapters>>,
    ) -> Self {
        let (topology, speeds, pending_rails, failed_paths, shm_connections) = Default::default();
        Self {
            me,
            job,
            key,
            encryption,
            roster,
            log,
            topology,
            speeds,
            adapters,
            pending_rails,
            failed_paths,
            shm_connections,
        }
    }

    /// Starts accepting connections at a `port` that serves only this job. It must be called on a reactor.
    pub fn listen(&self, port: Port) -> Result<Acceptor, Fault> {
        Acceptor::new(port.listeners, vec![self.key.clone()], self.log.clone())
            .map_err(|error| os::refused("listen", &error))
    }

    /// Whether `peer` shares this rank's network stack, and so is reached over loopback.
    pub(crate) fn is_local(&self, peer: u32) -> bool {
        self.roster.are_local(self.me, peer)
    }

    /// Whether probing found a path to the host of `peer`, in either direction. Before it has finished, any host may
    /// have one.
    pub(crate) fn is_direct(&self, peer: u32) -> bool {
        self.topology.get().is_none_or(|topology| topology.joins(self.me, peer, &self.roster))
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
        let near = self.near(candidate);
        // Two packets of the largest size that either interface is likely to send.
        let proof_bytes = near.map_or(0, |near| near.mtu.clamp(9000, MAX_PROOF_BYTES / 2) * 2);
        let mut redials = 0;
        loop {
            let connection = self.connect(peer, candidate, limits).await?;
            let exposure = self.exposure(&connection);
            let hello =
                Hello { job: self.job, from: self.me, to: peer, purpose, proof_bytes, exposure };
            let proof = self.prove(connection, hello, progress);
            match timeout(limits.handshake, proof).await.map_err(|_| progress.timeout_error())? {
                Ok(Some(welcomed)) => {
                    return Ok(Proven::direct(peer, purpose, welcomed, near, true));
                }
                Ok(None) => return Err(DialError::WrongProcess),
                Err(error) if redials == REDIALS => {
                    return Err(DialError::Dropped(error.to_string()));
                }
                Err(_) => sleep(Duration::from_millis(10 << redials)).await,
            }
            redials += 1;
        }
    }

    /// Runs the dialler's handshake and proof. It returns nothing unless the rank that `hello` is for is at the other
    /// end. The caller must set a deadline.
    pub(crate) async fn prove(
        &self,
        connection: TcpSocket,
        hello: Hello,
        progress: &Progress,
    ) -> Result<Option<(TlsSocket, Welcome)>, handshake::Error> {
        progress.reach(Stage::Greeting);
        let (proof_bytes, keys) = (hello.proof_bytes, std::slice::from_ref(&self.key));
        let (mut connection, welcome) =
            match handshake::dial(connection, keys, &ClientHello::Rank(hello)).await {
                Ok((connection, Some(welcome))) => (connection, welcome),
                Err(error @ handshake::Error::Io(_)) => return Err(error),
                Ok((_, None)) | Err(_) => return Ok(None),
            };
        progress.reach(Stage::Proving);
        pad(&mut connection, proof_bytes).await?;
        skip(&mut connection, proof_bytes).await?;
        Ok(Some((connection, welcome)))
    }

    /// The listener's half of [`dial`](Self::dial). The caller must set a deadline.
    pub async fn answer(&self, arrival: Accepted<Hello>) -> Option<Proven> {
        let Accepted { mut connection, hello, session } = arrival;
        let welcome = Welcome {
            is_tied: connection.is_tied,
            exposure: hello.exposure.or(self.exposure(&connection)),
        };
        let welcome = hello.is_acceptable(self.job, self.me, self.roster.size()).then_some(welcome);
        let welcome = session.answer(&mut connection, &welcome).await.ok().and(welcome)?;
        skip(&mut connection, hello.proof_bytes).await.ok()?;
        pad(&mut connection, hello.proof_bytes).await.ok()?;
        let near = self.endpoints().iter().find(|endpoint| endpoint.ip == connection.local.ip());
        Some(Proven::direct(hello.from, hello.purpose, (connection, welcome), near, false))
    }

    fn exposure(&self, socket: &TcpSocket) -> Exposure {
        Exposure::of(socket.local.ip(), socket.remote.ip(), self.endpoints())
    }
}

async fn pad(connection: &mut TlsSocket, bytes: u32) -> io::Result<()> {
    connection.write_all(&vec![0; bytes as usize]).await
}

async fn skip(connection: &mut TlsSocket, bytes: u32) -> io::Result<()> {
    connection.read_exact(&mut vec![0; bytes as usize]).await.map(drop)
}
