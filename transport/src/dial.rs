//! Finding a path to a rank: listing the candidates, racing them, and proving one.
//!
//! Only addresses that the rank published are dialled. A path counts once the right rank of the
//! right job has answered on it, and full-size packets have crossed it both ways.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fmt, io};

use bincode::{Decode, Encode};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::gate::Arrival;
use crate::handshake::{self, Key};
use crate::interface::{Class, Endpoint};
use crate::socket::{Connection, Source};
use crate::{Log, Roster};

/// A candidate's head start over the next, while nothing has answered it.
const STAGGER: Duration = Duration::from_millis(100);
/// The same, once its TCP connection is up: a busy rank should not cost it the better network.
const STAGGER_WHEN_CONNECTED: Duration = Duration::from_secs(1);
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
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) enum Purpose {
    /// Heartbeats and news.
    Control,
    /// Frames.
    Link,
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
    pub(crate) connection: Connection,
    /// `ib0, 10.13.0.1 -> 10.13.0.247:40002`
    pub(crate) path: String,
}

/// One way to dial a rank.
#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    /// An index into our host's endpoints. None on loopback, and where no card has a route.
    pub(crate) from: Option<usize>,
    /// An index into the peer's. None for loopback and for an advertised address.
    pub(crate) to: Option<usize>,
    pub(crate) target: SocketAddr,
}

/// Why a candidate is no path.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) enum Miss {
    NoRoute,
    OwnAddress,
    Refused,
    NoReply,
    NoHandshake,
    WrongProcess,
    LargePacketsStall,
    Other(String),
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

/// How long each stage of a dial may take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    pub(crate) connect: Duration,
    pub(crate) handshake: Duration,
    pub(crate) proof: Duration,
}

impl Identity {
    pub(crate) fn endpoints(&self) -> &[Endpoint] {
        &self.roster.host(self.me).endpoints
    }

    /// The ways to dial `peer`, best first.
    pub(crate) fn candidates(&self, peer: u32) -> Vec<Candidate> {
        let (member, theirs) = (self.roster.member(peer), self.roster.host(peer));
        if theirs.stack == self.roster.host(self.me).stack {
            let target = (Ipv4Addr::LOCALHOST, member.port).into();
            return vec![Candidate { from: None, to: None, target }];
        }
        let own = theirs.endpoints.iter().enumerate();
        let targets = own
            .map(|(to, endpoint)| (Some(to), SocketAddr::new(endpoint.ip, member.port)))
            .chain(member.advertised.iter().map(|&target| (None, target)));
        let mut candidates: Vec<_> = targets
            .flat_map(|(to, target)| {
                let sources = self.sources(target).into_iter();
                sources.map(move |from| Candidate { from, to, target })
            })
            .collect();
        candidates.sort_by_key(|candidate| {
            let near = candidate.from.map(|from| &self.endpoints()[from]);
            let ends = || near.into_iter().chain(candidate.to.map(|to| &theirs.endpoints[to]));
            (
                near.is_none(),
                ends().map(|end| u32::from(end.preference)).max(),
                ends().map(|end| end.class).max().unwrap_or(Class::Plain),
                Reverse(ends().map(|end| end.mbps).min()),
                !near.is_some_and(|near| near.subnet().contains(&candidate.target.ip())),
                candidate.target.is_ipv6(),
            )
        });
        candidates
    }

    /// The endpoints to dial `target` from: those in its subnet; or else the one that the routing
    /// table picks; or, if that is not ours to use, any from which there is a route.
    fn sources(&self, target: SocketAddr) -> Vec<Option<usize>> {
        let matching = |test: &dyn Fn(&Endpoint) -> bool| {
            let mut found: Vec<usize> = Vec::new();
            for (index, endpoint) in self.endpoints().iter().enumerate() {
                let new_card =
                    found.iter().all(|&seen| self.endpoints()[seen].card != endpoint.card);
                if new_card && endpoint.ip.is_ipv4() == target.is_ipv4() && test(endpoint) {
                    found.push(index);
                }
            }
            (!found.is_empty()).then(|| found.into_iter().map(Some).collect())
        };
        matching(&|endpoint| endpoint.subnet().contains(&target.ip()))
            .or_else(|| {
                let picked = route(None, target)?;
                matching(&|endpoint| endpoint.ip == picked)
            })
            .or_else(|| matching(&|endpoint| route(Some(endpoint.ip), target).is_some()))
            .unwrap_or_else(|| vec![None])
    }

    /// `ib0, 10.13.0.1 -> 10.13.0.247:40002`
    pub(crate) fn describe(&self, Candidate { from, target, .. }: &Candidate) -> String {
        match from.map(|from| &self.endpoints()[from]) {
            Some(Endpoint { card, ip, .. }) => format!("{card}, {ip} -> {target}"),
            None if target.ip().is_loopback() => format!("lo, {} -> {target}", target.ip()),
            None => target.to_string(),
        }
    }

