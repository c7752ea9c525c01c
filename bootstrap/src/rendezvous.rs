//! Where the ranks of a job find each other. Nothing here asks a resolver.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ringway_transport::text;

use crate::Store;

const MAX_HOST_BYTES: usize = 254;

/// Where the ranks of a job find each other.
#[derive(Clone)]
pub enum Rendezvous {
    /// A store that rank 0 serves while the job starts.
    Tcp {
        /// A name or an address of rank 0's host, without brackets.
        host: String,
        /// The port that rank 0 listens on.
        port: u16,
    },
    /// A store that all ranks can reach already. It may hold keys from earlier attempts.
    Store(Arc<dyn Store>),
}

impl Rendezvous {
    /// What [`parse`](Self::parse) accepts, in words for an error message.
    pub const FORMS: &str = "tcp://HOST:PORT, with an IPv6 address in brackets";

    /// Reads `tcp://HOST:PORT` or `tcp://[ADDRESS]:PORT`.
    pub fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://")?;
        if !scheme.eq_ignore_ascii_case("tcp") {
            return None;
        }
        let (host, port) = rest.trim_end_matches('/').rsplit_once(':')?;
        // Without brackets, the last group of an address would pass for the port.
        if host.contains(':') && !host.starts_with('[') {
            return None;
        }
        Some(Self::Tcp { host: parse_host(host)?, port: parse_port(port)? })
    }

    /// Whether this is `localhost` or a literal loopback address. The job then stays on loopback
    /// altogether.
    pub fn is_loopback(&self) -> bool {
        matches!(self, Self::Tcp { host, .. } if literal(host).is_some_and(|ip| ip.is_loopback()))
    }

    /// The port that rank 0 listens on, if it does.
    pub fn port(&self) -> Option<u16> {
        match self {
            Self::Tcp { port, .. } => Some(*port),
            Self::Store(_) => None,
        }
    }
}

impl fmt::Display for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Tcp { host, port } = self else { return f.write_str("the job's store") };
        match text::printable(host, MAX_HOST_BYTES) {
            host if host.contains(':') => write!(f, "tcp://[{host}]:{port}"),
            host => write!(f, "tcp://{host}:{port}"),
        }
    }
}

impl fmt::Debug for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rendezvous({self})")
    }
}

/// The address that `host` stands for, where no resolver is needed to tell.
pub fn literal(host: &str) -> Option<IpAddr> {
    if host.trim_end_matches('.').eq_ignore_ascii_case("localhost") {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    host.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

/// A host name or an address. An IPv6 address may have brackets, which are dropped, and a zone.
pub fn parse_host(text: &str) -> Option<String> {
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let host = bracketed.unwrap_or(text);
    let is_name = |name: &str| {
        (1..=MAX_HOST_BYTES).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    let is_v6 = |address: &str| address.parse::<Ipv6Addr>().is_ok();
    let sound = match host.split_once('%') {
        Some((address, zone)) => is_v6(address) && is_name(zone),
        // A mistyped address would otherwise go to the resolver until the timeout.
        None if host.chars().all(|c| c.is_ascii_digit() || c == '.') => literal(host).is_some(),
        None => is_v6(host) || (bracketed.is_none() && is_name(host)),
    };
    sound.then(|| host.into())
}

/// A port that others can be told in advance, so not 0.
pub fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|&port| port != 0)
}
