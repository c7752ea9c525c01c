//! Why a dialler has no connection yet.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::{fmt, io};

use ringway_base::text;

const MAX_ERROR_BYTES: usize = 400;
/// The most failures that are shown, so that the advice after them fits in an error.
const MAX_SHOWN: usize = 8;

/// Where a dialler got an address from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// The rendezvous address.
    Given,
    /// Rank 0's file in the home folder.
    Home,
    /// The name of another host that may hold rank 0.
    OtherHost(String),
}

/// How the last try ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The resolver has not answered.
    Resolving,
    Unresolved(String),
    /// The home folder has given no addresses.
    Unpublished(String),
    /// Nothing came back.
    Silent,
    /// The host answered that nothing listens.
    Refused,
    /// The kernel or a router knows no way there, or a firewall says so.
    Unreachable(String),
    /// The connection opened, and then nothing came back.
    Stalled,
    /// The connection opened, but not to a rank 0 that took this rank.
    Rejected(String),
    /// A job that has started holds the port.
    Occupied,
    /// This host could not make the connection.
    Local(String),
}

impl Failure {
    pub(super) fn of_connect(error: &io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            ConnectionRefused => Self::Refused,
            TimedOut => Self::Silent,
            HostUnreachable | NetworkUnreachable | NetworkDown | PermissionDenied => {
                Self::Unreachable(error.to_string())
            }
            ConnectionReset | NotConnected => Self::Rejected(error.to_string()),
            _ => Self::Local(error.to_string()),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quote = |why| text::printable(why, MAX_ERROR_BYTES);
        match self {
            Self::Resolving => f.write_str("the resolver has not answered"),
            Self::Unresolved(why) => write!(f, "the name does not resolve: {}", quote(why)),
            Self::Silent => f.write_str("no answer"),
            Self::Refused => f.write_str("Connection refused"),
            Self::Occupied => f.write_str("a job that has started holds the port"),
            Self::Stalled => f.write_str("connected, but no answer"),
            Self::Unpublished(why)
            | Self::Unreachable(why)
            | Self::Rejected(why)
            | Self::Local(why) => f.write_str(&quote(why)),
        }
    }
}

/// The last failure at each address. A source that has given no address has its own, under `None`.
#[derive(Clone, Debug, Default)]
pub struct Failures(pub BTreeMap<(Source, Option<SocketAddr>), Failure>);

impl Failures {
    pub fn of(&self, source: Source) -> impl Iterator<Item = (Option<SocketAddr>, &Failure)> {
        let all = self.0.iter().filter(move |((from, _), _)| *from == source);
        all.map(|((_, address), failure)| (*address, failure))
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |(place, failure): (&(Source, Option<SocketAddr>), _)| match place {
            (Source::Given, None) => format!("{failure}"),
            (Source::Given, Some(address)) => format!("{address}: {failure}"),
            (Source::Home, None) => format!("the home folder: {failure}"),
            (Source::Home, Some(address)) => format!("{address}, from the home folder: {failure}"),
            (Source::OtherHost(host), _) => format!("{host}: {failure}"),
        };
        let mut shown: Vec<_> = self.0.iter().take(MAX_SHOWN).map(describe).collect();
        if self.0.len() > MAX_SHOWN {
            shown.push(format!("and {} more", self.0.len() - MAX_SHOWN));
        }
        f.write_str(&shown.join("; "))
    }
}
