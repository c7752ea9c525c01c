//! Parsing and printing the address of a rendezvous. Nothing here asks a resolver.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::Arc;

use ringway_base::text;

use crate::handle::Handle;
use crate::host::{MAX_HOST_BYTES, literal, parse_host, parse_port};
use crate::store::Store;

const MAX_PATH_BYTES: usize = 2048;

/// Where the ranks of a job find each other.
#[derive(Clone)]
pub enum RendezvousAddress {
    /// A store that rank 0 serves while the job starts.
    Tcp {
        /// A name or an address of rank 0's host, without brackets.
        host: String,
        /// The port that rank 0 listens on.
        port: u16,
    },
    /// The store of torchrun's agent, of which rank 0 is a client like any other.
    Agent {
        /// A name or an address of the agent's host, without brackets.
        host: String,
        /// The port that the agent listens on.
        port: u16,
    },
    /// A folder that all ranks share.
    Folder(PathBuf),
    /// The addresses that rank 0 publishes through the launcher's process management interface (PMI).
    Pmi {
        /// The socket that the launcher left open.
        descriptor: RawFd,
    },
    /// A store that rank 0 serves on addresses that it published, of which any one will do.
    Published {
        /// Best first, and all with the same port.
        addresses: Vec<SocketAddr>,
    },
    /// A store that all ranks can reach already. It may hold keys from earlier attempts.
    Store(Arc<dyn Store>),
    /// No store: the ranks hold each other's handles.
    Handles {
        /// Tells this group from others of the same members.
        epoch: u64,
        /// In order of rank.
        members: Arc<[Handle]>,
    },
}

impl RendezvousAddress {
    /// What [`parse`](Self::parse) accepts, in words for an error message.
    pub const FORMS: &str = "tcp://HOST:PORT, with an IPv6 address in brackets, or file://DIR";

    /// Reads `tcp://HOST:PORT`, `tcp://[ADDRESS]:PORT` or `file://DIR`.
    pub fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://")?;
        if scheme.eq_ignore_ascii_case("file") {
            let is_valid = (1..=MAX_PATH_BYTES).contains(&rest.len()) && !rest.contains('\0');
            return is_valid.then(|| Self::Folder(rest.into()));
        }
        if !scheme.eq_ignore_ascii_case("tcp") {
            return None;
        }
        let (host, port) = rest.trim_end_matches('/').rsplit_once(':')?;
        // Without brackets, the last group of an IPv6 address would be mistaken for the port.
        if host.contains(':') && !host.starts_with('[') {
            return None;
        }
        Some(Self::Tcp { host: parse_host(host)?, port: parse_port(port)? })
    }

    /// Whether this is `localhost` or a literal loopback address. The job then stays on loopback
    /// altogether.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Tcp { host, .. } | Self::Agent { host, .. } => {
                literal(host).is_some_and(|ip| ip.is_loopback())
            }
            Self::Store(store) => store.is_loopback(),
            Self::Handles { members, .. } => {
                members.iter().all(|one| one.location.is_only_loopback())
            }
            Self::Folder(_) | Self::Pmi { .. } | Self::Published { .. } => false,
        }
    }

    /// The port that the store listens on, if it does and that is known.
    pub fn port(&self) -> Option<u16> {
        match self {
            Self::Tcp { port, .. } | Self::Agent { port, .. } => Some(*port),
            Self::Published { addresses } => addresses.first().map(SocketAddr::port),
            Self::Folder(_) | Self::Pmi { .. } | Self::Store(_) | Self::Handles { .. } => None,
        }
    }
}

impl fmt::Display for RendezvousAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = |host, port| match text::printable(host, MAX_HOST_BYTES) {
            host if host.contains(':') => format!("tcp://[{host}]:{port}"),
            host => format!("tcp://{host}:{port}"),
        };
        match self {
            Self::Tcp { host, port } => f.write_str(&address(host, port)),
            Self::Agent { host, port } => write!(f, "torchrun's store ({})", address(host, port)),
            Self::Folder(path) => {
                write!(f, "file://{}", text::printable(&path.to_string_lossy(), MAX_PATH_BYTES))
            }
            Self::Pmi { descriptor } => write!(f, "the launcher's PMI_FD ({descriptor})"),
            Self::Published { addresses } => {
                let all: Vec<_> = addresses.iter().map(|one| format!("tcp://{one}")).collect();
                f.write_str(&all.join(" or "))
            }
            Self::Store(_) => f.write_str("the job's store"),
            Self::Handles { epoch, .. } => write!(f, "the group of epoch {epoch}"),
        }
    }
}

impl fmt::Debug for RendezvousAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rendezvous({self})")
    }
}
