//! Where a process listens, and dialling it before there is a roster.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bincode::{Decode, Encode};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ringway_base::timer::{sleep, timeout};
use ringway_base::{codec, digest, os};
use ringway_control::handshake;
use ringway_control::hello::ClientHello;
use ringway_control::key::Key;
use ringway_transport::interface::Endpoint;
use ringway_transport::socket::{SAFE_SEGMENT_BYTES, Source, TcpSocket};
use ringway_transport::tls::TlsSocket;

use crate::advertisement::{own_addresses, targets};

/// How many of its own addresses a process gives out, and how many forwarded ones.
const MAX_ADDRESSES: usize = 8;
/// Each address gets this head start over the next.
const STAGGER: Duration = Duration::from_millis(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A process's port, and the addresses that lead to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Location {
    /// A digest of its kernel and network namespace. Processes that have the same one reach each other on loopback.
    stack: [u8; 6],
    port: u16,
    addresses: Vec<IpAddr>,
    forwarded: Vec<SocketAddr>,
}

/// Why dialling a process failed.
#[derive(Clone, Debug)]
pub enum Failure {
    /// It ran on this host, and no longer listens.
    Gone,
    /// Every address that was tried has refused the connection or the key. The text has the last reason.
    Refused(String),
    /// Some address has not answered.
    NoAnswer(String),
    /// It took the connection, and closed it with no answer, as it does with one that has been parked for long.
    Closed,
}

impl Location {
    /// This process, listening at `port` on loopback and on `endpoints`, which are in order of preference.
    pub fn here(port: u16, endpoints: &[Endpoint], forwarded: &[SocketAddr]) -> Self {
        let mut seen = Vec::new();
        let firsts = endpoints.iter().filter(|one| {
            let kind = (&one.nic, one.ip.is_ipv4());
            !seen.contains(&kind) && {
                seen.push(kind);
                true
            }
        });
        let addresses = firsts.map(|one| one.ip).take(MAX_ADDRESSES).collect();
        Self { stack: own_stack(), port, addresses, forwarded: forwarded.into() }
    }

    /// Whether it is on this host, and listens nowhere but on loopback.
    pub fn is_only_loopback(&self) -> bool {
        self.stack == own_stack() && self.addresses.is_empty() && self.forwarded.is_empty()
    }

    pub(crate) fn is_within_limits(&self) -> bool {
        self.addresses.len().max(self.forwarded.len()) <= MAX_ADDRESSES
    }

    pub(crate) fn stack(&self) -> [u8; 6] {
        self.stack
    }

    /// Every address that may lead to it from this host.
    pub fn all_targets(&self) -> Vec<SocketAddr> {
        let loopback =
            (self.stack == own_stack()).then_some((Ipv4Addr::LOCALHOST, self.port).into());
        let remote = targets(&self.addresses, self.port, &own_addresses().unwrap_or_default());
        loopback.into_iter().chain(remote).chain(self.forwarded.iter().copied()).collect()
    }

    /// Connects to the process, and runs the handshake. It waits for the answer for as long as the connection lasts.
    pub async fn dial<Answer: Decode<()>>(
        &self,
        key: &Key,
        hello: &ClientHello,
    ) -> Result<(TlsSocket, Answer), Failure> {
        let is_local = self.stack == own_stack();
        if is_local {
            match dial_any(vec![(Ipv4Addr::LOCALHOST, self.port).into()], key, hello).await {
                Err(Failure::Refused(_)) => {}
                outcome => return outcome,
            }
        }
        // Virtual machines that were restored from one snapshot have the same stack, but different addresses.
        let mut remote = targets(&self.addresses, self.port, &own_addresses().unwrap_or_default());
        if is_local && remote.is_empty() {
            return Err(Failure::Gone);
        }
        remote.extend(&self.forwarded);
        dial_any(remote, key, hello).await
    }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let best = self.addresses.first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into());
        SocketAddr::new(best, self.port).fmt(f)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Gone => f.write_str("its process has exited, or has closed its endpoint"),
            Self::Closed => f.write_str("it closed the connection with no answer"),
            Self::Refused(why) | Self::NoAnswer(why) => f.write_str(why),
        }
    }
}

/// As [`Location::dial`], for a process that any of `targets` may lead to.
pub async fn dial_any<Answer: Decode<()>>(
    mut targets: Vec<SocketAddr>,
    key: &Key,
    hello: &ClientHello,
) -> Result<(TlsSocket, Answer), Failure> {
    let mut failure = Failure::Refused("it has no address that this host could use".into());
    while !targets.is_empty() {
        let mut connecting = FuturesUnordered::from_iter((0..).zip(targets.clone()).map(connect));
        while let Some((target, outcome)) = connecting.next().await {
            targets.retain(|&other| other != target);
            let connection = match outcome {
                Ok(connection) => connection,
                Err(error) => {
                    let is_refusal = error.kind() == io::ErrorKind::ConnectionRefused;
                    failure = failure.then(format!("{target}: {error}"), is_refusal);
                    continue;
                }
            };
            // The handshake may be parked at the other end, where spare connections would only take up room.
            drop(connecting);
            let why = match handshake::dial(connection, std::slice::from_ref(key), hello).await {
                Ok(answered) => return Ok(answered),
                Err(handshake::Error::Io(_)) => {
                    failure = Failure::Closed;
                    break;
                }
                Err(handshake::Error::Token) => "it does not accept this handle or token".into(),
                Err(error) => error.to_string(),
            };
            failure = failure.then(format!("{target}: {why}"), true);
            break;
        }
    }
    Err(failure)
}

impl Failure {
    /// The failure once a further address has failed.
    fn then(self, why: String, is_refusal: bool) -> Self {
        match self {
            Self::NoAnswer(_) | Self::Closed => self,
            _ if is_refusal => Self::Refused(why),
            _ => Self::NoAnswer(why),
        }
    }
}

/// The path has not been proven, so its packets are kept small.
async fn connect((index, target): (u32, SocketAddr)) -> (SocketAddr, io::Result<TcpSocket>) {
    if index > 0 {
        sleep(STAGGER * index).await;
    }
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let source =
        Source { device: None, address: (any, 0).into(), mss_bytes: Some(SAFE_SEGMENT_BYTES) };
    let source = (!target.ip().is_loopback()).then_some(source);
    let outcome = timeout(CONNECT_TIMEOUT, TcpSocket::open(target, source)).await;
    (target, outcome.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())))
}

fn own_stack() -> [u8; 6] {
    let [stack @ .., _, _] = digest(&codec::encode(&os::identity())).to_le_bytes();
    stack
}