    /// Tries `candidates` in order, each with a short head start, and returns the first to be
    /// proven, if any, with a line on each one that lost before it.
    pub(crate) async fn race(
        &self,
        peer: u32,
        purpose: Purpose,
        candidates: &[Candidate],
        patience: Patience,
    ) -> (Option<Proven>, Vec<String>) {
        let connected: Vec<_> = candidates.iter().map(|_| AtomicBool::new(false)).collect();
        let (mut running, mut misses) = (FuturesUnordered::new(), Vec::new());
        for (index, candidate) in candidates.iter().enumerate() {
            let (connected, started) = (&connected[index], Instant::now());
            running.push(async move {
                (index, self.dial(peer, purpose, candidate, patience, connected).await)
            });
            let last = index + 1 == candidates.len();
            loop {
                let stagger =
                    if connected.load(Relaxed) { STAGGER_WHEN_CONNECTED } else { STAGGER };
                tokio::select! {
                    biased;
                    finished = running.next() => match finished {
                        Some((_, Ok(proven))) => return (Some(proven), misses),
                        Some((loser, Err(miss))) => {
                            misses.push(format!("{}: {miss}", self.describe(&candidates[loser])));
                            if loser == index && !last {
                                break;
                            }
                        }
                        None => break,
                    },
                    () = sleep_until(started + stagger), if !last => {
                        if stagger == STAGGER_WHEN_CONNECTED || !connected.load(Relaxed) {
                            break;
                        }
                    }
                }
            }
        }
        (None, misses)
    }

    /// Tries one candidate. `connected` is set once something has accepted the connection.
    pub(crate) async fn dial(
        &self,
        peer: u32,
        purpose: Purpose,
        candidate: &Candidate,
        patience: Patience,
        connected: &AtomicBool,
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
        let source =
            near.map(|near| Source { device: near.device(), address: SocketAddr::new(near.ip, 0) });
        // Two packets of the largest size that either card may send.
        let proof_bytes = near.map_or(0, |near| (2 * near.mtu.max(9000)).min(MAX_PROOF_BYTES));
        let hello = Hello { job: self.job, from: self.me, to: peer, purpose, proof_bytes };
        let mut redials = 0;
        loop {
            let opened = timeout(patience.connect, Connection::open(target, source)).await;
            let mut connection = opened.map_err(|_| Miss::NoReply)?.map_err(miss)?;
            connected.store(true, Relaxed);
            let answer =
                timeout(patience.handshake, handshake::dial(&mut connection, &self.key, &hello));
            match answer.await.map_err(|_| Miss::NoHandshake)? {
                Ok(true) => {
                    let proof = async {
                        pad(&mut connection, proof_bytes).await?;
                        skip(&mut connection, proof_bytes).await
                    };
                    let proved = timeout(patience.proof, proof).await;
                    proved.map_err(|_| Miss::LargePacketsStall)?.map_err(miss)?;
                    return Ok(Proven {
                        peer,
                        purpose,
                        connection,
                        path: self.describe(candidate),
                    });
                }
                Err(handshake::Error::Io(error)) if error.kind() != io::ErrorKind::InvalidData => {
                    if redials == REDIALS {
                        return Err(Miss::Other(handshake::Error::Io(error).to_string()));
                    }
                    sleep(Duration::from_millis(10 << redials)).await;
                    redials += 1;
                }
                Ok(false) | Err(_) => return Err(Miss::WrongProcess),
            }
        }
    }

    /// The listener's half of [`dial`](Self::dial). It has no deadline of its own.
    pub(crate) async fn answer(&self, arrival: Arrival<Hello>) -> Option<Proven> {
        let Arrival { mut connection, hello, session } = arrival;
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
        let card = near.map_or("lo", |near| &near.card);
        Some(Proven {
            peer: from,
            purpose,
            connection,
            path: format!("{card}, {local} <- {remote}"),
        })
    }
}

/// The source address that the routing table gives packets to `target`, if it has a route.
/// Connecting a datagram socket sends nothing.
fn route(source: Option<IpAddr>, target: SocketAddr) -> Option<IpAddr> {
    let any = if target.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
    let socket = UdpSocket::bind((source.unwrap_or(any), 0)).ok()?;
    socket.connect(target).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

async fn pad(connection: &mut Connection, bytes: u32) -> io::Result<()> {
    connection.write_all(&vec![0; bytes as usize]).await
}

async fn skip(connection: &mut Connection, bytes: u32) -> io::Result<()> {
    connection.read_exact(&mut vec![0; bytes as usize]).await.map(drop)
}

fn miss(error: io::Error) -> Miss {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => Miss::Refused,
        io::ErrorKind::NetworkUnreachable => Miss::NoRoute,
        // On a host's own subnet, this is what an unanswered ARP request turns into.
        io::ErrorKind::HostUnreachable | io::ErrorKind::TimedOut => Miss::NoReply,
        _ => Miss::Other(crate::sys::refused("connect", &error).text.replace("\n  ", "; ")),
    }
}
