//! Dialling a rank, and proving the path.
//!
//! A path counts once the right rank of the right job has answered on it, and full-size packets have
//! crossed it both ways. A peer is known by its handshake, never by its source address.

mod candidate;
mod race;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io};

use bincode::{Decode, Encode};
pub(crate) use candidate::Candidate;
use parking_lot::Mutex;
use ringway_base::Log;
use ringway_base::timer::{sleep, timeout};
use ringway_transport::interface::Endpoint;
use ringway_transport::socket::{Source, TcpSocket};
use ringway_transport::verbs::Adapters;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Roster;
use crate::acceptor::Accepted;
use crate::handshake::{self, Key};
use crate::rails::Junction;
use crate::status::ClientHello;
use crate::topology::Topology;

/// How often a connection that is closed during the handshake is made again. A port that is
/// crowded with strangers drops its oldest unproven connections.
const REDIALS: u32 = 4;
/// The most padding that proves a path, each way.
const MAX_PROOF_BYTES: u32 = 128 << 10;

/// What a rank needs to dial and to answer.
#[derive(Debug)]
pub struct Identity {
    /// This rank.
    pub me: u32,
    /// The job, as the rendezvous named this attempt at it.
    pub job: [u8; 16],
    /// The job's secret.
    pub key: Key,
    /// The job's members.
    pub roster: Arc<Roster>,
    /// This rank's log.
    pub log: Log,
    /// Which hosts reach which, once the survey has found out.
    pub topology: OnceLock<Topology>,
    /// Its RDMA devices, if it offers verbs.
    pub adapters: Option<Arc<Adapters>>,
    /// Where further rails arrive.
    pub junction: Junction,
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) enum Purpose {
    /// Heartbeats and news. The number is of the pair's earlier control connections.
    Control(u32),
    /// Frames. The number is of the pair's earlier attempts at a link.
    Link(u32),
    /// Only to see that the path works.
    Probe,
    /// One leg of a relayed connection, with a random number to tell it from the others.
    Hop(u64),
    /// A further rail of a link: the ticket that the other end gave, and its number.
    Rail(u64, u8),
}

#[derive(Debug, Encode, Decode)]
pub(crate) struct Hello {
    job: [u8; 16],
    from: u32,
    to: u32,
    purpose: Purpose,
    proof_bytes: u32,
}

/// A proven connection.
#[derive(Debug)]
pub(crate) struct Proven {
    pub(crate) peer: u32,
    pub(crate) purpose: Purpose,
    pub(crate) connection: TcpSocket,
    /// `ib0, 10.13.0.1 -> 10.13.0.247:40002`
    pub(crate) path: String,
    /// The ranks that it runs through.
    pub(crate) relays: Vec<u32>,
    /// Whether this end dialled it.
    pub(crate) dialled: bool,
}

/// How far a dial has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    #[default]
    Connecting,
    Greeting,
    Proving,
}

/// A dial's [`Stage`], for whoever decides how long to wait for it.
#[derive(Debug, Default)]
pub(crate) struct Progress(Mutex<Stage>);

impl Progress {
    pub(crate) fn get(&self) -> Stage {
        *self.0.lock()
    }

    /// What it means to have got no further.
    pub(crate) fn miss(&self) -> Miss {
        match self.get() {
            Stage::Connecting => Miss::NoReply,
            Stage::Greeting => Miss::NoHandshake,
            Stage::Proving => Miss::LargePacketsStall,
        }
    }

    fn reach(&self, stage: Stage) {
        *self.0.lock() = stage;
    }
}

/// Why a candidate is no path.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[allow(missing_docs, reason = "`Display` says what each means")]
pub enum Miss {
    NoRoute,
    OwnAddress,
    Refused,
    NoReply,
    NoHandshake,
    WrongProcess,
    LargePacketsStall,
    Other(String),
}

impl Miss {
    /// With its text bounded and made safe to print.
    pub fn sanitized(self) -> Self {
        match self {
            Self::Other(why) => Self::Other(ringway_base::text::printable(&why, 200)),
            miss => miss,
        }
    }
}

