//! A candidate path to a rank, and the reasons why dialling one can fail.

use std::net::SocketAddr;
use std::{fmt, io};

use bincode::{Decode, Encode};
use ringway_transport::interface::Endpoint;

/// What follows the description of a path whose packets may take another interface than the one that it names.
pub(crate) const UNTIED: &str = " (untied)";

/// One way to dial a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Candidate {
    /// An index into our host's endpoints. None on loopback, and where no interface has a route.
    pub from: Option<usize>,
    /// An index into the peer's endpoints. None for loopback and for an advertised address.
    pub to: Option<usize>,
    /// The address to dial.
    pub target: SocketAddr,
    /// Whether this is the ordinary socket that stands in for a tied one. Otherwise each end is tied if it can be.
    pub is_untied: bool,
}

impl Candidate {
    /// `ib0, 10.13.0.1 -> 10.13.0.247:40002`, given the dialling host's endpoints.
    pub(crate) fn describe(&self, endpoints: &[Endpoint]) -> String {
        let target = self.target;
        match self.from.and_then(|from| endpoints.get(from)) {
            Some(near) if self.is_untied => {
                format!("{}, {} -> {target}{UNTIED}", near.way(), near.ip)
            }
            Some(near) => format!("{}, {} -> {target}", near.way(), near.ip),
            None if target.ip().is_loopback() => format!("lo, {} -> {target}", target.ip()),
            None => target.to_string(),
        }
    }
}

/// Why dialling a candidate failed.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[allow(missing_docs, reason = "`Display` says what each means")]
pub enum DialError {
    NoRoute,
    OwnAddress,
    Refused,
    NoReply,
    NoHandshake,
    WrongProcess,
    LargePacketsStall,
    OtherInterface,
    Dropped(String),
    Other(String),
}

impl DialError {
    /// Classifies the error of a failed `connect`.
    pub(crate) fn from_connect(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionRefused => Self::Refused,
            io::ErrorKind::NetworkUnreachable => Self::NoRoute,
            // On a host's own subnet, this is what an unanswered ARP request turns into.
            io::ErrorKind::HostUnreachable | io::ErrorKind::TimedOut => Self::NoReply,
            _ => Self::other(error),
        }
    }

    /// Whether the peer's address answers, but its process no longer does. A proxy in front of a closed port takes
    /// the connection, and then drops it.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused | Self::WrongProcess | Self::Dropped(_))
    }

    /// A failure that fits no other variant.
    pub fn other(why: impl fmt::Display) -> Self {
        Self::Other(why.to_string())
    }

    /// The same error, with its text bounded and made safe to print.
    pub fn sanitized(self) -> Self {
        match self {
            Self::Other(why) => Self::Other(ringway_base::text::printable(&why, 200)),
            Self::Dropped(why) => Self::Dropped(ringway_base::text::printable(&why, 200)),
            failure => failure,
        }
    }
}

impl fmt::Display for DialError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoRoute => "no route",
            Self::OwnAddress => "both hosts have this address",
            Self::Refused => "connection refused",
            Self::NoReply => "no reply",
            Self::NoHandshake => "connected, but nothing answered the handshake",
            Self::WrongProcess => "the wrong process answered",
            Self::LargePacketsStall => "small packets pass but large ones stall; check the MTUs",
            Self::OtherInterface => "it arrived on another interface",
            Self::Dropped(why) | Self::Other(why) => why,
        })
    }
}