impl fmt::Display for Miss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoRoute => "no route",
            Self::OwnAddress => "both hosts have this address",
            Self::Refused => "connection refused",
            Self::NoReply => "no reply",
            Self::NoHandshake => "connected, but nothing answered the handshake",
            Self::WrongProcess => "the wrong process answered",
            Self::LargePacketsStall => "small packets pass but large ones stall; check the MTUs",
            Self::Other(why) => why,
        })
    }
}

/// How long a dial may take to connect, and then to be proven.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    pub(crate) connect: Duration,
    pub(crate) handshake: Duration,
}

impl Identity {
    pub(crate) fn endpoints(&self) -> &[Endpoint] {
        &self.roster.host(self.me).endpoints
    }

    /// Tries one candidate.
    pub(crate) async fn dial(
        &self,
        peer: u32,
        purpose: Purpose,
        candidate: &Candidate,
        patience: Patience,
        progress: &Progress,
    ) -> Result<Proven, Miss> {
        self.dial_in_segments(peer, purpose, candidate, patience, progress, None).await
    }

    /// The same, with no packet either way carrying more than `segment_bytes`.
    pub(crate) async fn dial_in_segments(
        &self,
        peer: u32,
        purpose: Purpose,
        candidate: &Candidate,
        patience: Patience,
        progress: &Progress,
        segment_bytes: Option<u32>,
    ) -> Result<Proven, Miss> {
        let target = candidate.target;
        let near = candidate.from.map(|from| &self.endpoints()[from]);
        let same_stack = self.roster.host(peer).stack == self.roster.host(self.me).stack;
        if near.is_none() && !same_stack {
            return Err(Miss::NoRoute);
        }
        if near.is_some_and(|near| near.ip == target.ip()) {
            return Err(Miss::OwnAddress);
        }
        let source = near.map(|near| Source {
            device: near.device(),
            address: SocketAddr::new(near.ip, 0),
            segment_bytes,
        });
        // Two packets of the largest size that either interface is likely to send.
        let proof_bytes = near.map_or(0, |near| near.mtu.clamp(9000, MAX_PROOF_BYTES / 2) * 2);
        let mut redials = 0;
        loop {
            let opened = timeout(patience.connect, TcpSocket::open(target, source)).await;
            let mut connection = opened.map_err(|_| Miss::NoReply)?.map_err(miss)?;
            let proof = self.prove(&mut connection, peer, purpose, proof_bytes, progress);
            match timeout(patience.handshake, proof).await.map_err(|_| progress.miss())? {
                Ok(true) => {
                    let path = candidate.describe(self.endpoints());
                    return Ok(Proven {
                        peer,
                        purpose,
                        connection,
                        path,
                        relays: Vec::new(),
                        dialled: true,
                    });
                }
                Ok(false) => return Err(Miss::WrongProcess),
                Err(error) if redials == REDIALS => return Err(Miss::Other(error.to_string())),
                Err(_) => sleep(Duration::from_millis(10 << redials)).await,
            }
            redials += 1;
        }
    }

    /// Whether `peer` is at the other end of `connection`. It has no deadline of its own.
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

    /// The listener's half of [`dial`](Self::dial). It has no deadline of its own.
    pub(crate) async fn answer(&self, arrival: Accepted<Hello>) -> Option<Proven> {
        let Accepted { mut connection, hello, session } = arrival;
        let Hello { job, from, to, purpose, proof_bytes } = hello;
        let welcome = (job, to) == (self.job, self.me)
            && from < self.roster.size()
            && from != self.me
            && proof_bytes <= MAX_PROOF_BYTES;
        session.answer(&mut connection, &welcome).await.ok().filter(|()| welcome)?;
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

fn miss(error: io::Error) -> Miss {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => Miss::Refused,
        io::ErrorKind::NetworkUnreachable => Miss::NoRoute,
        // On a host's own subnet, this is what an unanswered ARP request turns into.
        io::ErrorKind::HostUnreachable | io::ErrorKind::TimedOut => Miss::NoReply,
        _ => Miss::Other(error.to_string()),
    }
}
